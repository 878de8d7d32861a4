/* How a thread gets at the live engine without a lock. For live.c and handlers.c. */
#ifndef TP_PYTHON_SEATS_H
#define TP_PYTHON_SEATS_H

#include "core/backward.h"
#include "core/entrance.h"
#include "cuda/positions.h"

#pragma GCC visibility push(hidden) /* so that the variables are reached directly */

/* A thread is busy while it uses the engine. Stopping takes the engine away and then waits for
 * every seat to be idle, so that the usual path needs no lock. */
typedef struct tp_seat {
    _Atomic bool busy;
    enum { TP_SEAT_NEW, TP_SEAT_LISTED, TP_SEAT_GONE } state;
    uint64_t generation; /* of the engine that `thread` belongs to */
    uint64_t ticket;     /* the short way is open to it while this is the engine's */
    tp_thread *thread;
    const unsigned *exceptions;
    tp_position position;
    struct {
        const char *text;
        tp_name_id name;
    } apis[4]; /* of the last kinds of launch, the newest first */
    struct tp_seat *next;
} tp_seat;

#define TP_NO_TICKET UINT64_MAX

typedef struct {
    _Atomic(tp_engine *) engine;
    uint64_t generation;
    _Atomic uint64_t ticket; /* a new one, or none, at each change of who may take the short way */
    _Atomic(const tp_bridge *) bridge;
    _Atomic bool push_positions;
    _Atomic bool stop_fences_all; /* by membarrier, which spares every event a fence */
    pthread_mutex_t seats_lock;
    tp_seat *seats;
    pthread_key_t exit_key;
} tp_live_state;

extern tp_live_state tp_live;
extern _Thread_local tp_seat tp_own_seat;

/* A loaded library pays a call for each use of a thread-local variable, so most threads also have
 * their seat listed here, by the address that the processor keeps for them. */
enum { TP_SHORTCUT_BITS = 10 };
typedef struct {
    _Atomic uintptr_t thread;
    tp_seat *seat;
} tp_shortcut;
extern tp_shortcut tp_shortcuts[1 << TP_SHORTCUT_BITS];

TP_HOT uintptr_t tp_thread_pointer(void) {
#ifdef __x86_64__
    uintptr_t pointer = 0;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
#else
    return (uintptr_t)__builtin_thread_pointer();
#endif
}

TP_HOT tp_shortcut *tp_own_shortcut(void) {
    return &tp_shortcuts[((uint32_t)(tp_thread_pointer() >> 12) * 0x9E3779B1U) >>
                         (32 - TP_SHORTCUT_BITS)];
}

/* False if nothing records, or the thread is ending. */
bool tp_list_seat(tp_seat *self);

/* Gives the seat a thread of the engine, if there is room for one. */
void tp_join_engine(tp_seat *self, tp_engine *engine);

#pragma GCC visibility pop

/* The calling thread's seat, busy and with a thread of the engine; or null, for the long way. */
TP_HOT tp_seat *tp_sit_quickly(void) {
    const tp_shortcut *shortcut = tp_own_shortcut();
    if (TP_UNLIKELY(TP_LOAD(&shortcut->thread) != tp_thread_pointer())) {
        return NULL;
    }
    tp_seat *self = shortcut->seat;
    TP_STORE(&self->busy, true);
    atomic_signal_fence(memory_order_seq_cst);
    return TP_LIKELY(self->ticket == TP_ACQUIRE(&tp_live.ticket)) ? self : NULL;
}

/* The compiler would look the variable up again after every call, which costs one itself. */
static inline tp_seat *tp_find_seat(void) {
    if (TP_LIKELY(TP_LOAD(&tp_own_shortcut()->thread) == tp_thread_pointer())) {
        return tp_own_shortcut()->seat;
    }
    tp_seat *self = &tp_own_seat;
    __asm__("" : "+r"(self));
    return self;
}

static inline tp_engine *tp_sit(tp_seat *self) {
    if (TP_UNLIKELY(self->state != TP_SEAT_LISTED) && !tp_list_seat(self)) {
        return NULL;
    }
    TP_STORE(&self->busy, true);
    if (TP_LIKELY(TP_LOAD(&tp_live.stop_fences_all))) {
        atomic_signal_fence(memory_order_seq_cst);
    } else {
        atomic_thread_fence(memory_order_seq_cst);
    }
    return TP_ACQUIRE(&tp_live.engine);
}

static inline void tp_rise(tp_seat *self) { TP_PUBLISH(&self->busy, false); }

static inline void tp_follow_autograd(tp_thread *thread) {
    const tp_bridge *bridge = TP_ACQUIRE(&tp_live.bridge);
    if (TP_LIKELY(bridge)) {
        tp_note_sequence(thread, bridge->next_sequence());
    }
}

static inline tp_thread *tp_sit_with_thread(tp_seat *self) {
    /* First, so that it is never newer than the rest. */
    uint64_t ticket = TP_ACQUIRE(&tp_live.ticket);
    tp_engine *engine = tp_sit(self);
    if (TP_UNLIKELY(!engine)) {
        return NULL;
    }
    if (TP_UNLIKELY(self->generation != tp_live.generation)) {
        tp_join_engine(self, engine);
    }
    if (TP_UNLIKELY(!self->thread)) {
        tp_tally_add(&engine->tallies, TP_TALLY_CAPPED_THREADS, 1);
    } else if (ticket != TP_NO_TICKET && self->exceptions && !self->position.pushed) {
        self->ticket = ticket;
    }
    return self->thread;
}

static inline void tp_follow_position(tp_seat *self, const tp_thread *thread) {
    bool wanted = TP_LOAD(&tp_live.push_positions);
    if (TP_UNLIKELY(wanted || self->position.pushed)) {
        tp_position_move(&self->position, wanted && thread ? thread->top : NULL);
    }
}

#endif

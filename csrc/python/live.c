#include "python/live.h"

#include "core/stalls.h"
#include "core/usual.h"
#include "cuda/api_calls.h"
#include "cuda/positions.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A thread is busy while it uses the engine. Stopping takes the engine away and then waits for
 * every seat to be idle, so that the usual path needs no lock. */
typedef struct seat {
    _Atomic bool busy;
    enum { SEAT_NEW, SEAT_LISTED, SEAT_GONE } state;
    uint64_t generation; /* of the engine that `thread` belongs to */
    uint64_t ticket;     /* the short way is open to it while this is the engine's */
    tp_thread *thread;
    const unsigned *exceptions;
    tp_position position;
    const char *api_text; /* the last launch's, with its name */
    const tp_name *api_name;
    struct seat *next;
} seat;

#define NO_TICKET UINT64_MAX

static struct {
    _Atomic(tp_engine *) engine;
    uint64_t generation;
    _Atomic uint64_t ticket; /* a new one, or NO_TICKET, with every change below */
    _Atomic(const tp_bridge *) bridge;
    _Atomic bool push_positions;
    _Atomic bool stop_fences_all; /* by membarrier, which spares every event a fence */
    pthread_mutex_t seats_lock;
    seat *seats;
    pthread_key_t exit_key;
} live = {.ticket = NO_TICKET, .seats_lock = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local seat own_seat;

/* A loaded library pays a call for each use of a thread-local variable, so most threads also have
 * their seat listed here, by the address that the processor keeps for them. */
enum { SHORTCUT_BITS = 10 };
static struct shortcut {
    _Atomic uintptr_t thread;
    seat *seat;
} shortcuts[1 << SHORTCUT_BITS];

TP_HOT uintptr_t thread_pointer(void) {
#ifdef __x86_64__
    uintptr_t pointer = 0;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
#else
    return (uintptr_t)__builtin_thread_pointer();
#endif
}

TP_HOT struct shortcut *own_shortcut(void) {
    return &shortcuts[((uint32_t)(thread_pointer() >> 12) * 0x9E3779B1U) >> (32 - SHORTCUT_BITS)];
}

/* The short way takes no fence, pushes no position and walks no stack. */
static void issue_ticket(void) {
    static uint64_t tickets;
    tp_engine *engine = TP_LOAD(&live.engine);
    bool open = engine && TP_LOAD(&live.stop_fences_all) && !TP_LOAD(&live.push_positions) &&
                !TP_LOAD(&engine->locate);
    atomic_store(&live.ticket, open ? ++tickets : NO_TICKET);
}

void tp_live_set_locator(tp_locator locate) {
    TP_STORE(&tp_live_engine()->locate, locate);
    issue_ticket();
}

/* The calling thread's seat, busy and with a thread of the engine; or null, for the long way. */
TP_HOT seat *sit_quickly(void) {
    const struct shortcut *shortcut = own_shortcut();
    if (TP_UNLIKELY(TP_LOAD(&shortcut->thread) != thread_pointer())) {
        return NULL;
    }
    seat *self = shortcut->seat;
    TP_STORE(&self->busy, true);
    atomic_signal_fence(memory_order_seq_cst);
    return TP_LIKELY(self->ticket == TP_ACQUIRE(&live.ticket)) ? self : NULL;
}

tp_engine *tp_live_engine(void) { return TP_ACQUIRE(&live.engine); }
uint64_t tp_live_generation(void) { return live.generation; }
void tp_live_set_bridge(const tp_bridge *bridge) { TP_PUBLISH(&live.bridge, bridge); }

static bool list_seat(seat *self) {
    if (self->state == SEAT_GONE || !tp_live_engine() || pthread_setspecific(live.exit_key, self)) {
        return false;
    }
    pthread_mutex_lock(&live.seats_lock);
    self->next = live.seats;
    live.seats = self;
    self->state = SEAT_LISTED;
    if (!TP_LOAD(&own_shortcut()->thread)) {
        own_shortcut()->seat = self;
        TP_STORE(&own_shortcut()->thread, thread_pointer());
    }
    pthread_mutex_unlock(&live.seats_lock);
    return true;
}

/* The compiler would look the variable up again after every call, which costs one itself. */
static inline seat *find_seat(void) {
    if (TP_LIKELY(TP_LOAD(&own_shortcut()->thread) == thread_pointer())) {
        return own_shortcut()->seat;
    }
    seat *self = &own_seat;
    __asm__("" : "+r"(self));
    return self;
}

static inline tp_engine *sit(seat *self) {
    if (TP_UNLIKELY(self->state != SEAT_LISTED) && !list_seat(self)) {
        return NULL;
    }
    TP_STORE(&self->busy, true);
    if (TP_LIKELY(TP_LOAD(&live.stop_fences_all))) {
        atomic_signal_fence(memory_order_seq_cst);
    } else {
        atomic_thread_fence(memory_order_seq_cst);
    }
    return TP_ACQUIRE(&live.engine);
}

static inline void rise(seat *self) { TP_PUBLISH(&self->busy, false); }

static inline void follow_autograd(tp_thread *thread) {
    const tp_bridge *bridge = TP_ACQUIRE(&live.bridge);
    if (TP_LIKELY(bridge)) {
        tp_note_sequence(thread, bridge->next_sequence());
    }
}

static void join(seat *self, tp_engine *engine) {
    char name[17] = "";
    prctl(PR_GET_NAME, name);
    self->generation = live.generation;
    self->api_text = NULL;
    self->thread = tp_engine_add_thread(engine, (int32_t)syscall(SYS_gettid), name);
    const tp_bridge *bridge = TP_ACQUIRE(&live.bridge);
    if (self->thread && bridge) {
        self->exceptions = bridge->exception_counter();
        TP_STORE(&self->thread->torch_id, bridge->thread_id());
        follow_autograd(self->thread);
    }
}

static inline tp_thread *sit_with_thread(seat *self) {
    uint64_t ticket = TP_ACQUIRE(&live.ticket); /* first, so that it is never newer than the rest */
    tp_engine *engine = sit(self);
    if (TP_UNLIKELY(!engine)) {
        return NULL;
    }
    if (TP_UNLIKELY(self->generation != live.generation)) {
        join(self, engine);
    }
    if (TP_UNLIKELY(!self->thread)) {
        tp_tally_add(&engine->tallies, TP_TALLY_CAPPED_THREADS, 1);
    } else if (ticket != NO_TICKET && self->exceptions && !self->position.pushed) {
        self->ticket = ticket;
    }
    return self->thread;
}

static inline void follow_position(seat *self, const tp_thread *thread) {
    bool wanted = TP_LOAD(&live.push_positions);
    if (TP_UNLIKELY(wanted || self->position.pushed)) {
        tp_position_move(&self->position, wanted && thread ? thread->top : NULL);
    }
}

void tp_live_set_matching(tp_matching matching) {
    TP_STORE(&live.push_positions, matching == TP_BY_POSITIONS);
    issue_ticket();
    seat *self = find_seat();
    follow_position(self, sit_with_thread(self));
    rise(self);
}

tp_thread *tp_live_thread(void) { return sit_with_thread(find_seat()); }
void tp_live_done(void) { rise(find_seat()); }

static inline bool enter_named(seat *self, tp_thread *thread, const tp_name *name,
                               const tp_entry *entry) {
    if (entry->scope != TP_SCOPE_OP) {
        follow_autograd(thread);
    } else if (entry->sequence >= 0) {
        tp_note_sequence(thread, entry->sequence);
    }
    bool entered = tp_enter(thread, tp_now(), name, entry);
    follow_position(self, thread);
    return entered;
}

bool tp_live_enter(const tp_name *name, const tp_entry *entry) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    bool entered = thread && enter_named(self, thread, name, entry);
    rise(self);
    return entered;
}

TP_APART static void enter(const char *text, const tp_entry *entry) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    if (TP_LIKELY(thread && !(thread->top->context.moods & TP_MOOD_MUTED))) {
        const tp_name *name = tp_thread_name(thread, text, entry->scope);
        if (TP_LIKELY(name)) {
            enter_named(self, thread, name, entry);
        }
    }
    rise(self);
}

TP_APART static void enter_other_op(const char *text, uintptr_t token, int64_t sequence,
                                    const tp_inputs *inputs) {
    enter(text, &(tp_entry){.token = token, .inputs = inputs, .sequence = sequence});
}

static void enter_op(const char *text, uintptr_t token, int64_t sequence, const tp_inputs *inputs) {
    seat *self = sit_quickly();
    tp_node *node = self ? tp_usual_node(self->thread, text, sequence, inputs) : NULL;
    if (TP_UNLIKELY(!node)) {
        enter_other_op(text, token, sequence, inputs);
        return;
    }
    if (sequence >= 0) {
        tp_note_sequence(self->thread, sequence);
    }
    tp_enter_usual(self->thread, tp_now(), node, token, sequence, inputs);
    rise(self);
}

static bool leave_here(seat *self, tp_thread *thread, uintptr_t token, bool aborted) {
    bool found = false;
    if (TP_LIKELY(thread)) {
        if (!(thread->top->flags & TP_FRAME_UNNUMBERED)) {
            follow_autograd(thread);
        }
        found = tp_can_leave_usual(thread, token);
        if (TP_LIKELY(found)) {
            tp_leave_usual(thread, tp_now(), aborted);
        } else {
            found = tp_leave(thread, tp_now(), token, aborted);
        }
    }
    follow_position(self, thread);
    return found;
}

/* A bridge that came after the thread did has not been asked for its counter. */
static bool is_unwinding(const seat *self) {
    return *(self->exceptions ? self->exceptions : TP_ACQUIRE(&live.bridge)->exception_counter());
}

TP_APART static void leave_other(uintptr_t token) {
    seat *self = find_seat();
    leave_here(self, sit_with_thread(self), token, is_unwinding(self));
    rise(self);
}

static void leave(uintptr_t token) {
    seat *self = sit_quickly();
    if (TP_UNLIKELY(!self || !tp_can_leave_usual(self->thread, token))) {
        leave_other(token);
        return;
    }
    tp_thread *thread = self->thread;
    if (!(thread->top->flags & TP_FRAME_UNNUMBERED)) {
        follow_autograd(thread);
    }
    tp_leave_usual(thread, tp_now(), *self->exceptions);
    rise(self);
}

bool tp_live_leave(uintptr_t token, bool aborted) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    bool outside = leave_here(self, thread, token, aborted) && tp_outside_modules(thread);
    rise(self);
    return outside;
}

static void leave_range(uintptr_t token, uint64_t starter) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    if (!leave_here(self, thread, token, false) && thread) {
        tp_thread *other = tp_engine_find_thread(thread->engine, starter);
        if (other && other != thread) {
            tp_leave_by_letter(other, tp_now(), token);
        }
    }
    rise(self);
}

TP_APART static seat *sit_slowly(void) {
    seat *self = find_seat();
    if (sit_with_thread(self)) {
        return self;
    }
    rise(self);
    return NULL;
}

/* Null if there is nothing to record into. */
TP_HOT seat *take_seat(void) {
    seat *self = sit_quickly();
    return TP_LIKELY(self) ? self : sit_slowly();
}

TP_HOT const tp_frame *current_frame(tp_thread *thread) {
    return TP_LIKELY(tp_is_settled(thread)) ? thread->top : tp_current_frame(thread);
}

static void allocate(int device, uintptr_t address, int64_t bytes) {
    seat *self = take_seat();
    if (TP_UNLIKELY(!self)) {
        return;
    }
    tp_thread *thread = self->thread;
    const tp_frame *frame = current_frame(thread);
    bool may_be_activation = frame->node->label.phase == TP_PHASE_FORWARD ||
                             (frame->node->label.phase == TP_PHASE_OTHER && frame->context.pass);
    if (may_be_activation && thread->sequence == thread->pass_sequence) {
        follow_autograd(thread); /* only a pass that builds a graph has any */
    }
    tp_ledger *ledger = &thread->engine->ledger;
    tp_purpose purpose = tp_purpose_of(thread, frame);
    if (TP_UNLIKELY(tp_ledger_wants_queues(ledger))) {
        tp_ledger_post(ledger, &thread->memory_queue,
                       &(tp_memory_event){tp_now(), address, bytes, purpose.pass, purpose.node,
                                          device, (uint8_t)purpose.kind, false});
    } else {
        tp_ledger_allocate(ledger, tp_now(), device, address, bytes, purpose);
    }
    rise(self);
}

/* A thread that only frees gets no tree. */
static void release(int device, uintptr_t address, int64_t bytes) {
    seat *self = sit_quickly();
    tp_engine *engine = self ? self->thread->engine : NULL;
    tp_thread *thread = self ? self->thread : NULL;
    if (TP_UNLIKELY(!self)) {
        self = find_seat();
        engine = sit(self);
        thread = engine && self->generation == live.generation ? self->thread : NULL;
    }
    uint64_t pass = thread ? thread->top->context.pass : 0;
    bool in_backward = thread && thread->top->context.backward;
    if (TP_UNLIKELY(thread && tp_ledger_wants_queues(&engine->ledger))) {
        tp_ledger_post(
            &engine->ledger, &thread->memory_queue,
            &(tp_memory_event){tp_now(), address, bytes, pass, NULL, device, 0, in_backward});
    } else if (TP_LIKELY(engine)) {
        tp_ledger_release(&engine->ledger, tp_now(), device, address, bytes, pass, in_backward);
    }
    rise(self);
}

static void reserve(int device, int64_t change) {
    seat *self = find_seat();
    tp_engine *engine = sit(self);
    if (engine) {
        tp_ledger_reserve(&engine->ledger, tp_now(), device, change);
    }
    rise(self);
}

static void gradient(int device, uintptr_t address) {
    seat *self = find_seat();
    tp_engine *engine = sit(self);
    if (engine) {
        tp_ledger_identify(&engine->ledger, device, address, 0, NULL, TP_MEMORY_GRADIENTS);
    }
    rise(self);
}

static void out_of_memory(int device, int64_t bytes) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    if (thread) {
        tp_allocation_failed(thread, tp_now(), device, bytes);
    }
    rise(self);
}

static bool issue(tp_issue *facts) {
    seat *self = find_seat();
    const tp_thread *thread = sit_with_thread(self);
    if (thread) {
        *facts = (tp_issue){.time = tp_now(), .phase = thread->top->node->label.phase};
    }
    rise(self);
    return thread != NULL;
}

const tp_entrance tp_live_entrance = {
    TP_ENTRANCE_VERSION, enter, enter_op, leave, leave_range, allocate, release, reserve, gradient,
    out_of_memory,       issue,
};

static int64_t begin_launch(uint32_t correlation) {
    int64_t now = tp_now();
    seat *self = take_seat();
    if (TP_LIKELY(self)) {
        tp_launch(self->thread, now, correlation);
        rise(self);
    }
    return now;
}

static void end_launch(uint32_t correlation, const char *api, int64_t start) {
    seat *self = take_seat();
    if (TP_LIKELY(self)) {
        tp_thread *thread = self->thread;
        tp_engine *engine = thread->engine;
        tp_tally_add(&engine->tallies, TP_TALLY_LAUNCHES, 1);
        if (tp_timeline_enabled(&engine->timeline)) {
            if (api != self->api_text) {
                self->api_text = api;
                self->api_name = tp_intern_api(&engine->names, api);
            }
            tp_timeline_add(&engine->timeline, &thread->lane,
                            (tp_event){.start = start,
                                       .end = tp_now(),
                                       .name = self->api_name->id,
                                       .track = (uint32_t)thread->id,
                                       .link = correlation,
                                       .kind = TP_KIND_LAUNCH,
                                       .phase = thread->top->node->label.phase});
        }
        rise(self);
    }
}

static void stall(const char *api, int64_t start) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    if (thread) {
        tp_add_stall(thread, start, tp_now(), tp_intern_api(&thread->engine->names, api));
    }
    rise(self);
}

static void capture(uint64_t graph_node) {
    seat *self = find_seat();
    tp_thread *thread = sit_with_thread(self);
    if (thread) {
        tp_capture_graph_node(thread, graph_node);
    }
    rise(self);
}

static void clone_node(uint64_t original, uint64_t clone) {
    seat *self = find_seat();
    tp_engine *engine = sit(self);
    if (engine) {
        tp_gpu_cloned(&engine->gpu, original, clone);
    }
    rise(self);
}

const tp_collector_host tp_live_collector_host = {tp_now, begin_launch, end_launch,
                                                  stall,  capture,      clone_node};

static void on_thread_exit(void *value) {
    seat *self = value;
    if (sit(self) && self->generation == live.generation && self->thread) {
        tp_leave_all(self->thread, tp_now());
        tp_engine_retire_thread(self->thread);
    }
    rise(self);
    pthread_mutex_lock(&live.seats_lock);
    TP_UNLINK(live.seats, self);
    self->state = SEAT_GONE;
    if (TP_LOAD(&own_shortcut()->thread) == thread_pointer()) {
        TP_STORE(&own_shortcut()->thread, 0);
    }
    pthread_mutex_unlock(&live.seats_lock);
}

/* Other threads may have held any lock of the engine, so the child abandons it untouched. */
static void on_fork_in_child(void) {
    TP_STORE(&live.engine, NULL);
    TP_STORE(&live.push_positions, false);
    live.generation++;
    live.seats_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    live.seats = NULL;
    TP_STORE(&live.ticket, NO_TICKET);
    memset(shortcuts, 0, sizeof shortcuts);
    own_seat = (seat){0};
    pthread_setspecific(live.exit_key, NULL);
}

bool tp_live_init(void) {
    tp_calibrate_clock();
    return pthread_key_create(&live.exit_key, on_thread_exit) == 0 &&
           pthread_atfork(NULL, NULL, on_fork_in_child) == 0;
}

bool tp_live_start(void (*on_shortage)(void), tp_line_finder find_line) {
    tp_engine *engine = tp_engine_new();
    if (engine) {
        tp_calibrate_clock();
        TP_STORE(&live.stop_fences_all,
                 syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0) == 0);
        engine->on_shortage = on_shortage;
        engine->forest.find_line = find_line;
        live.generation++;
        atomic_store(&live.engine, engine);
        issue_ticket();
    }
    return engine != NULL;
}

void tp_live_stop(void) {
    tp_engine *engine = atomic_exchange(&live.engine, NULL);
    if (!engine) {
        return;
    }
    issue_ticket();
    if (TP_LOAD(&live.stop_fences_all)) {
        syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0);
    }
    pthread_mutex_lock(&live.seats_lock);
    for (const seat *other = live.seats; other; other = other->next) {
        while (atomic_load(&other->busy)) {
            sched_yield();
        }
    }
    pthread_mutex_unlock(&live.seats_lock);
    tp_engine_free(engine);
}

#include "python/live.h"

#include "python/seats.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

tp_live_state tp_live = {.ticket = TP_NO_TICKET, .seats_lock = PTHREAD_MUTEX_INITIALIZER};
_Thread_local tp_seat tp_own_seat;
tp_shortcut tp_shortcuts[1 << TP_SHORTCUT_BITS];

/* The short way takes no fence, pushes no position and walks no stack. */
static void issue_ticket(void) {
    static uint64_t tickets;
    tp_engine *engine = TP_LOAD(&tp_live.engine);
    bool open = engine && TP_LOAD(&tp_live.stop_fences_all) && !TP_LOAD(&tp_live.push_positions) &&
                !TP_LOAD(&engine->locate);
    atomic_store(&tp_live.ticket, open ? ++tickets : TP_NO_TICKET);
}

void tp_live_set_locator(tp_locator locate) {
    TP_STORE(&tp_live_engine()->locate, locate);
    issue_ticket();
}

tp_engine *tp_live_engine(void) { return TP_ACQUIRE(&tp_live.engine); }
uint64_t tp_live_generation(void) { return tp_live.generation; }
void tp_live_set_bridge(const tp_bridge *bridge) { TP_PUBLISH(&tp_live.bridge, bridge); }

TP_APART bool tp_list_seat(tp_seat *self) {
    if (self->state == TP_SEAT_GONE || !tp_live_engine() ||
        pthread_setspecific(tp_live.exit_key, self)) {
        return false;
    }
    pthread_mutex_lock(&tp_live.seats_lock);
    self->next = tp_live.seats;
    tp_live.seats = self;
    self->state = TP_SEAT_LISTED;
    if (!TP_LOAD(&tp_own_shortcut()->thread)) {
        tp_own_shortcut()->seat = self;
        TP_STORE(&tp_own_shortcut()->thread, tp_thread_pointer());
    }
    pthread_mutex_unlock(&tp_live.seats_lock);
    return true;
}

void tp_join_engine(tp_seat *self, tp_engine *engine) {
    char name[17] = "";
    prctl(PR_GET_NAME, name);
    self->generation = tp_live.generation;
    memset(self->apis, 0, sizeof self->apis);
    self->thread = tp_engine_add_thread(engine, (int32_t)syscall(SYS_gettid), name);
    if (!self->thread) {
        return;
    }
    self->thread->lane.in_order = true; /* it adds each event as it ends */
    const tp_bridge *bridge = TP_ACQUIRE(&tp_live.bridge);
    if (bridge) {
        self->exceptions = bridge->exception_counter();
        TP_STORE(&self->thread->torch_id, bridge->thread_id());
        tp_follow_autograd(self->thread);
    }
}

void tp_live_set_matching(tp_matching matching) {
    TP_STORE(&tp_live.push_positions, matching == TP_BY_POSITIONS);
    issue_ticket();
    tp_seat *self = tp_find_seat();
    tp_follow_position(self, tp_sit_with_thread(self));
    tp_rise(self);
}

tp_thread *tp_live_thread(void) { return tp_sit_with_thread(tp_find_seat()); }
void tp_live_done(void) { tp_rise(tp_find_seat()); }

static void on_thread_exit(void *value) {
    tp_seat *self = value;
    if (tp_sit(self) && self->generation == tp_live.generation && self->thread) {
        tp_leave_all(self->thread, tp_now());
        tp_engine_retire_thread(self->thread);
    }
    tp_rise(self);
    pthread_mutex_lock(&tp_live.seats_lock);
    TP_UNLINK(tp_live.seats, self);
    self->state = TP_SEAT_GONE;
    if (TP_LOAD(&tp_own_shortcut()->thread) == tp_thread_pointer()) {
        TP_STORE(&tp_own_shortcut()->thread, 0);
    }
    pthread_mutex_unlock(&tp_live.seats_lock);
}

/* Other threads may have held any lock of the engine, so the child abandons it untouched. */
static void on_fork_in_child(void) {
    TP_STORE(&tp_live.engine, NULL);
    TP_STORE(&tp_live.push_positions, false);
    tp_live.generation++;
    tp_live.seats_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    tp_live.seats = NULL;
    TP_STORE(&tp_live.ticket, TP_NO_TICKET);
    memset(tp_shortcuts, 0, sizeof tp_shortcuts);
    tp_own_seat = (tp_seat){0};
    pthread_setspecific(tp_live.exit_key, NULL);
}

bool tp_live_init(void) {
    tp_calibrate_clock();
    return pthread_key_create(&tp_live.exit_key, on_thread_exit) == 0 &&
           pthread_atfork(NULL, NULL, on_fork_in_child) == 0;
}

bool tp_live_start(void (*on_shortage)(void), tp_line_finder find_line) {
    tp_engine *engine = tp_engine_new();
    if (engine) {
        tp_calibrate_clock();
        TP_STORE(&tp_live.stop_fences_all,
                 syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0) == 0);
        engine->on_shortage = on_shortage;
        engine->forest.find_line = find_line;
        tp_live.generation++;
        atomic_store(&tp_live.engine, engine);
        issue_ticket();
    }
    return engine != NULL;
}

void tp_live_stop(void) {
    tp_engine *engine = atomic_exchange(&tp_live.engine, NULL);
    if (!engine) {
        return;
    }
    issue_ticket();
    if (TP_LOAD(&tp_live.stop_fences_all)) {
        syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0);
    }
    pthread_mutex_lock(&tp_live.seats_lock);
    for (const tp_seat *other = tp_live.seats; other; other = other->next) {
        while (atomic_load(&other->busy)) {
            sched_yield();
        }
    }
    pthread_mutex_unlock(&tp_live.seats_lock);
    tp_engine_free(engine);
}

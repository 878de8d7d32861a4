/* The thread that samples Python's stacks, and speaks up for a program that hangs with the GIL. */
#include "python/light.h"

#include "core/threads.h"
#include "python/thread_slots.h"

#include <sys/prctl.h>
#include <unistd.h>

enum {
    STEADY_INTERVAL_NS = 10000000,
    LONGEST_INTERVAL_NS = 1000000000,
    EARLY_SAMPLES = 256, /* the interval is this share of the time so far, until it is steady */
    ATTEMPTS = 2,
    HANG_RATIO = 5, /* to the longest step, or without one to the shortest hang */
};
static const int64_t QUIET_NS = 10000000000; /* a thread with no step for this long is left alone */

static int64_t own_cpu_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return ((int64_t)time.tv_sec * 1000000000) + time.tv_nsec;
}

/* ---- Samples ---- */

/* False while the engine is off. */
static bool is_in_operator(int32_t id) {
    tp_thread_slot *slot = tp_find_slot();
    const tp_engine *engine = tp_slot_acquire(slot);
    bool found = false;
    for (uint32_t i = engine ? TP_ACQUIRE(&engine->thread_count) : 0; i-- > 0;) {
        const tp_thread *thread = engine->threads[i];
        const tp_node *node = TP_LOAD(&thread->id) == id ? TP_ACQUIRE(&thread->running) : NULL;
        found |= node && node->label.kind == TP_KIND_OP;
    }
    tp_slot_release(slot);
    return found;
}

static tp_thread_state state_of(tp_stack_reader *reader, tp_python_thread thread, int phase,
                                uintptr_t holder) {
    if (is_in_operator(thread.id) || (phase == TP_IN_BACKWARD && !holder)) {
        return TP_STATE_OPERATOR;
    }
    if (holder == thread.state && tp_collecting_since) {
        return TP_STATE_COLLECTING;
    }
    tp_thread_state state = holder == thread.state
                                ? TP_STATE_PYTHON
                                : tp_state_without_gil(reader, thread.id, holder != 0);
    /* Native code in these phases is torch's, and backward also waits for autograd's threads. */
    bool computes = phase >= TP_IN_OPTIMIZER && phase <= TP_IN_BACKWARD;
    bool waits = phase == TP_IN_BACKWARD && state == TP_STATE_SLEEPING;
    return waits || (computes && state == TP_STATE_NATIVE) ? TP_STATE_OPERATOR : state;
}

static tp_stack_result read_thread(tp_stack_reader *reader, tp_python_thread thread, int phase,
                                   tp_sample *sample) {
    sample->time = tp_now();
    sample->phase = (uint8_t)phase;
    sample->state = (uint8_t)state_of(reader, thread, phase, tp_gil_holder());
    /* The compiler's stacks are too many and too deep to be worth their room. */
    return phase == TP_IN_COMPILE ? TP_STACK_READ : tp_read_stack(reader, &thread, &sample->frame);
}

static void sample_thread(tp_light *light, tp_stack_reader *reader, tp_watched_thread *watched,
                          tp_python_thread thread, int64_t ns) {
    tp_sample sample = {.ns = ns};
    tp_stack_result result = TP_STACK_TORN;
    /* The phase, the stack and the state must be of one moment, and this thread may be held up. */
    for (int attempt = 0; attempt < ATTEMPTS && result == TP_STACK_TORN; attempt++) {
        int64_t since = TP_LOAD(&watched->since);
        result = read_thread(reader, thread, TP_LOAD(&watched->phase), &sample);
        if (result == TP_STACK_READ && since != TP_LOAD(&watched->since)) {
            result = TP_STACK_TORN;
            sample.frame = 0;
        }
    }
    tp_lock_take(&light->lock);
    if (watched->python.id == thread.id && result != TP_STACK_GONE) {
        light->samples.taken++;
        light->samples.unread += result == TP_STACK_TORN;
        tp_samples_enqueue(&light->samples, &watched->queue, sample);
    } else if (watched->python.id == thread.id && watched->python.state == thread.state) {
        __atomic_store_n(&watched->python.state, 0, __ATOMIC_RELAXED);
    }
    tp_lock_give(&light->lock);
}

static void sample_other_thread(tp_light *light, tp_stack_reader *reader, uintptr_t holder,
                                int64_t ns) {
    tp_python_thread thread = {holder, 0};
    tp_sample sample = {.ns = ns, .state = TP_STATE_OTHER_THREAD};
    if (tp_read_stack(reader, &thread, &sample.frame) == TP_STACK_READ && sample.frame &&
        !is_in_operator(thread.id)) {
        tp_lock_take(&light->lock);
        light->samples.taken++;
        tp_samples_add(&light->samples, sample);
        tp_lock_give(&light->lock);
    }
}

/* The threads that run steps, and whichever other has the GIL. */
static void sample_all(tp_light *light, tp_stack_reader *reader, int64_t now, int64_t ns) {
    uintptr_t holder = tp_gil_holder();
    bool holder_is_watched = false;
    for (int i = 0; i < light->thread_count; i++) {
        tp_watched_thread *watched = &light->threads[i];
        tp_lock_take(&light->lock);
        tp_python_thread thread = watched->python;
        tp_lock_give(&light->lock);
        bool active = i == TP_LOAD(&light->main_thread) || TP_LOAD(&watched->phase) ||
                      now - TP_LOAD(&watched->since) < QUIET_NS;
        if (thread.state && active) {
            holder_is_watched |= holder == thread.state;
            sample_thread(light, reader, watched, thread, ns);
        }
    }
    if (holder && !holder_is_watched) {
        sample_other_thread(light, reader, holder, ns);
    }
}

/* ---- Hangs ---- */

int64_t tp_light_stuck_since(tp_light *light, int64_t now) {
    int64_t longest_ns = TP_LOAD(&light->longest_step_ns);
    int64_t limit_ns =
        tp_max(light->least_hang_ns, HANG_RATIO * (longest_ns ? longest_ns : light->least_hang_ns));
    /* A program that does not train may be waiting for work, unless it is inside a phase. */
    int64_t since = TP_LOAD(&light->loops) ? TP_LOAD(&light->last_progress) : now;
    for (int i = 0; i < light->thread_count; i++) {
        int phase = TP_LOAD(&light->threads[i].phase);
        if (phase == TP_IN_COMPILE) {
            return 0;
        }
        bool counts = phase && !TP_LOAD(&light->loops);
        since = counts ? tp_min(since, TP_LOAD(&light->threads[i].since)) : since;
    }
    return now - since > limit_ns ? since : 0;
}

/* Only this thread adds frames and functions, so it reads them without the lock. */
static void print_gil_holder(tp_light *light, tp_stack_reader *reader, int64_t stuck_ns) {
    enum { MOST_LINES = 40 };
    tp_python_thread thread = {tp_gil_holder(), 0};
    int32_t id = 0;
    if (!reader || tp_read_stack(reader, &thread, &id) != TP_STACK_READ) {
        return;
    }
    dprintf(STDERR_FILENO,
            "torchprof: no step has ended for %lld s, and the profile cannot be saved while thread "
            "%d keeps the GIL. It is in (innermost first):\n",
            (long long)(stuck_ns / 1000000000), thread.id);
    for (int lines = 0; id && lines < MOST_LINES; lines++) {
        tp_stack_frame frame = light->samples.frames[id];
        const char *name = light->samples.functions[frame.function].name;
        char line[1100];
        snprintf(line, sizeof line, "%s (%s:%d)", name, name + strlen(name) + 1, frame.line);
        for (char *at = line; *at; at++) {
            *at = (unsigned char)*at < ' ' ? '?' : *at;
        }
        dprintf(STDERR_FILENO, "  %s\n", line);
        id = frame.parent;
    }
}

/* ---- The thread ---- */

/* False once it is to stop. */
static bool sleep_for(tp_light *light, int64_t ns) {
    struct timespec deadline = tp_deadline_in(ns);
    int result = 0;
    do {
        result = sem_timedwait(&light->stop, &deadline);
    } while (result != 0 && errno == EINTR);
    return result != 0;
}

static int64_t next_interval(const tp_light *light, int64_t age_ns, int64_t cost_ns) {
    int64_t steady_ns = tp_max(STEADY_INTERVAL_NS, (int64_t)((double)cost_ns / light->cpu_share));
    int64_t early_ns = tp_max(light->first_interval_ns, age_ns / EARLY_SAMPLES);
    return tp_min(light->first_interval_ns ? tp_min(early_ns, steady_ns) : steady_ns,
                  LONGEST_INTERVAL_NS);
}

void *tp_run_sampler(void *argument) {
    tp_light *light = argument;
    prctl(PR_SET_NAME, "torchprof");
    tp_stack_reader *reader = tp_stack_reader_new(&light->samples, &light->lock, light->own_folder);
    int64_t began = tp_now();
    int64_t last = began;
    int64_t last_cpu_ns = 0;
    int64_t cost_ns = 0;
    int64_t printed_for = 0;
    for (int64_t turn = 1;; turn++) {
        /* At random around the interval, so that no period of the program is favoured. */
        int64_t interval = next_interval(light, last - began, cost_ns);
        interval = (interval / 2) + (int64_t)(tp_mix((uint64_t)turn, (uint64_t)last) %
                                              ((uint64_t)tp_max(interval, 0) + 1));
        if (!sleep_for(light, interval)) {
            break;
        }
        int64_t now = tp_now();
        if (reader) {
            sample_all(light, reader, now, tp_max(0, now - last));
        }
        last = now;
        int64_t asked = TP_LOAD(&light->last_asked);
        if (asked && now - asked > light->least_hang_ns / 2) { /* Python's own watch cannot run */
            int64_t since = tp_light_stuck_since(light, now);
            if (since && since != printed_for) {
                printed_for = since;
                print_gil_holder(light, reader, now - since);
            }
        }
        int64_t cpu_ns = own_cpu_ns();
        light->sampler_cpu_ns += cpu_ns - last_cpu_ns;
        cost_ns += (cpu_ns - last_cpu_ns - cost_ns) / tp_min(turn, 64);
        last_cpu_ns = cpu_ns;
    }
    tp_stack_reader_free(reader);
    return NULL;
}

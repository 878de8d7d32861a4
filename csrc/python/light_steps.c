/* Gives each step its phases on the host, its memory and its samples. */
#include "python/light.h"

#include <unistd.h>

enum {
    RESIDENT_PRICE = 32, /* the time between readings of the resident size, in `reading_gap_ns` */
    EARLY_READINGS = 64, /* until it is that far apart, the resident size is read this often */
    HISTORY_DELAY = 2 * 64, /* steps, which leaves the GPU time to finish them */
    LEAST_EXTRA_NS = 1000000,
};

/* ---- Threads ---- */

static tp_watched_thread *find_thread(tp_light *light, int32_t id) {
    for (int i = 0; i < light->thread_count; i++) {
        if (light->threads[i].python.id == id) {
            return &light->threads[i];
        }
    }
    return NULL;
}

/* With the lock. The sampler clears the state of a thread that has ended. */
static tp_watched_thread *take_place(tp_light *light, int32_t id) {
    tp_watched_thread *place = light->threads;
    for (tp_watched_thread *other = place; other < light->threads + light->thread_count; other++) {
        bool better = !other->python.state || (place->python.state && other->since < place->since);
        place = better ? other : place;
    }
    if (!light->thread_count ||
        (place->python.state && light->thread_count < TP_MAX_WATCHED_THREADS)) {
        place = &light->threads[light->thread_count++];
    }
    tp_samples_drain(&light->samples, &place->queue);
    size_t plain = offsetof(tp_watched_thread, open); /* the sampler reads none from here on */
    memset((char *)place + plain, 0, sizeof *place - plain);
    place->python.id = id;
    place->phase = TP_IN_OTHER;
    place->since = tp_now();
    return place;
}

TP_APART static tp_watched_thread *watch_thread(tp_light *light, tp_watched_thread *known,
                                                int32_t id, uintptr_t state) {
    tp_lock_take(&light->lock);
    tp_watched_thread *own = known ? known : take_place(light, id);
    own->python.state = state;
    tp_lock_give(&light->lock);
    return own;
}

TP_EVERY_STEP tp_watched_thread *tp_light_own_thread(tp_light *light) {
    int32_t id = tp_own_thread_id();
    uintptr_t state = (uintptr_t)PyThreadState_Get(); /* C may make a new one for each call */
    tp_watched_thread *own = find_thread(light, id);
    bool is_current = own && __atomic_load_n(&own->python.state, __ATOMIC_RELAXED) == state;
    return is_current ? own : watch_thread(light, own, id, state);
}

TP_HOT void charge_phase(tp_watched_thread *thread, int64_t now) {
    thread->phase_ns[TP_LOAD(&thread->phase)] += tp_max(0, now - TP_LOAD(&thread->since));
    TP_STORE(&thread->since, now);
}

/* ---- Phases ---- */

/* The exception stays set. */
TP_APART static void report_error(tp_light *light, tp_host_phase phase) {
    if (!light->on_error || !(PyErr_ExceptionMatches(PyExc_RuntimeError) ||
                              PyErr_ExceptionMatches(PyExc_MemoryError))) {
        return;
    }
    PyObject *type = NULL;
    PyObject *error = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *on_error = Py_NewRef(light->on_error);
    PyObject *result =
        PyObject_CallFunction(on_error, "OOi", error, traceback ? traceback : Py_None, (int)phase);
    Py_DECREF(on_error);
    if (result) {
        Py_DECREF(result);
        PyErr_Restore(type, error, traceback);
    } else { /* an interrupt, which takes its place: the callback catches the rest */
        Py_XDECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
}

static void change_phase(tp_light *light, tp_host_phase phase, int change, int64_t now) {
    tp_watched_thread *thread = tp_light_own_thread(light);
    charge_phase(thread, now);
    thread->open[phase] =
        (int)tp_max(0, thread->open[phase] + change); /* it may predate the start */
    int current = TP_HOST_PHASE_COUNT - 1;
    while (current > TP_IN_OTHER && !thread->open[current]) {
        current--;
    }
    TP_STORE(&thread->phase, current);
    if (phase == TP_IN_COMPILE) {
        TP_STORE(&light->last_progress, now);
    } else if (change < 0 && PyErr_Occurred()) {
        report_error(light, phase);
    } else if (phase <= TP_IN_BACKWARD && current <= (change > 0 ? TP_IN_BACKWARD : TP_IN_OTHER)) {
        tp_step_source source = light->tracker->steps->source;
        bool may_end = source != TP_STEP_CALLER &&
                       (phase == TP_IN_OPTIMIZER || source == TP_STEP_MODULE || !thread->trains);
        tp_mark_place leaving = may_end ? TP_MAY_END_STEP : TP_WITHIN_STEP;
        tp_light_mark_gpu(light, thread, change > 0 ? TP_BEGINS_STEP : leaving);
    }
}

TP_EVERY_STEP void tp_change_phase(tp_host_phase phase, int change) {
    /* Trackers may start and stop whenever this lets go of the GIL. */
    tp_light *lights[TP_MAX_TRACKERS];
    size_t count = 0;
    for (tp_tracker *one = tp_running_trackers; one && count < TP_MAX_TRACKERS; one = one->next) {
        if (one->light) {
            lights[count++] = (tp_light *)Py_NewRef(one->light);
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (lights[i]->running) {
            int64_t now = tp_now();
            change_phase(lights[i], phase, change, now);
            tp_light_charge(lights[i], now);
        }
        Py_DECREF(lights[i]);
    }
}

TP_EVERY_STEP void tp_light_before_mark(tp_light *light) {
    Py_INCREF(light);
    int64_t began = tp_now();
    tp_light_mark_gpu(light, tp_light_own_thread(light), TP_MAY_END_STEP);
    tp_light_charge(light, began);
    Py_DECREF(light);
}

/* ---- The end of a step ---- */

TP_APART int64_t tp_light_read_resident(tp_light *light) {
    char text[64] = "";
    char *next = text; /* the pages that are mapped, resident, and resident but shared */
    if (light->resident_file >= 0 && pread(light->resident_file, text, sizeof text - 1, 0) > 0) {
        (void)strtoll(text, &next, 10);
    }
    light->resident_bytes = strtoll(next, &next, 10) * getpagesize();
    light->anonymous_bytes =
        tp_max(0, light->resident_bytes - (strtoll(next, NULL, 10) * getpagesize()));
    light->peak_resident_bytes = tp_max(light->peak_resident_bytes, light->resident_bytes);
    return light->resident_bytes;
}

/* Short steps share a reading. */
static int64_t resident_bytes(tp_light *light, int64_t now) {
    int64_t gap_ns =
        tp_min(RESIDENT_PRICE * light->reading_gap_ns, (now - light->started_at) / EARLY_READINGS);
    if (now - light->resident_read_at >= gap_ns) {
        tp_light_read_resident(light);
        light->resident_read_at = now;
    }
    return light->resident_bytes;
}

static bool has_computed(const int64_t *phase_ns) {
    return phase_ns[TP_IN_FORWARD] || phase_ns[TP_IN_BACKWARD];
}

/* A step that the program marks, or a request, is the calling thread's if that ran the model. */
static tp_watched_thread *thread_of(tp_light *light, int32_t loop_thread) {
    tp_watched_thread *of_loop = loop_thread ? find_thread(light, loop_thread) : NULL;
    if (of_loop && light->tracker->steps->source != TP_STEP_CALLER) {
        return of_loop;
    }
    tp_watched_thread *own = tp_light_own_thread(light);
    return of_loop && has_computed(of_loop->phase_ns) && !has_computed(own->phase_ns) ? of_loop
                                                                                      : own;
}

TP_EVERY_STEP void tp_light_read_step(tp_light *light, int32_t loop_thread,
                                      tp_step_readings *readings) {
    int64_t now = tp_now();
    tp_watched_thread *thread = thread_of(light, loop_thread);
    charge_phase(thread, now);
    readings->thread = thread;
    readings->time = now;
    readings->shift_ns = light->tracker->shift_ns;
    memcpy(readings->phase_ns, thread->phase_ns, sizeof thread->phase_ns);
    memset(thread->phase_ns, 0, sizeof thread->phase_ns);
    readings->allocated_bytes = thread->allocated_bytes;
    thread->allocated_bytes = 0;
    readings->resident_bytes = resident_bytes(light, now);
    readings->anonymous_bytes = light->anonymous_bytes;
    readings->marks = tp_light_take_marks(thread);
}

/* A phase may have begun before the step did, as the last call of an empty loader does. */
static void add_phases(tp_step *step, const int64_t *phase_ns) {
    int64_t *fields[] = {&step->forward_ns, &step->backward_ns, &step->optimizer_ns,
                         &step->data_ns};
    const tp_host_phase phases[] = {TP_IN_FORWARD, TP_IN_BACKWARD, TP_IN_OPTIMIZER, TP_IN_DATA};
    int64_t left_ns = step->end - step->start - step->paused_ns[TP_PAUSE_COMPILING] -
                      step->paused_ns[TP_PAUSE_SAVING];
    for (size_t i = 0; i < TP_COUNT_OF(fields); i++) {
        *fields[i] = tp_max(0, tp_min(*fields[i] + phase_ns[phases[i]], left_ns));
        left_ns -= *fields[i];
    }
    step->has_phases = true;
}

static void note_length(tp_watched_kind *kind, int64_t number, int64_t wall_ns) {
    int64_t typical_ns = kind->typical_ns ? kind->typical_ns : wall_ns;
    if (wall_ns > (2 * typical_ns) + LEAST_EXTRA_NS) {
        size_t place = (size_t)(kind->slow_count++ % TP_RECENT_SLOW_STEPS);
        kind->slow[place].number = number;
        kind->slow[place].wall_ns = wall_ns;
    }
    kind->typical_ns = typical_ns + ((tp_min(wall_ns, 2 * typical_ns) - typical_ns) / 8);
}

static void add_to_history(tp_light *light, const tp_step_event *event, int64_t wall_ns) {
    tp_steps *steps = light->tracker->steps;
    tp_watched_kind **place = &light->kinds[event->kind];
    tp_watched_kind *kind = *place = *place ? *place : calloc(1, sizeof **place);
    if (!kind) {
        return;
    }
    note_length(kind, event->number, wall_ns);
    /* Many at once, which costs each of them fewer cache misses. */
    int64_t waiting = event->number - kind->in_history;
    for (int64_t i = 0; waiting >= 2 * (int64_t)HISTORY_DELAY && i < HISTORY_DELAY; i++) {
        const tp_step *step = tp_steps_take(steps, event->kind, kind->in_history++);
        if (step) {
            tp_history_add(&kind->history, step);
        }
        tp_lock_give(&steps->lock);
    }
}

/* The steps of those kinds turned out to be parts of this one, and their numbers are used again. */
static void take_in_discarded(tp_light *light, uint64_t kinds, const tp_step *step) {
    for (int id = 0; id < TP_MAX_STEP_KINDS; id++) {
        tp_watched_kind *kind = light->kinds[id];
        int64_t kept = light->tracker->steps->kinds[id].earlier.steps;
        if (kind && (kinds >> id & 1) && kind->in_history > kept) {
            tp_history_free(&kind->history);
            *kind = (tp_watched_kind){.in_history = kept};
        }
    }
    light->done_on_gpu = light->sent_to_gpu;
    tp_lock_take(&light->lock);
    tp_samples_reassign(&light->samples, light->rows_at_start, kinds, step);
    tp_lock_give(&light->lock);
}

void tp_light_add_step(tp_light *light, const tp_step_event *event,
                       const tp_step_readings *readings) {
    tp_steps *steps = light->tracker->steps;
    const tp_step *listed = tp_steps_take(steps, event->kind, event->number);
    tp_step step = listed ? *listed : (tp_step){0};
    tp_lock_give(&steps->lock);
    if (!listed) {
        return;
    }
    tp_watched_thread *thread = readings->thread;
    int64_t phase_ns[TP_HOST_PHASE_COUNT];
    memcpy(phase_ns, readings->phase_ns, sizeof phase_ns);
    if (event->discarded) {
        take_in_discarded(light, event->discarded, &step);
    }
    /* Requests that overlap on one thread cannot be told apart by its phases. */
    bool is_request = event->loop < 0;
    bool overlaps = is_request && step.start < thread->last_step_end;
    if (!step.runs_on && !is_request && !has_computed(phase_ns)) {
        /* Another thread closes it, since its own has ended. Such a step is a model's call. */
        phase_ns[TP_IN_FORWARD] = step.end - step.start;
    }
    tp_step *kept = tp_steps_take(steps, event->kind, event->number);
    if (kept) {
        kept->resident_bytes = readings->resident_bytes;
        kept->anonymous_bytes = readings->anonymous_bytes;
        if (event->closed && thread->last_step_end && phase_ns[TP_IN_SAVING] &&
            !step.paused_ns[TP_PAUSE_SAVING]) {
            kept->saving_before_ns = step.runs_on ? tp_max(0, step.start - thread->last_step_end)
                                                  : phase_ns[TP_IN_SAVING];
        }
        kept->allocated_bytes = readings->allocated_bytes;
        if (!overlaps) {
            add_phases(kept, phase_ns);
        }
    }
    tp_lock_give(&steps->lock);
    thread->last_step_end = step.end;
    thread->last_step_ns = step.end - step.start;
    thread->trains = step.kind == TP_STEPS_TRAIN;
    if (overlaps) { /* requests are never deferred, so the thread's next step has not begun */
        thread->marks.before = (tp_gpu_mark){0};
    } else {
        tp_light_send_to_gpu(light, event, &readings->marks);
    }

    int64_t wall_ns = step.end - step.start;
    if (event->closed) {
        add_to_history(light, event, wall_ns);
    }
    TP_STORE(&light->main_thread, (int)(thread - light->threads));
    TP_STORE(&light->last_progress, tp_max(TP_LOAD(&light->last_progress), readings->time));
    TP_STORE(&light->loops, steps->trains && !is_request);
    TP_STORE(&light->longest_step_ns,
             tp_max(TP_LOAD(&light->longest_step_ns),
                    tp_max(1, wall_ns - step.paused_ns[TP_PAUSE_COMPILING])));

    step.start -= readings->shift_ns;
    step.end -= readings->shift_ns;
    tp_lock_take(&light->lock);
    tp_samples_end_step(&light->samples, &thread->queue, &step, event->number, is_request);
    tp_lock_give(&light->lock);
}

void tp_light_follow(tp_light *light, const tp_step_event *event) {
    tp_step_readings readings;
    const tp_loop *loops = light->tracker->steps->loops;
    tp_light_read_step(light, event->loop < 0 ? 0 : loops[event->loop].thread, &readings);
    tp_light_add_step(light, event, &readings);
    tp_light_charge(light, readings.time);
}

/* The StepTracker type. It times every step, and wakes its policy only when that may want to start
 * or end a recording. */
#include "python/steps.h"

#include "cuda/other_threads.h"
#include "python/deferred.h"
#include "python/light.h"
#include "python/requests.h"
#include "python/tasks.h"

#include <structmember.h>
#include <unistd.h>

tp_tracker *tp_running_trackers;

tp_recording *tp_tracker_recording(const tp_tracker *tracker) {
    bool alive = tp_live_engine() && tracker->generation == tp_live_generation();
    return alive ? tracker->recording : NULL;
}

/* True for one step in 2^zero_bits, and then for every smaller number of bits too, so ranks share
 * steps. A Fibonacci hash has its good bits at the top. It spaces the steps evenly, but in no
 * period that a program's own could match. */
static bool may_start(const tp_tracker *tracker, int64_t count) {
    uint64_t hash = (uint64_t)count * UINT64_C(0x9E3779B97F4A7C15);
    return tracker->zero_bits >= 0 && tracker->zero_bits < 64 &&
           hash <= UINT64_MAX >> tracker->zero_bits;
}

bool tp_is_due(const tp_tracker *tracker, int64_t now, int64_t count, int kind) {
    return now + tracker->shift_ns >= tracker->wake_at || count == tracker->wake_at_count ||
           ((uint64_t)tracker->wake_on_kinds >> kind & 1) || may_start(tracker, count);
}

bool tp_tracker_follow(tp_tracker *tracker, int64_t now, tp_step_event event) {
    tp_recording *recording = tp_tracker_recording(tracker);
    if (recording && event.loop >= 0) {
        tp_recording_follow(recording, now, event);
    }
    if (tracker->light && (event.closed || event.extended)) {
        tp_light_follow(tracker->light, &event);
    }
    uint64_t kinds = (uint64_t)tracker->wake_on_kinds;
    bool due = event.discarded || (event.may_change && (kinds >> event.next_kind & 1)) ||
               (event.is_boundary && tp_is_due(tracker, now, tracker->steps->count, event.kind));
    if (TP_LIKELY(!due) || !tracker->wake || PyErr_Occurred()) {
        return true;
    }
    PyObject *wake = Py_NewRef(tracker->wake);
    PyObject *result = PyObject_CallFunction(
        wake, "iiiN", event.loop, event.is_boundary ? event.kind : TP_NO_KIND,
        event.may_change ? event.next_kind : TP_NO_KIND, PyBool_FromLong(event.discarded != 0));
    Py_DECREF(wake);
    Py_XDECREF(result);
    return result != NULL;
}

tp_step_event tp_observe(tp_steps *steps, const tp_observation *seen, int64_t shift_ns) {
    int32_t thread = seen->thread;
    int64_t now = seen->time + shift_ns;
    tp_model_call call = seen->call;
    call.start += seen->what <= TP_SAW_CALL_FAIL ? shift_ns : 0;
    switch (seen->what) {
    case TP_SAW_CALL_BEGIN:
        return tp_steps_begin_call(steps, thread, &call);
    case TP_SAW_CALL_END:
    case TP_SAW_CALL_FAIL:
        return tp_steps_end_call(steps, thread, now, &call, seen->what == TP_SAW_CALL_END);
    case TP_SAW_BATCH_BEGIN:
        return tp_steps_begin_batch(steps, thread, now, seen->loader);
    case TP_SAW_BATCHES_END:
        tp_steps_end_batches(steps, thread);
        return (tp_step_event){0};
    case TP_SAW_BACKWARD_BEGIN:
        return tp_steps_begin_backward(steps, thread, now);
    case TP_SAW_BACKWARD_END:
        return tp_steps_end_backward(steps, thread, now);
    case TP_SAW_OPTIMIZER:
        return tp_steps_optimizer_stepped(steps, thread, now, seen->optimizer, seen->parameters);
    case TP_SAW_MARK:
        return tp_steps_mark(steps, now, seen->mark.kind, seen->mark.samples, seen->mark.tokens);
    case TP_SAW_SAVING_BEGIN:
        return tp_steps_begin_saving(steps, thread, now);
    default:
        return tp_steps_add_pause(steps, thread, seen->pause, seen->since + shift_ns, now);
    }
}

TP_APART static bool tell_at_once(tp_tracker *tracker, const tp_observation *seen) {
    tp_steps *steps = tp_caught_up(tracker);
    int64_t began = tp_now();
    tp_step_event event = tp_observe(steps, seen, tracker->shift_ns);
    tp_learn_order(tracker, seen, &event);
    if (tracker->light) {
        tp_light_charge(tracker->light, began);
    }
    return tp_tracker_follow(tracker, seen->time, event);
}

TP_EVERY_STEP static bool tell(tp_tracker *tracker, const tp_observation *seen, int64_t began) {
    if (!tp_defer(tracker, seen)) {
        return tell_at_once(tracker, seen);
    }
    if (tracker->light) {
        tp_light_charge(tracker->light, began);
    }
    return true;
}

TP_EVERY_STEP bool tp_tell_trackers(tp_observation *seen) {
    /* A policy runs Python, in which trackers may start and stop. */
    static uint64_t calls;
    bool is_of_call = seen->what <= TP_SAW_CALL_FAIL; /* the module hook has looked already */
    if (!is_of_call && seen->what != TP_SAW_PAUSE && tp_task_request()) {
        return true; /* nothing inside a request ends a step */
    }
    tp_tracker *trackers[TP_MAX_TRACKERS];
    size_t count = 0;
    for (tp_tracker *one = tp_running_trackers; one && count < TP_MAX_TRACKERS; one = one->next) {
        trackers[count++] = (tp_tracker *)Py_NewRef(one);
    }
    seen->thread = tp_own_thread_id();
    seen->time = tp_now();
    if (seen->what == TP_SAW_CALL_BEGIN) {
        seen->call.start = seen->time;
        seen->call.id = ++calls;
    }
    bool ok = true;
    for (size_t i = 0; i < count; i++) {
        tp_tracker *tracker = trackers[i];
        if (tracker->process) {
            tracker->events_seen +=
                seen->what != TP_SAW_PAUSE || seen->pause != TP_PAUSE_COLLECTING;
            ok &= tell(tracker, seen, i ? tp_now() : seen->time);
        }
        Py_DECREF(tracker);
    }
    return ok;
}

/* ---- Methods ---- */

static int64_t clock_of(const tp_tracker *tracker) { return tp_now() + tracker->shift_ns; }

static tp_steps *steps_of(PyObject *self) { return tp_caught_up((tp_tracker *)self); }

static void stop_running(tp_tracker *tracker) {
    if (tracker->process) {
        TP_UNLINK(tp_running_trackers, tracker);
    }
    tracker->process = 0;
}

static PyObject *tracker_start(PyObject *self, PyObject *argument) {
    tp_tracker *tracker = (tp_tracker *)self;
    stop_running(tracker);
    tp_calibrate_clock();
    if (tracker->home != getpid()) { /* at the fork, another thread may have had the lock */
        tracker->steps->lock = (tp_lock){0};
        tracker->home = getpid();
    }
    tp_steps_start(tp_stop_deferring(tracker), clock_of(tracker),
                   argument == Py_True ? TP_STEP_MODULE : TP_STEP_CALLER);
    tracker->process = getpid();
    tracker->next = tp_running_trackers;
    tp_running_trackers = tracker;
    Py_RETURN_NONE;
}

static PyObject *tracker_stop(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_tracker *tracker = (tp_tracker *)self;
    bool was_running = tracker->process;
    stop_running(tracker);
    tp_stop_deferring(tracker);
    for (int loop = 0; was_running && loop < tracker->steps->loop_count; loop++) {
        tp_step_event event = tp_steps_finish_loop(tracker->steps, loop, clock_of(tracker));
        tp_recording *recording = tp_tracker_recording(tracker);
        if (recording) {
            tp_recording_follow(recording, tp_now(), event);
        }
        if (tracker->light && event.closed) {
            tp_light_follow(tracker->light, &event);
        }
    }
    Py_RETURN_NONE;
}

TP_EVERY_STEP static PyObject *tracker_step(PyObject *self, PyObject *args) {
    tp_tracker *tracker = (tp_tracker *)self;
    const char *name = NULL;
    long long samples = -1;
    long long tokens = -1;
    if (!PyArg_ParseTuple(args, "|yLL", &name, &samples, &tokens)) {
        return NULL;
    }
    if (tracker->process && tracker->light) {
        tp_light_before_mark(tracker->light);
    }
    if (!tracker->process) {
        Py_RETURN_NONE;
    }
    int kind = name && *name ? tp_steps_kind_named(tracker->steps, name) : TP_NO_KIND;
    tp_observation seen = {TP_SAW_MARK, tp_own_thread_id(), tp_now(),
                           .mark = {kind, samples, tokens}};
    return tell(tracker, &seen, seen.time) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *tracker_skip(PyObject *self, PyObject *argument) {
    tp_tracker *tracker = (tp_tracker *)self;
    long loop = PyLong_AsLong(argument);
    if (loop >= 0 && loop < tracker->steps->loop_count) {
        tp_steps_skip_to(steps_of(self), (int)loop, clock_of(tracker));
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *tracker_may_start(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(may_start((tp_tracker *)self, steps_of(self)->count));
}

static PyObject *tracker_now(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(clock_of((tp_tracker *)self));
}

static PyObject *tracker_lengths(PyObject *self, PyObject *args) {
    enum { MOST = 256 };
    unsigned kind = 0;
    unsigned most = 0;
    if (!PyArg_ParseTuple(args, "II", &kind, &most)) {
        return NULL;
    }
    int64_t lengths[MOST];
    size_t count = tp_steps_lengths(steps_of(self), (int)(kind % TP_MAX_STEP_KINDS),
                                    (size_t)tp_min(most, MOST), lengths);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < count; i++) {
        tp_append(&list, PyLong_FromLongLong(lengths[i]));
    }
    return list;
}

static PyObject *tracker_steps_of(PyObject *self, PyObject *argument) {
    size_t kind = PyLong_AsSize_t(argument);
    const tp_steps *steps = steps_of(self);
    return PyErr_Occurred()
               ? NULL
               : PyLong_FromLongLong(steps->kinds[kind % TP_MAX_STEP_KINDS].totals.steps);
}

/* Whether most of a kind's steps follow one of another kind. */
static PyObject *tracker_comes_alone(PyObject *self, PyObject *argument) {
    size_t index = PyLong_AsSize_t(argument) % TP_MAX_STEP_KINDS;
    const tp_step_kind *kind = &steps_of(self)->kinds[index];
    return PyErr_Occurred() ? NULL : PyBool_FromLong(2 * kind->repeats < kind->totals.steps);
}

PyObject *tp_steps_to_bytes(tp_step *steps, size_t count) {
    PyObject *bytes =
        steps ? PyBytes_FromStringAndSize((char *)steps, (Py_ssize_t)(count * sizeof *steps))
              : PyErr_NoMemory();
    free(steps);
    return bytes;
}

static PyObject *name_kinds(const tp_steps *steps) {
    PyObject *names = PyList_New(0);
    for (int kind = TP_FIRST_NAMED_KIND; kind < steps->kind_count; kind++) {
        const char *name = steps->kinds[kind].name;
        tp_append(&names, PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "replace"));
    }
    return names;
}

PyObject *tp_describe_step_totals(tp_steps *steps, int64_t now) {
    tp_run_totals totals;
    tp_steps_totals(steps, now, &totals);
    return Py_BuildValue("Ny#LLLLN", name_kinds(steps), totals.kinds,
                         (Py_ssize_t)sizeof totals.kinds, (long long)totals.startup_ns,
                         (long long)totals.paused_ns[TP_PAUSE_COMPILING],
                         (long long)totals.paused_ns[TP_PAUSE_SAVING], (long long)totals.idle_ns,
                         PyBool_FromLong(steps->decodes_for_sure));
}

static PyObject *tracker_totals(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_tracker *tracker = (tp_tracker *)self;
    return tp_describe_step_totals(steps_of(self), tracker->process ? clock_of(tracker) : 0);
}

static PyObject *tracker_read(PyObject *self, PyObject *Py_UNUSED(unused)) {
    size_t count = 0;
    tp_step *steps = tp_steps_copy(steps_of(self), 0, &count);
    return tp_steps_to_bytes(steps, count);
}

static PyObject *tracker_count(PyObject *self, void *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(steps_of(self)->count);
}

static PyObject *tracker_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                             PyObject *Py_UNUSED(keywords)) {
    tp_tracker *tracker = (tp_tracker *)type->tp_alloc(type, 0);
    if (!tracker) {
        return NULL;
    }
    tracker->wake_at = LLONG_MAX;
    tracker->zero_bits = -1;
    tracker->requests_to_record = -1;
    tracker->home = getpid();
    tracker->steps = tp_steps_new(tp_thread_cpu_ns);
    tracker->deferred = tp_deferred_new();
    if (!tracker->steps || !tracker->deferred) {
        Py_DECREF(tracker);
        return PyErr_NoMemory();
    }
    return (PyObject *)tracker;
}

static void tracker_dealloc(PyObject *self) {
    tp_tracker *tracker = (tp_tracker *)self;
    stop_running(tracker);
    tp_steps_free(tracker->steps);
    free(tracker->deferred);
    Py_XDECREF(tracker->wake);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject tp_tracker_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.StepTracker",
    .tp_basicsize = sizeof(tp_tracker),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tracker_new,
    .tp_dealloc = tracker_dealloc,
    .tp_getset = (PyGetSetDef[]){{"count", tracker_count, NULL, NULL, NULL}, {0}},
    .tp_members =
        (PyMemberDef[]){
            {"wake", T_OBJECT_EX, offsetof(tp_tracker, wake), 0, NULL},
            {"shift_ns", T_LONGLONG, offsetof(tp_tracker, shift_ns), 0, NULL},
            {"wake_at", T_LONGLONG, offsetof(tp_tracker, wake_at), 0, NULL},
            {"wake_at_count", T_LONGLONG, offsetof(tp_tracker, wake_at_count), 0, NULL},
            {"zero_bits", T_INT, offsetof(tp_tracker, zero_bits), 0, NULL},
            {"wake_on_kinds", T_LONGLONG, offsetof(tp_tracker, wake_on_kinds), 0, NULL},
            {"requests_to_record", T_LONGLONG, offsetof(tp_tracker, requests_to_record), 0, NULL},
            {"recorded_requests_open", T_LONGLONG, offsetof(tp_tracker, recorded_requests_open),
             READONLY, NULL},
            {"deferred_steps", T_LONGLONG, offsetof(tp_tracker, deferred_steps), READONLY, NULL},
            {"events_seen", T_LONGLONG, offsetof(tp_tracker, events_seen), 0, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"start", tracker_start, METH_O, NULL},
            {"stop", tracker_stop, METH_NOARGS, NULL},
            {"step", tracker_step, METH_VARARGS, NULL},
            {"skip", tracker_skip, METH_O, NULL},
            {"may_start", tracker_may_start, METH_NOARGS, NULL},
            {"now", tracker_now, METH_NOARGS, NULL},
            {"lengths", tracker_lengths, METH_VARARGS, NULL},
            {"comes_alone", tracker_comes_alone, METH_O, NULL},
            {"steps_of", tracker_steps_of, METH_O, NULL},
            {"totals", tracker_totals, METH_NOARGS, NULL},
            {"requests", tp_describe_requests, METH_NOARGS, NULL},
            {"read", tracker_read, METH_NOARGS, NULL},
            {0},
        },
};

/* The parent's trackers stand still in a child, whose one thread has a new id. */
static void on_fork_in_child(void) {
    for (; tp_running_trackers; tp_running_trackers = tp_running_trackers->next) {
        tp_running_trackers->process = 0;
        tp_running_trackers->light = NULL;
        tp_running_trackers->steps->lock = (tp_lock){0};
    }
    tp_forget_thread_id();
}

int tp_add_steps(PyObject *module) {
    if (pthread_atfork(NULL, NULL, on_fork_in_child)) {
        PyErr_NoMemory();
        return -1;
    }
    return PyModule_AddType(module, &tp_tracker_type);
}

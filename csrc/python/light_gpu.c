/* Marks steps on the GPU with CUDA events, and gives each its span there once it has ended. */
#include "python/light.h"

enum {
    MOST_SAVED_MARKS = 64, /* of credit, and of debt within one step */
    MARKS_OF_A_STEP = 2,   /* the credit with which one may begin */
    INNER_MARK_PRICE = 4,  /* in marks, for one within a step: only long steps can spare that */
    SHORT_STEP = 12,       /* in marks' prices: a longer step can spare the time of several */
    KEEPING_UP = 4,        /* a GPU keeps up if a step's span is this many times its last delay */
    MOST_UNMARKED = 15,    /* starts in a row; a marked one corrects the two clocks' drift */
};

static struct {
    PyObject *current_stream; /* torch's, from a device; null until CUDA is initialised */
    bool capturing;           /* on any thread */
    bool busy;                /* a thread has let go of the GIL inside step_events.c */
} gpu;

static bool may_call_cuda(const tp_light *light) {
    return gpu.current_stream && light->marks_gpu && !gpu.capturing && !gpu.busy &&
           !PyErr_Occurred();
}

/* It lets go of the GIL, since a launch blocks while the GPU's queue is full. */
static tp_gpu_mark record_mark(void) {
    int device = tp_current_device();
    PyObject *index = device < 0 ? NULL : PyLong_FromLong(device);
    PyObject *address = index ? PyObject_CallOneArg(gpu.current_stream, index) : NULL;
    uintptr_t stream = address ? PyLong_AsUnsignedLongLong(address) : 0;
    Py_XDECREF(index);
    Py_XDECREF(address);
    tp_gpu_mark mark = {0};
    if (address && !PyErr_Occurred() && !gpu.busy) {
        gpu.busy = true;
        Py_BEGIN_ALLOW_THREADS;
        mark = tp_mark_stream(device, stream, tp_now);
        Py_END_ALLOW_THREADS;
        gpu.busy = false;
    }
    PyErr_Clear();
    return mark;
}

static bool has_begun(const tp_watched_thread *thread) {
    return thread->marks.first.number || thread->marks.began_unmarked;
}

static bool is_short(const tp_light *light, const tp_watched_thread *thread) {
    return thread->last_step_ns < SHORT_STEP * light->reading_gap_ns;
}

/* An idle GPU would wait while a mark is recorded at a step's start. The host's own clock tells
 * that moment too, as long as earlier marks tie it to the GPU's. */
static bool may_begin_unmarked(const tp_light *light, const tp_watched_thread *thread) {
    return is_short(light, thread) && thread->unmarked_starts < MOST_UNMARKED &&
           (light->gpu_keeps_up || thread->marks.before.number);
}

/* Events are paid for from a credit that grows with time, so short steps get them in turns. */
static bool affords_mark(tp_light *light, const tp_watched_thread *thread, tp_mark_place place,
                         int64_t now) {
    bool takes_turns = thread->last_step_ns < MARKS_OF_A_STEP * light->reading_gap_ns;
    int64_t price = takes_turns ? light->turn_gap_ns : light->reading_gap_ns;
    light->mark_credit_ns =
        tp_min(light->mark_credit_ns + now - light->credit_given_at, MOST_SAVED_MARKS * price);
    light->credit_given_at = now;
    int64_t least = has_begun(thread) ? -MOST_SAVED_MARKS : MARKS_OF_A_STEP;
    bool affords = light->mark_credit_ns >=
                   (place == TP_WITHIN_STEP ? MOST_SAVED_MARKS * 3 / 4 : least) * price;
    light->mark_credit_ns -= affords * price * (place == TP_WITHIN_STEP ? INNER_MARK_PRICE : 1);
    return affords;
}

/* Where the GPU keeps up, each mark's time adds to the step. Elsewhere, the one that an unmarked
 * start has paid for comes after the first phase, when the GPU has work. */
static bool wants_inner_mark(tp_light *light, const tp_watched_thread *thread, int64_t now) {
    if (light->gpu_keeps_up && is_short(light, thread)) {
        return false;
    }
    return (thread->marks.began_unmarked && !thread->marks.has_inner) ||
           affords_mark(light, thread, TP_WITHIN_STEP, now);
}

TP_EVERY_STEP void tp_light_mark_gpu(tp_light *light, tp_watched_thread *thread,
                                     tp_mark_place place) {
    if (!gpu.current_stream || thread->skips_marks ||
        (place == TP_BEGINS_STEP && has_begun(thread))) {
        return;
    }
    int64_t began = tp_now();
    tp_gpu_mark mark = {0};
    bool is_inner = place == TP_WITHIN_STEP;
    if (may_call_cuda(light) && (is_inner ? wants_inner_mark(light, thread, began)
                                          : affords_mark(light, thread, place, began))) {
        if (place == TP_BEGINS_STEP && may_begin_unmarked(light, thread)) {
            thread->marks.began_unmarked = began;
            return;
        }
        mark = record_mark();
        tp_allocator_stats stats;
        if (place == TP_MAY_END_STEP && mark.number && tp_read_allocator(mark.device + 1, &stats)) {
            thread->allocated_bytes = stats.requested;
        }
    }
    *(place == TP_BEGINS_STEP ? &thread->marks.first : &thread->marks.last) = mark;
    thread->marks.has_inner |= is_inner && mark.number;
    thread->skips_marks = !mark.number && !is_inner;
}

/* The span starts when the GPU had finished the step before, or when the host had launched this
 * one's first phase, whichever came later. False while the GPU is still at it. */
static bool finish_on_gpu(tp_light *light, const tp_step_on_gpu *sent) {
    tp_steps *steps = light->tracker->steps;
    const tp_step_marks *marks = &sent->marks;
    tp_gpu_moment before = {0};
    tp_gpu_moment first = {0};
    tp_gpu_moment last = {0};
    tp_mark_state state = tp_read_mark(marks->last, &last);
    int device = marks->last.device;
    bool has_before =
        marks->before.device == device && tp_read_mark(marks->before, &before) == TP_MARK_REACHED;
    bool has_first =
        marks->first.device == device && tp_read_mark(marks->first, &first) == TP_MARK_REACHED;
    if (state != TP_MARK_REACHED || !(has_before || has_first || marks->began_unmarked)) {
        return state != TP_MARK_PENDING;
    }
    int64_t start = has_before ? before.time : INT64_MIN;
    if (has_first) {
        start = tp_max(start, first.time - first.behind_ns);
    } else if (marks->began_unmarked) {
        start =
            tp_max(start, last.time - last.behind_ns - (last.host_time - marks->began_unmarked));
    }
    light->gpu_keeps_up = KEEPING_UP * last.behind_ns < last.time - start;
    int64_t behind_ns = 0;
    for (tp_gpu_mark mark = has_before ? marks->before : marks->first;
         mark.number && mark.number < marks->last.number; mark.number++) {
        tp_gpu_moment moment = {0};
        tp_read_mark(mark, &moment);
        behind_ns = tp_max(behind_ns, moment.behind_ns);
    }
    tp_step *step = tp_steps_take(steps, sent->kind, sent->number);
    if (step) {
        step->gpu_span_ns += tp_max(1, last.time - start);
        step->gpu_behind_ns = tp_max(step->gpu_behind_ns, behind_ns);
    }
    tp_lock_give(&steps->lock);
    return true;
}

void tp_light_settle(tp_light *light, bool collect) {
    if (collect && light->done_on_gpu < light->sent_to_gpu && may_call_cuda(light)) {
        int device = light->on_gpu[light->done_on_gpu % TP_MAX_STEPS_ON_GPU].marks.last.device;
        gpu.busy = true;
        Py_BEGIN_ALLOW_THREADS;
        tp_collect_marks(device);
        Py_END_ALLOW_THREADS;
        gpu.busy = false;
    }
    while (!gpu.busy && light->done_on_gpu < light->sent_to_gpu &&
           finish_on_gpu(light, &light->on_gpu[light->done_on_gpu % TP_MAX_STEPS_ON_GPU])) {
        light->done_on_gpu++;
    }
}

tp_step_marks tp_light_take_marks(tp_watched_thread *thread) {
    tp_step_marks marks = thread->marks;
    thread->unmarked_starts =
        marks.first.number ? 0 : thread->unmarked_starts + (marks.began_unmarked != 0);
    thread->marks = (tp_step_marks){.before = marks.last};
    thread->skips_marks = false;
    return marks;
}

void tp_light_send_to_gpu(tp_light *light, const tp_step_event *event, const tp_step_marks *marks) {
    if (marks->last.number && light->sent_to_gpu - light->done_on_gpu < TP_MAX_STEPS_ON_GPU) {
        light->on_gpu[light->sent_to_gpu++ % TP_MAX_STEPS_ON_GPU] =
            (tp_step_on_gpu){event->kind, event->number, *marks};
    }
    tp_light_settle(light, false);
}

/* ---- Functions ---- */

static PyObject *mark_gpu_with(PyObject *Py_UNUSED(module), PyObject *current_stream) {
    Py_XSETREF(gpu.current_stream, current_stream == Py_None ? NULL : Py_NewRef(current_stream));
    Py_RETURN_NONE;
}

static PyObject *set_capturing(PyObject *Py_UNUSED(module), PyObject *capturing) {
    gpu.capturing = capturing == Py_True;
    Py_RETURN_NONE;
}

int tp_add_light_gpu(PyObject *module) {
    static PyMethodDef functions[] = {{"mark_gpu_with", mark_gpu_with, METH_O, NULL},
                                      {"set_capturing", set_capturing, METH_O, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}

/* The Light type: starts, stops and reads the light level of one session. */
#include "python/light.h"

#include "core/threads.h"
#include "python/deferred.h"

#include <fcntl.h>
#include <structmember.h>
#include <unistd.h>

static bool is_ours(const tp_light *light) { return light->process == getpid(); }

/* With the steps that its tracker has deferred. */
static tp_light *caught_up(PyObject *self) {
    tp_light *light = (tp_light *)self;
    if (light->tracker && is_ours(light)) {
        tp_caught_up(light->tracker);
    }
    return light;
}

/* It keeps the GIL: the sampler never takes that, and ends within one sample. */
static void stop(tp_light *light) {
    if (!light->running) {
        return;
    }
    light->running = false;
    if (light->tracker && light->tracker->light == light) {
        light->tracker->light = NULL;
    }
    if (light->has_sampler && is_ours(light)) {
        sem_post(&light->stop);
        pthread_join(light->sampler, NULL);
    }
    light->has_sampler = false;
    for (int i = 0; is_ours(light) && i < light->thread_count; i++) {
        tp_samples_drain(&light->samples, &light->threads[i].queue);
    }
    if (light->resident_file >= 0 &&
        is_ours(light)) { /* a child may have closed it, and reused it */
        tp_light_read_resident(light);
        close(light->resident_file);
    }
    light->resident_file = -1;
}

static PyObject *light_stop(PyObject *self, PyObject *Py_UNUSED(unused)) {
    stop(caught_up(self));
    Py_RETURN_NONE;
}

/* Gives errno if stacks are to be sampled but cannot be, and else 0. */
static PyObject *light_start(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_light *light = caught_up(self);
    if (light->running || !is_ours(light) || light->cpu_share <= 0) {
        return PyErr_Format(PyExc_RuntimeError, "the light level cannot be started");
    }
    tp_calibrate_clock();
    light->running = true;
    light->resident_file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    light->rows_at_start = light->samples.row_count;
    light->thread_count = light->main_thread = 0;
    light->last_progress = tp_now();
    light->started_at = light->started_at ? light->started_at : light->last_progress;
    light->last_asked = 0;
    light->loops = false;
    tp_light_own_thread(light);
    if (light->tracker) {
        light->tracker->light = light;
    }
    int error = light->samples_stacks ? tp_prepare_stack_reading() : 0;
    if (light->samples_stacks && !error) {
        sem_init(&light->stop, 0, 0);
        light->has_sampler = tp_start_thread(&light->sampler, tp_run_sampler, light);
        error = light->has_sampler ? 0 : EAGAIN;
    }
    return PyLong_FromLong(error);
}

static PyObject *light_settle(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_light *light = caught_up(self);
    if (light->tracker && is_ours(light)) {
        tp_light_settle(light, true);
    }
    Py_RETURN_NONE;
}

static PyObject *light_stuck(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_light *light = caught_up(self);
    int64_t now = light->last_asked = tp_now();
    int64_t since = light->running ? tp_light_stuck_since(light, now) : 0;
    int main = light->main_thread;
    for (int i = 0; since && i < light->thread_count; i++) {
        main = light->threads[i].since == since && light->threads[i].phase ? i : main;
    }
    return Py_BuildValue("LLii", (long long)since, (long long)light->longest_step_ns,
                         light->threads[main].python.id, light->threads[main].phase);
}

static PyObject *light_slow_steps(PyObject *self, PyObject *argument) {
    size_t id = PyLong_AsSize_t(argument);
    const tp_watched_kind *kind = caught_up(self)->kinds[id % TP_MAX_STEP_KINDS];
    PyObject *list = PyErr_Occurred() ? NULL : PyList_New(0);
    int64_t count = kind ? kind->slow_count : 0;
    for (int64_t i = tp_max(0, count - TP_RECENT_SLOW_STEPS); i < count; i++) {
        size_t place = (size_t)(i % TP_RECENT_SLOW_STEPS);
        tp_append(&list, Py_BuildValue("LL", (long long)kind->slow[place].number,
                                       (long long)kind->slow[place].wall_ns));
    }
    return list;
}

static PyObject *light_peak_resident(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_light *light = (tp_light *)self;
    if (light->running && is_ours(light)) {
        tp_light_read_resident(light);
    }
    return PyLong_FromLongLong(light->peak_resident_bytes);
}

/* ---- Reading ---- */

static PyObject *light_history(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const tp_light *light = caught_up(self);
    tp_period *periods = NULL;
    size_t count = 0;
    size_t capacity = 0;
    for (int id = 0; light->tracker && id < TP_MAX_STEP_KINDS; id++) {
        const tp_watched_kind *kind = light->kinds[id];
        tp_steps *steps = light->tracker->steps;
        int64_t total = steps->kinds[id].totals.steps;
        if (!kind || total <= kind->in_history) {
            continue;
        }
        size_t more = tp_history_copy(&kind->history, NULL) + (size_t)(total - kind->in_history);
        if (!TP_RESERVE(periods, capacity, count + more)) {
            free(periods);
            return PyErr_NoMemory();
        }
        count += tp_history_copy(&kind->history, periods + count);
        for (int64_t number = kind->in_history; number < total; number++) {
            const tp_step *step = tp_steps_take(steps, id, number);
            if (step) {
                periods[count++] = tp_period_of(step);
            }
            tp_lock_give(&steps->lock);
        }
    }
    PyObject *bytes =
        PyBytes_FromStringAndSize((char *)periods, (Py_ssize_t)(count * sizeof *periods));
    free(periods);
    return bytes;
}

/* It is made under the lock, and Python's objects only afterwards: making one can run Python. */
typedef struct {
    tp_function *functions; /* their text stays where it is */
    tp_stack_frame *frames;
    tp_sample_row *rows; /* those of single steps come after all the others */
    size_t function_count, frame_count, row_count, summed_rows;
    int64_t taken, unread, capped;
} samples_copy;

static tp_sample_row row_of(int64_t kind, int64_t step, tp_sample sample) {
    return (tp_sample_row){kind, step, sample.frame, sample.phase, sample.state, sample.ns, 1};
}

static void *duplicate(const void *items, size_t count, size_t more, size_t item_bytes) {
    void *copy = malloc((count + more + 1) * item_bytes);
    return copy && count ? memcpy(copy, items, count * item_bytes) : copy;
}

static bool copy_samples(const tp_light *light, samples_copy *copy) {
    const tp_samples *own = &light->samples;
    size_t more = 0;
    for (int i = 0; i < light->thread_count; i++) {
        more += light->threads[i].queue.count;
    }
    for (int kind = 0; kind < TP_MAX_STEP_KINDS; kind++) {
        more += own->longest[kind] ? (size_t)TP_LONGEST_STEPS * TP_SAMPLES_OF_A_STEP : 0;
    }
    *copy = (samples_copy){duplicate(own->functions, own->function_count, 0, sizeof(tp_function)),
                           duplicate(own->frames, own->frame_count, 0, sizeof(tp_stack_frame)),
                           duplicate(own->rows, own->row_count, more, sizeof(tp_sample_row)),
                           own->function_count,
                           own->frame_count,
                           own->row_count,
                           0,
                           own->taken,
                           own->unread,
                           own->capped};
    if (!copy->functions || !copy->frames || !copy->rows) {
        return false;
    }
    for (int i = 0; i < light->thread_count; i++) {
        const tp_sample_queue *queue = &light->threads[i].queue;
        for (size_t at = 0; at < queue->count; at++) {
            copy->rows[copy->row_count++] = row_of(TP_NO_KIND, 0, queue->items[at]);
        }
    }
    copy->summed_rows = copy->row_count;
    for (int kind = 0; kind < TP_MAX_STEP_KINDS; kind++) {
        for (size_t i = 0; own->longest[kind] && i < TP_LONGEST_STEPS; i++) {
            const tp_sampled_step *step = &own->longest[kind]->steps[i];
            for (size_t at = 0; at < step->count; at++) {
                copy->rows[copy->row_count++] = row_of(kind, step->index, step->samples[at]);
            }
        }
    }
    return true;
}

static PyObject *describe_samples(const samples_copy *copy) {
    PyObject *functions = PyList_New(0);
    for (size_t i = 0; functions && i < copy->function_count; i++) {
        const char *name = copy->functions[i].name;
        tp_append(&functions, Py_BuildValue("ssi", name, name + strlen(name) + 1,
                                            copy->functions[i].first_line));
    }
    size_t single = copy->row_count - copy->summed_rows;
    return Py_BuildValue("Ny#y#y#LLL", functions, copy->frames,
                         (Py_ssize_t)(copy->frame_count * sizeof(tp_stack_frame)), copy->rows,
                         (Py_ssize_t)(copy->summed_rows * sizeof(tp_sample_row)),
                         copy->rows + copy->summed_rows,
                         (Py_ssize_t)(single * sizeof(tp_sample_row)), (long long)copy->taken,
                         (long long)copy->unread, (long long)copy->capped);
}

static PyObject *light_samples(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_light *light = caught_up(self);
    if (!is_ours(light)) {
        Py_RETURN_NONE;
    }
    samples_copy copy;
    tp_lock_take(&light->lock);
    bool copied = copy_samples(light, &copy);
    tp_lock_give(&light->lock);
    PyObject *result = copied ? describe_samples(&copy) : PyErr_NoMemory();
    free(copy.functions);
    free(copy.frames);
    free(copy.rows);
    return result;
}

/* ---- The type ---- */

static PyObject *light_sampler_ns(PyObject *self, void *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(((tp_light *)self)->sampler_cpu_ns);
}

static PyObject *light_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *tracker = NULL;
    const char *folder = NULL;
    if (!PyArg_ParseTuple(args, "Oy", &tracker, &folder)) {
        return NULL;
    }
    if (tracker != Py_None && !PyObject_TypeCheck(tracker, &tp_tracker_type)) {
        return PyErr_Format(PyExc_TypeError, "Light() takes a StepTracker or None");
    }
    tp_light *light = (tp_light *)type->tp_alloc(type, 0);
    if (!light) {
        return NULL;
    }
    light->process = getpid();
    light->resident_file = -1;
    light->tracker = tracker == Py_None ? NULL : (tp_tracker *)Py_NewRef(tracker);
    light->own_folder = strdup(folder);
    if (!light->own_folder) {
        Py_DECREF(light);
        return PyErr_NoMemory();
    }
    return (PyObject *)light;
}

static void light_dealloc(PyObject *self) {
    tp_light *light = (tp_light *)self;
    stop(light);
    if (is_ours(light)) { /* at a fork the sampler may have been halfway through changing them */
        tp_samples_free(&light->samples);
    }
    for (int id = 0; id < TP_MAX_STEP_KINDS; id++) {
        if (light->kinds[id]) {
            tp_history_free(&light->kinds[id]->history);
        }
        free(light->kinds[id]);
    }
    free(light->own_folder);
    Py_XDECREF(light->tracker);
    Py_XDECREF(light->on_error);
    Py_TYPE(self)->tp_free(self);
}

#define MEMBER(name, type) {#name, type, offsetof(tp_light, name), 0, NULL}

static PyTypeObject light_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.Light",
    .tp_basicsize = sizeof(tp_light),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = light_new,
    .tp_dealloc = light_dealloc,
    .tp_getset = (PyGetSetDef[]){{"sampler_ns", light_sampler_ns, NULL, NULL, NULL}, {0}},
    .tp_members =
        (PyMemberDef[]){
            MEMBER(on_error, T_OBJECT_EX),
            MEMBER(samples_stacks, T_BOOL),
            MEMBER(marks_gpu, T_BOOL),
            MEMBER(cpu_share, T_DOUBLE),
            MEMBER(first_interval_ns, T_LONGLONG),
            MEMBER(reading_gap_ns, T_LONGLONG),
            MEMBER(turn_gap_ns, T_LONGLONG),
            MEMBER(least_hang_ns, T_LONGLONG),
            MEMBER(steps_cost_ns, T_LONGLONG),
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"start", light_start, METH_NOARGS, NULL},
            {"stop", light_stop, METH_NOARGS, NULL},
            {"settle", light_settle, METH_NOARGS, NULL},
            {"stuck", light_stuck, METH_NOARGS, NULL},
            {"slow_steps", light_slow_steps, METH_O, NULL},
            {"peak_resident", light_peak_resident, METH_NOARGS, NULL},
            {"history", light_history, METH_NOARGS, NULL},
            {"samples", light_samples, METH_NOARGS, NULL},
            {0},
        },
};

int tp_add_light(PyObject *module) { return PyModule_AddType(module, &light_type); }

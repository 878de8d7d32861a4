#include "python/step_log.h"

#include <structmember.h>

enum { SLOWEST_OLDER = 16 };

typedef struct {
    int64_t index, start, end;
} step_time;

typedef struct {
    PyObject_HEAD
    PyObject *wake;
    long long shift_ns; /* added to the clock, for a benchmark to leave its pauses out */
    long long step_start;
    long long wake_at;
    int zero_bits;
    long long count; /* the index of the open step */
    int64_t first;
    step_time slowest_older[SLOWEST_OLDER]; /* a free place is of no length */
    int64_t least_older_ns;
    step_time ring[TP_MAX_STEPS];
} step_log;

static int64_t length(const step_time *step) { return step->end - step->start; }

/* True for one step in 2^zero_bits, and then for every smaller number of bits too, so ranks share
 * steps. A Fibonacci hash has its good bits at the top. It spaces the steps evenly, but in no
 * period that a program's own could match. */
static bool may_start(const step_log *log) {
    uint64_t hash = (uint64_t)log->count * UINT64_C(0x9E3779B97F4A7C15);
    return log->zero_bits >= 0 && log->zero_bits < 64 && hash <= UINT64_MAX >> log->zero_bits;
}

static step_time *fastest_older(step_log *log) {
    step_time *fastest = log->slowest_older;
    for (step_time *step = fastest; step < log->slowest_older + SLOWEST_OLDER; step++) {
        fastest = length(step) < length(fastest) ? step : fastest;
    }
    return fastest;
}

static PyObject *log_step(PyObject *self, PyObject *Py_UNUSED(unused)) {
    step_log *log = (step_log *)self;
    int64_t start = log->step_start;
    int64_t end = tp_max(start, tp_now() + log->shift_ns);
    step_time *place = &log->ring[(log->count - log->first) % TP_MAX_STEPS];
    if (log->count - log->first >= TP_MAX_STEPS && length(place) > log->least_older_ns) {
        *fastest_older(log) = *place;
        log->least_older_ns = length(fastest_older(log));
    }
    *place = (step_time){log->count++, start, end};
    log->step_start = end;
    if (TP_LIKELY(end < log->wake_at && !may_start(log)) || !log->wake) {
        Py_RETURN_NONE;
    }
    return PyObject_CallFunction(log->wake, "L", (long long)(end - start));
}

static PyObject *log_may_start(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(may_start((step_log *)self));
}

static PyObject *log_now(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLongLong(tp_now() + ((step_log *)self)->shift_ns);
}

static PyObject *log_clear(PyObject *self, PyObject *argument) {
    step_log *log = (step_log *)self;
    long long first = PyLong_AsLongLong(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    log->count = log->first = first;
    log->least_older_ns = 0;
    memset(log->slowest_older, 0, sizeof log->slowest_older);
    Py_RETURN_NONE;
}

static int64_t kept_of(const step_log *log, int64_t wanted) {
    return tp_max(0, tp_min(wanted, tp_min(log->count - log->first, TP_MAX_STEPS)));
}

static const step_time *newest(const step_log *log, int64_t back) {
    return &log->ring[(log->count - log->first - back) % TP_MAX_STEPS];
}

static PyObject *log_walls(PyObject *self, PyObject *argument) {
    const step_log *log = (step_log *)self;
    long long count = PyLong_AsLongLong(argument);
    PyObject *walls = PyErr_Occurred() ? NULL : PyList_New(0);
    for (int64_t back = kept_of(log, count); walls && back > 0; back--) {
        tp_append(&walls, PyLong_FromLongLong(length(newest(log, back))));
    }
    return walls;
}

static PyObject *log_read(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const step_log *log = (step_log *)self;
    step_time *steps = PyMem_Malloc((SLOWEST_OLDER + TP_MAX_STEPS) * sizeof *steps);
    if (!steps) {
        return PyErr_NoMemory();
    }
    size_t count = 0;
    for (size_t i = 0; i < SLOWEST_OLDER; i++) {
        steps[count] = log->slowest_older[i];
        count += length(&steps[count]) > 0;
    }
    for (int64_t back = kept_of(log, TP_MAX_STEPS); back > 0; back--) {
        steps[count++] = *newest(log, back);
    }
    PyObject *bytes = PyBytes_FromStringAndSize((char *)steps, (Py_ssize_t)(count * sizeof *steps));
    PyMem_Free(steps);
    return bytes;
}

static void log_dealloc(PyObject *self) {
    Py_XDECREF(((step_log *)self)->wake);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject step_log_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.StepLog",
    .tp_basicsize = sizeof(step_log),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = log_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"wake", T_OBJECT_EX, offsetof(step_log, wake), 0, NULL},
            {"shift_ns", T_LONGLONG, offsetof(step_log, shift_ns), 0, NULL},
            {"step_start", T_LONGLONG, offsetof(step_log, step_start), 0, NULL},
            {"wake_at", T_LONGLONG, offsetof(step_log, wake_at), 0, NULL},
            {"zero_bits", T_INT, offsetof(step_log, zero_bits), 0, NULL},
            {"count", T_LONGLONG, offsetof(step_log, count), READONLY, NULL},
            {0},
        },
    .tp_methods =
        (PyMethodDef[]){
            {"step", log_step, METH_NOARGS, NULL},
            {"may_start", log_may_start, METH_NOARGS, NULL},
            {"now", log_now, METH_NOARGS, NULL},
            {"clear", log_clear, METH_O, NULL},
            {"walls", log_walls, METH_O, NULL},
            {"read", log_read, METH_NOARGS, NULL},
            {0},
        },
};

int tp_add_step_log(PyObject *module) { return PyModule_AddType(module, &step_log_type); }

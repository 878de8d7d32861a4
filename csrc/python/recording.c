/* The Recording type: one recording of an engine, and reading it into plain objects. */
#include "python/deferred.h"

typedef struct {
    PyObject_HEAD
    tp_recording *recording;
    tp_tracker *tracker; /* null if the recording has its own */
    uint64_t generation;
    bool owns_engine; /* or else it is the live one */
} recording_object;

/* Null once it is closed, and in a forked child. */
static tp_recording *open_recording(PyObject *self) {
    recording_object *object = (recording_object *)self;
    bool alive = tp_live_engine() && object->generation == tp_live_generation();
    return alive || object->owns_engine ? object->recording : NULL;
}

static tp_recording *require_open(PyObject *self) {
    tp_recording *recording = open_recording(self);
    if (!recording) {
        PyErr_SetString(PyExc_RuntimeError, "the recording is closed");
    }
    return recording;
}

static PyObject *recording_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *given = NULL;
    int in_one_part = 0;
    if (!PyArg_ParseTuple(args, "Op", &given, &in_one_part)) {
        return NULL;
    }
    tp_engine *engine = tp_require_engine();
    recording_object *self = engine ? (recording_object *)type->tp_alloc(type, 0) : NULL;
    if (!self) {
        return NULL;
    }
    tp_tracker *tracker = Py_IS_TYPE(given, &tp_tracker_type) ? (tp_tracker *)given : NULL;
    self->generation = tp_live_generation();
    self->recording = tracker ? tp_recording_open_with(engine, tp_now(), tp_caught_up(tracker))
                              : tp_recording_open(engine, tp_now(), TP_STEP_CALLER);
    if (!self->recording) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->recording->in_one_part = in_one_part;
    if (tracker) {
        tp_recording_keep_slow_steps(self->recording, self->recording->start);
        self->tracker = (tp_tracker *)Py_NewRef(tracker);
        tracker->recording = self->recording;
        tracker->generation = self->generation;
        tracker->recorded_requests_open = 0;
    }
    return (PyObject *)self;
}

static void close_with_engine(tp_recording *recording) {
    tp_engine *engine = recording->engine;
    tp_recording_close(recording);
    tp_engine_free(engine);
}

static void close_recording(PyObject *self) {
    tp_recording *recording = open_recording(self);
    tp_tracker *tracker = ((recording_object *)self)->tracker;
    if (tracker && tracker->recording == ((recording_object *)self)->recording) {
        tracker->recording = NULL;
    }
    ((recording_object *)self)->recording = NULL;
    if (recording && ((recording_object *)self)->owns_engine) {
        close_with_engine(recording);
    } else if (recording) {
        tp_recording_close(recording);
    }
}

static PyObject *recording_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    close_recording(self);
    Py_RETURN_NONE;
}

static void recording_dealloc(PyObject *self) {
    close_recording(self);
    Py_XDECREF(((recording_object *)self)->tracker);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *recording_freeze(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_open(self);
    if (!recording) {
        return NULL;
    }
    if (recording->end) {
        tp_recording_thaw(recording);
    }
    PyThreadState *released = tp_release_gil_for(TP_ACQUIRE(&recording->engine->forest.count));
    bool frozen = tp_recording_freeze(recording, tp_now());
    tp_take_gil_back(released);
    return frozen ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *recording_thaw(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = open_recording(self);
    if (recording && recording->end) {
        tp_recording_thaw(recording);
    }
    Py_RETURN_NONE;
}

/* The module, the operator and the phase. */
static PyObject *describe_place(const tp_names *names, const tp_node *node) {
    bool in_op = node && (node->label.kind == TP_KIND_OP || node->label.kind == TP_KIND_MARKER);
    /* The outermost operator says more than the aten::empty inside it. */
    while (in_op && node->parent->label.kind == TP_KIND_OP &&
           node->parent->label.name->role == TP_ROLE_DISPATCHED) {
        node = node->parent;
    }
    return Py_BuildValue(
        "NNi", tp_decode_name(node && node->module ? node->module->label.name : names->none),
        tp_decode_name(in_op ? node->label.name : names->none),
        node ? node->label.phase : TP_PHASE_OTHER);
}

/* The GIL guards the compiled graphs, by which rows are split. */
static PyThreadState *release_gil_for_rows(const tp_recording *recording) {
    const tp_forest *forest = &recording->engine->forest;
    return tp_release_gil_for(forest->compiled ? 0 : TP_ACQUIRE(&forest->count));
}

/* All parts use the memory of one table, `room`. */
static PyObject *read_part(tp_recording *recording, size_t index, tp_table *room) {
    tp_part part = {.table = {.rows = room->rows, .capacity = room->capacity}};
    PyThreadState *released = release_gil_for_rows(recording);
    tp_recording_part(recording, index, &part);
    tp_take_gil_back(released);
    *room = part.table;
    PyObject *table = tp_copy_to_columns(room);
    PyObject *spans = table ? PyList_New(0) : NULL;
    PyObject *memory = spans ? PyList_New(0) : NULL;
    for (int device = 0; device < TP_MAX_DEVICES && spans && memory; device++) {
        const tp_interval *span = &part.spans[device];
        const tp_memory_use *use = &part.memory[device];
        if (span->start <= span->end) {
            tp_append(&spans,
                      Py_BuildValue("iLL", device, (long long)span->start, (long long)span->end));
        }
        if (spans && use->used) {
            tp_append(&memory,
                      Py_BuildValue("iLLLLN", device, (long long)use->start_bytes,
                                    (long long)use->peak.bytes, (long long)use->peak.reserved,
                                    (long long)use->peak.time,
                                    describe_place(&recording->engine->names, use->peak.node)));
        }
    }
    return Py_BuildValue("iLLLNNN", part.kind, (long long)part.steps, (long long)part.steps_ns,
                         (long long)part.wall_ns, table, spans, memory);
}

static tp_recording *require_frozen(PyObject *self) {
    tp_recording *recording = require_open(self);
    if (recording && !recording->end) {
        PyErr_SetString(PyExc_RuntimeError, "the recording has no end to read to");
        return NULL;
    }
    return recording;
}

static PyObject *recording_parts(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_frozen(self);
    if (!recording) {
        return NULL;
    }
    /* A node may also have rows of kernels and of memory. */
    tp_table room = tp_table_with_room(2 * (size_t)TP_ACQUIRE(&recording->engine->forest.count));
    PyObject *parts = PyList_New(0);
    for (size_t index = 0; parts && index < recording->part_count; index++) {
        tp_append(&parts, read_part(recording, index, &room));
    }
    tp_table_free(&room);
    return parts;
}

static PyObject *recording_bounds(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const tp_recording *recording = require_frozen(self);
    return recording ? Py_BuildValue("LL", (long long)recording->start, (long long)recording->end)
                     : NULL;
}

static PyObject *recording_steps(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_frozen(self);
    size_t count = 0;
    tp_step *steps = recording ? tp_steps_copy(recording->steps, recording->id, &count) : NULL;
    return recording ? tp_steps_to_bytes(steps, count) : NULL;
}

static PyObject *recording_step_totals(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_frozen(self);
    return recording ? tp_describe_step_totals(recording->steps, recording->end) : NULL;
}

static PyObject *recording_slow_steps(PyObject *self, PyObject *args) {
    int kind = 0;
    long long least_ns = 0;
    tp_recording *recording =
        PyArg_ParseTuple(args, "iL", &kind, &least_ns) ? require_frozen(self) : NULL;
    if (!recording) {
        return NULL;
    }
    /* Making objects can run Python, and so end a step: first comes all that needs the lock. */
    tp_slow_step steps[TP_MAX_SLOW_STEPS];
    tp_table tables[TP_MAX_SLOW_STEPS] = {0};
    size_t count = 0;
    PyThreadState *released = release_gil_for_rows(recording);
    pthread_mutex_lock(&recording->engine->recordings_lock);
    for (size_t i = 0; i < TP_MAX_SLOW_STEPS; i++) {
        const tp_slow_step *step = &recording->slow.places[i];
        if (step->to && step->kind == kind && step->wall_ns >= least_ns &&
            step->number < recording->steps_at_end) {
            tp_slow_step_rows(&recording->slow, step, &tables[count]);
            steps[count++] = *step;
        }
    }
    pthread_mutex_unlock(&recording->engine->recordings_lock);
    tp_take_gil_back(released);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < count; i++) {
        if (!list) {
            tp_table_free(&tables[i]);
            continue;
        }
        tp_append(&list,
                  Py_BuildValue("LLLLLN", (long long)steps[i].index, (long long)steps[i].wall_ns,
                                (long long)steps[i].paused_ns[TP_PAUSE_COLLECTING],
                                (long long)steps[i].paused_ns[TP_PAUSE_COMPILING],
                                (long long)steps[i].steps, tp_table_to_columns(&tables[i])));
    }
    return list;
}

static PyObject *recording_curves(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_open(self);
    PyObject *curves = recording ? PyList_New(0) : NULL;
    for (int device = 0; curves && device < TP_MAX_DEVICES; device++) {
        tp_curve_point points[TP_CURVE_POINTS];
        if (tp_recording_curve(recording, device, points)) {
            tp_append(&curves, Py_BuildValue("iy#", device, points, (Py_ssize_t)sizeof points));
        }
    }
    return curves;
}

static PyObject *recording_tallies(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_open(self);
    PyObject *counts = recording ? PyList_New(0) : NULL;
    for (tp_tally tally = 0; counts && tally < TP_TALLY_COUNT; tally++) {
        tp_append(&counts, PyLong_FromLongLong(tp_recording_tally(recording, tally)));
    }
    return counts;
}

static PyObject *recording_reported_launches(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_frozen(self);
    if (!recording) {
        return NULL;
    }
    return PyLong_FromLongLong(tp_gpu_reported_launches(
        &recording->engine->gpu, &recording->gpu_at_start, &recording->gpu_at_end));
}

static PyObject *recording_names(PyObject *self, PyObject *Py_UNUSED(unused)) {
    tp_recording *recording = require_open(self);
    PyObject *list = recording ? PyList_New(0) : NULL;
    for (uint32_t id = 0; list && id < TP_ACQUIRE(&recording->engine->names.count); id++) {
        tp_append(&list, tp_decode_name(recording->engine->names.by_id[id]));
    }
    return list;
}

static PyTypeObject recording_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.Recording",
    .tp_basicsize = sizeof(recording_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = recording_new,
    .tp_dealloc = recording_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"bounds", recording_bounds, METH_NOARGS, NULL},
            {"step_totals", recording_step_totals, METH_NOARGS, NULL},
            {"freeze", recording_freeze, METH_NOARGS, NULL},
            {"thaw", recording_thaw, METH_NOARGS, NULL},
            {"parts", recording_parts, METH_NOARGS, NULL},
            {"steps", recording_steps, METH_NOARGS, NULL},
            {"slow_steps", recording_slow_steps, METH_VARARGS, NULL},
            {"curves", recording_curves, METH_NOARGS, NULL},
            {"tallies", recording_tallies, METH_NOARGS, NULL},
            {"reported_launches", recording_reported_launches, METH_NOARGS, NULL},
            {"names", recording_names, METH_NOARGS, NULL},
            {"close", recording_close, METH_NOARGS, NULL},
            {0},
        },
};

PyObject *tp_adopt_recording(tp_recording *recording) {
    recording_object *self = (recording_object *)recording_type.tp_alloc(&recording_type, 0);
    if (!self) {
        close_with_engine(recording);
        return NULL;
    }
    self->recording = recording;
    self->owns_engine = true;
    return (PyObject *)self;
}

PyObject *tp_read_oom(tp_engine *engine) {
    tp_table table = {0};
    tp_builder builder;
    tp_builder_init(&builder, &engine->forest, &table);
    tp_oom oom = tp_ledger_oom(&engine->ledger, &builder);
    tp_builder_destroy(&builder);
    return Py_BuildValue("LiLLLNN", (long long)oom.time, oom.device, (long long)oom.request,
                         (long long)oom.live, (long long)oom.reserved,
                         describe_place(&engine->names, oom.node), tp_table_to_columns(&table));
}

/* The events are read straight into a bytes object: a second copy would be 5 MiB. */
static void *allocate_bytes(size_t size) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    return bytes ? PyBytes_AS_STRING(bytes) : NULL;
}

PyObject *tp_read_timeline(tp_engine *engine, int64_t since, bool unspilled_only) {
    tp_timeline_copy copy;
    if (!tp_timeline_read(&engine->timeline, since, unspilled_only, allocate_bytes, &copy)) {
        return NULL;
    }
    PyObject *bytes = (PyObject *)((char *)copy.events - offsetof(PyBytesObject, ob_sval));
    _PyBytes_Resize(&bytes, (Py_ssize_t)(copy.count * sizeof(tp_event)));
    return Py_BuildValue("NLL", bytes, (long long)copy.spilled_events,
                         (long long)copy.forgotten_until);
}

static PyObject *read_oom(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    tp_engine *engine = tp_require_engine();
    return engine ? tp_read_oom(engine) : NULL;
}

static PyObject *read_timeline(PyObject *Py_UNUSED(module), PyObject *args) {
    long long since = 0;
    int unspilled_only = 0;
    tp_engine *engine = tp_require_engine();
    if (!engine || !PyArg_ParseTuple(args, "Lp", &since, &unspilled_only)) {
        return NULL;
    }
    return tp_read_timeline(engine, since, unspilled_only);
}

int tp_add_recording(PyObject *module) {
    static PyMethodDef functions[] = {
        {"read_oom", read_oom, METH_NOARGS, NULL},
        {"read_timeline", read_timeline, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddType(module, &recording_type) || PyModule_AddFunctions(module, functions);
}

/* What a running job tells others of its steps: for each kind the newest, the newest slow ones, a
 * histogram of their lengths, and the sum of each of their fields. A reading costs only the steps
 * since the last. */
#include "python/deferred.h"

enum {
    MAX_BUCKETS = 32,
    FIELDS = sizeof(tp_step) / sizeof(int64_t),
    SLOW_STEPS = 4,
    WARMUP_STEPS = 8,
    LEAST_DELAY_NS = 1000000, /* of a slow step: less is the machine's noise */
};

typedef struct {
    int64_t steps;
    int64_t length_ns;
    int64_t buckets[MAX_BUCKETS]; /* by the first bound that is not below the length */
    int64_t fields[FIELDS];       /* unknown values are left out, and times of day overflow */
    int64_t typical_ns;           /* follows the median */
    int64_t gpu_span_ns, allocated_bytes; /* the last that were measured */
    int64_t slow_count;
    tp_step slow[SLOW_STEPS]; /* the newest */
} step_sums;

typedef struct {
    const int64_t *ns;
    size_t count;
} bucket_bounds;

/* Short steps are measured on the GPU in turns. The others take the last measurement. */
static tp_step filled_in(const step_sums *sums, tp_step step) {
    step.gpu_span_ns = step.gpu_span_ns || step.runs_on ? step.gpu_span_ns : sums->gpu_span_ns;
    step.allocated_bytes = step.allocated_bytes ? step.allocated_bytes : sums->allocated_bytes;
    return step;
}

/* A step that ends with its call may only have launched its work. */
static int64_t length_of(const tp_step *step) {
    return tp_max(step->end - step->start, step->runs_on ? 0 : step->gpu_span_ns);
}

static void keep_if_slow(step_sums *sums, const tp_step *step) {
    int64_t length = length_of(step);
    int64_t typical = sums->typical_ns;
    if (!typical || sums->steps < WARMUP_STEPS) {
        sums->typical_ns = typical ? tp_min(typical, length) : length;
        return;
    }
    if (length - typical > tp_max(typical / 2, LEAST_DELAY_NS)) {
        sums->slow[sums->slow_count++ % SLOW_STEPS] = *step;
    }
    sums->typical_ns += (length > typical ? 1 : -1) * ((typical / 16) + 1);
}

static void add_step(step_sums *sums, const tp_step *listed, bucket_bounds bounds) {
    const tp_step filled = filled_in(sums, *listed);
    const tp_step *step = &filled;
    bool is_slow = sums->gpu_span_ns && step->gpu_span_ns > 2 * sums->gpu_span_ns;
    /* One slow step stands for no others. */
    sums->gpu_span_ns = is_slow ? sums->gpu_span_ns * 5 / 4 : step->gpu_span_ns;
    sums->allocated_bytes = step->allocated_bytes;
    int64_t fields[FIELDS];
    memcpy(fields, step, sizeof fields);
    for (size_t i = 0; i < FIELDS; i++) {
        sums->fields[i] = (int64_t)((uint64_t)sums->fields[i] + (uint64_t)tp_max(0, fields[i]));
    }
    size_t bucket = 0;
    while (bucket < bounds.count && bounds.ns[bucket] < length_of(step)) {
        bucket++;
    }
    keep_if_slow(sums, step);
    sums->buckets[bucket]++;
    sums->length_ns += length_of(step);
    sums->steps++;
}

/* The newest step may still be extended, so it is added only to the copy that is returned. The
 * `newest` list has room for `most`. */
static step_sums read_kind(const tp_step_kind *kind, step_sums *kept, bucket_bounds bounds,
                           tp_step *newest, int64_t most, size_t *listed) {
    int64_t count = kind->totals.steps;
    int64_t first = kind->ring ? tp_max(0, count - kind->capacity) : count;
    if (kept->steps > tp_max(0, count - 1)) { /* they turned out to be parts of one step */
        *kept = (step_sums){0};
    }
    kept->steps = tp_max(kept->steps, first);
    while (kept->steps < count - 1) {
        add_step(kept, &kind->ring[kept->steps % kind->capacity], bounds);
    }
    step_sums sums = *kept;
    if (sums.steps < count) {
        add_step(&sums, &kind->ring[sums.steps % kind->capacity], bounds);
    }
    for (int64_t number = tp_max(first, count - most); number < count; number++) {
        newest[(*listed)++] = filled_in(&sums, kind->ring[number % kind->capacity]);
    }
    return sums;
}

static PyObject *describe_kinds(tp_steps *steps, step_sums *kept, bucket_bounds bounds,
                                tp_step *newest, int64_t most) {
    tp_step ended[TP_MAX_LOOPS]; /* which only their loop's next step would close */
    size_t ended_count = 0;
    for (int loop = 0; loop < steps->loop_count; loop++) {
        ended_count += tp_steps_peek(steps, loop, &ended[ended_count]);
    }
    PyObject *kinds = PyList_New(0);
    for (int kind = 0; kind < steps->kind_count; kind++) {
        size_t listed = 0;
        tp_lock_take(&steps->lock);
        step_sums sums = read_kind(&steps->kinds[kind], &kept[kind], bounds, newest, most, &listed);
        tp_lock_give(&steps->lock);
        for (size_t i = 0; i < ended_count; i++) {
            if (ended[i].kind == kind) {
                add_step(&sums, &ended[i], bounds);
                newest[listed++] = filled_in(&sums, ended[i]);
            }
        }
        if (sums.steps) {
            tp_append(
                &kinds,
                Py_BuildValue("iLLy#y#y#y#", kind, (long long)sums.steps, (long long)sums.length_ns,
                              sums.buckets, (Py_ssize_t)((bounds.count + 1) * sizeof(int64_t)),
                              sums.fields, (Py_ssize_t)sizeof sums.fields, newest,
                              (Py_ssize_t)(listed * sizeof *newest), sums.slow,
                              (Py_ssize_t)(tp_min(sums.slow_count, SLOW_STEPS) * sizeof(tp_step))));
        }
    }
    return kinds;
}

static PyObject *read_step_status(PyObject *Py_UNUSED(module), PyObject *args) {
    tp_tracker *tracker = NULL;
    PyObject *state = NULL;
    const char *raw_bounds = NULL;
    Py_ssize_t size = 0;
    unsigned short most = 0;
    if (!PyArg_ParseTuple(args, "O!Yy#H", &tp_tracker_type, &tracker, &state, &raw_bounds, &size,
                          &most)) {
        return NULL;
    }
    int64_t bounds[MAX_BUCKETS - 1];
    size = tp_min(size, sizeof bounds);
    memcpy(bounds, raw_bounds, (size_t)size);
    const Py_ssize_t state_size = TP_MAX_STEP_KINDS * sizeof(step_sums);
    if (PyByteArray_GET_SIZE(state) != state_size) {
        if (PyByteArray_Resize(state, state_size) < 0) {
            return NULL;
        }
        memset(PyByteArray_AS_STRING(state), 0, state_size);
    }
    tp_step *newest = malloc((most + (size_t)TP_MAX_LOOPS) * sizeof *newest);
    if (!newest) {
        return PyErr_NoMemory();
    }
    PyObject *kinds =
        describe_kinds(tp_caught_up(tracker), (step_sums *)PyByteArray_AS_STRING(state),
                       (bucket_bounds){bounds, (size_t)size / sizeof *bounds}, newest, most);
    free(newest);
    return kinds;
}

/* So that a tracker that starts in the middle of a job finds the same steps from the first. */
static PyObject *copy_step_rules(PyObject *Py_UNUSED(module), PyObject *args) {
    tp_tracker *from = NULL;
    tp_tracker *to = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &tp_tracker_type, &from, &tp_tracker_type, &to)) {
        return NULL;
    }
    tp_caught_up(from);
    tp_stop_deferring(to);
    if (from->steps->source != TP_STEP_CALLER) {
        to->steps->source = from->steps->source;
    }
    to->steps->trains = from->steps->trains;
    to->steps->evaluations_in_pass = from->steps->evaluations_in_pass;
    to->steps->decodes_for_sure = from->steps->decodes_for_sure;
    to->steps->false_decodes = from->steps->false_decodes;
    memcpy(to->steps->remembered, from->steps->remembered, sizeof to->steps->remembered);
    return PyBool_FromLong(to->steps->trains);
}

int tp_add_step_status(PyObject *module) {
    static PyMethodDef functions[] = {
        {"read_step_status", read_step_status, METH_VARARGS, NULL},
        {"copy_step_rules", copy_step_rules, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

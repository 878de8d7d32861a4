/* The Request type: a context manager for one request. While a step tracker runs, a request is a
 * step of the kind of its name, and a region with a reserved tag. Otherwise it does nothing. */
#include "python/requests.h"

#include "core/requests.h"
#include "python/deferred.h"
#include "python/region_frames.h"
#include "python/tasks.h"

enum { MAX_TRACKERS = 4 };

typedef struct {
    tp_tracker *tracker;
    tp_open_request request;
    int64_t recording; /* the id of the tracker's recording that has its work, or 0 */
} tracked_request;

typedef struct {
    PyObject_HEAD
    PyObject *name, *id;       /* strings; the id may be None */
    long long samples, tokens; /* -1 where the caller gave none */
    bool open, running;
    tp_region_frame frame; /* it has a call, and owns it and its name, while it is tracked */
    tracked_request tracked[MAX_TRACKERS];
    size_t tracked_count;
} request_object;

static void add_count(int64_t *sum, int64_t count) {
    *sum = count < 0 ? *sum : tp_max(0, *sum) + count;
}

/* Samples and tokens are those of its first model. Generating calls that again on the same samples,
 * with one position or with one more than before. */
void tp_request_saw_model(tp_region_call *request, PyObject *module, const tp_model_call *call,
                          int64_t time_ns) {
    tp_request_inputs *inputs = &request->request->inputs;
    if (!inputs->model || inputs->model == call->model) {
        bool generates = inputs->model && (call->has_cache || !call->positions_may_be_a_batch) &&
                         (call->positions == 1 || call->positions == inputs->positions + 1);
        add_count(&inputs->samples, generates ? -1 : call->samples);
        add_count(&inputs->tokens, call->tokens);
        inputs->model = call->model;
        inputs->positions = call->positions;
    }
    if (!request->request->is_recorded) {
        tp_request_add_compute(request, time_ns);
        tp_request_add_part(request, TP_KIND_MODULE, Py_TYPE(module)->tp_name, time_ns);
    }
}

/* As UTF-8 without zero bytes, and at least as long as any limit on a name or an id. */
static PyObject *encode(PyObject *text) {
    PyObject *start = PyUnicode_Substring(text, 0, TP_MAX_KIND_NAME_BYTES);
    PyObject *bytes = start ? PyUnicode_AsEncodedString(start, "utf-8", "replace") : NULL;
    Py_XDECREF(start);
    if (bytes && strlen(PyBytes_AS_STRING(bytes)) < (size_t)PyBytes_GET_SIZE(bytes)) {
        Py_SETREF(bytes, PyObject_CallMethod(bytes, "replace", "y#y", "", (Py_ssize_t)1, " "));
    }
    return bytes;
}

static void forget_trackers(request_object *self) {
    while (self->tracked_count) {
        Py_DECREF(self->tracked[--self->tracked_count].tracker);
    }
}

/* A policy may open a recording for a kind that it has not seen yet. False after an interrupt. */
static bool announce(request_object *self, const char *name) {
    for (tp_tracker *one = tp_running_trackers; one && self->tracked_count < MAX_TRACKERS;
         one = one->next) {
        int kind = tp_steps_kind_named(one->steps, name);
        if (kind >= TP_FIRST_NAMED_KIND) {
            self->tracked[self->tracked_count++] =
                (tracked_request){.tracker = (tp_tracker *)Py_NewRef(one), .request.kind = kind};
        }
    }
    for (tracked_request *at = self->tracked; at < self->tracked + self->tracked_count; at++) {
        tp_step_event event = {.loop = -1, .may_change = true, .next_kind = at->request.kind};
        at->tracker->events_seen++;
        if (at->tracker->process && !tp_tracker_follow(at->tracker, tp_now(), event)) {
            return false;
        }
    }
    return true;
}

static void begin_in_tracker(tracked_request *tracked, tp_request *request) {
    tp_tracker *tracker = tracked->tracker;
    int64_t now = tp_now();
    tp_step_event event = tp_steps_begin_request(tp_stop_deferring(tracker), tracked->request.kind,
                                                 now + tracker->shift_ns, &tracked->request);
    request->is_first |= tracked->request.is_first;
    tp_recording *recording = tp_tracker_recording(tracker);
    if (recording) {
        tp_recording_follow(recording, now, event);
    }
    if (recording && tracker->requests_to_record) {
        tracker->requests_to_record -= tracker->requests_to_record > 0;
        tracker->recorded_requests_open++;
        tracked->recording = recording->id;
        request->is_recorded = true;
    }
}

static void start_running(request_object *self, bool resumed, bool in_task) {
    self->running = true;
    tp_region_frame_enter(&self->frame, TP_REACH_TASK, resumed);
    if (in_task) {
        tp_region_frame_add_to_task(&self->frame);
    }
}

static bool begin(request_object *self) {
    PyObject *name = encode(self->name);
    PyObject *id = name && self->id != Py_None ? encode(self->id) : NULL;
    tp_region_frame *frame = &self->frame;
    if (name && !PyErr_Occurred() && announce(self, PyBytes_AS_STRING(name)) &&
        self->tracked_count) {
        /* The tracker's name, which may be cut or be "(other)", leads back to its kind. */
        const tracked_request *first = self->tracked;
        frame->name = PyBytes_FromString(first->tracker->steps->kinds[first->request.kind].name);
        frame->call = frame->name ? tp_request_new(id ? PyBytes_AS_STRING(id) : "") : NULL;
    }
    Py_XDECREF(name);
    Py_XDECREF(id);
    if (!frame->call) {
        Py_CLEAR(frame->name);
        forget_trackers(self);
        return !PyErr_Occurred() || tp_ignore_memory_error();
    }
    tp_request *request = frame->call->request;
    for (size_t i = 0; i < self->tracked_count; i++) {
        begin_in_tracker(&self->tracked[i], request);
    }
    frame->owner = request->is_first ? TP_FIRST_REQUEST_TAG : TP_REQUEST_TAG;
    frame->generation = request->is_recorded ? tp_live_generation() : 0;
    tp_region_begin();
    start_running(self, false, true);
    return true;
}

/* False after an interrupt in a policy, which is only woken with `may_wake`. */
static bool end(request_object *self, bool may_wake) {
    tp_region_call *call = self->frame.call;
    tp_request *request = call->request;
    int64_t now = tp_now();
    tp_region_frame_leave(&self->frame, now);
    tp_region_end(call);
    tp_region_frame_after_fork(&self->frame, call);
    self->running = false;
    self->frame.call = NULL;
    tp_step step = {.samples = self->samples < 0 ? request->inputs.samples : self->samples,
                    .tokens = self->tokens < 0 ? request->inputs.tokens : self->tokens,
                    .padding = -1,
                    .context = -1,
                    .positions = -1,
                    .compute_ns = tp_request_finish(request),
                    .request = (intptr_t)call};
    tp_step_event events[MAX_TRACKERS] = {0};
    bool is_among_slowest = false;
    for (size_t i = 0; i < self->tracked_count; i++) {
        const tracked_request *tracked = &self->tracked[i];
        tp_tracker *tracker = tracked->tracker;
        step.end = now + tracker->shift_ns;
        if (tracker->process) {
            events[i] = tp_steps_end_request(tp_stop_deferring(tracker), &tracked->request,
                                             tp_own_thread_id(), step, &is_among_slowest);
        }
        tp_recording *recording = tp_tracker_recording(tracker);
        if (events[i].closed && recording && recording->id == tracked->recording) {
            tracker->recorded_requests_open--;
            tp_recording_count_request(recording, events[i], request->is_first);
        }
    }
    if (!is_among_slowest) {
        tp_request_drop_parts(request);
    }
    tp_region_call_release(call);
    bool ok = true;
    for (size_t i = 0; may_wake && i < self->tracked_count; i++) {
        ok &= !events[i].closed || tp_tracker_follow(self->tracked[i].tracker, now, events[i]);
    }
    forget_trackers(self);
    Py_CLEAR(self->frame.name);
    tp_region_frame_clear(&self->frame);
    return ok;
}

static PyObject *request_enter(PyObject *object, PyObject *Py_UNUSED(unused)) {
    request_object *self = (request_object *)object;
    if (self->open) {
        return PyErr_Format(PyExc_RuntimeError,
                            "request %R is open already: call request() once per `with`",
                            self->name);
    }
    self->open = true;
    if (tp_running_trackers && !begin(self)) {
        self->open = false;
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *request_exit(PyObject *object, PyObject *const *Py_UNUSED(args),
                              Py_ssize_t Py_UNUSED(count)) {
    request_object *self = (request_object *)object;
    bool ok = !self->frame.call || end(self, true);
    self->open = false;
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *request_suspend(PyObject *object, PyObject *Py_UNUSED(unused)) {
    request_object *self = (request_object *)object;
    if (self->running) {
        self->running = false;
        tp_region_frame_leave(&self->frame, tp_now());
        tp_task_remove_region(self->frame.call);
        tp_region_frame_clear(&self->frame);
    }
    Py_RETURN_NONE;
}

/* `closing` is as for a region. */
static PyObject *request_resume(PyObject *object, PyObject *closing) {
    request_object *self = (request_object *)object;
    if (self->frame.call && !self->running) {
        start_running(self, true, closing != Py_True);
    }
    Py_RETURN_NONE;
}

static PyObject *request_arguments(PyObject *object, PyObject *Py_UNUSED(unused)) {
    const request_object *self = (request_object *)object;
    return Py_BuildValue("OOLL", self->name, self->id, self->samples, self->tokens);
}

static PyObject *request_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *name = NULL;
    PyObject *id = NULL;
    long long samples = -1;
    long long tokens = -1;
    if (!PyArg_ParseTuple(args, "UOLL", &name, &id, &samples, &tokens)) {
        return NULL;
    }
    id = id == Py_None ? Py_NewRef(id) : PyObject_Str(id);
    request_object *self = id ? (request_object *)type->tp_alloc(type, 0) : NULL;
    if (!self) {
        Py_XDECREF(id);
        return NULL;
    }
    self->name = Py_NewRef(name);
    self->id = id;
    self->samples = samples;
    self->tokens = tokens;
    return (PyObject *)self;
}

static void request_dealloc(PyObject *object) {
    request_object *self = (request_object *)object;
    if (self->frame.call) {
        end(self, false);
    }
    Py_DECREF(self->name);
    Py_DECREF(self->id);
    Py_TYPE(object)->tp_free(object);
}

static PyTypeObject request_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchprof._core.Request",
    .tp_basicsize = sizeof(request_object),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = request_new,
    .tp_dealloc = request_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"__enter__", request_enter, METH_NOARGS, NULL},
            {"__exit__", TP_FASTCALL(request_exit), METH_FASTCALL, NULL},
            {"suspend", request_suspend, METH_NOARGS, NULL},
            {"resume", request_resume, METH_O, NULL},
            {"_arguments", request_arguments, METH_NOARGS, NULL},
            {0},
        },
};

int tp_add_requests(PyObject *module) {
    return PyModule_AddType(module, &request_type) ||
           PyModule_AddIntConstant(module, "SLOWEST_REQUESTS", TP_SLOWEST_REQUESTS);
}

/* ---- Reading ---- */

static PyObject *decode(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

static PyObject *describe_slow_request(const char *name, tp_step step) {
    const tp_request *request = tp_request_of(&step)->request;
    PyObject *parts = PyList_New(0);
    for (size_t i = 0; parts && i < request->part_count; i++) {
        const tp_request_part *part = &request->parts[i];
        tp_append(&parts, Py_BuildValue("NiLL", decode(part->name), part->kind,
                                        (long long)part->calls, (long long)part->time_ns));
    }
    tp_add_requests_gpu_work(&step);
    return parts ? Py_BuildValue("NNLLLLLNNN", decode(name), decode(request->id),
                                 (long long)step.index, (long long)step.start,
                                 (long long)(tp_max(step.end, step.gpu_end) - step.start),
                                 (long long)step.compute_ns, (long long)step.gpu_ns,
                                 PyBool_FromLong(request->is_recorded),
                                 PyBool_FromLong(request->is_first), parts)
                 : NULL;
}

/* Requests come and go only under the GIL, which this keeps by running no garbage collection. */
PyObject *tp_describe_requests(PyObject *tracker, PyObject *Py_UNUSED(unused)) {
    tp_steps *steps = ((tp_tracker *)tracker)->steps;
    size_t count = 0;
    tp_step *listed =
        steps->kind_count > TP_FIRST_NAMED_KIND ? tp_steps_copy(steps, 0, &count) : NULL;
    int collecting = PyGC_Disable();
    PyObject *starts = PyList_New(0);
    PyObject *ids = PyList_New(0);
    PyObject *slowest = PyList_New(0);
    for (size_t i = 0; i < count; i++) {
        const tp_region_call *call = tp_request_of(&listed[i]);
        if (call && call->request->id[0]) {
            tp_append(&starts, PyLong_FromLongLong(listed[i].start));
            tp_append(&ids, decode(call->request->id));
        }
    }
    free(listed);
    for (const tp_step_kind *kind = steps->kinds; kind < steps->kinds + steps->kind_count; kind++) {
        for (size_t i = 0; i < TP_SLOWEST_REQUESTS; i++) {
            if (kind->slowest_requests[i].request) {
                tp_append(&slowest, describe_slow_request(kind->name, kind->slowest_requests[i]));
            }
        }
    }
    if (collecting) {
        PyGC_Enable();
    }
    return Py_BuildValue("NNN", starts, ids, slowest);
}

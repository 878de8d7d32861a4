/* Sees every call of a torch.nn.Module, by standing in for the vectorcall pointer of
 * Module._call_impl. Unlike a hook or a patched __call__, torch.compile cannot see that. */
#include "python/model_calls.h"
#include "python/requests.h"
#include "python/tasks.h"

enum { FIRST_SWEEP = 1024 };

typedef struct {
    PyObject *reference; /* weak: an address alone may be another module's by now */
    const tp_name *name; /* null for a module that is not shown */
    bool wraps;
    bool borrows_path; /* it is in no tree, and `name` is only its class */
    /* What the next module's call read last time, which the cache has mostly lost since. These
     * may have been freed, and are only for prefetching. */
    struct {
        const void *slot, *known, *reference, *name;
    } next;
} __attribute__((aligned(64))) known_module;

static struct {
    PyFunctionObject *function;
    vectorcallfunc original;
    PyThreadState *in_model;   /* the last thread to begin an outermost call, until it ends */
    uint64_t in_model_version; /* its `context_ver` then, which a switch of greenlets changes */
    uint64_t inner_calls;      /* within those, while nothing recorded */
    PyObject *namer;
    tp_map known;
    known_module *latest;
    size_t next_sweep;
} hook = {.next_sweep = FIRST_SWEEP};

static PyObject *referent(const known_module *known) {
    return ((PyWeakReference *)known->reference)->wr_object;
}

static uint64_t key_of(const PyObject *module) { return tp_mix(0, (uintptr_t)module); }

static known_module *find(const PyObject *module) {
    known_module *known = tp_map_get(&hook.known, key_of(module)).pointer;
    return known && referent(known) == module ? known : NULL;
}

static void look_ahead(known_module *known, const PyObject *module) {
    if (hook.latest && hook.latest->next.known != known) {
        hook.latest->next.slot = &hook.known.slots[key_of(module) & hook.known.mask];
        hook.latest->next.known = known;
        hook.latest->next.reference = &((PyWeakReference *)known->reference)->wr_object;
        hook.latest->next.name = known->name;
    }
    hook.latest = known;
    __builtin_prefetch(known->next.slot);
    __builtin_prefetch(known->next.known);
    __builtin_prefetch(known->next.reference);
    __builtin_prefetch(known->next.name);
}

static void discard(known_module *known) {
    hook.latest = NULL;
    if (known) {
        Py_DECREF(known->reference);
        free(known);
    }
}

static void sweep(bool keep_living) {
    tp_map former = hook.known;
    hook.known = (tp_map){0};
    for (size_t i = 0; former.slots && i <= former.mask; i++) {
        known_module *known = former.slots[i].value.pointer;
        if (known && !(keep_living && referent(known) != Py_None &&
                       tp_map_put(&hook.known, former.slots[i].key, former.slots[i].value))) {
            discard(known);
        }
    }
    tp_map_free(&former);
    hook.next_sweep = FIRST_SWEEP + (2 * hook.known.count);
}

void tp_forget_modules(void) { sweep(false); }

static PyObject *name_module(PyObject *Py_UNUSED(self), PyObject *args) {
    PyObject *module = NULL;
    PyObject *path = NULL;
    int wraps = 0;
    int borrows_path = 0;
    if (!PyArg_ParseTuple(args, "OOpp", &module, &path, &wraps, &borrows_path)) {
        return NULL;
    }
    known_module made = {
        .reference = PyWeakref_NewRef(module, NULL), .wraps = wraps, .borrows_path = borrows_path};
    tp_engine *engine = tp_live_engine(); /* another thread may have stopped it */
    if (made.reference && engine && path != Py_None) {
        made.name = tp_intern_object(engine, path);
    }
    if (!made.reference || !engine || PyErr_Occurred()) {
        Py_XDECREF(made.reference);
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    known_module *known = aligned_alloc(_Alignof(known_module), sizeof *known);
    if (!known) {
        tp_tally_add(&engine->tallies, TP_TALLY_FAILED_ALLOCATIONS, 1);
        Py_DECREF(made.reference);
        Py_RETURN_NONE;
    }
    *known = made;
    if (hook.known.count >= hook.next_sweep) {
        sweep(true);
    }
    known_module *former = tp_map_get(&hook.known, key_of(module)).pointer;
    bool stored = tp_map_put(&hook.known, key_of(module), (tp_value){.pointer = known});
    tp_tally_add(&engine->tallies, TP_TALLY_FAILED_ALLOCATIONS, !stored);
    discard(stored ? former : known);
    Py_RETURN_NONE;
}

const tp_name *tp_module_name(const PyObject *module) {
    const known_module *known = tp_live_engine() ? find(module) : NULL;
    return known ? known->name : NULL;
}

static PyObject *module_name(PyObject *Py_UNUSED(self), PyObject *module) {
    const tp_name *name = tp_module_name(module);
    return name ? tp_decode_name(name) : Py_NewRef(Py_None);
}

/* False with an exception, which can only be an interrupt: the namer catches the rest. */
static bool introduce(PyObject *module) {
    const tp_thread *thread = tp_live_thread();
    bool muted = !thread || (thread->top->context.flags & TP_CONTEXT_MUTED);
    PyObject *inside_another = thread && thread->top->node->module ? Py_True : Py_False;
    tp_live_done();
    if (!hook.namer || muted) {
        return true;
    }
    PyObject *namer = Py_NewRef(hook.namer);
    PyObject *result = PyObject_CallFunctionObjArgs(namer, module, inside_another, NULL);
    Py_DECREF(namer);
    Py_XDECREF(result);
    return result != NULL;
}

/* Anew at each call, since one such module may serve every layer. */
TP_APART static const tp_name *under_caller(const tp_name *of_class) {
    tp_thread *thread = tp_live_thread();
    const tp_node *caller = thread ? thread->top->node->module : NULL;
    const tp_name *name = of_class;
    if (caller) {
        char path[TP_MAX_NAME_BYTES + 1];
        int length = snprintf(path, sizeof path, "%s.<%s>", caller->label.name->text, name->text);
        name = tp_intern_text(&thread->engine->names, path, (size_t)length, TP_NAME_WANTED);
    }
    tp_live_done();
    return name;
}

TP_EVERY_STEP TP_APART static PyObject *call_recorded(PyObject *function, PyObject *const *args,
                                                      size_t flagged_count,
                                                      PyObject *keyword_names) {
    known_module *known = NULL;
    if (TP_LIKELY(tp_live_engine() && PyVectorcall_NARGS(flagged_count) > 0)) {
        known = find(args[0]);
        if (TP_UNLIKELY(!known)) {
            if (!introduce(args[0])) {
                return NULL;
            }
            known = tp_live_engine() ? find(args[0]) : NULL;
        }
    }
    if (!known || !known->name) {
        return hook.original(function, args, flagged_count, keyword_names);
    }
    look_ahead(known, args[0]);
    /* The engine may be stopped, and `known` freed, while the module runs. */
    tp_entry entry = {.scope = known->wraps ? TP_SCOPE_WRAPPER : TP_SCOPE_MODULE, .sequence = -1};
    entry.token = (uintptr_t)&entry;
    bool entered =
        tp_live_enter(known->borrows_path ? under_caller(known->name) : known->name, &entry);
    PyObject *result = hook.original(function, args, flagged_count, keyword_names);
    if (entered) {
        tp_live_leave(entry.token, !result);
    }
    return result;
}

/* Tells its request of an outermost call, or else the step trackers, which may start or stop the
 * engine before it. */
TP_EVERY_STEP TP_APART static PyObject *call_outermost(PyObject *function, PyObject *const *args,
                                                       size_t flagged_count,
                                                       PyObject *keyword_names) {
    tp_thread_activity *activity = tp_own_activity();
    size_t count = (size_t)PyVectorcall_NARGS(flagged_count);
    tp_observation seen = {.what = TP_SAW_CALL_BEGIN};
    if (activity->model_calls || activity->batches || activity->backward_passes ||
        activity->compiles || count == 0 ||
        !tp_describe_model_call(args, count, keyword_names, &seen.call)) {
        return call_recorded(function, args, flagged_count, keyword_names);
    }
    activity->model_calls++;
    PyObject *result = NULL;
    bool in_request = tp_task_request();
    seen.call.start = tp_now();
    if (in_request || tp_tell_trackers(&seen)) {
        tp_change_phase(TP_IN_FORWARD, 1);
        hook.in_model = PyThreadState_Get();
        hook.in_model_version = hook.in_model->context_ver;
        result = call_recorded(function, args, flagged_count, keyword_names);
        hook.in_model = NULL;
        tp_change_phase(TP_IN_FORWARD, -1);
    }
    activity->model_calls--;
    if (result && !seen.call.grad_enabled) {
        tp_identify_kv_cache(args + count, keyword_names, result);
    }
    seen.what = result ? TP_SAW_CALL_END : TP_SAW_CALL_FAIL;
    tp_region_call *request = in_request && result ? tp_task_request() : NULL;
    if (request) {
        tp_request_saw_model(request, args[0], &seen.call, tp_now() - seen.call.start);
    } else if (!in_request && !tp_tell_trackers(&seen)) {
        Py_CLEAR(result);
    }
    return result;
}

TP_EVERY_STEP static PyObject *call_module(PyObject *function, PyObject *const *args,
                                           size_t flagged_count, PyObject *keyword_names) {
    bool is_inner =
        hook.in_model == PyThreadState_Get() && hook.in_model->context_ver == hook.in_model_version;
    if (TP_LIKELY(is_inner && !tp_live_engine())) {
        hook.inner_calls++;
        return hook.original(function, args, flagged_count, keyword_names);
    }
    if (TP_UNLIKELY(!tp_running_trackers && tp_first_call_is_starting)) {
        /* This waits until the start is complete, and then comes here again. */
        return hook.original(function, args, flagged_count, keyword_names);
    }
    return tp_running_trackers && !is_inner
               ? call_outermost(function, args, flagged_count, keyword_names)
               : call_recorded(function, args, flagged_count, keyword_names);
}

static PyObject *inner_module_calls(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLongLong(hook.inner_calls);
}

void tp_set_vectorcall(PyFunctionObject *function, vectorcallfunc pointer) {
#if PY_VERSION_HEX >= 0x030C0000
    PyFunction_SetVectorcall(function, pointer);
#else
    function->vectorcall = pointer;
#endif
}

static PyObject *unhook_modules(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(unused)) {
    if (hook.function && hook.function->vectorcall == call_module) {
        tp_set_vectorcall(hook.function, hook.original);
    }
    Py_CLEAR(hook.function);
    Py_CLEAR(hook.namer);
    Py_RETURN_NONE;
}

static PyObject *hook_modules(PyObject *Py_UNUSED(self), PyObject *args) {
    PyFunctionObject *function = NULL;
    PyObject *namer = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyFunction_Type, &function, &namer)) {
        return NULL;
    }
    if (!hook.function) {
        hook.function = (PyFunctionObject *)Py_NewRef(function);
        hook.original = function->vectorcall;
        tp_set_vectorcall(function, call_module);
    }
    Py_XSETREF(hook.namer, Py_NewRef(namer));
    Py_RETURN_NONE;
}

int tp_add_module_hook(PyObject *module) {
    static PyMethodDef functions[] = {
        {"hook_modules", hook_modules, METH_VARARGS, NULL},
        {"unhook_modules", unhook_modules, METH_NOARGS, NULL},
        {"inner_module_calls", inner_module_calls, METH_NOARGS, NULL},
        {"name_module", name_module, METH_VARARGS, NULL},
        {"module_name", module_name, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

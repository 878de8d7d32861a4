/* Tells the step trackers of a CUDA graph's replay as of the model's call that it stands for. A
 * server that decodes by replaying a graph calls no module. */
#include "python/model_calls.h"

static PyObject *captured_call_key;

/* Returns what `end_capture` needs. */
static PyObject *begin_capture(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLongLong(tp_newest_model_call()->count);
}

/* Keeps the last call that the graph captured in its __dict__, or None if it captured none. */
static PyObject *end_capture(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *graph = NULL;
    unsigned long long count_before = 0;
    if (!PyArg_ParseTuple(args, "OK", &graph, &count_before)) {
        return NULL;
    }
    const tp_newest_call *newest = tp_newest_model_call();
    PyObject *call = newest->count == count_before
                         ? Py_NewRef(Py_None)
                         : PyBytes_FromStringAndSize((char *)&newest->call, sizeof newest->call);
    bool ok = call && PyObject_SetAttr(graph, captured_call_key, call) == 0;
    Py_XDECREF(call);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* Where no model's call was captured, the first graph after a call on many tokens is taken to
 * decode with that model. Other graphs may be its sampler, or further pieces of it. */
static bool describe_replay(PyObject *graph, tp_model_call *call) {
    PyObject *attributes = tp_attributes_of(graph);
    PyObject *captured = attributes ? PyDict_GetItem(attributes, captured_call_key) : NULL;
    if (captured && PyBytes_Check(captured) && PyBytes_GET_SIZE(captured) == sizeof *call) {
        memcpy(call, PyBytes_AS_STRING(captured), sizeof *call);
        call->padding = -1;
        return !call->grad_enabled;
    }
    tp_newest_call *newest = tp_newest_model_call();
    *call = newest->call;
    if (!call->model || call->grad_enabled || call->tokens < 0 || call->positions < 2) {
        return false;
    }
    newest->next_graph = newest->next_graph ? newest->next_graph : (uintptr_t)graph;
    call->positions = 1;
    call->tokens = call->samples;
    call->padding = -1;
    call->positions_may_be_a_batch = !call->has_cache;
    return newest->next_graph == (uintptr_t)graph;
}

static PyObject *run_replay(PyObject *function, PyObject *const *args, Py_ssize_t count,
                            PyObject *keyword_names) {
    return PyObject_Vectorcall(function, args, (size_t)count, keyword_names);
}

static PyObject *call_replay(PyObject *function, PyObject *const *args, Py_ssize_t count,
                             PyObject *keyword_names) {
    tp_model_call call = {0};
    if (count == 0 || !tp_may_begin_model_call() || tp_backward_passes ||
        !describe_replay(args[0], &call)) {
        return run_replay(function, args, count, keyword_names);
    }
    return tp_run_as_model_call(&call, run_replay, function, args, count, keyword_names);
}

static PyObject *as_replay(PyObject *Py_UNUSED(module), PyObject *method) {
    static PyMethodDef definition = {"replay", TP_FASTCALL(call_replay),
                                     METH_FASTCALL | METH_KEYWORDS, NULL};
    PyObject *function = PyCFunction_New(&definition, method);
    PyObject *bindable = function ? PyInstanceMethod_New(function) : NULL;
    Py_XDECREF(function);
    return bindable;
}

int tp_add_graph_replays(PyObject *module) {
    static PyMethodDef functions[] = {
        {"begin_capture", begin_capture, METH_NOARGS, NULL},
        {"end_capture", end_capture, METH_VARARGS, NULL},
        {"as_replay", as_replay, METH_O, NULL},
        {0},
    };
    captured_call_key = PyUnicode_InternFromString("_torchprof_call");
    return captured_call_key ? PyModule_AddFunctions(module, functions) : -1;
}

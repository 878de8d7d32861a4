/* Tells the step trackers of a compiled graph that has weights as of a model's call. Where a
 * function is compiled around a model, no module is called. */
#include "python/model_calls.h"
#include "python/tasks.h"

static bool is_static(PyObject *indices, Py_ssize_t index) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(indices); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(indices, i);
        if (PyLong_CheckExact(item) && PyLong_AsSsize_t(item) == index) {
            return true;
        }
    }
    return false;
}

/* By its first input with tokens, or else with samples. Weights and buffers are the static ones. */
static void describe_batch(PyObject *inputs, PyObject *static_indices, tp_model_call *call) {
    enum { MAX_SEARCHED = 16 };
    tp_describe_call_on(NULL, call);
    for (Py_ssize_t i = 0; i < tp_min(PyList_GET_SIZE(inputs), MAX_SEARCHED) && call->tokens < 0;
         i++) {
        tp_model_call on_this;
        if (!is_static(static_indices, i)) {
            tp_describe_call_on(PyList_GET_ITEM(inputs, i), &on_this);
            *call = on_this.tokens >= 0 || call->samples < 0 ? on_this : *call;
        }
    }
}

static bool describe(PyObject *graph, PyObject *inputs, tp_model_call *call) {
    PyObject *attributes = tp_attributes_of(graph);
    PyObject *options = attributes ? PyDict_GetItemString(attributes, "fx_kwargs") : NULL;
    if (!options || !PyDict_Check(options) || !PyList_Check(inputs) ||
        PyDict_GetItemString(options, "is_backward") == Py_True) {
        return false;
    }
    PyObject *indices = PyDict_GetItemString(options, "static_input_idxs");
    if (!indices || !(PyList_Check(indices) || PyTuple_Check(indices)) || !Py_SIZE(indices)) {
        return false;
    }
    describe_batch(inputs, indices, call);
    call->grad_enabled = call->training = PyDict_GetItemString(options, "is_inference") != Py_True;
    call->model = (uintptr_t)graph;
    if (tp_own_activity()->optimizer_steps && !call->grad_enabled) {
        return false; /* the optimizer's own, and not its closure's */
    }
    /* A function that takes one token decodes for what has just had many. */
    tp_newest_call *newest = tp_newest_model_call();
    if (call->tokens > 0 && call->positions == 1 && newest->call.tokens > 0 &&
        !newest->call.grad_enabled) {
        call->model = newest->call.model;
    }
    if (call->tokens > 0 || newest->call.tokens <= 0) { /* not what follows a graph break */
        *newest = (tp_newest_call){.call = *call, .count = newest->count + 1};
    }
    return true;
}

bool tp_may_begin_model_call(void) {
    const tp_thread_activity *activity = tp_own_activity();
    return tp_running_trackers && !activity->model_calls && !activity->batches &&
           !activity->compiles && !tp_task_request();
}

PyObject *tp_run_as_model_call(const tp_model_call *call, tp_graph_runner run, PyObject *parts,
                               PyObject *const *args, Py_ssize_t count, PyObject *keyword_names) {
    tp_thread_activity *activity = tp_own_activity();
    tp_observation seen = {.what = TP_SAW_CALL_BEGIN, .call = *call};
    PyObject *result = NULL;
    activity->model_calls++;
    if (tp_tell_trackers(&seen)) {
        tp_change_phase(TP_IN_FORWARD, 1); /* which gives the step its span on the GPU */
        result = run(parts, args, count, keyword_names);
        tp_change_phase(TP_IN_FORWARD, -1);
    }
    activity->model_calls--;
    seen.what = result ? TP_SAW_CALL_END : TP_SAW_CALL_FAIL;
    if (!tp_tell_trackers(&seen)) {
        Py_CLEAR(result);
    }
    return result;
}

PyObject *tp_call_graph_as_model(tp_graph_runner run, PyObject *parts, PyObject *const *args,
                                 Py_ssize_t count, PyObject *keyword_names) {
    tp_model_call call = {0};
    if (count != 2 || !tp_may_begin_model_call() || (tp_backward_passes && tp_is_in_backward()) ||
        !describe(args[0], args[1], &call)) {
        return run(parts, args, count, keyword_names);
    }
    return tp_run_as_model_call(&call, run, parts, args, count, keyword_names);
}

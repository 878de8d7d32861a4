/* Sees every optimizer's step, the way that modules are seen. torch's own global hook will not
 * do: torch.compile traces it, and guards on how many there are. */
#include "python/steps.h"

static struct {
    PyObject *functions; /* a list of those that are hooked */
    PyObject *after_step;
    vectorcallfunc original; /* the same for all of them */
    PyObject *groups_key, *parameters_key;
} hook;

/* A compiled optimizer opens no range of its own. */
TP_APART static bool open_range(PyObject *optimizer, const tp_entry *entry) {
    const tp_thread *thread = tp_live_thread();
    bool wanted = thread && thread->top->node->label.phase != TP_PHASE_OPTIMIZER;
    tp_live_done();
    if (wanted) {
        char name[256];
        snprintf(name, sizeof name, "Optimizer.step#%.200s.step", Py_TYPE(optimizer)->tp_name);
        tp_live_handlers.enter(name, entry);
    }
    return wanted;
}

static PyObject *first_of(PyObject *list) {
    return list && PyList_Check(list) && PyList_GET_SIZE(list) ? PyList_GET_ITEM(list, 0) : NULL;
}

/* An optimizer that replaces another has the same first parameter. */
static bool tell_trackers(PyObject *optimizer) {
    PyObject *groups = PyObject_GetAttr(optimizer, hook.groups_key);
    PyErr_Clear();
    PyObject *group = first_of(groups);
    PyObject *parameter =
        first_of(group && PyDict_Check(group) ? PyDict_GetItem(group, hook.parameters_key) : NULL);
    tp_observation seen = {.what = TP_SAW_OPTIMIZER,
                           .optimizer = (uintptr_t)optimizer,
                           .parameters = (uintptr_t)(parameter ? parameter : optimizer)};
    Py_XDECREF(groups);
    return tp_own_activity()->compiles || tp_tell_trackers(&seen);
}

TP_EVERY_STEP static PyObject *call_step(PyObject *function, PyObject *const *args,
                                         size_t flagged_count, PyObject *keyword_names) {
    tp_thread_activity *activity = tp_own_activity();
    if (activity->optimizer_steps || PyVectorcall_NARGS(flagged_count) == 0) {
        return hook.original(function, args, flagged_count, keyword_names);
    }
    tp_entry entry = {.scope = TP_SCOPE_RANGE, .sequence = -1};
    entry.token = (uintptr_t)&entry;
    tp_change_phase(TP_IN_OPTIMIZER, 1);
    bool entered = tp_live_engine() && open_range(args[0], &entry);
    activity->optimizer_steps++;
    PyObject *result = hook.original(function, args, flagged_count, keyword_names);
    activity->optimizer_steps--;
    if (entered) {
        tp_live_leave(entry.token, !result);
    }
    tp_change_phase(TP_IN_OPTIMIZER, -1);
    if (result && hook.after_step && tp_live_engine()) {
        PyObject *after_step = Py_NewRef(hook.after_step);
        PyObject *done = PyObject_CallOneArg(after_step, args[0]);
        Py_DECREF(after_step);
        if (!done) { /* an interrupt: it catches the rest */
            Py_CLEAR(result);
        }
        Py_XDECREF(done);
    }
    if (result && tp_running_trackers && !tell_trackers(args[0])) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *hook_optimizer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyFunctionObject *function = NULL;
    PyObject *after_step = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &PyFunction_Type, &function, &after_step)) {
        return NULL;
    }
    if (!hook.original) {
        hook.original = function->vectorcall;
    }
    if (function->vectorcall != hook.original) {
        Py_RETURN_NONE;
    }
    if (!hook.functions) {
        hook.functions = PyList_New(0);
    }
    if (!hook.functions || PyList_Append(hook.functions, (PyObject *)function) < 0) {
        return NULL;
    }
    tp_set_vectorcall(function, call_step);
    Py_XSETREF(hook.after_step, Py_NewRef(after_step));
    Py_RETURN_NONE;
}

static PyObject *unhook_optimizers(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    for (Py_ssize_t i = 0; hook.functions && i < PyList_GET_SIZE(hook.functions); i++) {
        PyFunctionObject *function = (PyFunctionObject *)PyList_GET_ITEM(hook.functions, i);
        if (function->vectorcall == call_step) {
            tp_set_vectorcall(function, hook.original);
        }
    }
    Py_CLEAR(hook.functions);
    Py_CLEAR(hook.after_step);
    Py_RETURN_NONE;
}

int tp_add_optimizer_hook(PyObject *module) {
    static PyMethodDef functions[] = {
        {"hook_optimizer", hook_optimizer, METH_VARARGS, NULL},
        {"unhook_optimizers", unhook_optimizers, METH_NOARGS, NULL},
        {0},
    };
    hook.groups_key = PyUnicode_InternFromString("param_groups");
    hook.parameters_key = PyUnicode_InternFromString("params");
    return PyErr_Occurred() ? -1 : PyModule_AddFunctions(module, functions);
}

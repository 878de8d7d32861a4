/* Callables that stand between torch and us. They are C, so torch.compile has no frame of ours to
 * trace, and tracebacks none to show. */
#include "python/model_calls.h"

static bool tell(tp_sight what) {
    return !tp_running_trackers || tp_tell_trackers(&(tp_observation){.what = what});
}

TP_EVERY_STEP static PyObject *call_backward(PyObject *function, PyObject *const *args,
                                             Py_ssize_t count, PyObject *keyword_names) {
    tp_thread_activity *activity = tp_own_activity();
    bool outermost = !activity->model_calls && !activity->backward_passes && !activity->compiles &&
                     !(tp_backward_passes && tp_is_in_backward());
    if (outermost && !tell(TP_SAW_BACKWARD_BEGIN)) {
        return NULL;
    }
    if (outermost) {
        tp_change_phase(TP_IN_BACKWARD, 1);
    }
    tp_entry entry = {.scope = TP_SCOPE_BACKWARD_CALL, .sequence = -1};
    entry.token = (uintptr_t)&entry;
    const tp_engine *engine = tp_live_engine();
    bool entered = engine && tp_live_enter(engine->names.none, &entry);
    activity->backward_passes++;
    tp_backward_passes++;
    PyObject *result = PyObject_Vectorcall(function, args, (size_t)count, keyword_names);
    tp_backward_passes--;
    activity->backward_passes--;
    if (entered) {
        tp_live_leave(entry.token, !result);
    }
    if (outermost) {
        tp_change_phase(TP_IN_BACKWARD, -1);
    }
    if (outermost && !tell(TP_SAW_BACKWARD_END)) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *as_backward(PyObject *Py_UNUSED(module), PyObject *function) {
    static PyMethodDef method = {"run_backward", TP_FASTCALL(call_backward),
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    return PyCFunction_New(&method, function);
}

/* `pair` has a method, and what gives the name of its range from `self`. */
static PyObject *call_in_range(PyObject *pair, PyObject *const *args, Py_ssize_t count,
                               PyObject *keyword_names) {
    tp_entry entry = {.scope = TP_SCOPE_RANGE, .sequence = -1};
    entry.token = (uintptr_t)&entry;
    bool entered = false;
    if (tp_live_engine() && count > 0) {
        PyObject *text = PyObject_CallOneArg(PyTuple_GET_ITEM(pair, 1), args[0]);
        tp_engine *engine = text && PyUnicode_Check(text) ? tp_live_engine() : NULL;
        const tp_name *name = engine ? tp_intern_object(engine, text) : NULL;
        Py_XDECREF(text);
        if (PyErr_Occurred()) {
            return NULL; /* an interrupt: the namer catches the rest */
        }
        entered = name && tp_live_enter(name, &entry);
    }
    PyObject *result =
        PyObject_Vectorcall(PyTuple_GET_ITEM(pair, 0), args, (size_t)count, keyword_names);
    if (entered) {
        tp_live_leave(entry.token, !result);
    }
    return result;
}

/* A DataLoader's method. Modules that it calls, such as transforms, are not the model. */
TP_EVERY_STEP static PyObject *call_loader(PyObject *pair, PyObject *const *args, Py_ssize_t count,
                                           PyObject *keyword_names) {
    tp_thread_activity *activity = tp_own_activity();
    bool outermost = !activity->batches && !activity->model_calls;
    tp_observation seen = {.what = TP_SAW_BATCH_BEGIN, .loader = count ? (uintptr_t)args[0] : 0};
    if (outermost && tp_running_trackers && !tp_tell_trackers(&seen)) {
        return NULL;
    }
    activity->batches++;
    tp_change_phase(TP_IN_DATA, 1);
    PyObject *result = call_in_range(pair, args, count, keyword_names);
    tp_change_phase(TP_IN_DATA, -1);
    activity->batches--;
    if (outermost && !result) {
        tell(TP_SAW_BATCHES_END);
    } else if (outermost && tp_running_trackers) {
        tp_note_batch(result);
    }
    return result;
}

static PyObject *as_loading(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyMethodDef method = {"in_range", TP_FASTCALL(call_loader),
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    if (PyTuple_GET_SIZE(args) != 2) {
        return PyErr_Format(PyExc_TypeError, "as_loading() takes a method and its namer");
    }
    PyObject *function = PyCFunction_New(&method, args);
    PyObject *bindable = function ? PyInstanceMethod_New(function) : NULL;
    Py_XDECREF(function);
    return bindable;
}

/* `pair` has the function, and dynamo's set_eval_frame. */
static PyObject *call_untraced(PyObject *pair, PyObject *const *args, Py_ssize_t count,
                               PyObject *keyword_names) {
    PyObject *set_eval_frame = PyTuple_GET_ITEM(pair, 1);
    PyObject *tracer = PyObject_CallOneArg(set_eval_frame, Py_None);
    if (!tracer) {
        return NULL;
    }
    PyObject *result =
        PyObject_Vectorcall(PyTuple_GET_ITEM(pair, 0), args, (size_t)count, keyword_names);
    if (tracer != Py_None) {
        PyObject *type = NULL;
        PyObject *error = NULL;
        PyObject *traceback = NULL;
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyObject_CallOneArg(set_eval_frame, tracer));
        PyErr_Restore(type, error, traceback);
    }
    Py_DECREF(tracer);
    return result;
}

static PyObject *untraced(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyMethodDef method = {"untraced", TP_FASTCALL(call_untraced),
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    if (PyTuple_GET_SIZE(args) != 2) {
        return PyErr_Format(PyExc_TypeError, "untraced() takes a function and set_eval_frame");
    }
    return PyCFunction_New(&method, args);
}

static PyObject *call_saving(PyObject *function, PyObject *const *args, Py_ssize_t count,
                             PyObject *keyword_names) {
    static _Thread_local int saves_in_progress;
    if (!saves_in_progress && !tell(TP_SAW_SAVING_BEGIN)) {
        return NULL;
    }
    tp_observation seen = {.what = TP_SAW_PAUSE, .pause = TP_PAUSE_SAVING, .since = tp_now()};
    saves_in_progress++;
    tp_change_phase(TP_IN_SAVING, 1);
    PyObject *result = PyObject_Vectorcall(function, args, (size_t)count, keyword_names);
    tp_change_phase(TP_IN_SAVING, -1);
    if (--saves_in_progress == 0 && !tp_tell_trackers(&seen)) {
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *as_saving(PyObject *Py_UNUSED(module), PyObject *function) {
    static PyMethodDef method = {"save", TP_FASTCALL(call_saving), METH_FASTCALL | METH_KEYWORDS,
                                 NULL};
    return PyCFunction_New(&method, function);
}

static _Thread_local int64_t compiling_since;

/* Returns a token for end_compile. It is odd, so that it is no address of another open call. */
static PyObject *begin_compile(PyObject *Py_UNUSED(module), PyObject *text) {
    static uintptr_t compiles;
    tp_engine *engine = tp_live_engine();
    const tp_name *name = engine ? tp_intern_object(engine, text) : NULL;
    if (engine && !name) {
        return NULL;
    }
    if (tp_own_activity()->compiles++ == 0) {
        compiling_since = tp_now();
        tp_change_phase(TP_IN_COMPILE, 1);
    }
    tp_entry entry = {.scope = TP_SCOPE_COMPILE, .token = (2 * compiles++) + 1, .sequence = -1};
    if (name) {
        tp_live_enter(name, &entry);
    }
    return PyLong_FromSize_t(entry.token);
}

static PyObject *end_compile(PyObject *Py_UNUSED(module), PyObject *argument) {
    size_t token = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    tp_thread_activity *activity = tp_own_activity();
    if (!token || !activity->compiles) {
        Py_RETURN_NONE;
    }
    tp_live_leave(token, false);
    if (activity->compiles == 1) {
        tp_change_phase(TP_IN_COMPILE, -1);
    }
    tp_observation seen = {
        .what = TP_SAW_PAUSE, .pause = TP_PAUSE_COMPILING, .since = compiling_since};
    return --activity->compiles || tp_tell_trackers(&seen) ? Py_NewRef(Py_None) : NULL;
}

int tp_add_scopes(PyObject *module) {
    static PyMethodDef functions[] = {
        {"as_backward", as_backward, METH_O, NULL},
        {"as_loading", as_loading, METH_VARARGS, NULL},
        {"untraced", untraced, METH_VARARGS, NULL},
        {"begin_compile", begin_compile, METH_O, NULL},
        {"end_compile", end_compile, METH_O, NULL},
        {"as_saving", as_saving, METH_O, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

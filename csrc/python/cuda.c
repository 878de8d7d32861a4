/* The collector and the devices, for Python. Callers hold a lock of their own: these
 * let go of the GIL, since a thread inside CUDA may be waiting for it. */
#include "python/extension.h"

#include "cuda/devices.h"
#include "cuda/pm_sampler.h"
#include "cuda/subscriber.h"

static PyObject *raise_problem(const tp_problem *problem) {
    return PyErr_Format(PyExc_OSError, "%s", problem->text);
}

static PyObject *load(PyObject *path, bool (*loader)(const char *, tp_problem *)) {
    PyObject *bytes = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&bytes)) {
        return NULL;
    }
    tp_problem problem;
    bool loaded = loader(PyBytes_AS_STRING(bytes), &problem);
    Py_DECREF(bytes);
    return loaded ? Py_NewRef(Py_None) : raise_problem(&problem);
}

static PyObject *load_driver(PyObject *Py_UNUSED(module), PyObject *path) {
    return load(path, tp_load_driver);
}

static PyObject *load_cupti(PyObject *Py_UNUSED(module), PyObject *path) {
    return load(path, tp_load_cupti);
}

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    tp_engine *engine = tp_require_engine();
    if (!engine) {
        return NULL;
    }
    if (!tp_cupti_loaded()) {
        return PyErr_Format(PyExc_OSError, "CUPTI is not loaded");
    }
    tp_problem problem;
    tp_matching matching = TP_DETACHED;
    Py_BEGIN_ALLOW_THREADS;
    matching = tp_collector_attach(engine, &tp_live_collector_host, &problem);
    Py_END_ALLOW_THREADS;
    tp_live_set_matching(matching);
    return matching == TP_DETACHED ? raise_problem(&problem)
                                   : PyBool_FromLong(matching == TP_BY_CALLBACKS);
}

static PyObject *detach(PyObject *Py_UNUSED(module), PyObject *args) {
    int finalize = 0;
    int synchronized = 0;
    if (!PyArg_ParseTuple(args, "pp", &finalize, &synchronized)) {
        return NULL;
    }
    tp_live_set_matching(TP_DETACHED);
    bool sampler_ended = false;
    bool finalizes_now = false;
    Py_BEGIN_ALLOW_THREADS;
    sampler_ended = tp_sampler_stop();
    finalizes_now = tp_collector_detach(finalize && sampler_ended, synchronized);
    Py_END_ALLOW_THREADS;
    const char *failure = sampler_ended ? NULL : "a call of its PM sampling has not returned";
    if (finalizes_now) {
        tp_begin_finalize(); /* with the GIL, at which Python's threads stop launching */
        Py_BEGIN_ALLOW_THREADS;
        failure = tp_end_finalize();
        Py_END_ALLOW_THREADS;
    }
    return Py_BuildValue("z", failure);
}

static PyObject *flush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    tp_problem problem;
    bool working = false;
    Py_BEGIN_ALLOW_THREADS;
    working = tp_collector_flush(&problem);
    Py_END_ALLOW_THREADS;
    return working ? Py_NewRef(Py_None) : raise_problem(&problem);
}

static PyObject *sees_capture(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(tp_collector_sees_capture());
}

static PyObject *begin_wait(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    bool began = false;
    Py_BEGIN_ALLOW_THREADS;
    began = tp_begin_device_wait_in_turn();
    Py_END_ALLOW_THREADS;
    return PyBool_FromLong(began);
}

static PyObject *await_gpus(PyObject *Py_UNUSED(module), PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    tp_wait_result result = TP_WAIT_FAILED;
    Py_BEGIN_ALLOW_THREADS;
    result = tp_await_devices((int64_t)(1e9 * seconds));
    Py_END_ALLOW_THREADS;
    return result == TP_WAIT_PENDING ? Py_NewRef(Py_None) : PyBool_FromLong(result == TP_WAIT_DONE);
}

static PyObject *describe_gpus(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *list = PyList_New(0);
    for (int ordinal = 0; list && ordinal < tp_device_count(); ordinal++) {
        tp_device_facts facts;
        if (!tp_device_in_use(ordinal) || !tp_describe_device(ordinal, &facts)) {
            continue;
        }
        PyObject *item = Py_BuildValue(
            "isLiiiii", ordinal, facts.name, (long long)facts.total_bytes, facts.major, facts.minor,
            facts.multiprocessors, facts.memory_clock_khz, facts.bus_width_bits);
        tp_append(&list, item);
    }
    return list;
}

int tp_add_cuda(PyObject *module) {
    static PyMethodDef functions[] = {
        {"load_driver", load_driver, METH_O, NULL},
        {"load_cupti", load_cupti, METH_O, NULL},
        {"attach_cupti", attach, METH_NOARGS, NULL},
        {"detach_cupti", detach, METH_VARARGS, NULL},
        {"flush_cupti", flush, METH_NOARGS, NULL},
        {"sees_capture", sees_capture, METH_NOARGS, NULL},
        {"begin_gpu_wait", begin_wait, METH_NOARGS, NULL},
        {"await_gpus", await_gpus, METH_O, NULL},
        {"describe_gpus", describe_gpus, METH_NOARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

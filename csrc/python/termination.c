/* Puts off a SIGTERM until a thread has saved the profile. A Python handler would not do: it waits
 * for the main thread, which may be stuck in a collective, and the program would see it and act
 * differently. To Python the signal keeps its default, and any handler replaces this one. */
#include "python/extension.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

static sem_t arrived;
static pid_t catching_process;
static unsigned grace_s;

/* The default is back by now, so the next SIGTERM kills. */
static void on_sigterm(int number) {
    if (getpid() == catching_process) {
        sem_post(&arrived);
    } else {
        kill(getpid(), number);
    }
}

static void *kill_after_grace(void *Py_UNUSED(unused)) {
    for (unsigned left = grace_s; left;) {
        left = sleep(left); // NOLINT(concurrency-mt-unsafe)
    }
    kill(getpid(), SIGTERM);
    return NULL;
}

static PyObject *catch_sigterm(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "I", &grace_s)) {
        return NULL;
    }
    struct sigaction action;
    if (sigaction(SIGTERM, NULL, &action) || action.sa_handler != SIG_DFL ||
        sem_init(&arrived, 0, 0)) {
        Py_RETURN_FALSE;
    }
    catching_process = getpid();
    action.sa_handler = on_sigterm;
    action.sa_flags = (int)(SA_RESETHAND | SA_RESTART);
    return PyBool_FromLong(sigaction(SIGTERM, &action, NULL) == 0);
}

static PyObject *wait_for_sigterm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyThreadState *state = PyEval_SaveThread();
    while (sem_wait(&arrived) && errno == EINTR) {
    }
    /* Before asking for the GIL, which may never come. */
    pthread_t killer;
    if (pthread_create(&killer, NULL, kill_after_grace, NULL)) {
        kill(getpid(), SIGTERM);
    }
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

/* Calls Python's signal(), but keeps what the system does: a library may have its own handler. */
static PyObject *swap_signal_handler(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *set_handler = NULL;
    PyObject *handler = NULL;
    int number = 0;
    if (!PyArg_ParseTuple(args, "OiO", &set_handler, &number, &handler)) {
        return NULL;
    }
    struct sigaction action;
    if (sigaction(number, NULL, &action)) {
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    PyObject *former = PyObject_CallFunction(set_handler, "iO", number, handler);
    sigaction(number, &action, NULL);
    return former;
}

int tp_add_termination(PyObject *module) {
    static PyMethodDef functions[] = {
        {"catch_sigterm", catch_sigterm, METH_VARARGS, NULL},
        {"wait_for_sigterm", wait_for_sigterm, METH_NOARGS, NULL},
        {"swap_signal_handler", swap_signal_handler, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

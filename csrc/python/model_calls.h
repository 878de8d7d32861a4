/* Reading a model's arguments and results. All of this needs the GIL, and runs no Python. */
#ifndef TP_PYTHON_MODEL_CALLS_H
#define TP_PYTHON_MODEL_CALLS_H

#include "python/steps.h"

bool tp_is_tensor(PyObject *value);

/* Null if it is no tensor. */
void *tp_tensor_of(PyObject *value);

/* Borrowed: the object keeps it alive. Null, with no exception, if it has no __dict__. */
PyObject *tp_attributes_of(PyObject *object);

static inline bool tp_is_named(PyObject *key, const char *name) {
    return key && PyUnicode_Check(key) && (size_t)PyUnicode_GET_LENGTH(key) == strlen(name) &&
           PyUnicode_CompareWithASCIIString(key, name) == 0;
}

static inline bool tp_is_any(PyObject *key, const char *const *names, size_t count) {
    while (count && !tp_is_named(key, names[count - 1])) {
        count--;
    }
    return count;
}

/* What a model's argument or result may call its cache. */
static inline bool tp_names_kv_cache(PyObject *key) {
    static const char *const names[] = {"past_key_values", "kv_cache", "kv_caches", "cache"};
    return tp_is_any(key, names, TP_COUNT_OF(names));
}

/* Counts the padding of what a DataLoader gave, for the model that gets it on a GPU. */
void tp_note_batch(PyObject *batch);

/* After a call without grad: `keywords` are the values of its keyword arguments. */
void tp_identify_kv_cache(PyObject *const *keywords, PyObject *keyword_names, PyObject *result);

/* Of a cache that grows, as a conversation keeps it from turn to turn; 0 for any other. */
int64_t tp_cached_positions(const tp_bridge *bridge, PyObject *cache);

/* The thread's newest outermost call. Its `model` is 0 if it has had none. */
typedef struct {
    tp_model_call call;
    uint64_t count;       /* of the thread's calls so far */
    uintptr_t next_graph; /* the first whose capture was not seen, of those replayed since; or 0 */
} tp_newest_call;

tp_newest_call *tp_newest_model_call(void);

/* All but its model and mode. `value` may be null, or no tensor. */
void tp_describe_call_on(PyObject *value, tp_model_call *call);

/* False inside a model's call, a batch's loading, a compile or a request, and with no tracker. */
bool tp_may_begin_model_call(void);

/* Tells the step trackers of `call` around `run`. This and the next run Python. */
typedef PyObject *(*tp_graph_runner)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);
PyObject *tp_run_as_model_call(const tp_model_call *call, tp_graph_runner run, PyObject *parts,
                               PyObject *const *args, Py_ssize_t count, PyObject *keyword_names);

/* Has `run` call a CompiledFxGraph, which is the first argument. */
PyObject *tp_call_graph_as_model(tp_graph_runner run, PyObject *parts, PyObject *const *args,
                                 Py_ssize_t count, PyObject *keyword_names);

int tp_add_graph_replays(PyObject *module);

#endif

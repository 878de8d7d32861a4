/* Finds the tensors of a language model's cache of keys and values, without running any Python. */
#include "python/model_calls.h"

#include "python/thread_slots.h"

enum { MAX_DEPTH = 6, MAX_OBJECTS = 2048 };

/* The attributes that lead from a cache to its tensors, in transformers and in simpler ones. */
static const char *const MEMBERS[] = {
    "layers",
    "keys",
    "values",
    "self_attention_cache",
    "cross_attention_cache",
    "key_cache",
    "value_cache",
    "k_cache",
    "v_cache",
};

typedef struct {
    const tp_bridge *bridge;
    tp_ledger *ledger;
    int objects_left;
} search;

static void identify(search *state, PyObject *value, int depth) {
    if (value == Py_None || depth == MAX_DEPTH || state->objects_left-- <= 0) {
        return;
    }
    void *tensor = tp_tensor_of(value);
    tp_storage storage;
    if (tensor) {
        if (state->bridge->watch(tensor, &storage)) {
            tp_ledger_identify(state->ledger, 0, storage.device, storage.address, storage.bytes,
                               NULL, TP_MEMORY_KV_CACHE);
        }
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value) && state->objects_left > 0;
             i++) {
            identify(state, PySequence_Fast_GET_ITEM(value, i), depth + 1);
        }
    } else {
        bool is_dict = PyDict_Check(value);
        PyObject *members = is_dict ? value : tp_attributes_of(value);
        PyObject *key = NULL;
        PyObject *member = NULL;
        for (Py_ssize_t at = 0;
             members && state->objects_left > 0 && PyDict_Next(members, &at, &key, &member);) {
            if (is_dict || tp_is_any(key, MEMBERS, TP_COUNT_OF(MEMBERS))) {
                identify(state, member, depth + 1);
            }
        }
    }
}

void tp_identify_kv_cache(PyObject *const *keywords, PyObject *keyword_names, PyObject *result) {
    tp_engine *engine = tp_live_engine();
    if (!engine || !engine->ledger.enabled || !tp_loaded_bridge()) {
        return;
    }
    PyObject *cache = NULL;
    for (Py_ssize_t i = 0; keyword_names && i < PyTuple_GET_SIZE(keyword_names); i++) {
        if (tp_names_kv_cache(PyTuple_GET_ITEM(keyword_names, i))) {
            cache = keywords[i];
        }
    }
    PyObject *key = NULL;
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; PyDict_Check(result) && PyDict_Next(result, &at, &key, &value);) {
        cache = tp_names_kv_cache(key) ? value : cache;
    }
    if (cache) {
        identify(&(search){tp_loaded_bridge(), &engine->ledger, MAX_OBJECTS}, cache, 0);
    }
}

/* Borrowed, or null. */
static PyObject *member_of(PyObject *object, const char *name) {
    PyObject *members = tp_attributes_of(object);
    return members ? PyDict_GetItemString(members, name) : NULL;
}

/* transformers' keys are [batch, heads, positions, width]. Other layers have a fixed length. */
int64_t tp_cached_positions(const tp_bridge *bridge, PyObject *cache) {
    PyObject *layers = member_of(cache, "layers");
    for (Py_ssize_t i = 0; layers && PyList_Check(layers) && i < PyList_GET_SIZE(layers); i++) {
        PyObject *layer = PyList_GET_ITEM(layers, i);
        if (strcmp(Py_TYPE(layer)->tp_name, "DynamicLayer") == 0) {
            tp_model_input keys;
            bridge->describe_call(tp_tensor_of(member_of(layer, "keys")), &keys);
            return keys.dimensions == 4 ? keys.sizes[2] : 0;
        }
    }
    return 0;
}

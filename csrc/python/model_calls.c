/* Describes a model's call for the step trackers, without running any Python of the program's. */
#include "python/model_calls.h"

enum { MAX_DEPTH = 16, MAX_ITEMS_SEARCHED = 8, MAX_BATCHES_AHEAD = 64 };

static struct {
    PyTypeObject *tensor_type;
    size_t impl_offset; /* where a tensor's object has its c10::TensorImpl; 0 if unknown */
    PyObject *graph_task_id;
    PyObject *modules, *parameters, *training, *packed_parameters, *mask, *data;
} torch;

int tp_backward_passes;

static _Thread_local tp_newest_call newest;

tp_newest_call *tp_newest_model_call(void) { return &newest; }

bool tp_is_tensor(PyObject *value) {
    return torch.tensor_type && PyObject_TypeCheck(value, torch.tensor_type);
}

TP_EVERY_STEP void *tp_tensor_of(PyObject *value) {
    void *impl = NULL;
    if (value && torch.impl_offset && tp_is_tensor(value)) {
        memcpy((void *)&impl, (char *)value + torch.impl_offset, sizeof impl);
    }
    return impl;
}

/* Borrowed; null if it is no dict, or lacks the key. */
static PyObject *item_of(PyObject *dict, PyObject *key) {
    return dict && PyDict_Check(dict) ? PyDict_GetItem(dict, key) : NULL;
}

PyObject *tp_attributes_of(PyObject *object) {
    PyObject *dict = PyObject_GenericGetDict(object, NULL);
    if (!dict) {
        PyErr_Clear();
    }
    Py_XDECREF(dict);
    return dict;
}

TP_EVERY_STEP static bool has_parameters(PyObject *attributes, int depth) {
    PyObject *parameters = item_of(attributes, torch.parameters);
    if (!parameters || !PyDict_Check(parameters)) {
        return parameters != NULL; /* TorchScript keeps them in C++ */
    }
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; PyDict_Next(parameters, &at, NULL, &value);) {
        if (value != Py_None) {
            return true;
        }
    }
    PyObject *modules = item_of(attributes, torch.modules);
    if (!modules || !PyDict_Check(modules) || depth == MAX_DEPTH) {
        return false;
    }
    for (Py_ssize_t at = 0; PyDict_Next(modules, &at, NULL, &value);) {
        if (value != Py_None && has_parameters(tp_attributes_of(value), depth + 1)) {
            return true;
        }
    }
    return item_of(modules, torch.packed_parameters) ||
           item_of(attributes, torch.packed_parameters);
}

/* The input that says the most about the batch so far. */
typedef struct {
    PyObject *tensor, *mask, *cache;
    int rank;
    bool has_encoder_input, is_encoded, has_activation;
} best_input;

enum { ANY_TENSOR = 1, EMBEDDINGS, DECODER_IDS, INPUT_IDS };

/* What transformers' tokenizers and processors return is a UserDict. Borrowed. */
TP_EVERY_STEP static PyObject *unwrapped(PyObject *batch) {
    const char *type = Py_TYPE(batch)->tp_name;
    bool is_wrapped = strcmp(type, "BatchEncoding") == 0 || strcmp(type, "BatchFeature") == 0;
    PyObject *data = is_wrapped ? item_of(tp_attributes_of(batch), torch.data) : NULL;
    return data ? data : batch;
}

/* What transformers calls the input of an encoder that takes no tokens. */
static const char *const ENCODER_INPUTS[] = {"input_features", "input_values", "pixel_values"};

TP_EVERY_STEP static void consider(best_input *best, PyObject *key, PyObject *value,
                                   bool looks_inside) {
    value = looks_inside && !tp_is_tensor(value) ? unwrapped(value) : value;
    if (tp_is_tensor(value)) {
        int rank = ANY_TENSOR;
        rank = tp_is_named(key, "inputs_embeds") ? EMBEDDINGS : rank;
        rank = tp_is_named(key, "decoder_input_ids") ? DECODER_IDS : rank;
        rank = tp_is_named(key, "input_ids") ? INPUT_IDS : rank;
        const tp_bridge *bridge = tp_loaded_bridge();
        best->has_activation |= bridge && bridge->is_activation(tp_tensor_of(value));
        best->has_encoder_input |= tp_is_any(key, ENCODER_INPUTS, TP_COUNT_OF(ENCODER_INPUTS));
        if (tp_is_named(key, "attention_mask")) {
            best->mask = value;
        } else if (rank > best->rank) {
            best->tensor = value;
            best->rank = rank;
        }
    } else if (tp_names_kv_cache(key)) {
        best->cache = value == Py_None || PyBool_Check(value) ? best->cache : value;
    } else if (tp_is_named(key, "encoder_outputs")) {
        best->is_encoded |= value != Py_None;
    } else if (looks_inside && PyDict_Check(value)) {
        PyObject *item = NULL;
        for (Py_ssize_t at = 0; at < MAX_ITEMS_SEARCHED && PyDict_Next(value, &at, &key, &item);) {
            consider(best, key, item, false);
        }
    } else if (looks_inside && (PyTuple_Check(value) || PyList_Check(value)) && Py_SIZE(value)) {
        consider(best, NULL, PySequence_Fast_GET_ITEM(value, 0), false);
    }
}

/* Token ids are [batch, length], and embeddings [batch, length, width]. A matrix of floats may have
 * a row for each sample or for each position. */
static void count(tp_model_call *call, const tp_model_input *input, int rank) {
    bool is_matrix = input->dimensions == 2;
    if (input->dimensions >= 2) {
        call->samples = input->sizes[0];
    }
    if ((is_matrix && input->is_integral) || input->dimensions == 3) {
        call->positions = input->sizes[1];
        if (is_matrix || rank == EMBEDDINGS) {
            call->tokens = input->sizes[0] * input->sizes[1];
        }
    } else if (is_matrix) {
        call->positions = input->sizes[0];
    }
    call->positions_may_be_a_batch = call->tokens < 0;
}

/* ---- Padding ---- */

/* The masks of the newest batches. A loader may run some batches ahead of the model. */
static struct {
    struct {
        int64_t sizes[3], zeros;
    } masks[MAX_BATCHES_AHEAD];
    uint64_t first, count;
} loaded;

void tp_note_batch(PyObject *batch) {
    const void *mask = tp_tensor_of(item_of(unwrapped(batch), torch.mask));
    const tp_bridge *bridge = mask ? tp_loaded_bridge() : NULL;
    int64_t zeros = bridge ? bridge->count_zeros(mask) : -1;
    if (zeros >= 0) {
        tp_model_input input;
        bridge->describe_call(mask, &input);
        size_t place = loaded.count++ % MAX_BATCHES_AHEAD;
        memcpy(loaded.masks[place].sizes, input.sizes, sizeof input.sizes);
        loaded.masks[place].zeros = zeros;
        loaded.first += loaded.count - loaded.first > MAX_BATCHES_AHEAD;
    }
}

/* Reading a mask on a GPU would wait for it, so that is taken to be the oldest loaded one of its
 * sizes. A mask of other sizes than the input covers a cache too. */
static int64_t padding_of(const tp_bridge *bridge, const void *mask, const tp_model_call *call) {
    tp_model_input input;
    bridge->describe_call(mask, &input);
    if (input.dimensions != 2 || call->tokens < 0 || input.sizes[0] != call->samples ||
        input.sizes[1] != call->positions) {
        return -1;
    }
    int64_t zeros = bridge->count_zeros(mask);
    for (uint64_t number = loaded.first; zeros < 0 && number < loaded.count; number++) {
        size_t place = number % MAX_BATCHES_AHEAD;
        if (memcmp(loaded.masks[place].sizes, input.sizes, sizeof input.sizes) == 0) {
            zeros = loaded.masks[place].zeros;
            loaded.first = number + 1;
        }
    }
    return zeros;
}

/* ---- Calls ---- */

bool tp_is_in_backward(void) {
    PyObject *task = torch.graph_task_id ? PyObject_CallNoArgs(torch.graph_task_id) : NULL;
    bool inside = task && PyLong_AsLong(task) != -1;
    Py_XDECREF(task);
    PyErr_Clear();
    return inside;
}

TP_EVERY_STEP static void describe_input(const best_input *best, tp_model_call *call) {
    *call = (tp_model_call){.samples = -1,
                            .tokens = -1,
                            .positions = -1,
                            .padding = -1,
                            .has_cache = best->cache != NULL,
                            .encodes = best->rank == DECODER_IDS && best->has_encoder_input &&
                                       !best->is_encoded && !best->cache,
                            .is_encoded = best->is_encoded,
                            .takes_activation = best->has_activation,
                            .grad_enabled = true};
    const tp_bridge *bridge = tp_loaded_bridge();
    if (bridge) {
        tp_model_input input;
        call->grad_enabled = bridge->describe_call(tp_tensor_of(best->tensor), &input);
        count(call, &input, best->rank);
        call->cached =
            best->cache && call->positions > 1 ? tp_cached_positions(bridge, best->cache) : 0;
        call->padding = best->mask ? padding_of(bridge, tp_tensor_of(best->mask), call) : -1;
    }
}

void tp_describe_call_on(PyObject *value, tp_model_call *call) {
    describe_input(&(best_input){.tensor = value, .rank = ANY_TENSOR}, call);
}

TP_EVERY_STEP bool tp_describe_model_call(PyObject *const *args, size_t count_of_args,
                                          PyObject *keyword_names, tp_model_call *call) {
    PyObject *attributes = torch.tensor_type ? tp_attributes_of(args[0]) : NULL;
    if (!has_parameters(attributes, 0) || (tp_backward_passes && tp_is_in_backward())) {
        return false;
    }
    best_input best = {0};
    size_t keywords = keyword_names ? (size_t)PyTuple_GET_SIZE(keyword_names) : 0;
    for (size_t i = 1; i < count_of_args + keywords; i++) {
        bool named = i >= count_of_args;
        consider(&best, named ? PyTuple_GET_ITEM(keyword_names, i - count_of_args) : NULL, args[i],
                 !named);
    }
    describe_input(&best, call);
    call->model = (uintptr_t)args[0];
    call->training = item_of(attributes, torch.training) != Py_False;
    newest = (tp_newest_call){.call = *call, .count = newest.count + 1};
    return true;
}

/* The layout of a tensor's object differs between versions of torch, so it is found in a sample. */
static PyObject *learn_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WORDS_SEARCHED = 4 };
    PyObject *sample = NULL;
    PyObject *graph_task_id = NULL;
    unsigned long long impl = 0;
    if (!PyArg_ParseTuple(args, "OKO", &sample, &impl, &graph_task_id)) {
        return NULL;
    }
    for (size_t word = 0; impl && word < WORDS_SEARCHED && !torch.impl_offset; word++) {
        size_t offset = sizeof(PyObject) + (word * sizeof(uintptr_t));
        uintptr_t found = 0;
        if (offset + sizeof found <= (size_t)Py_TYPE(sample)->tp_basicsize) {
            memcpy(&found, (char *)sample + offset, sizeof found);
        }
        torch.impl_offset = found == impl ? offset : 0;
    }
    Py_XSETREF(torch.tensor_type, (PyTypeObject *)Py_NewRef(Py_TYPE(sample)));
    Py_XSETREF(torch.graph_task_id, graph_task_id == Py_None ? NULL : Py_NewRef(graph_task_id));
    Py_RETURN_NONE;
}

int tp_add_model_calls(PyObject *module) {
    static PyMethodDef functions[] = {{"learn_torch", learn_torch, METH_VARARGS, NULL}, {0}};
    torch.modules = PyUnicode_InternFromString("_modules");
    torch.parameters = PyUnicode_InternFromString("_parameters");
    torch.training = PyUnicode_InternFromString("training");
    torch.packed_parameters = PyUnicode_InternFromString("_packed_params");
    torch.mask = PyUnicode_InternFromString("attention_mask");
    torch.data = PyUnicode_InternFromString("data");
    return PyErr_Occurred() || tp_add_graph_replays(module)
               ? -1
               : PyModule_AddFunctions(module, functions);
}

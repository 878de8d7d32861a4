/* What the parts of torchprof._core share. Unless a comment says otherwise, they need the GIL. */
#ifndef TP_PYTHON_EXTENSION_H
#define TP_PYTHON_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "python/live.h"

#define TP_FASTCALL(function) (PyCFunction)(void (*)(void))(function)

/* Each part's tp_add_NAME adds its functions and types to the module: 0, or -1 with an
 * exception. */
#define TP_PARTS(X)                                                                                \
    X(collectives)                                                                                 \
    X(compiled)                                                                                    \
    X(compiled_callers)                                                                            \
    X(control)                                                                                     \
    X(control_socket)                                                                              \
    X(cuda)                                                                                        \
    X(fast_ranges)                                                                                 \
    X(first_call)                                                                                  \
    X(light)                                                                                       \
    X(light_gpu)                                                                                   \
    X(hw_counters)                                                                                 \
    X(integer_lists)                                                                               \
    X(model_calls)                                                                                 \
    X(module_hook)                                                                                 \
    X(module_tensors)                                                                              \
    X(optimizer_hook)                                                                              \
    X(packed_weights)                                                                              \
    X(recording)                                                                                   \
    X(regions)                                                                                     \
    X(replay)                                                                                      \
    X(requests)                                                                                    \
    X(scopes)                                                                                      \
    X(stalls)                                                                                      \
    X(step_status)                                                                                 \
    X(steps)                                                                                       \
    X(tables)                                                                                      \
    X(tasks)                                                                                       \
    X(termination)                                                                                 \
    X(thread)                                                                                      \
    X(traces)

#define TP_DECLARE_PART(name) int tp_add_##name(PyObject *module);
TP_PARTS(TP_DECLARE_PART)

/* Releases the GIL for work on this many rows or cells, if that is long. Beside a busy thread,
 * taking it back costs milliseconds. */
static inline PyThreadState *tp_release_gil_for(size_t items) {
    enum { MANY = 1 << 14 };
    return items >= MANY ? PyEval_SaveThread() : NULL;
}

static inline void tp_take_gil_back(PyThreadState *released) {
    if (released) {
        PyEval_RestoreThread(released);
    }
}

/* Steals `item`, which may be null. After a failure the list is null too. */
static inline void tp_append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) {
        Py_CLEAR(*list);
    }
    Py_XDECREF(item);
}

static inline PyObject *tp_decode_name(const tp_name *name) {
    return PyUnicode_DecodeUTF8(name->text, name->length, "replace");
}

/* Null, with an exception, while nothing records. */
tp_engine *tp_require_engine(void);

/* Null with an exception. Text that UTF-8 cannot hold is replaced. */
const tp_name *tp_intern_object(tp_engine *engine, PyObject *text);

/* On failure it raises, and releases the buffer. */
bool tp_count_items(Py_buffer *buffer, size_t item_size, size_t *count);

/* An empty table that may get this many rows. Most of the time to fill a large one would go to page
 * faults, so it gets huge pages. */
tp_table tp_table_with_room(size_t count);

/* The count of rows, and a list of each column's bytes. The second also frees the table. */
PyObject *tp_copy_to_columns(const tp_table *table);
PyObject *tp_table_to_columns(tp_table *table);

/* Of a NumPy array, which the caller keeps alive. `count` is its length, or SIZE_MAX for any. */
bool tp_view_cells(PyObject *array, tp_cells *cells, size_t *count);

struct tp_recording;

/* A Recording that owns the recording and its engine, and frees both, also if this fails. */
PyObject *tp_adopt_recording(struct tp_recording *recording);

/* What _core's functions of the same names give, of any engine. */
PyObject *tp_read_collectives(tp_engine *engine);
PyObject *tp_read_oom(tp_engine *engine);
PyObject *tp_read_timeline(tp_engine *engine, int64_t since, bool unspilled_only);

const tp_bridge *tp_loaded_bridge(void);               /* or null */
const tp_name *tp_module_name(const PyObject *module); /* or null */
void tp_forget_modules(void);
extern bool tp_first_call_is_starting; /* a child's recording; see first_call.c */
void tp_set_vectorcall(PyFunctionObject *function, vectorcallfunc pointer);

/* False until torch has initialised CUDA, and for an allocator that keeps no statistics. */
bool tp_read_allocator(int device, tp_allocator_stats *stats);

#endif

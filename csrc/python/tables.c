/* The functions over saved data: tables and timelines. They need no engine, and release the GIL
 * for long work. */
#include "python/extension.h"

#include "core/groups.h"
#include "trace/chrome.h"
#include "trace/stream_rows.h"

#include <sys/mman.h>

enum { ROWS_IN_CACHE = 64 };

tp_table tp_table_with_room(size_t count) {
    enum { HUGE_PAGE = 2 << 20, LEAST_PAGES = 16 };
    size_t pages = count * sizeof(tp_row) / HUGE_PAGE;
    tp_row *rows = pages >= LEAST_PAGES ? aligned_alloc(HUGE_PAGE, pages * HUGE_PAGE) : NULL;
    if (!rows) {
        return (tp_table){0};
    }
    madvise(rows, pages * HUGE_PAGE, MADV_HUGEPAGE);
    return (tp_table){.rows = rows, .capacity = pages * HUGE_PAGE / sizeof(tp_row)};
}

/* The count of rows, and a list of each column's bytes: `count` cells if it varies, and else one.
 */
static PyObject *new_columns(size_t count, const bool *varies, int64_t **cells) {
    PyObject *list = PyList_New(0);
    for (size_t column = 0; list && column < TP_COLUMN_COUNT; column++) {
        Py_ssize_t size = (Py_ssize_t)((varies[column] ? count : 1) * sizeof **cells);
        PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
        cells[column] = bytes ? (void *)PyBytes_AS_STRING(bytes) : NULL;
        tp_append(&list, bytes);
    }
    return list ? Py_BuildValue("nN", (Py_ssize_t)count, list) : NULL;
}

/* It goes by blocks of rows, so that the table is read from memory only once. A column is written
 * from the first block in which it varies, and until then its pages are not touched. */
static void write_columns(const tp_table *table, bool *varies, int64_t **cells) {
    const tp_row *rows = table->rows;
    tp_row differences = {0};
    for (size_t first = 0; first < table->count; first += ROWS_IN_CACHE) {
        size_t end = (size_t)tp_min((int64_t)(first + ROWS_IN_CACHE), (int64_t)table->count);
        for (size_t i = first; i < end; i++) {
            for (size_t column = 0; column < TP_COLUMN_COUNT; column++) {
                differences.cells[column] |= rows[i].cells[column] ^ rows->cells[column];
            }
        }
        for (size_t column = 0; column < TP_COLUMN_COUNT; column++) {
            int64_t *written = cells[column];
            for (size_t i = 0; differences.cells[column] && !varies[column] && i < first; i++) {
                written[i] = rows->cells[column];
            }
            varies[column] = differences.cells[column];
            for (size_t i = first; differences.cells[column] && i < end; i++) {
                written[i] = rows[i].cells[column];
            }
        }
    }
}

PyObject *tp_copy_to_columns(const tp_table *table) {
    if (table->failed || !table->count) {
        return PyErr_NoMemory();
    }
    bool varies[TP_COLUMN_COUNT];
    int64_t *cells[TP_COLUMN_COUNT];
    memset(varies, true, sizeof varies); /* any may */
    PyObject *columns = new_columns(table->count, varies, cells);
    if (columns) {
        PyThreadState *released = tp_release_gil_for(table->count);
        write_columns(table, varies, cells);
        tp_take_gil_back(released);
    }
    for (Py_ssize_t column = 0; columns && column < TP_COLUMN_COUNT; column++) {
        if (!varies[column]) {
            const char *cell = (const char *)&table->rows->cells[column];
            PyObject *one = PyBytes_FromStringAndSize(cell, sizeof(int64_t));
            if (!one || PyList_SetItem(PyTuple_GET_ITEM(columns, 1), column, one) < 0) {
                Py_CLEAR(columns);
            }
        }
    }
    return columns;
}

PyObject *tp_table_to_columns(tp_table *table) {
    PyObject *columns = tp_copy_to_columns(table);
    tp_table_free(table);
    return columns;
}

bool tp_count_items(Py_buffer *buffer, size_t item_size, size_t *count) {
    *count = (size_t)buffer->len / item_size;
    if ((size_t)buffer->len % item_size || (*count && (uintptr_t)buffer->buf % sizeof(int64_t))) {
        PyBuffer_Release(buffer);
        PyErr_SetString(PyExc_ValueError, "the buffer does not hold whole, aligned rows");
        return false;
    }
    return true;
}

bool tp_view_cells(PyObject *array, tp_cells *cells, size_t *count) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES) < 0) {
        return false;
    }
    Py_ssize_t size = buffer.itemsize;
    bool ok = buffer.ndim == 1 && size && sizeof(int64_t) % (size_t)size == 0 &&
              buffer.strides[0] % size == 0 &&
              (!buffer.len || (uintptr_t)buffer.buf % (size_t)size == 0) &&
              (*count == SIZE_MAX || *count == (size_t)buffer.shape[0]);
    if (ok) {
        *cells = (tp_cells){buffer.buf, buffer.strides[0], (size_t)size};
        *count = (size_t)buffer.shape[0];
    } else {
        PyErr_SetString(PyExc_ValueError, "a column is not one aligned integer for each row");
    }
    PyBuffer_Release(&buffer);
    return ok;
}

/* From a tuple of its columns. It must be a tree. */
static bool view_table(PyObject *columns, tp_view *table) {
    if (!PyTuple_Check(columns) || PyTuple_GET_SIZE(columns) != TP_COLUMN_COUNT) {
        PyErr_SetString(PyExc_TypeError, "a table is a tuple of all its columns");
        return false;
    }
    table->count = SIZE_MAX;
    for (size_t column = 0; column < TP_COLUMN_COUNT; column++) {
        if (!tp_view_cells(PyTuple_GET_ITEM(columns, column), &table->columns[column],
                           &table->count)) {
            return false;
        }
    }
    const char *fault = tp_table_fault(table);
    if (fault) {
        PyErr_SetString(fault == TP_NO_MEMORY_TO_CHECK ? PyExc_MemoryError : PyExc_ValueError,
                        fault);
    }
    return !fault;
}

static PyObject *check_tree(PyObject *Py_UNUSED(module), PyObject *columns) {
    return view_table(columns, &(tp_view){0}) ? Py_NewRef(Py_None) : NULL;
}

/* None for one table in which no rows join. */
static PyObject *merged_columns(tp_merging *merging, size_t rows) {
    PyThreadState *released = tp_release_gil_for(rows);
    bool matched = tp_match_rows(merging);
    tp_take_gil_back(released);
    if (matched && merging->table_count == 1 && merging->count == rows) {
        free(merging->places);
        Py_RETURN_NONE;
    }
    int64_t *cells[TP_COLUMN_COUNT];
    PyObject *columns =
        matched ? new_columns(merging->count, merging->varies, cells) : PyErr_NoMemory();
    released = tp_release_gil_for(rows);
    for (size_t column = 0; columns && column < TP_COLUMN_COUNT; column++) {
        tp_merge_column(merging, column, cells[column]);
    }
    tp_take_gil_back(released);
    free(merging->places);
    return columns;
}

static PyObject *merge_tables(PyObject *Py_UNUSED(module), PyObject *args) {
    size_t count = (size_t)PyTuple_GET_SIZE(args);
    tp_view *tables = PyMem_Calloc(count + 1, sizeof *tables);
    if (!tables) {
        return PyErr_NoMemory();
    }
    bool ok = true;
    size_t rows = 0;
    for (size_t t = 0; ok && t < count; t++) {
        ok = view_table(PyTuple_GET_ITEM(args, t), &tables[t]);
        rows += tables[t].count;
    }
    PyObject *columns =
        ok ? merged_columns(&(tp_merging){.tables = tables, .table_count = count}, rows) : NULL;
    PyMem_Free(tables);
    return columns;
}

static PyObject *group_table(const tp_group_request *request) {
    size_t count = 0;
    PyThreadState *released = tp_release_gil_for(request->table->count);
    tp_grouping *grouping = tp_find_groups(request, &count);
    tp_take_gil_back(released);
    Py_ssize_t size = (Py_ssize_t)(count * tp_group_width(request) * sizeof(int64_t));
    PyObject *bytes = grouping ? PyBytes_FromStringAndSize(NULL, size) : PyErr_NoMemory();
    released = tp_release_gil_for(request->table->count);
    if (bytes) {
        tp_sum_groups(grouping, (void *)PyBytes_AS_STRING(bytes));
    }
    tp_grouping_free(grouping);
    tp_take_gil_back(released);
    return bytes;
}

static PyObject *group_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *columns = NULL;
    PyObject *figures = NULL;
    tp_view table;
    tp_group_request request = {.table = &table};
    if (!PyArg_ParseTuple(args, "OIiO!", &columns, &request.keys, &request.memory_device,
                          &PyTuple_Type, &figures) ||
        !view_table(columns, &table)) {
        return NULL;
    }
    request.figure_count = (size_t)PyTuple_GET_SIZE(figures);
    if (request.figure_count > TP_MAX_FIGURES || request.keys >> TP_KEY_COUNT) {
        return PyErr_Format(PyExc_ValueError, "there are too many figures or keys");
    }
    for (size_t f = 0; f < request.figure_count; f++) {
        PyObject *array = NULL;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(figures, f), "OI", &array,
                              &request.figures[f].flags) ||
            !tp_view_cells(array, &request.figures[f].cells, &table.count)) {
            return NULL;
        }
    }
    return group_table(&request);
}

static bool view_strings(PyObject *tuple, tp_trace_text *texts) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        char *text = NULL;
        Py_ssize_t length = 0;
        if (PyBytes_AsStringAndSize(PyTuple_GET_ITEM(tuple, i), &text, &length) < 0) {
            return false;
        }
        texts[i] = (tp_trace_text){text, (size_t)length};
    }
    return true;
}

static PyObject *format_trace(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer events;
    PyObject *strings = NULL;
    long long process = 0;
    long long origin = 0;
    long long first_correlation = 0;
    PyObject *state = NULL;
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "y*O!LLLY", &events, &PyTuple_Type, &strings, &process, &origin,
                          &first_correlation, &state) ||
        !tp_count_items(&events, sizeof(tp_event), &count)) {
        return NULL;
    }
    size_t string_count = (size_t)PyTuple_GET_SIZE(strings);
    tp_trace_text *texts = PyMem_Calloc(string_count + 1, sizeof *texts);
    tp_trace_output output = {.failed = !texts};
    if (texts && view_strings(strings, texts)) {
        tp_trace_state kept = {0};
        size_t kept_bytes = (size_t)tp_min(PyByteArray_GET_SIZE(state), sizeof kept);
        memcpy(&kept, PyByteArray_AS_STRING(state), kept_bytes);
        tp_trace_setting setting = {texts, string_count, process, origin, first_correlation, &kept};
        Py_BEGIN_ALLOW_THREADS;
        tp_format_trace(events.buf, count, &setting, &output);
        Py_END_ALLOW_THREADS;
        if (PyByteArray_Resize(state, sizeof kept) == 0) {
            memcpy(PyByteArray_AS_STRING(state), &kept, sizeof kept);
        }
    }
    PyObject *bytes = NULL;
    if (!PyErr_Occurred()) {
        bytes = output.failed ? PyErr_NoMemory()
                              : PyBytes_FromStringAndSize(output.text, (Py_ssize_t)output.length);
    }
    free(output.text);
    PyMem_Free(texts);
    PyBuffer_Release(&events);
    return bytes;
}

static void free_stream_rows(PyObject *capsule) {
    tp_map *rows = PyCapsule_GetPointer(capsule, NULL);
    tp_free_stream_rows(rows);
    PyMem_Free(rows);
}

static PyObject *assign_stream_rows(PyObject *capsule, PyObject *args) {
    Py_buffer events;
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "w*", &events) ||
        !tp_count_items(&events, sizeof(tp_event), &count)) {
        return NULL;
    }
    bool ok = tp_assign_stream_rows(PyCapsule_GetPointer(capsule, NULL), events.buf, count);
    PyBuffer_Release(&events);
    return ok ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *stream_row_assigner(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    static PyMethodDef method = {"assign_stream_rows", assign_stream_rows, METH_VARARGS, NULL};
    tp_map *rows = PyMem_Calloc(1, sizeof *rows);
    PyObject *capsule = rows ? PyCapsule_New(rows, NULL, free_stream_rows) : PyErr_NoMemory();
    if (!capsule) {
        PyMem_Free(rows);
        return NULL;
    }
    PyObject *function = PyCFunction_New(&method, capsule);
    Py_DECREF(capsule);
    return function;
}

/* COLUMNS has each column's name, flags and detail. */
static int add_columns(PyObject *module) {
#define FORMAT(...) "(sis)"
#define ARGUMENTS(id, name, flags, detail) , name, flags, detail
    PyObject *columns = Py_BuildValue(TP_COLUMNS(FORMAT) TP_COLUMNS(ARGUMENTS));
    int result = PyModule_AddObjectRef(module, "COLUMNS", columns);
    Py_XDECREF(columns);
    return result;
}

int tp_add_tables(PyObject *module) {
    static PyMethodDef functions[] = {
        {"check_tree", check_tree, METH_O, NULL},
        {"merge_tables", merge_tables, METH_VARARGS, NULL},
        {"group_rows", group_rows, METH_VARARGS, NULL},
        {"format_trace", format_trace, METH_VARARGS, NULL},
        {"stream_row_assigner", stream_row_assigner, METH_NOARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions) || add_columns(module) ||
           PyModule_AddIntConstant(module, "STREAM_ROW_STRIDE", TP_STREAM_ROW_STRIDE);
}

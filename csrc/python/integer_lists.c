/* A table's columns as JSON, and back. There are millions of cells, so none becomes a Python
 * object, and the GIL is released. */
#include "python/extension.h"

enum { LONGEST_ITEM = 21, MAX_DIGITS = 19 }; /* an item has a sign, digits and a comma */

static char *write_integer(char *out, int64_t value) {
    char digits[LONGEST_ITEM];
    size_t count = 0;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do {
        digits[count++] = (char)('0' + (rest % 10));
        rest /= 10;
    } while (rest);
    if (value < 0) {
        *out++ = '-';
    }
    while (count) {
        *out++ = digits[--count];
    }
    return out;
}

static PyObject *format_integers(PyObject *Py_UNUSED(module), PyObject *array) {
    tp_cells cells;
    size_t count = SIZE_MAX;
    PyObject *text = tp_view_cells(array, &cells, &count)
                         ? PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * LONGEST_ITEM) + 2)
                         : NULL;
    if (!text) {
        return NULL;
    }
    char *out = PyBytes_AS_STRING(text);
    PyThreadState *released = tp_release_gil_for(count);
    *out++ = '[';
    for (size_t i = 0; i < count; i++) {
        out = write_integer(out, tp_cell_of(cells, i));
        *out++ = ',';
    }
    out -= count > 0;
    *out++ = ']';
    tp_take_gil_back(released);
    _PyBytes_Resize(&text, out - PyBytes_AS_STRING(text));
    return text;
}

/* JSON has nothing below a space but white space. */
static const char *skip_space(const char *at) {
    while ((unsigned char)*at <= ' ') {
        at++;
    }
    return at;
}

/* Returns how many it read, or -1. The text ends in "]", which stops every loop. Cells are written
 * only once two differ, so that a column of one value touches no memory. */
static int64_t read_integers(const char *at, const char *last, int64_t *cells, bool *varies) {
    if (skip_space(at + 1) == last) {
        return 0;
    }
    int64_t count = 0;
    do {
        at = skip_space(at + 1);
        bool negative = *at == '-';
        const char *first = at += negative;
        uint64_t size = 0;
        for (; *at >= '0' && *at <= '9'; at++) {
            size = (size * 10) + (uint64_t)(*at - '0');
        }
        if (at == first || at - first > MAX_DIGITS || size > (uint64_t)INT64_MAX + negative) {
            return -1;
        }
        int64_t value = (int64_t)(negative ? -size : size);
        if (count && !*varies && value != cells[0]) {
            *varies = true;
            for (int64_t i = 1; i < count; i++) {
                cells[i] = cells[0];
            }
        }
        cells[*varies ? count : 0] = value;
        count++;
        at = skip_space(at);
    } while (*at == ',');
    return at == last ? count : -1;
}

/* The count, and the bytes of all cells or else of the one value that they have. None if the text
 * is not a list of 64-bit integers. */
static PyObject *parse_integers(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer)) {
        return NULL;
    }
    const char *text = buffer.buf;
    Py_ssize_t size = sizeof(int64_t);
    PyObject *cells = PyBytes_FromStringAndSize(NULL, ((buffer.len / 2) + 1) * size);
    int64_t count = -1;
    bool varies = false;
    if (cells && buffer.len >= 2 && text[0] == '[' && text[buffer.len - 1] == ']') {
        PyThreadState *released = tp_release_gil_for((size_t)buffer.len / 2);
        count =
            read_integers(text, &text[buffer.len - 1], (void *)PyBytes_AS_STRING(cells), &varies);
        tp_take_gil_back(released);
    }
    PyBuffer_Release(&buffer);
    if (cells && count < 0) {
        Py_DECREF(cells);
        Py_RETURN_NONE;
    }
    if (!cells || _PyBytes_Resize(&cells, (varies ? count : count > 0) * size) < 0) {
        return NULL;
    }
    return Py_BuildValue("LN", (long long)count, cells);
}

int tp_add_integer_lists(PyObject *module) {
    static PyMethodDef functions[] = {
        {"format_integers", format_integers, METH_O, NULL},
        {"parse_integers", parse_integers, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}

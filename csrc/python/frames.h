/* The calling thread's Python stack, read without the GIL: its frames cannot change meanwhile. */
#ifndef TP_PYTHON_FRAMES_H
#define TP_PYTHON_FRAMES_H

#include <Python.h>

#include "core/engine.h"

enum { TP_MAX_FRAMES = 128 }; /* the innermost are kept */

/* A call's line is that of the innermost frame in neither folder. Set while nothing records. */
void tp_set_library_folders(const char *own, const char *torch);

/* The stack's name is its frames, outermost first, with a zero byte between them. */
tp_site tp_locate_in_python(tp_thread *thread);

tp_name_id tp_find_python_line(tp_names *names);

/* Borrows the first argument of every running method, innermost first; needs the GIL. Going
 * through f_locals would keep all of a frame's tensors alive. */
size_t tp_find_selves(PyObject *selves[TP_MAX_FRAMES]);

#endif

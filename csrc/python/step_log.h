/* The StepLog type: times every step of a sampled run, and wakes the sampler only when needed. */
#ifndef TP_PYTHON_STEP_LOG_H
#define TP_PYTHON_STEP_LOG_H

#include "python/extension.h"

int tp_add_step_log(PyObject *module);

#endif

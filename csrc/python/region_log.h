/* The RegionLog type: one profiler's newest results and its sums by name, as plain C until read. */
#ifndef TP_PYTHON_REGION_LOG_H
#define TP_PYTHON_REGION_LOG_H

#include "python/extension.h"

enum { TP_MAX_RESULTS = 10000, TP_MAX_SUMMARIES = 10000 };

typedef struct {
    int64_t time;
    int64_t resident_bytes;
    tp_allocator_stats stats;
} tp_memory_reading;

typedef struct {
    PyObject *name;
    PyObject *stack; /* a string, or null */
    tp_region_call *call;
    int64_t running_ns; /* without the time suspended */
    int64_t peak;
    tp_memory_reading before, after;
} tp_region_result;

typedef struct {
    tp_region_call *sum;
    int64_t calls, allocated, freed, peak;
} tp_region_summary;

typedef struct {
    PyObject_HEAD
    int32_t owner;
    int device;
    bool with_resident_bytes;
    bool with_stacks;
    uint64_t armed_generation;         /* of the engine that its recording is open in, else 0 */
    int64_t open_regions;              /* with those that are still being entered */
    int64_t running_regions;           /* without them */
    int64_t running_since, running_ns; /* the time in which any was open */
    int64_t last_exit;
    int64_t cpu_peak;

    tp_region_result *results;
    int64_t finished;
    PyObject *summary_index; /* a dict from names to places in `summaries` */
    tp_region_summary *summaries;
    size_t summary_capacity;
} tp_region_log;

extern PyTypeObject tp_region_log_type;

/* Null with an exception. It holds until the next call of Python. */
tp_region_summary *tp_region_log_summary(tp_region_log *log, PyObject *name);

/* Takes over the result's references. False with an exception. */
bool tp_region_log_add(tp_region_log *log, tp_region_result *result);
void tp_region_result_clear(tp_region_result *result);

/* The allocator's own figures on a GPU; the ledger's on the CPU. It may release the GIL. */
tp_memory_reading tp_region_log_read_memory(tp_region_log *log);

#endif

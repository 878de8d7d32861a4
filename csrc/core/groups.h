/* Groups a table's rows by any of their keys. */
#ifndef TP_CORE_GROUPS_H
#define TP_CORE_GROUPS_H

#include "core/table.h"

/* The keys before TP_KEY_KERNEL nest; the rest describe one row. -1 means that a key does not
 * apply. */
#define TP_KEYS(X)                                                                                 \
    X(REGION, "region")                                                                            \
    X(MODULE, "module")                                                                            \
    X(OP, "op")                                                                                    \
    X(SHAPES, "shapes")                                                                            \
    X(DTYPE, "dtype")                                                                              \
    X(LINE, "line")                                                                                \
    X(STACK, "stack")                                                                              \
    X(KERNEL, "kernel")                                                                            \
    X(PHASE, "phase")                                                                              \
    X(THREAD, "thread")                                                                            \
    X(DEVICE, "device")                                                                            \
    X(RANK, "rank")                                                                                \
    X(MEMORY_KIND, "memory_kind")

#define TP_KEY_ENUMERATOR(id, text) TP_KEY_##id,
typedef enum { TP_KEYS(TP_KEY_ENUMERATOR) TP_KEY_COUNT } tp_key;

#define TP_FIGURES(X)                                                                              \
    X(CPU_NS, "cpu_ns")                                                                            \
    X(GPU_NS, "gpu_ns")                                                                            \
    X(FLOPS_LOW, "flops_low")                                                                      \
    X(FLOPS_HIGH, "flops_high")                                                                    \
    X(MOVED_LOW, "moved_low")                                                                      \
    X(MOVED_HIGH, "moved_high")                                                                    \
    X(FORMULA_CALLS, "formula_calls")                                                              \
    X(FORMULA_GPU_NS, "formula_gpu_ns")                                                            \
    X(BYTES_ALLOCATED, "bytes_allocated")                                                          \
    X(BYTES_AT_PEAK, "bytes_at_peak")

#define TP_FIGURE_ENUMERATOR(id, text) TP_FIGURE_##id,
typedef enum { TP_FIGURES(TP_FIGURE_ENUMERATOR) TP_FIGURE_COUNT } tp_figure;

typedef struct {
    int64_t keys[TP_KEY_COUNT];
    int64_t calls; /* of the finest key */
    int64_t self[TP_FIGURE_COUNT];
    int64_t total[TP_FIGURE_COUNT]; /* with what is nested inside */
} tp_group;

typedef struct {
    tp_group *groups;
    size_t count;
    size_t capacity;
} tp_groups;

/* `keys` has a bit for each key to group by. Bytes allocated and at the peak count only on
 * `memory_device`, unless that is negative. The caller frees `groups`, also after a failure. */
bool tp_group_rows(const tp_row *rows, size_t count, unsigned keys, int memory_device,
                   tp_groups *groups);

#endif

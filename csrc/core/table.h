/* The table that snapshots are made of: a tree, as rows of integers, parents before children.
 * Kernels and memory are rows too, under the node that launched or allocated them. */
#ifndef TP_CORE_TABLE_H
#define TP_CORE_TABLE_H

#include "core/tree.h"

/* Names, shapes, types, stacks and lines are indices into a list of strings, whose first is
 * empty. The tag is a process's rank, a thread's id, a region's owner, or else a device.
 * The busy, comm and overlap times are what a row added to its device's time with any work, with
 * a collective, and with both a collective and another kernel. */
#define TP_COLUMNS(X)                                                                              \
    X(PARENT, "parent")                                                                            \
    X(KIND, "kind")                                                                                \
    X(PHASE, "phase")                                                                              \
    X(TAG, "tag")                                                                                  \
    X(NAME, "name")                                                                                \
    X(SHAPES, "shapes")                                                                            \
    X(DTYPE, "dtype")                                                                              \
    X(STACK, "stack")                                                                              \
    X(LINE, "line")                                                                                \
    X(CALLS, "calls")                                                                              \
    X(CPU_NS, "cpu_ns")                                                                            \
    X(FLOPS_LOW, "flops_low")                                                                      \
    X(FLOPS_HIGH, "flops_high")                                                                    \
    X(MOVED_LOW, "moved_low")                                                                      \
    X(MOVED_HIGH, "moved_high")                                                                    \
    X(FORMULA_CALLS, "formula_calls")                                                              \
    X(GPU_NS, "gpu_ns")                                                                            \
    X(BUSY_NS, "busy_ns")                                                                          \
    X(COMM_NS, "comm_ns")                                                                          \
    X(OVERLAP_NS, "overlap_ns")                                                                    \
    X(BYTES_ALLOCATED, "bytes_allocated")                                                          \
    X(BYTES_AT_PEAK, "bytes_at_peak")

#define TP_COLUMN_ENUMERATOR(id, text) TP_COLUMN_##id,
typedef enum { TP_COLUMNS(TP_COLUMN_ENUMERATOR) TP_COLUMN_COUNT } tp_column;

/* The columns before this one say what a row is; it and the rest are sums. */
enum { TP_FIRST_SUM = TP_COLUMN_CALLS };
_Static_assert(TP_FIRST_SUM + TP_COUNTER_FORMULA_CALLS == TP_COLUMN_FORMULA_CALLS,
               "a node's counters are copied into a row as they stand");

/* Far above what the caps on calls allow; it bounds the work that a bad file can cause. */
enum { TP_MAX_TABLE_DEPTH = 4096 };

typedef struct {
    int64_t cells[TP_COLUMN_COUNT];
} tp_row;

typedef struct {
    tp_row *rows;
    size_t count;
    size_t capacity;
    bool failed; /* memory ran out: the rows are incomplete */
} tp_table;

static inline void tp_add_wrapping(int64_t *sum, int64_t amount) {
    *sum = (int64_t)((uint64_t)*sum + (uint64_t)amount);
}

/* Returns the new row's index, or -1. */
int64_t tp_table_append(tp_table *table, const tp_row *row);
void tp_table_free(tp_table *table);

/* Null if the rows are a tree that the functions here can walk; else what is wrong with them. */
const char *tp_table_fault(const tp_row *rows, size_t count);
extern const char TP_NO_MEMORY_TO_CHECK[];

/* Adds up the rows that have the same path, which is how tables are summed, once stacked, and
 * how detail is folded away, once blanked. A phase row within its own phase joins its parent. */
void tp_table_merge(const tp_row *rows, size_t count, tp_table *merged);

/* Keeps what ran inside the regions that have this owner, and the rows that lead there. */
void tp_table_within(const tp_row *rows, size_t count, int32_t owner, tp_table *kept);

/* Turns nodes into rows, leaving out those that are never asked for. */
typedef struct {
    tp_table *table;
    const tp_forest *forest;
    uint32_t *row_of_node; /* 0, the process's row, until the node has its own */
    size_t capacity;
} tp_builder;

void tp_builder_init(tp_builder *builder, const tp_forest *forest, tp_table *table);
void tp_builder_destroy(tp_builder *builder);

/* A row with no sums yet. */
tp_row tp_row_of_label(int64_t parent, const tp_label *label);

/* The index of the node's row. A null node, or a failure, gives the process's. */
int64_t tp_builder_row(tp_builder *builder, const tp_node *node);

#endif

/* The table that snapshots are made of: a tree, as rows of integers, parents before children.
 * Kernels and memory are rows too, under the node that launched or allocated them. */
#ifndef TP_CORE_TABLE_H
#define TP_CORE_TABLE_H

#include "core/columns.h"
#include "core/tree.h"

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

static inline void tp_add_figure(int64_t *sum, int64_t amount, unsigned flags) {
    if ((flags & TP_IS_OPTIONAL) && (*sum < 0 || amount < 0)) {
        *sum = TP_UNKNOWN;
    } else {
        tp_add_wrapping(sum, amount);
    }
}

/* Returns the new row's index, or -1. */
int64_t tp_table_append(tp_table *table, const tp_row *row);
void tp_table_free(tp_table *table);

/* One column of a table, wherever it lies. With a stride of 0, all its cells are the first. */
typedef struct {
    const char *first;
    ptrdiff_t stride; /* in bytes */
    size_t width;     /* of a signed cell: 1, 2, 4 or 8 bytes */
} tp_cells;

/* A finished table, read by columns. Most of those hold one value, and then take no memory. */
typedef struct {
    size_t count;
    tp_cells columns[TP_COLUMN_COUNT];
} tp_view;

static inline int64_t tp_cell_of(tp_cells cells, size_t row) {
    const void *cell = cells.first + (cells.stride * (ptrdiff_t)row);
    if (TP_LIKELY(cells.width == sizeof(int64_t))) {
        return *(const int64_t *)cell;
    }
    if (cells.width == sizeof(int32_t)) {
        return *(const int32_t *)cell;
    }
    return cells.width == sizeof(int16_t) ? *(const int16_t *)cell : *(const int8_t *)cell;
}

static inline int64_t tp_cell(const tp_view *table, size_t row, size_t column) {
    return tp_cell_of(table->columns[column], row);
}

tp_view tp_view_of(const tp_table *table);

/* Null if the rows are a tree that the functions here can walk; else what is wrong with them. */
const char *tp_table_fault(const tp_view *table);
extern const char TP_NO_MEMORY_TO_CHECK[];

/* Merging adds up the rows that have the same path, in one table or several. To drop a detail,
 * blank its column and merge. A phase row that repeats its parent's phase and labels joins it. */
typedef struct {
    const tp_view *tables;
    size_t table_count;
    uint32_t *places; /* the merged row of each row, table after table */
    size_t count;     /* of merged rows */
    bool varies[TP_COLUMN_COUNT];
} tp_merging;

/* Fills the fields after `table_count`. False if memory ran out; the caller frees `places`. */
bool tp_match_rows(tp_merging *merging);

/* Writes a column of the merged table: all its cells if it varies, and else one. */
void tp_merge_column(const tp_merging *merging, size_t column, int64_t *cells);

/* Turns nodes into rows, leaving out those that are never asked for. */
typedef struct {
    tp_table *table;
    const tp_forest *forest;
    uint32_t *row_of_node; /* 0, the process's row, until the node has its own */
    size_t capacity;
} tp_builder;

void tp_builder_init(tp_builder *builder, const tp_forest *forest, tp_table *table);

/* The table is complete only after this. */
void tp_builder_destroy(tp_builder *builder);

/* A row with no sums yet. */
tp_row tp_row_of_label(int64_t parent, const tp_label *label);

/* The index of the node's row. A null node, or a failure, gives the process's. */
int64_t tp_builder_row(tp_builder *builder, const tp_node *node);

#endif

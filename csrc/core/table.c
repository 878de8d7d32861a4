#include "core/table.h"

#include "core/compiled.h"
#include "core/numbering.h"
#include "core/operators.h"

#include <stdlib.h>
#include <string.h>

int64_t tp_table_append(tp_table *table, const tp_row *row) {
    if (!TP_RESERVE(table->rows, table->capacity, table->count + 1)) {
        table->failed = true;
        return -1;
    }
    table->rows[table->count] = *row;
    return (int64_t)table->count++;
}

void tp_table_free(tp_table *table) {
    free(table->rows);
    *table = (tp_table){0};
}

tp_view tp_view_of(const tp_table *table) {
    tp_view view = {.count = table->count};
    for (size_t column = 0; table->rows && column < TP_COLUMN_COUNT; column++) {
        view.columns[column] =
            (tp_cells){(const char *)&table->rows->cells[column], sizeof(tp_row), sizeof(int64_t)};
    }
    return view;
}

const char TP_NO_MEMORY_TO_CHECK[] = "there is no memory to check it";

const char *tp_table_fault(const tp_view *table) {
    uint16_t *depths = malloc((table->count + 1) * sizeof *depths);
    const char *fault = depths ? NULL : TP_NO_MEMORY_TO_CHECK;
    for (size_t i = 0; i < table->count && !fault; i++) {
        int64_t parent = tp_cell(table, i, TP_COLUMN_PARENT);
        int64_t kind = tp_cell(table, i, TP_COLUMN_KIND);
        int64_t phase = tp_cell(table, i, TP_COLUMN_PHASE);
        if (parent < -1 || parent >= (int64_t)i) {
            fault = "a node comes before its parent";
        } else if (kind < 0 || kind > TP_KIND_MEMORY) {
            fault = "a node is of an unknown kind";
        } else if (phase < 0 || phase >= TP_PHASE_COUNT) {
            fault = "a node is in an unknown phase";
        } else if ((parent < 0) != (kind == TP_KIND_PROCESS)) {
            fault = "a tree does not start with a process";
        } else {
            depths[i] = parent < 0 ? 0 : (uint16_t)(depths[parent] + 1);
            fault = depths[i] > TP_MAX_TABLE_DEPTH ? "nodes nest more than 4096 deep" : NULL;
        }
    }
    free(depths);
    return fault;
}

/* ---- Merging ---- */

/* False if all rows have one value, which adding them up leaves as it is. */
static bool varies(const tp_merging *merging, size_t column) {
    int64_t value = 0;
    bool has_value = false;
    for (size_t t = 0; t < merging->table_count; t++) {
        const tp_view *table = &merging->tables[t];
        tp_cells cells = table->columns[column];
        for (size_t i = 0; i < table->count && (cells.stride || i == 0); i++) {
            if (has_value && tp_cell_of(cells, i) != value) {
                return true;
            }
            value = tp_cell_of(cells, i);
            has_value = true;
        }
    }
    bool unknown = value == TP_UNKNOWN && (TP_COLUMN_FLAGS[column] & TP_IS_OPTIONAL);
    return !has_value || (column >= TP_FIRST_SUM && value && !unknown);
}

static bool repeats_parent(const tp_view *table, const uint64_t *paths, size_t row) {
    size_t parent = (size_t)tp_cell(table, row, TP_COLUMN_PARENT);
    for (int64_t above = 0; (above = tp_cell(table, parent, TP_COLUMN_PARENT)) >= 0 &&
                            paths[above] == paths[parent];) {
        parent = (size_t)above; /* it has joined its own parent */
    }
    for (size_t column = TP_FIRST_LABEL; column < TP_FIRST_SUM; column++) {
        int64_t label = tp_cell(table, row, column);
        if (label && label != tp_cell(table, parent, column)) {
            return false;
        }
    }
    return tp_cell(table, row, TP_COLUMN_PHASE) == tp_cell(table, parent, TP_COLUMN_PHASE);
}

static void hash_paths(const tp_merging *merging, const tp_view *table, uint64_t *paths) {
    memset(paths, 0, table->count * sizeof *paths);
    for (size_t column = TP_COLUMN_PARENT + 1; column < TP_FIRST_SUM; column++) {
        tp_cells cells = table->columns[column];
        for (size_t i = 0; merging->varies[column] && i < table->count; i++) {
            paths[i] = tp_mix(paths[i], (uint64_t)tp_cell_of(cells, i));
        }
    }
    for (size_t i = 0; i < table->count; i++) {
        int64_t parent = tp_cell(table, i, TP_COLUMN_PARENT);
        uint64_t above = parent < 0 ? 0 : paths[parent];
        bool joins =
            tp_cell(table, i, TP_COLUMN_KIND) == TP_KIND_PHASE && repeats_parent(table, paths, i);
        paths[i] = joins ? above : tp_mix(tp_mix(1, above), paths[i]);
    }
}

bool tp_match_rows(tp_merging *merging) {
    size_t rows = 0;
    size_t longest = 0;
    for (size_t t = 0; t < merging->table_count; t++) {
        rows += merging->tables[t].count;
        longest = (size_t)tp_max((int64_t)longest, (int64_t)merging->tables[t].count);
    }
    for (size_t column = 0; column < TP_COLUMN_COUNT; column++) {
        merging->varies[column] = varies(merging, column);
    }
    merging->places = rows < UINT32_MAX ? calloc(rows + 1, sizeof *merging->places) : NULL;
    uint64_t *paths = malloc((longest + 1) * sizeof *paths);
    tp_numbering numbering = {0};
    bool ok = merging->places && paths;
    for (size_t t = 0, first = 0; ok && t < merging->table_count; t++) {
        hash_paths(merging, &merging->tables[t], paths);
        ok = tp_number(&numbering, paths, merging->tables[t].count, &merging->places[first]);
        first += merging->tables[t].count;
    }
    merging->count = numbering.count;
    tp_numbering_free(&numbering);
    free(paths);
    return ok;
}

void tp_merge_column(const tp_merging *merging, size_t column, int64_t *cells) {
    const uint32_t *places = merging->places;
    unsigned flags = TP_COLUMN_FLAGS[column];
    size_t written = 0; /* merged rows are numbered in the order of their first rows */
    for (size_t t = 0; t < merging->table_count; t++) {
        tp_cells from = merging->tables[t].columns[column];
        size_t count = merging->tables[t].count;
        for (size_t i = 0; i < count; i++) {
            int64_t cell = tp_cell_of(from, i);
            if (places[i] == written) {
                cells[written++] = column == TP_COLUMN_PARENT && cell >= 0 ? places[cell] : cell;
                if (!merging->varies[column]) {
                    return;
                }
            } else if (column >= TP_FIRST_SUM) {
                tp_add_figure(&cells[places[i]], cell, flags);
            }
        }
        places += count;
    }
}

/* ---- Building ---- */

void tp_builder_init(tp_builder *builder, const tp_forest *forest, tp_table *table) {
    *builder = (tp_builder){.table = table, .forest = forest};
    tp_table_append(table, &(tp_row){.cells = {[TP_COLUMN_PARENT] = -1, [TP_COLUMN_TAG] = -1}});
}

void tp_builder_destroy(tp_builder *builder) {
    tp_finish_operator_rows(builder->table, builder->forest->names);
    if (builder->forest->compiled) {
        tp_compiled_split(builder->forest->compiled, builder->forest->names, builder->table);
    }
    free(builder->row_of_node);
}

tp_row tp_row_of_label(int64_t parent, const tp_label *label) {
    return (tp_row){.cells = {
                        [TP_COLUMN_PARENT] = parent,
                        [TP_COLUMN_KIND] = label->kind,
                        [TP_COLUMN_PHASE] = label->phase,
                        [TP_COLUMN_TAG] = label->tag,
                        [TP_COLUMN_NAME] = label->name->id,
                        [TP_COLUMN_SHAPES] = label->shapes,
                        [TP_COLUMN_DTYPE] = label->dtype,
                        [TP_COLUMN_STACK] = label->site.stack,
                        [TP_COLUMN_LINE] = label->site.line,
                    }};
}

int64_t tp_builder_row(tp_builder *builder, const tp_node *node) {
    if (!node) {
        return 0;
    }
    if (!TP_RESERVE(builder->row_of_node, builder->capacity, (size_t)node->id + 1)) {
        builder->table->failed = true;
        return 0;
    }
    if (!builder->row_of_node[node->id]) {
        tp_row row = tp_row_of_label(tp_builder_row(builder, node->parent), &node->label);
        builder->row_of_node[node->id] = (uint32_t)tp_max(0, tp_table_append(builder->table, &row));
    }
    return builder->row_of_node[node->id];
}

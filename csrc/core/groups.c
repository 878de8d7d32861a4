#include "core/groups.h"

#include <stdlib.h>
#include <string.h>

#define KEY(id) (1U << TP_KEY_##id)

/* What is worked out about each row before any is grouped. */
typedef struct {
    int64_t keys[TP_KEY_COUNT];
    int64_t figures[TP_FIGURE_COUNT];
    int64_t longest_kernel; /* the row, at or below this one, or -1 */
    bool under_formula;
} resolved;

typedef struct {
    const tp_row *rows;
    resolved *notes;
    unsigned keys;
    tp_map index;
    tp_groups *out;
} grouping;

static int64_t name_or_none(int64_t name) { return name ? name : -1; }

static void set_operator(int64_t *keys, int64_t name, int64_t shapes, int64_t dtype) {
    keys[TP_KEY_OP] = name_or_none(name);
    keys[TP_KEY_SHAPES] = name_or_none(shapes);
    keys[TP_KEY_DTYPE] = name_or_none(dtype);
}

/* `keys` comes in as the parent's. */
static void resolve_keys(const int64_t *cells, int64_t *keys) {
    int64_t name = cells[TP_COLUMN_NAME];
    keys[TP_KEY_PHASE] = cells[TP_COLUMN_PHASE];
    keys[TP_KEY_DEVICE] = TP_CPU;
    if (cells[TP_COLUMN_STACK]) {
        keys[TP_KEY_STACK] = cells[TP_COLUMN_STACK];
        keys[TP_KEY_LINE] = name_or_none(cells[TP_COLUMN_LINE]);
    }
    switch (cells[TP_COLUMN_KIND]) {
    case TP_KIND_PROCESS:
        keys[TP_KEY_RANK] = cells[TP_COLUMN_TAG];
        break;
    case TP_KIND_THREAD:
        keys[TP_KEY_THREAD] = cells[TP_COLUMN_TAG];
        break;
    case TP_KIND_PHASE:
        set_operator(keys, 0, 0, 0);
        break;
    case TP_KIND_REGION:
    case TP_KIND_MODULE:
        keys[cells[TP_COLUMN_KIND] == TP_KIND_REGION ? TP_KEY_REGION : TP_KEY_MODULE] = name;
        set_operator(keys, 0, 0, 0);
        break;
    case TP_KIND_OP:
    case TP_KIND_MARKER:
        set_operator(keys, name, cells[TP_COLUMN_SHAPES], cells[TP_COLUMN_DTYPE]);
        break;
    default:
        keys[cells[TP_COLUMN_KIND] == TP_KIND_MEMORY ? TP_KEY_MEMORY_KIND : TP_KEY_KERNEL] = name;
        keys[TP_KEY_DEVICE] = cells[TP_COLUMN_TAG];
    }
}

static void resolve(const int64_t *cells, const resolved *parent, int memory_device,
                    resolved *note) {
    if (parent) {
        memcpy(note->keys, parent->keys, sizeof note->keys);
    } else {
        memset(note->keys, -1, sizeof note->keys);
    }
    resolve_keys(cells, note->keys);
    note->under_formula = cells[TP_COLUMN_FORMULA_CALLS] || (parent && parent->under_formula);
    note->longest_kernel = -1;
    int64_t *figures = note->figures;
    figures[TP_FIGURE_CPU_NS] = cells[TP_COLUMN_CPU_NS];
    figures[TP_FIGURE_GPU_NS] = cells[TP_COLUMN_GPU_NS];
    figures[TP_FIGURE_FORMULA_GPU_NS] = note->under_formula ? cells[TP_COLUMN_GPU_NS] : 0;
    for (size_t i = 0; i <= TP_FIGURE_FORMULA_CALLS - TP_FIGURE_FLOPS_LOW; i++) {
        figures[TP_FIGURE_FLOPS_LOW + i] = cells[TP_COLUMN_FLOPS_LOW + i];
    }
    if (memory_device < 0 || note->keys[TP_KEY_DEVICE] == memory_device) {
        figures[TP_FIGURE_BYTES_ALLOCATED] = cells[TP_COLUMN_BYTES_ALLOCATED];
        figures[TP_FIGURE_BYTES_AT_PEAK] = cells[TP_COLUMN_BYTES_AT_PEAK];
    }
}

/* An operator's work is done by its kernels, so it goes to the longest of them: a kernel's row
 * then has its FLOPs, and they are still counted once. */
static void give_work_to_kernels(const tp_row *rows, size_t count, resolved *notes) {
    for (size_t i = count; i-- > 0;) {
        const int64_t *cells = rows[i].cells;
        int64_t *figures = notes[i].figures;
        int64_t kernel = notes[i].longest_kernel;
        if (tp_is_gpu_kind(cells[TP_COLUMN_KIND])) {
            kernel = (int64_t)i;
        } else if (kernel >= 0) {
            /* A copy or a memset has its own count of bytes. */
            bool measured = rows[kernel].cells[TP_COLUMN_KIND] != TP_KIND_KERNEL &&
                            !cells[TP_COLUMN_FORMULA_CALLS];
            for (size_t f = TP_FIGURE_FLOPS_LOW; f <= TP_FIGURE_FORMULA_CALLS; f++) {
                tp_add_wrapping(&notes[kernel].figures[f], measured ? 0 : figures[f]);
                figures[f] = 0;
            }
        }
        int64_t parent = cells[TP_COLUMN_PARENT];
        if (kernel >= 0 && parent >= 0 && !cells[TP_COLUMN_FORMULA_CALLS]) {
            int64_t *best = &notes[parent].longest_kernel;
            if (*best < 0 ||
                rows[kernel].cells[TP_COLUMN_GPU_NS] > rows[*best].cells[TP_COLUMN_GPU_NS]) {
                *best = kernel;
            }
        }
    }
}

/* Whether the row is itself a call of the finest of the keys that nest. */
static bool is_nesting_call(unsigned keys, int64_t kind) {
    if (keys & (KEY(OP) | KEY(SHAPES) | KEY(DTYPE) | KEY(LINE) | KEY(STACK))) {
        return kind == TP_KIND_OP || kind == TP_KIND_MARKER;
    }
    if (keys & KEY(MODULE)) {
        return kind == TP_KIND_MODULE;
    }
    return (keys & KEY(REGION)) && kind == TP_KIND_REGION;
}

static bool is_counted_call(unsigned keys, const int64_t *cells) {
    int64_t kind = cells[TP_COLUMN_KIND];
    if (keys & KEY(KERNEL)) {
        return tp_is_gpu_kind(kind);
    }
    if (keys & KEY(MEMORY_KIND)) {
        return false;
    }
    if (!(keys & (KEY(KERNEL) - 1))) {
        return kind == TP_KIND_OP;
    }
    return is_nesting_call(keys, kind) &&
           !(kind == TP_KIND_MODULE && cells[TP_COLUMN_PHASE] == TP_PHASE_RECOMPUTE);
}

/* The hash of the group that has `outer`'s nesting keys and `inner`'s other ones. */
static uint64_t group_key(unsigned keys, const resolved *outer, const resolved *inner) {
    uint64_t hash = 0;
    for (unsigned key = 0; keys >> key; key++) {
        if (keys & (1U << key)) {
            hash = tp_mix(hash, (uint64_t)(key < TP_KEY_KERNEL ? outer : inner)->keys[key]);
        }
    }
    return hash;
}

static void add_figures(int64_t *sums, const int64_t *figures) {
    for (size_t i = 0; i < TP_FIGURE_COUNT; i++) {
        tp_add_wrapping(&sums[i], figures[i]);
    }
}

static bool add_self(grouping *work, size_t row) {
    const resolved *note = &work->notes[row];
    tp_groups *out = work->out;
    uint64_t key = group_key(work->keys, note, note);
    uint64_t known = tp_map_get(&work->index, key).number;
    if (!known) {
        known = out->count + 1;
        if (!TP_RESERVE(out->groups, out->capacity, known) ||
            !tp_map_put(&work->index, key, (tp_value){.number = known})) {
            return false;
        }
        for (unsigned k = 0; k < TP_KEY_COUNT; k++) {
            out->groups[out->count].keys[k] = work->keys & (1U << k) ? note->keys[k] : -1;
        }
        out->count++;
    }
    tp_group *group = &out->groups[known - 1];
    add_figures(group->self, note->figures);
    if (is_counted_call(work->keys, work->rows[row].cells)) {
        tp_add_wrapping(&group->calls, work->rows[row].cells[TP_COLUMN_CALLS]);
    }
    return true;
}

/* Adds a row to its own group and to those of the calls around it, once each even if they
 * recur. `last_added` has, by group, the last row added, plus one. */
static void add_totals(grouping *work, size_t row, size_t *last_added) {
    const resolved *note = &work->notes[row];
    for (int64_t at = (int64_t)row; at >= 0; at = work->rows[at].cells[TP_COLUMN_PARENT]) {
        if (at != (int64_t)row &&
            !is_nesting_call(work->keys, work->rows[at].cells[TP_COLUMN_KIND])) {
            continue;
        }
        uint64_t key = group_key(work->keys, &work->notes[at], note);
        uint64_t known = tp_map_get(&work->index, key).number;
        if (known && last_added[known - 1] != row + 1) {
            last_added[known - 1] = row + 1;
            add_figures(work->out->groups[known - 1].total, note->figures);
        }
    }
}

bool tp_group_rows(const tp_row *rows, size_t count, unsigned keys, int memory_device,
                   tp_groups *groups) {
    grouping work = {.rows = rows, .keys = keys & ((1U << TP_KEY_COUNT) - 1), .out = groups};
    work.notes = calloc(count + 1, sizeof *work.notes);
    size_t *last_added = calloc(count + 1, sizeof *last_added);
    bool ok = work.notes && last_added;
    if (ok) {
        for (size_t i = 0; i < count; i++) {
            int64_t parent = rows[i].cells[TP_COLUMN_PARENT];
            resolve(rows[i].cells, parent < 0 ? NULL : &work.notes[parent], memory_device,
                    &work.notes[i]);
        }
        give_work_to_kernels(rows, count, work.notes);
    }
    for (size_t i = 0; ok && i < count; i++) {
        ok = add_self(&work, i);
    }
    for (size_t i = 0; ok && i < count; i++) {
        add_totals(&work, i, last_added);
    }
    free(last_added);
    free(work.notes);
    tp_map_free(&work.index);
    return ok;
}

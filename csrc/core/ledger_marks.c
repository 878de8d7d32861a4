#include "core/ledger_marks.h"

#include <stdlib.h>

#define MEMORY_KIND_NAME(id, text) text,
static const char *const KIND_NAMES[] = {TP_MEMORY_KINDS(MEMORY_KIND_NAME)};

static tp_marked_owner marked(const tp_ledger_mark *mark, size_t index) {
    return index < mark->capacity ? mark->owners[index] : (tp_marked_owner){0};
}

/* Makes `peak` the better of itself and a later one, and says whether the later one won. */
static bool contest(tp_peak *peak, tp_peak later) {
    later.reserved = peak->reserved = tp_max(peak->reserved, later.reserved);
    bool wins = later.serial && (!peak->serial || later.bytes > peak->bytes);
    if (wins) {
        *peak = later;
    }
    return wins;
}

/* Extends a mark's stretch over the one after it: that of `later`, or the open one if null. */
static void extend(tp_ledger *ledger, tp_ledger_mark *mark, const tp_ledger_mark *later) {
    if (!TP_RESERVE(mark->owners, mark->capacity, ledger->count)) {
        tp_tally_add(ledger->names->tallies, TP_TALLY_FAILED_ALLOCATIONS, 1);
        return;
    }
    bool replaced[TP_MAX_DEVICES];
    for (size_t device = 0; device < TP_MAX_DEVICES; device++) {
        replaced[device] = contest(&mark->peaks[device],
                                   later ? later->peaks[device] : ledger->devices[device].peak);
    }
    for (size_t index = 0; index < ledger->count; index++) {
        const tp_owner *owner = &ledger->owners[index];
        if (!replaced[owner->device]) {
            continue;
        }
        if (later) {
            mark->owners[index].at_peak = marked(later, index).at_peak;
        } else {
            bool saved = owner->saved_for == ledger->devices[owner->device].peak.serial;
            mark->owners[index].at_peak = saved ? owner->at_peak : owner->live;
        }
    }
}

bool tp_ledger_mark_init(tp_ledger *ledger, tp_ledger_mark *mark, int64_t now) {
    *mark = (tp_ledger_mark){0};
    tp_ledger_take(ledger);
    bool ok = TP_RESERVE(mark->owners, mark->capacity, ledger->count + 1);
    if (ok) {
        mark->older = ledger->newest_mark;
        if (mark->older) {
            extend(ledger, mark->older, NULL);
            mark->older->newer = mark;
        }
        ledger->newest_mark = mark;
        mark->serial = ++ledger->serial;
        for (size_t index = 0; index < ledger->count; index++) {
            mark->owners[index].allocated = ledger->owners[index].allocated;
        }
        for (size_t device = 0; device < TP_MAX_DEVICES; device++) {
            tp_device_memory *memory = &ledger->devices[device];
            mark->live[device] = memory->live;
            memory->peak = (tp_peak){memory->live, memory->reserved, now, mark->serial, NULL};
        }
    }
    tp_lock_give(&ledger->lock);
    return ok;
}

void tp_ledger_mark_destroy(tp_ledger *ledger, tp_ledger_mark *mark) {
    tp_ledger_take(ledger);
    *(mark->newer ? &mark->newer->older : &ledger->newest_mark) = mark->older;
    if (mark->older) {
        mark->older->newer = mark->newer;
        extend(ledger, mark->older, mark);
    }
    tp_lock_give(&ledger->lock);
    free(mark->owners);
}

static void add_owner_rows(tp_ledger *ledger, const tp_owner *owner, const tp_marked_owner *figures,
                           tp_builder *builder) {
    for (size_t kind = 0; kind < TP_MEMORY_KIND_COUNT; kind++) {
        if (!figures->allocated.bytes[kind] && !figures->at_peak.bytes[kind]) {
            continue;
        }
        tp_label label = {.name = tp_intern(ledger->names, KIND_NAMES[kind]),
                          .kind = TP_KIND_MEMORY,
                          .phase = owner->node ? owner->node->label.phase : TP_PHASE_OTHER,
                          .tag = owner->device};
        tp_row row = tp_row_of_label(tp_builder_row(builder, owner->node), &label);
        row.cells[TP_COLUMN_BYTES_ALLOCATED] = figures->allocated.bytes[kind];
        row.cells[TP_COLUMN_BYTES_AT_PEAK] = figures->at_peak.bytes[kind];
        tp_table_append(builder->table, &row);
    }
}

void tp_ledger_between(tp_ledger *ledger, const tp_ledger_mark *from, const tp_ledger_mark *to,
                       tp_builder *builder, tp_memory_use uses[TP_MAX_DEVICES]) {
    const tp_ledger_mark *highest[TP_MAX_DEVICES];
    tp_ledger_take(ledger);
    for (size_t device = 0; device < TP_MAX_DEVICES; device++) {
        uses[device] = (tp_memory_use){ledger->devices[device].used, from->live[device], {0}};
        highest[device] = from;
        for (const tp_ledger_mark *mark = from; mark != to; mark = mark->newer) {
            if (contest(&uses[device].peak, mark->peaks[device])) {
                highest[device] = mark;
            }
        }
    }
    for (size_t index = 0; index < ledger->count; index++) {
        const tp_owner *owner = &ledger->owners[index];
        tp_marked_owner figures = {marked(to, index).allocated,
                                   marked(highest[owner->device], index).at_peak};
        tp_holdings before = marked(from, index).allocated;
        for (size_t kind = 0; kind < TP_MEMORY_KIND_COUNT; kind++) {
            figures.allocated.bytes[kind] =
                (int64_t)((uint64_t)figures.allocated.bytes[kind] - (uint64_t)before.bytes[kind]);
        }
        add_owner_rows(ledger, owner, &figures, builder);
    }
    tp_lock_give(&ledger->lock);
}

tp_shortage tp_ledger_shortage(tp_ledger *ledger, tp_builder *builder) {
    tp_ledger_take(ledger);
    tp_shortage shortage = ledger->confirmed;
    for (size_t index = 0; index < shortage.count; index++) {
        if (ledger->owners[index].device == shortage.device) {
            add_owner_rows(ledger, &ledger->owners[index],
                           &(tp_marked_owner){.at_peak = shortage.owners[index]}, builder);
        }
    }
    tp_lock_give(&ledger->lock);
    shortage.owners = NULL;
    shortage.count = 0;
    return shortage;
}

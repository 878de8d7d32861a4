#include "trace/stream_rows.h"

#include "core/busy.h"

#include <stdlib.h>

enum { LAST_ROW = 63 };

static bool is_free(const tp_busy *row, tp_interval wanted) {
    size_t after = row->count;
    while (after > 0 && row->intervals[after - 1].start >= wanted.end) {
        after--;
    }
    return after == 0 || row->intervals[after - 1].end <= wanted.start;
}

static tp_busy *find_row(tp_map *rows, const tp_event *event) {
    uint64_t key = tp_mix(0, tp_pair(event->track, ((uint32_t)event->device << 8) | event->flags));
    tp_busy *row = tp_map_get(rows, key).pointer;
    if (!row) {
        row = calloc(1, sizeof *row);
        tp_value value;
        value.pointer = row;
        if (row && !tp_map_put(rows, key, value)) {
            free(row);
            return NULL;
        }
    }
    return row;
}

bool tp_assign_stream_rows(tp_map *rows, tp_event *events, size_t count) {
    for (tp_event *event = events; event < events + count; event++) {
        if (!tp_is_gpu_kind(event->kind)) {
            continue;
        }
        tp_interval interval = {event->start, event->end};
        event->flags = 0;
        tp_busy *row = find_row(rows, event);
        while (row && event->flags < LAST_ROW && !is_free(row, interval)) {
            event->flags++;
            row = find_row(rows, event);
        }
        int64_t gain = 0;
        if (!row || !tp_busy_add(row, &interval, 1, &gain)) {
            return false;
        }
    }
    return true;
}

void tp_free_stream_rows(tp_map *rows) {
    for (size_t i = 0; rows->slots && i <= rows->mask; i++) {
        tp_busy *row = rows->slots[i].value.pointer;
        if (row) {
            tp_busy_free(row);
            free(row);
        }
    }
    tp_map_free(rows);
}

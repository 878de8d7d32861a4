#include "core/busy.h"

#include "core/containers.h"

#include <stdlib.h>
#include <string.h>

static void find_gains(const tp_interval *known, const tp_interval *known_end,
                       const tp_interval *added, size_t count, int64_t *gains) {
    int64_t frontier = INT64_MIN;
    for (size_t i = 0; i < count; i++) {
        int64_t start = tp_max(added[i].start, frontier);
        int64_t end = tp_max(added[i].end, start);
        while (known < known_end && known->end <= start) {
            known++;
        }
        gains[i] = end - start;
        for (const tp_interval *old = known; old < known_end && old->start < end; old++) {
            gains[i] -= tp_min(old->end, end) - tp_max(old->start, start);
        }
        frontier = end;
    }
}

static void extend(tp_busy *busy, tp_interval next) {
    tp_interval *last = busy->count ? &busy->intervals[busy->count - 1] : NULL;
    if (last && next.start <= last->end) {
        last->end = tp_max(last->end, next.end);
    } else {
        busy->intervals[busy->count++] = next;
    }
}

static void forget_oldest(tp_busy *busy) {
    size_t kept = TP_MAX_BUSY_INTERVALS / 2;
    size_t dropped = busy->count - kept;
    int64_t horizon = busy->intervals[dropped - 1].end;
    busy->horizon = busy->forgetful ? tp_max(busy->horizon, horizon) : horizon;
    busy->forgetful = true;
    memmove(busy->intervals, busy->intervals + dropped, kept * sizeof(tp_interval));
    busy->count = kept;
}

/* In powers of two, so that the room never passes the cap. */
static bool reserve(tp_busy *busy, size_t count) {
    size_t room = 1;
    while (room < count) {
        room *= 2;
    }
    return TP_RESERVE(busy->intervals, busy->capacity, room);
}

bool tp_busy_add(tp_busy *busy, const tp_interval *added, size_t count, int64_t *gains) {
    if (count == 0) {
        return true;
    }
    if (busy->count + count > TP_MAX_BUSY_INTERVALS) {
        forget_oldest(busy);
    }
    if (!reserve(busy, busy->count + count)) {
        return false;
    }
    /* The intervals that the new ones may touch move aside, and both merge into their place. */
    size_t untouched = busy->count;
    while (untouched > 0 && busy->intervals[untouched - 1].end >= added[0].start) {
        untouched--;
    }
    tp_interval *known = busy->intervals + untouched + count;
    tp_interval *known_end = busy->intervals + busy->count + count;
    memmove(known, busy->intervals + untouched, (busy->count - untouched) * sizeof(tp_interval));
    find_gains(known, known_end, added, count, gains);

    busy->count = untouched;
    const tp_interval *added_end = added + count;
    while (known < known_end || added < added_end) {
        bool old_first = added == added_end || (known < known_end && known->start <= added->start);
        extend(busy, old_first ? *known++ : *added++);
    }
    return true;
}

bool tp_busy_copy(tp_busy *copy, const tp_busy *busy) {
    *copy = (tp_busy){.forgetful = busy->forgetful, .horizon = busy->horizon};
    if (busy->count && reserve(copy, busy->count)) {
        copy->count = busy->count;
        memcpy(copy->intervals, busy->intervals, busy->count * sizeof(tp_interval));
    }
    return copy->count == busy->count;
}

void tp_busy_free(tp_busy *busy) {
    free(busy->intervals);
    *busy = (tp_busy){0};
}

#include "core/idle.h"

#include <stdlib.h>

enum {
    /* Longer gaps than these are more than the cost of getting a kernel going. */
    LONGEST_QUEUED_LAUNCH_NS = 20000,
    LONGEST_LAUNCH_NS = 500000,
    COPY_TO_WAIT_NS = 50000,
    COVERING_CAUSES = TP_CAUSE_ALLOCATION + 1,
};

typedef struct {
    int64_t start, end, event;
} span;

/* Spans in order, which are passed once. */
typedef struct {
    span *spans;
    size_t count, capacity, next;
} series;

/* A host that waits falls behind by that long, and the GPU pays for it in its next gaps: without
 * the wait the host would have been so far ahead. More than that is not the wait's doing. */
typedef struct {
    series waits;
    int64_t behind_ns;
    int64_t latest; /* the event */
} arrears;

typedef struct {
    const tp_event *events;
    const uint8_t *stalls;
    int device;
    tp_map launches, launching_threads;
    series host, work;
    series covers[COVERING_CAUSES]; /* they explain whatever gap they lie over */
    arrears allocator, synchronisation;
    tp_gaps *out;
    bool failed;
} search;

static void append(search *state, series *list, span item) {
    if (TP_RESERVE(list->spans, list->capacity, list->count + 1)) {
        list->spans[list->count++] = item;
    } else {
        state->failed = true;
    }
}

static int by_start(const void *left, const void *right) {
    const span *a = left;
    const span *b = right;
    return a->start != b->start ? (a->start > b->start) - (a->start < b->start)
                                : (a->end < b->end) - (a->end > b->end);
}

static int by_end(const void *left, const void *right) {
    const span *a = left;
    const span *b = right;
    return (a->end > b->end) - (a->end < b->end);
}

static void sort(series *list, int (*order)(const void *, const void *)) {
    if (list->count) {
        qsort(list->spans, list->count, sizeof *list->spans, order);
    }
}

static void gather(search *state, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const tp_event *event = &state->events[i];
        span item = {event->start, event->end, (int64_t)i};
        if (event->end < event->start || event->start < 0) {
            continue; /* only a damaged file has these */
        }
        if (tp_is_gpu_kind(event->kind) && event->device == state->device) {
            append(state, &state->work, item);
        } else if (event->kind == TP_KIND_LAUNCH || event->kind == TP_KIND_MARKER) {
            append(state, &state->host, item);
        }
        if (event->kind == TP_KIND_LAUNCH && state->stalls[i] <= TP_STALL_COPY) {
            tp_value place = {.number = i + 1};
            state->failed |= !tp_map_put(&state->launches, tp_mix(0, event->correlation), place) ||
                             !tp_map_put(&state->launching_threads, tp_mix(0, event->track), place);
        }
    }
    sort(&state->work, by_start);
    sort(&state->host, by_start);
}

/* A copy to pageable memory does its waiting before the synchronisation that follows it. */
static int64_t start_of_wait(const tp_event *wait, const tp_event *copy) {
    return copy && copy->track == wait->track && wait->start - copy->end < COPY_TO_WAIT_NS
               ? copy->start
               : wait->start;
}

static void sort_out_host(search *state) {
    const tp_event *copy = NULL;
    for (size_t i = 0; i < state->host.count; i++) {
        span item = state->host.spans[i];
        const tp_event *event = &state->events[item.event];
        tp_stall stall = state->stalls[item.event];
        bool marks_phase = event->kind == TP_KIND_MARKER && !stall;
        if (stall == TP_STALL_COLLECTION) { /* it holds every thread of Python up */
            append(state, &state->covers[TP_CAUSE_COLLECTION], item);
        } else if (marks_phase && event->phase == TP_PHASE_COMPILE) {
            append(state, &state->covers[TP_CAUSE_COMPILATION], item);
        } else if (!tp_map_get(&state->launching_threads, tp_mix(0, event->track)).number) {
            continue;
        } else if (marks_phase && event->phase == TP_PHASE_DATA) {
            append(state, &state->covers[TP_CAUSE_DATA], item);
        } else if (stall == TP_STALL_MALLOC || stall == TP_STALL_FREE) {
            append(state, &state->covers[TP_CAUSE_ALLOCATION], item);
            append(state, &state->allocator.waits, item);
        } else if (stall == TP_STALL_WAIT) {
            item.start = start_of_wait(event, copy);
            append(state, &state->synchronisation.waits, item);
            copy = NULL;
        } else if (stall == TP_STALL_COPY) {
            copy = event;
        }
    }
    sort(&state->allocator.waits, by_end);
    sort(&state->synchronisation.waits, by_end);
}

static void emit(search *state, span gap, tp_cause cause, bool queued) {
    tp_gaps *out = state->out;
    if (gap.start >= gap.end) {
        return;
    }
    if (TP_RESERVE(out->gaps, out->capacity, out->count + 1)) {
        out->gaps[out->count++] =
            (tp_gap){gap.start, gap.end, cause, state->device, gap.event, queued};
    } else {
        state->failed = true;
    }
}

/* How much of a gap the host's earlier waits account for, which they then no longer do. */
static int64_t settle(arrears *debt, int64_t start, int64_t end) {
    series *waits = &debt->waits;
    for (; waits->next < waits->count && waits->spans[waits->next].end <= end; waits->next++) {
        const span *wait = &waits->spans[waits->next];
        debt->behind_ns += tp_min(wait->end - wait->start, INT64_MAX - debt->behind_ns);
        debt->latest = wait->event;
    }
    int64_t paid = tp_min(debt->behind_ns, end - start);
    debt->behind_ns -= paid;
    return paid;
}

static void explain_by_waits(search *state, int64_t start, int64_t end) {
    int64_t middle = start + settle(&state->allocator, start, end);
    emit(state, (span){start, middle, state->allocator.latest}, TP_CAUSE_ALLOCATION, false);
    int64_t rest = middle + settle(&state->synchronisation, middle, end);
    emit(state, (span){middle, rest, state->synchronisation.latest}, TP_CAUSE_SYNCHRONISATION,
         false);
    emit(state, (span){rest, end, -1},
         end - rest <= LONGEST_LAUNCH_NS ? TP_CAUSE_LAUNCH : TP_CAUSE_UNEXPLAINED, false);
}

/* For a gap in which the GPU waited for the host. */
static void explain(search *state, int64_t start, int64_t end, int cause) {
    if (start >= end) {
        return;
    }
    if (cause == COVERING_CAUSES) {
        explain_by_waits(state, start, end);
        return;
    }
    series *covers = &state->covers[cause];
    for (; covers->next < covers->count; covers->next++) {
        span cover = covers->spans[covers->next];
        if (cover.start >= end) {
            break;
        }
        span part = {tp_max(start, cover.start), tp_min(end, cover.end), cover.event};
        if (part.start < part.end) {
            explain(state, start, part.start, cause + 1);
            emit(state, part, (tp_cause)cause, false);
            int64_t paid = settle(&state->allocator, part.start, part.end);
            settle(&state->synchronisation, part.start + paid, part.end);
            start = part.end;
        }
        if (cover.end > end) {
            break;
        }
    }
    explain(state, start, end, cause + 1);
}

static bool was_launched_by(const search *state, const span *work, int64_t time) {
    uint32_t correlation = state->events[work->event].correlation;
    uint64_t launch = correlation ? tp_map_get(&state->launches, tp_mix(0, correlation)).number : 0;
    return launch && state->events[launch - 1].end <= time;
}

static void sweep(search *state, tp_interval window) {
    int64_t busy_until = 0;
    for (size_t i = 0; i < state->work.count && busy_until < window.end; i++) {
        const span *next = &state->work.spans[i];
        span gap = {tp_max(busy_until, window.start), tp_min(next->start, window.end), -1};
        if (gap.start < gap.end && was_launched_by(state, next, gap.start)) {
            bool brief = gap.end - gap.start <= LONGEST_QUEUED_LAUNCH_NS;
            emit(state, gap, brief ? TP_CAUSE_LAUNCH : TP_CAUSE_UNEXPLAINED, true);
        } else {
            explain(state, gap.start, gap.end, 0);
        }
        busy_until = tp_max(busy_until, next->end);
    }
    explain(state, tp_max(busy_until, window.start), window.end, 0);
}

/* The GPU has long paid for the waits before the last one that precedes the window. */
static void skip_to(arrears *debt, int64_t time) {
    series *waits = &debt->waits;
    while (waits->next + 1 < waits->count && waits->spans[waits->next + 1].end <= time) {
        waits->next++;
    }
}

/* The gaps between an allocator's last wait and the window have paid for it, or for some of it. */
static void settle_earlier_allocation(search *state, int64_t time) {
    const series *waits = &state->allocator.waits;
    if (waits->count && waits->spans[waits->next].end <= time) {
        arrears synchronisation = state->synchronisation;
        size_t count = state->out->count;
        sweep(state, (tp_interval){waits->spans[waits->next].start, time});
        state->synchronisation = synchronisation;
        state->out->count = count;
    }
}

bool tp_find_gaps(const tp_event *events, const uint8_t *stalls, size_t count, int device,
                  tp_interval window, tp_gaps *gaps) {
    search state = {.events = events, .stalls = stalls, .device = device, .out = gaps};
    gather(&state, count);
    sort_out_host(&state);
    skip_to(&state.synchronisation, window.start);
    skip_to(&state.allocator, window.start);
    settle_earlier_allocation(&state, window.start);
    sweep(&state, window);
    tp_map_free(&state.launches);
    tp_map_free(&state.launching_threads);
    free(state.host.spans);
    free(state.work.spans);
    free(state.allocator.waits.spans);
    free(state.synchronisation.waits.spans);
    for (size_t cause = 0; cause < COVERING_CAUSES; cause++) {
        free(state.covers[cause].spans);
    }
    return !state.failed;
}

/* Reads the step tracker. A step that has all but ended is read as if it had. */
#include "core/steps_internal.h"

#include <stdlib.h>
#include <string.h>

/* Only another step would end it: after an optimizer's or the caller's, what follows is a tail. */
static bool has_all_but_ended(const tp_steps *steps, const tp_loop *loop) {
    const tp_open_step *open = &loop->open;
    return open->step.end && steps->source != TP_STEP_CALLER &&
           (steps->source == TP_STEP_MODULE || open->evaluates ||
            (!open->has_backward && !open->has_grad));
}

static bool peek(tp_steps *steps, int index, tp_step *step) {
    const tp_loop *loop = &steps->loops[index];
    bool ended = has_all_but_ended(steps, loop);
    if (ended) {
        *step = tp_completed_step(steps, loop, tp_infer_kind(steps, loop), loop->open.step.end);
    }
    return ended;
}

bool tp_steps_peek(tp_steps *steps, int loop, tp_step *step) {
    tp_lock_take(&steps->lock);
    bool ended = peek(steps, loop, step);
    tp_lock_give(&steps->lock);
    return ended;
}

int64_t tp_idle_at_end(tp_steps *steps, int64_t now) {
    tp_loop loop = steps->loops[steps->last_loop_to_close];
    tp_step step;
    if (peek(steps, steps->last_loop_to_close, &step)) {
        loop.last_kind = (int)step.kind;
        loop.last_end = step.end;
    }
    bool may_idle = (loop.last_kind != TP_NO_KIND || steps->requests.last_end) && !steps->trains &&
                    steps->source != TP_STEP_CALLER && !loop.open_calls;
    return may_idle ? tp_idle_since_last_step(steps, &loop, (tp_interval){loop.last_end, now}) : 0;
}

tp_step_event tp_steps_finish_loop(tp_steps *steps, int index, int64_t now) {
    tp_step_event event = {.loop = index};
    tp_lock_take(&steps->lock);
    tp_loop *loop = &steps->loops[index];
    if (index == steps->last_loop_to_close) {
        steps->idle_ns += tp_idle_at_end(steps, now);
    }
    int last_loop_to_close = steps->last_loop_to_close;
    if (has_all_but_ended(steps, loop)) {
        tp_close_step(steps, loop, tp_infer_kind(steps, loop), now, &event);
    }
    steps->last_loop_to_close = last_loop_to_close;
    tp_lock_give(&steps->lock);
    return event;
}

size_t tp_steps_lengths(tp_steps *steps, int id, size_t most, int64_t *lengths) {
    size_t count = 0;
    tp_lock_take(&steps->lock);
    const tp_step_kind *kind = &steps->kinds[id];
    for (int64_t number = tp_max(tp_first_listed(kind), kind->totals.steps - (int64_t)most);
         kind->ring && number < kind->totals.steps; number++) {
        lengths[count++] = tp_step_length(tp_listed_step(kind, number));
    }
    tp_lock_give(&steps->lock);
    return count;
}

tp_step *tp_steps_copy(tp_steps *steps, int64_t recording, size_t *count) {
    tp_lock_take(&steps->lock);
    int64_t room = steps->loop_count;
    for (const tp_step_kind *kind = steps->kinds; kind < steps->kinds + steps->kind_count; kind++) {
        room += kind->ring ? TP_SLOWEST_OLDER + kind->totals.steps - tp_first_listed(kind) : 0;
    }
    tp_step *copy = malloc((size_t)(room + 1) * sizeof *copy);
    *count = 0;
    for (int id = 0; copy && id < steps->kind_count; id++) {
        const tp_step_kind *kind = &steps->kinds[id];
        for (size_t i = 0; kind->ring && !recording && i < TP_SLOWEST_OLDER; i++) {
            copy[*count] = kind->older[i];
            *count += tp_step_length(&kind->older[i]) > 0;
        }
        for (int64_t number = tp_first_listed(kind); kind->ring && number < kind->totals.steps;
             number++) {
            copy[*count] = *tp_listed_step(kind, number);
            *count += !recording || copy[*count].recording == recording;
        }
    }
    int64_t peeked[2] = {0};
    for (int loop = 0; copy && loop < steps->loop_count; loop++) {
        if (peek(steps, loop, &copy[*count])) {
            copy[*count].index += peeked[copy[*count].kind == TP_STEPS_TRAIN]++;
            ++*count;
        }
    }
    for (size_t i = 0; i < *count; i++) {
        tp_add_requests_gpu_work(&copy[i]);
    }
    tp_lock_give(&steps->lock);
    return copy;
}

void tp_steps_totals(tp_steps *steps, int64_t now, tp_run_totals *totals) {
    tp_lock_take(&steps->lock);
    *totals = (tp_run_totals){.startup_ns = steps->startup_ns, .idle_ns = steps->idle_ns};
    memcpy(totals->paused_ns, steps->paused_ns, sizeof steps->paused_ns);
    for (int kind = 0; kind < steps->kind_count; kind++) {
        totals->kinds[kind] = steps->kinds[kind].totals;
    }
    const tp_busy *claimed = &steps->claimed;
    int64_t claimed_until = claimed->count ? claimed->intervals[claimed->count - 1].end : 0;
    for (int loop = 0; now && loop < steps->loop_count; loop++) {
        tp_step step;
        if (peek(steps, loop, &step)) {
            totals->kinds[step.kind].steps++;
            tp_add_to_totals(&totals->kinds[step.kind], &step,
                             step.end - tp_max(step.start, claimed_until));
            claimed_until = tp_max(claimed_until, step.end);
        }
    }
    totals->idle_ns += now ? tp_idle_at_end(steps, now) : 0;
    tp_lock_give(&steps->lock);
}

#include "core/steps_internal.h"

#include <stdlib.h>
#include <string.h>

enum {
    KINDS_WITH_LONG_LISTS = TP_FIRST_NAMED_KIND + 4,
    SHORTEST_IDLE_NS = 50000, /* a shorter gap is not worth reading the thread's clock for */
    MAX_STEPS_SEARCHED = 256, /* of other loops, for the one that launched some GPU work */
};

tp_steps *tp_steps_new(int64_t (*thread_cpu_ns)(int32_t thread)) {
    tp_steps *steps = calloc(1, sizeof *steps);
    if (steps) {
        steps->thread_cpu_ns = thread_cpu_ns;
        steps->kind_count = TP_FIRST_NAMED_KIND;
    }
    return steps;
}

static void release_requests(const tp_step_kind *kind) {
    for (int64_t number = tp_first_listed(kind); kind->ring && number < kind->totals.steps;
         number++) {
        tp_region_call_release(tp_request_of(tp_listed_step(kind, number)));
    }
    for (size_t i = 0; kind->ring && i < TP_SLOWEST_OLDER; i++) {
        tp_region_call_release(tp_request_of(&kind->older[i]));
    }
    for (size_t i = 0; i < TP_SLOWEST_REQUESTS; i++) {
        tp_region_call_release(tp_request_of(&kind->slowest_requests[i]));
    }
}

void tp_steps_free(tp_steps *steps) {
    for (int kind = 0; steps && kind < steps->kind_count; kind++) {
        release_requests(&steps->kinds[kind]);
        free(steps->kinds[kind].name);
        free(steps->kinds[kind].ring);
    }
    if (steps) {
        tp_busy_free(&steps->claimed);
    }
    free(steps);
}

static void reset_open_step(tp_loop *loop) {
    loop->open = (tp_open_step){
        .step = {.compute_ns = -1, .samples = -1, .tokens = -1, .padding = -1, .positions = -1}};
}

void tp_loop_reset(tp_loop *loop, int32_t thread, int64_t last_end) {
    *loop = (tp_loop){
        .thread = thread, .last_kind = TP_NO_KIND, .last_end = last_end, .cpu_ns_at_last_end = -1};
    reset_open_step(loop);
}

void tp_steps_start(tp_steps *steps, int64_t now, tp_step_source weakest) {
    tp_lock_take(&steps->lock); /* a recording is open already, and may be given GPU records */
    steps->source = weakest;
    steps->start = now;
    steps->has_begun = weakest == TP_STEP_CALLER;
    steps->loop_count = 1;
    steps->requests.open = steps->requests.last_end = 0;
    steps->main_loop = steps->last_loop_to_close = 0;
    tp_loop_reset(steps->loops, 0, now);
    for (int kind = 0; kind < steps->kind_count; kind++) {
        steps->kinds[kind].earlier = steps->kinds[kind].totals;
    }
    tp_lock_give(&steps->lock);
}

int tp_steps_kind_named(tp_steps *steps, const char *name) {
    tp_lock_take(&steps->lock);
    int kind = TP_FIRST_NAMED_KIND;
    while (kind < steps->kind_count &&
           strncmp(steps->kinds[kind].name, name, TP_MAX_KIND_NAME_BYTES) != 0) {
        kind++;
    }
    if (kind == TP_MAX_STEP_KINDS) {
        kind--;
    } else if (kind == steps->kind_count) {
        bool is_last = kind == TP_MAX_STEP_KINDS - 1;
        steps->kinds[kind].name = strndup(is_last ? "(other)" : name, TP_MAX_KIND_NAME_BYTES);
        kind = steps->kinds[kind].name ? steps->kind_count++ : TP_STEPS_OTHER;
    }
    tp_lock_give(&steps->lock);
    return kind;
}

int tp_find_loop(const tp_steps *steps, int32_t thread) {
    for (int loop = 0; loop < steps->loop_count; loop++) {
        if (steps->loops[loop].thread == thread || steps->source == TP_STEP_CALLER) {
            return loop;
        }
    }
    return -1;
}

int tp_steps_loop_of(tp_steps *steps, int32_t thread) {
    tp_lock_take(&steps->lock);
    int loop = tp_find_loop(steps, thread);
    loop = loop < 0 ? steps->main_loop : loop;
    tp_lock_give(&steps->lock);
    return loop;
}

/* ---- The open step ---- */

static void move_pauses(int64_t *to, int64_t *from) {
    for (size_t pause = 0; pause < TP_PAUSE_COUNT; pause++) {
        to[pause] += from[pause];
        from[pause] = 0;
    }
}

void tp_loop_set_start(tp_loop *loop, int64_t now) {
    loop->open.step.start = tp_max(now, 1);
    move_pauses(loop->open.early_pauses_ns, loop->new_pauses_ns);
}

void tp_loop_set_end(tp_loop *loop, int64_t now) {
    loop->open.step.end = tp_max(now, 1);
    move_pauses(loop->open.step.paused_ns, loop->new_pauses_ns);
}

static int64_t idle_since(const tp_steps *steps, int32_t thread, int64_t gap, int64_t cpu_before) {
    if (gap < SHORTEST_IDLE_NS) {
        return 0;
    }
    int64_t cpu_ns = steps->thread_cpu_ns && cpu_before >= 0 ? steps->thread_cpu_ns(thread) : -1;
    return cpu_ns < 0 ? gap : tp_max(0, gap - (cpu_ns - cpu_before));
}

int64_t tp_idle_since_last_step(const tp_steps *steps, const tp_loop *loop, tp_interval gap) {
    if (steps->requests.open) {
        return 0;
    }
    return steps->requests.last_end > gap.start
               ? idle_since(steps, steps->requests.last_thread, gap.end - steps->requests.last_end,
                            steps->requests.cpu_ns_at_last_end)
               : idle_since(steps, loop->thread, gap.end - gap.start, loop->cpu_ns_at_last_end);
}

/* Training, evaluation and decoding are loops in which all the time is some step's. */
static bool runs_on(const tp_steps *steps, int kind) {
    return steps->source == TP_STEP_CALLER || kind == TP_STEPS_TRAIN || kind == TP_STEPS_DECODE ||
           (steps->trains && kind != TP_STEPS_PREFILL);
}

static int64_t *next_index(tp_steps *steps, int kind) {
    bool own_count = steps->source == TP_STEP_CALLER ? kind != TP_NO_KIND : kind == TP_STEPS_TRAIN;
    return &steps->next_indices[own_count];
}

tp_step tp_completed_step(tp_steps *steps, const tp_loop *loop, int kind, int64_t now) {
    tp_step step = loop->open.step;
    step.index = *next_index(steps, kind);
    step.kind = kind;
    step.thread = loop->thread;
    step.closed = now;
    step.context = tp_context_of(loop, kind);
    step.runs_on = runs_on(steps, kind);
    bool follows_one = loop->last_kind != TP_NO_KIND || steps->source == TP_STEP_CALLER;
    if (!step.start || (step.runs_on && follows_one)) {
        step.start = loop->last_end;
        for (size_t pause = 0; pause < TP_PAUSE_COUNT; pause++) {
            step.paused_ns[pause] += loop->open.early_pauses_ns[pause];
        }
    }
    step.end = tp_max(step.end, step.start);
    return step;
}

/* ---- Closed steps ---- */

static int64_t without_pauses(int64_t time_ns, const tp_step *step) {
    return tp_max(0,
                  time_ns - step->paused_ns[TP_PAUSE_COMPILING] - step->paused_ns[TP_PAUSE_SAVING]);
}

/* Returns how much of the interval no other step had. */
static int64_t claim(tp_steps *steps, tp_interval interval) {
    int64_t gained = 0;
    return tp_busy_add(&steps->claimed, &interval, 1, &gained) ? gained
                                                               : interval.end - interval.start;
}

void tp_add_to_totals(tp_kind_totals *totals, const tp_step *step, int64_t claimed_ns) {
    totals->steps_ns += tp_step_length(step);
    totals->own_ns += without_pauses(claimed_ns, step);
    totals->samples += tp_max(0, step->samples);
    totals->tokens += tp_max(0, step->tokens);
}

static void keep_if_slow(tp_step_kind *kind, const tp_step *leaving) {
    tp_step *fastest = kind->older;
    for (tp_step *step = fastest; step < kind->older + TP_SLOWEST_OLDER; step++) {
        fastest = tp_step_length(step) < tp_step_length(fastest) ? step : fastest;
    }
    bool is_kept = tp_step_length(leaving) > tp_step_length(fastest);
    tp_region_call_release(tp_request_of(is_kept ? fastest : leaving));
    if (is_kept) {
        *fastest = *leaving;
    }
}

static void append(tp_steps *steps, const tp_step *step, int64_t claimed_ns, tp_step_event *event) {
    tp_step_kind *kind = &steps->kinds[step->kind];
    if (!kind->ring && !kind->totals.steps) {
        kind->capacity = step->kind < KINDS_WITH_LONG_LISTS ? TP_MAX_STEPS : TP_MAX_RARE_STEPS;
        kind->ring = malloc((size_t)(kind->capacity + TP_SLOWEST_OLDER) * sizeof *kind->ring);
        if (kind->ring) {
            kind->older = kind->ring + kind->capacity;
            memset(kind->older, 0, TP_SLOWEST_OLDER * sizeof *kind->older);
        }
    }
    int64_t number = kind->totals.steps++;
    tp_step *place = tp_listed_step(kind, number);
    if (place) {
        if (number >= kind->capacity) {
            keep_if_slow(kind, place);
        }
        *place = *step;
        tp_region_call_retain(tp_request_of(step));
    }
    tp_add_to_totals(&kind->totals, step, claimed_ns);
    steps->count++;
    event->closed = true;
    event->end = step->end;
    event->kind = (int)step->kind;
    event->number = number;
    event->added_ns = tp_step_length(step);
}

void tp_close_step(tp_steps *steps, tp_loop *loop, int kind, int64_t now, tp_step_event *event) {
    tp_step step = tp_completed_step(steps, loop, kind, now);
    ++*next_index(steps, kind);
    append(steps, &step, claim(steps, (tp_interval){step.start, step.end}) + loop->open.claimed_ns,
           event);
    steps->kinds[kind].repeats += steps->loops[steps->last_loop_to_close].last_kind == kind;
    loop->decodes_in_a_row = kind == TP_STEPS_DECODE ? loop->decodes_in_a_row + 1 : 0;
    loop->last_kind = kind;
    loop->last_context = step.context;
    loop->last_number = event->number;
    loop->last_end = step.end;
    loop->last_signature = loop->open.signature;
    loop->last_models = loop->open.models;
    steps->last_loop_to_close = event->loop;
    event->is_boundary = true;
    reset_open_step(loop);
}

void tp_interrupt_step(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event) {
    tp_step so_far = tp_completed_step(steps, loop, TP_STEPS_TRAIN, now);
    int64_t claimed_ns = claim(steps, (tp_interval){so_far.start, so_far.end});
    tp_add_to_totals(&steps->kinds[TP_STEPS_TRAIN].totals, &so_far, claimed_ns);
    loop->last_end = so_far.end;
    loop->last_signature = loop->open.signature;
    event->interrupted = true;
    event->added_ns = tp_step_length(&so_far);
    reset_open_step(loop);
}

void tp_extend_step(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event) {
    tp_step more = tp_completed_step(steps, loop, TP_STEPS_TRAIN, now);
    more.samples = more.tokens = -1; /* it is the same batch */
    tp_step_kind *kind = &steps->kinds[TP_STEPS_TRAIN];
    tp_add_to_totals(&kind->totals, &more, claim(steps, (tp_interval){more.start, more.end}));
    tp_step *step = tp_listed_step(kind, loop->last_number);
    if (step) {
        step->end = more.end;
        step->closed = now;
        step->gpu_ns += more.gpu_ns;
        step->gpu_end = tp_max(step->gpu_end, more.gpu_end);
        move_pauses(step->paused_ns, more.paused_ns);
    }
    loop->last_end = more.end;
    event->extended = true;
    event->kind = loop->last_kind;
    event->number = loop->last_number;
    event->added_ns = tp_step_length(&more);
    reset_open_step(loop);
}

static void take_in(tp_step *open, tp_step *step) {
    open->start = open->start ? tp_min(open->start, step->start) : step->start;
    open->gpu_ns += step->gpu_ns;
    open->data_ns += step->data_ns;
    open->forward_ns += step->forward_ns;
    open->backward_ns += step->backward_ns;
    open->optimizer_ns += step->optimizer_ns;
    move_pauses(open->paused_ns, step->paused_ns);
}

void tp_discard_steps(tp_steps *steps, tp_loop *loop, uint64_t kinds, tp_step_event *event) {
    tp_step *open = &loop->open.step;
    int64_t last_kept_end = 0;
    for (int id = 0; id < TP_FIRST_NAMED_KIND; id++) {
        tp_step_kind *kind = &steps->kinds[id];
        int64_t count = kind->totals.steps - kind->earlier.steps;
        const tp_step *newest = tp_listed_step(kind, kind->totals.steps - 1);
        if (!(kinds & tp_kind_bit(id))) {
            last_kept_end = count && newest ? tp_max(last_kept_end, newest->end) : last_kept_end;
            continue;
        }
        for (int64_t number = tp_max(kind->earlier.steps, tp_first_listed(kind));
             kind->ring && number < kind->totals.steps; number++) {
            take_in(open, tp_listed_step(kind, number));
        }
        if (id == TP_STEPS_TRAIN && count) { /* they were its accumulation */
            open->samples += open->samples < 0 ? 0 : kind->totals.samples - kind->earlier.samples;
            open->tokens += open->tokens < 0 ? 0 : kind->totals.tokens - kind->earlier.tokens;
            open->padding = -1;
        }
        if (kind->totals.steps > kind->capacity && count) { /* it has overwritten earlier ones */
            free(kind->ring);
            kind->ring = NULL;
        }
        loop->open.claimed_ns += kind->totals.own_ns - kind->earlier.own_ns;
        kind->totals = kind->earlier;
        steps->count -= count;
        steps->next_indices[id == TP_STEPS_TRAIN] -= count;
        event->discarded |= count || id >= TP_STEPS_STARTUP ? tp_kind_bit(id) : 0;
    }
    if (!event->discarded) {
        return;
    }
    loop->open.claimed_ns += open->paused_ns[TP_PAUSE_COMPILING]; /* it is taken out again */
    open->start = tp_max(open->start, last_kept_end);
    for (tp_loop *other = steps->loops; other < steps->loops + steps->loop_count; other++) {
        if (other->last_kind != TP_NO_KIND && (kinds & tp_kind_bit(other->last_kind))) {
            other->last_kind = TP_NO_KIND;
        }
    }
}

tp_step_event tp_add_whole_step(tp_steps *steps, tp_step *step) {
    tp_step_event event = {.loop = -1, .is_boundary = true};
    step->index = steps->source == TP_STEP_CALLER ? steps->kinds[step->kind].totals.steps
                                                  : (*next_index(steps, TP_NO_KIND))++;
    append(steps, step, claim(steps, (tp_interval){step->start, step->end}), &event);
    return event;
}

void tp_steps_skip_to(tp_steps *steps, int loop, int64_t now) {
    tp_lock_take(&steps->lock);
    steps->loops[loop].last_end = now;
    tp_step *open = &steps->loops[loop].open.step;
    open->start = open->start ? now : 0;
    tp_lock_give(&steps->lock);
}

/* ---- For a recording ---- */

/* The loop's first step of this kind that closed after that time, or null. */
static tp_step *first_closed_after(const tp_steps *steps, const tp_step_kind *kind, int32_t thread,
                                   int64_t time) {
    int64_t low = tp_first_listed(kind);
    int64_t high = kind->ring ? kind->totals.steps : low;
    if (low == high || tp_listed_step(kind, high - 1)->closed <= time) {
        return NULL;
    }
    while (low < high) {
        int64_t middle = low + ((high - low) / 2);
        if (tp_listed_step(kind, middle)->closed <= time) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    for (int64_t end = tp_min(kind->totals.steps, low + MAX_STEPS_SEARCHED); low < end; low++) {
        tp_step *step = tp_listed_step(kind, low);
        if (step->closed && (step->thread == thread || steps->source == TP_STEP_CALLER)) {
            return step;
        }
    }
    return NULL;
}

void tp_steps_add_gpu(tp_steps *steps, int loop, int64_t launch_time, tp_interval work) {
    tp_lock_take(&steps->lock);
    tp_loop *own = &steps->loops[loop];
    tp_step *step = NULL;
    for (int kind = 0; kind < steps->kind_count; kind++) {
        tp_step *found = first_closed_after(steps, &steps->kinds[kind], own->thread, launch_time);
        step = found && (!step || found->closed < step->closed) ? found : step;
    }
    /* Work from before a step's start is no step's, such as start-up's. */
    int64_t start = step ? step->start : own->last_end;
    if (!step && own->last_kind == TP_NO_KIND && steps->source != TP_STEP_CALLER) {
        start = own->open.step.start ? own->open.step.start : INT64_MAX;
    }
    step = step ? step : &own->open.step;
    if (launch_time >= start) {
        step->gpu_ns += work.end - work.start;
        bool in_its_calls = !step->end || launch_time <= step->end;
        step->gpu_end = in_its_calls ? tp_max(step->gpu_end, work.end) : step->gpu_end;
    }
    tp_lock_give(&steps->lock);
}

tp_step tp_steps_annotate(tp_steps *steps, const tp_step_event *event, int64_t recording,
                          int64_t cpu_bytes, int64_t gpu_bytes) {
    tp_step copy = {.kind = event->kind};
    tp_lock_take(&steps->lock);
    tp_step *step = tp_listed_step(&steps->kinds[event->kind], event->number);
    if (step) {
        step->recording = event->closed ? recording : step->recording;
        step->cpu_bytes = cpu_bytes;
        step->gpu_bytes = gpu_bytes;
        copy = *step;
    }
    tp_lock_give(&steps->lock);
    return copy;
}

tp_step *tp_steps_take(tp_steps *steps, int kind, int64_t number) {
    tp_lock_take(&steps->lock);
    return tp_listed_step(&steps->kinds[kind], number);
}

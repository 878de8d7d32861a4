/* Infers steps and their kinds from calls of models, batches, pauses and the caller's marks.
 * docs/steps.md states these rules for users. */
#include "core/step_facts.h"
#include "core/steps_internal.h"

enum {
    /* A matrix of one row may be a batch of one. It is decoding if enough follow without a pause.
     */
    LONGEST_GAP_IN_DECODING_NS = 10000000,
    SURE_DECODES_IN_A_ROW = 8,
    MAX_FALSE_DECODES = 3,
    MAX_EVALUATIONS_IN_PASS = 32, /* in a row; more are an evaluation before the first step */
};

/* ---- Kinds ---- */

static bool is_on_one_position(const tp_steps *steps, const tp_model_call *call) {
    return call->positions == 1 && !call->grad_enabled && !call->encodes &&
           (!call->positions_may_be_a_batch || steps->false_decodes < MAX_FALSE_DECODES);
}

static bool generates(int kind) { return kind == TP_STEPS_PREFILL || kind == TP_STEPS_DECODE; }

int tp_infer_kind(const tp_steps *steps, const tp_loop *loop) {
    const tp_open_step *open = &loop->open;
    const tp_model_call *call = &open->first_call;
    if (open->has_backward && !open->evaluates) {
        return TP_STEPS_TRAIN;
    }
    if (!open->models.count) {
        bool repeats = loop->last_kind != TP_NO_KIND && loop->last_kind < TP_FIRST_NAMED_KIND;
        return repeats ? loop->last_kind : TP_STEPS_UNKNOWN;
    }
    if (open->has_grad) {
        return TP_STEPS_FORWARD_WITH_GRAD;
    }
    if (is_on_one_position(steps, call) && (call->has_cache || generates(loop->last_kind))) {
        return TP_STEPS_DECODE;
    }
    /* The caller ends a step before the next call could show that it was one. */
    bool prefills = steps->source == TP_STEP_CALLER && call->has_cache && call->positions > 1;
    return prefills ? TP_STEPS_PREFILL : TP_STEPS_FORWARD;
}

int64_t tp_context_of(const tp_loop *loop, int kind) {
    if (kind == TP_STEPS_DECODE) {
        return generates(loop->last_kind) && loop->last_context > 0 ? loop->last_context + 1 : -1;
    }
    return kind == TP_STEPS_PREFILL && loop->open.models.count ? loop->open.prompt : -1;
}

/* Whether the open step was a prefill, given the call after it. */
static bool was_prefill(const tp_steps *steps, const tp_loop *loop, const tp_model_call *next) {
    const tp_open_step *open = &loop->open;
    if (open->first_call.positions <= 1 || !is_on_one_position(steps, next) ||
        !tp_set_has(&open->models, next->model)) {
        return false;
    }
    bool repeats = loop->last_kind == TP_STEPS_FORWARD && loop->last_signature == open->signature;
    /* A graph's replay after a call on tokens may come late, once the host has waited for those. */
    bool is_prompt = !open->first_call.positions_may_be_a_batch ||
                     next->start - open->step.end < LONGEST_GAP_IN_DECODING_NS;
    return !next->positions_may_be_a_batch || (!repeats && is_prompt);
}

static void weigh_decoding(tp_steps *steps, const tp_loop *loop, int kind) {
    if (kind == TP_STEPS_DECODE) {
        steps->decodes_for_sure |= !loop->open.first_call.positions_may_be_a_batch ||
                                   loop->decodes_in_a_row + 1 >= SURE_DECODES_IN_A_ROW;
    } else if (loop->decodes_in_a_row && !steps->decodes_for_sure) {
        steps->false_decodes++;
    }
}

void tp_close_as(tp_steps *steps, tp_loop *loop, int kind, int64_t now, tp_step_event *event) {
    const tp_open_step *open = &loop->open;
    weigh_decoding(steps, loop, kind);
    if (open->models.count) {
        tp_remember(steps, TP_HAS_LED_A_STEP, open->first_call.model, 0);
    }
    if (kind == TP_STEPS_PREFILL) {
        tp_remember(steps, TP_HAS_LED_A_PREFILL, open->signature, 0);
    }
    if (kind == loop->last_kind && open->signature != loop->last_signature) {
        tp_remember(steps, TP_LEADS_THE_SAME_KIND_AS, open->signature, loop->last_signature);
    }
    tp_close_step(steps, loop, kind, now, event);
}

static void close_inferred(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event) {
    tp_close_as(steps, loop, tp_infer_kind(steps, loop), now, event);
}

/* ---- Loops ---- */

/* Takes the lock. Past the cap a thread takes over the loop that has been quiet for longest, as if
 * it were the same thread: a server may start one for each request. */
tp_loop *tp_enter_loop(tp_steps *steps, int32_t thread, int64_t now, tp_step_event *event) {
    tp_lock_take(&steps->lock);
    int index = tp_find_loop(steps, thread);
    if (index < 0 && !steps->loops->thread) {
        index = 0;
    } else if (index < 0 && steps->loop_count < TP_MAX_LOOPS) {
        index = steps->loop_count++;
        tp_loop_reset(&steps->loops[index], thread, now);
        steps->loops[index].last_signature = steps->loops[steps->last_loop_to_close].last_signature;
    } else if (index < 0) {
        for (int other = index = 0; other < TP_MAX_LOOPS; other++) {
            index = steps->loops[other].last_event < steps->loops[index].last_event ? other : index;
        }
        steps->loops[index].cpu_ns_at_last_end = -1;
    }
    tp_loop *loop = &steps->loops[index];
    loop->thread = thread;
    loop->last_event = now;
    event->loop = index;
    return loop;
}

tp_step_event tp_leave_loop(tp_steps *steps, const tp_step_event *event) {
    tp_lock_give(&steps->lock);
    return *event;
}

static void note_activity(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event) {
    if (loop->open.step.start) {
        return;
    }
    tp_loop_set_start(loop, now);
    if (!steps->has_begun) {
        steps->has_begun = true;
        int64_t *paused_ns = loop->open.early_pauses_ns;
        steps->startup_ns += tp_max(0, now - steps->start - paused_ns[TP_PAUSE_COMPILING]);
        event->interlude = TP_STEPS_STARTUP;
    }
}

/* The wait before a step that does not run on. With several loops, the last to return from a model
 * says whether the program worked or waited. Its step stays open until its thread calls again. */
static void note_gap(tp_steps *steps, const tp_loop *loop, int64_t now) {
    const tp_loop *last = &steps->loops[steps->last_loop_to_close];
    int64_t last_end = last->last_kind == TP_NO_KIND ? 0 : last->last_end;
    for (const tp_loop *other = steps->loops; other < steps->loops + steps->loop_count; other++) {
        if (other != loop && other->open_calls) {
            return;
        }
        if (other != loop && other->open.step.end > last_end) {
            last = other;
            last_end = other->open.step.end;
        }
    }
    if (last_end) {
        steps->idle_ns += tp_idle_since_last_step(steps, last, (tp_interval){last_end, now});
    }
}

/* ---- Models ---- */

static bool evaluates(const tp_steps *steps, const tp_model_call *call) {
    return !call->training && tp_knows(steps, TP_WAS_TRAINED_IN_TRAINING_MODE, call->model, 0) &&
           !(call->grad_enabled &&
             tp_knows(steps, TP_WAS_TRAINED_IN_EVALUATION_MODE, call->model, 0));
}

/* Whether the call goes on with the open step's work, though its model may have been called. */
static bool continues_pass(const tp_steps *steps, const tp_loop *loop, const tp_model_call *call) {
    const tp_open_step *open = &loop->open;
    bool trains = steps->source == TP_STEP_OPTIMIZER && open->has_grad && !open->evaluates;
    if (trains && !call->training && loop->evaluations_in_a_row < steps->evaluations_in_pass) {
        return true;
    }
    bool recurs = call->takes_activation && open->has_grad && !open->has_backward;
    /* An attack takes a batch's gradients in evaluation mode, and training on that may follow. */
    bool attacks = open->evaluates && open->has_batch &&
                   tp_knows(steps, TP_HAD_BACKWARD_IN_EVALUATION_MODE, call->model, 0);
    return call->grad_enabled && ((recurs && call->training) || attacks);
}

static bool starts_new_step(const tp_steps *steps, const tp_loop *loop, const tp_model_call *call) {
    const tp_open_step *open = &loop->open;
    const tp_model_call *first = &open->first_call;
    bool repeats = tp_set_has(&open->models, call->model);
    if (!open->step.end || steps->source == TP_STEP_CALLER || continues_pass(steps, loop, call)) {
        return false;
    }
    if (evaluates(steps, call) && (open->has_backward || repeats)) {
        return true;
    }
    if (open->evaluates && call->training && call->grad_enabled) {
        return true;
    }
    if ((open->has_grad || open->has_backward) && steps->source == TP_STEP_OPTIMIZER) {
        /* Gradients accumulate until an optimizer steps, unless another model is evaluated. */
        return open->has_backward && open->batch_since_counted && !call->training &&
               !call->grad_enabled && !tp_set_has(&open->models, call->model) &&
               !tp_set_has(&loop->trained_with, call->model);
    }
    if (call->grad_enabled && !open->has_grad && !open->has_backward) {
        /* A lone pass without grad is part of the training step after it, as a teacher's is. */
        bool is_lone = loop->last_kind == TP_STEPS_TRAIN || loop->last_kind == TP_NO_KIND ||
                       loop->last_signature != open->signature;
        return !is_lone || generates(loop->last_kind) ||
               (repeats && first->training != call->training);
    }
    /* Whisper encodes once to tell the language, and again for its prefill. */
    bool encoded_for_one = first->encodes && first->positions == 1 && !open->has_grad;
    if (repeats || !open->models.count || encoded_for_one) {
        return true;
    }
    if (call->is_encoded && !first->is_encoded) {
        return false; /* the step's model was its encoder */
    }
    int64_t gap = call->start - open->step.end - loop->new_pauses_ns[TP_PAUSE_COMPILING];
    if (!open->has_grad && gap > TP_LONGEST_GAP_IN_STEP_NS &&
        gap > 2 * (open->step.end - open->step.start)) {
        return true;
    }
    /* Another model joins the step, unless it or the step's own has had steps without the other. */
    bool came_alone = loop->last_kind != TP_NO_KIND && loop->last_signature == open->signature;
    return (tp_knows(steps, TP_HAS_LED_A_STEP, call->model, 0) ||
            (came_alone && !open->has_grad)) &&
           !tp_knows(steps, TP_HAS_FOLLOWED, call->model, first->model);
}

static int guess_kind(const tp_steps *steps, const tp_loop *loop, const tp_model_call *call) {
    int kind = tp_infer_kind(steps, loop);
    if (kind == TP_STEPS_FORWARD_WITH_GRAD) {
        return steps->trains && !loop->open.evaluates ? TP_STEPS_TRAIN : kind;
    }
    bool prefills = (call->positions > 1 && call->has_cache) ||
                    tp_knows(steps, TP_HAS_LED_A_PREFILL, loop->open.signature, 0);
    return kind == TP_STEPS_FORWARD && prefills ? TP_STEPS_PREFILL : kind;
}

static void lead_step(tp_steps *steps, tp_loop *loop, const tp_model_call *call,
                      tp_step_event *event) {
    tp_open_step *open = &loop->open;
    unsigned traits = (unsigned)call->grad_enabled | (unsigned)call->training << 1U |
                      (unsigned)call->has_cache << 2U |
                      (unsigned)is_on_one_position(steps, call) << 3U;
    open->first_call = *call;
    open->prompt = call->positions + call->cached;
    open->signature = tp_mix(call->model, traits);
    open->evaluates = evaluates(steps, call);
    open->has_grad = call->grad_enabled;
    open->step.positions = call->positions_may_be_a_batch ? -1 : call->positions;
    tp_set_insert(&open->models, call->model);
    bool follows_decoding = loop->last_kind == TP_STEPS_DECODE && call->positions != 1;
    event->may_change = open->signature != loop->last_signature &&
                        (follows_decoding || !tp_knows(steps, TP_LEADS_THE_SAME_KIND_AS,
                                                       open->signature, loop->last_signature));
    if (event->may_change) {
        event->next_kind = guess_kind(steps, loop, call);
    }
    bool leaves_gaps = tp_steps_measure_idle_time(steps) && !loop->open_calls;
    if (leaves_gaps && tp_infer_kind(steps, loop) != TP_STEPS_DECODE) {
        note_gap(steps, loop, open->step.start);
    }
}

static void add_count(int64_t *sum, int64_t count) {
    *sum = count < 0 ? *sum : tp_max(0, *sum) + count;
}

/* A step's samples are those of its first model, once for each batch that it accumulates. A GAN
 * calls that model again on the same batch, but only after another. */
static void count_samples(tp_open_step *open, const tp_model_call *call, bool leads) {
    bool new_batch = open->batch_since_counted ||
                     (open->backward_since_counted && open->models.count == 1 && !open->evaluates);
    if (leads || (call->model == open->first_call.model && new_batch)) {
        add_count(&open->step.samples, call->samples);
        add_count(&open->step.tokens, call->tokens);
        add_count(&open->step.padding, call->padding);
        open->backward_since_counted = open->batch_since_counted = false;
    }
}

/* A pass of the loop may call its model in evaluation mode, for a target or a metric. The first
 * pass shows how often: more calls than that in a row are an evaluation that interrupts it. */
static void note_mode(tp_steps *steps, tp_loop *loop, const tp_model_call *call) {
    if (call->training && call->grad_enabled) {
        loop->has_called_to_train = true;
        loop->open.evaluates = false;
        loop->evaluations_in_a_row = 0;
        if (steps->trains) {
            tp_remember(steps, TP_WAS_TRAINED_IN_TRAINING_MODE, call->model, 0);
        }
    } else if (!call->training) {
        loop->evaluations_in_a_row++;
        if (loop->has_called_to_train && steps->source == TP_STEP_MODULE) {
            int64_t most = tp_max(steps->evaluations_in_pass, loop->evaluations_in_a_row);
            steps->evaluations_in_pass = most <= MAX_EVALUATIONS_IN_PASS ? most : 0;
        }
    }
}

static void take_call(tp_steps *steps, tp_loop *loop, int64_t now, const tp_model_call *call,
                      tp_step_event *event) {
    tp_open_step *open = &loop->open;
    if (starts_new_step(steps, loop, call)) {
        int kind = tp_infer_kind(steps, loop);
        bool prefill = kind == TP_STEPS_FORWARD && was_prefill(steps, loop, call);
        if (kind == TP_STEPS_TRAIN && steps->source == TP_STEP_OPTIMIZER) {
            tp_interrupt_step(steps, loop, now, event);
        } else {
            tp_close_as(steps, loop, prefill ? TP_STEPS_PREFILL : kind, now, event);
        }
    }
    note_activity(steps, loop, call->start, event);
    bool leads = !open->models.count;
    if (leads) {
        lead_step(steps, loop, call, event);
    } else if (!tp_set_has(&open->models, call->model)) {
        tp_remember(steps, TP_HAS_FOLLOWED, call->model, open->first_call.model);
        tp_set_insert(&open->models, call->model);
        if (open->first_call.tokens < 0 && call->has_cache && call->tokens > 0) {
            open->prompt = call->positions;
        }
    }
    if (call->grad_enabled && !open->has_grad && call->samples >= 0) {
        open->step.samples = open->step.tokens = open->step.padding = -1; /* an agent only acted */
        leads = true;
    }
    open->has_grad |= call->grad_enabled;
    count_samples(open, call, leads);
    note_mode(steps, loop, call);
}

/* Greenlets' calls overlap on one thread. Each is then taken when it ends, as if it had run alone.
 */
tp_step_event tp_steps_begin_call(tp_steps *steps, int32_t thread, const tp_model_call *call) {
    tp_step_event event = {0};
    tp_loop *loop = tp_enter_loop(steps, thread, call->start, &event);
    if (!loop->open_calls) {
        take_call(steps, loop, call->start, call, &event);
        loop->taken_call = call->id;
    }
    loop->open_calls++;
    return tp_leave_loop(steps, &event);
}

tp_step_event tp_steps_end_call(tp_steps *steps, int32_t thread, int64_t now,
                                const tp_model_call *call, bool returned) {
    tp_step_event event = {0};
    tp_loop *loop = tp_enter_loop(steps, thread, now, &event);
    bool taken = loop->taken_call == call->id;
    loop->open_calls -= loop->open_calls > 0;
    if (!taken && returned && call->start >= steps->start) {
        take_call(steps, loop, now, call, &event);
        event.is_boundary = false;
        taken = true;
    }
    if (!taken && !returned) {
        return tp_leave_loop(steps, &event);
    }
    loop->taken_call = 0;
    if (taken && returned) {
        tp_loop_set_end(loop, now);
        if (steps->thread_cpu_ns && tp_steps_measure_idle_time(steps)) {
            loop->cpu_ns_at_last_end = steps->thread_cpu_ns(thread);
        }
    } else if (taken && !loop->open.step.end && !loop->open.has_batch) {
        loop->open.step.start = 0; /* a call that fails is no step */
        loop->open.models.count = 0;
        loop->open.step.samples = loop->open.step.tokens = loop->open.step.padding = -1;
    }
    return tp_leave_loop(steps, &event);
}

/* ---- Batches ---- */

/* Whether the open step is complete, now that the program turns to something else. */
static bool is_complete(const tp_steps *steps, const tp_loop *loop) {
    const tp_open_step *open = &loop->open;
    if (!open->step.end || loop->open_calls || steps->source == TP_STEP_CALLER) {
        return false;
    }
    return open->evaluates ||
           (open->has_backward ? steps->source == TP_STEP_MODULE : !open->has_grad);
}

tp_step_event tp_steps_begin_batch(tp_steps *steps, int32_t thread, int64_t now, uint64_t loader) {
    tp_step_event event = {0};
    tp_loop *loop = tp_enter_loop(steps, thread, now, &event);
    bool only_forward = steps->source == TP_STEP_MODULE && !steps->trains && loop->open.step.end &&
                        !loop->open_calls && loop->last_kind == TP_STEPS_FORWARD_WITH_GRAD;
    if (is_complete(steps, loop) || only_forward) {
        event.may_load_for_another = !loop->open.has_batch && steps->trains;
        close_inferred(steps, loop, now, &event);
    }
    if (!loop->open.has_batch && !loop->open.models.count) {
        event.may_load_for_another |= loader != loop->last_loader;
        loop->last_loader = loader;
    }
    note_activity(steps, loop, now, &event);
    loop->open.has_batch = loop->open.batch_since_counted = true;
    return tp_leave_loop(steps, &event);
}

void tp_steps_end_batches(tp_steps *steps, int32_t thread) {
    tp_lock_take(&steps->lock);
    int index = tp_find_loop(steps, thread);
    if (index >= 0 && !steps->loops[index].open.models.count) {
        steps->loops[index].open.step.start = 0;
        steps->loops[index].open.has_batch = false;
    }
    tp_lock_give(&steps->lock);
}

/* ---- The caller ---- */

tp_step_event tp_steps_mark(tp_steps *steps, int64_t now, int kind, int64_t samples,
                            int64_t tokens) {
    tp_step_event event = {0};
    tp_lock_take(&steps->lock);
    tp_loop *loop = steps->loops;
    tp_open_step *open = &loop->open;
    if (steps->source != TP_STEP_CALLER) {
        open->has_backward |=
            steps->kinds[TP_STEPS_TRAIN].totals.steps > steps->kinds[TP_STEPS_TRAIN].earlier.steps;
        if (!open->models.count) {
            open->step.samples = open->step.tokens = 0;
        }
        tp_discard_steps(steps, loop, tp_kind_bit(TP_FIRST_NAMED_KIND) - 1, &event);
        open->step.samples = open->step.samples ? open->step.samples : -1;
        open->step.tokens = open->step.tokens ? open->step.tokens : -1;
        steps->source = TP_STEP_CALLER;
        steps->has_begun = true;
        steps->main_loop = 0;
        steps->startup_ns = steps->idle_ns = 0;
        steps->next_indices[1] = tp_max(steps->next_indices[0], steps->next_indices[1]);
        loop->last_end = steps->start;
    }
    open->step.samples = samples < 0 ? open->step.samples : samples;
    open->step.tokens = tokens < 0 ? open->step.tokens : tokens;
    steps->trains |= open->has_backward;
    tp_loop_set_end(loop, now);
    tp_close_as(steps, loop, kind == TP_NO_KIND ? tp_infer_kind(steps, loop) : kind, now, &event);
    return tp_leave_loop(steps, &event);
}

/* ---- Pauses ---- */

/* Between two steps of a loop that calls models, rather than in one. */
static bool is_between_steps(const tp_steps *steps, const tp_loop *loop) {
    return !loop->open.models.count && !loop->open.has_backward &&
           (steps->source != TP_STEP_CALLER || loop->last_models.count);
}

tp_step_event tp_steps_begin_saving(tp_steps *steps, int32_t thread, int64_t now) {
    tp_step_event event = {0};
    tp_lock_take(&steps->lock);
    event.loop = tp_find_loop(steps, thread);
    if (event.loop >= 0 && steps->has_begun) {
        tp_loop *loop = &steps->loops[event.loop];
        if (is_complete(steps, loop)) {
            close_inferred(steps, loop, now, &event);
        }
        event.interlude = is_between_steps(steps, loop) ? TP_STEPS_OTHER : 0;
        event.is_boundary = false;
    }
    return tp_leave_loop(steps, &event);
}

tp_step_event tp_steps_add_pause(tp_steps *steps, int32_t thread, tp_pause pause, int64_t start,
                                 int64_t end) {
    tp_step_event event = {0};
    int64_t length = tp_max(0, end - tp_max(start, steps->start));
    tp_lock_take(&steps->lock);
    int index = tp_find_loop(steps, thread);
    /* A save on a thread of its own holds no step up, and one before them all is start-up. */
    if (pause == TP_PAUSE_SAVING && (index < 0 || !steps->has_begun)) {
        return tp_leave_loop(steps, &event);
    }
    event.loop = index < 0 ? steps->main_loop : index;
    tp_loop *loop = &steps->loops[event.loop];
    steps->paused_ns[pause] += length;
    if (pause == TP_PAUSE_SAVING && is_between_steps(steps, loop)) {
        loop->last_end = end;
        loop->open.step.start = 0;
        event.interlude = TP_STEPS_CHECKPOINT;
    } else if (pause == TP_PAUSE_COLLECTING) { /* which stops every thread */
        for (loop = steps->loops; loop < steps->loops + steps->loop_count; loop++) {
            loop->new_pauses_ns[pause] += length;
        }
    } else {
        loop->new_pauses_ns[pause] += length;
    }
    return tp_leave_loop(steps, &event);
}

#include "python/deferred.h"

#include "cuda/other_threads.h"
#include "python/light.h"

enum {
    MOST_IN_STEP = 64, /* observations; a step with more is never deferred */
    MOST_LOGGED = 192,
    MOST_LOGGED_STEPS = 32,
    STEADY = 3, /* equal steps in a row, after which the rules learn nothing from one more */
    LONGEST_DELAY_NS = 1000000000,
};

/* An observation of the last step, and what came of it. */
typedef struct {
    uint64_t key;
    int32_t loop_thread;
    int8_t kind;
    bool closed, extended, is_boundary;
    bool reads_cpu_clock;
} known_observation;

typedef struct {
    tp_observation seen;
    int64_t shift_ns, cpu_ns;
    bool ends_step;
} logged_observation;

struct tp_deferred {
    int position, length; /* in `order`, of the next observation and of the last step's end */
    int equal_steps;
    int logged, logged_steps, closed_steps; /* the second counts a step again if it is extended */
    int64_t last_close, oldest;
    known_observation order[MOST_IN_STEP];
    logged_observation log[MOST_LOGGED];
    tp_step_readings readings[MOST_LOGGED_STEPS];
};

tp_deferred *tp_deferred_new(void) { return calloc(1, sizeof(tp_deferred)); }

/* All that the rules decide by, but for time. Sizes are left out, since they are only added up. */
static uint64_t key_of(const tp_observation *seen) {
    uint64_t key = tp_pair((uint32_t)seen->thread, seen->what);
    if (seen->what <= TP_SAW_CALL_FAIL) {
        const tp_model_call *call = &seen->call;
        const bool traits[] = {call->positions == 1, call->positions > 1,
                               call->has_cache,      call->positions_may_be_a_batch,
                               call->encodes,        call->is_encoded,
                               call->grad_enabled,   call->takes_activation,
                               call->training};
        for (size_t i = 0; i < TP_COUNT_OF(traits); i++) {
            key |= (uint64_t)traits[i] << (8 + i);
        }
        return tp_mix(tp_mix(0, key), call->model);
    }
    switch (seen->what) {
    case TP_SAW_OPTIMIZER:
        return tp_mix(tp_mix(tp_mix(0, key), seen->optimizer), seen->parameters);
    case TP_SAW_BATCH_BEGIN:
        return tp_mix(tp_mix(0, key), seen->loader);
    case TP_SAW_MARK:
        return tp_mix(tp_mix(0, key), (uint64_t)seen->mark.kind);
    default:
        return key;
    }
}

/* Garbage is collected at any point of a step, and ends none. */
static bool is_collection(const tp_observation *seen) {
    return seen->what == TP_SAW_PAUSE && seen->pause == TP_PAUSE_COLLECTING;
}

/* ---- Learning ---- */

void tp_learn_order(tp_tracker *tracker, const tp_observation *seen, const tp_step_event *event) {
    tp_deferred *own = tracker->deferred;
    const tp_steps *steps = tracker->steps;
    if (is_collection(seen)) {
        return;
    }
    const tp_loop *loop = &steps->loops[tp_max(0, event->loop)];
    bool may_idle = seen->what == TP_SAW_CALL_END ||
                    (seen->what == TP_SAW_CALL_BEGIN && event->kind != TP_STEPS_DECODE);
    known_observation found = {.key = key_of(seen),
                               .loop_thread = loop->thread,
                               .kind = (int8_t)event->kind,
                               .closed = event->closed,
                               .extended = event->extended,
                               .is_boundary = event->is_boundary,
                               .reads_cpu_clock = may_idle && tp_steps_measure_idle_time(steps)};
    bool is_rare = event->discarded || event->interrupted || event->may_change ||
                   event->interlude || seen->what >= TP_SAW_SAVING_BEGIN || loop->open_calls > 1 ||
                   own->position == MOST_IN_STEP;
    if (own->position < MOST_IN_STEP) {
        known_observation *known = &own->order[own->position++];
        is_rare |= own->position > own->length || known->key != found.key ||
                   known->kind != found.kind || known->closed != found.closed ||
                   known->extended != found.extended || known->is_boundary != found.is_boundary;
        *known = found;
    }
    own->equal_steps = is_rare ? 0 : own->equal_steps;
    if (event->closed) {
        int64_t now = seen->time + tracker->shift_ns;
        bool is_short = now - own->last_close < TP_LONGEST_GAP_IN_STEP_NS;
        own->equal_steps = is_short ? (int)tp_min(own->equal_steps + 1, STEADY) : 0;
        own->length = own->position;
        own->position = 0;
        own->last_close = now;
    }
}

/* ---- Logging ---- */

TP_EVERY_STEP bool tp_defer(tp_tracker *tracker, const tp_observation *seen) {
    tp_deferred *own = tracker->deferred;
    int64_t now = seen->time + tracker->shift_ns;
    bool is_full = own->logged == MOST_LOGGED || own->logged_steps == MOST_LOGGED_STEPS ||
                   (own->logged && now - own->oldest > LONGEST_DELAY_NS);
    if (own->equal_steps < STEADY || tracker->recording || is_full ||
        now - own->last_close >= TP_LONGEST_GAP_IN_STEP_NS) {
        return false;
    }
    const known_observation none = {0};
    const known_observation *known = is_collection(seen) ? &none : &own->order[own->position];
    if (known != &none && known->key != key_of(seen)) {
        return false;
    }
    int64_t count = tracker->steps->count + own->closed_steps + known->closed;
    if (known->is_boundary && tp_is_due(tracker, seen->time, count, known->kind)) {
        return false;
    }
    own->oldest = own->logged ? own->oldest : now;
    logged_observation *entry = &own->log[own->logged++];
    *entry = (logged_observation){*seen, tracker->shift_ns,
                                  known->reads_cpu_clock ? tp_thread_cpu_ns(seen->thread) : -1,
                                  known->closed || known->extended};
    if (entry->ends_step) {
        tp_step_readings *readings = &own->readings[own->logged_steps++];
        if (tracker->light) {
            tp_light_read_step(tracker->light, known->loop_thread, readings);
        }
    }
    own->position = known->closed ? 0 : own->position + (known != &none);
    own->closed_steps += known->closed;
    tracker->deferred_steps += known->closed;
    own->last_close = known->closed ? now : own->last_close;
    return true;
}

/* ---- Catching up ---- */

static const logged_observation *replayed;

static int64_t logged_cpu_ns(int32_t thread) {
    return thread == replayed->seen.thread ? replayed->cpu_ns : -1;
}

TP_APART tp_steps *tp_caught_up(tp_tracker *tracker) {
    tp_deferred *own = tracker->deferred;
    tp_steps *steps = tracker->steps;
    if (!own->logged) {
        return steps;
    }
    const tp_step_readings *readings = own->readings;
    int64_t began = tp_now();
    steps->thread_cpu_ns = logged_cpu_ns;
    for (replayed = own->log; replayed < own->log + own->logged; replayed++) {
        tp_step_event event = tp_observe(steps, &replayed->seen, replayed->shift_ns);
        if ((event.closed || event.extended) != replayed->ends_step) {
            own->equal_steps = 0; /* such a step is kept, without the light level's figures */
        } else if (replayed->ends_step && tracker->light) {
            tp_light_add_step(tracker->light, &event, readings);
            tp_light_charge(tracker->light, began);
            began = tp_now();
        }
        readings += replayed->ends_step;
    }
    steps->thread_cpu_ns = tp_thread_cpu_ns;
    own->logged = own->logged_steps = own->closed_steps = 0;
    return steps;
}

tp_steps *tp_stop_deferring(tp_tracker *tracker) {
    tracker->deferred->equal_steps = 0;
    return tp_caught_up(tracker);
}

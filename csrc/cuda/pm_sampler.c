#include "cuda/pm_sampler.h"

#include "core/threads.h"
#include "cuda/clock.h"
#include "cuda/collector.h"

#include <stdlib.h>

static const int64_t SET_UP_LIMIT_NS = 10000000000, END_LIMIT_NS = 5000000000;
static const int64_t POLL_NS = 20000000;
/* Decoding a window takes several times as long as the window. While some kernels lack samples,
 * windows follow each other at once, for this much of the thread's time. After that, and once all
 * have enough, the thread works a tenth of the time, or up to a quarter if the timeline would
 * otherwise lose one window before it has the next. */
static const int64_t BURST_NS = 10000000000;
enum { PAUSE_PER_WORK = 9, LEAST_PAUSE_PER_WORK = 3 };
static const double NOTABLE_UNSAMPLED = 0.02;          /* of the GPU's time */
static const double MANY_SHORT = 0.3, FEW_SHORT = 0.1; /* likewise */
static const int64_t RECENT_NS = 50000000;

typedef struct {
    tp_pm_options options;
    int64_t (*now)(void);
    tp_gpu *gpu;
    pthread_t thread;

    pthread_mutex_t lock; /* for all below; never held across a call of CUPTI */
    pthread_cond_t changed;
    tp_hw_counters *counters; /* null once the caller has given up on the thread */
    int ordinal;              /* of the GPU to sample, or -1 */
    int64_t interval_ns;
    int64_t recent_ns, recent_short_ns; /* of kernels, since the interval was last chosen */
    bool has_begun, in_window, flushing, stopping, has_ended, has_failed;
    bool has_seen_work, lacks_samples; /* since the last window, and in the latest records */
    bool is_stale;                     /* the rates are older than a window or a record */
    tp_problem problem;
} sampler;

/* What only the thread uses. */
typedef struct {
    tp_pm_session *session;
    int ordinal;
    int64_t interval_ns;
    bool is_outdated; /* the session is for another GPU or interval */
    tp_cupti_clock clock;
    int64_t burst_ns; /* what is left of it */
    int64_t window_end, work_ns, launches, next_update;
} sampling;

static sampler *current;
static bool stuck; /* an earlier thread never came back */

/* With the lock. Returns whether it was told of a change before the deadline. */
static bool wait_until(sampler *shared, const struct timespec *deadline) {
    return pthread_cond_timedwait(&shared->changed, &shared->lock, deadline) == 0;
}

/* A change sets sampling up anew, so the two shares lie apart. */
static void choose_interval(sampler *shared, tp_hw_news news) {
    shared->recent_ns += news.gpu_ns;
    shared->recent_short_ns += news.short_ns;
    if (shared->recent_ns < RECENT_NS) {
        return;
    }
    double share = (double)shared->recent_short_ns / (double)shared->recent_ns;
    if (share > MANY_SHORT || share < FEW_SHORT) {
        shared->interval_ns =
            share > MANY_SHORT ? shared->options.short_interval_ns : shared->options.interval_ns;
    }
    shared->recent_ns = shared->recent_short_ns = 0;
}

static void take_records(sampler *shared) {
    tp_hw_news news = tp_hw_take_records(shared->counters, (uint8_t)(shared->ordinal + 1),
                                         shared->options.interval_ns / 2);
    choose_interval(shared, news);
    if (news.busiest_device != TP_CPU) {
        shared->ordinal = news.busiest_device - 1;
    }
    if (news.gpu_ns) {
        shared->has_seen_work = shared->is_stale = true;
        shared->lacks_samples = (double)news.unsampled_ns > NOTABLE_UNSAMPLED * (double)news.gpu_ns;
    }
}

static void update(sampler *shared) {
    take_records(shared);
    if (shared->is_stale) {
        tp_hw_update(shared->counters);
        shared->is_stale = false;
    }
}

/* ---- On the thread, without the lock ---- */

static void append(tp_hw_samples *window, const tp_pm_sample *sample) {
    double start = (double)(int64_t)(sample->start - window->source_origin) * window->ns_per_tick;
    double end = (double)(int64_t)(sample->end - window->source_origin) * window->ns_per_tick;
    double earliest = window->count ? window->samples[window->count - 1].end : 0;
    /* The first sample of a window begins where the last window ended. */
    if (!(start >= earliest && end >= start + 1 && end < INT32_MAX)) {
        return;
    }
    double mhz = sample->values[TP_PM_CLOCK] / 1e6;
    tp_hw_sample kept = {.start = (int32_t)start,
                         .end = (int32_t)end,
                         .clock_mhz = mhz > 0 && mhz < 1e6 ? (int32_t)mhz : 0};
    for (size_t id = 0; id < TP_HW_COUNT; id++) {
        double amount = sample->values[id] * (id == TP_HW_DRAM ? 1 : (end - start) / 100);
        if (!(amount >= 0 && amount < 1e15)) { /* or no number */
            return;
        }
        kept.amounts[id] = (float)amount;
    }
    window->samples[window->count++] = kept;
}

static bool decode(sampling *own, tp_hw_samples *window, tp_problem *problem) {
    const tp_pm_sample *samples = NULL;
    size_t count = 0;
    tp_cupti_clock_refit(&own->clock);
    window->ns_per_tick = own->clock.rate;
    tp_cupti_clock_convert(&own->clock, window->source_origin, &window->origin);
    if (!tp_pm_decode(own->session, &samples, &count, problem)) {
        return false;
    }
    window->samples = calloc(count + 1, sizeof *window->samples);
    for (size_t i = 0; window->samples && i < count; i++) {
        append(window, &samples[i]);
    }
    return window->samples || tp_set_problem(problem, "there is no memory for the samples");
}

static void hold_window_open(sampler *shared, int64_t interval_ns) {
    /* Windows of one length could keep falling on the same part of every step. */
    int64_t longest = shared->options.window_samples * interval_ns;
    int64_t less = (int64_t)(tp_mix(0, (uint64_t)shared->now()) % (uint64_t)((longest / 8) + 1));
    struct timespec end = tp_deadline_in(longest - less);
    pthread_mutex_lock(&shared->lock);
    shared->has_begun = true;
    pthread_cond_broadcast(&shared->changed);
    while (!shared->flushing && !shared->stopping && wait_until(shared, &end)) {
    }
    pthread_mutex_unlock(&shared->lock);
}

static bool take_window(sampler *shared, sampling *own, tp_hw_samples *window,
                        tp_problem *problem) {
    int64_t began = shared->now();
    if (own->is_outdated) {
        tp_pm_close(own->session);
        own->session = tp_pm_open(own->ordinal, own->interval_ns,
                                  (size_t)shared->options.window_samples, problem);
        own->is_outdated = false;
    }
    int64_t set_up_ns = shared->now() - began;
    window->device = (uint8_t)(own->ordinal + 1);
    if (!own->session ||
        !tp_cupti_succeeded(tp_cupti.cuptiGetTimestamp(&window->source_origin), "cuptiGetTimestamp",
                            problem) ||
        !tp_pm_start(own->session, problem)) {
        return false;
    }
    hold_window_open(shared, own->interval_ns);
    int64_t stopped = shared->now();
    bool taken = tp_pm_stop(own->session, problem) && decode(own, window, problem);
    own->window_end = shared->now();
    own->work_ns = set_up_ns + own->window_end - stopped;
    return taken;
}

/* ---- On the thread, with the lock ---- */

static int64_t launches_so_far(const sampler *shared) {
    return TP_LOAD(&shared->gpu->names->tallies->counts[TP_TALLY_LAUNCHES]);
}

/* Whether the timeline has used half its room since the window. */
static bool is_leaving_timeline(const sampler *shared, int64_t window_end, int64_t now) {
    tp_timeline *timeline = shared->gpu->timeline;
    pthread_mutex_lock(&timeline->lock);
    int64_t oldest = timeline->forgotten_until;
    pthread_mutex_unlock(&timeline->lock);
    return tp_timeline_enabled(timeline) && !tp_timeline_is_full(timeline) && oldest > 0 &&
           window_end - oldest < now - window_end;
}

static bool is_window_due(const sampler *shared, sampling *own) {
    if (shared->ordinal < 0 || shared->flushing || tp_collector_sees_capture()) {
        return false;
    }
    if (!own->session) {
        return true;
    }
    if (!shared->has_seen_work && launches_so_far(shared) == own->launches) {
        return false;
    }
    int64_t now = shared->now();
    int64_t pause_ns = now - own->window_end;
    int64_t earned_ns = pause_ns / PAUSE_PER_WORK;
    bool is_eager = shared->lacks_samples && own->burst_ns >= own->work_ns;
    if (!is_eager && earned_ns < own->work_ns) {
        return pause_ns >= LEAST_PAUSE_PER_WORK * own->work_ns &&
               is_leaving_timeline(shared, own->window_end - own->work_ns, now);
    }
    own->burst_ns = tp_min(BURST_NS, own->burst_ns + earned_ns - own->work_ns);
    return true;
}

static bool is_busy_in_second_half(const tp_hw_samples *window) {
    for (size_t i = window->count / 2; i < window->count; i++) {
        if (window->samples[i].amounts[TP_HW_SM] > 0) {
            return true;
        }
    }
    return false;
}

static void sample_once(sampler *shared, sampling *own) {
    tp_hw_samples window = {0};
    tp_problem problem;
    if (own->ordinal != shared->ordinal || own->interval_ns != shared->interval_ns) {
        own->is_outdated = true;
        own->ordinal = shared->ordinal;
        own->interval_ns = shared->interval_ns;
    }
    own->launches = launches_so_far(shared);
    shared->has_seen_work = false;
    shared->in_window = true;
    pthread_mutex_unlock(&shared->lock);
    bool taken = take_window(shared, own, &window, &problem);
    pthread_mutex_lock(&shared->lock);
    if (taken && shared->counters) {
        /* The card may work through its queue long after the last launch, and before any record. */
        shared->has_seen_work |= is_busy_in_second_half(&window);
        tp_hw_add_window(shared->counters, window);
        shared->is_stale = true;
    } else {
        free(window.samples);
    }
    if (!taken) {
        shared->has_failed = true;
        shared->problem = problem;
    }
    shared->in_window = false;
    pthread_cond_broadcast(&shared->changed);
}

/* For readings that do not flush, such as autosaves. It takes a fiftieth of the time at most. */
static void update_now_and_then(sampler *shared, sampling *own) {
    int64_t began = shared->now();
    if (began < own->next_update || shared->flushing) {
        take_records(shared);
        return;
    }
    update(shared);
    own->next_update = began + tp_max(1000000000, 50 * (shared->now() - began));
}

static void *keep_sampling(void *argument) {
    sampler *shared = argument;
    sampling own = {.burst_ns = BURST_NS};
    tp_problem problem;
    bool has_clock = tp_cupti_clock_start(&own.clock, shared->now, &problem);
    pthread_mutex_lock(&shared->lock);
    if (!has_clock) {
        shared->has_failed = true;
        shared->problem = problem;
    }
    while (!shared->stopping && !shared->has_failed) {
        update_now_and_then(shared, &own);
        if (is_window_due(shared, &own)) {
            sample_once(shared, &own);
        } else {
            struct timespec next = tp_deadline_in(POLL_NS);
            wait_until(shared, &next);
        }
    }
    pthread_mutex_unlock(&shared->lock);
    tp_pm_close(own.session);
    pthread_mutex_lock(&shared->lock);
    shared->has_ended = true;
    pthread_cond_broadcast(&shared->changed);
    pthread_mutex_unlock(&shared->lock);
    return NULL;
}

/* ---- For the callers ---- */

static void destroy(sampler *shared) {
    pthread_cond_destroy(&shared->changed);
    pthread_mutex_destroy(&shared->lock);
    free(shared);
}

/* With the lock, after a wait for the thread. */
static bool is_well(const sampler *shared, bool answered, tp_problem *problem) {
    if (shared->has_failed) {
        *problem = shared->problem;
        return false;
    }
    return answered || tp_set_problem(problem, "a call of CUPTI's PM sampling has not returned");
}

/* A child has no such thread. */
static void on_fork_in_child(void) { current = NULL; }

bool tp_sampler_start(tp_gpu *gpu, int64_t (*now)(void), int ordinal, tp_pm_options options,
                      tp_problem *problem) {
    if (stuck) {
        return tp_set_problem(problem, "a call of CUPTI's PM sampling has not returned");
    }
    if (current) {
        return true;
    }
    static bool watching_forks;
    watching_forks = watching_forks || pthread_atfork(NULL, NULL, on_fork_in_child) == 0;
    sampler *shared = watching_forks ? malloc(sizeof *shared) : NULL;
    tp_hw_counters *counters = shared ? tp_hw_new(gpu) : NULL;
    if (!counters) {
        free(shared);
        return tp_set_problem(problem, "there is no memory for the samples");
    }
    *shared = (sampler){.options = options,
                        .now = now,
                        .gpu = gpu,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .counters = counters,
                        .ordinal = ordinal,
                        .interval_ns = options.interval_ns,
                        .lacks_samples = true};
    if (!tp_start_thread(&shared->thread, keep_sampling, shared)) {
        tp_hw_free(counters);
        destroy(shared);
        return tp_set_problem(problem, "the sampler's thread could not start");
    }
    current = shared;
    bool waits = ordinal >= 0 && !tp_collector_sees_capture();
    struct timespec deadline = tp_deadline_in(SET_UP_LIMIT_NS);
    pthread_mutex_lock(&shared->lock);
    while (waits && !shared->has_begun && !shared->has_ended && wait_until(shared, &deadline)) {
    }
    bool started = is_well(shared, !waits || shared->has_begun, problem);
    pthread_mutex_unlock(&shared->lock);
    if (!started) {
        tp_sampler_stop();
    }
    return started;
}

bool tp_sampler_flush(tp_problem *problem) {
    sampler *shared = current;
    if (!shared) {
        return true;
    }
    struct timespec deadline = tp_deadline_in(END_LIMIT_NS);
    pthread_mutex_lock(&shared->lock);
    shared->flushing = true;
    pthread_cond_broadcast(&shared->changed);
    while (shared->in_window && wait_until(shared, &deadline)) {
    }
    if (!shared->in_window) {
        update(shared);
    }
    shared->flushing = false;
    bool well = is_well(shared, !shared->in_window, problem);
    pthread_mutex_unlock(&shared->lock);
    return well;
}

void tp_sampler_read(void (*read)(const tp_hw_counters *counters, void *argument), void *argument) {
    if (current) {
        pthread_mutex_lock(&current->lock);
        read(current->counters, argument);
        pthread_mutex_unlock(&current->lock);
    }
}

bool tp_sampler_stop(void) {
    sampler *shared = current;
    if (!shared) {
        return !stuck;
    }
    current = NULL;
    struct timespec deadline = tp_deadline_in(END_LIMIT_NS);
    pthread_mutex_lock(&shared->lock);
    shared->stopping = true;
    pthread_cond_broadcast(&shared->changed);
    while (!shared->has_ended && wait_until(shared, &deadline)) {
    }
    stuck = !shared->has_ended;
    if (!stuck) {
        update(shared);
    }
    tp_hw_free(shared->counters);
    shared->counters = NULL;
    pthread_mutex_unlock(&shared->lock);
    if (stuck) { /* it may still come back, so what it shares is never freed */
        pthread_detach(shared->thread);
    } else {
        pthread_join(shared->thread, NULL);
        destroy(shared);
    }
    return !stuck;
}

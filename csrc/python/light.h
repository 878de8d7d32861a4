/* The light level: what is known of every step, whether or not the engine runs.
 *
 * light_steps.c and light_gpu.c follow the program's own threads, under the GIL. sampler.c is a
 * thread that takes no GIL and samples their stacks. light.c is the Light type, which starts and
 * reads both. */
#ifndef TP_PYTHON_LIGHT_H
#define TP_PYTHON_LIGHT_H

#include "python/steps.h"

#include "core/history.h"
#include "cuda/step_events.h"
#include "python/stack_reader.h"

#include <semaphore.h>

enum {
    TP_MAX_WATCHED_THREADS = 64, /* past that, the one that has been quiet for longest gives way */
    TP_MAX_STEPS_ON_GPU = 256,
    TP_RECENT_SLOW_STEPS = 32,
};

/* What tells a step's span on the GPU. */
typedef struct {
    tp_gpu_mark before; /* the last of the step before */
    tp_gpu_mark first, last;
    int64_t began_unmarked; /* when its first phase did, if that has no mark; else 0 */
    bool has_inner;
} tp_step_marks;

/* A thread that started the light level, entered a phase or ended a step. */
typedef struct {
    tp_python_thread python; /* under the lock; its id is 0 in a free place */
    tp_sample_queue queue;   /* likewise */
    _Atomic int phase;
    _Atomic int64_t since;                 /* its last change of phase, or end of a step */
    int open[TP_HOST_PHASE_COUNT];         /* greenlets may be in one phase several times */
    int64_t phase_ns[TP_HOST_PHASE_COUNT]; /* since its last step */
    int64_t last_step_end, allocated_bytes;
    tp_step_marks marks;
    int64_t unmarked_starts; /* in a row */
    int64_t last_step_ns;
    bool trains;      /* its last step did */
    bool skips_marks; /* for the rest of this step */
} tp_watched_thread;

/* What must be read when a step ends, though it may be added to the step later. */
typedef struct {
    tp_watched_thread *thread;
    int64_t time, shift_ns; /* the tracker's clock is their sum */
    int64_t phase_ns[TP_HOST_PHASE_COUNT];
    int64_t allocated_bytes, resident_bytes, anonymous_bytes;
    tp_step_marks marks;
} tp_step_readings;

/* A step that the GPU has not finished. */
typedef struct {
    int kind;
    int64_t number;
    tp_step_marks marks;
} tp_step_on_gpu;

typedef struct {
    tp_history history;
    int64_t in_history; /* the number of steps; the newest wait for their GPU times */
    int64_t typical_ns;
    int64_t slow_count;
    struct {
        int64_t number, wall_ns;
    } slow[TP_RECENT_SLOW_STEPS];
} tp_watched_kind;

typedef struct tp_light {
    PyObject_HEAD
    pid_t process; /* that made it; in a forked child all but this is left untouched */
    bool running;
    tp_tracker *tracker; /* or null; it points back here while both run */
    PyObject *on_error;  /* gets a RuntimeError or MemoryError that leaves a phase, and its name */
    char *own_folder;

    /* Set before the start. */
    char samples_stacks, marks_gpu;
    double cpu_share;            /* of one core, for the sampler */
    long long first_interval_ns; /* between samples; it grows to the steady one */
    long long reading_gap_ns;    /* the least mean time between CUDA events */
    long long turn_gap_ns;       /* the same, for steps so short that they get them in turns */
    long long least_hang_ns;

    /* Every step uses these and the first thread, which are together for the caches' sake. */
    int resident_file;
    int64_t resident_bytes, anonymous_bytes, resident_read_at, started_at, peak_resident_bytes;
    int64_t mark_credit_ns, credit_given_at;
    long long steps_cost_ns; /* what it and its tracker have taken of the program's threads */
    bool gpu_keeps_up; /* it had little left to do at the end of the newest step that is known */
    _Atomic int thread_count;
    tp_watched_thread threads[TP_MAX_WATCHED_THREADS];
    _Atomic int main_thread; /* the last to end a step */

    tp_lock lock; /* shared with the sampler; never held across a system call or Python */
    tp_samples samples;
    size_t rows_at_start;

    pthread_t sampler;
    sem_t stop;
    bool has_sampler;
    _Atomic int64_t sampler_cpu_ns;

    /* For telling a hang. */
    _Atomic int64_t last_progress, longest_step_ns, last_asked;
    _Atomic bool loops; /* it trains, so the time after a step is the next one's */

    tp_step_on_gpu on_gpu[TP_MAX_STEPS_ON_GPU];
    int64_t sent_to_gpu, done_on_gpu;
    tp_watched_kind *kinds[TP_MAX_STEP_KINDS];
} tp_light;

/* Adds the time since `began` to its cost. Past the limit that was a wait, for a core or for room
 * in the GPU's queue, which the program would have had anyway. */
static inline void tp_light_charge(tp_light *light, int64_t began) {
    enum { LONGEST_NS = 100000 };
    light->steps_cost_ns += tp_min(tp_now() - began, LONGEST_NS);
}

/* ---- light_steps.c ---- */

tp_watched_thread *tp_light_own_thread(tp_light *light);

/* The caller is about to end a step. This may let go of the GIL. */
void tp_light_before_mark(tp_light *light);

/* A step has just ended, or been extended, in that thread's loop; 0 for a request. */
void tp_light_read_step(tp_light *light, int32_t loop_thread, tp_step_readings *readings);
void tp_light_add_step(tp_light *light, const tp_step_event *event,
                       const tp_step_readings *readings);

/* Both of those. */
void tp_light_follow(tp_light *light, const tp_step_event *event);

/* 0 if unknown. */
int64_t tp_light_read_resident(tp_light *light);

/* ---- light_gpu.c ---- */

typedef enum { TP_BEGINS_STEP, TP_WITHIN_STEP, TP_MAY_END_STEP } tp_mark_place;

/* Records an event there, if the step can afford one. This may let go of the GIL. */
void tp_light_mark_gpu(tp_light *light, tp_watched_thread *thread, tp_mark_place place);

/* Those of the thread's step, which has just ended on the host. */
tp_step_marks tp_light_take_marks(tp_watched_thread *thread);

/* The step gets its span once the GPU has passed its marks. */
void tp_light_send_to_gpu(tp_light *light, const tp_step_event *event, const tp_step_marks *marks);

/* Gives steps the GPU times that have come. With `collect` it asks CUDA, and may let go of the GIL.
 */
void tp_light_settle(tp_light *light, bool collect);

/* ---- sampler.c; neither needs the GIL ---- */

void *tp_run_sampler(void *argument); /* the light level */

/* Since when the program has been stuck, or 0. */
int64_t tp_light_stuck_since(tp_light *light, int64_t now);

#endif

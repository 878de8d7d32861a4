/* Tells the running step trackers what the program does. All of this needs the GIL.
 *
 * A tracker may call its policy, which may start or stop the engine. The functions that return a
 * bool are false with an exception, which can only be an interrupt: a policy catches the rest. */
#ifndef TP_PYTHON_STEPS_H
#define TP_PYTHON_STEPS_H

#include "python/extension.h"

#include "core/recording.h"
#include "core/samples.h"

enum { TP_MAX_TRACKERS = 32 }; /* that hear of events */

typedef struct tp_deferred tp_deferred;

typedef struct tp_tracker {
    PyObject_HEAD
    tp_steps *steps; /* which may be behind: see deferred.h */
    tp_deferred *deferred;
    struct tp_tracker *next; /* among the running ones */
    pid_t process;           /* in which it runs, or 0 */
    pid_t home;              /* the process that made it, or last started it */
    tp_recording *recording; /* the one that follows it, or null */
    uint64_t generation;     /* of that recording's engine */
    struct tp_light *light;  /* while that runs */
    PyObject *wake;
    long long shift_ns; /* added to the clock, for a benchmark to leave its pauses out */
    long long wake_at;
    long long wake_at_count;
    int zero_bits;
    long long wake_on_kinds;      /* a bit for each; also when a step of one may be beginning */
    long long events_seen;        /* but for collections of garbage, which are no sign of a step */
    long long deferred_steps;     /* so far */
    long long requests_to_record; /* of those that begin from now on; -1 for all */
    long long recorded_requests_open; /* in its recording */
} tp_tracker;

extern PyTypeObject tp_tracker_type;
extern tp_tracker *tp_running_trackers;
extern _Atomic int64_t tp_collecting_since; /* 0 outside a garbage collection */
extern int tp_backward_passes;              /* in progress, on all threads */

/* What the calling thread or greenlet is in the middle of. Model calls inside any of these are no
 * step's own.
 */
typedef struct {
    int model_calls, batches, backward_passes, compiles;
    int optimizer_steps; /* one optimizer may step another, and a closure's calls are the step's */
} tp_thread_activity;

tp_thread_activity *tp_own_activity(void);
int32_t tp_own_thread_id(void);
void tp_forget_thread_id(void); /* in a forked child */

/* Null if it has none, or the engine has stopped or forked since. */
tp_recording *tp_tracker_recording(const tp_tracker *tracker);

/* Whether the policy is to be woken at the end of a step, which is the `count`th of all. */
bool tp_is_due(const tp_tracker *tracker, int64_t now, int64_t count, int kind);

/* Passes an event on to the tracker's recording, and wakes its policy if that is due. */
bool tp_tracker_follow(tp_tracker *tracker, int64_t now, tp_step_event event);

typedef enum {
    TP_SAW_CALL_BEGIN,
    TP_SAW_CALL_END,
    TP_SAW_CALL_FAIL,
    TP_SAW_BATCH_BEGIN,
    TP_SAW_BATCHES_END,
    TP_SAW_BACKWARD_BEGIN,
    TP_SAW_BACKWARD_END,
    TP_SAW_OPTIMIZER,
    TP_SAW_MARK, /* the program ends a step */
    TP_SAW_SAVING_BEGIN,
    TP_SAW_PAUSE,
} tp_sight;

typedef struct {
    tp_sight what;
    int32_t thread; /* this and the time are set when the trackers are told */
    int64_t time;
    union {
        tp_model_call call; /* its id and start are set when it begins */
        uint64_t loader;
        struct {
            uint64_t optimizer, parameters;
        };
        struct {
            tp_pause pause;
            int64_t since; /* the pause's start */
        };
        struct {
            int kind;
            int64_t samples, tokens;
        } mark;
    };
} tp_observation;

/* Applies the rules that find steps. `shift_ns` is added to its times. */
tp_step_event tp_observe(tp_steps *steps, const tp_observation *seen, int64_t shift_ns);

/* An exception that is set already stays set, and no policy is woken. */
bool tp_tell_trackers(tp_observation *seen);

/* The calling thread enters a phase (1) or leaves it (-1). This may let go of the GIL. An exception
 * that is set stays set. */
void tp_change_phase(tp_host_phase phase, int change);

/* False, with no exception, for a module that has no parameters or whose call is not the
 * program's own. */
bool tp_describe_model_call(PyObject *const *args, size_t count, PyObject *keyword_names,
                            tp_model_call *call);

/* Also true on autograd's own threads, where checkpointing calls modules again. */
bool tp_is_in_backward(void);

/* Steals the steps, and gives them as bytes. */
PyObject *tp_steps_to_bytes(tp_step *steps, size_t count);

/* What StepTracker.totals() gives. */
PyObject *tp_describe_step_totals(tp_steps *steps, int64_t now);

#endif

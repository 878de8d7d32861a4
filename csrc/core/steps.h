/* The step tracker: finds where a program's steps end and what kind each is, and keeps the newest.
 *
 * It needs no engine, so it also runs between a sampler's windows. Each function takes the
 * tracker's lock itself. Those that may end a step return what happened, for the caller to pass on
 * to a recording. steps.c keeps the steps, step_rules.c infers them, and step_reading.c reads them.
 */
#ifndef TP_CORE_STEPS_H
#define TP_CORE_STEPS_H

#include "core/busy.h"
#include "core/lock.h"
#include "core/region_calls.h"

enum {
    TP_MAX_STEPS = 1 << 14,      /* listed of each kind */
    TP_MAX_RARE_STEPS = 1 << 10, /* of each named kind after the first few */
    TP_SLOWEST_OLDER = 16,       /* of each kind, kept after they have left its list */
    TP_SLOWEST_REQUESTS = 8,     /* of each name, kept with their parts */
    TP_MAX_STEP_KINDS = 64,
    TP_MAX_KIND_NAME_BYTES = 200,
    TP_MAX_LOOPS = 64,
    /* A pause of this length between two models' calls, and of twice the first, parts two steps. */
    TP_LONGEST_GAP_IN_STEP_NS = 50000000,
};

/* The kinds that need no name. Python settles what they are called, once it knows the whole run.
 * The last three have no steps. Kinds that the program names come after these. */
#define TP_BUILTIN_STEP_KINDS(X)                                                                   \
    X(TRAIN, "train")                                                                              \
    X(FORWARD, "(forward)")                                                                        \
    X(FORWARD_WITH_GRAD, "(forward with grad)")                                                    \
    X(PREFILL, "prefill")                                                                          \
    X(DECODE, "decode")                                                                            \
    X(UNKNOWN, "(unknown)")                                                                        \
    X(STARTUP, "startup")                                                                          \
    X(CHECKPOINT, "checkpoint")                                                                    \
    X(OTHER, "other")

#define TP_STEP_KIND_ENUMERATOR(id, text) TP_STEPS_##id,
enum { TP_BUILTIN_STEP_KINDS(TP_STEP_KIND_ENUMERATOR) TP_FIRST_NAMED_KIND };
enum { TP_NO_KIND = -1 };

/* What holds a program up now and then. */
typedef enum { TP_PAUSE_COLLECTING, TP_PAUSE_COMPILING, TP_PAUSE_SAVING, TP_PAUSE_COUNT } tp_pause;

/* Python reads a step as these integers. Those from the samples on are -1 where unknown. */
#define TP_STEP_FIELDS(X)                                                                          \
    X(index)                                                                                       \
    X(kind)                                                                                        \
    X(start)                                                                                       \
    X(end)                                                                                         \
    X(runs_on)   /* it starts where the one before it ended */                                     \
    X(thread)    /* of its loop; 0 for a request */                                                \
    X(closed)    /* GPU work that its thread launched before this, and after the last, is its */   \
    X(recording) /* the id of the recording that has its work, or 0 */                             \
    X(gpu_ns)                                                                                      \
    X(gpu_end)                                                                                     \
    X(cpu_bytes)  /* alive at its end */                                                           \
    X(gpu_bytes)  /* likewise, on the fullest GPU */                                               \
    X(compute_ns) /* of a request, or else -1 */                                                   \
    X(request)    /* the address of its region call, which each list that has it retains; or 0 */  \
    X(has_phases) /* the light level fills these and those down to the bytes; 0 is unknown */      \
    X(data_ns)                                                                                     \
    X(forward_ns)                                                                                  \
    X(backward_ns)                                                                                 \
    X(optimizer_ns)                                                                                \
    X(gpu_span_ns)                                                                                 \
    X(gpu_behind_ns)    /* the most that the GPU lagged the host by */                             \
    X(saving_before_ns) /* the gap before it, if a checkpoint was saved in that */                 \
    X(anonymous_bytes)  /* resident, and neither of a file nor shared */                           \
    X(resident_bytes)                                                                              \
    X(allocated_bytes) /* by torch's allocator on its GPU */                                       \
    X(samples)                                                                                     \
    X(tokens)                                                                                      \
    X(padding)   /* of those tokens, by their mask */                                              \
    X(context)   /* in generation, the positions so far, with the prompt */                        \
    X(positions) /* the length of its first model call's sequences */

#define TP_STEP_FIELD(name) int64_t name;
typedef struct {
    TP_STEP_FIELDS(TP_STEP_FIELD)
    int64_t paused_ns[TP_PAUSE_COUNT];
} tp_step;

static inline tp_region_call *tp_request_of(const tp_step *step) {
    return (tp_region_call *)(intptr_t)step->request; // NOLINT(performance-no-int-to-ptr)
}

typedef struct {
    int64_t steps;
    int64_t steps_ns; /* the sum of their lengths */
    int64_t own_ns;   /* without compiling, saving, and time that another step has claimed */
    int64_t samples, tokens;
} tp_kind_totals;

typedef struct {
    char *name; /* null for a built-in kind */
    tp_kind_totals totals;
    tp_kind_totals earlier; /* as of the tracker's last start; those steps are never discarded */
    tp_step *ring;          /* step n of the kind is at n % capacity */
    int64_t capacity;
    int64_t repeats; /* its steps that came right after one of its own */
    tp_step *older;  /* a free place is of no length */
    tp_step slowest_requests[TP_SLOWEST_REQUESTS]; /* likewise */
    bool has_had_request;
} tp_step_kind;

/* A source of boundaries. The first from a stronger one discards the steps of the weaker. */
typedef enum { TP_STEP_MODULE, TP_STEP_OPTIMIZER, TP_STEP_CALLER } tp_step_source;

/* An outermost call of a module that has parameters. */
typedef struct {
    uint64_t model; /* its identity; not 0 */
    uint64_t id;    /* of the call; not 0 */
    int64_t start;
    int64_t samples, tokens, padding, positions; /* -1 where unknown */
    int64_t cached; /* the positions that its cache has from earlier calls, as far as known */
    bool positions_may_be_a_batch; /* the input is a matrix, with a row for each */
    bool has_cache;                /* of keys and values, as an argument */
    bool encodes;                  /* it runs an encoder before its decoder */
    bool is_encoded;               /* an encoder's output is an argument */
    bool takes_activation;         /* such as the state of a recurrent cell, with its graph */
    bool grad_enabled;
    bool training;
} tp_model_call;

enum { TP_MAX_MODELS_IN_STEP = 8 };

typedef struct {
    uint64_t items[TP_MAX_MODELS_IN_STEP];
    int count;
} tp_small_set;

/* What has happened in a loop since its last step. */
typedef struct {
    tp_step step; /* `start` and `end` are 0 until it has its own */
    tp_model_call first_call;
    tp_small_set models;
    uint64_t signature; /* of the first call */
    int64_t prompt;     /* its positions, or its decoder's if an encoder led on no tokens */
    bool has_grad, has_backward, has_batch, evaluates, backward_since_counted, batch_since_counted;
    int64_t early_pauses_ns[TP_PAUSE_COUNT]; /* before its own start */
    int64_t claimed_ns;                      /* by discarded steps, which it takes in */
} tp_open_step;

/* One thread's sequence of steps. When the caller marks steps, the first loop has them all. */
typedef struct {
    int32_t thread;
    int open_calls;
    uint64_t taken_call; /* the id of the open call that the open step has taken, or 0 */
    int64_t last_event;
    tp_open_step open;
    int64_t new_pauses_ns[TP_PAUSE_COUNT]; /* since the open step's start or end was last set */

    /* The last step. */
    int last_kind;
    int64_t last_number; /* among its kind */
    int64_t last_end;
    int64_t cpu_ns_at_last_end; /* the thread's own clock */
    uint64_t last_signature;
    tp_small_set last_models;
    tp_small_set trained_with; /* the models of the last training step */
    int64_t decodes_in_a_row;
    int64_t last_context;
    uint64_t last_loader; /* of the newest step that began with a batch */

    /* Its optimizers, and those of the one before. */
    tp_small_set parameters;
    uint64_t last_parameters, parameters_before; /* of the optimizers that ended those two */
    uint64_t first_of_round, last_optimizer, closer_before;
    bool extended, extended_before, announced;
    int64_t steps_of_one_optimizer;

    bool has_called_to_train;
    int64_t evaluations_in_a_row; /* calls in evaluation mode */

    bool in_backward;
    uint64_t optimizer_in_backward, parameters_in_backward;
    uint64_t evaluated_at_backward; /* the model of the last backward, if it seemed to evaluate */
} tp_loop;

enum { TP_REMEMBERED = 256 };

typedef struct {
    tp_lock lock;
    int64_t (*thread_cpu_ns)(int32_t thread); /* may be null; gives -1 where unknown */
    tp_step_source source;
    int64_t start;
    bool has_begun;
    bool trains;
    int64_t evaluations_in_pass; /* calls in a row, in evaluation mode, that training may hold */
    bool decodes_for_sure;       /* or else only the batch's size may have changed */
    int false_decodes;
    int64_t count;           /* of the steps of all kinds */
    int64_t next_indices[2]; /* inferred steps that do not train, and all others */

    tp_step_kind kinds[TP_MAX_STEP_KINDS];
    int kind_count;
    tp_loop loops[TP_MAX_LOOPS];
    int loop_count;
    int main_loop; /* threads that have no loop, such as autograd's, work for this one */
    uint64_t remembered[TP_REMEMBERED]; /* hashes of facts about models and optimizers */

    tp_busy claimed; /* the time in steps */
    int64_t paused_ns[TP_PAUSE_COUNT];
    int64_t startup_ns, idle_ns;
    int last_loop_to_close;
    struct {
        int64_t open;
        int64_t last_end, cpu_ns_at_last_end; /* as of when none was left open */
        int32_t last_thread;
    } requests;
    int64_t recordings; /* how many have followed it */
} tp_steps;

/* Only then may the program wait for work between steps, which its threads' clocks tell. */
static inline bool tp_steps_measure_idle_time(const tp_steps *steps) {
    return !steps->trains && steps->source != TP_STEP_CALLER;
}

/* What a recording must do about an event. Zeroed, it is nothing. */
typedef struct {
    int loop;
    uint64_t discarded; /* a bit for each kind whose steps were taken into the open one */
    bool closed;        /* a step has ended */
    bool extended;      /* the last step has taken in more */
    bool interrupted;   /* a training step makes way for others, and will go on */
    int kind;           /* of that step */
    int64_t number;     /* among its kind */
    int64_t end;        /* with `closed` */
    int64_t added_ns;
    bool may_change;           /* the next step may be of another kind */
    int next_kind;             /* a guess, with `may_change` */
    bool may_load_for_another; /* the batch that begins may be for a step of another kind */
    int interlude;    /* the work since the last step is of this kind, which has no steps; or 0 */
    bool is_boundary; /* a recording may start or end here */
} tp_step_event;

/* Null without memory. */
tp_steps *tp_steps_new(int64_t (*thread_cpu_ns)(int32_t thread));
void tp_steps_free(tp_steps *steps);

/* Also after a stop: the steps so far stay. Sources weaker than `weakest` end no steps. */
void tp_steps_start(tp_steps *steps, int64_t now, tp_step_source weakest);

/* Ends the step of a loop that only the next one would have ended. */
tp_step_event tp_steps_finish_loop(tp_steps *steps, int index, int64_t now);

/* The kind of that name; past the cap, the one named "(other)". */
int tp_steps_kind_named(tp_steps *steps, const char *name);

/* ---- Steps that the program marks ---- */

/* With TP_NO_KIND, and -1 for the counts, they are inferred. */
tp_step_event tp_steps_mark(tp_steps *steps, int64_t now, int kind, int64_t samples,
                            int64_t tokens);

/* The time since the last step is no step's: the profiler took it, or a trace leaves a gap. */
void tp_steps_skip_to(tp_steps *steps, int loop, int64_t now);

/* ---- Requests, which belong to no loop ---- */

typedef struct {
    int kind; /* a named one */
    bool is_first;
    int64_t start, tracker_start;
    int64_t paused_ns[TP_PAUSE_COUNT]; /* the tracker's totals at its start */
} tp_open_request;

tp_step_event tp_steps_begin_request(tp_steps *steps, int kind, int64_t now,
                                     tp_open_request *request);

/* `step` has its end, its counts and its call. Sets `*is_among_slowest` if its parts are wanted. */
tp_step_event tp_steps_end_request(tp_steps *steps, const tp_open_request *request, int32_t thread,
                                   tp_step step, bool *is_among_slowest);

/* Brings a copy of a step up to date, if it is a request. It computes for no less than its GPU
 * work takes. */
void tp_add_requests_gpu_work(tp_step *step);

/* ---- What steps are inferred from ---- */

tp_step_event tp_steps_begin_call(tp_steps *steps, int32_t thread, const tp_model_call *call);
tp_step_event tp_steps_end_call(tp_steps *steps, int32_t thread, int64_t now,
                                const tp_model_call *call, bool returned);
tp_step_event tp_steps_begin_batch(tp_steps *steps, int32_t thread, int64_t now, uint64_t loader);
void tp_steps_end_batches(tp_steps *steps, int32_t thread); /* the loader had no more */
tp_step_event tp_steps_begin_backward(tp_steps *steps, int32_t thread, int64_t now);
tp_step_event tp_steps_end_backward(tp_steps *steps, int32_t thread, int64_t now);

/* `parameters` identifies what it updates, and is the same for an optimizer that replaces it. */
tp_step_event tp_steps_optimizer_stepped(tp_steps *steps, int32_t thread, int64_t now,
                                         uint64_t optimizer, uint64_t parameters);

tp_step_event tp_steps_begin_saving(tp_steps *steps, int32_t thread, int64_t now);
tp_step_event tp_steps_add_pause(tp_steps *steps, int32_t thread, tp_pause pause, int64_t start,
                                 int64_t end);

/* ---- For a recording ---- */

/* The loop that a thread works for. */
int tp_steps_loop_of(tp_steps *steps, int32_t thread);
void tp_steps_add_gpu(tp_steps *steps, int loop, int64_t launch_time, tp_interval work);

/* Notes that the event's step is recorded, with the bytes in use, and returns it. */
tp_step tp_steps_annotate(tp_steps *steps, const tp_step_event *event, int64_t recording,
                          int64_t cpu_bytes, int64_t gpu_bytes);

/* Takes the lock, which the caller gives back. Null if the step is not listed. */
tp_step *tp_steps_take(tp_steps *steps, int kind, int64_t number);

/* ---- Reading ---- */

/* The step that tp_steps_finish_loop would add, if any. */
bool tp_steps_peek(tp_steps *steps, int loop, tp_step *step);

/* The lengths of the newest steps of a kind, oldest first. Returns how many there are. */
size_t tp_steps_lengths(tp_steps *steps, int id, size_t most, int64_t *lengths);

/* The listed steps, and those that have all but ended, for the caller to free. With a `recording`,
 * only its own. Null without memory. */
tp_step *tp_steps_copy(tp_steps *steps, int64_t recording, size_t *count);

typedef struct {
    tp_kind_totals kinds[TP_MAX_STEP_KINDS];
    int64_t startup_ns, idle_ns;
    int64_t paused_ns[TP_PAUSE_COUNT];
} tp_run_totals;

/* With `now` 0 it has stopped. */
void tp_steps_totals(tp_steps *steps, int64_t now, tp_run_totals *totals);

#endif

/* The newest steps of one recording. It does not lock. */
#ifndef TP_CORE_STEPS_H
#define TP_CORE_STEPS_H

#include "core/base.h"

enum { TP_MAX_STEPS = 1 << 14 };

/* What holds a program up now and then. */
typedef enum { TP_PAUSE_COLLECTING, TP_PAUSE_COMPILING, TP_PAUSE_COUNT } tp_pause;

typedef struct {
    int64_t start;
    int64_t end;
    int64_t gpu_ns;
    int64_t cpu_bytes; /* alive at its end */
    int64_t gpu_bytes; /* on the fullest GPU */
    int64_t paused_ns[TP_PAUSE_COUNT];
} tp_step;

typedef struct tp_steps {
    tp_step *ring;
    int64_t finished;
    tp_step open;
    int64_t start;
    int64_t gpu_ns; /* of all the steps, the open one too */
    int64_t paused_ns[TP_PAUSE_COUNT];
    struct tp_steps *next;
} tp_steps;

bool tp_steps_init(tp_steps *steps, int64_t now);
void tp_steps_destroy(tp_steps *steps);
void tp_steps_finish(tp_steps *steps, int64_t now, int64_t cpu_bytes, int64_t gpu_bytes);

/* Takes back the last boundary, of which there must be one. */
void tp_steps_reopen(tp_steps *steps);

/* Forgets every boundary: all so far is the open step. */
void tp_steps_rewind(tp_steps *steps);
void tp_steps_add_gpu(tp_steps *steps, int64_t launch_time, int64_t gpu_ns);
void tp_steps_add_pause(tp_steps *steps, tp_pause pause, int64_t start, int64_t end);

static inline int64_t tp_steps_first_kept(const tp_steps *steps) {
    return tp_max(0, steps->finished - TP_MAX_STEPS);
}

static inline tp_step *tp_steps_at(const tp_steps *steps, int64_t index) {
    return &steps->ring[index % TP_MAX_STEPS];
}

#endif

/* Converts CUPTI's timestamps to the engine's clock.
 *
 * They are nanoseconds until torch.profiler has run, and processor ticks ever after. Registering
 * a clock of our own cannot be undone and misdates records, so both rate and offset are measured.
 */
#ifndef TP_CUDA_CLOCK_H
#define TP_CUDA_CLOCK_H

#include "core/base.h"
#include "cuda/libraries.h"

typedef struct {
    uint64_t theirs;
    int64_t ours;
} tp_clock_pair;

typedef struct {
    int64_t (*now)(void);
    tp_clock_pair first, anchor;
    int64_t latest; /* our time at the last refit */
    double rate;    /* our nanoseconds per tick of theirs */
    bool rate_settled;
} tp_cupti_clock;

bool tp_cupti_clock_start(tp_cupti_clock *clock, int64_t (*now)(void), tp_problem *problem);
void tp_cupti_clock_refit(tp_cupti_clock *clock);

/* False for a time that cannot be: zero, or far outside the run. */
bool tp_cupti_clock_convert(const tp_cupti_clock *clock, uint64_t theirs, int64_t *ours);

#endif

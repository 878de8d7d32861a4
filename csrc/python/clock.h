/* The live engine's clock: nanoseconds, in step with CLOCK_MONOTONIC to a few parts per million. */
#ifndef TP_PYTHON_CLOCK_H
#define TP_PYTHON_CLOCK_H

#include "core/base.h"

typedef struct {
    _Atomic uint64_t scale; /* nanoseconds per tick, times 2^32; 0 where ticks are not used */
    uint64_t ticks;
    int64_t time;
} tp_tick_rate;

extern tp_tick_rate tp_ticks;

int64_t tp_system_time(void);

/* Once when the extension loads, and again before the first event: the rate is measured between. */
void tp_calibrate_clock(void);

/* The processor's counter costs half as much as the system call's shortcut, and stalls less. */
static inline int64_t tp_now(void) {
#ifdef __x86_64__
    uint64_t scale = TP_ACQUIRE(&tp_ticks.scale);
    if (TP_LIKELY(scale)) {
        __extension__ __int128 ticks = (int64_t)(__builtin_ia32_rdtsc() - tp_ticks.ticks);
        return tp_ticks.time + (int64_t)((ticks * (int64_t)scale) >> 32);
    }
#endif
    return tp_system_time();
}

#endif

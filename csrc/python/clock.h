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
TP_HOT bool tp_has_ticks(void) { return TP_ACQUIRE(&tp_ticks.scale) != 0; }

TP_HOT int64_t tp_now_by_ticks(void) {
#ifdef __x86_64__
    __extension__ __int128 ticks = (int64_t)(__builtin_ia32_rdtsc() - tp_ticks.ticks);
    return tp_ticks.time + (int64_t)((ticks * (int64_t)TP_LOAD(&tp_ticks.scale)) >> 32);
#else
    return tp_system_time();
#endif
}

static inline int64_t tp_now(void) {
    return TP_LIKELY(tp_has_ticks()) ? tp_now_by_ticks() : tp_system_time();
}

#endif

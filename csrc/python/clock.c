#include "python/clock.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

tp_tick_rate tp_ticks;

TP_APART int64_t tp_system_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return ((int64_t)time.tv_sec * 1000000000) + time.tv_nsec;
}

#ifdef __x86_64__

enum { SHORTEST_BASELINE_NS = 10000000 };

/* The kernel offers the counter only if it runs at one rate, and in step on every core. */
static bool kernel_trusts_ticks(void) {
    char sources[256] = "";
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/available_clocksource", "re");
    bool trusted = file && fgets(sources, sizeof sources, file) && strstr(sources, "tsc ");
    if (file) {
        fclose(file);
    }
    return trusted;
}

/* The tightest of a few readings, since the thread may be interrupted within one. */
static void read_both(uint64_t *ticks, int64_t *time) {
    int64_t tightest = INT64_MAX;
    for (int attempt = 0; attempt < 8; attempt++) {
        int64_t before = tp_system_time();
        uint64_t reading = __builtin_ia32_rdtsc();
        int64_t width = tp_system_time() - before;
        if (width < tightest) {
            tightest = width;
            *ticks = reading;
            *time = before + (width / 2);
        }
    }
}

void tp_calibrate_clock(void) {
    static uint64_t first_ticks;
    static int64_t first_time;
    static bool settled;
    if (!first_time) {
        read_both(&first_ticks, &first_time);
        settled = !kernel_trusts_ticks();
    } else if (!settled) {
        int64_t wait = first_time + SHORTEST_BASELINE_NS - tp_system_time();
        nanosleep(&(struct timespec){.tv_nsec = tp_max(0, wait)}, NULL);
        read_both(&tp_ticks.ticks, &tp_ticks.time);
        double rate = (double)(tp_ticks.time - first_time) / (double)(tp_ticks.ticks - first_ticks);
        TP_PUBLISH(&tp_ticks.scale, (uint64_t)(rate * 0x1p32));
        settled = true;
    }
}

#else

void tp_calibrate_clock(void) {}

#endif

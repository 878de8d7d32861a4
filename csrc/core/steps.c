#include "core/steps.h"

#include <stdlib.h>
#include <string.h>

bool tp_steps_init(tp_steps *steps, int64_t now) {
    *steps = (tp_steps){
        .ring = malloc(TP_MAX_STEPS * sizeof(tp_step)), .open = {.start = now}, .start = now};
    return steps->ring != NULL;
}

void tp_steps_destroy(tp_steps *steps) { free(steps->ring); }

void tp_steps_finish(tp_steps *steps, int64_t now, int64_t cpu_bytes, int64_t gpu_bytes) {
    steps->open.end = tp_max(now, steps->open.start);
    steps->open.cpu_bytes = cpu_bytes;
    steps->open.gpu_bytes = gpu_bytes;
    *tp_steps_at(steps, steps->finished++) = steps->open;
    steps->open = (tp_step){.start = steps->open.end};
}

void tp_steps_reopen(tp_steps *steps) {
    const tp_step *last = tp_steps_at(steps, --steps->finished);
    steps->open.start = last->start;
    steps->open.gpu_ns += last->gpu_ns;
    for (size_t pause = 0; pause < TP_PAUSE_COUNT; pause++) {
        steps->open.paused_ns[pause] += last->paused_ns[pause];
    }
}

void tp_steps_rewind(tp_steps *steps) {
    steps->finished = 0;
    steps->open = (tp_step){.start = steps->start, .gpu_ns = steps->gpu_ns};
    memcpy(steps->open.paused_ns, steps->paused_ns, sizeof steps->paused_ns);
}

void tp_steps_add_pause(tp_steps *steps, tp_pause pause, int64_t start, int64_t end) {
    steps->paused_ns[pause] += tp_max(0, end - tp_max(start, steps->start));
    steps->open.paused_ns[pause] += tp_max(0, end - tp_max(start, steps->open.start));
}

void tp_steps_add_gpu(tp_steps *steps, int64_t launch_time, int64_t gpu_ns) {
    if (launch_time < steps->start) {
        return;
    }
    steps->gpu_ns += gpu_ns;
    if (launch_time >= steps->open.start) {
        steps->open.gpu_ns += gpu_ns;
        return;
    }
    int64_t low = tp_steps_first_kept(steps);
    int64_t high = steps->finished - 1;
    while (low < high) {
        int64_t middle = low + ((high - low) / 2);
        if (tp_steps_at(steps, middle)->end <= launch_time) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    if (launch_time >= tp_steps_at(steps, low)->start) {
        tp_steps_at(steps, low)->gpu_ns += gpu_ns;
    }
}

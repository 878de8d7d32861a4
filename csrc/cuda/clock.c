#include "cuda/clock.h"

#include <math.h>

static const double SECOND = 1e9;
static const double TOLERATED_DRIFT = 2e3; /* moving the anchor for less would only add jitter */
static const double SAME_RATE = 2e-3;

/* The tightest of a few readings, since the thread may be interrupted within one. */
static CUptiResult read_both(int64_t (*now)(void), tp_clock_pair *best) {
    CUptiResult result = CUPTI_SUCCESS;
    int64_t tightest = INT64_MAX;
    for (int attempt = 0; attempt < 4; attempt++) {
        uint64_t theirs = 0;
        int64_t before = now();
        result = tp_cupti.cuptiGetTimestamp(&theirs);
        int64_t width = now() - before;
        if (result == CUPTI_SUCCESS && width < tightest) {
            tightest = width;
            *best = (tp_clock_pair){theirs, before + (width / 2)};
        }
    }
    return tightest < INT64_MAX ? CUPTI_SUCCESS : result;
}

static double since_anchor(const tp_cupti_clock *clock, uint64_t theirs) {
    return (double)(int64_t)(theirs - clock->anchor.theirs) * clock->rate;
}

bool tp_cupti_clock_start(tp_cupti_clock *clock, int64_t (*now)(void), tp_problem *problem) {
    tp_clock_pair pair = {0};
    CUptiResult result = read_both(now, &pair);
    *clock = (tp_cupti_clock){now, pair, pair, pair.ours, 1.0, false};
    return tp_cupti_succeeded(result, "cuptiGetTimestamp", problem);
}

void tp_cupti_clock_refit(tp_cupti_clock *clock) {
    tp_clock_pair pair = {0};
    clock->latest = clock->now();
    if (!tp_cupti_check(read_both(clock->now, &pair), "cuptiGetTimestamp")) {
        return;
    }
    if (!clock->rate_settled && pair.theirs > clock->first.theirs) {
        double elapsed = (double)(pair.ours - clock->first.ours);
        double rate = elapsed / (double)(pair.theirs - clock->first.theirs);
        clock->rate = fabs(rate - 1) < SAME_RATE ? 1 : rate;
        clock->rate_settled = clock->rate == 1 || elapsed > SECOND;
    }
    double drift = since_anchor(clock, pair.theirs) - (double)(pair.ours - clock->anchor.ours);
    if (fabs(drift) > TOLERATED_DRIFT) {
        clock->anchor = pair;
    }
}

bool tp_cupti_clock_convert(const tp_cupti_clock *clock, uint64_t theirs, int64_t *ours) {
    double offset = since_anchor(clock, theirs);
    if (!theirs || offset < (double)(clock->first.ours - clock->anchor.ours) - SECOND ||
        offset > (double)(clock->latest - clock->anchor.ours) + SECOND) {
        return false;
    }
    *ours = clock->anchor.ours + (int64_t)floor(offset);
    return true;
}

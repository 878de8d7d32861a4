/* The union of intervals, against painting them one tick at a time. */
#include "check.h"

enum { TICKS = 3000, BATCH = 12 };

static int by_start(const void *a, const void *b) {
    return (int)(((const tp_interval *)a)->start - ((const tp_interval *)b)->start);
}

static void gains_are_the_newly_painted_ticks(uint64_t seed) {
    tp_busy busy = {0};
    bool painted[TICKS + 100] = {0};
    for (int batch = 0; batch < 20; batch++) {
        tp_interval added[BATCH];
        int64_t gains[BATCH];
        size_t count = (size_t)pick(&seed, BATCH + 1);
        for (size_t i = 0; i < count; i++) {
            added[i].start = pick(&seed, TICKS);
            added[i].end = added[i].start + pick(&seed, pick(&seed, 4) ? 10 : 100);
        }
        qsort(added, count, sizeof *added, by_start);
        CHECK(tp_busy_add(&busy, added, count, gains));
        for (size_t i = 0; i < count; i++) {
            int64_t fresh = 0;
            for (int64_t tick = added[i].start; tick < added[i].end; tick++) {
                fresh += !painted[tick];
                painted[tick] = true;
            }
            CHECK_EQUAL(gains[i], fresh);
        }
    }
    tp_busy_free(&busy);
}

static void an_endless_run_stays_bounded_and_counts_what_comes_too_late(void) {
    enum { RECORDS = 3 * TP_MAX_BUSY_INTERVALS };
    tp_engine *engine = tp_engine_new();
    tp_recording *recording = tp_recording_open(engine, 1, TP_STEP_CALLER);
    tp_gpu_record record = {
        .name = tp_intern(&engine->names, "k"), .device = 1, .kind = TP_KIND_KERNEL};
    for (int64_t i = 0; i <= RECORDS; i++) {
        record.start = i < RECORDS ? 20 + (10 * i) : 5;
        record.end = record.start + 4;
        tp_gpu_add(&engine->gpu, &record, 1);
    }
    tp_part part = read_all(recording, INT64_MAX);
    CHECK_EQUAL(sum_of(engine, &part.table, "k", TP_COLUMN_BUSY_NS), 4 * (RECORDS + 1));
    CHECK_EQUAL(tp_recording_tally(recording, TP_TALLY_LATE_RECORDS), 1);
    CHECK(engine->gpu.busy[1][TP_UNION_ALL].count <= TP_MAX_BUSY_INTERVALS);
    finish(recording, &part);
}

int main(void) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        gains_are_the_newly_painted_ticks(seed);
    }
    an_endless_run_stays_bounded_and_counts_what_comes_too_late();
    return 0;
}

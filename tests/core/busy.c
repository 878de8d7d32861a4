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
    CHECK(engine->gpu.busy[1][TP_UNION_ALL].capacity <= TP_MAX_BUSY_INTERVALS);
    finish(recording, &part);
}

/* Collectives begin only after a while, and then overlap kernels from before the first. */
static void overlap_is_the_ticks_painted_by_both_kinds(uint64_t seed) {
    enum { LENGTH = 400, ROUNDS = 12, AT_ONCE = 3 };
    tp_engine *engine = tp_engine_new();
    tp_recording *recording = tp_recording_open(engine, 1, TP_STEP_CALLER);
    const tp_name *names[] = {tp_intern(&engine->names, "k"), tp_intern(&engine->names, "ncclK")};
    bool painted[2][LENGTH] = {0};
    int64_t quiet_rounds = pick(&seed, ROUNDS);
    for (int round = 0; round < ROUNDS; round++) {
        tp_gpu_record records[AT_ONCE];
        for (size_t i = 0; i < AT_ONCE; i++) {
            int64_t kind = round < quiet_rounds ? 0 : pick(&seed, 2);
            int64_t start = 2 + pick(&seed, LENGTH - 30);
            records[i] = (tp_gpu_record){.start = start,
                                         .end = start + 1 + pick(&seed, 25),
                                         .name = names[kind],
                                         .device = 1,
                                         .kind = TP_KIND_KERNEL};
            memset(&painted[kind][start], true, (size_t)(records[i].end - start));
        }
        tp_gpu_add(&engine->gpu, records, AT_ONCE);
    }
    int64_t both = 0;
    for (size_t tick = 0; tick < LENGTH; tick++) {
        both += painted[0][tick] && painted[1][tick];
    }
    tp_part part = read_all(recording, LENGTH);
    CHECK_EQUAL(sum_of(engine, &part.table, NULL, TP_COLUMN_OVERLAP_NS), both);
    finish(recording, &part);
}

int main(void) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        gains_are_the_newly_painted_ticks(seed);
        overlap_is_the_ticks_painted_by_both_kinds(seed);
    }
    an_endless_run_stays_bounded_and_counts_what_comes_too_late();
    return 0;
}

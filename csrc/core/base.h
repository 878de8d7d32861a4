/* The vocabulary that every part of the core shares. */
#ifndef TP_CORE_BASE_H
#define TP_CORE_BASE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TP_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define TP_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
/* For the few functions of the fast path, and for the rare ones that they must stay clear of. */
#define TP_HOT static inline __attribute__((always_inline))
#define TP_APART __attribute__((noinline))
#define TP_WHOLE __attribute__((flatten)) /* takes in all that it calls, but what is apart */
/* For what every step runs while nothing records. That code is out of the caches each time, and the
 * linker puts it together, on few pages. */
#define TP_EVERY_STEP __attribute__((hot))
/* Between fields that one thread writes often and those that others read, or each write would
 * take the cache line from all of them. Processors fetch lines in pairs. */
#define TP_GAP(name) char name[128]
#define TP_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Kinds and phases are saved in files by number: append, never reorder. */
typedef enum {
    TP_KIND_PROCESS,
    TP_KIND_THREAD,
    TP_KIND_PHASE,
    TP_KIND_REGION,
    TP_KIND_MODULE,
    TP_KIND_OP,
    TP_KIND_MARKER, /* one of torch's own ranges: reads as an operator, is not counted as one */
    TP_KIND_KERNEL,
    TP_KIND_COPY,
    TP_KIND_MEMSET,
    TP_KIND_MEMORY,
    TP_KIND_LAUNCH,     /* this and those below are in the timeline only */
    TP_KIND_ALLOCATION, /* or a free; the memory event that it caused comes next in its lane */
    TP_KIND_ARROW,      /* to the start of a backward node, from the call that made the node */
    TP_KIND_SYNC,       /* a CUDA event is recorded, or a stream or the host waits for something */
} tp_kind;

static inline bool tp_is_gpu_kind(int64_t kind) {
    return kind == TP_KIND_KERNEL || kind == TP_KIND_COPY || kind == TP_KIND_MEMSET;
}

typedef enum {
    TP_PHASE_OTHER,
    TP_PHASE_DATA,
    TP_PHASE_FORWARD,
    TP_PHASE_BACKWARD,
    TP_PHASE_RECOMPUTE,
    TP_PHASE_OPTIMIZER,
    TP_PHASE_COMPILE,
    TP_PHASE_COUNT
} tp_phase;

/* Device 0 is the CPU and device n + 1 is GPU n. */
enum { TP_CPU = 0, TP_MAX_DEVICES = 65 };

/* What the engine counts about its own work, above all what it could not record. */
#define TP_TALLIES(X)                                                                              \
    X(LAUNCHES, "launches")                                                                        \
    X(DROPPED_RECORDS, "dropped_records")                                                          \
    X(BAD_TIME_RECORDS, "bad_time_records")                                                        \
    X(UNMATCHED_RECORDS, "unmatched_records")                                                      \
    X(UNCAPTURED_RECORDS, "uncaptured_records")                                                    \
    X(LATE_RECORDS, "late_records")                                                                \
    X(CAPPED_NODES, "capped_nodes")                                                                \
    X(CAPPED_SHAPES, "capped_shapes")                                                              \
    X(SHAPES_WITHOUT_ROOM, "shapes_without_room")                                                  \
    X(SHAPES_WITHOUT_NAME, "shapes_without_name")                                                  \
    X(THREADS_WITHOUT_ROOM, "threads_without_room")                                                \
    X(LINES_WITHOUT_ROOM, "lines_without_room")                                                    \
    X(CAPPED_NAMES, "capped_names")                                                                \
    X(CAPPED_DEPTH, "capped_depth")                                                                \
    X(CAPPED_THREADS, "capped_threads")                                                            \
    X(UNTRACKED_BLOCKS, "untracked_blocks")                                                        \
    X(UNOWNED_BACKWARD, "unowned_backward")                                                        \
    X(DROPPED_EVENTS, "dropped_events")                                                            \
    X(MIXED_STEPS, "mixed_steps")                                                                  \
    X(FAILED_ALLOCATIONS, "failed_allocations")

#define TP_TALLY_ENUMERATOR(id, text) TP_TALLY_##id,
typedef enum { TP_TALLIES(TP_TALLY_ENUMERATOR) TP_TALLY_COUNT } tp_tally;

typedef struct {
    _Atomic int64_t counts[TP_TALLY_COUNT];
} tp_tallies;

static inline void tp_tally_add(tp_tallies *tallies, tp_tally tally, int64_t count) {
    atomic_fetch_add_explicit(&tallies->counts[tally], count, memory_order_relaxed);
}

#define TP_LOAD(place) atomic_load_explicit(place, memory_order_relaxed)
#define TP_STORE(place, value) atomic_store_explicit(place, value, memory_order_relaxed)
#define TP_ACQUIRE(place) atomic_load_explicit(place, memory_order_acquire)
#define TP_PUBLISH(place, value) atomic_store_explicit(place, value, memory_order_release)

/* Adds to a counter that has one writer, which needs no locked instruction. */
static inline void tp_bump(_Atomic int64_t *counter, int64_t amount) {
    TP_STORE(counter, (int64_t)((uint64_t)TP_LOAD(counter) + (uint64_t)amount));
}

/* An H100 overflows 64 bits of FLOPs in three hours. Such totals are kept as two sums, of each
 * amount's low bits and of the rest, which add and subtract with no carry. */
enum { TP_LOW_BITS = 20 };

static inline int64_t tp_low_part(uint64_t amount) {
    return (int64_t)(amount & ((UINT64_C(1) << TP_LOW_BITS) - 1));
}

static inline int64_t tp_high_part(uint64_t amount) { return (int64_t)(amount >> TP_LOW_BITS); }

/* Folds one more word into a hash. Tables compare such hashes, not the keys behind them: with
 * the 2^19 entries that the caps allow, two collide in about one of 10^8 runs. */
static inline uint64_t tp_mix(uint64_t hash, uint64_t word) {
    __extension__ unsigned __int128 product =
        (unsigned __int128)((hash ^ word) + UINT64_C(0xD6E8FEB86659FD93)) *
        UINT64_C(0x9E3779B97F4A7C15);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t tp_pair(uint32_t high, uint32_t low) { return ((uint64_t)high << 32) | low; }

static inline int64_t tp_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tp_max(int64_t a, int64_t b) { return a > b ? a : b; }

#endif

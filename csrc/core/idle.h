/* The times that a GPU had nothing to run, each with one cause. */
#ifndef TP_CORE_IDLE_H
#define TP_CORE_IDLE_H

#include "core/stalls.h"

/* Where several apply, the first wins. */
#define TP_CAUSES(X)                                                                               \
    X(COMPILATION, "compilation")                                                                  \
    X(COLLECTION, "garbage collection")                                                            \
    X(DATA, "data loading")                                                                        \
    X(ALLOCATION, "allocation")                                                                    \
    X(SYNCHRONISATION, "synchronisation")                                                          \
    X(LAUNCH, "launch overhead")                                                                   \
    X(UNEXPLAINED, "unexplained")

#define TP_CAUSE_ENUMERATOR(id, text) TP_CAUSE_##id,
typedef enum { TP_CAUSES(TP_CAUSE_ENUMERATOR) } tp_cause;

typedef struct {
    int64_t start, end;
    int64_t cause;
    int64_t device;
    int64_t event;  /* the index of the one to blame, or -1 */
    int64_t queued; /* 1 if the next work was launched already, so that the host was not late */
} tp_gap;

typedef struct {
    tp_gap *gaps; /* in order; the caller frees them, also after a failure */
    size_t count, capacity;
} tp_gaps;

/* `stalls` has a tp_stall for each event. False without memory. */
bool tp_find_gaps(const tp_event *events, const uint8_t *stalls, size_t count, int device,
                  tp_interval window, tp_gaps *gaps);

#endif

/* The union of the intervals in which one device ran something, whatever order they come in. */
#ifndef TP_CORE_BUSY_H
#define TP_CORE_BUSY_H

#include "core/base.h"

enum { TP_MAX_BUSY_INTERVALS = 1 << 16 };

typedef struct {
    int64_t start;
    int64_t end;
} tp_interval;

/* Zeroed memory is an empty union. Only the newest intervals are kept. */
typedef struct {
    tp_interval *intervals; /* apart from each other, in order */
    size_t count;
    size_t capacity;
    bool forgetful;
    int64_t horizon; /* if forgetful: what starts before this may overlap something forgotten */
} tp_busy;

/* Adds intervals that are sorted by start, at most half of the cap, and writes how much longer each
 * made the union. */
bool tp_busy_add(tp_busy *busy, const tp_interval *added, size_t count, int64_t *gains);
bool tp_busy_copy(tp_busy *copy, const tp_busy *busy);
void tp_busy_free(tp_busy *busy);

#endif

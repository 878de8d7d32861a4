/* How the events of a timeline nest. */
#ifndef TP_CORE_CALLERS_H
#define TP_CORE_CALLERS_H

#include "core/timeline.h"

/* Writes for each event the index of the call that it ran in, or of the launch that it comes
 * from; -1 without one. False without memory. */
bool tp_find_callers(const tp_event *events, size_t count, int64_t *callers);

#endif

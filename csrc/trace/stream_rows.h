/* A kernel may begin before the one ahead of it on its stream has ended, and Perfetto drops an
 * event that crosses another on its row. So a stream gets as many rows as it needs. */
#ifndef TP_TRACE_STREAM_ROWS_H
#define TP_TRACE_STREAM_ROWS_H

#include "core/containers.h"
#include "core/timeline.h"

/* Sets the flags of GPU work to its row, from 0. `rows` remembers what the rows hold from call to
 * call, and is zeroed at first. False without memory. */
bool tp_assign_stream_rows(tp_map *rows, tp_event *events, size_t count);
void tp_free_stream_rows(tp_map *rows);

#endif

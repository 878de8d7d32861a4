/* Defers a tracker's work on short steps that repeat, and does it for many of them at once.
 *
 * The rules that find steps are little code, but the program's own pushes it out of the caches
 * between any two hooks. So while each step shows what the ones before it did, in the same order,
 * the hooks only log that. The same rules then run over the log, with the same result. All of this
 * needs the GIL, and keeps it. */
#ifndef TP_PYTHON_DEFERRED_H
#define TP_PYTHON_DEFERRED_H

#include "python/steps.h"

/* Null without memory. free() frees it. */
tp_deferred *tp_deferred_new(void);

/* Logs the observation if that can wait: nothing records, and the policy is not due. */
bool tp_defer(tp_tracker *tracker, const tp_observation *seen);

/* Of each observation that was not deferred, with what the rules made of it. */
void tp_learn_order(tp_tracker *tracker, const tp_observation *seen, const tp_step_event *event);

/* The tracker's steps, up to date. Whatever reads or changes them gets them here. */
tp_steps *tp_caught_up(tp_tracker *tracker);

/* The same for a change that no observation makes, after which steps may not repeat. */
tp_steps *tp_stop_deferring(tp_tracker *tracker);

#endif

/* What the step tracker's files share. The caller has the tracker's lock. */
#ifndef TP_CORE_STEPS_INTERNAL_H
#define TP_CORE_STEPS_INTERNAL_H

#include "core/steps.h"

static inline uint64_t tp_kind_bit(int kind) { return UINT64_C(1) << kind; }

static inline int64_t tp_step_length(const tp_step *step) { return step->end - step->start; }

static inline int64_t tp_first_listed(const tp_step_kind *kind) {
    return tp_max(0, kind->totals.steps - kind->capacity);
}

/* Null if it has left the list, or there was no memory for one. */
static inline tp_step *tp_listed_step(const tp_step_kind *kind, int64_t number) {
    bool listed = kind->ring && number >= tp_first_listed(kind) && number < kind->totals.steps;
    return listed ? &kind->ring[number % kind->capacity] : NULL;
}

void tp_loop_reset(tp_loop *loop, int32_t thread, int64_t last_end);
void tp_loop_set_start(tp_loop *loop, int64_t now);
void tp_loop_set_end(tp_loop *loop, int64_t now);
int tp_find_loop(const tp_steps *steps, int32_t thread); /* or -1 */

/* These two take the lock and give it back. */
tp_loop *tp_enter_loop(tp_steps *steps, int32_t thread, int64_t now, tp_step_event *event);
tp_step_event tp_leave_loop(tp_steps *steps, const tp_step_event *event);

/* The kind of the open step, if no decoding follows it. */
int tp_infer_kind(const tp_steps *steps, const tp_loop *loop);

/* In generation, the positions up to the open step's last, with the prompt; else -1. */
int64_t tp_context_of(const tp_loop *loop, int kind);

/* The open step as it would be listed, if it closed now as that kind. */
tp_step tp_completed_step(tp_steps *steps, const tp_loop *loop, int kind, int64_t now);

/* `claimed_ns` is the part of its time that no other step has. */
void tp_add_to_totals(tp_kind_totals *totals, const tp_step *step, int64_t claimed_ns);

/* The open step, which has its end, becomes the loop's last. */
void tp_close_step(tp_steps *steps, tp_loop *loop, int kind, int64_t now, tp_step_event *event);

/* The same, and the tracker learns from it. */
void tp_close_as(tp_steps *steps, tp_loop *loop, int kind, int64_t now, tp_step_event *event);

/* The loop's last step, which was one of training, takes in the open one. */
void tp_extend_step(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event);

/* The open step takes in all the steps of those kinds since the start. */
void tp_discard_steps(tp_steps *steps, tp_loop *loop, uint64_t kinds, tp_step_event *event);

/* Adds what the open training step has done to the totals, and leaves it to an optimizer to count
 * the step. */
void tp_interrupt_step(tp_steps *steps, tp_loop *loop, int64_t now, tp_step_event *event);

/* Of the gap after the loop's last step, the time in which its thread did not run. */
int64_t tp_idle_since_last_step(const tp_steps *steps, const tp_loop *loop, tp_interval gap);

/* The same, since the last step or request of all, if the program may be idle between them. */
int64_t tp_idle_at_end(tp_steps *steps, int64_t now);

/* Adds a step that belongs to no loop, and gives it its index. */
tp_step_event tp_add_whole_step(tp_steps *steps, tp_step *step);

#endif

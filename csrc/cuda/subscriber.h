/* CUPTI's one subscriber slot, and finalizing CUPTI, which only its holder may do.
 *
 * CUPTI's contract for cuptiFinalize beside other threads: call it from the exit callback of a
 * driver call, have each thread that reaches such a callback meanwhile call it too, and do not
 * attach again until all are through. It may also wait for the GPU while it blocks launches, so it
 * is called only right after the GPUs were seen idle.
 *
 * Even so, CUPTI frees what its callbacks use without a lock and without waiting for them: the
 * subscriber in cuptiUnsubscribe, and everything in cuptiFinalize. A thread that is inside then
 * crashes, or corrupts the heap, and no time is long enough for one that waits for a core. So
 * both come only after every other thread has been seen blocked, or running on without a callback:
 * the first with callbacks switched off, the second while no call of the driver is in progress. */
#ifndef TP_CUDA_SUBSCRIBER_H
#define TP_CUDA_SUBSCRIBER_H

#include "core/base.h"
#include "cuda/libraries.h"

typedef enum {
    TP_SLOT_FAILED,
    TP_SLOT_NEW_SUBSCRIPTION,
    TP_SLOT_STILL_OURS,
    TP_SLOT_TAKEN, /* by another tool */
} tp_subscription;

/* Cancels a finalize that has not begun. */
tp_subscription tp_subscribe(CUpti_CallbackFunc callback, tp_problem *problem);
bool tp_enable_callback(CUpti_CallbackDomain domain, uint32_t id, tp_problem *problem);

/* Begins to watch for calls of the driver, so it comes well before any of the following. */
void tp_begin_leaving(void);

/* If CUPTI refuses, or a thread may still be in a callback, the slot is kept for the next attach,
 * unless CUPTI has `stopped_itself`. */
void tp_unsubscribe(bool stopped_itself);

/* These two finalize on a thread of ours. During the first, which returns within a fraction of a
 * second, the caller holds the other threads back if it can. The second waits a limited time, and
 * returns null or why CUPTI is still loaded. */
void tp_begin_finalize(void);
const char *tp_end_finalize(void);

/* For a caller that may not wait for the GPU: finalizes at the end of the program's next launch
 * outside a graph capture. */
void tp_finalize_later(void);

/* As tp_begin_device_wait. That later finalize makes a wait of its own, and this comes after it. */
bool tp_begin_device_wait_in_turn(void);

extern _Atomic bool tp_is_leaving;
extern _Atomic int tp_calls_in_progress; /* of the driver, which the callback counts */

/* For both callbacks of every driver call, while `tp_is_leaving`. */
void tp_continue_leaving(bool is_exit, bool is_launch_outside_capture);

/* In a forked child, where a call of CUPTI could hang. */
void tp_forget_subscription(void);

#endif

/* CUPTI's one subscriber slot, and finalizing CUPTI, which only its holder may do.
 *
 * CUPTI's contract for cuptiFinalize beside other threads: call it from the exit callback of a
 * driver call, have each thread that reaches such a callback meanwhile call it too, and do not
 * attach again until all are through. It may also wait for the GPU while it blocks launches, so it
 * is called only right after the GPUs were seen idle.
 *
 * Even so, a thread that launches meanwhile can crash. So it is called only once the other threads
 * have left the driver alone for a while, and otherwise not at all. */
#ifndef TP_CUDA_SUBSCRIBER_H
#define TP_CUDA_SUBSCRIBER_H

#include "core/base.h"
#include "cuda/libraries.h"

typedef enum {
    TP_SLOT_FAILED,
    TP_SLOT_NEW_SUBSCRIPTION,
    TP_SLOT_STILL_OURS, /* with its callbacks enabled */
    TP_SLOT_TAKEN,      /* by another tool */
} tp_subscription;

/* Cancels a finalize that has not begun. */
tp_subscription tp_subscribe(CUpti_CallbackFunc callback, tp_problem *problem);
bool tp_enable_callback(CUpti_CallbackDomain domain, uint32_t id, tp_problem *problem);

/* If CUPTI refuses, the slot is kept for the next attach, unless CUPTI has `stopped_itself`. */
void tp_unsubscribe(bool stopped_itself);

/* These three, in order, finalize on a thread of ours. The first begins to watch the other threads,
 * so it comes early. During the second, which returns within a fraction of a second, the caller
 * holds them back if it can. The last waits a limited time, and returns null or why CUPTI is still
 * loaded. */
void tp_prepare_finalize(void);
void tp_begin_finalize(void);
const char *tp_end_finalize(void);

/* For a caller that may not wait for the GPU: finalizes at the end of the program's next launch
 * outside a graph capture. */
void tp_finalize_later(void);

extern _Atomic bool tp_finalize_wanted;

/* For both callbacks of every driver call, while `tp_finalize_wanted`. */
void tp_continue_finalize(bool is_exit, bool is_launch_outside_capture);

/* In a forked child, where a call of CUPTI could hang. */
void tp_forget_subscription(void);

#endif

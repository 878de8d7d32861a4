#include "cuda/subscriber.h"

#include "core/threads.h"
#include "cuda/devices.h"
#include "cuda/other_threads.h"

#include <sched.h>

static const int64_t FINALIZE_LIMIT_NS = 5000000000;
static const int64_t LAUNCH_DELAY_LIMIT_NS = 1000000000;
static const char FAILED[] = "cuptiFinalize failed";

enum {
    /* A thread that runs for this long without a callback is not on its way into or out of one. */
    RUN_NS = 500000,
    RUN_LIMIT_NS = 200000000,
    /* A thread that has just called the driver may only be pausing, so it is watched this long. */
    QUIET_NS = 20000000,
    MOST_QUIET_WAITS = 8,
    HOLD_LIMIT_NS = 300000000,
};

_Atomic bool tp_is_leaving;
_Atomic int tp_calls_in_progress;

static struct {
    pthread_mutex_t lock; /* held while finalizing; a callback only tries it */
    CUpti_SubscriberHandle handle;
    _Atomic bool finalize_wanted;
    _Atomic bool at_next_launch; /* or else at the end of our own wait for the GPU */
    _Atomic bool finalizing;
    _Atomic int joiners;            /* other threads that are in cuptiFinalize, or about to be */
    const char *_Atomic why_loaded; /* null once CUPTI is finalized */
    _Atomic pthread_t leaver;
    _Atomic int64_t calls; /* of the driver by the program's other threads, while leaving */
    bool is_waiting;       /* for the GPUs, on the thread that will finalize */
} slot = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* False if a finalize is stuck. */
static bool take_lock(void) {
    struct timespec deadline = tp_deadline_in(FINALIZE_LIMIT_NS);
    return pthread_mutex_timedlock(&slot.lock, &deadline) == 0;
}

static void unsubscribe(void) {
    static const CUpti_CallbackDomain domains[] = {CUPTI_CB_DOMAIN_DRIVER_API,
                                                   CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CB_DOMAIN_STATE};
    slot.finalize_wanted = false;
    if (slot.handle) {
        for (size_t i = 0; i < TP_COUNT_OF(domains); i++) {
            tp_cupti.cuptiEnableDomain(0, slot.handle, domains[i]);
        }
        if (tp_await_other_threads(RUN_NS, RUN_LIMIT_NS) &&
            tp_cupti.cuptiUnsubscribe(slot.handle) == CUPTI_SUCCESS) {
            slot.handle = NULL;
        }
    }
    tp_is_leaving = false;
}

tp_subscription tp_subscribe(CUpti_CallbackFunc callback, tp_problem *problem) {
    if (!take_lock()) {
        tp_set_problem(problem, "the last cuptiFinalize has not returned");
        return TP_SLOT_FAILED;
    }
    tp_is_leaving = slot.finalize_wanted = false;
    tp_subscription subscription = TP_SLOT_STILL_OURS;
    if (!slot.handle) {
        if (slot.at_next_launch) { /* that launch's thread may not be out of its callback yet */
            tp_await_other_threads(RUN_NS, RUN_LIMIT_NS);
        }
        CUpti_SubscriberHandle handle = NULL;
        CUptiResult result = tp_cupti.cuptiSubscribe(&handle, callback, NULL);
        if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
            subscription = TP_SLOT_TAKEN;
        } else if (tp_cupti_succeeded(result, "cuptiSubscribe", problem)) {
            subscription = TP_SLOT_NEW_SUBSCRIPTION;
            slot.handle = handle;
        } else {
            subscription = TP_SLOT_FAILED;
        }
    }
    pthread_mutex_unlock(&slot.lock);
    return subscription;
}

bool tp_enable_callback(CUpti_CallbackDomain domain, uint32_t id, tp_problem *problem) {
    return tp_cupti_succeeded(tp_cupti.cuptiEnableCallback(1, slot.handle, domain, id),
                              "cuptiEnableCallback", problem);
}

void tp_begin_leaving(void) {
    slot.leaver = pthread_self();
    slot.calls = 0;
    tp_is_leaving = slot.handle != NULL;
}

void tp_unsubscribe(bool stopped_itself) {
    if (take_lock()) {
        if (stopped_itself && slot.handle) { /* it has no callbacks left to switch off */
            tp_cupti.cuptiUnsubscribe(slot.handle);
            slot.handle = NULL;
        }
        unsubscribe();
        pthread_mutex_unlock(&slot.lock);
    }
}

/* Null once no other thread is in the driver or has lately been, or else why it gave up. */
static const char *await_quiet(void) {
    for (int waits = 0; waits < MOST_QUIET_WAITS; waits++) {
        int64_t calls = slot.calls;
        if (calls || tp_calls_in_progress) {
            nanosleep(&(struct timespec){.tv_nsec = QUIET_NS}, NULL);
        }
        if (!tp_await_other_threads(RUN_NS, RUN_LIMIT_NS)) {
            return "another thread was waiting for a core";
        }
        if (calls == slot.calls && !tp_calls_in_progress) {
            return NULL;
        }
    }
    return "another thread kept calling CUDA";
}

/* In an exit callback, with the lock. */
static void finalize(void) {
    /* So that threads in calls that we do not record, such as NCCL's watchdog, come here too. */
    tp_cupti.cuptiEnableDomain(1, slot.handle, CUPTI_CB_DOMAIN_DRIVER_API);
    const char *why_loaded = await_quiet();
    if (!why_loaded) {
        slot.finalizing = true;
        if (tp_cupti.cuptiFinalize() == CUPTI_SUCCESS) {
            slot.handle = NULL;
        } else {
            why_loaded = FAILED;
        }
        slot.finalizing = false;
        while (slot.joiners) {
            sched_yield();
        }
    }
    slot.why_loaded = why_loaded;
    unsubscribe();
}

void tp_continue_leaving(bool is_exit, bool is_launch_outside_capture) {
    /* Until a finalize is wanted, that thread's calls are those of our own flush. */
    bool is_leaver = !slot.finalize_wanted && pthread_equal(slot.leaver, pthread_self());
    slot.calls += !is_leaver && !tp_is_synchronizing();
    if (!is_exit || !slot.finalize_wanted) {
        return;
    }
    slot.joiners++;
    bool joins = slot.finalizing;
    if (joins) {
        tp_cupti.cuptiFinalize();
    }
    slot.joiners--;
    bool leads = slot.at_next_launch ? is_launch_outside_capture : tp_is_synchronizing();
    if (joins || !leads || pthread_mutex_trylock(&slot.lock) != 0) {
        return;
    }
    if (slot.finalize_wanted) {
        if (slot.at_next_launch) { /* those so far may be this thread's */
            slot.calls = 0;
        }
        bool idle =
            !slot.at_next_launch ||
            (tp_begin_device_wait() && tp_await_devices(LAUNCH_DELAY_LIMIT_NS) == TP_WAIT_DONE);
        if (idle) {
            finalize();
        } else {
            unsubscribe();
        }
    }
    pthread_mutex_unlock(&slot.lock);
}

void tp_begin_finalize(void) {
    slot.at_next_launch = false;
    slot.why_loaded = FAILED;
    slot.finalize_wanted = true;
    slot.is_waiting = tp_begin_device_wait();
    if (slot.is_waiting && tp_await_devices(HOLD_LIMIT_NS) == TP_WAIT_PENDING) {
        slot.calls++; /* the threads that the caller now lets go must be watched anew */
        if (slot.finalizing) {
            tp_await_devices(HOLD_LIMIT_NS);
        }
    }
}

const char *tp_end_finalize(void) {
    if (!slot.is_waiting || tp_await_devices(FINALIZE_LIMIT_NS) == TP_WAIT_PENDING) {
        if (!slot.finalizing) {
            tp_unsubscribe(false);
        }
        return "the GPU was still busy";
    }
    tp_unsubscribe(false);
    return slot.why_loaded;
}

void tp_finalize_later(void) {
    slot.at_next_launch = true;
    slot.finalize_wanted = slot.handle != NULL;
}

bool tp_begin_device_wait_in_turn(void) {
    bool has_lock = tp_is_leaving && slot.at_next_launch && take_lock();
    bool began = tp_begin_device_wait();
    if (has_lock) {
        pthread_mutex_unlock(&slot.lock);
    }
    return began;
}

void tp_forget_subscription(void) {
    slot.handle = NULL;
    slot.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    tp_is_leaving = slot.finalize_wanted = false;
}

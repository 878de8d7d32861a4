/* A lock for the hot paths, where it is held briefly and seldom fought over: taking it is one
 * locked instruction, and giving it back none. Zeroed memory is a free one. */
#ifndef TP_CORE_LOCK_H
#define TP_CORE_LOCK_H

#include "core/base.h"

#include <time.h>

typedef struct {
    _Atomic bool held;
} tp_lock;

TP_APART __attribute__((unused)) static void tp_lock_await(tp_lock *lock) {
    enum { SPINS = 4096 };
    do {
        for (int spin = 0; TP_LOAD(&lock->held); spin++) {
            if (spin == SPINS) { /* the holder may be waiting for this core */
                nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
                spin = 0;
            }
        }
    } while (atomic_exchange_explicit(&lock->held, true, memory_order_acquire));
}

TP_HOT bool tp_lock_try(tp_lock *lock) {
    return !atomic_exchange_explicit(&lock->held, true, memory_order_acquire);
}

TP_HOT void tp_lock_take(tp_lock *lock) {
    if (TP_UNLIKELY(!tp_lock_try(lock))) {
        tp_lock_await(lock);
    }
}

static inline void tp_lock_give(tp_lock *lock) { TP_PUBLISH(&lock->held, false); }

#endif

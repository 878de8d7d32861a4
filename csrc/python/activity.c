#include "python/steps.h"

#include "python/tasks.h"

#include <sys/syscall.h>
#include <unistd.h>

enum { BUCKETS = 256 };

/* An idle one may be given to another greenlet. None is ever freed, since callers keep pointers. */
typedef struct stack_activity {
    tp_thread_activity activity;
    uintptr_t stack;
    struct stack_activity *next;
} stack_activity;

static _Thread_local int32_t own_id;
static _Thread_local stack_activity own;
static stack_activity *others[BUCKETS]; /* of greenlets that found their thread's in use */

static bool is_idle(const tp_thread_activity *activity) {
    return !activity->model_calls && !activity->batches && !activity->backward_passes &&
           !activity->compiles && !activity->optimizer_steps;
}

TP_APART static stack_activity *find_activity(uintptr_t stack) {
    stack_activity **bucket = &others[tp_mix(0, stack) % BUCKETS];
    stack_activity *idle = is_idle(&own.activity) ? &own : NULL;
    for (stack_activity *other = *bucket; other; other = other->next) {
        if (is_idle(&other->activity)) {
            idle = idle ? idle : other;
        } else if (other->stack == stack) {
            return other;
        }
    }
    if (!idle) {
        idle = calloc(1, sizeof *idle);
        if (!idle) {
            return &own;
        }
        idle->next = *bucket;
        *bucket = idle;
    }
    idle->stack = stack;
    return idle;
}

TP_EVERY_STEP int32_t tp_own_thread_id(void) {
    if (TP_UNLIKELY(!own_id)) {
        own_id = (int32_t)syscall(SYS_gettid);
    }
    return own_id;
}

TP_EVERY_STEP tp_thread_activity *tp_own_activity(void) {
    uintptr_t stack = tp_stack_id();
    return &(TP_LIKELY(own.stack == stack) ? &own : find_activity(stack))->activity;
}

void tp_forget_thread_id(void) { own_id = 0; }

/* What Linux tells of this process's threads, and waiting for them by that. */
#ifndef TP_CUDA_OTHER_THREADS_H
#define TP_CUDA_OTHER_THREADS_H

#include "core/base.h"

/* These take a thread of this process by its id in the kernel. */
int64_t tp_thread_cpu_ns(int32_t thread);                  /* -1 where unknown */
int tp_open_thread_file(int32_t thread, const char *name); /* of /proc; -1 if there is none */
char tp_scheduler_state(int32_t thread); /* 'R' if it runs or waits for a core; 0 where unknown */

/* Waits until each other thread has been seen blocked, or has run for `run_ns`. By then all have
 * left any short stretch of code without a wait that they were in, however long they were kept
 * from a core. False if that takes more than about `limit_ns`. */
bool tp_await_other_threads(int64_t run_ns, int64_t limit_ns);

#endif

/* Starting the profiler's own threads, looking at any thread, and waiting with a limit. */
#ifndef TP_CORE_THREADS_H
#define TP_CORE_THREADS_H

#include "core/base.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

/* The thread blocks every signal, so that they all go to the program's threads. */
static inline bool tp_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

/* For the timed waits of pthreads and semaphores. */
static inline struct timespec tp_deadline_in(int64_t nanoseconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t then = now.tv_nsec + nanoseconds;
    return (struct timespec){now.tv_sec + (then / 1000000000), then % 1000000000};
}

/* These take a thread of this process by its id in the kernel. */
int64_t tp_thread_cpu_ns(int32_t thread);                  /* -1 where unknown */
int tp_open_thread_file(int32_t thread, const char *name); /* of /proc; -1 if there is none */
char tp_scheduler_state(int32_t thread); /* 'R' if it runs or waits for a core; 0 where unknown */

/* Waits until each other thread has been seen blocked, or has run for `run_ns`. By then all have
 * left any short stretch of code without a wait that they were in, however long they were kept
 * from a core. False if that takes more than about `limit_ns`. */
bool tp_await_other_threads(int64_t run_ns, int64_t limit_ns);

#endif

/* Starting the profiler's own threads, and waiting with a limit. */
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

#endif

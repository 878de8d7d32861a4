/* Notes where some threads are, at a fixed period of wall time. For benchmarks/samples.py. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

// NOLINTBEGIN(misc-use-internal-linkage): Python finds these by name
enum { MAX_THREADS = 16, MAX_SAMPLES = 1 << 16 };

uintptr_t addresses[MAX_SAMPLES];
static _Atomic size_t count;
static timer_t timers[MAX_THREADS];
static size_t timer_count;

static void note(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    const mcontext_t *registers = &((const ucontext_t *)context)->uc_mcontext;
#ifdef __x86_64__
    addresses[count++ % MAX_SAMPLES] = (uintptr_t)registers->gregs[REG_RIP];
#else
    addresses[count++ % MAX_SAMPLES] = registers->pc;
#endif
}

/* Zero, or -1 if a timer could not start. */
int begin(const int *threads, size_t thread_count, long period_ns) {
    struct sigaction action = {.sa_sigaction = note, .sa_flags = SA_SIGINFO | SA_RESTART};
    struct itimerspec period = {{0, period_ns}, {0, period_ns}};
    sigaction(SIGPROF, &action, NULL);
    count = 0;
    for (timer_count = 0; timer_count < thread_count && timer_count < MAX_THREADS; timer_count++) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGPROF};
        event._sigev_un._tid = threads[timer_count];
        if (timer_create(CLOCK_MONOTONIC, &event, &timers[timer_count]) ||
            timer_settime(timers[timer_count], 0, &period, NULL)) {
            return -1;
        }
    }
    return 0;
}

/* How many addresses there are. */
size_t end(void) {
    while (timer_count) {
        timer_delete(timers[--timer_count]);
    }
    return count < MAX_SAMPLES ? count : MAX_SAMPLES;
}
// NOLINTEND(misc-use-internal-linkage)

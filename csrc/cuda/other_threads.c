#include "cuda/other_threads.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int64_t tp_thread_cpu_ns(int32_t thread) {
    enum { SCHEDULER_CLOCK_OF_THREAD = 6 }; /* as pthread_getcpuclockid makes it */
    struct timespec time;
    clockid_t clock = (clockid_t)((~(uint32_t)thread << 3) | SCHEDULER_CLOCK_OF_THREAD);
    return clock_gettime(clock, &time) ? -1 : ((int64_t)time.tv_sec * 1000000000) + time.tv_nsec;
}

int tp_open_thread_file(int32_t thread, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", thread, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

char tp_scheduler_state(int32_t thread) {
    char text[128] = {0};
    int file = tp_open_thread_file(thread, "stat");
    if (file < 0) {
        return '\0';
    }
    const char *name_end = read(file, text, sizeof text - 3) > 0 ? strrchr(text, ')') : NULL;
    close(file);
    return (char)(name_end ? name_end[2] : '\0');
}

bool tp_await_other_threads(int64_t run_ns, int64_t limit_ns) {
    enum { POLL_NS = 200000 };
    DIR *threads = opendir("/proc/self/task");
    if (!threads) {
        return true;
    }
    int32_t own = (int32_t)syscall(SYS_gettid);
    int64_t polls_left = limit_ns / POLL_NS;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (struct dirent *entry = readdir(threads); entry && polls_left; entry = readdir(threads)) {
        int32_t thread = (int32_t)strtol(entry->d_name, NULL, 10);
        if (!thread || thread == own || tp_scheduler_state(thread) != 'R') {
            continue;
        }
        int64_t enough = tp_thread_cpu_ns(thread) + run_ns;
        do {
            nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
        } while (--polls_left && tp_scheduler_state(thread) == 'R' &&
                 tp_thread_cpu_ns(thread) < enough);
    }
    closedir(threads);
    return polls_left > 0;
}

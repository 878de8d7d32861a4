/* CUDA events that say when the GPU reached a point of the program, read once it has got there.
 *
 * Nothing here waits for the GPU or makes a context. Each GPU has one ring of events for the life
 * of the process. Callers take turns, on the program's own threads. */
#ifndef TP_CUDA_STEP_EVENTS_H
#define TP_CUDA_STEP_EVENTS_H

#include <stdbool.h>
#include <stdint.h>

/* Those of the driver's functions that only this needs. */
#define TP_EVENT_FUNCTIONS(X)                                                                      \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuEventCreate)                                                                               \
    X(cuEventElapsedTime)                                                                          \
    X(cuEventRecord)                                                                               \
    X(cuStreamIsCapturing)                                                                         \
    X(cuThreadExchangeStreamCaptureMode)

typedef struct {
    int device;
    int64_t number; /* from 1; 0 for none */
} tp_gpu_mark;

typedef struct {
    int64_t time;      /* on the GPU's own clock */
    int64_t behind_ns; /* how long after the host the GPU got there */
    int64_t host_time; /* when the event was recorded */
} tp_gpu_moment;

/* That of the calling thread's context, or -1 if it has none in which events can be recorded. */
int tp_current_device(void);

/* Records an event on the current device, and now and then reads those that are done. Gives none
 * during a capture, after a CUDA error, or while the GPU is a whole ring of events behind. */
tp_gpu_mark tp_mark_stream(int device, uintptr_t stream, int64_t (*now)(void));

void tp_collect_marks(int device);

typedef enum { TP_MARK_REACHED, TP_MARK_PENDING, TP_MARK_LOST } tp_mark_state;

tp_mark_state tp_read_mark(tp_gpu_mark mark, tp_gpu_moment *moment);

#endif

#include "cuda/step_events.h"

#include "core/base.h"
#include "cuda/libraries.h"

#include <stdlib.h>

enum {
    EVENTS = 256,
    MOMENTS = 1024,
    /* Events are read many at once, which costs each far less, or else after this long. */
    BATCH = 16,
    LONGEST_DELAY_NS = 1000000000,
    DRIFT = 5000, /* the two clocks' rates differ by less than one part in this many */
};

typedef struct {
    CUcontext context;
    int device;
    bool broken;
    int64_t recorded, collected; /* the numbers of the last marks that were */
    int64_t host_time;           /* of the last that was collected */
    CUevent events[EVENTS];
    int64_t host_times[EVENTS];
    tp_gpu_moment moments[MOMENTS];
} ring;

static ring *rings[TP_MAX_DEVICES];

/* Null unless the calling thread has the context in which its device's events were made. */
TP_EVERY_STEP static ring *current_ring(void) {
    static ring *last; /* which saves asking the driver for the device */
    CUcontext context = NULL;
    if (!tp_driver_loaded() || tp_driver.cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context) {
        return NULL;
    }
    CUdevice device = -1;
    if ((!last || last->context != context) && tp_driver.cuCtxGetDevice(&device) == CUDA_SUCCESS &&
        device < TP_MAX_DEVICES) {
        last = rings[device] = rings[device] ? rings[device] : calloc(1, sizeof(ring));
        if (last && !last->context) {
            last->context = context;
            last->device = device;
        }
    }
    return last && last->context == context && !last->broken ? last : NULL;
}

int tp_current_device(void) {
    const ring *own = current_ring();
    return own ? own->device : -1;
}

/* The GPU cannot reach an event before the host records it. So its delay is 0 at best, and any
 * other follows from the times between events on the two clocks. */
static void add_moment(ring *own, int64_t elapsed_ns) {
    tp_gpu_moment last = own->moments[own->collected % MOMENTS];
    int64_t host_time = own->host_times[++own->collected % EVENTS];
    int64_t host_ns = host_time - own->host_time;
    own->moments[own->collected % MOMENTS] = (tp_gpu_moment){
        last.time + elapsed_ns,
        tp_max(0, last.behind_ns + elapsed_ns - host_ns - (host_ns / DRIFT)), host_time};
    own->host_time = host_time;
}

static void collect(ring *own) {
    /* Otherwise asking about an event would break another thread's capture. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (own->collected == own->recorded ||
        tp_driver.cuThreadExchangeStreamCaptureMode(&mode) != CUDA_SUCCESS) {
        return;
    }
    while (own->collected < own->recorded && !own->broken) {
        float milliseconds = 0;
        CUresult result = tp_driver.cuEventElapsedTime(
            &milliseconds, own->events[tp_max(own->collected, 1) % EVENTS],
            own->events[(own->collected + 1) % EVENTS]);
        if (result != CUDA_SUCCESS) {
            own->broken = result != CUDA_ERROR_NOT_READY;
            break;
        }
        add_moment(own, (int64_t)(1e6 * milliseconds));
    }
    tp_driver.cuThreadExchangeStreamCaptureMode(&mode);
}

void tp_collect_marks(int device) {
    ring *own = current_ring();
    if (own && own->device == device) {
        collect(own);
    }
}

TP_EVERY_STEP tp_gpu_mark tp_mark_stream(int device, uintptr_t stream_address,
                                         int64_t (*now)(void)) {
    CUstream stream = (CUstream)stream_address; // NOLINT(performance-no-int-to-ptr)
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    ring *own = rings[device];
    if (tp_driver.cuStreamIsCapturing(stream, &capture) != CUDA_SUCCESS ||
        capture != CU_STREAM_CAPTURE_STATUS_NONE) {
        return (tp_gpu_mark){0};
    }
    int64_t number = own->recorded + 1;
    if (number % BATCH == 0 || number - own->collected >= EVENTS ||
        now() - own->host_time > LONGEST_DELAY_NS) {
        collect(own);
    }
    CUevent *event = &own->events[number % EVENTS];
    if (own->broken || number - own->collected >= EVENTS ||
        (!*event && tp_driver.cuEventCreate(event, CU_EVENT_DEFAULT) != CUDA_SUCCESS) ||
        tp_driver.cuEventRecord(*event, stream) != CUDA_SUCCESS) {
        return (tp_gpu_mark){0};
    }
    own->host_times[number % EVENTS] = now();
    own->recorded = number;
    return (tp_gpu_mark){device, number};
}

tp_mark_state tp_read_mark(tp_gpu_mark mark, tp_gpu_moment *moment) {
    const ring *own = mark.number ? rings[mark.device] : NULL;
    if (!own || mark.number <= own->collected - MOMENTS) {
        return TP_MARK_LOST;
    }
    if (mark.number > own->collected) {
        return own->broken ? TP_MARK_LOST : TP_MARK_PENDING;
    }
    *moment = own->moments[mark.number % MOMENTS];
    return TP_MARK_REACHED;
}

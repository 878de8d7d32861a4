/* A stand-in for libcupti and the driver, built from NVIDIA's headers. Tests make it replay
 * records that were captured on a GPU, and inject its faults. It proves logic, nothing more. */
#include <cuda.h>
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

// NOLINTBEGIN(misc-use-internal-linkage,readability-inconsistent-declaration-parameter-name)
// NOLINTBEGIN(readability-non-const-parameter,performance-no-int-to-ptr)

enum { SLOT_BYTES = 256, KINDS = 128, MAX_PUSHED = 1024 }; /* every record takes one slot */

static const char *const CALLS[] = {
    NULL,
    "cuLaunchKernel",
    "cuMemcpyHtoDAsync_v2",
    "cuMemsetD8Async_ptsz",
    "cuGraphLaunch",
    "cuStreamBeginCapture_v2",
    "cuStreamEndCapture",
    "cuLaunchHostFunc",
    "cuStreamSynchronize",
    "cuMemFree_v2",
    "cuCtxSynchronize",
    "cuEventQuery",
    "cuEventRecord",
    "cuStreamWaitEvent",
    "cuEventSynchronize",
    "cuMemAlloc_v2",
};
enum { CALL_COUNT = sizeof CALLS / sizeof *CALLS };

/* Tests read and set this through ctypes, so its fields are all of one type. */
struct {
    int64_t version, slot_taken, ticks_per_ns, dropped, next_correlation, withhold;
    int64_t subscribed, kinds_enabled, finalized, synchronized, pushed;
    int64_t calls, launch_result, readable_records, clock_hangs, flush_hangs, flushing;
    int64_t synchronize_hangs, finalize_hangs, finalizers, unsafe_finalizes;
    int64_t turn, first_failure, first_recovery; /* count the calls of the failing function */
    int64_t busy_until, capturing, events_recorded, calls_in_capture;
    int64_t call_hangs, on_their_way,
        freed_in_use; /* threads near a callback, and ends under them */
} standin = {.version = CUPTI_API_VERSION, .ticks_per_ns = 1, .next_correlation = 1};
char standin_failing[64];
void *standin_handles[2]; /* the arguments of the next calls */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_CallbackFunc subscriber;
static bool callback_enabled[CALL_COUNT], call_recorded[CALL_COUNT], kind_enabled[KINDS];
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t *buffer;
static size_t buffer_size, buffer_used;
static _Thread_local uint64_t pushed[MAX_PUSHED];
static _Thread_local int pushed_count;
static _Thread_local bool in_exit_callback;

static void hang_while(const int64_t *flag) {
    while (__atomic_load_n(flag, __ATOMIC_RELAXED)) {
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    }
}

static bool fails(const char *function) {
    __atomic_fetch_add(&standin.calls, 1, __ATOMIC_RELAXED);
    if (strcmp(standin_failing, function) != 0) {
        return false;
    }
    int64_t turn = __atomic_fetch_add(&standin.turn, 1, __ATOMIC_RELAXED);
    return turn >= standin.first_failure && turn < standin.first_recovery;
}

#define MAY_FAIL(error)                                                                            \
    if (fails(__func__))                                                                           \
    return error

uint64_t standin_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (((uint64_t)now.tv_sec * 1000000000) + (uint64_t)now.tv_nsec) *
           (uint64_t)standin.ticks_per_ns;
}

static void hand_over(void) {
    if (buffer) {
        complete(NULL, 0, buffer, buffer_size, buffer_used);
        buffer = NULL;
    }
}

void standin_end_buffer(void) {
    pthread_mutex_lock(&lock);
    hand_over();
    pthread_mutex_unlock(&lock);
}

static void write_record(const void *record, size_t size) {
    pthread_mutex_lock(&lock);
    if (kind_enabled[((const CUpti_Activity *)record)->kind]) {
        if (buffer && buffer_used + SLOT_BYTES > buffer_size) {
            hand_over();
        }
        if (!buffer) {
            size_t most = 0;
            request(&buffer, &buffer_size, &most);
            buffer_used = 0;
        }
        if (buffer) {
            memcpy(buffer + buffer_used, record, size);
            buffer_used += SLOT_BYTES;
        } else {
            __atomic_fetch_add(&standin.dropped, 1, __ATOMIC_RELAXED);
        }
    }
    pthread_mutex_unlock(&lock);
}

typedef struct {
    uint64_t start, end, graph_node, correlation, device, stream;
    const char *name;
} changes;

#define APPLY(record, change)                                                                      \
    (record).start = (change)->start, (record).end = (change)->end,                                \
    (record).graphNodeId = (change)->graph_node, (record).deviceId = (uint32_t)(change)->device,   \
    (record).streamId = (uint32_t)(change)->stream,                                                \
    (record).correlationId = (uint32_t)(change)->correlation

void standin_replay(const void *captured, size_t size, const changes *change) {
    union {
        CUpti_Activity any;
        CUpti_ActivityKernel10 kernel;
        CUpti_ActivityMemcpy6 copy;
        CUpti_ActivityMemset4 fill;
        uint8_t bytes[SLOT_BYTES];
    } record;
    memcpy(&record, captured, size);
    if (record.any.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        APPLY(record.kernel, change);
        record.kernel.name = change->name;
    } else if (record.any.kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        APPLY(record.copy, change);
        record.copy.runtimeCorrelationId = 0;
    } else {
        APPLY(record.fill, change);
    }
    write_record(&record, size);
}

void standin_graph_node(uint64_t node, uint64_t original) {
    CUpti_GraphData graph = {.node = (CUgraphNode)node, .originalNode = (CUgraphNode)original};
    CUpti_ResourceData resource = {.resourceDescriptor = &graph};
    if (subscriber) {
        subscriber(NULL, CUPTI_CB_DOMAIN_RESOURCE,
                   original ? CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED
                            : CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
                   &resource);
    }
}

/* One call of the driver, which makes a graph's node if one is given. Returns its correlation id.
 */
uint32_t standin_call(const char *name, uint64_t graph_node) {
    uint32_t id = 1;
    while (id < CALL_COUNT - 1 && strcmp(CALLS[id], name) != 0) {
        id++;
    }
    uint64_t scratch = 0;
    CUresult result = (CUresult)standin.launch_result;
    CUpti_CallbackData data = {.callbackSite = CUPTI_API_ENTER,
                               .functionName = CALLS[id],
                               .functionParams = (const void *)standin_handles,
                               .functionReturnValue = &result,
                               .correlationData = &scratch,
                               .correlationId = (uint32_t)__atomic_fetch_add(
                                   &standin.next_correlation, 7, __ATOMIC_RELAXED)};
    CUpti_ActivityAPI call = {.kind = CUPTI_ACTIVITY_KIND_DRIVER,
                              .cbid = id,
                              .returnValue = result,
                              .start = standin_time(),
                              .correlationId = data.correlationId};
    pthread_mutex_lock(&lock);
    CUpti_CallbackFunc callback = callback_enabled[id] ? subscriber : NULL;
    pthread_mutex_unlock(&lock);
    if (callback) {
        callback(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
        if (graph_node) {
            standin_graph_node(graph_node, 0);
        }
        if (strcmp(name, "cuMemAlloc_v2") == 0) {
            hang_while(&standin.call_hangs);
        }
        data.callbackSite = CUPTI_API_EXIT;
        in_exit_callback = true;
        callback(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
        in_exit_callback = false;
    }
    if (call_recorded[id] && pushed_count) {
        CUpti_ActivityExternalCorrelation pair = {.kind = CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
                                                  .externalKind =
                                                      CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2,
                                                  .externalId = pushed[pushed_count - 1],
                                                  .correlationId = data.correlationId};
        write_record(&pair, sizeof pair);
    }
    if (call_recorded[id]) {
        call.end = standin_time();
        write_record(&call, sizeof call);
    }
    return data.correlationId;
}

void standin_fail_fatally(void) {
    CUpti_StateData state = {.notification = {CUPTI_ERROR_UNKNOWN, "an injected fault"}};
    subscriber(NULL, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &state);
}

static void set_kind(CUpti_ActivityKind kind, bool enabled) {
    pthread_mutex_lock(&lock);
    standin.kinds_enabled += (int)enabled - (int)kind_enabled[kind];
    kind_enabled[kind] = enabled;
    if (kind == CUPTI_ACTIVITY_KIND_DRIVER) {
        memset(call_recorded, enabled, sizeof call_recorded);
    }
    pthread_mutex_unlock(&lock);
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    set_kind(kind, true);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    set_kind(kind, false);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t enable) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    call_recorded[id] = enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t enable) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)id, (void)enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    while (__atomic_load_n(&standin.flush_hangs, __ATOMIC_RELAXED)) {
        __atomic_store_n(&standin.flushing, 1, __ATOMIC_RELAXED);
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    }
    if (!standin.withhold || (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)) {
        standin_end_buffer();
    }
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *bytes, size_t used, CUpti_Activity **record) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    uint8_t *next = *record ? (uint8_t *)*record + SLOT_BYTES : bytes;
    if (standin.readable_records && next >= bytes + (standin.readable_records * SLOT_BYTES)) {
        return CUPTI_ERROR_INVALID_KIND;
    }
    *record = (CUpti_Activity *)next;
    return next < bytes + used ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)context, (void)stream;
    *dropped = (size_t)__atomic_exchange_n(&standin.dropped, 0, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)kind;
    if (pushed_count == MAX_PUSHED) {
        return CUPTI_ERROR_OUT_OF_MEMORY;
    }
    pushed[pushed_count++] = id;
    __atomic_fetch_add(&standin.pushed, 1, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                  uint64_t *id) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)kind;
    if (!pushed_count) {
        return CUPTI_ERROR_QUEUE_EMPTY;
    }
    *id = pushed[--pushed_count];
    __atomic_fetch_sub(&standin.pushed, 1, __ATOMIC_RELAXED);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    request = on_request;
    complete = on_complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)handle;
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
        pthread_mutex_lock(&lock);
        callback_enabled[id] = enable;
        pthread_mutex_unlock(&lock);
    }
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)handle;
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API) {
        return CUPTI_SUCCESS;
    }
    pthread_mutex_lock(&lock);
    memset(callback_enabled, (int)enable, sizeof callback_enabled);
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

static void unsubscribe(void) {
    pthread_mutex_lock(&lock);
    standin.freed_in_use += __atomic_load_n(&standin.on_their_way, __ATOMIC_RELAXED);
    subscriber = NULL;
    standin.subscribed = false;
    memset(callback_enabled, 0, sizeof callback_enabled);
    pthread_mutex_unlock(&lock);
}

/* Stays on the way into a callback for 0.1 ms of CPU time, and gives up its core all along. */
void standin_approach_callback(void) {
    struct timespec time;
    __atomic_fetch_add(&standin.on_their_way, 1, __ATOMIC_RELAXED);
    for (int64_t first = 0, now = 0; now - first < 100000; first = first ? first : now) {
        sched_yield();
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
        now = (time.tv_sec * 1000000000) + time.tv_nsec;
    }
    __atomic_fetch_sub(&standin.on_their_way, 1, __ATOMIC_RELAXED);
}

/* As a thread that needs no GIL does. */
void standin_launch_while_subscribed(void) {
    while (__atomic_load_n(&standin.subscribed, __ATOMIC_RELAXED)) {
        standin_call("cuLaunchKernel", 0);
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
}

/* The first thread to enter does the work, and the others wait for it. */
CUptiResult cuptiFinalize(void) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    static _Atomic bool in_progress;
    __atomic_fetch_add(&standin.unsafe_finalizes, !in_exit_callback, __ATOMIC_RELAXED);
    __atomic_fetch_add(&standin.finalizers, 1, __ATOMIC_RELAXED);
    bool first = !atomic_exchange(&in_progress, true);
    hang_while(&standin.finalize_hangs);
    nanosleep(&(struct timespec){.tv_nsec = 3000000}, NULL); /* as long as the real one */
    if (!first || !standin.subscribed) {
        in_progress = in_progress && !first;
        return CUPTI_SUCCESS;
    }
    unsubscribe();
    for (int kind = 0; kind < KINDS; kind++) {
        set_kind((CUpti_ActivityKind)kind, false);
    }
    standin.finalized++;
    in_progress = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    bool known = domain == CUPTI_CB_DOMAIN_DRIVER_API && id > 0 && id < CALL_COUNT;
    *name = known ? CALLS[id] : NULL;
    return known ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t *id) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    *id = (uint64_t)node;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamIdEx(CUcontext context, CUstream stream, uint8_t per_thread,
                               uint32_t *id) {
    (void)context;
    (void)per_thread;
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    *id = stream ? (uint32_t)(uintptr_t)stream : 7;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    *text = result == CUPTI_SUCCESS ? "CUPTI_SUCCESS" : "CUPTI_ERROR_UNKNOWN";
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *timestamp) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    hang_while(&standin.clock_hangs);
    *timestamp = standin_time();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    *version = (uint32_t)standin.version;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                           void *data) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)data;
    if (standin.slot_taken || standin.subscribed) {
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    }
    *handle = (CUpti_SubscriberHandle)&standin;
    subscriber = callback;
    standin.subscribed = true;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    MAY_FAIL(CUPTI_ERROR_UNKNOWN);
    (void)handle;
    pthread_mutex_lock(&lock);
    standin.freed_in_use += callback_enabled[1]; /* a launch could be on its way at any time */
    pthread_mutex_unlock(&lock);
    unsubscribe();
    return CUPTI_SUCCESS;
}

/* The driver has three GPUs, of which the program uses the first two. */

CUresult cuDeviceGetCount(int *count) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *count = 3;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *flags = 0;
    *active = device < 2;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *context = (CUcontext)&standin;
    return device < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)device;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    hang_while(&standin.synchronize_hangs);
    standin.synchronized++;
    standin_call("cuCtxSynchronize", 0);
    return CUDA_SUCCESS;
}

/* It has one stream, which reaches an event when it is recorded, or else at `busy_until`. */

CUresult cuCtxGetCurrent(CUcontext *context) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *context = (CUcontext)&standin;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)stream;
    *status = standin.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)mode;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    static int64_t times[1024];
    static size_t count;
    (void)flags;
    *event = (CUevent)&times[count++ % 1024];
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)stream;
    int64_t now = (int64_t)standin_time();
    *(int64_t *)event = now > standin.busy_until ? now : standin.busy_until;
    standin.events_recorded++;
    standin.calls_in_capture += standin.capturing;
    return CUDA_SUCCESS;
}

#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    standin.calls_in_capture += standin.capturing;
    *milliseconds = (float)(*(int64_t *)end - *(int64_t *)start) / 1e6F;
    return *(int64_t *)end > (int64_t)standin_time() ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)device;
    snprintf(name, (size_t)room, "NVIDIA H100 80GB HBM3");
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)device;
    *bytes = (size_t)80 << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    MAY_FAIL(CUDA_ERROR_UNKNOWN);
    (void)device;
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
    return CUDA_SUCCESS;
}

// NOLINTEND(readability-non-const-parameter,performance-no-int-to-ptr)
// NOLINTEND(misc-use-internal-linkage,readability-inconsistent-declaration-parameter-name)

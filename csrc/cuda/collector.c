#include "cuda/collector.h"

#include "core/threads.h"
#include "cuda/api_calls.h"
#include "cuda/devices.h"
#include "cuda/positions.h"
#include "cuda/records.h"
#include "cuda/subscriber.h"

#include <cupti_driver_cbid.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* Short enough that launches are matched before their table wraps. */
enum { FLUSH_PERIOD_NS = 100000000 };

static const CUpti_ActivityKind GPU_KINDS[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUPTI_ACTIVITY_KIND_MEMSET};
static const CUpti_ActivityKind POSITION_KINDS[] = {CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION,
                                                    CUPTI_ACTIVITY_KIND_RUNTIME,
                                                    CUPTI_ACTIVITY_KIND_DRIVER};

static struct {
    const tp_collector_host *host;
    tp_matching matching;
    pthread_t flusher, reading_thread; /* apart, since buffers keep coming during a long flush */
    sem_t flushing_ends;
    _Atomic bool reading_ends;

    pthread_mutex_t reader_lock; /* no callback takes it */
    tp_reader *reader;

    _Atomic int captures;
    _Atomic bool gave_up;
    tp_problem fatal_error; /* written before `gave_up` */
    uint8_t api_classes[TP_API_IDS];
} collector = {.reader_lock = PTHREAD_MUTEX_INITIALIZER};

/* CUPTI also makes graph nodes while it instantiates a graph; only those of a launch are ours. */
static _Thread_local int launches_in_progress;

static bool succeeded(const CUpti_CallbackData *call) {
    return *(const CUresult *)call->functionReturnValue == CUDA_SUCCESS;
}

/* Never below zero: what ends now may have begun before we attached. */
static void count_down(_Atomic int *count) {
    int before = TP_LOAD(count);
    while (before > 0 && !atomic_compare_exchange_weak(count, &before, before - 1)) {
    }
}

static void on_launch(const CUpti_CallbackData *call) {
    bool capturing = TP_LOAD(&collector.captures) > 0;
    if (call->callbackSite == CUPTI_API_ENTER) {
        if (TP_UNLIKELY(capturing)) {
            launches_in_progress++;
        }
        *call->correlationData = (uint64_t)collector.host->begin_launch(call->correlationId);
        return;
    }
    if (TP_UNLIKELY(capturing)) {
        launches_in_progress = 0;
    } else if (TP_LIKELY(succeeded(call))) {
        collector.host->end_launch(call->correlationId, call->functionName,
                                   (int64_t)*call->correlationData);
    }
}

/* Tells the host what a call has recorded or waited for. Its arguments are all handles. */
static void report_sync(tp_api_class class, const CUpti_CallbackData *call, int64_t time) {
    void *const *handles = call->functionParams;
    if (!handles || collector.captures || !succeeded(call)) {
        return;
    }
    tp_event event = {.start = time, .end = time, .kind = TP_KIND_SYNC};
    void *const *stream = NULL;
    if (class == TP_API_RECORD_EVENT) {
        event.flags = TP_EVENT_RECORDS;
        event.cuda_event = (intptr_t)handles[0];
        stream = &handles[1];
    } else if (class == TP_API_WAIT_EVENT) {
        stream = &handles[0];
        event.cuda_event = (intptr_t)handles[1];
    } else if (tp_starts_with(call->functionName, "cuStreamSynchronize")) {
        stream = &handles[0];
    } else if (tp_starts_with(call->functionName, "cuEventSynchronize")) {
        event.cuda_event = (intptr_t)handles[0];
    } else {
        return;
    }
    bool per_thread = strstr(call->functionName, "_ptsz") != NULL;
    if (!stream || tp_cupti.cuptiGetStreamIdEx(call->context, *stream, per_thread, &event.stream) ==
                       CUPTI_SUCCESS) {
        collector.host->sync(event);
    }
}

static void on_driver_call(tp_api_class class, const CUpti_CallbackData *call) {
    if (TP_LIKELY(class == TP_API_LAUNCH)) {
        on_launch(call);
        return;
    }
    bool entering = call->callbackSite == CUPTI_API_ENTER;
    if (class == TP_API_STALL) {
        if (entering) {
            *call->correlationData = (uint64_t)collector.host->now();
        } else if (!tp_is_synchronizing()) {
            collector.host->stall(call->functionName, (int64_t)*call->correlationData);
            report_sync(class, call, (int64_t)*call->correlationData);
        }
    } else if (class == TP_API_RECORD_EVENT || class == TP_API_WAIT_EVENT) {
        if (!entering) {
            report_sync(class, call, collector.host->now());
        }
    } else if (class == TP_API_BEGIN_CAPTURE && entering) {
        collector.captures++;
    } else if (!entering && (class == TP_API_END_CAPTURE ||
                             (class == TP_API_BEGIN_CAPTURE && !succeeded(call)))) {
        count_down(&collector.captures);
    }
}

static void on_graph_node(uint32_t id, const CUpti_GraphData *graph) {
    uint64_t node = 0;
    uint64_t original = 0;
    if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED) {
        if (launches_in_progress &&
            tp_cupti.cuptiGetGraphNodeId(graph->node, &node) == CUPTI_SUCCESS) {
            collector.host->capture(node);
        }
    } else if (tp_cupti.cuptiGetGraphNodeId(graph->node, &node) == CUPTI_SUCCESS &&
               tp_cupti.cuptiGetGraphNodeId(graph->originalNode, &original) == CUPTI_SUCCESS) {
        collector.host->clone(original, node);
    }
}

static void CUPTIAPI on_callback(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                                 const void *data) {
    (void)unused;
    if (TP_LIKELY(domain == CUPTI_CB_DOMAIN_DRIVER_API)) {
        const CUpti_CallbackData *call = data;
        tp_api_class class = id < TP_API_IDS ? collector.api_classes[id] : TP_API_IGNORED;
        bool is_exit = call->callbackSite == CUPTI_API_EXIT;
        if (!is_exit) {
            tp_calls_in_progress++;
        }
        on_driver_call(class, call);
        if (is_exit) {
            count_down(&tp_calls_in_progress);
        }
        if (TP_UNLIKELY(TP_LOAD(&tp_is_leaving))) {
            tp_continue_leaving(is_exit, class == TP_API_LAUNCH && !collector.captures);
        }
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
        on_graph_node(id, ((const CUpti_ResourceData *)data)->resourceDescriptor);
    } else if (domain == CUPTI_CB_DOMAIN_STATE && !collector.gave_up) {
        const char *message = ((const CUpti_StateData *)data)->notification.message;
        tp_set_problem(&collector.fatal_error, "CUPTI stopped itself: %s",
                       message ? message : "it gave no reason");
        collector.gave_up = true;
    }
}

/* The driver's calls are enough: every call of the runtime ends in one. */
static bool enable_callbacks(tp_problem *problem) {
    for (uint32_t id = 1; id < TP_API_IDS; id++) {
        const char *name = tp_api_name(CUPTI_CB_DOMAIN_DRIVER_API, id);
        uint8_t class = (uint8_t)(name ? tp_classify_api(name) : TP_API_IGNORED);
        if (collector.api_classes[id] != class) {
            collector.api_classes[id] = class; /* a callback of the last attach may be reading it */
        }
        if (class != TP_API_IGNORED &&
            !tp_enable_callback(CUPTI_CB_DOMAIN_DRIVER_API, id, problem)) {
            return false;
        }
    }
    return tp_enable_callback(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, problem) &&
           tp_enable_callback(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED,
                              problem) &&
           tp_enable_callback(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED,
                              problem);
}

static bool enable_kinds(const CUpti_ActivityKind *kinds, size_t count, tp_problem *problem) {
    for (size_t i = 0; i < count; i++) {
        if (!tp_cupti_succeeded(tp_cupti.cuptiActivityEnable(kinds[i]), "cuptiActivityEnable",
                                problem)) {
            return false;
        }
    }
    return true;
}

/* Enabling a kind switches all its calls on, and a call has no records without its kind. */
static void record_only_wanted_calls(CUpti_CallbackDomain domain,
                                     CUptiResult (*enable)(CUpti_CallbackId, uint8_t)) {
    for (uint32_t id = 1; id < TP_API_IDS; id++) {
        const char *name = tp_api_name(domain, id);
        if (name) {
            tp_api_class class = tp_classify_api(name);
            bool ours = tp_starts_with(name, "cuCtxSynchronize"); /* torch calls the runtime */
            enable(id, class == TP_API_LAUNCH || (class == TP_API_STALL && !ours));
        }
    }
}

static bool names_launches(tp_problem *problem) {
    for (uint32_t id = 1; id < TP_API_IDS; id++) {
        const char *name = tp_api_name(CUPTI_CB_DOMAIN_DRIVER_API, id);
        if (name && tp_classify_api(name) == TP_API_LAUNCH) {
            return true;
        }
    }
    return tp_set_problem(problem, "cuptiGetCallbackName names no launch");
}

static bool start_matching(tp_problem *problem) {
    bool were_off = !tp_is_leaving; /* the callbacks; or else a finalize still waits for a launch */
    tp_subscription subscription = tp_subscribe(on_callback, problem);
    collector.matching = subscription == TP_SLOT_TAKEN ? TP_BY_POSITIONS : TP_BY_CALLBACKS;
    if (subscription != TP_SLOT_STILL_OURS || were_off) {
        collector.captures = tp_calls_in_progress = 0;
    }
    return subscription == TP_SLOT_TAKEN ||
           (subscription != TP_SLOT_FAILED && enable_callbacks(problem));
}

static bool start_records(tp_problem *problem) {
    if (!tp_cupti_succeeded(tp_buffers_register(), "cuptiActivityRegisterCallbacks", problem)) {
        return false;
    }
    if (collector.matching == TP_BY_POSITIONS) {
        if (!enable_kinds(POSITION_KINDS, TP_COUNT_OF(POSITION_KINDS), problem)) {
            return false;
        }
        record_only_wanted_calls(CUPTI_CB_DOMAIN_RUNTIME_API,
                                 tp_cupti.cuptiActivityEnableRuntimeApi);
        record_only_wanted_calls(CUPTI_CB_DOMAIN_DRIVER_API, tp_cupti.cuptiActivityEnableDriverApi);
    }
    return enable_kinds(GPU_KINDS, TP_COUNT_OF(GPU_KINDS), problem);
}

static void stop_records(void) {
    for (size_t i = 0; i < TP_COUNT_OF(GPU_KINDS); i++) {
        tp_cupti.cuptiActivityDisable(GPU_KINDS[i]);
    }
    for (size_t i = 0; collector.matching == TP_BY_POSITIONS && i < TP_COUNT_OF(POSITION_KINDS);
         i++) {
        tp_cupti.cuptiActivityDisable(POSITION_KINDS[i]);
    }
}

static void drain(bool settle) {
    pthread_mutex_lock(&collector.reader_lock);
    tp_reader *reader = collector.reader;
    for (tp_buffer *buffer = tp_buffers_take(); buffer; buffer = tp_buffers_take()) {
        tp_reader_read(reader, buffer);
        tp_buffers_give_back(buffer);
        tp_reader_deliver(reader, collector.matching == TP_BY_POSITIONS);
    }
    if (settle) {
        tp_reader_deliver(reader, false);
    }
    tp_tally_add(&reader->engine->tallies, TP_TALLY_DROPPED_RECORDS, tp_buffers_take_discarded());
    pthread_mutex_unlock(&collector.reader_lock);
}

static CUptiResult flush(uint32_t flags) {
    if (collector.gave_up) {
        return CUPTI_SUCCESS;
    }
    size_t dropped = 0;
    CUptiResult result = tp_cupti.cuptiActivityFlushAll(flags);
    /* Without this count, lost records still show as launches that have none. */
    tp_cupti.cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped);
    tp_tally_add(&collector.reader->engine->tallies, TP_TALLY_DROPPED_RECORDS, (int64_t)dropped);
    return result;
}

static void flush_and_settle(uint32_t flags) {
    CUptiResult result = flush(flags);
    if (!collector.captures) { /* or else a later one brings the records */
        tp_cupti_check(result, "cuptiActivityFlushAll");
    }
    drain(true);
}

static void *keep_flushing(void *unused) {
    for (;;) {
        struct timespec next = tp_deadline_in(FLUSH_PERIOD_NS);
        if (sem_timedwait(&collector.flushing_ends, &next) == 0) {
            return unused;
        }
        if (!collector.captures) {
            flush(0);
        }
    }
}

static void *keep_reading(void *unused) {
    while (!collector.reading_ends) {
        tp_buffers_wait(&collector.reading_ends);
        drain(false);
    }
    return unused;
}

static void stop_reading(void) {
    collector.reading_ends = true;
    tp_buffers_announce();
    pthread_join(collector.reading_thread, NULL);
}

static bool start_threads(tp_problem *problem) {
    collector.reading_ends = false;
    sem_init(&collector.flushing_ends, 0, 0);
    if (tp_start_thread(&collector.reading_thread, keep_reading, NULL)) {
        if (tp_start_thread(&collector.flusher, keep_flushing, NULL)) {
            return true;
        }
        stop_reading();
    }
    return tp_set_problem(problem, "the collector's threads could not start");
}

static void free_reader(void) {
    tp_buffers_close();
    tp_positions_clear();
    tp_reader_destroy(collector.reader);
    free(collector.reader);
    collector.reader = NULL;
    collector.matching = TP_DETACHED;
}

/* A child has none of our threads, and a call of CUPTI could hang it. */
static void on_fork_in_child(void) {
    collector.matching = TP_DETACHED;
    tp_forget_subscription();
}

tp_matching tp_collector_attach(tp_engine *engine, const tp_collector_host *host,
                                tp_problem *problem) {
    static bool watching_forks;
    watching_forks = watching_forks || pthread_atfork(NULL, NULL, on_fork_in_child) == 0;
    collector.reader = watching_forks ? calloc(1, sizeof *collector.reader) : NULL;
    if (!collector.reader) {
        tp_set_problem(problem, "there is no memory for the collector");
        return TP_DETACHED;
    }
    collector.reader->engine = engine;
    if (collector.host != host) {
        collector.host = host; /* a callback that waits to finalize may be reading it */
    }
    collector.gave_up = false;
    tp_cupti_forget_failure();
    if (start_matching(problem) && names_launches(problem) &&
        tp_cupti_clock_start(&collector.reader->clock, host->now, problem)) {
        if (start_records(problem) && start_threads(problem)) {
            return collector.matching;
        }
        stop_records();
    }
    free_reader();
    tp_unsubscribe(false);
    return TP_DETACHED;
}

bool tp_collector_sees_capture(void) { return collector.captures > 0; }

bool tp_collector_flush(tp_problem *problem) {
    if (collector.matching == TP_DETACHED) {
        return true;
    }
    flush_and_settle(0);
    if (collector.gave_up) {
        *problem = collector.fatal_error;
    }
    return !collector.gave_up && tp_cupti_all_succeeded(problem);
}

bool tp_collector_detach(bool finalize, bool synchronized) {
    if (collector.matching == TP_DETACHED) {
        /* A finalize may still be waiting for its launch, while another tool wants the slot. */
        if (!finalize) {
            tp_unsubscribe(false);
        }
        return false;
    }
    tp_begin_leaving();
    sem_post(&collector.flushing_ends);
    pthread_join(collector.flusher, NULL);
    if (!collector.gave_up) {
        stop_records();
    }
    flush_and_settle(synchronized ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    stop_reading();
    free_reader();
    if (!finalize || collector.gave_up) {
        tp_unsubscribe(collector.gave_up);
    } else if (synchronized) {
        return tp_is_leaving;
    } else {
        tp_finalize_later();
    }
    return false;
}

/* Attaches to CUPTI and feeds one engine. There is one collector, as there is one CUPTI.
 * Callers come one at a time, have loaded both libraries, and do not attach in the forked child of
 * a process that has used CUDA. */
#ifndef TP_CUDA_COLLECTOR_H
#define TP_CUDA_COLLECTOR_H

#include "core/engine.h"
#include "cuda/libraries.h"

/* The launch functions run on the launching thread, and may still be called after a detach. */
typedef struct {
    int64_t (*now)(void);
    int64_t (*begin_launch)(uint32_t correlation); /* returns the time */
    void (*end_launch)(uint32_t correlation, const char *api, int64_t start);
    void (*stall)(const char *api, int64_t start);
    void (*sync)(tp_event event); /* it lacks only its thread */
    void (*capture)(uint64_t graph_node);
    void (*clone)(uint64_t original, uint64_t clone);
} tp_collector_host;

typedef enum {
    TP_DETACHED,
    TP_BY_CALLBACKS,
    TP_BY_POSITIONS, /* the host must call tp_position_move */
} tp_matching;

tp_matching tp_collector_attach(tp_engine *engine, const tp_collector_host *host,
                                tp_problem *problem);

/* Whether a stream is being captured, as far as callbacks have shown. */
bool tp_collector_sees_capture(void);

/* Takes in every record of work that has finished. False if CUPTI has given up, or a call of it
 * has failed so that work may be missing or misplaced. */
bool tp_collector_flush(tp_problem *problem);

/* Only the holder of the subscriber slot finalizes CUPTI, which detaches every client. Unless the
 * caller has synchronised the devices, records of unfinished work are left out, and finalizing
 * waits for the end of the program's next launch outside any capture.
 * Otherwise it returns true, and the caller goes on with tp_begin_finalize. */
bool tp_collector_detach(bool finalize, bool synchronized);

#endif

#include "cuda/positions.h"

enum { TICKETS = 1 << 14 };

/* An id has room for a node and a ticket, which stands for the open calls of regions. */
static struct {
    pthread_mutex_t lock;
    _Atomic uint32_t issued;
    tp_region_chain *regions[TICKETS];
} tickets = {.lock = PTHREAD_MUTEX_INITIALIZER};

static uint32_t issue_ticket(tp_region_chain *regions) {
    pthread_mutex_lock(&tickets.lock);
    uint32_t ticket = ++tickets.issued;
    tp_region_chain_release(tickets.regions[ticket % TICKETS]);
    tickets.regions[ticket % TICKETS] = tp_region_chain_retain(regions);
    pthread_mutex_unlock(&tickets.lock);
    return ticket;
}

void tp_position_move(tp_position *position, const tp_frame *frame) {
    tp_region_chain *regions = frame ? frame->context.regions : NULL;
    bool expiring = TP_LOAD(&tickets.issued) - position->ticket > TICKETS / 2;
    if (regions != position->regions || (regions && expiring)) {
        position->regions = regions;
        position->ticket = regions ? issue_ticket(regions) : 0;
    }
    /* Nothing stays pushed at the root, so that nothing is left behind at stop. */
    uint64_t id = frame && frame->node->parent ? tp_pair(position->ticket, frame->node->id) : 0;
    if (id == position->pushed) {
        return;
    }
    if (position->pushed) {
        uint64_t popped = 0;
        CUptiResult result =
            tp_cupti.cuptiActivityPopExternalCorrelationId(TP_POSITION_KIND, &popped);
        /* Another tool may have finalized CUPTI, and the id with it. */
        if (result != CUPTI_ERROR_QUEUE_EMPTY) {
            tp_cupti_check(result, "cuptiActivityPopExternalCorrelationId");
        }
    }
    bool pushed =
        id && tp_cupti_check(tp_cupti.cuptiActivityPushExternalCorrelationId(TP_POSITION_KIND, id),
                             "cuptiActivityPushExternalCorrelationId");
    position->pushed = pushed ? id : 0;
}

void tp_position_resolve(const tp_engine *engine, uint64_t id, tp_origin *origin) {
    uint32_t node = (uint32_t)id;
    uint32_t ticket = (uint32_t)(id >> 32);
    if (node < TP_ACQUIRE(&engine->forest.count)) {
        origin->node = tp_forest_node(&engine->forest, node);
    }
    pthread_mutex_lock(&tickets.lock);
    if (ticket && tickets.issued - ticket < TICKETS) {
        origin->regions = tp_region_chain_retain(tickets.regions[ticket % TICKETS]);
    }
    pthread_mutex_unlock(&tickets.lock);
}

void tp_positions_clear(void) {
    pthread_mutex_lock(&tickets.lock);
    for (size_t i = 0; i < TICKETS; i++) {
        if (tickets.regions[i]) {
            tp_region_chain_release(tickets.regions[i]);
            tickets.regions[i] = NULL;
        }
    }
    tickets.issued += TICKETS; /* so that every thread's ticket has expired */
    pthread_mutex_unlock(&tickets.lock);
}

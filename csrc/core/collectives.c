#include "core/collectives.h"

#include <stdlib.h>

void tp_collectives_init(tp_collectives *log, tp_names *names) {
    pthread_mutex_init(&log->lock, NULL);
    log->names = names;
}

void tp_collectives_destroy(tp_collectives *log) {
    free(log->ring);
    tp_busy_free(&log->compute);
    pthread_mutex_destroy(&log->lock);
}

static void append(tp_collectives *log, tp_collective_slot next) {
    if (!log->ring) {
        log->ring = calloc(TP_MAX_COLLECTIVES, sizeof *log->ring);
    }
    if (!log->ring) {
        log->forgotten_until = tp_max(log->forgotten_until, next.facts.issued);
        return;
    }
    tp_collective_slot *slot = &log->ring[log->count++ % TP_MAX_COLLECTIVES];
    log->forgotten_until = tp_max(log->forgotten_until, slot->facts.issued);
    *slot = next;
}

/* The last call of the node's range that had begun by a time. */
static tp_collective *find(tp_collectives *log, const tp_node *node, int64_t time) {
    for (int64_t i = log->count; i-- > tp_max(0, log->count - TP_MAX_COLLECTIVES);) {
        tp_collective_slot *slot = &log->ring[i % TP_MAX_COLLECTIVES];
        if (slot->node == node && slot->opened <= time) {
            return &slot->facts;
        }
    }
    return NULL;
}

static int64_t input_bytes(const tp_inputs *inputs) {
    if (!inputs || inputs->count >= TP_MAX_ARGS) {
        return -1;
    }
    int64_t total = 0;
    for (const tp_arg *arg = inputs->args; arg < inputs->args + inputs->count; arg++) {
        int64_t bytes = arg->kind == TP_ARG_TENSOR ? (int64_t)arg->dtype->size : -1;
        for (uint32_t i = 0; bytes > 0 && i < arg->count; i++) {
            bytes = __builtin_mul_overflow(bytes, arg->sizes[i], &bytes) ? -1 : bytes;
        }
        if (bytes < 0 || __builtin_add_overflow(total, bytes, &total)) {
            return -1;
        }
    }
    return total;
}

void tp_collectives_begin(tp_collectives *log, int64_t now, const tp_name *name,
                          const tp_node *node, const tp_entry *entry) {
    const tp_issue *issue = entry->issue;
    const char *group = issue && issue->group ? issue->group : "";
    tp_collective facts = {.issued = issue ? issue->time : now,
                           .bytes = input_bytes(entry->inputs),
                           .name = name->id,
                           .group = tp_intern(log->names, group)->id,
                           .phase = issue ? issue->phase : node->label.phase};
    pthread_mutex_lock(&log->lock);
    append(log, (tp_collective_slot){facts, node, now});
    if (name->role == TP_ROLE_HOST_TRANSFER) {
        log->running++;
        TP_STORE(&log->watching, true);
    }
    pthread_mutex_unlock(&log->lock);
}

/* Not by its node: the range of a send outlives the operator around it, and so moves. */
void tp_collectives_end_on_host(tp_collectives *log, const tp_name *name, tp_interval work) {
    pthread_mutex_lock(&log->lock);
    for (int64_t i = log->count; i-- > tp_max(0, log->count - TP_MAX_COLLECTIVES);) {
        tp_collective_slot *slot = &log->ring[i % TP_MAX_COLLECTIVES];
        if (slot->opened == work.start && slot->facts.name == name->id && !slot->facts.end) {
            slot->facts.start = work.start;
            slot->facts.end = work.end;
            break;
        }
    }
    log->running--;
    log->last_end = tp_max(log->last_end, work.end);
    pthread_mutex_unlock(&log->lock);
}

static const tp_node *enclosing_range(const tp_node *node, tp_role role) {
    while (node && node->label.name->role != role) {
        node = node->parent;
    }
    return node;
}

/* The range of a send or a receive stays open on the program's own thread. */
static bool is_part_of_transfer(const tp_node *op) {
    const tp_node *range = enclosing_range(op, TP_ROLE_HOST_TRANSFER);
    return range && !tp_starts_with(range->label.name->text, "gloo:send") &&
           !tp_starts_with(range->label.name->text, "gloo:recv");
}

void tp_collectives_add_compute(tp_collectives *log, const tp_node *op, tp_interval call) {
    /* Others, such as wait_tensor, may only be waiting. */
    bool computes = tp_starts_with(op->label.name->text, "aten::") &&
                    !tp_starts_with(op->parent->label.name->text, "aten::");
    if (!computes || is_part_of_transfer(op)) {
        return;
    }
    int64_t gain = 0;
    pthread_mutex_lock(&log->lock);
    if (!tp_busy_add(&log->compute, &call, 1, &gain)) {
        log->forgotten_until = tp_max(log->forgotten_until, call.end);
    }
    if (!log->running && call.end >= log->last_end) {
        TP_STORE(&log->watching, false);
    }
    pthread_mutex_unlock(&log->lock);
}

void tp_collectives_add_kernel(tp_collectives *log, const tp_node *launcher, tp_collective kernel) {
    const tp_node *range = enclosing_range(launcher, TP_ROLE_GPU_TRANSFER);
    pthread_mutex_lock(&log->lock);
    tp_collective *facts = range ? find(log, range, kernel.issued) : NULL;
    if (facts) {
        facts->start = facts->end ? tp_min(facts->start, kernel.start) : kernel.start;
        facts->end = tp_max(facts->end, kernel.end);
        facts->device = kernel.device;
    } else if (!range) {
        append(log, (tp_collective_slot){.facts = kernel});
    }
    pthread_mutex_unlock(&log->lock);
}

#include "core/ledger_queues.h"

#include <stdlib.h>
#include <string.h>

tp_memory_queue *tp_memory_queue_new(tp_memory_queue **list) {
    tp_memory_queue *queue = aligned_alloc(_Alignof(tp_memory_queue), sizeof *queue);
    if (queue) {
        memset(queue, 0, offsetof(tp_memory_queue, events));
        queue->next = *list;
        *list = queue;
    }
    return queue;
}

void tp_memory_queues_free(tp_memory_queue *list) {
    while (list) {
        tp_memory_queue *next = list->next;
        free(list);
        list = next;
    }
}

static tp_memory_event *event_at(tp_memory_queue *queue, uint64_t index) {
    return &queue->events[index % TP_QUEUED_EVENTS];
}

size_t tp_memory_queue_push(tp_memory_queue *queue, const tp_memory_event *event) {
    uint64_t written = TP_LOAD(&queue->written);
    if (written - queue->known_entered >= TP_QUEUED_EVENTS / 2) {
        queue->known_entered = TP_ACQUIRE(&queue->entered);
    }
    if (written - queue->known_entered == TP_QUEUED_EVENTS) {
        return 0;
    }
    *event_at(queue, written) = *event;
    TP_PUBLISH(&queue->written, written + 1);
    __builtin_prefetch(event_at(queue, written + 4), 1);
    return (size_t)(written + 1 - queue->known_entered);
}

/* The time of the newest event so far. A second look at the queues then shows all that any event
 * up to that time can have followed from. */
static int64_t newest_time(tp_memory_queue *list) {
    int64_t newest = INT64_MIN;
    for (tp_memory_queue *queue = list; queue; queue = queue->next) {
        queue->limit = TP_ACQUIRE(&queue->written);
        if (queue->limit != queue->cursor) {
            newest = tp_max(newest, event_at(queue, queue->limit - 1)->time);
        }
    }
    return newest;
}

void tp_memory_queues_drain(tp_memory_queue *list,
                            void (*enter)(void *ledger, const tp_memory_event *event),
                            void *ledger) {
    int64_t until = newest_time(list);
    tp_memory_queue *waiting = NULL;
    for (tp_memory_queue *queue = list; queue; queue = queue->next) {
        uint64_t written = TP_ACQUIRE(&queue->written);
        while (queue->limit != written && event_at(queue, queue->limit)->time <= until) {
            queue->limit++;
        }
        if (queue->limit != queue->cursor) {
            queue->next_waiting = waiting;
            waiting = queue;
        }
    }
    while (waiting) {
        tp_memory_queue **first = &waiting;
        for (tp_memory_queue **link = &waiting; *link; link = &(*link)->next_waiting) {
            if (event_at(*link, (*link)->cursor)->time < event_at(*first, (*first)->cursor)->time) {
                first = link;
            }
        }
        tp_memory_queue *queue = *first;
        __builtin_prefetch(event_at(queue, queue->cursor + 3));
        enter(ledger, event_at(queue, queue->cursor++));
        if (queue->cursor == queue->limit) {
            TP_PUBLISH(&queue->entered, queue->cursor);
            *first = queue->next_waiting;
        }
    }
}

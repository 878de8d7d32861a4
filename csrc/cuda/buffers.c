#include "cuda/buffers.h"

#include "core/containers.h"

#include <pthread.h>
#include <stdlib.h>

enum { MAX_SPARE_BUFFERS = 4 };

/* No CUPTI call is made under the lock: CUPTI calls back under its own. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool open;
    tp_buffer *lent, *spare, *queue, *queue_end;
    size_t spares, queued;
    _Atomic int64_t discarded;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static void push(tp_buffer **list, tp_buffer *buffer) {
    buffer->next = *list;
    *list = buffer;
}

static tp_buffer *pop(tp_buffer **list) {
    tp_buffer *buffer = *list;
    if (buffer) {
        *list = buffer->next;
    }
    return buffer;
}

/* Declining can crash CUPTI before CUDA 12.9, so no cap applies here. */
static void CUPTIAPI lend(uint8_t **bytes, size_t *size, size_t *max_records) {
    pthread_mutex_lock(&pool.lock);
    pool.spares -= pool.spare != NULL;
    tp_buffer *buffer = pool.spare ? pop(&pool.spare) : malloc(sizeof *buffer);
    if (buffer) {
        buffer->inherited = false;
        push(&pool.lent, buffer);
    }
    pthread_mutex_unlock(&pool.lock);
    *bytes = buffer ? buffer->bytes : NULL;
    *size = buffer ? sizeof buffer->bytes : 0;
    *max_records = 0;
}

bool tp_buffer_next(tp_buffer *buffer, CUpti_Activity **record) {
    CUptiResult result =
        buffer->used ? tp_cupti.cuptiActivityGetNextRecord(buffer->bytes, buffer->used, record)
                     : CUPTI_ERROR_MAX_LIMIT_REACHED;
    /* A forced flush can end in a record that is not complete. */
    return result != CUPTI_ERROR_MAX_LIMIT_REACHED && result != CUPTI_ERROR_INVALID_KIND &&
           tp_cupti_check(result, "cuptiActivityGetNextRecord");
}

static void count_discarded(tp_buffer *buffer) {
    CUpti_Activity *record = NULL;
    while (tp_buffer_next(buffer, &record)) {
        pool.discarded += record->kind != CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION &&
                          record->kind != CUPTI_ACTIVITY_KIND_RUNTIME &&
                          record->kind != CUPTI_ACTIVITY_KIND_DRIVER;
    }
}

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is CUPTI's
static void CUPTIAPI receive(CUcontext context, uint32_t stream, uint8_t *bytes, size_t size,
                             size_t used) {
    (void)context, (void)stream, (void)size;
    pthread_mutex_lock(&pool.lock);
    tp_buffer *buffer = pool.lent;
    while (buffer && buffer->bytes != bytes) {
        buffer = buffer->next; /* it may be another client's */
    }
    bool overflows = pool.open && pool.queued >= TP_MAX_QUEUED_BUFFERS;
    if (buffer) {
        TP_UNLINK(pool.lent, buffer);
        buffer->used = used;
        buffer->next = NULL;
    }
    if (buffer && pool.open && !overflows) {
        *(pool.queue ? &pool.queue_end->next : &pool.queue) = buffer;
        pool.queue_end = buffer;
        pool.queued++;
        pthread_cond_signal(&pool.changed);
        buffer = NULL;
    }
    pthread_mutex_unlock(&pool.lock);
    if (buffer) {
        if (overflows) {
            count_discarded(buffer);
        }
        tp_buffers_give_back(buffer);
    }
}

CUptiResult tp_buffers_register(void) {
    pthread_mutex_lock(&pool.lock);
    pool.open = true;
    pool.discarded = 0;
    for (tp_buffer *buffer = pool.lent; buffer; buffer = buffer->next) {
        buffer->inherited = true;
    }
    pthread_mutex_unlock(&pool.lock);
    return tp_cupti.cuptiActivityRegisterCallbacks(lend, receive);
}

void tp_buffers_close(void) {
    pthread_mutex_lock(&pool.lock);
    pool.open = false;
    while (pool.queue || pool.spare) {
        free(pop(pool.queue ? &pool.queue : &pool.spare));
    }
    pool.queued = pool.spares = 0;
    pthread_mutex_unlock(&pool.lock);
}

void tp_buffers_wait(const _Atomic bool *cancelled) {
    pthread_mutex_lock(&pool.lock);
    while (!pool.queue && !*cancelled) {
        pthread_cond_wait(&pool.changed, &pool.lock);
    }
    pthread_mutex_unlock(&pool.lock);
}

void tp_buffers_announce(void) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.changed);
    pthread_mutex_unlock(&pool.lock);
}

tp_buffer *tp_buffers_take(void) {
    pthread_mutex_lock(&pool.lock);
    tp_buffer *buffer = pop(&pool.queue);
    pool.queued -= buffer != NULL;
    pthread_mutex_unlock(&pool.lock);
    return buffer;
}

void tp_buffers_give_back(tp_buffer *buffer) {
    pthread_mutex_lock(&pool.lock);
    if (pool.open && pool.spares < MAX_SPARE_BUFFERS) {
        push(&pool.spare, buffer);
        pool.spares++;
        buffer = NULL;
    }
    pthread_mutex_unlock(&pool.lock);
    free(buffer);
}

int64_t tp_buffers_take_discarded(void) { return atomic_exchange(&pool.discarded, 0); }

/* The buffers that CUPTI fills. Its callbacks only queue them, so that they stay short. */
#ifndef TP_CUDA_BUFFERS_H
#define TP_CUDA_BUFFERS_H

#include "core/base.h"
#include "cuda/libraries.h"

enum {
    /* CUPTI zeroes each on the launching thread, and a larger one would empty its cache. */
    TP_BUFFER_BYTES = 1 << 18,
    TP_MAX_QUEUED_BUFFERS = 256, /* further ones are counted and discarded */
};

typedef struct tp_buffer {
    struct tp_buffer *next;
    size_t used;
    bool inherited; /* it was lent before the last attach, so it may start with older records */
    _Alignas(8) uint8_t bytes[TP_BUFFER_BYTES];
} tp_buffer;

/* Registers the callbacks again, since any other client of CUPTI replaces them. */
CUptiResult tp_buffers_register(void);

/* Drops what is queued, and frees all that CUPTI does not hold. Later buffers are dropped too. */
void tp_buffers_close(void);

/* Waits until a buffer is queued, or `*cancelled` is set and announced. */
void tp_buffers_wait(const _Atomic bool *cancelled);
void tp_buffers_announce(void);

/* The oldest full buffer, or null. */
tp_buffer *tp_buffers_take(void);
void tp_buffers_give_back(tp_buffer *buffer);

/* Steps `*record`, null at first, to the next one. False at the end. */
bool tp_buffer_next(tp_buffer *buffer, CUpti_Activity **record);

/* How many records were discarded since the last call. */
int64_t tp_buffers_take_discarded(void);

#endif

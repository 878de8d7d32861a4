#include "core/blocks.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 1024 };

TP_APART bool tp_blocks_grow(tp_blocks *blocks) {
    if (blocks->count >= TP_MAX_BLOCKS) {
        return false;
    }
    size_t capacity = blocks->slots ? blocks->mask + 1 : 0;
    size_t wanted = capacity ? 2 * capacity : FIRST_CAPACITY;
    tp_blocks grown = {calloc(wanted, sizeof(tp_block)), wanted - 1, blocks->count};
    if (!grown.slots) {
        return false;
    }
    for (size_t i = 0; i < capacity; i++) {
        const tp_block *block = &blocks->slots[i];
        if (block->address) {
            *tp_blocks_slot(&grown, block->device, block->address) = *block;
        }
    }
    free(blocks->slots);
    *blocks = grown;
    return true;
}

void tp_blocks_free(tp_blocks *blocks) {
    free(blocks->slots);
    *blocks = (tp_blocks){0};
}

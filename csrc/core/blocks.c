#include "core/blocks.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 1024 };

static size_t home(const tp_blocks *blocks, uintptr_t address) {
    return tp_mix(0, address) & blocks->mask;
}

/* The block's slot, or the free one where it would go. */
static tp_block *slot_for(const tp_blocks *blocks, int device, uintptr_t address) {
    for (size_t index = home(blocks, address);; index = (index + 1) & blocks->mask) {
        tp_block *slot = &blocks->slots[index];
        if (!slot->address || (slot->address == address && slot->device == device)) {
            return slot;
        }
    }
}

tp_block *tp_blocks_find(const tp_blocks *blocks, int device, uintptr_t address) {
    tp_block *slot = blocks->slots ? slot_for(blocks, device, address) : NULL;
    return slot && slot->address ? slot : NULL;
}

static bool grow(tp_blocks *blocks) {
    size_t capacity = blocks->slots ? blocks->mask + 1 : 0;
    size_t wanted = capacity ? 2 * capacity : FIRST_CAPACITY;
    tp_blocks grown = {calloc(wanted, sizeof(tp_block)), wanted - 1, blocks->count};
    if (!grown.slots) {
        return false;
    }
    for (size_t i = 0; i < capacity; i++) {
        const tp_block *block = &blocks->slots[i];
        if (block->address) {
            *slot_for(&grown, block->device, block->address) = *block;
        }
    }
    free(blocks->slots);
    *blocks = grown;
    return true;
}

bool tp_blocks_add(tp_blocks *blocks, const tp_block *block) {
    bool crowded = !blocks->slots || 2 * blocks->count > blocks->mask;
    if (blocks->count >= TP_MAX_BLOCKS || (crowded && !grow(blocks))) {
        return false;
    }
    *slot_for(blocks, block->device, block->address) = *block;
    blocks->count++;
    return true;
}

void tp_blocks_remove(tp_blocks *blocks, tp_block *block) {
    /* Later blocks of the same run move back into the hole, so that no search stops short. */
    size_t hole = (size_t)(block - blocks->slots);
    for (size_t next = (hole + 1) & blocks->mask; blocks->slots[next].address;
         next = (next + 1) & blocks->mask) {
        size_t displacement = (next - home(blocks, blocks->slots[next].address)) & blocks->mask;
        if (displacement >= ((next - hole) & blocks->mask)) {
            blocks->slots[hole] = blocks->slots[next];
            hole = next;
        }
    }
    blocks->slots[hole].address = 0;
    blocks->count--;
}

void tp_blocks_free(tp_blocks *blocks) {
    free(blocks->slots);
    *blocks = (tp_blocks){0};
}

/* The live blocks of memory, by address. It does not lock. */
#ifndef TP_CORE_BLOCKS_H
#define TP_CORE_BLOCKS_H

#include "core/base.h"

enum { TP_MAX_BLOCKS = 1 << 20 };

typedef struct {
    uintptr_t address; /* 0 in a free slot */
    int64_t bytes;
    uint64_t birth; /* the ledger's serial number; 0 if the block is older than the ledger */
    uint64_t pass;
    uint32_t owner;
    uint8_t device;
    uint8_t kind;
} tp_block;

/* Zeroed memory is an empty set. A block's address in it holds until the next change. */
typedef struct {
    tp_block *slots;
    size_t mask;
    size_t count;
} tp_blocks;

tp_block *tp_blocks_find(const tp_blocks *blocks, int device, uintptr_t address);

/* The block must not be there yet. False past the cap, or without memory. */
bool tp_blocks_add(tp_blocks *blocks, const tp_block *block);
void tp_blocks_remove(tp_blocks *blocks, tp_block *block);
void tp_blocks_free(tp_blocks *blocks);

#endif

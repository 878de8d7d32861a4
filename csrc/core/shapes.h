/* An operator's input shapes: as a hash for every call, and as text once per node. */
#ifndef TP_CORE_SHAPES_H
#define TP_CORE_SHAPES_H

#include "core/base.h"
#include "core/events.h"

static inline bool tp_is_tensor(const tp_arg *arg) {
    return arg->kind == TP_ARG_TENSOR || arg->kind == TP_ARG_OPAQUE_TENSOR;
}

static inline uint64_t tp_hash_tensor(uint64_t hash, const tp_arg *tensor, uint64_t position) {
    hash =
        tp_mix(hash, (uintptr_t)tensor->dtype + (position << 56) + ((uint64_t)tensor->count << 48));
    for (uint32_t i = 0; i < tensor->count; i++) {
        hash = tp_mix(hash, (uint64_t)tensor->sizes[i]);
    }
    return hash;
}

/* Covers the shapes and the types. Never 0, which stands for no shapes. */
static inline uint64_t tp_hash_shapes(const tp_inputs *inputs) {
    uint64_t hash = inputs->count;
    for (size_t position = 0; position < inputs->count; position++) {
        const tp_arg *arg = &inputs->args[position];
        if (tp_is_tensor(arg)) {
            hash = tp_hash_tensor(hash, arg, position);
        } else if (arg->kind == TP_ARG_TENSOR_LIST) {
            for (uint32_t i = 0; i < arg->count; i++) {
                hash = tp_hash_tensor(hash, &arg->items[i], position + 128);
            }
        }
    }
    return hash | 1;
}

/* Writes "[[8, 64], [64, 32], []]", without a terminator. Returns its length, or 0 if the room
 * is too small. */
size_t tp_format_shapes(const tp_inputs *inputs, char *text, size_t room);

/* The type of the first tensor at `position` or after it, or null. */
const tp_dtype *tp_first_dtype(const tp_inputs *inputs, size_t position);

#endif

/* The FLOPs and the bytes moved of one operator call.
 *
 * FLOPs are matrix work only: two per multiply-add, without biases. Bytes are a floor: every
 * large input read once and every large output written once. */
#ifndef TP_CORE_FORMULAS_H
#define TP_CORE_FORMULAS_H

#include "core/base.h"
#include "core/events.h"

typedef struct {
    uint64_t flops;
    uint64_t bytes;
} tp_work;

typedef struct tp_formula {
    const char *name;
    /* False if the inputs are not what the formula is for: the work is then unknown. */
    bool (*compute)(const struct tp_formula *formula, const tp_inputs *inputs, tp_work *work);
    bool counts_flops;
    uint8_t first;     /* the position of the first operand, whose type sets the hardware's peak */
    uint8_t detail[3]; /* each formula says what it keeps here */
} tp_formula;

/* Null for an operator without one. */
const tp_formula *tp_formula_for(const char *name);

#endif

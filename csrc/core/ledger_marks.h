/* Reading the ledger: marks, and the rows between two of them. */
#ifndef TP_CORE_LEDGER_MARKS_H
#define TP_CORE_LEDGER_MARKS_H

#include "core/ledger.h"

typedef struct {
    bool used;
    int64_t start_bytes;
    tp_peak peak;
} tp_memory_use;

bool tp_ledger_mark_init(tp_ledger *ledger, tp_ledger_mark *mark, int64_t now);
void tp_ledger_mark_destroy(tp_ledger *ledger, tp_ledger_mark *mark);

void tp_ledger_between(tp_ledger *ledger, const tp_ledger_mark *from, const tp_ledger_mark *to,
                       tp_builder *builder, tp_memory_use uses[TP_MAX_DEVICES]);

/* The last confirmed shortage, without its owners: they become rows, as bytes at the peak. */
tp_shortage tp_ledger_shortage(tp_ledger *ledger, tp_builder *builder);

#endif

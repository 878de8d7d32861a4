/* What ledger.c and ledger_observers.c need of each other. */
#ifndef TP_CORE_LEDGER_PARTS_H
#define TP_CORE_LEDGER_PARTS_H

#include "core/ledger.h"

/* Takes the lock, unless an event of the device is to be ignored. */
bool tp_ledger_admit(tp_ledger *ledger, int device);

/* Under the lock. A device's level gathers its changes until one of the curves' points ends. */
void tp_ledger_begin_level(tp_ledger *ledger, int64_t now, int device);
void tp_ledger_hand_over_level(tp_ledger *ledger, int device);

#endif

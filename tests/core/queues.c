/* Threads hand blocks to each other through the ledger's queues, and reuse their addresses. */
#include "check.h"
#include "core/calls.h"

enum { THREADS = 4, ADDRESSES = 16, ROUNDS = 60000 };

static tp_engine *engine;
static _Atomic int64_t ticks;
/* The heap: a lock for each address, with the size of the block that is there. */
static tp_lock locks[ADDRESSES];
static int64_t sizes[ADDRESSES];
static _Atomic int64_t allocated;

static void *churn(void *argument) {
    tp_thread *thread = argument;
    uint64_t seed = (uint64_t)thread->id;
    for (int round = 0; round < ROUNDS; round++) {
        size_t slot = (size_t)pick(&seed, ADDRESSES);
        tp_lock_take(&locks[slot]);
        tp_memory_event event = {.time = ++ticks, .address = slot + 1};
        if (!sizes[slot]) {
            event.node = thread->tree.root;
            event.bytes = 1 + pick(&seed, 1000);
            allocated += event.bytes;
        }
        sizes[slot] = event.bytes;
        tp_ledger_post(&engine->ledger, &thread->memory_queue, &event);
        tp_lock_give(&locks[slot]);
    }
    return NULL;
}

static void check_live_bytes(void) {
    int64_t live = 0;
    for (size_t slot = 0; slot < ADDRESSES; slot++) {
        tp_lock_take(&locks[slot]);
        live += sizes[slot];
    }
    CHECK(tp_ledger_device(&engine->ledger, TP_CPU).live == live);
    for (size_t slot = 0; slot < ADDRESSES; slot++) {
        tp_lock_give(&locks[slot]);
    }
}

int main(void) {
    engine = tp_engine_new();
    tp_ledger_enable(&engine->ledger, true);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        pthread_create(&threads[i], NULL, churn, tp_engine_add_thread(engine, i + 1, ""));
    }
    for (int look = 0; look < 200; look++) {
        check_live_bytes();
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    check_live_bytes();
    int64_t counted = 0;
    for (size_t i = 0; i < engine->ledger.count; i++) {
        counted += engine->ledger.owners[i].allocated.bytes[TP_MEMORY_TEMPORARIES];
    }
    CHECK(counted == allocated);
    tp_engine_free(engine);
    return 0;
}

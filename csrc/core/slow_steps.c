#include "core/slow_steps.h"

#include "core/open_time.h"

#include <stdlib.h>
#include <string.h>

/* How long the program runs, for each thing that a toll copies, before the next is taken. */
enum { RUN_NS_PER_ITEM = 8000, FIXED_ITEMS = 64 };

struct tp_toll {
    int users;
    int64_t steps;
    int64_t next_due;
    tp_gpu_mark gpu;
    uint32_t count;
    struct {
        int64_t calls, self_ns;
    } nodes[];
};

static tp_toll *take_toll(tp_engine *engine, int64_t now, int64_t steps) {
    uint32_t count = TP_ACQUIRE(&engine->forest.count);
    tp_toll *toll = malloc(sizeof *toll + (count * sizeof *toll->nodes));
    now = tp_gpu_next_mark_time(&engine->gpu, now);
    if (!toll || !tp_gpu_mark_init(&engine->gpu, &toll->gpu, now)) {
        free(toll);
        return NULL;
    }
    toll->users = 1;
    toll->steps = steps;
    toll->count = count;
    toll->next_due = now + ((int64_t)RUN_NS_PER_ITEM * (FIXED_ITEMS + count));
    for (uint32_t id = 0; id < count; id++) {
        tp_node *node = tp_forest_node(&engine->forest, id);
        toll->nodes[id].calls = TP_LOAD(&node->counters[TP_COUNTER_CALLS]);
        toll->nodes[id].self_ns = TP_LOAD(&node->counters[TP_COUNTER_SELF_NS]);
    }
    uint32_t threads = TP_ACQUIRE(&engine->thread_count);
    for (uint32_t i = 0; i < threads; i++) {
        int64_t self_ns = 0;
        const tp_node *node = tp_running_node(engine->threads[i], count, now, &self_ns);
        if (node) {
            toll->nodes[node->id].self_ns = self_ns;
        }
    }
    return toll;
}

static void hold(tp_engine *engine, tp_toll **holder, tp_toll *toll) {
    tp_toll *former = *holder;
    *holder = toll;
    if (toll) {
        toll->users++;
    }
    if (former && --former->users == 0) {
        tp_gpu_mark_destroy(&engine->gpu, &former->gpu);
        free(former);
    }
}

static void vacate(tp_engine *engine, tp_slow_step *place) {
    hold(engine, &place->from, NULL);
    hold(engine, &place->to, NULL);
    place->wall_ns = 0;
}

void tp_slow_steps_init(tp_slow_steps *slow, tp_engine *engine, int64_t now) {
    *slow = (tp_slow_steps){.engine = engine, .first = take_toll(engine, now, 0)};
    hold(engine, &slow->latest, slow->first);
}

void tp_slow_steps_rewind(tp_slow_steps *slow) {
    for (size_t i = 0; i < TP_MAX_SLOW_STEPS; i++) {
        vacate(slow->engine, &slow->places[i]);
    }
    hold(slow->engine, &slow->previous, NULL);
    hold(slow->engine, &slow->latest, slow->first);
}

void tp_slow_steps_destroy(tp_slow_steps *slow) {
    hold(slow->engine, &slow->first, NULL);
    tp_slow_steps_rewind(slow);
}

/* The place that the step had already, or else that of the fastest one. */
static tp_slow_step *place_for(tp_slow_steps *slow, int64_t index) {
    tp_slow_step *places = slow->places + (index < TP_EARLY_STEPS ? 0 : TP_SLOW_PLACES);
    tp_slow_step *fastest = places;
    for (tp_slow_step *place = places; place < places + TP_SLOW_PLACES; place++) {
        if (place->to && place->index == index) {
            vacate(slow->engine, place);
            return place;
        }
        fastest = place->wall_ns < fastest->wall_ns ? place : fastest;
    }
    return fastest;
}

void tp_slow_steps_judge(tp_slow_steps *slow, int64_t index, const tp_step *step) {
    tp_engine *engine = slow->engine;
    if (!slow->latest) {
        return;
    }
    if (slow->latest->steps > index) {
        hold(engine, &slow->latest, slow->previous);
    }
    tp_slow_step *place = place_for(slow, index);
    int64_t wall_ns = step->end - step->start;
    /* The margin keeps steps that only ever grow, as in generation, from each taking a toll. */
    bool kept = wall_ns - (wall_ns / 64) > place->wall_ns;
    /* Warm-up is left out, and must not reach into a later step's tolls. */
    bool due = kept || tp_may_end_warmup(index + 1) || step->end >= slow->latest->next_due;
    tp_toll *toll = due ? take_toll(engine, step->end, index + 1) : NULL;
    if (!toll) {
        return;
    }
    if (kept) {
        hold(engine, &place->from, slow->latest);
        hold(engine, &place->to, toll);
        place->index = index;
        place->steps = toll->steps - slow->latest->steps;
        place->wall_ns = wall_ns;
        memcpy(place->paused_ns, step->paused_ns, sizeof place->paused_ns);
    }
    hold(engine, &slow->previous, NULL);
    slow->previous = slow->latest;
    slow->latest = toll;
}

void tp_slow_step_rows(const tp_slow_steps *slow, const tp_slow_step *step, tp_table *table) {
    const tp_toll *from = step->from;
    const tp_toll *to = step->to;
    tp_builder builder;
    tp_builder_init(&builder, &slow->engine->forest, table);
    for (uint32_t id = 0; id < to->count; id++) {
        bool known = id < from->count;
        int64_t calls = to->nodes[id].calls - (known ? from->nodes[id].calls : 0);
        int64_t self_ns = tp_max(0, to->nodes[id].self_ns - (known ? from->nodes[id].self_ns : 0));
        int64_t row =
            calls || self_ns ? tp_builder_row(&builder, tp_forest_node(builder.forest, id)) : 0;
        if (row) {
            table->rows[row].cells[TP_COLUMN_CALLS] = calls;
            table->rows[row].cells[TP_COLUMN_CPU_NS] = self_ns;
        }
    }
    tp_interval spans[TP_MAX_DEVICES];
    tp_gpu_between(&slow->engine->gpu, &from->gpu, &to->gpu, &builder, spans);
    tp_builder_destroy(&builder);
}

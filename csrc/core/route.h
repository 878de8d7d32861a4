/* The order in which a thread came to its nodes before, to guess the next one from.
 *
 * A layer calls the same operator many times, with something else after each. So a node may be at
 * several stops of the route, and each stop remembers the one that followed it. */
#ifndef TP_CORE_ROUTE_H
#define TP_CORE_ROUTE_H

#include "core/base.h"

typedef struct {
    struct tp_node *node;
    uint32_t next;  /* 0 until one has followed */
    uint32_t older; /* the same node's stop before this one, or 0 */
} tp_stop;

typedef struct {
    tp_stop *stops; /* the first stands for none */
    uint32_t latest, upcoming;
    size_t count, capacity;
} tp_route;

/* `unknown` is the guess while there is none. */
bool tp_route_init(tp_route *route, struct tp_node *unknown);
void tp_route_destroy(tp_route *route);

/* The guess was wrong: makes a stop of `node` the upcoming one. The caller keeps `newest` with the
 * node, and it is 0 at first. */
void tp_route_correct(tp_route *route, struct tp_node *node, uint32_t *newest);

/* Goes on to the upcoming stop, and guesses the node after it. */
TP_HOT struct tp_node *tp_route_advance(tp_route *route) {
    route->latest = route->upcoming;
    route->upcoming = route->stops[route->latest].next;
    const tp_stop *upcoming = &route->stops[route->upcoming];
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the stops
    __builtin_prefetch((void *)((uintptr_t)upcoming + (8 * sizeof *upcoming)));
    return upcoming->node;
}

static inline const struct tp_node *tp_route_second_guess(const tp_route *route) {
    return route->stops[route->stops[route->upcoming].next].node;
}

#endif

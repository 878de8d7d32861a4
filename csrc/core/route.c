#include "core/route.h"

#include "core/containers.h"

#include <stdlib.h>

enum {
    SAME_PASSAGE = 256, /* stops; a node that comes again later than that starts the next step */
    MAX_STOPS_PER_NODE = 16,
    MAX_STOPS_WITH_REPEATS = 1 << 16,
};

static uint32_t append(tp_route *route, struct tp_node *node, uint32_t older) {
    if (!TP_RESERVE(route->stops, route->capacity, route->count + 1)) {
        return 0;
    }
    route->stops[route->count] = (tp_stop){.node = node, .older = older};
    return (uint32_t)route->count++;
}

bool tp_route_init(tp_route *route, struct tp_node *unknown) {
    append(route, unknown, 0);
    return route->count > 0;
}

void tp_route_destroy(tp_route *route) { free(route->stops); }

void tp_route_correct(tp_route *route, struct tp_node *node, uint32_t *newest) {
    uint32_t from = route->latest;
    uint32_t oldest = 0;
    uint32_t nearest_ahead = 0;
    int stops = 0;
    for (uint32_t stop = *newest; stop; stop = route->stops[stop].older) {
        oldest = stop;
        nearest_ahead = stop > from ? stop : nearest_ahead;
        stops++;
    }
    uint32_t chosen = nearest_ahead ? nearest_ahead : oldest;
    bool on_new_ground = from + 1 == route->count && !route->stops[from].next;
    if (!stops || (on_new_ground && from - *newest < SAME_PASSAGE && stops < MAX_STOPS_PER_NODE &&
                   route->count < MAX_STOPS_WITH_REPEATS)) {
        uint32_t added = append(route, node, *newest);
        if (added) {
            chosen = *newest = added;
        }
    }
    route->upcoming = route->stops[from].next = chosen;
}

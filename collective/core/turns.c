/* In shared memory, a group's long calls run one after another.
 *
 * The windows of several would leave the cache, which costs a third of their speed. A call waits
 * only for an agreed one with a lower id, so no nodes can wait for one another in a circle. It also
 * starts as soon as a peer's segment shows that the peer has. */
#include "engine.h"

static int is_long_and_local(const Engine *engine, const Plan *plan) {
    if (plan->steps <= plan->window || plan->delegated) return 0;
    for (int i = 0; i < plan->npartners; i++)
        if (!stream_shared(&engine->conns[plan->partners[i].slot].stream)) return 0;
    return plan->npartners > 0;
}

/* Returns the link that points to the call, or else the one at the line's end. */
static Call **place_in_line(Engine *engine, const Call *call) {
    Call **place = &engine->in_line;
    while (*place && *place != call) place = &(*place)->next_in_line;
    return place;
}

/* A call has heard all votes. Returns whether it may start, and else puts it in line. */
int turn_take(Engine *engine, Call *call) {
    if (call->agreed || !is_long_and_local(engine, call->plan)) return 1;
    /* If the leader has just ended, `turns_advance` will pick the lowest id in line as the next. */
    const Call *leader = engine->leader, *ahead = leader ? leader : engine->in_line;
    if (!ahead) engine->leader = call;
    if (!ahead || ahead->plan->group != call->plan->group || (leader && leader->id >= call->id))
        return 1;
    Call **place = place_in_line(engine, call);
    if (!*place) *place = call, call->next_in_line = NULL;
    return 0;
}

/* The call is ending. */
void turn_leave(Engine *engine, Call *call) {
    if (engine->leader == call) engine->leader = NULL;
    Call **place = place_in_line(engine, call);
    if (*place) *place = call->next_in_line;
}

/* Starts the next call in line, if its turn has come. Returns whether one has left the line. */
int turns_advance(Engine *engine) {
    Call **lowest = &engine->in_line;
    if (engine->leader || !*lowest) return 0;
    for (Call **place = lowest; *place; place = &(*place)->next_in_line)
        if ((*place)->id < (*lowest)->id) lowest = place;
    Call *call = *lowest;
    *lowest = call->next_in_line;
    if (call->outcome != RUNNING) return 1;
    engine->leader = call;
    call_agree(engine, call);
    entry_replay(engine, call->plan->group, call->id);
    return 1;
}

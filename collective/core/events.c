/* Keeps the events until Python takes them. None is ever dropped, since a call may wait for it. */
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "engine.h"

static Event *take_reserved(Engine *engine) {
    pthread_mutex_lock(&engine->lock);
    Event *event = queue_pop(&engine->spare_events);
    if (!event && engine->nreserved < RESERVED_EVENTS)
        event = &engine->reserved[engine->nreserved++];
    pthread_mutex_unlock(&engine->lock);
    return event;
}

/* Where the heap has no room the reserve serves, and once that is used up, Python must catch up. */
void engine_emit(Engine *engine, Event event) {
    Event *copy;
    while (!(copy = malloc(sizeof *copy)) && !(copy = take_reserved(engine))) poll(NULL, 0, 1);
    *copy = event;
    pthread_mutex_lock(&engine->lock);
    if (!engine->events.head && engine->event_wakeup >= 0) eventfd_write(engine->event_wakeup, 1);
    queue_push(&engine->events, &copy->item);
    pthread_mutex_unlock(&engine->lock);
}

Queue events_take(Engine *engine) {
    eventfd_t count;
    pthread_mutex_lock(&engine->lock);
    Queue taken = queue_take(&engine->events);
    if (taken.head && engine->event_wakeup >= 0) eventfd_read(engine->event_wakeup, &count);
    pthread_mutex_unlock(&engine->lock);
    return taken;
}

/* The events go ahead of those that have come since they were taken. */
void events_put_back(Engine *engine, Queue events) {
    if (!events.head) return;
    pthread_mutex_lock(&engine->lock);
    for (Item *later; (later = queue_pop(&engine->events));) queue_push(&events, later);
    engine->events = events;
    if (engine->event_wakeup >= 0) eventfd_write(engine->event_wakeup, 1);
    pthread_mutex_unlock(&engine->lock);
}

void event_free(Engine *engine, Event *event) {
    free(event->data);
    if ((uintptr_t)event - (uintptr_t)engine->reserved >= sizeof engine->reserved)
        return free(event);
    pthread_mutex_lock(&engine->lock);
    queue_push(&engine->spare_events, &event->item);
    pthread_mutex_unlock(&engine->lock);
}

/* Keeps the events until Python takes them. None is ever dropped, since a call may wait for it. */
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "engine.h"

/* Returns room for an event or a command, or NULL if neither the heap nor the reserve has any. */
Command *record_new(Engine *engine, Reserve *reserve) {
    Command *record = malloc(sizeof *record);
    if (record) return record;
    pthread_mutex_lock(&engine->lock);
    record = queue_pop(&reserve->spare);
    if (!record && reserve->used < RESERVED_RECORDS) record = &reserve->records[reserve->used++];
    pthread_mutex_unlock(&engine->lock);
    return record;
}

void record_free(Engine *engine, Reserve *reserve, Command *record) {
    if ((uintptr_t)record - (uintptr_t)reserve->records >= sizeof reserve->records)
        return free(record);
    pthread_mutex_lock(&engine->lock);
    queue_push(&reserve->spare, &record->item);
    pthread_mutex_unlock(&engine->lock);
}

/* Where the heap has no room the reserve serves, and once that is used up, Python must catch up. */
void engine_emit(Engine *engine, Event event) {
    Event *copy;
    while (!(copy = record_new(engine, &engine->for_events))) poll(NULL, 0, 1);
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
    record_free(engine, &engine->for_events, event);
}

/* The engine's making and freeing, and one pass over all of its work. */
#include "engine.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define TICK_SECONDS 0.01
#define MAX_DIRECT_SOCKETS 1 /* up to here, trying a socket is cheaper than asking the poller */

Engine *engine_new(int nnodes, int node) {
    Engine *engine = calloc(1, sizeof *engine);
    Link *links = calloc(nnodes, sizeof *links);
    if (!engine || !links) {
        free(engine);
        free(links);
        return NULL;
    }
    engine->nnodes = nnodes;
    engine->node = node;
    engine->links = links;
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->changed, &clock);
    pthread_cond_init(&engine->has_jobs, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    engine->poller = epoll_create1(EPOLL_CLOEXEC);
    engine->driver_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->thread_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->event_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event bell = {EPOLLIN | EPOLLET, {.ptr = NULL}};
    if (engine->poller >= 0 && engine->driver_bell >= 0 && engine->thread_bell >= 0 &&
        engine->event_bell >= 0 &&
        epoll_ctl(engine->poller, EPOLL_CTL_ADD, engine->driver_bell, &bell) == 0)
        return engine;
    int error = errno;
    engine_stop(engine);
    engine_free(engine);
    errno = error;
    return NULL;
}

int engine_add_connection(Engine *engine, int peer, int fd, int rings, int arena) {
    Link *link = &engine->links[peer];
    if (stream_open(&link->stream, fd, rings, arena, engine->node < peer) < 0) return -1;
    if (rings >= 0 && !(link->loans = calloc(LOAN_SLOTS, sizeof(Task *)))) return -1;
    struct epoll_event interest = {EPOLLIN | EPOLLRDHUP | EPOLLET | (rings < 0 ? EPOLLOUT : 0),
                                   {.ptr = link}};
    if (epoll_ctl(engine->poller, EPOLL_CTL_ADD, fd, &interest) < 0) return -1;
    link->peer = peer;
    link->open = 1;
    link->last_heard = link->last_sent = monotonic();
    engine->nsockets += rings < 0;
    return 0;
}

/* The engine has stopped, and no call is left. */
void engine_free(Engine *engine) {
    for (Note *event; (event = queue_pop(&engine->events));) note_free(event);
    pthread_cond_destroy(&engine->changed);
    pthread_cond_destroy(&engine->has_jobs);
    pthread_mutex_destroy(&engine->lock);
    free(engine->aborted);
    free(engine->links);
    free(engine);
}

void note_free(Note *note) {
    free(note->data);
    free(note);
}

void engine_tell(Engine *engine, Note event) {
    Note *copy = malloc(sizeof *copy);
    if (!copy) return free(event.data); /* the call that needed it then meets its deadline */
    *copy = event;
    pthread_mutex_lock(&engine->lock);
    if (!engine->events.head && engine->event_bell >= 0) eventfd_write(engine->event_bell, 1);
    queue_push(&engine->events, &copy->item);
    pthread_mutex_unlock(&engine->lock);
}

/* Calls that need the connection stall. The node decides whose fault that is, and aborts them. */
void link_lose(Engine *engine, Link *link, int error) {
    if (!link->open) return;
    link->open = 0;
    link->stream.mute = 1;
    epoll_ctl(engine->poller, EPOLL_CTL_DEL, link->stream.fd, NULL);
    shutdown(link->stream.fd, SHUT_RDWR);
    for (Frame *frame; (frame = queue_pop(&link->sending));) frame_free(frame);
    for (int i = 0; i < QUEUE_COUNT; i++)
        for (Frame *frame; (frame = queue_pop(&link->queued[i]));) frame_free(frame);
    if (link->collecting) frame_free(link->collecting);
    link->collecting = NULL;
    link->receiving = NULL;
    link->missing = 0;
    engine_tell(engine, (Note){.kind = EVENT_LOST, .number = link->peer, .detail = error});
}

void engine_poll(Engine *engine, int milliseconds) {
    struct epoll_event events[64];
    int count = epoll_wait(engine->poller, events, 64, milliseconds);
    for (int i = 0; i < count; i++) {
        Link *link = events[i].data.ptr;
        if (!link) continue; /* the bell: every write to it is an edge, so it is never read */
        uint32_t flags = events[i].events;
        if (flags & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) link->stream.hung_up = 1;
        if (flags & ~EPOLLOUT) link->stream.readable = 1;
        if (flags & EPOLLOUT) link->stream.writable = 1;
    }
}

/* Makes the shared-memory peers ring, before a sleep. Returns 0 if there is work after all. */
int engine_arm(Engine *engine) {
    engine->armed = 1;
    for (Link *link = engine->links; link < engine->links + engine->nnodes; link++) {
        if (!link->open) continue;
        if (link->stream.readable || !stream_arm(&link->stream, link_has_output(link))) return 0;
    }
    return 1;
}

void engine_disarm(Engine *engine) {
    if (!engine->armed) return;
    engine->armed = 0;
    for (Link *link = engine->links; link < engine->links + engine->nnodes; link++)
        if (link->open) stream_disarm(&link->stream);
}

void engine_resume(Engine *engine, const Note *note) {
    Entry *entry = entry_find(engine, note->group, note->id, 0);
    Call *call = entry ? entry->call : NULL;
    if (call && call->away && note->number < call->plan->ninstrs)
        reductions_return(engine, call_task(call, note->number, note->detail));
}

void engine_hang_up(Engine *engine) {
    engine->hanging_up = 1;
    calls_abort(engine);
    for (int peer = 0; peer < engine->nnodes; peer++) engine->links[peer].closing = 1;
}

static void obey(Engine *engine, Note *note) {
    switch (note->kind) {
    case DO_START: return call_start(engine, note->data); /* this note is part of its call */
    case DO_POST: send_message(engine, note->number, note->data, note->detail); break;
    case DO_ABORT: group_abort(engine, note->group); break;
    case DO_FORGET: entry_forget(engine, note->group, note->id); break;
    case DO_RESUME: engine_resume(engine, note); break;
    case DO_HANG_UP: engine_hang_up(engine); break;
    }
    free(note);
}

static int read_mail(Engine *engine) {
    if (!atomic_load_explicit(&engine->mail, memory_order_relaxed)) return 0;
    pthread_mutex_lock(&engine->lock);
    Queue inbox = queue_take(&engine->inbox), done = queue_take(&engine->jobs_done);
    Task *job = done.head ? NULL : queue_pop(&engine->jobs); /* first refill the workers' queue */
    atomic_store_explicit(&engine->mail, engine->jobs.head != NULL, memory_order_relaxed);
    pthread_mutex_unlock(&engine->lock);
    if (job) {
        task_reduce(job);
        reductions_return(engine, job);
    }
    for (Task *task; (task = queue_pop(&done));) reductions_return(engine, task);
    for (Note *note; (note = queue_pop(&inbox));) obey(engine, note);
    return 1;
}

static void tick(Engine *engine) {
    engine->next_tick = engine->now + TICK_SECONDS;
    engine_poll(engine, 0);
    for (Link *link = engine->links; link < engine->links + engine->nnodes; link++) {
        if (!link->open) continue;
        stream_probe(&link->stream);
        if (engine->now - link->last_sent >= engine->pulse && !link_has_output(link))
            send_header(engine, link->peer, (Header){.kind = FRAME_HEARTBEAT});
    }
}

static int flush_all(Engine *engine) {
    int progress = 0;
    for (Link *link = engine->links; link < engine->links + engine->nnodes; link++)
        if (link->open) progress |= link_flush(engine, link);
    return progress;
}

/* Returns whether anything happened. */
int engine_pass(Engine *engine) {
    engine->now = monotonic();
    if (engine->now >= engine->next_tick) tick(engine);
    int progress = read_mail(engine);
    progress |= flush_all(engine);
    int direct = engine->nsockets <= MAX_DIRECT_SOCKETS;
    if (!direct) engine_poll(engine, 0);
    for (Link *link = engine->links; link < engine->links + engine->nnodes; link++) {
        if (!link->open) continue;
        if (direct && !stream_shared(&link->stream))
            link->stream.readable = link->stream.writable = 1;
        progress |= link_receive(engine, link);
    }
    progress |= reductions_run(engine);
    return progress | flush_all(engine);
}

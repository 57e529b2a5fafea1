/* The engine's making and freeing, and one pass over all of its work. */
#include "engine.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define TICK_SECONDS 0.01
#define MAX_DIRECT_SOCKETS 1 /* up to here, trying a socket is cheaper than asking the poller */

#define TABLE_BYTES (MAX_SLOTS * sizeof(Link))

Engine *engine_new(void) {
    Link *table = mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (table == MAP_FAILED) return NULL;
    madvise(table, TABLE_BYTES, MADV_NOHUGEPAGE); /* Only the slots in use should take memory. */
    Engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        munmap(table, TABLE_BYTES);
        return NULL;
    }
    engine->links = engine->links_end = table;
    engine->pulse = INFINITY;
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

static void link_free(Link *link) {
    stream_free(&link->stream);
    free(link->loans);
    link->in_use = 0;
}

/* Opens the stream on the caller's thread, and leaves the rest to the driver, which does not look
 * into a slot that is not open. The stream is opened in place because the peer is told the address
 * of its cookie. Returns 0, or -1 with errno. */
int engine_connect(Engine *engine, int slot, int fd, int rings, int arena, int lower) {
    Link *link = &engine->links[slot];
    struct epoll_event interest = {EPOLLIN | EPOLLRDHUP | EPOLLET | (rings < 0 ? EPOLLOUT : 0),
                                   {.ptr = link}};
    link->in_use = 1;
    link->last_heard = link->last_sent = monotonic();
    link->loans = NULL;
    link->install = (Note){.kind = DO_CONNECT, .number = slot};
    if (stream_open(&link->stream, fd, rings, arena, lower) == 0 &&
        (rings < 0 || (link->loans = calloc(LOAN_SLOTS, sizeof(Task *)))) &&
        epoll_ctl(engine->poller, EPOLL_CTL_ADD, fd, &interest) == 0 &&
        engine_command(engine, &link->install))
        return 0;
    int error = errno;
    link_free(link);
    errno = error;
    return -1;
}

static void link_install(Engine *engine, int slot) {
    Link *link = &engine->links[slot];
    entries_forget_slot(engine, slot);
    link->peer = slot;
    link->open = 1;
    engine->nsockets += !stream_shared(&link->stream);
    if (engine->links_end <= link) engine->links_end = link + 1;
}

/* The engine has stopped, and no call is left. */
void engine_free(Engine *engine) {
    for (Note *event; (event = queue_pop(&engine->events));) note_free(event);
    pthread_cond_destroy(&engine->changed);
    pthread_cond_destroy(&engine->has_jobs);
    pthread_mutex_destroy(&engine->lock);
    free(engine->aborted);
    munmap(engine->links, TABLE_BYTES);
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
    link->stream.error = error;
    engine->nsockets -= !stream_shared(&link->stream);
    link_revoke(link);
    epoll_ctl(engine->poller, EPOLL_CTL_DEL, link->stream.fd, NULL);
    shutdown(link->stream.fd, SHUT_RDWR);
    for (Frame *frame; (frame = queue_pop(&link->sending));) frame_free(frame);
    for (int i = 0; i < QUEUE_COUNT; i++)
        for (Frame *frame; (frame = queue_pop(&link->queued[i]));) frame_free(frame);
    if (link->collecting) frame_free(link->collecting);
    link->collecting = NULL;
    link->receiving = NULL;
    link->missing = 0;
    queue_push(&engine->closed, &link->item);
}

/* Runs at the end of a pass, when no function on the stack points into a ring any more. The event
 * comes last, since it hands the slot and the socket back to the node. */
static void free_closed(Engine *engine) {
    for (Link *link; (link = queue_pop(&engine->closed));) {
        Note lost = {.kind = EVENT_LOST, .number = link->peer, .detail = link->stream.error};
        link_free(link);
        while (engine->links_end > engine->links && !engine->links_end[-1].open)
            engine->links_end--;
        engine_tell(engine, lost);
    }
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
    FOR_OPEN_LINKS (link, engine)
        if (link->stream.readable || !stream_arm(&link->stream, link_has_output(link))) return 0;
    return 1;
}

void engine_disarm(Engine *engine) {
    if (!engine->armed) return;
    engine->armed = 0;
    FOR_OPEN_LINKS (link, engine) stream_disarm(&link->stream);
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
}

static void disconnect(Engine *engine, Link *link) {
    while (link->open && link_flush(engine, link)) continue;
    link_lose(engine, link, 0);
}

static void begin_epoch(Engine *engine, const Note *note) {
    engine->epoch = note->id;
    engine->pulse = note->seconds / 3;
    engine->crowded = note->detail;
    pthread_mutex_lock(&engine->lock);
    engine->max_workers = note->number < MAX_WORKERS ? note->number : MAX_WORKERS;
    pthread_mutex_unlock(&engine->lock);
    groups_expire(engine);
}

static void obey(Engine *engine, Note *note) {
    switch (note->kind) {
    case DO_START: return call_start(engine, note->data); /* this note is part of its call */
    case DO_CONNECT: return link_install(engine, note->number);
    case DO_BEGIN_EPOCH: begin_epoch(engine, note); break;
    case DO_DISCONNECT: disconnect(engine, &engine->links[note->number]); break;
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
    FOR_OPEN_LINKS (link, engine) {
        stream_probe(&link->stream);
        if (engine->now - link->last_sent >= engine->pulse && !link_has_output(link))
            send_header(engine, link->peer, (Header){.kind = FRAME_HEARTBEAT});
    }
}

static int flush_all(Engine *engine) {
    int progress = 0;
    FOR_OPEN_LINKS (link, engine) progress |= link_flush(engine, link);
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
    FOR_OPEN_LINKS (link, engine) {
        if (direct && !stream_shared(&link->stream))
            link->stream.readable = link->stream.writable = 1;
        progress |= link_receive(engine, link);
    }
    progress |= reductions_run(engine);
    progress |= flush_all(engine);
    free_closed(engine);
    return progress;
}

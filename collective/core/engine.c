/* Keeps the table of connections, runs the commands, and makes one pass over all of the work. */
#include "matching.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define TICK_SECONDS 0.01
/* With this few sockets, trying them is cheaper than asking the poller. */
#define MAX_UNPOLLED_SOCKETS 1
/* With this few connections, looking at all of them is cheaper than letting some go quiet. */
#define FEW_CONNECTIONS 8
#define STARVED_SECONDS 0.5

Engine *engine_new(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    Engine *engine = mmap(NULL, sizeof *engine, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (engine == MAP_FAILED) return NULL;
    madvise(engine, sizeof *engine, MADV_NOHUGEPAGE); /* Only the slots in use take memory. */
    engine->conns_end = engine->conns;
    /* Until an epoch sets it, it only serves to notice a pause. */
    engine->heartbeat_interval = 0.25;
    engine->next_review = INFINITY;
    engine->now = monotonic();
    pthread_condattr_t clock;
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&engine->changed, &clock);
    pthread_cond_init(&engine->has_jobs, NULL);
    pthread_mutex_init(&engine->lock, NULL);
    engine->poller = epoll_create1(EPOLL_CLOEXEC);
    engine->driver_wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->thread_wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->event_wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event wakeup = {EPOLLIN | EPOLLET, {.ptr = NULL}};
    if (engine->poller >= 0 && engine->driver_wakeup >= 0 && engine->thread_wakeup >= 0 &&
        engine->event_wakeup >= 0 &&
        epoll_ctl(engine->poller, EPOLL_CTL_ADD, engine->driver_wakeup, &wakeup) == 0)
        return engine;
    int error = errno;
    engine_stop(engine);
    engine_free(engine);
    errno = error;
    return NULL;
}

static void conn_free(Connection *conn) {
    stream_free(&conn->stream);
    free(conn->unacked);
    conn->in_use = 0;
}

static int watch_sockets(Engine *engine, Connection *conn, int change) {
    Stream *stream = &conn->stream;
    uint32_t events = EPOLLIN | EPOLLRDHUP | EPOLLET | (stream_shared(stream) ? 0 : EPOLLOUT);
    struct epoll_event interest = {events, {.ptr = conn}};
    int result = 0;
    for (int i = 0; i < stream_sockets(stream); i++)
        result |= epoll_ctl(engine->poller, change, stream_socket(stream, i), &interest);
    return result;
}

/* Opens the stream on the caller's thread, and leaves the rest to the driver, which does not look
 * into a slot that is not open. The stream is opened in place because the peer is told the address
 * of its cookie. Returns 0, or -1 with errno. */
int engine_connect(Engine *engine, int slot, int fd, Bundle *bundle, int rings, int arena,
                   int lower) {
    Connection *conn = &engine->conns[slot];
    conn->in_use = 1;
    conn->last_heard = conn->last_sent = monotonic();
    conn->unacked = NULL;
    conn->starved = 0;
    conn->install = (Command){.kind = DO_CONNECT, .number = slot};
    if (stream_open(&conn->stream, fd, bundle, rings, arena, lower) == 0 &&
        (rings < 0 || (conn->unacked = calloc(MAX_DESCRIPTORS, sizeof(Task *)))) &&
        watch_sockets(engine, conn, EPOLL_CTL_ADD) == 0 && engine_command(engine, &conn->install))
        return 0;
    int error = errno;
    watch_sockets(engine, conn, EPOLL_CTL_DEL);
    conn_free(conn);
    errno = error;
    return -1;
}

static Connection *take_slot(Engine *engine, int slot) {
    Connection *conn = &engine->conns[slot];
    conn->slot = slot;
    if (engine->conns_end <= conn) engine->conns_end = conn + 1;
    return conn;
}

static int tcp_sockets(const Connection *conn) {
    return stream_shared(&conn->stream) ? 0 : stream_sockets(&conn->stream);
}

static void conn_install(Engine *engine, int slot) {
    Connection *conn = take_slot(engine, slot);
    entries_forget_slot(engine, slot);
    conn->open = 1;
    conn->reserved = conn->wanted = conn->watches_unsent = 0;
    engine->nopen++;
    engine->nsockets += tcp_sockets(conn);
    conn_stir(engine, conn);
}

static void reserve(Engine *engine, uint32_t slot) {
    if (slot < MAX_SLOTS && !engine->conns[slot].open) take_slot(engine, slot)->reserved = 1;
}

/* The engine must have stopped, with no call left. */
void engine_free(Engine *engine) {
    for (Event *event; (event = queue_pop(&engine->events));) event_free(engine, event);
    pthread_cond_destroy(&engine->changed);
    pthread_cond_destroy(&engine->has_jobs);
    pthread_mutex_destroy(&engine->lock);
    free(engine->aborted);
    munmap(engine, sizeof *engine);
}

void command_free(Engine *engine, Command *command) {
    if (command->kind == DO_OPEN) matcher_release(command->data);
    else free(command->data);
    record_free(engine, &engine->for_commands, command);
}

/* Calls that need the connection stall. The node decides whose fault that is, and aborts them. */
void conn_lose(Engine *engine, Connection *conn, int error) {
    for (int i = 0; i < QUEUE_COUNT; i++)
        for (Frame *frame; (frame = queue_pop(&conn->queued[i]));) frame_free(frame);
    conn->reserved = conn->wanted = 0;
    if (!conn->open) return;
    if (conn->parting.head) parting_finish(engine, conn);
    conn->open = 0;
    engine->nopen--;
    conn->stream.error = error;
    engine->nsockets -= tcp_sockets(conn);
    conn_revoke(conn);
    watch_sockets(engine, conn, EPOLL_CTL_DEL);
    stream_shut_down(&conn->stream, SHUT_RDWR);
    for (Frame *frame; (frame = queue_pop(&conn->sending));) frame_free(frame);
    for (Frame *frame; (frame = queue_pop(&conn->parting));) frame_free(frame);
    if (conn->collecting) frame_free(conn->collecting);
    conn->collecting = NULL;
    conn->receiving = NULL;
    conn->missing = 0;
    queue_push(&engine->closed, &conn->item);
}

/* A frame has found no memory, so no later one may be read. The connection still writes for a
 * while, in which the node can tell its peer why. */
void conn_starve(Engine *engine, Connection *conn) {
    if (conn->starved) return;
    conn->starved = engine->now;
    engine_emit(engine, (Event){.kind = EVENT_STARVED, .number = conn->slot});
}

/* Runs at the end of a pass, when no function on the stack points into a ring any more. The event
 * comes last, since it hands the slot and the socket back to the node. */
static void free_closed(Engine *engine) {
    for (Connection *conn; (conn = queue_pop(&engine->closed));) {
        Event lost = {.kind = EVENT_LOST, .number = conn->slot, .detail = conn->stream.error};
        conn_free(conn);
        engine_emit(engine, lost);
    }
}

void engine_poll(Engine *engine, int milliseconds) {
    struct epoll_event events[64];
    int count = epoll_wait(engine->poller, events, 64, milliseconds);
    for (int i = 0; i < count; i++) {
        Connection *conn = events[i].data.ptr;
        /* Every write to the driver's wakeup is an edge, so it need never be read. */
        if (!conn) continue;
        uint32_t flags = events[i].events;
        if (flags & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) conn->stream.hung_up = 1;
        if (flags & ~EPOLLOUT) conn->stream.readable = 1;
        if (flags & EPOLLOUT) conn->stream.writable = 1;
        conn_stir(engine, conn);
    }
}

/* Asks the shared-memory peers for wakeups, before a sleep. Returns 0 if work has come already. */
int engine_arm(Engine *engine) {
    engine->armed = 1;
    FOR_BUSY_CONNECTIONS (conn, engine)
        if (conn->stream.readable || !stream_arm(&conn->stream, conn_has_output(conn))) return 0;
    return 1;
}

void engine_disarm(Engine *engine) {
    if (!engine->armed) return;
    engine->armed = 0;
    FOR_BUSY_CONNECTIONS (conn, engine) stream_disarm(&conn->stream);
}

void engine_resume(Engine *engine, const Command *command) {
    Entry *entry = entry_find(engine, command->group, command->id, 0);
    Call *call = entry ? entry->call : NULL;
    if (call && call->offloaded && command->number < (uint32_t)call->plan->ninstrs)
        reductions_return(engine, call_task(call, command->number, command->detail));
}

void engine_hang_up(Engine *engine) {
    engine->hanging_up = 1;
    FOR_OPEN_CONNECTIONS (conn, engine) conn_stir(engine, conn);
    calls_abort(engine);
}

/* Writes what the connection takes without waiting, and ends it. */
static void disconnect(Engine *engine, uint32_t slot) {
    if (slot >= MAX_SLOTS) return;
    Connection *conn = &engine->conns[slot];
    while (conn->open && conn_flush(engine, conn)) continue;
    conn_lose(engine, conn, 0);
}

static void begin_epoch(Engine *engine, const Command *command) {
    engine->epoch = command->id;
    engine->heartbeat_interval = command->seconds / 3;
    engine->crowded = command->detail;
    pthread_mutex_lock(&engine->lock);
    engine->max_workers = command->number < MAX_WORKERS ? command->number : MAX_WORKERS;
    pthread_mutex_unlock(&engine->lock);
    groups_expire(engine);
}

static void run_command(Engine *engine, Command *command) {
    switch (command->kind) {
    case DO_START: return call_start(engine, command->data);
    case DO_SEND: return transfer_send(engine, command->data);
    case DO_RECEIVE: return transfer_receive(engine, command->data);
    case DO_CONNECT: return conn_install(engine, command->number);
    case DO_BEGIN_EPOCH: begin_epoch(engine, command); break;
    case DO_DISCONNECT: disconnect(engine, command->number); break;
    case DO_RESERVE: reserve(engine, command->number); break;
    case DO_POST: send_frame(engine, command->number, command->data); break;
    case DO_OPEN: matcher_open(engine, command->data, command->id); break;
    case DO_CLOSE: matcher_close(engine, command->group); break;
    case DO_RELAY: matcher_relay(engine, command->group, command->id); break;
    case DO_CATCH_UP: conns_catch_up(engine, command->group); break;
    case DO_DIVERT: call_divert(engine, command->group, command->id); break;
    case DO_ABORT: group_abort(engine, command->group); break;
    case DO_FORGET: call_forget(engine, command->group, command->id); break;
    case DO_RESUME: engine_resume(engine, command); break;
    case DO_HANG_UP: engine_hang_up(engine); break;
    }
    record_free(engine, &engine->for_commands, command);
}

static int run_pending(Engine *engine) {
    if (!atomic_load_explicit(&engine->pending, memory_order_relaxed)) return 0;
    pthread_mutex_lock(&engine->lock);
    Queue inbox = queue_take(&engine->inbox), done = queue_take(&engine->jobs_done);
    /* Finished jobs come first, since they refill the workers' queue. */
    Task *job = done.head ? NULL : queue_pop(&engine->jobs);
    atomic_store_explicit(&engine->pending, engine->jobs.head != NULL, memory_order_relaxed);
    pthread_mutex_unlock(&engine->lock);
    if (job) {
        task_reduce(job);
        reductions_return(engine, job);
    }
    for (Task *task; (task = queue_pop(&done));) reductions_return(engine, task);
    for (Command *command; (command = queue_pop(&inbox));) run_command(engine, command);
    return 1;
}

static void tick(Engine *engine) {
    engine->next_tick = engine->now + TICK_SECONDS;
    engine_poll(engine, 0);
    FOR_OPEN_CONNECTIONS (conn, engine) {
        if (conn->starved && engine->now - conn->starved > STARVED_SECONDS) {
            conn_lose(engine, conn, ENOMEM);
            continue;
        }
        stream_probe(&conn->stream);
        stream_show_arena(&conn->stream, engine->arena);
        stream_trim_arena(&conn->stream);
        if (engine->now - conn->last_sent >= engine->heartbeat_interval && !conn_has_output(conn))
            send_header(engine, conn->slot, (Header){.kind = FRAME_HEARTBEAT});
    }
}

static int flush_all(Engine *engine) {
    int progress = 0;
    FOR_BUSY_CONNECTIONS (conn, engine) {
        if (conn_has_output(conn) || engine->hanging_up) progress |= conn_flush(engine, conn);
        if (conn->parting.head) progress |= parting_finish(engine, conn);
    }
    return progress;
}

/* A socket goes quiet once it is drained. A ring does so after a tick without traffic, since its
 * writer then has to send a wakeup. */
static int goes_quiet(const Engine *engine, Connection *conn) {
    if (conn->reads || conn->stream.readable || conn_has_output(conn) || conn->parting.head)
        return 0;
    if (!stream_shared(&conn->stream)) return 1;
    return engine->now - fmax(conn->last_sent, conn->last_heard) > TICK_SECONDS &&
           stream_arm(&conn->stream, 0);
}

static void sift_busy(Engine *engine) {
    int many = engine->nopen > FEW_CONNECTIONS && !engine->hanging_up, kept = 0;
    if (!many && !engine->closed.head) return;
    for (int i = 0; i < engine->nbusy; i++) {
        Connection *conn = engine->busy[i];
        conn->busy = conn->open && !(many && goes_quiet(engine, conn));
        if (conn->busy) engine->busy[kept++] = conn;
    }
    engine->nbusy = kept;
}

/* A pass that is this late shows a pause of the process, and not only a busy host. */
#define PAUSE_SECONDS 0.25

/* No driver sleeps for longer than a heartbeat's interval, unless the process is stopped. */
static void read_clock(Engine *engine) {
    double now = monotonic(), late = now - engine->now - engine->heartbeat_interval;
    if (late > PAUSE_SECONDS) engine->paused = engine->paused + late;
    engine->now = now;
}

/* Runs `first`, if any, and does a bounded share of every kind of work. Returns whether anything
 * happened. */
int engine_pass_after(Engine *engine, Command *first) {
    read_clock(engine);
    if (first) run_command(engine, first);
    if (engine->now >= engine->next_tick) tick(engine);
    int progress = run_pending(engine);
    if (engine->now >= engine->next_review) matchers_review(engine);
    progress |= flush_all(engine);
    int unpolled = engine->nsockets <= MAX_UNPOLLED_SOCKETS && engine->nbusy >= engine->nopen;
    if (!unpolled) engine_poll(engine, 0);
    FOR_BUSY_CONNECTIONS (conn, engine) {
        if (unpolled && !stream_shared(&conn->stream))
            conn->stream.readable = conn->stream.writable = 1;
        progress |= conn_receive(engine, conn);
    }
    progress |= reductions_run(engine);
    progress |= turns_advance(engine);
    progress |= flush_all(engine);
    sift_busy(engine);
    free_closed(engine);
    return progress;
}

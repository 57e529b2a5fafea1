/* Runs the engine, and stands in for the clock, the allocator and TCP's send queue. */
#include "rig.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>

/* A peer may name any size, and the host has only so much. */
#define MAX_ALLOCATION ((size_t)16 << 20)
#define HEARTBEAT_SECONDS 3

struct Rig rig;
char *table;
Arena arena;

static uint64_t mix(uint64_t x) {
    for (int i = 0; i < 2; i++) x = (x ^ x >> 31) * 0x9E3779B97F4A7C15u + 1;
    return x ^ x >> 32;
}

__attribute__((constructor)) static void fill_table(void) {
    arena_init(&arena, memfd_create("arena", 0), SIZE_MAX, 0);
    Extent *extent = arena_take(&arena, TABLE_BYTES);
    CHECK(extent && !extent->start && arena.size == TABLE_BYTES);
    table = extent_address(extent);
    for (size_t at = 0; at < TABLE_BYTES; at += sizeof(uint64_t))
        memcpy(table + at, &(uint64_t){mix(at)}, sizeof(uint64_t));
}

const char *pattern(uint64_t key) { return table + mix(key) % (TABLE_BYTES - PATTERN_BYTES); }

uint32_t draw(uint32_t limit) {
    uint32_t number = 0;
    for (uint32_t rest = limit - 1; rest && input_left(); rest >>= 8)
        number = number << 8 | *rig.input++;
    return number % limit;
}

int rig_clock_gettime(clockid_t clock, struct timespec *now) {
    *now = (struct timespec){rig.now, (rig.now - (long)rig.now) * 1e9};
    return 0;
}

/* The sockets are not TCP's, so what a peer has not read stands for what has not been sent. */
int rig_ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    int *unsent = va_arg(rest, int *), rank = 1;
    va_end(rest);
    while (rank < RANKS && !(rig.peers[rank].connected && rig.peers[rank].sockets[0] == fd)) rank++;
    CHECK(request == SIOCOUTQNSD && rank < RANKS);
    return ioctl(rig.peers[rank].sockets[1], FIONREAD, unsent);
}

static int may_allocate(size_t bytes) {
    if (rig.listener.reap) rig.listener.reap();
    if (bytes > MAX_ALLOCATION) return 0;
    return !rig.failing_allocation || --rig.failing_allocation;
}

void *rig_malloc(size_t bytes) { return may_allocate(bytes) ? malloc(bytes) : NULL; }

void *rig_realloc(void *old, size_t bytes) {
    return may_allocate(bytes) ? realloc(old, bytes) : NULL;
}

void *rig_aligned_alloc(size_t alignment, size_t bytes) {
    return may_allocate(bytes) ? aligned_alloc(alignment, bytes) : NULL;
}

int rig_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return may_allocate(bytes) ? posix_memalign(memory, alignment, bytes) : ENOMEM;
}

void *rig_mremap(void *old, size_t had, size_t bytes, int flags, ...) {
    return may_allocate(bytes) ? mremap(old, had, bytes, flags) : MAP_FAILED;
}

void rig_command(Command command) {
    Command *copy = malloc(sizeof *copy);
    *copy = command;
    CHECK(engine_command(rig.engine, copy));
}

void rig_launch(Call *call, int kind, void *data) {
    call->start = (Command){.kind = kind, .data = data};
    /* The event at its end makes the core allocate, so the call is freed at once. */
    call->state = WATCHED;
    CHECK(engine_command(rig.engine, &call->start));
}

static void begin_epoch(uint64_t epoch) {
    rig_command((Command){.kind = DO_BEGIN_EPOCH, .id = epoch, .seconds = HEARTBEAT_SECONDS});
}

void rig_begin(const uint8_t *input, size_t bytes, Listener listener) {
    rig = (struct Rig){listener, .now = 1, .input = input, .input_end = input + bytes};
    CHECK(rig.engine = engine_new());
    rig.engine->arena = &arena;
    begin_epoch(0);
    for (int rank = 1; rank < RANKS; rank++) {
        rig.peers[rank].rank = rank;
        peer_connect(&rig.peers[rank]);
    }
    rank_begin();
    rig_settle();
}

static void pass_on_events(void) {
    for (Event *event; (event = queue_pop(&rig.engine->events));) {
        if (event->kind == EVENT_LOST) {
            CHECK(rig.faulty);
            peer_close(&rig.peers[event->number]);
        }
        /* The event may be one of the engine's reserve, and the listener may outlive that. */
        Event *copy = memcpy(malloc(sizeof *copy), event, sizeof *copy);
        event->data = NULL;
        event_free(rig.engine, event);
        rig.listener.on_event(copy);
    }
    rig.listener.reap();
}

int rig_pass(void) {
    engine_poll(rig.engine, 0);
    int progress = engine_pass(rig.engine);
    pass_on_events();
    for (int rank = 1; rank < RANKS; rank++) progress |= peer_read(&rig.peers[rank]);
    return progress;
}

/* Before it rests, a driver asks for wakeups, and that must show nothing left to do. */
void rig_settle(void) {
    int passes = 0;
    do {
        engine_disarm(rig.engine);
        CHECK(++passes < 100000);
    } while (rig_pass() || rig.engine->pending);
    engine_arm(rig.engine);
}

/* These reach an envelope's patience, a tick and a heartbeat. */
void rig_wait(void) {
    rig.now += PICK(500, 2000, 20000, HEARTBEAT_SECONDS * 1000000) * 1e-6;
    rig_settle();
}

void rig_fault(void) {
    rig.faulty = 1;
    Peer *peer = draw_peer();
    switch (draw(10)) {
    case 0: return rig_command((Command){.kind = DO_ABORT, .group = GROUP});
    case 1: return begin_epoch(rig.engine->epoch + 1);
    case 2: return rig_command((Command){.kind = DO_HANG_UP});
    case 3: return rig_command((Command){.kind = DO_DISCONNECT, .number = peer->rank});
    case 4: return rig_command((Command){.kind = DO_RESERVE, .number = peer->rank});
    case 5:
        if (peer->connected) shutdown(peer->sockets[1], draw(2) ? SHUT_RDWR : SHUT_WR);
        else peer_connect(peer);
        return;
    default: rig.failing_allocation = 1 + draw(6);
    }
}

void rig_end(void) {
    rig.faulty = 1;
    rig.failing_allocation = 0;
    engine_stop(rig.engine);
    pass_on_events();
    for (int rank = 1; rank < RANKS; rank++) CHECK(!rig.peers[rank].connected);
    engine_free(rig.engine);
    CHECK(rig.matcher->references == 1);
    matcher_release(rig.matcher);
}

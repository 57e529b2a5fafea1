/* The bytes of one connection, over a TCP socket, a bundle or a pair of shared rings. Nothing here
 * blocks. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "arena.h"
#include "bundle.h"
#include "copier.h"

/* transport/connection.py sizes the shared file for the rings, the counters and the trays. */
#define RING_BYTES ((size_t)1 << 20)
#define COUNTERS_BYTES ((size_t)1 << 16)
/* A tray carries one segment, and then belongs to its reader, which fills it next while it is still
 * in that core's cache. Where segments go both ways, that is faster than two rings. */
#define TRAY_BYTES ((size_t)256 << 10)
#define TRAYS 8
#define MAX_DESCRIPTORS 1024

/* One direction's counters. Each side writes only its own lines, but for clearing a `sleeps`. */
typedef struct {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
    _Alignas(128) _Atomic uint32_t reader_sleeps;
    _Alignas(128) _Atomic uint32_t writer_sleeps;
    /* The writer gives a random number and its address in the writer's process. A reader that
     * finds it there can read that process's memory, and says so. */
    _Alignas(128) _Atomic uint64_t cookie;
    _Atomic uint64_t cookie_address, reader_has_access;
    /* The writer shows the `size` and the `used` of its arena. A reader that cannot map all of that
     * says how much it has mapped, and otherwise leaves 0 there. */
    _Atomic uint64_t arena_size, arena_used, reader_reaches;
    /* These are the serials of the valid zero-copy descriptors. The writer clears one before it
     * reuses the memory, so a reader that finds its serial here afterwards has the right bytes. */
    _Alignas(128) _Atomic uint64_t valid_serials[MAX_DESCRIPTORS];
} Counters;

typedef struct {
    Counters *counters;
    /* The ring is mapped twice in a row, so that no frame wraps. */
    char *data;
    /* These are this side's counter, and the last value seen of the other side's. */
    uint64_t own, other;
    /* A reader has shown this much of its counter. */
    uint64_t shown;
} Ring;

typedef struct {
    int fd;
    /* If there is a bundle, the bytes go through that, and `fd` is its first socket. */
    Bundle *bundle;
    /* These are what the poller last said. */
    int readable, writable, hung_up;
    /* Once it has `ended` nothing more will be read, and `error` is the errno, if any. */
    int ended, error;
    int write_closed;
    /* Over TCP, the bytes that were read ahead are staged here. */
    char *staged;
    size_t staged_start, staged_end;
    /* The rest is for shared memory. The last two copiers write results. */
    void *counters;
    Ring in, out;
    Copier to_ring, from_ring, from_arena;
    /* The tray that came last is on top of this side's own. */
    char *trays;
    uint8_t own_trays[TRAYS];
    int ntrays;
    uint64_t cookie;
    /* This is 0 until the peer's memory has been tried, and -1 if it cannot be read. */
    int peer_pid;
    /* The first `arena_bytes` of the peer's arena are mapped here, read-only. Its file had
     * `arena_size` bytes when it came. */
    char *arena;
    size_t arena_bytes, arena_size;
} Stream;

/* Borrows the sockets, and shares `bundle` unless that is NULL. `rings` and `arena` are memfds or
 * -1. Returns 0, or -1 with errno. */
int stream_open(Stream *stream, int fd, Bundle *bundle, int rings, int arena, int lower);
void stream_free(Stream *stream);

static inline int stream_shared(const Stream *stream) { return stream->counters != NULL; }

static inline int stream_sockets(const Stream *stream) {
    return stream->bundle ? stream->bundle->nlanes : 1;
}

static inline int stream_socket(const Stream *stream, int index) {
    return stream->bundle ? stream->bundle->lanes[index]->fd : stream->fd;
}

void stream_shut_down(Stream *stream, int how);

/* A bundle may take bytes for which the kernel has no room yet. They leave with later writes, or
 * with `stream_flush`, which returns whether anything happened. */
static inline int stream_backlog(const Stream *stream) {
    return stream->bundle && stream->bundle->backlog;
}

int stream_flush(Stream *stream);

/* Returns whether a write of `bytes` should start now. A ring takes a segment whole, for its reader
 * to reduce where it lies. */
int stream_has_room(Stream *stream, size_t bytes);
/* A ring shows its reader what it has after every `piece` bytes of a part. */
size_t stream_write(Stream *stream, struct iovec *parts, int count, size_t piece);

static inline char *stream_tray(const Stream *stream, int tray) {
    return stream->trays + tray * TRAY_BYTES;
}

static inline void stream_keep_tray(Stream *stream, int tray) {
    if (stream->ntrays < TRAYS) stream->own_trays[stream->ntrays++] = tray;
}

/* Gives up writing, and brings the reading to its end. What has arrived is still read: the peer's
 * last words may say why it left. */
void stream_fail(Stream *stream, int error);

/* Finds the unread bytes, in one piece. If fewer than `least` are at hand, a socket is asked for
 * more: a few if `bulky`, since a large payload is better read into its target. */
size_t stream_peek(Stream *stream, size_t least, int bulky, const char **data);
void stream_consume(Stream *stream, size_t bytes);

/* Reads into `parts`, which has room for one more entry. */
size_t stream_read(Stream *stream, struct iovec *parts, int count);

/* Finds out, once the peer has started, whether the kernel lets this process read its memory. */
void stream_probe(Stream *stream);

/* Fills `parts`, which has one spare entry, from the peer's memory. Returns 0 or an errno. */
int stream_read_private(Stream *stream, struct iovec *parts, int count, uint64_t address);

/* Tells the peer how large this node's arena is, if it has one. */
void stream_show_arena(Stream *stream, const Arena *arena);
/* Maps the peer's arena as far as these bytes, which may move it. Returns 0, EPROTO if they are not
 * in it, or another errno. The peer then names nothing beyond the mapping until it uses less. */
int stream_reach_arena(Stream *stream, uint64_t offset, size_t bytes);
/* Gives back the address space that the peer's arena no longer needs. */
void stream_trim_arena(Stream *stream);

static inline int stream_peer_may_reach(const Stream *stream, size_t end) {
    uint64_t most = stream->out.counters->reader_reaches;
    return !most || end <= most;
}

/* Asks the peer for a wakeup when it writes, or reads if `for_room`. Returns 0 if it just has. */
int stream_arm(Stream *stream, int for_room);
void stream_disarm(Stream *stream);

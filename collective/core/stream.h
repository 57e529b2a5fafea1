/* The bytes of one connection, over a TCP socket or a pair of shared rings. Nothing here blocks. */
#ifndef COLLECTIVE_STREAM_H
#define COLLECTIVE_STREAM_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "copier.h"

#define RING_BYTES ((size_t)1 << 20) /* as in transport/connection.py */
#define COUNTERS_BYTES ((size_t)1 << 16)
#define LOAN_SLOTS 1024

/* One direction's counters. Each side writes only its own lines, but for clearing a `sleeps`. */
typedef struct {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
    _Alignas(128) _Atomic uint32_t reader_sleeps;
    _Alignas(128) _Atomic uint32_t writer_sleeps;
    /* A number, and where the writer's process keeps it. A reader that finds it there can read
     * that process's memory, and says so. */
    _Alignas(128) _Atomic uint64_t cookie;
    _Atomic uint64_t cookie_address, reader_reaches;
    /* The serials of the loans that still stand. The writer clears one before it reuses the
     * memory, so a reader that finds its serial here after reading has read the right bytes. */
    _Alignas(128) _Atomic uint64_t loans[LOAN_SLOTS];
} Counters;

typedef struct {
    Counters *counters;
    char *data;          /* mapped twice in a row, so that no frame wraps */
    uint64_t own, other; /* this side's counter, and the last value seen of the other's */
} Ring;

typedef struct {
    int fd;
    int readable, writable, hung_up; /* what the poller last said */
    int ended, error;                /* nothing more will be read, and the errno if any */
    int mute;                        /* nothing more can be written */
    /* TCP: bytes read ahead. */
    char *staged;
    size_t staged_start, staged_end;
    /* Shared memory. */
    void *counters;
    Ring in, out;
    Copier to_ring, from_ring, from_arena; /* the last two write results */
    uint64_t cookie;
    int peer_pid; /* 0 until the peer's memory has been tried, and -1 if it cannot be read */
    char *arena;  /* the peer's, read-only */
    size_t arena_bytes;
} Stream;

/* Borrows `fd`. `rings` and `arena` are memfds or -1. Returns 0, or -1 with errno. */
int stream_open(Stream *stream, int fd, int rings, int arena, int lower);
void stream_free(Stream *stream);

static inline int stream_shared(const Stream *stream) { return stream->counters != NULL; }

/* Whether a write of `bytes` should start now. A ring takes a segment whole, for its reader to
 * reduce where it lies. */
int stream_has_room(Stream *stream, size_t bytes);
size_t stream_write(Stream *stream, struct iovec *parts, int count);

/* Gives up writing, and brings the reading to its end. What has arrived is still read: the peer's
 * last words may say why it left. */
void stream_fail(Stream *stream, int error);

/* The unread bytes, in one piece. If fewer than `least` are at hand, a socket is asked for more:
 * a few if `bulky`, since a large payload is better read straight to its place. */
size_t stream_peek(Stream *stream, size_t least, int bulky, const char **data);
void stream_consume(Stream *stream, size_t bytes);

/* Reads into `parts`, which has room for one more entry. */
size_t stream_read(Stream *stream, struct iovec *parts, int count);

/* Finds out, once the peer has started, whether the kernel lets this process read its memory. */
void stream_probe(Stream *stream);

/* Fills `parts`, which has room for one more entry, from the peer's memory. Returns 0 or an errno.
 */
int stream_read_private(Stream *stream, struct iovec *parts, int count, uint64_t address);

/* Ask the peer to ring when it writes, or reads if `for_room`. Returns 0 if it already has. */
int stream_arm(Stream *stream, int for_room);
void stream_disarm(Stream *stream);

#endif

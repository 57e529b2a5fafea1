/* Moves bytes over a socket, over a bundle, or through rings. stream.h describes the functions. */
#include "stream.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reduce.h"

#define STAGE_BYTES ((size_t)132 << 10)
/* A reader keeps this much room to itself, which saves it a fence for each small frame. No writer
 * waits for more than half of the ring. */
#define UNSHOWN_BYTES ((size_t)4 << 10)
#define PEEK_BYTES ((size_t)512)
/* Streaming must be this much faster. A ring's bytes are read at once, and a large result's later.
 * Ordinary stores to a ring cost up to 3 times as much from a near core, and 12 from a far one. */
#define RING_HANDICAP 5.0
/* Copying can stand in for the peers' arenas, so they get only one part in this many of a limited
 * address space. */
#define ARENAS_SHARE 4

/* This much of all peers' arenas is mapped in this process. */
static _Atomic size_t arenas_bytes;

_Static_assert(2 * sizeof(Counters) <= COUNTERS_BYTES, "the counters outgrew their pages");

static int map_ring(Ring *ring, int fd, void *counters, int side, int protection) {
    char *base = mmap(NULL, 2 * RING_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return -1;
    *ring = (Ring){.counters = (Counters *)counters + side, .data = base};
    off_t offset = COUNTERS_BYTES + side * RING_BYTES;
    for (char *half = base; half < base + 2 * RING_BYTES; half += RING_BYTES)
        if (mmap(half, RING_BYTES, protection, MAP_SHARED | MAP_FIXED, fd, offset) == MAP_FAILED)
            return -1;
    return 0;
}

int stream_open(Stream *stream, int fd, Bundle *bundle, int rings, int arena, int lower) {
    *stream = (Stream){.fd = fd, .bundle = bundle, .readable = 1, .writable = 1};
    if (bundle) bundle->references++;
    if (rings < 0) return (stream->staged = malloc(STAGE_BYTES)) ? 0 : -1;
    void *counters = mmap(NULL, COUNTERS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, rings, 0);
    if (counters == MAP_FAILED) return -1;
    stream->counters = counters;
    stream->to_ring.handicap = RING_HANDICAP;
    stream->from_ring.handicap = stream->from_arena.handicap = RESULTS_HANDICAP;
    if (map_ring(&stream->out, rings, counters, lower, PROT_READ | PROT_WRITE) < 0) return -1;
    if (map_ring(&stream->in, rings, counters, !lower, PROT_READ) < 0) return -1;
    char *trays = mmap(NULL, TRAYS * TRAY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, rings,
                       COUNTERS_BYTES + 2 * RING_BYTES);
    if (trays == MAP_FAILED) return -1;
    stream->trays = trays;
    for (int tray = lower; tray < TRAYS; tray += 2) stream_keep_tray(stream, tray);
    if (getrandom(&stream->cookie, sizeof stream->cookie, GRND_NONBLOCK) == sizeof stream->cookie) {
        stream->out.counters->cookie = stream->cookie;
        stream->out.counters->cookie_address = (uintptr_t)&stream->cookie;
    }
    if (arena < 0) return 0;
    struct stat file;
    if (fstat(arena, &file) < 0) return -1;
    /* One page is enough to hold on to the file, since a mapping grows without a descriptor. */
    char *memory = mmap(NULL, getpagesize(), PROT_READ, MAP_SHARED, arena, 0);
    if (memory == MAP_FAILED) return -1;
    madvise(memory, getpagesize(), MADV_DONTDUMP);
    stream->arena = memory;
    stream->arena_size = file.st_size;
    arenas_bytes += stream->arena_bytes = getpagesize();
    return 0;
}

void stream_free(Stream *stream) {
    free(stream->staged);
    bundle_release(stream->bundle);
    if (stream->counters) munmap(stream->counters, COUNTERS_BYTES);
    if (stream->in.data) munmap(stream->in.data, 2 * RING_BYTES);
    if (stream->out.data) munmap(stream->out.data, 2 * RING_BYTES);
    if (stream->trays) munmap(stream->trays, TRAYS * TRAY_BYTES);
    if (stream->arena) munmap(stream->arena, stream->arena_bytes);
    arenas_bytes -= stream->arena_bytes;
    *stream = (Stream){.fd = -1, .ended = 1, .write_closed = 1};
}

/* The fence pairs with stream_arm's: either the sleeper sees the new counter, or this sees it. */
static void publish(Stream *stream, _Atomic uint64_t *counter, uint64_t value,
                    _Atomic uint32_t *sleeps) {
    atomic_store_explicit(counter, value, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(sleeps, memory_order_relaxed) && atomic_exchange(sleeps, 0))
        send(stream->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Both of these clamp what the peer's counter claims, so it can send no access out of the ring. */
static size_t ring_room(Ring *ring, size_t wanted) {
    if (ring->own - ring->other + wanted > RING_BYTES)
        ring->other = atomic_load_explicit(&ring->counters->read, memory_order_acquire);
    return RING_BYTES - smaller(ring->own - ring->other, RING_BYTES);
}

static size_t ring_unread(Ring *ring) {
    ring->other = atomic_load_explicit(&ring->counters->written, memory_order_acquire);
    return smaller(ring->other - ring->own, RING_BYTES);
}

int stream_has_room(Stream *stream, size_t bytes) {
    if (!stream_shared(stream)) return stream->writable;
    size_t wanted = smaller(bytes, RING_BYTES / 2);
    return ring_room(&stream->out, wanted) >= wanted;
}

size_t stream_write(Stream *stream, struct iovec *parts, int count, size_t piece) {
    size_t wanted = 0, written = 0;
    for (int i = 0; i < count; i++) wanted += parts[i].iov_len;
    if (stream_shared(stream)) {
        Ring *ring = &stream->out;
        Counters *counters = ring->counters;
        _Atomic uint32_t *sleeps = &counters->reader_sleeps;
        size_t room = ring_room(ring, wanted);
        char *at = ring->data + ring->own % RING_BYTES;
        for (int i = 0; i < count && written < room; i++) {
            size_t bytes = smaller(parts[i].iov_len, room - written);
            for (size_t done = 0, run; done < bytes; done += run, written += run) {
                if (done) publish(stream, &counters->written, ring->own + written, sleeps);
                run = smaller(bytes - done, piece);
                copier_copy(&stream->to_ring, at + written, (char *)parts[i].iov_base + done, run);
            }
        }
        ring->own += written;
        /* The next small frame then need not wait for its lines. */
        for (size_t line = 1; line <= 2; line++) __builtin_prefetch(at + written + 64 * line, 1);
        if (written) publish(stream, &counters->written, ring->own, sleeps);
        return written;
    }
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t result = stream->bundle ? bundle_write(stream->bundle, parts, count)
                                    : sendmsg(stream->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (result >= 0) return result;
    if (errno == EAGAIN) stream->writable = 0;
    else if (errno != EINTR) stream_fail(stream, errno);
    return 0;
}

int stream_flush(Stream *stream) {
    int moved = stream->writable ? bundle_flush(stream->bundle) : 0;
    if (moved < 0) stream_fail(stream, errno);
    return moved != 0;
}

void stream_shut_down(Stream *stream, int how) {
    for (int i = 0; i < stream_sockets(stream); i++) shutdown(stream_socket(stream, i), how);
}

void stream_fail(Stream *stream, int error) {
    stream->error = error;
    stream->write_closed = stream->readable = stream->hung_up = 1;
    stream_shut_down(stream, SHUT_RDWR);
}

static size_t receive(Stream *stream, struct iovec *parts, int count) {
    if (!stream->readable || stream->ended) return 0;
    size_t wanted = 0;
    for (int i = 0; i < count; i++) wanted += parts[i].iov_len;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t result = stream->bundle ? bundle_read(stream->bundle, parts, count)
                     : count == 1   ? recv(stream->fd, parts->iov_base, wanted, MSG_DONTWAIT)
                                    : recvmsg(stream->fd, &message, MSG_DONTWAIT);
    if (stream->bundle && stream->bundle->ending) stream->hung_up = 1;
    if (result > 0) {
        /* A short read drained the socket, but an end that came with it raises no new edge. */
        if ((size_t)result < wanted && !stream->hung_up) stream->readable = 0;
        return result;
    }
    if (result < 0 && errno == EAGAIN) {
        stream->readable = 0;
    } else if (result == 0 || errno != EINTR) {
        stream->ended = 1;
        /* A refused record is the cause of any reset that a write has met. */
        if (result < 0 && (!stream->error || errno == EBADMSG)) stream->error = errno;
    }
    return 0;
}

size_t stream_peek(Stream *stream, size_t least, int bulky, const char **data) {
    if (stream_shared(stream)) {
        *data = stream->in.data + stream->in.own % RING_BYTES;
        size_t unread = ring_unread(&stream->in);
        if (unread >= least || !stream->readable) return unread;
        char wakeups[64];
        receive(stream, &(struct iovec){wakeups, sizeof wakeups}, 1);
        /* What the peer wrote before it left comes first. Its end is seen again afterwards. */
        if ((unread = ring_unread(&stream->in)) >= least) stream->ended = 0;
        return unread;
    }
    size_t held = stream->staged_end - stream->staged_start;
    if (held < least) {
        memmove(stream->staged, stream->staged + stream->staged_start, held);
        struct iovec part = {stream->staged + held, (bulky ? PEEK_BYTES : STAGE_BYTES) - held};
        held += receive(stream, &part, 1);
        stream->staged_start = 0;
        stream->staged_end = held;
    }
    *data = stream->staged + stream->staged_start;
    return held;
}

void stream_consume(Stream *stream, size_t bytes) {
    Ring *ring = &stream->in;
    if (!stream_shared(stream)) stream->staged_start += bytes;
    else if ((ring->own += bytes) - ring->shown >= UNSHOWN_BYTES)
        publish(stream, &ring->counters->read, ring->shown = ring->own,
                &ring->counters->writer_sleeps);
}

size_t stream_read(Stream *stream, struct iovec *parts, int count) {
    if (stream_shared(stream) || stream->staged_end > stream->staged_start) {
        const char *data;
        size_t held = stream_peek(stream, 1, 1, &data), copied = 0;
        for (int i = 0; i < count && copied < held; i++) {
            size_t bytes = smaller(parts[i].iov_len, held - copied);
            copy_bytes(parts[i].iov_base, data + copied, bytes);
            copied += bytes;
        }
        if (copied) stream_consume(stream, copied);
        return copied;
    }
    size_t wanted = 0;
    for (int i = 0; i < count; i++) wanted += parts[i].iov_len;
    parts[count] = (struct iovec){stream->staged, PEEK_BYTES}; /* The next header comes free. */
    size_t got = receive(stream, parts, count + 1), placed = smaller(got, wanted);
    stream->staged_start = 0;
    stream->staged_end = got - placed;
    return placed;
}

/* The cookie is read last in the same system call. It shows that the pid is still the peer's. */
int stream_read_private(Stream *stream, struct iovec *parts, int count, uint64_t address) {
    const Counters *theirs = stream->in.counters;
    uint64_t cookie;
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    parts[count] = (struct iovec){&cookie, sizeof cookie};
    struct iovec remote[] = {{(void *)(uintptr_t)address, bytes},
                             {(void *)(uintptr_t)theirs->cookie_address, sizeof cookie}};
    ssize_t got = process_vm_readv(stream->peer_pid, parts, count + 1, remote, 2, 0);
    if (got != (ssize_t)(bytes + sizeof cookie)) return got < 0 ? errno : EFAULT;
    return cookie == theirs->cookie ? 0 : ESRCH;
}

void stream_probe(Stream *stream) {
    if (!stream_shared(stream) || stream->peer_pid || !stream->in.counters->cookie_address) return;
    struct ucred peer = {0};
    struct iovec room[1];
    getsockopt(stream->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    stream->peer_pid = peer.pid; /* This is 0 from another pid namespace. */
    if (peer.pid && !stream_read_private(stream, room, 0, 0))
        stream->in.counters->reader_has_access = 1;
    else stream->peer_pid = -1;
}

/* The peer reads this line of the counters, so it is written only when it changes. */
void stream_show_arena(Stream *stream, const Arena *arena) {
    if (!arena || !stream_shared(stream)) return;
    Counters *counters = stream->out.counters;
    if (counters->arena_size != arena->size) counters->arena_size = arena->size;
    if (counters->arena_used != arena->used) counters->arena_used = arena->used;
}

static int resize_arena(Stream *stream, size_t bytes) {
    struct rlimit limit;
    size_t others = arenas_bytes - stream->arena_bytes;
    if (bytes > stream->arena_bytes && !getrlimit(RLIMIT_AS, &limit) &&
        bytes + others > limit.rlim_cur / ARENAS_SHARE)
        return ENOMEM;
    char *memory = mremap(stream->arena, stream->arena_bytes, bytes, MREMAP_MAYMOVE);
    if (memory == MAP_FAILED) return ENOMEM;
    arenas_bytes += bytes - stream->arena_bytes;
    stream->arena = memory;
    stream->arena_bytes = bytes;
    return 0;
}

int stream_reach_arena(Stream *stream, uint64_t offset, size_t bytes) {
    Counters *counters = stream->in.counters;
    uint64_t size = counters->arena_size, used = counters->arena_used;
    if (size < stream->arena_size) size = stream->arena_size;
    if (!stream->arena || offset >= size || bytes > size - offset) return EPROTO;
    if (offset + bytes <= stream->arena_bytes) return 0;
    int error = resize_arena(stream, offset + bytes > used ? size : smaller(used, size));
    if (error) counters->reader_reaches = stream->arena_bytes;
    return error;
}

void stream_trim_arena(Stream *stream) {
    if (!stream->arena) return;
    Counters *counters = stream->in.counters;
    size_t used = counters->arena_used, page = getpagesize();
    if (used <= stream->arena_bytes && counters->reader_reaches) counters->reader_reaches = 0;
    if (used < page) used = page;
    if (used <= stream->arena_bytes / 2) resize_arena(stream, used);
}

int stream_arm(Stream *stream, int for_room) {
    if (!stream_shared(stream)) return 1;
    uint64_t written = stream->in.other, read = stream->out.other;
    atomic_store_explicit(&stream->in.counters->reader_sleeps, 1, memory_order_relaxed);
    if (for_room)
        atomic_store_explicit(&stream->out.counters->writer_sleeps, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load(&stream->in.counters->written) == written &&
           !(for_room && atomic_load(&stream->out.counters->read) != read);
}

void stream_disarm(Stream *stream) {
    if (!stream_shared(stream)) return;
    atomic_store_explicit(&stream->in.counters->reader_sleeps, 0, memory_order_relaxed);
    atomic_store_explicit(&stream->out.counters->writer_sleeps, 0, memory_order_relaxed);
}

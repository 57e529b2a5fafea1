/* Spreads a stream over lanes, and puts it together again. bundle.h describes the functions. */
#include "bundle.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "reduce.h"

/* Whatever waits in a slow lane holds up all that follows it. So stripes are short, and a socket
 * takes only a little more than it can send at once. */
#define STRIPE_BYTES (((size_t)64 << 10) - sizeof(Stripe))
#define LOW_WATER_BYTES (128 << 10)
/* An early stripe waits in its socket. A buffer that has yet to grow would then stall the sender,
 * whose congestion control would take that for the path's limit. */
#define FIRST_WINDOW_BYTES (1 << 20)
/* One call moves about this much at most, so that its caller can see to other work. */
#define TURN_BYTES ((size_t)1 << 20)

/* A position in an array of parts. */
typedef struct {
    const struct iovec *part, *end;
    size_t done;
} Position;

/* Describes up to `bytes` from the position on, and returns the number of parts. */
static int slice(Position at, size_t bytes, struct iovec *parts, size_t *covered) {
    int count = 0;
    for (*covered = 0; at.part < at.end && *covered < bytes && count < LANE_PARTS; at.part++) {
        size_t run = smaller(at.part->iov_len - at.done, bytes - *covered);
        if (run) parts[count++] = (struct iovec){(char *)at.part->iov_base + at.done, run};
        *covered += run;
        at.done = 0;
    }
    return count;
}

static void advance(Position *at, size_t bytes) {
    for (at->done += bytes; at->part < at->end && at->done >= at->part->iov_len; at->part++)
        at->done -= at->part->iov_len;
}

static size_t total_bytes(const struct iovec *parts, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    return bytes;
}

static ssize_t fail(int error) { return errno = error, -1; }

Bundle *bundle_new(int fd) {
    Bundle *bundle = malloc(sizeof *bundle);
    Lane *lane = bundle ? lane_new(fd) : NULL;
    if (!lane) return free(bundle), NULL;
    *bundle = (Bundle){.references = 1, .nlanes = 1, .lanes = {lane}};
    return bundle;
}

void bundle_release(Bundle *bundle) {
    if (!bundle || --bundle->references) return;
    for (int i = 0; i < bundle->nlanes; i++) lane_free(bundle->lanes[i]);
    free(bundle);
}

/* What a lane has carried by itself is no part of the bundle's bytes. */
static void enlist(Lane *lane) {
    lane->first_write = lane->nwrites;
    setsockopt(lane->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){LOW_WATER_BYTES}, sizeof(int));
    /* Linux grows the buffer to fit this mark, and unlike with SO_RCVBUF goes on tuning it. */
    setsockopt(lane->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){FIRST_WINDOW_BYTES}, sizeof(int));
    setsockopt(lane->fd, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int));
}

void bundle_join(Bundle *bundle, Bundle *other) {
    if (bundle->nlanes == 1) enlist(bundle->lanes[0]);
    enlist(bundle->lanes[bundle->nlanes++] = other->lanes[0]);
    bundle->written = bundle->read = 0;
    bundle->backlog |= other->backlog;
    other->nlanes = 0;
}

/* Asks the kernel which of the full lanes have room again, and flushes those. */
static int look_for_room(Bundle *bundle) {
    struct pollfd watched[MAX_LANES];
    int moved = 0;
    for (int i = 0; i < bundle->nlanes; i++)
        watched[i] =
            (struct pollfd){bundle->lanes[i]->full ? bundle->lanes[i]->fd : -1, POLLOUT, 0};
    while (poll(watched, bundle->nlanes, 0) < 0 && errno == EINTR) continue;
    bundle->backlog = 0;
    for (int i = 0; i < bundle->nlanes; i++) {
        Lane *lane = bundle->lanes[i];
        uint64_t before = lane->handed;
        if (watched[i].revents && !bundle->write_error) bundle->write_error = lane_flush(lane);
        moved |= lane->handed > before;
        bundle->backlog |= lane->full;
    }
    return moved;
}

int bundle_flush(Bundle *bundle) {
    int moved = bundle->backlog && !bundle->write_error && look_for_room(bundle);
    return bundle->write_error ? fail(bundle->write_error) : moved;
}

static Lane *next_with_room(Bundle *bundle) {
    for (int i = 1; i <= bundle->nlanes; i++) {
        int index = (bundle->writing + i) % bundle->nlanes;
        if (!lane_backlog(bundle->lanes[index])) return bundle->lanes[bundle->writing = index];
    }
    return NULL;
}

ssize_t bundle_write(Bundle *bundle, const struct iovec *parts, int count) {
    int striped = bundle->nlanes > 1;
    size_t wanted = total_bytes(parts, count), most = striped ? STRIPE_BYTES : LANE_BYTES, done = 0;
    Position at = {parts, parts + count, 0};
    bundle_flush(bundle);
    for (Lane *lane; done < smaller(wanted, TURN_BYTES) && !bundle->write_error &&
                     (lane = next_with_room(bundle));) {
        /* The pieces are of one size, so that no small one is left over. */
        size_t left = wanted - done, pieces = (left + most - 1) / most, bytes;
        struct iovec piece[1 + LANE_PARTS];
        int used = slice(at, (left + pieces - 1) / pieces, piece + 1, &bytes);
        Stripe stripe = {bundle->written, bytes};
        piece[0] = (struct iovec){&stripe, sizeof stripe};
        bundle->write_error = lane_write(lane, piece + !striped, used + striped, bundle->written);
        if (bundle->write_error) break;
        bundle->backlog |= lane->full;
        bundle->written += bytes;
        done += bytes;
        advance(&at, bytes);
    }
    if (done || !wanted) return done;
    return fail(bundle->write_error ? bundle->write_error : EAGAIN);
}

uint64_t bundle_unsent(Bundle *bundle) {
    uint64_t first = bundle->written;
    for (int i = 0; i < bundle->nlanes; i++)
        first = smaller(first, lane_first_unsent(bundle->lanes[i]));
    return bundle->written - first;
}

static int has_head(const Bundle *bundle, int index) {
    return bundle->heads[index].bytes == sizeof(Stripe);
}

static int awaits_head(const Bundle *bundle, int index) {
    return !has_head(bundle, index) && !bundle->lanes[index]->ended;
}

static void read_head(Bundle *bundle, int index) {
    __auto_type head = &bundle->heads[index];
    Lane *lane = bundle->lanes[index];
    for (size_t got = 1; got && !has_head(bundle, index); head->bytes += got) {
        struct iovec rest = {(char *)&head->stripe + head->bytes, sizeof(Stripe) - head->bytes};
        got = lane_read(lane, &rest, 1);
    }
    if (has_head(bundle, index) && (!head->stripe.length || head->stripe.length > STRIPE_BYTES))
        head->bytes = 0, lane->ended = 1, lane->error = EPROTO;
    bundle->ending |= lane->ended;
}

/* Finds the lane whose stripe is due, among those that have not been found drained. */
static int find_due(Bundle *bundle) {
    for (int i = 0; i < bundle->nlanes; i++) {
        int index = (bundle->reading + i) % bundle->nlanes;
        if (awaits_head(bundle, index) && !bundle->lanes[index]->drained) read_head(bundle, index);
        if (has_head(bundle, index) && bundle->heads[index].stripe.offset == bundle->read)
            return bundle->reading = index, 1;
    }
    return 0;
}

/* Asks the kernel which of the drained lanes have more. Returns whether any has. */
static int look_for_heads(Bundle *bundle) {
    struct pollfd watched[MAX_LANES];
    int ready;
    for (int i = 0; i < bundle->nlanes; i++)
        watched[i] = (struct pollfd){awaits_head(bundle, i) ? bundle->lanes[i]->fd : -1, POLLIN, 0};
    while ((ready = poll(watched, bundle->nlanes, 0)) < 0 && errno == EINTR) continue;
    for (int i = 0; i < bundle->nlanes; i++)
        if (watched[i].revents) bundle->lanes[i]->drained = 0;
    return ready > 0;
}

/* Nothing can be read now. Returns 0 at the end of the stream, and else -1 with errno. */
static ssize_t obstacle(const Bundle *bundle, const Lane *due) {
    int error = 0, may_come = 0, is_astray = 0;
    for (int i = 0; i < bundle->nlanes; i++) {
        if (error != EBADMSG && bundle->lanes[i]->error) error = bundle->lanes[i]->error;
        may_come |= awaits_head(bundle, i);
        is_astray |= has_head(bundle, i) && bundle->heads[i].stripe.offset < bundle->read;
    }
    /* A lane that has failed may have lost a stripe, so nothing more is waited for. */
    if (error || is_astray) return fail(error ? error : EPROTO);
    if (due ? !due->ended : may_come) return fail(EAGAIN);
    if (!bundle->ending) return fail(EPROTO);
    /* The kernel reports a reset only once, and a write may have been the one to learn of it. */
    return bundle->write_error && bundle->write_error != EPIPE ? fail(bundle->write_error) : 0;
}

ssize_t bundle_read(Bundle *bundle, const struct iovec *parts, int count) {
    int striped = bundle->nlanes > 1;
    size_t wanted = total_bytes(parts, count), done = 0;
    Position at = {parts, parts + count, 0};
    Lane *lane = NULL;
    while (done < wanted) {
        lane = NULL;
        if (striped && !find_due(bundle) && !(look_for_heads(bundle) && find_due(bundle))) break;
        __auto_type head = &bundle->heads[bundle->reading];
        struct iovec piece[LANE_PARTS];
        size_t bytes;
        int used = slice(at, striped ? head->stripe.length : wanted, piece, &bytes);
        size_t got = lane_read(lane = bundle->lanes[bundle->reading], piece, used);
        bundle->ending |= lane->ended;
        bundle->read += got;
        done += got;
        head->stripe.offset += got;
        if (striped && !(head->stripe.length -= got)) head->bytes = 0;
        if (got < bytes) break;
        advance(&at, got);
    }
    return done || !wanted ? (ssize_t)done : obstacle(bundle, lane);
}

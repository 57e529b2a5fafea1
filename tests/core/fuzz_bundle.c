/* One bundle writes to another, through relays that the input works lane by lane.
 *
 * Each end acts only when an edge of its sockets, or its last call, says that it may, as the engine
 * does. So a lost wakeup shows as bytes that never arrive. What arrives must be what was written,
 * and under TLS that holds even if a relay spoils bytes. */
#include <errno.h>
#include <math.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "rig.h"

enum { LANES = 4, MOST_PARTS = 200, RELAY_BYTES = 200 << 10 };

typedef struct {
    Bundle *bundle;
    int poller, may_act, hung_up;
    /* The relay holds the other ends of the lanes' sockets. */
    int sockets[LANES], relays[LANES];
    size_t done;
} End;

static struct {
    End writer, reader;
    int lanes, is_encrypted, is_spoilt, is_cut, ended, error;
} run;

static const Cipher *cipher;
static char buffer[1 << 20];

static size_t draw_size(void) { return 1 + draw(PICK(1, 50, 20000, 70000, 300000)); }

/* Passes on up to `bytes` of what `to` has room for, and returns how many. */
static size_t pass(int from, int to, size_t bytes) {
    ssize_t held = recv(from, buffer, smaller(bytes, RELAY_BYTES), MSG_PEEK);
    if (!held) shutdown(to, SHUT_WR);
    ssize_t sent = held > 0 ? send(to, buffer, held, MSG_NOSIGNAL) : 0;
    return sent > 0 ? recv(from, buffer, sent, 0) : 0;
}

static size_t relay(int lane, size_t bytes) {
    return pass(run.writer.relays[lane], run.reader.relays[lane], bytes);
}

static Bundle *lane_begin(End *end, int lane, uint64_t renewal) {
    int pair[2], room = PICK(4 << 10, 200 << 10);
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair));
    setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    end->sockets[lane] = pair[0], end->relays[lane] = pair[1];
    struct epoll_event edges = {EPOLLET | (end == &run.writer ? EPOLLOUT : EPOLLIN | EPOLLRDHUP)};
    CHECK(!epoll_ctl(end->poller, EPOLL_CTL_ADD, pair[0], &edges));
    Bundle *bundle = bundle_new(pair[0]);
    Keying keying = {{1}, end == &run.writer, renewal, INFINITY};
    CHECK(!run.is_encrypted || !lane_encrypt(bundle->lanes[0], cipher, &keying));
    return bundle;
}

static void add_lane(int lane) {
    uint64_t renewal = PICK(1, 3, 1 << 16);
    Bundle *near = lane_begin(&run.writer, lane, renewal);
    Bundle *far = lane_begin(&run.reader, lane, renewal);
    for (int turn = 0, over = !run.is_encrypted; !over; turn++) {
        CHECK(turn < 3);
        over = lane_shake_hands(near->lanes[0]);
        relay(lane, RELAY_BYTES);
        over &= lane_shake_hands(far->lanes[0]);
        pass(run.reader.relays[lane], run.writer.relays[lane], RELAY_BYTES);
    }
    if (!lane) return (void)(run.writer.bundle = near, run.reader.bundle = far);
    bundle_join(run.writer.bundle, near), bundle_release(near);
    bundle_join(run.reader.bundle, far), bundle_release(far);
}

static int may_act(End *end) {
    struct epoll_event events[LANES];
    for (int i = epoll_wait(end->poller, events, LANES, 0); i-- > 0; end->may_act = 1)
        end->hung_up |= events[i].events & (EPOLLRDHUP | EPOLLHUP);
    return end->may_act;
}

/* Cuts up to `*bytes` at `data` into parts, of which some may be empty. */
static int cut(char *data, size_t *bytes, struct iovec *parts) {
    size_t done = 0, most = PICK(1 << 20, 1 << 20, 40000, 300, 1);
    int count = 0;
    for (; count < MOST_PARTS && done < *bytes; done += parts[count++].iov_len) {
        size_t length = count % 7 == 3 ? 0 : count % 2 ? most : smaller(40, most);
        parts[count] = (struct iovec){data + done, smaller(length, *bytes - done)};
    }
    *bytes = done;
    return count;
}

static void write_some(size_t bytes) {
    End *end = &run.writer;
    struct iovec parts[MOST_PARTS];
    if (end->done + bytes > PATTERN_BYTES || !may_act(end)) return;
    int count = cut((char *)pattern(0) + end->done, &bytes, parts);
    ssize_t taken = bundle_write(end->bundle, parts, count);
    CHECK(taken > 0 ? (size_t)taken <= bytes : errno == EAGAIN);
    if (taken > 0) end->done += taken;
    else end->may_act = 0;
}

static int flush(void) {
    int moved = may_act(&run.writer) ? bundle_flush(run.writer.bundle) : 0;
    CHECK(moved >= 0);
    return moved;
}

static int read_some(size_t bytes) {
    End *end = &run.reader;
    struct iovec parts[MOST_PARTS];
    if (run.ended || !may_act(end)) return 0;
    int count = cut(buffer, &bytes, parts);
    ssize_t got = bundle_read(end->bundle, parts, count);
    if (got < 0 && errno == EAGAIN) return end->may_act = 0;
    if (got <= 0) return run.error = got ? errno : 0, run.ended = 1;
    int is_right =
        end->done + got <= run.writer.done && !memcmp(buffer, pattern(0) + end->done, got);
    CHECK(is_right || (run.is_spoilt && !run.is_encrypted));
    end->done += got;
    if ((size_t)got < bytes && !end->hung_up && !end->bundle->ending) end->may_act = 0;
    return 1;
}

/* Drops, alters or repeats the next bytes of a lane. */
static void spoil_lane(int lane) {
    int from = run.writer.relays[lane], to = run.reader.relays[lane], how = draw(3);
    ssize_t held = recv(from, buffer, smaller(draw_size(), RELAY_BYTES), how == 2 ? MSG_PEEK : 0);
    if (held <= 0) return;
    run.is_spoilt = 1;
    if (how == 1) buffer[draw(held)] ^= 1 + draw(255);
    if (how) send(to, buffer, held, MSG_NOSIGNAL);
}

static void act(int may_misbehave) {
    int lane = draw(run.lanes);
    switch (draw(may_misbehave ? 12 : 10)) {
    case 0 ... 2: return write_some(draw_size());
    case 3: return (void)flush();
    case 4 ... 6: return (void)relay(lane, draw_size());
    case 7 ... 9: return (void)read_some(draw_size());
    case 10: return spoil_lane(lane);
    default: run.is_cut = 1, shutdown(run.reader.relays[lane], SHUT_WR);
    }
}

static void settle(void) {
    for (int moved = 1; moved;) {
        moved = flush() | read_some(1 << 18);
        for (int lane = 0; lane < run.lanes; lane++) moved |= relay(lane, RELAY_BYTES) > 0;
    }
}

static void end_close(End *end) {
    bundle_release(end->bundle);
    close(end->poller);
    for (int lane = 0; lane < run.lanes; lane++)
        close(end->sockets[lane]), close(end->relays[lane]);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    CHECK(cipher || (cipher = cipher_load()));
    rig = (struct Rig){.input = input, .input_end = input + bytes};
    memset(&run, 0, sizeof run);
    run.writer = (End){.poller = epoll_create1(0), .may_act = 1};
    run.reader = (End){.poller = epoll_create1(0), .may_act = 1};
    run.lanes = 1 + draw(LANES);
    run.is_encrypted = draw(2);
    int may_misbehave = draw(3) == 2;
    for (int lane = 0; lane < run.lanes; lane++) add_lane(lane);
    while (input_left()) act(may_misbehave);
    settle();
    int is_whole = !run.is_spoilt && !run.is_cut;
    CHECK(!is_whole || (!run.ended && run.reader.done == run.writer.done));
    for (int lane = 0; lane < run.lanes; lane++) shutdown(run.reader.relays[lane], SHUT_WR);
    while (read_some(1 << 18)) continue;
    CHECK(run.ended && (run.is_spoilt || !run.error));
    end_close(&run.writer);
    end_close(&run.reader);
    return 0;
}

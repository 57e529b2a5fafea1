/* Moves a lane's bytes to and from its socket, through TLS if it has that. */
#include "lane.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "reduce.h"

/* This is room for the records' own bytes, a renewal of the key, and an alert. */
#define OVERHEAD_BYTES ((size_t)4 << 10)
#define READ_AHEAD_BYTES ((size_t)132 << 10)

Lane *lane_new(int fd) {
    size_t size = LANE_BYTES + OVERHEAD_BYTES;
    Lane *lane = malloc(sizeof *lane + size);
    if (lane) *lane = (Lane){.fd = fd, .out = {(char *)(lane + 1), .size = size}};
    return lane;
}

void lane_free(Lane *lane) {
    if (lane->session) lane->cipher->end(lane->session);
    free(lane->in.data);
    free(lane);
}

int lane_encrypt(Lane *lane, const Cipher *cipher, const Keying *keying) {
    if (lane->cipher) return EINVAL;
    lane->cipher = cipher;
    lane->in = (Spool){malloc(READ_AHEAD_BYTES), .size = READ_AHEAD_BYTES};
    if (lane->in.data) lane->session = cipher->begin(keying, &lane->in, &lane->out);
    if (!lane->session) lane->ended = 1, lane->error = ENOMEM;
    return lane->error;
}

/* Returns how many bytes the kernel took, or -1 with errno. */
static ssize_t hand_over(Lane *lane, struct iovec *parts, int count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent = sendmsg(lane->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN ? 0 : -1;
    lane->handed += sent;
    return sent;
}

int lane_flush(Lane *lane) {
    Spool *out = &lane->out;
    if (!lane_backlog(lane)) return 0;
    ssize_t sent = hand_over(lane, &(struct iovec){out->data + out->start, lane_backlog(lane)}, 1);
    if (sent < 0) return errno;
    out->start += sent;
    if (!(lane->full = out->start < out->end)) out->start = out->end = 0;
    return 0;
}

/* The session has refused what came. Its alert tells the other end why, if there is room. */
static void refuse(Lane *lane) {
    lane->ended = 1;
    lane->error = EBADMSG;
    lane_flush(lane);
}

/* Short parts are gathered, so that all records but the last are full. */
static int seal(Lane *lane, const struct iovec *parts, int count) {
    char gathered[RECORD_BYTES];
    size_t held = 0;
    for (int i = 0; i < count; i++)
        for (size_t done = 0, run; done < parts[i].iov_len; done += run) {
            const char *data = (const char *)parts[i].iov_base + done;
            size_t left = parts[i].iov_len - done;
            if (!held && (run = i + 1 == count ? left : left - left % RECORD_BYTES)) {
                if (lane->cipher->seal(lane->session, data, run) < 0) return -1;
                continue;
            }
            memcpy(gathered + held, data, run = smaller(left, RECORD_BYTES - held));
            if ((held += run) < RECORD_BYTES) continue;
            if (lane->cipher->seal(lane->session, gathered, held) < 0) return -1;
            held = 0;
        }
    return held ? lane->cipher->seal(lane->session, gathered, held) : 0;
}

static int write_in_the_clear(Lane *lane, struct iovec *parts, int count) {
    ssize_t sent = hand_over(lane, parts, count);
    if (sent < 0) return errno;
    for (int i = 0; i < count; i++) {
        size_t taken = smaller(sent, parts[i].iov_len), left = parts[i].iov_len - taken;
        memcpy(lane->out.data + lane->out.end, (char *)parts[i].iov_base + taken, left);
        lane->out.end += left;
        sent -= taken;
    }
    lane->full = lane->out.end > 0;
    return 0;
}

/* With too many writes to remember, the two oldest count as one. */
static void remember_write(Lane *lane, uint64_t offset) {
    if (lane->nwrites - lane->first_write == LANE_WRITES) {
        uint64_t oldest = lane->writes[lane->first_write++ % LANE_WRITES].offset;
        lane->writes[lane->first_write % LANE_WRITES].offset = oldest;
    }
    __auto_type write = &lane->writes[lane->nwrites++ % LANE_WRITES];
    write->offset = offset;
    write->end = lane->handed + lane_backlog(lane);
}

int lane_write(Lane *lane, struct iovec *parts, int count, uint64_t offset) {
    int error;
    if (!lane->cipher) error = write_in_the_clear(lane, parts, count);
    else if (lane->error) error = lane->error;
    else error = seal(lane, parts, count) < 0 ? EPROTO : lane_flush(lane);
    if (!error) remember_write(lane, offset);
    return error;
}

uint64_t lane_first_unsent(Lane *lane) {
    int unsent = 0;
    if (lane->first_write < lane->nwrites) ioctl(lane->fd, SIOCOUTQNSD, &unsent);
    for (; lane->first_write < lane->nwrites; lane->first_write++) {
        __auto_type write = &lane->writes[lane->first_write % LANE_WRITES];
        if (write->end + unsent > lane->handed) return write->offset;
    }
    return UINT64_MAX;
}

static size_t receive(Lane *lane, struct iovec *parts, int count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t got = recvmsg(lane->fd, &message, MSG_DONTWAIT);
    if (got > 0) return got;
    if (got == 0 || errno != EAGAIN) lane->ended = 1, lane->error = got ? errno : 0;
    return 0;
}

/* The session has taken all that was read ahead. */
static size_t read_ahead(Lane *lane) {
    lane->in.start = 0;
    return lane->in.end = receive(lane, &(struct iovec){lane->in.data, lane->in.size}, 1);
}

int lane_shake_hands(Lane *lane) {
    while (lane->session && !lane->ended) {
        int outcome = lane->cipher->shake_hands(lane->session);
        if (outcome < 0) refuse(lane);
        else if ((lane->error = lane_flush(lane))) lane->ended = 1;
        else if (outcome || !read_ahead(lane)) return outcome;
    }
    return 0;
}

static size_t open_records(Lane *lane, const struct iovec *parts, int count) {
    size_t total = 0;
    int may_have_more = 1;
    for (int i = 0; i < count; i++)
        for (size_t done = 0; done < parts[i].iov_len;) {
            char *to = (char *)parts[i].iov_base + done;
            ssize_t got = lane->cipher->open(lane->session, to, parts[i].iov_len - done);
            if (got < 0) return refuse(lane), total;
            done += got, total += got;
            if (got) continue;
            if ((total && !may_have_more) || !read_ahead(lane)) return total;
            may_have_more = lane->in.end == lane->in.size;
        }
    return total;
}

size_t lane_read(Lane *lane, struct iovec *parts, int count) {
    size_t wanted = 0, got = 0;
    for (int i = 0; i < count; i++) wanted += parts[i].iov_len;
    if (!lane->ended)
        got = lane->cipher ? open_records(lane, parts, count) : receive(lane, parts, count);
    lane->drained = got < wanted;
    return got;
}

/* Keeps a call that only sends from ending before its last bytes have left this host.
 *
 * Its caller may exit at once. The kernel then answers the peer's next heartbeat with a reset, and
 * discards what it had yet to send. A ring needs none of this, since the peer has it mapped. */
#include <linux/sockios.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "engine.h"

/* The socket says when it has sent everything, but not when it has sent only an earlier part. */
#define CHECK_SECONDS 5e-3

/* Takes a frame that has been written whole, if its task must wait. `end` counts the connection's
 * bytes up to its last. */
int parting_take(Connection *conn, Frame *frame, uint64_t end) {
    const Task *task = frame->task;
    if (!task || stream_shared(&conn->stream)) return 0;
    if (instr_elements(task->instr, task->step + 1)) return 0;
    /* A bundle's backlog would end with the process, whatever kind of call it belongs to. */
    if (!plan_only_sends(task->call->plan) && !stream_backlog(&conn->stream)) return 0;
    frame->serial = end;
    frame->done = 0; /* Nothing of it is left to write if its call is aborted. */
    queue_push(&conn->parting, &frame->item);
    return 1;
}

/* While this is on, the socket counts as writable only once it has nothing left to send. */
void parting_watch(Connection *conn, int on) {
    int fd = conn->stream.fd;
    conn->watches_unsent = on;
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &on, sizeof on);
    if (!on) return;
    /* Setting this again sends what the kernel has held back in the hope of more. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    /* The kernel raises an edge only for a socket that has been found not to be writable. */
    poll(&(struct pollfd){fd, POLLOUT, 0}, 1, 0);
}

static uint64_t unsent_bytes(const Stream *stream) {
    if (stream->bundle) return bundle_unsent(stream->bundle);
    int unsent = 0;
    ioctl(stream->fd, SIOCOUTQNSD, &unsent);
    return unsent;
}

/* Completes the tasks whose bytes have left. Returns whether anything happened. */
int parting_finish(Engine *engine, Connection *conn) {
    uint64_t unsent = unsent_bytes(&conn->stream);
    int progress = 0;
    for (Frame *frame; (frame = (Frame *)conn->parting.head); progress = 1) {
        if (frame->serial + unsent > conn->written) {
            engine->next_review = fmin(engine->next_review, engine->now + CHECK_SECONDS);
            if (conn->watches_unsent || conn_has_output(conn)) break;
            /* Several lanes have a low-water mark of their own, so they are left to the timer. */
            if (stream_sockets(&conn->stream) > 1) break;
            parting_watch(conn, 1);
            return 1;
        }
        Task *task = frame->task;
        frame_free(queue_pop(&conn->parting));
        task_complete(engine, task);
    }
    return progress;
}

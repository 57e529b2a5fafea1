/* Queues frames for a connection and writes them, several at a time when they are small. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "engine.h"

#define BATCH_BYTES ((size_t)96 << 10)
#define MAX_PARTS 128
#define PIECE_BYTES ((size_t)32 << 10)
#define MIN_TRAY_BYTES ((size_t)8 << 10)
#define MAX_READS_FIRST 4
#define MIN_ZERO_COPY_STEPS 2
#define MIN_ZERO_COPY_BYTES ((size_t)32 << 10)

static size_t frame_bytes(const Frame *frame) {
    return sizeof(Header) + (frame->header.flags & FLAG_TRAY ? 0 : frame->header.length);
}

static void frame_own(Frame *frame, char *data, size_t bytes) {
    frame->owned = (Piece){data, 0, bytes};
    frame->payload = (Cursor){&frame->owned, 0};
}

/* Returns a frame with room for its payload, or NULL. */
Frame *frame_new(Header header) {
    Frame *frame = malloc(sizeof *frame + header.length);
    if (!frame) return NULL;
    *frame = (Frame){.header = header};
    frame_own(frame, frame->bytes, header.length);
    return frame;
}

void frame_free(Frame *frame) {
    if (frame->owned.data != frame->bytes) free(frame->owned.data);
    free(frame);
}

/* Describes up to `bytes` from the cursor in at most `room` parts, and returns their number. The
 * cursor keeps its offset, but catches up on its piece, so that no later call searches again. */
int cursor_parts(Cursor *from, size_t bytes, struct iovec *parts, int room, size_t *covered) {
    size_t run;
    if (bytes) cursor_locate(from, &run);
    Cursor at = *from;
    int count = 0;
    for (*covered = 0; *covered < bytes && count < room; *covered += run) {
        char *data = cursor_take(&at, bytes - *covered, &run);
        parts[count++] = (struct iovec){data, run};
    }
    return count;
}

/* A frame for a connection that has gone is dropped. Its call stalls until the node aborts it. */
static void enqueue(Engine *engine, Connection *conn, int queue, Frame *frame) {
    if (conn->open ? conn->stream.write_closed : !conn->reserved) {
        if (frame) frame_free(frame);
        return;
    }
    if (frame) queue_push(&conn->queued[queue], &frame->item);
    else if (conn->open) stream_fail(&conn->stream, ENOMEM);
    else return conn_lose(engine, conn, ENOMEM); /* No later frame may follow the missing one. */
    conn_stir(engine, conn);
    if (conn->open || conn->wanted) return;
    conn->wanted = 1;
    engine_emit(engine, (Event){.kind = EVENT_WANTED, .number = conn->slot});
}

void send_frame(Engine *engine, int slot, Frame *frame) {
    enqueue(engine, &engine->conns[slot], QUEUE_CONTROL, frame);
}

void send_header(Engine *engine, int slot, Header header) {
    send_frame(engine, slot, frame_new(header));
}

/* A reduction's segments are likely to be in this core's cache. The peer reads them faster from the
 * ring if that is the innermost cache, as in a short call, or if its own core is on another die. */
static int ring_is_faster(const Engine *engine, const Connection *conn, const Task *task) {
    return task->call->plan->steps < MIN_ZERO_COPY_STEPS ||
           !copier_finds_cache_near(&conn->stream.to_ring, engine->now);
}

/* A caller that only waits for this one transfer may as well do half of its work. The peer copies
 * from the ring, as it is filled, faster than the kernel copies from this process. */
static int sender_is_idle(const Engine *engine, const Task *task) {
    return engine->awaited == task->call && engine->active == 1 && !engine->crowded &&
           plan_only_sends(task->call->plan);
}

/* Sends a descriptor that lets the peer read a segment where it lies, which saves a copy: in the
 * arena or, if its bytes are only moved, through the kernel. Returns 0 if it must go as DATA. */
static int send_zero_copy(Engine *engine, Connection *conn, Task *task, Header header, Cursor at) {
    if (!conn->open || !conn->unacked || !task->call->agreed || header.length < MIN_ZERO_COPY_BYTES)
        return 0;
    size_t run;
    const char *address = cursor_locate(&at, &run);
    if (run < header.length) return 0;
    Descriptor desc = {(uintptr_t)address, conn->last_serial + 1};
    if (conn->unacked[desc.serial % MAX_DESCRIPTORS]) return 0;
    int moved = task->instr->sources->format == FORMAT_UINT8;
    if (!moved && ring_is_faster(engine, conn, task)) return 0;
    size_t offset;
    if (arena_locate(engine->arena, address, header.length, &offset) &&
        stream_peer_may_reach(&conn->stream, offset + header.length)) {
        desc.offset = offset;
        stream_show_arena(&conn->stream, engine->arena);
    } else {
        if (!moved || !conn->stream.out.counters->reader_has_access) return 0;
        if (sender_is_idle(engine, task)) return 0;
        header.flags |= FLAG_PRIVATE;
    }
    header.kind = FRAME_ZERO_COPY;
    header.length = sizeof desc;
    Frame *frame = frame_new(header);
    if (!frame) return 0;
    memcpy(frame->owned.data, &desc, sizeof desc);
    if (!moved) conn->stream.to_ring.warm = 0; /* The ring goes cold meanwhile. */
    conn->last_serial = desc.serial;
    conn->unacked[desc.serial % MAX_DESCRIPTORS] = task;
    atomic_store(&conn->stream.out.counters->valid_serials[desc.serial % MAX_DESCRIPTORS],
                 desc.serial);
    enqueue(engine, conn, QUEUE_CONTROL, frame);
    return 1;
}

void zero_copy_acked(Engine *engine, Connection *conn, const Header *header) {
    uint64_t serial = header->call;
    size_t index = serial % MAX_DESCRIPTORS;
    Task *task = conn->unacked ? conn->unacked[index] : NULL;
    if (!task || atomic_load(&conn->stream.out.counters->valid_serials[index]) != serial) return;
    conn->unacked[index] = NULL;
    if (header->flags & FLAG_UNREAD) send_segment(engine, task);
    else task_complete(engine, task);
}

void send_segment(Engine *engine, Task *task) {
    const Instruction *instr = task->instr;
    const Call *call = task->call;
    Connection *conn = &engine->conns[instr->slot];
    size_t bytes = format_bytes(instr->sources->format, instr_elements(instr, task->step));
    Header header = {FRAME_DATA,        call->agreed ? FLAG_AGREED : 0,
                     .tag = instr->tag, .step = task->step,
                     .length = bytes,   .group = call->plan->group,
                     .call = call->id,  .digest = call->plan->digest};
    Cursor payload = task_cursor(task, instr->sources);
    int queue = instr->nafter ? QUEUE_ONWARD : QUEUE_FRESH;
    if (call->envelope) header = *call->envelope, queue = QUEUE_CONTROL;
    else if (send_zero_copy(engine, conn, task, header, payload)) return;
    Frame *frame = malloc(sizeof *frame);
    if (frame) *frame = (Frame){.header = header, .task = task, .payload = payload};
    enqueue(engine, conn, queue, frame);
}

/* The windows of several large calls would pile up in the sockets, and leave the cache. So for a
 * few passes, fresh segments wait while there is something to read. */
static int reads_first(const Engine *engine, Connection *conn) {
    if (engine->bulky < 2 || stream_shared(&conn->stream) || !conn->reads) return 0;
    if (conn->reads < MAX_READS_FIRST) return 1;
    conn->reads = 1;
    return 0;
}

/* Only a peer that sends in the same call will give the tray back. */
static void put_on_tray(Stream *stream, Frame *frame) {
    const Task *task = frame->task;
    size_t bytes = frame->header.length;
    if (!stream->ntrays || frame->header.kind != FRAME_DATA || bytes < MIN_TRAY_BYTES ||
        bytes > TRAY_BYTES || !task->call->plan->partners[task->instr->partner].nreceives)
        return;
    int tray = stream->own_trays[--stream->ntrays];
    for (size_t done = 0, run; done < bytes; done += run) {
        const char *from = cursor_take(&frame->payload, bytes - done, &run);
        copier_copy(&stream->to_ring, stream_tray(stream, tray) + done, from, run);
    }
    frame->header.flags |= FLAG_TRAY | tray << 8;
}

static void fill_batch(const Engine *engine, Connection *conn) {
    size_t bytes = 0;
    int frames = 0;
    const Queue *end = conn->queued + (reads_first(engine, conn) ? QUEUE_FRESH : QUEUE_COUNT);
    for (Queue *queue = conn->queued; queue < end; queue++)
        while (queue->head) {
            if (bytes >= BATCH_BYTES || frames++ == MAX_PARTS / 2) return;
            bytes += frame_bytes((Frame *)queue->head);
            if (!stream_has_room(&conn->stream, bytes)) return;
            put_on_tray(&conn->stream, (Frame *)queue->head);
            queue_push(&conn->sending, queue_pop(queue));
        }
}

static int batch_parts(const Connection *conn, struct iovec *parts) {
    int count = 0;
    for (Item *item = conn->sending.head; item && count < MAX_PARTS - 1; item = item->next) {
        Frame *frame = (Frame *)item;
        size_t left = frame_bytes(frame) - frame->done, covered;
        if (frame->done < sizeof(Header)) {
            parts[count++] =
                (struct iovec){(char *)&frame->header + frame->done, sizeof(Header) - frame->done};
            left = frame_bytes(frame) - sizeof(Header);
        }
        count += cursor_parts(&frame->payload, left, parts + count, MAX_PARTS - count, &covered);
        if (covered < left) break;
    }
    return count;
}

/* Bytes that are only moved can be copied out of a ring while the rest is copied in. A segment that
 * is reduced where it lies must be whole. */
static size_t piece_bytes(const Connection *conn) {
    size_t bytes = 0;
    for (Item *item = conn->sending.head; item; item = item->next) {
        const Frame *frame = (Frame *)item;
        if (frame->task && frame->task->instr->sources->format != FORMAT_UINT8) return RING_BYTES;
        bytes += frame->header.length;
    }
    return bytes < 8 * PIECE_BYTES ? PIECE_BYTES / 4 : PIECE_BYTES;
}

/* Writes what the stream takes of one batch. Returns whether anything happened. */
int conn_flush(Engine *engine, Connection *conn) {
    Stream *stream = &conn->stream;
    if (!conn_has_output(conn)) {
        if (engine->hanging_up && !stream->write_closed)
            stream->write_closed = 1, stream_shut_down(stream, SHUT_WR);
        return 0;
    }
    if (conn->watches_unsent) parting_watch(conn, 0);
    if (!conn->sending.head) fill_batch(engine, conn);
    if (!conn->sending.head) return stream_backlog(stream) && stream_flush(stream);
    if (!stream_has_room(stream, 1)) return 0;
    struct iovec parts[MAX_PARTS];
    size_t written = stream_write(stream, parts, batch_parts(conn, parts), piece_bytes(conn));
    if (!written) return stream->write_closed;
    conn->last_sent = engine->now;
    conn->written += written;
    while (written) {
        Frame *frame = (Frame *)conn->sending.head;
        size_t left = frame_bytes(frame) - frame->done;
        if (written < left) {
            size_t before = frame->done > sizeof(Header) ? frame->done : sizeof(Header);
            frame->done += written;
            if (frame->done > before) frame->payload.offset += frame->done - before;
            break;
        }
        written -= left;
        Task *task = frame->task;
        queue_pop(&conn->sending);
        if (parting_take(conn, frame, conn->written - written)) continue;
        frame_free(frame);
        if (task) task_complete(engine, task);
    }
    return 1;
}

/* A frame that has begun must end, but not from its call's buffers: the rest of it is copied. */
static int detach(Frame *frame) {
    size_t left =
        frame_bytes(frame) - (frame->done > sizeof(Header) ? frame->done : sizeof(Header));
    /* No bytes may be left, and malloc(0) may return NULL. */
    char *copy = malloc(left + 1);
    if (!copy) return 0;
    for (size_t copied = 0, run; copied < left; copied += run) {
        const char *data = cursor_take(&frame->payload, left - copied, &run);
        memcpy(copy + copied, data, run);
    }
    frame->task = NULL;
    frame_own(frame, copy, left);
    return 1;
}

static void drop_frames(Connection *conn, Queue *queue) {
    Queue all = queue_take(queue);
    for (Frame *frame; (frame = queue_pop(&all));) {
        int keep = !task_withdrawn(frame->task);
        if (!keep && frame->done && !(keep = detach(frame))) stream_fail(&conn->stream, ENOMEM);
        if (!keep && frame->header.flags & FLAG_TRAY)
            stream_keep_tray(&conn->stream, frame->header.flags >> 8);
        if (keep) queue_push(queue, &frame->item);
        else frame_free(frame);
    }
}

/* Revokes the zero-copy descriptors of the stopping calls, or all of them if the connection is
 * closed. The peer may live on, and must not trust memory that is about to be reused. */
void conn_revoke(Connection *conn) {
    for (size_t i = 0; conn->unacked && i < MAX_DESCRIPTORS; i++)
        if (!conn->open || task_withdrawn(conn->unacked[i])) {
            conn->unacked[i] = NULL;
            atomic_store(&conn->stream.out.counters->valid_serials[i], 0);
        }
    atomic_thread_fence(memory_order_seq_cst);
}

/* After this the connection, and the peer behind it, make no use of any stopping call's memory. */
void conn_withdraw(Connection *conn, int revoke) {
    drop_frames(conn, &conn->sending);
    drop_frames(conn, &conn->parting);
    for (int i = 0; i < QUEUE_COUNT; i++) drop_frames(conn, &conn->queued[i]);
    if (task_withdrawn(conn->receiving)) conn->receiving = NULL;
    if (revoke && conn->open) conn_revoke(conn);
}

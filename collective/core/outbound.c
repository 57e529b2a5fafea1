/* Queues frames for a connection and writes them, several at a time when they are small. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "engine.h"

#define BATCH_BYTES ((size_t)96 << 10)
#define MAX_PARTS 128
#define MAX_READS_FIRST 4
#define MIN_STEPS_TO_LEND 4
#define MIN_LOAN_BYTES ((size_t)32 << 10)

static size_t frame_bytes(const Frame *frame) { return sizeof(Header) + frame->header.length; }

static void frame_own(Frame *frame, char *data, size_t bytes) {
    frame->owned = (Piece){data, 0, bytes};
    frame->payload = (Cursor){&frame->owned, 0};
}

/* A frame with room for its payload. */
Frame *frame_new(Header header) {
    Frame *frame = malloc(sizeof *frame);
    char *data = header.length ? malloc(header.length) : NULL;
    if (!frame || (header.length && !data)) {
        free(frame);
        free(data);
        return NULL;
    }
    *frame = (Frame){.header = header};
    frame_own(frame, data, header.length);
    return frame;
}

void frame_free(Frame *frame) {
    free(frame->owned.data);
    free(frame);
}

/* Describes up to `bytes` from the cursor in at most `room` parts, and returns their number. */
int cursor_parts(Cursor cursor, size_t bytes, struct iovec *parts, int room, size_t *covered) {
    int count = 0;
    for (*covered = 0; *covered < bytes && count < room; cursor.piece++) {
        size_t at = cursor.offset + *covered, length = cursor.piece->end - at;
        if (length > bytes - *covered) length = bytes - *covered;
        parts[count++] = (struct iovec){cursor.piece->data + (at - cursor.piece->start), length};
        *covered += length;
    }
    return count;
}

/* The byte that the cursor moves to must exist. */
void cursor_advance(Cursor *cursor, size_t bytes) {
    cursor->offset += bytes;
    while (cursor->offset >= cursor->piece->end) cursor->piece++;
}

/* A frame for a connection that has gone is dropped. Its call stalls until the node aborts it. */
static void enqueue(Link *link, int queue, Frame *frame) {
    int usable = link->open && !link->stream.mute;
    if (frame && usable) queue_push(&link->queued[queue], &frame->item);
    else if (frame) frame_free(frame);
    else if (usable) stream_fail(&link->stream, ENOMEM);
}

void send_header(Engine *engine, int peer, Header header) {
    enqueue(&engine->links[peer], QUEUE_CONTROL, frame_new(header));
}

void send_message(Engine *engine, int peer, char *data, uint32_t length) {
    Frame *frame = frame_new((Header){.kind = FRAME_MESSAGE});
    if (frame) frame_own(frame, data, frame->header.length = length);
    else free(data);
    enqueue(&engine->links[peer], QUEUE_CONTROL, frame);
}

/* A reduction's segments are likely to be in this core's cache. The peer reads them faster from the
 * ring if that is the innermost cache, as in a short call, or if its own core is on another die. */
static int ring_is_faster(const Engine *engine, const Link *link, const Task *task) {
    return task->call->plan->steps < MIN_STEPS_TO_LEND ||
           !copier_finds_cache_near(&link->stream.to_ring, engine->now);
}

/* Lets the peer read a segment where it lies, which saves a copy: in the arena or, if its bytes are
 * only moved, through the kernel. */
static int lend(Engine *engine, Link *link, Task *task, Header header, Cursor at) {
    if (!link->open || !link->loans || !task->call->agreed || header.length < MIN_LOAN_BYTES)
        return 0;
    if (at.piece->end - at.offset < header.length) return 0;
    uintptr_t address = (uintptr_t)at.piece->data + (at.offset - at.piece->start);
    Loan loan = {address - (uintptr_t)engine->arena, link->last_serial + 1};
    if (link->loans[loan.serial % LOAN_SLOTS]) return 0;
    int moved = task->instr->sources->format == FORMAT_UINT8;
    if (!moved && ring_is_faster(engine, link, task)) return 0;
    if (loan.offset >= engine->arena_bytes) {
        if (!moved || !link->stream.out.counters->reader_reaches) return 0;
        loan.offset = address;
        header.flags |= FLAG_PRIVATE;
    }
    header.kind = FRAME_LOAN;
    header.length = sizeof loan;
    Frame *frame = frame_new(header);
    if (!frame) return 0;
    memcpy(frame->owned.data, &loan, sizeof loan);
    if (!moved) link->stream.to_ring.settled = 0; /* the ring goes cold meanwhile */
    link->last_serial = loan.serial;
    link->loans[loan.serial % LOAN_SLOTS] = task;
    atomic_store(&link->stream.out.counters->loans[loan.serial % LOAN_SLOTS], loan.serial);
    enqueue(link, QUEUE_CONTROL, frame);
    return 1;
}

void loan_returned(Engine *engine, Link *link, const Header *header) {
    uint64_t serial = header->call;
    size_t slot = serial % LOAN_SLOTS;
    Task *task = link->loans ? link->loans[slot] : NULL;
    if (!task || atomic_load(&link->stream.out.counters->loans[slot]) != serial) return;
    link->loans[slot] = NULL;
    if (header->flags & FLAG_UNREAD) return send_segment(engine, task);
    Call *call = task->call;
    task_finish(engine, task);
    call_settle(engine, call);
}

void send_segment(Engine *engine, Task *task) {
    const Instruction *instr = task->instr;
    const Call *call = task->call;
    Link *link = &engine->links[instr->peer];
    Header header = {FRAME_DATA,
                     call->agreed ? FLAG_AGREED : 0,
                     instr->tag,
                     task->step,
                     format_bytes(instr->sources->format, instr_elements(instr, task->step)),
                     call->plan->group,
                     call->id,
                     call->plan->digest};
    Cursor payload = task_cursor(task, instr->sources);
    if (lend(engine, link, task, header, payload)) return;
    Frame *frame = malloc(sizeof *frame);
    if (frame) *frame = (Frame){.header = header, .task = task, .payload = payload};
    enqueue(link, instr->nafter ? QUEUE_ONWARD : QUEUE_FRESH, frame);
}

int link_has_output(const Link *link) {
    const Queue *queued = link->queued;
    return !link->stream.mute && (link->sending.head || queued[QUEUE_CONTROL].head ||
                                  queued[QUEUE_ONWARD].head || queued[QUEUE_FRESH].head);
}

/* The windows of several large calls would pile up in the sockets, and leave the cache. So for a
 * few passes, fresh segments wait while there is something to read. */
static int reads_first(const Engine *engine, Link *link) {
    if (engine->bulky < 2 || stream_shared(&link->stream) || !link->reads) return 0;
    if (link->reads < MAX_READS_FIRST) return 1;
    link->reads = 1;
    return 0;
}

static void fill_batch(const Engine *engine, Link *link) {
    size_t bytes = 0;
    int frames = 0;
    const Queue *end = link->queued + (reads_first(engine, link) ? QUEUE_FRESH : QUEUE_COUNT);
    for (Queue *queue = link->queued; queue < end; queue++)
        while (queue->head) {
            if (bytes >= BATCH_BYTES || frames++ == MAX_PARTS / 2) return;
            bytes += frame_bytes((Frame *)queue->head);
            if (!stream_has_room(&link->stream, bytes)) return;
            queue_push(&link->sending, queue_pop(queue));
        }
}

static int batch_parts(const Link *link, struct iovec *parts) {
    int count = 0;
    for (Item *item = link->sending.head; item && count < MAX_PARTS - 1; item = item->next) {
        Frame *frame = (Frame *)item;
        size_t left = frame_bytes(frame) - frame->done, covered;
        if (frame->done < sizeof(Header)) {
            parts[count++] =
                (struct iovec){(char *)&frame->header + frame->done, sizeof(Header) - frame->done};
            left = frame->header.length;
        }
        count += cursor_parts(frame->payload, left, parts + count, MAX_PARTS - count, &covered);
        if (covered < left) break;
    }
    return count;
}

int link_flush(Engine *engine, Link *link) {
    Stream *stream = &link->stream;
    if (!link_has_output(link)) {
        if (engine->hanging_up && !stream->mute) stream->mute = 1, shutdown(stream->fd, SHUT_WR);
        return 0;
    }
    if (!link->sending.head) fill_batch(engine, link);
    if (!link->sending.head || !stream_has_room(stream, 1)) return 0;
    struct iovec parts[MAX_PARTS];
    size_t written = stream_write(stream, parts, batch_parts(link, parts));
    if (!written) return stream->mute;
    link->last_sent = engine->now;
    while (written) {
        Frame *frame = (Frame *)link->sending.head;
        size_t left = frame_bytes(frame) - frame->done;
        if (written < left) {
            size_t before = frame->done > sizeof(Header) ? frame->done : sizeof(Header);
            frame->done += written;
            if (frame->done > before) cursor_advance(&frame->payload, frame->done - before);
            break;
        }
        written -= left;
        Task *task = frame->task;
        frame_free(queue_pop(&link->sending));
        if (!task) continue;
        Call *call = task->call;
        task_finish(engine, task);
        call_settle(engine, call);
    }
    return 1;
}

/* A frame that has begun must end, but not from its call's buffers: the rest of it is copied. */
static int detach(Frame *frame) {
    size_t left =
        frame_bytes(frame) - (frame->done > sizeof(Header) ? frame->done : sizeof(Header));
    char *copy = malloc(left);
    if (!copy) return 0;
    for (size_t copied = 0, covered; copied < left; copied += covered) {
        struct iovec part;
        cursor_parts(frame->payload, left - copied, &part, 1, &covered);
        memcpy(copy + copied, part.iov_base, covered);
        if (copied + covered < left) cursor_advance(&frame->payload, covered);
    }
    frame->task = NULL;
    frame_own(frame, copy, left);
    return 1;
}

static void drop_frames(Link *link, Queue *queue) {
    Queue all = queue_take(queue);
    for (Frame *frame; (frame = queue_pop(&all));) {
        int keep = !task_withdrawn(frame->task);
        if (!keep && frame->done && !(keep = detach(frame))) stream_fail(&link->stream, ENOMEM);
        if (keep) queue_push(queue, &frame->item);
        else frame_free(frame);
    }
}

/* Revokes the zero-copy descriptors of the stopping calls, or all of them if the connection is
 * closed. The peer may live on, and must not trust memory that is about to be reused. */
void link_revoke(Link *link) {
    for (size_t i = 0; link->loans && i < LOAN_SLOTS; i++)
        if (!link->open || task_withdrawn(link->loans[i])) {
            link->loans[i] = NULL;
            atomic_store(&link->stream.out.counters->loans[i], 0);
        }
    atomic_thread_fence(memory_order_seq_cst);
}

/* After this the link, and the peer behind it, make no use of any stopping call's memory. */
void link_withdraw(Link *link, int with_loans) {
    if (!link->open) return;
    drop_frames(link, &link->sending);
    drop_frames(link, &link->queued[QUEUE_ONWARD]);
    drop_frames(link, &link->queued[QUEUE_FRESH]);
    if (task_withdrawn(link->receiving)) link->receiving = NULL;
    if (with_loans) link_revoke(link);
}

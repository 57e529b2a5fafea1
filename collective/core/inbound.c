/* Reads a connection's frames. It never waits for a call, so no call can hold up another. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "matching.h"

#define MAX_PARTS 128
/* One connection may read this much in a pass. */
#define PASS_BYTES ((size_t)96 << 10)
/* A peer that keeps on writing holds up `conns_catch_up` for at most this many passes. */
#define MAX_CATCH_UP_PASSES 4096
/* A result smaller than this is likely to fit in the cache. */
#define CACHED_BYTES ((size_t)8 << 20)

/* A frame is taken now, kept for later, dropped, or refused, which ends its connection. */
typedef enum { TAKE, KEEP, DROP, REFUSE } Verdict;

static size_t task_bytes(const Task *task) {
    return format_bytes(task->instr->targets->format, instr_elements(task->instr, task->step));
}

static int well_formed(const Connection *conn, const Header *header) {
    int shared = stream_shared(&conn->stream);
    if (header->flags & FLAG_TRAY && (!shared || header->kind != FRAME_DATA ||
                                      header->flags >> 8 >= TRAYS || header->length > TRAY_BYTES))
        return 0;
    switch (header->kind) {
    case FRAME_VOTE: return header->length <= MAX_EARLY_BYTES;
    case FRAME_ENVELOPE:
    case FRAME_MESSAGE: return header->length > 0 && header->length <= MAX_MESSAGE_BYTES;
    case FRAME_DATA:
        return header->length > 0 &&
               (header->flags & FLAG_AGREED || header->length <= MAX_EARLY_BYTES);
    case FRAME_ZERO_COPY:
        return shared && header->length == sizeof(Descriptor) && header->flags & FLAG_AGREED;
    case FRAME_ACK: return shared && header->length == 0;
    default: return header->kind <= FRAME_REFUND && header->length == 0;
    }
}

static Call *find_call(Engine *engine, const Header *header) {
    Entry *entry = entry_find(engine, header->group, header->call, 0);
    return entry ? entry->call : NULL;
}

/* Finds the task that a segment is for. */
static Verdict route(Engine *engine, int slot, const Header *header, Task **found) {
    int agreed = header->flags & FLAG_AGREED;
    Call *call = find_call(engine, header);
    /* Agreement needs this node's vote, so an agreed segment without a call is a stale one. */
    if (!call) return agreed || group_aborted(engine, header->group) ? DROP : KEEP;
    if (call->outcome != RUNNING || header->digest != call->plan->digest) return DROP;
    int instr = plan_find_receive(call->plan, slot, header->tag);
    if (instr < 0 || header->step < call->base || header->step >= call->opened) return REFUSE;
    if (agreed) call_agree(engine, call);
    Task *task = *found = call_task(call, instr, header->step);
    if (task->waits < 0) return REFUSE;
    if (header->kind == FRAME_DATA && header->length != task_bytes(task)) return REFUSE;
    return task->waits ? KEEP : TAKE;
}

/* Returns the reduction that is the segment's only reader and waits for nothing else, or NULL. */
static Task *waiting_reduce(const Task *task) {
    const Instruction *instr = task->instr;
    const Plan *plan = task->call->plan;
    if (instr->targets->buffer != TEMPORARY || instr->nnext != 1) return NULL;
    if (plan->delegated || plan->parallel) return NULL;
    Task *next = call_task(task->call, instr->next[0], task->step);
    return next->instr->kind == INSTR_REDUCE && next->waits == 1 ? next : NULL;
}

static int belongs_in_cache(const Task *task) {
    int buffer = task->instr->targets->buffer;
    return task->instr->nnext > 0 || buffer == TEMPORARY ||
           task->call->plan->uses[buffer].bytes < CACHED_BYTES;
}

static void place_bytes(const Task *task, const char *data, size_t bytes, Copier *copier) {
    Cursor at = task_cursor(task, task->instr->targets);
    for (size_t run; bytes; bytes -= run, data += run) {
        char *to = cursor_take(&at, bytes, &run);
        if (copier) copier_copy(copier, to, data, run);
        else copy_bytes(to, data, run);
    }
}

/* Starts a receive, with memory for `writer`'s result. Without that, it ends the call instead. */
static int claim(Engine *engine, Task *task, Task *writer) {
    Call *call = task->call;
    task->waits = -1;
    if (task_allocate(engine, writer)) return 1;
    call_stop(engine, call, NO_MEMORY);
    call_try_end(engine, call);
    return 0;
}

/* What has been read through a zero-copy descriptor counts only if the descriptor is still valid
 * afterwards. Otherwise the call stalls until its abort arrives. */
static int still_valid(const Connection *conn, const Descriptor *desc) {
    atomic_thread_fence(memory_order_acquire);
    return conn->stream.in.counters->valid_serials[desc->serial % MAX_DESCRIPTORS] == desc->serial;
}

/* Takes a segment that lies whole at `data`, reducing it from there if possible. */
static void take_segment(Engine *engine, Connection *conn, Task *task, const char *data,
                         const Descriptor *desc) {
    Task *reduce = waiting_reduce(task);
    size_t bytes = task_bytes(task);
    Piece whole = {(char *)data, 0, bytes};
    if (!claim(engine, task, reduce ? reduce : task)) return;
    if (reduce) {
        reduce->waits = -1;
        task->temporary = whole;
        task_reduce(reduce);
        task->temporary.data = NULL;
    } else {
        /* An early frame may outlast its connection, whose stream is then not the driver's. */
        Copier *copier = desc ? &conn->stream.from_arena : &conn->stream.from_ring;
        place_bytes(task, data, bytes, !conn->open || belongs_in_cache(task) ? NULL : copier);
    }
    if (desc && !still_valid(conn, desc)) return;
    if (reduce) task_finish(engine, task);
    task_complete(engine, reduce ? reduce : task);
}

/* Reads a segment from the peer's own memory, and returns the flags of its ACK. The kernel may
 * refuse at any time, as when the peer has dropped its privileges, or for some kinds of memory. The
 * connection then does without such descriptors. */
static int take_private(Engine *engine, Connection *conn, Task *task, const Descriptor *desc) {
    if (!claim(engine, task, task)) return 0;
    Cursor at = task_cursor(task, task->instr->targets);
    int error = 0;
    for (size_t done = 0, bytes = task_bytes(task), run; done < bytes && !error; done += run) {
        struct iovec parts[MAX_PARTS + 1];
        int count = cursor_parts(&at, bytes - done, parts, MAX_PARTS, &run);
        error = stream_read_private(&conn->stream, parts, count, desc->offset + done);
        at.offset += run;
    }
    if (!still_valid(conn, desc)) return 0;
    if (error == ESRCH) {
        stream_fail(&conn->stream, ECONNRESET);
    } else if (error) {
        conn->stream.in.counters->reader_has_access = 0;
        task_release(engine, task);
        task->waits = 0;
        return FLAG_UNREAD;
    } else {
        task_complete(engine, task);
    }
    return 0;
}

static Verdict take_zero_copy(Engine *engine, Connection *conn, Task *task, int private,
                              const char *payload) {
    Descriptor desc;
    memcpy(&desc, payload, sizeof desc);
    Stream *stream = &conn->stream;
    int error = private ? 0 : stream_reach_arena(stream, desc.offset, task_bytes(task)), flags = 0;
    if (private ? stream->peer_pid <= 0 : error == EPROTO) return REFUSE;
    if (error) {
        flags = FLAG_UNREAD;
        engine_emit(engine, (Event){.kind = EVENT_UNMAPPED, .number = conn->slot, .detail = error});
    } else if (private) {
        flags = take_private(engine, conn, task, &desc);
    } else {
        take_segment(engine, conn, task, stream->arena + desc.offset, &desc);
    }
    send_header(engine, conn->slot, (Header){FRAME_ACK, flags, .call = desc.serial});
    return TAKE;
}

static Verdict take_vote(Engine *engine, const Header *header, const char *notes) {
    Call *call = find_call(engine, header);
    if (!call) return group_aborted(engine, header->group) ? DROP : KEEP;
    if (call->outcome != RUNNING) return DROP;
    call_hear_vote(engine, call, header, notes);
    call_try_end(engine, call);
    return TAKE;
}

static Verdict take_credit(Engine *engine, int slot, const Header *header) {
    Call *call = find_call(engine, header);
    if (!call || call->outcome != RUNNING) return DROP;
    int partner = plan_find_partner(call->plan, slot);
    if (partner < 0) return REFUSE;
    call_credit(engine, call, partner, header->step);
    return TAKE;
}

static Verdict take_envelope(Engine *engine, Connection *conn, const Header *header,
                             const char *payload, Frame *whole) {
    int error = envelope_arrive(engine, conn->slot, header, payload, whole);
    if (error == ENOMEM) conn_starve(engine, conn);
    else if (error) conn_lose(engine, conn, error);
    return TAKE;
}

/* Acts on a whole frame, other than a message. */
static Verdict deliver(Engine *engine, Connection *conn, const Header *header,
                       const char *payload) {
    Task *task;
    Verdict verdict;
    switch (header->kind) {
    case FRAME_VOTE: return take_vote(engine, header, payload);
    case FRAME_CREDIT: return take_credit(engine, conn->slot, header);
    case FRAME_ACK: zero_copy_acked(engine, conn, header); return TAKE;
    case FRAME_REFUND: matcher_refunded(engine, header); return TAKE;
    case FRAME_ENVELOPE: return take_envelope(engine, conn, header, payload, NULL);
    case FRAME_DATA:
    case FRAME_ZERO_COPY:
        if ((verdict = route(engine, conn->slot, header, &task)) != TAKE) return verdict;
        /* A descriptor that had to wait for its call's notes may outlast its connection. */
        if (header->kind == FRAME_ZERO_COPY && !conn->open) return DROP;
        if (header->kind == FRAME_ZERO_COPY)
            return take_zero_copy(engine, conn, task, header->flags & FLAG_PRIVATE, payload);
        take_segment(engine, conn, task, payload, NULL);
        return TAKE;
    default: return DROP;
    }
}

/* Delivers a frame of our own, and frees it unless it has to be kept. */
static void deliver_frame(Engine *engine, Frame *frame) {
    Connection *conn = &engine->conns[frame->slot];
    const Header *header = &frame->header;
    if (header->kind == FRAME_MESSAGE) {
        /* A peer may say that it has left, which must not find a send that it took unfinished. */
        if (conn->parting.head) parting_finish(engine, conn);
        return engine_emit(engine,
                           (Event){.kind = EVENT_MESSAGE, .number = frame->slot, .data = frame});
    }
    if (header->kind == FRAME_ENVELOPE)
        return (void)take_envelope(engine, conn, header, frame->bytes, frame);
    Verdict verdict = deliver(engine, conn, header, frame->owned.data);
    Entry *entry = verdict == KEEP ? entry_find(engine, header->group, header->call, 1) : NULL;
    if (entry && (entry->call || !entry->forgotten)) return queue_push(&entry->early, &frame->item);
    frame_free(frame);
    if (verdict == KEEP && !entry) conn_starve(engine, conn);
    else if (verdict == REFUSE) conn_lose(engine, conn, EPROTO);
}

/* Offers a call the frames that came too early for it. It takes two turns at most: one of the
 * frames may complete the agreement that an earlier one waits for. */
void entry_replay(Engine *engine, uint64_t group, uint64_t id) {
    for (int turn = 0; turn < 2; turn++) {
        Entry *entry = entry_find(engine, group, id, 0);
        if (!entry || !entry->call || (turn && !entry->call->agreed)) return;
        Queue early = queue_take(&entry->early);
        for (Frame *frame; (frame = queue_pop(&early));) {
            if (find_call(engine, &frame->header)) deliver_frame(engine, frame);
            else frame_free(frame);
        }
    }
}

/* A frame may have brought the agreement, which lets the segments that were kept in. */
static void replay_if_agreed(Engine *engine, const Header *header) {
    Entry *entry = entry_find(engine, header->group, header->call, 0);
    if (entry && entry->early.head && entry->call && entry->call->agreed)
        entry_replay(engine, header->group, header->call);
}

/* Delivers the frame whose payload has now been read whole. */
static void collected(Engine *engine, Connection *conn) {
    Frame *frame = conn->collecting;
    Header header = frame->header;
    conn->collecting = NULL;
    deliver_frame(engine, frame);
    replay_if_agreed(engine, &header);
}

static size_t read_payload(Engine *engine, Connection *conn) {
    size_t bytes;
    if (conn->receiving || conn->collecting) {
        struct iovec parts[MAX_PARTS + 1];
        size_t covered;
        int count = cursor_parts(&conn->sink, conn->missing, parts, MAX_PARTS, &covered);
        bytes = stream_read(&conn->stream, parts, count);
        conn->sink.offset += bytes;
    } else {
        const char *ignored;
        bytes = stream_peek(&conn->stream, 1, 0, &ignored);
        if (bytes > conn->missing) bytes = conn->missing;
        stream_consume(&conn->stream, bytes);
    }
    if ((conn->missing -= bytes) > 0) return bytes;
    Task *task = conn->receiving;
    conn->receiving = NULL;
    if (conn->collecting) collected(engine, conn);
    if (task) task_complete(engine, task);
    return bytes;
}

/* Starts on a frame that could not be dealt with where it lies. */
static void begin_payload(Engine *engine, Connection *conn, const Header *header, Verdict verdict,
                          Task *task) {
    conn->missing = header->length;
    if (verdict == TAKE) {
        if (!claim(engine, task, task)) return;
        conn->receiving = task;
        conn->sink = task_cursor(task, task->instr->targets);
    } else if (verdict == KEEP) {
        if (!(conn->collecting = frame_new(*header))) return conn_starve(engine, conn);
        conn->collecting->slot = conn->slot;
        conn->sink = conn->collecting->payload;
        if (!conn->missing) collected(engine, conn);
    }
}

static size_t read_tray(Engine *engine, Connection *conn, Header header) {
    int tray = header.flags >> 8;
    const char *data = stream_tray(&conn->stream, tray);
    header.flags &= FLAG_AGREED;
    Verdict verdict = deliver(engine, conn, &header, data);
    Frame *frame = verdict == KEEP ? frame_new(header) : NULL;
    if (frame) {
        frame->slot = conn->slot;
        copy_bytes(frame->bytes, data, header.length);
        deliver_frame(engine, frame);
    } else if (verdict == KEEP) {
        conn_starve(engine, conn);
    } else if (verdict == REFUSE) {
        conn_lose(engine, conn, EPROTO);
    }
    stream_keep_tray(&conn->stream, tray);
    stream_consume(&conn->stream, sizeof header);
    replay_if_agreed(engine, &header);
    return header.length;
}

static size_t read_frame(Engine *engine, Connection *conn) {
    const char *data;
    Header header;
    size_t held = stream_peek(&conn->stream, sizeof header, engine->bulky, &data);
    if (held < sizeof header) return 0;
    memcpy(&header, data, sizeof header);
    if (header.flags & FLAG_TRAY && well_formed(conn, &header))
        return read_tray(engine, conn, header);
    Task *task = NULL;
    size_t head = 0;
    Verdict verdict = KEEP;
    int whole = held - sizeof header >= header.length;
    if (!well_formed(conn, &header)) verdict = REFUSE;
    else if (whole && header.kind != FRAME_MESSAGE)
        verdict = deliver(engine, conn, &header, data + sizeof header);
    else if (header.kind == FRAME_DATA) verdict = route(engine, conn->slot, &header, &task);
    else if (header.kind == FRAME_ENVELOPE)
        head =
            envelope_begin(engine, conn->slot, &header, data + sizeof header, held - sizeof header);
    if (verdict == REFUSE) {
        conn_lose(engine, conn, EPROTO);
        return sizeof header;
    }
    if (head) {
        Call *call = find_call(engine, &header);
        verdict = call ? TAKE : DROP;
        task = call ? call_task(call, 0, 0) : NULL;
        header.length -= head;
    }
    size_t bytes = sizeof header + (whole && verdict != KEEP ? header.length : head);
    stream_consume(&conn->stream, bytes);
    if (!whole || verdict == KEEP) begin_payload(engine, conn, &header, verdict, task);
    replay_if_agreed(engine, &header);
    /* A descriptor costs as much as a segment. Taking several before answering would leave the peer
     * idle. */
    return header.kind == FRAME_ZERO_COPY ? PASS_BYTES : bytes;
}

int conn_receive(Engine *engine, Connection *conn) {
    size_t total = 0, bytes = 1;
    /* What follows the end of a caller's call is mostly for its next, and would have to be kept. */
    while (conn->open && !conn->starved && total < PASS_BYTES && bytes &&
           !(total && engine->awaited && call_state(engine->awaited) != RUNNING)) {
        bytes = conn->missing ? read_payload(engine, conn) : read_frame(engine, conn);
        total += bytes;
    }
    conn->reads = total ? conn->reads + 1 : 0;
    if (total) atomic_store_explicit(&conn->last_heard, engine->now, memory_order_relaxed);
    if (bytes || !conn->stream.ended) return total > 0;
    conn_lose(engine, conn, conn->stream.error);
    return 1;
}

/* Reads all that has reached this host, and has the group's matcher return what it holds. */
void conns_catch_up(Engine *engine, uint64_t group) {
    const Call *awaited = engine->awaited;
    engine->awaited = NULL;
    FOR_OPEN_CONNECTIONS (conn, engine) {
        conn->stream.readable = 1;
        conn_stir(engine, conn);
        for (int pass = 0; pass < MAX_CATCH_UP_PASSES && conn->open; pass++)
            if (!conn_receive(engine, conn)) break;
    }
    engine->awaited = awaited;
    matcher_close(engine, group);
    engine_emit(engine, (Event){.kind = EVENT_CAUGHT_UP, group});
}

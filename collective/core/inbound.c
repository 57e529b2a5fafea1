/* Reads a connection's frames. It never waits for a call, so no call can hold up another. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"

#define MAX_PARTS 128
#define PASS_BYTES ((size_t)96 << 10)  /* what one connection may take of a pass */
#define CACHED_BYTES ((size_t)8 << 20) /* a smaller result is likely to fit in the cache */

typedef enum { TAKE, KEEP, DROP, REFUSE } Verdict;

static size_t task_bytes(const Task *task) {
    return format_bytes(task->instr->targets->format, instr_elements(task->instr, task->step));
}

static int well_formed(const Link *link, const Header *header) {
    int shared = stream_shared(&link->stream);
    switch (header->kind) {
    case FRAME_MESSAGE: return header->length > 0 && header->length <= MAX_MESSAGE_BYTES;
    case FRAME_DATA:
        return header->length > 0 &&
               (header->flags & FLAG_AGREED || header->length <= MAX_EARLY_BYTES);
    case FRAME_LOAN: return shared && header->length == sizeof(Loan) && header->flags & FLAG_AGREED;
    case FRAME_RETURN: return shared && header->length == 0;
    default: return header->kind < FRAME_RETURN && header->length == 0;
    }
}

static Call *find_call(Engine *engine, const Header *header) {
    Entry *entry = entry_find(engine, header->group, header->call, 0);
    return entry ? entry->call : NULL;
}

/* Finds the task that a segment is for. */
static Verdict route(Engine *engine, int peer, const Header *header, Task **found) {
    int agreed = header->flags & FLAG_AGREED;
    Call *call = find_call(engine, header);
    /* Agreement needs this node's vote, so an agreed segment without a call is a stale one. */
    if (!call) return agreed || group_aborted(engine, header->group) ? DROP : KEEP;
    if (call->outcome != RUNNING || header->digest != call->plan->digest) return DROP;
    int instr = plan_find_receive(call->plan, peer, header->tag);
    if (instr < 0 || header->step < call->base || header->step >= call->opened) return REFUSE;
    if (agreed) call_agree(engine, call);
    Task *task = *found = call_task(call, instr, header->step);
    if (task->waits < 0) return REFUSE;
    if (header->kind == FRAME_DATA && header->length != task_bytes(task)) return REFUSE;
    return task->waits ? KEEP : TAKE;
}

/* The reduction that is the segment's only reader and waits for nothing else, if there is one. */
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
           task->call->plan->needs[buffer].bytes < CACHED_BYTES;
}

static void place_bytes(const Task *task, const char *data, size_t bytes, Copier *copier) {
    Cursor at = task_cursor(task, task->instr->targets);
    for (size_t done = 0, run; done < bytes; done += run) {
        struct iovec part;
        cursor_parts(at, bytes - done, &part, 1, &run);
        if (copier) copier_copy(copier, part.iov_base, data + done, run);
        else copy_bytes(part.iov_base, data + done, run);
        if (done + run < bytes) cursor_advance(&at, run);
    }
}

/* Starts a receive, with memory for `writer`'s result. Without that, it ends the call instead. */
static int claim(Engine *engine, Task *task, Task *writer) {
    Call *call = task->call;
    task->waits = -1;
    if (task_allocate(engine, writer)) return 1;
    call_stop(engine, call, NO_MEMORY);
    call_settle(engine, call);
    return 0;
}

/* What has been read of a loan counts only if it still stands afterwards. Otherwise the call stalls
 * until its abort arrives. */
static int stands(const Link *link, const Loan *loan) {
    atomic_thread_fence(memory_order_acquire);
    return link->stream.in.counters->loans[loan->serial % LOAN_SLOTS] == loan->serial;
}

/* Takes a segment that lies whole at `data`, reducing it from there if possible. */
static void take_segment(Engine *engine, Link *link, Task *task, const char *data,
                         const Loan *loan) {
    Call *call = task->call;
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
        Copier *copier = loan ? &link->stream.from_arena : &link->stream.from_ring;
        place_bytes(task, data, bytes, !link->open || belongs_in_cache(task) ? NULL : copier);
    }
    if (loan && !stands(link, loan)) return;
    task_finish(engine, task);
    if (reduce) task_finish(engine, reduce);
    call_settle(engine, call);
}

/* Returns the flags of its RETURN. The kernel may refuse at any time, as when the peer has dropped
 * its privileges, or for some kinds of memory. The connection then does without such loans. */
static int take_private(Engine *engine, Link *link, Task *task, const Loan *loan) {
    Call *call = task->call;
    if (!claim(engine, task, task)) return 0;
    Cursor at = task_cursor(task, task->instr->targets);
    int error = 0;
    for (size_t done = 0, bytes = task_bytes(task), run; done < bytes && !error; done += run) {
        struct iovec parts[MAX_PARTS + 1];
        int count = cursor_parts(at, bytes - done, parts, MAX_PARTS, &run);
        error = stream_read_private(&link->stream, parts, count, loan->offset + done);
        if (done + run < bytes) cursor_advance(&at, run);
    }
    if (!stands(link, loan)) return 0;
    if (error == ESRCH) {
        stream_fail(&link->stream, ECONNRESET);
    } else if (error) {
        link->stream.in.counters->reader_reaches = 0;
        task_release(engine, task);
        task->waits = 0;
        return FLAG_UNREAD;
    } else {
        task_finish(engine, task);
        call_settle(engine, call);
    }
    return 0;
}

static Verdict take_loan(Engine *engine, Link *link, Task *task, int private, const char *payload) {
    Loan loan;
    memcpy(&loan, payload, sizeof loan);
    const Stream *stream = &link->stream;
    size_t size = stream->arena_bytes;
    if (private ? stream->peer_pid <= 0
                : loan.offset >= size || task_bytes(task) > size - loan.offset)
        return REFUSE;
    int flags = 0;
    if (private) flags = take_private(engine, link, task, &loan);
    else take_segment(engine, link, task, stream->arena + loan.offset, &loan);
    send_header(engine, link->peer, (Header){FRAME_RETURN, flags, .call = loan.serial});
    return TAKE;
}

static Verdict take_vote(Engine *engine, const Header *header) {
    Call *call = find_call(engine, header);
    if (!call) return group_aborted(engine, header->group) ? DROP : KEEP;
    if (call->outcome != RUNNING) return DROP;
    call_hear_vote(engine, call, header);
    call_settle(engine, call);
    return TAKE;
}

static Verdict take_credit(Engine *engine, int peer, const Header *header) {
    Call *call = find_call(engine, header);
    if (!call || call->outcome != RUNNING) return DROP;
    int partner = plan_find_partner(call->plan, peer);
    if (partner < 0) return REFUSE;
    call_credit(engine, call, partner, header->step);
    return TAKE;
}

/* Acts on a whole frame, other than a message. */
static Verdict deliver(Engine *engine, Link *link, const Header *header, const char *payload) {
    Task *task;
    Verdict verdict;
    switch (header->kind) {
    case FRAME_VOTE: return take_vote(engine, header);
    case FRAME_CREDIT: return take_credit(engine, link->peer, header);
    case FRAME_RETURN: loan_returned(engine, link, header); return TAKE;
    case FRAME_DATA:
    case FRAME_LOAN:
        if ((verdict = route(engine, link->peer, header, &task)) != TAKE) return verdict;
        if (header->kind == FRAME_LOAN)
            return take_loan(engine, link, task, header->flags & FLAG_PRIVATE, payload);
        take_segment(engine, link, task, payload, NULL);
        return TAKE;
    default: return DROP;
    }
}

/* Delivers a frame of our own, and frees it unless it has to be kept. */
static void deliver_frame(Engine *engine, Frame *frame) {
    Link *link = &engine->links[frame->peer];
    const Header *header = &frame->header;
    if (header->kind == FRAME_MESSAGE) {
        engine_tell(engine, (Note){.kind = EVENT_MESSAGE,
                                   .number = frame->peer,
                                   .detail = header->length,
                                   .data = frame->owned.data});
        return free(frame);
    }
    Verdict verdict = deliver(engine, link, header, frame->owned.data);
    Entry *entry = verdict == KEEP ? entry_find(engine, header->group, header->call, 1) : NULL;
    if (entry) return queue_push(&entry->early, &frame->item);
    frame_free(frame);
    if (verdict == KEEP || verdict == REFUSE)
        link_lose(engine, link, verdict == KEEP ? ENOMEM : EPROTO);
}

/* Offers a call the frames that came too early for it. It takes two turns at most: one of the
 * frames may complete the agreement that an earlier one waits for. */
void entry_replay(Engine *engine, uint64_t group, uint64_t id) {
    for (int agreed = 0; !agreed;) {
        Entry *entry = entry_find(engine, group, id, 0);
        if (!entry || !entry->call || !entry->early.head) return;
        agreed = entry->call->agreed;
        Queue early = queue_take(&entry->early);
        for (Frame *frame; (frame = queue_pop(&early));) {
            if (find_call(engine, &frame->header)) deliver_frame(engine, frame);
            else frame_free(frame);
        }
        entry = entry_find(engine, group, id, 0);
        if (!entry || !entry->call || !entry->call->agreed) return;
    }
}

/* A frame may have brought the agreement, which lets the segments that were kept in. */
static void replay_if_agreed(Engine *engine, const Header *header) {
    Entry *entry = entry_find(engine, header->group, header->call, 0);
    if (entry && entry->early.head && entry->call && entry->call->agreed)
        entry_replay(engine, header->group, header->call);
}

static void collected(Engine *engine, Link *link) {
    Frame *frame = link->collecting;
    Header header = frame->header;
    link->collecting = NULL;
    deliver_frame(engine, frame);
    replay_if_agreed(engine, &header);
}

static size_t read_payload(Engine *engine, Link *link) {
    size_t bytes;
    if (link->receiving || link->collecting) {
        struct iovec parts[MAX_PARTS + 1];
        size_t covered;
        int count = cursor_parts(link->sink, link->missing, parts, MAX_PARTS, &covered);
        bytes = stream_read(&link->stream, parts, count);
        if (bytes < link->missing) cursor_advance(&link->sink, bytes);
    } else {
        const char *ignored;
        bytes = stream_peek(&link->stream, 1, 0, &ignored);
        if (bytes > link->missing) bytes = link->missing;
        stream_consume(&link->stream, bytes);
    }
    if ((link->missing -= bytes) > 0) return bytes;
    Task *task = link->receiving;
    link->receiving = NULL;
    if (link->collecting) collected(engine, link);
    if (task) {
        Call *call = task->call;
        task_finish(engine, task);
        call_settle(engine, call);
    }
    return bytes;
}

/* Starts on a frame that could not be dealt with where it lies. */
static void begin_payload(Engine *engine, Link *link, const Header *header, Verdict verdict,
                          Task *task) {
    link->missing = header->length;
    if (verdict == TAKE) {
        if (!claim(engine, task, task)) return;
        link->receiving = task;
        link->sink = task_cursor(task, task->instr->targets);
    } else if (verdict == KEEP) {
        if (!(link->collecting = frame_new(*header))) return link_lose(engine, link, ENOMEM);
        link->collecting->peer = link->peer;
        link->sink = link->collecting->payload;
        if (!link->missing) collected(engine, link);
    }
}

static size_t read_frame(Engine *engine, Link *link) {
    const char *data;
    Header header;
    size_t held = stream_peek(&link->stream, sizeof header, engine->bulky, &data);
    if (held < sizeof header) return 0;
    memcpy(&header, data, sizeof header);
    Task *task = NULL;
    Verdict verdict = KEEP;
    int whole = held - sizeof header >= header.length;
    if (!well_formed(link, &header)) verdict = REFUSE;
    else if (whole && header.kind != FRAME_MESSAGE)
        verdict = deliver(engine, link, &header, data + sizeof header);
    else if (header.kind == FRAME_DATA) verdict = route(engine, link->peer, &header, &task);
    if (verdict == REFUSE) {
        link_lose(engine, link, EPROTO);
        return sizeof header;
    }
    size_t bytes = sizeof header + (whole && verdict != KEEP ? header.length : 0);
    stream_consume(&link->stream, bytes);
    if (!whole || verdict == KEEP) begin_payload(engine, link, &header, verdict, task);
    replay_if_agreed(engine, &header);
    /* A loan is a segment's work. Taking several before answering would leave the peer idle. */
    return header.kind == FRAME_LOAN ? PASS_BYTES : bytes;
}

int link_receive(Engine *engine, Link *link) {
    size_t total = 0, bytes = 1;
    while (link->open && total < PASS_BYTES && bytes) {
        bytes = link->missing ? read_payload(engine, link) : read_frame(engine, link);
        total += bytes;
    }
    link->reads = total ? link->reads + 1 : 0;
    if (total) atomic_store_explicit(&link->last_heard, engine->now, memory_order_relaxed);
    if (bytes || !link->stream.ended) return total > 0;
    link_lose(engine, link, link->stream.error);
    return 1;
}

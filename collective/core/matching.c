/* Sends messages, and matches them with receives. matching.h says how. */
#include "matching.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A longer search is left to the coordinator, whose queues are indexed. */
#define MAX_SEARCH 256
/* A message that waits for its receive goes to the coordinator, which may make room for it, after
 * about as long as holding it would cost, and as its receiver needs for the messages before it. */
#define PATIENCE_SECONDS 1e-3
#define PATIENCE_PER_BYTE 1e-9
#define PATIENCE_PER_MESSAGE 5e-6
#define MAX_PATIENT_BYTES ((size_t)64 << 20)
/* No array has more dimensions than this. */
#define MAX_FORM_SIZES 64
#define HUGE_PAGE_BYTES ((size_t)2 << 20)

void matcher_release(Matcher *matcher) {
    if (atomic_fetch_sub(&matcher->references, 1) == 1) free(matcher);
}

int form_parse(Span body, Span *form, size_t *data_bytes) {
    Form head;
    if (body.length < sizeof head) return 0;
    memcpy(&head, body.data, sizeof head);
    *form = (Span){body.data, sizeof head + head.ndim * sizeof(uint64_t)};
    if (form->length > body.length) return 0;
    *data_bytes = body.length - form->length;
    if (head.kind == KIND_PACKED) return !head.ndim;
    if (head.kind > KIND_PYTHON_SCALAR || head.format >= CODE_COUNT) return 0;
    if (head.format == FORMAT_SCALED_INT8) return 0;
    if (head.ndim > (head.kind >= KIND_NUMPY_SCALAR ? 0 : MAX_FORM_SIZES)) return 0;
    if (head.kind == KIND_PYTHON_SCALAR && head.format != FORMAT_FLOAT64 &&
        head.format != FORMAT_INT64 && head.format != FORMAT_BOOL)
        return 0;
    *data_bytes = format_bytes(head.format, 1);
    for (int i = 0; i < head.ndim; i++) {
        uint64_t size;
        memcpy(&size, body.data + sizeof head + i * sizeof size, sizeof size);
        if (__builtin_mul_overflow(*data_bytes, size, data_bytes)) return 0;
    }
    return *data_bytes <= INT64_MAX / 64;
}

int envelope_parse(const Header *header, const char *payload, Span *tag, Span *form, Span *data) {
    uint32_t length;
    if (header->length < sizeof length) return 0;
    memcpy(&length, payload, sizeof length);
    if (!length || length > header->length - sizeof length) return 0;
    *tag = (Span){payload + sizeof length, length};
    if (tag->data[0] != 's' && (tag->data[0] != 'i' || length != 1 + sizeof(int64_t))) return 0;
    Span body = {tag->data + length, header->length - sizeof length - length};
    if (!form_parse(body, form, &data->length)) return 0;
    data->data = body.data + form->length;
    size_t follows = body.length - form->length;
    if (header->flags & FLAG_EAGER) return follows == data->length;
    return !follows && data->length && header->call != MATCHER_ID;
}

static Matcher *matcher_if_open(const Entry *entry) {
    return entry && entry->matcher && entry->matcher->open ? entry->matcher : NULL;
}

/* An aborted group has no entry. Its envelopes still go on, since their sends may have finished. */
static void return_envelope(Engine *engine, Entry *entry, Frame *frame) {
    if (entry) entry->returned++;
    engine_emit(engine, (Event){.kind = EVENT_ENVELOPE, .id = frame->serial, .data = frame});
}

static void return_receive(Engine *engine, Entry *entry, Transfer *receive) {
    entry->returned++;
    call_publish(engine, receive->call, RETURNED);
}

/* The envelopes go first, so that no receive is found to wait for what has already come. */
static void close_entry(Engine *engine, Entry *entry) {
    Matcher *matcher = matcher_if_open(entry);
    if (!matcher) return;
    matcher->open = matcher->held = 0;
    Matcher **link = &engine->matchers;
    while (*link != matcher) link = &(*link)->next;
    *link = matcher->next;
    for (Frame *frame; (frame = queue_pop(&matcher->unexpected));)
        return_envelope(engine, entry, frame);
    for (Transfer *receive; (receive = queue_pop(&matcher->posted));)
        return_receive(engine, entry, receive);
}

void matcher_close(Engine *engine, uint64_t group) {
    close_entry(engine, entry_find(engine, group, MATCHER_ID, 0));
}

void matcher_discard(Engine *engine, Entry *entry) {
    close_entry(engine, entry);
    if (entry->matcher) matcher_release(entry->matcher);
}

/* Takes over the command's reference. */
void matcher_open(Engine *engine, Matcher *matcher, uint64_t seen) {
    int alive = matcher->epoch == engine->epoch && !group_aborted(engine, matcher->group);
    Entry *entry = alive ? entry_find(engine, matcher->group, MATCHER_ID, 1) : NULL;
    if (!entry) return matcher_release(matcher);
    if (entry->matcher) matcher_release(matcher);
    else entry->matcher = matcher;
    if (entry->matcher->open || entry->returned != seen) return;
    entry->matcher->open = 1;
    entry->matcher->next = engine->matchers;
    engine->matchers = entry->matcher;
}

void matcher_relay(Engine *engine, uint64_t group, uint64_t key) {
    Entry *entry = entry_find(engine, group, MATCHER_ID, 0);
    close_entry(engine, entry);
    if (entry) entry->returned++;
    engine_emit(engine, (Event){.kind = EVENT_RELAYED, group, key});
}

void matchers_review(Engine *engine) {
    engine->next_review = INFINITY;
    for (Matcher *matcher = engine->matchers, *next; matcher; matcher = next) {
        next = matcher->next;
        double due = INFINITY;
        for (Item *item = matcher->unexpected.head; item; item = item->next)
            due = fmin(due, ((Frame *)item)->due);
        if (due <= engine->now) matcher_close(engine, matcher->group);
        else engine->next_review = fmin(engine->next_review, due);
    }
}

void matcher_refunded(Engine *engine, const Header *header) {
    Entry *entry = entry_find(engine, header->group, MATCHER_ID, 0);
    if (entry && entry->matcher && header->tag < entry->matcher->size)
        entry->matcher->accounts[header->tag].refunded += header->step;
}

static void refund(Engine *engine, Matcher *matcher, const Header *header) {
    Account *account = &matcher->accounts[header->tag];
    if ((account->owed += eager_cost(header->length)) < matcher->allowance / 4) return;
    Header credit = {FRAME_REFUND, .tag = matcher->rank, .step = account->owed,
                     .group = matcher->group};
    send_header(engine, account->slot, credit);
    account->owed = 0;
}

/* Gives the transfer the program that planning/lowering.py makes for it. Returns its call. */
static Call *lower(Transfer *transfer, int kind, int peer, size_t bytes) {
    const Matcher *matcher = transfer->matcher;
    int slot = matcher->accounts[peer].slot, sends = kind == INSTR_SEND;
    size_t segment = transfer->eager ? bytes : matcher->segment;
    uint32_t steps = (bytes + segment - 1) / segment;
    transfer->place = (Place){.format = FORMAT_UINT8, .weight = -1};
    transfer->instr = (Instruction){.kind = kind,
                                    .gated = 1,
                                    .slot = slot,
                                    .count = bytes,
                                    .segment = segment,
                                    .nsources = sends,
                                    .ntargets = !sends,
                                    .sources = &transfer->place,
                                    .targets = &transfer->place};
    transfer->partner = (Partner){slot, sends ? 0 : steps, !sends, &transfer->first_receive};
    transfer->use = (BufferUse){bytes, !sends};
    transfer->buffer = (Buffer){transfer->pieces, 1};
    Plan *plan = &transfer->plan;
    plan->digest = bytes;
    plan->rounds = !transfer->eager;
    plan->vote_to[0] = slot;
    plan->steps = steps;
    plan->window = matcher->window;
    plan->ninstrs = plan->npartners = plan->nbuffers = 1;
    plan->instrs = &transfer->instr;
    plan->partners = &transfer->partner;
    plan->uses = &transfer->use;
    transfer->call->buffers = &transfer->buffer;
    return transfer->call;
}

void transfer_send(Engine *engine, Transfer *send) {
    const Matcher *matcher = send->matcher;
    Piece head = send->pieces[0], data = send->pieces[1];
    Header header = {FRAME_ENVELOPE,     .tag = matcher->rank,    .step = send->peer,
                     .length = head.end, .group = matcher->group, .call = send->call->id};
    if (send->eager) {
        header.flags = FLAG_EAGER;
        header.length = data.end;
        send->header = header;
        send->call->envelope = &send->header;
        return call_start(engine, lower(send, INSTR_SEND, send->peer, data.end));
    }
    Frame *frame = frame_new(header);
    if (!frame) return call_publish(engine, send->call, NO_MEMORY);
    memcpy(frame->bytes, head.data, head.end);
    send_frame(engine, matcher->accounts[send->peer].slot, frame);
    send->pieces[0] = (Piece){data.data, 0, data.end - data.start};
    call_start(engine, lower(send, INSTR_SEND, send->peer, send->pieces[0].end));
}

static int wants(const Transfer *receive, const Header *header, const char *payload) {
    if (receive->peer >= 0 && (uint32_t)receive->peer != header->tag) return 0;
    uint32_t length;
    memcpy(&length, payload, sizeof length);
    return !receive->tag.length || (length == receive->tag.length &&
                                    !memcmp(payload + sizeof length, receive->tag.data, length));
}

/* An `out` fits an array of its format and shape, whatever kind that was sent as. */
static int fits(const Transfer *receive, Span form) {
    Span own = receive->form;
    if (!own.length) return 1;
    return (uint8_t)form.data[0] != KIND_PACKED && form.length == own.length &&
           !memcmp(form.data + 1, own.data + 1, own.length - 1);
}

/* A copy of this size costs about as much as the way through Python. `devices/tensors.py` has the
 * same number. */
#define MAX_COPIED_BYTES (4 << 20)

static char *allocate_message(size_t bytes) {
    if (bytes < 2 * HUGE_PAGE_BYTES) return malloc(bytes);
    void *memory;
    if (posix_memalign(&memory, HUGE_PAGE_BYTES, bytes)) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

/* Returns whether the receive can take the message. If so, `accept` must follow. */
static int prepare(Transfer *receive, const Header *header, Span form, Span data) {
    if (!fits(receive, form)) return 0;
    if (receive->form.length || header->flags & FLAG_EAGER) return 1;
    /* A tensor ends in torch's memory. Python can receive it there, which spares a long copy. */
    if (form.data[0] == KIND_TENSOR && data.length > MAX_COPIED_BYTES) return 0;
    receive->owns = allocate_message(data.length);
    receive->pieces[0] = (Piece){receive->owns, 0, data.length};
    return receive->owns != NULL;
}

/* Whoever sees the envelope may read the call's id and its plan, so it is shown last. */
static void show_envelope(Transfer *receive, Frame *frame) {
    receive->call->id = frame->header.call;
    atomic_store_explicit(&receive->envelope, frame, memory_order_release);
}

static void start_receive(Engine *engine, Transfer *receive, Frame *frame, size_t bytes) {
    Call *call = lower(receive, INSTR_RECV, frame->header.tag, bytes);
    show_envelope(receive, frame);
    call_start(engine, call);
}

static void accept(Engine *engine, Transfer *receive, Frame *frame, Span data) {
    const Header *header = &frame->header;
    if (!(header->flags & FLAG_EAGER)) return start_receive(engine, receive, frame, data.length);
    show_envelope(receive, frame);
    if (receive->form.length) copy_bytes(receive->pieces[0].data, data.data, data.length);
    refund(engine, receive->matcher, header);
    call_publish(engine, receive->call, DONE);
}

/* Copies the first `bytes` of a frame's payload, unless the frame is at hand. */
static Frame *keep(Engine *engine, const Header *header, const char *payload, size_t bytes,
                   Frame *whole) {
    Header kept = *header;
    kept.length = bytes;
    Frame *frame = whole ? whole : frame_new(kept);
    if (!frame) return NULL;
    if (!whole) memcpy(frame->bytes, payload, bytes);
    frame->header = *header;
    frame->serial = ++engine->last_serial;
    frame->due = INFINITY;
    return frame;
}

static void hold(Engine *engine, Matcher *matcher, Frame *frame, size_t bytes) {
    queue_push(&matcher->unexpected, &frame->item);
    matcher->held++;
    if (frame->header.flags & FLAG_EAGER) return;
    frame->due = engine->now + PATIENCE_SECONDS + matcher->held * PATIENCE_PER_MESSAGE +
                 smaller(bytes, MAX_PATIENT_BYTES) * PATIENCE_PER_BYTE;
    engine->next_review = fmin(engine->next_review, frame->due);
}

static int is_addressed(const Matcher *matcher, int slot, const Header *header) {
    return header->tag < matcher->size && header->step == matcher->rank &&
           matcher->accounts[header->tag].slot == slot;
}

/* Returns the first receive that wants the message, or the one at which the search was given up. */
static Transfer *find_receive(Matcher *matcher, const Header *header, const char *payload,
                              Item **before) {
    Item *item = matcher->posted.head;
    for (int searched = 1; item && searched < MAX_SEARCH; searched++) {
        if (wants((Transfer *)item, header, payload)) break;
        item = (*before = item)->next;
    }
    return (Transfer *)item;
}

/* Returns whether an envelope's tag and form lie within the first `held` bytes of its payload. */
static int has_head(const char *payload, size_t held) {
    uint32_t length;
    Form form;
    if (held < sizeof length) return 0;
    memcpy(&length, payload, sizeof length);
    size_t start = sizeof length + (size_t)length;
    if (held < start + sizeof form) return 0;
    memcpy(&form, payload + start, sizeof form);
    return held >= start + sizeof form + form.ndim * sizeof(uint64_t);
}

size_t envelope_begin(Engine *engine, int slot, const Header *header, const char *payload,
                      size_t held) {
    Matcher *matcher = matcher_if_open(entry_find(engine, header->group, MATCHER_ID, 0));
    Span tag, form, data;
    if (!matcher || header->flags != FLAG_EAGER || !is_addressed(matcher, slot, header) ||
        entry_find(engine, header->group, header->call, 0) || !has_head(payload, held) ||
        !envelope_parse(header, payload, &tag, &form, &data))
        return 0;
    Item *before = NULL;
    Transfer *receive = find_receive(matcher, header, payload, &before);
    if (!receive || !wants(receive, header, payload) || !receive->form.length) return 0;
    size_t head = data.data - payload;
    Frame *frame = fits(receive, form) ? keep(engine, header, payload, head, NULL) : NULL;
    if (!frame) return 0;
    queue_remove(&matcher->posted, before);
    refund(engine, matcher, header);
    receive->eager = 1;
    start_receive(engine, receive, frame, data.length);
    return head;
}

int envelope_arrive(Engine *engine, int slot, const Header *header, const char *payload,
                    Frame *whole) {
    int opaque = header->flags & FLAG_OPAQUE, error = 0;
    Span tag, form, data;
    Entry *entry = NULL;
    if (!opaque && !envelope_parse(header, payload, &tag, &form, &data)) error = EPROTO;
    else if (!group_aborted(engine, header->group))
        error = (entry = entry_find(engine, header->group, MATCHER_ID, 1)) ? 0 : ENOMEM;
    Matcher *matcher = opaque ? NULL : matcher_if_open(entry);
    if (matcher && !is_addressed(matcher, slot, header)) error = EPROTO;
    if (error || (!entry && group_stale(engine, header->group))) {
        if (whole) frame_free(whole);
        return error;
    }
    Item *before = NULL;
    Transfer *receive = matcher ? find_receive(matcher, header, payload, &before) : NULL;
    int taken = receive && wants(receive, header, payload) && prepare(receive, header, form, data);
    size_t bytes = taken && receive->form.length ? (size_t)(data.data - payload) : header->length;
    Frame *frame = keep(engine, header, payload, bytes, whole);
    if (!frame && taken && receive->owns) {
        free(receive->owns);
        receive->owns = NULL;
        receive->pieces[0] = (Piece){0};
    }
    if (!frame) return ENOMEM;
    if (taken) {
        queue_remove(&matcher->posted, before);
        accept(engine, receive, frame, data);
    } else if (matcher && !receive) {
        hold(engine, matcher, frame, data.length);
    } else {
        /* No receive may be handed on before the envelope that it would have got. */
        if (opaque) matcher = matcher_if_open(entry);
        if (matcher) queue_push(&matcher->unexpected, &frame->item);
        else return_envelope(engine, entry, frame);
        close_entry(engine, entry);
    }
    return 0;
}

void transfer_receive(Engine *engine, Transfer *receive) {
    Entry *entry = entry_find(engine, receive->matcher->group, MATCHER_ID, 0);
    if (!entry) return call_publish(engine, receive->call, RETURNED);
    Matcher *matcher = matcher_if_open(entry);
    if (!matcher) return return_receive(engine, entry, receive);
    Item *before = NULL;
    Frame *frame = (Frame *)matcher->unexpected.head;
    int searched = 0;
    while (frame && !wants(receive, &frame->header, frame->bytes) && ++searched < MAX_SEARCH)
        frame = (Frame *)(before = &frame->item)->next;
    Span tag, form, data;
    if (frame && searched < MAX_SEARCH &&
        envelope_parse(&frame->header, frame->bytes, &tag, &form, &data) &&
        prepare(receive, &frame->header, form, data)) {
        queue_remove(&matcher->unexpected, before);
        matcher->held--;
        return accept(engine, receive, frame, data);
    }
    queue_push(&matcher->posted, &receive->item);
    if (frame) close_entry(engine, entry);
}

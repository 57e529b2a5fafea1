/* Fuzzes the matching against a model.
 *
 * The model is a pair of lists, and hears of each receive, message and cancel as it happens. The
 * core shares the same work with a stand-in for the coordinator, which is a second pair of lists
 * that hears only the core's events, and as late as the input likes. Between them they must make
 * the model's matches: each message once, in order, to the oldest receive that wants it. */
#include "rig.h"

/* There is room for a burst that is longer than the core's search. */
enum { MAX_ITEMS = 700, BURST = 260, FIRST_MESSAGE = 1000, FIRST_SEND = 2000 };
/* A receive's fate is the index of its message, or one of these. */
enum { WAITING = -1, MISFIT = -2, CANCELLED = -3 };

typedef struct {
    Label label;
    int source, opaque;
    /* Its envelope is whole once its peer has sent this many bytes. */
    uint64_t end;
    /* A message that is not eager has a half. */
    Half *half;
    int arrived, delivered;
} Message;

typedef struct {
    Label label;
    int source, has_out, ended;
    Request *request;
} Receive;

typedef struct {
    Label label;
    int target, eager, seen;
    Half *half;
    Request *request;
} Send;

typedef struct {
    int items[MAX_ITEMS], count;
} List;

typedef struct {
    List posted, unexpected;
    int fates[MAX_ITEMS];
} Matching;

static struct {
    Message messages[MAX_ITEMS];
    Receive receives[MAX_ITEMS];
    Send sends[MAX_ITEMS];
    int nmessages, nreceives, nsends;
    /* The `actual` fates are those that the core or the coordinator gave. */
    Matching model, actual;
    /* These are the receives that the core has, and the events that the coordinator has to hear. */
    List launched;
    Queue events;
    uint64_t seen, last_serial;
    /* The model stops when a connection or the group ends, as what was in flight is then lost. */
    int broken;
    /* This is each peer's credit that rank 0 `owes` or has `repaid`, and that it has `refunded`. */
    uint64_t owes[RANKS], repaid[RANKS], refunded[RANKS];
} run;

static int list_take(List *list, int at) {
    int item = list->items[at];
    memmove(list->items + at, list->items + at + 1, (--list->count - at) * sizeof item);
    return item;
}

static int wants(const Receive *receive, const Message *message) {
    return (receive->source < 0 || receive->source == message->source) &&
           (!receive->label.tag || receive->label.tag == message->label.tag);
}

/* A receive whose `out` does not fit fails, and leaves the message to the next. */
static int fate_of(const Receive *receive, int index) {
    Label label = run.messages[index].label;
    return !receive->has_out || (!label.packed && label.bytes == receive->label.bytes) ? index
                                                                                       : MISFIT;
}

static void match_message(Matching *matching, int message) {
    for (int at = 0; at < matching->posted.count; at++) {
        if (!wants(&run.receives[matching->posted.items[at]], &run.messages[message])) continue;
        int receive = list_take(&matching->posted, at--);
        if ((matching->fates[receive] = fate_of(&run.receives[receive], message)) >= 0) return;
    }
    matching->unexpected.items[matching->unexpected.count++] = message;
}

static void match_receive(Matching *matching, int receive) {
    for (int at = 0; at < matching->unexpected.count; at++) {
        int message = matching->unexpected.items[at];
        if (!wants(&run.receives[receive], &run.messages[message])) continue;
        if ((matching->fates[receive] = fate_of(&run.receives[receive], message)) >= 0)
            list_take(&matching->unexpected, at);
        return;
    }
    matching->posted.items[matching->posted.count++] = receive;
}

static void cancel(Matching *matching, int receive) {
    for (int at = 0; at < matching->posted.count; at++)
        if (matching->posted.items[at] == receive)
            matching->fates[list_take(&matching->posted, at)] = CANCELLED;
}

static size_t payload_length(const Message *message) {
    char head[MAX_HEAD_BYTES];
    return head_write(head, message->label) + (message->half ? 0 : message->label.bytes);
}

static const char *eager_bytes(int index) { return pattern(FIRST_MESSAGE + index); }

static int deliver(const Frame *frame) {
    uint64_t index = frame->header.call - FIRST_MESSAGE;
    CHECK(index < (uint64_t)run.nmessages && !run.messages[index].delivered++);
    CHECK(frame->header.tag == (uint32_t)run.messages[index].source);
    return index;
}

static void note_match(int index) {
    const Frame *frame = run.receives[index].request->transfer.envelope;
    if (!frame || run.actual.fates[index] != WAITING) return;
    const Message *message = &run.messages[run.actual.fates[index] = deliver(frame)];
    CHECK(!message->opaque && wants(&run.receives[index], message));
    if (!message->half) run.owes[message->source] += eager_cost(payload_length(message));
}

static void end_receive(int index) {
    Receive *receive = &run.receives[index];
    note_match(index);
    int state = receive->ended = call_state(&receive->request->call),
        fate = run.actual.fates[index];
    CHECK(state == RETURNED ? fate == WAITING : state == DONE || rig.faulty);
    if (state == DONE) {
        Span data = request_data(receive->request);
        CHECK(data.length == run.messages[fate].label.bytes);
        if (run.messages[fate].half) half_check(run.messages[fate].half, data.data);
        else CHECK(!data.length || !memcmp(data.data, eager_bytes(fate), data.length));
    }
    request_free(receive->request);
    receive->request = NULL;
}

static void reap(void) {
    for (int at = 0; at < run.launched.count; at++)
        if (call_state(&run.receives[run.launched.items[at]].request->call) != RUNNING)
            end_receive(list_take(&run.launched, at--));
    for (Send *send = run.sends; send < run.sends + run.nsends; send++) {
        if (!send->request || call_state(&send->request->call) == RUNNING) continue;
        CHECK(rig.faulty || call_state(&send->request->call) == DONE);
        /* A ring's bytes have left this process once they are written, but a socket's have not. */
        if (!rig.faulty && !stream_shared(&rig.peers[send->target].stream))
            CHECK(send->seen && (send->eager || send->half->taken == send->label.bytes));
        request_free(send->request);
        send->request = NULL;
    }
}

static void on_event(Event *event) {
    run.broken |= event->kind == EVENT_LOST || event->kind == EVENT_STARVED;
    for (int at = 0; event->kind == EVENT_DIVERTED && at < run.launched.count; at++) {
        Request *request = run.receives[run.launched.items[at]].request;
        if (request->call.id == event->id) request_diverted(request);
    }
    queue_push(&run.events, &event->item);
}

static void check_envelope(Peer *peer, const Header *header, const char *payload) {
    uint64_t index = header->call - FIRST_SEND;
    CHECK(index < (uint64_t)run.nsends);
    Send *send = &run.sends[index];
    CHECK(!send->seen++ && send->target == peer->rank && header->step == (uint32_t)peer->rank);
    for (Send *later = send + 1; later < run.sends + run.nsends; later++)
        CHECK(later->target != send->target || !later->seen);
    char head[MAX_HEAD_BYTES];
    size_t length = head_write(head, send->label), follows = send->eager ? send->label.bytes : 0;
    CHECK(header->length == length + follows && header->flags == (send->eager ? FLAG_EAGER : 0));
    CHECK(!memcmp(payload, head, length));
    CHECK(!memcmp(payload + length, own_bytes(header->call), follows));
    if (!send->eager) return;
    uint32_t cost = eager_cost(header->length);
    run.refunded[peer->rank] += cost;
    peer_queue_frame(peer, (Header){FRAME_REFUND, 0, peer->rank, cost, .group = GROUP}, NULL);
}

static void on_frame(Peer *peer, const Header *header, const char *payload) {
    if (header->kind == FRAME_ENVELOPE) check_envelope(peer, header, payload);
    if (header->kind == FRAME_REFUND) run.repaid[peer->rank] += header->step;
}

static void hear_envelope(const Event *event) {
    const Frame *frame = event->data;
    int index = deliver(frame);
    const Message *message = &run.messages[index];
    char head[MAX_HEAD_BYTES];
    size_t length = head_write(head, message->label);
    CHECK(event->id > run.last_serial && frame->owned.end == payload_length(message));
    CHECK(!memcmp(frame->bytes, head, length));
    CHECK(!memcmp(frame->bytes + length, eager_bytes(index), frame->owned.end - length));
    run.last_serial = event->id;
    match_message(&run.actual, index);
}

/* Lets the coordinator hear up to `count` events. It reopens the matcher as the real one does. */
static void coordinate(int count) {
    for (Event *event; count-- && (event = queue_pop(&run.events)); event_drop(event)) {
        if (event->kind == EVENT_ENVELOPE) hear_envelope(event);
        else if (event->kind == EVENT_RELAYED) cancel(&run.actual, event->id);
        else if (event->kind == EVENT_FINISHED && event->detail == RETURNED)
            match_receive(&run.actual, event->id);
        else continue;
        run.seen++;
    }
}

static void reopen(void) {
    if (!run.actual.posted.count && !run.actual.unexpected.count) rank_open(run.seen);
}

/* An eager message may be matched before all of it has come. */
static void settle(void) {
    rig_settle();
    run.broken |= group_aborted(rig.engine, GROUP);
    for (int at = 0; at < run.launched.count; at++) note_match(run.launched.items[at]);
    for (int index = 0; index < run.nmessages; index++) {
        Message *message = &run.messages[index];
        if (message->arrived) continue;
        message->arrived = message->delivered || rig.peers[message->source].sent >= message->end;
        if (message->arrived) match_message(&run.model, index);
    }
    for (int index = 0; index < run.nreceives && !run.broken; index++)
        CHECK(run.actual.fates[index] == WAITING ||
              run.actual.fates[index] == run.model.fates[index]);
}

static void transmit(Peer *peer, size_t bytes) {
    peer_transmit(peer, bytes);
    settle();
}

static void post(int source, Label label, int has_out) {
    if (run.nreceives == MAX_ITEMS) return;
    int index = run.nreceives++;
    run.model.fates[index] = run.actual.fates[index] = WAITING;
    run.receives[index] = (Receive){label, source, has_out};
    run.receives[index].request = rank_receive(index, source, label, has_out);
    run.launched.items[run.launched.count++] = index;
    match_receive(&run.model, index);
}

static void queue_message(Peer *peer, Label label, int eager, int opaque) {
    if (run.nmessages == MAX_ITEMS) return;
    int index = run.nmessages++;
    Message *message = &run.messages[index];
    *message = (Message){label, peer->rank, opaque};
    if (!eager && !label.packed && label.bytes)
        message->half =
            half_new((Half){peer, FIRST_MESSAGE + index, label.bytes, label.bytes,
                            rig.matcher->segment, rig.matcher->window, .gives = 1, .gated = 1});
    char head[MAX_HEAD_BYTES];
    size_t length = head_write(head, label);
    Header header = {FRAME_ENVELOPE,
                     opaque          ? FLAG_OPAQUE
                     : message->half ? 0
                                     : FLAG_EAGER,
                     peer->rank,
                     0,
                     payload_length(message),
                     GROUP,
                     FIRST_MESSAGE + index};
    peer_queue(peer, &header, sizeof header);
    peer_queue(peer, head, length);
    peer_queue(peer, eager_bytes(index), header.length - length);
    message->end = peer->queued;
    if (message->half) half_advance(message->half, 0);
}

static void send_to(Peer *peer, Label label) {
    char head[MAX_HEAD_BYTES];
    Account *account = &rig.matcher->accounts[peer->rank];
    uint64_t cost = eager_cost(head_write(head, label) + label.bytes), id = FIRST_SEND + run.nsends;
    int eager = draw(4) && account->spent + cost <= account->refunded + rig.matcher->allowance;
    if (run.nsends == MAX_ITEMS || (!eager && (label.packed || !label.bytes))) return;
    Send send = {label, peer->rank, eager, .request = rank_send(id, peer->rank, label, eager)};
    if (eager) account->spent += cost;
    else
        send.half = half_new((Half){peer, id, label.bytes, label.bytes, rig.matcher->segment,
                                    rig.matcher->window, .takes = 1});
    run.sends[run.nsends++] = send;
}

static void burst(Peer *peer) {
    Label label = {1 + draw(TAGS - 1), .bytes = 8};
    int receives = draw(2);
    for (int count = BURST - draw(8); count--;) {
        if (receives) post(peer->rank, label, 0);
        else queue_message(peer, label, 1, 0);
    }
    if (!receives) peer_transmit(peer, SIZE_MAX);
}

/* A receive that suits what waits empties the coordinator's lists, so that the matcher reopens. */
static void post_any(void) {
    List *waiting = &run.model.unexpected;
    if (waiting->count && draw(2)) {
        const Message *message = &run.messages[waiting->items[draw(waiting->count)]];
        return post(message->source, message->label, !message->label.packed && draw(2));
    }
    Label label = draw_label();
    if (draw(2)) label.tag = 0;
    post((int)PICK(-1, -1, 1, 2), label, draw(2));
}

static void queue_any(Peer *peer) {
    List *waiting = &run.model.posted;
    Label label = draw_label();
    if (waiting->count && draw(2)) {
        const Receive *receive = &run.receives[waiting->items[draw(waiting->count)]];
        label =
            (Label){receive->label.tag ? receive->label.tag : label.tag, 0, receive->label.bytes};
        if (receive->source > 0) peer = &rig.peers[receive->source];
    }
    queue_message(peer, label, draw(3), draw(32) == 31);
    transmit(peer, draw_cut(peer));
}

static void cancel_any(void) {
    if (!run.nreceives) return;
    List *waiting = &run.model.posted;
    int index =
        waiting->count && draw(4) ? waiting->items[draw(waiting->count)] : draw(run.nreceives);
    rig_command((Command){.kind = DO_RELAY, .group = GROUP, .id = index});
    cancel(&run.model, index);
}

static void divert_any(void) {
    for (int at = 0; at < run.launched.count; at++) {
        Request *request = run.receives[run.launched.items[at]].request;
        if (request->transfer.envelope && draw(2)) request_divert(request);
    }
}

static void act(int may_fail) {
    Peer *peer = draw_peer();
    switch (draw(22)) {
    case 0 ... 4: return post_any();
    case 5 ... 9: return queue_any(peer);
    case 10: return peer_transmit(peer, draw_cut(peer));
    case 11:
        for (Half *half = rig.halves; half < rig.halves + rig.nhalves; half++)
            if (half->peer == peer) half_advance(half, 0);
        return peer_transmit(peer, draw_cut(peer));
    case 12: return send_to(peer, draw_label());
    case 13:
        if (draw(4)) return cancel_any();
        return rig_command((Command){.kind = PICK(DO_CLOSE, DO_CATCH_UP), GROUP});
    case 14: return draw(16) == 15 ? burst(peer) : rig_wait();
    case 15: return may_fail ? rig_fault() : (void)(peer->deaf = draw(2));
    case 16:
    case 17: return divert_any();
    case 18: return coordinate(1 + draw(4)), reopen();
    default: return coordinate(-1), reopen();
    }
}

/* After a last close, the coordinator holds all that is unmatched. */
static void check_end(void) {
    for (int index = 0; index < run.nreceives; index++) {
        CHECK(run.actual.fates[index] == run.model.fates[index] ||
              run.receives[index].ended > DONE);
        CHECK(rig.faulty || run.actual.fates[index] == run.model.fates[index]);
        CHECK(rig.faulty || run.receives[index].ended);
    }
    for (int index = 0; index < run.nmessages; index++) CHECK(run.messages[index].delivered);
    if (rig.faulty) return;
    for (const Send *send = run.sends; send < run.sends + run.nsends; send++)
        CHECK(send->seen && !send->request &&
              (send->eager || send->half->taken == send->label.bytes));
    for (int rank = 1; rank < RANKS; rank++) {
        CHECK(run.owes[rank] - run.repaid[rank] < rig.matcher->allowance / 4);
        CHECK(rig.matcher->accounts[rank].refunded == run.refunded[rank]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    memset(&run, 0, sizeof run);
    rig_begin(input, bytes, (Listener){on_event, on_frame, reap});
    int may_fail = draw(4) == 3;
    reopen();
    for (settle(); input_left() && rig.nhalves < MAX_HALVES; settle()) act(may_fail);
    for (int rank = 1; rank < RANKS; rank++) transmit(&rig.peers[rank], SIZE_MAX);
    peers_finish();
    rig_command((Command){.kind = DO_CLOSE, GROUP});
    settle();
    coordinate(-1);
    if (!run.broken) check_end();
    rig_end();
    coordinate(-1);
    CHECK(!run.launched.count);
    for (int index = 0; index < run.nsends; index++) CHECK(!run.sends[index].request);
    return 0;
}

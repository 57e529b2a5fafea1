/* Fuzzes the frame reader, with calls and receives in flight.
 *
 * The peers play their halves of the calls, in any order and cut anywhere, and may spoil any frame.
 * Whatever they send, nothing may touch memory that is not its own, or leak. Unless they lie, a
 * call that succeeds has the right bytes. If nothing is spoilt, every call ends as it should. */
#include "rig.h"

enum { MAX_CALLS = 12, MAX_RECEIVES = 16, MAX_PIECES = 200, MAX_WORDS = 256, DIGEST = 0x1234 };
/* In a gather each peer's bytes go straight to the result. In a reduction they meet rank 0's. */
enum { BARRIER, GATHER, REDUCTION };
#define UNWRITTEN 0xA5
#define FIRST_MESSAGE 1000

/* A call that the peers may begin before rank 0 has `started` it. */
typedef struct {
    int shape, peers, format, sends, gated, noted, delegated, differs, started;
    size_t bytes, segment;
    uint32_t window;
    Half *halves[RANKS];
    Call *call;
} Collective;

static struct {
    Collective calls[MAX_CALLS];
    Request *receives[MAX_RECEIVES];
    size_t ncalls, nreceives;
    Queue reductions;
    /* These count the messages for the node that each peer has sent, and that have arrived. */
    uint64_t posted[RANKS], arrived[RANKS];
    uint64_t envelopes, returned;
} run;

static size_t result_bytes(const Collective *each) {
    return each->shape == GATHER ? each->peers * each->bytes : each->bytes;
}

static void draw_call(void) {
    if (run.ncalls == MAX_CALLS) return;
    uint64_t id = run.ncalls++;
    Collective *each = &run.calls[id];
    *each = (Collective){draw(3), 1 + draw(2), PICK(FORMAT_UINT8, FORMAT_UINT32), draw(2), draw(2)};
    each->noted = draw(4) == 3;
    each->delegated = draw(8) == 7;
    each->differs = draw(16) == 15;
    each->window = 1 + draw(4);
    each->segment = draw(8) < 7 ? PICK(4, 64, 700, 9000) : PICK(36000, 36000, 140000, 1100000);
    size_t steps = each->segment > 100000 ? draw(2) : draw(7);
    each->bytes = each->shape == BARRIER ? 0 : steps * each->segment + PICK(4, each->segment);
    for (int rank = 1; rank <= each->peers; rank++)
        each->halves[rank] = half_new((Half){
            &rig.peers[rank], id, DIGEST + each->differs, each->bytes, each->segment, each->window,
            .round = each->peers - rank, .gives = 1, .takes = each->sends, .noted = each->noted});
}

/* Writes the words of transport/compiled.py. */
static Plan *plan_of(const Collective *each) {
    int64_t words[MAX_WORDS], *at = words;
#define PUT(...) at = mempcpy(at, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))
    int peers = each->peers, format = each->format, reduces = each->shape == REDUCTION;
    int wired = each->shape == BARRIER ? 0 : peers;
    size_t size = format_bytes(format, 1), count = each->bytes / size;
    PUT(0, GROUP, DIGEST, 0, peers);
    for (int rank = 1; rank <= peers; rank++) PUT(rank);
    PUT(each->delegated, 0, (each->bytes + each->segment - 1) / each->segment, each->window);
    PUT(peers * each->segment, 2, wired * (1 + each->sends) + reduces);
    for (int rank = 1; rank <= wired; rank++) {
        PUT(INSTR_RECV, count, each->segment / size, each->gated || !reduces, rank, 0, 0, format,
            1);
        PUT((rank - 1) * each->segment, 0, 1);
        if (reduces) PUT(TEMPORARY, rank - 1, format, -1, 0);
        else PUT(1, (rank - 1) * each->bytes, format, -1, 0);
    }
    /* A send ignores its weight, but a plan that has one works the weights out from its notes. */
    for (int rank = 1; rank <= wired * each->sends; rank++) {
        PUT(INSTR_SEND, count, each->segment / size, each->gated, rank, 0, 0, format, 1, 0);
        PUT(1, 0, 0, format, each->noted ? peers : -1, 0, 0);
    }
    if (reduces) {
        PUT(INSTR_REDUCE, count, each->segment / size, 1, -1, -1, OP_XOR, format, 1, 0);
        PUT(1 + peers, 0, 0, format, -1);
        for (int i = 0; i < peers; i++) PUT(TEMPORARY, i, format, -1);
        PUT(1, 1, 0, format, -1, peers);
        for (int i = 0; i < peers; i++) PUT(i);
    }
    Plan *plan = plan_decode(words, at - words);
    CHECK(plan);
    return plan;
}

/* Each piece is an allocation of its own. It is a copy of `source`, if there is one. */
static Buffer buffer_new(size_t bytes, const char *source) {
    size_t count = smaller(PICK(1, 1, 2, 5, MAX_PIECES), bytes);
    Piece *pieces = malloc(count * sizeof *pieces);
    for (size_t i = 0; i < count; i++) {
        size_t start = bytes * i / count, end = bytes * (i + 1) / count;
        pieces[i] = (Piece){malloc(end - start), start, end};
        if (source) memcpy(pieces[i].data, source + start, end - start);
        else memset(pieces[i].data, UNWRITTEN, end - start);
    }
    return (Buffer){pieces, count};
}

static Buffer buffer_in_arena(size_t bytes, const char *source) {
    Piece *piece = malloc(sizeof *piece);
    *piece = (Piece){(char *)source, 0, bytes};
    return (Buffer){piece, 1};
}

static void buffer_free(Buffer buffer) {
    for (size_t i = 0; i < buffer.count; i++)
        if ((uintptr_t)buffer.pieces[i].data - (uintptr_t)table >= TABLE_BYTES)
            free(buffer.pieces[i].data);
    free(buffer.pieces);
}

static void start(Collective *each) {
    if (each->started++) return;
    int failing = rig.failing_allocation;
    rig.failing_allocation = 0;
    uint64_t id = each - run.calls;
    Call *call = malloc(sizeof *call);
    *call = (Call){plan_of(each), id, id, malloc(2 * sizeof(Buffer)),
                   malloc((1 + each->peers) * sizeof(double))};
    call->buffers[0] = (draw(2) ? buffer_in_arena : buffer_new)(each->bytes, own_bytes(id));
    call->buffers[1] = buffer_new(result_bytes(each), NULL);
    if (each->delegated) call->scratch = malloc(call->plan->scratch_stride * each->window);
    if (each->noted)
        memcpy(notes_add(call->notes = notes_new(1 + each->peers), 0, 8), note_of(0), 8);
    rig.failing_allocation = failing;
    rig_launch(each->call = call, DO_START, call);
}

static void check_result(const Collective *each, int state) {
    const Buffer *result = &each->call->buffers[1];
    char *right =
        memset(malloc(result_bytes(each)), state == DONE ? 0 : UNWRITTEN, result_bytes(each));
    if (state == DONE && each->shape == REDUCTION)
        memcpy(right, own_bytes(each->call->id), each->bytes);
    for (int rank = 1; state == DONE && rank <= each->peers; rank++) {
        Half half = *each->halves[rank];
        half.digest = DIGEST;
        half_add(&half, right + (each->shape == GATHER ? (rank - 1) * each->bytes : 0));
        size_t length;
        const char *note = each->noted ? notes_get(each->call->notes, rank, &length) : NULL;
        CHECK(!note || !memcmp(note, note_of(rank), length));
    }
    for (const Piece *piece = result->pieces; piece < result->pieces + result->count; piece++)
        CHECK(!memcmp(piece->data, right + piece->start, piece->end - piece->start));
    free(right);
}

static void reap_call(Collective *each) {
    Call *call = each->call;
    int state = call ? call_state(call) : RUNNING;
    if (state == RUNNING) return;
    CHECK(rig.faulty || state == (each->differs ? MISMATCHED : DONE));
    if (state == DONE ? !rig.lied : !rig.faulty) check_result(each, state);
    for (int i = 0; i < 2; i++) buffer_free(call->buffers[i]);
    plan_free((Plan *)call->plan);
    notes_free(call->notes);
    free(call->buffers), free(call->weights), free(call->scratch), free(call);
    each->call = NULL;
}

/* The copy lets the sanitizer check that the data is as long as its form says. */
static void reap_receive(Request **receive) {
    int state = *receive ? call_state(&(*receive)->call) : RUNNING;
    if (state == RUNNING) return;
    Span data = state == DONE ? request_data(*receive) : (Span){0};
    static char copy[TABLE_BYTES];
    if (data.length) memcpy(copy, data.data, smaller(data.length, sizeof copy));
    request_free(*receive);
    *receive = NULL;
}

static void reap(void) {
    for (size_t i = 0; i < run.ncalls; i++) reap_call(&run.calls[i]);
    for (size_t i = 0; i < run.nreceives; i++) reap_receive(&run.receives[i]);
}

static void on_event(Event *event) {
    const Frame *frame = event->data;
    if (event->kind == EVENT_REDUCE) return queue_push(&run.reductions, &event->item);
    if (event->kind == EVENT_LOST) run.posted[event->number] = run.arrived[event->number] = 0;
    if (event->kind == EVENT_MESSAGE && !rig.lied)
        CHECK(!memcmp(frame->bytes, pattern(run.arrived[event->number]++), frame->header.length));
    run.returned += event->kind == EVENT_ENVELOPE ||
                    (event->kind == EVENT_FINISHED && event->detail == RETURNED);
    event_drop(event);
}

static void on_frame(Peer *peer, const Header *header, const char *payload) {}

/* Does a delegated reduction, as a device would. Returns 0 if none waits. */
static int resume(void) {
    Event *event = queue_pop(&run.reductions);
    if (!event) return 0;
    task_reduce(call_task(run.calls[event->id].call, event->number, event->detail));
    event->kind = DO_RESUME;
    rig_command(*event);
    free(event);
    return 1;
}

static void queue_message(Peer *peer) {
    if (!peer->connected) return;
    Header header = {FRAME_MESSAGE, .length = PICK(1, 100, 100, 5000, 150000)};
    peer_queue_frame(peer, header, pattern(run.posted[peer->rank]++));
}

/* No call has this segment, so it is skipped. It brings a ring close to where it wraps. */
static void queue_stale_segment(Peer *peer) {
    uint32_t length = draw(4) == 3 ? RING_BYTES - draw(256) : 1 + draw(1024);
    peer_queue_frame(peer, (Header){FRAME_DATA, FLAG_AGREED, .length = length, .call = 99}, table);
}

static void queue_envelope(Peer *peer, int spoilt) {
    char head[MAX_HEAD_BYTES];
    Label label = draw_label();
    size_t length = head_write(head, label);
    int eager = label.packed || !label.bytes || draw(2);
    size_t follows = eager ? label.bytes : 0;
    Header header = {
        FRAME_ENVELOPE, eager ? FLAG_EAGER : 0,         peer->rank, 0, length + follows,
        GROUP,          FIRST_MESSAGE + run.envelopes++};
    if (!eager)
        half_new((Half){peer, header.call, label.bytes, label.bytes, rig.matcher->segment,
                        rig.matcher->window, .gives = 1, .gated = 1});
    for (int flaws = spoilt ? 1 + draw(3) : 0; flaws--; rig.faulty = rig.lied = 1) {
        if (draw(4)) head[draw(length)] = draw(2) ? draw(16) : draw(256);
        else if (draw(2)) header.length = draw(header.length % 64 + 1);
        else spoil(&header);
    }
    peer_queue(peer, &header, sizeof header);
    peer_queue(peer, head, smaller(length, header.length));
    peer_queue(peer, table, smaller(follows, header.length - smaller(length, header.length)));
}

static void queue_noise(Peer *peer) {
    rig.faulty = rig.lied = 1;
    Header header = {draw(10),           draw(128), draw(4), draw(4),
                     PICK(0, 0, 16, 40), GROUP,     draw(8), DIGEST};
    if (draw(2)) spoil(&header);
    if (draw(4)) peer_queue(peer, &header, sizeof header);
    for (int bytes = draw(2) ? header.length % 64 : draw(64); bytes--;)
        peer_queue(peer, &(char){draw(256)}, 1);
}

/* The counters are the peer's to write, and may claim anything. */
static void spoil_counters(Peer *peer) {
    if (!stream_shared(&peer->stream)) return;
    rig.faulty = rig.lied = peer->deaf = 1;
    peer->stream.in.counters->read += PICK(1, -1, RING_BYTES, 1ull << 63);
    /* An engine that is told of bytes without end reads them without end, so none are valid. */
    memset(peer->stream.out.data, 0xFF, RING_BYTES);
    peer->stream.out.counters->written += PICK(1, -1, 2 * RING_BYTES, 1ull << 63);
}

static void bring_under_way(Half *half) {
    if (half->id < run.ncalls) start(&run.calls[half->id]);
    if (!half->voted) half_advance(half, 0);
    peer_transmit(half->peer, SIZE_MAX);
    rig_settle();
}

/* A fault strikes while a frame is half read. */
static void interrupt(Half *half) {
    bring_under_way(half);
    half_advance(half, 0);
    peer_transmit(half->peer, half->peer->queued - half->peer->sent - 1);
    rig_settle();
    rig_fault();
}

static void lie(void) {
    if (draw(3)) queue_envelope(draw_peer(), 1);
    else if (draw(8) < 7) queue_noise(draw_peer());
    else spoil_counters(draw_peer());
}

static void misbehave(Half *half) {
    if (rig.may_lie && draw(3) == 2) return lie();
    switch (half ? draw(8) : 0) {
    case 0: return rig_fault();
    case 1: return interrupt(half);
    case 2:
        /* It then says something twice, or too soon. */
        half->step -= half->step && draw(2), half->voted = draw(2), half->credit += draw(2);
        rig.faulty = 1;
        return;
    default:
        if (draw(4)) bring_under_way(half);
        half_advance(half, 1);
    }
}

static void act(int may_misbehave) {
    Half *half = rig.nhalves ? &rig.halves[rig.nhalves - 1 - draw(smaller(rig.nhalves, 6))] : NULL;
    Peer *peer = half ? half->peer : draw_peer();
    switch (draw(20)) {
    case 0: return draw_call();
    case 1:
    case 2:
        return run.ncalls ? start(&run.calls[run.ncalls - 1 - draw(smaller(run.ncalls, 3))])
                          : draw_call();
    case 3:
    case 4:
    case 5:
        for (int frames = 1 + draw(4); half && frames--;) half_advance(half, 0);
        /* fall through */
    case 6:
    case 7: peer_transmit(peer, draw_cut(peer)); return draw(2) ? (void)rig_pass() : rig_settle();
    case 8: return draw(4) ? (void)rig_pass() : rig_command((Command){.kind = DO_CATCH_UP, GROUP});
    case 9: return rig_wait();
    case 10: return (void)resume();
    case 11: peer->deaf = draw(2); return;
    case 12: return draw(2) ? queue_message(peer) : queue_stale_segment(peer);
    case 13: return queue_envelope(draw_peer(), 0);
    case 14:
        rank_open(run.returned);
        if (run.nreceives == MAX_RECEIVES) return;
        Label label = draw_label();
        label.tag = 0;
        run.receives[run.nreceives] = rank_receive(run.nreceives, -1, label, draw(2));
        run.nreceives++;
        return;
    case 15:
    case 16: return may_misbehave ? misbehave(half) : (void)0;
    default:
        if (half) half_advance(half, 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    memset(&run, 0, sizeof run);
    rig_begin(input, bytes, (Listener){on_event, on_frame, reap});
    int may_misbehave = draw(4);
    rig.may_lie = may_misbehave == 3;
    while (input_left() && rig.nhalves < MAX_HALVES - RANKS) act(may_misbehave);
    for (size_t i = 0; i < run.ncalls; i++) start(&run.calls[i]);
    do peers_finish();
    while (resume());
    for (size_t i = 0; i < run.ncalls && !rig.faulty; i++) {
        const Collective *each = &run.calls[i];
        CHECK(!each->call);
        for (int rank = 1; rank <= each->peers && each->sends && !each->differs; rank++)
            CHECK(each->halves[rank]->taken == each->bytes);
    }
    for (int rank = 1; rank < RANKS; rank++)
        CHECK(rig.faulty || run.arrived[rank] == run.posted[rank]);
    rig_end();
    for (size_t i = 0; i < run.ncalls; i++) CHECK(!run.calls[i].call);
    for (size_t i = 0; i < run.nreceives; i++) CHECK(!run.receives[i]);
    return 0;
}

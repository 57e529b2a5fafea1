/* The far end of a connection, and of the calls on it. It moves bytes with the core's own stream.
 *
 * A segment's bytes are a function of its header. So even if a header has been spoilt, a result is
 * wrong only if the engine has put a segment where its header did not say. */
#include "rig.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define RINGS_FILE_BYTES (COUNTERS_BYTES + 2 * RING_BYTES + TRAYS * TRAY_BYTES)

/* The files serve every run, since filling their pages anew would take most of its time. */
static int ring_files[RANKS];

__attribute__((constructor)) static void make_files(void) {
    for (int rank = 1; rank < RANKS; rank++)
        CHECK(!ftruncate(ring_files[rank] = memfd_create("rings", 0), RINGS_FILE_BYTES));
}

void peer_connect(Peer *peer) {
    static const Counters zeros[2];
    int rings = draw(2) ? ring_files[peer->rank] : -1;
    if (rings >= 0) CHECK(pwrite(rings, zeros, sizeof zeros, 0) == sizeof zeros);
    *peer = (Peer){peer->rank, .connected = 1};
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, peer->sockets));
    int failing = rig.failing_allocation;
    rig.failing_allocation = 0;
    CHECK(!stream_open(&peer->stream, peer->sockets[1], NULL, rings, -1, 0));
    CHECK(!engine_connect(rig.engine, peer->rank, peer->sockets[0], NULL, rings,
                          rings < 0 ? -1 : arena.fd, 1));
    rig.failing_allocation = failing;
    stream_probe(&peer->stream);
    stream_show_arena(&peer->stream, &arena);
}

void peer_close(Peer *peer) {
    CHECK(peer->connected);
    stream_free(&peer->stream);
    close(peer->sockets[0]);
    close(peer->sockets[1]);
    free(peer->outbox.data);
    free(peer->inbox.data);
    *peer = (Peer){peer->rank};
}

static void append(Bytes *bytes, const void *data, size_t more) {
    if (bytes->start == bytes->end) bytes->start = bytes->end = 0;
    if (bytes->end + more > bytes->room)
        bytes->data = realloc(bytes->data, bytes->room = 2 * bytes->end + more);
    if (more) memcpy(bytes->data + bytes->end, data, more);
    bytes->end += more;
}

void peer_queue(Peer *peer, const void *data, size_t bytes) {
    if (!peer->connected) return;
    append(&peer->outbox, data, bytes);
    peer->queued += bytes;
}

void peer_queue_frame(Peer *peer, Header header, const void *payload) {
    peer_queue(peer, &header, sizeof header);
    peer_queue(peer, payload, header.length);
}

void peer_transmit(Peer *peer, size_t bytes) {
    Bytes *outbox = &peer->outbox;
    while ((bytes = smaller(bytes, outbox->end - outbox->start))) {
        struct iovec part = {outbox->data + outbox->start, bytes};
        size_t written = stream_write(&peer->stream, &part, 1, RING_BYTES / 4);
        outbox->start += written;
        peer->sent += written;
        if (!(bytes -= written) || rig_pass() || written) continue;
        /* An engine always reads, whatever its calls wait for. */
        CHECK(rig.faulty);
        return;
    }
}

size_t draw_cut(const Peer *peer) {
    size_t left = peer->queued - peer->sent;
    switch (draw(6)) {
    case 0: return draw(128);
    case 1: return draw(1 << 16);
    case 2: return left - smaller(left, 1 + draw(16));
    default: return left;
    }
}

void spoil(Header *header) {
    rig.faulty = 1;
    uint64_t change = PICK(1, -1, 2, 4, -4, 8, 31, 256, 1 << 18, 1 << 20, 1 << 28, 1u << 31);
    switch (draw(rig.may_lie ? 9 : 7)) {
    case 0: header->tag += change; break;
    case 1: header->step += change; break;
    case 2: header->length += change; break;
    case 3: header->digest += change; break;
    case 4: header->call += change; break;
    case 5: header->call = MATCHER_ID; break;
    case 6: header->group += change << PICK(0, GROUP_HASH_BITS); break;
    case 7: header->flags ^= 1 << draw(16), rig.lied = 1; break;
    case 8: header->kind = draw(12), rig.lied = 1; break;
    }
}

Half *half_new(Half half) {
    CHECK(rig.nhalves < MAX_HALVES);
    half.credit = half.granted = half.window;
    rig.halves[rig.nhalves] = half;
    return &rig.halves[rig.nhalves++];
}

static Header half_header(const Half *half, int kind, uint32_t step) {
    return (Header){kind, .step = step, .group = GROUP, .call = half->id, .digest = half->digest};
}

static const char *segment_bytes(const Peer *peer, Header header) {
    uint64_t fields[] = {header.tag, header.step, header.group, header.call, header.digest};
    uint64_t key = peer->rank;
    for (size_t i = 0; i < COUNT(fields); i++) key = key * 1000003 + fields[i];
    return pattern(key);
}

static size_t segment_length(const Half *half, size_t step) {
    return smaller(half->segment, half->bytes - smaller(half->bytes, step * half->segment));
}

void half_check(const Half *half, const char *bytes) {
    for (size_t step = 0, length; (length = segment_length(half, step)); step++, bytes += length)
        CHECK(!memcmp(bytes, segment_bytes(half->peer, half_header(half, 0, step)), length));
}

__attribute__((no_sanitize("address", "undefined", "coverage"))) static void
add_bytes(char *restrict sum, const char *restrict more, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) sum[i] ^= more[i];
}

void half_add(const Half *half, char *sum) {
    for (size_t step = 0, length; (length = segment_length(half, step)); step++, sum += length)
        add_bytes(sum, segment_bytes(half->peer, half_header(half, 0, step)), length);
}

/* Queues a payload of the length that the header has come to name: `known`, and then noise. */
static void queue_padded(Peer *peer, Header header, const void *known, size_t bytes) {
    size_t length = smaller(header.length, PATTERN_BYTES);
    rig.lied |= length < header.length;
    peer_queue(peer, &header, sizeof header);
    peer_queue(peer, known, bytes = smaller(bytes, length));
    peer_queue(peer, table, length - bytes);
}

static void queue_vote(Half *half, int spoilt) {
    char record[sizeof(NoteHead) + 64];
    NoteHead head = {half->peer->rank, half->noted ? PICK(8, 0, 3, 64) : 0};
    Header header = half_header(half, FRAME_VOTE, half->peer->rank);
    header.tag = half->round;
    header.length = half->noted ? sizeof head + head.length : 0;
    memcpy(record + sizeof head, note_of(head.rank), 64);
    if (spoilt && rig.may_lie && draw(2)) {
        head.rank += draw(4), head.length += draw(2);
        rig.faulty = rig.lied = 1;
    } else if (spoilt) {
        spoil(&header);
    }
    memcpy(record, &head, sizeof head);
    queue_padded(half->peer, header, record, sizeof record);
}

/* A spoilt descriptor points at other bytes, and so must not count: it has been revoked, or lies
 * outside the arena, or cannot be read. */
static void queue_descriptor(Peer *peer, Header header, int spoilt) {
    Counters *counters = peer->stream.out.counters;
    int private = draw(2) && (counters->reader_has_access || spoilt), valid = 1;
    size_t bytes = header.length;
    header.kind = FRAME_ZERO_COPY;
    header.flags |= private ? FLAG_PRIVATE : 0;
    header.length = sizeof(Descriptor);
    int flaw = spoilt ? 1 + draw(4) : 0;
    if (flaw == 1) spoil(&header);
    const char *data = segment_bytes(peer, header);
    Descriptor desc = {private ? (uintptr_t)data : data - table, ++peer->serial};
    if (flaw == 2) desc.offset++, valid = 0;
    if (flaw == 3)
        desc.offset = private ? 8 : PICK(TABLE_BYTES - bytes + 1, TABLE_BYTES, -bytes, -1);
    if (flaw == 4) counters->cookie++; /* The process is then another than the peer. */
    rig.faulty |= spoilt;
    counters->valid_serials[desc.serial % MAX_DESCRIPTORS] = valid ? desc.serial : 0;
    queue_padded(peer, header, &desc, sizeof desc);
}

static void queue_segment(Half *half, int spoilt) {
    Peer *peer = half->peer;
    Stream *stream = &peer->stream;
    Header header = half_header(half, FRAME_DATA, half->step);
    header.flags = half->heard ? FLAG_AGREED : 0;
    header.length = segment_length(half, half->step++);
    int way = stream_shared(stream) ? draw(3) : 0;
    if (way == 1 && half->heard) return queue_descriptor(peer, header, spoilt);
    int on_tray = way == 2 && stream->ntrays && header.length <= TRAY_BYTES;
    int tray = on_tray ? stream->own_trays[--stream->ntrays] : 0;
    if (on_tray) header.flags |= FLAG_TRAY | tray << 8;
    if (spoilt) spoil(&header);
    const char *data = segment_bytes(peer, header);
    if (!on_tray) return queue_padded(peer, header, data, PATTERN_BYTES);
    memcpy(stream_tray(stream, tray), data, smaller(header.length, TRAY_BYTES));
    peer_queue(peer, &header, sizeof header);
}

int half_advance(Half *half, int spoilt) {
    size_t length = half->gives ? segment_length(half, half->step) : 0;
    int may_be_early = !half->gated && length <= MAX_EARLY_BYTES;
    if (!half->peer->connected) return 0;
    if (!half->voted) {
        half->voted = 1;
        queue_vote(half, spoilt);
    } else if (length && half->step < half->credit && (half->heard || may_be_early)) {
        queue_segment(half, spoilt);
    } else if (half->takes && half->heard && segment_length(half, half->granted)) {
        Header header = half_header(half, FRAME_CREDIT, half->granted += half->window);
        if (spoilt) spoil(&header);
        queue_padded(half->peer, header, NULL, 0);
    } else {
        return 0;
    }
    return 1;
}

void peers_finish(void) {
    for (int rank = 1; rank < RANKS; rank++) rig.peers[rank].deaf = 0;
    for (int progress = 1; progress;) {
        rig_settle();
        progress = 0;
        for (Half *half = rig.halves; half < rig.halves + rig.nhalves; half++)
            while (half_advance(half, 0)) continue;
        for (Peer *peer = rig.peers + 1; peer < rig.peers + RANKS; peer++) {
            uint64_t sent = peer->sent;
            peer_transmit(peer, SIZE_MAX);
            progress |= peer->sent > sent;
        }
    }
}

static void take_segment(Half *half, const Header *header, const char *data) {
    size_t length = segment_length(half, header->step);
    CHECK(half->takes && length && !header->tag);
    CHECK(header->kind == FRAME_ZERO_COPY || header->length == length);
    CHECK(!memcmp(data, own_bytes(half->id) + header->step * half->segment, length));
    CHECK(rig.faulty || header->step < half->granted);
    half->taken += length;
}

/* The sanitizer sees it if a descriptor is still valid when its call's memory has been freed. */
static void take_descriptor(Half *half, const Header *header, const char *payload) {
    Descriptor desc;
    memcpy(&desc, payload, sizeof desc);
    const Counters *counters = half->peer->stream.in.counters;
    int private = header->flags & FLAG_PRIVATE, unread = private && draw(4) == 1;
    if (!unread && counters->valid_serials[desc.serial % MAX_DESCRIPTORS] == desc.serial)
        take_segment(half, header, private ? (char *)desc.offset : table + desc.offset);
    Header ack = {FRAME_ACK, unread ? FLAG_UNREAD : 0, .call = desc.serial};
    peer_queue_frame(half->peer, ack, NULL);
}

static void take_frame(Peer *peer, const Header *header, const char *payload) {
    int kind = header->kind;
    CHECK(kind <= FRAME_REFUND);
    if (kind < FRAME_VOTE || kind > FRAME_ZERO_COPY)
        return rig.listener.on_frame(peer, header, payload);
    Half *half = rig.halves, *end = half + rig.nhalves;
    while (half < end && (half->peer != peer || half->id != header->call)) half++;
    if (half == end) return CHECK(rig.faulty);
    if (kind == FRAME_VOTE) half->heard |= header->digest == half->digest && !header->flags;
    if (kind == FRAME_CREDIT) half->credit = header->step;
    if (kind == FRAME_DATA) take_segment(half, header, payload);
    if (kind == FRAME_ZERO_COPY) take_descriptor(half, header, payload);
}

int peer_read(Peer *peer) {
    if (!peer->connected || peer->deaf) return 0;
    Stream *stream = &peer->stream;
    Bytes *inbox = &peer->inbox;
    const char *data;
    stream->readable = !stream_shared(stream);
    size_t more = stream_peek(stream, 1, 0, &data);
    append(inbox, data, more);
    stream_consume(stream, more);
    for (Header header; inbox->end - inbox->start >= sizeof header;) {
        const char *frame = inbox->data + inbox->start;
        memcpy(&header, frame, sizeof header);
        int tray = header.flags & FLAG_TRAY ? header.flags >> 8 : -1;
        size_t bytes = sizeof header + (tray < 0 ? header.length : 0);
        if (inbox->end - inbox->start < bytes) break;
        inbox->start += bytes;
        /* A peer that lies about trays may have given this one away twice. */
        if (tray >= 0 && rig.lied) continue;
        take_frame(peer, &header, tray < 0 ? frame + sizeof header : stream_tray(stream, tray));
        if (tray >= 0) stream_keep_tray(stream, tray);
    }
    return more > 0;
}

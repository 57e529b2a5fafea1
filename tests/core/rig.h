/* What the fuzzers share: one engine, which is rank 0, and two peers that the input plays.
 *
 * Nothing runs on another thread, and the clock moves only when told to, so an input always does
 * the same. Every string of bytes is a valid input: `draw` reads it as a list of choices.
 *
 *   rig.c     runs the engine, and stands in for the clock, the allocator and TCP's send queue.
 *   peer.c    is the far end of a connection, and of the calls on it.
 *   ranks.c   makes the matcher, sends and receives, as py_messages.c does.
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "matching.h"

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: CHECK failed: %s\n", __FILE__, __LINE__, #condition),  \
                    abort()))
#define COUNT(array) (sizeof(array) / sizeof *(array))
/* Draws one of the numbers. */
#define PICK(...) ((const uint64_t[]){__VA_ARGS__}[draw(COUNT(((const uint64_t[]){__VA_ARGS__})))])

enum { RANKS = 3, GROUP = 7, MAX_HALVES = 1024 };

/* A pattern has this many bytes, and begins in the first MiB of the table. */
#define PATTERN_BYTES ((size_t)5 << 20)
#define TABLE_BYTES (PATTERN_BYTES + ((size_t)1 << 20))

typedef struct {
    char *data;
    size_t start, end, room;
} Bytes;

/* A peer's slot is its rank. It has `sent` so many of the bytes that it has `queued`. */
typedef struct {
    int rank, connected, deaf, sockets[2];
    Stream stream;
    Bytes outbox, inbox;
    uint64_t queued, sent, serial;
} Peer;

/* A peer's half of a call, which moves `bytes` in segments if it `gives` or `takes`. */
typedef struct {
    Peer *peer;
    uint64_t id, digest;
    size_t bytes, segment;
    uint32_t window, round;
    int gives, takes, gated, noted;

    int voted, heard;
    uint32_t step, credit, granted;
    size_t taken;
} Half;

/* A send or a receive. */
typedef struct {
    Call call;
    Transfer transfer;
    Piece diversion;
    char *array, head[];
} Request;

typedef struct {
    /* This takes over the event, for `event_drop`. */
    void (*on_event)(Event *event);
    /* A peer has read a frame that is not part of a call. */
    void (*on_frame)(Peer *peer, const Header *header, const char *payload);
    /* Frees the calls that have ended. A submitter may do so at any moment, so this also runs in
     * the middle of a pass, whenever the core allocates. */
    void (*reap)(void);
} Listener;

extern struct Rig {
    Listener listener;
    Engine *engine;
    Matcher *matcher;
    Peer peers[RANKS];
    Half halves[MAX_HALVES];
    size_t nhalves;
    /* Once the run is `faulty`, calls may fail or stall. Once a peer has `lied`, which is to say
     * that it sent other bytes than its frames' headers stand for, results may be anything.
     * So only in some runs may a peer do that. */
    int faulty, lied, may_lie;
    /* If this is positive, the core's allocation of that number from now fails. */
    int failing_allocation;
    double now;
    const uint8_t *input, *input_end;
} rig;

/* These are random bytes. They are the one array in an arena that all of the nodes share. */
extern char *table;
extern Arena arena;

/* rig.c */
/* Returns a number below `limit`, which is 0 once the input has run out. */
uint32_t draw(uint32_t limit);
static inline int input_left(void) { return rig.input < rig.input_end; }
static inline void event_drop(Event *event) { free(event->data), free(event); }
const char *pattern(uint64_t key);
void rig_begin(const uint8_t *input, size_t bytes, Listener listener);
void rig_command(Command command);
void rig_launch(Call *call, int kind, void *data);
/* Makes one pass, and lets the peers read. Returns whether anything happened. */
int rig_pass(void);
void rig_settle(void);
void rig_wait(void);
/* Draws a fault: an abort, a new epoch, the end of a connection, or an allocation that fails. */
void rig_fault(void);
void rig_end(void);

/* peer.c */
void peer_connect(Peer *peer);
void peer_close(Peer *peer);
static inline Peer *draw_peer(void) { return &rig.peers[1 + draw(RANKS - 1)]; }
void peer_queue(Peer *peer, const void *data, size_t bytes);
void peer_queue_frame(Peer *peer, Header header, const void *payload);
/* Writes up to `bytes` of what is queued, and runs the engine for as long as it needs room. */
void peer_transmit(Peer *peer, size_t bytes);
/* Draws how much to write, so that frames are cut anywhere. */
size_t draw_cut(const Peer *peer);
int peer_read(Peer *peer);
void spoil(Header *header);
Half *half_new(Half half);
/* Queues the half's next frame, and returns 0 if the protocol allows none yet. */
int half_advance(Half *half, int spoilt);
/* Checks that `bytes` are all that the half gives. */
void half_check(const Half *half, const char *bytes);
/* Adds all that the half gives to `sum`, by exclusive or. */
void half_add(const Half *half, char *sum);
/* Has the peers finish all of their halves, and write all that they have. */
void peers_finish(void);
/* These are what rank 0 sends in a call, and a rank's note. */
static inline const char *own_bytes(uint64_t id) { return pattern(id); }
static inline const char *note_of(uint32_t rank) { return pattern(~(uint64_t)rank); }

/* ranks.c */
/* A label is an envelope's tag and form. Tag 0 stands for any. */
typedef struct {
    int tag, packed;
    size_t bytes;
} Label;

enum { TAGS = 5, MAX_HEAD_BYTES = 64 };

Label draw_label(void);
/* Writes the head of an envelope, and returns its length. */
size_t head_write(char *head, Label label);
void rank_begin(void);
void rank_open(uint64_t seen);
Request *rank_receive(uint64_t key, int source, Label label, int has_out);
Request *rank_send(uint64_t id, int target, Label label, int eager);
/* Diverts a receive that is under way, as a time-out does. Its `out` is freed at the event. */
void request_divert(Request *request);
void request_diverted(Request *request);
/* Returns the data of a receive that is done. */
Span request_data(const Request *request);
void request_free(Request *request);

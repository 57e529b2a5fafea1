/* Matches messages with receives where their frames are read.
 *
 * A matcher serves a node's only rank in a group, and only the plain cases. On any other it
 * *closes*: it returns the envelopes and receives that it holds to the coordinator, in order, and
 * from then on passes each new one straight there. The coordinator opens it again once it holds
 * nothing itself, and has seen all that was returned. So only one of the two matches at a time. */
#pragma once

#include "engine.h"

/* A group's matcher is in the entry with this id, which no call has. */
#define MATCHER_ID ((uint64_t)INT64_MAX)

/* An eager message is sent against credit. The counters only grow, and each has one writer. */
typedef struct {
    /* Submitters add to `spent` under the GIL, and the driver to the other two. */
    uint64_t spent, owed;
    _Atomic uint64_t refunded;
    int slot;
} Account;

/* The submitters and the engine each hold a reference. From `open` on, all is the driver's. */
struct Matcher {
    _Atomic int references;
    int64_t epoch;
    uint64_t group, allowance;
    uint32_t rank, size, segment, window;

    int open;
    Queue unexpected, posted;
    size_t held;
    struct Matcher *next;
    Account accounts[];
};

typedef struct {
    const char *data;
    size_t length;
} Span;

/* A send or a receive. Its call runs `plan`, which has one instruction. */
struct Transfer {
    Item item;
    Call *call;
    Matcher *matcher;
    /* This is the other rank, or -1 for any. */
    int peer, eager;
    /* A send's buffer is the head of its envelope, and then its data. A receive's is its `out`, or
     * else memory that it `owns`. */
    Piece pieces[2];
    char *owns;
    /* A receive wants this tag, or any if it is empty, and this form if it has an `out`. */
    Span tag, form;
    /* A receive's envelope is here once it is matched. */
    _Atomic(Frame *) envelope;

    Header header;
    Plan plan;
    Instruction instr;
    Place place;
    Partner partner;
    BufferUse use;
    Buffer buffer;
    int first_receive;
};

static inline uint64_t eager_cost(size_t length) {
    return length < MIN_EAGER_COST ? MIN_EAGER_COST : length;
}

void matcher_release(Matcher *matcher);

/* Returns whether the bytes start with a whole form, which it finds, and the data's size. */
int form_parse(Span body, Span *form, size_t *data_bytes);
/* Finds the parts of an envelope that is not opaque. Returns 0 if it is malformed. */
int envelope_parse(const Header *header, const char *payload, Span *tag, Span *form, Span *data);

/* Only the driver calls the rest. */
void matcher_open(Engine *engine, Matcher *matcher, uint64_t seen);
void matcher_close(Engine *engine, uint64_t group);
void matcher_relay(Engine *engine, uint64_t group, uint64_t key);
void matcher_discard(Engine *engine, Entry *entry);
void matchers_review(Engine *engine);
void matcher_refunded(Engine *engine, const Header *header);
/* Matches an eager message of which only `held` bytes have come, if a receive has an `out` for it.
 * Returns the length of its head, or 0. The rest is then for the one task of the call it names. */
size_t envelope_begin(Engine *engine, int slot, const Header *header, const char *payload,
                      size_t held);
/* `whole` is the frame, if it has been copied already. Returns an errno, or 0. */
int envelope_arrive(Engine *engine, int slot, const Header *header, const char *payload,
                    Frame *whole);
void transfer_send(Engine *engine, Transfer *send);
void transfer_receive(Engine *engine, Transfer *receive);

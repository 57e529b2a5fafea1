/* The frames on a connection. transport/python_executor/frames.py defines the same bytes. */
#ifndef COLLECTIVE_WIRE_H
#define COLLECTIVE_WIRE_H

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "frames are little-endian"
#endif

enum {
    FRAME_HEARTBEAT,
    FRAME_MESSAGE, /* msgpack, for the node */
    FRAME_VOTE,    /* round `tag` of a call's agreement; `step` is the last rank known to arrive */
    FRAME_DATA,    /* segment `step` of transfer `tag` */
    FRAME_CREDIT,  /* steps below `step` may be sent */
    FRAME_LOAN,    /* as DATA, but the payload is a Loan: the segment stays with the sender */
    FRAME_RETURN,  /* the loan whose serial is `call` has been read */
};

enum {
    FLAG_MISMATCH = 1, /* VOTE: some node's digest differs */
    FLAG_AGREED = 2,   /* DATA, LOAN: the sender has seen every node agree */
    FLAG_PRIVATE = 4,  /* LOAN: its offset is an address in the sender's own memory */
    FLAG_UNREAD = 8,   /* RETURN: the kernel refused the read, so the segment must come as DATA */
};

typedef struct {
    uint16_t kind, flags;
    uint32_t tag, step, length;
    uint64_t group, call, digest;
} Header;

typedef struct {
    uint64_t offset, serial;
} Loan;

/* A group's id holds its epoch, modulo 256, above a hash of this many bits. */
#define GROUP_HASH_BITS 55

#define MAX_MESSAGE_BYTES (256u << 20)
#define MAX_EARLY_BYTES (1u << 20) /* a segment sent before the agreement is known */

#endif

/* The frames on a connection. transport/python_executor/frames.py defines the same bytes. */
#pragma once

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "frames are little-endian"
#endif

enum {
    FRAME_HEARTBEAT,
    /* The payload is for the peer's node. */
    FRAME_MESSAGE,
    /* This is round `tag` of a call's agreement. `step` is the last rank known to have arrived. */
    FRAME_VOTE,
    /* The payload is segment `step` of transfer `tag`. */
    FRAME_DATA,
    /* The steps below `step` may be sent. */
    FRAME_CREDIT,
    /* This is DATA whose payload is a Descriptor, while the segment stays with the sender. */
    FRAME_ZERO_COPY,
    /* The descriptor whose serial is `call` has been read. */
    FRAME_ACK,
};

enum {
    /* A VOTE says that some node's digest differs. */
    FLAG_MISMATCH = 1,
    /* The sender of DATA or ZERO_COPY has seen every node agree. */
    FLAG_AGREED = 2,
    /* The offset in a ZERO_COPY is an address in the sender's own memory, and not in its arena. */
    FLAG_PRIVATE = 4,
    /* An ACK says that the kernel refused the read, so the segment must come as DATA. */
    FLAG_UNREAD = 8,
};

typedef struct {
    uint16_t kind, flags;
    uint32_t tag, step, length;
    uint64_t group, call, digest;
} Header;

/* A zero-copy descriptor says where in the sender a segment lies. */
typedef struct {
    uint64_t offset, serial;
} Descriptor;

/* A group's id holds its epoch, modulo 256, above a hash of this many bits. */
#define GROUP_HASH_BITS 55

#define MAX_MESSAGE_BYTES (256u << 20)
/* This bounds a segment that is sent before the agreement is known. */
#define MAX_EARLY_BYTES (1u << 20)

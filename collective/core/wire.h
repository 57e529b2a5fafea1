/* The frames on a connection. transport/frames.py defines the same bytes. */
#pragma once

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "frames are little-endian"
#endif

enum {
    FRAME_HEARTBEAT,
    /* The payload is for the peer's node. */
    FRAME_MESSAGE,
    /* This is round `tag` of a call's agreement. `step` is the last rank known to have arrived.
     * The payload holds the notes that the sender has, if the call has any. */
    FRAME_VOTE,
    /* The payload is segment `step` of transfer `tag`. */
    FRAME_DATA,
    /* The steps below `step` may be sent. */
    FRAME_CREDIT,
    /* This is DATA whose payload is a Descriptor, while the segment stays with the sender. */
    FRAME_ZERO_COPY,
    /* The descriptor whose serial is `call` has been read. */
    FRAME_ACK,
    /* Rank `tag` has a message for rank `step`. The payload is the 4-byte length of the message's
     * tag, that tag, and a Form. Unless it is eager, the data comes in the transfer `call`. */
    FRAME_ENVELOPE,
    /* Rank `tag` gives back `step` bytes of the credit for eager messages. */
    FRAME_REFUND,
};

enum {
    /* A VOTE says that some node's digest differs. */
    FLAG_MISMATCH = 1,
    /* The sender of DATA or ZERO_COPY has seen every node agree. */
    FLAG_AGREED = 2,
    /* The offset in a ZERO_COPY is an address in the sender's own memory, and not in its arena. */
    FLAG_PRIVATE = 4,
    /* An ACK says that the segment could not be read, so it must come as DATA. */
    FLAG_UNREAD = 8,
    /* The message's data follows its Form in the ENVELOPE. */
    FLAG_EAGER = 16,
    /* The payload of an ENVELOPE is an offer, which only the coordinator reads. */
    FLAG_OPAQUE = 32,
    /* The payload of DATA lies in the tray whose number is in the flags' upper byte. */
    FLAG_TRAY = 64,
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

/* These are the kinds of values/tree.py. A packed value is in the format of values/inline.py. */
enum { KIND_NATIVE, KIND_TENSOR, KIND_NUMPY_SCALAR, KIND_PYTHON_SCALAR, KIND_PACKED = 255 };

/* A form says what the data after it is. `ndim` sizes of 8 bytes belong to it. `counted` is what a
 * packed value counts for in the stats. */
typedef struct {
    uint8_t kind, format;
    uint16_t ndim;
    uint32_t counted;
} Form;

typedef struct {
    uint32_t rank, length;
} NoteHead;

/* An eager message takes at least this much credit, since holding any costs about that much. */
#define MIN_EAGER_COST 1024

/* A group's id holds its epoch, modulo 256, above a hash of this many bits. */
#define GROUP_HASH_BITS 55

#define MAX_MESSAGE_BYTES (256u << 20)
/* This bounds a segment that is sent before the agreement is known, and a vote's notes. */
#define MAX_EARLY_BYTES (1u << 20)

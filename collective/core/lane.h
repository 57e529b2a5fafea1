/* One TCP connection of a bundle, in the clear or under TLS. Nothing here blocks. */
#pragma once

#include <sys/uio.h>

#include "cipher.h"

/* A lane takes at most this much in one write. */
#define LANE_BYTES ((size_t)144 << 10)
#define LANE_PARTS 128
#define LANE_WRITES 64

typedef struct {
    int fd;
    const Cipher *cipher;
    Session *session;
    /* Records wait `in` to be opened. The backlog waits in `out` for room in the kernel. */
    Spool in, out;
    /* These say whether the last write, and the last read, ran into the kernel's limit. */
    int full, drained;
    /* Once it has `ended` nothing more will be read, and `error` is the errno, if any. */
    int ended, error;
    /* The kernel has been `handed` this many bytes. It may not yet have sent the writes from
     * `first_write` on. Each has its offset in the bundle's bytes, and its end in the lane's. */
    uint64_t handed, first_write, nwrites;
    struct {
        uint64_t offset, end;
    } writes[LANE_WRITES];
} Lane;

/* Borrows `fd`. Returns NULL if there is no memory. */
Lane *lane_new(int fd);
void lane_free(Lane *lane);

/* Returns 0 or an errno. */
int lane_encrypt(Lane *lane, const Cipher *cipher, const Keying *keying);
/* Returns whether the TLS handshake is over. If not, the lane has ended or must be read again. */
int lane_shake_hands(Lane *lane);

static inline size_t lane_backlog(const Lane *lane) { return lane->out.end - lane->out.start; }

/* Both return 0 or an errno. Only a lane without a backlog may be written to. It takes all of the
 * parts, which hold the bundle's bytes from `offset` on. */
int lane_write(Lane *lane, struct iovec *parts, int count, uint64_t offset);
int lane_flush(Lane *lane);

/* Returns the offset of the first write that has not left this host, or UINT64_MAX. */
uint64_t lane_first_unsent(Lane *lane);

/* Fills the parts, unless the lane is drained or ends first. Only a read of 0 bytes is sure to have
 * seen an end that came with the last of them. */
size_t lane_read(Lane *lane, struct iovec *parts, int count);

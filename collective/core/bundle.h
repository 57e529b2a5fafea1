/* One ordered stream of bytes over one or more lanes. Nothing here blocks.
 *
 * With several lanes the bytes travel in stripes, each of which begins with its offset and length.
 * A stripe goes to the next lane that has room, so a slow lane carries less. The reader takes the
 * stripes in order, and those that are early wait in their sockets. A lane's own stripes are in
 * order, so the one that is due is never behind another.
 *
 * One thread at a time may use a bundle. It watches the lanes' sockets, and on an edge of any of
 * them writes and reads again. */
#pragma once

#include <stdatomic.h>

#include "lane.h"

#define MAX_LANES 128

typedef struct __attribute__((packed)) {
    uint64_t offset;
    uint32_t length;
} Stripe;

typedef struct {
    _Atomic int references;
    int nlanes;
    Lane *lanes[MAX_LANES];
    /* So many bytes of each lane's next header have been read. A whole one says what is left. */
    struct {
        Stripe stripe;
        uint32_t bytes;
    } heads[MAX_LANES];
    uint64_t written, read;
    /* These are the lanes that were written and read last. */
    int writing, reading;
    /* Some lane has a `backlog`, which `bundle_flush` must see to. Writing has failed with
     * `write_error`. Reading is `ending` once a lane has ended, though others may bring more. */
    int backlog, write_error, ending;
} Bundle;

/* Returns a bundle of one lane, which borrows `fd`, or NULL. */
Bundle *bundle_new(int fd);
void bundle_release(Bundle *bundle);
/* Takes over the other's one lane. Both ends must do so at the same point in their bytes. */
void bundle_join(Bundle *bundle, Bundle *other);

/* These return what sendmsg and recvmsg would. A read that is short has drained the bundle, unless
 * that is `ending`. A record that fails its check is EBADMSG, and a stripe out of place EPROTO. */
ssize_t bundle_write(Bundle *bundle, const struct iovec *parts, int count);
ssize_t bundle_read(Bundle *bundle, const struct iovec *parts, int count);
/* Returns whether any of the backlog has moved, or -1 with errno. */
int bundle_flush(Bundle *bundle);

/* Returns how many bytes have been written, from the first that has not left this host on. */
uint64_t bundle_unsent(Bundle *bundle);

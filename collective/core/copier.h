/* Copies to memory that another core reads, in whichever of two ways is faster just now.
 *
 * An ordinary store must first take its cache line from that core. That is quick where the two
 * share a cache, and several times slower across dies or sockets, where a streaming store, which
 * goes straight to memory, wins. Processes move, so both ways are timed again and again. */
#ifndef COLLECTIVE_COPIER_H
#define COLLECTIVE_COPIER_H

#include <stddef.h>

/* All zeros is a valid start. */
typedef struct {
    double seconds_per_byte[2]; /* of ordinary and of streaming stores */
    unsigned copies;
} Copier;

/* On return the bytes are ordered as by memcpy. */
void copier_copy(Copier *copier, char *to, const char *from, size_t bytes);

double monotonic(void);

#endif

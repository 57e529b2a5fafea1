/* Copies bytes in bulk. */
#pragma once

#include <stddef.h>

/* Copies as memcpy does. The C library's uses `rep movsb`, which on some CPUs runs at a fraction of
 * its speed if the two addresses are a few bytes apart within their pages, as arrays from malloc
 * often are. */
void copy_bytes(char *to, const char *from, size_t bytes);

/* Copies in whichever of two ways is faster just now. All zeros but the handicap is a valid start.
 *
 * An ordinary store must first fetch its cache line. That is quick from a cache that this core
 * shares, and several times slower from memory or from a core on another die, where a streaming
 * store, which bypasses the cache, wins. Processes move, so both are timed again and again. */
typedef struct {
    /* Streaming also sends the reader to memory, which no clock here shows. */
    double handicap;
    /* These are the costs of ordinary and of streaming stores, when they were last timed. */
    double seconds_per_byte[2];
    /* `best` is the least cost in the current span, of which `bytes` have been copied. */
    double best, next_trial;
    size_t bytes;
    int streaming, warm;
} Copier;

/* A result is read later if at all, so streaming it has to be only a little faster. */
#define RESULTS_HANDICAP 1.15

/* Returns whether ordinary stores are known, from a recent trial, to be the faster way. */
static inline int copier_finds_cache_near(const Copier *copier, double now) {
    return !copier->streaming && now < copier->next_trial;
}

/* On return the bytes are ordered as by memcpy. */
void copier_copy(Copier *copier, char *to, const char *from, size_t bytes);

double monotonic(void);

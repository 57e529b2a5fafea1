/* The memory behind `client.empty`: a sparse file that grows with use, and that peers read in
 * place.
 *
 * The file is mapped in regions, each for as long as it holds an array. A large array has a region
 * of its own, and small ones share. Neither taking nor giving back looks at more than a few holes.
 *
 * One thread at a time may change an arena, and any other may call arena_locate meanwhile. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#define HOLE_CLASSES 512

/* A range of the file, and where it is mapped. */
typedef struct {
    char *address;
    size_t start, bytes;
} Region;

/* The extents tile the file from 0 to `used`. Each is an array or a hole, and no two holes of one
 * region, or of none, are neighbours. */
typedef struct Extent {
    struct Extent *before, *after;
    /* A hole is in the list of its class, where `link` points at it. An array has no link. */
    struct Extent *next, **link;
    Region *region;
    size_t start, bytes;
} Extent;

typedef struct {
    /* The file is borrowed, and may grow to `most` bytes. */
    int fd;
    size_t most;
    /* Where the host does not overcommit, touching a page that was not `committed` may be fatal. */
    int commits;
    /* The file never shrinks, but only its first `used` bytes hold arrays. */
    _Atomic size_t size, used;
    Extent *last;
    /* These are the holes outside the regions, and those within. */
    Extent *holes[2][HOLE_CLASSES];
    /* The lock guards the tree of regions by address. */
    pthread_mutex_t lock;
    void *regions;
} Arena;

void arena_init(Arena *arena, int fd, size_t most, int commits);
/* Returns zeroed memory of at least one byte, or NULL with errno. */
Extent *arena_take(Arena *arena, size_t bytes);
void arena_give(Arena *arena, Extent *extent);
/* Returns whether the `bytes` at `address` lie in the arena, and finds their offset in its file. */
int arena_locate(Arena *arena, const char *address, size_t bytes, size_t *offset);

static inline char *extent_address(const Extent *extent) {
    return extent->region->address + (extent->start - extent->region->start);
}

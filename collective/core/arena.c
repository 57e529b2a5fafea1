/* Allocates from a node's shared file. arena.h describes the functions. */
#include "arena.h"

#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Smaller arrays share regions, since a process may have only some 65,000 mappings. */
#define OWN_REGION_BYTES ((size_t)2 << 20)
#define SHARED_REGION_BYTES ((size_t)8 << 20)
/* A signal undoes a commitment that it interrupts, so one is made in pieces. */
#define COMMIT_BYTES ((size_t)2 << 20)

void arena_init(Arena *arena, int fd, size_t most, int commits) {
    *arena = (Arena){.fd = fd, .most = most, .commits = commits};
    pthread_mutex_init(&arena->lock, NULL);
}

/* Each power of two has eight classes. */
static int class_of(size_t bytes) {
    int power = 63 - __builtin_clzll(bytes);
    return 8 * power + (bytes >> (power - 3) & 7);
}

static void hole_list(Arena *arena, Extent *hole) {
    hole->link = &arena->holes[hole->region != NULL][class_of(hole->bytes)];
    if ((hole->next = *hole->link)) hole->next->link = &hole->next;
    *hole->link = hole;
}

static void hole_unlist(Extent *hole) {
    if ((*hole->link = hole->next)) hole->next->link = hole->link;
    hole->link = NULL;
}

/* Cuts what lies beyond `bytes` off an array, as a hole. Without memory for that, it stays on. */
static void trim(Arena *arena, Extent *extent, size_t bytes) {
    Extent *rest = extent->bytes > bytes ? malloc(sizeof *rest) : NULL;
    if (!rest) return;
    *rest = (Extent){extent, extent->after, .region = extent->region, extent->start + bytes,
                     extent->bytes - bytes};
    *(rest->after ? &rest->after->before : &arena->last) = rest;
    extent->after = rest;
    extent->bytes = bytes;
    hole_list(arena, rest);
}

/* Only the first hole of each class is tried. From the next class on, any is large enough. */
static Extent *take_hole(Arena *arena, int mapped, size_t bytes) {
    for (int class = class_of(bytes); class < HOLE_CLASSES; class++) {
        Extent *hole = arena->holes[mapped][class];
        if (!hole || hole->bytes < bytes) continue;
        hole_unlist(hole);
        trim(arena, hole, bytes);
        return hole;
    }
    return NULL;
}

static void discard(Arena *arena, Extent *extent) {
    if (extent->before) extent->before->after = extent->after;
    *(extent->after ? &extent->after->before : &arena->last) = extent->before;
    free(extent);
}

/* Joins an extent with the holes beside it in its region. */
static void merge(Arena *arena, Extent *extent) {
    Extent *neighbours[] = {extent->before, extent->after};
    for (int i = 0; i < 2; i++) {
        Extent *hole = neighbours[i];
        if (!hole || !hole->link || hole->region != extent->region) continue;
        if (hole->start < extent->start) extent->start = hole->start;
        extent->bytes += hole->bytes;
        hole_unlist(hole);
        discard(arena, hole);
    }
}

static void give_unmapped(Arena *arena, Extent *extent) {
    extent->region = NULL;
    merge(arena, extent);
    if (extent->after) return hole_list(arena, extent);
    arena->used = extent->start;
    discard(arena, extent);
}

/* The limit on a file's size is looked at first, since the kernel would also send a signal. */
static int grow_file(Arena *arena, size_t size) {
    struct rlimit limit;
    if (size <= arena->size) return 1;
    errno = size > arena->most ? ENOMEM : EFBIG;
    if (size > arena->most || (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)) return 0;
    if (ftruncate(arena->fd, size) < 0) return 0;
    arena->size = size;
    return 1;
}

static Extent *extend(Arena *arena, size_t bytes) {
    Extent *extent = grow_file(arena, arena->used + bytes) ? malloc(sizeof *extent) : NULL;
    if (!extent) return NULL;
    *extent = (Extent){.before = arena->last, .start = arena->used, .bytes = bytes};
    if (arena->last) arena->last->after = extent;
    arena->used += bytes;
    return arena->last = extent;
}

/* Regions that overlap are equal, so a search finds the one that holds an address. */
static int by_address(const void *first, const void *second) {
    const Region *a = first, *b = second;
    return a->address + a->bytes <= b->address ? -1 : b->address + b->bytes <= a->address;
}

/* Returns a new region, as one array. */
static Extent *take_region(Arena *arena, size_t bytes) {
    Extent *extent = take_hole(arena, 0, bytes);
    if (!extent && !(extent = extend(arena, bytes))) return NULL;
    bytes = extent->bytes;
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, arena->fd, extent->start);
    Region *region = address == MAP_FAILED ? NULL : malloc(sizeof *region);
    if (region) {
        *region = (Region){address, extent->start, bytes};
        madvise(address, bytes, MADV_DONTDUMP);
        pthread_mutex_lock(&arena->lock);
        extent->region = tsearch(region, &arena->regions, by_address) ? region : NULL;
        pthread_mutex_unlock(&arena->lock);
        if (extent->region) return extent;
    }
    if (address != MAP_FAILED) munmap(address, bytes);
    free(region);
    give_unmapped(arena, extent);
    errno = ENOMEM;
    return NULL;
}

static int commit(const Arena *arena, const Extent *extent) {
    for (size_t done = 0; done < extent->bytes;) {
        size_t bytes = extent->bytes - done < COMMIT_BYTES ? extent->bytes - done : COMMIT_BYTES;
        if (fallocate(arena->fd, 0, extent->start + done, bytes) == 0) done += bytes;
        else if (errno != EINTR) return 0;
    }
    return 1;
}

Extent *arena_take(Arena *arena, size_t bytes) {
    size_t page = getpagesize();
    if (bytes > arena->most) return errno = ENOMEM, NULL;
    bytes = (bytes + page - 1) / page * page;
    Extent *extent = NULL;
    if (bytes < OWN_REGION_BYTES && !(extent = take_hole(arena, 1, bytes)) &&
        (extent = take_region(arena, SHARED_REGION_BYTES)))
        trim(arena, extent, bytes);
    if (!extent && !(extent = take_region(arena, bytes))) return NULL;
    if (!arena->commits || commit(arena, extent)) return extent;
    arena_give(arena, extent);
    errno = ENOMEM;
    return NULL;
}

void arena_give(Arena *arena, Extent *extent) {
    Region *region = extent->region;
    madvise(extent_address(extent), extent->bytes, MADV_REMOVE);
    merge(arena, extent);
    if (extent->bytes < region->bytes) return hole_list(arena, extent);
    pthread_mutex_lock(&arena->lock);
    tdelete(region, &arena->regions, by_address);
    pthread_mutex_unlock(&arena->lock);
    munmap(region->address, region->bytes);
    free(region);
    give_unmapped(arena, extent);
}

int arena_locate(Arena *arena, const char *address, size_t bytes, size_t *offset) {
    if (!arena || !arena->used) return 0;
    pthread_mutex_lock(&arena->lock);
    Region **found = tfind(&(Region){(char *)address, 0, 1}, &arena->regions, by_address);
    size_t into = found ? address - (*found)->address : 0;
    int inside = found && bytes <= (*found)->bytes - into;
    if (inside) *offset = (*found)->start + into;
    pthread_mutex_unlock(&arena->lock);
    return inside;
}

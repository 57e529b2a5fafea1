/* Preloaded, this makes the allocations of one library fail on demand. It needs glibc. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static atomic_long to_pass, to_fail, failed;

/* After `pass` more of the core's allocations, `fail` of them fail. Returns how many have failed
 * since the last call. */
long fail_allocations(long pass, long fail) {
    to_fail = 0;
    long before = atomic_exchange(&failed, 0);
    to_pass = pass;
    to_fail = fail;
    return before;
}

static int fails(void *caller) {
    Dl_info library;
    if (to_fail <= 0 || !dladdr(caller, &library) || !strstr(library.dli_fname, "collective/_core"))
        return 0;
    if (to_pass-- > 0 || to_fail-- <= 0) return 0;
    failed++;
    errno = ENOMEM;
    return 1;
}

#define UNLESS_IT_FAILS(allocation) fails(__builtin_return_address(0)) ? NULL : allocation

void *malloc(size_t bytes) { return UNLESS_IT_FAILS(__libc_malloc(bytes)); }

void *calloc(size_t count, size_t bytes) { return UNLESS_IT_FAILS(__libc_calloc(count, bytes)); }

void *realloc(void *old, size_t bytes) { return UNLESS_IT_FAILS(__libc_realloc(old, bytes)); }

void *aligned_alloc(size_t alignment, size_t bytes) {
    return UNLESS_IT_FAILS(__libc_memalign(alignment, bytes));
}

// Checks each load and store of the host-built kernels. They are compiled as for a sanitizer, which
// makes them call these functions, and so they need no hooks of their own.
#include <algorithm>
#include <csetjmp>
#include <cstdint>

struct Range { uint64_t start, end; };

static thread_local struct {
    const Range *first, *last;
    Range recent;
    uint64_t stack, fault;
    jmp_buf stop;
} state;

static inline void check(uint64_t address, uint64_t size) {
    auto &s = state;
    auto inside = [&](Range r) { return address >= r.start && address + size <= r.end; };
    if (inside(s.recent) || s.stack - address < (1 << 16)) return;
    auto range = std::partition_point(s.first, s.last, [&](Range r) { return r.end <= address; });
    if (range == s.last || !inside(*range)) s.fault = address | !address, longjmp(s.stop, 1);
    s.recent = *range;
}

#define CHECKS(suffix, parameters, size)                                         \
    extern "C" void __asan_load##suffix##_noabort parameters { check(at, size); } \
    extern "C" void __asan_store##suffix##_noabort parameters { check(at, size); }
CHECKS(1, (uint64_t at), 1)
CHECKS(2, (uint64_t at), 2)
CHECKS(4, (uint64_t at), 4)
CHECKS(8, (uint64_t at), 8)
CHECKS(16, (uint64_t at), 16)
CHECKS(N, (uint64_t at, uint64_t size), size)

// Runs a kernel that may touch only the sorted `ranges`. Gives the address that stopped it, or 0.
extern "C" uint64_t run_checked(void (*run)(unsigned, unsigned, const void *), unsigned blocks,
                                unsigned threads, const char *argument, const Range *ranges,
                                uint64_t count) {
    state.first = ranges, state.last = ranges + count, state.recent = {}, state.fault = 0;
    state.stack = uint64_t(__builtin_frame_address(0));
    if (!setjmp(state.stop)) run(blocks, threads, argument);
    return state.fault;
}

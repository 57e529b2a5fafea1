// What the kernels need of CUDA, for a C++ compiler that knows nothing of it.
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// On a GPU these are registers, so reading them is no access to memory that anybody should check.
#define UNCHECKED __attribute__((no_sanitize("address", "kernel-address"), noinline))
struct Index { unsigned x; };
struct Indices { Index thread, block, grid; };
static thread_local Indices current;
UNCHECKED static Indices indices() { return current; }
#define threadIdx indices().thread
#define blockIdx indices().block
#define gridDim indices().grid

// On a GPU, each of these is one instruction.
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

// Threads run last to first, so that a kernel cannot lean on the natural order.
template <class Job>
UNCHECKED void run_grid(void (*kernel)(Job), unsigned blocks, unsigned threads, const void *bytes) {
    Job job;
    memcpy(&job, bytes, sizeof job);
    current.grid.x = blocks;
    for (current.block.x = blocks; current.block.x--;)
        for (current.thread.x = threads; current.thread.x--;) kernel(job);
}

#define HOST_ENTRY(name, Job)                                                        \
    extern "C" const unsigned size_of_##name = sizeof(Job);                          \
    extern "C" void run_##name(unsigned blocks, unsigned threads, const void *job) { \
        run_grid(name, blocks, threads, job);                                        \
    }

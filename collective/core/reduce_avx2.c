/* These are the kernels for x86-64 with AVX2 and F16C. */
#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS reduce_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,f16c")))
#include "reduce_loops.h"
#endif

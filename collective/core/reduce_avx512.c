/* These are the kernels for x86-64 with AVX-512. */
#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS reduce_avx512
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "reduce_loops.h"
#endif

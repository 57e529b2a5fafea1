/* The kernels for x86-64 with AVX-512. */
#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#define KERNELS reduce_avx512
#define LANES 16
#include "reduce_loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

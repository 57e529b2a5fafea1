/* The kernels for x86-64 with AVX2 and F16C. */
#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define KERNELS reduce_avx2
#define LANES 8
#include "reduce_loops.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

/* Each instruction set has one table of the kernels that reduce_run calls. */
#pragma once

#include "reduce.h"

/* The fused kernels convert FLOAT16, BFLOAT16 and FLOAT32, whose codes are consecutive. */
enum { FIRST_FUSED = FORMAT_FLOAT16, FUSED_FORMATS = 3 };

/* A formula computes (a_weight * a op b_weight * b) / divisor. A factor that is NaN must be the
 * default NaN. */
typedef struct {
    int op;
    float a_weight, b_weight, divisor;
} Formula;

/* Operands have any alignment. `out` is exactly an input, or overlaps none. */
typedef void Convert(void *out, const void *in, size_t count);
typedef void Combine(void *out, const void *a, const void *b, size_t count);
typedef void Rescale(void *out, const void *in, size_t count, double by);
typedef void Fused(void *out, const void *a, const void *b, size_t count, const Formula *formula);

/* An entry is NULL if the accumulator cannot do it, or if it would convert a format to itself. */
typedef struct {
    Combine *combine[OP_COUNT];
    Convert *load[FORMAT_COUNT], *store[FORMAT_COUNT];
    Rescale *multiply, *divide;
} Accumulator;

typedef struct Kernels {
    Accumulator accumulators[FORMAT_COUNT];
    /* These compute a formula in float32, and are indexed by the formats of a, b and out. */
    Fused *fused[FUSED_FORMATS][FUSED_FORMATS][FUSED_FORMATS];
} Kernels;

/* The last two exist only on x86-64. */
extern const Kernels reduce_baseline, reduce_avx2, reduce_avx512;

/* The loops that reduce_run strings together, as one table for each instruction set. */
#pragma once

#include "reduce.h"

/* The elements that share a scale in FORMAT_SCALED_INT8. */
enum { SCALED_BLOCK = 256 };

/* FLOAT16, BFLOAT16 and FLOAT32: the consecutive formats that `fused` converts in registers. */
enum { FIRST_FUSED = FORMAT_FLOAT16, FUSED_FORMATS = 3 };

/* (a_weight * a op b_weight * b) / divisor. A factor that is NaN must be the default NaN. */
typedef struct {
    int op;
    float a_weight, b_weight, divisor;
} Formula;

/* Operands have any alignment. `out` is exactly an input, or overlaps none. */
typedef void Convert(void *out, const void *in, size_t count);
typedef void Combine(void *out, const void *a, const void *b, size_t count);
typedef void Rescale(void *out, const void *in, size_t count, double by);
typedef void Fused(void *out, const void *a, const void *b, size_t count, const Formula *formula);

/* What one accumulator can do; the rest is NULL, as are the conversions to its own format. */
typedef struct {
    Combine *combine[OP_COUNT];
    Convert *load[FORMAT_COUNT], *store[FORMAT_COUNT];
    Rescale *multiply, *divide;
} Accumulator;

typedef struct Kernels {
    Accumulator accumulators[FORMAT_COUNT];
    /* A formula in float32, by the formats of a, b and out. */
    Fused *fused[FUSED_FORMATS][FUSED_FORMATS][FUSED_FORMATS];
} Kernels;

/* The last two exist only on x86-64. */
extern const Kernels reduce_baseline, reduce_avx2, reduce_avx512;

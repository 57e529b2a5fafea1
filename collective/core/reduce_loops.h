/* Every kernel is written once, here. The including file defines TARGET as the attribute for its
 * instruction set, LANES as the float32 in one of its vectors, and KERNELS as its table's name. */
#include <string.h>

#include "reduce_kernels.h"
#include "reduce_vectors.h"

/* The iterations are independent even in place. Without this promise, the compiler's test for
 * overlap would send an in-place reduction to the scalar loop. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define EACH(i, count) \
    _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < (count); i++)
#endif

#define COMBINE(name, type, result)                                                    \
    TARGET static void name(void *out, const void *as, const void *bs, size_t count) { \
        EACH(i, count) {                                                               \
            type a = ((const type *)as)[i], b = ((const type *)bs)[i];                 \
            ((type *)out)[i] = (result);                                               \
        }                                                                              \
    }

#define CAST(from, to)                                                           \
    TARGET static void from##_to_##to(void *out, const void *in, size_t count) { \
        EACH(i, count) ((to *)out)[i] = (to)((const from *)in)[i];               \
    }

COMBINE(and_bool, u8, (a != 0) & (b != 0))
COMBINE(or_bool, u8, (a | b) != 0)
COMBINE(xor_bool, u8, (a != 0) ^ (b != 0))

/* Unsigned arithmetic wraps, so it serves the signed formats too. */
#define INTEGER_LOOPS(bits)                      \
    COMBINE(sum_u##bits, u##bits, a + b)         \
    COMBINE(prod_u##bits, u##bits, 1u * a * b)   \
    COMBINE(min_u##bits, u##bits, a < b ? a : b) \
    COMBINE(max_u##bits, u##bits, a > b ? a : b) \
    COMBINE(min_i##bits, i##bits, a < b ? a : b) \
    COMBINE(max_i##bits, i##bits, a > b ? a : b) \
    COMBINE(and_u##bits, u##bits, a & b)         \
    COMBINE(or_u##bits, u##bits, a | b)          \
    COMBINE(xor_u##bits, u##bits, a ^ b)         \
    CAST(i##bits, f64)                           \
    CAST(u##bits, f64)

INTEGER_LOOPS(8)
INTEGER_LOOPS(16)
INTEGER_LOOPS(32)
INTEGER_LOOPS(64)

enum { STAGED_PRODUCTS = 128 };

#define FLOAT_LOOPS(real, word, complex)                                                         \
    /* The two choices differ only for zeros of both signs and for a NaN, and OR keeps the sign  \
     * or the NaN. */                                                                            \
    INLINE real least_##real(real a, real b) {                                                   \
        union { real value; word bits; } x = {a < b ? a : b}, y = {b < a ? b : a};               \
        x.bits |= y.bits;                                                                        \
        return x.value;                                                                          \
    }                                                                                            \
    COMBINE(sum_##real, real, a + b)                                                             \
    COMBINE(prod_##real, real, a * b)                                                            \
    COMBINE(min_##real, real, least_##real(a, b))                                                \
    COMBINE(max_##real, real, -least_##real(-a, -b))                                             \
    TARGET static void multiply_##real(void *out, const void *in, size_t count, double by) {     \
        EACH(i, count) ((real *)out)[i] = ((const real *)in)[i] * (real)by;                      \
    }                                                                                            \
    TARGET static void divide_##real(void *out, const void *in, size_t count, double by) {       \
        EACH(i, count) ((real *)out)[i] = ((const real *)in)[i] / (real)by;                      \
    }                                                                                            \
    TARGET static void sum_##complex(void *out, const void *a, const void *b, size_t count) {    \
        sum_##real(out, a, b, 2 * count);                                                        \
    }                                                                                            \
    TARGET static void multiply_##complex(void *out, const void *in, size_t count, double by) {  \
        multiply_##real(out, in, 2 * count, by);                                                 \
    }                                                                                            \
    TARGET static void divide_##complex(void *out, const void *in, size_t count, double by) {    \
        divide_##real(out, in, 2 * count, by);                                                   \
    }                                                                                            \
    /* The products pass through memory, because GCC fuses a complex multiplication that it      \
     * recognises even with contraction off. */                                                  \
    TARGET static void prod_##complex(void *out, const void *as, const void *bs, size_t count) { \
        real left[2 * STAGED_PRODUCTS], right[2 * STAGED_PRODUCTS];                              \
        for (size_t done = 0; done < count; done += STAGED_PRODUCTS) {                           \
            size_t n = count - done < STAGED_PRODUCTS ? count - done : STAGED_PRODUCTS;          \
            const real *a = (const real *)as + 2 * done, *b = (const real *)bs + 2 * done;       \
            EACH(i, n) {                                                                         \
                left[2 * i] = a[2 * i] * b[2 * i];                                               \
                left[2 * i + 1] = a[2 * i] * b[2 * i + 1];                                       \
                right[2 * i] = -(a[2 * i + 1] * b[2 * i + 1]);                                   \
                right[2 * i + 1] = a[2 * i + 1] * b[2 * i];                                      \
            }                                                                                    \
            __asm__ volatile("" : : "r"(left), "r"(right) : "memory");                           \
            sum_##real((real *)out + 2 * done, left, right, 2 * n);                              \
        }                                                                                        \
    }

FLOAT_LOOPS(f32, u32, c64)
FLOAT_LOOPS(f64, u64, c128)
CAST(f32, f64)
CAST(f64, f32)

/* The next kernels compute in float32, on operands that may be 16-bit floats. */

enum { f16_format = FORMAT_FLOAT16, bf16_format = FORMAT_BFLOAT16, f32_format = FORMAT_FLOAT32 };

#define CONVERT(from, to)                                                                      \
    TARGET static void from##_to_##to(void *out, const void *in, size_t count) {               \
        size_t i = 0;                                                                          \
        for (; i + LANES <= count; i += LANES)                                                 \
            narrow(to##_format, out, i, 1, widen(from##_format, in, i, 1));                    \
        for (; i < count; i++) narrow(to##_format, out, i, 0, widen(from##_format, in, i, 0)); \
    }

CONVERT(f16, f32)
CONVERT(bf16, f32)
CONVERT(f32, f16)
CONVERT(f32, bf16)

/* Unless one is the smaller, OR keeps a zero's minus sign or a NaN. */
INLINE Floats least(Floats a, Floats b) {
    return (Floats)(((Ints)a & ~(b < a)) | ((Ints)b & ~(a < b)));
}

INLINE Floats apply(Formula formula, Floats a, Floats b) {
    if (formula.op == OP_PROD) return a * b;
    if (formula.op == OP_MIN) return least(a, b);
    if (formula.op == OP_MAX) return -least(-a, -b);
    return (a * formula.a_weight + b * formula.b_weight) / formula.divisor;
}

/* Computes all of the whole vectors, and returns how many elements they held. */
INLINE size_t fuse_vectors(int from_a, int from_b, int to, void *out, const void *a, const void *b,
                           size_t count, Formula formula) {
    size_t i = 0;
    if (from_a == FORMAT_BFLOAT16 && from_b == from_a && to == from_a) {
        /* The two elements of each word widen where they lie, with no shuffle. Any NaN comes from
         * the inputs or is the default one, so its lower half is zero. */
        for (; i + 2 * LANES <= count; i += 2 * LANES) {
            Words x = *(const LooseWords *)((const u16 *)a + i);
            Words y = *(const LooseWords *)((const u16 *)b + i);
            Floats low = apply(formula, (Floats)(x << 16), (Floats)(y << 16));
            Floats high = apply(formula, (Floats)(x & 0xffff0000), (Floats)(y & 0xffff0000));
            *(LooseWords *)((u16 *)out + i) =
                round_to_bfloat16(low) >> 16 | (round_to_bfloat16(high) & 0xffff0000);
        }
        return i;
    }
#pragma GCC unroll 2
    for (; i + LANES <= count; i += LANES)
        narrow(to, out, i, 1, apply(formula, widen(from_a, a, i, 1), widen(from_b, b, i, 1)));
    return i;
}

INLINE void fuse(int from_a, int from_b, int to, void *out, const void *a, const void *b,
                 size_t count, Formula f) {
    /* Each formula's constants give it a loop of its own, without the factors that are 1. */
#define VECTORS(...) fuse_vectors(from_a, from_b, to, out, a, b, count, (Formula){__VA_ARGS__})
    int weighted = f.a_weight != 1 || f.b_weight != 1, divided = f.divisor != 1;
    size_t i = f.op == OP_PROD       ? VECTORS(OP_PROD, 1, 1, 1)
               : f.op == OP_MIN      ? VECTORS(OP_MIN, 1, 1, 1)
               : f.op == OP_MAX      ? VECTORS(OP_MAX, 1, 1, 1)
               : weighted && divided ? VECTORS(OP_SUM, f.a_weight, f.b_weight, f.divisor)
               : weighted            ? VECTORS(OP_SUM, f.a_weight, f.b_weight, 1)
               : divided             ? VECTORS(OP_SUM, 1, 1, f.divisor)
                                     : VECTORS(OP_SUM, 1, 1, 1);
#undef VECTORS
    for (; i < count; i++)
        narrow(to, out, i, 0, apply(f, widen(from_a, a, i, 0), widen(from_b, b, i, 0)));
}

#define FUSE(from_a, from_b, to)                                                                \
    TARGET static void fuse_##from_a##_##from_b##_##to(void *out, const void *a, const void *b, \
                                                       size_t count, const Formula *formula) {  \
        fuse(from_a##_format, from_b##_format, to##_format, out, a, b, count, *formula);        \
    }
#define FUSE_ENTRY(from_a, from_b, to)                                                          \
    [from_a##_format - FIRST_FUSED][from_b##_format - FIRST_FUSED][to##_format - FIRST_FUSED] = \
        fuse_##from_a##_##from_b##_##to,
#define EACH_TARGET(X, a, b) X(a, b, f16) X(a, b, bf16) X(a, b, f32)
#define EACH_SECOND(X, a) EACH_TARGET(X, a, f16) EACH_TARGET(X, a, bf16) EACH_TARGET(X, a, f32)
#define EACH_TRIPLE(X) EACH_SECOND(X, f16) EACH_SECOND(X, bf16) EACH_SECOND(X, f32)

EACH_TRIPLE(FUSE)

/* This is the largest float32 that is still finite when multiplied by 127. */
#define LARGEST_SCALE 0x1.020406p+121f

typedef union {
    float value;
    int32_t bits;
} Float;

INLINE void quantize(u8 *out, const f32 *in, size_t count) {
    /* Magnitudes order as their bits do, with infinity and then NaN last. */
    int32_t top = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = ((const i32 *)in)[i] & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    float scale = top < 0x7f800000 ? (Float){.bits = top}.value / 127 : __builtin_nanf("");
    if (scale > LARGEST_SCALE) scale = LARGEST_SCALE;
    *(f32 *)out = scale;
    i8 *steps = (i8 *)out + sizeof scale;
    if (!(scale > 0)) {
        memset(steps, 0, count);
        return;
    }
    /* The last place of `shift` is 1, so adding it rounds to an integer, ties to even. */
    const Float shift = {0x1.8p23f};
    EACH(i, count) {
        int32_t step = (Float){in[i] / scale + shift.value}.bits - shift.bits;
        step = step < -127 ? -127 : step;
        steps[i] = step > 127 ? 127 : step;
    }
}

TARGET static void f32_to_scaled(void *out, const void *in, size_t count) {
    for (size_t done = 0; done < count; done += SCALED_BLOCK) {
        size_t n = count - done < SCALED_BLOCK ? count - done : SCALED_BLOCK;
        quantize((u8 *)out + done + done / SCALED_BLOCK * sizeof(f32), (const f32 *)in + done, n);
    }
}

TARGET static void scaled_to_f32(void *out, const void *in, size_t count) {
    for (size_t done = 0; done < count; done += SCALED_BLOCK) {
        size_t n = count - done < SCALED_BLOCK ? count - done : SCALED_BLOCK;
        const i8 *block = (const i8 *)in + done + done / SCALED_BLOCK * sizeof(f32);
        float scale = *(const f32 *)block;
        EACH(i, n) ((f32 *)out)[done + i] = block[sizeof scale + i] * scale;
    }
}

/* float64 is compressed by way of float32. `bytes` is the size of SCALED_BLOCK elements. */

#define BY_WAY_OF_FLOAT32(name, bytes)                                                \
    TARGET static void name##_to_f64(void *out, const void *in, size_t count) {       \
        float staged[SCALED_BLOCK];                                                   \
        for (size_t done = 0; done < count; done += SCALED_BLOCK) {                   \
            size_t n = count - done < SCALED_BLOCK ? count - done : SCALED_BLOCK;     \
            name##_to_f32(staged, (const u8 *)in + done / SCALED_BLOCK * (bytes), n); \
            f32_to_f64((f64 *)out + done, staged, n);                                 \
        }                                                                             \
    }                                                                                 \
    TARGET static void f64_to_##name(void *out, const void *in, size_t count) {       \
        float staged[SCALED_BLOCK];                                                   \
        for (size_t done = 0; done < count; done += SCALED_BLOCK) {                   \
            size_t n = count - done < SCALED_BLOCK ? count - done : SCALED_BLOCK;     \
            f64_to_f32(staged, (const f64 *)in + done, n);                            \
            f32_to_##name((u8 *)out + done / SCALED_BLOCK * (bytes), staged, n);      \
        }                                                                             \
    }

BY_WAY_OF_FLOAT32(f16, 2 * SCALED_BLOCK)
BY_WAY_OF_FLOAT32(bf16, 2 * SCALED_BLOCK)
BY_WAY_OF_FLOAT32(scaled, sizeof(f32) + SCALED_BLOCK)

#define INTEGER(sign, bits)                                                                     \
    {.combine = {[OP_SUM] = sum_u##bits, [OP_PROD] = prod_u##bits, [OP_MIN] = min_##sign##bits, \
                 [OP_MAX] = max_##sign##bits, [OP_AND] = and_u##bits, [OP_OR] = or_u##bits,     \
                 [OP_XOR] = xor_u##bits}}
#define ARITHMETIC(type, ...)                                                 \
    .combine = {[OP_SUM] = sum_##type, [OP_PROD] = prod_##type, __VA_ARGS__}, \
    .multiply = multiply_##type, .divide = divide_##type
#define REAL(type, ...)                                                              \
    {ARITHMETIC(type, [OP_MIN] = min_##type, [OP_MAX] = max_##type),                 \
     .store = {[FORMAT_FLOAT16] = type##_to_f16, [FORMAT_BFLOAT16] = type##_to_bf16, \
               [FORMAT_SCALED_INT8] = type##_to_scaled},                             \
     .load = {[FORMAT_FLOAT16] = f16_to_##type, [FORMAT_BFLOAT16] = bf16_to_##type,  \
              [FORMAT_SCALED_INT8] = scaled_to_##type, __VA_ARGS__}}

const Kernels KERNELS = {
    .accumulators = {
        [FORMAT_BOOL] = {.combine = {[OP_MIN] = and_bool, [OP_MAX] = or_bool, [OP_AND] = and_bool,
                                     [OP_OR] = or_bool, [OP_XOR] = xor_bool}},
        [FORMAT_INT8] = INTEGER(i, 8), [FORMAT_UINT8] = INTEGER(u, 8),
        [FORMAT_INT16] = INTEGER(i, 16), [FORMAT_UINT16] = INTEGER(u, 16),
        [FORMAT_INT32] = INTEGER(i, 32), [FORMAT_UINT32] = INTEGER(u, 32),
        [FORMAT_INT64] = INTEGER(i, 64), [FORMAT_UINT64] = INTEGER(u, 64),
        [FORMAT_FLOAT32] = REAL(f32),
        [FORMAT_FLOAT64] = REAL(f64,
            [FORMAT_INT8] = i8_to_f64, [FORMAT_UINT8] = u8_to_f64,
            [FORMAT_INT16] = i16_to_f64, [FORMAT_UINT16] = u16_to_f64,
            [FORMAT_INT32] = i32_to_f64, [FORMAT_UINT32] = u32_to_f64,
            [FORMAT_INT64] = i64_to_f64, [FORMAT_UINT64] = u64_to_f64),
        [FORMAT_COMPLEX64] = {ARITHMETIC(c64)},
        [FORMAT_COMPLEX128] = {ARITHMETIC(c128)},
    },
    .fused = {EACH_TRIPLE(FUSE_ENTRY)},
};

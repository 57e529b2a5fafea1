/* Defines vectors of LANES float32, and their conversions from and to the 16-bit floats. */
#include <stdint.h>

#include "reduce.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define INLINE TARGET static inline __attribute__((always_inline))

/* Users' memory is reached only through these types, which allow any alignment and aliasing. */
#define LOOSE __attribute__((aligned(1), may_alias))
typedef int8_t LOOSE i8;
typedef int16_t LOOSE i16;
typedef int32_t LOOSE i32;
typedef int64_t LOOSE i64;
typedef uint8_t LOOSE u8;
typedef uint16_t LOOSE u16;
typedef uint32_t LOOSE u32;
typedef uint64_t LOOSE u64;
typedef float LOOSE f32;
typedef double LOOSE f64;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef Floats LOOSE LooseFloats;
typedef Words LOOSE LooseWords;
typedef Halves LOOSE LooseHalves;

INLINE Words choose(Ints mask, Words yes, Words no) {
    return ((Words)mask & yes) | (~(Words)mask & no);
}

/* `extend` and `shorten` move 16-bit values between 16-bit and 32-bit SIMD lanes. */
#if LANES == 16

INLINE Words extend(Halves h) { return (Words)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE Halves shorten(Words w) { return (Halves)_mm512_cvtepi32_epi16((__m512i)w); }
INLINE Floats from_float16(Halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#elif LANES == 8

INLINE Words extend(Halves h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE Halves shorten(Words w) {
    __m128i low = _mm256_castsi256_si128((__m256i)w);
    return (Halves)_mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)w, 1));
}
INLINE Floats from_float16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE Words extend(Halves h) { return __builtin_convertvector(h, Words); }
INLINE Halves shorten(Words w) { return __builtin_convertvector(w, Halves); }

#ifdef __aarch64__

INLINE Floats from_float16(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }

#else

enum { REBIAS = (127 - 15) << 23 };

INLINE Floats from_float16(Halves h) {
    Words bits = extend(h);
    Ints magnitude = (Ints)(bits & 0x7fff);
    Words normal = ((Words)magnitude << 13) + REBIAS;
    normal += (Words)(magnitude >= 0x7c00) & REBIAS;
    Words subnormal = (Words)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    return (Floats)(choose(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

INLINE Halves to_float16(Floats x) {
    Words magnitude = (Words)x & 0x7fffffff;
    Words normal = (magnitude - REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5 is float16's smallest step, so the addition does the rounding. */
    Words subnormal = (Words)((Floats)magnitude + 0.5f) & 0x7ff;
    Words beyond = 0x7c00 | ((Words)(x != x) & 0x200);
    Words bits = choose((Floats)magnitude < 0x1p-14f, subnormal, normal);
    return shorten(choose((Floats)magnitude < 0x1p16f, bits, beyond) | ((Words)x >> 16 & 0x8000));
}

#endif
#endif

/* Leaves the nearest bfloat16 in each upper half. A NaN's lower half must be zero. */
INLINE Words round_to_bfloat16(Floats x) { return (Words)x + 0x7fff + ((Words)x >> 16 & 1); }

/* Returns element `i` of `in` as float32 and, if `whole`, the LANES - 1 elements after it. */
INLINE Floats widen(int format, const void *in, size_t i, int whole) {
    if (format == FORMAT_FLOAT32) {
        const f32 *at = (const f32 *)in + i;
        if (whole) return *(const LooseFloats *)at;
        return (Floats){*at};
    }
    const u16 *at = (const u16 *)in + i;
    Halves h = {*at};
    if (whole) h = *(const LooseHalves *)at;
    return format == FORMAT_FLOAT16 ? from_float16(h) : (Floats)(extend(h) << 16);
}

/* Stores the first element of `x` as element `i` of `out` and, if `whole`, the rest after it. */
INLINE void narrow(int format, void *out, size_t i, int whole, Floats x) {
    if (format == FORMAT_FLOAT32) {
        f32 *at = (f32 *)out + i;
        if (whole) *(LooseFloats *)at = x;
        else *at = x[0];
        return;
    }
    /* Rounding could turn a NaN into a number, so a NaN becomes all ones, which is a NaN too. */
    Halves h = format == FORMAT_FLOAT16 ? to_float16(x)
                                        : shorten((round_to_bfloat16(x) | (Words)(x != x)) >> 16);
    u16 *at = (u16 *)out + i;
    if (whole) *(LooseHalves *)at = h;
    else *at = h[0];
}

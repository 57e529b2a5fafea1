// The element formats, their conversions and the operators match `numpy_kernels.py` bit for bit.
// The codes of `Format` and `Op` are defined ahead of this file, by `kernels.py`.

template <class Real> struct Complex { Real real, imag; };
struct Half { u16 bits; };
struct Brain { u16 bits; };
struct Truth { u8 byte; };

template <int FORMAT> struct Stored;
#define STORED(FORMAT, T) template <> struct Stored<FORMAT> { using Type = T; };
STORED(BOOL, Truth)
STORED(INT8, signed char) STORED(INT16, short) STORED(INT32, int) STORED(INT64, i64)
STORED(UINT8, u8) STORED(UINT16, u16) STORED(UINT32, u32) STORED(UINT64, u64)
STORED(FLOAT16, Half) STORED(BFLOAT16, Brain) STORED(FLOAT32, float) STORED(FLOAT64, double)
STORED(COMPLEX64, Complex<float>) STORED(COMPLEX128, Complex<double>)
STORED(SCALED_INT8, signed char)
template <int FORMAT> using Element = typename Stored<FORMAT>::Type;

INLINE constexpr bool is_real(int format) { return format == FLOAT32 || format == FLOAT64; }
INLINE constexpr bool is_half(int format) { return format == FLOAT16 || format == BFLOAT16; }

INLINE constexpr bool loads(int accumulator, int format) {
    return format == accumulator
           || (is_real(accumulator) && (is_half(format) || format == SCALED_INT8))
           || (accumulator == FLOAT64 && format >= INT8 && format <= UINT64);
}

// SCALED_INT8 is stored as FLOAT32, and then quantized by a kernel of its own.
INLINE constexpr bool stores(int accumulator, int format) {
    return format == accumulator
           || (is_real(accumulator) && (is_half(format) || format == FLOAT32));
}

#ifdef __CUDA_ARCH__
INLINE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

template <class T> INLINE T widen(T value) { return value; }
INLINE Truth widen(Truth value) { return {u8(value.byte != 0)}; }
INLINE float widen(Half value) { return from_half(value.bits); }
INLINE float widen(Brain value) { return bits_as<float>(u32(value.bits) << 16); }

template <int FORMAT, class T> INLINE Element<FORMAT> narrow(T value) {
    if constexpr (FORMAT == FLOAT16) {
        return {to_half(float(value))};
    } else if constexpr (FORMAT == BFLOAT16) {
        const float single = float(value);
        const u32 bits = bits_as<u32>(single);
        return {u16(single != single ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
        return Element<FORMAT>(value);
    }
}

// Integers wrap, so they add and multiply as unsigned words.
template <int OP, class T> INLINE T combine(T a, T b) {
    using Unsigned = Word<sizeof(T) == 8 ? 8 : 4>;
    if constexpr (OP == SUM) return T(Unsigned(a) + Unsigned(b));
    else if constexpr (OP == PROD) return T(Unsigned(a) * Unsigned(b));
    else if constexpr (OP == MIN) return a < b ? a : b;
    else if constexpr (OP == MAX) return a > b ? a : b;
    else if constexpr (OP == AND) return a & b;
    else if constexpr (OP == OR) return a | b;
    else return a ^ b;
}

template <int OP> INLINE Truth combine(Truth a, Truth b) { return {combine<OP>(a.byte, b.byte)}; }

// NaN wins. Equal values differ at most in the sign of zero, and -0 is the lower.
template <int OP, class Real> INLINE Real combine_reals(Real a, Real b) {
    if constexpr (OP == SUM) return a + b;
    if constexpr (OP == PROD) return a * b;
    const auto x = bits_as<Word<sizeof(Real)>>(a), y = bits_as<Word<sizeof(Real)>>(b);
    if (a == b) return bits_as<Real>(OP == MIN ? x | y : x & y);
    return a != a || (OP == MIN ? a < b : a > b) ? a : b;
}

template <int OP> INLINE float combine(float a, float b) { return combine_reals<OP>(a, b); }
template <int OP> INLINE double combine(double a, double b) { return combine_reals<OP>(a, b); }

template <int OP, class Real> INLINE Complex<Real> combine(Complex<Real> a, Complex<Real> b) {
    if constexpr (OP == SUM) return {a.real + b.real, a.imag + b.imag};
    else return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

INLINE constexpr bool offers(int accumulator, int op) {
    if (accumulator == BOOL) return op >= MIN;
    return accumulator <= UINT64 || op <= (is_real(accumulator) ? MAX : PROD);
}

template <class Real> INLINE Real times(Real a, double by) { return a * Real(by); }
template <class Real> INLINE Real over(Real a, double by) { return a / Real(by); }

template <class Real> INLINE Complex<Real> times(Complex<Real> a, double by) {
    return {times(a.real, by), times(a.imag, by)};
}

template <class Real> INLINE Complex<Real> over(Complex<Real> a, double by) {
    return {over(a.real, by), over(a.imag, by)};
}

// In SCALED_INT8, these give where the scale of element `i`'s block lies, and where it lies itself.
INLINE u64 scale_offset(u64 i) { return i / BLOCK * (BLOCK + 4); }
INLINE u64 step_offset(u64 i) { return scale_offset(i) + 4 + i % BLOCK; }

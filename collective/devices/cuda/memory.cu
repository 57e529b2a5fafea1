// How a kernel finds, reads and writes an operand. `kernels.py` packs these structures.
//
// No kernel uses a header, shared memory, a barrier or a warp intrinsic. So NVRTC needs no toolkit,
// and the same source runs on a CPU, one thread after another.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }

template <class To, class From> INLINE To bits_as(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// This is the most that one instruction can move.
struct alignas(16) Quad { u32 x, y, z, w; };
template <int BYTES> struct Sized;
template <> struct Sized<1> { using Type = u8; };
template <> struct Sized<2> { using Type = u16; };
template <> struct Sized<4> { using Type = u32; };
template <> struct Sized<8> { using Type = u64; };
template <> struct Sized<16> { using Type = Quad; };
template <int BYTES> using Word = typename Sized<BYTES>::Type;

template <class T, int N> struct Several { T at[N]; };

template <class T> INLINE T *pointer(u64 address) { return reinterpret_cast<T *>(address); }
template <class T> INLINE void get_word(u64 address, T &word) { word = *pointer<T>(address); }
template <class T> INLINE void put_word(u64 address, T word) { *pointer<T>(address) = word; }

#ifdef __CUDA_ARCH__
// Left to itself, the compiler splits some of these accesses in four.
INLINE void get_word(u64 address, Quad &word) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                 : "l"(address)
                 : "memory");
}

INLINE void put_word(u64 address, Quad word) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                 : "memory");
}
#endif

// `address` is a multiple of ALIGNMENT, or of the size of T if that is less.
template <class T, int ALIGNMENT = 16> INLINE T load(u64 address) {
    constexpr int BYTES = sizeof(T) < ALIGNMENT ? sizeof(T) : ALIGNMENT;
    Several<Word<BYTES>, sizeof(T) / BYTES> words;
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / BYTES; ++i) get_word(address + i * BYTES, words.at[i]);
    return bits_as<T>(words);
}

template <int ALIGNMENT = 16, class T> INLINE void store(u64 address, const T &value) {
    constexpr int BYTES = sizeof(T) < ALIGNMENT ? sizeof(T) : ALIGNMENT;
    const auto words = bits_as<Several<Word<BYTES>, sizeof(T) / BYTES>>(value);
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / BYTES; ++i) put_word(address + i * BYTES, words.at[i]);
}

// The operand's bytes from the previous piece's `end` to this one's lie at `base` + their offset.
struct Piece { u64 base, end; };

// A run of bytes, in one piece of memory or in many. No piece is empty.
struct Operand {
    // This is the address of the bytes if there is one piece, and else of the table of pieces.
    u64 address;
    double weight;
    int pieces;
    int format;
};

// Finds the first of `count` entries whose `end` lies past `offset`.
template <class Entry> INLINE const Entry *search(u64 table, u32 count, u64 offset) {
    const Entry *entries = pointer<const Entry>(table);
    u32 low = 0, high = count - 1;
    while (low < high) {
        const u32 middle = (low + high) / 2;
        if (entries[middle].end > offset) high = middle;
        else low = middle + 1;
    }
    return entries + low;
}

// Where a byte lies, and how many bytes lie side by side from there on.
struct Run { u64 address, room; };

INLINE Run locate(const Operand &operand, u64 offset) {
    if (operand.pieces == 1) return {operand.address + offset, ~0ull};
    const Piece *piece = search<Piece>(operand.address, operand.pieces, offset);
    return {piece->base + offset, piece->end - offset};
}

INLINE bool holds(Run run, u64 bytes, u64 alignment) {
    return run.room >= bytes && (run.address & (alignment - 1)) == 0;
}

// `read` and `write` take any alignment, and a value that lies across pieces.
template <class T> INLINE T read(const Operand &operand, u64 offset) {
    Run run = locate(operand, offset);
    if (holds(run, sizeof(T), sizeof(T))) return load<T>(run.address);
    if (sizeof(T) > 4 && holds(run, sizeof(T), 4)) return load<T, 4>(run.address);
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u32 i = 0; i < sizeof(T); ++i, ++run.address, --run.room) {
        if (run.room == 0) run = locate(operand, offset + i);
        const u64 byte = u64(load<u8>(run.address)) << (i % 8 * 8);
        if (i < 8) low |= byte;
        else high |= byte;
    }
    const Several<u64, 2> both = {{low, high}};
    return bits_as<Several<T, 16 / sizeof(T)>>(both).at[0];
}

template <class T> INLINE void write(const Operand &operand, u64 offset, const T &value) {
    Run run = locate(operand, offset);
    if (holds(run, sizeof(T), sizeof(T))) return store(run.address, value);
    if (sizeof(T) > 4 && holds(run, sizeof(T), 4)) return store<4>(run.address, value);
    const auto both = bits_as<Several<u64, 2>>(Several<T, 16 / sizeof(T)>{{value}});
#pragma unroll 1
    for (u32 i = 0; i < sizeof(T); ++i, ++run.address, --run.room) {
        if (run.room == 0) run = locate(operand, offset + i);
        store(run.address, u8((i < 8 ? both.at[0] : both.at[1]) >> (i % 8 * 8)));
    }
}

// The one argument of `reduce` and `move`.
struct Reduction {
    u64 count;
    double divisor;
    int op, sources, targets, unused;
    // The table holds the operands, sources first. It is 0 if they fit into `few`.
    u64 table;
    Operand few[FEW_OPERANDS];

    INLINE Operand operand(int i) const {
        if (table) return load<Operand, 8>(table + i * sizeof(Operand));
        return few[i];
    }
};

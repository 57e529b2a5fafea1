// The fused reduction: any number of sources in, one pass, a wide accumulator, scale and cast.
//
// There is one kernel for each accumulator. The operator and the operands' formats are arguments:
// every thread takes the same branch, and the time goes into memory traffic.

template <int VALUE> struct Constant { static constexpr int value = VALUE; };

// Calls `action` with `value` as a constant.
template <int END, int CANDIDATE = 0, class Action> INLINE void constant(int value, Action action) {
    if constexpr (CANDIDATE < END) {
        if (value == CANDIDATE) action(Constant<CANDIDATE>());
        else constant<END, CANDIDATE + 1>(value, action);
    }
}

// A thread's share of a tile in which every operand is aligned and in one piece: DEPTH groups of
// WIDTH elements. A warp's accesses lie side by side, and an operand's loads are all issued before
// the first is used.
template <int WIDTH, int DEPTH> struct Groups {
    static constexpr int SIZE = WIDTH * DEPTH;
    u64 tile;
    u32 groups;

    template <int FORMAT, class T> INLINE void get(const Operand &source, T (&values)[SIZE]) const {
        using Group = Several<Element<FORMAT>, WIDTH>;
        constexpr bool SCALED = FORMAT == SCALED_INT8;
        const u64 start = SCALED ? scale_offset(tile) : tile * sizeof(Element<FORMAT>);
        const u64 from = locate(source, start).address;
        Group held[DEPTH] = {};
        float scales[DEPTH] = {};
#pragma unroll
        for (u32 d = 0, g = threadIdx.x; d < DEPTH; ++d, g += THREADS) {
            if (g >= groups) continue;
            if constexpr (SCALED) {
                scales[d] = load<float>(from + scale_offset(g * WIDTH));
                held[d] = load<Group, 4>(from + step_offset(g * WIDTH));
            } else {
                held[d] = load<Group>(from + g * sizeof(Group));
            }
        }
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            const auto value = widen(held[i / WIDTH].at[i % WIDTH]);
            if constexpr (SCALED) values[i] = T(value * scales[i / WIDTH]);
            else values[i] = T(value);
        }
    }

    template <class T> INLINE void put(const Operand &target, const T (&values)[SIZE]) const {
        const u64 to = locate(target, tile * sizeof(T)).address;
#pragma unroll
        for (u32 d = 0, g = threadIdx.x; d < DEPTH; ++d, g += THREADS) {
            Several<T, WIDTH> group;
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) group.at[i] = values[d * WIDTH + i];
            if (g < groups) store(to + g * sizeof group, group);
        }
    }
};

// One element, wherever its bytes lie.
struct Single {
    static constexpr int SIZE = 1;
    u64 index;

    template <int FORMAT, class T> INLINE void get(const Operand &source, T (&values)[1]) const {
        if constexpr (FORMAT == SCALED_INT8) {
            const float scale = read<float>(source, scale_offset(index));
            values[0] = T(read<signed char>(source, step_offset(index)) * scale);
        } else {
            values[0] = T(widen(read<Element<FORMAT>>(source, index * sizeof(Element<FORMAT>))));
        }
    }

    template <class T> INLINE void put(const Operand &target, const T (&values)[1]) const {
        write(target, index * sizeof(T), values[0]);
    }
};

// A thread reads its share of every source before it writes any, so a target may be a source.
template <int ACCUMULATOR, class Share>
INLINE void reduce_share(const Reduction &job, const Share share) {
    using T = Element<ACCUMULATOR>;
    constexpr int SIZE = Share::SIZE;
    constexpr bool SCALES = ACCUMULATOR >= FLOAT32;
    T total[SIZE] = {};
#pragma unroll 1
    for (int k = 0; k < job.sources; ++k) {
        const Operand source = job.operand(k);
        T values[SIZE] = {};
        constant<FORMATS>(source.format, [&](auto format) {
            constexpr int FORMAT = decltype(format)::value;
            if constexpr (loads(ACCUMULATOR, FORMAT)) share.template get<FORMAT>(source, values);
        });
        if constexpr (SCALES) {
            if (source.weight != 1) {
#pragma unroll
                for (int i = 0; i < SIZE; ++i) values[i] = times(values[i], source.weight);
            }
        }
        if (k == 0) {
#pragma unroll
            for (int i = 0; i < SIZE; ++i) total[i] = values[i];
            continue;
        }
        constant<OPS>(job.op, [&](auto op) {
            constexpr int OP = decltype(op)::value;
            if constexpr (offers(ACCUMULATOR, OP)) {
#pragma unroll
                for (int i = 0; i < SIZE; ++i) total[i] = combine<OP>(total[i], values[i]);
            }
        });
    }
    if constexpr (SCALES) {
        if (job.divisor != 1) {
#pragma unroll
            for (int i = 0; i < SIZE; ++i) total[i] = over(total[i], job.divisor);
        }
    }
    constant<FORMATS>(job.operand(job.sources).format, [&](auto format) {
        constexpr int FORMAT = decltype(format)::value;
        if constexpr (stores(ACCUMULATOR, FORMAT)) {
            Element<FORMAT> results[SIZE];
#pragma unroll
            for (int i = 0; i < SIZE; ++i) results[i] = narrow<FORMAT>(total[i]);
#pragma unroll 1
            for (int k = 0; k < job.targets; ++k) share.put(job.operand(job.sources + k), results);
        }
    });
}

// Tells whether `count` elements from `first` on lie in one piece, aligned for groups of `width`.
INLINE bool dense(const Operand &operand, u64 first, u64 count, u64 width) {
    if (operand.format == SCALED_INT8)
        return holds(locate(operand, scale_offset(first)), step_offset(count - 1) + 1, 4);
    const u64 size = 1 << (LOG2_SIZES >> 4 * operand.format & 15);
    return holds(locate(operand, first * size), count * size, least(width * size, 16));
}

template <int ACCUMULATOR, int WIDTH, int DEPTH> INLINE void reduce(const Reduction &job) {
    constexpr u64 TILE = THREADS * WIDTH * DEPTH;
    for (u64 tile = blockIdx.x * TILE; tile < job.count; tile += gridDim.x * TILE) {
        const u32 count = least(TILE, job.count - tile);
        u32 groups = count / WIDTH;
#pragma unroll 1
        for (int k = 0; groups && k < job.sources + job.targets; ++k)
            if (!dense(job.operand(k), tile, count, WIDTH)) groups = 0;
        if (threadIdx.x < groups)
            reduce_share<ACCUMULATOR>(job, Groups<WIDTH, DEPTH>{tile, groups});
#pragma unroll 1
        for (u32 i = groups * WIDTH + threadIdx.x; i < count; i += THREADS)
            reduce_share<ACCUMULATOR>(job, Single{tile + i});
    }
}

// Each thread turns one block of FLOAT32 into SCALED_INT8. Both are aligned, in one piece, and
// padded to whole blocks; what the source's padding holds does not matter.
struct Quantize { u64 count, target, source; };

INLINE void quantize(const Quantize &job) {
    const u64 stride = u64(gridDim.x) * THREADS * BLOCK;
    for (u64 first = (u64(blockIdx.x) * THREADS + threadIdx.x) * BLOCK; first < job.count;
         first += stride) {
        const u32 count = least(BLOCK, job.count - first);
        const u64 from = job.source + first * 4, to = job.target + scale_offset(first);
        // Magnitudes order as their bits do, with infinity and then NaN last.
        u32 top = 0;
        for (u32 i = 0; i < count; i += 4) {
            const auto words = load<Several<u32, 4>>(from + i * 4);
#pragma unroll
            for (u32 j = 0; j < 4; ++j)
                if (i + j < count) top = combine<MAX>(top, words.at[j] & 0x7fffffffu);
        }
        const float scale = top < 0x7f800000u
                                ? combine<MIN>(bits_as<float>(top) / 127, LARGEST_SCALE)
                                : bits_as<float>(0x7fc00000u);
        store(to, scale);
        for (u32 i = 0; i < count; i += 4) {
            const auto values = load<Several<float, 4>>(from + i * 4);
            Several<signed char, 4> steps = {};
#pragma unroll
            for (u32 j = 0; j < 4; ++j)
                if (i + j < count && scale > 0)
                    steps.at[j] = int(fminf(fmaxf(rintf(values.at[j] / scale), -127), 127));
            store(to + 4 + i, steps);
        }
    }
}

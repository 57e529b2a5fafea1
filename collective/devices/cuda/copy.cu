// The kernels that only move bytes.

// Copies `count` bytes from the one source to every target: this packs and unpacks nested values.
template <int DEPTH> INLINE void move(const Reduction &job) {
    constexpr u64 TILE = THREADS * DEPTH * 16;
    const Operand source = job.operand(0);
    for (u64 tile = blockIdx.x * TILE; tile < job.count; tile += gridDim.x * TILE) {
        const u64 bytes = least(TILE, job.count - tile), quads = bytes / 16;
        bool dense = true;
        for (int k = 0; k <= job.targets; ++k)
            dense &= holds(locate(job.operand(k), tile), bytes, 16);
        if (dense) {
            Quad held[DEPTH] = {};
            const u64 from = locate(source, tile).address;
#pragma unroll
            for (u32 d = 0, i = threadIdx.x; d < DEPTH; ++d, i += THREADS)
                if (i < quads) held[d] = load<Quad>(from + i * 16);
            for (int k = 1; k <= job.targets; ++k) {
                const u64 to = locate(job.operand(k), tile).address;
#pragma unroll
                for (u32 d = 0, i = threadIdx.x; d < DEPTH; ++d, i += THREADS)
                    if (i < quads) store(to + i * 16, held[d]);
            }
        } else {
            // A thread still takes 16 bytes, so that an aligned side, like the host's, moves whole.
            for (u64 i = threadIdx.x; i < quads; i += THREADS) {
                const Quad held = read<Quad>(source, tile + i * 16);
                for (int k = 1; k <= job.targets; ++k) write(job.operand(k), tile + i * 16, held);
            }
        }
        const u64 last = quads * 16 + threadIdx.x;
        if (last < bytes) {
            const u8 held = read<u8>(source, tile + last);
            for (int k = 1; k <= job.targets; ++k) write(job.operand(k), tile + last, held);
        }
    }
}

struct Axis {
    u64 extent;
    i64 target_stride, source_stride;
};

// One array's copy, in words whose size divides both addresses and all strides.
struct StridedCopy {
    // This counts the tiles of this copy and of all before it.
    u64 end;
    u64 target, source, words, word_bytes;
    // The innermost axis comes first.
    u64 first_axis, axes;
};

struct Strided {
    u64 tiles, count;
    // The table holds `count` copies, and then their axes.
    u64 table;
};

template <int DEPTH> INLINE void strided(const Strided &job) {
    constexpr u64 TILE = THREADS * DEPTH;
    const Axis *axes = pointer<const Axis>(job.table + job.count * sizeof(StridedCopy));
    for (u64 tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        const StridedCopy copy = *search<StridedCopy>(job.table, job.count, tile);
        const u64 first = (tile - (copy.end - (copy.words + TILE - 1) / TILE)) * TILE;
        for (u64 i = first + threadIdx.x; i < least(first + TILE, copy.words); i += THREADS) {
            u64 to = copy.target, from = copy.source, rest = i;
            for (u64 a = 0; a < copy.axes; ++a) {
                const Axis axis = axes[copy.first_axis + a];
                const u64 outer = a + 1 == copy.axes ? 0 : rest / axis.extent;
                const i64 index = rest - outer * axis.extent;
                to += index * axis.target_stride;
                from += index * axis.source_stride;
                rest = outer;
            }
            switch (copy.word_bytes) {
            case 16: store(to, load<Quad>(from)); break;
            case 8: store(to, load<u64>(from)); break;
            case 4: store(to, load<u32>(from)); break;
            case 2: store(to, load<u16>(from)); break;
            default: store(to, load<u8>(from));
            }
        }
    }
}

/* Runs a reduction block by block. Memory is read once, and partial results stay in L1. */
#include "reduce.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "copier.h"
#include "reduce_kernels.h"
#include "reduce_mode.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* A block is measured in the accumulator's format, and no operand's is wider. It holds a whole
 * number of SCALED_BLOCKs of the widest element. */
enum { BLOCK_BYTES = 8192 };
_Static_assert(BLOCK_BYTES % (16 * SCALED_BLOCK) == 0, "a block would split a scale's elements");

int reduce_supports(int op, int accumulator, int format) {
    if ((unsigned)op >= OP_COUNT || (unsigned)accumulator >= FORMAT_COUNT ||
        (unsigned)format >= FORMAT_COUNT)
        return 0;
    const Accumulator *loops = &reduce_baseline.accumulators[accumulator];
    return loops->combine[op] && (format == accumulator || loops->load[format]);
}

enum { MOST_SETS = 3 };
InstructionSet offered_sets[MOST_SETS + 1];
const Kernels *_Atomic selected_kernels;

__attribute__((constructor)) static void find_instruction_sets(void) {
    InstructionSet *next = offered_sets;
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        *next++ = (InstructionSet){"avx512", &reduce_avx512};
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
        (ecx & bit_F16C))
        *next++ = (InstructionSet){"avx2", &reduce_avx2};
#endif
    *next = (InstructionSet){"baseline", &reduce_baseline};
    selected_kernels = offered_sets->kernels;
}

/* Advances past the next `bytes` and returns them. They are gathered into `bounce` unless they are
 * contiguous. */
static inline const char *take(Cursor *at, size_t bytes, char *bounce) {
    size_t run;
    const char *data = cursor_locate(at, &run);
    if (run >= bytes) {
        at->offset += bytes;
        return data;
    }
    for (size_t done = 0; done < bytes; done += run) {
        data = cursor_take(at, bytes - done, &run);
        memcpy(bounce + done, data, run);
    }
    return bounce;
}

static _Thread_local Copier copier = {.handicap = RESULTS_HANDICAP};

/* Makes every target's next `bytes` equal to `data`, which may be one of them already. */
static inline void deliver(Reduction *reduce, const char *data, size_t bytes) {
    for (Cursor *at = reduce->targets; at < reduce->targets + reduce->ntargets; at++) {
        for (size_t done = 0, run; done < bytes; done += run) {
            char *to = cursor_take(at, bytes - done, &run);
            if (to != data + done) copier_copy(&copier, to, data + done, run);
        }
    }
}

static void copy(Reduction *reduce, Cursor *from) {
    size_t left = format_bytes(reduce->format, reduce->count);
    size_t most = reduce->ntargets > 1 ? 2 * BLOCK_BYTES : left;
    for (size_t run; left; left -= run) {
        const char *data = cursor_take(from, smaller(left, most), &run);
        deliver(reduce, data, run);
    }
}

/* Zero bytes are +0 in every format. */
static void clear(Reduction *reduce) {
    static const char zeros[1024];
    for (size_t left = format_bytes(reduce->format, reduce->count), run; left; left -= run) {
        run = smaller(left, sizeof zeros);
        deliver(reduce, zeros, run);
    }
}

/* `first` and `last` are the first and the last source whose weight is not 0. */
typedef struct {
    const Kernels *kernels;
    Source *first, *last;
    double divisor;
} Setup;

typedef struct {
    _Alignas(64) char total[BLOCK_BYTES];
    char operand[BLOCK_BYTES], result[BLOCK_BYTES];
    /* A source in several pieces is gathered into `first` if it is the first, or else `bounce`. */
    char first[BLOCK_BYTES], bounce[BLOCK_BYTES];
} Scratch;

/* Returns a weight or divisor as the accumulator holds it. */
static inline double rounded(const Reduction *reduce, double factor) {
    if (factor != factor) return NAN;
    int single = reduce->accumulator == FORMAT_FLOAT32 || reduce->accumulator == FORMAT_COMPLEX64;
    return single ? (float)factor : factor;
}

static inline int fusable(int format) { return (unsigned)(format - FIRST_FUSED) < FUSED_FORMATS; }

/* The next two functions reduce the next `count` elements into `out`. That may be a source's
 * memory, so neither writes it before the last source is read. */

/* This takes two or more sources in float32. Each after the first costs one loop, which includes
 * the conversions and factors. */
static inline void fuse_block(Reduction *reduce, const Setup *setup, Scratch *scratch, char *out,
                              size_t count) {
    const Accumulator *loops = &setup->kernels->accumulators[FORMAT_FLOAT32];
    const char *held = NULL;
    int held_format = FORMAT_FLOAT32;
    float held_weight = 1;
    for (Source *source = setup->first; source <= setup->last; source++) {
        float weight = rounded(reduce, source->weight);
        if (weight == 0) continue;
        int format = source->format;
        const char *data = take(&source->at, format_bytes(format, count),
                                held ? scratch->bounce : scratch->first);
        if (!fusable(format)) {
            char *to = held ? scratch->operand : scratch->total;
            loops->load[format](to, data, count);
            data = to, format = FORMAT_FLOAT32;
        }
        if (!held) {
            held = data, held_format = format, held_weight = weight;
            continue;
        }
        int last = source == setup->last, direct = last && fusable(reduce->format);
        int to = direct ? reduce->format : FORMAT_FLOAT32;
        setup->kernels->fused[held_format - FIRST_FUSED][format - FIRST_FUSED][to - FIRST_FUSED](
            direct ? out : scratch->total, held, data, count,
            &(Formula){reduce->op, held_weight, weight, last ? setup->divisor : 1});
        held = scratch->total, held_format = FORMAT_FLOAT32, held_weight = 1;
    }
    if (!fusable(reduce->format)) loops->store[reduce->format](out, held, count);
}

/* This takes any reduction, with one loop each to load, weigh, combine, divide and store. */
static inline void reduce_block(Reduction *reduce, const Setup *setup, Scratch *scratch, char *out,
                                size_t count) {
    const Accumulator *loops = &setup->kernels->accumulators[reduce->accumulator];
    int stored = reduce->format != reduce->accumulator, divided = setup->divisor != 1;
    char *combined = stored || divided ? scratch->total : out;
    const char *held = NULL;
    for (Source *source = setup->first; source <= setup->last; source++) {
        double weight = rounded(reduce, source->weight);
        if (weight == 0) continue;
        char *result = source == setup->last ? combined : scratch->total;
        char *to = held ? scratch->operand : result;
        const char *data = take(&source->at, format_bytes(source->format, count),
                                held ? scratch->bounce : scratch->first);
        if (source->format != reduce->accumulator) {
            loops->load[source->format](to, data, count);
            data = to;
        }
        if (weight != 1) {
            loops->multiply(to, data, count, weight);
            data = to;
        }
        if (held) loops->combine[reduce->op](result, held, data, count);
        held = held ? result : data;
    }
    if (divided) {
        char *to = stored ? scratch->total : out;
        loops->divide(to, held, count, setup->divisor);
        held = to;
    }
    if (stored) loops->store[reduce->format](out, held, count);
}

static void compute(Reduction *reduce, const Setup *setup) {
    Scratch scratch;
    int fused = reduce->accumulator == FORMAT_FLOAT32 && setup->first != setup->last;
    size_t most = BLOCK_BYTES >> LOG_SIZE[reduce->accumulator];
    for (size_t left = reduce->count, count; left; left -= count) {
        count = smaller(left, most);
        size_t bytes = format_bytes(reduce->format, count), run = 0;
        char *out = reduce->ntargets ? cursor_locate(reduce->targets, &run) : NULL;
        if (run < bytes) out = scratch.result;
        (fused ? fuse_block : reduce_block)(reduce, setup, &scratch, out, count);
        deliver(reduce, out, bytes);
    }
}

static inline int is_copy(const Reduction *reduce, const Setup *setup) {
    return setup->first == setup->last && setup->first->format == reduce->accumulator &&
           reduce->format == reduce->accumulator && setup->divisor == 1 &&
           rounded(reduce, setup->first->weight) == 1;
}

/* This is not inlined, so that no arithmetic can move across the change of mode. */
__attribute__((noinline)) static void run_in_default_mode(Reduction *reduce) {
    Setup setup = {.kernels = atomic_load_explicit(&selected_kernels, memory_order_relaxed),
                   .divisor = rounded(reduce, reduce->divisor)};
    for (int i = 0; i < reduce->nsources; i++) {
        Source *source = &reduce->sources[i];
        if (rounded(reduce, source->weight) == 0) {
            source->at.offset += format_bytes(source->format, reduce->count);
        } else {
            if (!setup.first) setup.first = source;
            setup.last = source;
        }
    }
    if (!setup.first) clear(reduce);
    else if (is_copy(reduce, &setup)) copy(reduce, &setup.first->at);
    else compute(reduce, &setup);
}

void reduce_run(Reduction *reduce) {
    Mode mode = enter_default_mode();
    run_in_default_mode(reduce);
    restore_mode(mode);
}

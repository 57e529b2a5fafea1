/* A reduction on the CPU is one fused pass from any number of sources to any number of targets. */
#pragma once

#include <stddef.h>

/* These are the codes of formats.py. */
enum { OP_SUM, OP_PROD, OP_MIN, OP_MAX, OP_AND, OP_OR, OP_XOR, OP_COUNT };
enum {
    FORMAT_BOOL,
    FORMAT_INT8, FORMAT_INT16, FORMAT_INT32, FORMAT_INT64,
    FORMAT_UINT8, FORMAT_UINT16, FORMAT_UINT32, FORMAT_UINT64,
    FORMAT_FLOAT16, FORMAT_BFLOAT16, FORMAT_FLOAT32, FORMAT_FLOAT64,
    FORMAT_COMPLEX64, FORMAT_COMPLEX128,
    FORMAT_SCALED_INT8,
    FORMAT_COUNT
};
/* The codes of the float8 types follow. Those are only ever moved, so no plan or kernel has one. */
enum { FLOAT8_FIRST = FORMAT_COUNT, CODE_COUNT = FLOAT8_FIRST + 9 };

/* This many elements share a scale in FORMAT_SCALED_INT8. */
enum { SCALED_BLOCK = 256 };

/* A piece is one array of a buffer, and holds bytes [start, end) of the concatenation. It is never
 * empty, and may have any alignment. */
typedef struct {
    char *data;
    size_t start, end;
} Piece;

/* A cursor is a position in a buffer. Byte `offset` is in `piece` or in one that follows it in the
 * table. `piece` advances only to reach a byte, because there may be no next piece. */
typedef struct {
    const Piece *piece;
    size_t offset;
} Cursor;

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Returns the cursor's byte, which must exist, and sets `*run` to the contiguous bytes from it. */
static inline char *cursor_locate(Cursor *at, size_t *run) {
    while (at->offset >= at->piece->end) at->piece++;
    *run = at->piece->end - at->offset;
    return at->piece->data + (at->offset - at->piece->start);
}

/* Advances past up to `most` contiguous bytes. Returns them, and sets `*run` to their number. */
static inline char *cursor_take(Cursor *at, size_t most, size_t *run) {
    char *data = cursor_locate(at, run);
    *run = smaller(*run, most);
    at->offset += *run;
    return data;
}

/* A source of weight 1 is taken as it is, and one of weight 0 is left out, whatever it holds. */
typedef struct {
    Cursor at;
    int format;
    double weight;
} Source;

/* Each target is set to (((w0 s0 op w1 s1) op w2 s2) ...) / divisor, computed in `accumulator` and
 * rounded once to `format`. A target may be a source exactly, and otherwise overlaps nothing. A
 * divisor of 1 means no division. reduce_run advances the sources' and the targets' cursors. */
typedef struct {
    int op, accumulator, format;
    size_t count;
    double divisor;
    int nsources, ntargets;
    Source *sources;
    Cursor *targets;
} Reduction;

static const unsigned char LOG_SIZE[CODE_COUNT] = {
    [FORMAT_INT16] = 1,   [FORMAT_UINT16] = 1, [FORMAT_FLOAT16] = 1,   [FORMAT_BFLOAT16] = 1,
    [FORMAT_INT32] = 2,   [FORMAT_UINT32] = 2, [FORMAT_FLOAT32] = 2,   [FORMAT_INT64] = 3,
    [FORMAT_FLOAT64] = 3, [FORMAT_UINT64] = 3, [FORMAT_COMPLEX64] = 3, [FORMAT_COMPLEX128] = 4,
};

/* Returns the bytes that `count` elements of `format` take. */
static inline size_t format_bytes(int format, size_t count) {
    if (format == FORMAT_SCALED_INT8)
        return count + sizeof(float) * ((count + SCALED_BLOCK - 1) / SCALED_BLOCK);
    return count << LOG_SIZE[format];
}

/* Returns whether an accumulator does `op`, and can be loaded from and stored to `format`. */
int reduce_supports(int op, int accumulator, int format);

/* This is safe on any thread, without the GIL, whatever the thread's floating-point mode. */
void reduce_run(Reduction *reduce);

typedef struct {
    const char *name;
    const struct Kernels *kernels;
} InstructionSet;

/* These are the instruction sets that this CPU offers, best first. One with no name ends them. */
extern InstructionSet offered_sets[];

/* reduce_run uses these kernels. They are the best set's, unless a test has chosen another. */
extern const struct Kernels *_Atomic selected_kernels;

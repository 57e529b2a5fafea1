/* The CPU's arithmetic: one fused pass from n sources to m targets. */
#ifndef COLLECTIVE_REDUCE_H
#define COLLECTIVE_REDUCE_H

#include <stddef.h>

/* The codes of formats.py. */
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

/* One array of a buffer: bytes [start, end) of the concatenation. Never empty; any alignment. */
typedef struct {
    char *data;
    size_t start, end;
} Piece;

/* A position in a buffer. Byte `offset` is in `piece` or in a later one; those follow it in memory.
 * reduce_run advances `offset` exactly, and may leave `piece` behind it. */
typedef struct {
    const Piece *piece;
    size_t offset;
} Cursor;

typedef struct {
    Cursor at;
    int format;
    double weight; /* 1: taken as it is. 0: left out, whatever it holds. */
} Source;

/* Each target = (((w0 s0 op w1 s1) op w2 s2) ...) / divisor, computed in `accumulator` and rounded
 * once to `format`. A target may be a source exactly, and otherwise overlaps nothing. */
typedef struct {
    int op, accumulator, format;
    size_t count;
    double divisor; /* 1: no division */
    int nsources, ntargets;
    Source *sources; /* reduce_run advances these cursors, and the targets' */
    Cursor *targets;
} Reduction;

/* The bytes that `count` elements of `format` take. */
size_t format_bytes(int format, size_t count);

/* Whether an accumulator does `op`, and can be loaded from and stored to `format`. */
int reduce_supports(int op, int accumulator, int format);

/* Safe on any thread, without the GIL, whatever the thread's floating-point mode. */
void reduce_run(Reduction *reduce);

/* The instruction sets that this CPU offers the kernels, best first, ending with NULL. */
const char *const *reduce_instruction_sets(void);

/* Use the named one from now on; returns 0 if it is not offered. The best is used otherwise. */
int reduce_select(const char *name);

#endif

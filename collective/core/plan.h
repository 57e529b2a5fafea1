/* A program of program.py, decoded, with the agreement that opens it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { INSTR_SEND, INSTR_RECV, INSTR_REDUCE };
#define TEMPORARY (-1)
#define MAX_ROUNDS 31
#define MAX_SLOTS 65536

typedef struct {
    int buffer, format, weight;
    size_t offset;
} Place;

/* An instruction of program.py, with its peer's slot in place of the node rank. */
typedef struct {
    int kind, gated, slot, op, accumulator, divisor;
    uint32_t tag;
    size_t count, segment, scratch_offset;
    int nsources, ntargets, nafter, nnext;
    Place *sources, *targets;
    int *after, *next;
    /* Its temporary is read `readers` times. A send or receive has a `partner` in the plan. */
    int readers, partner;
} Instruction;

/* A peer that the program names. It sends to this node in `steps_from` steps, and `receives` has
 * the instruction that takes each of its tags. */
typedef struct {
    int slot;
    uint32_t steps_from, nreceives;
    int *receives;
} Partner;

/* How far the instructions reach into one of the call's buffers, and whether they write it. */
typedef struct {
    size_t bytes;
    int written;
} BufferUse;

typedef struct {
    /* The plan runs in this epoch alone, which is -1 if it was stale when it was made. */
    int64_t epoch;
    uint64_t group, digest;
    int rounds, mismatches;
    int vote_to[MAX_ROUNDS];
    /* If `voters` is not 0, this node is number `voter` of so many, and sends its `balance` as a
     * note. The nodes agree only if the exclusive or of all balances is 0. */
    uint32_t voters, voter;
    uint64_t balance;
    int delegated, parallel;
    uint32_t steps, window;
    size_t scratch_stride;
    int ninstrs, npartners, nbuffers, nweights;
    Instruction *instrs;
    Partner *partners;
    BufferUse *uses;
} Plan;

/* Decodes the words that transport/compiled.py writes. Returns NULL if they are invalid. */
Plan *plan_decode(const int64_t *words, size_t nwords);
void plan_free(Plan *plan);

/* Returns a copy of a plan for `made_for` elements, with every count scaled to `elements`. It
 * borrows from the plan, and `free` ends it. Returns NULL if the plan's counts do not scale. */
Plan *plan_resize(const Plan *plan, size_t made_for, size_t elements, uint64_t digest);

/* Turns the plan of an all-to-all of equal parts into one of uneven parts, as MPI_Alltoallv has.
 * `starts` holds `parts` + 1 byte offsets for the input, and as many for the output. The copy
 * borrows from the plan, and `free` ends it. Returns NULL if the plan is of another kind. */
Plan *plan_deal(const Plan *plan, size_t parts, const size_t *starts[2], uint64_t balance);

/* Returns the instruction that receives `tag` from `slot`, or -1. */
int plan_find_receive(const Plan *plan, int slot, uint32_t tag);
int plan_find_partner(const Plan *plan, int slot);

static inline size_t instr_elements(const Instruction *instr, uint32_t step) {
    size_t before = (size_t)step * instr->segment;
    if (before >= instr->count) return 0;
    return instr->count - before < instr->segment ? instr->count - before : instr->segment;
}

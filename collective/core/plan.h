/* A program of program.py, decoded, with the agreement that opens it. */
#ifndef COLLECTIVE_PLAN_H
#define COLLECTIVE_PLAN_H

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

typedef struct {
    int kind, gated, peer, op, accumulator, divisor;
    uint32_t tag;
    size_t count, segment, scratch_offset;
    int nsources, ntargets, nafter, nnext;
    Place *sources, *targets;
    int *after, *next;
    int readers; /* uses of its temporary */
    int partner; /* SEND, RECV: the peer's index in the plan's partners */
} Instruction;

typedef struct {
    int peer;
    uint32_t steps_from; /* steps in which that node sends to this one */
    uint32_t nreceives;
    int *receives; /* instruction by tag */
} Partner;

typedef struct {
    size_t bytes;
    int written;
} Need;

typedef struct {
    int64_t epoch; /* The plan runs in this epoch alone. It is -1 if the plan was made too late. */
    uint64_t group, digest;
    int rounds, mismatches;
    int vote_to[MAX_ROUNDS];
    int delegated, parallel;
    uint32_t steps, window;
    size_t scratch_stride;
    int ninstrs, npartners, nbuffers, nweights;
    Instruction *instrs;
    Partner *partners;
    Need *needs; /* by buffer */
} Plan;

/* Decodes the words that transport/compiled.py writes. NULL if they are invalid. */
Plan *plan_decode(const int64_t *words, size_t nwords);
void plan_free(Plan *plan);

/* The instruction that receives `tag` from `peer`, or -1. */
int plan_find_receive(const Plan *plan, int peer, uint32_t tag);
int plan_find_partner(const Plan *plan, int peer);

static inline size_t instr_elements(const Instruction *instr, uint32_t step) {
    size_t before = (size_t)step * instr->segment;
    if (before >= instr->count) return 0;
    return instr->count - before < instr->segment ? instr->count - before : instr->segment;
}

#endif

/* A program of transport/program.py, decoded, with the agreement that opens it. */
#ifndef COLLECTIVE_PLAN_H
#define COLLECTIVE_PLAN_H

#include <stddef.h>
#include <stdint.h>

enum { STEP_SEND, STEP_RECV, STEP_FOLD };
#define TEMPORARY (-1)
#define MAX_ROUNDS 31

typedef struct {
    int buffer, format, weight;
    size_t offset;
} Place;

typedef struct {
    int kind, gated, peer, op, accumulator, divide;
    uint32_t tag;
    size_t count, segment, scratch_offset;
    int nsources, ntargets, nafter, nnext;
    Place *sources, *targets;
    int *after, *next;
    int readers; /* uses of its temporary */
    int partner; /* SEND, RECV: the peer's index in the plan's partners */
} Step;

typedef struct {
    int peer;
    uint32_t laps_from; /* laps in which that node sends to this one */
    uint32_t nreceives;
    int *receives; /* step by tag */
} Partner;

typedef struct {
    size_t bytes;
    int written;
} Need;

typedef struct {
    uint64_t group, digest;
    int rounds, dissents;
    int vote_to[MAX_ROUNDS];
    int delegated, parallel;
    uint32_t laps, window;
    size_t scratch_stride;
    int nsteps, npartners, nbuffers, nweights;
    Step *steps;
    Partner *partners;
    Need *needs; /* by buffer */
} Plan;

/* Decodes the words that transport/compiled.py writes. NULL if they are invalid. */
Plan *plan_decode(const int64_t *words, size_t nwords, int nnodes);
void plan_free(Plan *plan);

/* The step that receives `tag` from `peer`, or -1. */
int plan_find_receive(const Plan *plan, int peer, uint32_t tag);
int plan_find_partner(const Plan *plan, int peer);

static inline size_t step_elements(const Step *step, uint32_t lap) {
    size_t before = (size_t)lap * step->segment;
    if (before >= step->count) return 0;
    return step->count - before < step->segment ? step->count - before : step->segment;
}

#endif

#include "plan.h"

#include <limits.h>
#include <stdlib.h>

#include "fold.h"
#include "wire.h"

/* Reading goes on after an error, with the lowest value allowed, so callers check `bad` once. */
typedef struct {
    const int64_t *at, *end;
    int bad;
} Reader;

static int64_t take(Reader *reader, int64_t low, int64_t high) {
    if (reader->at < reader->end) {
        int64_t word = *reader->at++;
        if (word >= low && word <= high) return word;
    }
    reader->bad = 1;
    return low;
}

static int take_count(Reader *reader) { return (int)take(reader, 0, reader->end - reader->at); }

static void *allocate(Reader *reader, size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) reader->bad = 1;
    return memory;
}

static Place *take_places(Reader *reader, Plan *plan, int index, int count, int written) {
    Step *step = &plan->steps[index];
    Place *places = allocate(reader, count, sizeof *places);
    for (int i = 0; i < count && !reader->bad; i++) {
        Place *place = &places[i];
        place->buffer = take(reader, TEMPORARY, plan->nbuffers - 1);
        int64_t last = place->buffer != TEMPORARY ? INT64_MAX / 2 : written ? index : index - 1;
        place->offset = take(reader, 0, last);
        place->format = take(reader, 0, FORMAT_COUNT - 1);
        place->weight = take(reader, -1, INT_MAX - 1);
        if (reader->bad) break;
        if (place->weight >= plan->nweights) plan->nweights = place->weight + 1;
        if (place->buffer != TEMPORARY) {
            Need *need = &plan->needs[place->buffer];
            size_t end = place->offset + format_bytes(place->format, step->count);
            if (end > need->bytes) need->bytes = end;
            need->written |= written;
        } else if (!written) {
            plan->steps[place->offset].readers++;
        }
    }
    return places;
}

/* Whether the writer of a temporary comes before its reader, and fills all that is read. */
static int may_read(const Plan *plan, const Step *step, const Place *place) {
    const Step *writer = &plan->steps[place->offset];
    int ordered = 0;
    for (int i = 0; i < step->nafter; i++) ordered |= (size_t)step->after[i] == place->offset;
    if (!ordered || !writer->ntargets || writer->targets->buffer != TEMPORARY) return 0;
    size_t last = step->count ? (step->count - 1) / step->segment : 0;
    size_t laps[] = {0, last ? last - 1 : 0, last};
    for (int i = 0; i < 3; i++)
        if (format_bytes(place->format, step_elements(step, laps[i])) >
            format_bytes(writer->targets->format, step_elements(writer, laps[i])))
            return 0;
    return 1;
}

static void take_step(Reader *reader, Plan *plan, int index, int nnodes) {
    Step *step = &plan->steps[index];
    step->kind = take(reader, STEP_SEND, STEP_FOLD);
    step->count = take(reader, 0, INT64_MAX / 64);
    step->segment = take(reader, 1, UINT32_MAX / 16);
    step->gated = take(reader, 0, 1);
    int wired = step->kind != STEP_FOLD;
    step->peer = take(reader, wired ? 0 : -1, nnodes - 1);
    step->tag = take(reader, wired ? 0 : -1, INT_MAX);
    step->op = take(reader, 0, OP_COUNT - 1);
    step->accumulator = take(reader, 0, FORMAT_COUNT - 1);
    step->divide = take(reader, 0, 1);
    step->scratch_offset = take(reader, 0, INT64_MAX);
    step->nsources = take_count(reader);
    step->sources = take_places(reader, plan, index, step->nsources, 0);
    step->ntargets = take_count(reader);
    step->targets = take_places(reader, plan, index, step->ntargets, 1);
    step->nafter = take_count(reader);
    step->after = allocate(reader, step->nafter, sizeof(int));
    for (int i = 0; i < step->nafter && !reader->bad; i++) {
        step->after[i] = take(reader, 0, index - 1);
        plan->steps[step->after[i]].nnext++;
    }
    if (reader->bad) return;
    if ((step->nsources == 0) != (step->kind == STEP_RECV)) reader->bad = 1;
    if ((step->ntargets == 0) != (step->kind == STEP_SEND)) reader->bad = 1;
    if (step->kind == STEP_RECV && step->nafter) reader->bad = 1;
    for (int i = 0; !wired && i < step->nsources; i++)
        if (!fold_supports(step->op, step->accumulator, step->sources[i].format)) reader->bad = 1;
    for (const Place *place = step->sources; place < step->sources + step->nsources; place++)
        if (place->buffer == TEMPORARY && !may_read(plan, step, place)) reader->bad = 1;
    if (step->kind == STEP_SEND && !reader->bad)
        step->gated |=
            format_bytes(step->sources->format, step_elements(step, 0)) > MAX_EARLY_BYTES;
}

static void link_successors(Reader *reader, Plan *plan) {
    for (int i = 0; i < plan->nsteps && !reader->bad; i++) {
        Step *step = &plan->steps[i];
        step->next = allocate(reader, step->nnext, sizeof(int));
        step->nnext = 0;
        for (int k = 0; k < step->nafter; k++) {
            Step *earlier = &plan->steps[step->after[k]];
            earlier->next[earlier->nnext++] = i;
        }
    }
}

static void find_partners(Reader *reader, Plan *plan, int nnodes) {
    plan->partners =
        allocate(reader, plan->nsteps < nnodes ? plan->nsteps : nnodes, sizeof(Partner));
    for (int i = 0; i < plan->nsteps && !reader->bad; i++) {
        Step *step = &plan->steps[i];
        if (step->kind == STEP_FOLD) continue;
        step->partner = plan_find_partner(plan, step->peer);
        if (step->partner < 0) plan->partners[step->partner = plan->npartners++].peer = step->peer;
        if (step->kind == STEP_SEND) continue;
        Partner *partner = &plan->partners[step->partner];
        uint32_t laps = (step->count + step->segment - 1) / step->segment;
        if (laps > partner->laps_from) partner->laps_from = laps;
        int *grown = realloc(partner->receives, (partner->nreceives + 1) * sizeof(int));
        if (grown) partner->receives = grown;
        if (!grown || step->tag != partner->nreceives) reader->bad = 1;
        else partner->receives[partner->nreceives++] = i;
    }
}

Plan *plan_decode(const int64_t *words, size_t nwords, int nnodes) {
    Reader reader = {words, words + nwords, 0};
    Plan *plan = calloc(1, sizeof *plan);
    if (!plan) return NULL;
    plan->group = take(&reader, 0, INT64_MAX);
    plan->digest = take(&reader, 0, INT64_MAX);
    plan->dissents = take(&reader, 0, 1);
    plan->rounds = take(&reader, 0, MAX_ROUNDS);
    for (int i = 0; i < plan->rounds; i++) plan->vote_to[i] = take(&reader, 0, nnodes - 1);
    plan->delegated = take(&reader, 0, 1);
    plan->parallel = take(&reader, 0, 1);
    plan->laps = take(&reader, 0, INT_MAX);
    plan->window = take(&reader, 1, 1 << 16);
    plan->scratch_stride = take(&reader, 0, INT64_MAX >> 16);
    plan->nbuffers = take(&reader, 0, 1 << 20);
    plan->needs = allocate(&reader, plan->nbuffers, sizeof(Need));
    int nsteps = take_count(&reader);
    plan->steps = allocate(&reader, nsteps, sizeof(Step));
    while (plan->nsteps < nsteps && !reader.bad) take_step(&reader, plan, plan->nsteps++, nnodes);
    link_successors(&reader, plan);
    find_partners(&reader, plan, nnodes);
    if (!reader.bad && reader.at == reader.end) return plan;
    plan_free(plan);
    return NULL;
}

void plan_free(Plan *plan) {
    for (int i = 0; i < plan->nsteps; i++) {
        Step *step = &plan->steps[i];
        free(step->sources);
        free(step->targets);
        free(step->after);
        free(step->next);
    }
    for (int i = 0; i < plan->npartners; i++) free(plan->partners[i].receives);
    free(plan->partners);
    free(plan->steps);
    free(plan->needs);
    free(plan);
}

int plan_find_partner(const Plan *plan, int peer) {
    for (int i = 0; i < plan->npartners; i++)
        if (plan->partners[i].peer == peer) return i;
    return -1;
}

int plan_find_receive(const Plan *plan, int peer, uint32_t tag) {
    int index = plan_find_partner(plan, peer);
    if (index < 0 || tag >= plan->partners[index].nreceives) return -1;
    return plan->partners[index].receives[tag];
}

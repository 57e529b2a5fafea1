/* Decodes a plan, and checks that running it can reach no memory but its call's. */
#include "plan.h"

#include <limits.h>
#include <stdlib.h>

#include "reduce.h"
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
    Instruction *instr = &plan->instrs[index];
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
            BufferUse *use = &plan->uses[place->buffer];
            size_t end = place->offset + format_bytes(place->format, instr->count);
            if (end > use->bytes) use->bytes = end;
            use->written |= written;
        } else if (!written) {
            plan->instrs[place->offset].readers++;
        }
    }
    return places;
}

/* Returns whether a temporary's writer comes before its reader, and fills all that is read. */
static int may_read(const Plan *plan, const Instruction *instr, const Place *place) {
    const Instruction *writer = &plan->instrs[place->offset];
    int ordered = 0;
    for (int i = 0; i < instr->nafter; i++) ordered |= (size_t)instr->after[i] == place->offset;
    if (!ordered || !writer->ntargets || writer->targets->buffer != TEMPORARY) return 0;
    size_t last = instr->count ? (instr->count - 1) / instr->segment : 0;
    size_t steps[] = {0, last ? last - 1 : 0, last};
    for (int i = 0; i < 3; i++)
        if (format_bytes(place->format, instr_elements(instr, steps[i])) >
            format_bytes(writer->targets->format, instr_elements(writer, steps[i])))
            return 0;
    return 1;
}

static void take_instr(Reader *reader, Plan *plan, int index) {
    Instruction *instr = &plan->instrs[index];
    instr->kind = take(reader, INSTR_SEND, INSTR_REDUCE);
    instr->count = take(reader, 0, INT64_MAX / 64);
    instr->segment = take(reader, 1, UINT32_MAX / 16);
    instr->gated = take(reader, 0, 1);
    int wired = instr->kind != INSTR_REDUCE;
    instr->slot = take(reader, wired ? 0 : -1, MAX_SLOTS - 1);
    instr->tag = take(reader, wired ? 0 : -1, INT_MAX);
    instr->op = take(reader, 0, OP_COUNT - 1);
    instr->accumulator = take(reader, 0, FORMAT_COUNT - 1);
    instr->divisor = take(reader, 0, INT_MAX); /* Zero stands for the call's divisor. */
    instr->scratch_offset = take(reader, 0, INT64_MAX);
    instr->nsources = take_count(reader);
    instr->sources = take_places(reader, plan, index, instr->nsources, 0);
    instr->ntargets = take_count(reader);
    instr->targets = take_places(reader, plan, index, instr->ntargets, 1);
    instr->nafter = take_count(reader);
    instr->after = allocate(reader, instr->nafter, sizeof(int));
    for (int i = 0; i < instr->nafter && !reader->bad; i++) {
        instr->after[i] = take(reader, 0, index - 1);
        plan->instrs[instr->after[i]].nnext++;
    }
    if (reader->bad) return;
    if ((instr->nsources == 0) != (instr->kind == INSTR_RECV)) reader->bad = 1;
    if ((instr->ntargets == 0) != (instr->kind == INSTR_SEND)) reader->bad = 1;
    if (instr->kind == INSTR_RECV && instr->nafter) reader->bad = 1;
    for (int i = 0; !wired && i < instr->nsources; i++)
        if (!reduce_supports(instr->op, instr->accumulator, instr->sources[i].format))
            reader->bad = 1;
    for (const Place *place = instr->sources; place < instr->sources + instr->nsources; place++)
        if (place->buffer == TEMPORARY && !may_read(plan, instr, place)) reader->bad = 1;
    if (instr->kind == INSTR_SEND && !reader->bad)
        instr->gated |=
            format_bytes(instr->sources->format, instr_elements(instr, 0)) > MAX_EARLY_BYTES;
}

static void find_successors(Reader *reader, Plan *plan) {
    for (int i = 0; i < plan->ninstrs && !reader->bad; i++) {
        Instruction *instr = &plan->instrs[i];
        instr->next = allocate(reader, instr->nnext, sizeof(int));
        instr->nnext = 0;
        for (int k = 0; k < instr->nafter; k++) {
            Instruction *earlier = &plan->instrs[instr->after[k]];
            earlier->next[earlier->nnext++] = i;
        }
    }
}

static void find_partners(Reader *reader, Plan *plan) {
    plan->partners = allocate(reader, plan->ninstrs, sizeof(Partner));
    for (int i = 0; i < plan->ninstrs && !reader->bad; i++) {
        Instruction *instr = &plan->instrs[i];
        if (instr->kind == INSTR_REDUCE) continue;
        instr->partner = plan_find_partner(plan, instr->slot);
        if (instr->partner < 0)
            plan->partners[instr->partner = plan->npartners++].slot = instr->slot;
        if (instr->kind == INSTR_SEND) continue;
        Partner *partner = &plan->partners[instr->partner];
        uint32_t steps = (instr->count + instr->segment - 1) / instr->segment;
        if (steps > partner->steps_from) partner->steps_from = steps;
        int *grown = realloc(partner->receives, (partner->nreceives + 1) * sizeof(int));
        if (grown) partner->receives = grown;
        if (!grown || instr->tag != partner->nreceives) reader->bad = 1;
        else partner->receives[partner->nreceives++] = i;
    }
}

Plan *plan_decode(const int64_t *words, size_t nwords) {
    Reader reader = {words, words + nwords, 0};
    Plan *plan = calloc(1, sizeof *plan);
    if (!plan) return NULL;
    plan->epoch = take(&reader, -1, INT64_MAX);
    plan->group = take(&reader, 0, INT64_MAX);
    plan->digest = take(&reader, 0, INT64_MAX);
    plan->mismatches = take(&reader, 0, 1);
    plan->rounds = take(&reader, 0, MAX_ROUNDS);
    for (int i = 0; i < plan->rounds; i++) plan->vote_to[i] = take(&reader, 0, MAX_SLOTS - 1);
    plan->delegated = take(&reader, 0, 1);
    plan->parallel = take(&reader, 0, 1);
    plan->steps = take(&reader, 0, INT_MAX);
    plan->window = take(&reader, 1, 1 << 16);
    plan->scratch_stride = take(&reader, 0, INT64_MAX >> 16);
    plan->nbuffers = take(&reader, 0, 1 << 20);
    plan->uses = allocate(&reader, plan->nbuffers, sizeof(BufferUse));
    int ninstrs = take_count(&reader);
    plan->instrs = allocate(&reader, ninstrs, sizeof(Instruction));
    while (plan->ninstrs < ninstrs && !reader.bad) take_instr(&reader, plan, plan->ninstrs++);
    find_successors(&reader, plan);
    find_partners(&reader, plan);
    if (!reader.bad && reader.at == reader.end) return plan;
    plan_free(plan);
    return NULL;
}

void plan_free(Plan *plan) {
    for (int i = 0; i < plan->ninstrs; i++) {
        Instruction *instr = &plan->instrs[i];
        free(instr->sources);
        free(instr->targets);
        free(instr->after);
        free(instr->next);
    }
    for (int i = 0; i < plan->npartners; i++) free(plan->partners[i].receives);
    free(plan->partners);
    free(plan->instrs);
    free(plan->uses);
    free(plan);
}

Plan *plan_resize(const Plan *plan, size_t made_for, size_t elements, uint64_t digest) {
    if (!elements || elements > made_for) return NULL;
    Plan *sized = malloc(sizeof *plan + plan->ninstrs * sizeof(Instruction) +
                         plan->npartners * sizeof(Partner) + plan->nbuffers * sizeof(BufferUse));
    if (!sized) return NULL;
    *sized = *plan;
    sized->digest = digest;
    sized->steps = 0;
    sized->instrs = (Instruction *)(sized + 1);
    sized->partners = (Partner *)(sized->instrs + plan->ninstrs);
    sized->uses = (BufferUse *)(sized->partners + plan->npartners);
    for (int i = 0; i < plan->npartners; i++) {
        sized->partners[i] = plan->partners[i];
        sized->partners[i].steps_from = 0;
    }
    for (int i = 0; i < plan->nbuffers; i++)
        sized->uses[i] =
            (BufferUse){plan->uses[i].bytes / made_for * elements, plan->uses[i].written};
    size_t flaws = 0;
    for (int i = 0; i < plan->ninstrs; i++) {
        Instruction *instr = &sized->instrs[i];
        *instr = plan->instrs[i];
        flaws |= instr->count % made_for;
        for (int k = 0; k < instr->nsources + instr->ntargets; k++) {
            Place *place =
                k < instr->nsources ? &instr->sources[k] : &instr->targets[k - instr->nsources];
            flaws |= place->buffer == TEMPORARY ? 0 : place->offset;
        }
        instr->count = instr->count / made_for * elements;
        uint32_t steps = (instr->count + instr->segment - 1) / instr->segment;
        if (steps > sized->steps) sized->steps = steps;
        if (instr->kind == INSTR_RECV && steps > sized->partners[instr->partner].steps_from)
            sized->partners[instr->partner].steps_from = steps;
    }
    if (!flaws) return sized;
    free(sized);
    return NULL;
}

int plan_find_partner(const Plan *plan, int slot) {
    for (int i = 0; i < plan->npartners; i++)
        if (plan->partners[i].slot == slot) return i;
    return -1;
}

int plan_find_receive(const Plan *plan, int slot, uint32_t tag) {
    int index = plan_find_partner(plan, slot);
    if (index < 0 || tag >= plan->partners[index].nreceives) return -1;
    return plan->partners[index].receives[tag];
}

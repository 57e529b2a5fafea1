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
    if (reader.end - reader.at == 3) {
        plan->voters = take(&reader, 1, MAX_SLOTS);
        plan->voter = take(&reader, 0, (int64_t)plan->voters - 1);
        plan->balance = take(&reader, 0, INT64_MAX);
    }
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

/* Returns a copy that has no steps yet, with room for `nplaces` places at its end. */
static Plan *copy_of(const Plan *plan, size_t nplaces) {
    Plan *copy = malloc(sizeof *plan + plan->ninstrs * sizeof(Instruction) +
                        plan->npartners * sizeof(Partner) + plan->nbuffers * sizeof(BufferUse) +
                        nplaces * sizeof(Place));
    if (!copy) return NULL;
    *copy = *plan;
    copy->steps = 0;
    copy->instrs = (Instruction *)(copy + 1);
    copy->partners = (Partner *)(copy->instrs + plan->ninstrs);
    copy->uses = (BufferUse *)(copy->partners + plan->npartners);
    for (int i = 0; i < plan->ninstrs; i++) copy->instrs[i] = plan->instrs[i];
    for (int i = 0; i < plan->nbuffers; i++) copy->uses[i] = plan->uses[i];
    for (int i = 0; i < plan->npartners; i++) {
        copy->partners[i] = plan->partners[i];
        copy->partners[i].steps_from = 0;
    }
    return copy;
}

static void set_count(Plan *plan, Instruction *instr, size_t count) {
    instr->count = count;
    uint32_t steps = (count + instr->segment - 1) / instr->segment;
    if (steps > plan->steps) plan->steps = steps;
    if (instr->kind == INSTR_RECV && steps > plan->partners[instr->partner].steps_from)
        plan->partners[instr->partner].steps_from = steps;
}

Plan *plan_resize(const Plan *plan, size_t made_for, size_t elements, uint64_t digest) {
    Plan *sized = elements && elements <= made_for ? copy_of(plan, 0) : NULL;
    if (!sized) return NULL;
    sized->digest = digest;
    for (int i = 0; i < plan->nbuffers; i++)
        sized->uses[i].bytes = plan->uses[i].bytes / made_for * elements;
    size_t flaws = 0;
    for (int i = 0; i < plan->ninstrs; i++) {
        Instruction *instr = &sized->instrs[i];
        flaws |= instr->count % made_for;
        for (int k = 0; k < instr->nsources + instr->ntargets; k++) {
            Place *place =
                k < instr->nsources ? &instr->sources[k] : &instr->targets[k - instr->nsources];
            flaws |= place->buffer == TEMPORARY ? 0 : place->offset;
        }
        set_count(sized, instr, instr->count / made_for * elements);
    }
    if (!flaws) return sized;
    free(sized);
    return NULL;
}

Plan *plan_deal(const Plan *plan, size_t parts, const size_t *starts[2], uint64_t balance) {
    Plan *dealt = plan->nbuffers == 2 ? copy_of(plan, 2 * plan->ninstrs) : NULL;
    if (!dealt) return NULL;
    dealt->balance = balance;
    Place *places = (Place *)(dealt->uses + 2);
    int fits = 1;
    for (int i = 0; i < 2; i++) dealt->uses[i].bytes = starts[i][parts];
    for (int i = 0; fits && i < plan->ninstrs; i++) {
        Instruction *instr = &dealt->instrs[i];
        /* A source lies in the first buffer, and a target in the second. */
        Place **sides[] = {&instr->sources, &instr->targets};
        size_t count = SIZE_MAX;
        for (int side = 0; fits && side < 2; side++) {
            int nplaces = side ? instr->ntargets : instr->nsources;
            if (!nplaces) continue;
            Place *place = places++;
            *place = **sides[side];
            size_t part = instr->count ? place->offset / instr->count : parts;
            if (!(fits = nplaces == 1 && place->buffer == side && part < parts)) break;
            place->offset = starts[side][part];
            size_t bytes = starts[side][part + 1] - place->offset;
            fits = format_bytes(place->format, 1) == 1 && (count == SIZE_MAX || count == bytes);
            count = bytes;
            *sides[side] = place;
        }
        if (fits) set_count(dealt, instr, count);
    }
    if (fits) return dealt;
    free(dealt);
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

/* Notes ride in a call's votes, so that each node has every rank's once it has heard them all.
 *
 * A vote carries all the records that its sender has. A record is a NoteHead, and then the note. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "reduce_mode.h"

Notes *notes_new(uint32_t ranks) {
    Notes *notes = calloc(1, sizeof *notes + ranks * sizeof *notes->starts);
    if (notes) notes->missing = notes->ranks = ranks;
    return notes;
}

void notes_free(Notes *notes) {
    if (notes) free(notes->records);
    free(notes);
}

char *notes_add(Notes *notes, uint32_t rank, uint32_t length) {
    NoteHead head = {rank, length};
    size_t bytes = notes->bytes + sizeof head + length;
    if (bytes > notes->room) {
        char *grown = realloc(notes->records, 2 * bytes + 64);
        if (!grown) return NULL;
        notes->records = grown;
        notes->room = 2 * bytes + 64;
    }
    memcpy(notes->records + notes->bytes, &head, sizeof head);
    notes->starts[rank] = notes->bytes + sizeof head;
    notes->bytes = bytes;
    notes->missing--;
    return notes->records + notes->starts[rank];
}

const char *notes_get(const Notes *notes, uint32_t rank, size_t *length) {
    NoteHead head;
    const char *note = notes->records + notes->starts[rank];
    memcpy(&head, note - sizeof head, sizeof head);
    *length = head.length;
    return note;
}

int notes_merge(Notes *notes, const char *records, size_t bytes) {
    for (NoteHead head; bytes; records += head.length, bytes -= head.length) {
        if (bytes < sizeof head) return MISMATCHED;
        memcpy(&head, records, sizeof head);
        records += sizeof head;
        bytes -= sizeof head;
        if (head.rank >= notes->ranks || head.length > bytes) return MISMATCHED;
        if (notes->starts[head.rank]) continue;
        if (notes->bytes + sizeof head + head.length > MAX_EARLY_BYTES) return MISMATCHED;
        char *note = notes_add(notes, head.rank, head.length);
        if (!note) return NO_MEMORY;
        memcpy(note, records, head.length);
    }
    return RUNNING;
}

/* Returns whether the exclusive or of all the notes, which are numbers, is 0. */
int notes_cancel(const Notes *notes) {
    uint64_t total = 0, number;
    for (uint32_t rank = 0; rank < notes->ranks; rank++) {
        size_t length;
        const char *note = notes_get(notes, rank, &length);
        if (length != sizeof number) return 0;
        memcpy(&number, note, sizeof number);
        total ^= number;
    }
    return !total;
}

/* Returns the correctly rounded sum, as math.fsum does, by Shewchuk's expansions. Each term adds
 * at most one part, so the parts take the places of the terms that have been read. */
static double exact_sum(double *terms, uint32_t count) {
    double *parts = terms;
    int used = 0;
    for (uint32_t i = 0; i < count; i++) {
        double sum = terms[i];
        int kept = 0;
        for (int k = 0; k < used; k++) {
            double total = sum + parts[k], share = total - sum;
            double error = (sum - (total - share)) + (parts[k] - share);
            if (error != 0) parts[kept++] = error;
            sum = total;
        }
        parts[kept] = sum;
        used = kept + 1;
    }
    double sum = parts[--used], error = 0;
    while (used && error == 0) {
        double total = sum + parts[--used];
        error = parts[used] - (total - sum);
        sum = total;
    }
    /* An error of exactly half a unit was a tie only if nothing lies below it. */
    int leans = used && error != 0 && (error < 0) == (parts[used - 1] < 0);
    return leans && sum + 2 * error - sum == 2 * error ? sum + 2 * error : sum;
}

static void scale(const Notes *notes, double *weights, int exponent) {
    for (uint32_t rank = 0; rank < notes->ranks; rank++) {
        size_t length;
        const char *note = notes_get(notes, rank, &length);
        double weight = 0;
        memcpy(&weight, note, smaller(length, sizeof weight));
        weights[rank] = ldexp(weight, -exponent);
    }
}

/* This is not inlined, so that no arithmetic can move across the change of mode. */
__attribute__((noinline)) static double weigh(const Notes *notes, double *weights) {
    double largest = 0;
    int exponent, more;
    scale(notes, weights, 0);
    for (uint32_t rank = 0; rank < notes->ranks; rank++) largest = fmax(largest, weights[rank]);
    frexp(largest, &exponent);
    scale(notes, weights, exponent);
    frexp(exact_sum(weights, notes->ranks), &more);
    scale(notes, weights, exponent + more);
    double sum = exact_sum(weights, notes->ranks);
    scale(notes, weights, exponent + more);
    return sum ? sum : 1;
}

double notes_weigh(const Notes *notes, double *weights) {
    Mode mode = enter_default_mode();
    volatile double divisor = weigh(notes, weights);
    restore_mode(mode);
    return divisor;
}

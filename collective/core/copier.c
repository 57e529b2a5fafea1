#include "copier.h"

#include <stdint.h>
#include <string.h>
#include <time.h>

#define LEAST_TIMED_BYTES ((size_t)16 << 10)
#define TRIAL_EVERY 31 /* odd, so that the trials meet each of two alternating kinds of source */
/* Streaming also sends the reader to memory, which the writer's clock does not show. */
#define STREAMING_HANDICAP 1.15

double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#ifdef __SSE2__
#include <emmintrin.h>

static void stream(char *to, const char *from, size_t bytes) {
    size_t done = -(uintptr_t)to % 64;
    memcpy(to, from, done);
    for (; done + 64 <= bytes; done += 64) {
        __m128i line[4];
        memcpy(line, from + done, sizeof line);
        for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)(to + done) + i, line[i]);
    }
    memcpy(to + done, from + done, bytes - done);
    _mm_sfence();
}

void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    if (bytes < LEAST_TIMED_BYTES) {
        memcpy(to, from, bytes);
        return;
    }
    double *costs = copier->seconds_per_byte;
    int streaming = costs[1] * STREAMING_HANDICAP < costs[0];
    if (++copier->copies % TRIAL_EVERY == 0) streaming = !streaming;
    double start = monotonic();
    if (streaming) stream(to, from, bytes);
    else memcpy(to, from, bytes);
    double cost = (monotonic() - start) / bytes, known = costs[streaming];
    /* A page fault or a pre-emption only ever adds time, so good news counts for more. */
    if (known == 0) costs[streaming] = cost;
    else if (cost < known) costs[streaming] += (cost - known) / 2;
    else costs[streaming] += ((cost < 2 * known ? cost : 2 * known) - known) / 4;
}
#else
void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    (void)copier;
    memcpy(to, from, bytes);
}
#endif

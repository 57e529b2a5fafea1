#include "copier.h"

#include <stdint.h>
#include <string.h>
#include <time.h>

#define LEAST_TIMED_BYTES ((size_t)32 << 10)
/* A span goes once round a ring. */
#define SPAN_BYTES ((size_t)1 << 20)
#define TRIAL_EVERY_SECONDS 0.05

double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Defines a copy that writes whole cache lines of the target with the given store. */
#define COPY_LINES(name, store)                                                                    \
    __attribute__((target("avx"))) static void name(char *to, const char *from, size_t bytes) {    \
        size_t done = -(uintptr_t)to % 64;                                                         \
        memcpy(to, from, done);                                                                    \
        for (; done + 128 <= bytes; done += 128) {                                                 \
            __m256i held[4];                                                                       \
            for (int i = 0; i < 4; i++)                                                            \
                held[i] = _mm256_loadu_si256((const __m256i *)(from + done) + i);                  \
            for (int i = 0; i < 4; i++) store((__m256i *)(to + done) + i, held[i]);                \
        }                                                                                          \
        memcpy(to + done, from + done, bytes - done);                                              \
    }
COPY_LINES(store_lines, _mm256_store_si256)
COPY_LINES(stream_lines, _mm256_stream_si256)

void copy_bytes(char *to, const char *from, size_t bytes) {
    if (bytes >= 1024 && __builtin_cpu_supports("avx")) store_lines(to, from, bytes);
    else memcpy(to, from, bytes);
}

/* The first span after a change is not timed: it meets the cache as the other way left it. */
static void end_span(Copier *copier, double now) {
    double *costs = copier->seconds_per_byte;
    int was = copier->streaming;
    if (copier->warm) {
        costs[was] = copier->best;
        copier->streaming = costs[1] * copier->handicap < costs[0];
        if (now >= copier->next_trial) {
            copier->streaming = !was;
            copier->next_trial = now + TRIAL_EVERY_SECONDS;
        }
    }
    copier->warm = copier->streaming == was;
    copier->bytes = 0;
}

void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    if (bytes < LEAST_TIMED_BYTES || !__builtin_cpu_supports("avx"))
        return copy_bytes(to, from, bytes);
    double start = monotonic();
    (copier->streaming ? stream_lines : store_lines)(to, from, bytes);
    if (copier->streaming) _mm_sfence();
    /* A page fault or a pre-emption only ever adds time, so the best copy speaks for its span. */
    double now = monotonic(), cost = (now - start) / bytes;
    if (!copier->bytes || cost < copier->best) copier->best = cost;
    if ((copier->bytes += bytes) >= SPAN_BYTES) end_span(copier, now);
}
#else
void copy_bytes(char *to, const char *from, size_t bytes) { memcpy(to, from, bytes); }

void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    (void)copier;
    memcpy(to, from, bytes);
}
#endif

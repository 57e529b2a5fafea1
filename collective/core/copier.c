#include "copier.h"

#include <stdint.h>
#include <string.h>
#include <time.h>

#define LEAST_TIMED_BYTES ((size_t)32 << 10)
#define TRIAL_EVERY 31 /* odd, so that the trials meet each of two alternating kinds of source */
/* Streaming also sends the reader to memory, which the writer's clock does not show. */
#define STREAMING_HANDICAP 1.15

double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Whole cache lines of the target, by one of these stores. */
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

void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    if (bytes < LEAST_TIMED_BYTES || !__builtin_cpu_supports("avx"))
        return copy_bytes(to, from, bytes);
    double *costs = copier->seconds_per_byte;
    int streaming = costs[1] * STREAMING_HANDICAP < costs[0];
    if (++copier->copies % TRIAL_EVERY == 0) streaming = !streaming;
    double start = monotonic();
    (streaming ? stream_lines : store_lines)(to, from, bytes);
    if (streaming) _mm_sfence();
    double cost = (monotonic() - start) / bytes, known = costs[streaming];
    /* A page fault or a pre-emption only ever adds time, so good news counts for more. */
    if (known == 0) costs[streaming] = cost;
    else if (cost < known) costs[streaming] += (cost - known) / 2;
    else costs[streaming] += ((cost < 2 * known ? cost : 2 * known) - known) / 4;
}
#else
void copy_bytes(char *to, const char *from, size_t bytes) { memcpy(to, from, bytes); }

void copier_copy(Copier *copier, char *to, const char *from, size_t bytes) {
    (void)copier;
    memcpy(to, from, bytes);
}
#endif

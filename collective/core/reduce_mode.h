/* The kernels need subnormals, rounding to nearest and no traps. Some libraries turn on
 * flush-to-zero for the whole thread, so a reduction sets the default mode and then restores it. */
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>

typedef unsigned Mode;
enum { MXCSR_DEFAULT = 0x1f80, MXCSR_FLAGS = 0x3f };

static inline Mode enter_default_mode(void) {
    Mode mode = _mm_getcsr();
    if ((mode & ~MXCSR_FLAGS) != MXCSR_DEFAULT) _mm_setcsr(MXCSR_DEFAULT);
    return mode;
}

static inline void restore_mode(Mode mode) {
    if ((mode & ~MXCSR_FLAGS) != MXCSR_DEFAULT) _mm_setcsr(mode);
}

#elif defined(__aarch64__)

typedef unsigned long Mode;

static inline Mode enter_default_mode(void) {
    Mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode) __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return mode;
}

static inline void restore_mode(Mode mode) {
    if (mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#include <fenv.h>

typedef fenv_t Mode;

static inline Mode enter_default_mode(void) {
    Mode mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    return mode;
}

static inline void restore_mode(Mode mode) { fesetenv(&mode); }

#endif

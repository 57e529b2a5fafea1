/* These kernels run on any CPU. They use SSE2 on x86-64, and NEON on aarch64. */
#define KERNELS reduce_baseline
#define LANES 4
#define TARGET
#include "reduce_loops.h"

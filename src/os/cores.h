#ifndef TY_OS_CORES_H
#define TY_OS_CORES_H

#include <unistd.h>

/* Of the host, and not of this thread, which a launcher may have pinned to one. */
static inline long ty_cores(void)
{
    return sysconf(_SC_NPROCESSORS_ONLN);
}

/* Between the polls of a thread that keeps its core. */
static inline void ty_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif

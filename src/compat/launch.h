/* Launching the kernels of kernels.cu. */
#ifndef TY_COMPAT_LAUNCH_H
#define TY_COMPAT_LAUNCH_H

#include "protocol/base.h"

typedef struct ty_compat_launch {
    const char *kernel; /* a constant */
    uint32_t threads;   /* of the grid, at least; blocks are as large as the kernel allows */
    uint32_t shared_bytes;
    void *zeroed; /* optional: as large as the shared memory, and cleared for several blocks */
    const void *argument;
} ty_compat_launch;

ty_status ty_compat_run(int32_t gpu, const ty_compat_launch *launch, void *stream);

#endif

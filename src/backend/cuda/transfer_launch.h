/* The argument of every transfer's kernel. They have a module of their own. */
#ifndef TY_BACKEND_CUDA_TRANSFER_LAUNCH_H
#define TY_BACKEND_CUDA_TRANSFER_LAUNCH_H

#include "backend/cuda/launch.h"
#include "protocol/transfer.h"

#define TY_TILE_BYTES 2048U /* that a warp adds up at once */

typedef struct ty_chore {
    ty_task task; /* with the job's round */
    ty_transfer transfer;
    uint32_t grain;  /* what a warp takes on at once: bytes, or in a lookup rows */
    int32_t helpers; /* warps that ask one far rank for rows, a power of two */
} ty_chore;

static_assert(sizeof(ty_chore) <= 4096, "a kernel's argument has no more");

/* In the order of ty_transfer_step. */
#define TY_TRANSFER_KERNELS(X)                                                                     \
    X(tokenyard_open, ty_chore)                                                                    \
    X(tokenyard_sum, ty_chore)                                                                     \
    X(tokenyard_spread, ty_chore)                                                                  \
    X(tokenyard_meet, ty_chore)                                                                    \
    X(tokenyard_pull, ty_chore)                                                                    \
    X(tokenyard_push, ty_chore)                                                                    \
    X(tokenyard_add, ty_chore)                                                                     \
    X(tokenyard_close, ty_chore)                                                                   \
    X(tokenyard_expect, ty_chore)                                                                  \
    X(tokenyard_pass, ty_chore)                                                                    \
    X(tokenyard_lookup, ty_chore)

#endif

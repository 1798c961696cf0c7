/* The argument of every transfer's kernel. They have a module of their own. */
#ifndef TY_BACKEND_CUDA_TRANSFER_LAUNCH_H
#define TY_BACKEND_CUDA_TRANSFER_LAUNCH_H

#include "backend/cuda/launch.h"
#include "protocol/transfer.h"

#define TY_TILE_BYTES 2048U /* that a warp adds up at once */

typedef struct ty_transfer_args {
    ty_task task; /* with the job's round */
    ty_transfer transfer;
    uint32_t grain;  /* what a warp takes on at once: bytes, or in a lookup rows */
    int32_t helpers; /* warps that ask one remote rank for rows, a power of two */
} ty_transfer_args;

static_assert(sizeof(ty_transfer_args) <= 4096, "a kernel's argument has no more");

/* In the order of ty_transfer_step. */
#define TY_TRANSFER_KERNELS(X)                                                                     \
    X(tokenyard_open, ty_transfer_args)                                                            \
    X(tokenyard_sum, ty_transfer_args)                                                             \
    X(tokenyard_spread, ty_transfer_args)                                                          \
    X(tokenyard_sync, ty_transfer_args)                                                            \
    X(tokenyard_pull, ty_transfer_args)                                                            \
    X(tokenyard_push, ty_transfer_args)                                                            \
    X(tokenyard_add, ty_transfer_args)                                                             \
    X(tokenyard_close, ty_transfer_args)                                                           \
    X(tokenyard_expect, ty_transfer_args)                                                          \
    X(tokenyard_pass, ty_transfer_args)                                                            \
    X(tokenyard_lookup, ty_transfer_args)

#endif

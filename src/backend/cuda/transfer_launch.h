/* The argument of every transfer's kernel. They have a module of their own. */
#ifndef TY_BACKEND_CUDA_TRANSFER_LAUNCH_H
#define TY_BACKEND_CUDA_TRANSFER_LAUNCH_H

#include "backend/cuda/launch.h"
#include "protocol/transfer.h"

#define TY_TILE_BYTES 2048U /* that a warp adds up at once */

typedef struct ty_transfer_args {
    ty_launch launch;
    ty_transfer_job job;
} ty_transfer_args;

static_assert(sizeof(ty_transfer_args) <= 4096, "a kernel's argument has no more");

/* In the order of ty_transfer_step. */
#define TY_TRANSFER_KERNELS(X)                                                                     \
    X(tokenyard_open, open_step)                                                                   \
    X(tokenyard_sum, sum_step)                                                                     \
    X(tokenyard_spread, spread_step)                                                               \
    X(tokenyard_sync, sync_step)                                                                   \
    X(tokenyard_pull, pull_step)                                                                   \
    X(tokenyard_push, push_step)                                                                   \
    X(tokenyard_add, add_step)                                                                     \
    X(tokenyard_close, close_step)                                                                 \
    X(tokenyard_expect, expect_step)                                                               \
    X(tokenyard_pass, pass_step)                                                                   \
    X(tokenyard_lookup, lookup_step)

#endif

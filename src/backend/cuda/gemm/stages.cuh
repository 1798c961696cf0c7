/* A block's shared memory: a ring of stages, each with 128 bytes of a tile's depth. One warp, the
 * loader, fills them. Two warpgroups, the multipliers, empty them, and take 64 rows each. The
 * blocks of a cluster write to each other's stages, so they go round the ring together. */
#ifndef TY_BACKEND_CUDA_GEMM_STAGES_CUH
#define TY_BACKEND_CUDA_GEMM_STAGES_CUH

#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/warp.cuh"
#include "backend/cuda/gemm.h"

#define STAGES 4
#define MULTIPLIER_WARPS 8
#define WARP_ROWS (TY_TILE_ROWS / MULTIPLIER_WARPS)
#define MULTIPLIER_REGISTERS 224 /* with the other warpgroup, all that the block was given */
#define OTHER_REGISTERS 56
#define BOX (TY_BOX_ROWS * TY_BOX_BYTES)

/* What the loader hands to the multipliers. */
typedef struct assignment {
    ty_tile tile;
    int32_t gemm;      /* which of the launch's */
    int32_t array_row; /* where its rows are in that one's array */
} assignment;

typedef struct gemm_memory {
    uint8_t rows[STAGES][2][BOX];
    uint8_t weights[STAGES][2][2 * BOX];
    /* Half a tile of results in BF16. Row r is at [r % 8], where the padding shifts its banks. */
    uint8_t results[8][TY_TILE_ROWS / 8 * TY_HALF * 2 + 16];
    float row_scales[STAGES][TY_TILE_ROWS];
    float weight_scales[STAGES][2];
    assignment assignments[STAGES]; /* in a tile's first stage */
    uint64_t full[STAGES], empty[STAGES];
    /* Fused: 1 + the tickets that the cluster's first block has drawn. It cannot get more than the
     * stages ahead of the second. */
    uint32_t tickets[2 * STAGES];
    uint32_t stalled;
} gemm_memory;

static_assert(sizeof(gemm_memory) <= TY_GEMM_SHARED_BYTES, "a block's memory must fit an SM");

/* A warp's place in the ring. */
typedef struct ring {
    gemm_memory *memory; /* aligned to 1,024 */
    uint32_t turn;       /* the stages that it has been through */
} ring;

/* A stage with this tile follows the last. */
#define NO_MORE_ROWS (-1)

DEVICE uint32_t stage_of(const ring *r)
{
    return r->turn % STAGES;
}

DEVICE int32_t stages_of_tile(const ty_gemm *g)
{
    return (int32_t)ty_div_up((uint32_t)ty_gemm_row_bytes(g), TY_BOX_BYTES);
}

/* By the whole cluster. In FP8, each of the loader's threads also arrives for its scales. */
DEVICE ring open_ring(ty_operands kind, const ty_gemm_launch *l)
{
    gemm_memory *m = (gemm_memory *)shared_memory();
    if (threadIdx.x == WARP) {
        prefetch_tensor_map(&l->gemms[0].rows);
        prefetch_tensor_map(&l->gemms[0].few_rows);
        prefetch_tensor_map(&l->gemms[0].weights);
    }
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            barrier_init_for(&m->full[stage], kind == TY_FP8_OPERANDS ? 1 + WARP : 1);
            barrier_init_for(&m->empty[stage], MULTIPLIER_WARPS * cluster_blocks());
        }
        for (int i = 0; i < 2 * STAGES; i++)
            m->tickets[i] = 0;
        m->stalled = 0;
        fence_barrier_inits();
    }
    sync_cluster();
    await_previous_kernel();
    if (l->has_gpu)
        launch_dependents();
    for (int32_t e = 8 * (int32_t)threadIdx.x; e <= l->gemms[0].gemm.experts;
         e += 8 * TY_GEMM_THREADS)
        prefetch_l2(l->gemms[0].gemm.offsets + e);
    return {m, 0};
}

/* Likewise. A stall fails the group, so that the combine which follows sends nothing. */
DEVICE void close_ring(const ty_gemm_launch *l, ring r)
{
    sync_cluster(); /* the other block may still be releasing this one's stages */
    if (threadIdx.x == 0 && r.memory->stalled) {
        l->state->failed = 1;
        store_relaxed_system(&l->report->abort, TY_ABORT_STALLED);
    }
}

/* No wait depends on anything but blocks that are running, so only a defect can exhaust one. That
 * takes half a minute or more, and the block then waits for nothing else. Polls are counted, since
 * a clock runs on while the GPU serves another process. */
#define LONG_PAUSE_NS 256
#define MOST_POLLS (1 << 27)

DEVICE bool has_stalled(const gemm_memory *m)
{
    return __any_sync(ALL, m->stalled);
}

DEVICE void await_phase(gemm_memory *m, uint64_t *barrier, uint32_t parity)
{
    enum { EAGER_POLLS = 64 };
    if (!RARELY(!barrier_has_ended(barrier, parity)) || m->stalled)
        return;
#pragma unroll 1
    for (uint32_t polls = 0; polls < EAGER_POLLS; polls++)
        if (barrier_has_ended(barrier, parity))
            return;
#pragma unroll 1
    for (uint32_t polls = 0; polls < MOST_POLLS; polls++) {
        if (barrier_peek(barrier, parity))
            return;
        pause_ns(LONG_PAUSE_NS);
    }
    m->stalled = 1;
}

/* Acquires the loader's writes: its arrival releases the tile, and the copies count themselves. */
DEVICE void await_full(const ring *r)
{
    await_phase(r->memory, &r->memory->full[stage_of(r)], r->turn / STAGES % 2);
}

/* The same if it is true, without waiting. */
DEVICE bool peek_full(const ring *r)
{
    return barrier_peek(&r->memory->full[stage_of(r)], r->turn / STAGES % 2);
}

/* The counterpart of release_stage. On the first lap it does not wait. */
DEVICE void await_empty(const ring *r)
{
    await_phase(r->memory, &r->memory->empty[stage_of(r)], ~(r->turn / STAGES) % 2);
}

/* By each multiplier warp, once it and its wgmmas have read the stage of that turn. */
DEVICE void release_stage(const ring *r, uint32_t turn)
{
    __syncwarp();
    if ((uint32_t)warp_lane() < cluster_blocks())
        barrier_arrive_in((uint32_t)warp_lane(), &r->memory->empty[turn % STAGES]);
}

#endif

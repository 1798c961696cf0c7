/* Shapes the grid of each transfer's kernel. No choice here changes a result. */
#include "backend/cuda/transfer_launch.h"

#include "backend/cuda/host/gpu.h"

/* Remote pipes' signals lie in the host's memory, where few warps can poll without queueing. This
 * many blocks keep a NIC busy. */
#define REMOTE_BLOCKS 8

#define COPY_GRAIN 8192U   /* if a stage is tiny; otherwise a stage */
#define LOOKUP_GRAIN 8192U /* the bytes of the rows that a warp takes on at once */

typedef struct shape {
    int32_t blocks, warps;
    uint32_t stage_bytes; /* of shared memory for each warp */
} shape;

static int32_t blocks_for(uint64_t pieces, int32_t budget)
{
    return (int32_t)TY_MAX(1, TY_MIN(pieces, (uint64_t)budget));
}

static uint64_t bytes_of(const ty_extent *extents, int32_t count)
{
    uint64_t bytes = 0;
    for (int32_t i = 0; i < count; i++)
        bytes += extents[i].bytes;
    return bytes;
}

static uint32_t copy_grain(const ty_launch *launch)
{
    uint32_t stage = launch->stage_bytes;
    return stage >= 1024 ? stage / 1024 * 1024 : COPY_GRAIN;
}

static int32_t shape_lookup(const ty_gpu *gpu, ty_transfer_args *args, int32_t budget)
{
    const ty_lookup_job *job = &args->job.transfer.lookup;
    uint32_t fair = ty_div_up(job->count, (uint32_t)(budget * gpu->warps));
    args->launch.grain = TY_MAX(1, TY_MIN(TY_MIN(32, fair), LOOKUP_GRAIN / job->row_bytes));
    int32_t blocks = ty_route(&args->job.round.ctx)
                         ? budget
                         : blocks_for(ty_div_up(job->count, args->launch.grain), budget);
    int32_t most = TY_MIN(TY_GPU_ASKS / args->job.round.ctx.map.ranks, blocks * gpu->warps);
    for (args->launch.helpers = 1; 2 * args->launch.helpers <= most;)
        args->launch.helpers *= 2;
    return blocks;
}

static int32_t shape_messages(const ty_transfer_args *args, int32_t budget)
{
    uint64_t bytes =
        TY_MAX(args->job.transfer.messages.out.bytes, args->job.transfer.messages.in.bytes);
    return blocks_for(ty_message_chunks(bytes),
                      args->job.transfer.is_remote ? TY_MIN(budget, REMOTE_BLOCKS) : budget);
}

/* For the steps that move a round's bytes. */
static int32_t shape_round(ty_transfer_step step, ty_transfer_args *args, int32_t budget)
{
    const ty_transfer *transfer = &args->job.transfer;
    bool sums = step == TY_STEP_SUM || step == TY_STEP_ADD;
    args->launch.grain = sums ? TY_TILE_BYTES : copy_grain(&args->launch);
    if (step == TY_STEP_PUSH || step == TY_STEP_ADD)
        return budget;
    if (step != TY_STEP_PULL && ty_route(&args->job.round.ctx)) {
        args->launch.grain = TY_CHUNK_BYTES;
        budget = TY_MIN(budget, REMOTE_BLOCKS);
    }
    uint64_t bytes = bytes_of(transfer->collective.buckets, transfer->collective.count);
    return blocks_for(bytes / args->launch.grain, budget);
}

/* Sums and lookups load into registers, and leave the shared memory to the L1 cache. */
static shape shape_of(const ty_gpu *gpu, ty_transfer_step step, ty_transfer_args *args,
                      CUstream stream)
{
    const ty_round *round = &args->job.round;
    ty_launch *launch = &args->launch;
    int32_t budget = ty_gpu_budget(gpu, round, stream);
    bool copies = step == TY_STEP_SPREAD || step == TY_STEP_PULL || step == TY_STEP_PUSH ||
                  step == TY_STEP_PASS;
    launch->bulk &= copies;
    uint32_t stage = launch->stage_bytes = copies ? launch->stage_bytes : 0;
    switch (step) {
    case TY_STEP_OPEN: return (shape){1, TY_MIN(round->ctx.map.ranks, gpu->warps), 0};
    case TY_STEP_SYNC:
    case TY_STEP_EXPECT:
    case TY_STEP_CLOSE: return (shape){1, 1, 0};
    case TY_STEP_PASS: return (shape){shape_messages(args, budget), gpu->warps, stage};
    case TY_STEP_LOOKUP:
        launch->stage_bytes = TY_ASK_ROWS * sizeof(uint32_t);
        return (shape){shape_lookup(gpu, args, budget), gpu->warps,
                       ty_route(&round->ctx) ? launch->stage_bytes : 0};
    default: return (shape){shape_round(step, args, budget), gpu->warps, stage};
    }
}

ty_status ty_gpu_launch_transfer(ty_gpu *gpu, ty_transfer_step step, const ty_transfer_job *job,
                                 CUstream stream)
{
    if (step == TY_STEP_COPY)
        return TY_CU(gpu,
                     cuMemcpyAsync((CUdeviceptr)job->transfer.copy.to,
                                   (CUdeviceptr)job->transfer.copy.from, job->transfer.copy.bytes,
                                   stream),
                     "copying a shard");
    ty_transfer_args args = {gpu->launch, *job};
    args.job.round.ctx.polls = gpu->polls;
    shape s = shape_of(gpu, step, &args, stream);
    /* These grids can follow a kernel of the caller's, and must hold no SM while that one waits. */
    bool may_lead = step == TY_STEP_PASS || step == TY_STEP_LOOKUP;
    ty_grid grid = {s.blocks, s.warps, gpu->launch.at.stages + (uint32_t)s.warps * s.stage_bytes,
                    may_lead, false};
    return ty_gpu_start_kernel(gpu, gpu->transfer_kernels[step], grid, &args, stream);
}

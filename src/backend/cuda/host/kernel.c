/* Starts a group's kernels, with the gates that they need. */
#include <string.h>

#include "backend/cuda/host/gpu.h"
#include "backend/cuda/host/green.h"

#define GATED_SHARE 16 /* a grid with more than one in so many of its rank's SMs has a gate */

ty_status ty_gpu_start_kernel(const ty_gpu *gpu, CUfunction kernel, ty_grid grid, void *argument,
                              CUstream stream)
{
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (gpu->starts_early && !grid.follows)
        attributes[count++] = (CUlaunchAttribute)TY_EARLY_START;
    /* A fence waits for all writes in flight within its domain. Ours cross a link, so like NCCL's
     * they get a domain apart from the model's kernels. Domains came with the early start, in
     * sm_90. */
    if (gpu->starts_early && gpu->crosses_link && !grid.acquires_counters)
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
                                .value.memSyncDomain = CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE};
    CUlaunchConfig config = {.gridDimX = (unsigned)grid.blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = (unsigned)grid.warps * 32,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = grid.shared_bytes,
                             .hStream = stream,
                             .attrs = attributes,
                             .numAttrs = count};
    return TY_CU(gpu, cuLaunchKernelEx(&config, kernel, &argument, NULL), "launching a kernel");
}

static size_t job_bytes(int step)
{
    switch (step) {
    case TY_STEP_COMBINE_SEND:
    case TY_STEP_COMBINE_RECEIVE: return sizeof(ty_combine_job);
    case TY_STEP_ACQUIRE: return sizeof(ty_acquire_job);
    case TY_STEP_NOTIFY_CLOSE: return sizeof(ty_rank_context);
    default: return sizeof(ty_dispatch_job);
    }
}

static bool has_small_kernel(const ty_launch *launch)
{
    return launch->sends || launch->simple_receive;
}

static CUfunction kernel_for(const ty_gpu *gpu, int step, const ty_task *task)
{
    bool casts = ty_casts_results(&task->round);
    if (ty_awaits_counters(step, task) || (casts && step == TY_STEP_COMBINE_SEND))
        return gpu->kernels[TY_STEP_COMBINE_SEND_EXTENDED];
    int kind = ty_kind(&task->round);
    bool extended = kind == TY_KIND_DISPATCH && !ty_is_basic(&task->dispatch);
    if (has_small_kernel(&task->launch))
        return gpu->small_kernels[extended ? TY_SMALL_EXTENDED : kind];
    if (extended && step == TY_STEP_DISPATCH_RECEIVE)
        return gpu->kernels[TY_STEP_DISPATCH_RECEIVE_EXTENDED];
    return gpu->kernels[casts ? TY_STEP_COMBINE_RECEIVE_CAST : step];
}

static bool is_worth_a_gate(const ty_gpu *gpu, const ty_task *task, int32_t blocks, CUstream stream)
{
    if (has_small_kernel(&task->launch) || task->ctx.map.ranks == 1 || blocks <= 1)
        return false;
    return blocks > gpu->share / GATED_SHARE || ty_green_sms(stream);
}

/* Whether a gate goes before this grid: see late_ranks.cuh. A counts step waits in one block only.
 */
static bool place_gates(ty_gpu *gpu, int step, ty_task *task, int32_t blocks, CUstream stream,
                        bool more)
{
    ty_launch *launch = &task->launch;
    bool *has_waited = &gpu->has_waited[task->round.lane];
    switch (step) {
    case TY_STEP_DISPATCH_COUNTS: *has_waited = true; return false;
    case TY_STEP_DISPATCH_SEND:
    case TY_STEP_COMBINE_SEND:
        launch->ends_as_gate = more && is_worth_a_gate(gpu, task, task->round.sms, stream);
        launch->follows_gate = is_worth_a_gate(gpu, task, blocks, stream);
        *has_waited = launch->ends_as_gate;
        return launch->follows_gate;
    default: return !*has_waited && is_worth_a_gate(gpu, task, blocks, stream);
    }
}

ty_status ty_gpu_launch(ty_gpu *gpu, int step, const void *job, CUstream stream, bool more)
{
    ty_task task = {.launch = gpu->launch};
    memcpy(&task.ctx, job, job_bytes(step));
    task.ctx.polls = gpu->polls;
    ty_grid lone = {.blocks = 1, .warps = 1};
    if (step == TY_STEP_ACQUIRE || step == TY_STEP_NOTIFY_CLOSE)
        return ty_gpu_start_kernel(gpu, gpu->kernels[step], lone, &task, stream);

    ty_grid grid = {.blocks = ty_gpu_shape(gpu, step, &task, stream),
                    .warps = gpu->warps,
                    .shared_bytes = (uint32_t)gpu->shared_bytes,
                    .acquires_counters = ty_awaits_counters(step, &task)};
    if (grid.acquires_counters)
        grid.warps = ty_gpu_warps_beside_gemm(gpu, &task.round, grid.blocks);
    if (place_gates(gpu, step, &task, grid.blocks, stream, more)) {
        lone.warps = TY_MIN(gpu->warps, (task.ctx.map.ranks + 31) / 32);
        TY_TRY(ty_gpu_start_kernel(gpu, gpu->kernels[TY_STEP_GATE], lone, &task, stream));
    }
    TY_TRY(ty_gpu_start_kernel(gpu, kernel_for(gpu, step, &task), grid, &task, stream));
    if (!task.launch.tiles_scales && !task.launch.blocks_scales)
        return TY_OK;
    return ty_gpu_start_kernel(gpu, gpu->kernels[TY_STEP_TRANSPOSE_SCALES], grid, &task, stream);
}

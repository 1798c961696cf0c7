/* How a kernel that has its block to itself builds its task. Only kernels include this file: device
 * functions find their job and their shared memory through the task. */
#ifndef TY_BACKEND_CUDA_DEVICE_ENTRY_CUH
#define TY_BACKEND_CUDA_DEVICE_ENTRY_CUH

#include "backend/cuda/device/block.cuh"

/* `launch` starts the kernel's argument. Each line of that misses the constant cache once, so the
 * warps take those misses in parallel here. No count of ranks is negative: the test only keeps the
 * compiler from removing the loads. */
DEVICE block_task enter_kernel(const ty_launch *launch, const ty_round *round,
                               const struct ty_transfer *transfer)
{
    enum { LINE_WORDS = 16, LAST_WORD = sizeof(ty_task) / 4 - 1 };
    static_assert(LAST_WORD / LINE_WORDS + 1 < 2 * TY_MAX_WARPS, "a warp loads two lines");
    block_task task = {launch, {round}, transfer, (ty_block *)shared_memory(), false, false, false};
    const int32_t *words = (const int32_t *)launch;
    int32_t first = words[warp() * LINE_WORDS];
    int32_t second = words[min((warp() + TY_MAX_WARPS) * LINE_WORDS, (int32_t)LAST_WORD)];
    if ((map(task)->ranks & first & second) < 0)
        task.block->link_rows = 0;
    return task;
}

#endif

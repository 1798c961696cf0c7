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
    block_task task = {launch, {round}, transfer, (ty_block *)shared_memory(), false, false, false};
    const int32_t *words = (const int32_t *)launch;
    int32_t seen = map(task)->ranks, half = warps() * LINE_WORDS;
#pragma unroll 1
    for (int32_t word = warp() * LINE_WORDS; word <= LAST_WORD; word += 2 * half)
        seen &= words[word] & words[min(word + half, (int32_t)LAST_WORD)];
    if (seen < 0)
        task.block->link_rows = 0;
    return task;
}

#endif

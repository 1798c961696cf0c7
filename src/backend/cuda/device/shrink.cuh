/* How the grid of a small call gives its SMs back when a rank is very late, for that rank may be
 * waiting for a kernel that needs them. Each block votes, and once all have, only block 0 stays. It
 * waits on, and then makes what is left of the call alone, with the general steps.
 *
 * A block votes only from within a wait, which it cannot end before it has taken its vote back. So
 * the grid shrinks only if no block has gone past that wait, and a call that is on time pays
 * nothing.
 */
#ifndef TY_BACKEND_CUDA_DEVICE_SHRINK_CUH
#define TY_BACKEND_CUDA_DEVICE_SHRINK_CUH

#include "backend/cuda/device/wait_stats.cuh"

DEVICE bool has_shrunk(block_task task)
{
    return *(volatile int8_t *)&task.block->shrunk_at >= 0;
}

/* Blocks vote at the same moments, whenever each began to wait. */
DEVICE uint64_t voting_period(block_task task, uint64_t now)
{
    return now >> task.launch->patience_shift;
}

/* By one thread of a block that waits for `what`. The count goes on rising as the blocks leave. */
COLD void vote_to_shrink(block_task task, int32_t what)
{
    uint32_t *count = &task.launch->scratch->votes[what];
    uint64_t since = clock_ns();
    for (uint32_t votes = atomicAdd(count, 1U) + 1; votes < gridDim.x;
         votes = load_relaxed_system(count)) {
        if ((clock_ns() - since) >> CHECK_PERIOD_SHIFT &&
            atomicCAS(count, votes, votes - 1) == votes)
            return;
        pause_ns(POLL_PAUSE_NS);
    }
    *(volatile int8_t *)&task.block->shrunk_at = (int8_t)what;
}

/* By one thread, after a barrier. Block 0 waits for blocks that are past their last wait, since its
 * `done` has to cover the rows that they have sent. */
COLD void part_from_grid(block_task task)
{
    uint32_t *count = &task.launch->scratch->votes[task.block->shrunk_at];
    if (blockIdx.x != 0) {
        count_link_rows(task, ty_kind(task.round), task.block->link_rows);
        add_acq_rel_device(count, 1);
        return;
    }
    while (load_relaxed_system(count) != 2 * gridDim.x - 1)
        pause_ns(POLL_PAUSE_NS);
    fence_device(); /* with the other blocks' add_acq_rel_device */
    store_relaxed_system(count, 0U);
}

/* By the whole block, before the general steps. Returns whether it is to take them. */
DEVICE bool stays_in_grid(block_task *task)
{
    __syncthreads();
    task->alone = has_shrunk(*task);
    if (task->alone && threadIdx.x == 0)
        part_from_grid(*task);
    return !task->alone || blockIdx.x == 0;
}

#endif

/* A pipe's two ends. One warp handles a whole chunk, and takes its chunks in ascending order, so
 * the lowest unfinished one can always move. `index` counts from the pipe's `next`, which the
 * kernel's last block advances. */
#ifndef TY_BACKEND_CUDA_TRANSFER_PIPES_CUH
#define TY_BACKEND_CUDA_TRANSFER_PIPES_CUH

#include "backend/cuda/transfer/common.cuh"

/* One thread's wait, on behalf of its warp. */
DEVICE bool await_for_warp(block_task task, ty_awaited signal)
{
    bool came = warp_lane() != 0 || await(task.ctx, signal);
    __syncwarp();
    fence_tma(task);
    return __all_sync(ALL, came);
}

/* All that the warp has read and written goes before the signal. */
DEVICE void release_for_warp(block_task task, uint64_t *word, uint64_t value)
{
    fence_tma(task);
    __syncwarp();
    if (warp_lane() != 0)
        return;
    fence_system(); /* with the acquire in await_for_warp, or those in net/proxy/pipes.c */
    store_relaxed_system(word, value);
}

/* The slot to write, or NULL if the group has failed. */
DEVICE uint8_t *await_slot(block_task task, int32_t reader, const ty_pipe *pipe, uint64_t index)
{
    uint64_t chunk = pipe->next + index;
    uint32_t slot = ty_slot_of(pipe, chunk);
    ty_awaited room =
        transfer_signal(task, TY_WAIT_TAKEN, reader, &pipe->freed[slot], ty_room_tag(pipe, chunk));
    return chunk < pipe->slots || await_for_warp(task, room) ? ty_slot_at(pipe, slot) : NULL;
}

DEVICE void label_chunk(block_task task, const ty_pipe *pipe, uint64_t index, uint32_t bytes,
                        uint64_t total)
{
    ty_label *label = &pipe->labels[ty_slot_of(pipe, pipe->next + index)];
    if (warp_lane() == 0) {
        label->bytes = bytes;
        label->total = total;
    }
    release_for_warp(task, &label->tag, ty_pipe_tag(pipe->next + index));
}

DEVICE bool put_chunk(block_task task, mover *m, int32_t reader, const ty_pipe *pipe,
                      uint64_t index, const uint8_t *from, uint32_t bytes, uint64_t total)
{
    uint8_t *slot = await_slot(task, reader, pipe, index);
    if (!slot)
        return false;
    copy_bytes(m, slot, from, bytes);
    wait_for_stores(m);
    label_chunk(task, pipe, index, bytes, total);
    return true;
}

DEVICE const ty_label *label_of(const ty_pipe *pipe, uint64_t index)
{
    return &pipe->labels[ty_slot_of(pipe, pipe->next + index)];
}

DEVICE const uint8_t *chunk_in(const ty_pipe *pipe, uint64_t index)
{
    return ty_slot_at(pipe, ty_slot_of(pipe, pipe->next + index));
}

DEVICE ty_awaited label_signal(block_task task, int32_t writer, const ty_pipe *pipe, uint64_t index)
{
    return transfer_signal(task, TY_WAIT_SENT, writer, &label_of(pipe, index)->tag,
                           ty_pipe_tag(pipe->next + index));
}

DEVICE uint64_t *freed_word(const ty_pipe *pipe, uint64_t index)
{
    return &pipe->freed[ty_slot_of(pipe, pipe->next + index)];
}

DEVICE void free_slot(block_task task, const ty_pipe *pipe, uint64_t index)
{
    release_for_warp(task, freed_word(pipe, index), ty_pipe_tag(pipe->next + index));
}

DEVICE bool take_chunk(block_task task, mover *m, int32_t writer, const ty_pipe *pipe,
                       uint64_t index, uint8_t *to, uint32_t bytes)
{
    if (!await_for_warp(task, label_signal(task, writer, pipe, index)))
        return false;
    copy_bytes(m, to, chunk_in(pipe, index), bytes);
    free_slot(task, pipe, index);
    return true;
}

#endif

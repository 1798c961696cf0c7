/* A message is a run of chunks in the pipe to a partner. Each label has its size. */
#ifndef TY_BACKEND_CUDA_TRANSFER_MESSAGES_CUH
#define TY_BACKEND_CUDA_TRANSFER_MESSAGES_CUH

#include "backend/cuda/transfer/pipes.cuh"

/* NULL for no message, or if a recovery has taken the partner away from under a graph. */
DEVICE ty_pipe *message_pipe(block_task task, bool out)
{
    int32_t partner = (out ? task.transfer->messages.out : task.transfer->messages.in).partner;
    if (partner < 0 || links(task)[partner].island < 0)
        return NULL;
    return &(out ? links(task)[partner].out : links(task)[partner].in)[TY_PIPE_MESSAGES];
}

DEVICE bool send_message(block_task task, mover *m, warp_set workers, ty_pipe pipe)
{
    const ty_message_job *out = &task.transfer->messages.out;
    round_robin r = round_robin_of(workers);
    for (uint64_t index; take_piece(&r, ty_message_chunks(out->bytes), &index);)
        if (!put_chunk(task, m, out->partner, &pipe, index, out->data + index * TY_CHUNK_BYTES,
                       ty_piece_bytes(out->bytes, TY_CHUNK_BYTES, index), out->bytes))
            return false;
    return true;
}

/* A warp cannot wait for a chunk until it knows that the message has one for it. So the first reads
 * the size for all, and is the only one to poll the partner's label for as long as that is late. */
DEVICE bool await_size(block_task task, warp_set workers, const ty_pipe *pipe)
{
    ty_link_table *link_table = task.transfer->link_table;
    if (workers.member != 0)
        return await_for_warp(task, transfer_signal(task, TY_WAIT_SENT, own_rank(task),
                                                    &link_table->announced, ty_pipe_tag(0)));
    if (!await_for_warp(task, label_signal(task, task.transfer->messages.in.partner, pipe, 0)))
        return false;
    if (warp_lane() == 0) {
        link_table->incoming = label_of(pipe, 0)->total;
        fence_device(); /* with the acquire in await_for_warp, above */
        store_relaxed_system(&link_table->announced, ty_pipe_tag(0));
    }
    __syncwarp();
    return true;
}

DEVICE bool receive_message(block_task task, mover *m, warp_set workers, ty_pipe pipe)
{
    const ty_message_job *in = &task.transfer->messages.in;
    if (!await_size(task, workers, &pipe))
        return false;
    uint64_t incoming = load_relaxed_system(&task.transfer->link_table->incoming);
    uint64_t kept = incoming == in->bytes ? incoming : 0;
    round_robin r = round_robin_of(workers);
    for (uint64_t index; take_piece(&r, ty_message_chunks(incoming), &index);)
        if (!take_chunk(task, m, in->partner, &pipe, index, in->data + index * TY_CHUNK_BYTES,
                        ty_piece_bytes(kept, TY_CHUNK_BYTES, index)))
            return false;
    return true;
}

/* By one thread of the last block. */
DEVICE void end_messages(block_task task, ty_pipe *out, ty_pipe *in)
{
    const ty_message_job *sent = &task.transfer->messages.out,
                         *wanted = &task.transfer->messages.in;
    uint64_t incoming = load_relaxed_system(&task.transfer->link_table->incoming);
    int32_t missing = !out && sent->partner >= 0 ? sent->partner : !in ? wanted->partner : -1;
    task.transfer->link_table->announced = 0;
    if (out)
        out->next += ty_message_chunks(sent->bytes);
    if (in)
        in->next += ty_message_chunks(incoming);
    if (missing >= 0)
        log_fault(task.ctx, ty_fault_of(TY_FAULT_NO_PARTNER, missing, 0, 0, 0));
    else if (in && incoming != wanted->bytes)
        log_fault(task.ctx, ty_fault_of(TY_FAULT_SIZE, wanted->partner, (int64_t)incoming,
                                        (int64_t)wanted->bytes, 0));
}

#endif

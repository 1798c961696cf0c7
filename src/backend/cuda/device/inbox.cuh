/* Signals from other islands. The proxy leaves them in the inbox, which is the host's memory and
 * slow to poll. So the first thread to miss one in the window claims it, fetches it from the inbox,
 * and republishes it in the window, where all the others wait as they would for a neighbour's. */
#ifndef TY_BACKEND_CUDA_DEVICE_INBOX_CUH
#define TY_BACKEND_CUDA_DEVICE_INBOX_CUH

#include "backend/cuda/device/wait.cuh"

/* The inbox's counterpart of something in this round's lane of the window. */
template <typename T> DEVICE T *in_inbox(block_task task, T *in_window)
{
    uint8_t *lane = ty_inbox_lane_at(map(task), task.ctx->inbox, task.round->lane);
    return (T *)(lane + ((const uint8_t *)in_window - own_lane(task)));
}

/* Whether this thread is to fetch a signal. Claims for two laps of a slot can displace each other,
 * and then several threads fetch the same. That is harmless: a signal is not replaced until all who
 * wait for it have gone on. */
DEVICE bool claim(block_task task, ty_awaited signal)
{
    uint64_t *word = task.launch->claims + (signal.word - (const uint64_t *)own_lane(task));
    uint64_t name = (signal.value * TY_MAX_LANES + (uint64_t)task.round->lane) << 1 | 1;
    return !ty_satisfies(load_relaxed_system(signal.word), signal) && first_to_write(word, name);
}

DEVICE bool await_proxy(block_task task, ty_awaited signal)
{
    signal.word = in_inbox(task, signal.word);
    return await(task.ctx, signal); /* with the release in ty_deliver */
}

DEVICE void republish(ty_awaited signal)
{
    fence_device(); /* with the acquire in await_republished */
    store_relaxed_system((uint64_t *)signal.word, signal.value);
}

/* Only the thread that fetches can tell whether the remote rank is to blame. */
DEVICE bool await_republished(block_task task, ty_awaited signal)
{
    signal.peer = task.ctx->rank;
    return await(task.ctx, signal);
}

/* A wait for many ranks goes through them twice, for neighbours and then for remote ranks. Were it
 * stuck on one of those, it would not find that the relay between them is the one missing. */
DEVICE int32_t wait_passes(block_task task)
{
    return ty_route(task.ctx) ? 2 : 1;
}

DEVICE bool in_pass(block_task task, int32_t pass, int32_t peer)
{
    return ty_is_remote(task.ctx, peer) == (pass == 1);
}

/* Acquires `done`, `ready` or `freed` in this round's lane, from a neighbour or a remote rank. */
DEVICE bool await_peer(block_task task, ty_awaited signal)
{
    if (!ty_is_remote(task.ctx, signal.peer))
        return await(task.ctx, signal);
    if (claim(task, signal) && await_proxy(task, signal)) {
        ty_ready *ready = (ty_ready *)signal.word;
        if (signal.what == TY_WAIT_READY)
            ready->entries = in_inbox(task, ready)->entries;
        republish(signal);
    }
    return await_republished(task, signal);
}

/* The same by a whole warp, for a header and the counts that come with it. */
DEVICE bool await_header(block_task task, ty_awaited signal)
{
    if (!ty_is_remote(task.ctx, signal.peer))
        return await(task.ctx, signal);
    if (__any_sync(ALL, warp_lane() == 0 && claim(task, signal)) &&
        __all_sync(ALL, await_proxy(task, signal))) {
        uint32_t *word = (uint32_t *)signal.word + warp_lane();
        int32_t *sent = ty_counts_at(map(task), own_lane(task), signal.peer);
        uint32_t fetched = *in_inbox(task, word);
        for (int32_t e = warp_lane(); e < map(task)->local_experts; e += WARP)
            sent[e] = in_inbox(task, sent)[e];
        if (word >= (const uint32_t *)(signal.word + 1))
            *word = fetched;
        __syncwarp();
        if (warp_lane() == 0)
            republish(signal);
    }
    return await_republished(task, signal);
}

#endif

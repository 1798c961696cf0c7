#ifndef TY_COMPAT_HISTOGRAM_CUH
#define TY_COMPAT_HISTOGRAM_CUH

#include "backend/cuda/device/ptx.cuh"
#include "compat/histogram.h"

/* A thread for each choice. A block's tokens are its own, so it can clear their rows first. */
DEVICE void count_tokens(const ty_routing_histogram *histogram, int32_t *counts, int32_t first,
                         int32_t tokens)
{
    int32_t me = (int32_t)threadIdx.x, threads = (int32_t)blockDim.x;
    uint8_t *rows = histogram->in_rank + (int64_t)first * histogram->ranks;
    for (int64_t i = me; i < (int64_t)tokens * histogram->ranks; i += threads)
        rows[i] = 0;
    __syncthreads();
    for (int32_t i = me; i < tokens * histogram->top_k; i += threads) {
        ty_histogram_bins vote =
            ty_histogram_bins_of(histogram, first + i / histogram->top_k, i % histogram->top_k);
#pragma unroll
        for (int v = 0; v < 3; v++)
            if (vote.counters[v] >= 0)
                atomicAdd(&counts[vote.counters[v]], 1);
    }
}

/* Each block counts in shared memory, and then adds to the totals, which start as zeros. A lone
 * block overwrites them instead. */
DEVICE void count_batch(const ty_routing_histogram *histogram)
{
    int32_t *counts = (int32_t *)shared_memory(), counters = ty_histogram_counters(histogram);
    int32_t each = (int32_t)ty_div_up((uint32_t)histogram->tokens, gridDim.x);
    int32_t first = min((int32_t)blockIdx.x * each, histogram->tokens);
    for (int32_t i = (int32_t)threadIdx.x; i < counters; i += (int32_t)blockDim.x)
        counts[i] = 0;
    await_previous_kernel();
    count_tokens(histogram, counts, first, min(each, histogram->tokens - first));
    __syncthreads();
    for (int32_t i = (int32_t)threadIdx.x; i < counters; i += (int32_t)blockDim.x)
        if (gridDim.x == 1)
            histogram->counts[i] = counts[i];
        else if (counts[i])
            atomicAdd(&histogram->counts[i], counts[i]);
}

#endif

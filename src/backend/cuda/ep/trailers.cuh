/* The trailers of a combine's rows. Each of a row's threads holds the float of its top-k slot. */
#ifndef TY_BACKEND_CUDA_EP_TRAILERS_CUH
#define TY_BACKEND_CUDA_EP_TRAILERS_CUH

#include "backend/cuda/device/mover.cuh"

/* The sum of the threads' trailers, some of which are NULL, with several loads in flight at once.
 */
DEVICE float sum_trailers(block_task task, const float *trailer)
{
    enum { DEPTH = 8 };
    int32_t slot = min(warp_lane(), task.round->plan.top_k - 1);
    float total = 0.0F;
    for (uint32_t left = __ballot_sync(ALL, trailer != NULL); left;) {
        float held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++, left &= left - 1) {
            const float *from = (float *)pointer_of(max(0, lowest_bit(left)), (uint8_t *)trailer);
            held[i] = left ? from[slot] : 0.0F;
        }
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            total += held[i];
    }
    return total;
}

/* Puts a trailer behind its row, which one of the subwarp's threads `sends` to its `to`, if any
 * does. */
DEVICE void write_trailer(block_task task, subwarp b, float value, bool sends, uint8_t *to)
{
    uint32_t sender = ballot_in(b, sends);
    uint8_t *row = pointer_of(holder_in(b) + max(0, highest_bit(sender)), to);
    if (sender && b.slot < task.round->plan.top_k)
        ty_trailer_of(&task.round->row, row)[b.slot] = value;
}

#endif

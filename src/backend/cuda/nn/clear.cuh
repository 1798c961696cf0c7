/* Zeros where a grouped GEMM has written nothing. The host need not know where that is. */
#ifndef TY_BACKEND_CUDA_NN_CLEAR_CUH
#define TY_BACKEND_CUDA_NN_CLEAR_CUH

#include "backend/cuda/device/warp.cuh"
#include "backend/cuda/nn.h"

/* The whole grid shares each range. `me` is the thread's place in it. */
DEVICE void clear_slices(const ty_clear *c, int64_t me, int64_t first, int64_t end)
{
    int64_t stride = (int64_t)gridDim.x * blockDim.x * 16;
    for (int64_t at = first * c->slice_bytes + me * 16; at < end * c->slice_bytes; at += stride)
        *(uint4 *)(c->slices + at) = make_uint4(0, 0, 0, 0);
}

DEVICE void clear_spare_rows(const ty_clear *c, int64_t me)
{
    clear_slices(c, me, c->offsets[c->experts], c->count);
}

/* Every warp finds the idle experts for itself, 32 at a time. */
DEVICE void clear_idle_experts(const ty_clear *c, int64_t me)
{
    for (int32_t base = 0; base < c->experts; base += WARP) {
        int32_t mine = base + warp_lane();
        bool is_idle = mine < c->experts && c->offsets[mine] == c->offsets[mine + 1];
        for (uint32_t idle = __ballot_sync(ALL, is_idle); idle; idle &= idle - 1) {
            int32_t expert = base + lowest_bit(idle);
            clear_slices(c, me, expert, expert + 1);
        }
    }
}

#endif

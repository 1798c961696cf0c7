/* A warp's sum of any number of terms, which it loads straight into registers. The caller's struct
 * of `terms` has their `count`, and the low bits of their addresses in `misaligned`. Its `term_at`
 * gives one, or NULL to leave it out. */
#ifndef TY_BACKEND_CUDA_TRANSFER_TILES_CUH
#define TY_BACKEND_CUDA_TRANSFER_TILES_CUH

#include "backend/cuda/device/sum.cuh"
#include "backend/cuda/transfer_launch.h"

#define TILE_VECTORS ((int)(TY_TILE_BYTES / VECTOR_BYTES))
#define TILE_TERMS 4 /* whose loads are in flight together */

/* A thread past the end repeats the last vector, and stores nothing. */
DEVICE uint32_t vector_at(uint32_t base, int vector, uint32_t bytes)
{
    return min(base + (uint32_t)(vector * WARP + warp_lane()) * 16, bytes - 16);
}

/* Adds the threads' terms, in their order. */
DEVICE void add_terms(int32_t dtype, totals *tile, const uint8_t *term, uint32_t base,
                      uint32_t bytes)
{
    for (uint32_t left = __ballot_sync(ALL, term != NULL); left;) {
        int32_t count = __popc(left);
        uint4 held[TILE_TERMS][TILE_VECTORS];
#pragma unroll
        for (int i = 0; i < TILE_TERMS; i++, left &= left - 1) {
            const uint8_t *from = pointer_of(lowest_bit(left), term);
#pragma unroll
            for (int v = 0; v < TILE_VECTORS; v++)
                held[i][v] = i < count ? __ldcg((const uint4 *)(from + vector_at(base, v, bytes)))
                                       : make_uint4(0, 0, 0, 0);
        }
#pragma unroll
        for (int i = 0; i < TILE_TERMS; i++)
#pragma unroll
            for (int v = 0; v < TILE_VECTORS; v++)
                if (i < count)
                    add_vector(dtype, &tile[v], 1.0F, held[i][v]);
    }
}

DEVICE uint32_t scale_and_narrow(int32_t dtype, float2 total, float scale)
{
    return narrow(dtype, make_float2(__fmul_rn(total.x, scale), __fmul_rn(total.y, scale)));
}

template <typename terms>
DEVICE void sum_tiles(int32_t dtype, const terms *all, float scale, uint8_t *to, uint32_t bytes)
{
    for (uint32_t base = 0; base < bytes; base += TY_TILE_BYTES) {
        totals tile[TILE_VECTORS] = {};
        for (int32_t first = 0; first < all->count; first += WARP)
            add_terms(dtype, tile, term_at(all, first + warp_lane()), base, bytes);
#pragma unroll
        for (int v = 0; v < TILE_VECTORS; v++) {
            uint32_t at = base + (uint32_t)(v * WARP + warp_lane()) * 16;
            const float2 *words = tile[v].words;
            if (at < bytes)
                *(uint4 *)(to + at) = make_uint4(scale_and_narrow(dtype, words[0], scale),
                                                 scale_and_narrow(dtype, words[1], scale),
                                                 scale_and_narrow(dtype, words[2], scale),
                                                 scale_and_narrow(dtype, words[3], scale));
        }
    }
}

/* For terms that are only aligned to their elements. */
template <typename terms>
DEVICE void sum_singly(int32_t dtype, const terms *all, float scale, uint8_t *to, uint32_t bytes)
{
    uint32_t size = ty_dtype_bytes(dtype);
    for (uint32_t base = 0; base < bytes; base += WARP * size) {
        uint32_t at = base + (uint32_t)warp_lane() * size;
        float2 total = {};
        for (int32_t first = 0; first < all->count; first += WARP) {
            const uint8_t *term = term_at(all, first + warp_lane());
            for (uint32_t left = __ballot_sync(ALL, term != NULL); left; left &= left - 1) {
                const uint8_t *from = pointer_of(lowest_bit(left), term);
                add_word(dtype, &total, 1.0F, at < bytes ? load_element(dtype, from + at) : 0);
            }
        }
        if (at < bytes && dtype == TY_FP32)
            *(uint32_t *)(to + at) = scale_and_narrow(dtype, total, scale);
        else if (at < bytes)
            *(uint16_t *)(to + at) = (uint16_t)scale_and_narrow(dtype, total, scale);
    }
}

/* `to` may be one of the terms. */
template <typename terms>
DEVICE void sum_terms(int32_t dtype, const terms *all, float scale, uint8_t *to, uint32_t bytes)
{
    if ((all->misaligned | (uintptr_t)to | bytes) % 16)
        sum_singly(dtype, all, scale, to, bytes);
    else if (dtype == TY_BF16) /* a constant type for each inlined copy */
        sum_tiles(TY_BF16, all, scale, to, bytes);
    else if (dtype == TY_FP16)
        sum_tiles(TY_FP16, all, scale, to, bytes);
    else
        sum_tiles(TY_FP32, all, scale, to, bytes);
}

#endif

/* A warp's cast of a BF16 row to MXFP8 or NVFP4, in the tiles of cast.cuh. A thread's 16 channels
 * have an NVFP4 scale to themselves, and share an MXFP8 one with the next thread's. */
#ifndef TY_BACKEND_CUDA_EP_MICROSCALING_CUH
#define TY_BACKEND_CUDA_EP_MICROSCALING_CUH

#include "backend/cuda/ep/cast.cuh"
#include "protocol/microscaling.h"

DEVICE bool microscales(block_task task)
{
    return !task.is_basic && ty_is_microscaled(&task.round->row);
}

DEVICE float load_global_scale(block_task task)
{
    return task.dispatch->global_scale ? *task.dispatch->global_scale : 1.0F;
}

/* In the low byte, without their signs. */
DEVICE uint32_t fp4_pair(uint32_t pair, float multiplier)
{
    float2 values = widen(TY_BF16, pair);
    return ty_fp4_magnitude(values.x * multiplier) + 16 * ty_fp4_magnitude(values.y * multiplier);
}

DEVICE uint32_t fp4_word(const uint32_t *pairs, float multiplier)
{
    uint32_t low =
        __byte_perm(fp4_pair(pairs[0], multiplier), fp4_pair(pairs[1], multiplier), 0x40);
    uint32_t high =
        __byte_perm(fp4_pair(pairs[2], multiplier), fp4_pair(pairs[3], multiplier), 0x40);
    uint32_t first = __byte_perm(pairs[0], pairs[1], 0x7531); /* the bytes with the signs */
    uint32_t last = __byte_perm(pairs[2], pairs[3], 0x7531);
    return __byte_perm(low, high, 0x5410) | (__byte_perm(first, last, 0x6420) >> 4 & 0x08080808U) |
           (__byte_perm(first, last, 0x7531) & 0x80808080U);
}

/* It fills the first half of the result's bytes. */
DEVICE cast_result nvfp4_tile(const channels *c, float global_scale)
{
    ty_microscale scale = ty_nvfp4_scale_of(largest_of(c), global_scale);
    cast_result result;
    result.bytes = make_uint4(fp4_word(c->pairs, scale.multiplier),
                              fp4_word(c->pairs + 4, scale.multiplier), 0, 0);
    result.code = scale.code;
    return result;
}

DEVICE cast_result mxfp8_tile(const channels *c)
{
    uint32_t largest = largest_of(c);
    ty_microscale scale = ty_mxfp8_scale_of(max(largest, __shfl_xor_sync(ALL, largest, 1)));
    cast_result result;
    result.bytes = cast_channels(c, scale.multiplier);
    result.code = scale.code;
    return result;
}

DEVICE cast_result microscale_tile(const ty_row_format *format, const channels *c,
                                   float global_scale)
{
    return format->scale_type == TY_SCALES_NVFP4 ? nvfp4_tile(c, global_scale) : mxfp8_tile(c);
}

/* The tile is the first of `part`. Threads past the row's end zero the spare scales. */
DEVICE void store_microscaled(const ty_row_format *format, uint8_t *to, span part,
                              cast_result result)
{
    uint32_t at = part.begin + (uint32_t)warp_lane() * CAST_THREAD_BYTES;
    bool is_fp4 = format->scale_type == TY_SCALES_NVFP4, exists = at < part.end;
    if (exists && is_fp4)
        *(uint2 *)(to + at / 4) = make_uint2(result.bytes.x, result.bytes.y);
    else if (exists)
        *(uint4 *)(to + at / 2) = result.bytes;
    uint32_t group = is_fp4 ? at / (2 * TY_NVFP4_GROUP) : at / (2 * TY_MXFP8_GROUP);
    if ((is_fp4 || warp_lane() % 2 == 0) && group < 4 * (uint32_t)format->num_scales)
        to[format->scales_offset + group] = exists ? (uint8_t)result.code : 0;
}

/* The next three take this many tiles, whole and aligned. */
#define MICROSCALED_TILES 4

DEVICE void load_whole_tiles(channels *c, const uint8_t *tiles)
{
#pragma unroll
    for (uint32_t i = 0; i < MICROSCALED_TILES; i++)
        c[i] = load_channels(tiles + i * CAST_TILE + warp_lane() * CAST_THREAD_BYTES, 0,
                             CAST_THREAD_BYTES, true);
}

DEVICE void store_nvfp4_tiles(uint8_t *to, uint8_t *scales, const channels *c, float global_scale)
{
#pragma unroll
    for (int i = 0; i < MICROSCALED_TILES; i++) {
        cast_result result = nvfp4_tile(&c[i], global_scale);
        ((uint2 *)to)[i * WARP + warp_lane()] = make_uint2(result.bytes.x, result.bytes.y);
        scales[i * WARP + warp_lane()] = (uint8_t)result.code;
    }
}

/* Two tiles share a shuffle, and a store of scales. */
DEVICE void store_mxfp8_tiles(uint8_t *to, uint8_t *scales, const channels *c)
{
#pragma unroll
    for (int i = 0; i < MICROSCALED_TILES; i += 2) {
        uint32_t both = largest_of(&c[i]) | largest_of(&c[i + 1]) << 16;
        both = __vmaxu2(both, __shfl_xor_sync(ALL, both, 1));
        ty_microscale even = ty_mxfp8_scale_of(both & 0xFFFFU), odd = ty_mxfp8_scale_of(both >> 16);
        ((uint4 *)to)[i * WARP + warp_lane()] = cast_channels(&c[i], even.multiplier);
        ((uint4 *)to)[(i + 1) * WARP + warp_lane()] = cast_channels(&c[i + 1], odd.multiplier);
        scales[((i + warp_lane() % 2) * WARP + warp_lane()) / 2] =
            (uint8_t)(warp_lane() % 2 ? odd.code : even.code);
    }
}

/* As cast_row. */
DEVICE void microscale_row(block_task task, mover *m, const uint8_t *from, uint8_t *to, reading r)
{
    const ty_row_format *format = &task.round->row;
    uint8_t *scales = to + format->scales_offset;
    float global_scale = load_global_scale(task);
    do {
        const uint8_t *piece = await_channels(m, &r, from);
        uint32_t base = 0, bytes = r.piece.end - r.piece.begin;
#pragma unroll 1
        for (; !r.misaligned && base + MICROSCALED_TILES * CAST_TILE <= bytes;
             base += MICROSCALED_TILES * CAST_TILE) {
            uint32_t channel = (r.piece.begin + base) / 2;
            channels c[MICROSCALED_TILES];
            load_whole_tiles(c, piece + base);
            if (format->scale_type == TY_SCALES_NVFP4)
                store_nvfp4_tiles(to + channel / 2, scales + channel / TY_NVFP4_GROUP, c,
                                  global_scale);
            else
                store_mxfp8_tiles(to + channel, scales + channel / TY_MXFP8_GROUP, c);
        }
#pragma unroll 1
        for (; base < bytes; base += CAST_TILE) {
            channels c = load_channels(piece, base + (uint32_t)warp_lane() * CAST_THREAD_BYTES,
                                       bytes, !r.misaligned);
            store_microscaled(format, to, from_tile(r.piece, base / CAST_TILE),
                              microscale_tile(format, &c, global_scale));
        }
    } while (next_piece(m, &r));
}

#endif

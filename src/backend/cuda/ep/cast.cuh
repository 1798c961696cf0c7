/* A warp's cast of a BF16 row to FP8. A thread takes 16 channels, so eight threads share a scale,
 * and a tile (what a warp casts at once) fills one word of UE8M0 scales. */
#ifndef TY_BACKEND_CUDA_EP_CAST_CUH
#define TY_BACKEND_CUDA_EP_CAST_CUH

#include <cuda_fp8.h>

#include "backend/cuda/device/convert.cuh"
#include "backend/cuda/device/mover.cuh"
#include "protocol/fp8.h"

#define CAST_THREAD_BYTES 32
#define CAST_TILE (WARP * CAST_THREAD_BYTES)
#define CAST_GROUP_THREADS (2 * TY_FP8_GROUP / CAST_THREAD_BYTES)

typedef struct channels {
    uint32_t pairs[8];
} channels;

/* Those at byte `at` of a piece of `bytes`, with zeros past its end. */
DEVICE channels load_channels(const uint8_t *piece, uint32_t at, uint32_t bytes, bool aligned)
{
    if (aligned && at + CAST_THREAD_BYTES <= bytes) {
        uint4 low = ((const uint4 *)(piece + at))[0], high = ((const uint4 *)(piece + at))[1];
        channels whole = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
        return whole;
    }
    channels ragged = {};
#pragma unroll
    for (uint32_t i = 0; i < 16; i++)
        if (at + 2 * i < bytes)
            ragged.pairs[i / 2] |= (uint32_t)((const uint16_t *)(piece + at))[i] << (i % 2 * 16);
    return ragged;
}

/* As bit patterns, magnitudes order like numbers, with Inf and NaN on top. */
DEVICE uint32_t largest_of(const channels *c)
{
    uint32_t both = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
        both = __vmaxu2(both, c->pairs[i] & 0x7FFF7FFFU);
    return max(both >> 16, both & 0xFFFFU);
}

#if HAS_FP8
DEVICE uint32_t cast_pair(uint32_t pair, float multiplier)
{
    float2 scaled = make_float2(__uint_as_float(pair << 16) * multiplier,
                                __uint_as_float(pair & 0xFFFF0000U) * multiplier);
    return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
}

DEVICE uint32_t cast_four(uint32_t low, uint32_t high, float multiplier)
{
    return cast_pair(low, multiplier) | cast_pair(high, multiplier) << 16;
}
#else
/* In the low half of the word, without their signs. */
DEVICE uint32_t cast_magnitudes(uint32_t pair, float multiplier)
{
    float2 values = widen(TY_BF16, pair);
    return __byte_perm(ty_fp8_magnitude(values.x * multiplier),
                       ty_fp8_magnitude(values.y * multiplier), 0x40);
}

/* CUDA's own stand-in for the instruction goes through FP64. A multiplier is positive, or NaN. */
DEVICE uint32_t cast_four(uint32_t low, uint32_t high, float multiplier)
{
    uint32_t signs = __byte_perm(low, high, 0x7531) & 0x80808080U;
    uint32_t magnitudes =
        __byte_perm(cast_magnitudes(low, multiplier), cast_magnitudes(high, multiplier), 0x5410);
    return multiplier > 0 ? signs | magnitudes : TY_FP8_NAN * 0x01010101U;
}
#endif

DEVICE uint4 cast_channels(const channels *c, float multiplier)
{
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        words[i] = cast_four(c->pairs[2 * i], c->pairs[2 * i + 1], multiplier);
    return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE uint32_t largest_in_row(const uint8_t *row, uint32_t bytes)
{
    uint32_t largest = 0;
#pragma unroll 2
    for (uint32_t at = (uint32_t)warp_lane() * CAST_THREAD_BYTES; at < bytes; at += CAST_TILE) {
        channels c = load_channels(row, at, bytes, (uintptr_t)row % 16 == 0);
        largest = max(largest, largest_of(&c));
    }
    return __reduce_max_sync(ALL, largest);
}

/* Of each half of the word. */
DEVICE uint32_t largest_in_group(uint32_t halves)
{
    for (int apart = 1; apart < CAST_GROUP_THREADS; apart *= 2)
        halves = __vmaxu2(halves, __shfl_xor_sync(ALL, halves, apart));
    return halves;
}

/* By one thread of each group. A group past the row's last zeroes its spare byte. */
DEVICE void store_group_scale(const ty_row_format *format, uint8_t *row, uint32_t group,
                              float scale)
{
    uint8_t *scales = row + format->scales_offset;
    if (format->scale_type != TY_SCALES_UE8M0) {
        if (group < (uint32_t)format->groups)
            ((float *)scales)[group] = scale;
    } else if (group < 4 * (uint32_t)format->num_scales) {
        scales[group] = group < (uint32_t)format->groups ? ty_ue8m0(scale) : 0;
    }
}

/* The largest magnitude in this thread's group, in tile `own_tile`. */
template <int TILES> DEVICE uint32_t largest_in_tile(const channels *c, int32_t own_tile)
{
    if (TILES == 1)
        return largest_in_group(largest_of(c));
    uint32_t halves = 0;
#pragma unroll
    for (int i = 0; i + 1 < TILES; i += 2) {
        uint32_t both = largest_in_group(largest_of(&c[i]) | largest_of(&c[i + 1]) << 16);
        halves = own_tile / 2 == i / 2 ? both : halves;
    }
    return halves >> (own_tile % 2 * 16) & 0xFFFFU;
}

/* A scale costs as much as the cast of its channels, so a group's threads take one tile's each.
 * Several tiles must be whole and aligned. */
template <int TILES>
DEVICE void cast_steps(const ty_row_format *format, const reading *r, const uint8_t *piece,
                       uint32_t base, uint32_t row_largest, uint8_t *to)
{
    uint32_t bytes = r->piece.end - r->piece.begin,
             at = base + (uint32_t)warp_lane() * CAST_THREAD_BYTES;
    uint32_t channel = (r->piece.begin + at) / 2;
    int32_t own_tile = warp_lane() % TILES;
    channels c[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++)
        c[i] = load_channels(piece, at + i * CAST_TILE, TILES > 1 ? UINT32_MAX : bytes,
                             TILES > 1 || !r->misaligned);
    ty_fp8_scale scale =
        ty_fp8_scale_of(max(row_largest, largest_in_tile<TILES>(c, own_tile)), format->scale_type);
#pragma unroll
    for (int i = 0; i < TILES; i++) {
        uint4 cast = cast_channels(
            &c[i], TILES > 1 ? __shfl_sync(ALL, scale.multiplier, warp_lane() - own_tile + i)
                             : scale.multiplier);
        if (TILES > 1 || at < bytes)
            *(uint4 *)(to + channel + i * CAST_TILE / 2) = cast;
    }
    if (warp_lane() % CAST_GROUP_THREADS >= TILES)
        return;
    uint32_t group = (channel + (uint32_t)own_tile * CAST_TILE / 2) / TY_FP8_GROUP;
    store_group_scale(format, to, group, scale.scale);
}

/* One tile in three parts, so that a caller can do other work in between. The row is aligned, has a
 * scale for each TY_FP8_GROUP, and ends with a thread's channels. The tile is the first of `part`.
 */
typedef struct cast_result {
    uint4 bytes;
    union {
        float scale;
        uint32_t code; /* of a scale of microscaling.cuh */
    };
} cast_result;

DEVICE span from_tile(span part, uint32_t tile)
{
    span rest = {part.begin + tile * CAST_TILE, part.end};
    return rest;
}

DEVICE channels load_whole_channels(const uint8_t *row, span part)
{
    uint32_t at = part.begin + (uint32_t)warp_lane() * CAST_THREAD_BYTES;
    channels none = {};
    return at < part.end ? load_channels(row + at, 0, CAST_THREAD_BYTES, true) : none;
}

/* For a row that is not cast. */
DEVICE void store_whole_channels(uint8_t *row, span part, const channels *c)
{
    uint32_t at = part.begin + (uint32_t)warp_lane() * CAST_THREAD_BYTES;
    const uint32_t *pairs = c->pairs;
    if (at >= part.end)
        return;
    ((uint4 *)(row + at))[0] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    ((uint4 *)(row + at))[1] = make_uint4(pairs[4], pairs[5], pairs[6], pairs[7]);
}

DEVICE cast_result cast_tile(const ty_row_format *format, const channels *c)
{
    ty_fp8_scale scale = ty_fp8_scale_of(largest_in_group(largest_of(c)), format->scale_type);
    cast_result result = {cast_channels(c, scale.multiplier), {scale.scale}};
    return result;
}

DEVICE void store_cast(const ty_row_format *format, uint8_t *to, span part, cast_result result)
{
    uint32_t at = part.begin + (uint32_t)warp_lane() * CAST_THREAD_BYTES;
    if (at < part.end)
        *(uint4 *)(to + at / 2) = result.bytes;
    if (warp_lane() % CAST_GROUP_THREADS == 0)
        store_group_scale(format, to, at / 2 / TY_FP8_GROUP, result.scale);
}

/* Where the current piece of the row `from` lies, once it can be read. */
DEVICE const uint8_t *await_channels(mover *m, const reading *r, const uint8_t *from)
{
    if (!r->piece_bytes)
        return from + r->piece.begin;
    await_piece(m);
    m->touched = true;
    return m->stage;
}

/* `r` reads the BF16 row `from`, in multiples of CAST_TILE. Published rows are padded to 16. */
DEVICE void cast_row(block_task task, mover *m, const uint8_t *from, uint8_t *to, reading r)
{
    const ty_row_format *format = &task.round->row;
    uint32_t row_largest = format->scale_group != TY_FP8_GROUP
                               ? largest_in_row(from, task.dispatch->input_row_bytes)
                               : 0;
    do {
        uint32_t base = 0, bytes = r.piece.end - r.piece.begin;
        const uint8_t *piece = await_channels(m, &r, from);
        for (; !r.misaligned && base + 4 * CAST_TILE <= bytes; base += 4 * CAST_TILE)
            cast_steps<4>(format, &r, piece, base, row_largest, to);
        for (; base < bytes; base += CAST_TILE)
            cast_steps<1>(format, &r, piece, base, row_largest, to);
    } while (next_piece(m, &r));
}

#endif

/* A combine's rows in MXFP8, which only the wire has. Spans are of the BF16 row, in the tiles of
 * cast.cuh. All of this passes through registers. */
#ifndef TY_BACKEND_CUDA_EP_CAST_RESULTS_CUH
#define TY_BACKEND_CUDA_EP_CAST_RESULTS_CUH

#include "backend/cuda/device/sum.cuh"
#include "backend/cuda/ep/microscaling.cuh"

/* What a row's slices are multiples of. */
DEVICE uint32_t result_grain(block_task task)
{
    return task.casts ? CAST_TILE : VECTOR_BYTES;
}

DEVICE void store_mxfp8(const ty_row_format *format, uint8_t *to, span tile, const channels *c)
{
    store_microscaled(format, to, tile, mxfp8_tile(c));
}

/* Without a row to cast, it writes zeros. */
DEVICE void cast_result_row(const ty_row_format *format, const uint8_t *from, uint8_t *to,
                            span part)
{
    enum { DEPTH = 4 };
#pragma unroll 1
    for (; part.begin < part.end; part = from_tile(part, DEPTH)) {
        channels c[DEPTH] = {};
#pragma unroll
        for (uint32_t i = 0; from && i < DEPTH; i++)
            c[i] = load_whole_channels(from, from_tile(part, i));
#pragma unroll
        for (uint32_t i = 0; i < DEPTH; i++)
            if (from_tile(part, i).begin < part.end)
                store_mxfp8(format, to, from_tile(part, i), &c[i]);
    }
}

/* The float sums of a thread's channels. */
typedef struct channel_totals {
    float2 pairs[8];
} channel_totals;

/* A thread's channels of one row of a sum. */
struct plain_term {
    enum { DEPTH = 4, IS_CAST = 0 };
    channels held;
};

struct cast_term {
    enum { DEPTH = 8, IS_CAST = 1 };
    uint4 codes;
    uint32_t scale;
};

DEVICE void load_channels_of(const ty_row_format *, plain_term *term, const uint8_t *row,
                             uint32_t at)
{
    term->held = load_channels(row + at, 0, CAST_THREAD_BYTES, true);
}

DEVICE void load_channels_of(const ty_row_format *format, cast_term *term, const uint8_t *row,
                             uint32_t at)
{
    term->codes = __ldcg((const uint4 *)(row + at / 2));
    term->scale = __ldcg(row + format->scales_offset + at / (2 * TY_MXFP8_GROUP));
}

/* By the whole warp: as if the BF16 `row` had been cast. */
DEVICE void round_channels_of(cast_term *term, const uint8_t *row, uint32_t at)
{
    channels c = load_channels(row + at, 0, CAST_THREAD_BYTES, true);
    cast_result result = mxfp8_tile(&c);
    term->codes = result.bytes;
    term->scale = result.code;
}

DEVICE void add_channels(channel_totals *t, float weight, const plain_term *term)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        add_word(TY_BF16, &t->pairs[i], weight, term->held.pairs[i]);
}

/* A value times its scale is exact. */
DEVICE void add_channels(channel_totals *t, float weight, const cast_term *term)
{
    const uint32_t words[] = {term->codes.x, term->codes.y, term->codes.z, term->codes.w};
    float scale = ty_ue8m0_value(term->scale);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float2 values = __half22float2(
            __nv_cvt_fp8x2_to_halfraw2((uint16_t)(words[i / 2] >> i % 2 * 16), __NV_E4M3));
        t->pairs[i].x = __fmaf_rn(weight, values.x * scale, t->pairs[i].x);
        t->pairs[i].y = __fmaf_rn(weight, values.y * scale, t->pairs[i].y);
    }
}

/* The first tile of the sum, in BF16. A thread past the end repeats the last channels. The rows of
 * the threads `in_place` have not been cast yet. */
template <typename term>
DEVICE channels sum_channels(const ty_row_format *format, const sum *s, span part,
                             uint32_t in_place)
{
    uint32_t at =
        min(part.begin + (uint32_t)warp_lane() * CAST_THREAD_BYTES, part.end - CAST_THREAD_BYTES);
    channel_totals t = {};
#pragma unroll
    for (int b = 0; b < 2; b++) {
        plain_term bias;
        if (s->bias[b]) {
            load_channels_of(format, &bias, s->bias[b], at);
            add_channels(&t, 1.0F, &bias);
        }
    }
#pragma unroll 1
    for (uint32_t rows = __ballot_sync(ALL, s->row != NULL); rows;) {
        term held[term::DEPTH] = {};
        uint32_t left = rows;
#pragma unroll
        for (int i = 0; i < term::DEPTH; i++, left &= left - 1)
            if (left && !(in_place >> lowest_bit(left) & 1))
                load_channels_of(format, &held[i], pointer_of(lowest_bit(left), s->row), at);
        if constexpr (term::IS_CAST != 0) {
            left = rows;
#pragma unroll
            for (int i = 0; i < term::DEPTH; i++, left &= left - 1)
                if (left && in_place >> lowest_bit(left) & 1)
                    round_channels_of(&held[i], pointer_of(lowest_bit(left), s->row), at);
        }
#pragma unroll
        for (int i = 0; i < term::DEPTH; i++, rows &= rows - 1)
            if (rows)
                add_channels(&t, __shfl_sync(ALL, s->weight, lowest_bit(rows)), &held[i]);
    }
    channels result;
#pragma unroll
    for (int i = 0; i < 8; i++)
        result.pairs[i] = narrow(TY_BF16, t.pairs[i]);
    return result;
}

/* On the way home: a sum of either kind of term, cast. */
template <typename term>
DEVICE void sum_and_cast(const ty_row_format *format, const sum *s, span part)
{
#pragma unroll 1
    for (; part.begin < part.end; part = from_tile(part, 1)) {
        channels total = sum_channels<term>(format, s, part, 0);
        store_mxfp8(format, s->to, part, &total);
    }
}

/* At home. */
DEVICE void sum_cast_rows(const ty_row_format *format, const sum *s, span part, uint32_t in_place)
{
#pragma unroll 1
    for (; part.begin < part.end; part = from_tile(part, 1)) {
        channels total = sum_channels<cast_term>(format, s, part, in_place);
        store_whole_channels(s->to, part, &total);
    }
}

#endif

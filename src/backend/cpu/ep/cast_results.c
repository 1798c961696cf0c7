/* A combine's rows in MXFP8, which only the wire has. Undoing that cast gives exact BF16 numbers,
 * so the usual sums serve, a block of channels at a time. */
#include "backend/cpu/ep/cast_results.h"

#include "protocol/microscaling.h"

#define BLOCK 256

static void undo_cast(uint16_t *to, const uint8_t *codes, const uint8_t *scales, size_t count)
{
    for (size_t at = 0; at < count; at += TY_MXFP8_GROUP) {
        uint8_t code = scales[at / TY_MXFP8_GROUP];
        float scale = code == TY_UE8M0_NAN ? NAN : ty_ue8m0_value(code);
        for (size_t i = 0; i < TY_MXFP8_GROUP; i++)
            to[at + i] = (uint16_t)(ty_float_bits(ty_fp8_value(codes[at + i]) * scale) >> 16);
    }
}

static void round_block(const ty_cpu_path *path, uint16_t *to, const uint8_t *from,
                        const ty_row_format *part)
{
    _Alignas(16) uint8_t codes[BLOCK], scales[BLOCK / TY_MXFP8_GROUP];
    ty_cpu_cast_row(path, codes, scales, (const uint16_t *)from, part, 1.0F);
    undo_cast(to, codes, scales, (size_t)part->elements);
}

void ty_cpu_sum_cast_rows(const ty_cpu_path *path, const ty_row_format *format, uint8_t *to,
                          bool casts, const ty_cpu_terms *terms, int32_t plain_terms,
                          uint64_t in_place)
{
    uint16_t undone[TY_MAX_TOP_K + 2][BLOCK], total[BLOCK];
    ty_cpu_terms block = *terms;
    for (size_t first = 0; first < (size_t)format->elements; first += BLOCK) {
        size_t count = TY_MIN(BLOCK, (size_t)format->elements - first);
        size_t scales = format->scales_offset + first / TY_MXFP8_GROUP;
        ty_row_format part = ty_cast_format((int32_t)count, TY_CAST_MXFP8, 0);
        for (int32_t i = 0; i < terms->count; i++) {
            if (in_place >> i & 1)
                round_block(path, undone[i], terms->rows[i] + 2 * first, &part);
            else if (i >= plain_terms)
                undo_cast(undone[i], terms->rows[i] + first, terms->rows[i] + scales, count);
            block.rows[i] = i < plain_terms ? terms->rows[i] + 2 * first : (uint8_t *)undone[i];
        }
        path->sum(casts ? (uint8_t *)total : to + 2 * first, &block, 2 * count, false);
        if (casts)
            ty_cpu_cast_row(path, to + first, to + scales, total, &part, 1.0F);
    }
}

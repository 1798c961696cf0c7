/* A combine's rows in MXFP8, which only the wire has. Undoing that cast gives exact BF16 numbers,
 * so the usual sums serve, a block of channels at a time. */
#include "backend/cpu/ep/cast_results.h"

#include "protocol/microscaling.h"

#define BLOCK 256

static void undo_cast(uint16_t *to, const ty_row_format *format, const uint8_t *row, size_t first,
                      size_t count)
{
    for (size_t at = 0; at < count; at += TY_MXFP8_GROUP) {
        const uint8_t *codes = row + first + at;
        uint8_t code = row[format->scales_offset + (first + at) / TY_MXFP8_GROUP];
        float scale = code == TY_UE8M0_NAN ? NAN : ty_ue8m0_value(code);
        for (size_t i = 0; i < TY_MXFP8_GROUP; i++)
            to[at + i] = (uint16_t)(ty_float_bits(ty_fp8_value(codes[i]) * scale) >> 16);
    }
}

void ty_cpu_sum_cast_rows(const ty_cpu_path *path, const ty_row_format *format, uint8_t *to,
                          bool casts, const ty_cpu_terms *terms, int32_t plain_terms)
{
    uint16_t undone[TY_MAX_TOP_K + 2][BLOCK], total[BLOCK];
    ty_cpu_terms block = *terms;
    for (size_t first = 0; first < (size_t)format->elements; first += BLOCK) {
        size_t count = TY_MIN(BLOCK, (size_t)format->elements - first);
        for (int32_t i = 0; i < terms->count; i++) {
            if (i >= plain_terms)
                undo_cast(undone[i], format, terms->rows[i], first, count);
            block.rows[i] = i < plain_terms ? terms->rows[i] + 2 * first : (uint8_t *)undone[i];
        }
        path->sum(casts ? (uint8_t *)total : to + 2 * first, &block, 2 * count, false);
        if (!casts)
            continue;
        ty_row_format part = ty_cast_format((int32_t)count, TY_CAST_MXFP8, 0);
        ty_cpu_cast_row(path, to + first, to + format->scales_offset + first / TY_MXFP8_GROUP,
                        total, &part, 1.0F);
    }
}

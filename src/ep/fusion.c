#include "ep/fusion.h"

#include "ep/call.h"

/* Offsets in its memory. */
typedef struct workspace {
    uint64_t returns, tickets, counters, end;
} workspace;

static workspace lay_out(int64_t capacity, int32_t experts)
{
    workspace at = {0};
    at.returns = ty_carve(&at.end, (uint64_t)capacity * sizeof(void *));
    at.tickets = ty_carve(&at.end, sizeof(ty_tickets));
    at.counters =
        ty_carve(&at.end, (uint64_t)ty_most_strips(capacity, experts) * sizeof(ty_strip_counters));
    return at;
}

uint64_t ty_fusion_memory_size(int64_t capacity, int32_t experts)
{
    return lay_out(capacity, experts).end;
}

ty_row_format ty_fusion_token(const ty_experts *experts)
{
    return experts->format == TY_WEIGHTS_FP8
               ? ty_cast_format(experts->hidden, TY_CAST_FP8_PER_128, TY_SCALES_FLOAT)
               : ty_plain_format(experts->hidden, TY_BF16);
}

ty_fused_order ty_fusion_order(const ty_group *group, const ty_gemm gemms[2], int64_t capacity)
{
    return ty_fused_order_of(ty_gemm_columns(&gemms[0]), ty_gemm_columns(&gemms[1]),
                             group->most_sms, ty_most_strips(capacity, gemms->experts));
}

static uint64_t rows_of_lane(const ty_window_map *map, int32_t lane)
{
    return map->first_lane + (uint64_t)lane * map->lane_bytes + map->rows;
}

ty_status ty_fusion_run(ty_group *group, const ty_experts *experts, const ty_expert_rows *rows,
                        const ty_fused_rows *fused, void *stream)
{
    const ty_rank_context *ctx = &group->ctx;
    ty_row_format token = ty_fusion_token(experts);
    uint32_t token_bytes = token.num_scales ? token.scales_offset + (uint32_t)token.num_scales *
                                                                        (uint32_t)sizeof(float)
                                            : token.bytes;
    workspace at = lay_out(fused->capacity, experts->count);
    uint8_t *memory = fused->memory;
    int32_t lane = 0;
    TY_TRY(ty_call_find_lane(group, &lane));
    ty_gemm gemms[2];
    ty_experts_as_gemms(experts, rows, gemms);
    ty_fusion fusion = {.order = ty_fusion_order(group, gemms, fused->capacity),
                        .tickets = (ty_tickets *)(memory + at.tickets),
                        .counters = (ty_strip_counters *)(memory + at.counters),
                        .origins = fused->origins,
                        .returns = (uint8_t **)(memory + at.returns),
                        .windows = ctx->windows,
                        .outbox = rows_of_lane(&ctx->map, lane),
                        .return_slots = rows_of_lane(&ctx->map, ty_call_next_lane(group, lane)),
                        .outbox_pitch = token.pitch,
                        .return_pitch = ty_plain_format(experts->hidden, TY_BF16).pitch,
                        .row_vectors = (int32_t)ty_div_up(token_bytes, 16),
                        .most_strips = (int32_t)ty_most_strips(fused->capacity, experts->count),
                        .rank = ctx->rank,
                        .top_k = fused->top_k};
    fusion.order.keeps_rows = rows->preactivations != NULL;
    if (!fusion.order.keeps_rows) {
        gemms[0].row_pitch = token.pitch;
        gemms[0].row_scales = (const float *)(gemms[0].rows + token.scales_offset);
        gemms[0].scale_row_stride = token.pitch / sizeof(float);
    }
    return ty_gpu_run_gemms(group->device, ctx, gemms, &fusion, stream);
}

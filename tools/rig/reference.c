#include "rig/reference.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rig/ranks.h"
#include "rig/slots.h"
#include "rig/sums.h"

static const ty_origin nowhere = {-1, -1, -1};

/* ---- Routing -------------------------------------------------------------------------------- */

static float side_at(const rig_plan *plan, uint64_t seed, int32_t token, int32_t slot)
{
    return plan->routing.weights ? weight_at(plan, seed, token, slot) : rig_side(seed, token, slot);
}

static int32_t token_of(const rig_plan *plan, ty_origin origin)
{
    return plan->routing.firsts[origin.rank] + origin.token;
}

static void seat_experts(rig_plan *plan)
{
    const rig_routing *routing = &plan->routing;
    int32_t share = routing->num_experts / routing->ranks;
    int32_t *held = rig_calloc((size_t)routing->ranks, sizeof(int32_t));
    for (int32_t id = 0, rank = 0; id < routing->num_experts; id++) {
        if (routing->placement)
            rank = routing->placement[id];
        else if (held[rank] == share + (rank < routing->num_experts % routing->ranks))
            rank++;
        plan->expert_rank[id] = rank;
        plan->expert_local[id] = held[rank]++;
    }
    plan->local_experts = held[plan->rank];
    free(held);
}

/* Numbers every rank's rows as if there were room, and marks those that lie beyond it. */
static void drop_choices(rig_plan *plan)
{
    const rig_routing *routing = &plan->routing;
    int64_t choices = (int64_t)routing->firsts[routing->ranks] * routing->top_k;
    int64_t alignment = routing->alignment ? routing->alignment : 1;
    int64_t room = routing->expert_stride ? routing->expert_stride
                                          : routing->capacity - routing->capacity % alignment;
    int64_t *next = rig_calloc((size_t)routing->num_experts, sizeof *next);
    int64_t *ends = rig_calloc((size_t)routing->ranks, sizeof *ends);
    for (int64_t i = 0; !routing->expert_stride && i < choices; i++)
        if (routing->ids[i] >= 0)
            next[routing->ids[i]]++;
    for (int32_t id = 0; id < routing->num_experts; id++) {
        int64_t count = next[id], *end = &ends[plan->expert_rank[id]];
        next[id] = *end;
        *end += (count + alignment - 1) / alignment * alignment;
    }
    for (int64_t i = 0; i < choices; i++) {
        int32_t id = routing->ids[i];
        plan->is_dropped[i] = id >= 0 && next[id]++ >= room;
        plan->dropped += plan->is_dropped[i] && plan->expert_rank[id] == plan->rank;
    }
    free(next);
    free(ends);
}

static void count_arrivals(rig_plan *plan)
{
    const rig_routing *routing = &plan->routing;
    for (int32_t source = 0; source < routing->ranks; source++) {
        for (int32_t token = routing->firsts[source]; token < routing->firsts[source + 1];
             token++) {
            plan->source_counts[source] += last_slot_on(plan, token, plan->rank) >= 0;
            for (int32_t slot = 0; slot < routing->top_k; slot++)
                if (rank_at(plan, token, slot) == plan->rank && !is_dropped(plan, token, slot))
                    plan->counts[plan->expert_local[id_at(plan, token, slot)]]++;
        }
        plan->arrivals += plan->source_counts[source];
    }
}

/* An expert's rows with their padding, which may be more than its stride has room for. */
static int32_t padded_count(const rig_plan *plan, int32_t expert)
{
    int32_t alignment = plan->routing.alignment ? plan->routing.alignment : 1;
    return (plan->counts[expert] + alignment - 1) / alignment * alignment;
}

static void place_rows(rig_plan *plan)
{
    const rig_routing *routing = &plan->routing;
    int32_t *taken = rig_calloc((size_t)plan->local_experts, sizeof(int32_t));
    int64_t arrival = 0;
    for (int32_t source = 0; source < routing->ranks; source++) {
        for (int32_t token = routing->firsts[source]; token < routing->firsts[source + 1];
             token++) {
            for (int32_t slot = 0; slot < routing->top_k; slot++) {
                if (rank_at(plan, token, slot) != plan->rank || is_dropped(plan, token, slot))
                    continue;
                ty_origin origin = {source, token - routing->firsts[source], slot};
                int32_t expert = plan->expert_local[id_at(plan, token, slot)];
                if (routing->layout == TY_LAYOUT_RANK) {
                    if (slot == last_slot_on(plan, token, plan->rank))
                        plan->origins[arrival++] = origin;
                } else if (plan->offsets[expert] + taken[expert] < plan->offsets[expert + 1]) {
                    plan->origins[plan->offsets[expert] + taken[expert]++] = origin;
                }
            }
        }
    }
    free(taken);
}

void rig_plan_create(rig_plan *plan, const rig_routing *routing, int32_t rank)
{
    *plan = (rig_plan){.routing = *routing, .rank = rank};
    plan->tokens = routing->firsts[rank + 1] - routing->firsts[rank];
    plan->expert_rank = rig_calloc((size_t)routing->num_experts, sizeof(int32_t));
    plan->expert_local = rig_calloc((size_t)routing->num_experts, sizeof(int32_t));
    seat_experts(plan);
    plan->is_dropped = rig_calloc((size_t)routing->firsts[routing->ranks], (size_t)routing->top_k);
    if (routing->drops)
        drop_choices(plan);

    plan->counts = rig_calloc((size_t)plan->local_experts, sizeof(int32_t));
    plan->offsets = rig_calloc((size_t)plan->local_experts + 1, sizeof(int32_t));
    plan->source_counts = rig_calloc((size_t)routing->ranks, sizeof(int32_t));
    count_arrivals(plan);
    for (int32_t e = 0; e < plan->local_experts; e++)
        plan->offsets[e + 1] = plan->offsets[e] + (routing->expert_stride ? routing->expert_stride
                                                                          : padded_count(plan, e));

    plan->rows =
        routing->layout == TY_LAYOUT_RANK ? plan->arrivals : plan->offsets[plan->local_experts];
    plan->origins = rig_calloc((size_t)plan->rows, sizeof(ty_origin));
    for (int64_t row = 0; row < plan->rows; row++)
        plan->origins[row] = nowhere;
    place_rows(plan);
}

void rig_plan_destroy(rig_plan *plan)
{
    free(plan->expert_rank);
    free(plan->expert_local);
    free(plan->counts);
    free(plan->offsets);
    free(plan->source_counts);
    free(plan->origins);
    free(plan->is_dropped);
    *plan = (rig_plan){0};
}

/* `side` and `ids` have this many columns. */
static int32_t columns_of(const rig_plan *plan)
{
    return plan->routing.layout == TY_LAYOUT_RANK ? plan->routing.top_k : 1;
}

/* The slot that a column of those arrays stands for, or -1 if it is not this rank's. */
static int32_t slot_in_column(const rig_plan *plan, ty_origin origin, int32_t column)
{
    if (origin.rank < 0 || plan->routing.layout == TY_LAYOUT_EXPERT)
        return origin.slot;
    return rank_at(plan, token_of(plan, origin), column) == plan->rank ? column : -1;
}

/* ---- Verdicts ------------------------------------------------------------------------------- */

typedef struct comparison {
    rig_verdict *verdict;
    const char *call;
    uint64_t seed;
} comparison;

/* Compares one row of an array, bit for bit. */
static void compare(const comparison *j, const char *array, int64_t row, const void *got,
                    const void *want, int64_t columns, size_t size)
{
    if (columns == 0 || memcmp(got, want, (size_t)columns * size) == 0)
        return;
    for (int64_t column = 0; column < columns; column++) {
        uint64_t is = 0, should = 0;
        memcpy(&is, (const uint8_t *)got + (size_t)column * size, size);
        memcpy(&should, (const uint8_t *)want + (size_t)column * size, size);
        if (is != should && j->verdict->wrong++ == 0)
            (void)snprintf(j->verdict->first, sizeof j->verdict->first,
                           "%s's %s, row %" PRId64 ", column %" PRId64 ": 0x%" PRIX64
                           ", not 0x%" PRIX64 " (data seed %" PRIu64 ")",
                           j->call, array, row, column, is, should, j->seed);
    }
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

size_t rig_row_bytes(const rig_dispatch *dispatch)
{
    if (dispatch->cast == TY_CAST_NVFP4)
        return (size_t)dispatch->hidden / 2;
    return (size_t)dispatch->hidden * (dispatch->cast ? 1 : rig_dtype_bytes(dispatch->dtype));
}

int32_t rig_row_scales(const rig_dispatch *dispatch)
{
    return dispatch->cast ? rig_cast_words(dispatch->hidden, dispatch->cast, dispatch->scale_format)
                          : dispatch->num_scales;
}

size_t rig_scale_bytes(const rig_dispatch *dispatch)
{
    return dispatch->cast ? sizeof(uint32_t) : (size_t)dispatch->scale_bytes;
}

static int64_t or_default(int64_t stride, int64_t fallback)
{
    return stride ? stride : fallback;
}

void rig_dispatch_fill(const rig_plan *plan, const rig_dispatch *dispatch,
                       const ty_dispatch_input *input)
{
    size_t row_bytes = (size_t)dispatch->hidden * rig_dtype_bytes(dispatch->dtype);
    size_t size = (size_t)dispatch->scale_bytes;
    int64_t row_stride = or_default(input->scale_row_stride, dispatch->num_scales);
    int64_t column_stride = or_default(input->scale_column_stride, 1);
    uint8_t *scales = rig_calloc((size_t)dispatch->num_scales, size);
    for (int32_t t = 0; t < plan->tokens; t++) {
        int32_t token = plan->routing.firsts[plan->rank] + t, top_k = plan->routing.top_k;
        if (input->rows)
            rig_token_row((uint8_t *)input->rows + (size_t)t * row_bytes, dispatch, token);
        rig_token_scales(scales, dispatch, token);
        for (int32_t s = 0; input->scales && s < dispatch->num_scales; s++)
            memcpy((uint8_t *)input->scales + (size_t)(t * row_stride + s * column_stride) * size,
                   scales + (size_t)s * size, size);
        for (int32_t slot = 0; input->side && slot < top_k; slot++)
            ((float *)input->side)[(int64_t)t * top_k + slot] =
                side_at(plan, dispatch->seed, token, slot);
    }
    free(scales);
}

/* Room for one row at each stage of its check. */
typedef struct scratch {
    void *token, *row, *scales;
    uint8_t *scales_found;
} scratch;

/* In an array of [experts with a stride][blocks][words][32][4]. */
static size_t blocked_index(int64_t stride, int64_t words, int64_t row, int64_t word)
{
    int64_t within = stride ? row % stride : row;
    int64_t block = (stride ? row / stride * ((stride + 127) / 128) : 0) + within / 128;
    return (size_t)(((block * words + word) * 32 + within % 32) * 4 + within % 128 / 32);
}

/* Checks the bytes and scales of a row, which holds a token or is padding. */
static void check_payload(const comparison *j, const rig_plan *plan, const rig_dispatch *dispatch,
                          const ty_dispatch_output *output, int64_t row, int32_t expert,
                          const scratch *want)
{
    size_t row_bytes = rig_row_bytes(dispatch), size = rig_scale_bytes(dispatch);
    int32_t scales = rig_row_scales(dispatch);
    ty_origin origin = plan->origins[row];
    if (origin.rank < 0) {
        memset(want->row, 0, row_bytes);
        memset(want->scales, 0, (size_t)scales * size);
    } else if (dispatch->cast) {
        rig_token_row(want->token, dispatch, token_of(plan, origin));
        rig_cast(want->row, want->scales, want->token, dispatch->hidden, dispatch->cast,
                 dispatch->scale_format, dispatch->global_scale);
    } else {
        rig_token_row(want->row, dispatch, token_of(plan, origin));
        rig_token_scales(want->scales, dispatch, token_of(plan, origin));
    }
    size_t element = dispatch->cast ? 1 : rig_dtype_bytes(dispatch->dtype);
    if (output->rows)
        compare(j, "rows", row, (uint8_t *)output->rows + (size_t)row * row_bytes, want->row,
                (int64_t)(row_bytes / element), element);
    if (!output->scales)
        return;

    int64_t stride = plan->routing.expert_stride;
    int64_t row_stride = or_default(output->scale_row_stride, scales);
    int64_t first = row * row_stride;
    if (stride && output->scale_expert_stride)
        first = expert * output->scale_expert_stride + row % stride * row_stride;
    for (int32_t s = 0; s < scales; s++) {
        size_t index = (size_t)(first + s * or_default(output->scale_column_stride, 1));
        if (output->blocked_scales)
            index = blocked_index(stride, scales, row, s);
        memcpy(want->scales_found + (size_t)s * size, (uint8_t *)output->scales + index * size,
               size);
    }
    compare(j, "scales", row, want->scales_found, want->scales, scales, size);
}

static void check_payloads(const comparison *j, const rig_plan *plan, const rig_dispatch *dispatch,
                           const ty_dispatch_output *output)
{
    size_t hidden = (size_t)dispatch->hidden, scales = (size_t)rig_row_scales(dispatch);
    scratch want = {rig_calloc(hidden, 4), rig_calloc(hidden, 4), rig_calloc(scales, 4),
                    rig_calloc(scales, 4)};
    if (plan->routing.layout == TY_LAYOUT_RANK) {
        for (int64_t row = 0; row < plan->rows; row++)
            check_payload(j, plan, dispatch, output, row, 0, &want);
    } else {
        for (int32_t e = 0; e < plan->local_experts; e++) {
            int64_t end = (int64_t)plan->offsets[e] + padded_count(plan, e);
            for (int64_t row = plan->offsets[e]; row < end && row < plan->offsets[e + 1]; row++)
                check_payload(j, plan, dispatch, output, row, e, &want);
        }
    }
    free(want.token);
    free(want.row);
    free(want.scales);
    free(want.scales_found);
}

/* Checks what is said about a row: its origin, ids and side values. */
static void check_labels(const comparison *j, const rig_plan *plan, const rig_dispatch *dispatch,
                         const ty_dispatch_output *output, int64_t row)
{
    ty_origin origin = row < plan->rows ? plan->origins[row] : nowhere;
    int32_t columns = columns_of(plan), narrow_ids[TY_MAX_TOP_K];
    int64_t wide_ids[TY_MAX_TOP_K];
    float side[TY_MAX_TOP_K];
    for (int32_t c = 0; c < columns; c++) {
        int32_t slot = slot_in_column(plan, origin, c);
        int32_t token = slot < 0 ? -1 : token_of(plan, origin);
        narrow_ids[c] = slot < 0 ? -1 : plan->expert_local[id_at(plan, token, slot)];
        wide_ids[c] = narrow_ids[c];
        side[c] = slot < 0 || !dispatch->side ? 0.0F : side_at(plan, dispatch->seed, token, slot);
    }
    if (output->origins)
        compare(j, "origins", row, &output->origins[row], &origin, 3, sizeof(int32_t));
    if (output->ids && dispatch->id_type == TY_IDS_INT64)
        compare(j, "ids", row, (int64_t *)output->ids + row * columns, wide_ids, columns, 8);
    else if (output->ids)
        compare(j, "ids", row, (int32_t *)output->ids + row * columns, narrow_ids, columns, 4);
    if (output->side)
        compare(j, "side", row, output->side + row * columns, side, columns, sizeof(float));
}

void rig_dispatch_check(const rig_plan *plan, const rig_dispatch *dispatch,
                        const ty_dispatch_output *output, rig_verdict *verdict)
{
    const comparison j = {verdict, "dispatch", dispatch->seed};
    if (output->capacity < plan->rows)
        rig_fail("cannot check %" PRId64 " rows in an output of %" PRId64, plan->rows,
                 output->capacity);
    if (output->counts)
        compare(&j, "counts", 0, output->counts, plan->counts, plan->local_experts, 4);
    if (output->offsets && plan->routing.layout == TY_LAYOUT_EXPERT)
        compare(&j, "offsets", 0, output->offsets, plan->offsets, plan->local_experts + 1, 4);
    if (output->source_counts)
        compare(&j, "source_counts", 0, output->source_counts, plan->source_counts,
                plan->routing.ranks, 4);
    if (output->dropped)
        compare(&j, "dropped", 0, output->dropped, &plan->dropped, 1, 4);
    for (int64_t row = 0; row < output->capacity; row++)
        check_labels(&j, plan, dispatch, output, row);
    check_payloads(&j, plan, dispatch, output);
}

/* ---- Combine -------------------------------------------------------------------------------- */

/* A whole number, so that sums of them are exact in any order. */
static float side_term(const rig_combine *combine, int32_t token, int32_t slot, int32_t rank)
{
    uint64_t dice = combine->seed + ((uint64_t)token << 16 | (uint64_t)rank << 5 | (uint64_t)slot);
    return (float)(rig_below(&dice, 2001) - 1000);
}

/* What comes home in a slot of the side payload. */
static float returned_side(const rig_plan *plan, const rig_combine *combine, int32_t token,
                           int32_t slot)
{
    if (!combine->adds_side)
        return id_at(plan, token, slot) >= 0 && !is_dropped(plan, token, slot)
                   ? rig_side(~combine->seed, token, slot)
                   : 0;
    float total = 0;
    for (int32_t k = 0; k < plan->routing.top_k; k++) {
        int32_t rank = rank_at(plan, token, k);
        if (rank >= 0 && k == last_slot_on(plan, token, rank))
            total += side_term(combine, token, slot, rank);
    }
    return total;
}

static void fill_results(const rig_plan *plan, const rig_combine *combine,
                         const ty_combine_input *input)
{
    size_t row_bytes = (size_t)combine->hidden * rig_dtype_bytes(combine->dtype);
    int32_t columns = columns_of(plan);
    for (int64_t row = 0; row < plan->rows; row++) {
        ty_origin origin = plan->origins[row];
        if (origin.rank < 0)
            continue;
        int32_t token = token_of(plan, origin);
        if (input->rows)
            rig_result_row((uint8_t *)input->rows + (size_t)row * row_bytes, combine, token,
                           origin.slot);
        if (input->row_weights)
            ((float *)input->row_weights)[row] = weight_at(plan, combine->seed, token, origin.slot);
        for (int32_t c = 0; input->side && c < columns; c++) {
            int32_t slot = slot_in_column(plan, origin, c);
            if (combine->adds_side)
                ((float *)input->side)[row * columns + c] =
                    side_term(combine, token, c, plan->rank);
            else if (slot >= 0)
                ((float *)input->side)[row * columns + c] = rig_side(~combine->seed, token, slot);
        }
    }
}

void rig_combine_fill(const rig_plan *plan, const rig_combine *combine,
                      const ty_combine_input *input, const ty_combine_output *output)
{
    size_t row_bytes = (size_t)combine->hidden * rig_dtype_bytes(combine->dtype);
    fill_results(plan, combine, input);
    for (int32_t t = 0; t < plan->tokens; t++) {
        int32_t token = plan->routing.firsts[plan->rank] + t, top_k = plan->routing.top_k;
        for (int32_t slot = 0; output->weights && slot < top_k; slot++)
            ((float *)output->weights)[(int64_t)t * top_k + slot] =
                weight_at(plan, combine->seed, token, slot);
        for (int32_t b = 0; b < 2; b++)
            if (output->bias[b])
                rig_bias_row((uint8_t *)output->bias[b] + (size_t)t * row_bytes, combine, token, b);
    }
}

void rig_combine_check(const rig_plan *plan, const rig_combine *combine,
                       const ty_combine_output *output, rig_verdict *verdict)
{
    const comparison j = {verdict, "combine", combine->seed};
    size_t hidden = (size_t)combine->hidden, size = rig_dtype_bytes(combine->dtype);
    float *floats = rig_calloc(RIG_SUM_SCRATCH_ROWS * hidden, sizeof(float));
    void *sum = rig_calloc(hidden, size);
    for (int32_t t = 0; t < plan->tokens; t++) {
        int32_t token = plan->routing.firsts[plan->rank] + t, top_k = plan->routing.top_k;
        if (output->rows) {
            rig_sum_token(sum, floats, plan, combine, token);
            compare(&j, "rows", t, (uint8_t *)output->rows + (size_t)t * hidden * size, sum,
                    combine->hidden, size);
        }
        float side[TY_MAX_TOP_K] = {0};
        for (int32_t slot = 0; combine->side && slot < top_k; slot++)
            side[slot] = returned_side(plan, combine, token, slot);
        if (output->side)
            compare(&j, "side", t, output->side + (int64_t)t * top_k, side, top_k, sizeof(float));
    }
    free(sum);
    free(floats);
}

/* ty_layer: the experts between a dispatch and a combine.
 *
 * Fused, those two only signal. The dispatch leaves the rows in their homes' outboxes and says
 * where they are, the experts' kernel moves them, and the combine finds the results in its return
 * slots. That kernel waits for no rank. It need not: every home had finished with its return slots
 * when it sent the dispatch's header, and keeps its outbox until it has this rank's header of the
 * combine. */
#include "ep/layer.h"

#include "ep/call.h"
#include "ep/fusion.h"
#include "group/arguments.h"
#include "os/nvtx.h"
#include "protocol/rules.h"

/* Offsets in the caller's memory. */
typedef struct workspace {
    uint64_t routing, arrivals, offsets, rows, scales, inner, inner_scales;
    uint64_t origins, fusion; /* only if it is fused */
    uint64_t end;
} workspace;

/* The checked arguments, and what follows from them. */
typedef struct layer {
    ty_group *group;
    ty_experts experts;
    ty_layer_input in;
    ty_layer_output out;
    int32_t passes, pass_tokens;
    ty_row_format token, result; /* on the wire */
    bool fused;
    int32_t rows[2]; /* that each GEMM's array holds */
    workspace at;
} layer;

static bool is_fp8(const layer *l)
{
    return l->experts.format == TY_WEIGHTS_FP8;
}

/* This comes first, so that a rank makes all of its rounds whatever else is wrong. */
static ty_status read_passes(layer *l, const ty_layer_input *given)
{
    int32_t window = TY_MAX(l->group->options.max_tokens, 1);
    l->passes = 1;
    TY_TRY(ty_read_struct("input", given, &l->in, sizeof l->in));
    l->in.most_tokens = l->in.most_tokens ? l->in.most_tokens : window;
    TY_TRY(ty_check_range("input.most_tokens", l->in.most_tokens, 1, TY_MAX_TOKENS));
    l->passes = (int32_t)ty_div_up((uint32_t)l->in.most_tokens, (uint32_t)window);
    l->pass_tokens = (int32_t)ty_div_up((uint32_t)l->in.most_tokens, (uint32_t)l->passes);
    return TY_OK;
}

static ty_status read_shapes(layer *l)
{
    const ty_group_options *options = &l->group->options;
    ty_layer_input *in = &l->in;
    int32_t seats = l->group->info.num_local_experts + (in->placement ? options->spare_experts : 0);
    in->top_k = in->top_k ? in->top_k : options->top_k;
    in->dtype = in->dtype ? in->dtype : TY_BF16;
    TY_TRY(ty_check_range("experts.count", l->experts.count, seats, seats));
    TY_TRY(ty_check_range("input.top_k", in->top_k, 1, options->top_k));
    TY_TRY(ty_check_range("input.reserved", in->reserved, 0, 0));
    if (in->dtype != TY_BF16 && (in->dtype != TY_BYTES || !is_fp8(l)))
        return TY_REFUSE("input.dtype is %d, but must be TY_BF16, or for weights in FP8 TY_BYTES",
                         in->dtype);
    int64_t worst = seats ? (int64_t)options->ranks * l->pass_tokens * in->top_k : 0;
    TY_TRY(ty_check_range("input.capacity", in->capacity, 0, INT32_MAX));
    in->capacity = in->capacity ? TY_MIN(in->capacity, worst) : worst;
    if (in->capacity > INT32_MAX)
        return TY_REFUSE(
            "the worst case is %" PRId64 " rows, which is too many: give input.capacity", worst);
    l->result = ty_plain_format(l->experts.hidden, TY_BF16);
    l->token = ty_fusion_token(&l->experts);
    return TY_OK;
}

/* All ranks come to the same answer. A small batch has little to hide, and is over sooner with the
 * kernels that dispatch and combine have for it. */
static bool can_fuse(const layer *l)
{
    const ty_group *group = l->group;
    int32_t lane = 0;
    return !ty_route(&group->ctx) && l->pass_tokens > TY_SMALL_BATCH &&
           l->pass_tokens <=
               ty_lane_tokens(&group->ctx.map, TY_KIND_COMBINE, l->result.pitch, l->in.top_k) &&
           ty_call_find_lane(group, &lane) == TY_OK && ty_call_next_lane(group, lane) != lane;
}

static void size_arrays(layer *l)
{
    ty_gemm gemms[2];
    ty_experts_as_gemms(&l->experts, &(ty_expert_rows){0}, gemms);
    ty_fused_order order = ty_fusion_order(l->group, gemms, l->in.capacity);
    for (int gemm = 0; gemm < 2; gemm++)
        l->rows[gemm] = l->fused ? order.slots[gemm] * TY_TILE_ROWS : (int32_t)l->in.capacity;
}

/* Unfused, the results take the place of the rows. */
static void lay_out(layer *l)
{
    uint64_t rows = (uint64_t)l->rows[0], inner = (uint64_t)l->rows[1] * (uint64_t)l->experts.inner;
    uint64_t arriving = l->fused ? (uint64_t)l->in.capacity : 0;
    workspace *at = &l->at;
    at->routing = ty_carve(&at->end, ty_routing_memory_size(l->group, l->pass_tokens));
    at->arrivals = ty_carve(&at->end, ty_arrival_memory_size(l->group, l->in.capacity));
    at->offsets = ty_carve(&at->end, ((uint64_t)l->experts.count + 1) * sizeof(int32_t));
    at->rows = ty_carve(&at->end, rows * (l->fused ? l->token.pitch : l->result.bytes));
    at->scales =
        ty_carve(&at->end, l->fused ? 0 : rows * (uint64_t)l->token.num_scales * sizeof(float));
    at->inner = ty_carve(&at->end, is_fp8(l) ? inner : 2 * inner);
    at->inner_scales = ty_carve(&at->end, is_fp8(l) ? inner / TY_FP8_GROUP * sizeof(float) : 0);
    at->origins = ty_carve(&at->end, arriving * sizeof(ty_origin));
    at->fusion =
        ty_carve(&at->end, l->fused ? ty_fusion_memory_size(l->in.capacity, l->experts.count) : 0);
}

static ty_status describe(layer *l, const ty_experts *experts, const ty_layer_input *input)
{
    TY_TRY(read_passes(l, input));
    TY_TRY(ty_experts_read(l->group, experts, &l->experts));
    TY_TRY(read_shapes(l));
    l->fused = can_fuse(l);
    size_arrays(l);
    lay_out(l);
    return TY_OK;
}

ty_status ty_layer_describe(ty_group *group, const ty_experts *experts, const ty_layer_input *input,
                            ty_layer_info *info)
{
    layer l = {.group = group};
    TY_TRY(ty_health_check_open(group));
    TY_TRY(describe(&l, experts, input));
    ty_layer_info answer = {.fused = l.fused, .memory_bytes = l.at.end};
    return ty_write_struct("info", info, &answer, sizeof answer);
}

static uint64_t input_row_bytes(const layer *l)
{
    return (l->in.dtype == TY_BYTES ? l->token : l->result).bytes;
}

/* Dispatch and combine check the rest. */
static ty_status read_arrays(layer *l, const ty_layer_output *given)
{
    const ty_layer_input *in = &l->in;
    if (in->num_tokens < 0 || in->num_tokens > in->most_tokens)
        return TY_REFUSE("this rank has %d tokens, but most_tokens is %d", in->num_tokens,
                         in->most_tokens);
    TY_TRY(ty_experts_check_arrays(&l->experts));
    TY_TRY(ty_read_struct("output", given, &l->out, sizeof l->out));
    TY_TRY(ty_check_range("output.reserved", l->out.reserved, 0, 0));
    TY_TRY(ty_check_array("output.rows", l->out.rows, in->num_tokens, 2));
    if (!l->out.memory || l->out.memory_bytes < l->at.end)
        return TY_REFUSE("output.memory has %" PRIu64 " bytes, but the call needs %" PRIu64
                         " (see ty_layer_describe)",
                         l->out.memory ? l->out.memory_bytes : 0, l->at.end);
    TY_TRY(ty_check_aligned("output.memory", l->out.memory, TY_LINE));
    uint64_t tokens = (uint64_t)in->num_tokens;
    const ty_span inputs[] = {
        {"input.rows", in->rows, tokens * input_row_bytes(l)},
        {"input.ids", in->ids, tokens * (uint64_t)in->top_k * ty_id_bytes(in->id_type)}};
    const ty_span outputs[] = {{"output.rows", l->out.rows, tokens * l->result.bytes},
                               {"output.memory", l->out.memory, l->at.end}};
    return ty_call_check_apart(inputs, outputs, sizeof inputs / sizeof *inputs);
}

/* ---- One pass ---- */

typedef struct pass {
    const layer *layer;
    ty_plan *plan;
    void *stream;
    int32_t first, tokens; /* of this rank's */
} pass;

static void *part(const layer *l, uint64_t offset)
{
    return (uint8_t *)l->out.memory + offset;
}

/* The pass's share of an optional array that has `bytes` for each token. */
static void *slice(const pass *p, const void *array, uint64_t bytes)
{
    return array ? (uint8_t *)array + (uint64_t)p->first * bytes : NULL;
}

/* Fused, it writes no rows or scales. */
static ty_status dispatch(const pass *p)
{
    const layer *l = p->layer;
    const ty_layer_input *in = &l->in;
    bool is_cast = in->dtype == TY_BYTES;
    ty_routing routing =
        TY_INIT(ty_routing, .num_tokens = p->tokens, .top_k = in->top_k, .id_type = in->id_type,
                .ids = slice(p, in->ids, (uint64_t)in->top_k * ty_id_bytes(in->id_type)),
                .placement = in->placement, .tag = in->tag, .memory = part(l, l->at.routing),
                .memory_bytes = l->at.arrivals - l->at.routing);
    ty_dispatch_input input =
        TY_INIT(ty_dispatch_input, .hidden = l->experts.hidden, .dtype = in->dtype,
                .cast = is_fp8(l) && !is_cast ? TY_CAST_FP8_PER_128 : TY_CAST_NONE,
                .num_scales = is_cast ? l->token.num_scales : 0,
                .rows = slice(p, in->rows, input_row_bytes(l)),
                .scales = slice(p, in->scales, (uint64_t)l->token.num_scales * sizeof(float)));
    ty_dispatch_output output =
        TY_INIT(ty_dispatch_output, .capacity = in->capacity, .rows = part(l, l->at.rows),
                .scales = part(l, l->at.scales), .offsets = part(l, l->at.offsets),
                .origins = l->fused ? part(l, l->at.origins) : NULL,
                .memory = part(l, l->at.arrivals), .memory_bytes = l->at.offsets - l->at.arrivals);
    return ty_dispatch(p->plan, &routing, &input, &output, p->stream);
}

/* If the dispatch fails on the GPU, its offsets are zeros, and the kernels find no work. */
static ty_status run_experts(const pass *p)
{
    const layer *l = p->layer;
    ty_expert_rows rows = {.offsets = part(l, l->at.offsets),
                           .capacity = l->rows[0],
                           .inner_capacity = l->rows[1],
                           .rows = part(l, l->at.rows),
                           .scales = part(l, l->at.scales),
                           .inner = part(l, l->at.inner),
                           .inner_scales = part(l, l->at.inner_scales),
                           .out = l->fused ? NULL : part(l, l->at.rows)};
    if (!l->fused)
        return ty_experts_run(l->group, &l->experts, &rows, p->stream);
    ty_fused_rows fused = {(int32_t)l->in.capacity, l->in.top_k, part(l, l->at.origins),
                           part(l, l->at.fusion)};
    return ty_fusion_run(l->group, &l->experts, &rows, &fused, p->stream);
}

static ty_status combine(const pass *p)
{
    const layer *l = p->layer;
    ty_combine_input input = TY_INIT(ty_combine_input, .hidden = l->experts.hidden,
                                     .dtype = TY_BF16, .rows = part(l, l->at.rows));
    ty_combine_output output =
        TY_INIT(ty_combine_output, .rows = slice(p, l->out.rows, l->result.bytes),
                .weights = slice(p, l->in.weights, (uint64_t)l->in.top_k * sizeof(float)),
                .lost = slice(p, l->out.lost, sizeof(uint32_t)));
    return ty_combine(p->plan, &input, &output, p->stream);
}

static ty_status run_pass(const pass *p)
{
    TY_TRY(dispatch(p));
    TY_TRY(run_experts(p));
    return combine(p);
}

/* ---- The call ---- */

/* After an error on this rank alone, fails the rounds that the others go on to. */
static ty_status abandon(const pass *p, int64_t rounds, ty_status status)
{
    ty_error error;
    ty_error_keep(&error, status);
    ty_dispatch_input input = TY_INIT(ty_dispatch_input, .flags = TY_ABANDON);
    for (; rounds > 0 && status != TY_BUSY && ty_health_check(p->layer->group) == TY_OK; rounds--)
        (void)ty_dispatch(p->plan, NULL, &input, NULL, p->stream);
    return ty_error_raise(&error);
}

static ty_status run_passes(pass *p)
{
    const layer *l = p->layer;
    for (int32_t index = 0; index < l->passes; index++) {
        p->first = TY_MIN(index * l->pass_tokens, l->in.num_tokens);
        p->tokens = TY_MIN(l->in.num_tokens - p->first, l->pass_tokens);
        ty_status status = run_pass(p);
        if (status != TY_OK)
            return abandon(p, 2LL * (l->passes - index - 1) + l->group->layer.combines, status);
    }
    return TY_OK;
}

ty_status ty_layer(ty_group *group, const ty_experts *experts, const ty_layer_input *input,
                   const ty_layer_output *output, void *stream)
{
    TY_RANGE("layer");
    layer l = {.group = group};
    pass p = {.layer = &l, .stream = stream};
    TY_TRY(ty_health_check(group));
    TY_TRY(ty_plan_create(group, &p.plan));
    ty_status status = describe(&l, experts, input);
    status = status == TY_OK ? read_arrays(&l, output) : status;
    ty_layer_begin(group, TY_MAX(l.in.most_tokens, 1), l.fused);
    status = status == TY_OK ? run_passes(&p) : abandon(&p, 2LL * l.passes, status);
    ty_layer_end(group);
    ty_plan_destroy(p.plan);
    return status;
}

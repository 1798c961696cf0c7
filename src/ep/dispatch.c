/* Dispatch: from the caller's structs to a ty_dispatch_job. */
#include "ep/call.h"
#include "group/arguments.h"
#include "group/faults.h"
#include "os/nvtx.h"
#include "protocol/format.h"
#include "protocol/rules.h"

/* One direction through an array of scales. Doubles cannot overflow, and are exact for any array
 * that exists. */
typedef struct axis {
    double length, stride;
} axis;

enum { AXES = 3 };

/* Scales that are `written` must each have a place of their own: every stride has to clear all that
 * the smaller ones span. */
static ty_status check_axes(const char *name, const axis axes[AXES], bool written)
{
    for (int i = 0; i < AXES; i++) {
        double inner = 0;
        for (int other = 0; other < AXES; other++)
            if (other != i && axes[other].stride <= axes[i].stride)
                inner += (axes[other].length - 1) * axes[other].stride;
        bool absurd = axes[i].stride < 0 || axes[i].length * axes[i].stride > 0x1p56;
        if (absurd || (written && axes[i].length > 1 && inner >= axes[i].stride))
            return TY_REFUSE(
                "%s %s with row stride %.0f, column stride %.0f and expert stride %.0f", name,
                absurd ? "is out of range" : "would overlap itself", axes[0].stride, axes[1].stride,
                axes[2].stride);
    }
    return TY_OK;
}

static ty_scales scales_at(const ty_dispatch_job *job, const void *at, int64_t row_stride,
                           int64_t column_stride)
{
    return (ty_scales){(uint8_t *)at, row_stride ? row_stride : job->round.row.num_scales,
                       column_stride ? column_stride : 1, 0};
}

static ty_status read_microscaling(ty_dispatch_job *job, const ty_dispatch_input *input)
{
    const ty_row_format *row = &job->round.row;
    if (input->scale_format)
        return TY_REFUSE("input.scale_format is %d, but MXFP8 and NVFP4 have their own",
                         input->scale_format);
    if (row->elements % row->scale_group)
        return TY_REFUSE("hidden is %d, but a cast to %s needs a multiple of %d", row->elements,
                         input->cast == TY_CAST_MXFP8 ? "MXFP8" : "NVFP4", row->scale_group);
    job->global_scale = input->global_scale;
    return ty_check_aligned("input.global_scale", input->global_scale, sizeof(float));
}

static ty_status read_cast(ty_dispatch_job *job, const ty_dispatch_input *input, int32_t dtype)
{
    TY_TRY(ty_check_range("input.scale_format", input->scale_format, TY_SCALES_FLOAT,
                          TY_SCALES_UE8M0));
    if (dtype != TY_BF16)
        return TY_REFUSE("input.cast needs bf16 rows, but their dtype is %d", dtype);
    if (input->scales || input->num_scales || input->scale_bytes == 1)
        return TY_REFUSE("input.cast makes its own scales, so input.scales, input.num_scales and "
                         "input.scale_bytes must be unset");
    job->round.row = ty_cast_format(job->round.row.elements, input->cast, input->scale_format);
    job->round.params[TY_PARAM_CAST] = (uint32_t)input->cast;
    job->round.params[TY_PARAM_SCALE_FORMAT] = (uint32_t)input->scale_format;
    return ty_is_microscaled(&job->round.row) ? read_microscaling(job, input) : TY_OK;
}

static ty_status read_given_scales(ty_dispatch_job *job, const ty_dispatch_input *input)
{
    int32_t tokens = job->round.plan.tokens;
    TY_TRY(ty_check_range("input.num_scales", input->num_scales, 0, TY_MAX_HIDDEN));
    if (input->scale_format)
        return TY_REFUSE("input.scale_format is %d, but there is no cast", input->scale_format);
    if (input->num_scales == 0 && (input->scales || input->scale_bytes == 1))
        return TY_REFUSE("input.scales or input.scale_bytes is set, but input.num_scales is 0");
    job->round.row = ty_with_scales(job->round.row, input->num_scales, input->scale_bytes);
    job->round.params[TY_PARAM_SCALE_FORMAT] = (uint32_t)job->round.row.scale_bytes;
    if (job->round.row.num_scales == 0)
        return TY_OK;
    TY_TRY(ty_check_array("input.scales", input->scales, tokens,
                          (uint32_t)job->round.row.scale_bytes));
    job->scales =
        scales_at(job, input->scales, input->scale_row_stride, input->scale_column_stride);
    axis axes[AXES] = {{tokens, (double)job->scales.row_stride},
                       {job->round.row.num_scales, (double)job->scales.column_stride},
                       {1, 0}};
    return check_axes("input.scales", axes, false);
}

static ty_status read_input(ty_call *call, const ty_dispatch_input *given)
{
    ty_dispatch_job *job = &call->job.dispatch;
    ty_dispatch_input input;
    TY_TRY(ty_read_grown_struct("input", given, &input, sizeof input,
                                offsetof(ty_dispatch_input, global_scale)));
    ty_call_input common = {input.flags, input.hidden, input.dtype, input.sms};
    TY_TRY(ty_call_read_options(call, &common));
    TY_TRY(ty_call_read_row(call, &common, TY_BYTES));
    TY_TRY(ty_check_range("input.reserved", input.reserved, 0, 0));
    TY_TRY(ty_check_range("input.cast", input.cast, TY_CAST_NONE, TY_CAST_NVFP4));
    if (input.global_scale && input.cast != TY_CAST_NVFP4)
        return TY_REFUSE("input.global_scale is given, but input.cast is %d, not TY_CAST_NVFP4",
                         input.cast);
    if (input.scale_bytes != 0 && input.scale_bytes != 1 && input.scale_bytes != 4)
        return TY_REFUSE("input.scale_bytes is %d, but must be 1 or 4", input.scale_bytes);
    job->input_row_bytes = job->round.row.bytes;
    TY_TRY(input.cast ? read_cast(job, &input, common.dtype) : read_given_scales(job, &input));
    job->round.params[TY_PARAM_SCALES] = (uint32_t)job->round.row.num_scales;

    TY_TRY(ty_check_array("input.rows", input.rows, job->round.plan.tokens,
                          ty_dtype_bytes(common.dtype)));
    TY_TRY(ty_check_aligned("input.side", input.side, sizeof(float)));
    if (input.side && call->shape.masked)
        return TY_REFUSE("input.side is given, but a routing by mask takes no side payload");
    job->rows = input.rows;
    job->side = input.side;
    return ty_call_fit(call, true);
}

/* Metadata is the arrays that describe the rows, and is all that a failed call writes. */
static ty_status read_metadata(ty_dispatch_job *job, const ty_dispatch_output *output)
{
    const ty_plan_view *plan = &job->round.plan;
    TY_TRY(ty_check_range("output.blocked_scales", output->blocked_scales, 0, 1));
    TY_TRY(ty_check_range("output.capacity", output->capacity, 0, INT32_MAX));
    TY_TRY(ty_check_aligned("output.side", output->side, sizeof(float)));
    TY_TRY(ty_check_aligned("output.ids", output->ids, ty_id_bytes(plan->id_type)));
    TY_TRY(ty_check_aligned("output.origins", output->origins, sizeof(int32_t)));
    TY_TRY(ty_check_aligned("output.counts", output->counts, sizeof(int32_t)));
    TY_TRY(ty_check_aligned("output.offsets", output->offsets, sizeof(int32_t)));
    TY_TRY(ty_check_aligned("output.source_counts", output->source_counts, sizeof(int32_t)));
    TY_TRY(ty_check_aligned("output.dropped", output->dropped, sizeof(int32_t)));
    TY_TRY(ty_check_aligned("output.waits", output->waits, sizeof(int64_t)));
    if (output->offsets && plan->layout == TY_LAYOUT_RANK)
        return TY_REFUSE("output.offsets is given, but layout rank does not group rows by expert");
    job->out.capacity = output->capacity;
    job->out.side = output->side;
    job->out.ids = output->ids;
    job->out.origins = output->origins;
    job->out.counts = output->counts;
    job->out.offsets = output->offsets;
    job->out.source_counts = output->source_counts;
    job->out.dropped = output->dropped;
    job->round.waits = output->waits;
    return TY_OK;
}

static ty_status read_blocked_scales(ty_dispatch_job *job, const ty_dispatch_output *output)
{
    const ty_row_format *row = &job->round.row;
    if (output->scale_row_stride || output->scale_column_stride || output->scale_expert_stride)
        return TY_REFUSE("output.blocked_scales is set, so the scales' strides must be unset");
    if (row->scale_bytes != sizeof(uint32_t))
        return TY_REFUSE("output.blocked_scales needs scales of 4 bytes, but input.scale_bytes is "
                         "%d; pass four as one",
                         row->scale_bytes);
    TY_TRY(ty_check_array("output.scales", output->scales, output->capacity, 16));
    uint64_t rows = ty_align((uint64_t)job->round.plan.expert_stride, TY_SCALE_BLOCK_ROWS);
    job->out.scales = (ty_scales){output->scales, row->num_scales, TY_SCALE_BLOCK_ROWS,
                                  (int64_t)rows * row->num_scales};
    job->out.blocked_scales = true;
    return TY_OK;
}

static ty_status read_output_scales(ty_dispatch_job *job, const ty_dispatch_output *output)
{
    int64_t stride = job->round.plan.expert_stride, experts = job->round.plan.local_experts;
    if (output->scale_expert_stride && !stride)
        return TY_REFUSE("output.scale_expert_stride is %" PRId64
                         ", but the routing has no expert_stride",
                         output->scale_expert_stride);
    TY_TRY(ty_check_array("output.scales", output->scales, output->capacity,
                          (uint32_t)job->round.row.scale_bytes));
    ty_scales scales =
        scales_at(job, output->scales, output->scale_row_stride, output->scale_column_stride);
    axis rows = {(double)(stride ? stride : output->capacity), (double)scales.row_stride};
    double expert_stride = output->scale_expert_stride ? (double)output->scale_expert_stride
                                                       : (double)stride * rows.stride;
    axis axes[AXES] = {rows,
                       {job->round.row.num_scales, (double)scales.column_stride},
                       {stride ? (double)TY_MAX(experts, 1) : 1, expert_stride}};
    TY_TRY(check_axes("output.scales", axes, output->capacity > 0));
    scales.expert_stride = (int64_t)expert_stride;
    job->out.scales = scales;
    return TY_OK;
}

/* A new plan keeps its arrivals in output.memory. */
static ty_status read_arrival_memory(ty_call *call, const ty_dispatch_output *output)
{
    ty_round *round = &call->job.round;
    TY_TRY(ty_plan_read_arrival_memory(call->group, output, &round->plan));
    return TY_OK;
}

/* Scales may have gaps in which another array lies, so only their first byte counts. */
static ty_status check_apart(const ty_dispatch_job *job)
{
    const ty_plan_view *plan = &job->round.plan;
    uint64_t tokens = (uint64_t)plan->tokens, choices = tokens * (uint64_t)plan->top_k;
    uint64_t rows = (uint64_t)job->out.capacity, id = ty_id_bytes(plan->id_type);
    uint64_t labels = plan->layout == TY_LAYOUT_RANK ? rows * (uint64_t)plan->top_k : rows;
    const ty_span inputs[] = {{"input.rows", job->rows, tokens * job->input_row_bytes},
                              {"input.scales", job->scales.at, tokens > 0},
                              {"input.side", job->side, choices * sizeof(float)},
                              {"routing.ids", job->ids, choices * id}};
    const ty_span outputs[] = {{"output.rows", job->out.rows, rows * job->round.row.bytes},
                               {"output.scales", job->out.scales.at, rows > 0},
                               {"output.side", job->out.side, labels * sizeof(float)},
                               {"output.ids", job->out.ids, labels * id}};
    return ty_call_check_apart(inputs, outputs, sizeof inputs / sizeof *inputs);
}

static ty_status read_dropping(ty_call *call, const ty_dispatch_output *output)
{
    const ty_plan_view *plan = &call->job.round.plan;
    bool drops = plan->most_arrivals != 0;
    if (output->dropped && !drops)
        return TY_REFUSE("output.dropped is given, but routing.drops is not set");
    if (drops && call->reuses_plan && output->capacity != call->shape.capacity)
        return TY_REFUSE("output.capacity is %" PRId64
                         ", but the plan has dropped what did not fit "
                         "in %" PRId64 " rows, which a replay needs too",
                         output->capacity, call->shape.capacity);
    if (drops && output->capacity > 0 && ty_usable_rows(plan, output->capacity) == 0)
        return TY_REFUSE("output.capacity is %" PRId64 ", which is less than the alignment of %d, "
                         "so every row would be dropped",
                         output->capacity, plan->alignment);
    call->shape.capacity = output->capacity;
    return TY_OK;
}

static ty_status read_output(ty_call *call, const ty_dispatch_output *given)
{
    if (call->kind != TY_KIND_DISPATCH)
        return TY_REFUSE("ty_dispatch_receive was given a combine's call");
    /* Without counts, a caller could make no output. */
    if (!call->shape.shaped || (!given && call->error.status != TY_OK))
        return ty_error_raise(&call->error);

    ty_dispatch_job *job = &call->job.dispatch;
    const ty_plan_view *plan = &job->round.plan;
    ty_dispatch_output output;
    TY_TRY(ty_plan_copy_output(given, &output));
    TY_TRY(read_metadata(job, &output));
    if (job->round.refusal.code != TY_FAULT_NONE)
        return TY_OK;

    TY_TRY(read_dropping(call, &output));
    int64_t strided_rows = (int64_t)plan->local_experts * plan->expert_stride;
    if (output.capacity < strided_rows)
        return TY_REFUSE("output.capacity is %" PRId64 ", but %d experts with expert_stride %d "
                         "take %" PRId64 " rows",
                         output.capacity, plan->local_experts, plan->expert_stride, strided_rows);
    TY_TRY(ty_check_array("output.rows", output.rows, output.capacity,
                          ty_div_up((uint32_t)job->round.row.element_bits, 8)));
    job->out.rows = output.rows;
    call->shape.rows =
        TY_MIN(call->shape.rows, plan->expert_stride ? strided_rows : output.capacity);
    if (job->round.row.num_scales > 0)
        TY_TRY(output.blocked_scales ? read_blocked_scales(job, &output)
                                     : read_output_scales(job, &output));
    if (job->round.input_lent)
        TY_TRY(check_apart(job));
    return call->reuses_plan ? TY_OK : read_arrival_memory(call, &output);
}

static ty_status read_send_half(ty_call *call, const ty_routing *routing,
                                const ty_dispatch_input *input)
{
    if (routing)
        TY_TRY(ty_plan_read_routing(call, routing));
    return read_input(call, input);
}

ty_status ty_dispatch_send(ty_plan *plan, const ty_routing *routing, const ty_dispatch_input *input,
                           void *stream, ty_call **call)
{
    TY_RANGE("dispatch_send");
    ty_call *begun;
    TY_TRY(ty_check_given("call", call));
    *call = NULL;
    TY_TRY(ty_call_begin(plan, TY_KIND_DISPATCH, routing == NULL, &begun));
    TY_TRY(ty_call_send(begun, read_send_half(begun, routing, input), false, stream));
    *call = begun;
    return TY_OK;
}

ty_status ty_dispatch_receive(ty_call *call, const ty_dispatch_output *output, void *stream)
{
    TY_RANGE("dispatch_receive");
    TY_TRY(ty_call_check_pending(call));
    return ty_call_receive(call, read_output(call, output), stream);
}

ty_status ty_dispatch(ty_plan *plan, const ty_routing *routing, const ty_dispatch_input *input,
                      const ty_dispatch_output *output, void *stream)
{
    TY_RANGE("dispatch");
    ty_call *call;
    TY_TRY(ty_call_begin(plan, TY_KIND_DISPATCH, routing == NULL, &call));
    call->job.round.input_lent = true;
    ty_status read_status = read_send_half(call, routing, input);
    if (read_status == TY_OK && ty_call_can_fuse(call) && read_output(call, output) == TY_OK)
        return ty_call_fused(call, stream);
    TY_TRY(ty_call_send(call, read_status, true, stream));
    return ty_dispatch_receive(call, output, stream);
}

/* Runs the call's one counts step. If the round has failed, that becomes the call's error. */
static ty_status run_counts(ty_call *call, const ty_counts_result *result, void *stream)
{
    ty_group *group = call->group;
    ty_dispatch_job *job = &call->job.dispatch;
    job->ticket = ++group->tickets;
    TY_TRY(group->backend->run(group->device, TY_STEP_DISPATCH_COUNTS, job, stream, false));
    job->counted = true;
    ty_status status = ty_health_wait(group, stream, &result->ticket, job->ticket);
    if (status != TY_OK)
        return ty_health_fail(group, status);
    TY_TRY(ty_health_check(group));
    if (result->fault.code != TY_FAULT_NONE)
        ty_call_set_error(call, ty_health_fail_round(group, &result->fault));
    call->shape.rows = result->rows;
    return TY_OK;
}

static ty_status count(ty_call *call, ty_counts *counts, void *stream)
{
    const ty_round *round = &call->job.round;
    const ty_counts_result *result = &round->ctx.report->counts_results[round->lane];
    TY_TRY(ty_health_check(call->group));
    if (!round->host_reports && !call->job.dispatch.counted) {
        TY_TRY(ty_health_check_eager(call->group, stream, "wait for counts"));
        TY_TRY(run_counts(call, result, stream));
    }
    if (round->host_reports)
        return ty_error_raise(&call->error);
    if (result->rows > INT32_MAX)
        return ty_fail(TY_OVERFLOW, round->ctx.rank,
                       "rank %d needs %" PRId64 " rows, but an output holds at most %d",
                       round->ctx.rank, result->rows, INT32_MAX);
    ty_counts answer = {.num_local_experts = round->plan.local_experts,
                        .rows = result->rows,
                        .tokens = result->tokens,
                        .expert_counts = result->counts};
    return ty_write_struct("counts", counts, &answer, sizeof answer);
}

ty_status ty_dispatch_counts(ty_call *call, ty_counts *counts, void *stream)
{
    TY_RANGE("dispatch_counts");
    TY_TRY(ty_call_check_pending(call));
    if (call->kind != TY_KIND_DISPATCH)
        return TY_REFUSE("ty_dispatch_counts was given a combine's call");
    ty_status status = count(call, counts, stream);
    if (!call->job.round.host_reports)
        ty_error_keep(&call->error, status);
    return status;
}

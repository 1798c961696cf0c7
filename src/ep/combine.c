/* Combine: from the caller's structs to a ty_combine_job. */
#include "compat/drop_in.h"
#include "ep/call.h"
#include "group/arguments.h"
#include "os/nvtx.h"
#include "protocol/rules.h"

#define COUNTING_SMS 4

static ty_status read_sum(ty_combine_job *job, const ty_combine_input *input)
{
    TY_TRY(ty_check_range("input.sum", input->sum, TY_SUM_EXACT, TY_SUM_PER_RANK));
    bool by_expert = job->round.plan.layout == TY_LAYOUT_EXPERT;
    job->presums = by_expert && input->sum == TY_SUM_PER_RANK;
    job->one_per_rank = job->presums || !by_expert;
    job->as_they_are = !job->presums && !job->round.plan.most_arrivals && !input->counters;
    job->round.params[TY_PARAM_SUM] = job->one_per_rank ? TY_SUM_PER_RANK : TY_SUM_EXACT;
    if (input->row_weights && !job->presums)
        return TY_REFUSE("input.row_weights needs layout expert and sum per_rank; with sum exact, "
                         "pass output.weights");
    job->row_weights = input->row_weights;
    return ty_check_aligned("input.row_weights", input->row_weights, sizeof(float));
}

static ty_status read_cast(ty_combine_job *job, const ty_combine_input *input)
{
    int32_t hidden = job->round.row.elements;
    if (input->cast != TY_CAST_MXFP8)
        return TY_REFUSE("input.cast is %d, but a combine has only TY_CAST_MXFP8", input->cast);
    if (job->dtype != TY_BF16)
        return TY_REFUSE("input.cast needs bf16 rows, but their dtype is %d", job->dtype);
    if (hidden % TY_MXFP8_GROUP)
        return TY_REFUSE("hidden is %d, but a cast to MXFP8 needs a multiple of %d", hidden,
                         TY_MXFP8_GROUP);
    job->round.row = ty_cast_results_format(hidden);
    job->round.params[TY_PARAM_CAST] = TY_CAST_MXFP8;
    return ty_check_aligned("input.rows", input->rows, 16);
}

static ty_status read_counters(ty_call *call, const ty_combine_input *input)
{
    ty_combine_job *job = &call->job.combine;
    if (!input->counters && (input->counter_rows || input->counter_target))
        return TY_REFUSE("input.counter_rows or input.counter_target is set, but input.counters is "
                         "NULL");
    if (!input->counters)
        return TY_OK;
    if (job->round.input_lent)
        return TY_REFUSE("counters need a combine in halves, whose input is not lent");
    if (job->one_per_rank || input->buffer)
        return TY_REFUSE("counters need layout expert and sum exact, and take no buffer");
    TY_TRY(ty_check_range("input.counter_rows", input->counter_rows, 1, INT32_MAX));
    TY_TRY(ty_check_range("input.sms", input->sms, 0, INT32_MAX));
    job->counters.at = input->counters;
    job->counters.rows = input->counter_rows;
    job->counters.target = input->counter_target;
    job->counters.sms = TY_MIN(input->sms ? input->sms : COUNTING_SMS, call->group->most_sms);
    return ty_check_aligned("input.counters", input->counters, sizeof(uint32_t));
}

/* Another plan's rows in the same place were written after the last combine was made. Unless the
 * buffer was acquired since, or a dispatch has met the other ranks, they may still be reading. */
static ty_status check_refill(const ty_call *call, ty_buffer *buffer, uint64_t offset,
                              uint64_t bytes)
{
    const ty_plan_head *plan = call->job.round.plan.head;
    if (buffer->read.plan && buffer->read.plan != plan &&
        buffer->read.dispatches == call->group->dispatches &&
        ty_overlap(offset, bytes, buffer->read.offset, buffer->read.bytes))
        return TY_REFUSE("the rows at offset %" PRIu64 " of input.buffer replace those of the last "
                         "combine, which other ranks may have been reading; acquire the buffer "
                         "before each refill",
                         offset);
    buffer->read.plan = plan;
    buffer->read.offset = offset;
    buffer->read.bytes = bytes;
    buffer->read.dispatches = call->group->dispatches;
    return TY_OK;
}

/* Other ranks will read these rows, and cannot tell where the buffer ends. */
static ty_status read_buffer(ty_call *call, ty_buffer *buffer)
{
    ty_combine_job *job = &call->job.combine;
    if (buffer->group != call->group)
        return TY_REFUSE("input.buffer belongs to another group");
    uintptr_t start = (uintptr_t)buffer->shared.pieces[job->round.ctx.rank].address;
    uint64_t bytes = (uint64_t)call->shape.rows * job->round.row.bytes;
    uint64_t offset = job->rows ? (uintptr_t)job->rows - start : 0;
    if (bytes > 0 && (offset > buffer->bytes || bytes > buffer->bytes - offset))
        return TY_REFUSE("input.rows must lie inside input.buffer, but the plan's %" PRId64
                         " rows take %" PRIu64 " bytes from offset %" PRId64
                         ", and the buffer has %" PRIu64,
                         call->shape.rows, bytes, (int64_t)offset, buffer->bytes);
    call->buffer = buffer;
    if (job->as_they_are && !ty_casts_results(&job->round)) {
        TY_TRY(check_refill(call, buffer, offset, bytes));
        job->buffer = buffer->shared.state;
        job->buffer_offset = offset;
        job->round.params[TY_PARAM_BUFFER] = buffer->number;
    }
    return TY_OK;
}

/* Turns the side values into trailers. */
static ty_status read_trailers(ty_call *call, const ty_combine_input *input)
{
    ty_combine_job *job = &call->job.combine;
    if (job->round.plan.layout != TY_LAYOUT_RANK || input->buffer || input->cast)
        return TY_REFUSE(
            "side values can be added up only in layout rank, and not in place or cast");
    TY_TRY(ty_check_array("input.side", input->side, call->shape.rows, sizeof(float)));
    job->round.row = ty_with_trailer(job->round.row, job->round.plan.top_k);
    job->trailers = input->side;
    job->side = NULL;
    job->round.params[TY_PARAM_SUM] = TY_SUM_WITH_TRAILERS;
    return ty_call_fit(call, true);
}

/* The row comes first, so that the output can be zeroed whatever else is wrong. */
static ty_status read_input(ty_call *call, const ty_combine_input *given)
{
    ty_combine_job *job = &call->job.combine;
    ty_combine_input input;
    TY_TRY(ty_read_grown_struct("input", given, &input, sizeof input,
                                offsetof(ty_combine_input, counters)));
    ty_call_input common = {input.flags & ~TY_ADD_SIDE, input.hidden, input.dtype,
                            input.counters ? 0 : input.sms};
    TY_TRY(ty_call_read_row(call, &common, TY_FP32));
    job->dtype = common.dtype;
    TY_TRY(ty_call_read_options(call, &common));
    TY_TRY(read_sum(job, &input));
    TY_TRY(ty_check_range("input.reserved", input.reserved, 0, 0));
    TY_TRY(read_counters(call, &input));
    if (input.cast)
        TY_TRY(read_cast(job, &input));

    TY_TRY(ty_check_array("input.rows", input.rows, call->shape.rows, ty_dtype_bytes(job->dtype)));
    TY_TRY(ty_check_aligned("input.side", input.side, sizeof(float)));
    if (input.side && call->shape.masked)
        return TY_REFUSE("input.side is given, but a routing by mask takes no side payload");
    int32_t records = job->round.plan.most_arrivals;
    job->most_arrivals = records ? records : (int32_t)call->shape.rows;
    job->rows = input.rows;
    job->side = input.side;
    if (input.flags & TY_ADD_SIDE)
        return read_trailers(call, &input);
    if (input.buffer)
        TY_TRY(read_buffer(call, input.buffer));
    return ty_call_fit(call, ty_pushes(job));
}

static ty_status check_apart(const ty_call *call)
{
    const ty_combine_job *job = &call->job.combine;
    const ty_plan_view *plan = &job->round.plan;
    uint64_t rows = (uint64_t)call->shape.rows, tokens = (uint64_t)plan->tokens;
    uint64_t slots = (uint64_t)plan->top_k * sizeof(float), bytes = job->round.row.bytes;
    bool lent = job->round.input_lent;
    const ty_span inputs[] = {{"input.rows", lent || job->buffer ? job->rows : NULL, rows * bytes},
                              {"input.side", lent ? job->side : NULL,
                               rows * (plan->layout == TY_LAYOUT_RANK ? slots : sizeof(float))}};
    const ty_span outputs[] = {{"output.rows", job->out.rows, tokens * bytes},
                               {"output.side", job->out.side, tokens * slots}};
    return ty_call_check_apart(inputs, outputs, sizeof inputs / sizeof *inputs);
}

static ty_status read_output(ty_call *call, const ty_combine_output *given)
{
    if (call->kind != TY_KIND_COMBINE)
        return TY_REFUSE("ty_combine_receive was given a dispatch's call");
    ty_combine_job *job = &call->job.combine;
    if (!call->shape.shaped || job->round.row.bytes == 0)
        return ty_error_raise(&call->error);

    ty_combine_output output;
    uint32_t element = ty_casts_results(&job->round) ? 16 : ty_dtype_bytes(job->dtype);
    TY_TRY(ty_read_struct("output", given, &output, sizeof output));
    TY_TRY(ty_check_range("output.reserved", output.reserved, 0, 0));
    TY_TRY(ty_check_array("output.rows", output.rows, job->round.plan.tokens, element));
    TY_TRY(ty_check_aligned("output.side", output.side, sizeof(float)));
    TY_TRY(ty_check_aligned("output.waits", output.waits, sizeof(int64_t)));
    job->round.waits = output.waits;
    TY_TRY(ty_check_aligned("output.lost", output.lost, sizeof(uint32_t)));
    job->out.rows = output.rows;
    job->out.lost = output.lost;
    job->out.side = output.side;
    if (job->round.refusal.code != TY_FAULT_NONE)
        return TY_OK;

    if (output.weights && job->one_per_rank)
        return TY_REFUSE("output.weights needs layout expert and sum exact; otherwise rows are "
                         "weighted on their expert's rank");
    TY_TRY(ty_check_aligned("output.weights", output.weights, sizeof(float)));
    TY_TRY(ty_check_aligned("output.bias[0]", output.bias[0], element));
    TY_TRY(ty_check_aligned("output.bias[1]", output.bias[1], element));
    job->out.weights = output.weights;
    job->out.bias[0] = output.bias[0];
    job->out.bias[1] = output.bias[1];
    return check_apart(call);
}

ty_status ty_combine_send(ty_plan *plan, const ty_combine_input *input, void *stream,
                          ty_call **call)
{
    TY_RANGE("combine_send");
    ty_call *begun;
    TY_TRY(ty_check_given("call", call));
    *call = NULL;
    TY_TRY(ty_call_begin(plan, TY_KIND_COMBINE, true, &begun));
    TY_TRY(ty_call_send(begun, read_input(begun, input), false, stream));
    *call = begun;
    return TY_OK;
}

ty_status ty_combine_receive(ty_call *call, const ty_combine_output *output, void *stream)
{
    TY_RANGE("combine_receive");
    TY_TRY(ty_call_check_pending(call));
    return ty_call_receive(call, read_output(call, output), stream);
}

ty_status ty_combine(ty_plan *plan, const ty_combine_input *input, const ty_combine_output *output,
                     void *stream)
{
    TY_RANGE("combine");
    ty_call *call;
    TY_TRY(ty_call_begin(plan, TY_KIND_COMBINE, true, &call));
    call->job.round.input_lent = true;
    ty_status read_status = read_input(call, input);
    if (read_status == TY_OK && ty_call_can_fuse(call) && read_output(call, output) == TY_OK)
        return ty_call_fused(call, stream);
    TY_TRY(ty_call_send(call, read_status, true, stream));
    return ty_combine_receive(call, output, stream);
}

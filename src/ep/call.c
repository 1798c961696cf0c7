#include "ep/call.h"

#include <string.h>

#include "group/arguments.h"
#include "group/faults.h"
#include "os/clock.h"
#include "protocol/rules.h"

ty_status ty_call_find_lane(const ty_group *group, int32_t *lane)
{
    for (*lane = 0; *lane < group->options.lanes; ++*lane)
        if (!group->calls[*lane].pending)
            return TY_OK;
    return ty_fail(TY_BUSY, -1,
                   "every lane is busy: finish a call with its receive half, or create the "
                   "group with more than %d lanes",
                   group->options.lanes);
}

int32_t ty_call_next_lane(const ty_group *group, int32_t lane)
{
    for (int32_t next = lane + 1; next < group->options.lanes; next++)
        if (!group->calls[next].pending)
            return next;
    return lane;
}

static ty_status find_lane(const ty_plan *plan, bool reuses_plan, int32_t *lane)
{
    const ty_group *group = plan->group;
    for (const ty_call *call = group->calls; call < group->calls + group->options.lanes; call++)
        if (call->pending && call->plan == plan && !(reuses_plan && call->reuses_plan))
            return ty_fail(TY_BUSY, -1, "the plan is busy: a %s with it awaits its receive half",
                           call->kind == TY_KIND_DISPATCH ? "dispatch" : "combine");
    TY_TRY(ty_call_find_lane(group, lane));
    if (group->layer.combines)
        *lane = ty_call_next_lane(group, *lane);
    return TY_OK;
}

ty_status ty_call_begin(ty_plan *plan, int kind, bool reuses_plan, ty_call **call)
{
    TY_TRY(ty_check_given("plan", plan));
    ty_group *group = plan->group;
    int32_t lane = 0;
    TY_TRY(ty_health_check_awake(group));
    TY_TRY(find_lane(plan, reuses_plan, &lane));

    ty_call *begun = *call = &group->calls[lane];
    group->dispatches += kind == TY_KIND_DISPATCH;
    begun->group = group;
    begun->kind = kind;
    begun->reuses_plan = reuses_plan;
    begun->plan = plan;
    begun->buffer = NULL;
    begun->error.status = TY_OK;
    memset(&begun->job, 0, sizeof begun->job);

    /* The input may be refused at any point, so nothing starts as a zero to divide by. */
    ty_round *round = &begun->job.round;
    round->ctx = group->ctx;
    round->lane = lane;
    round->reuses_plan = reuses_plan;
    round->params[TY_PARAM_KIND] = (uint32_t)kind;
    if (kind == TY_KIND_DISPATCH)
        round->params[TY_PARAM_LAYER] = ty_layer_param(
            group->layer.most_tokens, group->layer.most_tokens ? group->layer.passes++ : 0,
            group->layer.fused);
    round->only_signals = group->layer.fused;
    round->row.pitch = TY_LINE;
    round->lane_tokens = 1;
    bool inherits = reuses_plan && plan->shape.shaped;
    begun->shape = inherits ? plan->shape : (ty_plan_shape){.rows = INT32_MAX};
    round->plan =
        inherits ? plan->view : (ty_plan_view){.top_k = 1, .num_experts = 1, .alignment = 1};
    return TY_OK;
}

ty_status ty_call_read_row(ty_call *call, ty_call_input *input, int32_t last_dtype)
{
    const ty_group_options *options = &call->group->options;
    input->hidden = input->hidden ? input->hidden : options->hidden;
    input->dtype = input->dtype ? input->dtype : options->dtype;
    TY_TRY(ty_check_range("input.hidden", input->hidden, 1, TY_MAX_HIDDEN));
    TY_TRY(ty_check_range("input.dtype", input->dtype, TY_BF16, last_dtype));
    ty_round *round = &call->job.round;
    round->row = ty_plain_format(input->hidden, input->dtype);
    round->params[TY_PARAM_HIDDEN] = (uint32_t)input->hidden;
    round->params[TY_PARAM_DTYPE] = (uint32_t)input->dtype;
    return TY_OK;
}

ty_status ty_call_refuse(ty_call *call, int32_t code, int64_t a, int64_t b)
{
    ty_round *round = &call->job.round;
    round->refusal = ty_fault_of(code, round->ctx.rank, a, b, 0);
    return ty_fail_fault(&round->ctx, &round->refusal);
}

/* A small batch is over before it could fill NVLink, and ends soonest on as many SMs as it may
 * have. */
static int32_t default_budget(const ty_group *group, int32_t tokens)
{
    return tokens <= group->ctx.map.chunking.batch_tokens ? group->small_sms : group->info.sms;
}

ty_status ty_call_read_options(ty_call *call, const ty_call_input *input)
{
    ty_round *round = &call->job.round;
    if (input->flags & ~(uint32_t)(TY_LEND | TY_ABANDON))
        return TY_REFUSE("input.flags is %#x, which has unknown bits", input->flags);
    if (input->flags & TY_ABANDON)
        return TY_REFUSE("the caller abandoned the call (TY_ABANDON)");
    if (call->reuses_plan && call->plan->state == TY_PLAN_EMPTY)
        return TY_REFUSE("the plan is empty: dispatch with a routing first");
    if (call->reuses_plan && call->plan->state == TY_PLAN_FAILED)
        return ty_call_refuse(call, TY_FAULT_FAILED_PLAN, 0, 0);
    TY_TRY(ty_check_range("input.sms", input->sms, 0, INT32_MAX));
    const ty_group *group = call->group;
    /* Rounds that only signal move nothing over a link, unless their own window is behind one. */
    bool takes_all = round->only_signals && group->info.window_memory != TY_MEMORY_HOST;
    int32_t sms = takes_all ? group->most_sms : TY_MIN(input->sms, group->most_sms);
    round->sms = sms ? sms : default_budget(group, round->plan.tokens);
    round->has_budget = sms || group->options.sms;
    /* A fused kernel needs all rows in the window at once, and only lent ones go in chunks. */
    round->input_lent = !round->only_signals && (round->input_lent || input->flags & TY_LEND);
    round->params[TY_PARAM_EXPERTS] = (uint32_t)round->plan.seats;
    round->params[TY_PARAM_TOP_K] = (uint32_t)round->plan.top_k;
    round->params[TY_PARAM_LAYOUT] = (uint32_t)round->plan.layout;
    return TY_OK;
}

ty_status ty_call_fit(ty_call *call, bool must_fit)
{
    ty_round *round = &call->job.round;
    uint64_t pitch = round->row.pitch;
    int32_t lane_tokens = ty_lane_tokens(&round->ctx.map, call->kind, pitch, round->plan.top_k);
    if (lane_tokens == 0)
        return TY_REFUSE("one token of hidden %u takes %" PRIu64
                         " bytes, which is more than a window holds; "
                         "create the group with a larger hidden or max_tokens",
                         round->params[TY_PARAM_HIDDEN],
                         pitch * (uint64_t)(call->kind == TY_KIND_COMBINE ? round->plan.top_k : 1));
    round->params[TY_PARAM_PITCH] = (uint32_t)pitch;
    round->lane_tokens = lane_tokens;
    if (must_fit && !ty_fits(round, round->plan.tokens))
        return ty_call_refuse(call, TY_FAULT_TOKENS, round->plan.tokens, ty_split_tokens(round));
    return TY_OK;
}

void ty_call_set_error(ty_call *call, ty_status status)
{
    if (call->job.round.host_reports)
        return;
    call->job.round.host_reports = true;
    ty_error_keep(&call->error, status);
    if (call->error.rank < 0)
        call->error.rank = call->job.round.ctx.rank;
}

static ty_status run(ty_call *call, ty_step step, void *stream, bool more)
{
    return call->group->backend->run(call->group->device, step, &call->job, stream, more);
}

/* Logs the call for `tokenyard status`. There is no lock: a torn read garbles only one line. */
static void list_call(ty_call *call)
{
    ty_status_page *page = call->group->monitoring.page;
    call->listing = page->listed++;
    page->calls[call->listing % TY_LISTED_CALLS] = (ty_listed_call){
        .began_ns = ty_clock_now(), .kind = call->kind, .tokens = call->job.round.plan.tokens};
}

static void list_end(const ty_call *call)
{
    ty_status_page *page = call->group->monitoring.page;
    if (page->listed - call->listing <= TY_LISTED_CALLS)
        page->calls[call->listing % TY_LISTED_CALLS].has_returned = true;
}

ty_status ty_call_send(ty_call *call, ty_status read_status, bool whole, void *stream)
{
    ty_round *round = &call->job.round;
    if (read_status != TY_OK) {
        ty_call_set_error(call, read_status);
        if (round->refusal.code == TY_FAULT_NONE)
            round->refusal = ty_fault_of(TY_FAULT_ARGUMENT, round->ctx.rank, 0, 0, 0);
        /* Bad input must not invalidate a plan that the call only reuses. */
        if (round->reuses_plan)
            round->plan.head = NULL;
        round->reuses_plan = false;
    }
    bool dispatches = call->kind == TY_KIND_DISPATCH;
    list_call(call);
    TY_TRY(run(call, dispatches ? TY_STEP_DISPATCH_SEND : TY_STEP_COMBINE_SEND, stream, whole));
    call->pending = true;
    return TY_OK;
}

ty_status ty_call_check_apart(const ty_span *inputs, const ty_span *outputs, size_t count)
{
    for (const ty_span *in = inputs; in < inputs + count; in++)
        for (const ty_span *out = outputs; in->at && out < outputs + count; out++)
            if (out->at && ty_overlap((uintptr_t)in->at, in->bytes, (uintptr_t)out->at, out->bytes))
                return TY_REFUSE("%s at %p overlaps %s at %p, which the call reads meanwhile",
                                 out->name, out->at, in->name, in->at);
    return TY_OK;
}

ty_status ty_call_check_pending(const ty_call *call)
{
    TY_TRY(ty_check_given("call", call));
    TY_TRY(ty_health_check_open(call->group));
    return call->pending ? TY_OK
                         : TY_REFUSE("the call has already ended, or a recovery has dropped it");
}

static ty_status run_receive(ty_call *call, void *stream)
{
    bool dispatches = call->kind == TY_KIND_DISPATCH;
    return run(call, dispatches ? TY_STEP_DISPATCH_RECEIVE : TY_STEP_COMBINE_RECEIVE, stream,
               false);
}

/* After the receive step. */
static ty_status outcome(ty_call *call)
{
    TY_TRY(ty_health_after_step(call->group));
    return call->job.round.host_reports ? ty_error_raise(&call->error) : TY_OK;
}

/* Otherwise the device may yet find the output too small. */
static bool knows_outcome(const ty_call *call)
{
    return call->group->backend->synchronous ||
           (call->kind == TY_KIND_DISPATCH && call->job.dispatch.counted);
}

static ty_status end_call(ty_call *call, ty_status status)
{
    call->pending = false;
    list_end(call);
    ty_layer_rounds *layer = &call->group->layer;
    layer->combines = layer->most_tokens && !layer->combines;
    if (!call->reuses_plan && call->plan) {
        call->plan->state = status == TY_OK ? TY_PLAN_RESOLVED : TY_PLAN_FAILED;
        call->plan->shape = call->shape;
        call->plan->view = call->job.round.plan;
    } else if (call->plan && status == TY_OK && knows_outcome(call)) {
        /* A replay may have shown that the rows are fewer than was known. */
        call->plan->shape.rows = TY_MIN(call->plan->shape.rows, call->shape.rows);
    }
    return status;
}

ty_status ty_call_receive(ty_call *call, ty_status read_status, void *stream)
{
    if (read_status != TY_OK) {
        ty_call_set_error(call, read_status);
        call->job.round.skips_output = true;
    }
    ty_status status = run_receive(call, stream);
    /* If the step did not start, this rank is half a round behind for ever. */
    return end_call(call, status == TY_OK ? outcome(call) : ty_health_fail(call->group, status));
}

/* A fused kernel sends only once all of its blocks have SMs. With more than half of a GPU, it could
 * be kept from that by a kernel such as NCCL's, which waits for a GPU that this call has filled. */
bool ty_call_can_fuse(const ty_call *call)
{
    const ty_group *group = call->group;
    bool one_gpu = group->info.ranks_on_device == group->options.ranks;
    return group->device->fuses && ty_can_fuse(&call->job.round) &&
           (one_gpu || call->job.round.sms <= (group->most_sms + 1) / 2);
}

ty_status ty_call_fused(ty_call *call, void *stream)
{
    call->job.round.fused = true;
    list_call(call);
    TY_TRY(run_receive(call, stream));
    return end_call(call, outcome(call));
}

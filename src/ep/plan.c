/* Plans, and the routings that they are resolved from. */
#include <stdlib.h>

#include "ep/call.h"
#include "group/arguments.h"
#include "group/placement.h"
#include "group/seat_history.h"

ty_status ty_plan_create(ty_group *group, ty_plan **plan)
{
    TY_TRY(ty_check_given("plan", plan));
    *plan = NULL;
    TY_TRY(ty_health_check_open(group));
    *plan = calloc(1, sizeof **plan);
    if (!*plan)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a plan");
    (*plan)->group = group;
    group->refs++;
    return TY_OK;
}

/* A pending call has its own copy of the view, and can finish without the plan. */
void ty_plan_destroy(ty_plan *plan)
{
    if (!plan)
        return;
    for (int32_t lane = 0; lane < TY_MAX_LANES; lane++)
        if (plan->group->calls[lane].plan == plan)
            plan->group->calls[lane].plan = NULL;
    ty_group_unref(plan->group);
    free(plan);
}

/* These two give 0 for a count that a call would refuse anyway. */
uint64_t ty_routing_memory_size(const ty_group *group, int32_t num_tokens)
{
    ty_plan_view view;
    if (!group || num_tokens < 0 || num_tokens > TY_MAX_TOKENS)
        return 0;
    return ty_plan_lay_out_routing(&group->ctx.map, num_tokens, 0, &view);
}

uint64_t ty_arrival_memory_size(const ty_group *group, int64_t capacity)
{
    ty_plan_view view;
    if (!group || capacity < 0 || capacity > INT32_MAX)
        return 0;
    return ty_plan_lay_out_arrivals(&group->ctx.map, capacity, 0, &view);
}

static ty_status copy_routing(const ty_routing *given, ty_routing *routing)
{
    TY_TRY(ty_read_grown_struct("routing", given, routing, sizeof *routing,
                                offsetof(ty_routing, tag)));
    TY_TRY(ty_check_range("routing.drops", routing->drops, 0, 1));
    TY_TRY(ty_check_range("routing.most_tokens", routing->most_tokens, 0,
                          routing->drops ? TY_MAX_TOKENS : 0));
    return ty_check_range("routing.reserved", routing->reserved, 0, 0);
}

ty_status ty_plan_copy_output(const ty_dispatch_output *given, ty_dispatch_output *output)
{
    return ty_read_grown_struct("output", given, output, sizeof *output,
                                offsetof(ty_dispatch_output, dropped));
}

/* The fields that give an output's arrays their shape. */
static ty_status read_shape(const ty_group *group, const ty_routing *routing, ty_plan_view *view)
{
    const ty_group_options *options = &group->options;
    int32_t top_k = routing->top_k ? routing->top_k : options->top_k;
    int32_t experts = routing->num_experts ? routing->num_experts : options->num_experts;
    int32_t fewest = group->seat_table || routing->placement ? options->num_experts : 1;
    TY_TRY(ty_check_range("routing.top_k", top_k, 1, options->top_k));
    TY_TRY(ty_check_range("routing.num_experts", experts, fewest, options->num_experts));
    TY_TRY(ty_check_range("routing.id_type", routing->id_type, TY_IDS_INT32, TY_IDS_INT64));
    TY_TRY(ty_check_range("routing.layout", routing->layout, TY_LAYOUT_EXPERT, TY_LAYOUT_RANK));
    if (routing->placement && group->seat_table)
        return TY_REFUSE("routing.placement is given, but this group's experts are fixed");
    view->top_k = top_k;
    view->num_experts = experts;
    view->seats = routing->placement ? ty_seats_of(options) : experts;
    view->local_experts = group->seat_table
                              ? group->info.num_local_experts
                              : ty_contiguous_count(view->seats, options->ranks, options->rank);
    view->id_type = routing->id_type;
    view->layout = routing->layout;
    return TY_OK;
}

/* The fields that space the experts out. Rows are numbered in 32 bits. */
static ty_status read_spacing(const ty_routing *routing, ty_plan_view *view)
{
    int32_t widest = INT32_MAX / TY_MAX(view->local_experts, 1);
    TY_TRY(ty_check_range("routing.alignment", routing->alignment, 0, widest));
    TY_TRY(ty_check_range("routing.expert_stride", routing->expert_stride, 0, widest));
    if (view->layout == TY_LAYOUT_RANK && (routing->alignment > 1 || routing->expert_stride))
        return TY_REFUSE("routing.alignment is %d and routing.expert_stride is %d, but layout rank "
                         "takes neither",
                         routing->alignment, routing->expert_stride);
    view->alignment = TY_MAX(routing->alignment, 1);
    view->expert_stride = routing->expert_stride;
    return TY_OK;
}

/* A home waits for a dropped choice like any other, so every arrival needs its record. */
static ty_status read_dropping(const ty_group_options *options, const ty_routing *routing,
                               ty_plan_view *view)
{
    view->most_arrivals = 0;
    if (!routing->drops)
        return TY_OK;
    int32_t batch = TY_MAX(view->tokens, routing->most_tokens);
    int64_t arrivals = (int64_t)options->ranks * TY_MAX(options->max_tokens, batch);
    if (view->layout == TY_LAYOUT_RANK)
        return TY_REFUSE("routing.drops is set, but only layout expert can drop rows");
    int64_t rows = arrivals * view->top_k +
                   (int64_t)view->local_experts * TY_MAX(view->alignment, view->expert_stride);
    if (rows > INT32_MAX)
        return TY_REFUSE("routing.drops is set, and %" PRId64 " rows could be needed, but a plan "
                         "numbers at most %d",
                         rows, INT32_MAX);
    view->most_arrivals = (int32_t)arrivals;
    return TY_OK;
}

static ty_status read_choices(ty_call *call, const ty_routing *routing)
{
    if (!routing->mask)
        TY_TRY(ty_check_array("routing.ids", routing->ids, routing->num_tokens,
                              ty_id_bytes(routing->id_type)));
    else if (routing->ids)
        return TY_REFUSE("routing.ids and routing.mask are both given; pass one");
    else if (routing->layout != TY_LAYOUT_RANK)
        return TY_REFUSE("routing.mask names no experts, so it needs layout rank");
    else if (routing->placement)
        return TY_REFUSE("routing.mask names no experts, so it takes no routing.placement");
    if (routing->placement) {
        if (routing->placement->group != call->group)
            return TY_REFUSE("routing.placement belongs to another group");
        call->job.round.ctx.seat_table = routing->placement->seat_table;
        call->job.round.placed = true;
    } else if (routing->mask) {
        ty_seat_history_note_mask(call->group);
    } else {
        ty_seat_history_note_call(call->group, call->job.round.plan.num_experts);
    }
    call->job.dispatch.ids = routing->ids;
    call->job.dispatch.mask = routing->mask;
    call->shape.masked = routing->mask != NULL;
    return TY_OK;
}

/* The home's side of the view, once it has its shape. */
static ty_status read_routing_memory(const ty_group *group, const ty_routing *routing,
                                     ty_plan_view *view)
{
    TY_TRY(ty_check_range("routing.num_tokens", routing->num_tokens, 0, TY_MAX_TOKENS));
    view->tokens = routing->num_tokens;
    TY_TRY(ty_check_memory("routing.memory", routing->memory, routing->memory_bytes,
                           ty_routing_memory_size(group, view->tokens), "ty_routing_memory_size"));
    ty_plan_lay_out_routing(&group->ctx.map, view->tokens, (uintptr_t)routing->memory, view);
    TY_TRY(read_spacing(routing, view));
    return read_dropping(&group->options, routing, view);
}

ty_status ty_plan_read_arrival_memory(const ty_group *group, const ty_dispatch_output *output,
                                      ty_plan_view *view)
{
    int64_t arrivals = view->most_arrivals ? view->most_arrivals : output->capacity;
    TY_TRY(ty_check_memory("output.memory", output->memory, output->memory_bytes,
                           ty_arrival_memory_size(group, arrivals), "ty_arrival_memory_size"));
    ty_plan_lay_out_arrivals(&group->ctx.map, arrivals, (uintptr_t)output->memory, view);
    return TY_OK;
}

ty_status ty_plan_read_routing(ty_call *call, const ty_routing *given)
{
    const ty_group *group = call->group;
    ty_plan_view *view = &call->job.round.plan;
    ty_routing routing;
    TY_TRY(copy_routing(given, &routing));
    TY_TRY(read_shape(group, &routing, view));
    call->shape.shaped = true;
    TY_TRY(read_routing_memory(group, &routing, view));
    TY_TRY(read_choices(call, &routing));
    call->job.round.params[TY_PARAM_TAG] = routing.tag;
    return group->is_ahead && !routing.tag ? ty_call_refuse(call, TY_FAULT_AHEAD, 0, 0) : TY_OK;
}

/* If that dispatch failed, the head in the routing's memory says so, and calls will find it. */
ty_status ty_plan_restore(ty_plan *plan, const ty_routing *routing,
                          const ty_dispatch_output *output)
{
    TY_TRY(ty_check_given("plan", plan));
    const ty_group *group = plan->group;
    TY_TRY(ty_health_check_open(group));
    for (int32_t lane = 0; lane < group->options.lanes; lane++)
        if (group->calls[lane].pending && group->calls[lane].plan == plan)
            return ty_fail(TY_BUSY, -1, "the plan is busy: a call with it awaits its receive half");

    ty_routing home;
    ty_dispatch_output arrivals;
    ty_plan_view view;
    TY_TRY(copy_routing(routing, &home));
    TY_TRY(ty_plan_copy_output(output, &arrivals));
    TY_TRY(read_shape(group, &home, &view));
    TY_TRY(read_routing_memory(group, &home, &view));
    int64_t strided_rows = (int64_t)view.local_experts * view.expert_stride;
    TY_TRY(ty_check_range("output.capacity", arrivals.capacity, strided_rows, INT32_MAX));
    TY_TRY(ty_plan_read_arrival_memory(group, &arrivals, &view));
    plan->state = TY_PLAN_RESOLVED;
    plan->shape = (ty_plan_shape){.shaped = true,
                                  .masked = home.mask != NULL,
                                  .rows = view.expert_stride ? strided_rows : arrivals.capacity,
                                  .capacity = arrivals.capacity};
    plan->view = view;
    return TY_OK;
}

static int64_t most_rows(const ty_group_options *options, const ty_plan_view *view)
{
    int64_t tokens = (int64_t)options->ranks * options->max_tokens;
    if (view->layout == TY_LAYOUT_RANK)
        return tokens;
    if (view->expert_stride || view->local_experts == 0)
        return (int64_t)view->local_experts * view->expert_stride;
    /* Ids may repeat, so every slot can come here, even to a single expert. Padding is worst when
     * as many experts as possible have just begun a block. */
    int64_t pairs = tokens * view->top_k, block = view->alignment;
    return (pairs + TY_MIN(pairs, view->local_experts) * (block - 1)) / block * block;
}

ty_status ty_worst_case_rows(const ty_group *group, const ty_routing *routing, int64_t *rows)
{
    ty_routing shape;
    ty_plan_view view;
    TY_TRY(ty_health_check_open(group));
    TY_TRY(ty_check_given("rows", rows));
    TY_TRY(copy_routing(routing, &shape));
    TY_TRY(read_shape(group, &shape, &view));
    TY_TRY(read_spacing(&shape, &view));
    int64_t most = most_rows(&group->options, &view);
    if (most > INT32_MAX)
        return TY_REFUSE("the worst case is %" PRId64 " rows, but an output holds at most %d; size "
                         "it with ty_dispatch_counts",
                         most, INT32_MAX);
    *rows = most;
    return TY_OK;
}

#include "cli/rank.h"

#include <stdlib.h>
#include <string.h>

static void *allocate(cli_rank *rank, uint64_t bytes)
{
    assert(rank->allocated < CLI_RANK_ALLOCATIONS);
    return rank->allocations[rank->allocated++] = rank->device->allocate(TY_MAX(bytes, TY_LINE));
}

static void copy_now(cli_rank *rank, void *to, const void *from, uint64_t bytes)
{
    rank->device->copy(to, from, bytes, rank->stream);
    rank->device->synchronize(rank->stream);
}

static void *upload(cli_rank *rank, const void *from, uint64_t bytes)
{
    void *memory = allocate(rank, bytes);
    copy_now(rank, memory, from, bytes);
    return memory;
}

static uint64_t slots_of(const cli_rank *rank)
{
    return (uint64_t)rank->expected.tokens * (uint64_t)rank->workload->options.top_k;
}

static uint64_t tokens_bytes(const cli_rank *rank, int64_t rows)
{
    return (uint64_t)rows * (uint64_t)rank->workload->options.hidden * sizeof(uint16_t);
}

static void size_arrays(cli_rank *rank)
{
    const rig_dispatch *dispatch = &rank->workload->dispatch;
    uint64_t row = rig_row_bytes(dispatch) + (uint64_t)rig_row_scales(dispatch) * sizeof(float);
    rank->row_bytes[TY_KIND_DISPATCH] = row;
    rank->row_bytes[TY_KIND_COMBINE] = tokens_bytes(rank, 1);
    rank->dispatch_bytes = (uint64_t)rank->expected.rows * row;
    rank->combine_bytes = tokens_bytes(rank, rank->expected.rows);
    rank->received.bytes = cli_received_bytes(rank->workload, &rank->expected);
    rank->combined.bytes = tokens_bytes(rank, rank->expected.tokens);

    uint64_t largest = TY_MAX(rank->received.bytes, rank->combine_bytes);
    rank->received.memory = allocate(rank, largest);
    rank->combined.memory = allocate(rank, rank->combined.bytes);
    rank->staging = rig_calloc(TY_MAX(largest, rank->combined.bytes), 1);
}

static void give_plan(cli_rank *rank, cli_dispatch_call *call)
{
    rig_require(ty_plan_create(rank->group, &call->plan), "creating a plan");
    call->routing.memory_bytes = ty_routing_memory_size(rank->group, call->routing.num_tokens);
    call->routing.memory = allocate(rank, call->routing.memory_bytes);
    call->output.memory_bytes = ty_arrival_memory_size(rank->group, call->output.capacity);
    call->output.memory = allocate(rank, call->output.memory_bytes);
}

static void prepare_dispatch(cli_rank *rank)
{
    const cli_workload *workload = rank->workload;
    uint64_t slots = slots_of(rank), side_bytes = slots * sizeof(float);
    float *side = workload->dispatch.side ? rig_calloc(slots, sizeof *side) : NULL;
    rig_dispatch_fill(&rank->expected, &workload->dispatch,
                      &TY_INIT(ty_dispatch_input, .rows = rank->staging, .side = side));

    const int32_t *ids = workload->ids + (uint64_t)rank->self->rank * slots;
    cli_dispatch_call *call = &rank->dispatch;
    call->routing =
        TY_INIT(ty_routing, .num_tokens = rank->expected.tokens, .layout = workload->options.layout,
                .ids = upload(rank, ids, slots * sizeof *ids));
    call->input = TY_INIT(ty_dispatch_input, .cast = workload->dispatch.cast,
                          .rows = upload(rank, rank->staging, rank->combined.bytes));
    call->input.side = side ? upload(rank, side, side_bytes) : NULL;
    call->output = cli_received_in(rank->workload, &rank->expected, rank->received.memory);
    give_plan(rank, call);
    free(side);

    rank->barrier_call = (cli_dispatch_call){.routing = TY_INIT(ty_routing, .num_tokens = 0),
                                             .input = TY_INIT(ty_dispatch_input, .rows = NULL),
                                             .output = TY_INIT(ty_dispatch_output, .capacity = 0)};
    give_plan(rank, &rank->barrier_call);
}

/* Where the experts would write their results. */
static void *results_memory(cli_rank *rank, ty_buffer **buffer)
{
    uint64_t bytes = TY_MAX(TY_MAX(rank->dispatch_bytes, rank->combine_bytes), TY_LINE);
    if (!rank->workload->options.in_place)
        return allocate(rank, bytes);
    void *memory = NULL;
    rig_require(ty_buffer_create(rank->group, bytes, buffer), "creating the shared buffer");
    rig_require(ty_buffer_acquire(*buffer, rank->stream, &memory), "acquiring the shared buffer");
    rig_require(ty_group_synchronize(rank->group, rank->stream), "acquiring the shared buffer");
    return memory;
}

static void prepare_combine(cli_rank *rank)
{
    const rig_combine *combine = &rank->workload->combine;
    uint64_t count = combine->row_weights ? (uint64_t)rank->expected.rows : slots_of(rank);
    float *weights = rig_calloc(count, sizeof *weights);
    ty_combine_input input = TY_INIT(ty_combine_input, .sum = combine->sum, .rows = rank->staging,
                                     .row_weights = combine->row_weights ? weights : NULL);
    ty_combine_output output =
        TY_INIT(ty_combine_output, .weights = combine->weights ? weights : NULL);
    rig_combine_fill(&rank->expected, combine, &input, &output);

    void *results = results_memory(rank, &input.buffer);
    copy_now(rank, results, rank->staging, rank->combine_bytes);
    input.rows = results;
    if (combine->row_weights)
        input.row_weights = upload(rank, weights, count * sizeof *weights);
    if (combine->weights)
        output.weights = upload(rank, weights, count * sizeof *weights);
    output.rows = rank->combined.memory;
    rank->combine_input = input;
    rank->combine_output = output;
    free(weights);
}

/* Only the group knows which of a launcher's ranks are neighbours. */
static void expect(cli_rank *rank)
{
    rank->info.size = sizeof rank->info;
    rig_require(ty_group_get_info(rank->group, &rank->info), "describing the group");
    rig_routing routing = rank->workload->routing;
    routing.island_of = rank->info.island_of;
    routing.route = rank->info.route;
    rig_plan_create(&rank->expected, &routing, rank->self->rank);
}

static void stop_kernels(rig_rank *self)
{
    cli_rank *rank = self->user;
    ty_group_abort(rank->group);
    rank->device->drain();
}

void cli_rank_create(cli_rank *rank, rig_rank *self, const cli_workload *workload)
{
    ty_group_options options = cli_workload_group(workload, self->rank);
    const rig_device *device = rig_device_open(options.device, options.device_index);
    *rank = (cli_rank){.self = self, .workload = workload, .device = device};
    rank->stream = device->stream_create();
    rank->start = device->event_create();
    rank->end = device->event_create();

    options.all_gather = rig_all_gather;
    options.interrupted = rig_interrupted;
    options.context = self;
    options.stream = rank->stream;
    ty_hooks hooks = cli_workload_hooks(workload, self->rank);
    rig_require(ty_group_create_hooked(&options, &hooks, &rank->group), "creating the group");
    self->user = rank;
    self->on_failure = stop_kernels;

    /* Allocating drains a GPU, which is safe here: no kernel waits for a peer before the barrier.
     */

    expect(rank);
    size_arrays(rank);
    prepare_dispatch(rank);
    prepare_combine(rank);
    rig_barrier(self);
}

void cli_rank_destroy(cli_rank *rank)
{
    const rig_device *device = rank->device;
    rig_barrier(rank->self);
    rank->self->on_failure = NULL;
    ty_plan_destroy(rank->dispatch.plan);
    ty_plan_destroy(rank->barrier_call.plan);
    ty_group_destroy(rank->group);

    while (rank->allocated)
        device->release(rank->allocations[--rank->allocated]);
    device->event_destroy(rank->start);
    device->event_destroy(rank->end);
    device->stream_destroy(rank->stream);
    rig_plan_destroy(&rank->expected);
    free(rank->received.approved);
    free(rank->combined.approved);
    free(rank->staging);
}

void cli_rank_poison(cli_rank *rank, const cli_output *output)
{
    rank->device->fill(output->memory, CLI_POISON, output->bytes, rank->stream);
    rank->device->synchronize(rank->stream);
}

/* The reference is slow and the calls repeat, so bytes that it has approved once stand in for it.
 */
void cli_rank_check(cli_rank *rank, cli_output *output, rig_verdict *verdict)
{
    const cli_workload *workload = rank->workload;
    uint8_t *copy = output->approved ? rank->staging : rig_calloc(output->bytes, 1);
    copy_now(rank, copy, output->memory, output->bytes);
    if (output->approved && memcmp(copy, output->approved, output->bytes) == 0)
        return;

    uint64_t wrong_before = verdict->wrong;
    if (output == &rank->received) {
        ty_dispatch_output arrays = cli_received_in(rank->workload, &rank->expected, copy);
        rig_dispatch_check(&rank->expected, &workload->dispatch, &arrays, verdict);
    } else {
        rig_combine_check(&rank->expected, &workload->combine,
                          &TY_INIT(ty_combine_output, .rows = copy), verdict);
    }
    if (output->approved)
        return;
    if (verdict->wrong == wrong_before)
        output->approved = copy;
    else
        free(copy);
}

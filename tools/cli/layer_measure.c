/* Times a layer three ways. Each run starts behind a barrier, and takes as long as its slowest
 * rank. The unfused layer is that of a group with one lane. */
#include <stdlib.h>
#include <string.h>

#include "cli/flush.h"
#include "cli/layer.h"
#include "ep/experts.h"
#include "rig/numbers.h"

#define QUEUEING_NS 4000000 /* a head start for the host, whose launches are not to be timed */
#define MOST_ARRAYS 24

/* Shared by the ranks and their parent, even as processes. */
typedef struct session {
    cli_layer_model model;
    cli_layer_result result; /* rank 0 alone touches this */
} session;

typedef struct runner {
    rig_rank *self;
    const cli_layer_model *model;
    const cli_layer_options *options;
    const rig_device *device;
    void *stream;
    cli_flush flush;
    rig_event *start, *end;
    void *arrays[MOST_ARRAYS];
    int32_t num_arrays;

    ty_group *groups[CLI_LAYER_WAYS]; /* the GEMMs alone borrow the unfused layer's */
    ty_experts experts;
    ty_layer_input input;
    ty_layer_output outputs[CLI_LAYER_WAYS];
    ty_expert_rows grouped;
    int32_t first_expert;
} runner;

/* With the contents of `from`, unless that is NULL. */
static void *new_array(runner *r, const void *from, uint64_t bytes)
{
    void *array = r->arrays[r->num_arrays++] = r->device->allocate(TY_MAX(bytes, 1));
    if (from)
        r->device->copy(array, from, bytes, r->stream);
    r->device->synchronize(r->stream);
    return array;
}

static double worst(runner *r, double mine)
{
    double all[TY_MAX_RANKS];
    if (rig_all_gather(r->self, &mine, all, sizeof mine) != 0)
        rig_fail("another rank failed");
    for (int32_t rank = 0; rank < r->self->ranks; rank++)
        mine = TY_MAX(mine, all[rank]);
    return mine;
}

/* ---- Setting up ---- */

/* Nothing runs beside it, so its calls may take all SMs, where more of those are faster. */
static ty_group *create_group(runner *r, int32_t lanes)
{
    const cli_layer_options *o = r->options;
    ty_group_options options = TY_INIT(
        ty_group_options, .rank = r->self->rank, .ranks = o->ranks, .device = TY_DEVICE_CUDA,
        .device_index = r->self->rank % o->devices, .hidden = o->hidden, .num_experts = o->experts,
        .top_k = o->top_k, .max_tokens = o->max_tokens, .lanes = lanes,
        .sms = o->window_memory == TY_MEMORY_HOST ? 0 : INT32_MAX,
        .window_memory = o->window_memory,
        .island_ranks = o->hosts > 1 ? (o->ranks + o->hosts - 1) / o->hosts : 0,
        .all_gather = rig_all_gather, .interrupted = rig_interrupted, .context = r->self,
        .stream = r->stream);
    ty_group *group = NULL;
    rig_require(ty_group_create(&options, &group), "creating a group");
    return group;
}

static const void *upload_matrices(runner *r, int32_t matrix)
{
    uint64_t bytes = cli_matrix_bytes(r->options, matrix);
    uint8_t *all = new_array(r, NULL, (uint64_t)r->experts.count * bytes);
    for (int32_t e = 0; e < r->experts.count; e++) {
        r->device->copy(all + (uint64_t)e * bytes,
                        cli_matrix(r->model, r->first_expert + e, matrix), bytes, r->stream);
        r->device->synchronize(r->stream);
    }
    return all;
}

static const float *upload_scales(runner *r, int32_t matrix)
{
    uint64_t each = cli_matrix_elements(r->options, matrix) / TY_FP8_GROUP / TY_FP8_GROUP;
    uint64_t count = each * (uint64_t)r->experts.count;
    float *scales = rig_calloc(count, sizeof *scales);
    for (uint64_t i = 0; i < count; i++)
        scales[i] =
            cli_block_scale(r->options, r->first_expert + (int32_t)(i / each), matrix, i % each);
    const float *uploaded = new_array(r, scales, count * sizeof *scales);
    free(scales);
    return uploaded;
}

static void upload_experts(runner *r)
{
    const cli_layer_options *o = r->options;
    r->experts = TY_INIT(ty_experts, .count = o->experts / o->ranks, .hidden = o->hidden,
                         .inner = o->inner, .format = o->format);
    r->first_expert = r->self->rank * r->experts.count;
    r->experts.up = upload_matrices(r, CLI_UP);
    r->experts.down = upload_matrices(r, CLI_DOWN);
    if (o->format == TY_WEIGHTS_FP8) {
        r->experts.up_scales = upload_scales(r, CLI_UP);
        r->experts.down_scales = upload_scales(r, CLI_DOWN);
    }
}

static void upload_tokens(runner *r)
{
    const cli_layer_options *o = r->options;
    size_t tokens = (size_t)o->tokens, hidden = (size_t)o->hidden, top_k = (size_t)o->top_k;
    uint16_t *rows = rig_calloc(tokens * hidden, sizeof *rows);
    int32_t *ids = rig_calloc(tokens * top_k, sizeof *ids);
    float *weights = rig_calloc(tokens * top_k, sizeof *weights);
    for (size_t t = 0; t < tokens; t++)
        cli_layer_token(o, r->self->rank, (int32_t)t, rows + t * hidden, ids + t * top_k,
                        weights + t * top_k);
    r->input = TY_INIT(ty_layer_input, .num_tokens = o->tokens, .most_tokens = o->tokens);
    r->input.rows = new_array(r, rows, tokens * hidden * sizeof *rows);
    r->input.ids = new_array(r, ids, tokens * top_k * sizeof *ids);
    r->input.weights = new_array(r, weights, tokens * top_k * sizeof *weights);
    free(weights);
    free(ids);
    free(rows);
}

/* Returns the rows that this rank's experts get from all ranks. */
static int32_t upload_offsets(runner *r)
{
    const cli_layer_options *o = r->options;
    int32_t count = r->experts.count, *offsets = rig_calloc((size_t)count + 1, sizeof *offsets);
    for (int32_t token = 0; token < o->ranks * o->tokens; token++) {
        int32_t ids[TY_MAX_TOP_K];
        float weights[TY_MAX_TOP_K];
        cli_layer_token(o, token / o->tokens, token % o->tokens, NULL, ids, weights);
        for (int32_t slot = 0; slot < o->top_k; slot++)
            if (ids[slot] / count == r->self->rank)
                offsets[ids[slot] % count + 1]++;
    }
    for (int32_t e = 0; e < count; e++)
        offsets[e + 1] += offsets[e];
    r->grouped.offsets = new_array(r, offsets, ((size_t)count + 1) * sizeof *offsets);
    int32_t rows = offsets[count];
    free(offsets);
    return rows;
}

/* The rows are weights over again. Zeros would draw less power, and so run at a higher clock. */
static void prepare_gemms(runner *r)
{
    const cli_layer_options *o = r->options;
    ty_expert_rows *g = &r->grouped;
    g->capacity = g->inner_capacity = upload_offsets(r);
    uint64_t rows = (uint64_t)g->capacity, bytes = 2 * rows * (uint64_t)o->hidden;
    uint64_t piece = cli_matrix_bytes(o, CLI_UP),
             scales = rows * (uint64_t)o->hidden / TY_FP8_GROUP * sizeof(float);
    uint8_t *in = new_array(r, NULL, bytes);
    void *factors = new_array(r, NULL, scales);
    for (uint64_t done = 0; done < bytes; done += piece)
        r->device->copy(in + done, r->experts.up, TY_MIN(piece, bytes - done), r->stream);
    r->device->fill(factors, 0x3C, scales, r->stream);
    g->rows = in;
    g->scales = factors;
    g->inner = new_array(r, NULL, 2 * rows * (uint64_t)o->inner);
    g->inner_scales = new_array(r, NULL, rows * (uint64_t)o->inner / TY_FP8_GROUP * sizeof(float));
    g->out = new_array(r, NULL, bytes);
}

/* Returns whether the layer runs that way. Unfused, it has room for just the rows that come. */
static bool prepare_layer(runner *r, int32_t way, cli_layer_result *result)
{
    ty_layer_info info = TY_INIT(ty_layer_info, .fused = 0);
    r->input.capacity = way == CLI_FUSED ? 0 : TY_MAX(r->grouped.capacity, 1);
    rig_require(ty_layer_describe(r->groups[way], &r->experts, &r->input, &info), "the layer");
    if (way == CLI_FUSED && !info.fused)
        return false;
    result->memory_bytes[way] = (uint64_t)worst(r, (double)info.memory_bytes);
    r->outputs[way] = TY_INIT(ty_layer_output, .memory_bytes = info.memory_bytes);
    r->outputs[way].memory = new_array(r, NULL, info.memory_bytes);
    r->outputs[way].rows =
        new_array(r, NULL, 2 * (uint64_t)r->options->tokens * (uint64_t)r->options->hidden);
    return true;
}

static void stop_kernels(rig_rank *self)
{
    runner *r = self->user;
    ty_group_abort(r->groups[CLI_UNFUSED]);
    ty_group_abort(r->groups[CLI_FUSED]);
    r->device->drain();
}

static void set_up(runner *r)
{
    r->device = rig_device_open(TY_DEVICE_CUDA, r->self->rank % r->options->devices);
    r->stream = r->device->stream_create();
    r->start = r->device->event_create();
    r->end = r->device->event_create();
    r->self->user = r;
    r->self->on_failure = stop_kernels;
    cli_flush_create(&r->flush, r->device, r->options->flush_bytes, r->stream);
    rig_barrier(r->self);
    r->groups[CLI_GEMMS_ALONE] = r->groups[CLI_UNFUSED] = create_group(r, 1);
    r->groups[CLI_FUSED] = create_group(r, 2);
    rig_require(ty_experts_load(r->groups[CLI_GEMMS_ALONE]), "the layer");
    upload_experts(r);
    upload_tokens(r);
    prepare_gemms(r);
}

static void tear_down(runner *r)
{
    rig_barrier(r->self);
    r->self->on_failure = NULL;
    ty_group_destroy(r->groups[CLI_FUSED]);
    ty_group_destroy(r->groups[CLI_UNFUSED]);
    cli_flush_destroy(&r->flush);
    while (r->num_arrays)
        r->device->release(r->arrays[--r->num_arrays]);
    r->device->event_destroy(r->end);
    r->device->event_destroy(r->start);
    r->device->stream_destroy(r->stream);
}

/* ---- Runs ---- */

static double run_once(runner *r, int32_t way)
{
    ty_group *group = r->groups[way];
    rig_barrier(r->self);
    cli_gpu_hold(&r->flush.reader, QUEUEING_NS, r->stream);
    cli_flush_run(&r->flush, r->stream);
    rig_require(ty_barrier(group, r->stream), "barrier");
    r->device->record(r->start, r->stream);
    rig_require(way == CLI_GEMMS_ALONE
                    ? ty_experts_run(group, &r->experts, &r->grouped, r->stream)
                    : ty_layer(group, &r->experts, &r->input, &r->outputs[way], r->stream),
                "the layer");
    r->device->record(r->end, r->stream);
    rig_require(ty_group_synchronize(group, r->stream), "the layer");
    return worst(r, r->device->seconds_between(r->start, r->end));
}

static cli_times time_runs(runner *r, int32_t way)
{
    int32_t runs = cli_runs_for(r->options->iterations, run_once(r, way));
    double *seconds = rig_calloc((size_t)runs, sizeof *seconds);
    for (int32_t run = 0; run < runs; run++)
        seconds[run] = run_once(r, way);
    cli_times times = cli_times_of(seconds, runs);
    free(seconds);
    return times;
}

/* The reference is slow, so it judges each rank's last token. All are compared between the ways. */
static void check(runner *r, cli_layer_result *result)
{
    size_t hidden = (size_t)r->options->hidden, tokens = (size_t)r->options->tokens;
    uint16_t *unfused = rig_calloc(2 * tokens * hidden, sizeof *unfused),
             *fused = unfused + tokens * hidden;
    const void *other = r->outputs[result->times[CLI_FUSED].runs ? CLI_FUSED : CLI_UNFUSED].rows;
    r->device->copy(unfused, r->outputs[CLI_UNFUSED].rows, 2 * tokens * hidden, r->stream);
    r->device->synchronize(r->stream);
    r->device->copy(fused, other, 2 * tokens * hidden, r->stream);
    r->device->synchronize(r->stream);
    int32_t unequal = 0;
    for (size_t t = 0; t < tokens; t++)
        unequal += memcmp(unfused + t * hidden, fused + t * hidden, 2 * hidden) != 0;
    result->unequal_tokens = (int64_t)worst(r, unequal);
    result->error =
        worst(r, cli_layer_error(r->model, r->self->rank, (int32_t)tokens - 1, fused - hidden));
    free(unfused);
}

static void run_rank(rig_rank *self)
{
    session *shared = self->argument;
    runner r = {.self = self, .model = &shared->model, .options = shared->model.options};
    cli_layer_result result = {0};
    set_up(&r);
    for (int32_t way = 0; way < CLI_LAYER_WAYS; way++)
        if (way == CLI_GEMMS_ALONE || prepare_layer(&r, way, &result))
            result.times[way] = time_runs(&r, way);
    check(&r, &result);
    if (self->rank == 0)
        shared->result = result;
    tear_down(&r);
}

bool cli_layer_measure(const cli_layer_options *options, cli_layer_result *result,
                       char message[RIG_MESSAGE_BYTES])
{
    session *shared = rig_share(sizeof *shared);
    shared->model = cli_layer_model_create(options);
    bool ok = rig_run(options->ranks, options->processes, run_rank, shared, message);
    *result = shared->result;
    cli_layer_model_destroy(&shared->model);
    rig_unshare(shared, sizeof *shared);
    return ok;
}

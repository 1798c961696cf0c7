#include "cli/workload.h"

#include <stdlib.h>

#include "cli/flush.h"
#include "cli/survey.h"

#define DEFAULT_RANKS 8
#define DECODE_TOKENS 256 /* up to here a batch is timed as decode; beyond, it is chunked */
#define GPU_TIMEOUT_SECONDS 20

/* DeepGEMM wants each column of scales to start on a multiple of 16 bytes. */
#define SCALE_COLUMN_ALIGNMENT 4
#define SCALE_BLOCK_ROWS 128

/* The GEMMs for these formats read their scales in blocks, and FP8's in columns. */
static bool is_microscaled(const cli_options *options)
{
    return options->dtype == CLI_MXFP8 || options->dtype == CLI_NVFP4;
}

static bool settle_launch(cli_options *options)
{
    int32_t ranks = options->launch->world.ranks;
    if (options->ranks != CLI_UNSET && options->ranks != ranks)
        return cli_error("--ranks is %d, but each of the launcher's %d processes is one rank",
                         options->ranks, ranks);
    options->ranks = ranks;
    options->processes = true;
    return true;
}

static bool settle_device(cli_options *options, const cli_machine *machine)
{
    if (options->device == CLI_UNSET)
        options->device = machine->gpus && !options->baseline ? TY_DEVICE_CUDA : TY_DEVICE_CPU;
    bool gpu = options->device == TY_DEVICE_CUDA;
    int32_t usual = gpu ? DEFAULT_RANKS : TY_MAX(2, TY_MIN(machine->cores, DEFAULT_RANKS));
    if (options->ranks == CLI_UNSET)
        options->ranks = TY_MAX(usual, options->hosts);
    if (options->hosts > options->ranks)
        return cli_error("--hosts is %d, but there are only %d ranks", options->hosts,
                         options->ranks);
    if (options->late.last >= options->ranks)
        return cli_error("--late names rank %d, but the ranks are 0 to %d", options->late.last,
                         options->ranks - 1);
    if (options->late.given && options->baseline)
        return cli_error("--late delays only Tokenyard's ranks, so it cannot go with --baseline");
    if (is_microscaled(options) && options->baseline)
        return cli_error("--baseline mpi has no --dtype %s", cli_dtypes[options->dtype]);
    if (gpu && options->baseline)
        return cli_error("--baseline mpi runs on the CPU, so it cannot go with --device cuda");
    if (gpu && !machine->gpus)
        return cli_error("--device cuda: %s", machine->no_gpu);
    if (options->sweep && (!gpu || options->sms))
        return cli_error("--sweep tries a GPU's SM budgets, so it cannot go with %s",
                         gpu ? "--sms" : "ranks on the CPU");
    if (!gpu && options->window_memory == TY_MEMORY_DEVICE)
        return cli_error("--window-memory device is a GPU's, but the ranks are on the CPU");
    if (!gpu && options->sms) {
        cli_error("note: a CPU has no SMs, so --sms %d changes nothing", options->sms);
        options->sms = 0;
    }
    return cli_machine_has_path(machine, options->device, options->hooks.path);
}

static bool settle_timing(cli_options *options, const cli_machine *machine)
{
    bool fits = options->max_tokens == CLI_UNSET || options->tokens <= options->max_tokens;
    bool decode = options->device == TY_DEVICE_CUDA && machine->gpus == 1 && !options->processes &&
                  options->hosts == 1 && options->tokens <= DECODE_TOKENS && fits &&
                  !options->late.given;
    if (options->timing == CLI_UNSET)
        options->timing = decode ? CLI_TURNS : CLI_TOGETHER;

    if (options->timing == CLI_LAST &&
        (options->device != TY_DEVICE_CUDA || options->tokens > DECODE_TOKENS))
        return cli_error("--timing last is for decode: --device cuda, and up to %d tokens",
                         DECODE_TOKENS);
    bool turns = options->timing != CLI_TOGETHER;
    const char *timing = cli_timings[options->timing];
    if (turns && options->processes)
        return cli_error("--timing %s puts all ranks in one stream, so it cannot go with "
                         "--processes or mpirun",
                         timing);
    if (turns && options->hosts > 1)
        return cli_error(
            "the network carries all ranks' rows at once, so --hosts needs --timing together");
    if (turns && options->baseline)
        return cli_error("MPI's ranks run side by side, so --baseline needs --timing together");
    if (turns && options->late.given)
        return cli_error("in turns no rank waits for another, so --late needs --timing together");
    if (turns && !fits)
        return cli_error("--timing %s splits the calls, so --tokens %d must fit --max-tokens %d",
                         timing, options->tokens, options->max_tokens);
    if (options->max_tokens == CLI_UNSET)
        options->max_tokens =
            TY_MAX(1, turns ? options->tokens : TY_MIN(options->tokens, DECODE_TOKENS));
    options->hooks.take_turns = turns;
    return true;
}

static bool fits_in(const char *memory, double needed, uint64_t available)
{
    return needed <= (double)available ||
           cli_error("this needs about %s of %s memory, and there is %s; lower --tokens, --hidden "
                     "or --ranks",
                     cli_size_of(needed).text, memory, cli_size_of((double)available).text);
}

/* An estimate from the shape alone, so that it comes before any work. See cli_rank's arrays. */
static bool check_memory(const cli_workload *workload, const cli_machine *machine)
{
    const cli_options *options = &workload->options;
    int32_t ranks = cli_ranks_here(options);
    ty_group_options group = cli_workload_group(workload, 0);
    if (options->hosts > 1 || options->launch)
        group.island_ranks = TY_MIN((options->ranks + options->hosts - 1) / options->hosts, ranks);
    uint64_t window = 0;
    if (ty_window_size(&group, &window) != TY_OK)
        return cli_error("%s", ty_error_message());

    const double row = 2.0 * options->hidden, per_slot = 64; /* ids, weights, plans, origins */
    double slots = (double)options->tokens * options->top_k;
    double rows = options->layout == TY_LAYOUT_EXPERT
                      ? slots
                      : (double)options->tokens * TY_MIN(options->top_k, options->ranks);
    double groups = cli_groups(options);
    double arrays = groups * (2 * (rows + options->tokens) * row + slots * per_slot);
    double on_device = arrays + groups * (double)window + (double)workload->flush_bytes;

    if (options->device == TY_DEVICE_CPU)
        return fits_in("host", (arrays + on_device) * ranks, machine->memory_bytes);
    return fits_in("GPU", on_device * cli_sharers(workload), machine->gpu[0].memory_bytes) &&
           fits_in("host", arrays * ranks, machine->memory_bytes);
}

static bool settle(cli_workload *workload, const cli_machine *machine)
{
    cli_options *options = &workload->options;
    int32_t group = options->dtype == CLI_MXFP8 ? 32 : 16;
    if (is_microscaled(options) && options->hidden % group)
        return cli_error("--hidden is %d, but --dtype %s needs a multiple of %d", options->hidden,
                         cli_dtypes[options->dtype], group);
    if (options->launch && !settle_launch(options))
        return false;
    if (!settle_device(options, machine) || !settle_timing(options, machine))
        return false;
    bool spread = options->device == TY_DEVICE_CUDA && options->timing == CLI_TOGETHER;
    workload->devices = spread ? TY_MIN(machine->gpus, cli_ranks_here(options)) : 1;
    workload->flush_bytes = cli_flush_bytes(options->device, machine);
    if (!check_memory(workload, machine))
        return false;
    return (int64_t)options->ranks * options->tokens <= INT32_MAX ||
           cli_error("%d ranks of %d tokens are more than the %d tokens that can be checked",
                     options->ranks, options->tokens, INT32_MAX);
}

bool cli_workload_create(cli_workload *workload, const cli_options *options,
                         const cli_machine *machine)
{
    cli_router router;
    *workload = (cli_workload){.options = *options, .gpu_step = 1};
    bool ok = cli_router_open(&router, &workload->options) && settle(workload, machine);
    if (ok) {
        const cli_options *settled = &workload->options;
        size_t slots = (size_t)settled->ranks * (size_t)settled->tokens * (size_t)settled->top_k;
        workload->router = router.kind;
        workload->ids = cli_allocate(slots, sizeof *workload->ids);
        workload->weights = cli_allocate(slots, sizeof *workload->weights);
        cli_router_fill(&router, settled, workload->ids, workload->weights);
        cli_workload_describe(workload);
    }
    cli_router_close(&router);
    return ok;
}

void cli_workload_destroy(cli_workload *workload)
{
    free(workload->ids);
    free(workload->weights);
}

void cli_workload_describe(cli_workload *workload)
{
    const cli_options *options = &workload->options;
    bool by_expert = options->layout == TY_LAYOUT_EXPERT;
    bool presums = by_expert && options->sum == TY_SUM_PER_RANK;

    for (int32_t rank = 0; rank <= options->ranks; rank++)
        workload->firsts[rank] = rank * options->tokens;
    workload->routing = (rig_routing){.ranks = options->ranks,
                                      .top_k = options->top_k,
                                      .num_experts = options->experts,
                                      .layout = options->layout,
                                      .firsts = workload->firsts,
                                      .ids = workload->ids,
                                      .weights = workload->weights};
    static const int32_t casts[] = {
        [CLI_FP8] = TY_CAST_FP8_PER_128, [CLI_MXFP8] = TY_CAST_MXFP8, [CLI_NVFP4] = TY_CAST_NVFP4};
    /* Weights travel with the tokens unless their home is the one to apply them. */
    workload->dispatch = (rig_dispatch){.seed = (uint64_t)options->seed,
                                        .hidden = options->hidden,
                                        .dtype = TY_BF16,
                                        .cast = casts[options->dtype],
                                        .global_scale = 1.0F,
                                        .side = !by_expert || presums};
    workload->combine = (rig_combine){.seed = rig_derive((uint64_t)options->seed, 1),
                                      .hidden = options->hidden,
                                      .dtype = TY_BF16,
                                      .sum = options->sum,
                                      .weights = by_expert && !presums,
                                      .row_weights = presums};
}

/* The library would choose by the window, which here holds only part of a large batch. */
static int32_t route_of(const cli_options *options)
{
    if (options->route || getenv("TOKENYARD_ROUTE"))
        return options->route;
    return options->tokens <= DECODE_TOKENS ? TY_ROUTE_DIRECT : TY_ROUTE_RELAYED;
}

ty_group_options cli_workload_group(const cli_workload *workload, int32_t rank)
{
    const cli_options *options = &workload->options;
    /* Ranks meet on the host before every run, so a long wait on a GPU can only be a fault. */
    double timeout = options->device == TY_DEVICE_CUDA ? GPU_TIMEOUT_SECONDS : 0;
    /* No link limits ranks on one GPU, and nothing else runs there, so each takes its whole share.
     */
    bool shares_gpu = options->device == TY_DEVICE_CUDA && cli_sharers(workload) > 1 &&
                      options->window_memory != TY_MEMORY_HOST;
    int32_t seat = options->launch ? options->launch->local_rank : rank;
    return TY_INIT(
        ty_group_options, .rank = rank, .ranks = options->ranks, .device = options->device,
        .device_index = workload->first_gpu + seat % workload->devices * workload->gpu_step,
        .hidden = options->hidden, .num_experts = options->experts, .top_k = options->top_k,
        .max_tokens = options->max_tokens,
        .sms = shares_gpu && !options->sms ? INT32_MAX : options->sms,
        .window_memory = options->window_memory, .timeout = timeout, .route = route_of(options));
}

ty_hooks cli_workload_hooks(const cli_workload *workload, int32_t rank)
{
    ty_hooks hooks = workload->options.hooks;
    hooks.island = rank * workload->options.hosts / workload->options.ranks;
    return hooks;
}

/* Where the arrays of a dispatch's output lie in its one piece of memory. */
typedef struct output_map {
    uint64_t scales, counts, side, ids, bytes;
    int64_t column_stride;
} output_map;

static output_map map_output(const cli_workload *workload, const rig_plan *plan)
{
    uint64_t rows = (uint64_t)plan->rows;
    uint64_t column = ty_align(rows, is_microscaled(&workload->options) ? SCALE_BLOCK_ROWS
                                                                        : SCALE_COLUMN_ALIGNMENT);
    bool by_rank = workload->options.layout == TY_LAYOUT_RANK;
    uint64_t slots = by_rank ? rows * (uint64_t)workload->options.top_k : rows;

    output_map map = {.column_stride = (int64_t)column};
    ty_carve(&map.bytes, rows * rig_row_bytes(&workload->dispatch));
    map.scales = ty_carve(&map.bytes,
                          column * (uint64_t)rig_row_scales(&workload->dispatch) * sizeof(float));
    map.counts = ty_carve(&map.bytes, (uint64_t)plan->local_experts * sizeof(int32_t));
    map.side = ty_carve(&map.bytes, workload->dispatch.side ? slots * sizeof(float) : 0);
    map.ids = ty_carve(&map.bytes, by_rank ? slots * sizeof(int32_t) : 0);
    return map;
}

uint64_t cli_received_bytes(const cli_workload *workload, const rig_plan *plan)
{
    return map_output(workload, plan).bytes;
}

ty_dispatch_output cli_received_in(const cli_workload *workload, const rig_plan *plan,
                                   uint8_t *memory)
{
    output_map map = map_output(workload, plan);
    ty_dispatch_output output = TY_INIT(ty_dispatch_output, .capacity = plan->rows, .rows = memory,
                                        .counts = (int32_t *)(memory + map.counts));
    output.scales = workload->dispatch.cast ? memory + map.scales : NULL;
    output.blocked_scales = is_microscaled(&workload->options);
    if (output.scales && !output.blocked_scales) {
        output.scale_row_stride = 1;
        output.scale_column_stride = map.column_stride;
    }
    if (workload->dispatch.side)
        output.side = (float *)(memory + map.side);
    if (workload->options.layout == TY_LAYOUT_RANK)
        output.ids = memory + map.ids;
    return output;
}

/* Shapes each kernel's grid for its job. No choice here changes a result. */
#include <string.h>

#include "backend/cuda/host/gpu.h"
#include "backend/cuda/host/green.h"

#define LEAST_WARPS 3          /* one for each role in a chunked call */
#define VECTOR_BYTES (32 * 16) /* what a warp moves with one wide access */

/* Found by search on an H100; docs/performance.md has the workload. */
static const struct {
    int32_t block_bytes;        /* work that is worth one more block */
    int32_t count_alone_tiles;  /* up to this many token tiles, scan blocks count alone */
    int32_t scan_block_tiles;   /* token tiles that are then worth one more scan block */
    int32_t senders[TY_KINDS];  /* of TY_MAX_WARPS, in a chunked call */
    int32_t forwarders;         /* at a relay, in a combine; by estimate, not search */
    int32_t summing_senders;    /* if they also add rows up */
    int32_t chunk_kb[TY_KINDS]; /* enough for a chunk's signals to cost little beside its rows */
    int32_t rings_kb[TY_KINDS]; /* of all the rings on a GPU, for rows to be read from its L2 */
    int32_t dropping_blocks;    /* with fewer, the SMs are slower than the memory that it spares */
    int32_t pcie_kb;            /* of rows in flight, which keep PCIe full */

    int32_t spared_share; /* a fused call leaves one in so many of the GPU's SMs free */
    int32_t cast_tokens;  /* up to this many of a block's tokens are published without TMA */
    int32_t sum_tokens;   /* and are returned and summed without it */
    uint32_t most_pieces; /* a row with more is gathered with TMA */

    /* By judgement. A grid that has shrunk is slow, so it first waits long enough for that to
     * matter little. But on a GPU that ranks share, it is probably in the late one's way. */
    uint8_t patience_shift, shared_patience_shift;
} tuning = {
    .block_bytes = 8192,
    .count_alone_tiles = 64,
    .scan_block_tiles = 4,
    .senders = {7, 8},
    .forwarders = 5,
    .summing_senders = 12,
    .chunk_kb = {232, 1792},
    .rings_kb = {14848, 71680},
    .dropping_blocks = 8,
    .pcie_kb = 288,

    .spared_share = 16,
    .cast_tokens = 2,
    .sum_tokens = 4,
    .most_pieces = 4,

    .patience_shift = 25,
    .shared_patience_shift = 22,
};

static uint32_t take(uint32_t *end, int32_t count, size_t size)
{
    uint32_t start = *end;
    *end += (uint32_t)count * (uint32_t)size;
    return start;
}

/* After a recovery a relay may serve any rank, and a captured graph's tables cannot grow. */
static int32_t most_links(const ty_window_map *map)
{
    return map->remote.route == TY_ROUTE_RELAYED ? map->ranks : 0;
}

static void lay_out_tables(ty_launch *launch, const ty_window_map *map)
{
    uint32_t end = sizeof(ty_block);
    launch->at.peer_lanes = take(&end, map->ranks, sizeof(void *));
    launch->at.places = take(&end, map->ranks, sizeof(void *));
    launch->at.buffer_offsets = take(&end, map->ranks, sizeof(uint64_t));
    launch->at.firsts = take(&end, map->ranks + 1, sizeof(int32_t));
    launch->at.token_counts = take(&end, map->ranks, sizeof(int32_t));
    launch->at.flags = take(&end, map->ranks, sizeof(uint32_t));
    launch->at.counts = take(&end, map->local_experts, sizeof(int32_t));
    launch->at.offsets = take(&end, map->local_experts + 1, sizeof(int32_t));
    launch->at.bases = take(&end, map->ranks * map->local_experts, sizeof(int32_t));
    launch->at.arrivals = take(&end, map->ranks, sizeof(int32_t));
    launch->at.relayed_ranks = take(&end, most_links(map), sizeof(int32_t));
    launch->at.stages = (uint32_t)ty_align(end, TY_LINE);
}

/* Together the stages must hold two histograms (route.cuh), and each one list_chunk's counters. */
static ty_status lay_out_stages(ty_gpu *gpu, const ty_window_map *map)
{
    int32_t left = gpu->shared_bytes - (int32_t)gpu->launch.at.stages;
    int32_t least = (int32_t)ty_align((uint64_t)map->ranks * sizeof(int32_t), TY_LINE);
    int32_t counters = 2 * ty_bins(map) * (int32_t)sizeof(uint32_t) + TY_MAX_WARPS * TY_LINE;
    if (left < TY_MAX(counters, LEAST_WARPS * least))
        return ty_fail(TY_INVALID, -1,
                       "%d ranks with up to %d experts each need %d bytes of shared memory, and "
                       "this GPU has %d: use fewer experts, or place them more evenly",
                       map->ranks, map->local_experts,
                       (int32_t)gpu->launch.at.stages + TY_MAX(counters, LEAST_WARPS * least),
                       gpu->shared_bytes);
    gpu->warps = TY_MIN(gpu->warps, left / least);
    /* A row that takes two pieces takes two trips, which costs more than a warp. */
    int64_t row = (int64_t)map->rows_bytes / map->max_tokens / map->top_k;
    if (gpu->warps == TY_MAX_WARPS && left / row == gpu->warps - 1)
        gpu->warps--;
    gpu->launch.stage_bytes = (uint32_t)(left / gpu->warps / TY_LINE * TY_LINE);
    return TY_OK;
}

/* Otherwise small batches take the general kernels, and precede their headers. In the host's
 * memory, all the warps that poll a row flag would queue for it. */
static bool has_small_kernels(const ty_gpu *gpu, const ty_window_map *map)
{
    uint32_t counters = (uint32_t)ty_small_counter_words(map, TY_SMALL_BATCH) * sizeof(uint32_t);
    return gpu->one_island && !gpu->device.has_host_windows &&
           gpu->warps > TY_SMALL_DISPATCH_ROLES &&
           counters <= TY_SMALL_DISPATCH_ROLES * gpu->launch.stage_bytes;
}

ty_status ty_gpu_prepare_launches(ty_gpu *gpu, const ty_window_map *map)
{
    lay_out_tables(&gpu->launch, map);
    TY_TRY(lay_out_stages(gpu, map));
    gpu->launch.has_gpu = gpu->share == gpu->device.info.sms;
    gpu->launch.patience_shift =
        gpu->launch.has_gpu ? tuning.patience_shift : tuning.shared_patience_shift;
    gpu->device.fuses = has_small_kernels(gpu, map);

    uint64_t end = 0, word = sizeof(uint32_t);
    ty_carve(&end, sizeof(ty_scratch));
    uint64_t totals = ty_carve(&end, TY_MAX_SCAN_BLOCKS * (uint64_t)ty_bins(map) * word);
    uint64_t own = ty_carve(&end, TY_RING_SLOTS * word);
    uint64_t peers = ty_carve(&end, TY_RING_SLOTS * (uint64_t)map->ranks * word);
    uint64_t links = ty_carve(&end, TY_RING_SLOTS * (uint64_t)most_links(map) * word);
    uint64_t homes = map->remote.route ? (uint64_t)map->ranks : 0;
    uint64_t packed = ty_carve(&end, (TY_BATCH_SLOT + 1) * homes * word);
    uint64_t claims = ty_carve(&end, map->remote.route ? map->counts : 0);
    uint64_t polls = ty_carve(&end, gpu->device.has_host_windows ? TY_POLLS * sizeof(ty_poll) : 0);
    void *memory = NULL;
    TY_TRY(ty_gpu_allocate(&gpu->device, end, &memory));
    gpu->scratch_bytes = end;
    gpu->launch.scratch = memory;
    gpu->launch.totals = (uint32_t *)memory + totals / word;
    gpu->launch.own_done = (uint32_t *)memory + own / word;
    gpu->launch.peer_done = (uint32_t *)memory + peers / word;
    gpu->launch.link_done = (uint32_t *)memory + links / word;
    gpu->launch.packed = (uint32_t *)memory + packed / word;
    gpu->launch.claims = (uint64_t *)memory + claims / sizeof(uint64_t);
    gpu->polls = gpu->device.has_host_windows ? (ty_poll *)memory + polls / sizeof(ty_poll) : NULL;
    return TY_OK;
}

static int32_t clamp(int64_t value, int32_t low, int32_t high)
{
    return (int32_t)TY_MAX(low, TY_MIN(value, high));
}

/* Narrows the chunking from tokens to bytes. Ranks must come to the same chunking, so it may depend
 * only on the round's parameters, and on whether the whole group shares one GPU. */
static void set_chunking(const ty_gpu *gpu, ty_round *round, int kind)
{
    ty_chunking *chunking = &round->ctx.map.chunking;
    int64_t token_bytes = round->row.pitch;
    if (kind == TY_KIND_COMBINE) /* without trailers, so that chunk sizes stay round */
        token_bytes = (int64_t)round->row.trailer_offset * round->plan.top_k;
    int64_t ring_bytes = tuning.rings_kb[kind] * 1024LL / TY_MAX(2, gpu->colocated);
    int32_t *ring = &chunking->ring_tokens[kind], *chunk = &chunking->chunk_tokens[kind];
    *ring = TY_MIN(*ring, clamp(ring_bytes / token_bytes, 32, TY_MAX_TOKENS));
    int32_t eighth = TY_MAX(16, TY_MIN(*ring, round->lane_tokens) / 8);
    *chunk = TY_MIN(*chunk, clamp(tuning.chunk_kb[kind] * 1024LL / token_bytes, 1, eighth));
}

/* Half of a ring's slots are being written while the other half are being read. */
static void shape_chunked(const ty_gpu *gpu, ty_task *task, int kind, int32_t blocks)
{
    const ty_round *round = &task->round;
    bool sums = kind == TY_KIND_COMBINE && task->combine.presums;
    int32_t slots =
        ty_ring_of(&round->ctx.map, kind, round->lane_tokens, round->lane_tokens + 1).slots;
    int32_t senders = sums ? tuning.summing_senders : tuning.senders[kind];
    if (kind == TY_KIND_COMBINE && ty_route(&round->ctx) == TY_ROUTE_RELAYED)
        task->launch.forwarders = TY_MAX(1, gpu->warps * tuning.forwarders / TY_MAX_WARPS);
    int32_t others = gpu->warps - task->launch.forwarders;
    task->launch.senders = TY_MAX(1, others * senders / TY_MAX_WARPS);
    task->launch.drops = blocks >= tuning.dropping_blocks;
    task->launch.depth = clamp(slots / 2, 1, TY_MAX(4, blocks / 4));
}

/* A row's threads must be one for each top-k slot, and at least four. */
static int32_t subwarp_shift(const ty_task *task)
{
    int32_t shift = 0;
    while (TY_MAX(4, task->round.plan.top_k) <= 16 >> shift &&
           task->round.row.bytes <= task->launch.stage_bytes / 2 >> shift)
        shift++;
    return shift;
}

static int32_t blocks_worth(int64_t rows, uint64_t row_bytes, int32_t budget)
{
    return clamp((rows * (int64_t)row_bytes + tuning.block_bytes - 1) / tuning.block_bytes, 1,
                 budget);
}

/* route.cuh says what scan blocks do, and entries.cuh what a token tile is. */
static void shape_scan_blocks(const ty_gpu *gpu, ty_task *task, int32_t budget)
{
    ty_launch *launch = &task->launch;
    uint32_t tile_tokens = 32 / (uint32_t)task->round.plan.top_k;
    uint32_t tiles = ty_div_up((uint32_t)task->round.plan.tokens, tile_tokens);
    int32_t histograms = (int32_t)launch->stage_bytes * gpu->warps /
                         (ty_bins(&task->ctx.map) * (int32_t)sizeof(uint32_t));

    launch->counts_alone = (int32_t)tiles <= tuning.count_alone_tiles || budget == 1;
    int32_t wanted = launch->counts_alone
                         ? TY_MIN(budget / 12, (int32_t)tiles / tuning.scan_block_tiles)
                         : (int32_t)tiles / gpu->warps;
    launch->scan_blocks = clamp(wanted, 1, TY_MIN(budget, TY_MAX_SCAN_BLOCKS));
    launch->scan_warps = clamp(ty_div_up(tiles, (uint32_t)launch->scan_blocks), 1,
                               TY_MIN(histograms - 1, gpu->warps));
    uint32_t warps = (uint32_t)(launch->scan_blocks * launch->scan_warps);
    launch->scan_tokens = (int32_t)(tile_tokens * ty_div_up(tiles, warps));
}

static bool is_aligned(const void *rows, uint32_t row_bytes)
{
    return ((uintptr_t)rows | row_bytes) % 16 == 0;
}

static void find_even_experts(ty_task *task)
{
    uint32_t experts = (uint32_t)task->round.plan.num_experts,
             ranks = (uint32_t)task->ctx.map.ranks;
    if (!task->ctx.seat_table && experts % ranks == 0) {
        task->launch.even_experts = experts / ranks;
        task->launch.even_inverse = ty_div_up(1U << 31, task->launch.even_experts);
    }
}

/* These two say what the short paths in the small_*.cuh files assume. Other calls take the general
 * steps, with the same signals. */
static void shape_small_dispatch(ty_task *task, int32_t budget)
{
    const ty_dispatch_job *job = &task->dispatch;
    const ty_row_format *row = &job->round.row;
    ty_launch *launch = &task->launch;
    launch->block_tokens =
        (int32_t)ty_div_up((uint32_t)job->round.plan.tokens, (uint32_t)ty_row_senders(budget));
    bool has_words = row->num_scales == 0 || row->scale_bytes == 4; /* of scales, if any */
    bool casts_tiles = row->scale_group == TY_FP8_GROUP || ty_is_microscaled(row);
    launch->simple_send = (row->scale_group ? casts_tiles : has_words) &&
                          is_aligned(job->rows, 0) && job->input_row_bytes % 32 == 0 &&
                          launch->block_tokens <= tuning.cast_tokens;

    uint32_t vectors = ty_div_up(row->bytes, VECTOR_BYTES),
             pieces = ty_div_up(vectors, TY_PIECE_VECTORS);
    launch->pieces = (int32_t)pieces;
    launch->piece_bytes = ty_div_up(vectors, pieces) * VECTOR_BYTES;
    launch->simple_receive =
        launch->receives && !job->round.skips_output && is_aligned(job->out.rows, row->bytes) &&
        pieces <= tuning.most_pieces && has_words && row->num_scales <= 32 * TY_PIECE_SCALES;
}

static void shape_small_combine(ty_task *task, int32_t budget)
{
    const ty_combine_job *job = &task->combine;
    ty_launch *launch = &task->launch;
    bool aligned = is_aligned(job->rows, job->round.row.bytes);
    bool has_trailers = job->round.row.trailer_bytes != 0;
    bool few = job->round.plan.tokens <= tuning.sum_tokens * budget;
    launch->simple_send = few && aligned && !has_trailers && !job->side && job->as_they_are;
    launch->simple_receive = few && launch->receives && !job->round.skips_output && aligned &&
                             !has_trailers && job->round.plan.top_k <= 8 && !job->out.side &&
                             !job->out.lost && is_aligned(job->out.rows, 0) &&
                             is_aligned(job->out.bias[0], 0) && is_aligned(job->out.bias[1], 0);
}

static bool is_small(const ty_gpu *gpu, const ty_round *round)
{
    return gpu->device.fuses && ty_is_small(round, round->plan.tokens) && !ty_casts_results(round);
}

/* The SMs that a kernel holds longest are of no use to the early start of the next. But a block for
 * each token, and one for the headers, is worth more. */
static int32_t small_budget(const ty_gpu *gpu, const ty_round *round)
{
    int32_t sms = gpu->device.info.sms, tokens = round->plan.tokens;
    return TY_MAX(sms - sms / tuning.spared_share, tokens < sms ? tokens + 1 : 0);
}

/* Arrivals go to the last blocks, about two for every three choices. If the sums fit in the other
 * blocks, neither has to wait for the other. */
static int32_t summing_blocks(const ty_gpu *gpu, const ty_task *task, int32_t blocks)
{
    const ty_plan_view *plan = &task->round.plan;
    uint32_t vectors = (uint32_t)plan->tokens * ty_div_up(task->round.row.bytes, VECTOR_BYTES);
    bool returns = task->launch.sends && ty_pushes(&task->combine);
    int32_t idle = blocks - (returns ? plan->tokens * plan->top_k * 2 / 3 : 0);
    return clamp(TY_MAX(idle, (int32_t)ty_div_up(vectors, (uint32_t)gpu->warps - 2)), 0,
                 TY_MIN(blocks, (int32_t)vectors));
}

static void shape_small(const ty_gpu *gpu, int step, ty_task *task, int32_t budget)
{
    ty_launch *launch = &task->launch;
    launch->receives = step == TY_STEP_DISPATCH_RECEIVE || step == TY_STEP_COMBINE_RECEIVE;
    launch->sends = !launch->receives || task->round.fused;
    if (ty_kind(&task->round) == TY_KIND_DISPATCH) {
        shape_small_dispatch(task, budget);
        shape_scan_blocks(gpu, task, 1); /* in case the grid shrinks */
    } else {
        shape_small_combine(task, budget);
    }
}

static int32_t shape_dispatch_send(const ty_gpu *gpu, ty_task *task, int32_t budget)
{
    const ty_round *round = &task->round;
    ty_launch *launch = &task->launch;
    if (launch->sends) /* a block for each token, and one for the headers */
        return TY_MIN(budget, round->plan.tokens + 1);
    shape_scan_blocks(gpu, task, budget);
    if (ty_dispatch_is_chunked(round))
        return launch->scan_blocks;
    /* Scan blocks leave publishing to the others, unless that would idle much of the budget. */
    launch->first_publisher = budget >= 8 * launch->scan_blocks ? launch->scan_blocks : 0;
    int32_t publishers = blocks_worth(round->plan.tokens, task->dispatch.input_row_bytes, budget);
    return clamp(launch->first_publisher + publishers, launch->scan_blocks, budget);
}

/* A warp's stage has to hold a tile, or all stages a block of rows. With an expert stride, not all
 * of those rows are filled. */
static void shape_scales(const ty_gpu *gpu, ty_task *task)
{
    ty_dispatch_job *job = &task->dispatch;
    ty_scales *scales = &job->out.scales;
    ty_launch *launch = &task->launch;
    int32_t words = job->round.row.scale_bytes == 4 ? job->round.row.num_scales : 0;
    uint32_t staged_rows = launch->stage_bytes / ((uint32_t)(words | 1) * sizeof(uint32_t));
    bool rearranges = ty_dispatch_is_chunked(&job->round) && !job->round.skips_output &&
                      !job->round.plan.expert_stride && words > 1;
    launch->tiles_scales = rearranges && scales->row_stride == 1 && staged_rows >= 32;
    launch->blocks_scales = rearranges && job->out.blocked_scales &&
                            staged_rows * (uint32_t)gpu->warps >= TY_SCALE_BLOCK_ROWS;
    if (launch->blocks_scales) {
        job->out.blocked_scales = false;
        scales->column_stride = 1;
    }
    launch->wide_scales = words && scales->column_stride == 1 && is_aligned(scales->at, 0) &&
                          (words | scales->row_stride | scales->expert_stride) % 4 == 0;
}

/* Blocks wait for each other, so a grid has to fit in this rank's share of the stream's SMs. In a
 * green context, a default budget and a fused call between GPUs leave half of those free, as they
 * do of a whole GPU. */
int32_t ty_gpu_budget(const ty_gpu *gpu, const ty_round *round, CUstream stream)
{
    int32_t budget = round->sms ? round->sms : gpu->share, sms = ty_green_sms(stream);
    if (sms == 0)
        return budget;
    int32_t share = sms * gpu->share / gpu->device.info.sms, ranks = round->ctx.map.ranks;
    bool has_peers = ranks > 1 && !gpu->take_turns, spans_gpus = gpu->colocated < ranks;
    bool halves = (has_peers && !round->has_budget) || (spans_gpus && round->fused);
    return clamp(halves ? share / 2 : share, 1, budget);
}

/* Returns the blocks. A rank knows only its own batch, so halves that may have to serve larger ones
 * of its peers take the whole budget. */
static int32_t shape_call(const ty_gpu *gpu, int step, ty_task *task, CUstream stream)
{
    ty_round *round = &task->round;
    int kind = ty_kind(round);
    bool counts = ty_awaits_counters(step, task);
    if (counts)
        round->sms = task->combine.counters.sms;
    int32_t budget = ty_gpu_budget(gpu, round, stream);
    if (round->refusal.code != TY_FAULT_NONE)
        return 1;
    if (is_small(gpu, round))
        budget = TY_MIN(budget, small_budget(gpu, round));
    if (!ty_route(&round->ctx)) /* proxies work a ring out from the header alone */
        set_chunking(gpu, round, kind);
    shape_chunked(gpu, task, kind, budget);
    task->launch.subwarp_shift = subwarp_shift(task);
    if (kind == TY_KIND_DISPATCH)
        find_even_experts(task);
    if (step != TY_STEP_DISPATCH_COUNTS && !counts && is_small(gpu, round))
        shape_small(gpu, step, task, budget);

    switch (step) {
    case TY_STEP_DISPATCH_SEND: return shape_dispatch_send(gpu, task, budget);
    case TY_STEP_DISPATCH_COUNTS:
        return ty_dispatch_is_chunked(round) && ty_publishes_early(&round->ctx) ? budget : 1;
    case TY_STEP_DISPATCH_RECEIVE: shape_scales(gpu, task); return budget;
    case TY_STEP_COMBINE_SEND:
        return ty_pushes(&task->combine) && !ty_is_chunked(round, round->plan.tokens) ? budget : 1;
    case TY_STEP_COMBINE_RECEIVE:
        if ((round->input_lent && ty_pushes(&task->combine)) || task->launch.forwarders)
            return budget;
        return blocks_worth((int64_t)round->plan.tokens * round->plan.top_k, round->row.bytes,
                            budget);
    default: return budget;
    }
}

int32_t ty_gpu_shape(const ty_gpu *gpu, int step, ty_task *task, CUstream stream)
{
    int32_t blocks = shape_call(gpu, step, task, stream);
    if (task->launch.simple_receive && ty_kind(&task->round) == TY_KIND_COMBINE)
        task->launch.summing_blocks = summing_blocks(gpu, task, blocks);
    return blocks;
}

/* Each release of a counter waits for all writes in flight, ours too. More of them than fill the
 * link would only hold the GEMM up. */
int32_t ty_gpu_warps_beside_gemm(const ty_gpu *gpu, const ty_round *round, int32_t blocks)
{
    if (!gpu->device.has_host_windows || !gpu->one_island)
        return gpu->warps;
    int64_t rows = tuning.pcie_kb * 1024LL / TY_MAX(round->row.pitch, 1U);
    return clamp((rows + blocks - 1) / blocks, LEAST_WARPS, gpu->warps);
}

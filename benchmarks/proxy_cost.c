/* What one rank's proxy does in a dispatch and a combine, in a group of any size:
 *
 *     proxy_cost cpu|cuda RANKS ISLAND_RANKS TOKENS HIDDEN direct|relayed expert|rank <ids
 *
 * The proxy, its layout and the choice of chunks are the library's, with that device's settings.
 * This stands in for the device, and for a network that costs nothing: it moves no rows, and hands
 * each write back as if its target had made the same one. `ids` is int32 [TOKENS][8].
 * cluster_model.py reads the JSON. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "backend/cpu/ep/tokens.h"
#include "group/limits.h"
#include "net/proxy/proxy.h"
#include "net/proxy/state.h"
#include "rig/ranks.h"

enum { TOP_K = 8, LEAST_EXPERTS = 256, RUNS = 9, MOST_EVENTS = 1 << 16 };

static struct {
    ty_transport transport;
    ty_event events[MOST_EVENTS];
    int32_t waiting;
    ty_proxy *proxy;
    ty_proxy_totals totals;
    uint8_t *inboxes[TY_MAX_RANKS];
    ty_control_block *controls[TY_MAX_RANKS];
    ty_dispatch_job job;
    ty_cpu cpu;
    uint64_t queued, round, flushes;
    double seconds; /* in the proxy */
} the;

static ty_window_map *const map = &the.job.round.ctx.map;

/* ---- The network ---------------------------------------------------------------------------- */

static ty_posting finish(ty_write *write)
{
    the.events[the.waiting++] = (ty_event){.kind = TY_EVENT_SENT, .write = write};
    return TY_POSTED;
}

static ty_posting post(ty_transport *transport, ty_write *write)
{
    (void)transport;
    const ty_piece *piece = write->pieces;
    const ty_region *regions = the.proxy->regions;
    if (piece->from == &regions[TY_MAILBOXES_OUT])
        memcpy(regions[TY_MAILBOXES_IN].at + piece->from_offset,
               piece->from->at + piece->from_offset, piece->bytes);
    uint64_t imm = write->imm | (uint64_t)write->peer; /* its sender was rank 0 */
    the.events[the.waiting++] = (ty_event){.kind = TY_EVENT_LANDED, .imm = imm};
    return finish(write);
}

static ty_posting flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    (void)transport, (void)probe;
    the.flushes++;
    return finish(write);
}

static int32_t poll_events(ty_transport *transport, ty_event *events, int32_t most)
{
    (void)transport;
    int32_t count = TY_MIN(most, the.waiting);
    the.waiting -= count;
    memcpy(events, the.events + the.waiting, (size_t)count * sizeof *events);
    return count;
}

static ty_status register_region(ty_transport *transport, ty_region *region)
{
    (void)transport, (void)region;
    return TY_OK;
}

static ty_status add_peers(ty_transport *transport, const ty_address *addresses, int32_t ranks)
{
    (void)transport, (void)addresses, (void)ranks;
    return TY_OK;
}

/* ---- The device ----------------------------------------------------------------------------- */

static double thread_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void settle(void)
{
    double start = thread_seconds();
    while (ty_proxy_progress(the.proxy))
        ;
    the.seconds += thread_seconds() - start;
}

static void submit(ty_command command)
{
    command.end = the.queued + ty_command_size(command.lines);
    if (!ty_queue_holds(&map->remote, the.controls[0]->drained, command.end))
        settle();
    *ty_command_at(&map->remote, the.controls[0], the.queued) = command;
    the.queued = command.end;
}

static void list_tokens(const ty_chunk *chunk)
{
    ty_route_entry *entry = ty_route_entries_at(&map->remote, the.controls[0], 0);
    for (int32_t i = chunk->first * TOP_K; i < chunk->end * TOP_K; i++)
        entry[i - chunk->shift * TOP_K].seat = the.job.round.plan.choices[i].seat;
}

/* For the tokens that came, which are the same as those that went. */
static void return_results(ty_cpu_lane lane, const ty_chunk *chunk)
{
    uint32_t earlier[TY_MAX_RANKS] = {0};
    int32_t homes[TY_MAX_TOP_K];
    if (lane.call->plan.layout == TY_LAYOUT_RANK)
        lane.kind = TY_KIND_DISPATCH; /* a row for each link */
    for (int32_t token = chunk->first; token < chunk->end; token++)
        for (int32_t i = ty_cpu_links_of(&lane, token, homes) - 1; i >= 0; i--)
            submit(ty_result_command(
                &map->remote, 0, homes[i], chunk, (token - chunk->shift) * TOP_K + i,
                (ty_slot_flag){.has = TY_HAS_ROW}, lane.call->row.pitch, earlier[homes[i]]++));
}

static void exchange_chunk(ty_cpu_lane lane, const ty_chunk *chunk, uint32_t flags)
{
    const ty_remote_rank *first = the.proxy->peers, *end = first + the.proxy->num_peers;
    if (lane.kind == TY_KIND_DISPATCH) {
        list_tokens(chunk);
        submit(ty_chunk_command(TY_COMMAND_PUBLISHED, 0, 0, chunk, flags));
    } else {
        return_results(lane, chunk);
        for (const ty_remote_rank *home = first; home < end; home++)
            if (!home->lane_states->is_idle)
                submit(ty_chunk_command(TY_COMMAND_RETURNED, 0, home->rank, chunk, flags));
    }
    settle();
    for (const ty_remote_rank *from = first; from < end; from++)
        for (int32_t reader = 0; reader < map->remote.fanout; reader++)
            ty_remote_freed_at(map, the.controls[0], 0, from->rank, chunk->slot)[reader] =
                chunk->tag;
    settle();
}

/* Returns how many times the call goes round its ring. */
static int32_t call(int kind, ty_row_format row)
{
    ty_round *round = &the.job.round;
    ty_cpu_lane lane = {&the.cpu, round, &round->ctx, map, kind, .ranks = map->ranks};
    int32_t tokens = round->plan.tokens;
    round->row = row;
    round->params[TY_PARAM_KIND] = (uint32_t)kind;
    round->params[TY_PARAM_PITCH] = row.pitch;
    round->lane_tokens = ty_lane_tokens(map, kind, row.pitch, TOP_K);
    if (ty_cpu_route(&lane, &the.job).code != TY_FAULT_NONE)
        rig_fail("an id is out of range");
    bool is_relayed = kind == TY_KIND_COMBINE && map->remote.route == TY_ROUTE_RELAYED;
    bool is_chunked = is_relayed || ty_is_chunked(round, tokens);
    uint32_t flags = is_chunked ? TY_HEADER_CHUNKED | ty_cpu_choose_chunks(&lane) : 0;
    ty_ring ring = ty_home_ring(map, kind, round->lane_tokens, tokens, flags);
    ty_chunk batch = ty_whole_batch(++the.round, tokens);

    ty_fill_header(ty_remote_header_at(&map->remote, the.controls[0], 0, the.round), round, 0,
                   flags, 0, &round->refusal);
    memcpy(ty_remote_sent_at(&map->remote, the.controls[0], 0, the.round), round->plan.sent,
           (size_t)ty_bins(map) * sizeof(int32_t));
    if (!is_chunked && kind == TY_KIND_DISPATCH)
        list_tokens(&batch);
    else if (!is_chunked)
        return_results(lane, &batch);
    submit(ty_command_of(TY_COMMAND_HEADER, 0));
    settle();
    for (int32_t index = 0; is_chunked && index < ring.chunks; index++) {
        ty_chunk chunk = ty_chunk_of(&ring, the.round, index);
        exchange_chunk(lane, &chunk, flags);
    }
    for (int32_t reader = 1; reader < map->remote.fanout; reader++)
        the.controls[reader]->finished[0] = the.round;
    submit(ty_command_of(TY_COMMAND_DONE, 0));
    settle();
    return is_chunked ? (int32_t)ty_div_up((uint32_t)ring.chunks, (uint32_t)ring.slots) : 0;
}

/* ---- The program ---------------------------------------------------------------------------- */

static void *lines_of(uint64_t bytes)
{
    uint8_t *memory = rig_calloc(1, bytes + TY_LINE);
    return memory + (-(uintptr_t)memory & (TY_LINE - 1));
}

/* Returns a rank's memory. */
static uint64_t create_proxy(ty_group_options *options)
{
    static ty_islands islands;
    static ty_peer peers[TY_MAX_RANKS];
    static ty_proxy_address addresses[TY_MAX_RANKS];
    uint64_t labels[TY_MAX_RANKS];
    rig_require(ty_limits_resolve(options), "reading the arguments");
    for (int32_t rank = 0; rank < options->ranks; rank++)
        labels[rank] = (uint64_t)(rank / TY_MAX(1, options->island_ranks));
    ty_islands_build(&islands, options, labels, NULL);
    map->chunking = ty_backend_of(options->device)->chunking;
    map->chunking.network_batch_tokens = TY_MAX_DECODE_TOKENS;
    if (!map->chunking.batch_tokens || islands.count < 2 || !islands.are_equal)
        rig_fail("this takes a build with that device, and several equal islands");
    ty_net_shape shape = ty_net_shape_of(&islands);
    uint64_t bytes = ty_limits_lay_out(options, &shape, &islands, map);
    for (int32_t rank = 0; rank < options->ranks; rank++)
        peers[rank] = ty_peer_of(&islands, 0, rank);
    the.job.round.ctx.peers = peers;
    for (int32_t reader = 0; reader < shape.fanout; reader++) {
        the.controls[reader] = lines_of(map->remote.control_bytes);
        the.inboxes[reader] = lines_of(map->total_bytes);
    }

    the.transport = (ty_transport){.max_pieces = 1,
                                   .max_posted = 256,
                                   .max_bytes = UINT32_MAX,
                                   .register_region = register_region,
                                   .add_peers = add_peers,
                                   .post = post,
                                   .flush = flush,
                                   .poll = poll_events};
    ty_proxy_setup setup = {.map = *map,
                            .islands = &islands,
                            .lanes = options->lanes,
                            .nic_buffer = lines_of(map->remote.nic_buffer_bytes),
                            .nic_buffer_on_gpu = options->device == TY_DEVICE_CUDA,
                            .inboxes = the.inboxes,
                            .control_blocks = the.controls,
                            .totals = &the.totals};
    rig_require(ty_proxy_create(&setup, &the.transport, addresses, &the.proxy), "making a proxy");
    rig_require(ty_proxy_connect(the.proxy, addresses, 32), "connecting it");
    settle();
    return bytes;
}

static void read_routing(const ty_group_options *options, int32_t layout)
{
    ty_round *round = &the.job.round;
    size_t choices = (size_t)options->max_tokens * TOP_K;
    int32_t *ids = rig_calloc(choices, sizeof *ids);
    if (fread(ids, sizeof *ids, choices, stdin) != choices)
        rig_fail("the input has fewer than %zu ids", choices);
    the.job.ids = ids;
    the.cpu.peers = rig_calloc((size_t)options->ranks, sizeof *the.cpu.peers);
    round->input_lent = true;
    round->params[TY_PARAM_TOP_K] = TOP_K;
    round->params[TY_PARAM_EXPERTS] = (uint32_t)options->num_experts;
    round->plan = (ty_plan_view){options->max_tokens, TOP_K, options->num_experts, .layout = layout,
                                 .id_type = TY_IDS_INT32};
    uint64_t bytes = ty_plan_lay_out_routing(map, options->max_tokens, 0, &round->plan);
    ty_plan_lay_out_routing(map, options->max_tokens, (uintptr_t)lines_of(bytes), &round->plan);
}

static int32_t number(const char *text)
{
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > INT32_MAX)
        rig_fail("'%s' is not a positive number", text);
    return (int32_t)value;
}

static bool is_first(const char *text, const char *first, const char *second)
{
    if (strcmp(text, first) != 0 && strcmp(text, second) != 0)
        rig_fail("'%s' is neither %s nor %s", text, first, second);
    return strcmp(text, first) == 0;
}

int main(int count, char **words)
{
    if (count != 8)
        rig_fail("usage: proxy_cost DEVICE RANKS ISLAND_RANKS TOKENS HIDDEN ROUTE LAYOUT <ids");
    ty_group_options options = TY_INIT(
        ty_group_options,
        .device = is_first(words[1], "cpu", "cuda") ? TY_DEVICE_CPU : TY_DEVICE_CUDA,
        .ranks = number(words[2]), .island_ranks = number(words[3]), .max_tokens = number(words[4]),
        .hidden = number(words[5]), .top_k = TOP_K,
        .num_experts = TY_MAX(LEAST_EXPERTS, number(words[2])),
        .route = is_first(words[6], "direct", "relayed") ? TY_ROUTE_DIRECT : TY_ROUTE_RELAYED);
    uint64_t bytes = create_proxy(&options);
    read_routing(&options,
                 is_first(words[7], "expert", "rank") ? TY_LAYOUT_EXPERT : TY_LAYOUT_RANK);

    const ty_row_format rows[TY_KINDS] = {
        ty_cast_format(options.hidden, TY_CAST_FP8_PER_128, TY_SCALES_FLOAT),
        ty_plain_format(options.hidden, TY_BF16)};
    double fastest[TY_KINDS] = {1e9, 1e9};
    uint64_t flushes[TY_KINDS] = {0};
    int32_t laps[TY_KINDS];
    for (int32_t run = 0; run < RUNS * TY_KINDS; run++) {
        int kind = run % TY_KINDS;
        the.seconds = 0;
        the.flushes = 0;
        laps[kind] = call(kind, rows[kind]);
        fastest[kind] = TY_MIN(fastest[kind], the.seconds);
        flushes[kind] = the.flushes;
    }
    for (int32_t peer = 0; peer < the.proxy->num_peers; peer++)
        if (the.proxy->peers[peer].lost)
            rig_fail("the proxy has refused a message");
    printf("{\"split_tokens\": %d, \"bytes\": %" PRIu64, map->split_tokens, bytes);
    for (int kind = 0; kind < TY_KINDS; kind++)
        printf(", \"%s\": {\"rows\": %" PRIu64 ", \"writes\": %" PRIu64 ", \"flushes\": %" PRIu64
               ", \"laps\": %d, \"proxy_us\": %.1f}",
               kind == TY_KIND_DISPATCH ? "dispatch" : "combine", the.totals.rows[kind] / RUNS,
               the.totals.writes[kind] / RUNS, flushes[kind], laps[kind], fastest[kind] * 1e6);
    puts("}");
    return 0;
}

/* Pipes use three regions:
 *
 *   local rings   in the windows' kind of memory, mapped by neighbours: one for each local partner
 *   data rings    in the NIC buffer's kind: both rings of each remote rank's shards and messages
 *   lookup rings  in host memory: requests and answers, then the signals of all remote pipes
 *
 * Remote ranks can write to the rings, but never to the signals. */
#include "group/pipes.h"

#include "group/share.h"

#define DEFAULT_MESSAGES 2
#define MAX_MESSAGE_SLOTS (1 << 22)
#define REMOTE_SLOTS 1024U /* of shards or answers, with all ranks together */
#define MIN_REMOTE_SLOTS 4U
#define MAX_REMOTE_SLOTS 128U

ty_status ty_pipes_resolve(ty_group_options *o)
{
    if (o->uses & ~(uint32_t)(TY_USE_COLLECTIVES | TY_USE_LOOKUPS))
        return TY_REFUSE("options.uses is %#x, which has unknown bits", o->uses);
    if (!o->message_bytes && (o->messages || o->partners || o->num_partners))
        return TY_REFUSE("options.message_bytes is 0, but options.messages or partners are set");
    TY_TRY(ty_check_range("options.messages", o->messages, 0, MAX_MESSAGE_SLOTS));
    TY_TRY(ty_check_range("options.num_partners", o->num_partners, 0, INT32_MAX));
    TY_TRY(ty_check_array("options.partners", o->partners, o->num_partners, sizeof *o->partners));
    for (int32_t i = 0; i < o->num_partners; i++)
        TY_TRY(ty_check_range("a rank in options.partners", o->partners[i], 0, o->ranks - 1));
    o->messages = o->messages || !o->message_bytes ? o->messages : DEFAULT_MESSAGES;
    if (o->messages &&
        ty_message_chunks(o->message_bytes) > (uint64_t)(MAX_MESSAGE_SLOTS / o->messages))
        return TY_REFUSE("options.message_bytes is %" PRIu64
                         " and options.messages %d, which would "
                         "take more than 128 GiB for each partner",
                         o->message_bytes, o->messages);
    return TY_OK;
}

ty_partners ty_partners_of(const ty_group_options *options)
{
    ty_partners partners = {0};
    int32_t count = options->partners ? options->num_partners : options->ranks;
    for (int32_t i = 0; options->message_bytes && i < count; i++) {
        int32_t rank = options->partners ? options->partners[i] : i;
        if (options->partners || rank != options->rank)
            partners.bits[rank / 64] |= 1ULL << rank % 64;
    }
    return partners;
}

/* ---- Layout, which is the same on every rank but for its length ---- */

/* A pipe of that kind with only its sizes filled in. */
static ty_pipe shape_of(const ty_group_options *options, int kind)
{
    ty_pipe pipe = {.slots = MAX_REMOTE_SLOTS,
                    .chunk_bytes = kind == TY_PIPE_ASKS ? sizeof(ty_ask) : TY_CHUNK_BYTES};
    while (pipe.slots > MIN_REMOTE_SLOTS && pipe.slots * (uint32_t)options->ranks > REMOTE_SLOTS)
        pipe.slots /= 2;
    if (kind == TY_PIPE_MESSAGES)
        pipe.slots =
            (uint32_t)ty_message_chunks(options->message_bytes) * (uint32_t)options->messages;
    else if (!(options->uses & (kind == TY_PIPE_SHARDS ? TY_USE_COLLECTIVES : TY_USE_LOOKUPS)))
        pipe.slots = 0;
    return pipe;
}

static uint64_t ring_bytes(ty_pipe shape)
{
    return (uint64_t)shape.slots * shape.chunk_bytes;
}

/* Labels, then `freed`. */
static uint64_t signal_bytes(ty_pipe shape)
{
    return ty_align(shape.slots * (sizeof(ty_label) + sizeof(uint64_t)), TY_LINE);
}

static ty_pipe_layout lay_out(const ty_group_options *options, const ty_partners *partners,
                              const ty_islands *islands)
{
    ty_pipe_layout l = {0};
    uint64_t pairs[TY_PIPES] = {0};
    ty_pipe messages = shape_of(options, TY_PIPE_MESSAGES);
    for (int32_t rank = 0; rank < options->ranks; rank++) {
        if (!ty_is_partner(partners, rank) || islands->of[rank] < 0)
            continue;
        if (ty_crosses_network(islands, options->rank, rank))
            pairs[TY_PIPE_MESSAGES]++;
        else
            l.local_bytes += ring_bytes(messages) + signal_bytes(messages);
    }
    for (int kind = 0; kind < TY_PIPES; kind++) {
        if (kind != TY_PIPE_MESSAGES && islands->route)
            pairs[kind] = (uint64_t)options->ranks;
        l.rings[kind] = ty_carve(ty_uses_data_ring(kind) ? &l.data_bytes : &l.host_bytes,
                                 2 * pairs[kind] * ring_bytes(shape_of(options, kind)));
    }
    l.lookup_bytes = l.host_bytes;
    l.host_bytes = ty_align(l.host_bytes, 4096); /* a NIC may be given whole pages */
    for (int kind = 0; kind < TY_PIPES; kind++)
        l.signals[kind] =
            ty_carve(&l.host_bytes, 2 * pairs[kind] * signal_bytes(shape_of(options, kind)));
    /* Sharing is collective, so if any rank may need a region, all make one. */
    l.local_bytes = TY_MAX(l.local_bytes, options->message_bytes != 0);
    if (islands->route && (options->uses || options->message_bytes)) {
        l.data_bytes = TY_MAX(l.data_bytes, TY_LINE);
        l.host_bytes = TY_MAX(l.host_bytes, TY_LINE);
    }
    l.total_bytes = ty_align(l.local_bytes, TY_WINDOW_GRANULE) +
                    ty_align(l.data_bytes, TY_WINDOW_GRANULE) +
                    ty_align(l.host_bytes, TY_WINDOW_GRANULE);
    return l;
}

uint64_t ty_pipes_bytes(const ty_group_options *options, const ty_islands *islands)
{
    ty_partners partners = ty_partners_of(options);
    return lay_out(options, &partners, islands).total_bytes;
}

static bool has_remote_pipe(const ty_group *group, int32_t rank, int kind)
{
    return shape_of(&group->options, kind).slots &&
           ty_crosses_network(&group->islands, group->ctx.rank, rank) &&
           (kind != TY_PIPE_MESSAGES || ty_is_partner(&group->pipes.partners, rank));
}

uint64_t ty_pipes_max_incoming(const ty_group *group)
{
    /* From a table in GPU memory, each row may be a write of its own. */
    bool by_row = group->options.device == TY_DEVICE_CUDA && group->options.uses & TY_USE_LOOKUPS;
    uint64_t max_incoming =
        by_row ? TY_ASK_ROWS * (uint64_t)TY_MAX(TY_GPU_ASKS, group->options.ranks) : 0;
    for (int32_t rank = 0; rank < group->options.ranks; rank++)
        for (int kind = 0; kind < TY_PIPES; kind++)
            if (has_remote_pipe(group, rank, kind))
                max_incoming += ty_pipe_max_incoming(shape_of(&group->options, kind).slots);
    return max_incoming;
}

/* ---- Agreement ---- */

typedef struct pipe_options {
    uint32_t uses, messages, chunks;
    uint32_t unused;
    ty_partners partners;
} pipe_options;

/* The index of `peer` among the local partners of `rank`, or among its remote ones. */
static int16_t index_among(const ty_islands *islands, int32_t rank, const ty_partners *partners,
                           int32_t peer)
{
    int16_t place = 0;
    for (int32_t other = 0; other < peer; other++)
        place = (int16_t)(place + (ty_is_partner(partners, other) && islands->of[other] >= 0 &&
                                   ty_crosses_network(islands, rank, other) ==
                                       ty_crosses_network(islands, rank, peer)));
    return place;
}

static ty_status index_partners(ty_group *group)
{
    ty_pipes *pipes = &group->pipes;
    int32_t me = group->ctx.rank;
    for (int32_t rank = 0; rank < group->options.ranks; rank++) {
        const pipe_options *theirs = (const pipe_options *)group->bootstrap.payloads + rank;
        if (group->excluded[rank] || !ty_is_partner(&pipes->partners, rank))
            continue;
        if (!ty_is_partner(&theirs->partners, me))
            return ty_fail(TY_MISMATCH, rank,
                           "options.partners of rank %d lacks rank %d, which has it", rank, me);
        pipes->own_index[rank] = index_among(&group->islands, me, &pipes->partners, rank);
        pipes->peer_index[rank] = index_among(&group->islands, rank, &theirs->partners, me);
    }
    return TY_OK;
}

/* Collective. */
static ty_status agree(ty_group *group)
{
    static const ty_field fields[] = {
        {.name = "uses"}, {.name = "messages"}, {.name = "message_bytes (in units of 32 KiB)"}};
    const ty_group_options *o = &group->options;
    pipe_options mine = {o->uses, (uint32_t)o->messages,
                         (uint32_t)ty_message_chunks(o->message_bytes), 0, group->pipes.partners};
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, TY_OK, mine));
    return ty_bootstrap_check_equal(&group->bootstrap, 0, fields, sizeof fields / sizeof *fields);
}

/* ---- Memory ---- */

/* Collective, even for a rank that needs no bytes. */
static ty_status share(ty_group *group, ty_status status, int32_t memory, uint64_t bytes,
                       ty_shared *shared)
{
    ty_share_request request = {.name = "ring for transfers",
                                .memory = memory,
                                .bytes = bytes,
                                .with = shared == &group->pipes.local_rings
                                            ? ty_neighbours(&group->islands, group->ctx.rank)
                                            : (ty_ranks){&group->ctx.rank, 1}};
    ty_unshare(group, shared);
    return ty_share(group, status, &request, shared);
}

ty_status ty_pipes_share(ty_group *group)
{
    ty_pipes *pipes = &group->pipes;
    TY_TRY(agree(group));
    pipes->layout = lay_out(&group->options, &pipes->partners, &group->islands);
    group->info.window_bytes += pipes->layout.total_bytes;
    if (!group->options.message_bytes)
        return TY_OK;
    return share(group, index_partners(group), group->memory, pipes->layout.local_bytes,
                 &pipes->local_rings);
}

static ty_pipe end_at(ty_pipe shape, uint8_t *ring, uint8_t *labels, uint8_t *freed)
{
    shape.ring = ring;
    shape.labels = (ty_label *)labels;
    shape.freed = (uint64_t *)((ty_label *)freed + shape.slots);
    return shape;
}

/* The host address of this rank's piece if `for_host` and it has one, else the device address. */
static uint8_t *start_of(const ty_group *group, const ty_shared *shared, bool for_host)
{
    const ty_mapping *piece = &shared->pieces[group->ctx.rank];
    return for_host && piece->host ? piece->host : piece->address;
}

static ty_pipe_config pipe_config_with(const ty_group *group, int32_t rank, int kind, bool for_host)
{
    const ty_pipes *pipes = &group->pipes;
    ty_pipe shape = shape_of(&group->options, kind);
    bool messages = kind == TY_PIPE_MESSAGES;
    if (!has_remote_pipe(group, rank, kind))
        return (ty_pipe_config){0};
    uint64_t here = (uint64_t)(messages ? pipes->own_index[rank] : rank);
    uint64_t there = (uint64_t)(messages ? pipes->peer_index[rank] : group->ctx.rank);
    uint8_t *ring =
        start_of(group, ty_uses_data_ring(kind) ? &pipes->data_rings : &pipes->lookup_rings,
                 for_host) +
        pipes->layout.rings[kind] + 2 * here * ring_bytes(shape);
    uint8_t *in = start_of(group, &pipes->lookup_rings, for_host) + pipes->layout.signals[kind] +
                  2 * here * signal_bytes(shape);
    uint8_t *out = in + signal_bytes(shape);
    return (ty_pipe_config){.out = end_at(shape, ring + ring_bytes(shape), out, out),
                            .in = end_at(shape, ring, in, in),
                            .remote_offset =
                                pipes->layout.rings[kind] + 2 * there * ring_bytes(shape)};
}

static ty_status describe_for_proxy(ty_group *group)
{
    ty_pipes *pipes = &group->pipes;
    int32_t count = group->options.ranks * TY_PIPES;
    free(pipes->for_proxy.configs);
    pipes->for_proxy = (ty_proxy_pipes){.configs = calloc((size_t)count, sizeof(ty_pipe_config)),
                                        .data_rings = start_of(group, &pipes->data_rings, true),
                                        .lookup_rings = start_of(group, &pipes->lookup_rings, true),
                                        .data_rings_bytes = pipes->layout.data_bytes,
                                        .lookup_rings_bytes = pipes->layout.lookup_bytes,
                                        .registry = &group->registry};
    if (!pipes->for_proxy.configs)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a table of pipes");
    for (int32_t i = 0; i < count; i++)
        pipes->for_proxy.configs[i] = pipe_config_with(group, i / TY_PIPES, i % TY_PIPES, true);
    return TY_OK;
}

ty_status ty_pipes_share_remote(ty_group *group, int32_t memory)
{
    ty_pipes *pipes = &group->pipes;
    if (!pipes->layout.data_bytes)
        return TY_OK;
    TY_TRY(share(group, TY_OK, memory, pipes->layout.data_bytes, &pipes->data_rings));
    TY_TRY(share(group, TY_OK, TY_MEMORY_HOST, pipes->layout.host_bytes, &pipes->lookup_rings));
    return ty_bootstrap_barrier(&group->bootstrap, describe_for_proxy(group));
}

/* ---- The device's table ---- */

/* A segment holds the ring that comes in, its labels, and `freed` for the ring that goes out. */
static void join_neighbour(const ty_group *group, int32_t rank, ty_link *link)
{
    const ty_pipes *pipes = &group->pipes;
    ty_pipe shape = shape_of(&group->options, TY_PIPE_MESSAGES);
    uint64_t ring = ring_bytes(shape), segment = ring + signal_bytes(shape);
    uint8_t *here =
        start_of(group, &pipes->local_rings, false) + (uint64_t)pipes->own_index[rank] * segment;
    uint8_t *there =
        pipes->local_rings.pieces[rank].address + (uint64_t)pipes->peer_index[rank] * segment;
    link->in[TY_PIPE_MESSAGES] = end_at(shape, here, here + ring, there + ring);
    link->out[TY_PIPE_MESSAGES] = end_at(shape, there, there + ring, here + ring);
}

static void describe_link(const ty_group *group, int32_t rank, ty_link *link)
{
    const ty_islands *islands = &group->islands;
    int32_t me = group->ctx.rank;
    bool remote = ty_crosses_network(islands, me, rank);
    link->island = islands->of[rank];
    link->holder = ty_holder_of(islands, rank, me);
    link->holds = remote && ty_holder_of(islands, me, rank) == rank;
    for (int kind = 0; kind < TY_PIPES; kind++) {
        ty_pipe_config config = pipe_config_with(group, rank, kind, false);
        link->out[kind] = config.out;
        link->in[kind] = config.in;
    }
    if (!remote && link->island >= 0 && ty_is_partner(&group->pipes.partners, rank))
        join_neighbour(group, rank, link);
}

ty_status ty_pipes_upload(ty_group *group)
{
    uint64_t bytes = sizeof(ty_link_table) + (uint64_t)group->options.ranks * sizeof(ty_link);
    if (!group->pipes.link_table)
        TY_TRY(group->backend->allocate(group->device, bytes, &group->pipes.link_table));
    ty_link_table *link_table = calloc(1, bytes);
    if (!link_table)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a table of pipes");
    for (int32_t rank = 0; rank < group->options.ranks; rank++) {
        describe_link(group, rank, &ty_links(link_table)[rank]);
        ty_links(link_table)[rank].place = link_table->live;
        link_table->live += !group->excluded[rank];
    }
    ty_status status = ty_group_copy(group, group->pipes.link_table, link_table, bytes);
    free(link_table);
    return status;
}

ty_status ty_pipes_message_surplus(ty_group *group, int64_t *surplus)
{
    *surplus = 0;
    for (int32_t rank = 0; group->options.message_bytes && rank < group->options.ranks; rank++) {
        ty_link link;
        if (!ty_is_partner(&group->pipes.partners, rank))
            continue;
        TY_TRY(ty_group_copy(group, &link, ty_links(group->pipes.link_table) + rank, sizeof link));
        *surplus += (int64_t)(link.out[TY_PIPE_MESSAGES].next - link.in[TY_PIPE_MESSAGES].next);
    }
    return TY_OK;
}

void ty_pipes_free_rings(ty_group *group)
{
    ty_unshare(group, &group->pipes.lookup_rings);
    ty_unshare(group, &group->pipes.data_rings);
    ty_unshare(group, &group->pipes.local_rings);
}

void ty_pipes_free(ty_group *group)
{
    ty_pipes *pipes = &group->pipes;
    if (pipes->link_table)
        group->backend->release(group->device, pipes->link_table);
    ty_pipes_free_rings(group);
    free(pipes->for_proxy.configs);
}

#include "net/proxy/proxy.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "net/proxy/writes.h"
#include "os/error.h"
#include "os/nic_memory.h"

/* In the worst case every row is a write, or several small ones. Each chunk adds a message body, a
 * commit record and a credit; each round adds a body, a commit record and a `done`. Two rounds of a
 * lane may overlap. */
int32_t ty_proxy_max_incoming(const ty_window_map *map, int32_t lanes)
{
    uint64_t peers = 2 * (uint64_t)map->remote.links, tokens = (uint64_t)map->max_tokens;
    if (map->remote.route == TY_ROUTE_RELAYED)
        peers += (uint64_t)map->ranks / (uint64_t)map->remote.fanout;
    uint64_t rows = tokens * (uint64_t)TY_MAX(map->remote.links, map->top_k);
    uint64_t bytes = map->remote.nic_buffer_lane_bytes +
                     (uint64_t)map->remote.links * map->remote.link_bytes +
                     ty_mailboxes_bytes(map) / (uint64_t)lanes;
    uint64_t messages = peers * 3 * (TY_MIN(tokens, TY_RING_SLOTS) + 1);
    uint64_t rounds = (uint64_t)lanes * (map->remote.overlaps ? 2 : 1);
    uint64_t total = rounds * (rows + bytes / TY_SMALL_WRITE_BYTES + messages);
    return (int32_t)TY_MIN(total + peers * (1 + 2 * TY_CLOSE_KINDS), INT32_MAX);
}

uint64_t ty_proxy_bytes(const ty_window_map *map)
{
    return 2 * ty_mailboxes_bytes(map);
}

static bool has_pipes_with(const ty_proxy *proxy, int32_t rank)
{
    bool any = false;
    for (int kind = 0; proxy->setup.pipes.configs && kind < TY_PIPES; kind++)
        any |= proxy->setup.pipes.configs[rank * TY_PIPES + kind].in.slots != 0;
    return any;
}

/* False if there is no memory. */
static bool add_peer(ty_proxy *proxy, ty_remote_rank described)
{
    size_t lanes = (size_t)proxy->setup.lanes;
    size_t counters = (size_t)proxy->readers.count * (size_t)(proxy->map->local_experts + 1);
    ty_remote_rank *peer = proxy->by_rank[described.rank] = &proxy->peers[proxy->num_peers++];
    *peer = described;
    peer->lane_states = calloc(lanes, sizeof *peer->lane_states);
    peer->counters = calloc(2 * lanes * counters, sizeof *peer->counters);
    if (!peer->lane_states || !peer->counters)
        return false;
    for (size_t lane = 0; lane < lanes; lane++) {
        ty_lane_state *state = &peer->lane_states[lane];
        state->header_round = state->done = state->out.round = proxy->setup.rounds_before;
        state->expected = peer->counters + 2 * lane * counters;
        state->seen = state->expected + counters;
    }
    if (!has_pipes_with(proxy, peer->rank))
        return true;
    peer->pipe_states = calloc(TY_PIPES, sizeof *peer->pipe_states);
    for (int kind = 0; peer->pipe_states && kind < TY_PIPES; kind++)
        peer->pipe_states[kind].config = proxy->setup.pipes.configs[peer->rank * TY_PIPES + kind];
    return peer->pipe_states != NULL;
}

/* See ty_mailbox_offset. */
static uint64_t mailbox_at(const ty_proxy *proxy, int32_t from, int32_t to)
{
    const ty_islands *islands = proxy->setup.islands;
    int32_t links = proxy->map->remote.links, number = 2 * links + from;
    if (ty_relay_of(islands, from, to) == to)
        number = ty_link_of(islands, from, to);
    else if (ty_relay_of(islands, to, from) == from)
        number = links + ty_return_link_of(islands, from, to);
    return ty_mailbox_offset(proxy->map, number);
}

static ty_remote_rank describe(const ty_proxy *proxy, int32_t rank)
{
    const ty_islands *islands = proxy->setup.islands;
    int32_t me = proxy->setup.rank;
    ty_remote_rank peer = {.rank = rank,
                           .is_our_relay = ty_relay_of(islands, me, rank) == rank,
                           .we_relay = ty_relay_of(islands, rank, me) == me,
                           .mailbox = mailbox_at(proxy, me, rank),
                           .its_mailbox = mailbox_at(proxy, rank, me)};
    if (peer.is_our_relay) {
        peer.link = ty_link_of(islands, me, rank);
        peer.its_return_link = ty_return_link_of(islands, rank, me);
    }
    if (peer.we_relay) {
        peer.its_link = ty_link_of(islands, rank, me);
        peer.return_link = ty_return_link_of(islands, me, rank);
    }
    return peer;
}

static bool find_peers(ty_proxy *proxy)
{
    const ty_islands *islands = proxy->setup.islands;
    int32_t me = proxy->setup.rank;
    /* In the order of ty_link_turn. */
    for (int32_t step = 1; step < islands->ranks; step++) {
        int32_t rank = (me + step) % islands->ranks;
        if (!ty_crosses_network(islands, me, rank))
            continue;
        ty_remote_rank peer = describe(proxy, rank);
        if ((peer.is_our_relay || peer.we_relay || has_pipes_with(proxy, rank)) &&
            !add_peer(proxy, peer))
            return false;
    }
    for (int32_t rank = 0; rank < islands->ranks; rank++)
        if (ty_crosses_network(islands, me, rank))
            proxy->relay_for[rank] = proxy->by_rank[ty_relay_of(islands, me, rank)];
    return true;
}

static ty_status allocate(ty_proxy *proxy)
{
    size_t ranks = (size_t)proxy->map->ranks, lanes = (size_t)proxy->setup.lanes;
    proxy->mailboxes = ty_nic_memory_create(ty_proxy_bytes(proxy->map));
    proxy->peers = calloc(ranks, sizeof *proxy->peers);
    proxy->flushing.at =
        calloc(ranks * (lanes * TY_SLOTS + TY_PIPES * TY_BURSTS), sizeof(ty_slot_ref));
    proxy->unfreed.at = calloc(ranks * lanes, sizeof(ty_slot_ref));
    if (!proxy->mailboxes || !proxy->peers || !proxy->flushing.at || !proxy->unfreed.at ||
        !find_peers(proxy))
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    proxy->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (proxy->doorbell < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make an eventfd: %s", strerror(errno));
    return TY_OK;
}

static ty_status share_out_queue(ty_proxy *proxy)
{
    const ty_transport *transport = proxy->transport;
    if (!transport->max_incoming || !proxy->num_peers)
        return TY_OK;
    int32_t each = transport->max_incoming / proxy->num_peers - TY_UNCOUNTED_WRITES;
    if (each < 2)
        return ty_fail(TY_UNAVAILABLE, -1,
                       "'%s' on %s can hold only %d incoming writes, too few for %d peers; raise "
                       "FI_UNIVERSE_SIZE",
                       transport->provider, transport->nic, transport->max_incoming,
                       proxy->num_peers);
    proxy->allowance = (uint64_t)each / 2 * 2;
    return TY_OK;
}

/* Peers can write to the NIC buffer's lanes, to its links' buffers, to the rings of pipes and to
 * the mailboxes that come in, and can read nothing. */
static ty_status register_regions(ty_proxy *proxy)
{
    const ty_remote_map *remote = &proxy->map->remote;
    uint32_t gpu = proxy->setup.nic_buffer_on_gpu ? TY_REGION_ON_GPU : 0;
    uint64_t mailboxes = ty_mailboxes_bytes(proxy->map);
    uint8_t *nic_buffer = proxy->setup.nic_buffer;
    const ty_region regions[TY_REGIONS] = {
        [TY_NIC_BUFFER] = {.at = nic_buffer,
                           .bytes = remote->send_ring,
                           .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_LINK_BUFFERS] = {.at = nic_buffer + remote->link_buffers,
                             .bytes = remote->nic_buffer_bytes - remote->link_buffers,
                             .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_SEND_RING] = {.at = nic_buffer + remote->send_ring,
                          .bytes = remote->probe - remote->send_ring,
                          .uses = TY_REGION_SOURCE | gpu},
        [TY_MAILBOXES_IN] = {.at = proxy->mailboxes, .bytes = mailboxes, .uses = TY_REGION_TARGET},
        [TY_MAILBOXES_OUT] = {.at = proxy->mailboxes + mailboxes,
                              .bytes = mailboxes,
                              .uses = TY_REGION_SOURCE},
        [TY_PROBE] = {.at = nic_buffer + remote->probe,
                      .bytes = gpu ? TY_LINE : 0,
                      .uses = TY_REGION_PROBE | gpu},
        [TY_DATA_RINGS] = {.at = proxy->setup.pipes.data_rings,
                           .bytes = proxy->setup.pipes.data_rings_bytes,
                           .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_LOOKUP_RINGS] = {.at = proxy->setup.pipes.lookup_rings,
                             .bytes = proxy->setup.pipes.lookup_rings_bytes,
                             .uses = TY_REGION_SOURCE | TY_REGION_TARGET},
    };
    memcpy(proxy->regions, regions, sizeof regions);
    for (int i = 0; i < TY_REGIONS; i++)
        if (regions[i].bytes)
            TY_TRY(proxy->transport->register_region(proxy->transport, &proxy->regions[i]));
    return TY_OK;
}

ty_status ty_proxy_create(const ty_proxy_setup *setup, ty_transport *transport,
                          ty_proxy_address *own, ty_proxy **made)
{
    ty_proxy *proxy = *made = calloc(1, sizeof *proxy);
    if (!proxy) {
        transport->close(transport);
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    }
    proxy->setup = *setup;
    proxy->map = &proxy->setup.map;
    proxy->control = setup->control_blocks[setup->rank];
    proxy->readers = ty_relay_readers(setup->islands, setup->rank);
    proxy->transport = transport;
    proxy->doorbell = -1;
    TAILQ_INIT(&proxy->holders);
    pthread_mutex_init(&proxy->progress_lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&proxy->handed_back, &monotonic);
    pthread_condattr_destroy(&monotonic);
    proxy->control->blocker = (uint32_t)setup->rank;
    TY_TRY(allocate(proxy));
    TY_TRY(share_out_queue(proxy));
    TY_TRY(register_regions(proxy));

    for (int32_t lane = 0; lane < setup->lanes; lane++) {
        for (int32_t slot = 0; slot <= TY_SLOTS; slot++)
            proxy->message_offsets[lane][slot] = ty_message_offset(proxy->map, lane, slot);
        proxy->params[lane][TY_PARAM_KIND] = TY_ALL_KINDS;
        proxy->rounds[lane] = setup->rounds_before + 1;
        proxy->header_round[lane] = proxy->control->finished[lane] = setup->rounds_before;
        proxy->told[lane] = proxy->control->asked[lane] = setup->rounds_before;
        for (int32_t rank = 0; rank < setup->map.ranks; rank++)
            *ty_done_at(proxy->map, ty_inbox_of(proxy, setup->rank, lane), rank) =
                setup->rounds_before;
    }
    const ty_region *regions = proxy->regions;
    own->address = transport->address;
    own->allowance = proxy->allowance;
    own->keys = (ty_proxy_keys){regions[TY_MAILBOXES_IN].key, regions[TY_NIC_BUFFER].key,
                                regions[TY_LINK_BUFFERS].key, regions[TY_DATA_RINGS].key,
                                regions[TY_LOOKUP_RINGS].key};
    if (getrandom(&own->secret, sizeof own->secret, 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make a secret: %s", strerror(errno));
    return TY_OK;
}

ty_status ty_proxy_connect(ty_proxy *proxy, const ty_proxy_address *all, int32_t imm_bits)
{
    ty_address addresses[TY_MAX_RANKS];
    const ty_islands *islands = proxy->setup.islands;
    for (int32_t rank = 0; rank < proxy->map->ranks; rank++) /* an excluded rank's is unused */
        addresses[rank] = all[islands->of[rank] < 0 ? proxy->setup.rank : rank].address;
    TY_TRY(proxy->transport->add_peers(proxy->transport, addresses, proxy->map->ranks));

    proxy->secret_mask = UINT64_MAX >> (64 - imm_bits) & UINT64_MAX << TY_IMM_BITS;
    proxy->secret = all[islands->members[0]].secret & proxy->secret_mask;
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        to->keys = all[to->rank].keys;
        to->allowance = all[to->rank].allowance;
        ty_send_signal(proxy, (ty_slot_ref){to, 0, 0}, TY_IMM_HELLO);
    }
    proxy->awaited = proxy->peers->rank;
    return TY_OK;
}

void ty_proxy_register(ty_proxy *proxy, ty_registry_entry *entry)
{
    if (proxy->gpu_storages == TY_MAX_GPU_STORAGES)
        return;
    ty_proxy_take_over(proxy);
    entry->region.uses = TY_REGION_SOURCE | TY_REGION_ON_GPU;
    entry->nic_reads = proxy->transport->register_region(proxy->transport, &entry->region) == TY_OK;
    proxy->gpu_storages += entry->nic_reads;
    ty_proxy_hand_back(proxy, true);
}

int ty_proxy_doorbell(const ty_proxy *proxy)
{
    return proxy->doorbell;
}

void ty_proxy_hurry(ty_proxy *proxy, bool hurries)
{
    if (proxy)
        __atomic_store_n(&proxy->hurries, hurries, __ATOMIC_RELAXED);
}

void ty_proxy_destroy(ty_proxy *proxy)
{
    if (!proxy)
        return;
    ty_proxy_stop(proxy);
    proxy->transport->close(proxy->transport);
    if (proxy->doorbell >= 0)
        close(proxy->doorbell);
    ty_nic_memory_destroy(proxy->mailboxes, ty_proxy_bytes(proxy->map));
    ty_requests_free(proxy);
    free(proxy->unfreed.at);
    free(proxy->flushing.at);
    for (int32_t i = 0; i < proxy->num_peers; i++) {
        free(proxy->peers[i].lane_states);
        free(proxy->peers[i].counters);
        free(proxy->peers[i].pipe_states);
    }
    free(proxy->peers);
    pthread_cond_destroy(&proxy->handed_back);
    pthread_mutex_destroy(&proxy->progress_lock);
    free(proxy);
}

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
 * commit record and a credit; each round adds a body, a commit record and a `done`. */
int32_t ty_proxy_max_incoming(const ty_window_map *map, int32_t lanes)
{
    uint64_t peers = 2 * (uint64_t)map->remote.links, tokens = (uint64_t)map->max_tokens;
    if (map->remote.route == TY_ROUTE_RELAYED)
        peers += (uint64_t)map->ranks / (uint64_t)map->remote.fanout;
    uint64_t rows = tokens * (uint64_t)TY_MAX(map->remote.links, map->top_k);
    uint64_t bytes = map->remote.nic_buffer_lane_bytes +
                     (uint64_t)map->remote.links * map->remote.link_bytes +
                     ty_mailboxes_bytes(map, 1);
    uint64_t messages = peers * 3 * (TY_MIN(tokens, TY_RING_SLOTS) + 1);
    uint64_t total = (uint64_t)lanes * (rows + bytes / TY_SMALL_WRITE_BYTES + messages);
    return (int32_t)TY_MIN(total + peers * (1 + 2 * TY_CLOSE_KINDS), INT32_MAX);
}

uint64_t ty_proxy_bytes(const ty_window_map *map, int32_t lanes)
{
    return 2 * ty_mailboxes_bytes(map, lanes);
}

static bool has_pipes_with(const ty_proxy *proxy, int32_t rank)
{
    bool any = false;
    for (int kind = 0; proxy->setup.pipe_configs && kind < TY_PIPES; kind++)
        any |= proxy->setup.pipe_configs[rank * TY_PIPES + kind].in.slots != 0;
    return any;
}

static void find_peers(ty_proxy *proxy)
{
    const ty_islands *islands = proxy->setup.islands;
    int32_t me = proxy->setup.rank;
    /* Starting after this rank, so that the ranks do not all write to the same one first. */
    for (int32_t step = 1; step < islands->ranks; step++) {
        int32_t rank = (me + step) % islands->ranks;
        if (!ty_crosses_network(islands, me, rank))
            continue;
        ty_remote_rank peer = {.rank = rank,
                               .is_our_relay = ty_relay_of(islands, me, rank) == rank,
                               .we_relay = ty_relay_of(islands, rank, me) == me};
        peer.link = peer.is_our_relay ? ty_link_of(islands, me, rank) : 0;
        if (peer.is_our_relay || peer.we_relay || has_pipes_with(proxy, rank)) {
            proxy->by_rank[rank] = &proxy->peers[proxy->num_peers++];
            *proxy->by_rank[rank] = peer;
        }
    }
    for (int32_t rank = 0; rank < islands->ranks; rank++)
        if (ty_crosses_network(islands, me, rank))
            proxy->relay_for[rank] = proxy->by_rank[ty_relay_of(islands, me, rank)];
}

static bool make_lane_states(ty_proxy *proxy)
{
    size_t lanes = (size_t)proxy->setup.lanes, lane_states = (size_t)proxy->num_peers * lanes;
    if (!lane_states) /* all other islands have been excluded */
        return true;
    size_t counters = (size_t)proxy->readers.count * (size_t)(proxy->map->local_experts + 1);
    size_t slots = lane_states * (TY_BATCH_SLOT + 1);
    size_t bursts = proxy->setup.pipe_configs ? (size_t)proxy->num_peers * TY_PIPES * TY_BURSTS : 0;
    // NOLINTBEGIN(clang-analyzer-optin.portability.UnixAPI): there is at least one reader
    proxy->lane_states = calloc(lane_states, sizeof *proxy->lane_states);
    proxy->counters = calloc(2 * lane_states * counters, sizeof *proxy->counters);
    proxy->flushing.at = calloc(slots + bursts, sizeof(ty_slot_ref));
    proxy->unfreed.at = calloc(slots, sizeof(ty_slot_ref));
    // NOLINTEND(clang-analyzer-optin.portability.UnixAPI)
    if (!proxy->lane_states || !proxy->counters || !proxy->flushing.at || !proxy->unfreed.at)
        return false;
    for (size_t i = 0; i < lane_states; i++) {
        ty_lane_state *lane_state = &proxy->lane_states[i];
        lane_state->header_round = lane_state->done = proxy->setup.rounds_before;
        lane_state->expected = proxy->counters + 2 * i * counters;
        lane_state->seen = lane_state->expected + counters;
        if (i % lanes == 0)
            proxy->peers[i / lanes].lane_states = lane_state;
    }
    return true;
}

static bool make_pipe_states(ty_proxy *proxy)
{
    if (!proxy->setup.pipe_configs || !proxy->num_peers)
        return true;
    proxy->pipe_states = calloc((size_t)proxy->num_peers * TY_PIPES, sizeof(ty_pipe_state));
    for (int32_t i = 0; proxy->pipe_states && i < proxy->num_peers; i++) {
        ty_remote_rank *to = &proxy->peers[i];
        if (has_pipes_with(proxy, to->rank))
            to->pipe_states = proxy->pipe_states + (size_t)i * TY_PIPES;
        for (int kind = 0; to->pipe_states && kind < TY_PIPES; kind++)
            to->pipe_states[kind].config = proxy->setup.pipe_configs[to->rank * TY_PIPES + kind];
    }
    return proxy->pipe_states != NULL;
}

static ty_status allocate(ty_proxy *proxy)
{
    proxy->mailboxes = ty_nic_memory_create(ty_proxy_bytes(proxy->map, proxy->setup.lanes));
    proxy->peers = calloc((size_t)proxy->map->ranks, sizeof *proxy->peers);
    if (proxy->peers)
        find_peers(proxy);
    if (!proxy->mailboxes || !proxy->peers || !make_lane_states(proxy) ||
        !make_pipe_states(proxy) || !ty_requests_reserve(proxy))
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    proxy->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (proxy->doorbell < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make an eventfd: %s", strerror(errno));
    return TY_OK;
}

/* Peers can write to the NIC buffer's lanes, to its receive buffers, to the rings of pipes and to
 * the mailboxes that come in, and can read nothing. */
static ty_status register_regions(ty_proxy *proxy)
{
    const ty_remote_map *remote = &proxy->map->remote;
    uint32_t gpu = proxy->setup.nic_buffer_on_gpu ? TY_REGION_ON_GPU : 0;
    uint64_t mailboxes = ty_mailboxes_bytes(proxy->map, proxy->setup.lanes);
    uint8_t *nic_buffer = proxy->setup.nic_buffer;
    const ty_region regions[TY_REGIONS] = {
        [TY_NIC_BUFFER] = {.at = nic_buffer,
                           .bytes = remote->send_ring,
                           .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_RECV_BUFFER] = {.at = nic_buffer + remote->recv_buffer,
                            .bytes = remote->nic_buffer_bytes - remote->recv_buffer,
                            .uses = TY_REGION_TARGET | gpu},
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
        [TY_DATA_RINGS] = {.at = proxy->setup.data_rings,
                           .bytes = proxy->setup.data_rings_bytes,
                           .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_LOOKUP_RINGS] = {.at = proxy->setup.lookup_rings,
                             .bytes = proxy->setup.lookup_rings_bytes,
                             .uses = TY_REGION_SOURCE | TY_REGION_TARGET},
    };
    memcpy(proxy->regions, regions, sizeof regions);
    for (int i = 0; i < TY_REGIONS; i++)
        if (regions[i].bytes)
            TY_TRY(proxy->transport->register_region(proxy->transport, &proxy->regions[i]));
    return TY_OK;
}

ty_status ty_proxy_create(const ty_proxy_setup *setup, ty_transport *transport,
                          ty_proxy_address *contact, ty_proxy **made)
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
    pthread_mutex_init(&proxy->progress_lock, NULL);
    pthread_cond_init(&proxy->handed_back, NULL);
    proxy->control->blocker = (uint32_t)setup->rank;
    TY_TRY(allocate(proxy));
    TY_TRY(register_regions(proxy));

    for (int32_t lane = 0; lane < setup->lanes; lane++) {
        proxy->rounds[lane] = setup->rounds_before + 1;
        proxy->header_round[lane] = proxy->control->finished[lane] = setup->rounds_before;
        for (int32_t rank = 0; rank < setup->map.ranks; rank++)
            *ty_done_at(proxy->map, ty_inbox_of(proxy, setup->rank, lane), rank) =
                setup->rounds_before;
    }
    *contact = (ty_proxy_address){transport->address,
                                  proxy->regions[TY_MAILBOXES_IN].key,
                                  proxy->regions[TY_NIC_BUFFER].key,
                                  proxy->regions[TY_RECV_BUFFER].key,
                                  proxy->regions[TY_DATA_RINGS].key,
                                  proxy->regions[TY_LOOKUP_RINGS].key,
                                  0};
    if (getrandom(&contact->secret, sizeof contact->secret, 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make a secret: %s", strerror(errno));
    return TY_OK;
}

ty_status ty_proxy_connect(ty_proxy *proxy, const ty_proxy_address *contacts, int32_t imm_bits)
{
    ty_address addresses[TY_MAX_RANKS];
    const ty_islands *islands = proxy->setup.islands;
    for (int32_t rank = 0; rank < proxy->map->ranks; rank++) /* an excluded rank's is unused */
        addresses[rank] = contacts[islands->of[rank] < 0 ? proxy->setup.rank : rank].address;
    TY_TRY(proxy->transport->add_peers(proxy->transport, addresses, proxy->map->ranks));

    proxy->secret_mask = UINT64_MAX >> (64 - imm_bits) & UINT64_MAX << TY_IMM_BITS;
    proxy->secret = contacts[islands->members[0]].secret & proxy->secret_mask;
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        to->mailboxes = contacts[to->rank].mailboxes;
        to->nic_buffer = contacts[to->rank].nic_buffer;
        to->recv_buffer = contacts[to->rank].recv_buffer;
        to->data_rings = contacts[to->rank].data_rings;
        to->lookup_rings = contacts[to->rank].lookup_rings;
        ty_send_signal(proxy, (ty_slot_ref){to, 0, 0}, TY_IMM_HELLO);
    }
    proxy->awaited = proxy->peers->rank;
    return TY_OK;
}

bool ty_proxy_has_registered(const ty_proxy *proxy, uint32_t storage)
{
    return ty_storage_region(proxy, storage) != NULL;
}

void ty_proxy_register(ty_proxy *proxy, const ty_registry_entry *entry)
{
    if (proxy->num_tables == TY_MAX_GPU_TABLES)
        return;
    ty_proxy_take_over(proxy);
    ty_table *table = &proxy->tables[proxy->num_tables];
    *table = (ty_table){
        entry->number,
        {.at = entry->at, .bytes = entry->bytes, .uses = TY_REGION_SOURCE | TY_REGION_ON_GPU}};
    if (proxy->transport->register_region(proxy->transport, &table->region) == TY_OK)
        proxy->num_tables++;
    ty_proxy_hand_back(proxy, true);
}

int ty_proxy_doorbell(const ty_proxy *proxy)
{
    return proxy->doorbell;
}

uint64_t ty_proxy_rows(const ty_proxy *proxy, int kind)
{
    return __atomic_load_n(&proxy->rows[kind], __ATOMIC_RELAXED);
}

void ty_proxy_destroy(ty_proxy *proxy)
{
    if (!proxy)
        return;
    ty_proxy_stop(proxy);
    proxy->transport->close(proxy->transport);
    if (proxy->doorbell >= 0)
        close(proxy->doorbell);
    ty_nic_memory_destroy(proxy->mailboxes, ty_proxy_bytes(proxy->map, proxy->setup.lanes));
    ty_requests_free(proxy);
    free(proxy->unfreed.at);
    free(proxy->flushing.at);
    free(proxy->counters);
    free(proxy->pipe_states);
    free(proxy->lane_states);
    free(proxy->peers);
    pthread_cond_destroy(&proxy->handed_back);
    pthread_mutex_destroy(&proxy->progress_lock);
    free(proxy);
}

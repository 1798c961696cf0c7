#include "group/connect.h"

#include <string.h>

#include "group/announce.h"
#include "group/health.h"
#include "group/pipes.h"
#include "group/share.h"
#include "net/transport/stripes.h"
#include "os/cores.h"

ty_transport_request ty_transport_request_of(const ty_group *group)
{
    const ty_group_options *options = &group->options;
    bool gpu = options->device == TY_DEVICE_CUDA;
    return (ty_transport_request){.provider = options->network_provider,
                                  .interface = options->network_interface,
                                  .loopback = group->ranks_on_host == group->bootstrap.gathered,
                                  .rank = options->rank,
                                  .ranks = options->ranks,
                                  .gpu = gpu ? options->device_index : -1,
                                  .bus = gpu ? group->device->bus : NULL,
                                  .local_rank = group->local_rank,
                                  .local_ranks = group->ranks_on_host};
}

/* libfabric calls CUDA as it opens a NIC for a GPU, and as it registers that GPU's memory. */
static void *enter_context(ty_group *group)
{
    return group->backend->enter ? group->backend->enter(group->device) : NULL;
}

static ty_status leave_context(ty_group *group, void *previous, ty_status status)
{
    if (group->backend->leave)
        group->backend->leave(group->device, previous);
    return status;
}

static ty_status open_nic(const ty_transport_request *request, uint64_t seed, ty_transport **nic)
{
    (void)seed;
    return ty_fabric_open(request, nic);
}

static ty_status open_transport(ty_group *group, ty_transport **transport)
{
    ty_transport_request request = ty_transport_request_of(group);
    uint64_t max_incoming = (uint64_t)ty_proxy_max_incoming(&group->ctx.map, group->options.lanes);
    request.max_incoming = (int32_t)TY_MIN(max_incoming + ty_pipes_max_incoming(group), INT32_MAX);
    const ty_hooks *hooks = &group->hooks;
    ty_open_fn open = hooks->open_transport ? hooks->open_transport : open_nic;
    void *previous = enter_context(group);
    ty_status status = ty_stripes_open(&request, open, hooks->transport_seed, transport);
    return leave_context(group, previous, status);
}

ty_status ty_compare_capabilities(ty_group *group, ty_status status, const ty_transport *transport,
                                  ty_capabilities *common)
{
    ty_capabilities mine = {0};
    if (status == TY_OK && transport) {
        mine = (ty_capabilities){.imm_bits = transport->imm_bits,
                                 .reaches_gpu = transport->reaches_gpu,
                                 .buffer_bytes = transport->buffer_bytes,
                                 .nics = transport->nics};
        memcpy(mine.provider, transport->provider, sizeof mine.provider);
    }
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, status, mine));
    int32_t first = group->hosts.members[0];
    const ty_capabilities *all = group->bootstrap.payloads;
    *common = all[first];
    for (int32_t rank = first + 1; rank < group->bootstrap.ranks; rank++) {
        if (group->excluded[rank])
            continue;
        if (strcmp(all[rank].provider, common->provider) != 0)
            return ty_fail(TY_MISMATCH, rank,
                           "rank %d would use the network provider %s, and rank %d %s; name one in "
                           "TOKENYARD_PROVIDER",
                           rank, all[rank].provider, first, common->provider);
        if (all[rank].buffer_bytes != common->buffer_bytes)
            return ty_fail(TY_MISMATCH, rank,
                           "libfabric's buffers have %d bytes on rank %d, and %d on rank %d; give "
                           "all ranks the same FI_OFI_RXM_BUFFER_SIZE",
                           all[rank].buffer_bytes, rank, common->buffer_bytes, first);
        common->imm_bits = TY_MIN(common->imm_bits, all[rank].imm_bits);
        common->nics = TY_MIN(common->nics, all[rank].nics);
        common->reaches_gpu &= all[rank].reaches_gpu;
    }
    return TY_OK;
}

/* Collective. The NIC buffer and the control block are shared only with this relay's readers. */
static ty_status share_regions(ty_group *group, ty_network *network, int32_t nic_buffer_memory)
{
    ty_rank_context *ctx = &group->ctx;
    const ty_remote_map *remote = &ctx->map.remote;
    ty_ranks readers = ty_relay_readers(&group->islands, ctx->rank);
    ty_share_request nic_buffer = {
        .name = "NIC buffer",
        .memory = nic_buffer_memory,
        .bytes = remote->nic_buffer_bytes,
        .reach = ty_nic_buffer_bytes(remote, remote->lanes, ctx->map.ranks - 1),
        .with = readers};
    ty_share_request control = {.name = "control block",
                                .memory = TY_MEMORY_HOST,
                                .bytes = remote->control_bytes,
                                .with = readers};
    TY_TRY(ty_share(group, TY_OK, &nic_buffer, &network->nic_buffers));
    TY_TRY(ty_share(group, TY_OK, &control, &network->control_blocks));
    TY_TRY(ty_pipes_share_remote(group, nic_buffer_memory));

    bool direct_inbox = group->backend->wake != NULL;
    for (const int32_t *rank = readers.at; rank < readers.at + readers.count; rank++) {
        uint8_t *host = network->control_blocks.pieces[*rank].host;
        network->host_control_blocks[*rank] = (ty_control_block *)host;
        network->inboxes[*rank] =
            direct_inbox ? group->windows.pieces[*rank].host : host + remote->inbox;
    }
    ctx->nic_buffers = network->nic_buffers.state;
    ctx->control_blocks = network->control_blocks.state;
    ctx->nic_buffer = network->nic_buffers.pieces[ctx->rank].address;
    ctx->control = (ty_control_block *)network->control_blocks.pieces[ctx->rank].address;
    ctx->inbox = direct_inbox ? ctx->window : (uint8_t *)ctx->control + remote->inbox;
    return TY_OK;
}

static ty_status upload_peers(ty_group *group, ty_network *network)
{
    ty_peer peers[TY_MAX_RANKS];
    uint64_t bytes = (uint64_t)group->bootstrap.ranks * sizeof *peers;
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        peers[rank] = ty_peer_of(&group->islands, group->ctx.rank, rank);
    if (!network->peers)
        TY_TRY(group->backend->allocate(group->device, bytes, &network->peers));
    group->ctx.peers = network->peers;
    return ty_group_copy(group, network->peers, peers, bytes);
}

static ty_proxy_setup setup_of(const ty_group *group, ty_network *network)
{
    const ty_rank_context *ctx = &group->ctx;
    const ty_mapping *nic_buffer = &network->nic_buffers.pieces[ctx->rank];
    return (ty_proxy_setup){.map = ctx->map,
                            .islands = &group->islands,
                            .rank = ctx->rank,
                            .lanes = group->options.lanes,
                            .rounds_before = group->epoch_state.round,
                            .timeout_ns = ctx->timeout_ns,
                            .held = group->ctx.seat_table ? group->held : NULL,
                            .nic_buffer = nic_buffer->host ? nic_buffer->host : nic_buffer->address,
                            .nic_buffer_on_gpu = !nic_buffer->host,
                            .inboxes = network->inboxes,
                            .control_blocks = network->host_control_blocks,
                            .wake = group->backend->wake,
                            .has_core = 2 * group->ranks_on_host <= ty_cores(),
                            .totals = &network->totals,
                            .pipes = group->pipes.for_proxy};
}

/* Follows the exchange of that NIC's addresses. An excluded rank's is unused. */
static ty_status connect_stripe(ty_group *group, ty_transport *transport, int32_t nic)
{
    ty_stripe_address *all = group->bootstrap.payloads;
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        if (group->excluded[rank])
            all[rank] = all[group->ctx.rank];
    return ty_stripe_connect(transport, nic, all, group->bootstrap.ranks);
}

/* Follows the exchange of the proxies' addresses. */
static ty_status start_proxy(ty_group *group, ty_network *network, int32_t imm_bits)
{
    TY_TRY(ty_proxy_connect(network->proxy, group->bootstrap.payloads, imm_bits));
    group->ctx.proxy_doorbell = ty_proxy_doorbell(network->proxy);
    TY_TRY(upload_peers(group, network));
    TY_TRY(ty_proxy_start(network->proxy, ty_health_should_restart, group));
    if (ty_cores() / group->ranks_on_host == 1 || group->hooks.drives)
        group->device->proxy = network->proxy;
    return TY_OK;
}

/* Collective. `on_gpu` says whether to try a NIC buffer in GPU memory. After a failure it says
 * whether to retry with one in host memory. */
static ty_status try_connecting(ty_group *group, bool *on_gpu)
{
    ty_network *network = &group->network;
    ty_transport *transport = NULL;
    ty_capabilities common = {0};
    ty_status status = open_transport(group, &transport);
    status = ty_compare_capabilities(group, status, transport, &common);
    if (status == TY_OK && group->epoch_state.nic_buffer_memory == TY_MEMORY_DEVICE &&
        !common.reaches_gpu)
        status = ty_fail(TY_UNAVAILABLE, -1,
                         "the group's NICs write to its GPUs' memory, but a new rank's cannot");
    if (status == TY_OK && *on_gpu && !common.reaches_gpu && transport && !transport->is_tcp &&
        !group->started)
        ty_announce_fallback(group,
                             "the network's rows pass through host memory, since %s cannot "
                             "reach every rank's GPU; see tokenyard doctor",
                             transport->provider);
    *on_gpu &= status == TY_OK && common.reaches_gpu;
    if (status == TY_OK)
        status = share_regions(group, network, *on_gpu ? TY_MEMORY_REACHABLE : TY_MEMORY_HOST);
    if (status != TY_OK || !transport) {
        if (transport)
            transport->close(transport);
        return status;
    }

    transport = ty_stripes_keep(transport, common.nics);
    ty_group_info *info = &group->info;
    info->route = group->islands.route;
    info->network_memory = *on_gpu ? TY_MEMORY_DEVICE : TY_MEMORY_HOST;
    memcpy(info->network_provider, transport->provider, sizeof info->network_provider);
    memcpy(info->network_interface, transport->nic, sizeof info->network_interface);
    group->device->zero_copy = transport->anywhere != NULL;
    ty_proxy_setup setup = setup_of(group, network);
    ty_proxy_address address = {0};
    void *previous = enter_context(group);
    status = ty_proxy_create(&setup, transport, &address, &network->proxy);
    status = leave_context(group, previous, status);
    for (int32_t nic = 0; common.nics > 1 && nic < common.nics; nic++) {
        ty_stripe_address own = {0};
        if (status == TY_OK)
            own = ty_stripe_address_of(transport, nic);
        TY_TRY(TY_ALL_GATHER(&group->bootstrap, status, own));
        status = connect_stripe(group, transport, nic);
    }
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, status, address));
    *on_gpu = false; /* whatever fails from here on would fail with any NIC buffer */
    if (!group->started && transport->fallback[0])
        ty_announce_fallback(group, "%s", transport->fallback);
    return ty_bootstrap_barrier(&group->bootstrap, start_proxy(group, network, common.imm_bits));
}

/* All ranks get the same status from an attempt, so all retry together. A recovery cannot change
 * the kind of memory, because graphs hold the NIC buffer's address. */
ty_status ty_connect(ty_group *group)
{
    bool on_gpu = group->info.window_memory == TY_MEMORY_DEVICE &&
                  group->epoch_state.nic_buffer_memory != TY_MEMORY_HOST;
    ty_status status = try_connecting(group, &on_gpu);
    if (status != TY_OK && on_gpu && !group->bootstrap.broken && !ty_is_founded(group)) {
        ty_announce_fallback(group, "the network's rows pass through host memory: %s",
                             ty_error_message());
        ty_network_free(group);
        on_gpu = false;
        status = try_connecting(group, &on_gpu);
    }
    if (status == TY_OK)
        group->epoch_state.nic_buffer_memory = group->info.network_memory;
    return status;
}

void ty_network_register(ty_group *group, ty_registry_entry *entry)
{
    void *previous = enter_context(group);
    ty_proxy_register(group->network.proxy, entry);
    (void)leave_context(group, previous, TY_OK);
}

void ty_network_fail(ty_group *group, uint64_t notice)
{
    if (group->network.proxy) /* pairs with the proxy's unannounced_failure */
        __atomic_store_n(&group->network.host_control_blocks[group->ctx.rank]->notice, notice,
                         __ATOMIC_RELEASE);
}

void ty_disconnect(ty_group *group)
{
    if (!group->network.proxy)
        return;
    ty_proxy_destroy(group->network.proxy);
    group->device->proxy = group->network.proxy = NULL;
    ty_buffer *buffer;
    LIST_FOREACH(buffer, &group->buffers, list)
        buffer->entry.nic_reads = false;
}

void ty_network_free(ty_group *group)
{
    ty_network *network = &group->network;
    ty_disconnect(group);
    if (network->peers)
        group->backend->release(group->device, network->peers);
    ty_unshare(group, &network->control_blocks);
    ty_unshare(group, &network->nic_buffers);
    *network = (ty_network){0};
}

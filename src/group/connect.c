/* Joins a group's islands: gives each rank a dock, a desk and a courier. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "group/group.h"
#include "os/cores.h"

typedef struct ty_network {
    ty_shared docks, desks;
    void *peers; /* on the device */
    ty_courier *courier;
    uint64_t rows[TY_KINDS]; /* that earlier ones sent */
    /* For the courier: the host's addresses. */
    uint8_t *inboxes[TY_MAX_RANKS];
    ty_desk *host_desks[TY_MAX_RANKS];
} ty_network;

/* What a rank's transport can do. */
typedef struct ability {
    int32_t stamp_bits, reaches_gpu;
    char provider[32];
} ability;

static_assert(sizeof(ty_greeting) <= TY_NOTE_WORDS * sizeof(int32_t), "it travels as a note");

ty_transport_request ty_transport_request_of(const ty_group *group)
{
    const ty_group_options *options = &group->options;
    bool gpu = options->device == TY_DEVICE_CUDA;
    return (ty_transport_request){.provider = options->network_provider,
                                  .interface = options->network_interface,
                                  .loopback = group->ranks_on_host == group->team.heard,
                                  .rank = options->rank,
                                  .gpu = gpu ? options->device_index : -1,
                                  .bus = gpu ? group->device->bus : NULL,
                                  .turn = group->turn};
}

static ty_status open_transport(ty_group *group, ty_transport **transport)
{
    ty_transport_request request = ty_transport_request_of(group);
    uint64_t landings = (uint64_t)ty_courier_landings(&group->site.map, group->options.lanes);
    request.landings = (int32_t)TY_MIN(landings + ty_pipes_landings(group), INT32_MAX);
    TY_TRY(ty_fabric_open(&request, transport));
    if (!group->hooks.shuffle)
        return TY_OK;
    return ty_shuffle_wrap(&request, group->hooks.shuffle, group->hooks.shuffle_as_gpu, transport);
}

/* Collective. Leaves what all ranks can do in `common`. */
static ty_status compare_abilities(ty_group *group, ty_status status, const ty_transport *transport,
                                   ability *common)
{
    ability mine = {0};
    if (status == TY_OK && transport) {
        mine =
            (ability){.stamp_bits = transport->stamp_bits, .reaches_gpu = transport->reaches_gpu};
        memcpy(mine.provider, transport->provider, sizeof mine.provider);
    }
    TY_TRY(ty_team_meet(&group->team, status, &mine, sizeof mine));
    int32_t first = group->islands.members[0];
    ty_team_read_note(&group->team, first, common, sizeof *common);
    for (int32_t rank = first + 1; rank < group->team.ranks; rank++) {
        if (group->excluded[rank])
            continue;
        ability its;
        ty_team_read_note(&group->team, rank, &its, sizeof its);
        if (strcmp(its.provider, common->provider) != 0)
            return ty_fail(TY_MISMATCH, rank,
                           "rank %d would use the network provider %s, and rank %d %s; name one in "
                           "TOKENYARD_PROVIDER",
                           rank, its.provider, first, common->provider);
        common->stamp_bits = TY_MIN(common->stamp_bits, its.stamp_bits);
        common->reaches_gpu &= its.reaches_gpu;
    }
    return TY_OK;
}

/* Collective. Only a relay's dock and desk are of use to its neighbours. */
static ty_status share_regions(ty_group *group, ty_network *network, int32_t dock_memory)
{
    ty_site *site = &group->site;
    const ty_far_map *far = &site->map.far;
    ty_ranks behind = ty_behind(&group->islands, site->rank);
    ty_share_request dock = {.name = "dock",
                             .memory = dock_memory,
                             .bytes = far->dock_bytes,
                             .reach = ty_dock_reach(&site->map, group->options.lanes),
                             .with = behind};
    ty_share_request desk = {
        .name = "desk", .memory = TY_MEMORY_HOST, .bytes = far->desk_bytes, .with = behind};
    TY_TRY(ty_share(group, TY_OK, &dock, &network->docks));
    TY_TRY(ty_share(group, TY_OK, &desk, &network->desks));
    TY_TRY(ty_pipes_share_far(group, dock_memory));

    bool direct_inbox = group->backend->wake != NULL;
    for (const int32_t *rank = behind.at; rank < behind.at + behind.count; rank++) {
        uint8_t *host = network->desks.pieces[*rank].host;
        network->host_desks[*rank] = (ty_desk *)host;
        network->inboxes[*rank] =
            direct_inbox ? group->windows.pieces[*rank].host : host + far->inbox;
    }
    site->docks = network->docks.state;
    site->desks = network->desks.state;
    site->dock = network->docks.pieces[site->rank].address;
    site->desk = (ty_desk *)network->desks.pieces[site->rank].address;
    site->inbox = direct_inbox ? site->window : (uint8_t *)site->desk + far->inbox;
    return TY_OK;
}

static ty_status upload_peers(ty_group *group, ty_network *network)
{
    ty_peer peers[TY_MAX_RANKS];
    uint64_t bytes = (uint64_t)group->team.ranks * sizeof *peers;
    for (int32_t rank = 0; rank < group->team.ranks; rank++)
        peers[rank] = ty_peer_of(&group->islands, group->site.rank, rank);
    if (!network->peers)
        TY_TRY(group->backend->allocate(group->device, bytes, &network->peers));
    group->site.peers = network->peers;
    return group->backend->copy(group->device, network->peers, peers, bytes);
}

static ty_courier_setup setup_of(const ty_group *group, const ty_network *network)
{
    const ty_site *site = &group->site;
    const ty_mapping *dock = &network->docks.pieces[site->rank];
    return (ty_courier_setup){.map = site->map,
                              .islands = &group->islands,
                              .rank = site->rank,
                              .lanes = group->options.lanes,
                              .rounds_before = group->past.round,
                              .timeout_ns = site->timeout_ns,
                              .held = group->site.seating ? group->held : NULL,
                              .dock = dock->host ? dock->host : dock->address,
                              .dock_on_gpu = !dock->host,
                              .inboxes = network->inboxes,
                              .desks = network->host_desks,
                              .wake = group->backend->wake,
                              .has_core = 2 * group->ranks_on_host <= ty_cores()};
}

/* After the meeting to which all brought their greetings. */
static ty_status start_courier(ty_group *group, ty_network *network, int32_t stamp_bits)
{
    ty_greeting *greetings = calloc((size_t)group->team.ranks, sizeof *greetings);
    if (!greetings)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the ranks' addresses");
    for (int32_t rank = 0; rank < group->team.ranks; rank++)
        ty_team_read_note(&group->team, rank, &greetings[rank], sizeof *greetings);
    ty_status status = ty_courier_introduce(network->courier, greetings, stamp_bits);
    free(greetings);
    TY_TRY(status);
    group->site.bell = ty_courier_bell(network->courier);
    TY_TRY(upload_peers(group, network));
    TY_TRY(ty_courier_start(network->courier, ty_recovery_gives_up, group));
    if (ty_cores() / group->ranks_on_host == 1 || group->hooks.drives)
        group->device->courier = network->courier;
    return TY_OK;
}

/* Collective. `on_gpu` says where the dock may lie, and on return whether that was tried. */
static ty_status try_connecting(ty_group *group, bool *on_gpu)
{
    if (!group->network)
        group->network = calloc(1, sizeof *group->network);
    ty_network *network = group->network;
    ty_transport *transport = NULL;
    ability common = {0};
    ty_status status = network ? open_transport(group, &transport)
                               : ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    status = compare_abilities(group, status, transport, &common);
    if (status == TY_OK && group->past.dock_memory == TY_MEMORY_DEVICE && !common.reaches_gpu)
        status = ty_fail(TY_UNAVAILABLE, -1,
                         "the group's NICs write to its GPUs' memory, but a new rank's cannot");
    *on_gpu &= status == TY_OK && common.reaches_gpu;
    if (status == TY_OK && network)
        status = share_regions(group, network, *on_gpu ? TY_MEMORY_REACHABLE : TY_MEMORY_HOST);
    if (status != TY_OK || !network || !transport) {
        if (transport)
            transport->close(transport);
        return status;
    }

    ty_group_info *info = &group->info;
    info->route = group->islands.route;
    info->network_memory = *on_gpu ? TY_MEMORY_DEVICE : TY_MEMORY_HOST;
    memcpy(info->network_provider, transport->provider, sizeof info->network_provider);
    memcpy(info->network_interface, transport->nic, sizeof info->network_interface);
    group->device->may_lend = transport->anywhere != NULL;
    ty_courier_setup setup = setup_of(group, network);
    ty_pipes_brief_courier(group, &setup);
    ty_greeting greeting = {0};
    status = ty_courier_create(&setup, transport, &greeting, &network->courier);
    TY_TRY(ty_team_meet(&group->team, status, &greeting, sizeof greeting));
    *on_gpu = false; /* whatever fails from here on would fail with any dock */
    return ty_team_meet(&group->team, start_courier(group, network, common.stamp_bits), NULL, 0);
}

/* All ranks get the same status from an attempt, so all make the same next one. Graphs hold the
 * dock's address, so a recovery has no choice. */
ty_status ty_connect(ty_group *group)
{
    bool on_gpu =
        group->info.window_memory == TY_MEMORY_DEVICE && group->past.dock_memory != TY_MEMORY_HOST;
    ty_status status = try_connecting(group, &on_gpu);
    if (status != TY_OK && on_gpu && !group->team.broken && !group->past.epoch) {
        ty_network_free(group);
        on_gpu = false;
        status = try_connecting(group, &on_gpu);
    }
    if (status == TY_OK)
        group->past.dock_memory = group->info.network_memory;
    return status;
}

ty_courier *ty_courier_of(const ty_group *group)
{
    return group->network ? group->network->courier : NULL;
}

uint64_t ty_network_rows(const ty_group *group, int kind)
{
    const ty_network *network = group->network;
    if (!network)
        return 0;
    return network->rows[kind] + (network->courier ? ty_courier_rows(network->courier, kind) : 0);
}

void ty_disconnect(ty_group *group)
{
    ty_network *network = group->network;
    if (!network)
        return;
    for (int kind = 0; kind < TY_KINDS; kind++)
        network->rows[kind] = ty_network_rows(group, kind);
    ty_courier_destroy(network->courier);
    group->device->courier = network->courier = NULL;
}

void ty_network_free(ty_group *group)
{
    ty_network *network = group->network;
    if (!network)
        return;
    ty_disconnect(group);
    if (network->peers)
        group->backend->release(group->device, network->peers);
    ty_unshare(group, &network->desks);
    ty_unshare(group, &network->docks);
    free(network);
    group->network = NULL;
}

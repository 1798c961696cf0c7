/* Making a courier, and taking it apart. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include "net/proxy/state.h"
#include "os/error.h"
#include "os/nic_memory.h"

/* In the worst case every row is a write, or several small ones. Each chunk adds a body, a head and
 * a `freed`, and each round a batch's two and a `done`. */
int32_t ty_courier_landings(const ty_window_map *map, int32_t lanes)
{
    uint64_t contacts = 2 * (uint64_t)map->far.links, tokens = (uint64_t)map->max_tokens;
    if (map->far.route == TY_ROUTE_RELAYED)
        contacts += (uint64_t)map->ranks / (uint64_t)map->far.fan;
    uint64_t rows = tokens * (uint64_t)TY_MAX(map->far.links, map->top_k);
    uint64_t bytes = map->far.dock_lane_bytes + (uint64_t)map->far.links * map->far.link_bytes +
                     ty_folders_bytes(map, 1);
    uint64_t letters = contacts * 3 * (TY_MIN(tokens, TY_RING_SLOTS) + 1);
    uint64_t total = (uint64_t)lanes * (rows + bytes / TY_SMALL_WRITE_BYTES + letters);
    return (int32_t)TY_MIN(total + contacts * (1 + 2 * TY_FAREWELLS), INT32_MAX);
}

uint64_t ty_courier_bytes(const ty_window_map *map, int32_t lanes)
{
    return 2 * ty_folders_bytes(map, lanes);
}

static bool has_pipes_with(const ty_courier *courier, int32_t rank)
{
    bool any = false;
    for (int kind = 0; courier->setup.hauls && kind < TY_PIPES; kind++)
        any |= courier->setup.hauls[rank * TY_PIPES + kind].in.slots != 0;
    return any;
}

static void find_contacts(ty_courier *courier)
{
    const ty_islands *islands = courier->setup.islands;
    int32_t me = courier->setup.rank;
    /* Starting after this rank, so that the ranks do not all write to the same one first. */
    for (int32_t turn = 1; turn < islands->ranks; turn++) {
        int32_t rank = (me + turn) % islands->ranks;
        if (!ty_is_across(islands, me, rank))
            continue;
        ty_far_rank contact = {.rank = rank,
                               .serves = ty_relay_of(islands, me, rank) == rank,
                               .served = ty_relay_of(islands, rank, me) == me};
        contact.link = contact.serves ? ty_link_of(islands, me, rank) : 0;
        if (contact.serves || contact.served || has_pipes_with(courier, rank)) {
            courier->by_rank[rank] = &courier->contacts[courier->num_contacts++];
            *courier->by_rank[rank] = contact;
        }
    }
    for (int32_t rank = 0; rank < islands->ranks; rank++)
        if (ty_is_across(islands, me, rank))
            courier->relay_for[rank] = courier->by_rank[ty_relay_of(islands, me, rank)];
}

static bool make_tracks(ty_courier *courier)
{
    size_t lanes = (size_t)courier->setup.lanes, tracks = (size_t)courier->num_contacts * lanes;
    if (!tracks) /* all other islands have been excluded */
        return true;
    size_t counters = (size_t)courier->behind.count * (size_t)(courier->map->local_experts + 1);
    size_t cells = tracks * (TY_BATCH_SLOT + 1);
    size_t runs = courier->setup.hauls ? (size_t)courier->num_contacts * TY_PIPES * TY_RUNS : 0;
    // NOLINTBEGIN(clang-analyzer-optin.portability.UnixAPI): a relay is behind itself
    courier->tracks = calloc(tracks, sizeof *courier->tracks);
    courier->counters = calloc(2 * tracks * counters, sizeof *courier->counters);
    courier->flushing.at = calloc(cells + runs, sizeof(ty_spot));
    courier->watched.at = calloc(cells, sizeof(ty_spot));
    // NOLINTEND(clang-analyzer-optin.portability.UnixAPI)
    if (!courier->tracks || !courier->counters || !courier->flushing.at || !courier->watched.at)
        return false;
    for (size_t i = 0; i < tracks; i++) {
        ty_track *track = &courier->tracks[i];
        track->announced = track->done = courier->setup.rounds_before;
        track->promised = courier->counters + 2 * i * counters;
        track->seen = track->promised + counters;
        if (i % lanes == 0)
            courier->contacts[i / lanes].tracks = track;
    }
    return true;
}

static bool make_conduits(ty_courier *courier)
{
    if (!courier->setup.hauls || !courier->num_contacts)
        return true;
    courier->conduits = calloc((size_t)courier->num_contacts * TY_PIPES, sizeof(ty_conduit));
    for (int32_t i = 0; courier->conduits && i < courier->num_contacts; i++) {
        ty_far_rank *to = &courier->contacts[i];
        if (has_pipes_with(courier, to->rank))
            to->conduits = courier->conduits + (size_t)i * TY_PIPES;
        for (int kind = 0; to->conduits && kind < TY_PIPES; kind++)
            to->conduits[kind].haul = courier->setup.hauls[to->rank * TY_PIPES + kind];
    }
    return courier->conduits != NULL;
}

static ty_status allocate(ty_courier *courier)
{
    courier->folders = ty_nic_memory_create(ty_courier_bytes(courier->map, courier->setup.lanes));
    courier->contacts = calloc((size_t)courier->map->ranks, sizeof *courier->contacts);
    if (courier->contacts)
        find_contacts(courier);
    if (!courier->folders || !courier->contacts || !make_tracks(courier) ||
        !make_conduits(courier) || !ty_parcels_stock(courier))
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    courier->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (courier->bell < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make an eventfd: %s", strerror(errno));
    return TY_OK;
}

/* Peers can write to the dock's lanes, to its landings, to the rings of pipes and to the folders
 * that come in, and can read nothing. */
static ty_status enrol(ty_courier *courier)
{
    const ty_far_map *far = &courier->map->far;
    uint32_t gpu = courier->setup.dock_on_gpu ? TY_REGION_ON_GPU : 0;
    uint64_t folders = ty_folders_bytes(courier->map, courier->setup.lanes);
    uint8_t *dock = courier->setup.dock;
    const ty_region regions[TY_REGIONS] = {
        [TY_DOCK] = {.at = dock,
                     .bytes = far->tray,
                     .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_LANDING] = {.at = dock + far->landing,
                        .bytes = far->dock_bytes - far->landing,
                        .uses = TY_REGION_TARGET | gpu},
        [TY_TRAY] = {.at = dock + far->tray,
                     .bytes = far->probe - far->tray,
                     .uses = TY_REGION_SOURCE | gpu},
        [TY_FOLDERS_IN] = {.at = courier->folders, .bytes = folders, .uses = TY_REGION_TARGET},
        [TY_FOLDERS_OUT] = {.at = courier->folders + folders,
                            .bytes = folders,
                            .uses = TY_REGION_SOURCE},
        [TY_PROBE] = {.at = dock + far->probe,
                      .bytes = gpu ? TY_LINE : 0,
                      .uses = TY_REGION_PROBE | gpu},
        [TY_CARGO] = {.at = courier->setup.cargo,
                      .bytes = courier->setup.cargo_bytes,
                      .uses = TY_REGION_SOURCE | TY_REGION_TARGET | gpu},
        [TY_ERRANDS] = {.at = courier->setup.errands,
                        .bytes = courier->setup.errands_bytes,
                        .uses = TY_REGION_SOURCE | TY_REGION_TARGET},
    };
    memcpy(courier->regions, regions, sizeof regions);
    for (int i = 0; i < TY_REGIONS; i++)
        if (regions[i].bytes)
            TY_TRY(courier->transport->enrol(courier->transport, &courier->regions[i]));
    return TY_OK;
}

ty_status ty_courier_create(const ty_courier_setup *setup, ty_transport *transport,
                            ty_greeting *greeting, ty_courier **made)
{
    ty_courier *courier = *made = calloc(1, sizeof *courier);
    if (!courier) {
        transport->close(transport);
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the network");
    }
    courier->setup = *setup;
    courier->map = &courier->setup.map;
    courier->desk = setup->desks[setup->rank];
    courier->behind = ty_behind(setup->islands, setup->rank);
    courier->transport = transport;
    courier->bell = -1;
    pthread_mutex_init(&courier->reins, NULL);
    pthread_cond_init(&courier->handed_back, NULL);
    courier->desk->blocker = (uint32_t)setup->rank;
    TY_TRY(allocate(courier));
    TY_TRY(enrol(courier));

    for (int32_t lane = 0; lane < setup->lanes; lane++) {
        courier->rounds[lane] = setup->rounds_before + 1;
        courier->announced[lane] = courier->desk->finished[lane] = setup->rounds_before;
        for (int32_t rank = 0; rank < setup->map.ranks; rank++)
            *ty_done_at(courier->map, ty_inbox_of(courier, setup->rank, lane), rank) =
                setup->rounds_before;
    }
    *greeting = (ty_greeting){transport->address,
                              courier->regions[TY_FOLDERS_IN].key,
                              courier->regions[TY_DOCK].key,
                              courier->regions[TY_LANDING].key,
                              courier->regions[TY_CARGO].key,
                              courier->regions[TY_ERRANDS].key,
                              0};
    if (getrandom(&greeting->secret, sizeof greeting->secret, 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot make a secret: %s", strerror(errno));
    return TY_OK;
}

ty_status ty_courier_introduce(ty_courier *courier, const ty_greeting *greetings,
                               int32_t stamp_bits)
{
    ty_address addresses[TY_MAX_RANKS];
    const ty_islands *islands = courier->setup.islands;
    for (int32_t rank = 0; rank < courier->map->ranks; rank++) /* an excluded rank's is not used */
        addresses[rank] = greetings[islands->of[rank] < 0 ? courier->setup.rank : rank].address;
    TY_TRY(courier->transport->introduce(courier->transport, addresses, courier->map->ranks));

    courier->secret_mask = UINT64_MAX >> (64 - stamp_bits) & UINT64_MAX << TY_STAMP_BITS;
    courier->secret = greetings[islands->members[0]].secret & courier->secret_mask;
    for (ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts;
         to++) {
        to->folders = greetings[to->rank].folders;
        to->dock = greetings[to->rank].dock;
        to->landing = greetings[to->rank].landing;
        to->cargo = greetings[to->rank].cargo;
        to->errands = greetings[to->rank].errands;
        ty_send_signal(courier, (ty_spot){to, 0, 0}, TY_STAMP_HELLO);
    }
    courier->awaited = courier->contacts->rank;
    return TY_OK;
}

int ty_courier_bell(const ty_courier *courier)
{
    return courier->bell;
}

uint64_t ty_courier_rows(const ty_courier *courier, int kind)
{
    return __atomic_load_n(&courier->rows[kind], __ATOMIC_RELAXED);
}

void ty_courier_destroy(ty_courier *courier)
{
    if (!courier)
        return;
    ty_courier_stop(courier);
    courier->transport->close(courier->transport);
    if (courier->bell >= 0)
        close(courier->bell);
    ty_nic_memory_destroy(courier->folders, ty_courier_bytes(courier->map, courier->setup.lanes));
    ty_parcels_free(courier);
    free(courier->watched.at);
    free(courier->flushing.at);
    free(courier->counters);
    free(courier->conduits);
    free(courier->tracks);
    free(courier->contacts);
    pthread_cond_destroy(&courier->handed_back);
    pthread_mutex_destroy(&courier->reins);
    free(courier);
}

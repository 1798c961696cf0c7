#include "monitor/partners.h"

/* Each may hold a socket, or a place in the transport's queue, and never answer. */
#define MOST_SOUGHT 64
#define MOST_WITNESSES 3

static bool chooses(const ty_islands *hosts, int32_t from, int32_t to)
{
    int32_t distance = (hosts->of[to] - hosts->of[from] + hosts->count) % hosts->count;
    if (__builtin_popcount((unsigned)distance) != 1)
        return false;
    return hosts->position[to] == hosts->position[from] % ty_neighbours(hosts, to).count;
}

static bool are_partners(const ty_islands *hosts, int32_t a, int32_t b)
{
    return hosts->of[a] >= 0 && hosts->of[b] >= 0 && (chooses(hosts, a, b) || chooses(hosts, b, a));
}

int32_t ty_choose_partners(ty_monitor *monitor, const ty_member_set *members)
{
    uint64_t labels[TY_MAX_RANKS];
    uint8_t excluded[TY_MAX_RANKS];
    for (int32_t rank = 0; rank < monitor->ranks; rank++) {
        labels[rank] = (uint64_t)monitor->hosts.of[rank];
        excluded[rank] = !ty_is_member(members, rank);
    }
    ty_islands hosts;
    ty_islands_build(&hosts, &(ty_group_options){.ranks = monitor->ranks}, labels, excluded);
    int32_t count = 0;
    for (ty_gossip_peer *peer = monitor->peers; peer < ty_end_of_peers(monitor); peer++) {
        bool is_chosen = are_partners(&hosts, monitor->rank, peer->rank);
        peer->is_partner |= is_chosen;
        count += is_chosen;
    }
    return count;
}

void ty_replace_partners(ty_monitor *monitor, const ty_member_set *members)
{
    for (ty_gossip_peer *peer = monitor->peers; peer < ty_end_of_peers(monitor); peer++)
        peer->is_partner = false;
    ty_choose_partners(monitor, members);
}

void ty_add_partner(ty_monitor *monitor, int32_t rank)
{
    ty_gossip_peer *peer = ty_gossip_peer_of(monitor, rank);
    if (peer)
        peer->is_partner = true;
}

void ty_seek_witnesses(ty_monitor *monitor, bool wanted)
{
    const ty_islands *hosts = &monitor->hosts;
    int32_t next = hosts->firsts[hosts->of[monitor->rank] + 1] % hosts->firsts[hosts->count];
    ty_ranks host = ty_neighbours(hosts, hosts->members[next]);
    for (int32_t step = 1; step <= MOST_WITNESSES; step++) {
        int32_t rank = host.at[(hosts->position[monitor->rank] + step) % host.count];
        ty_gossip_peer *peer = ty_gossip_peer_of(monitor, rank);
        if (peer)
            peer->is_witness = wanted;
    }
}

void ty_seek_partners(ty_monitor *monitor)
{
    const ty_islands *hosts = &monitor->hosts;
    const ty_observations *evidence = &monitor->evidence;
    if (!monitor->alarmed || monitor->evicted)
        return;
    int32_t next = hosts->firsts[hosts->of[monitor->rank] + 1], all = hosts->firsts[hosts->count];
    for (int32_t i = 0, sought = 0; i < monitor->num_peers && sought < MOST_SOUGHT; i++) {
        int32_t rank = hosts->members[(next + i) % all];
        if (!ty_is_member(&monitor->members, rank) ||
            ty_has_flags(evidence, rank, TY_HEARTBEAT_CLOSED | TY_HEARTBEAT_EXITED))
            continue;
        if (evidence->known[rank].quiet_ms <= evidence->stale_ms / 4)
            return;
        ty_add_partner(monitor, rank);
        sought++;
    }
}

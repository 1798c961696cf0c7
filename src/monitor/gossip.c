#include "monitor/gossip.h"

#include <stdlib.h>

#include "monitor/merge.h"
#include "monitor/partners.h"
#include "os/clock.h"
#include "os/error.h"
#include "os/nic_memory.h"

#define BYTES_PER_MS 1000         /* that a rank sends while some rank is stalled */
#define URGENT_BYTES_PER_MS 20000 /* and at most, while it has changes to spread */
#define MIN_PERIOD_MS 50
#define DISCONNECT_MS 300
#define LONGEST_ECHO_MS 20000 /* well within the default timeout */
/* Immediate data holds its sender's rank, then two flags, then the secret. */
#define RANK_BITS 10
#define RANK_MASK ((1U << RANK_BITS) - 1)
#define WITH_PAYLOADS (1U << RANK_BITS)
#define ASKS (1U << (RANK_BITS + 1)) /* the sender wants tables in return */
#define SECRET_MASK (UINT32_MAX << (RANK_BITS + 2))
#define EVENTS_PER_POLL 64

static uint64_t slot_offset(const ty_monitor *monitor, int32_t sender)
{
    return (uint64_t)(sender % TY_GOSSIP_SLOTS) * monitor->source.bytes;
}

ty_status ty_gossip_open(ty_monitor *monitor, ty_monitor_address *contact)
{
    ty_transport *transport = monitor->transport;
    uint64_t bytes = ty_gossip_table_bytes(monitor->ranks, true);
    size_t count = (size_t)TY_MIN(monitor->ranks, TY_GOSSIP_SLOTS);
    monitor->peers = calloc((size_t)monitor->ranks, sizeof *monitor->peers);
    monitor->recv_buffer = (ty_region){.at = ty_nic_memory_create(count * bytes),
                                       .bytes = count * bytes,
                                       .uses = TY_REGION_TARGET};
    monitor->source =
        (ty_region){.at = (uint8_t *)monitor->table, .bytes = bytes, .uses = TY_REGION_SOURCE};
    if (!monitor->peers || !monitor->recv_buffer.at)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the heartbeats of other hosts");
    for (int32_t rank = 0; rank < monitor->ranks; rank++)
        if (ty_crosses_network(&monitor->hosts, monitor->rank, rank))
            monitor->peers[monitor->num_peers++].rank = rank;
    monitor->num_partners = ty_choose_partners(monitor, &monitor->members);
    TY_TRY(transport->register_region(transport, &monitor->recv_buffer));
    TY_TRY(transport->register_region(transport, &monitor->source));
    contact->address = transport->address;
    contact->recv_buffer = monitor->recv_buffer.key;
    return TY_OK;
}

/* The transport knows the peers by their index in `peers`. It connects at the first write. */
ty_status ty_gossip_connect(ty_monitor *monitor, const ty_monitor_address *contacts)
{
    ty_address addresses[TY_MAX_RANKS];
    for (ty_gossip_peer *to = monitor->peers; to < ty_end_of_peers(monitor); to++) {
        addresses[to - monitor->peers] = contacts[to->rank].address;
        to->recv_buffer = contacts[to->rank].recv_buffer;
        to->echoed_ns = monitor->page->tick_ns; /* its contact has only just come */
    }
    monitor->secret = contacts[monitor->hosts.members[0]].secret & SECRET_MASK;
    return monitor->transport->add_peers(monitor->transport, addresses, monitor->num_peers);
}

void ty_gossip_close(ty_monitor *monitor)
{
    if (monitor->transport)
        monitor->transport->close(monitor->transport);
    ty_nic_memory_destroy(monitor->recv_buffer.at, monitor->recv_buffer.bytes);
    free(monitor->peers);
}

ty_time ty_gossip_period(const ty_monitor *monitor)
{
    uint64_t bytes = (uint64_t)monitor->num_partners * ty_gossip_table_bytes(monitor->ranks, false);
    return TY_MAX(MIN_PERIOD_MS, bytes / BYTES_PER_MS);
}

static bool is_asked(const ty_monitor *monitor, const ty_gossip_peer *peer)
{
    return peer->is_partner || peer->is_witness ||
           (monitor->hurried && !ty_is_member(&monitor->members, peer->rank));
}

/* An evicted partner is told so, but gets no new connection. */
static bool is_served(const ty_monitor *monitor, const ty_gossip_peer *peer)
{
    ty_time lease = 2 * ty_gossip_period(monitor) * TY_IDLE_PERIODS;
    return (is_asked(monitor, peer) &&
            (peer->reached || ty_is_member(&monitor->members, peer->rank))) ||
           (peer->asked && monitor->now - peer->asked < lease);
}

static void take_event(ty_monitor *monitor, const ty_event *event)
{
    if (event->kind != TY_EVENT_LANDED) {
        ty_gossip_peer *to = &monitor->peers[event->write->peer];
        to->posted = false;
        to->reached |= event->kind == TY_EVENT_SENT;
        to->refused = ty_since(monitor, to->refused, event->kind != TY_EVENT_SENT);
        return;
    }
    ty_gossip_peer *from = ty_gossip_peer_of(monitor, (int32_t)(event->imm & RANK_MASK));
    if (!from || (event->imm & SECRET_MASK) != monitor->secret)
        return;
    from->landed = true;
    from->has_payloads |= (event->imm & WITH_PAYLOADS) != 0;
    from->heard = monitor->now;
    from->asked = event->imm & ASKS ? monitor->now : from->asked;
    from->refused = 0;
}

/* Only members count, since no other rank's report of an exit is believed. */
static bool is_host_quiet(const ty_monitor *monitor, int32_t rank)
{
    ty_ranks host = ty_neighbours(&monitor->hosts, rank);
    for (const int32_t *other = host.at; other < host.at + host.count; other++)
        if (ty_is_member(&monitor->members, *other) &&
            monitor->now - monitor->last_seen[*other] < DISCONNECT_MS &&
            !(ty_heartbeat_in(monitor->table, *other)->flags & TY_HEARTBEAT_EXITED))
            return false;
    return true;
}

/* A peer that has gone on without this rank closes its connections too, when it admits others. That
 * takes time in which the two are out of touch. Tables that were queued meanwhile prove nothing, so
 * this goes by the last of its own heartbeats that came back, and by the real clock. */
static bool was_in_touch(const ty_monitor *monitor, const ty_gossip_peer *with)
{
    ty_time limit = TY_MIN(4 * ty_gossip_period(monitor) * TY_IDLE_PERIODS, LONGEST_ECHO_MS);
    return with->echoed_ns > monitor->woke_ns &&
           with->echoed_ns + limit * TY_MILLISECOND > monitor->page->tick_ns;
}

/* Detects that all ranks of a host have exited, so that none is left to report it. The kernel there
 * then resets their TCP connections, whereas one over a dead link accepts writes for minutes. */
static bool has_disconnected(const ty_monitor *monitor, const ty_gossip_peer *to)
{
    return monitor->transport->is_tcp && to->reached && to->refused && was_in_touch(monitor, to) &&
           monitor->now - to->refused >= DISCONNECT_MS && is_host_quiet(monitor, to->rank);
}

/* In a shared slot another sender's table may have landed on top. That one is merged in its place,
 * and this sender writes again within a period. */
static void take_table(ty_monitor *monitor, ty_gossip_peer *from)
{
    const ty_gossip_table *table =
        (const ty_gossip_table *)(monitor->recv_buffer.at + slot_offset(monitor, from->rank));
    ty_member_set members;
    if (monitor->ranks > TY_GOSSIP_SLOTS &&
        !ty_copy_record(monitor->page->job, from->rank, &members, &table->members, sizeof members))
        return;
    ty_merge_table(monitor, from->rank, table, true, from->has_payloads);
    ty_heartbeat echo;
    if (ty_copy_heartbeat(monitor->page->job, monitor->ranks, monitor->rank, &echo, table))
        from->echoed_ns = TY_MAX(from->echoed_ns, echo.header.version);
}

void ty_gossip_receive(ty_monitor *monitor)
{
    if (!monitor->transport)
        return;
    ty_event events[EVENTS_PER_POLL];
    int32_t count = monitor->transport->poll(monitor->transport, events, EVENTS_PER_POLL);
    for (int32_t i = 0; i < count; i++)
        take_event(monitor, &events[i]);
    for (ty_gossip_peer *from = monitor->peers; from < ty_end_of_peers(monitor); from++) {
        if (from->landed)
            take_table(monitor, from);
        uint32_t flags = ty_heartbeat_in(monitor->table, from->rank)->flags;
        if (from->landed && monitor->evicted && !(flags & TY_HEARTBEAT_EVICTED))
            from->changes = monitor->changes - 1; /* answers at once, for ty_monitor_probe */
        from->landed = from->has_payloads = false;
        if (!is_served(monitor, from))
            from->refused = 0; /* no later write would clear it */
        if (has_disconnected(monitor, from))
            ty_mark_exited(monitor, from->rank);
    }
}

static bool lacks_payloads(const ty_monitor *monitor, const ty_gossip_peer *to)
{
    return monitor->agreement_active && to->payload_changes != monitor->payload_changes;
}

static bool has_changes_due(const ty_monitor *monitor, const ty_gossip_peer *to)
{
    bool payloads = lacks_payloads(monitor, to);
    uint64_t bytes =
        (uint64_t)monitor->num_partners * ty_gossip_table_bytes(monitor->ranks, payloads);
    return (payloads || to->changes != monitor->changes) &&
           monitor->now - to->sent >= bytes / URGENT_BYTES_PER_MS;
}

/* The table is sent in place, and may change during the write. The checksums catch torn records. */
static void send_table(ty_monitor *monitor, ty_gossip_peer *to)
{
    /* Payloads are repeated, since an older write may have landed on top of a newer. */
    bool payloads = lacks_payloads(monitor, to) ||
                    (monitor->agreement_active &&
                     monitor->now - to->payloads_sent > 4 * ty_gossip_period(monitor));
    to->write = (ty_write){.peer = (int32_t)(to - monitor->peers),
                           .count = 1,
                           .imm = monitor->secret | (payloads ? WITH_PAYLOADS : 0) |
                                  (is_asked(monitor, to) ? ASKS : 0) | (uint64_t)monitor->rank,
                           .pieces = {{.from = &monitor->source,
                                       .to = &to->recv_buffer,
                                       .to_offset = slot_offset(monitor, monitor->rank),
                                       .bytes = ty_gossip_table_bytes(monitor->ranks, payloads)}}};
    to->posted = monitor->transport->post(monitor->transport, &to->write) == TY_POSTED;
    if (!to->posted) {
        to->refused = ty_since(monitor, to->refused, true);
        return;
    }
    to->changes = monitor->changes;
    to->sent = monitor->now;
    if (payloads) {
        to->payload_changes = monitor->payload_changes;
        to->payloads_sent = monitor->now;
    }
}

void ty_gossip_send(ty_monitor *monitor, bool to_all)
{
    for (ty_gossip_peer *to = monitor->peers; to < ty_end_of_peers(monitor); to++) {
        uint8_t flags = ty_heartbeat_in(monitor->table, to->rank)->flags;
        bool is_due = to_all || !to->reached || to->refused || has_changes_due(monitor, to);
        if (is_due && is_served(monitor, to) && !to->posted &&
            !(flags & (TY_HEARTBEAT_CLOSED | TY_HEARTBEAT_EXITED)))
            send_table(monitor, to);
    }
    monitor->sent = to_all ? monitor->now : monitor->sent;
}

ty_time ty_gossip_silence(const ty_monitor *monitor)
{
    ty_time last = 0;
    for (ty_gossip_peer *from = monitor->peers; from < ty_end_of_peers(monitor); from++)
        if (monitor->evidence.known[from->rank].island >= 0)
            last = TY_MAX(last, TY_MAX(from->heard, 1));
    return last ? monitor->now - last : 0;
}

int32_t ty_gossip_unconnected(const ty_monitor *monitor)
{
    for (ty_gossip_peer *with = monitor->peers; with < ty_end_of_peers(monitor); with++)
        if (with->is_partner && ty_is_member(&monitor->members, with->rank) &&
            (!with->heard || !with->reached))
            return with->rank;
    return -1;
}

bool ty_gossip_is_busy(const ty_monitor *monitor)
{
    for (ty_gossip_peer *to = monitor->peers; to < ty_end_of_peers(monitor); to++)
        if (to->posted)
            return true;
    return false;
}

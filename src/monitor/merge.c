#include "monitor/merge.h"

#include <errno.h>

#define EXITED_BIT (1ULL << 63) /* in the version of a heartbeat that says its rank has exited */
#define URGENT_MS 500

void ty_keep_heartbeat(ty_monitor *monitor, int32_t rank, const ty_heartbeat *heartbeat)
{
    ty_heartbeat *kept = ty_heartbeat_in(monitor->table, rank);
    monitor->changes +=
        heartbeat->flags != kept->flags || heartbeat->epoch != kept->epoch ||
        ty_has_verdict(heartbeat, heartbeat->epoch) != ty_has_verdict(kept, kept->epoch);
    if (heartbeat->flags & ~kept->flags & (TY_HEARTBEAT_EXITED | TY_HEARTBEAT_FAILED))
        monitor->urgent_until = monitor->now + URGENT_MS;
    *kept = *heartbeat;
    uint32_t epoch = monitor->evidence.epoch;
    /* Adopted at once, because the same table may evict this rank. */
    if (monitor->evidence.known[rank].island >= 0 && ty_has_verdict(heartbeat, epoch) &&
        !ty_has_verdict(&monitor->own, epoch))
        monitor->own.verdict = heartbeat->verdict;
    monitor->last_seen[rank] = monitor->now;
}

void ty_mark_exited(ty_monitor *monitor, int32_t rank)
{
    ty_heartbeat last = *ty_heartbeat_in(monitor->table, rank);
    if (last.flags & (TY_HEARTBEAT_CLOSED | TY_HEARTBEAT_EXITED))
        return;
    last.flags |= TY_HEARTBEAT_EXITED;
    ty_checksum_record(monitor->page->job, rank, last.header.version | EXITED_BIT, &last,
                       sizeof last);
    ty_keep_heartbeat(monitor, rank, &last);
}

static bool is_newer(const ty_record_header *theirs, const ty_record_header *ours)
{
    return __atomic_load_n(&theirs->version, __ATOMIC_RELAXED) > ours->version;
}

/* An evicted rank may still pass records on. But its own connections are the likeliest to break, so
 * it is not believed when it says that another rank has exited. */
static void merge_records(ty_monitor *monitor, int32_t rank, int32_t sender,
                          const ty_gossip_table *table, bool payloads)
{
    uint64_t job = monitor->page->job;
    const ty_record_header *ours = &ty_heartbeat_in(monitor->table, rank)->header;
    ty_heartbeat heartbeat;
    if (is_newer(&ty_heartbeat_in(table, rank)->header, ours) &&
        ty_copy_heartbeat(job, monitor->ranks, rank, &heartbeat, table) &&
        is_newer(&heartbeat.header, ours) &&
        (!(heartbeat.flags & TY_HEARTBEAT_EXITED) || ty_is_member(&monitor->members, sender)))
        ty_keep_heartbeat(monitor, rank, &heartbeat);
    for (uint64_t agreement = 0; payloads && agreement < 2; agreement++) {
        const ty_payload *theirs = ty_payload_in(table, monitor->ranks, rank, agreement);
        ty_payload *kept = ty_payload_in(monitor->table, monitor->ranks, rank, agreement), payload;
        if (is_newer(&theirs->header, &kept->header) &&
            ty_copy_record(job, rank, &payload, theirs, sizeof payload) &&
            is_newer(&payload.header, &kept->header)) {
            *kept = payload;
            monitor->payload_changes++;
        }
    }
}

void ty_remove_member(ty_monitor *monitor, int32_t rank)
{
    if (rank == monitor->rank)
        monitor->evicted = true;
    monitor->members.bits[rank / 64] &= ~(1ULL << rank % 64);
}

/* Only a member's set is merged. One that has evicted itself, or this rank, evicts no others. */
static void merge_members(ty_monitor *monitor, int32_t rank, const ty_gossip_table *table)
{
    ty_member_set theirs;
    if (monitor->evicted || monitor->ignores_evictions || !ty_is_member(&monitor->members, rank) ||
        !ty_copy_record(monitor->page->job, rank, &theirs, &table->members, sizeof theirs))
        return;
    if (!ty_is_member(&theirs, rank))
        ty_remove_member(monitor, rank);
    else if (!ty_is_member(&theirs, monitor->rank))
        ty_remove_member(monitor, monitor->rank);
    else
        for (int32_t word = 0; word < TY_MAX_RANKS / 64; word++)
            monitor->members.bits[word] &= theirs.bits[word];
}

/* A neighbour's records are taken only from its own table. */
void ty_merge_table(ty_monitor *monitor, int32_t sender, const ty_gossip_table *table, bool all,
                    bool payloads)
{
    merge_members(monitor, sender, table);
    merge_records(monitor, sender, sender, table, payloads);
    for (int32_t other = 0; all && other < monitor->ranks; other++)
        if (!monitor->pages[other])
            merge_records(monitor, other, sender, table, payloads);
}

/* A monitor holds its `alive_lock` from before its first heartbeat until after its last. */
static bool has_ended(ty_status_page *page)
{
    if (__atomic_load_n(&page->ended, __ATOMIC_ACQUIRE)) /* pairs with the store below */
        return true;
    int outcome = pthread_mutex_trylock(&page->alive_lock);
    if (outcome == EOWNERDEAD) {
        __atomic_store_n(&page->ended, 1, __ATOMIC_RELEASE);
        pthread_mutex_consistent(&page->alive_lock);
    }
    if (outcome == 0 || outcome == EOWNERDEAD)
        pthread_mutex_unlock(&page->alive_lock);
    return outcome == EOWNERDEAD;
}

void ty_merge_neighbours(ty_monitor *monitor)
{
    ty_ranks host = ty_neighbours(&monitor->hosts, monitor->rank);
    for (const int32_t *rank = host.at; rank < host.at + host.count; rank++) {
        if (*rank == monitor->rank)
            continue;
        const ty_gossip_table *table = ty_gossip_table_on(monitor->pages[*rank], monitor->ranks);
        bool ended = monitor->last_seen[*rank] && has_ended(monitor->pages[*rank]);
        ty_merge_table(monitor, *rank, table, monitor->transport != NULL,
                       monitor->agreement_active);
        if (ended)
            ty_mark_exited(monitor, *rank);
    }
}

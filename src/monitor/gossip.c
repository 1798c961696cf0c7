/* Gazettes between hosts. Each rank trades them with a few correspondents, on the hosts that lie a
 * power of two away, so news reaches all in a few hops and by many ways. Every rank has at least
 * two where it can, which is what tells its own dead link from a correspondent's. */
#include <stdlib.h>

#include "monitor/state.h"
#include "os/error.h"
#include "os/nic_memory.h"

#define BYTES_PER_MS 1000       /* that a rank sends while some rank is in trouble */
#define NEWS_BYTES_PER_MS 20000 /* and at most, while it has news */
#define LEAST_PERIOD_MS 50
#define HANG_UP_MS 300
/* A stamp holds its sender's rank, then whether notes came along, then the secret. */
#define RANK_BITS 10
#define WITH_NOTES (1U << RANK_BITS)
#define SECRET_MASK (UINT32_MAX << (RANK_BITS + 1))
#define LANDINGS_PER_TURN 64

static bool chooses(const ty_islands *hosts, int32_t from, int32_t to)
{
    int32_t distance = (hosts->of[to] - hosts->of[from] + hosts->count) % hosts->count;
    if (__builtin_popcount((unsigned)distance) != 1)
        return false;
    int32_t size = ty_neighbours(hosts, to).count;
    int32_t first = (hosts->position[from] + __builtin_ctz((unsigned)distance)) % size;
    int32_t how_many = distance > 1 ? 1 : hosts->count == 2 ? 4 : 2;
    return (hosts->position[to] - first + size) % size < how_many;
}

static bool correspond(const ty_islands *hosts, int32_t a, int32_t b)
{
    return hosts->of[a] >= 0 && hosts->of[b] >= 0 && (chooses(hosts, a, b) || chooses(hosts, b, a));
}

/* How many correspondents `rank` has below `end`. */
static int32_t count_below(const ty_islands *hosts, int32_t rank, int32_t end)
{
    int32_t count = 0;
    for (int32_t other = 0; other < end; other++)
        count += correspond(hosts, rank, other);
    return count;
}

ty_status ty_post_open(ty_watch *watch, ty_watch_greeting *greeting)
{
    ty_transport *transport = watch->transport;
    uint64_t bytes = ty_gazette_bytes(watch->ranks, true);
    size_t count = (size_t)count_below(&watch->hosts, watch->rank, watch->ranks);
    // NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): every rank has a correspondent
    watch->correspondents = calloc(count, sizeof *watch->correspondents);
    watch->landing = (ty_region){.at = ty_nic_memory_create(count * bytes),
                                 .bytes = count * bytes,
                                 .uses = TY_REGION_TARGET};
    watch->source =
        (ty_region){.at = (uint8_t *)watch->gazette, .bytes = bytes, .uses = TY_REGION_SOURCE};
    if (!watch->correspondents || !watch->landing.at)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the pulses of other hosts");
    for (int32_t rank = 0; rank < watch->ranks; rank++)
        if (correspond(&watch->hosts, watch->rank, rank))
            watch->correspondents[watch->num_correspondents++] = (ty_correspondent){
                .rank = rank, .slot = count_below(&watch->hosts, rank, watch->rank)};
    TY_TRY(transport->enrol(transport, &watch->landing));
    TY_TRY(transport->enrol(transport, &watch->source));
    greeting->address = transport->address;
    greeting->landing = watch->landing.key;
    return TY_OK;
}

static ty_correspondent *end_of_list(const ty_watch *watch)
{
    return watch->correspondents + watch->num_correspondents;
}

/* A write names its peer by its place in the list. */
ty_status ty_post_introduce(ty_watch *watch, const ty_watch_greeting *greetings)
{
    ty_address addresses[TY_MAX_RANKS];
    for (ty_correspondent *to = watch->correspondents; to < end_of_list(watch); to++) {
        addresses[to - watch->correspondents] = greetings[to->rank].address;
        to->landing = greetings[to->rank].landing;
    }
    watch->secret = greetings[watch->hosts.members[0]].secret & SECRET_MASK;
    return watch->transport->introduce(watch->transport, addresses, watch->num_correspondents);
}

void ty_post_close(ty_watch *watch)
{
    if (watch->transport)
        watch->transport->close(watch->transport);
    ty_nic_memory_destroy(watch->landing.at, watch->landing.bytes);
    free(watch->correspondents);
}

ty_time ty_post_period(const ty_watch *watch)
{
    uint64_t bytes = (uint64_t)watch->num_correspondents * ty_gazette_bytes(watch->ranks, false);
    return TY_MAX(LEAST_PERIOD_MS, bytes / BYTES_PER_MS);
}

static void note_refusal(const ty_watch *watch, ty_correspondent *to)
{
    to->refused = to->refused ? to->refused : watch->now;
}

static void take_event(ty_watch *watch, const ty_event *event)
{
    if (event->kind != TY_EVENT_LANDED) {
        ty_correspondent *to = &watch->correspondents[event->write->peer];
        to->posted = false;
        to->greeted |= event->kind == TY_EVENT_SENT;
        if (event->kind == TY_EVENT_SENT)
            to->refused = 0;
        else
            note_refusal(watch, to);
        return;
    }
    for (ty_correspondent *from = watch->correspondents; from < end_of_list(watch); from++) {
        if ((event->stamp & UINT32_MAX & ~WITH_NOTES) != (watch->secret | (uint64_t)from->rank))
            continue;
        from->landed = true;
        from->has_notes |= (event->stamp & WITH_NOTES) != 0;
        from->heard = watch->now;
        from->refused = 0;
    }
}

static bool is_host_quiet(const ty_watch *watch, int32_t rank)
{
    ty_ranks host = ty_neighbours(&watch->hosts, rank);
    for (const int32_t *other = host.at; other < host.at + host.count; other++)
        if (watch->now - watch->stirred[*other] < HANG_UP_MS &&
            !(ty_pulse_in(watch->gazette, *other)->flags & TY_PULSE_EXITED))
            return false;
    return true;
}

/* With nobody left on a host to say that its ranks have exited, TCP still shows it: the kernel
 * there ends their connections, whereas those over a dead link go on taking writes for minutes. */
static bool has_hung_up(const ty_watch *watch, const ty_correspondent *to)
{
    bool was_there = to->heard && to->refused < to->heard + 20 * HANG_UP_MS;
    return watch->transport->tells_hang_ups && to->greeted && to->refused && was_there &&
           watch->now - to->refused >= HANG_UP_MS && is_host_quiet(watch, to->rank);
}

void ty_post_receive(ty_watch *watch)
{
    ty_event events[LANDINGS_PER_TURN];
    int32_t count = watch->transport->poll(watch->transport, events, LANDINGS_PER_TURN);
    for (int32_t i = 0; i < count; i++)
        take_event(watch, &events[i]);
    for (ty_correspondent *from = watch->correspondents; from < end_of_list(watch); from++) {
        uint64_t offset = (uint64_t)(from - watch->correspondents) * watch->source.bytes;
        if (from->landed)
            ty_hear(watch, from->rank, (const ty_gazette *)(watch->landing.at + offset), true,
                    from->has_notes);
        from->landed = from->has_notes = false;
        if (has_hung_up(watch, from))
            ty_pronounce_exited(watch, from->rank);
    }
}

static bool lacks_notes(const ty_watch *watch, const ty_correspondent *to)
{
    return watch->anyone_meets && to->note_news != watch->note_news;
}

static bool is_due_news(const ty_watch *watch, const ty_correspondent *to)
{
    bool notes = lacks_notes(watch, to);
    uint64_t bytes = (uint64_t)watch->num_correspondents * ty_gazette_bytes(watch->ranks, notes);
    return (notes || to->news != watch->news) && watch->now - to->sent >= bytes / NEWS_BYTES_PER_MS;
}

/* The gazette goes from where it lies, and may change on the way. The seals allow for that. */
static void send_gazette(ty_watch *watch, ty_correspondent *to)
{
    /* Notes are repeated, since an older write may have landed on top of a newer. */
    bool notes = lacks_notes(watch, to) ||
                 (watch->anyone_meets && watch->now - to->notes_sent > 4 * ty_post_period(watch));
    to->write =
        (ty_write){.peer = (int32_t)(to - watch->correspondents),
                   .count = 1,
                   .stamp = watch->secret | (notes ? WITH_NOTES : 0) | (uint64_t)watch->rank,
                   .pieces = {{.from = &watch->source,
                               .to = &to->landing,
                               .to_offset = (uint64_t)to->slot * watch->source.bytes,
                               .bytes = ty_gazette_bytes(watch->ranks, notes)}}};
    to->posted = watch->transport->post(watch->transport, &to->write) == TY_POSTED;
    if (!to->posted) {
        note_refusal(watch, to);
        return;
    }
    to->news = watch->news;
    to->sent = watch->now;
    if (notes) {
        to->note_news = watch->note_news;
        to->notes_sent = watch->now;
    }
}

void ty_post_send(ty_watch *watch, bool to_all)
{
    for (ty_correspondent *to = watch->correspondents; to < end_of_list(watch); to++) {
        uint8_t flags = ty_pulse_in(watch->gazette, to->rank)->flags;
        bool is_due = to_all || !to->greeted || to->refused || is_due_news(watch, to);
        if (is_due && !to->posted && !(flags & (TY_PULSE_CLOSED | TY_PULSE_EXITED)))
            send_gazette(watch, to);
    }
    watch->sent = to_all ? watch->now : watch->sent;
}

ty_time ty_post_silence(const ty_watch *watch)
{
    ty_time last = 0;
    for (ty_correspondent *from = watch->correspondents; from < end_of_list(watch); from++)
        if (watch->evidence.known[from->rank].island >= 0)
            last = TY_MAX(last, TY_MAX(from->heard, 1));
    return last ? watch->now - last : 0;
}

int32_t ty_post_stranger(const ty_watch *watch)
{
    for (ty_correspondent *with = watch->correspondents; with < end_of_list(watch); with++)
        if (!with->heard || !with->greeted)
            return with->rank;
    return -1;
}

bool ty_post_is_busy(const ty_watch *watch)
{
    for (ty_correspondent *to = watch->correspondents; to < end_of_list(watch); to++)
        if (to->posted)
            return true;
    return false;
}

#include "net/proxy/credits.h"

#include "net/proxy/writes.h"

/* ---- Credits -------------------------------------------------------------------------------- */

/* Whether the chunks before `sent` include all of the next credit's, and a later one needs it. */
static bool is_due(const ty_chunk_sequence *sequence, int32_t sent)
{
    const ty_ring *ring = &sequence->ring;
    return sequence->credited + ty_credit_chunks(ring) <= sent &&
           sequence->credited + ring->slots < ring->chunks;
}

void ty_watch_readers(ty_proxy *proxy, ty_slot_ref from)
{
    ty_lane_state *state = ty_lane_state_at(from);
    if (state->is_unfreed || !is_due(&state->in, state->in.next))
        return;
    state->is_unfreed = true;
    proxy->unfreed.at[proxy->unfreed.count++] = from;
}

static bool is_freed(const ty_proxy *proxy, ty_slot_ref ref, const ty_chunk_sequence *in,
                     int32_t index)
{
    ty_chunk chunk = ty_chunk_of(&in->ring, in->round, index);
    const uint64_t *words =
        ty_remote_freed_at(proxy->map, proxy->control, ref.lane, ref.rank->rank, chunk.slot);
    for (int32_t i = 0; chunk.followed && i < ty_readers_of(proxy, in->kind).count; i++)
        if (__atomic_load_n(&words[i], __ATOMIC_ACQUIRE) !=
            chunk.tag) /* with each reader's release */
            return false;
    return true;
}

bool ty_return_credit(ty_proxy *proxy, ty_slot_ref to)
{
    ty_chunk_sequence *in = &ty_lane_state_at(to)->in;
    if (!is_due(in, in->next)) /* a later round has replaced a failed one's sequence */
        return true;
    int32_t end = in->credited + ty_credit_chunks(&in->ring);
    for (int32_t index = end - 1; index >= in->credited; index--)
        if (!is_freed(proxy, to, in, index))
            return false;
    in->credited = end;
    ty_send_signal(proxy, (ty_slot_ref){to.rank, to.lane, 0}, TY_IMM_FREED);
    return true;
}

/* In a dispatch a credit stands for all readers at the peer's relay. In a combine it goes to all
 * ranks whose results this relay forwarded. */
static void deliver_freed(const ty_proxy *proxy, ty_slot_ref from, int kind, const ty_chunk *chunk)
{
    bool dispatched = kind == TY_KIND_DISPATCH;
    ty_ranks writers = ty_readers_of(proxy, dispatched ? TY_KIND_COMBINE : TY_KIND_DISPATCH);
    ty_ranks readers = dispatched ? ty_relay_readers(proxy->setup.islands, from.rank->rank)
                                  : (ty_ranks){&from.rank->rank, 1};
    for (int32_t w = 0; w < writers.count; w++) {
        uint8_t *lane = ty_inbox_of(proxy, writers.at[w], from.lane);
        for (int32_t r = 0; r < readers.count; r++)
            ty_deliver(proxy, writers.at[w], readers.at[r],
                       ty_freed_at(proxy->map, lane, readers.at[r], chunk->slot), chunk->tag);
    }
}

/* Credits are all alike, so their order does not matter. The device waits for each one, so none is
 * left over for the next round. */
bool ty_take_credit(const ty_proxy *proxy, ty_slot_ref from)
{
    ty_chunk_sequence *out = &ty_lane_state_at(from)->out;
    if (!is_due(out, out->next))
        return false;
    for (int32_t left = ty_credit_chunks(&out->ring); left; left--) {
        ty_chunk chunk = ty_chunk_of(&out->ring, out->round, out->credited++);
        if (chunk.followed)
            deliver_freed(proxy, from, out->kind, &chunk);
    }
    return true;
}

/* ---- Done ----------------------------------------------------------------------------------- */

/* It counts as a write of the next header, so it cannot linger and be taken for a later round's.
 * Unless rounds overlap, it is in the totals already. */
void ty_tell_done(ty_proxy *proxy, int32_t lane)
{
    if (proxy->told[lane] == proxy->rounds[lane] - 1)
        return;
    proxy->told[lane] = proxy->rounds[lane] - 1;
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        if (!to->is_our_relay)
            continue;
        ty_send_signal(proxy, (ty_slot_ref){to, lane, ty_batch_slot(proxy->rounds[lane])},
                       TY_IMM_DONE);
        if (proxy->map->remote.overlaps)
            ty_count_write(proxy, lane);
    }
}

/* A rank asks only its relays, but waits for all ranks behind them. `asked` orders nothing: it only
 * prompts this proxy to say what it knows itself. */
bool ty_answer_asks(ty_proxy *proxy, int32_t lane)
{
    uint64_t round = proxy->rounds[lane] - 1;
    for (int32_t i = 0; proxy->told[lane] != round && i < proxy->readers.count; i++) {
        const ty_control_block *control = proxy->setup.control_blocks[proxy->readers.at[i]];
        if (__atomic_load_n(&control->asked[lane], __ATOMIC_RELAXED) == round) {
            ty_tell_done(proxy, lane);
            return true;
        }
    }
    return false;
}

void ty_deliver_done(const ty_proxy *proxy, ty_slot_ref from, uint64_t round)
{
    uint64_t *done = &ty_lane_state_at(from)->done;
    if (ty_reached(*done, round))
        return;
    *done = round;
    uint64_t now = ty_arrival_time(proxy);
    for (int32_t i = 0; i < proxy->readers.count; i++) {
        int32_t reader = proxy->readers.at[i], writer = from.rank->rank;
        uint8_t *inbox = ty_inbox_of(proxy, reader, from.lane);
        ty_record_arrival_time(proxy, inbox, writer, TY_WAIT_DONE, now);
        ty_deliver(proxy, reader, writer, ty_done_at(proxy->map, inbox, writer), round);
    }
}

/* A rank finishes no round without this one's header, and this one sends none without the peer's
 * last, so there are only two rounds that it can mean. It also asks for that of all this
 * relay's readers, which each gives as soon as it has finished. */
bool ty_take_done(ty_proxy *proxy, ty_slot_ref from)
{
    uint64_t round = proxy->header_round[from.lane], *asked = &proxy->control->asked[from.lane];
    if (!from.rank->we_relay || from.slot < TY_BATCH_SLOT)
        return false;
    round -= ty_batch_slot(round) == from.slot;
    ty_deliver_done(proxy, from, round);
    if (!ty_reached(*asked, round))
        __atomic_store_n(asked, round, __ATOMIC_RELAXED);
    ty_answer_asks(proxy, from.lane);
    return true;
}

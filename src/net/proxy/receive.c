#include "net/proxy/receive.h"

#include <string.h>

#include "net/proxy/credits.h"
#include "net/proxy/inbox.h"
#include "net/proxy/pipes.h"
#include "net/proxy/writes.h"

/* ---- Control messages ------------------------------------------------------------------------ */

/* Whether the next chunk can be delivered. If so, `message` is set to its own, or is left if the
 * chunk is empty. A message with another tag is of a later call, and has come before its header. */
static bool next_chunk_has_come(ty_slot_ref from, ty_slot_state **message)
{
    const ty_chunk_sequence *in = &ty_lane_state_at(from)->in;
    int32_t end = TY_MIN(in->ring.chunks, in->credited + in->ring.slots);
    for (int32_t index = in->next; index < end; index++) {
        ty_chunk chunk = ty_chunk_of(&in->ring, in->round, index);
        from.slot = ty_message_slot(&chunk);
        ty_slot_state *state = ty_slot_state_at(from);
        if (state->phase != TY_SLOT_COMPLETE || state->commit.tag != chunk.tag)
            continue;
        *message = index == in->next ? state : NULL;
        return state->commit.empties >= index - in->next;
    }
    return false;
}

/* Where rounds overlap, a header may come while a reader is still in the round before. It may even
 * overtake that round's, so each delivery is followed by a look at the next. */
static bool deliver_headers(ty_proxy *proxy, ty_slot_ref from)
{
    for (;;) {
        uint64_t last = ty_lane_state_at(from)->header_round;
        from.slot = ty_batch_slot(last + 1);
        ty_slot_state *message = &ty_lane_state_at(from)->slots[from.slot];
        if (message->phase != TY_SLOT_COMPLETE)
            return true;
        if (!ty_readers_are_done(proxy, from.lane, last)) {
            if (!proxy->held[from.lane].any)
                proxy->held[from.lane] = (ty_held_headers){true, last};
            return proxy->map->remote.overlaps;
        }
        message->phase = TY_SLOT_EMPTY;
        ty_deliver_done(proxy, from, last);
        if (!ty_read_header(proxy, from))
            return false;
    }
}

static bool deliver_chunks(ty_proxy *proxy, ty_slot_ref from)
{
    ty_chunk_sequence *in = &ty_lane_state_at(from)->in;
    for (ty_slot_state *message = NULL; next_chunk_has_come(from, &message); in->next++) {
        ty_chunk chunk = ty_chunk_of(&in->ring, in->round, in->next);
        from.slot = ty_message_slot(&chunk);
        if (!ty_read_chunk(proxy, from, &chunk, message ? message->commit.items : 0))
            return false;
        if (message)
            message->phase = TY_SLOT_EMPTY;
    }
    ty_watch_readers(proxy, from);
    return true;
}

/* Delivers what is due of all that has come from that rank, in order: a header, then its chunks. */
static void deliver_completed(ty_proxy *proxy, ty_remote_rank *rank, int32_t lane)
{
    ty_slot_ref from = {rank, lane, 0};
    if (!rank->lost && !(deliver_headers(proxy, from) && deliver_chunks(proxy, from)))
        ty_drop_peer(proxy, rank, TY_FAULT_GARBLED);
}

static bool deliver_held(ty_proxy *proxy, int32_t lane)
{
    ty_held_headers *held = &proxy->held[lane];
    if (!held->any || !(ty_reached(proxy->header_round[lane], held->round + 1) ||
                        ty_readers_are_done(proxy, lane, held->round)))
        return false;
    held->any = false;
    for (ty_remote_rank *from = proxy->peers; from < proxy->peers + proxy->num_peers; from++)
        deliver_completed(proxy, from, lane);
    return true;
}

static void complete_slot(ty_proxy *proxy, ty_slot_ref ref)
{
    ty_slot_state_at(ref)->phase = TY_SLOT_COMPLETE;
    if (!ty_is_piped(ref))
        deliver_completed(proxy, ref.rank, ref.lane);
    else if (!ref.rank->lost && !ty_read_bursts(proxy, ref))
        ty_drop_peer(proxy, ref.rank, TY_FAULT_GARBLED);
}

static bool is_complete(ty_slot_ref ref)
{
    const ty_slot_state *state = ty_slot_state_at(ref);
#ifdef TY_TRUSTS_WRITE_ORDER /* a wrong build, to show that the tests would catch one */
    if (ref.slot >= TY_BATCH_SLOT)
        return state->phase == TY_SLOT_COUNTING;
#endif
    return state->phase == TY_SLOT_COUNTING && state->landed == state->commit.writes;
}

/* False if the writes contradict their commit record. */
static bool count_write(ty_proxy *proxy, ty_slot_ref ref, bool is_commit)
{
    ty_slot_state *state = ty_slot_state_at(ref);
    if (is_commit) {
        if (state->phase != TY_SLOT_EMPTY)
            return false;
        memcpy(&state->commit, ty_message_with(proxy, TY_MAILBOXES_IN, ref), sizeof state->commit);
        state->phase = TY_SLOT_COUNTING;
    }
    state->landed++;
    if (!is_complete(ref))
        return state->phase != TY_SLOT_COUNTING || state->landed < state->commit.writes;

    state->landed = 0;
    if (proxy->setup.nic_buffer_on_gpu && state->commit.writes > 1) {
        state->phase = TY_SLOT_FLUSHING;
        proxy->flushing.at[proxy->flushing.count++] = ref;
    } else {
        complete_slot(proxy, ref);
    }
    return true;
}

static bool return_credits(ty_proxy *proxy)
{
    ty_slot_refs *unfreed = &proxy->unfreed;
    bool any = false;
    for (int32_t i = unfreed->count - 1; i >= 0; i--) {
        ty_slot_ref ref = unfreed->at[i];
        if (!ty_return_credit(proxy, ref))
            continue;
        unfreed->at[i] = unfreed->at[--unfreed->count];
        ty_lane_state_at(ref)->is_unfreed = false;
        ty_watch_readers(proxy, ref);
        any = true;
    }
    return any;
}

/* ---- Close messages -------------------------------------------------------------------------- */

static bool is_notice(const ty_proxy *proxy, int which, uint64_t notice)
{
    uint64_t code = notice >> 32;
    bool fails = code >= TY_FAULT_TIMEOUT && code < TY_FAULT_CLOSED;
    return (uint32_t)notice < (uint32_t)proxy->map->ranks &&
           (which == TY_CLOSE_FAILED ? fails : code == TY_FAULT_CLOSED);
}

/* Refuses a repeated close message: each costs an ack, so repeats could exhaust memory. */
static bool record_close(ty_proxy *proxy, ty_remote_rank *rank, int32_t which)
{
    if (rank->closes_seen >> which & 1)
        return false;
    rank->closes_seen |= 1U << which;
    rank->closes |= 1U << which;
    proxy->has_closes = true;
    return true;
}

/* Delivers a peer's notice of failure or closing, but only after all writes sent before it. */
static void read_close_messages(ty_proxy *proxy, ty_remote_rank *rank)
{
    for (int which = 0; rank->closes && !proxy->flushing.count && which < TY_CLOSE_KINDS; which++) {
        if (!(rank->closes >> which & 1))
            continue;
        ty_close_message close_message;
        memcpy(&close_message,
               ty_mailbox_with(proxy, TY_MAILBOXES_IN, rank) + (size_t)which * sizeof close_message,
               sizeof close_message);
        if (!is_notice(proxy, which, close_message.notice)) {
            ty_drop_peer(proxy, rank, TY_FAULT_GARBLED);
            return;
        }
        if (rank->landed < close_message.writes)
            continue;
        rank->closes &= ~(1U << which);
        if (which != TY_CLOSE_BEGUN) {
            ty_deliver_notice(proxy, rank, close_message.notice);
            rank->has_notice = true;
        }
        rank->closed |= which == TY_CLOSE_DONE;
        if (rank->final_write == TY_FINAL_UNSENT)
            ty_send_signal(proxy, (ty_slot_ref){rank, 0, which}, TY_IMM_ACK);
    }
}

/* ---- Events --------------------------------------------------------------------------------- */

/* False if the peer has gone beyond its allowance. */
static bool note_landed(ty_proxy *proxy, ty_slot_ref ref)
{
    ref.rank->landed++;
    if (!proxy->allowance || ref.rank->landed % (proxy->allowance / 2) != 0)
        return true;
    return ty_send_receipt(proxy, ref.rank);
}

static bool take_hello(ty_slot_ref from)
{
    if (from.slot == TY_RECEIPT_SLOT)
        return ty_take_receipt(from.rank);
    from.rank->connected = true;
    return true;
}

static bool take_pipe_imm(ty_proxy *proxy, ty_slot_ref ref, int32_t what)
{
    if (ref.lane >= TY_FIRST_PIPE_LANE + TY_PIPES || !ref.rank->pipe_states ||
        !ty_pipe_state_at(ref)->config.in.slots || !note_landed(proxy, ref))
        return false;
    if (what == TY_IMM_FREED)
        return ty_take_freed(proxy, ref);
    if (what == TY_IMM_DONE)
        return ty_take_acks(ref);
    return ref.slot < TY_BURSTS && count_write(proxy, ref, what == TY_IMM_COMMIT);
}

static bool take_imm(ty_proxy *proxy, ty_slot_ref ref, int32_t what)
{
    ty_remote_rank *rank = ref.rank;
    if (ty_is_piped(ref))
        return take_pipe_imm(proxy, ref, what);
    if (ref.lane >= proxy->setup.lanes ||
        ref.slot > (what >= TY_IMM_CLOSE ? TY_CLOSE_KINDS : TY_SLOTS) - 1)
        return false;
    if (what <= TY_IMM_DONE &&
        (!(rank->we_relay || rank->is_our_relay) || !note_landed(proxy, ref)))
        return false;
    switch (what) {
    case TY_IMM_PAYLOAD:
    case TY_IMM_COMMIT: return count_write(proxy, ref, what == TY_IMM_COMMIT);
    case TY_IMM_FREED: return ty_take_credit(proxy, ref);
    case TY_IMM_DONE: return ty_take_done(proxy, ref) && count_write(proxy, ref, false);
    case TY_IMM_HELLO: return take_hello(ref);
    case TY_IMM_CLOSE: return record_close(proxy, rank, ref.slot);
    case TY_IMM_ACK: rank->acks |= 1U << ref.slot; return true;
    default: return false;
    }
}

/* Immediate data without the secret comes from outside the group. It is ignored, and is not held
 * against the rank that it names. */
bool ty_imm_landed(ty_proxy *proxy, uint64_t bits)
{
    ty_imm_data imm = ty_imm_unpack(bits);
    ty_remote_rank *rank = proxy->by_rank[imm.rank];
    if ((bits & proxy->secret_mask) != proxy->secret || !rank || rank->lost)
        return false;
    if (take_imm(proxy, (ty_slot_ref){rank, imm.lane, imm.slot}, imm.what))
        read_close_messages(proxy, rank);
    else
        ty_drop_peer(proxy, rank, TY_FAULT_GARBLED);
    return true;
}

void ty_flush_finished(ty_proxy *proxy, bool failed)
{
    ty_slot_refs *flushing = &proxy->flushing;
    for (int32_t i = 0; i < proxy->in_flush; i++) {
        if (failed)
            ty_drop_peer(proxy, flushing->at[i].rank, TY_FAULT_UNREACHABLE);
        complete_slot(proxy, flushing->at[i]);
    }
    flushing->count -= proxy->in_flush;
    memmove(flushing->at, flushing->at + proxy->in_flush,
            (size_t)flushing->count * sizeof *flushing->at);
    proxy->in_flush = 0;
    for (int32_t i = 0; proxy->has_closes && i < proxy->num_peers; i++)
        read_close_messages(proxy, &proxy->peers[i]);
}

/* A NIC may report a write to a GPU's memory before the bytes have crossed PCIe. */
static bool start_flush(ty_proxy *proxy)
{
    ty_transport *transport = proxy->transport;
    if (proxy->in_flush || !proxy->flushing.count)
        return false;
    ty_posting posting = transport->flush(transport, &proxy->regions[TY_PROBE], &proxy->flush);
    if (posting == TY_POST_AGAIN)
        return false;
    proxy->in_flush = proxy->flushing.count;
    if (posting == TY_POST_FAILED)
        ty_flush_finished(proxy, true);
    return true;
}

bool ty_receive_progress(ty_proxy *proxy)
{
    bool moved = start_flush(proxy);
    for (int32_t lane = 0; lane < proxy->setup.lanes; lane++) {
        moved |= deliver_held(proxy, lane);
        moved |= ty_answer_asks(proxy, lane);
    }
    moved |= ty_pipes_progress(proxy);
    return return_credits(proxy) || moved;
}

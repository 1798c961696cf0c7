#include "net/proxy/pipes.h"

#include <string.h>

#include "net/proxy/inbox.h"
#include "net/proxy/writes.h"

static ty_slot_ref ref_of(ty_remote_rank *rank, int kind, uint64_t slot)
{
    return (ty_slot_ref){rank, TY_FIRST_PIPE_LANE + kind, (int32_t)slot};
}

/* ---- Out ------------------------------------------------------------------------------------ */

/* NULL unless the next chunk is ready. */
static const ty_label *next_label(const ty_pipe *out)
{
    const ty_label *label = &out->labels[ty_slot_of(out, out->next)];
    uint64_t tag = __atomic_load_n(&label->tag, __ATOMIC_ACQUIRE); /* pairs with the writer */
    return tag == ty_pipe_tag(out->next) ? label : NULL;
}

/* False if too many are unacknowledged. Chunks are then added, and the burst closed unless empty.
 */
static bool open_burst(ty_remote_rank *rank, int kind, ty_slot_ref *to)
{
    const ty_pipe_state *pipe = &rank->pipe_states[kind];
    *to = ref_of(rank, kind, pipe->bursts_sent % TY_BURSTS);
    return pipe->bursts_sent - pipe->acks < TY_BURSTS;
}

/* Adds the first `bytes` of the pipe's next chunk to the burst. */
static void send_chunk(ty_proxy *proxy, ty_slot_ref to, uint64_t bytes)
{
    ty_pipe_config *config = &ty_pipe_state_at(to)->config;
    bool is_data_ring = ty_uses_data_ring(to.lane - TY_FIRST_PIPE_LANE);
    const ty_region *region = &proxy->regions[is_data_ring ? TY_DATA_RINGS : TY_LOOKUP_RINGS];
    const uint8_t *slot = ty_slot_at(&config->out, ty_slot_of(&config->out, config->out.next++));
    ty_send_piece(
        proxy, to, TY_IMM_PAYLOAD,
        &(ty_piece){.from = region,
                    .to = is_data_ring ? &to.rank->keys.data_rings : &to.rank->keys.lookup_rings,
                    .from_offset = (uint64_t)(slot - region->at),
                    .to_offset = config->remote_offset + (uint64_t)(slot - config->out.ring),
                    .bytes = bytes});
}

static void close_burst(ty_proxy *proxy, ty_slot_ref to, ty_commit commit)
{
    ty_send_commit(proxy, to, commit, 0);
    ty_pipe_state_at(to)->bursts_sent++;
}

/* The chunks of a burst have the same `total`, which is sent as the commit record's tag. */
static bool send_burst(ty_proxy *proxy, ty_remote_rank *rank, int kind)
{
    const ty_pipe *out = &rank->pipe_states[kind].config.out;
    const ty_label *label = next_label(out);
    ty_slot_ref to;
    if (!label || !open_burst(rank, kind, &to))
        return false;
    ty_commit commit = {.tag = label->total};
    for (; label && label->total == commit.tag && commit.items < TY_BURST_CHUNKS; commit.items++) {
        send_chunk(proxy, to, label->bytes);
        label = next_label(out);
    }
    close_burst(proxy, to, commit);
    return true;
}

bool ty_take_freed(const ty_proxy *proxy, ty_slot_ref from)
{
    ty_pipe_state *pipe = ty_pipe_state_at(from);
    const ty_pipe *out = &pipe->config.out;
    if ((uint64_t)from.slot >= out->next - pipe->credited)
        return false;
    for (int32_t i = 0; i <= from.slot; i++, pipe->credited++)
        ty_deliver(proxy, proxy->setup.rank, from.rank->rank,
                   &out->freed[ty_slot_of(out, pipe->credited)], ty_pipe_tag(pipe->credited));
    return true;
}

bool ty_take_acks(ty_slot_ref from)
{
    ty_pipe_state *pipe = ty_pipe_state_at(from);
    if ((uint64_t)from.slot >= pipe->bursts_sent - pipe->acks)
        return false;
    pipe->acks += (uint64_t)from.slot + 1;
    return true;
}

/* ---- In ------------------------------------------------------------------------------------- */

/* `total` needs no check: a device only compares it, or counts chunks by it under a deadline. */
bool ty_read_bursts(const ty_proxy *proxy, ty_slot_ref from)
{
    ty_pipe_state *pipe = ty_pipe_state_at(from);
    ty_pipe *in = &pipe->config.in;
    for (ty_slot_state *state;
         (state = &pipe->slots[pipe->bursts_read % TY_BURSTS])->phase == TY_SLOT_COMPLETE;
         pipe->bursts_read++) {
        int32_t chunks = state->commit.items;
        if (chunks < 1 || chunks > TY_BURST_CHUNKS ||
            in->next + (uint64_t)chunks - pipe->reported > in->slots ||
            pipe->bursts_read - pipe->acknowledged == TY_BURSTS)
            return false;
        for (; chunks--; in->next++) {
            ty_label *label = &in->labels[ty_slot_of(in, in->next)];
            label->total = state->commit.tag;
            ty_deliver(proxy, proxy->setup.rank, from.rank->rank, &label->tag,
                       ty_pipe_tag(in->next));
        }
        state->phase = TY_SLOT_EMPTY;
    }
    return true;
}

/* This immediate data carries only a count, less one, so its order does not matter. */
static bool send_count(ty_proxy *proxy, ty_remote_rank *rank, int kind, int what, uint64_t count)
{
    if (count)
        ty_send_signal(proxy, ref_of(rank, kind, count - 1), what);
    return count != 0;
}

static bool acknowledge(ty_proxy *proxy, ty_remote_rank *rank, int kind)
{
    ty_pipe_state *pipe = &rank->pipe_states[kind];
    const ty_pipe *in = &pipe->config.in;
    uint64_t bursts = pipe->bursts_read - pipe->acknowledged, first = pipe->reported;
    pipe->acknowledged = pipe->bursts_read;
    /* Pairs with the reader's release, after its last read. */
    while (pipe->reported < in->next && pipe->reported - first < TY_BURST_CHUNKS &&
           __atomic_load_n(&in->freed[ty_slot_of(in, pipe->reported)], __ATOMIC_ACQUIRE) ==
               ty_pipe_tag(pipe->reported))
        pipe->reported++;
    bool acks = send_count(proxy, rank, kind, TY_IMM_DONE, bursts);
    return send_count(proxy, rank, kind, TY_IMM_FREED, pipe->reported - first) || acks;
}

/* ---- Answers to lookups --------------------------------------------------------------------- */

/* Storages have the same size on every rank, so a request beyond this one's is malformed. */
static bool is_within(const ty_registry_entry *entry, const ty_ask *ask)
{
    for (uint32_t row = 0; row < ask->rows; row++)
        if (ask->bytes > entry->region.bytes ||
            ask->offsets[row] > entry->region.bytes - ask->bytes)
            return false;
    return true;
}

/* Rows in host memory are packed into one write. The NIC gathers those in GPU memory. */
static void send_rows(ty_proxy *proxy, ty_slot_ref to, const ty_registry_entry *entry,
                      const ty_ask *ask)
{
    const ty_pipe_config *config = &ty_pipe_state_at(to)->config;
    uint8_t *slot = ty_slot_at(&config->out, ty_slot_of(&config->out, config->out.next));
    uint64_t pitch = ty_answer_pitch(ask->bytes);
    if (!entry->on_gpu) {
        for (uint32_t row = 0; row < ask->rows; row++)
            __builtin_prefetch(entry->region.at + ask->offsets[row]);
        for (uint32_t row = 0; row < ask->rows; row++)
            memcpy(slot + row * pitch, entry->region.at + ask->offsets[row], ask->bytes);
        send_chunk(proxy, to, ask->rows * pitch);
        return;
    }
    ty_piece piece = {&entry->region, &to.rank->keys.lookup_rings, 0,
                      config->remote_offset + (uint64_t)(slot - config->out.ring), ask->bytes};
    for (uint32_t row = 0; row < ask->rows; row++, piece.to_offset += pitch) {
        piece.from_offset = ask->offsets[row];
        ty_send_piece(proxy, to, TY_IMM_PAYLOAD, &piece);
    }
    send_chunk(proxy, to, 0);
}

/* False if the request is malformed. Clears `served` if the storage is gone or not registered. */
static bool answer(ty_proxy *proxy, ty_slot_ref to, const ty_ask *ask, uint64_t *served)
{
    ty_storage_registry *registry = proxy->setup.pipes.registry;
    if (ask->bytes < 1 || ask->bytes > TY_MAX_ROW_BYTES || ask->rows > ty_answer_rows(ask->bytes))
        return false;
    pthread_mutex_lock(&registry->lock);
    const ty_registry_entry *entry = LIST_FIRST(&registry->entries);
    while (entry && entry->number != ask->storage)
        entry = LIST_NEXT(entry, list);
    bool valid = !entry || is_within(entry, ask);
    if (valid && entry && (!entry->on_gpu || entry->nic_reads)) {
        send_rows(proxy, to, entry, ask);
    } else {
        *served = 0;
        send_chunk(proxy, to, 0);
    }
    pthread_mutex_unlock(&registry->lock);
    return valid;
}

/* A rank makes one lookup at a time, so a burst has one status for all its answers: its tag. */
static bool serve_lookups(ty_proxy *proxy, ty_remote_rank *rank)
{
    const ty_pipe *asks = &rank->pipe_states[TY_PIPE_ASKS].config.in;
    const ty_pipe_state *pipe = &rank->pipe_states[TY_PIPE_ANSWERS];
    const ty_pipe *answers = &pipe->config.out;
    ty_commit commit = {.tag = 1};
    ty_slot_ref to;
    if (!open_burst(rank, TY_PIPE_ANSWERS, &to))
        return false;
    for (; answers->next < asks->next && answers->next - pipe->credited < answers->slots &&
           commit.items < TY_BURST_CHUNKS;
         commit.items++) {
        uint32_t slot = ty_slot_of(asks, answers->next);
        ty_ask ask;
        memcpy(&ask, ty_slot_at(asks, slot), sizeof ask);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the ring again */
        asks->freed[slot] = ty_pipe_tag(answers->next);
        if (!answer(proxy, to, &ask, &commit.tag)) {
            ty_drop_peer(proxy, rank, TY_FAULT_GARBLED);
            return true;
        }
    }
    if (commit.items)
        close_burst(proxy, to, commit);
    return commit.items != 0;
}

/* ---- All pipes ------------------------------------------------------------------------------ */

static bool has_open_pipes(const ty_remote_rank *rank)
{
    return rank->pipe_states && !rank->lost && !rank->closed;
}

/* Skips a peer whose writes are backed up. So bursts grow when the link is the bottleneck, and a
 * peer that accepts no writes cannot make the queue grow without bound. */
bool ty_pipes_progress(ty_proxy *proxy)
{
    bool moved = false;
    if (!proxy->setup.pipes.configs || proxy->close_message) /* its count of writes is final */
        return false;
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        if (!has_open_pipes(to) || to->first)
            continue;
        moved |= serve_lookups(proxy, to);
        for (int kind = 0; kind < TY_PIPES && !to->lost; kind++) {
            if (!to->pipe_states[kind].config.out.slots)
                continue;
            moved |= acknowledge(proxy, to, kind);
            while (send_burst(proxy, to, kind))
                moved = true;
        }
    }
    return moved;
}

bool ty_pipes_are_delivered(ty_proxy *proxy)
{
    for (const ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        for (int kind = 0; has_open_pipes(to) && kind < TY_PIPES; kind++) {
            const ty_pipe_state *pipe = &to->pipe_states[kind];
            if (ty_uses_data_ring(kind) && pipe->config.out.slots &&
                (pipe->acks != pipe->bursts_sent || next_label(&pipe->config.out)))
                return false;
        }
    }
    return true;
}

#include "net/proxy/pipes.h"

#include <stddef.h>
#include <string.h>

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

bool ty_open_burst(ty_remote_rank *rank, int kind, ty_slot_ref *to)
{
    const ty_pipe_state *pipe = &rank->pipe_states[kind];
    *to = ref_of(rank, kind, pipe->bursts_sent % TY_BURSTS);
    return pipe->bursts_sent - pipe->acks < TY_BURSTS;
}

void ty_send_chunk(ty_proxy *proxy, ty_slot_ref to, uint64_t bytes)
{
    ty_pipe_config *config = &ty_pipe_state_at(to)->config;
    bool is_data_ring = ty_uses_data_ring(to.lane - TY_FIRST_PIPE_LANE);
    const ty_region *region = &proxy->regions[is_data_ring ? TY_DATA_RINGS : TY_LOOKUP_RINGS];
    const uint8_t *slot = ty_slot_at(&config->out, ty_slot_of(&config->out, config->out.next++));
    ty_send_piece(
        proxy, to, TY_IMM_PAYLOAD,
        (ty_piece){.from = region,
                   .to = is_data_ring ? &to.rank->data_rings : &to.rank->lookup_rings,
                   .from_offset = (uint64_t)(slot - region->at),
                   .to_offset = config->remote_offset + (uint64_t)(slot - config->out.ring),
                   .bytes = bytes});
}

void ty_close_burst(ty_proxy *proxy, ty_slot_ref to, ty_commit commit)
{
    commit.writes = ty_slot_state_at(to)->written + 1;
    memcpy(ty_mailbox_with(proxy, TY_MAILBOXES_OUT, to.rank) + ty_commit_offset(proxy, to), &commit,
           sizeof commit);
    ty_send_from_mailbox(proxy, to, TY_IMM_COMMIT, ty_commit_offset(proxy, to), sizeof commit);
    ty_end_write(to.rank);
    ty_slot_state_at(to)->written = 0;
    ty_pipe_state_at(to)->bursts_sent++;
}

/* The chunks of a burst have the same `total`, which is sent as the commit record's tag. */
static bool send_burst(ty_proxy *proxy, ty_remote_rank *rank, int kind)
{
    const ty_pipe *out = &rank->pipe_states[kind].config.out;
    const ty_label *label = next_label(out);
    ty_slot_ref to;
    if (!label || !ty_open_burst(rank, kind, &to))
        return false;
    ty_commit commit = {.tag = label->total};
    for (; label && label->total == commit.tag && commit.items < TY_BURST_CHUNKS; commit.items++) {
        ty_send_chunk(proxy, to, label->bytes);
        label = next_label(out);
    }
    ty_close_burst(proxy, to, commit);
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

/* ---- Both ----------------------------------------------------------------------------------- */

bool ty_pipes_progress(ty_proxy *proxy, ty_remote_rank *rank)
{
    bool moved = false;
    for (int kind = 0; kind < TY_PIPES && !rank->lost; kind++) {
        if (!rank->pipe_states[kind].config.out.slots)
            continue;
        moved |= acknowledge(proxy, rank, kind);
        while (send_burst(proxy, rank, kind))
            moved = true;
    }
    return moved;
}

bool ty_pipes_are_delivered(ty_proxy *proxy)
{
    for (const ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++) {
        for (int kind = 0; ty_has_open_pipes(to) && kind < TY_PIPES; kind++) {
            const ty_pipe_state *pipe = &to->pipe_states[kind];
            if (ty_uses_data_ring(kind) && pipe->config.out.slots &&
                (pipe->acks != pipe->bursts_sent || next_label(&pipe->config.out)))
                return false;
        }
    }
    return true;
}

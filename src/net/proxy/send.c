#include "net/proxy/send.h"

#include <string.h>

#include "net/proxy/credits.h"
#include "net/proxy/inbox.h"
#include "net/proxy/writes.h"
#include "net/proxy/zero_copy.h"

#define COMMANDS_PER_PASS 256

/* These two describe the lane's previous round until this round's header has been sent. */
static int kind_of(const ty_proxy *proxy, int32_t lane)
{
    return (int)proxy->params[lane][TY_PARAM_KIND];
}

static int32_t top_k_of(const ty_proxy *proxy, int32_t lane)
{
    return (int32_t)proxy->params[lane][TY_PARAM_TOP_K];
}

static ty_slot_ref slot_for(const ty_proxy *proxy, ty_remote_rank *rank, const ty_command *command)
{
    int32_t batch_slot = ty_batch_slot(proxy->rounds[command->lane]);
    return (ty_slot_ref){rank, command->lane,
                         command->slot == TY_BATCH_SLOT ? batch_slot : command->slot};
}

/* `from` and `target` are offsets in the two NIC buffers. Returns whether the rows lay at `from`.
 */
static bool send_rows(ty_proxy *proxy, ty_slot_ref to, int region, uint64_t from, uint64_t target,
                      uint64_t bytes)
{
    const ty_region *source = &proxy->regions[region];
    const uint8_t **zero_copy = &ty_slot_state_at(to)->zero_copy;
    uint64_t links = proxy->map->remote.link_buffers;
    ty_piece piece = {.from = source,
                      .to =
                          target >= links ? &to.rank->keys.link_buffers : &to.rank->keys.nic_buffer,
                      .from_offset = from - (uint64_t)(source->at - proxy->setup.nic_buffer),
                      .to_offset = target - (target >= links ? links : 0),
                      .bytes = bytes};
    if (*zero_copy && region != TY_SEND_RING) {
        piece.from = proxy->transport->anywhere;
        piece.from_offset = (uintptr_t)*zero_copy;
        *zero_copy = NULL;
    }
    ty_send_piece(proxy, to, TY_IMM_PAYLOAD, &piece);
    return piece.from == source;
}

static void note_zero_copy(ty_proxy *proxy, const ty_command *command)
{
    ty_slot_state *state =
        ty_slot_state_at(slot_for(proxy, proxy->by_rank[command->peer], command));
    memcpy(&state->zero_copy, &command->result, sizeof state->zero_copy);
    proxy->has_zero_copied = true;
}

/* Ends a batch or a chunk: sends its control message, with the commit record that counts its
 * writes. */
static void send_message(ty_proxy *proxy, ty_slot_ref to, ty_commit commit)
{
    ty_slot_state *state = ty_slot_state_at(to);
    uint64_t bytes = ty_items_offset(proxy->map, to.slot) + (uint64_t)state->items * TY_ITEM_BYTES;
    uint64_t body = bytes - sizeof commit;
    bool one_write = bytes <= TY_SMALL_WRITE_BYTES;
    if (!one_write)
        ty_send_from_mailbox(proxy, to, TY_IMM_PAYLOAD, ty_commit_offset(proxy, to) + sizeof commit,
                             body);
    commit.items = state->items;
    ty_send_commit(proxy, to, commit, one_write ? body : 0);
    state->items = 0;
}

/* ---- Chunks --------------------------------------------------------------------------------- */

/* The call that a chunk's command is of. Results are chunked as their home's tokens are. */
static ty_chunk_sequence sequence_in(const ty_proxy *proxy, const ty_command *command)
{
    return ty_chunk_sequence_of(proxy->map, proxy->params[command->lane], command->chunk.tokens,
                                command->chunk.flags, proxy->rounds[command->lane]);
}

static void send_next_chunk(ty_proxy *proxy, ty_slot_ref to, const ty_chunk *chunk)
{
    ty_chunk_sequence *out = &ty_lane_state_at(to)->out;
    bool is_due = ++out->next % ty_credit_chunks(&out->ring) == 0 || out->next == out->ring.chunks;
    ty_slot_state_at(to)->is_built = false;
    if (is_due || ty_slot_state_at(to)->items) {
        send_message(proxy, to, (ty_commit){.tag = chunk->tag, .empties = out->empties});
        out->empties = 0;
    } else {
        out->empties++;
    }
}

/* A chunk's rows have gone, and its items are complete. A GPU finishes chunks in any order, but
 * their messages go in order, since each stands for the empty chunks before it. */
static void end_chunk(ty_proxy *proxy, ty_slot_ref to, const ty_chunk_sequence *sequence)
{
    ty_lane_state *state = ty_lane_state_at(to);
    if (state->out.round != sequence->round)
        state->out = *sequence;
    ty_slot_state_at(to)->is_built = true;
    while (state->out.next < state->out.ring.chunks) {
        ty_chunk chunk = ty_chunk_of(&state->out.ring, state->out.round, state->out.next);
        to.slot = ty_message_slot(&chunk);
        if (!ty_slot_state_at(to)->is_built)
            return;
        send_next_chunk(proxy, to, &chunk);
    }
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

static void list_choices(const ty_proxy *proxy, int32_t lane, const ty_chunk *chunk)
{
    const ty_islands *islands = proxy->setup.islands;
    bool is_relayed = islands->route == TY_ROUTE_RELAYED;
    int32_t top_k = top_k_of(proxy, lane);
    const ty_route_entry *entry = ty_route_entries_at(&proxy->map->remote, proxy->control, lane) +
                                  (int64_t)(chunk->first - chunk->shift) * top_k;
    for (int32_t token = chunk->first; token < chunk->end; token++) {
        for (int32_t slot = 0; slot < top_k; slot++, entry++) {
            int32_t reader = entry->seat.rank;
            ty_remote_rank *relay = reader < 0 ? NULL : proxy->relay_for[reader];
            if (!relay)
                continue;
            *relay->next_route++ =
                (ty_wire_route){(uint32_t)token * TY_MAX_TOP_K + (uint32_t)slot,
                                (int16_t)(is_relayed ? islands->position[reader] : 0),
                                entry->seat.local, entry->side};
            relay->tokens += relay->token != token;
            relay->token = token;
        }
    }
}

static ty_wire_route *routes_for(const ty_proxy *proxy, ty_slot_ref to)
{
    return (ty_wire_route *)ty_items_with(proxy, TY_MAILBOXES_OUT, to);
}

/* The device has packed the rows as ty_packed_tokens_offset says, so each link takes one write. */
static void send_tokens(ty_proxy *proxy, const ty_command *command, const ty_chunk *chunk)
{
    const ty_remote_map *remote = &proxy->map->remote;
    int32_t lane = command->lane, spread = ty_spread(proxy->map, top_k_of(proxy, lane));
    uint64_t pitch = proxy->params[lane][TY_PARAM_PITCH];
    uint64_t from = ty_packed_tokens_offset(remote, lane) +
                    (uint64_t)(chunk->first - chunk->shift) * (uint64_t)spread * pitch;
    ty_remote_rank *end = proxy->peers + proxy->num_peers;
    for (ty_remote_rank *relay = proxy->peers; relay < end; relay++) {
        if (!relay->is_our_relay)
            continue;
        relay->next_route = routes_for(proxy, slot_for(proxy, relay, command));
        relay->token = -1;
        relay->tokens = 0;
    }
    list_choices(proxy, lane, chunk);
    for (ty_remote_rank *relay = proxy->peers; relay < end; relay++) {
        if (!relay->is_our_relay)
            continue;
        ty_slot_ref to = slot_for(proxy, relay, command);
        ty_slot_state_at(to)->items = (int32_t)(relay->next_route - routes_for(proxy, to));
        uint64_t rows = (uint64_t)relay->tokens;
        uint64_t target =
            ty_recv_buffer_offset(remote, lane, relay->link) + (uint64_t)chunk->link_first * pitch;
        if (send_rows(proxy, to, TY_NIC_BUFFER, from, target, rows * pitch))
            from += rows * pitch;
        ty_add_to_total(&proxy->setup.totals->rows[TY_KIND_DISPATCH], rows);
    }
}

static bool has_busy_link(const ty_proxy *proxy, int32_t lane)
{
    for (const ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++)
        if (to->is_our_relay && !to->lane_states[lane].is_idle)
            return true;
    return false;
}

static void send_published(ty_proxy *proxy, const ty_command *command)
{
    /* Then the device waits for nothing from here, and may have rewritten the routing already. */
    if (!has_busy_link(proxy, command->lane))
        return;
    ty_chunk_sequence sequence = sequence_in(proxy, command);
    ty_chunk chunk = ty_chunk_of(&sequence.ring, sequence.round, command->index);
    send_tokens(proxy, command, &chunk);
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++)
        if (to->is_our_relay && !to->lane_states[command->lane].is_idle)
            end_chunk(proxy, slot_for(proxy, to, command), &sequence);
}

/* ---- Combine -------------------------------------------------------------------------------- */

/* False if the mailbox is full. That takes a home whose chunks are longer than its routing allows.
 */
static bool list_result(const ty_proxy *proxy, ty_slot_ref to, ty_wire_result item)
{
    int32_t *items = &ty_slot_state_at(to)->items;
    uint64_t offset = ty_commit_offset(proxy, to) + ty_items_offset(proxy->map, to.slot) +
                      (uint64_t)*items * sizeof item;
    if (offset + sizeof item > proxy->message_offsets[to.lane][TY_SLOTS])
        return false;
    *(ty_wire_result *)(ty_mailbox_with(proxy, TY_MAILBOXES_OUT, to.rank) + offset) = item;
    ++*items;
    return true;
}

static void take_result(ty_proxy *proxy, const ty_command *command)
{
    const ty_remote_map *remote = &proxy->map->remote;
    ty_slot_ref to = slot_for(proxy, proxy->by_rank[command->peer], command);
    ty_slot_state *state = ty_slot_state_at(to);
    uint32_t first = command->result.packed_first, end = command->result.packed_end;
    uint64_t pitch = (uint64_t)command->lines * TY_LINE;
    proxy->kinds[to.lane] = TY_KIND_COMBINE;
    if (!list_result(proxy, to,
                     (ty_wire_result){command->index, first < end ? first : TY_NOT_PACKED,
                                      command->result.side}))
        ty_drop_peer(proxy, to.rank, TY_FAULT_GARBLED);
    if (first < end) {
        state->packed_first = state->packed_end ? TY_MIN(state->packed_first, first) : first;
        state->packed_end = TY_MAX(state->packed_end, end);
    }
    if (pitch)
        send_rows(proxy, to, TY_SEND_RING, ty_send_ring_offset(remote, proxy->taken),
                  ty_nic_slot_offset(remote, to.lane, pitch, command->index), pitch);
    ty_add_to_total(&proxy->setup.totals->rows[TY_KIND_COMBINE], command->has & TY_HAS_ROW);
}

static void send_packed_results(ty_proxy *proxy, ty_slot_ref to)
{
    const ty_remote_map *remote = &proxy->map->remote;
    ty_slot_state *state = ty_slot_state_at(to);
    uint64_t first = (uint64_t)state->packed_first * TY_LINE;
    send_rows(proxy, to, TY_LINK_BUFFERS,
              ty_results_out_offset(remote, to.lane, to.rank->its_link) + first,
              ty_results_in_offset(remote, to.lane, to.rank->return_link) + first,
              (uint64_t)state->packed_end * TY_LINE - first);
    state->packed_first = state->packed_end = 0;
}

static void send_returned(ty_proxy *proxy, const ty_command *command)
{
    ty_chunk_sequence sequence = sequence_in(proxy, command);
    ty_slot_ref to = slot_for(proxy, proxy->by_rank[command->peer], command);
    send_packed_results(proxy, to);
    end_chunk(proxy, to, &sequence);
}

/* ---- Both ----------------------------------------------------------------------------------- */

/* Returns the tokens that the relay's readers get, together. A combine's counts are only those. */
static int32_t write_counts(const ty_proxy *proxy, ty_slot_ref to)
{
    const ty_window_map *map = proxy->map;
    const int32_t *sent =
        ty_remote_sent_at(&map->remote, proxy->control, to.lane, proxy->rounds[to.lane]);
    int32_t *counts =
        (int32_t *)(ty_message_with(proxy, TY_MAILBOXES_OUT, to) + sizeof(ty_round_mailbox));
    ty_ranks readers = ty_relay_readers(proxy->setup.islands, to.rank->rank);
    int32_t arrivals = 0;
    for (int32_t i = 0; i < readers.count; i++, counts += map->local_experts + 1) {
        if (kind_of(proxy, to.lane) == TY_KIND_DISPATCH)
            memcpy(counts, sent + ty_expert_bin(map, (ty_seat){(int16_t)readers.at[i], 0}),
                   (size_t)map->local_experts * sizeof *counts);
        counts[map->local_experts] = sent[ty_rank_bin(map, readers.at[i])];
        arrivals = (int32_t)TY_MIN((int64_t)arrivals + counts[map->local_experts], INT32_MAX);
    }
    return arrivals;
}

static void send_header_to(ty_proxy *proxy, ty_slot_ref to, const ty_header *own)
{
    ty_header header = *own;
    ty_lane_state *state = ty_lane_state_at(to);
    uint64_t round = proxy->rounds[to.lane];
    if (header.fault.code == TY_FAULT_NONE && kind_of(proxy, to.lane) < TY_KINDS) {
        header.arrivals = write_counts(proxy, to);
        state->is_idle = header.arrivals == 0;
        if (kind_of(proxy, to.lane) == TY_KIND_COMBINE)
            state->in = ty_chunk_sequence_of(
                proxy->map, header.params, state->is_idle ? 0 : header.tokens, header.flags, round);
    }
    memcpy(ty_message_with(proxy, TY_MAILBOXES_OUT, to) + offsetof(ty_round_mailbox, header),
           &header, sizeof header);
    send_packed_results(proxy, to);
    send_message(proxy, to, (ty_commit){.tag = ty_tag(round, 0)});
    if (!proxy->map->remote.overlaps) /* for the `done` to come, after the call */
        ty_count_write(proxy, to.lane);
}

static void send_header(ty_proxy *proxy, const ty_command *command)
{
    int32_t lane = command->lane;
    uint64_t round = proxy->header_round[lane] = proxy->rounds[lane];
    ty_header header = *ty_remote_header_at(&proxy->map->remote, proxy->control, lane, round);
    proxy->repeats[lane] = proxy->params[lane][TY_PARAM_KIND] == header.params[TY_PARAM_KIND];
    memcpy(proxy->params[lane], header.params, sizeof header.params);
    proxy->kinds[lane] = header.params[TY_PARAM_KIND];
    ty_chunk batch = ty_whole_batch(round, header.tokens);
    if (header.fault.code == TY_FAULT_NONE && kind_of(proxy, lane) == TY_KIND_DISPATCH &&
        !(header.flags & TY_HEADER_CHUNKED))
        send_tokens(proxy, command, &batch);
    for (ty_remote_rank *to = proxy->peers; to < proxy->peers + proxy->num_peers; to++)
        if (to->is_our_relay)
            send_header_to(proxy, slot_for(proxy, to, command), &header);
    proxy->told[lane] = round - 1;
}

/* Where rounds overlap, `done` goes unasked only if the next call is likely to need it. */
static void finish_round(ty_proxy *proxy, int32_t lane)
{
    uint64_t round = proxy->rounds[lane]++;
    /* Pairs with the acquire in ty_readers_are_done, here and in the neighbours' proxies. Unless
     * rounds overlap, the order between the two comes from the network: the header checked there
     * answers the `done` sent below. */
    __atomic_store_n(&proxy->control->finished[lane], round, __ATOMIC_SEQ_CST);
    if (!proxy->map->remote.overlaps || proxy->repeats[lane] || kind_of(proxy, lane) >= TY_KINDS)
        ty_tell_done(proxy, lane);
}

const ty_command *ty_next_command(const ty_proxy *proxy)
{
    const ty_command *command = ty_command_at(&proxy->map->remote, proxy->control, proxy->taken);
    uint64_t end = __atomic_load_n(&command->end, __ATOMIC_ACQUIRE); /* with the device's release */
    return (uint32_t)end == (uint32_t)proxy->taken + 1 ? command : NULL;
}

bool ty_take_commands(ty_proxy *proxy)
{
    int32_t taken = 0;
    for (const ty_command *command; taken < COMMANDS_PER_PASS && (command = ty_next_command(proxy));
         taken++) {
        switch (command->what) {
        case TY_COMMAND_HEADER: send_header(proxy, command); break;
        case TY_COMMAND_PUBLISHED: send_published(proxy, command); break;
        case TY_COMMAND_RESULT: take_result(proxy, command); break;
        case TY_COMMAND_RETURNED: send_returned(proxy, command); break;
        case TY_COMMAND_ZERO_COPY: note_zero_copy(proxy, command); break;
        case TY_COMMAND_ASK: ty_tell_done(proxy, command->lane); break;
        default: finish_round(proxy, command->lane); break;
        }
        proxy->taken = command->end;
    }
    return taken > 0;
}

#include "net/proxy/inbox.h"

#include <string.h>

#include "protocol/rules.h"

static bool within(int64_t value, int64_t least, int64_t most)
{
    return value >= least && value <= most;
}

/* How many tokens of that call a lane holds at once. */
static int32_t room_in(const ty_window_map *map, const uint32_t *params)
{
    return ty_lane_tokens(map, (int)params[TY_PARAM_KIND], params[TY_PARAM_PITCH],
                          (int32_t)params[TY_PARAM_TOP_K]);
}

ty_chunk_sequence ty_chunk_sequence_of(const ty_window_map *map, const uint32_t *params,
                                       int32_t tokens, uint32_t flags, uint64_t round)
{
    int kind = (int)params[TY_PARAM_KIND];
    return (ty_chunk_sequence){.kind = kind,
                               .round = round,
                               .top_k = (int32_t)params[TY_PARAM_TOP_K],
                               .pitch = params[TY_PARAM_PITCH],
                               .ring =
                                   ty_home_ring(map, kind, room_in(map, params), tokens, flags)};
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

/* How many experts a reader has. A routing mask uses expert 0 even for a rank that has none. */
static int32_t experts_on(const ty_proxy *proxy, const ty_header *header, int32_t reader)
{
    const int16_t *held = proxy->setup.held;
    int32_t experts = (int32_t)header->params[TY_PARAM_EXPERTS];
    int32_t count = held ? held[reader] : ty_contiguous_count(experts, proxy->map->ranks, reader);
    return TY_MAX(count, header->params[TY_PARAM_LAYOUT] == TY_LAYOUT_RANK);
}

/* Checks the counts and copies them to the inboxes. Readers size their outputs by them, so every
 * token must have at least one row. */
static bool read_counts(const ty_proxy *proxy, ty_slot_ref from, const ty_header *header)
{
    ty_lane_state *lane_state = ty_lane_state_at(from);
    int32_t experts = proxy->map->local_experts;
    size_t bytes = (size_t)proxy->readers.count * (size_t)(experts + 1) * sizeof(int32_t);
    memcpy(lane_state->expected,
           ty_message_with(proxy, TY_MAILBOXES_IN, from) + sizeof(ty_round_mailbox), bytes);
    lane_state->choices = 0;
    memset(lane_state->seen, 0, bytes);

    const int32_t *counts = lane_state->expected;
    for (int32_t i = 0; i < proxy->readers.count; i++, counts += experts + 1) {
        int32_t reader = proxy->readers.at[i], held = experts_on(proxy, header, reader);
        int32_t *to =
            ty_counts_at(proxy->map, ty_inbox_of(proxy, reader, from.lane), from.rank->rank);
        int64_t arrivals = counts[experts], rows = 0;
        for (int32_t expert = 0; expert < experts; expert++) {
            if (!within(counts[expert], 0, expert < held ? INT32_MAX : 0))
                return false;
            rows += to[expert] = counts[expert];
        }
        if (!within(arrivals, 0, header->tokens) ||
            !within(rows, arrivals, arrivals * lane_state->in.top_k))
            return false;
    }
    return true;
}

/* A control message's choices, while they are being turned into inbox entries. */
typedef struct listing {
    ty_slot_ref from;
    int32_t first_entry;
    int32_t *entries; /* [readers]: how many this control message has made so far */
    /* One token: its row, and its choices. */
    int32_t token, row, choices;
    ty_wire_route routes[TY_MAX_TOP_K];
} listing;

/* Increments one of a reader's counters and returns its old value; -1 if that would exceed the
 * count that the sender announced. */
static int32_t take_index(const ty_proxy *proxy, ty_lane_state *lane_state, int32_t reader,
                          int32_t counter)
{
    int32_t at = reader * (proxy->map->local_experts + 1) + counter;
    return lane_state->seen[at] < lane_state->expected[at] ? lane_state->seen[at]++ : -1;
}

/* Writes the token's inbox entry for the reader of its first choice, and takes that reader's
 * choices off the list. */
static bool write_entry(const ty_proxy *proxy, listing *list)
{
    const ty_window_map *map = proxy->map;
    ty_lane_state *lane_state = ty_lane_state_at(list->from);
    int32_t reader = list->routes[0].reader, others = 0;
    if (!within(reader, 0, proxy->readers.count - 1))
        return false;
    ty_entry *entry =
        ty_entry_at(map, ty_inbox_of(proxy, proxy->readers.at[reader], list->from.lane),
                    list->from.rank->rank, list->first_entry + list->entries[reader]++);
    ty_entry made = {list->token, 0, take_index(proxy, lane_state, reader, map->local_experts),
                     list->row};
    int32_t first_choice = lane_state->choices;
    for (int32_t i = 0; i < list->choices; i++) {
        ty_wire_route route = list->routes[i];
        if (route.reader != reader) {
            list->routes[others++] = route;
            continue;
        }
        int32_t slot = (int32_t)(route.choice % TY_MAX_TOP_K);
        if (slot >= lane_state->in.top_k || !within(route.expert, 0, map->local_experts - 1))
            return false;
        int32_t ordinal = take_index(proxy, lane_state, reader, route.expert);
        if (ordinal < 0)
            return false;
        ty_entry_slots(entry)[slot] =
            (ty_entry_slot){route.expert, ordinal, route.side, first_choice};
        lane_state->choices++;
        made.slots |= 1U << slot;
    }
    list->choices = others;
    *entry = made;
    return made.position >= 0;
}

/* Writes all of the token's entries. */
static bool end_token(const ty_proxy *proxy, listing *list, const ty_chunk *chunk)
{
    if (!within(list->token, chunk->first, chunk->end - 1) ||
        list->row >= chunk->link_first + chunk->link_tokens)
        return false;
    while (list->choices)
        if (!write_entry(proxy, list))
            return false;
    list->row++;
    return true;
}

/* Choices must ascend within the chunk, which bounds the number of entries and rows. */
static bool read_tokens(const ty_proxy *proxy, ty_slot_ref from, const ty_chunk *chunk,
                        int32_t items, int32_t *entries)
{
    ty_lane_state *lane_state = ty_lane_state_at(from);
    const uint8_t *item = ty_items_with(proxy, TY_MAILBOXES_IN, from);
    int64_t most_tokens = TY_MIN(chunk->end - chunk->first, chunk->link_tokens), last = -1;
    listing list; /* its routes are too many to clear */
    list.from = from;
    list.entries = entries;
    list.first_entry = list.row = chunk->link_first;
    list.token = list.choices = 0;
    memset(entries, 0, (size_t)proxy->readers.count * sizeof *entries);
    if (!within(items, 0, most_tokens * lane_state->in.top_k))
        return false;
    for (ty_wire_route route; items--; item += sizeof route) {
        memcpy(&route, item, sizeof route);
        int32_t token = (int32_t)(route.choice / TY_MAX_TOP_K);
        if (route.choice <= last ||
            (list.choices && token != list.token && !end_token(proxy, &list, chunk)))
            return false;
        last = route.choice;
        list.token = token;
        list.routes[list.choices++] = route;
    }
    if (list.choices && !end_token(proxy, &list, chunk))
        return false;
    /* A row that was counted but never listed would leave a hole in the reader's plan. */
    size_t counters = (size_t)proxy->readers.count * (size_t)(proxy->map->local_experts + 1);
    return chunk->end < lane_state->in.ring.tokens ||
           memcmp(lane_state->seen, lane_state->expected, counters * sizeof *lane_state->seen) == 0;
}

/* ---- Combine -------------------------------------------------------------------------------- */

/* Notes where each result lies, and its side value. */
static bool read_results(const ty_proxy *proxy, ty_slot_ref from, const ty_chunk *chunk,
                         const ty_chunk_sequence *call, int32_t items)
{
    const ty_window_map *map = proxy->map;
    int32_t top_k = call->top_k, first = (chunk->first - chunk->shift) * top_k;
    int32_t tokens = chunk->end - chunk->first;
    const uint8_t *at = ty_items_with(proxy, TY_MAILBOXES_IN, from);
    uint8_t *inbox = ty_inbox_of(proxy, proxy->setup.rank, from.lane);
    uint64_t packed = ty_results_in_offset(&map->remote, from.lane, from.rank->its_return_link);
    if (!within(items, 0, (int64_t)TY_MIN(tokens, chunk->link_tokens) * top_k))
        return false;
    for (ty_wire_result item; items--; at += sizeof item) {
        memcpy(&item, at, sizeof item);
        uint64_t offset = (uint64_t)item.line * TY_LINE;
        bool is_packed = item.line != TY_NOT_PACKED;
        if (!within((int64_t)item.index - first, 0, (int64_t)tokens * top_k - 1) ||
            (is_packed && offset + call->pitch > map->remote.link_result_bytes))
            return false;
        offset = is_packed ? packed + offset
                           : ty_nic_slot_offset(&map->remote, from.lane, call->pitch, item.index);
        ty_result_lines_at(map, inbox)[item.index] = (uint32_t)(offset / TY_LINE);
        ty_sides_at(map, inbox, item.index / top_k)[item.index % top_k] = item.side;
    }
    return true;
}

/* ---- Both ----------------------------------------------------------------------------------- */

static bool is_chunk_size(const ty_window_map *map, const ty_header *header)
{
    const uint32_t *params = header->params;
    int32_t longest = ty_longest_chunk(map, (int)params[TY_PARAM_KIND], params[TY_PARAM_PITCH],
                                       (int32_t)params[TY_PARAM_TOP_K], header->tokens);
    uint32_t chosen = header->flags >> TY_HEADER_CHUNK_SHIFT;
    return within(chosen, longest != 0, longest) && (chosen & (chosen - 1)) == 0;
}

/* Checks ranges only. The reader compares the parameters with its own before it reads anything. */
static bool is_in_range(const ty_proxy *proxy, const ty_header *header)
{
    const ty_window_map *map = proxy->map;
    const uint32_t *params = header->params;
    if (header->fault.code != TY_FAULT_NONE)
        return within(header->fault.code, TY_FAULT_ARGUMENT, TY_FAULT_OLD_PLAN) &&
               within(header->fault.rank, 0, map->ranks - 1);
    if (params[TY_PARAM_KIND] >= TY_KINDS) /* a transfer, whose parameters index nothing */
        return params[TY_PARAM_KIND] < TY_ROUND_KINDS;
    uint32_t flags = header->flags % (1U << TY_HEADER_CHUNK_SHIFT);
    return !(flags & ~(uint32_t)(TY_HEADER_CHUNKED | TY_HEADER_SIDE | TY_HEADER_GONE)) &&
           within(params[TY_PARAM_TOP_K], 1, map->top_k) &&
           within(params[TY_PARAM_EXPERTS], 1, TY_MAX_EXPERTS) && params[TY_PARAM_PITCH] > 0 &&
           params[TY_PARAM_PITCH] % TY_LINE == 0 && within(header->tokens, 0, TY_MAX_TOKENS) &&
           room_in(map, params) > 0 && is_chunk_size(map, header);
}

/* This rank's device acquires their `done` before it releases its next header's command, so from
 * then on no header waits for a neighbour's proxy. */
bool ty_readers_are_done(const ty_proxy *proxy, int32_t lane, uint64_t round)
{
    if (proxy->header_round[lane] == round + 1)
        return true;
    for (int32_t i = 0; i < proxy->readers.count; i++) {
        const uint64_t *finished =
            &proxy->setup.control_blocks[proxy->readers.at[i]]->finished[lane];
        if (__atomic_load_n(finished, __ATOMIC_ACQUIRE) != round) /* pairs with finish_round */
            return false;
    }
    return true;
}

/* A link that gets none of its home's tokens has no chunks, and the header is changed to say so. */
static bool read_batch(const ty_proxy *proxy, ty_slot_ref from, ty_header *header)
{
    ty_lane_state *lane_state = ty_lane_state_at(from);
    int32_t room = room_in(proxy->map, header->params), entries[TY_MAX_RANKS];
    int32_t items = ty_slot_state_at(from)->commit.items;
    ty_chunk_sequence call = ty_chunk_sequence_of(proxy->map, header->params, header->tokens,
                                                  header->flags, lane_state->header_round);
    if (call.kind == TY_KIND_COMBINE) {
        ty_chunk slots = ty_whole_batch(0, proxy->map->remote.route == TY_ROUTE_DIRECT ? room : 0);
        if (header->arrivals == 0)
            header->tokens = 0;
        return read_results(proxy, from, &slots, &call, items);
    }
    lane_state->in = call;
    if (!read_counts(proxy, from, header))
        return false;
    if (header->arrivals == 0)
        header->flags &= ~(uint32_t)TY_HEADER_CHUNKED;
    if (header->flags & TY_HEADER_CHUNKED)
        return true;
    ty_chunk batch = ty_whole_batch(0, header->tokens);
    lane_state->in.ring.chunks = 0;
    return (header->tokens <= room || items == 0) &&
           read_tokens(proxy, from, &batch, items, entries);
}

/* Which reader is signalled at each step. This rank comes last: once signalled it may finish and
 * close, and its neighbours take that to mean that nothing more will come through this relay. */
static int32_t delivery_order(const ty_proxy *proxy, ty_ranks readers, int32_t step)
{
    int32_t own = readers.count > 1 ? proxy->setup.islands->position[proxy->setup.rank] : 0;
    return own + 1 + step - (own + 1 + step < readers.count ? 0 : readers.count);
}

bool ty_read_header(ty_proxy *proxy, ty_slot_ref from)
{
    ty_lane_state *lane_state = ty_lane_state_at(from);
    int32_t writer = from.rank->rank, experts = proxy->map->local_experts;
    uint64_t tag = ty_tag(++lane_state->header_round, 0);
    ty_header header;
    memcpy(&header,
           ty_message_with(proxy, TY_MAILBOXES_IN, from) + offsetof(ty_round_mailbox, header),
           sizeof header);
    bool has_batch = header.fault.code == TY_FAULT_NONE && header.params[TY_PARAM_KIND] < TY_KINDS;
    if (!from.rank->we_relay || ty_slot_state_at(from)->commit.tag != tag ||
        !is_in_range(proxy, &header) || (has_batch && !read_batch(proxy, from, &header)))
        return false;

    uint64_t now = ty_arrival_time(proxy);
    header.flags &= ~(uint32_t)TY_HEADER_GONE; /* only the local host may set this flag */
    for (int32_t step = 0; step < proxy->readers.count; step++) {
        int32_t i = delivery_order(proxy, proxy->readers, step), reader = proxy->readers.at[i];
        uint8_t *inbox = ty_inbox_of(proxy, reader, from.lane);
        ty_header *to = ty_header_at(inbox, writer);
        size_t body = offsetof(ty_header, buffer_offset);
        memcpy((uint8_t *)to + body, (const uint8_t *)&header + body, sizeof header - body);
        to->arrivals = lane_state->expected[i * (experts + 1) + experts];
        ty_record_arrival_time(proxy, inbox, writer, TY_WAIT_HEADER, now);
        ty_deliver(proxy, reader, writer, &to->tag, tag);
    }
    return true;
}

bool ty_read_chunk(ty_proxy *proxy, ty_slot_ref from, const ty_chunk *chunk, int32_t items)
{
    const ty_chunk_sequence *sequence = &ty_lane_state_at(from)->in;
    bool dispatches = sequence->kind == TY_KIND_DISPATCH;
    ty_ranks readers = ty_readers_of(proxy, sequence->kind);
    int32_t entries[TY_MAX_RANKS];
    if (!(dispatches ? read_tokens(proxy, from, chunk, items, entries)
                     : read_results(proxy, from, chunk, sequence, items)))
        return false;
    for (int32_t step = 0; step < readers.count; step++) {
        int32_t i = delivery_order(proxy, readers, step);
        ty_ready *ready = ty_ready_at(proxy->map, ty_inbox_of(proxy, readers.at[i], from.lane),
                                      from.rank->rank, chunk->slot);
        ready->entries = dispatches ? entries[i] : 0;
        ty_deliver(proxy, readers.at[i], from.rank->rank, &ready->tag, chunk->tag);
    }
    return true;
}

/* A notice goes to this relay's readers if it receives from that rank. Otherwise it goes only to
 * this rank, if they have pipes: the relay that would have passed it on may have closed. */
void ty_deliver_notice(const ty_proxy *proxy, const ty_remote_rank *from, uint64_t notice)
{
    ty_ranks readers =
        from->we_relay ? proxy->readers : (ty_ranks){&proxy->setup.rank, from->pipe_states != NULL};
    for (int32_t i = 0; i < readers.count; i++) {
        int32_t reader = readers.at[i];
        ty_notices *notices = ty_notices_at(proxy->setup.inboxes[reader], from->rank);
        ty_deliver(proxy, reader, TY_WAKE_FOR_ANY, ty_notice_word(notices, notice), notice);
    }
}

void ty_drop_peer(ty_proxy *proxy, ty_remote_rank *rank, int32_t code)
{
    if (!rank->lost && !rank->has_notice)
        ty_deliver_notice(proxy, rank, ty_notice_of(code, rank->rank));
    rank->lost = true;
}

/* From a far rank's letters to its readers' inboxes. A device believes its inbox, and uses the
 * numbers there as indices, so all of them are checked here or counted afresh. The sender can write
 * to its folder at any time: every byte is copied once, and only the copy is used. */
#include <stddef.h>
#include <string.h>

#include "net/proxy/state.h"

static const uint8_t *sheet_from(const ty_courier *courier, ty_spot from)
{
    return ty_folder_with(courier, TY_FOLDERS_IN, from.rank) + ty_sheet_at(courier->map, from.lane);
}

static bool within(int64_t value, int64_t least, int64_t most)
{
    return value >= least && value <= most;
}

static int32_t room_in(const ty_window_map *map, const ty_header *header)
{
    return ty_call_room(map, (int)header->terms[TY_TERM_KIND], header->terms[TY_TERM_PITCH],
                        (int32_t)header->terms[TY_TERM_TOP_K]);
}

ty_stream ty_stream_after(const ty_window_map *map, const ty_header *header, uint64_t round)
{
    int kind = (int)header->terms[TY_TERM_KIND];
    return (ty_stream){.kind = kind,
                       .round = round,
                       .top_k = (int32_t)header->terms[TY_TERM_TOP_K],
                       .ring = ty_ring_of(map, kind, room_in(map, header), header->tokens)};
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

/* A mask names expert 0 even on a rank that has none, where nothing is made of it. */
static int32_t experts_on(const ty_courier *courier, const ty_header *header, int32_t reader)
{
    const int16_t *held = courier->setup.held;
    int32_t experts = (int32_t)header->terms[TY_TERM_EXPERTS];
    int32_t count = held ? held[reader] : ty_contiguous_count(experts, courier->map->ranks, reader);
    return TY_MAX(count, header->terms[TY_TERM_LAYOUT] == TY_LAYOUT_RANK);
}

/* A reader sizes its output by these, so no arrival may be without a row. */
static bool read_counts(const ty_courier *courier, ty_spot from, const ty_header *header)
{
    ty_track *track = &from.rank->tracks[from.lane];
    int32_t experts = courier->map->local_experts;
    size_t bytes = (size_t)courier->behind.count * (size_t)(experts + 1) * sizeof(int32_t);
    memcpy(track->promised, sheet_from(courier, from) + sizeof(ty_sheet), bytes);
    memset(track->seen, 0, bytes);

    const int32_t *counts = track->promised;
    for (int32_t i = 0; i < courier->behind.count; i++, counts += experts + 1) {
        int32_t reader = courier->behind.at[i], held = experts_on(courier, header, reader);
        int64_t arrivals = counts[experts], rows = 0;
        for (int32_t expert = 0; expert < experts; expert++) {
            if (!within(counts[expert], 0, expert < held ? INT32_MAX : 0))
                return false;
            rows += counts[expert];
        }
        if (!within(arrivals, 0, header->tokens) ||
            !within(rows, arrivals, arrivals * track->stream.top_k))
            return false;
        memcpy(ty_counts_at(courier->map, ty_inbox_of(courier, reader, from.lane), from.rank->rank),
               counts, (size_t)experts * sizeof *counts);
    }
    return true;
}

/* One token of a letter, on its way into the entries of its readers. */
typedef struct listing {
    ty_spot from;
    int32_t token, row;
    int32_t first_entry;
    int32_t *entries; /* [behind]: made for each reader from this letter */
    ty_wish wishes[TY_MAX_TOP_K];
} listing;

/* Takes the next number from one of a reader's counters, or -1 if it has had all it was promised.
 */
static int32_t count_off(const ty_courier *courier, ty_track *track, int32_t reader,
                         int32_t counter)
{
    int32_t at = reader * (courier->map->local_experts + 1) + counter;
    return track->seen[at] < track->promised[at] ? track->seen[at]++ : -1;
}

/* Makes the entry for the reader of slot `first`, and strikes out all of that reader's wishes. */
static bool list_token(const ty_courier *courier, listing *token, int32_t first)
{
    const ty_window_map *map = courier->map;
    ty_track *track = &token->from.rank->tracks[token->from.lane];
    int32_t reader = token->wishes[first].reader;
    if (!within(reader, 0, courier->behind.count - 1))
        return false;
    ty_entry *entry =
        ty_entry_at(map, ty_inbox_of(courier, courier->behind.at[reader], token->from.lane),
                    token->from.rank->rank, token->first_entry + token->entries[reader]++);
    ty_entry made = {token->token, 0, count_off(courier, track, reader, map->local_experts),
                     token->row};
    for (int32_t slot = first; slot < track->stream.top_k; slot++) {
        ty_wish *wish = &token->wishes[slot];
        if (wish->reader != reader)
            continue;
        if (!within(wish->expert, 0, map->local_experts - 1))
            return false;
        int32_t ordinal = count_off(courier, track, reader, wish->expert);
        if (ordinal < 0)
            return false;
        ty_entry_slots(entry)[slot] = (ty_entry_slot){wish->expert, ordinal, wish->side, 0};
        made.slots |= 1U << slot;
        wish->reader = -1;
    }
    *entry = made;
    return made.position >= 0;
}

/* Ascending tokens of the chunk are too few to overrun its entries or its rows. */
// NOLINTNEXTLINE(readability-non-const-parameter): list_token counts in `entries`
static bool read_tokens(const ty_courier *courier, ty_spot from, const ty_chunk *chunk,
                        int32_t *entries)
{
    ty_track *track = &from.rank->tracks[from.lane];
    int32_t first = chunk->first - chunk->shift, items = ty_cell_at(from)->head.items;
    int32_t top_k = track->stream.top_k, least = chunk->first;
    const uint8_t *item = sheet_from(courier, from) + ty_chunk_items(courier->map, first);
    listing token = {.from = from, .row = first, .first_entry = first, .entries = entries};
    memset(entries, 0, (size_t)courier->behind.count * sizeof *entries);
    if (!within(items, 0, chunk->end - chunk->first))
        return false;
    for (; token.row < first + items; token.row++, item += ty_item_bytes(TY_KIND_DISPATCH, top_k)) {
        memcpy(&token.token, item, sizeof token.token);
        memcpy(token.wishes, item + sizeof token.token, (size_t)top_k * sizeof *token.wishes);
        if (!within(token.token, least, chunk->end - 1))
            return false;
        least = token.token + 1;
        for (int32_t slot = 0; slot < top_k; slot++)
            if (token.wishes[slot].reader != -1 && !list_token(courier, &token, slot))
                return false;
    }
    /* A row that was promised and never listed would leave a hole in the reader's plan. */
    size_t counters = (size_t)courier->behind.count * (size_t)(courier->map->local_experts + 1);
    return chunk->end < track->stream.ring.tokens ||
           memcmp(track->seen, track->promised, counters * sizeof *track->seen) == 0;
}

/* ---- Combine -------------------------------------------------------------------------------- */

static bool read_sides(const ty_courier *courier, ty_spot from, const ty_chunk *chunk,
                       int32_t top_k)
{
    int32_t first = chunk->first - chunk->shift, slots = (chunk->end - chunk->first) * top_k;
    int32_t items = ty_cell_at(from)->head.items;
    const uint8_t *at = sheet_from(courier, from) + ty_chunk_items(courier->map, first);
    float *sides =
        ty_sides_at(courier->map, ty_inbox_of(courier, courier->setup.rank, from.lane), 0);
    if (!within(items, 0, slots))
        return false;
    for (ty_side_item item; items--; at += sizeof item) {
        memcpy(&item, at, sizeof item);
        if (!within((int64_t)item.index - (int64_t)first * top_k, 0, slots - 1))
            return false;
        sides[item.index / top_k * courier->map->top_k + item.index % top_k] = item.side;
    }
    return true;
}

/* ---- Both ----------------------------------------------------------------------------------- */

/* Terms need only be possible. If they differ from the reader's, it looks at nothing else. */
static bool is_possible(const ty_courier *courier, const ty_header *header)
{
    const ty_window_map *map = courier->map;
    const uint32_t *terms = header->terms;
    if (header->fault.code != TY_FAULT_NONE)
        return within(header->fault.code, TY_FAULT_ARGUMENT, TY_FAULT_OLD_PLAN) &&
               within(header->fault.rank, 0, map->ranks - 1);
    if (terms[TY_TERM_KIND] >= TY_KINDS) /* a device only compares a transfer's */
        return terms[TY_TERM_KIND] < TY_ROUND_KINDS;
    return within(terms[TY_TERM_TOP_K], 1, map->top_k) &&
           within(terms[TY_TERM_EXPERTS], 1, TY_MAX_EXPERTS) && terms[TY_TERM_PITCH] > 0 &&
           within(header->tokens, 0, TY_MAX_TOKENS) && room_in(map, header) > 0;
}

/* The sender had to wait for every reader's `done`. */
static bool has_room(const ty_courier *courier, int32_t lane, uint64_t round)
{
    for (int32_t i = 0; i < courier->behind.count; i++) {
        const uint64_t *finished = &courier->setup.desks[courier->behind.at[i]]->finished[lane];
        if (__atomic_load_n(finished, __ATOMIC_ACQUIRE) != round - 1) /* with send_done's store */
            return false;
    }
    return true;
}

static bool read_batch(const ty_courier *courier, ty_spot from, const ty_header *header)
{
    ty_track *track = &from.rank->tracks[from.lane];
    int32_t room = room_in(courier->map, header), entries[TY_MAX_RANKS];
    if (header->terms[TY_TERM_KIND] == TY_KIND_COMBINE) {
        ty_chunk slots = ty_whole_batch(0, courier->map->far.route == TY_ROUTE_DIRECT ? room : 0);
        return read_sides(courier, from, &slots, (int32_t)header->terms[TY_TERM_TOP_K]);
    }
    track->stream = ty_stream_after(courier->map, header, track->announced);
    if (!read_counts(courier, from, header))
        return false;
    if (header->flags & TY_HEADER_STREAMS)
        return true;
    ty_chunk batch = ty_whole_batch(0, header->tokens);
    track->stream.ring.chunks = 0;
    return header->tokens <= room && read_tokens(courier, from, &batch, entries);
}

/* This rank comes last: once it has a signal it may finish and leave, and the others take its
 * notice to mean that nothing more will come through it. */
static int32_t in_turn(const ty_courier *courier, ty_ranks readers, int32_t turn)
{
    return (courier->setup.islands->position[courier->setup.rank] + 1 + turn) % readers.count;
}

bool ty_read_header(ty_courier *courier, ty_spot from)
{
    ty_track *track = &from.rank->tracks[from.lane];
    int32_t writer = from.rank->rank, experts = courier->map->local_experts;
    uint64_t tag = ty_tag(++track->announced, 0);
    ty_header header;
    memcpy(&header, sheet_from(courier, from) + offsetof(ty_sheet, header), sizeof header);
    bool has_batch = header.fault.code == TY_FAULT_NONE && header.terms[TY_TERM_KIND] < TY_KINDS;
    if (!from.rank->served || ty_cell_at(from)->head.tag != tag || !is_possible(courier, &header) ||
        !has_room(courier, from.lane, track->announced) ||
        (has_batch && !read_batch(courier, from, &header)))
        return false;

    for (int32_t turn = 0; turn < courier->behind.count; turn++) {
        int32_t i = in_turn(courier, courier->behind, turn), reader = courier->behind.at[i];
        ty_header *to = ty_header_at(ty_inbox_of(courier, reader, from.lane), writer);
        size_t body = offsetof(ty_header, buffer_offset);
        header.flags &= ~(uint32_t)TY_HEADER_GONE; /* only this rank's own host may say so */
        header.arrivals = track->promised[i * (experts + 1) + experts];
        memcpy((uint8_t *)to + body, (const uint8_t *)&header + body, sizeof header - body);
        ty_note_raised(courier, reader, from, TY_WAIT_HEADER);
        ty_deliver(courier, reader, writer, &to->tag, tag);
    }
    return true;
}

bool ty_read_chunk(ty_courier *courier, ty_spot from, const ty_chunk *chunk)
{
    const ty_stream *stream = &from.rank->tracks[from.lane].stream;
    bool dispatches = stream->kind == TY_KIND_DISPATCH;
    ty_ranks readers = ty_readers_of(courier, stream->kind);
    int32_t entries[TY_MAX_RANKS];
    if (!(dispatches ? read_tokens(courier, from, chunk, entries)
                     : read_sides(courier, from, chunk, stream->top_k)))
        return false;
    for (int32_t turn = 0; turn < readers.count; turn++) {
        int32_t i = in_turn(courier, readers, turn);
        ty_ready *ready = ty_ready_at(courier->map, ty_inbox_of(courier, readers.at[i], from.lane),
                                      from.rank->rank, chunk->slot);
        ready->entries = dispatches ? entries[i] : 0;
        ty_deliver(courier, readers.at[i], from.rank->rank, &ready->tag, chunk->tag);
    }
    return true;
}

/* What a device takes on trust from its inbox. It sizes its output by the counts, and uses the
 * numbers in the entries as indices. */
#include <string.h>

#include "fuzz.h"

static void check_notice(uint64_t notice)
{
    EXPECT(!notice || (ty_fault_is_fatal((int32_t)(notice >> 32)) &&
                       notice >> 32 <= TY_FAULT_CLOSED && (uint32_t)notice < RANKS));
}

static void check_counts(const reader_view *r)
{
    int32_t held = ty_contiguous_count(EXPERTS, RANKS, r->rank);
    int64_t rows = 0;
    for (int32_t expert = 0; expert < MOST_LOCAL; expert++) {
        EXPECT(r->counts[expert] >= 0 && (expert < held || r->counts[expert] == 0));
        rows += r->counts[expert];
    }
    EXPECT(r->header.arrivals >= 0 && r->header.arrivals <= r->header.tokens);
    EXPECT(rows >= r->header.arrivals);
}

static void take_entry(reader_view *r, ty_entry *entry, const ty_chunk *chunk)
{
    EXPECT(entry->token >= TY_MAX(r->next_token, chunk->first) && entry->token < chunk->end);
    EXPECT(entry->row >= chunk->link_first &&
           entry->row < TY_MIN(chunk->link_first + chunk->link_tokens, ROOM));
    EXPECT(entry->position == r->arrivals && r->arrivals < r->header.arrivals);
    EXPECT(entry->slots && entry->slots >> r->header.params[TY_PARAM_TOP_K] == 0);
    r->next_token = entry->token + 1;
    r->arrivals++;
    int32_t first_choice = ty_entry_slots(entry)[__builtin_ctz(entry->slots)].first_choice;
    EXPECT(first_choice >= r->next_choice);
    r->next_choice = first_choice + __builtin_popcount(entry->slots);
    for (uint32_t wait_for_work = entry->slots; wait_for_work; wait_for_work &= wait_for_work - 1) {
        ty_entry_slot slot = ty_entry_slots(entry)[__builtin_ctz(wait_for_work)];
        EXPECT(slot.expert >= 0 && slot.expert < MOST_LOCAL);
        EXPECT(slot.ordinal == r->rows[slot.expert] && slot.ordinal < r->counts[slot.expert]);
        r->rows[slot.expert]++;
    }
    fuzz_so_far.tokens++;
}

static void take_entries(reader_view *r, const host *h, uint8_t *lane, const ty_chunk *chunk,
                         int32_t entries)
{
    EXPECT(!entries || chunk->end - chunk->shift <= h->map.max_tokens);
    EXPECT(entries >= 0 && entries <= chunk->end - chunk->first);
    for (int32_t i = 0; i < entries; i++)
        take_entry(r, ty_entry_at(&h->map, lane, r->writer, chunk->link_first + i), chunk);
    if (chunk->end == r->header.tokens) /* or the reader's plan would have a hole */
        EXPECT(r->arrivals == r->header.arrivals && !memcmp(r->rows, r->counts, sizeof r->rows));
}

/* A home reads a row wherever the inbox says, whether or not its sender has listed it. */
static void check_result_lines(const host *h, uint8_t *lane)
{
    const uint32_t *lines = ty_result_lines_at(&h->map, lane);
    for (int32_t index = 0; index < h->map.max_tokens * TOP_K; index++)
        EXPECT((uint64_t)lines[index] * TY_LINE + h->map.remote.widest_result <=
               h->map.remote.nic_buffer_bytes);
}

static void take_chunks(reader_view *r, const host *h, uint8_t *lane, const ty_header *home)
{
    int kind = (int)home->params[TY_PARAM_KIND];
    ty_ring ring = ty_home_ring(&h->map, kind, ROOM, home->tokens, home->flags);
    for (; r->chunks < ring.chunks; r->chunks++) {
        ty_chunk chunk = ty_chunk_of(&ring, r->round, r->chunks);
        const ty_ready *ready = ty_ready_at(&h->map, lane, r->writer, chunk.slot);
        if (ready->tag != chunk.tag)
            return;
        if (kind == TY_KIND_DISPATCH)
            take_entries(r, h, lane, &chunk, ready->entries);
        ty_remote_freed_at(&h->map, h->control_blocks[0], r->lane, r->writer, chunk.slot)[r->rank] =
            chunk.tag;
    }
}

/* False until it has come. From then on it must not change. */
static bool take_header(reader_view *r, const host *h, uint8_t *lane)
{
    const uint8_t *header = (const uint8_t *)ty_header_at(lane, r->writer);
    const int32_t *counts = ty_counts_at(&h->map, lane, r->writer);
    if (!r->has_header && ty_header_at(lane, r->writer)->tag != ty_tag(r->round, 0))
        return false;
    if (!r->has_header) {
        memcpy(&r->header, header, sizeof r->header);
        memcpy(r->counts, counts, sizeof r->counts);
    }
    r->has_header = true;
    EXPECT(!memcmp((const uint8_t *)&r->header, header, sizeof r->header));
    EXPECT(!memcmp(r->counts, counts, sizeof r->counts));
    return true;
}

void reader_look(reader_view *r, const host *h, const ty_header *own)
{
    uint8_t *inbox = h->inboxes[r->rank], *lane = ty_inbox_lane_at(&h->map, inbox, r->lane);
    check_notice(ty_notices_at(inbox, r->writer)->failed);
    check_notice(ty_notices_at(inbox, r->writer)->closed);
    bool is_new = !r->has_header;
    if (!take_header(r, h, lane))
        return;
    const ty_header *header = &r->header;
    if (header->fault.code != TY_FAULT_NONE) {
        EXPECT(header->fault.code > 0 && header->fault.code < TY_FAULT_MISMATCH);
        EXPECT(header->fault.rank >= 0 && header->fault.rank < RANKS);
        return;
    }
    if (memcmp(header->params, own->params, sizeof own->params) != 0)
        return;

    EXPECT(header->tokens >= 0 && header->tokens <= TY_MAX_TOKENS);
    if (own->params[TY_PARAM_KIND] == TY_KIND_COMBINE) {
        int32_t before = r->chunks;
        if (r->rank == 0)
            take_chunks(r, h, lane, own);
        if (is_new || r->chunks > before)
            check_result_lines(h, lane);
        return;
    }
    check_counts(r);
    EXPECT(header->flags >> TY_HEADER_CHUNK_SHIFT <= LONG_ROOM);
    ty_chunk batch = ty_whole_batch(r->round, header->tokens);
    if (header->flags & TY_HEADER_CHUNKED)
        take_chunks(r, h, lane, header);
    else if (is_new)
        take_entries(r, h, lane, &batch, header->arrivals);
}

/* The layout of a window, which is the same on every rank, and of the ring of chunks in it.
 *
 * Everything indexed by `writer` is written by that rank alone and read by the window's owner
 * alone. Only the rows are read, or written, by several ranks. */
#ifndef TY_PROTOCOL_WINDOW_H
#define TY_PROTOCOL_WINDOW_H

#include "protocol/signal.h"

#define TY_RING_SLOTS 64             /* the most chunks that a ring holds */
#define TY_BATCH_SLOT TY_RING_SLOTS  /* stands for a batch, where a slot has to be named */
#define TY_SMALL_BATCH 256           /* the most tokens that can have row flags */
#define TY_WINDOW_GRANULE (2U << 20) /* windows and buffers are multiples of this */

/* A dispatch's ring has to cover a link's bandwidth times the delay from publishing a chunk to its
 * being freed. At 450 GB/s, 40 us and five readers to a row, that is this much before an FP8 cast.
 */
#define TY_RING_BYTES (8U << 20)

/* How a group cuts large batches up. A back end chooses it; the ranks must agree on it. */
typedef struct ty_chunking {
    int32_t batch_tokens;           /* a whole call up to this size travels in one piece */
    int32_t network_batch_tokens;   /* likewise between islands, where a chunk costs writes */
    int32_t chunk_tokens[TY_KINDS]; /* the tokens in a chunk of a larger one */
    int32_t ring_tokens[TY_KINDS];  /* the most that a wrapping ring uses, to stay in cache */
    int32_t link_tokens;            /* if not zero, the most that a relay's link holds */
} ty_chunking;

/* The regions of protocol/remote.h. All zero for one island. */
typedef struct ty_remote_map {
    int32_t route;
    int32_t links;                      /* the most remote ranks of any relay; not for steps */
    int32_t fanout;                     /* the most ranks behind any relay */
    uint32_t commands, send_ring_lines; /* powers of two */
    int32_t lanes;
    bool overlaps;        /* a round may begin while remote ranks are in one of the other kind */
    bool returns_at_once; /* a relay forwards the results of a batch as one chunk */
    /* One link's relay slots: their size, two offsets in them, and the size of their rows. */
    uint64_t relay_slots_bytes, slot_flags, relay_rows, relay_rows_bytes;
    /* The NIC buffer, and within that a link's buffer for one lane. */
    uint64_t outbox_bytes, nic_buffer_lane_bytes, send_ring, widest_result, probe, link_buffers,
        nic_buffer_bytes;
    uint64_t link_bytes, link_token_bytes, link_result_bytes;
    uint64_t route_entries, freed, control_lane_bytes, first_control_lane, inbox, inbox_lane_bytes,
        control_bytes;
} ty_remote_map;

typedef struct ty_window_map {
    int32_t ranks, max_tokens, top_k;
    int32_t local_experts; /* the most on any rank */
    ty_chunking chunking;
    uint32_t entry_bytes;
    int32_t split_tokens;  /* max_tokens, or behind a relay what a link holds of any routing */
    int32_t listed_tokens; /* the entries of each writer; behind a relay, of each remote one */
    uint64_t first_lane, lane_bytes, total_bytes;
    uint64_t done, ready, freed, counts, entries, row_flags, sides,
        rows; /* offsets within a lane */
    uint64_t rows_bytes;
    ty_remote_map remote;
} ty_window_map;

/* Takes `bytes` at `*end` and leaves it on a line boundary. */
TY_INLINE uint64_t ty_carve(uint64_t *end, uint64_t bytes)
{
    uint64_t start = *end;
    *end = ty_align(start + bytes, TY_LINE);
    return start;
}

/* The return slots have room for top_k times as many tokens of a dispatch. Within one island, they
 * are listed as far as a ring needs them, if the lists then take at most an eighth of the rows. */
TY_INLINE uint64_t ty_listed_tokens(const ty_window_map *map, uint64_t pitch)
{
    uint64_t wanted = TY_MIN(TY_RING_BYTES, map->rows_bytes) / pitch;
    uint64_t afforded = map->rows_bytes / 8 / ((uint64_t)map->ranks * map->entry_bytes);
    return TY_MAX((uint64_t)map->max_tokens, TY_MIN(wanted, afforded));
}

/* Lays out a lane, from the map's first four fields, its route, and the sizes of its lists and
 * rows. Behind a relay, the neighbours have longer lists of their own. */
TY_INLINE void ty_window_lay_out(ty_window_map *map)
{
    uint64_t ranks = (uint64_t)map->ranks, tokens = (uint64_t)map->max_tokens;
    uint64_t slots = tokens * (uint64_t)map->top_k, end = 0;

    ty_carve(&end, ranks * sizeof(ty_header));
    map->done = ty_carve(&end, (1 + TY_LATE_WAITS) * ranks * sizeof(uint64_t));
    map->ready = ty_carve(&end, TY_RING_SLOTS * ranks * sizeof(ty_ready));
    map->freed = ty_carve(&end, TY_RING_SLOTS * ranks * sizeof(uint64_t));
    map->counts = ty_carve(&end, ranks * (uint64_t)map->local_experts * sizeof(int32_t));
    uint64_t entries = ranks * (uint64_t)map->listed_tokens;
    if (map->remote.route == TY_ROUTE_RELAYED)
        entries += (uint64_t)map->remote.fanout * tokens;
    map->entries = ty_carve(&end, entries * map->entry_bytes);
    uint64_t flagged = map->remote.route ? 0 : (uint64_t)TY_MIN(map->listed_tokens, TY_SMALL_BATCH);
    map->row_flags = ty_carve(&end, ranks * flagged * sizeof(uint64_t));
    map->sides =
        ty_carve(&end, slots * (sizeof(float) + (map->remote.route ? sizeof(uint32_t) : 0)));
    map->rows = ty_carve(&end, map->rows_bytes);
    map->lane_bytes = end;
    map->first_lane = ty_align(TY_LINE + ranks * sizeof(ty_notices), TY_LINE);
}

/* A window's first line is its back end's, for waking a sleeping rank. Notices follow. */
TY_INLINE ty_notices *ty_notices_at(uint8_t *window, int32_t writer)
{
    return (ty_notices *)(window + TY_LINE) + writer;
}

TY_INLINE uint8_t *ty_lane_at(const ty_window_map *map, uint8_t *window, int32_t lane)
{
    return window + map->first_lane + (uint64_t)lane * map->lane_bytes;
}

TY_INLINE ty_header *ty_header_at(uint8_t *lane, int32_t writer)
{
    return (ty_header *)lane + writer;
}

/* The last round that `writer` has finished, with all its reads and writes. */
TY_INLINE uint64_t *ty_done_at(const ty_window_map *map, uint8_t *lane, int32_t writer)
{
    return (uint64_t *)(lane + map->done) + writer;
}

/* For a CPU, which may sleep through them: the host's time when the last `done` or header of
 * `writer` was raised. It is written before that signal. */
TY_INLINE uint64_t *ty_raised_at(const ty_window_map *map, uint8_t *lane, int32_t what,
                                 int32_t writer)
{
    return ty_done_at(map, lane, (1 + what) * map->ranks + writer);
}

TY_INLINE ty_ready *ty_ready_at(const ty_window_map *map, uint8_t *lane, int32_t writer,
                                int32_t slot)
{
    return (ty_ready *)(lane + map->ready) + (slot * map->ranks + writer);
}

/* The tag of the last chunk in `slot` that `writer` has finished reading. */
TY_INLINE uint64_t *ty_freed_at(const ty_window_map *map, uint8_t *lane, int32_t writer,
                                int32_t slot)
{
    return (uint64_t *)(lane + map->freed) + (slot * map->ranks + writer);
}

/* [map->local_experts]. In a dispatch: the writer's rows for each of the owner's experts. In a
 * combine in place: the writer's first row of the owner's tokens for each of the writer's experts,
 * or in layout rank, for all of them, in element 0. */
TY_INLINE int32_t *ty_counts_at(const ty_window_map *map, uint8_t *lane, int32_t writer)
{
    return (int32_t *)(lane + map->counts) + (int64_t)writer * map->local_experts;
}

/* A batch lists its tokens by position. A chunk lists its own from its first place on, in any
 * order. Between islands, see ty_first_entry. */
TY_INLINE ty_entry *ty_entry_at(const ty_window_map *map, uint8_t *lane, int32_t writer,
                                int32_t index)
{
    uint64_t entry = (uint64_t)writer * (uint64_t)map->listed_tokens + (uint64_t)index;
    return (ty_entry *)(lane + map->entries + entry * map->entry_bytes);
}

TY_INLINE ty_entry_slot *ty_entry_slots(ty_entry *entry)
{
    return (ty_entry_slot *)(entry + 1);
}

/* In a small batch, ty_tag(round, 0) once `writer` has written all that it has for one token. In a
 * dispatch, `index` is that of the token's entry. In a combine it is the token's. */
TY_INLINE uint64_t *ty_row_flag_at(const ty_window_map *map, uint8_t *lane, int32_t writer,
                                   int32_t index)
{
    return (uint64_t *)(lane + map->row_flags) +
           (writer * TY_MIN(map->listed_tokens, TY_SMALL_BATCH) + index);
}

/* The side values that come home with the token at `place` in the ring, one per top-k slot. */
TY_INLINE float *ty_sides_at(const ty_window_map *map, uint8_t *lane, int32_t place)
{
    return (float *)(lane + map->sides) + (int64_t)place * map->top_k;
}

/* For each return slot whose result is remote: the line of the NIC buffer at which that lies. */
TY_INLINE uint32_t *ty_result_lines_at(const ty_window_map *map, uint8_t *lane)
{
    return (uint32_t *)ty_sides_at(map, lane, map->max_tokens);
}

/* The rows serve as the outbox in a dispatch, where `index` is the token's place, and as return
 * slots in a combine, where it is place * top_k + slot. */
TY_INLINE uint8_t *ty_row_at(const ty_window_map *map, uint8_t *lane, uint64_t pitch, int32_t index)
{
    return lane + map->rows + (uint64_t)index * pitch;
}

/* A home's batch, cut into chunks. Chunk c lies in slot c % slots, on lap c / slots. */
typedef struct ty_ring {
    int32_t tokens, chunk_tokens, chunks, slots;
    int32_t link_tokens; /* how many of a chunk's tokens one link to another island has room for */
} ty_ring;

/* A batch that fits never wraps, so a token has the same place whether it goes in chunks or not. */
TY_INLINE ty_ring ty_ring_of(const ty_window_map *map, int kind, int32_t lane_tokens,
                             int32_t tokens)
{
    bool fits = tokens <= lane_tokens;
    int32_t span = TY_MIN(lane_tokens, map->chunking.ring_tokens[kind]);
    int32_t chunk = TY_MAX(1, TY_MIN(map->chunking.chunk_tokens[kind], span / 4));
    if (fits)
        chunk = TY_MAX(chunk, (int32_t)ty_div_up((uint32_t)tokens, TY_RING_SLOTS));
    int32_t chunks = (int32_t)ty_div_up((uint32_t)tokens, (uint32_t)chunk);
    ty_ring ring = {tokens, chunk, chunks,
                    fits ? TY_RING_SLOTS : TY_MIN(TY_RING_SLOTS, span / chunk), chunk};
    return ring;
}

typedef struct ty_chunk {
    int32_t index, batch;            /* which chunk, of how many tokens */
    int32_t first, end;              /* its tokens */
    int32_t slot, slots;             /* its own, and how many the call uses */
    int32_t link_first, link_tokens; /* its room on each link */
    int32_t shift;                   /* token - shift is the token's place in the ring */
    bool follows;      /* an earlier chunk used the slot: wait until `previous` is freed */
    bool followed;     /* a later chunk needs the slot: signal when this one is freed */
    uint64_t tag;      /* in its ready and freed signals */
    uint64_t previous; /* the tag of the chunk before it in the slot */
} ty_chunk;

TY_INLINE ty_chunk ty_chunk_of(const ty_ring *ring, uint64_t round, int32_t index)
{
    int32_t lap = index / ring->slots;
    ty_chunk chunk;
    chunk.index = index;
    chunk.batch = ring->tokens;
    chunk.first = index * ring->chunk_tokens;
    chunk.end = TY_MIN(chunk.first + ring->chunk_tokens, ring->tokens);
    chunk.slot = index - lap * ring->slots;
    chunk.slots = TY_MIN(ring->slots, ring->chunks);
    chunk.link_first = chunk.slot * ring->link_tokens;
    chunk.link_tokens = ring->link_tokens;
    chunk.shift = lap * ring->slots * ring->chunk_tokens;
    chunk.follows = lap > 0;
    chunk.followed = index + ring->slots < ring->chunks;
    chunk.tag = ty_tag(round, (uint32_t)lap);
    chunk.previous = ty_tag(round, (uint32_t)lap - 1);
    return chunk;
}

/* A batch, as the one chunk that it amounts to. */
TY_INLINE ty_chunk ty_whole_batch(uint64_t round, int32_t tokens)
{
    ty_chunk chunk = {0,      tokens, 0,     tokens, TY_BATCH_SLOT,    1, 0,
                      tokens, 0,      false, false,  ty_tag(round, 0), 0};
    return chunk;
}

#endif

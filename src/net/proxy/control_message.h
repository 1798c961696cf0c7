/* What couriers send each other. Rows go straight to a dock. Everything else is a letter, which
 * lands at a fixed address and is copied and checked before a device sees any of it.
 *
 * No write is assumed to arrive before another. Every write is stamped with the batch or chunk that
 * it belongs to, the letter says how many writes those are, and the receiver counts. */
#ifndef TY_NET_PROXY_CONTROL_MESSAGE_H
#define TY_NET_PROXY_CONTROL_MESSAGE_H

#include "net/proxy/pipe_config.h"
#include "protocol/remote.h"

#define TY_SMALL_WRITE_BYTES (32U << 10) /* no transport splits a write of this size */

enum {
    TY_STAMP_CARGO,    /* rows, or the body of a letter */
    TY_STAMP_HEAD,     /* a ty_head */
    TY_STAMP_FREED,    /* the chunk last sent in that slot */
    TY_STAMP_DONE,     /* with the lane's next round */
    TY_STAMP_HELLO,    /* the first write on a connection */
    TY_STAMP_FAREWELL, /* a ty_farewell; `slot` says which */
    TY_STAMP_RECEIPT,  /* for that farewell */
    TY_STAMP_PIPE,     /* only on the wire: see ty_stamp_pack */
};

/* A pipe's stamps have the lane of this number plus its kind. In the first two kinds of stamp the
 * slot is a run's. `freed` counts chunks by it, and `done` the runs that have been delivered. */
#define TY_FIRST_PIPE_LANE TY_MAX_LANES

typedef struct ty_stamp {
    int32_t rank; /* the sender */
    int32_t lane, slot, what;
} ty_stamp;

/* The other bits, 9 of them on the narrowest hardware, hold a secret of the group. */
#define TY_STAMP_BITS 23
static_assert(TY_MAX_RANKS <= 1 << 10 && TY_MAX_LANES <= 1 << 3 && TY_BATCH_SLOT < 1 << 7,
              "a stamp's fields are this wide");

static_assert(TY_PIPES <= 1 << 3 && TY_RUNS <= 1 << 5 && TY_RUN_CHUNKS <= 1 << 5, "and a pipe's");

static inline uint64_t ty_stamp_pack(ty_stamp s)
{
    if (s.lane >= TY_FIRST_PIPE_LANE)
        s = (ty_stamp){s.rank, s.lane - TY_FIRST_PIPE_LANE, s.what << 5 | s.slot, TY_STAMP_PIPE};
    return (uint64_t)(s.rank | s.lane << 10 | s.slot << 13 | s.what << 20);
}

static inline ty_stamp ty_stamp_unpack(uint64_t bits)
{
    ty_stamp s = {(int32_t)(bits & 1023), (int32_t)(bits >> 10 & 7), (int32_t)(bits >> 13 & 127),
                  (int32_t)(bits >> 20 & 7)};
    if (s.what != TY_STAMP_PIPE)
        return s;
    return (ty_stamp){s.rank, TY_FIRST_PIPE_LANE + s.lane, s.slot & 31, s.slot >> 5};
}

typedef struct ty_head {
    uint64_t tag;    /* of the header or the chunk; for a run, its labels' `total` */
    uint32_t writes; /* with this stamp's lane and slot, this one included */
    int32_t
        items; /* in the body: tokens in a dispatch, side values in a combine, chunks in a run */
} ty_head;

/* A dispatch's item is an int32_t token, then one of these for each top-k slot. Tokens ascend, and
 * the n-th has the n-th row. Ordinals and positions do not travel: the receiver counts them. */
typedef struct ty_wish {
    int16_t reader; /* its number behind the relay, or -1 */
    int16_t expert;
    float side;
} ty_wish;

typedef struct ty_side_item {
    int32_t index; /* the return slot */
    float side;
} ty_side_item;

static inline uint64_t ty_item_bytes(int kind, int32_t top_k)
{
    return kind == TY_KIND_DISPATCH ? sizeof(int32_t) + (uint64_t)top_k * sizeof(ty_wish)
                                    : sizeof(ty_side_item);
}

/* A rank that fails says so at once. One that closes first makes sure that all it has sent is
 * there, because its notice may reach a rank by another way than its rows. */
enum { TY_FAREWELL_FAILED, TY_FAREWELL_CLOSING, TY_FAREWELL_CLOSED, TY_FAREWELLS };

/* Each of two ranks has one last word for the other, who stays until it has come: that it has
 * closed, or else its receipt for the other's closing. So that word always finds somebody there. */
static inline bool ty_is_last_word(ty_stamp stamp)
{
    return stamp.what >= TY_STAMP_FAREWELL && stamp.slot == TY_FAREWELL_CLOSED;
}

typedef struct ty_farewell {
    uint64_t notice;
    uint64_t writes; /* before it, stamped up to TY_STAMP_DONE */
} ty_farewell;

/* The letters between two ranks, in one direction. Offsets are the same on both sides. */
typedef struct ty_folder {
    ty_farewell farewells[TY_FAREWELLS];
    uint64_t blank; /* what signals write, since a write of no bytes would need no key */
    ty_head runs[TY_PIPES][TY_RUNS];
} ty_folder;

/* Each lane's follow. A batch's head, header, counts and items adjoin, and go in one write. */
typedef struct ty_sheet {
    ty_head heads[TY_BATCH_SLOT + 1];
    uint8_t header[sizeof(ty_header)];
    /* int32_t [fan][local_experts + 1]: each reader's counts, then its arrivals. Then the items. */
} ty_sheet;

static inline uint64_t ty_sheet_items(const ty_window_map *map)
{
    uint64_t counts = (uint64_t)map->far.fan * (uint64_t)(map->local_experts + 1);
    return sizeof(ty_sheet) + ty_align(counts * sizeof(int32_t), 8);
}

/* Where in a sheet the items start of a chunk whose first token has the place `first`. */
static inline uint64_t ty_chunk_items(const ty_window_map *map, int32_t first)
{
    return ty_sheet_items(map) + (uint64_t)first * ty_item_bytes(TY_KIND_DISPATCH, map->top_k);
}

static inline uint64_t ty_sheet_at(const ty_window_map *map, int32_t lane)
{
    return sizeof(ty_folder) + (uint64_t)lane * ty_align(ty_chunk_items(map, map->max_tokens), 8);
}

/* Of all ranks' folders, in one direction. */
static inline uint64_t ty_folders_bytes(const ty_window_map *map, int32_t lanes)
{
    return ty_align((uint64_t)map->ranks * ty_sheet_at(map, lanes), 4096);
}

#endif

/* What proxies send each other. Rows go straight to a NIC buffer. Everything else is a control
 * message, which lands at a fixed address and is copied and checked before a device sees any of it.
 *
 * No write is assumed to arrive before another. Every write is tagged with the batch or chunk that
 * it belongs to, the control message says how many writes those are, and the receiver counts. */
#ifndef TY_NET_PROXY_CONTROL_MESSAGE_H
#define TY_NET_PROXY_CONTROL_MESSAGE_H

#include "net/proxy/setup.h"
#include "protocol/remote.h"

#define TY_SMALL_WRITE_BYTES (32U << 10) /* no transport splits a write of this size */

enum {
    TY_IMM_PAYLOAD, /* rows, or the body of a control message */
    TY_IMM_HEAD,    /* a ty_head */
    TY_IMM_FREED,   /* the chunk last sent in that slot */
    TY_IMM_DONE,    /* with the lane's next round */
    TY_IMM_HELLO,   /* the first write on a connection */
    TY_IMM_CLOSE,   /* a ty_close_message; `slot` says which */
    TY_IMM_ACK,     /* for that close message */
    TY_IMM_PIPE,    /* only on the wire: see ty_imm_pack */
};

/* A pipe's immediate values have the lane of this number plus its kind. In the first two kinds of
 * immediate value the slot is a burst's. `freed` counts chunks by it, and `done` the bursts that
 * have been delivered. */
#define TY_FIRST_PIPE_LANE TY_MAX_LANES

typedef struct ty_imm_data {
    int32_t rank; /* the sender */
    int32_t lane, slot, what;
} ty_imm_data;

/* The other bits, 9 of them on the narrowest hardware, hold a secret of the group. */
#define TY_IMM_BITS 23
static_assert(TY_MAX_RANKS <= 1 << 10 && TY_MAX_LANES <= 1 << 3 && TY_BATCH_SLOT < 1 << 7,
              "an immediate value's fields are this wide");

static_assert(TY_PIPES <= 1 << 3 && TY_BURSTS <= 1 << 5 && TY_BURST_CHUNKS <= 1 << 5,
              "and a pipe's");

static inline uint64_t ty_imm_pack(ty_imm_data s)
{
    if (s.lane >= TY_FIRST_PIPE_LANE)
        s = (ty_imm_data){s.rank, s.lane - TY_FIRST_PIPE_LANE, s.what << 5 | s.slot, TY_IMM_PIPE};
    return (uint64_t)(s.rank | s.lane << 10 | s.slot << 13 | s.what << 20);
}

static inline ty_imm_data ty_imm_unpack(uint64_t bits)
{
    ty_imm_data s = {(int32_t)(bits & 1023), (int32_t)(bits >> 10 & 7), (int32_t)(bits >> 13 & 127),
                     (int32_t)(bits >> 20 & 7)};
    if (s.what != TY_IMM_PIPE)
        return s;
    return (ty_imm_data){s.rank, TY_FIRST_PIPE_LANE + s.lane, s.slot & 31, s.slot >> 5};
}

typedef struct ty_head {
    uint64_t tag;    /* of the header or the chunk; for a burst, its labels' `total` */
    uint32_t writes; /* with this immediate value's lane and slot, this one included */
    int32_t
        items; /* in the body: tokens in a dispatch, side values in a combine, chunks in a burst */
} ty_head;

/* A dispatch's item is an int32_t token, then one of these for each top-k slot. Tokens ascend, and
 * the n-th has the n-th row. Ordinals and positions do not travel: the receiver counts them. */
typedef struct ty_wire_route {
    int16_t reader; /* its number behind the relay, or -1 */
    int16_t expert;
    float side;
} ty_wire_route;

typedef struct ty_side_item {
    int32_t index; /* the return slot */
    float side;
} ty_side_item;

static inline uint64_t ty_item_bytes(int kind, int32_t top_k)
{
    return kind == TY_KIND_DISPATCH ? sizeof(int32_t) + (uint64_t)top_k * sizeof(ty_wire_route)
                                    : sizeof(ty_side_item);
}

/* A rank that fails says so at once. One that closes first makes sure that all it has sent is
 * there, because its notice may reach a rank by another way than its rows. */
enum { TY_CLOSE_FAILED, TY_CLOSE_BEGUN, TY_CLOSE_DONE, TY_CLOSE_KINDS };

/* Each of two ranks has one last word for the other, who stays until it has come: that it has
 * closed, or else its ack for the other's closing. So that word always finds somebody there. */
static inline bool ty_is_final_write(ty_imm_data imm)
{
    return imm.what >= TY_IMM_CLOSE && imm.slot == TY_CLOSE_DONE;
}

typedef struct ty_close_message {
    uint64_t notice;
    uint64_t writes; /* before it, tagged up to TY_IMM_DONE */
} ty_close_message;

/* The control messages between two ranks, in one direction. Offsets are the same on both sides. */
typedef struct ty_peer_mailbox {
    ty_close_message closes[TY_CLOSE_KINDS];
    uint64_t blank; /* what signals write, since a write of no bytes would need no key */
    ty_head bursts[TY_PIPES][TY_BURSTS];
} ty_peer_mailbox;

/* Each lane's follow. A batch's head, header, counts and items adjoin, and go in one write. */
typedef struct ty_lane_mailbox {
    ty_head heads[TY_BATCH_SLOT + 1];
    uint8_t header[sizeof(ty_header)];
    /* int32_t [fan][local_experts + 1]: each reader's counts, then its arrivals. Then the items. */
} ty_lane_mailbox;

static inline uint64_t ty_lane_mailbox_items(const ty_window_map *map)
{
    uint64_t counts = (uint64_t)map->remote.fanout * (uint64_t)(map->local_experts + 1);
    return sizeof(ty_lane_mailbox) + ty_align(counts * sizeof(int32_t), 8);
}

/* Where in a lane mailbox the items start of a chunk whose first token has the place `first`. */
static inline uint64_t ty_chunk_items(const ty_window_map *map, int32_t first)
{
    return ty_lane_mailbox_items(map) +
           (uint64_t)first * ty_item_bytes(TY_KIND_DISPATCH, map->top_k);
}

static inline uint64_t ty_lane_mailbox_at(const ty_window_map *map, int32_t lane)
{
    return sizeof(ty_peer_mailbox) +
           (uint64_t)lane * ty_align(ty_chunk_items(map, map->max_tokens), 8);
}

/* Of all ranks' mailboxes, in one direction. */
static inline uint64_t ty_mailboxes_bytes(const ty_window_map *map, int32_t lanes)
{
    return ty_align((uint64_t)map->ranks * ty_lane_mailbox_at(map, lanes), 4096);
}

#endif

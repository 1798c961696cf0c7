/* The wire format between proxies. Rows are written straight into the peer's NIC buffer. All else
 * is a control message, which is written to a fixed address in the peer's mailbox, and is copied
 * and checked before a device sees any of it.
 *
 * Writes may arrive in any order. The immediate data of each names its batch or chunk, the control
 * message's commit record says how many writes that has, and the receiver counts them. */
#ifndef TY_NET_PROXY_CONTROL_MESSAGE_H
#define TY_NET_PROXY_CONTROL_MESSAGE_H

#include "net/proxy/setup.h"
#include "protocol/links.h"

#define TY_SMALL_WRITE_BYTES (32U << 10) /* no transport splits a write of this size */

/* The remote keys of all regions that a proxy lets its peers write to. */
typedef struct ty_proxy_keys {
    ty_key mailboxes, nic_buffer, link_buffers, data_rings, lookup_rings;
} ty_proxy_keys;

/* What a write is, as its immediate data says. */
enum {
    TY_IMM_PAYLOAD, /* rows, or the body of a control message */
    TY_IMM_COMMIT,  /* a ty_commit */
    TY_IMM_FREED,   /* a credit: the next ty_credit_chunks have been read */
    TY_IMM_DONE,    /* the round before that batch slot's is finished; one of the slot's writes */
    TY_IMM_HELLO,   /* the first write on a connection; with TY_RECEIPT_SLOT, a receipt */
    TY_IMM_CLOSE,   /* a ty_close_message; `slot` says which */
    TY_IMM_ACK,     /* for that close message */
    TY_IMM_PIPE,    /* only on the wire: see ty_imm_pack */
};

/* A header may be sent before the last round is finished, so rounds take two batch slots in turn.
 */
#define TY_SLOTS (TY_BATCH_SLOT + 2)

static inline int32_t ty_batch_slot(uint64_t round)
{
    return TY_BATCH_SLOT + (int32_t)(round & 1);
}

/* Chunks are freed half a ring at a time. An empty one has no message of its own, unless it ends
 * such a half or the call: its reader might otherwise wait for a chunk that waits for its credit.
 */
static inline int32_t ty_credit_chunks(const ty_ring *ring)
{
    return TY_MAX(1, ring->slots / 2);
}

/* Flow control, for a completion queue that cannot hold all that the rings let peers send. Its rank
 * gives each peer an allowance of unread writes, of the kinds up to TY_IMM_DONE, and sends a
 * receipt whenever it has read half as many. The other kinds are few: two receipts, and three close
 * messages and their acks. */
#define TY_RECEIPT_SLOT 1
#define TY_UNCOUNTED_WRITES 8

/* For a pipe, the lane is this number plus the pipe's kind. With TY_IMM_PAYLOAD and TY_IMM_COMMIT,
 * `slot` is the burst's. With TY_IMM_FREED it is a count of chunks freed, and with TY_IMM_DONE of
 * bursts delivered, each less one. */
#define TY_FIRST_PIPE_LANE TY_MAX_LANES

typedef struct ty_imm_data {
    int32_t rank; /* the sender */
    int32_t lane, slot, what;
} ty_imm_data;

/* The remaining bits, at least 9, hold the group's secret. */
#define TY_IMM_BITS 23
static_assert(TY_MAX_RANKS <= 1 << 10 && TY_MAX_LANES <= 1 << 3 && TY_SLOTS <= 1 << 7,
              "the fields of immediate data are this wide");
static_assert(TY_PIPES <= 1 << 3 && TY_BURSTS <= 1 << 5 && TY_BURST_CHUNKS <= 1 << 5,
              "the fields of a pipe's immediate data are this wide");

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

/* The commit record, which is written last but may arrive first. */
typedef struct ty_commit {
    uint64_t tag;    /* of the header or the chunk; for a burst, its labels' `total` */
    uint32_t writes; /* that make up this batch or chunk, this one included */
    int32_t items;   /* in the body: choices, results or a burst's chunks */
    int32_t empties; /* the chunks just before this one that had no message */
    int32_t unused;
} ty_commit;

/* An item of a dispatch: one of the link's choices. They ascend, and the n-th token among them has
 * the n-th row. A token's place in its reader's output is not sent: the receiver computes it. */
typedef struct ty_wire_route {
    uint32_t choice; /* token * TY_MAX_TOP_K + slot */
    int16_t reader;  /* its index among the relay's readers */
    int16_t expert;
    float side;
} ty_wire_route;

static_assert(TY_MAX_TOKENS <= UINT32_MAX / TY_MAX_TOP_K, "a choice has 32 bits");

#define TY_NOT_PACKED UINT32_MAX

/* An item of a combine. */
typedef struct ty_wire_result {
    int32_t index; /* the return slot */
    uint32_t line; /* of its row among the link's packed results, or TY_NOT_PACKED */
    float side;
} ty_wire_result;

#define TY_ITEM_BYTES sizeof(ty_wire_result)
static_assert(sizeof(ty_wire_route) == TY_ITEM_BYTES, "both kinds of item take the same room");

/* A failure is announced at once. An orderly close has two steps: the acks of BEGUN show that all
 * earlier writes have arrived, and only then is DONE sent. Otherwise a reader could learn of the
 * close before it has the rows that are still at a relay. */
enum { TY_CLOSE_FAILED, TY_CLOSE_BEGUN, TY_CLOSE_DONE, TY_CLOSE_KINDS };

/* The final write to a peer is TY_CLOSE_DONE, or the ack of the peer's. Each side keeps its
 * endpoint open until the other's has come, so that write never meets a closed endpoint. */
static inline bool ty_is_final_write(ty_imm_data imm)
{
    return imm.what >= TY_IMM_CLOSE && imm.slot == TY_CLOSE_DONE;
}

static inline bool ty_is_receipt(ty_imm_data imm)
{
    return imm.what == TY_IMM_HELLO && imm.slot == TY_RECEIPT_SLOT;
}

typedef struct ty_close_message {
    uint64_t notice;
    uint64_t writes; /* sent before it, of the kinds up to TY_IMM_DONE */
} ty_close_message;

/* The control messages between two ranks, in one direction. Offsets are the same on both sides. */
typedef struct ty_peer_mailbox {
    ty_close_message closes[TY_CLOSE_KINDS];
    uint64_t blank; /* what signals write: a zero-byte write would bypass the key check */
    ty_commit bursts[TY_PIPES][TY_BURSTS];
} ty_peer_mailbox;

/* If one of the two relays for the other, each lane then has a mailbox for chunks and one for its
 * round; where rounds overlap, one for each batch slot. A message starts with its commit record and
 * is contiguous, so that it can go in one write. */
typedef struct ty_round_mailbox {
    ty_commit commit;
    uint8_t header[sizeof(ty_header)]; /* its `arrivals` are those of all the relay's readers */
    /* Then int32_t [fanout][local_experts + 1]: for each reader, its rows for each expert and its
     * number of tokens. Then a batch's items. */
} ty_round_mailbox;

/* For the items of that many tokens, of either kind. */
static inline uint64_t ty_items_bytes(const ty_window_map *map, uint32_t tokens)
{
    return ty_align((uint64_t)tokens * (uint64_t)map->top_k * TY_ITEM_BYTES, 8);
}

/* From one ty_message_slot to the next. Half of them would hold all that a link does. */
static inline uint64_t ty_chunk_mailbox_stride(const ty_window_map *map)
{
    return sizeof(ty_commit) +
           ty_items_bytes(map, ty_div_up((uint32_t)map->listed_tokens, TY_RING_SLOTS / 2));
}

/* The offset of a message's items from its commit record. */
static inline uint64_t ty_items_offset(const ty_window_map *map, int32_t slot)
{
    uint64_t counts = (uint64_t)map->remote.fanout * (uint64_t)(map->local_experts + 1);
    return slot < TY_BATCH_SLOT ? sizeof(ty_commit)
                                : sizeof(ty_round_mailbox) + ty_align(counts * sizeof(int32_t), 8);
}

/* The offset of a slot's message in a mailbox. TY_SLOTS gives the end of the lane's. */
static inline uint64_t ty_message_offset(const ty_window_map *map, int32_t lane, int32_t slot)
{
    uint64_t stride = ty_chunk_mailbox_stride(map), chunks = TY_RING_SLOTS * stride;
    uint64_t round =
        ty_items_offset(map, TY_BATCH_SLOT) + ty_items_bytes(map, (uint32_t)map->listed_tokens);
    uint64_t odd = map->remote.overlaps ? round : 0;
    uint64_t first = sizeof(ty_peer_mailbox) + (uint64_t)lane * (chunks + odd + round);
    if (slot <= TY_BATCH_SLOT)
        return first + (uint64_t)slot * stride;
    return first + chunks + odd + (slot == TY_SLOTS ? round : 0);
}

/* Where the mailbox of that number starts. There is one for each link, then on the relayed route
 * one for each return link, and then one without lanes for each rank. */
static inline uint64_t ty_mailbox_offset(const ty_window_map *map, int32_t number)
{
    int32_t links = map->remote.links * (map->remote.route == TY_ROUTE_RELAYED ? 2 : 1);
    return (uint64_t)TY_MIN(number, links) * ty_message_offset(map, map->remote.lanes, 0) +
           (uint64_t)TY_MAX(number - links, 0) * sizeof(ty_peer_mailbox);
}

/* The size of all mailboxes, in one direction. */
static inline uint64_t ty_mailboxes_bytes(const ty_window_map *map)
{
    return ty_align(ty_mailbox_offset(map, 2 * map->remote.links + map->ranks), 4096);
}

#endif

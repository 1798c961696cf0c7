/* How a device deals with ranks on other islands, which are "far". It never touches the network: a
 * host thread, its courier, does. They share two regions:
 *
 *   the dock   rows, where the NIC can reach them
 *   the desk   host memory: the device's orders to its courier, and what those refer to
 *
 * The courier puts a far rank's signals, once it has checked them, in the inbox. That is laid out
 * like a window without rows, and on a CPU it is the window. docs/design.md tells the whole story.
 */
#ifndef TY_PROTOCOL_REMOTE_H
#define TY_PROTOCOL_REMOTE_H

#include "protocol/plan.h"

/* Another rank, as one rank sees it. */
typedef struct ty_peer {
    alignas(8) int16_t island;
    /* The neighbour at whose dock that rank's tokens land, or -1 if it is a neighbour itself. On
     * the direct route every rank is its own relay. */
    int16_t relay;
    /* Far: its number among the ranks of that relay. Near: its number among those behind a relay.
     */
    int16_t number;
    int16_t
        answers; /* it is this rank's relay on its island, and so sends it that island's results */
} ty_peer;

/* One slot of a published token. The courier makes far ranks' entries from these. */
typedef struct ty_stub {
    alignas(8) ty_seat seat;
    float side;
} ty_stub;

enum {
    TY_HAS_ROW = 1 << 0,
    TY_HAS_SIDE = 1 << 1,
    TY_HAS_LANDING = 1 << 2, /* the row goes to its token's place in the sender's landing */
};

/* A relay knows no routing. A neighbour that fills one of its slots says so, with the chunk's tag.
 */
typedef struct ty_mark {
    alignas(16) uint64_t tag;
    float side;
    uint32_t has; /* TY_HAS_* */
} ty_mark;

/* ---- Orders --------------------------------------------------------------------------------- */

enum {
    TY_ORDER_HEADER,    /* to all: the desk's header, with a dispatch's counts and batch */
    TY_ORDER_PUBLISHED, /* to all: chunk `index` of this rank's dispatch */
    TY_ORDER_RESULT,    /* to `peer`, for its return slot `index`: a row, a side value or both */
    TY_ORDER_RETURNED,  /* to `peer`: the results for its chunk `index` are complete */
    TY_ORDER_DONE,      /* to all */
};

/* Orders and the rows of the tray form one queue. A position in it counts orders in its low half
 * and the tray's lines in its high half, so one addition reserves both. */
typedef struct ty_order {
    alignas(16) uint64_t end; /* the position after this order, released after the rest */
    uint8_t what, lane;
    uint8_t slot; /* of the chunk, or TY_BATCH_SLOT */
    uint8_t has;  /* TY_HAS_* */
    int16_t peer;
    uint16_t top_k; /* with TY_HAS_LANDING. A batch's results come before its header's terms */
    int32_t index;
    union {
        int32_t first;  /* of a result: the place of its chunk's first token */
        int32_t tokens; /* otherwise: the batch that the chunk is of */
    };
    uint32_t lines; /* that its row takes */
    float side;
} ty_order;

TY_INLINE uint64_t ty_order_size(uint32_t lines)
{
    return (uint64_t)lines << 32 | 1;
}

/* Whether all up to `end` may be written, once the courier is through with all before `drained`.
 * One line stays spare: the tray skips one when the low half of the position wraps. */
TY_INLINE bool ty_queue_holds(const ty_far_map *far, uint64_t drained, uint64_t end)
{
    uint64_t used = end - drained;
    return (uint32_t)used <= far->orders && used >> 32 < far->tray_lines;
}

TY_INLINE ty_order ty_order_of(int what, int32_t lane)
{
    ty_order order = {0, (uint8_t)what, (uint8_t)lane, TY_BATCH_SLOT, 0, 0, 0, 0, {0}, 0, 0.0F};
    return order;
}

TY_INLINE ty_order ty_chunk_order(int what, int32_t lane, int32_t peer, const ty_chunk *chunk)
{
    ty_order order = ty_order_of(what, lane);
    order.slot = (uint8_t)chunk->slot;
    order.peer = (int16_t)peer;
    order.index = chunk->index;
    order.tokens = chunk->batch;
    return order;
}

/* For the slot `index` of `home`, in a chunk that is being returned. */
TY_INLINE ty_order ty_result_order(int32_t lane, int32_t home, const ty_chunk *chunk, int32_t index,
                                   ty_mark result, uint32_t pitch)
{
    ty_order order = ty_chunk_order(TY_ORDER_RESULT, lane, home, chunk);
    order.index = index;
    order.first = chunk->first - chunk->shift;
    order.has = (uint8_t)result.has;
    order.side = result.side;
    order.lines = result.has & TY_HAS_ROW ? pitch / TY_LINE : 0;
    return order;
}

/* Reasons to wake a sleeping CPU, other than a signal from some rank. */
enum { TY_WAKE_FOR_ANY = -1, TY_WAKE_FOR_TRAY = TY_MAX_RANKS };

/* ---- The desk ------------------------------------------------------------------------------- */

/* Its start. The orders follow, then the lanes, then a GPU's inbox. */
typedef struct ty_desk {
    /* Written by the courier. */
    alignas(TY_LINE) uint64_t drained;
    uint32_t blocker;                /* the rank that the oldest row of the tray is bound for */
    uint64_t finished[TY_MAX_LANES]; /* each lane's last `done`, for the neighbours' couriers */
    /* Written by the device. */
    alignas(TY_LINE) uint64_t notice; /* of this rank's failure */
    alignas(TY_LINE) uint32_t asleep; /* set by the courier; a CPU clears it and rings */
} ty_desk;

TY_INLINE ty_order *ty_order_at(const ty_far_map *far, ty_desk *desk, uint64_t start)
{
    return (ty_order *)(desk + 1) + ((uint32_t)start & (far->orders - 1));
}

/* The header that all far ranks are to get. A lane of the desk starts with it. */
TY_INLINE ty_header *ty_far_header_at(const ty_far_map *far, ty_desk *desk, int32_t lane)
{
    return (ty_header *)((uint8_t *)desk + far->first_desk_lane +
                         (uint64_t)lane * far->desk_lane_bytes);
}

/* As a plan's `sent`. Only the far ranks' counters are filled in. */
TY_INLINE int32_t *ty_far_sent_at(const ty_far_map *far, ty_desk *desk, int32_t lane)
{
    return (int32_t *)(ty_far_header_at(far, desk, lane) + 1);
}

/* [place][top-k of the call] */
TY_INLINE ty_stub *ty_stubs_at(const ty_far_map *far, ty_desk *desk, int32_t lane)
{
    return (ty_stub *)((uint8_t *)ty_far_header_at(far, desk, lane) + far->stubs);
}

/* `freed` for a chunk that came from the far rank `writer`, in the desk of the courier that
 * delivered it. In a dispatch, each reader behind that relay has a word, by its `number`. */
TY_INLINE uint64_t *ty_far_freed_at(const ty_window_map *map, ty_desk *desk, int32_t lane,
                                    int32_t writer, int32_t slot)
{
    uint64_t *words =
        (uint64_t *)((uint8_t *)ty_far_header_at(&map->far, desk, lane) + map->far.freed);
    return words + (int64_t)(slot * map->ranks + writer) * map->far.fan;
}

TY_INLINE uint8_t *ty_inbox_lane_at(const ty_window_map *map, uint8_t *inbox, int32_t lane)
{
    return inbox + map->first_lane + (uint64_t)lane * map->far.inbox_lane_bytes;
}

/* ---- The dock. These give offsets, which is what a remote write needs too -------------------- */

/* As ty_row_at: the outbox for far readers in a dispatch, their return slots in a combine. */
TY_INLINE uint64_t ty_dock_row(const ty_far_map *far, int32_t lane, uint64_t pitch, int32_t index)
{
    return (uint64_t)lane * far->dock_lane_bytes + (uint64_t)index * pitch;
}

/* Where the tokens of a relay's far rank number `link` land. The landings come last, so that a
 * relay can take over the links of an excluded one while nothing moves. */
TY_INLINE uint64_t ty_dock_landing(const ty_far_map *far, int32_t lane, int32_t link,
                                   uint64_t pitch, int32_t index)
{
    return far->landing + (uint64_t)(link * far->lanes + lane) * far->link_bytes +
           (uint64_t)index * pitch;
}

/* The row of the order at `start`. It may reach past the tray's end, into spare room. */
TY_INLINE uint64_t ty_dock_tray(const ty_far_map *far, uint64_t start)
{
    return far->tray + (start >> 32 & (far->tray_lines - 1)) * TY_LINE;
}

/* ---- A relay's bays: return slots for each of its far ranks. Likewise, they end its window ----
 */

/* `lane` is the relay's lane of that `index`. */
TY_INLINE uint8_t *ty_bay_at(const ty_window_map *map, uint8_t *lane, int32_t index, int32_t link)
{
    return lane + (uint64_t)(map->far.lanes - index) * map->lane_bytes +
           (uint64_t)(link * map->far.lanes + index) * map->far.bay_bytes;
}

TY_INLINE uint8_t *ty_relay_row_at(const ty_window_map *map, uint8_t *bay, uint64_t pitch,
                                   int32_t index)
{
    return bay + map->far.relay_rows + (uint64_t)index * pitch;
}

TY_INLINE ty_mark *ty_mark_at(const ty_window_map *map, uint8_t *bay, int32_t index)
{
    return (ty_mark *)(bay + map->far.marks) + index;
}

/* `ready`, from the neighbour of that `number`. */
TY_INLINE uint64_t *ty_relay_ready_at(const ty_window_map *map, uint8_t *bay, int32_t slot,
                                      int32_t number)
{
    return (uint64_t *)bay + (slot * map->far.fan + number);
}

/* ---- Limits --------------------------------------------------------------------------------- */

/* The tokens that a lane holds at once in a call with these rows. */
TY_INLINE int32_t ty_call_room(const ty_window_map *map, int kind, uint64_t pitch, int32_t top_k)
{
    uint64_t room =
        (uint64_t)ty_room(map, kind == TY_KIND_COMBINE ? pitch * (uint64_t)top_k : pitch);
    if (!map->far.route)
        return (int32_t)room;
    if (kind == TY_KIND_DISPATCH)
        return (int32_t)TY_MIN(room, map->far.link_bytes / pitch);
    return pitch <= map->far.widest_result ? (int32_t)room : 0;
}

#endif

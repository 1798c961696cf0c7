/* How a device deals with ranks on other islands, which are "remote". It never touches the network:
 * a host thread, its proxy, does. They share two regions:
 *
 *   the NIC buffer      rows, where the NIC can reach them
 *   the control block   host memory: the device's commands to its proxy, and what those refer to
 *
 * The proxy puts a remote rank's signals, once it has checked them, in the inbox. That is laid out
 * like a window without rows, and on a CPU it is the window. See docs/design.md. */
#ifndef TY_PROTOCOL_REMOTE_H
#define TY_PROTOCOL_REMOTE_H

#include "protocol/plan.h"

/* Another rank, as one rank sees it. */
typedef struct ty_peer {
    alignas(8) int16_t island;
    /* The neighbour at whose NIC buffer that rank's tokens land, or -1 if it is a neighbour itself.
     * On the direct route every rank is its own relay. */
    int16_t relay;
    /* A remote rank's index among its relay's links; a neighbour's among the ranks behind a relay.
     */
    int16_t number;
    /* It is this rank's relay on its island, and so returns that island's results. */
    int16_t answers;
} ty_peer;

/* One slot of a published token. The proxy makes remote ranks' entries from these. */
typedef struct ty_route_entry {
    alignas(8) ty_seat seat;
    float side;
} ty_route_entry;

enum {
    TY_HAS_ROW = 1 << 0,
    TY_HAS_SIDE = 1 << 1,
    TY_HAS_RECV_BUFFER = 1 << 2, /* the row goes to the receive buffer, not a return slot */
};

/* A relay does not know the routing, so a neighbour flags each relay slot that it fills. */
typedef struct ty_slot_flag {
    alignas(16) uint64_t tag;
    float side;
    uint32_t has; /* TY_HAS_* */
} ty_slot_flag;

/* ---- Commands ---- */

enum {
    TY_COMMAND_HEADER, /* to all: the control block's header, with a dispatch's counts and batch */
    TY_COMMAND_PUBLISHED, /* to all: chunk `index` of this rank's dispatch */
    TY_COMMAND_RESULT,    /* to `peer`, for its return slot `index`: a row, a side value or both */
    TY_COMMAND_RETURNED,  /* to `peer`: the results for its chunk `index` are complete */
    TY_COMMAND_DONE,      /* to all */
};

/* Commands and the rows of the send ring form one queue. A position in it counts commands in its
 * low half and the send ring's lines in its high half, so one addition reserves both. */
typedef struct ty_command {
    alignas(16) uint64_t end; /* the position after this command, released after the rest */
    uint8_t what, lane;
    uint8_t slot; /* of the chunk, or TY_BATCH_SLOT */
    uint8_t has;  /* TY_HAS_* */
    int16_t peer;
    uint16_t top_k; /* with TY_HAS_RECV_BUFFER, since a batch's results precede its header */
    int32_t index;
    union {
        int32_t first;  /* of a result: the place of its chunk's first token */
        int32_t tokens; /* otherwise: the batch that the chunk is of */
    };
    uint32_t lines; /* that its row takes */
    float side;
} ty_command;

TY_INLINE uint64_t ty_command_size(uint32_t lines)
{
    return (uint64_t)lines << 32 | 1;
}

/* Whether all up to `end` may be written, once the proxy has finished all before `drained`.
 * One line stays spare: the send ring skips one when the low half of the position wraps. */
TY_INLINE bool ty_queue_holds(const ty_remote_map *remote, uint64_t drained, uint64_t end)
{
    uint64_t used = end - drained;
    return (uint32_t)used <= remote->commands && used >> 32 < remote->send_ring_lines;
}

TY_INLINE ty_command ty_command_of(int what, int32_t lane)
{
    ty_command command = {0, (uint8_t)what, (uint8_t)lane, TY_BATCH_SLOT, 0, 0, 0, 0, {0}, 0, 0.0F};
    return command;
}

TY_INLINE ty_command ty_chunk_command(int what, int32_t lane, int32_t peer, const ty_chunk *chunk)
{
    ty_command command = ty_command_of(what, lane);
    command.slot = (uint8_t)chunk->slot;
    command.peer = (int16_t)peer;
    command.index = chunk->index;
    command.tokens = chunk->batch;
    return command;
}

/* For the slot `index` of `home`, in a chunk that is being returned. */
TY_INLINE ty_command ty_result_command(int32_t lane, int32_t home, const ty_chunk *chunk,
                                       int32_t index, ty_slot_flag result, uint32_t pitch)
{
    ty_command command = ty_chunk_command(TY_COMMAND_RESULT, lane, home, chunk);
    command.index = index;
    command.first = chunk->first - chunk->shift;
    command.has = (uint8_t)result.has;
    command.side = result.side;
    command.lines = result.has & TY_HAS_ROW ? pitch / TY_LINE : 0;
    return command;
}

/* Reasons to wake a sleeping CPU, other than a signal from some rank. */
enum { TY_WAKE_FOR_ANY = -1, TY_WAKE_FOR_SEND_RING = TY_MAX_RANKS };

/* ---- The control block ---- */

/* Its start. The commands follow, then the lanes, then a GPU's inbox. */
typedef struct ty_control_block {
    /* Written by the proxy. */
    alignas(TY_LINE) uint64_t drained;
    uint32_t blocker; /* the rank that the oldest row of the send ring is bound for */
    uint64_t finished[TY_MAX_LANES]; /* each lane's last `done`, for the neighbours' proxies */
    /* Written by the device. */
    alignas(TY_LINE) uint64_t notice; /* of this rank's failure */
    alignas(TY_LINE) uint32_t asleep; /* set by the proxy; a CPU clears it and wakes the proxy */
} ty_control_block;

TY_INLINE ty_command *ty_command_at(const ty_remote_map *remote, ty_control_block *control,
                                    uint64_t start)
{
    return (ty_command *)(control + 1) + ((uint32_t)start & (remote->commands - 1));
}

/* The header that all remote ranks are to get. A lane of the control block starts with it. */
TY_INLINE ty_header *ty_remote_header_at(const ty_remote_map *remote, ty_control_block *control,
                                         int32_t lane)
{
    return (ty_header *)((uint8_t *)control + remote->first_control_lane +
                         (uint64_t)lane * remote->control_lane_bytes);
}

/* As a plan's `sent`. Only the remote ranks' counters are filled in. */
TY_INLINE int32_t *ty_remote_sent_at(const ty_remote_map *remote, ty_control_block *control,
                                     int32_t lane)
{
    return (int32_t *)(ty_remote_header_at(remote, control, lane) + 1);
}

/* [place][top-k of the call] */
TY_INLINE ty_route_entry *ty_route_entries_at(const ty_remote_map *remote,
                                              ty_control_block *control, int32_t lane)
{
    return (ty_route_entry *)((uint8_t *)ty_remote_header_at(remote, control, lane) +
                              remote->route_entries);
}

/* `freed` for a chunk that came from the remote rank `writer`, in the control block of the proxy
 * that delivered it. In a dispatch, each reader behind that relay has a word, by its `number`. */
TY_INLINE uint64_t *ty_remote_freed_at(const ty_window_map *map, ty_control_block *control,
                                       int32_t lane, int32_t writer, int32_t slot)
{
    uint64_t *words = (uint64_t *)((uint8_t *)ty_remote_header_at(&map->remote, control, lane) +
                                   map->remote.freed);
    return words + (int64_t)(slot * map->ranks + writer) * map->remote.fanout;
}

TY_INLINE uint8_t *ty_inbox_lane_at(const ty_window_map *map, uint8_t *inbox, int32_t lane)
{
    return inbox + map->first_lane + (uint64_t)lane * map->remote.inbox_lane_bytes;
}

/* ---- The NIC buffer. These give offsets, which is what a remote write needs too ---- */

/* As ty_row_at: the outbox for remote readers in a dispatch, their return slots in a combine. */
TY_INLINE uint64_t ty_nic_row_offset(const ty_remote_map *remote, int32_t lane, uint64_t pitch,
                                     int32_t index)
{
    return (uint64_t)lane * remote->nic_buffer_lane_bytes + (uint64_t)index * pitch;
}

/* Where the tokens of a relay's remote rank number `link` land. The receive buffers come last, so
 * that a relay can take over the links of an excluded one while nothing moves. */
TY_INLINE uint64_t ty_recv_buffer_offset(const ty_remote_map *remote, int32_t lane, int32_t link,
                                         uint64_t pitch, int32_t index)
{
    return remote->recv_buffer + (uint64_t)(link * remote->lanes + lane) * remote->link_bytes +
           (uint64_t)index * pitch;
}

/* The row of the command at `start`. It may reach past the send ring's end, into spare room. */
TY_INLINE uint64_t ty_send_ring_offset(const ty_remote_map *remote, uint64_t start)
{
    return remote->send_ring + (start >> 32 & (remote->send_ring_lines - 1)) * TY_LINE;
}

/* ---- Relay slots: return slots for each of a relay's links, at the end of its window ---- */

/* `lane` is the relay's lane of that `index`. */
TY_INLINE uint8_t *ty_relay_slots_at(const ty_window_map *map, uint8_t *lane, int32_t index,
                                     int32_t link)
{
    return lane + (uint64_t)(map->remote.lanes - index) * map->lane_bytes +
           (uint64_t)(link * map->remote.lanes + index) * map->remote.relay_slots_bytes;
}

TY_INLINE uint8_t *ty_relay_row_at(const ty_window_map *map, uint8_t *relay_slots, uint64_t pitch,
                                   int32_t index)
{
    return relay_slots + map->remote.relay_rows + (uint64_t)index * pitch;
}

TY_INLINE ty_slot_flag *ty_slot_flag_at(const ty_window_map *map, uint8_t *relay_slots,
                                        int32_t index)
{
    return (ty_slot_flag *)(relay_slots + map->remote.slot_flags) + index;
}

/* `ready`, from the neighbour of that `number`. */
TY_INLINE uint64_t *ty_relay_ready_at(const ty_window_map *map, uint8_t *relay_slots, int32_t slot,
                                      int32_t number)
{
    return (uint64_t *)relay_slots + (slot * map->remote.fanout + number);
}

#endif

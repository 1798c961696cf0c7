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
    /* The rank of its island that gets this rank's tokens for it, and returns their results; or -1.
     * That is the rank itself on the direct route. */
    int16_t our_relay;
} ty_peer;

/* One slot of a published token. The proxy makes remote ranks' entries from these. */
typedef struct ty_route_entry {
    alignas(8) ty_seat seat;
    float side;
} ty_route_entry;

enum {
    TY_HAS_ROW = 1 << 0,
    TY_HAS_SIDE = 1 << 1,
    TY_RELAY_ROW = 1 << 2,
};

/* A relay does not know the routing, so a neighbour flags each return slot that it answers. */
typedef struct ty_slot_flag {
    alignas(16) uint64_t tag;
    float side;
    uint32_t has; /* TY_HAS_*; at a relay, plus TY_RELAY_ROW times the number of its row */
} ty_slot_flag;

/* ---- Commands ---- */

enum {
    TY_COMMAND_HEADER, /* to all: the control block's header, with a dispatch's counts and batch */
    TY_COMMAND_PUBLISHED, /* to all: chunk `index` of this rank's dispatch */
    TY_COMMAND_RESULT,    /* to `peer`, for its return slot `index`: a row, a side value or both */
    TY_COMMAND_RETURNED,  /* to `peer`: the results for its chunk `index` are complete */
    TY_COMMAND_DONE,      /* to all */
    TY_COMMAND_ASK,       /* to all, for their `done`: see ty_needs_remote_done */
};

/* Commands and the rows of the send ring form one queue. A position in it counts commands in its
 * low half and the send ring's lines in its high half, so one addition reserves both. */
typedef struct ty_command {
    uint64_t end; /* the position after this command, released after the rest */
    uint8_t what, lane;
    uint8_t slot; /* ty_message_slot of the chunk */
    uint8_t has;  /* TY_HAS_* */
    int32_t peer;
    int32_t index;
    uint32_t lines; /* that its row takes in the send ring */
    union {
        struct {
            int32_t tokens; /* the batch that the chunk is of */
            uint32_t flags; /* and those of its header */
        } chunk;
        struct {
            float side;
            uint32_t packed_first, packed_end; /* its lines among the link's packed results */
        } result;
    };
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
    ty_command command = {0, (uint8_t)what, (uint8_t)lane, TY_BATCH_SLOT, 0, 0, 0, 0, {{0, 0}}};
    return command;
}

/* A chunk's slot as proxies name it. A call's slots are spread over all that there are, so the name
 * also says where in a mailbox the chunk's message lies, and that has room for it. */
TY_INLINE int32_t ty_message_slot(const ty_chunk *chunk)
{
    return chunk->slot == TY_BATCH_SLOT ? TY_BATCH_SLOT
                                        : chunk->slot * (TY_RING_SLOTS / chunk->slots);
}

/* `flags` are those of the home's header. */
TY_INLINE ty_command ty_chunk_command(int what, int32_t lane, int32_t peer, const ty_chunk *chunk,
                                      uint32_t flags)
{
    ty_command command = ty_command_of(what, lane);
    command.slot = (uint8_t)ty_message_slot(chunk);
    command.peer = peer;
    command.index = chunk->index;
    command.chunk.tokens = chunk->batch;
    command.chunk.flags = flags;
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
    alignas(TY_LINE) uint64_t asked[TY_MAX_LANES]; /* likewise: the last that an island wants */
    /* Written by the device. */
    alignas(TY_LINE) uint64_t notice; /* of this rank's failure */
    alignas(TY_LINE) uint32_t asleep; /* set by the proxy; a CPU clears it and wakes the proxy */
} ty_control_block;

TY_INLINE ty_command *ty_command_at(const ty_remote_map *remote, ty_control_block *control,
                                    uint64_t start)
{
    return (ty_command *)(control + 1) + ((uint32_t)start & (remote->commands - 1));
}

TY_INLINE uint8_t *ty_control_lane_at(const ty_remote_map *remote, ty_control_block *control,
                                      int32_t lane)
{
    return (uint8_t *)control + remote->first_control_lane +
           (uint64_t)lane * remote->control_lane_bytes;
}

/* The header that all remote ranks are to get. A lane starts with two, for even and odd rounds,
 * since the device may begin a round before its proxy has read the last one's. */
TY_INLINE ty_header *ty_remote_header_at(const ty_remote_map *remote, ty_control_block *control,
                                         int32_t lane, uint64_t round)
{
    return (ty_header *)(ty_control_lane_at(remote, control, lane) +
                         (round & 1) * (remote->route_entries / 2));
}

/* As a plan's `sent`. Only the remote ranks' counters count, and in a combine only their tokens. */
TY_INLINE int32_t *ty_remote_sent_at(const ty_remote_map *remote, ty_control_block *control,
                                     int32_t lane, uint64_t round)
{
    return (int32_t *)(ty_remote_header_at(remote, control, lane, round) + 1);
}

/* [place][top-k of the call] */
TY_INLINE ty_route_entry *ty_route_entries_at(const ty_remote_map *remote,
                                              ty_control_block *control, int32_t lane)
{
    return (ty_route_entry *)(ty_control_lane_at(remote, control, lane) + remote->route_entries);
}

/* `freed` for a chunk that came from the remote rank `writer`, in the control block of the proxy
 * that delivered it. In a dispatch, each reader behind that relay has a word, by its `number`. */
TY_INLINE uint64_t *ty_remote_freed_at(const ty_window_map *map, ty_control_block *control,
                                       int32_t lane, int32_t writer, int32_t slot)
{
    uint64_t *words =
        (uint64_t *)(ty_control_lane_at(&map->remote, control, lane) + map->remote.freed);
    return words + (int64_t)(slot * map->ranks + writer) * map->remote.fanout;
}

TY_INLINE uint8_t *ty_inbox_lane_at(const ty_window_map *map, uint8_t *inbox, int32_t lane)
{
    return inbox + map->first_lane + (uint64_t)lane * map->remote.inbox_lane_bytes;
}

/* ---- The NIC buffer. These give offsets, which is what a remote write needs too ---- */

/* A lane's outbox for remote readers. A chunk's rows start at its first place times ty_spread, and
 * lie link by link, in the order of ty_link_turn, and then by token. */
TY_INLINE uint64_t ty_packed_tokens_offset(const ty_remote_map *remote, int32_t lane)
{
    return (uint64_t)lane * remote->nic_buffer_lane_bytes;
}

/* A lane's return slots, for the results that could not be packed. On the direct route they may
 * land while the last round's outbox is being read. A relay sends none until that round is over. */
TY_INLINE uint64_t ty_nic_slot_offset(const ty_remote_map *remote, int32_t lane, uint64_t pitch,
                                      int32_t index)
{
    return ty_packed_tokens_offset(remote, lane) + (uint64_t)index * pitch +
           (remote->route == TY_ROUTE_DIRECT ? remote->outbox_bytes : 0);
}

/* Where the tokens of a relay's remote rank number `link` land. The links' buffers come last, so
 * that a relay can take over the links of an excluded one while nothing moves. */
TY_INLINE uint64_t ty_recv_buffer_offset(const ty_remote_map *remote, int32_t lane, int32_t link)
{
    return remote->link_buffers + (uint64_t)(link * remote->lanes + lane) * remote->link_bytes;
}

/* Where the results for that rank are packed. They end a link's buffer. */
TY_INLINE uint64_t ty_results_out_offset(const ty_remote_map *remote, int32_t lane, int32_t link)
{
    return ty_recv_buffer_offset(remote, lane, link) + remote->link_bytes -
           remote->link_result_bytes;
}

/* Where packed results land, from the rank whose ty_return_link_of is `link`. */
TY_INLINE uint64_t ty_results_in_offset(const ty_remote_map *remote, int32_t lane, int32_t link)
{
    return ty_results_out_offset(remote, lane, link) - remote->link_result_bytes;
}

/* The row of the command at `start`. It may reach past the send ring's end, into spare room. */
TY_INLINE uint64_t ty_send_ring_offset(const ty_remote_map *remote, uint64_t start)
{
    return remote->send_ring + (start >> 32 & (remote->send_ring_lines - 1)) * TY_LINE;
}

/* ---- Relay slots, at the end of a relay's window. Each link has a flag for each of its home's
 * return slots, and a ring of rows that only the choices on that link take ---- */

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

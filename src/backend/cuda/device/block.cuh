/* A block's shared memory: what its warps need to know about the round, loaded once. */
#ifndef TY_BACKEND_CUDA_DEVICE_BLOCK_CUH
#define TY_BACKEND_CUDA_DEVICE_BLOCK_CUH

#include "backend/cuda/device/warp.cuh"
#include "backend/cuda/launch.h"

DEVICE ty_block *block(void)
{
    return (ty_block *)shared_memory();
}

#define TABLE(type, name)                                                                          \
    DEVICE type *name(const ty_task *task)                                                         \
    {                                                                                              \
        return (type *)(shared_memory() + task->launch.at.name);                                   \
    }

TABLE(uint8_t *, lanes)         /* [ranks] this round's lane in each neighbour's window */
TABLE(const uint8_t *, places)  /* [ranks] each rank's rows, where they are read in place */
TABLE(uint64_t, buffer_offsets) /* [ranks] and what its header says to add */
TABLE(int32_t, firsts)          /* [ranks + 1] as in ty_plan_view */
TABLE(int32_t, arrivals)        /* [ranks] in a dispatch, the tokens that come from each */
TABLE(int32_t, batches)         /* [ranks] as in ty_plan_view */
TABLE(uint32_t, flags)          /* [ranks] TY_HEADER_* */
TABLE(int32_t, counts)          /* [L] the rows of each local expert */
TABLE(int32_t, offsets)         /* [L + 1] and its first row */
TABLE(int32_t, bases)           /* [ranks][L] what ty_counts_at held; in a dispatch, its prefixes */
TABLE(int32_t, clients)         /* [links] the remote ranks that this one relays for */
TABLE(uint8_t, stages)          /* [warps][stage_bytes] */

DEVICE const ty_window_map *map(const ty_task *task)
{
    return &task->ctx.map;
}

DEVICE int kind_of(const ty_task *task)
{
    return (int)task->round.params[TY_PARAM_KIND];
}

DEVICE uint8_t *own_lane(const ty_task *task)
{
    return ty_lane_at(map(task), task->ctx.window, task->round.lane);
}

/* The relay slots of a remote rank, at its relay. */
DEVICE uint8_t *relay_slots_of(const ty_task *task, ty_peer home)
{
    return ty_relay_slots_at(map(task), lanes(task)[home.relay], task->round.lane, home.number);
}

DEVICE uint8_t *own_relay_slots(const ty_task *task, int32_t link)
{
    return ty_relay_slots_at(map(task), own_lane(task), task->round.lane, link);
}

/* The rank that an arrival came from, once `firsts` is filled in. */
DEVICE int32_t source_of(const ty_task *task, int32_t arrival)
{
    int32_t source = 0;
    for (int32_t first = 1; first < map(task)->ranks; first += WARP) {
        int32_t rank = first + lane_id();
        source +=
            __popc(__ballot_sync(ALL, rank < map(task)->ranks && firsts(task)[rank] <= arrival));
    }
    return source;
}

/* Visits every arrival once as `index` goes from 0 to their number, starting with those of the next
 * rank, so that the ranks do not all turn to rank 0 first. */
DEVICE int32_t rotated_arrival(const ty_task *task, int32_t index)
{
    int32_t total = firsts(task)[map(task)->ranks];
    int32_t after = total - firsts(task)[task->ctx.rank + 1];
    return index < after ? index + (total - after) : index - after;
}

/* Where a rank works on its peers' chunked calls, subsets take turns at items: one chunk of one
 * peer each.
 */
typedef struct item {
    uint32_t chunk, position;
} item;

DEVICE item advance_item(const ty_task *task, item i, int32_t by)
{
    uint32_t ranks = (uint32_t)map(task)->ranks, position = i.position + (uint32_t)by;
    uint32_t chunks = (uint32_t)ty_div_small((int32_t)position, (int32_t)ranks);
    item result = {i.chunk + chunks, position - chunks * ranks};
    return result;
}

DEVICE item first_item(const ty_task *task, warp_subset c)
{
    item start = {0, 0};
    return advance_item(task, start, c.index);
}

DEVICE item next_item(const ty_task *task, warp_subset c, item i)
{
    return advance_item(task, i, c.subsets);
}

/* The order of peers differs from rank to rank and from chunk to chunk, which also spreads a lone
 * busy peer's chunks over all subsets. */
DEVICE int32_t peer_of(const ty_task *task, item i)
{
    uint32_t turn = (i.chunk * 0x9E3779B1U >> 16) + (uint32_t)task->ctx.rank;
    return (int32_t)((i.position + turn) % (uint32_t)map(task)->ranks);
}

/* The chunks of the longest chunked call, once `batches` is filled in. */
DEVICE uint32_t most_chunks(const ty_task *task, int kind)
{
    int32_t most = 0;
    for (int32_t home = lane_id(); home < map(task)->ranks; home += WARP)
        most = max(most, ty_ring_of(map(task), kind, task->round.room, batches(task)[home]).chunks);
    return (uint32_t)__reduce_max_sync(ALL, most);
}

#endif

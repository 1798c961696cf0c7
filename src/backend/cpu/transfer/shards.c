/* The steps of collectives. Neighbours' shards are read where they lie, and remote ones go through
 * pipes, a piece to a chunk. */
#include "backend/cpu/transfer/pipes.h"

typedef struct collecting {
    const ty_transfer *transfer;
    ty_link *links;
    uint8_t *own; /* storage */
    uint64_t pieces;
    ty_walk sums;    /* how far this rank's own shard is */
    uint64_t summed; /* pieces */
} collecting;

static collecting start_collecting(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        lane->cpu->peers[rank].sent = lane->cpu->peers[rank].taken = 0;
    return (collecting){.transfer = transfer,
                        .links = ty_links(transfer->link_table),
                        .own = transfer->storages[lane->rank],
                        .pieces = ty_pieces_of(transfer, lane->ranks, TY_CHUNK_BYTES),
                        .sums = ty_walk_of(transfer, lane->ranks, TY_CHUNK_BYTES)};
}

static ty_extent find_piece(const ty_cpu_lane *lane, const collecting *c, uint64_t piece,
                            int32_t rank)
{
    ty_walk walk = ty_walk_of(c->transfer, lane->ranks, TY_CHUNK_BYTES);
    ty_walk_to(&walk, &c->transfer->collective, piece);
    return ty_piece_of(&walk, c->transfer, piece, rank);
}

/* Sends `reader` what there is room for, of the shard of `rank`. True if that was the rest. */
static bool send_shard(ty_cpu_poll *poll, const collecting *c, int32_t reader, int32_t rank)
{
    uint64_t *sent = &poll->lane->cpu->peers[reader].sent;
    ty_pipe *pipe = &c->links[reader].out[TY_PIPE_SHARDS];
    for (; *sent < c->pieces && ty_cpu_room_in(poll, reader, pipe); ++*sent) {
        ty_extent piece = find_piece(poll->lane, c, *sent, rank);
        ty_cpu_put_chunk(poll, reader, pipe, c->own + piece.offset, piece.bytes, 0);
    }
    return *sent == c->pieces;
}

/* False if a remote rank's term has not come. */
static bool sum_piece(ty_cpu_poll *poll, collecting *c)
{
    const ty_cpu_lane *lane = poll->lane;
    const ty_collective_job *job = &c->transfer->collective;
    const uint8_t *terms[TY_MAX_RANKS];
    int32_t count = 0;
    bool complete = true;
    ty_walk_to(&c->sums, job, c->summed);
    ty_extent piece = ty_piece_of(&c->sums, c->transfer, c->summed, lane->rank);
    for (int32_t rank = 0; rank < lane->ranks; rank++) {
        if (ty_is_neighbour(c->links, lane->rank, rank)) {
            terms[count++] = c->transfer->storages[rank] + piece.offset;
        } else if (c->links[rank].island >= 0) {
            terms[count] = ty_cpu_chunk_in(poll, rank, &c->links[rank].in[TY_PIPE_SHARDS], NULL);
            complete &= terms[count++] != NULL;
        }
    }
    if (!complete)
        return false;
    ty_cpu_sum_many(lane->cpu->path, c->own + piece.offset,
                    &(ty_cpu_many){job->dtype, count, terms, job->scale}, piece.bytes);
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        if (ty_takes_shard(c->links, lane->rank, rank, false))
            ty_cpu_free_slot(poll, rank, &c->links[rank].in[TY_PIPE_SHARDS]);
    return true;
}

static bool sum_some(ty_cpu_poll *poll, void *context)
{
    const ty_cpu_lane *lane = poll->lane;
    collecting *c = context;
    bool all = true;
    poll->wakes_for_any = true;
    for (int32_t turn = 0; turn < lane->ranks; turn++) {
        int32_t rank = ty_cpu_in_turn(lane, turn);
        if (ty_sends_shard(c->links, lane->rank, rank, false))
            all &= send_shard(poll, c, rank, rank);
    }
    while (c->summed < c->pieces && sum_piece(poll, c))
        c->summed++;
    return all && c->summed == c->pieces;
}

void ty_cpu_sum_shard(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    collecting c = start_collecting(lane, transfer);
    ty_cpu_wait(lane, sum_some, &c);
}

static bool take_shard(ty_cpu_poll *poll, const collecting *c, int32_t rank)
{
    uint64_t *taken = &poll->lane->cpu->peers[rank].taken;
    ty_pipe *pipe = &c->links[rank].in[TY_PIPE_SHARDS];
    for (const uint8_t *slot;
         *taken < c->pieces && (slot = ty_cpu_chunk_in(poll, rank, pipe, NULL)); ++*taken) {
        ty_extent piece = find_piece(poll->lane, c, *taken, rank);
        memcpy(c->own + piece.offset, slot, piece.bytes);
        ty_cpu_free_slot(poll, rank, pipe);
    }
    return *taken == c->pieces;
}

static bool spread_some(ty_cpu_poll *poll, void *context)
{
    const ty_cpu_lane *lane = poll->lane;
    const collecting *c = context;
    bool all = true;
    poll->wakes_for_any = true;
    for (int32_t turn = 1; turn < lane->ranks; turn++) {
        int32_t rank = ty_cpu_in_turn(lane, turn);
        if (ty_sends_shard(c->links, lane->rank, rank, true))
            all &= send_shard(poll, c, rank, lane->rank);
        if (ty_takes_shard(c->links, lane->rank, rank, true))
            all &= take_shard(poll, c, rank);
    }
    return all;
}

void ty_cpu_spread_shard(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    collecting c = start_collecting(lane, transfer);
    ty_cpu_wait(lane, spread_some, &c);
}

void ty_cpu_pull_shards(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    enum { GRAIN = 1 << 20 };
    const ty_link *links = ty_links(transfer->link_table);
    ty_walk walk = ty_walk_of(transfer, lane->ranks, GRAIN);
    for (uint64_t index = 0; ty_walk_to(&walk, &transfer->collective, index); index++) {
        bool bypass = ty_cpu_should_bypass((int64_t)(walk.width / TY_LINE) * lane->ranks, TY_LINE);
        for (int32_t turn = 1; turn < lane->ranks; turn++) {
            int32_t rank = ty_cpu_in_turn(lane, turn), holder = links[rank].holder;
            if (holder < 0 || holder == lane->rank)
                continue;
            ty_extent piece = ty_piece_of(&walk, transfer, index, rank);
            lane->cpu->path->copy(transfer->storages[lane->rank] + piece.offset,
                                  transfer->storages[holder] + piece.offset, piece.bytes, bypass);
        }
    }
}

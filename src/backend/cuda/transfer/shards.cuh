/* The steps of collectives. Neighbours' shards are read where they lie, and remote ones go through
 * pipes, a piece to a chunk. */
#ifndef TY_BACKEND_CUDA_TRANSFER_SHARDS_CUH
#define TY_BACKEND_CUDA_TRANSFER_SHARDS_CUH

#include "backend/cuda/transfer/pipes.cuh"
#include "backend/cuda/transfer/tiles.cuh"

DEVICE uint8_t *own_storage(block_task task)
{
    return task.transfer->storages[own_rank(task)];
}

/* A warp's way through each piece for each other rank. */
typedef struct tour {
    ty_walk walk;
    uint64_t piece;
    uint32_t position, workers;
    int32_t peer;
} tour;

DEVICE tour tour_of(block_task task, warp_set workers)
{
    tour result = {ty_walk_of(task.transfer, all_ranks(task), task.launch->grain), 0,
                   (uint32_t)workers.member, (uint32_t)workers.size, -1};
    return result;
}

/* The order of peers differs from rank to rank and from piece to piece, so that all links are busy
 * at once, and the pieces of a few wanted peers go to all warps. */
DEVICE bool next_stop(block_task task, tour *t)
{
    uint32_t others = (uint32_t)all_ranks(task) - 1;
    if (!others)
        return false;
    t->position += t->peer < 0 ? 0 : t->workers;
    t->piece += t->position / others;
    t->position %= others;
    uint32_t turn = (t->position + ((uint32_t)t->piece * 0x9E3779B1U >> 16)) % others;
    t->peer = (int32_t)(((uint32_t)own_rank(task) + 1 + turn) % (others + 1));
    return ty_walk_to(&t->walk, &task.transfer->collective, t->piece);
}

DEVICE bool send_shards(block_task task, mover *m, warp_set workers, bool spreads)
{
    for (tour t = tour_of(task, workers); next_stop(task, &t);) {
        if (!ty_sends_shard(links(task), own_rank(task), t.peer, spreads))
            continue;
        ty_extent piece =
            ty_piece_of(&t.walk, task.transfer, t.piece, spreads ? own_rank(task) : t.peer);
        if (!put_chunk(task, m, t.peer, &links(task)[t.peer].out[TY_PIPE_SHARDS], t.piece,
                       own_storage(task) + piece.offset, (uint32_t)piece.bytes, 0))
            return false;
    }
    return true;
}

DEVICE bool take_shards(block_task task, mover *m, warp_set workers)
{
    for (tour t = tour_of(task, workers); next_stop(task, &t);) {
        if (!ty_takes_shard(links(task), own_rank(task), t.peer, true))
            continue;
        ty_extent piece = ty_piece_of(&t.walk, task.transfer, t.piece, t.peer);
        if (!take_chunk(task, m, t.peer, &links(task)[t.peer].in[TY_PIPE_SHARDS], t.piece,
                        own_storage(task) + piece.offset, (uint32_t)piece.bytes))
            return false;
    }
    return true;
}

/* By one warp of the last block. */
DEVICE void advance_shard_pipes(block_task task, bool spreads)
{
    uint64_t pieces = ty_pieces_of(task.transfer, all_ranks(task), task.launch->grain);
    for (int32_t peer = warp_lane(); peer < all_ranks(task); peer += WARP) {
        if (ty_sends_shard(links(task), own_rank(task), peer, spreads))
            links(task)[peer].out[TY_PIPE_SHARDS].next += pieces;
        if (ty_takes_shard(links(task), own_rank(task), peer, spreads))
            links(task)[peer].in[TY_PIPE_SHARDS].next += pieces;
    }
}

DEVICE void pull_shards(block_task task, mover *m)
{
    for (tour t = tour_of(task, whole_grid(task)); next_stop(task, &t);) {
        int32_t holder = links(task)[t.peer].holder;
        if (holder < 0 || holder == own_rank(task))
            continue;
        ty_extent piece = ty_piece_of(&t.walk, task.transfer, t.piece, t.peer);
        copy_bytes(m, own_storage(task) + piece.offset,
                   task.transfer->storages[holder] + piece.offset, (uint32_t)piece.bytes);
    }
}

/* ---- Sums ---- */

/* Every rank's copy of one piece. They are aligned as this rank's is, or better. */
typedef struct shard_terms {
    block_task task;
    uint64_t piece, offset;
    int32_t count;
    uint32_t misaligned;
} shard_terms;

/* NULL unless `rank` is remote. */
DEVICE const ty_pipe *term_pipe(block_task task, int32_t rank)
{
    bool is_remote = ty_route(task.ctx) && rank < all_ranks(task) &&
                     ty_takes_shard(links(task), own_rank(task), rank, false);
    return is_remote ? &links(task)[rank].in[TY_PIPE_SHARDS] : NULL;
}

DEVICE const uint8_t *term_at(const shard_terms *terms, int32_t rank)
{
    const uint8_t *storage = rank < terms->count ? terms->task.transfer->storages[rank] : NULL;
    if (storage)
        return storage + terms->offset;
    const ty_pipe *pipe = term_pipe(terms->task, rank);
    return pipe ? chunk_in(pipe, terms->piece) : NULL;
}

/* All threads look once. The host's memory is slow to poll, so only one waits at a time. */
DEVICE bool await_terms(block_task task, uint64_t piece)
{
    for (int32_t first = 0; first < all_ranks(task); first += WARP) {
        const ty_pipe *pipe = term_pipe(task, first + warp_lane());
        bool misses =
            pipe && load_acquire_system(&label_of(pipe, piece)->tag) != /* with ty_deliver */
                        ty_pipe_tag(pipe->next + piece);
        for (uint32_t left = __ballot_sync(ALL, misses); left; left &= left - 1) {
            int32_t rank = first + lowest_bit(left);
            if (!await_for_warp(task, label_signal(task, rank, term_pipe(task, rank), piece)))
                return false;
        }
    }
    __syncwarp();
    return true;
}

DEVICE void free_terms(block_task task, uint64_t piece)
{
    __syncwarp();
    fence_system(); /* with the acquire in the proxy's `acknowledge` */
    for (int32_t rank = warp_lane(); rank < all_ranks(task); rank += WARP) {
        const ty_pipe *pipe = term_pipe(task, rank);
        if (pipe)
            store_relaxed_system(freed_word(pipe, piece), ty_pipe_tag(pipe->next + piece));
    }
}

DEVICE bool sum_shard(block_task task, warp_set workers)
{
    const ty_collective_job *job = &task.transfer->collective;
    bool remote = ty_route(task.ctx);
    uint8_t *own = own_storage(task);
    ty_walk walk = ty_walk_of(task.transfer, all_ranks(task), task.launch->grain);
    for (uint64_t index = (uint64_t)workers.member; ty_walk_to(&walk, job, index);
         index += (uint64_t)workers.size) {
        ty_extent piece = ty_piece_of(&walk, task.transfer, index, own_rank(task));
        shard_terms terms = {task, index, piece.offset, all_ranks(task), 0};
        if (remote && !await_terms(task, index))
            return false;
        sum_terms(job->dtype, &terms, job->scale, own + piece.offset, (uint32_t)piece.bytes);
        if (remote)
            free_terms(task, index);
    }
    return true;
}

#endif

/* The steps of collectives. Neighbours' shards are read where they lie, and remote ones go through
 * pipes, a piece to a chunk. */
#ifndef TY_BACKEND_CUDA_TRANSFER_SHARDS_CUH
#define TY_BACKEND_CUDA_TRANSFER_SHARDS_CUH

#include "backend/cuda/transfer/pipes.cuh"
#include "backend/cuda/transfer/tiles.cuh"

DEVICE uint8_t *own_storage(const ty_transfer_args *c)
{
    return c->transfer.storages[own_rank(c)];
}

/* A warp's way through each piece for each other rank. */
typedef struct tour {
    ty_walk walk;
    uint64_t piece;
    uint32_t position, workers;
    int32_t peer;
} tour;

DEVICE tour tour_of(const ty_transfer_args *c, warp_set workers)
{
    tour result = {ty_walk_of(&c->transfer, all_ranks(c), c->grain), 0, (uint32_t)workers.member,
                   (uint32_t)workers.size, -1};
    return result;
}

/* The order of peers differs from rank to rank and from piece to piece, so that all links are busy
 * at once, and the pieces of a few wanted peers go to all warps. */
DEVICE bool next_stop(const ty_transfer_args *c, tour *t)
{
    uint32_t others = (uint32_t)all_ranks(c) - 1;
    if (!others)
        return false;
    t->position += t->peer < 0 ? 0 : t->workers;
    t->piece += t->position / others;
    t->position %= others;
    uint32_t turn = (t->position + ((uint32_t)t->piece * 0x9E3779B1U >> 16)) % others;
    t->peer = (int32_t)(((uint32_t)own_rank(c) + 1 + turn) % (others + 1));
    return ty_walk_to(&t->walk, &c->transfer.collective, t->piece);
}

/* Whether a step uses the pipes with `peer`. For a sum, each remote rank gets its own shard from
 * every other. To `spread` a shard, only its holders get it. */
DEVICE bool sends_shard_to(const ty_transfer_args *c, bool spreads, int32_t peer)
{
    return spreads ? links(c)[peer].holds : ty_is_remote_link(links(c), own_rank(c), peer);
}

DEVICE bool takes_shard_from(const ty_transfer_args *c, bool spreads, int32_t peer)
{
    return ty_is_remote_link(links(c), own_rank(c), peer) &&
           (!spreads || links(c)[peer].holder == own_rank(c));
}

DEVICE bool send_shards(const ty_transfer_args *c, mover *m, warp_set workers, bool spreads)
{
    for (tour t = tour_of(c, workers); next_stop(c, &t);) {
        if (!sends_shard_to(c, spreads, t.peer))
            continue;
        ty_extent piece =
            ty_piece_of(&t.walk, &c->transfer, t.piece, spreads ? own_rank(c) : t.peer);
        if (!put_chunk(c, m, t.peer, &links(c)[t.peer].out[TY_PIPE_SHARDS], t.piece,
                       own_storage(c) + piece.offset, (uint32_t)piece.bytes, 0))
            return false;
    }
    return true;
}

DEVICE bool take_shards(const ty_transfer_args *c, mover *m, warp_set workers)
{
    for (tour t = tour_of(c, workers); next_stop(c, &t);) {
        if (!takes_shard_from(c, true, t.peer))
            continue;
        ty_extent piece = ty_piece_of(&t.walk, &c->transfer, t.piece, t.peer);
        if (!take_chunk(c, m, t.peer, &links(c)[t.peer].in[TY_PIPE_SHARDS], t.piece,
                        own_storage(c) + piece.offset, (uint32_t)piece.bytes))
            return false;
    }
    return true;
}

/* By one warp of the last block. */
DEVICE void advance_shard_pipes(const ty_transfer_args *c, bool spreads)
{
    uint64_t pieces = ty_pieces_of(&c->transfer, all_ranks(c), c->grain);
    for (int32_t peer = lane_id(); peer < all_ranks(c); peer += WARP) {
        if (sends_shard_to(c, spreads, peer))
            links(c)[peer].out[TY_PIPE_SHARDS].next += pieces;
        if (takes_shard_from(c, spreads, peer))
            links(c)[peer].in[TY_PIPE_SHARDS].next += pieces;
    }
}

DEVICE void pull_shards(const ty_transfer_args *c, mover *m)
{
    for (tour t = tour_of(c, whole_grid()); next_stop(c, &t);) {
        int32_t holder = links(c)[t.peer].holder;
        if (holder < 0 || holder == own_rank(c))
            continue;
        ty_extent piece = ty_piece_of(&t.walk, &c->transfer, t.piece, t.peer);
        copy_bytes(m, own_storage(c) + piece.offset, c->transfer.storages[holder] + piece.offset,
                   (uint32_t)piece.bytes);
    }
}

/* ---- Sums ----------------------------------------------------------------------------------- */

/* Every rank's copy of one piece. They are aligned as this rank's is, or better. */
typedef struct shard_terms {
    const ty_transfer_args *c;
    uint64_t piece, offset;
    int32_t count;
    uint32_t misaligned;
} shard_terms;

/* NULL unless `rank` is remote. */
DEVICE const ty_pipe *term_pipe(const ty_transfer_args *c, int32_t rank)
{
    bool is_remote =
        ty_route(&c->task.ctx) && rank < all_ranks(c) && takes_shard_from(c, false, rank);
    return is_remote ? &links(c)[rank].in[TY_PIPE_SHARDS] : NULL;
}

DEVICE const uint8_t *term_at(const shard_terms *terms, int32_t rank)
{
    const uint8_t *storage = rank < terms->count ? terms->c->transfer.storages[rank] : NULL;
    if (storage)
        return storage + terms->offset;
    const ty_pipe *pipe = term_pipe(terms->c, rank);
    return pipe ? chunk_in(pipe, terms->piece) : NULL;
}

/* All threads look once. The host's memory is slow to poll, so only one waits at a time. */
DEVICE bool await_terms(const ty_transfer_args *c, uint64_t piece)
{
    for (int32_t first = 0; first < all_ranks(c); first += WARP) {
        const ty_pipe *pipe = term_pipe(c, first + lane_id());
        bool misses =
            pipe && load_acquire_system(&label_of(pipe, piece)->tag) != /* with ty_deliver */
                        ty_pipe_tag(pipe->next + piece);
        for (uint32_t left = __ballot_sync(ALL, misses); left; left &= left - 1) {
            int32_t rank = first + lowest_bit(left);
            if (!await_for_warp(c, label_signal(c, rank, term_pipe(c, rank), piece)))
                return false;
        }
    }
    __syncwarp();
    return true;
}

DEVICE void free_terms(const ty_transfer_args *c, uint64_t piece)
{
    __syncwarp();
    fence_system(); /* with the acquire in the proxy's `acknowledge` */
    for (int32_t rank = lane_id(); rank < all_ranks(c); rank += WARP) {
        const ty_pipe *pipe = term_pipe(c, rank);
        if (pipe)
            store_relaxed_system(freed_word(pipe, piece), ty_pipe_tag(pipe->next + piece));
    }
}

DEVICE bool sum_shard(const ty_transfer_args *c, warp_set workers)
{
    const ty_collective_job *job = &c->transfer.collective;
    bool remote = ty_route(&c->task.ctx);
    uint8_t *own = own_storage(c);
    ty_walk walk = ty_walk_of(&c->transfer, all_ranks(c), c->grain);
    for (uint64_t index = (uint64_t)workers.member; ty_walk_to(&walk, job, index);
         index += (uint64_t)workers.size) {
        ty_extent piece = ty_piece_of(&walk, &c->transfer, index, own_rank(c));
        shard_terms terms = {c, index, piece.offset, all_ranks(c), 0};
        if (remote && !await_terms(c, index))
            return false;
        sum_terms(job->dtype, &terms, job->scale, own + piece.offset, (uint32_t)piece.bytes);
        if (remote)
            free_terms(c, index);
    }
    return true;
}

#endif

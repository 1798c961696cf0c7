/* How a warp copies rows. Each thread may name a row of its own, which suits a token's top-k slots.
 *
 * Rows pass through the warp's stage, its staging buffer in shared memory, a piece of each at a
 * time. The warp waits for each piece, and the block's other warps keep the memory system busy
 * meanwhile. TMA fills and empties the stage. Without it, the threads do, with asynchronous loads:
 * registers alone would keep too few bytes in flight for a link. Rows not aligned to 16 skip the
 * stage. */
#ifndef TY_BACKEND_CUDA_DEVICE_MOVER_CUH
#define TY_BACKEND_CUDA_DEVICE_MOVER_CUH

#include "backend/cuda/device/wait.cuh"

#define VECTOR_BYTES (WARP * 16) /* what a warp moves with one wide access */

/* A warp's state for copying rows. */
typedef struct mover {
    uint8_t *stage;
    uint64_t *barrier;
    uint32_t stage_bytes; /* zero if it does not stage its rows */
    uint32_t parity;      /* of the barrier's current phase */
    uint32_t link_rows;
    bool bulk;                      /* it uses TMA */
    bool touched;                   /* ordinary accesses have used the stage since TMA did */
    bool evict_loads, evict_stores; /* nobody needs these bytes again soon */
} mover;

/* Of a mover that has a stage. */
DEVICE bool lacks_tma(const mover *m)
{
    return HAS_ASYNC_LOADS && !m->bulk;
}

/* Once for each `set` of the block's barriers that the warp uses. */
DEVICE mover start_mover(block_task task, int32_t set = 0)
{
    uint32_t index = (uint32_t)warp_uniform(warp());
    mover m = {};
    m.stage = stages(task) + index * task.launch->stage_bytes;
    m.barrier = &task.block->barriers[set][index];
    m.bulk = HAS_BULK && task.launch->bulk;
    m.stage_bytes = m.bulk || HAS_ASYNC_LOADS ? task.launch->stage_bytes : 0;
#if HAS_BULK
    if (m.bulk) {
        if (warp_lane() == 0)
            barrier_init(m.barrier);
        fence_proxy_shared(); /* with the first bulk_load, which completes on the barrier */
    }
#endif
    return m;
}

/* Makes the stage safe to overwrite, by TMA or otherwise. */
DEVICE void free_stage(mover *m)
{
#if HAS_BULK
    if (m->bulk) {
        bulk_stores_read();
        if (m->touched)
            fence_proxy_shared(); /* with the next bulk_load */
        m->touched = false;
    }
#else
    (void)m;
#endif
    __syncwarp();
}

/* For a block that has used all stages for something else. A barrier must follow. */
DEVICE void fence_stages(block_task task)
{
#if HAS_BULK
    if (task.launch->bulk)
        fence_proxy_shared(); /* with each warp's next bulk_load */
#else
    (void)task;
#endif
}

/* Waits until the rows have been written. A fence_tma and a release must follow. */
DEVICE void wait_for_stores(mover *m)
{
#if HAS_BULK
    if (m->bulk)
        bulk_stores_written();
#else
    (void)m;
#endif
}

/* By a whole warp, before finishes_last. */
DEVICE void add_link_rows(block_task task, uint32_t rows)
{
    if (warp_lane() == 0 && rows)
        atomicAdd(&task.block->link_rows, rows);
}

DEVICE void report_link_rows(block_task task, mover *m)
{
    add_link_rows(task, m->link_rows);
    m->link_rows = 0;
}

/* The same span of several rows, being read piece by piece. */
typedef struct reading {
    const uint8_t *from;  /* this thread's row, or NULL */
    uint32_t rows;        /* the threads that have one */
    uint32_t misaligned;  /* the low bits of all addresses and sizes */
    uint32_t piece_bytes; /* zero if the rows are read where they lie */
    span piece;
    uint32_t end;
} reading;

/* Where the piece of thread `holder`'s row lies. */
DEVICE uint8_t *staged(const mover *m, const reading *r, int32_t holder)
{
    return m->stage + (uint32_t)__popc(r->rows & bits_below(holder)) * r->piece_bytes;
}

DEVICE void request_vectors(const mover *m, const reading *r)
{
    uint8_t *piece = m->stage;
#pragma unroll 1
    for (uint32_t left = r->rows; left; left &= left - 1, piece += r->piece_bytes) {
        const uint8_t *from = pointer_of(lowest_bit(left), r->from) + r->piece.begin;
#pragma unroll 2
        for (uint32_t at = (uint32_t)warp_lane() * 16; at < r->piece.end - r->piece.begin;
             at += VECTOR_BYTES)
            async_load(piece + at, from + at);
    }
}

DEVICE void request_piece(mover *m, reading *r, uint32_t begin)
{
    r->piece.begin = begin;
    r->piece.end = r->piece_bytes ? min(begin + r->piece_bytes, r->end) : r->end;
    if (!r->piece_bytes)
        return;
    free_stage(m);
    if (lacks_tma(m)) {
        request_vectors(m, r);
        return;
    }
#if HAS_BULK
    uint32_t bytes = r->piece.end - begin;
    if (warp_lane() == 0)
        barrier_expect(m->barrier, bytes * (uint32_t)__popc(r->rows));
    __syncwarp();
    if (r->from)
        bulk_load(staged(m, r, warp_lane()), r->from + begin, bytes, m->barrier, m->evict_loads);
#endif
}

/* Asks for the first piece. `others` are more addresses that must be aligned for wide accesses. If
 * the span needs several pieces, they are multiples of `grain`, and of 1024 if the stage allows. */
DEVICE reading start_reading(mover *m, const uint8_t *from, uintptr_t others, span part,
                             uint32_t grain)
{
    reading r = {from, __ballot_sync(ALL, from != NULL), 0, 0, part, part.end};
    uint32_t bits = (uint32_t)((uintptr_t)from | others) | part.begin | part.end;
    r.misaligned = __reduce_or_sync(ALL, bits) % 16;
    if (r.rows && !r.misaligned) {
        uint32_t per_row = (uint32_t)ty_div_small((int32_t)m->stage_bytes, __popc(r.rows));
        bool fits = part.end - part.begin <= per_row - per_row % TY_LINE;
        r.piece_bytes = per_row & ~((fits ? TY_LINE : per_row < 1024 ? grain : 1024) - 1);
    }
    request_piece(m, &r, part.begin);
    return r;
}

/* For rows that are staged. */
DEVICE void await_piece(mover *m)
{
    if (lacks_tma(m)) {
        async_loads_done();
        __syncwarp();
        return;
    }
#if HAS_BULK
    barrier_wait(m->barrier, m->parity);
    m->parity ^= 1;
#endif
}

DEVICE bool next_piece(mover *m, reading *r)
{
    if (r->piece.end == r->end)
        return false;
    request_piece(m, r, r->piece.end);
    return true;
}

/* Reads one row once, and writes it to the `to` of every thread in `targets`. */
template <typename word>
DEVICE void spread_words(const uint8_t *from, uint8_t *to, uint32_t targets, span part)
{
    enum { DEPTH = 4, TILE = WARP * sizeof(word) };
    for (uint32_t base = part.begin; base < part.end; base += DEPTH * TILE) {
        uint32_t at = base + (uint32_t)(warp_lane() * sizeof(word));
        word held[DEPTH] = {};
#pragma unroll
        for (uint32_t i = 0; i < DEPTH; i++)
            if (at + i * TILE < part.end)
                held[i] = *(const word *)(from + at + i * TILE);
        for (uint32_t left = targets; left; left &= left - 1) {
            uint8_t *target = pointer_of(lowest_bit(left), to);
#pragma unroll
            for (uint32_t i = 0; i < DEPTH; i++)
                if (at + i * TILE < part.end)
                    *(word *)(target + at + i * TILE) = held[i];
        }
    }
}

DEVICE void copy_with_loads(const reading *r, uint8_t *to, int32_t holder)
{
    for (uint32_t left = r->rows; left; left &= left - 1) {
        const uint8_t *from = pointer_of(lowest_bit(left), r->from);
        uint32_t its = __ballot_sync(ALL, to && holder == lowest_bit(left));
        if (r->misaligned == 0)
            spread_words<uint4>(from, to, its, r->piece);
        else if (r->misaligned % 4 == 0)
            spread_words<uint32_t>(from, to, its, r->piece);
        else
            spread_words<uint8_t>(from, to, its, r->piece);
    }
}

DEVICE reading start_copy(mover *m, const uint8_t *from, uint8_t *to, span part)
{
    return start_reading(m, from, (uintptr_t)to, part, TY_LINE);
}

/* `piece` is where this thread's `to` finds its bytes. */
DEVICE void store_vectors(const mover *m, const reading *r, uint8_t *to, const uint8_t *piece)
{
#pragma unroll 1
    for (uint32_t left = __ballot_sync(ALL, to != NULL); left; left &= left - 1) {
        uint4 *target = (uint4 *)(pointer_of(lowest_bit(left), to) + r->piece.begin);
        const uint4 *from =
            (const uint4 *)(m->stage +
                            __shfl_sync(ALL, (uint32_t)(piece - m->stage), lowest_bit(left)));
#pragma unroll 2
        for (uint32_t i = (uint32_t)warp_lane(); i < (r->piece.end - r->piece.begin) / 16;
             i += WARP)
            if (m->evict_stores)
                __stcs(target + i, from[i]);
            else
                store_global(target + i, from[i]);
    }
}

/* Each thread with a `to` gets a copy of the row of thread `holder`. */
DEVICE void finish_copy(mover *m, reading *r, uint8_t *to, int32_t holder)
{
    if (!r->piece_bytes) {
        copy_with_loads(r, to, holder);
        return;
    }
    do {
        await_piece(m);
        if (lacks_tma(m))
            store_vectors(m, r, to, staged(m, r, holder));
#if HAS_BULK
        else if (to)
            bulk_store(to + r->piece.begin, staged(m, r, holder), r->piece.end - r->piece.begin,
                       m->evict_stores);
#endif
    } while (next_piece(m, r));
}

/* Short rows are copied several at a time, each by its own few threads, to keep the stage full. */
typedef struct subwarp {
    int32_t rows, threads; /* powers of two, whose product is a warp */
    int32_t row, slot;     /* this thread's */
} subwarp;

DEVICE subwarp subwarp_of(block_task task, bool several)
{
    int32_t shift = several ? task.launch->subwarp_shift : 0;
    subwarp result = {1 << shift, WARP >> shift, warp_lane() >> (5 - shift),
                      warp_lane() & (WARP - 1) >> shift};
    return result;
}

/* The first of the threads that share this one's row. */
DEVICE int32_t holder_in(subwarp b)
{
    return warp_lane() - b.slot;
}

/* Of the threads that share this one's row, those for which `holds` is true, from bit 0 on. */
DEVICE uint32_t ballot_in(subwarp b, bool holds)
{
    return __ballot_sync(ALL, holds) >> holder_in(b) & ALL >> (WARP - b.threads);
}

/* Any alignment. */
DEVICE void zero_bytes(uint8_t *at, uint64_t bytes, uint64_t worker, uint64_t workers)
{
    if (((uintptr_t)at | bytes) % 16 == 0) {
        for (uint64_t i = worker; i < bytes / 16; i += workers)
            ((uint4 *)at)[i] = make_uint4(0, 0, 0, 0);
    } else {
        for (uint64_t i = worker; i < bytes; i += workers)
            at[i] = 0;
    }
}

#endif

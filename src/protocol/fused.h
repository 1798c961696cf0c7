/* The order of work in the kernel that fuses a layer. Each strip of rows is pulled from its homes
 * into one ring, multiplied into a second ring, and multiplied again into the homes' return slots.
 *
 * A cluster takes its share of each GEMM's tiles in that GEMM's own order (tiles.h). A tile's index
 * over the GEMM's columns is its position, which is within a band of its strip. The second GEMM
 * trails the first by a lag, so that its stores are spread over the whole time, and so that every
 * wait is for work that comes earlier:
 *
 *     pulling a strip       waits for the first GEMM to finish the strip before it in its slot
 *     the first GEMM        for its rows, and for the second to finish with its output's slot
 *     the second GEMM       for the first to finish its strip */
#ifndef TY_PROTOCOL_FUSED_H
#define TY_PROTOCOL_FUSED_H

#include "protocol/tiles.h"

typedef struct ty_fused_order {
    int32_t columns[2]; /* of each GEMM */
    int32_t lag;        /* in strips */
    int32_t spread;     /* up to so much is added to it, so that blocks store at different times */
    int32_t slots[2];   /* of the ring that each GEMM reads */
} ty_fused_order;

/* These only rise. */
typedef struct ty_strip_counters {
    uint32_t pulled;      /* rows */
    uint32_t finished[2]; /* each GEMM's tiles, in units of TY_TILE_PARTS */
} ty_strip_counters;

#define TY_TILE_PARTS 8

/* No routing has more. */
TY_INLINE int64_t ty_most_strips(int64_t rows, int32_t experts)
{
    return rows / TY_TILE_ROWS + TY_MIN(rows, experts);
}

/* A cluster's tile lies less than a band from its position, or one more for the second of a pair,
 * which gives the least lag and rings that cannot deadlock. A wave is the strips that `blocks` work
 * on at once. Two more of those make waiting rare. */
TY_INLINE ty_fused_order ty_fused_order_of(int32_t first_columns, int32_t second_columns,
                                           int32_t blocks, int64_t most_strips)
{
    enum { WIDEST_WAVE = 24 };
    int32_t wave = TY_MIN((blocks + first_columns - 1) / first_columns, WIDEST_WAVE);
    int32_t lag = TY_BAND_STRIPS + 1 + 2 * wave, spread = 2 * wave;
    int32_t rows = 2 * TY_BAND_STRIPS + 2 * wave + spread, inner = rows + lag;
    ty_fused_order order = {
        {first_columns, second_columns},
        lag,
        spread,
        {(int32_t)TY_MIN(rows, most_strips), (int32_t)TY_MIN(inner, most_strips)}};
    return order;
}

/* A cluster's place in both orders. */
typedef struct ty_fused_cursor {
    ty_tile_cursor firsts, seconds;
    int32_t first, second; /* its next tile of each GEMM */
    int32_t lag;
} ty_fused_cursor;

/* For the cluster of `size` that starts with `block`. Clusters take the second GEMM's tiles in
 * reverse, so that its last few go to those that had none of the first's last few. */
TY_INLINE ty_fused_cursor ty_fused_start(const ty_fused_order *order, const int32_t *offsets,
                                         int32_t experts, int32_t block, int32_t blocks,
                                         int32_t size)
{
    ty_fused_cursor cursor = {{offsets, experts, order->columns[0], 0, 0},
                              {offsets, experts, order->columns[1], 0, 0},
                              block,
                              blocks - size - block,
                              order->lag + order->spread * block / blocks};
    return cursor;
}

/* Returns the GEMM of the cluster's next tiles. The first has no rows once all are done. */
TY_INLINE int32_t ty_fused_next(ty_fused_cursor *c, const ty_fused_order *order, int32_t blocks,
                                int32_t size, ty_tile tiles[2])
{
    if (c->first < (c->second / order->columns[1] + c->lag) * order->columns[0]) {
        ty_tiles_at(&c->firsts, c->first, size, tiles);
        c->first += blocks;
        if (tiles[0].rows)
            return 0;
    }
    ty_tiles_at(&c->seconds, c->second, size, tiles);
    c->second += blocks;
    return 1;
}

/* Where a strip's rows lie in the ring that `gemm` reads. */
TY_INLINE int32_t ty_ring_row(const ty_fused_order *order, int32_t gemm, int32_t strip)
{
    return strip % order->slots[gemm] * TY_TILE_ROWS;
}

/* A counter, and the value that it has to reach. With no counter there is nothing to wait for. */
typedef struct ty_condition {
    const uint32_t *counter;
    uint32_t value;
} ty_condition;

TY_INLINE ty_condition ty_finished(const ty_fused_order *order, const ty_strip_counters *counters,
                                   int32_t gemm, int32_t strip)
{
    ty_condition c = {strip < 0 ? NULL : &counters[strip].finished[gemm],
                      (uint32_t)order->columns[gemm] * TY_TILE_PARTS};
    return c;
}

/* Before a strip is written to the ring that `gemm` reads. */
TY_INLINE ty_condition ty_slot_is_free(const ty_fused_order *order,
                                       const ty_strip_counters *counters, int32_t gemm,
                                       int32_t strip)
{
    return ty_finished(order, counters, gemm, strip - order->slots[gemm]);
}

/* Before a tile's rows are read. */
TY_INLINE ty_condition ty_rows_are_there(const ty_fused_order *order,
                                         const ty_strip_counters *counters, int32_t gemm,
                                         ty_tile tile)
{
    ty_condition pulled = {&counters[tile.strip].pulled, (uint32_t)tile.rows};
    return gemm == 0 ? pulled : ty_finished(order, counters, 0, tile.strip);
}

#endif

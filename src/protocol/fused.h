/* The order of work in the kernel that fuses a layer. Each strip of rows is pulled from its homes
 * into one ring, multiplied into a second ring, and multiplied again into the homes' return slots.
 *
 * The grid takes each GEMM's tiles in that GEMM's own order (tiles.h), a wave of one for each block
 * at a time. Blocks that read the same weights thus stay in step, and find them in L2. The second
 * GEMM trails the first by a lag, so that its stores are spread over the whole time, and so that
 * every wait is for work that comes earlier:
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
    int32_t extra_lag;  /* of the grid's second half, so that the halves store at different times */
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

/* A tile's index over its GEMM's columns is less than a band from its strip. The least lag and
 * rings that cannot deadlock follow from that, and from the strips that a wave of each GEMM spans.
 * The rest is slack, which makes waiting rare. */
TY_INLINE ty_fused_order ty_fused_order_of(int32_t first_columns, int32_t second_columns,
                                           int32_t blocks, int64_t most_strips)
{
    enum { MOST_SLACK = 24, HALVED_GRID = 64 /* half of a smaller one shares too few weights */ };
    int32_t first_wave = (blocks + first_columns - 1) / first_columns;
    int32_t second_wave = (blocks + second_columns - 1) / second_columns;
    int32_t slack = TY_MIN(first_wave, MOST_SLACK);
    int32_t lag = TY_BAND_STRIPS + 1 + second_wave + slack;
    int32_t extra_lag = blocks < HALVED_GRID ? 0 : 3 * slack / 2;
    int32_t least = 2 * TY_BAND_STRIPS + first_wave;
    int32_t rows = least + 2 * slack, inner = least + lag + extra_lag + slack;
    ty_fused_order order = {
        {first_columns, second_columns},
        lag,
        extra_lag,
        {(int32_t)TY_MIN(rows, most_strips), (int32_t)TY_MIN(inner, most_strips)}};
    return order;
}

/* A cluster's place in both orders. */
typedef struct ty_fused_cursor {
    ty_tile_cursor firsts, seconds;
    int32_t first, second; /* the tile that starts each GEMM's next wave */
    int32_t block;         /* the cluster's first */
} ty_fused_cursor;

TY_INLINE ty_fused_cursor ty_fused_start(const ty_fused_order *order, const int32_t *offsets,
                                         int32_t experts, int32_t block)
{
    ty_fused_cursor cursor = {{offsets, experts, order->columns[0], 0, 0},
                              {offsets, experts, order->columns[1], 0, 0},
                              0,
                              0,
                              block};
    return cursor;
}

/* Returns the GEMM of the next tiles for a cluster of `size`. The first has no rows once all are
 * done. The second GEMM's waves run backwards over the grid, so that its last few tiles go to
 * blocks that had none of the first's last few. */
TY_INLINE int32_t ty_fused_next(ty_fused_cursor *c, const ty_fused_order *order, int32_t blocks,
                                int32_t size, ty_tile tiles[2])
{
    int32_t lag = order->lag + (2 * c->block < blocks ? 0 : order->extra_lag);
    if (c->first < (c->second / order->columns[1] + lag) * order->columns[0]) {
        ty_tiles_at(&c->firsts, c->first + c->block, size, tiles);
        c->first += blocks;
        if (tiles[0].rows)
            return 0;
    }
    c->second += blocks;
    ty_tiles_at(&c->seconds, c->second - size - c->block, size, tiles);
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

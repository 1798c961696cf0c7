/* The order of work in the kernel that fuses a layer. Each strip of rows is pulled from its homes
 * into one ring, multiplied into a second ring, and multiplied again into the homes' return slots.
 *
 * The tiles of both GEMMs, each in its own order (tiles.h), are merged into one series, in which
 * the second trails the first by a lag. Clusters draw tickets for the next tiles, and pullers for
 * the next rows. Blocks then reach their stores at different times, so the link is busy while
 * others multiply. Every wait is for an earlier ticket, whose holder is running, so the kernel ends
 * however few of its blocks have SMs:
 *
 *     pulling a strip       waits for the first GEMM to finish the strip before it in its slot
 *     the first GEMM        for its rows, and for the second to finish with its output's slot
 *     the second GEMM       for the first to finish its strip */
#ifndef TY_PROTOCOL_FUSED_H
#define TY_PROTOCOL_FUSED_H

#include "protocol/tiles.h"

typedef struct ty_fused_order {
    int32_t columns[2];   /* of each GEMM */
    int32_t lag;          /* in strips */
    int32_t slots[2];     /* of the ring that each GEMM reads */
    int32_t first_strips; /* that are pulled before any tile starts */
    bool keeps_rows;      /* for training: there are no rings, and the slots only set the pace */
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

/* A tile's index over its GEMM's columns is less than a band from its strip, and a pair of tiles
 * blurs that by two more. The least lag and rings that cannot deadlock follow. The slack is the
 * strips that `blocks` work on at once, and makes waiting rare. The first tiles also go down a
 * band, which is seldom full. */
TY_INLINE ty_fused_order ty_fused_order_of(int32_t first_columns, int32_t second_columns,
                                           int32_t blocks, int64_t most_strips)
{
    enum { REACH = TY_BAND_STRIPS + 2, MOST_SLACK = 24 };
    int32_t slack = TY_MIN((blocks + first_columns - 1) / first_columns, MOST_SLACK);
    int32_t lag = REACH + slack, rows = 2 * (REACH + slack), inner = 2 * REACH + lag + slack;
    ty_fused_order order = {
        {first_columns, second_columns},
        lag,
        {(int32_t)TY_MIN(rows, most_strips), (int32_t)TY_MIN(inner, most_strips)},
        (int32_t)TY_MIN(TY_MAX(slack, TY_BAND_STRIPS / 2), most_strips),
        false};
    return order;
}

/* The arguments of ty_tiles_at, in one GEMM's order. */
typedef struct ty_fused_task {
    int32_t gemm, index;
} ty_fused_task;

/* For clusters of `size`, and `strips` in all. After the lag, each GEMM in turn gets as many
 * tickets as it has columns. Tickets beyond the last are for tiles that the second GEMM does not
 * have. */
TY_INLINE ty_fused_task ty_fused_task_of(const ty_fused_order *order, int32_t strips, int32_t size,
                                         int32_t ticket)
{
    int32_t run = order->columns[0], period = run + order->columns[1];
    int32_t lead = (order->lag * run + size - 1) / size, all = (strips * run + size - 1) / size;
    int32_t since = TY_MAX(ticket - lead, 0), within = since % period;
    int32_t before = TY_MIN(ticket, lead) + since / period * run + TY_MIN(within, run);
    ty_fused_task first = {0, before * size}, second = {1, (ticket - TY_MIN(before, all)) * size};
    return within < run && before < all ? first : second;
}

/* Where a tile's rows lie in the ring that `gemm` reads. */
TY_INLINE int32_t ty_ring_row(const ty_fused_order *order, int32_t gemm, ty_tile tile)
{
    return order->keeps_rows ? tile.first_row : tile.strip % order->slots[gemm] * TY_TILE_ROWS;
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

/* The order in which a grouped GEMM's tiles are computed. A tile is up to TY_TILE_ROWS rows of one
 * expert times TY_TILE_WEIGHTS rows of its matrix, over the whole depth, so no sum is ever split.
 *
 * Experts come in turn. An expert's rows are cut into strips. A band of strips is swept column by
 * column, down one and up the next. The tiles that a GPU works on at once then read few different
 * rows and weights, and tiles 2n and 2n + 1 mostly have the same weights, which a cluster loads
 * once. */
#ifndef TY_PROTOCOL_TILES_H
#define TY_PROTOCOL_TILES_H

#include "protocol/base.h"

#define TY_TILE_ROWS 128
#define TY_TILE_WEIGHTS 256
#define TY_BAND_STRIPS 16

typedef struct ty_tile {
    int32_t expert, column;
    int32_t strip;           /* the tiles with the same rows. All experts' are numbered in turn */
    int32_t first_row, rows; /* no rows: there is no such tile */
} ty_tile;

/* A place in the order. The last two fields start as zero. */
typedef struct ty_tile_cursor {
    const int32_t *offsets; /* [experts + 1]: each one's first row, then the end */
    int32_t experts, columns;
    int32_t expert, first_strip;
} ty_tile_cursor;

TY_INLINE int32_t ty_strips_of(const int32_t *offsets, int32_t expert)
{
    return (int32_t)ty_div_up((uint32_t)(offsets[expert + 1] - offsets[expert]), TY_TILE_ROWS);
}

/* Tile `index` of an expert with so many strips, as if it were the first expert. */
TY_INLINE ty_tile ty_tile_of_expert(int32_t index, int32_t strips, int32_t columns)
{
    int32_t above = index / (TY_BAND_STRIPS * columns) * TY_BAND_STRIPS;
    int32_t height = TY_MIN(strips - above, TY_BAND_STRIPS), within = index - above * columns;
    int32_t column = within / height, step = within - column * height;
    ty_tile tile = {0, column, above + (column % 2 ? height - 1 - step : step), 0, 0};
    return tile;
}

/* `index` is no lower than in the cursor's previous call. */
TY_INLINE ty_tile ty_tile_at(ty_tile_cursor *cursor, int32_t index)
{
    for (; cursor->expert < cursor->experts; cursor->expert++) {
        int32_t first = cursor->offsets[cursor->expert], end = cursor->offsets[cursor->expert + 1];
        int32_t strips = ty_strips_of(cursor->offsets, cursor->expert);
        int32_t own = index - cursor->first_strip * cursor->columns;
        if (own < strips * cursor->columns) {
            ty_tile tile = ty_tile_of_expert(own, strips, cursor->columns);
            tile.expert = cursor->expert;
            tile.first_row = first + tile.strip * TY_TILE_ROWS;
            tile.rows = TY_MIN(end - tile.first_row, TY_TILE_ROWS);
            tile.strip += cursor->first_strip;
            return tile;
        }
        cursor->first_strip += strips;
    }
    ty_tile none = {0, 0, 0, 0, 0};
    return none;
}

/* What a cluster of one or two blocks takes at once. A lone block's tile is both. */
TY_INLINE void ty_tiles_at(ty_tile_cursor *cursor, int32_t index, int32_t size, ty_tile tiles[2])
{
    tiles[0] = ty_tile_at(cursor, index);
    tiles[1] = size == 2 ? ty_tile_at(cursor, index + 1) : tiles[0];
}

TY_INLINE bool ty_same_weights(ty_tile a, ty_tile b)
{
    return a.rows && b.rows && a.expert == b.expert && a.column == b.column;
}

#endif

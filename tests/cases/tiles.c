/* The orders in which the experts' kernels take their work. These need no GPU. */
#include <stdlib.h>
#include <string.h>

#include "harness/test.h"
#include "protocol/fused.h"
#include "rig/numbers.h"

enum { MOST_EXPERTS = 40, MOST_STRIPS = 1600, MOST_COLUMNS = 9, MOST_BLOCKS = 132 };

typedef struct shape {
    int32_t experts, strips, offsets[MOST_EXPERTS + 1];
} shape;

/* Experts are idle, have a few rows, or have up to a few bands. */
static shape random_shape(uint64_t *random)
{
    const int32_t bounds[] = {1, 3, 300, 2 * TY_BAND_STRIPS * TY_TILE_ROWS + 900};
    shape s = {.experts = 1 + rig_below(random, MOST_EXPERTS)};
    for (int32_t e = 0; e < s.experts; e++) {
        int32_t rows = rig_below(random, bounds[rig_below(random, COUNT(bounds))]);
        s.offsets[e + 1] = s.offsets[e] + rows;
        s.strips += (rows + TY_TILE_ROWS - 1) / TY_TILE_ROWS;
    }
    return s;
}

CASE(tiles_cover_every_row_once, .ranks = {1}, .traits = PURE)
{
    for (int32_t round = 0; round < 200; round++) {
        shape s = random_shape(&t->random);
        int32_t columns = 1 + rig_below(&t->random, MOST_COLUMNS), rows[MOST_COLUMNS] = {0};
        bool seen[MOST_STRIPS][MOST_COLUMNS] = {{false}};
        int32_t first_rows[MOST_STRIPS] = {0}, ends[MOST_STRIPS] = {0};
        ty_tile_cursor cursor = {s.offsets, s.experts, columns, 0, 0};
        for (int32_t index = 0; index < s.strips * columns; index++) {
            ty_tile tile = ty_tile_at(&cursor, index);
            REQUIRE(tile.rows > 0 && tile.rows <= TY_TILE_ROWS && tile.column < columns);
            REQUIRE(tile.first_row >= s.offsets[tile.expert]);
            REQUIRE(tile.first_row + tile.rows <= s.offsets[tile.expert + 1]);
            REQUIRE(abs(tile.strip - index / columns) < TY_BAND_STRIPS);
            REQUIRE(!seen[tile.strip][tile.column]);
            seen[tile.strip][tile.column] = true;
            rows[tile.column] += tile.rows;
            first_rows[tile.strip] = tile.first_row;
            ends[tile.strip] = tile.first_row + tile.rows;
        }
        REQUIRE_EQUAL(ty_tile_at(&cursor, s.strips * columns).rows, 0);
        REQUIRE(s.strips <= ty_most_strips(s.offsets[s.experts], s.experts));
        for (int32_t strip = 0; strip < s.strips; strip++)
            REQUIRE_EQUAL(first_rows[strip], strip ? ends[strip - 1] : 0);
        for (int32_t column = 0; column < columns; column++)
            REQUIRE_EQUAL(rows[column], s.offsets[s.experts]);
    }
}

/* ---- A model of the fused kernel ----
 *
 * Each cluster has one piece of work at a time, and one puller takes all strips in turn. A kernel's
 * loaders and pullers only run further ahead than these. Work that can start stays able to, so if
 * one run ends, all do. Runs differ in who is starved, which is what would overwrite a slot early.
 */

typedef struct cluster {
    ty_tile_cursor cursors[2];
    int32_t gemm;
    ty_tile tiles[2];
    bool has_work, has_begun;
} cluster;

typedef struct model {
    shape shape;
    ty_fused_order order;
    int32_t blocks, size; /* of a cluster */
    cluster clusters[MOST_BLOCKS];
    ty_tile_cursor strips;
    int32_t pulled, tickets;
    ty_strip_counters counters[MOST_STRIPS];
    int32_t holds[2][MOST_STRIPS];       /* the strip that was last written to each slot */
    int32_t parts[MOST_STRIPS], results; /* columns written of each strip, and tiles sent home */
} model;

static bool holds(ty_condition c)
{
    return !c.counter || *c.counter >= c.value;
}

static int32_t *slot(model *m, int32_t gemm, int32_t strip)
{
    return &m->holds[gemm][ty_ring_row(&m->order, gemm, (ty_tile){.strip = strip}) / TY_TILE_ROWS];
}

static bool pull(model *m)
{
    ty_tile strip = ty_tile_at(&m->strips, m->pulled);
    if (!strip.rows || !holds(ty_slot_is_free(&m->order, m->counters, 0, m->pulled)))
        return false;
    *slot(m, 0, m->pulled) = m->pulled;
    m->counters[m->pulled++].pulled = (uint32_t)strip.rows;
    return true;
}

static void take_work(model *m, cluster *c)
{
    ty_fused_task task = ty_fused_task_of(&m->order, m->shape.strips, m->size, m->tickets++);
    c->gemm = task.gemm;
    ty_tiles_at(&c->cursors[task.gemm], task.index, m->size, c->tiles);
    c->has_work = c->tiles[0].rows > 0;
    c->has_begun = false;
}

static bool can_begin(const model *m, int32_t gemm, ty_tile tile)
{
    return !tile.rows || (holds(ty_rows_are_there(&m->order, m->counters, gemm, tile)) &&
                          (gemm || holds(ty_slot_is_free(&m->order, m->counters, 1, tile.strip))));
}

/* A tile reads its rows, and may write, all the time from its beginning to its end. */
static void touch(model *m, int32_t gemm, ty_tile tile, bool ends)
{
    REQUIRE_EQUAL(*slot(m, gemm, tile.strip), tile.strip);
    if (gemm == 0)
        *slot(m, 1, tile.strip) = tile.strip;
    else
        REQUIRE_EQUAL(m->parts[tile.strip], m->order.columns[0]);
    *(gemm ? &m->results : &m->parts[tile.strip]) += ends;
    m->counters[tile.strip].finished[gemm] += ends ? TY_TILE_PARTS : 0;
}

static bool advance(model *m, cluster *c)
{
    if (!c->has_work || !can_begin(m, c->gemm, c->tiles[0]) ||
        !can_begin(m, c->gemm, c->tiles[m->size - 1]))
        return false;
    for (int32_t i = 0; i < m->size && c->tiles[i].rows; i++)
        touch(m, c->gemm, c->tiles[i], c->has_begun);
    if (c->has_begun)
        take_work(m, c);
    else
        c->has_begun = true;
    return true;
}

/* Party 0 is the puller. */
static bool step(model *m, int32_t party)
{
    return party ? advance(m, &m->clusters[party - 1]) : pull(m);
}

/* Returns whether all work was done. The party that is `starved` moves only if no other can. */
static bool run(model *m, uint64_t *random)
{
    int32_t parties = 1 + m->blocks / m->size, starved = rig_below(random, parties + 1);
    m->strips = (ty_tile_cursor){m->shape.offsets, m->shape.experts, 1, 0, 0};
    memset(m->holds, -1, sizeof m->holds);
    for (int32_t block = 0; block < m->blocks; block += m->size) {
        cluster *c = &m->clusters[block / m->size];
        for (int32_t gemm = 0; gemm < 2; gemm++)
            c->cursors[gemm] =
                (ty_tile_cursor){m->shape.offsets, m->shape.experts, m->order.columns[gemm], 0, 0};
        take_work(m, c);
    }
    for (bool moved = true; moved;) {
        int32_t first = rig_below(random, parties);
        moved = false;
        for (int32_t i = first; !moved && i < first + parties; i++)
            moved = i % parties != starved && step(m, i % parties);
        moved = moved || (starved < parties && step(m, starved));
    }
    return m->results == m->shape.strips * m->order.columns[1];
}

static model *random_model(uint64_t *random)
{
    model *m = calloc(1, sizeof *m);
    REQUIRE(m);
    m->shape = random_shape(random);
    m->size = 1 + rig_below(random, 2);
    m->blocks =
        m->size * (1 + rig_below(random, (rig_below(random, 2) ? 12 : MOST_BLOCKS) / m->size));
    int32_t first = 1 + rig_below(random, MOST_COLUMNS),
            second = 1 + rig_below(random, MOST_COLUMNS);
    int32_t planned =
        1 + rig_below(random, rig_below(random, 2) ? 2 : MOST_BLOCKS); /* only the slack */
    m->order = ty_fused_order_of(first, second, planned, TY_MAX(m->shape.strips, 1));
    return m;
}

CASE(tiles_of_the_fused_kernel_neither_deadlock_nor_overwrite, .ranks = {1}, .traits = PURE)
{
    int32_t wrapped = 0;
    for (int32_t round = 0; round < test_rounds(3000, 500); round++) {
        model *m = random_model(&t->random);
        wrapped += m->order.slots[1] < m->shape.strips;
        REQUIRE(run(m, &t->random));
        free(m);
    }
    REQUIRE(wrapped > 0);
}

/* So the model can fail. */
CASE(tiles_deadlock_without_a_lag_or_in_short_rings, .ranks = {1}, .traits = PURE)
{
    for (int32_t flaw = 0; flaw < 3; flaw++) {
        bool stuck = false;
        for (int32_t round = 0; !stuck && round < 500; round++) {
            model *m = random_model(&t->random);
            *(flaw == 2 ? &m->order.lag : &m->order.slots[flaw]) = TY_BAND_STRIPS / 2;
            stuck = !run(m, &t->random);
            free(m);
        }
        REQUIRE(stuck);
    }
}

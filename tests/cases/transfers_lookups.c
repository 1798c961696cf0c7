/* Lookups in tables that are spread over the ranks. */
#include "harness/transfers.h"
#include "rig/numbers.h"

static store open_table(test *t, size_t bytes, int32_t memory)
{
    store s = store_create(t, bytes, memory ? memory : test_info(t).network_memory);
    store_fill(&s, TY_BYTES);
    return s;
}

static void look_up(store *s, ty_lookup_input shape, size_t offset, bool column_major)
{
    lookup_case q;
    lookup_case_prepare(&q, s, shape, offset, column_major);
    test_begin(s->t);
    lookup_case_call(&q, s->t->streams[0]);
    test_settle(s->t);
    EXPECT_NO_ERROR(s->t);
    lookup_case_check(&q, 0);
    lookup_case_destroy(&q);
}

#define SHAPE(...) ((ty_lookup_input){__VA_ARGS__})

CASE(transfers_lookups, .ranks = {1, 2, 5})
{
    OPEN(t, .uses = TY_USE_LOOKUPS);
    for (int32_t memory = 0; memory <= TY_MEMORY_HOST; memory += TY_MEMORY_HOST) {
        store s = open_table(t, 200000, memory);
        look_up(&s, SHAPE(.row_bytes = 256, .num_tokens = 100, .per_token = 3), 0, false);
        look_up(&s, SHAPE(.row_bytes = 14336, .num_tokens = 9, .id_type = TY_IDS_INT64), 4096,
                false);
        look_up(&s, SHAPE(.row_bytes = TY_MAX_ROW_BYTES, .num_tokens = 5, .sms = 1), 16, false);
        look_up(&s, SHAPE(.row_bytes = 1, .num_tokens = 1500), 3, false);
        look_up(&s, SHAPE(.row_bytes = 70, .row_stride = 101, .num_tokens = 40), 0, false);
        look_up(&s, SHAPE(.row_bytes = 64, .num_tokens = t->rank % 2), 0, false);
        store_check(&s, "a table");
        if (memory == TY_MEMORY_HOST)
            test_require_bytes(s.at, s.expected, s.bytes, "a table, as the host sees it");
        store_forget(&s);
    }
}

CASE(transfers_lookups_with_scales, .ranks = {3})
{
    OPEN(t, .uses = TY_USE_LOOKUPS);
    store s = open_table(t, 100000, 0);
    for (int column_major = 0; column_major < 2; column_major++) {
        look_up(&s,
                SHAPE(.row_bytes = 128, .num_scales = 1, .row_stride = 144, .num_tokens = 50,
                      .per_token = 4),
                0, column_major);
        look_up(&s, SHAPE(.row_bytes = 7168, .num_scales = 56, .num_tokens = 7, .per_token = 2), 64,
                column_major);
        look_up(&s, SHAPE(.row_bytes = 36, .num_scales = 3, .num_tokens = 77), 4, column_major);
    }
    store_forget(&s);
}

/* Rank 0 looks several layers up at once, while their owners do nothing. Between islands the last
 * layer laps the rings, since all its rows lie on one rank. */
CASE(transfers_lookups_need_no_owner, .ranks = {3})
{
    enum { LAYERS = 3 };
    OPEN(t, .uses = TY_USE_LOOKUPS);
    store stores[] = {open_table(t, 60000, 0), open_table(t, 300000, TY_MEMORY_HOST)};
    lookup_case layers[LAYERS];
    int64_t tokens = t->rank == 0 ? 300 : 0;
    lookup_case_prepare(&layers[0], &stores[0], SHAPE(.row_bytes = 512, .num_tokens = tokens), 0,
                        false);
    lookup_case_prepare(&layers[1], &stores[0], SHAPE(.row_bytes = 96, .num_tokens = tokens), 30000,
                        false);
    lookup_case_prepare(&layers[2], &stores[1], SHAPE(.row_bytes = 16384, .num_tokens = tokens), 0,
                        false);
    int64_t rows = layers[2].input.table_rows;
    for (int64_t i = 0; i < tokens; i++)
        lookup_case_set(&layers[2], i, 2 * rows + i % rows);
    test_begin(t);
    for (int32_t i = 0; t->rank == 0 && i < 2 * LAYERS; i++)
        lookup_case_call(&layers[i % LAYERS], t->streams[i % 2]);
    test_settle(t);
    for (int32_t i = 0; i < LAYERS; i++) {
        lookup_case_check(&layers[i], 0);
        lookup_case_destroy(&layers[i]);
    }
    store_forget(&stores[1]);
    store_forget(&stores[0]);
}

CASE(transfers_lookup_out_of_range)
{
    OPEN(t, .uses = TY_USE_LOOKUPS);
    store s = open_table(t, 6400, 0);
    const int64_t bad[] = {400, -1, INT32_MIN, INT64_MAX, (1LL << 32) + 5};
    for (int32_t i = 0; i < COUNT(bad); i++) {
        lookup_case q;
        lookup_case_prepare(
            &q, &s, SHAPE(.row_bytes = 60, .num_scales = 1, .num_tokens = 90, .id_type = i > 2), 0,
            false);
        if (t->rank == 1) {
            lookup_case_set(&q, 37, bad[i]);
            lookup_case_set(&q, 88, 12345);
        }
        test_begin(t);
        lookup_case_call(&q, t->streams[0]);
        test_settle(t);
        if (t->rank == 1)
            EXPECT(t, TY_INVALID, 1, "position 37 %lld 400", (long long)bad[i]);
        lookup_case_check(&q, 0);
        lookup_case_destroy(&q);
        look_up(&s, SHAPE(.row_bytes = 64, .num_tokens = 20), 0, false);
    }
    store_forget(&s);
}

/* A neighbour's table stays mapped. A proxy has to say that its own is gone. */
CASE(transfers_lookup_in_a_destroyed_storage, .ranks = {2})
{
    OPEN(t, .uses = TY_USE_LOOKUPS);
    store s = open_table(t, 6400, 0), other = open_table(t, 6400, 0);
    lookup_case q;
    lookup_case_prepare(&q, &s, SHAPE(.row_bytes = 64, .num_tokens = 50), 0, false);
    if (t->rank == 1)
        ty_storage_destroy(s.storage);
    test_begin(t);
    if (t->rank == 0)
        lookup_case_call(&q, t->streams[0]);
    test_settle(t);
    if (t->rank == 0 && t->islands > 1)
        EXPECT(t, TY_INVALID, 1, "rank 1 destroyed storage");
    if (t->rank == 0)
        lookup_case_check(&q, t->islands > 1 ? 2 : 0);
    lookup_case_destroy(&q);
    look_up(&other, SHAPE(.row_bytes = 64, .num_tokens = 50), 0, false);
    store_forget(&other);
    store_forget(&s);
}

/* As many as the NIC takes: none, or 16. */
CASE(transfers_lookups_between_gpus, .ranks = {2}, .traits = CUDA_ONLY | NETWORK)
{
    t->network.islands = 2;
    OPEN(t, .uses = TY_USE_LOOKUPS);
    int32_t served = test_info(t).network_memory == TY_MEMORY_DEVICE ? 16 : 0;
    for (int32_t i = 0; i <= served; i++) {
        store s = open_table(t, 6400, TY_MEMORY_DEVICE);
        if (i < served) {
            look_up(&s, SHAPE(.row_bytes = 24, .num_tokens = 700), 0, false);
        } else {
            test_note(t, ty_lookup(s.storage, NULL, NULL, t->streams[0]));
            EXPECT(t, TY_UNAVAILABLE, ANY_RANK, "NIC TY_MEMORY_HOST");
        }
        store_forget(&s);
    }
}

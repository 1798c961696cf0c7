/* Bad input to transfers, and ranks that disagree. After each, the next call works. */
#include <math.h>

#include "harness/transfers.h"

#define ODD 2 /* the rank whose input is changed */

/* ---- Creation ------------------------------------------------------------------------------- */

static void refuse_group(test *t, test_group group, ty_status status, int32_t rank,
                         const char *words)
{
    ty_group_options options = test_options(t, group);
    test_create(t, &options, group.hooks);
    EXPECT(t, status, rank, "%s", words);
    REQUIRE(!t->group);
}

CASE(transfers_group_options)
{
    bool odd = t->rank == ODD;
    const int32_t stranger = 4, next = (t->rank + 1) % t->ranks;
    refuse_group(t, (test_group){.uses = odd ? 4 : 0}, TY_INVALID, ODD, "uses 0x4");
    refuse_group(t, (test_group){.messages = odd}, TY_INVALID, ODD, "message_bytes 0");
    refuse_group(t, (test_group){.message_bytes = odd ? UINT64_MAX : 1}, TY_INVALID, ODD,
                 "message_bytes 18446744073709551615");
    refuse_group(t, (test_group){.message_bytes = 1, .num_partners = odd}, TY_INVALID, ODD,
                 "partners NULL");
    refuse_group(
        t,
        (test_group){.message_bytes = 1, .partners = odd ? &stranger : NULL, .num_partners = odd},
        TY_INVALID, ODD, "partners 4");
    refuse_group(t, (test_group){.uses = odd}, TY_MISMATCH, ODD, "uses 1 0");
    refuse_group(t, (test_group){.message_bytes = 1, .messages = 3 + odd}, TY_MISMATCH, ODD,
                 "messages 4 3");
    refuse_group(t, (test_group){.message_bytes = odd ? 65536 : 1}, TY_MISMATCH, ODD,
                 "message_bytes 2 1");
    refuse_group(
        t, (test_group){.message_bytes = 1, .partners = odd ? &next : NULL, .num_partners = odd},
        TY_MISMATCH, ODD, "partners rank 2 lacks");
}

static void refuse_storage(test *t, ty_storage_options odd, ty_status status, const char *words)
{
    ty_storage *storage = (ty_storage *)t;
    void *memory = NULL;
    ty_storage_options options = t->rank == ODD ? odd : TY_INIT(ty_storage_options, .bytes = 100);
    test_note(t, ty_storage_create(t->group, &options, &storage, &memory));
    EXPECT(t, status, ODD, "%s", words);
    REQUIRE(!storage && !memory);
}

CASE(transfers_storage_options)
{
    OPEN(t);
    store s = store_create(t, 100, 0);
    refuse_storage(t, (ty_storage_options){0}, TY_INVALID, "options.size 0");
    refuse_storage(t, TY_INIT(ty_storage_options, .bytes = 101), TY_MISMATCH, "101 100");
    refuse_storage(t, TY_INIT(ty_storage_options, .memory = 3), TY_INVALID, "memory 3");
    refuse_storage(t, TY_INIT(ty_storage_options, .bytes = UINT64_MAX), TY_NO_MEMORY,
                   "18446744073709551615");
    refuse_storage(t, TY_INIT(ty_storage_options, .bytes = 100, .same_as = s.storage), TY_INVALID,
                   "same_as");
    if (t->kind == TY_DEVICE_CPU)
        refuse_storage(t, TY_INIT(ty_storage_options, .memory = TY_MEMORY_DEVICE), TY_UNAVAILABLE,
                       "memory 1");
    store_forget(&s);
    s = store_create(t, 100, 0);
    store_forget(&s);
    ty_storage_destroy(s.storage);
    ty_storage_destroy(NULL);
}

CASE(transfers_need_their_options, .ranks = {2}, .traits = CONCURRENT)
{
    OPEN(t);
    store s = store_create(t, 100, TY_MEMORY_HOST);
    test_begin(t);
    test_note(t, ty_send(t->group, &TY_INIT(ty_message, .partner = 0), t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "options.message_bytes");
    test_note(t, ty_lookup(s.storage, NULL, NULL, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "TY_USE_LOOKUPS");
    test_note(t, ty_all_reduce(s.storage, &TY_INIT(ty_collective, .flags = 0), t->streams[0]));
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "TY_USE_COLLECTIVES");
    test_note(t, ty_barrier(NULL, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "group NULL");
    test_note(t, ty_all_gather(NULL, NULL, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "storage NULL");
    store_forget(&s);
}

/* ---- Calls that are not collective ---------------------------------------------------------- */

CASE(transfers_message_arguments, .ranks = {3})
{
    const int32_t partner = t->rank == 2 ? 2 : 1 - t->rank;
    OPEN(t, .message_bytes = 64, .partners = &partner, .num_partners = 1);
    const ty_message good = TY_INIT(ty_message, .partner = partner);
    const struct {
        ty_message message;
        const char *words;
    } bad[] = {
        {{0}, "size 0"},
        {TY_INIT(ty_message, .partner = 3), "partner 3"},
        {TY_INIT(ty_message, .partner = t->rank == 2 ? 0 : 2), "partner among"},
        {TY_INIT(ty_message, .partner = partner, .bytes = 5), "data NULL 5"},
        {TY_INIT(ty_message, .partner = partner, .data = t, .bytes = 1ULL << 60),
         "1152921504606846976"},
        {TY_INIT(ty_message, .partner = partner, .sms = -1), "sms -1"},
        {TY_INIT(ty_message, .partner = partner, .reserved = 9), "reserved 9"},
    };
    for (int32_t i = 0; i < COUNT(bad); i++) {
        test_note(t, ty_send(t->group, &bad[i].message, t->streams[0]));
        EXPECT(t, TY_INVALID, ANY_RANK, "message. %s", bad[i].words);
        test_note(t, ty_send_receive(t->group, &good, &bad[i].message, t->streams[0]));
        EXPECT(t, TY_INVALID, ANY_RANK, "in. %s", bad[i].words);
    }
    /* Nothing was sent, or this would find an empty message first. */
    for (int sends = 1; sends >= 0; sends--) {
        message_case p = message_case_prepare(t, sends, partner, 1, 64, 0);
        test_begin(t);
        message_case_call(&p, t->streams[0]);
        test_settle(t);
        message_case_check(&p);
        message_case_destroy(&p);
    }
}

#define REFUSE_LOOKUP(change, words)                                                               \
    do {                                                                                           \
        lookup_case bad = q;                                                                       \
        bad.change;                                                                                \
        lookup_case_call(&bad, t->streams[0]);                                                     \
        EXPECT(t, TY_INVALID, ANY_RANK, words);                                                    \
    } while (0)

CASE(transfers_lookup_arguments, .ranks = {2})
{
    OPEN(t, .uses = TY_USE_LOOKUPS);
    store s = store_create(t, 6800, TY_MEMORY_HOST);
    store_fill(&s, TY_BYTES);
    lookup_case q;
    lookup_case_prepare(
        &q, &s, (ty_lookup_input){.row_bytes = 64, .num_scales = 1, .num_tokens = 9}, 0, false);
    test_begin(t);
    REFUSE_LOOKUP(input.row_bytes = 0, "row_bytes 0");
    REFUSE_LOOKUP(input.row_bytes = TY_MAX_ROW_BYTES, "num_scales 1");
    REFUSE_LOOKUP(input.row_bytes = 62, "row_bytes 62 multiples");
    REFUSE_LOOKUP(input.row_stride = 64, "row_stride 64 68");
    REFUSE_LOOKUP(input.table_rows = 101, "table 6868 6800");
    REFUSE_LOOKUP(input.table_rows = INT64_MAX, "table_rows 9223372036854775807");
    REFUSE_LOOKUP(input.table = NULL, "table storage");
    REFUSE_LOOKUP(input.id_type = 2, "id_type 2");
    REFUSE_LOOKUP(input.num_tokens = -1, "num_tokens -1");
    REFUSE_LOOKUP(input.per_token = INT32_MAX, "num_tokens 9");
    REFUSE_LOOKUP(input.indices = NULL, "indices NULL");
    REFUSE_LOOKUP(output.rows = NULL, "output.rows NULL");
    REFUSE_LOOKUP(output.scales = NULL, "output.scales NULL");
    REFUSE_LOOKUP(output.scale_row_stride = -1, "scale_row_stride -1");
    lookup_case_call(&q, t->streams[0]);
    test_settle(t);
    lookup_case_check(&q, 0);
    lookup_case_destroy(&q);
    store_forget(&s);
}

/* ---- Rounds --------------------------------------------------------------------------------- */

/* Only the odd rank has the words of a refusal. */
static void expect_round(test *t, ty_status status, bool is_refusal, const char *words)
{
    test_settle(t);
    EXPECT(t, status, ODD, "%s", is_refusal && t->rank != ODD ? "rank 2 bad input" : words);
}

/* A failed sum writes nothing. */
#define SPOIL_SUM(change, status, words)                                                           \
    do {                                                                                           \
        collective_case bad = m;                                                                   \
        bad.collective.buckets = bad.buckets;                                                      \
        if (t->rank == ODD)                                                                        \
            bad.change;                                                                            \
        test_begin(t);                                                                             \
        collective_case_call(&bad, t->streams[0]);                                                 \
        expect_round(t, status, (status) == TY_INVALID, words);                                    \
    } while (0)

static void refuse_sums(test *t, const store *s, collective_case m)
{
    SPOIL_SUM(collective.flags = TY_ABANDON, TY_INVALID, "abandoned");
    SPOIL_SUM(collective.flags = TY_LEND, TY_INVALID, "flags 0x1");
    SPOIL_SUM(collective.dtype = TY_BYTES, TY_INVALID, "dtype 4");
    SPOIL_SUM(collective.scale = INFINITY, TY_INVALID, "scale inf");
    SPOIL_SUM(collective.num_buckets = 65, TY_INVALID, "num_buckets 65");
    SPOIL_SUM(collective.buckets = NULL, TY_INVALID, "buckets NULL");
    SPOIL_SUM(buckets[1].bytes = 40, TY_INVALID, "buckets[1].bytes 40 16");
    SPOIL_SUM(buckets[0].bytes = 4096, TY_INVALID, "buckets[0].data 4096 storage");
    SPOIL_SUM(buckets[0].data = s->at - 16, TY_INVALID, "buckets[0].data storage");
    SPOIL_SUM(buckets[1].data = s->at + 2, TY_INVALID, "buckets[1].data aligned");
    SPOIL_SUM(buckets[1] = m.buckets[0], TY_INVALID, "overlaps bucket 0");
    SPOIL_SUM(buckets[1].shard = s->at, TY_INVALID, "shard all-gather");
}

CASE(transfers_collective_arguments, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, 4096, 0), other = store_create(t, 4096, 0);
    store_fill(&s, TY_FP32);
    collective_case m;
    collective_case_prepare(&m, &s, REDUCE_SCATTER, 2, 4);
    m.buckets[0] = (ty_bucket){s.at + 2048, 1024, NULL};
    m.buckets[1] = (ty_bucket){s.at, 512, NULL};
    refuse_sums(t, &s, m);
    SPOIL_SUM(kind = ALL_REDUCE, TY_MISMATCH, "kind all-reduce reduce-scatter");
    SPOIL_SUM(collective.dtype = TY_BF16, TY_MISMATCH, "dtype bf16 fp32");
    SPOIL_SUM(collective.scale = 2, TY_MISMATCH, "scale");
    SPOIL_SUM(collective.num_buckets = 1, TY_MISMATCH, "number buckets 1 2");
    SPOIL_SUM(buckets[0].bytes = 512, TY_MISMATCH, "bytes 1024 1536");
    SPOIL_SUM(buckets[0].data = s.at + 1024, TY_MISMATCH, "offsets");

    ty_bucket whole = {t->rank == ODD ? other.at : s.at, 4096, NULL};
    ty_collective all = TY_INIT(ty_collective, .num_buckets = 1, .buckets = &whole);
    test_begin(t);
    test_note(t, ty_all_reduce(t->rank == ODD ? other.storage : s.storage, &all, t->streams[0]));
    expect_round(t, TY_MISMATCH, false, "storage 2 1");
    test_begin(t);
    test_note(t, t->rank == ODD ? ty_barrier(t->group, t->streams[0])
                                : ty_all_reduce(s.storage, &all, t->streams[0]));
    expect_round(t, TY_MISMATCH, false, "barrier all-reduce");

    test_begin(t);
    collective_case_call(&m, t->streams[0]);
    test_settle(t);
    collective_case_check(&m);
    store_forget(&other);
    store_forget(&s);
}

static void spoil_map(replica_case *c, int32_t entry, int32_t id, ty_status status,
                      const char *words)
{
    test *t = c->store->t;
    int32_t *map = c->map.host, was = map[entry];
    map[entry] = t->rank == ODD ? id : was;
    test_array_upload(t, &c->map);
    test_begin(t);
    test_note(t, ty_reduce_gradients(c->store->storage, &c->replicas, t->streams[0]));
    expect_round(t, status, false, words);
    map[entry] = was;
    test_array_upload(t, &c->map);
}

#define SPOIL_REPLICAS(change, status, words)                                                      \
    do {                                                                                           \
        replica_case bad = c;                                                                      \
        bad.replicas.tensors = bad.tensors;                                                        \
        if (t->rank == ODD)                                                                        \
            bad.change;                                                                            \
        test_begin(t);                                                                             \
        test_note(t, ty_prefetch_weights(s.storage, &bad.replicas, t->streams[0]));                \
        expect_round(t, status, (status) == TY_INVALID, words);                                    \
    } while (0)

CASE(transfers_replica_arguments, .traits = CONCURRENT)
{
    OPEN(t);
    store s = store_create(t, 4096, 0);
    store_fill(&s, TY_FP32);
    replica_case c;
    replica_case_prepare(&c, &s, 3, 2, 2, 4);
    SPOIL_REPLICAS(replicas.experts = 0, TY_INVALID, "experts 0");
    SPOIL_REPLICAS(replicas.spares = 9999, TY_INVALID, "spares 9999");
    SPOIL_REPLICAS(replicas.num_tensors = 17, TY_INVALID, "num_tensors 17");
    SPOIL_REPLICAS(replicas.map = NULL, TY_INVALID, "map NULL");
    SPOIL_REPLICAS(tensors[1].originals = NULL, TY_INVALID, "tensors[1].originals NULL");
    SPOIL_REPLICAS(tensors[1].bytes = 2048, TY_INVALID, "tensors[1].replicas 4096 storage");
    SPOIL_REPLICAS(tensors[0].bytes = 16, TY_MISMATCH, "bytes");
    spoil_map(&c, 3, 12, TY_INVALID, "map[1][1] 12");
    spoil_map(&c, 6, -2, TY_INVALID, "map[3][0] -2");
    spoil_map(&c, 0, ((int32_t *)c.map.host)[0] == 0, TY_MISMATCH, "map's checksum");
    for (int32_t rank = 1; rank < t->ranks; rank++)
        if (t->island_of[rank] != t->island_of[0])
            spoil_map(&c, 1, 3 * rank, TY_INVALID, "map[0][1] another island");
    test_begin(t);
    OK(ty_reduce_gradients(s.storage, &c.replicas, t->streams[0]));
    test_settle(t);
    replica_case_check_gradients(&c);
    replica_case_destroy(&c);
    store_forget(&s);
}

/* The barrier, collectives, and the storage that they work in. */
#include <stdlib.h>
#include <string.h>

#include "harness/transfers.h"
#include "harness/trip.h"
#include "rig/numbers.h"

static void run(collective_case *m)
{
    test *t = m->store->t;
    test_begin(t);
    test_jitter(t, 0.003);
    collective_case_call(m, t->streams[0]);
    test_settle(t);
    EXPECT_NO_ERROR(t);
    collective_case_check(m);
}

static void run_each_kind(store *s, int32_t dtype, int32_t buckets, size_t grain)
{
    for (int kind = 0; kind < COLLECTIVES; kind++) {
        collective_case m;
        store_fill(s, kind == ALL_GATHER ? TY_BYTES : dtype);
        collective_case_prepare(&m, s, kind, buckets, grain);
        m.collective.sms = rig_below(&s->t->own_random, 3);
        m.collective.scale = kind != ALL_GATHER && rig_below(&s->t->random, 2) ? -0.3F : 0;
        run(&m);
    }
}

/* Each rank in turn comes late, and no other may pass before it has left its mark. */
CASE(transfers_barrier, .ranks = {1, 4}, .traits = CONCURRENT)
{
    atomic_int *mark = (atomic_int *)t->shared + t->ranks;
    OPEN(t);
    for (int32_t late = 0; late < t->ranks; late++) {
        test_begin(t);
        if (t->rank == late) {
            rig_sleep(0.03);
            atomic_store(mark, late + 1);
        }
        test_note(t, ty_barrier(t->group, t->streams[0]));
        test_wait(t);
        REQUIRE_EQUAL(atomic_load(mark), late + 1);
        test_settle(t);
    }
}

CASE(transfers_collectives, .ranks = {1, 2, 3, 8}, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, (size_t)test_size(600000, 150000), 0);
    run_each_kind(&s, TY_FP32, 1, 16);
    run_each_kind(&s, TY_BF16, 3, 16);
    run_each_kind(&s, TY_FP16, TY_MAX_BUCKETS, 16);
    store_forget(&s);
}

CASE(transfers_collectives_of_any_alignment, .ranks = {3}, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, 120000, 0), tiny = store_create(t, 64, TY_MEMORY_HOST);
    for (int32_t dtype = TY_BF16; dtype <= TY_FP32; dtype++) {
        run_each_kind(&s, dtype, dtype, 1);
        run_each_kind(&tiny, dtype, 1, 1);
    }
    store_forget(&tiny);
    store_forget(&s);
}

/* More terms than a warp has threads, and than the CPU's vector sum takes. */
CASE(transfers_collectives_of_many_ranks, .ranks = {40}, .traits = CONCURRENT | CPU_ONLY)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, 40000, 0);
    run_each_kind(&s, TY_BF16, 2, 8);
    store_forget(&s);
}

/* Between islands, each shard laps its rings. */
CASE(transfers_collectives_stream, .ranks = {4}, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, (size_t)(test_run.quick && t->islands == 1 ? 2 : 36) << 20, 0);
    run_each_kind(&s, TY_FP32, 1, 32);
    store_forget(&s);
}

CASE(transfers_gather_from_outside, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, 100000, 0);
    store_fill(&s, TY_BYTES);
    collective_case m;
    collective_case_prepare(&m, &s, ALL_GATHER, 2, 1);
    size_t width = m.buckets[1].bytes / (size_t)t->ranks;
    uint8_t *place = (uint8_t *)m.buckets[1].data + width * (size_t)t->rank;
    test_array shard = test_array_create(t, width, 3, 0, true);
    store_contents(&s, t->rank, (size_t)(place - s.at), width, shard.host);
    test_array_upload(t, &shard);
    t->device->fill(place, 0, width, t->streams[0]);
    m.buckets[1].shard = shard.at;
    m.buckets[0].shard = (uint8_t *)m.buckets[0].data + m.buckets[0].bytes / 4 * (size_t)t->rank;
    run(&m);
    test_array_destroy(t, &shard);
    store_forget(&s);
}

/* Each rank calls only once the one before it has returned. */
CASE(transfers_collectives_leave_the_host_free, .ranks = {2}, .traits = CONCURRENT | CUDA_ONLY)
{
    atomic_int *returned = (atomic_int *)t->shared + t->ranks;
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store stores[] = {store_create(t, 4096, 0), store_create(t, 4096, TY_MEMORY_HOST)};
    for (int32_t i = 0; i < 2 * COLLECTIVES; i++) {
        collective_case m;
        store_fill(&stores[i % 2], TY_FP32);
        collective_case_prepare(&m, &stores[i % 2], i / 2, 1, 16);
        test_begin(t);
        while (atomic_load(returned) != i * t->ranks + t->rank)
            rig_sleep(0.001);
        collective_case_call(&m, t->streams[0]);
        atomic_fetch_add(returned, 1);
        test_settle(t);
        EXPECT_NO_ERROR(t);
        collective_case_check(&m);
    }
    store_forget(&stores[1]);
    store_forget(&stores[0]);
}

/* Nothing but the calls keeps the ranks in step here. A rank that refilled its storage too soon, or
 * read a neighbour's too soon, would spoil a sum. */
CASE(transfers_collectives_back_to_back, .traits = CONCURRENT)
{
    enum { BYTES = 65536, ROUNDS = 12 };
    OPEN(t, .uses = TY_USE_COLLECTIVES, .hooks.rounds_before = UINT64_MAX - 3);
    store s = store_create(t, BYTES, 0), rounds[ROUNDS];
    collective_case collective_cases[ROUNDS];
    uint8_t *kept = t->device->allocate((size_t)ROUNDS * BYTES);
    for (int32_t i = 0; i < ROUNDS; i++) {
        store_fill(&s, TY_FP32);
        rounds[i] = s;
        collective_case_prepare(&collective_cases[i], &rounds[i], i % COLLECTIVES, 2, 4);
        t->device->copy(kept + (size_t)i * BYTES, s.at, BYTES, t->streams[0]);
    }
    test_begin(t);
    for (int32_t i = 0; i < ROUNDS; i++) {
        test_jitter(t, 0.002);
        t->device->copy(s.at, kept + (size_t)i * BYTES, BYTES, t->streams[0]);
        collective_case_call(&collective_cases[i], t->streams[0]);
        t->device->copy(kept + (size_t)i * BYTES, s.at, BYTES, t->streams[0]);
    }
    test_settle(t);
    for (int32_t i = 0; i < ROUNDS; i++) {
        store_contents(&rounds[i], t->rank, 0, BYTES, s.expected);
        t->device->copy(s.at, kept + (size_t)i * BYTES, BYTES, t->streams[0]);
        t->device->synchronize(t->streams[0]);
        collective_case_check(&collective_cases[i]);
    }
    t->device->release(kept);
    store_forget(&s);
}

/* Only the storage's last bytes are looked at. */
CASE(transfers_past_32_bits, .ranks = {2}, .traits = CONCURRENT | SLOW)
{
    const uint64_t half = (1ULL << 31) + 4096;
    OPEN(t, .uses = TY_USE_COLLECTIVES | TY_USE_LOOKUPS);
    ty_storage *storage = NULL;
    void *memory = NULL;
    OK(ty_storage_create(
        t->group,
        &TY_INIT(ty_storage_options, .bytes = 2 * half, .memory = test_info(t).network_memory),
        &storage, &memory));
    float value = (float)t->rank + 1.5F, *last = (float *)memory + half / 2 - 1;
    int64_t index = (int64_t)(half / 2) * (2 - t->rank) - 1;
    test_array indices = test_array_create(t, sizeof index, 0, 0, true),
               row = test_array_create(t, sizeof value, 0, 0, false);
    memcpy(indices.host, &index, sizeof index);
    test_array_upload(t, &indices);
    t->device->copy(last, &value, sizeof value, t->streams[0]);
    test_begin(t);
    ty_bucket all = {memory, 2 * half, NULL};
    OK(ty_all_reduce(storage,
                     &TY_INIT(ty_collective, .dtype = TY_FP32, .num_buckets = 1, .buckets = &all),
                     t->streams[0]));
    OK(ty_barrier(t->group, t->streams[0]));
    OK(ty_lookup(storage,
                 &TY_INIT(ty_lookup_input, .id_type = TY_IDS_INT64, .row_bytes = 4, .table = memory,
                          .table_rows = (int64_t)half / 2, .num_tokens = 1, .indices = indices.at),
                 &TY_INIT(ty_lookup_output, .rows = row.at), t->streams[0]));
    test_settle(t);
    test_array_download(t, &row);
    REQUIRE(*(float *)row.host == 4);
    test_array_destroy(t, &row);
    test_array_destroy(t, &indices);
}

/* A collective takes a lane as a dispatch does, and the wait statistics do not count it. */
CASE(transfers_among_dispatches, .traits = CONCURRENT)
{
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, 50000, 0);
    store_fill(&s, TY_BF16);
    collective_case m;
    collective_case_prepare(&m, &s, ALL_REDUCE, 1, 8);
    trip *p = TRIP(t), *q = TRIP(t), *large = TRIP(t, .tokens = 200);
    test_begin(t);
    trip_dispatch_send(p);
    collective_case_call(&m, t->streams[0]);
    trip_dispatch_send(q);
    REQUIRE_EQUAL(ty_barrier(t->group, t->streams[0]), TY_BUSY);
    trip_dispatch_receive(p);
    OK(ty_barrier(t->group, t->streams[0]));
    trip_dispatch_receive(q);
    trip_call(large);
    OK(ty_barrier(t->group, t->streams[0]));
    test_settle(t);
    collective_case_check(&m);
    trip_check_dispatch(p);
    trip_check_dispatch(q);
    trip_check(large);
    ty_profile profile = {.size = sizeof profile};
    OK(ty_group_get_profile(t->group, &profile));
    REQUIRE(profile.dispatches == 3 && profile.combines == 1);
    store_forget(&s);
}

/* The second group's ranks run backwards, and it outlives the first. */
static int gather_backwards(void *context, const void *mine, void *all, size_t bytes)
{
    test *t = context;
    uint8_t *forwards = rig_calloc((size_t)t->ranks, bytes);
    int result = rig_all_gather(t->self, mine, forwards, bytes);
    for (size_t rank = 0, last = (size_t)t->ranks - 1; rank <= last; rank++)
        memcpy((uint8_t *)all + rank * bytes, forwards + (last - rank) * bytes, bytes);
    free(forwards);
    return result;
}

CASE(transfers_storage_in_two_groups, .traits = CONCURRENT)
{
    enum { WIDTH = 5000 };
    OPEN(t, .uses = TY_USE_COLLECTIVES);
    store s = store_create(t, (size_t)WIDTH * 4, 0);
    ty_group_options options = t->options;
    options.rank = t->ranks - 1 - t->rank;
    options.all_gather = gather_backwards;
    options.hidden = options.num_experts = options.top_k = options.max_tokens = 0;
    ty_group *second = NULL;
    ty_storage *alias = NULL;
    void *memory = NULL;
    OK(ty_group_create(&options, &second));
    OK(ty_storage_create(second, &TY_INIT(ty_storage_options, .same_as = s.storage), &alias,
                         &memory));
    REQUIRE(memory == s.at);
    run_each_kind(&s, TY_FP32, 1, 4);

    test_close(t);
    t->group = second;
    store_fill(&s, TY_BYTES);
    ty_bucket whole = {s.at, s.bytes, NULL};
    test_begin(t);
    OK(ty_all_gather(alias, &TY_INIT(ty_collective, .num_buckets = 1, .buckets = &whole),
                     t->streams[0]));
    test_settle(t);
    for (size_t shard = 0; shard < 4; shard++)
        store_contents(&s, 3 - (int32_t)shard, shard * WIDTH, WIDTH, s.expected + shard * WIDTH);
    store_check(&s, "a gather in the second group");
    ty_storage_destroy(alias);
    store_forget(&s);
}

/* ---- Replicas ------------------------------------------------------------------------------- */

static void copy_and_add(store *s, int32_t dtype, int32_t experts, int32_t spares, int32_t tensors,
                         size_t grain)
{
    test *t = s->t;
    for (int adds = 0; adds < 2; adds++) {
        replica_case c;
        store_fill(s, adds ? dtype : TY_BYTES);
        replica_case_prepare(&c, s, experts, spares, tensors, grain);
        c.replicas.sms = rig_below(&t->own_random, 3);
        test_begin(t);
        test_jitter(t, 0.003);
        test_note(t, (adds ? ty_reduce_gradients : ty_prefetch_weights)(s->storage, &c.replicas,
                                                                        t->streams[0]));
        test_settle(t);
        EXPECT_NO_ERROR(t);
        (adds ? replica_case_check_gradients : replica_case_check_weights)(&c);
        replica_case_destroy(&c);
    }
}

CASE(transfers_replicas, .ranks = {1, 2, 6}, .traits = CONCURRENT)
{
    OPEN(t);
    store s = store_create(t, (size_t)test_size(1200000, 100000), 0);
    copy_and_add(&s, TY_FP32, 3, 2, 1, 16);
    copy_and_add(&s, TY_BF16, 4, 3, TY_MAX_TENSORS, 16);
    copy_and_add(&s, TY_FP16, 2, 5, 2, 1);
    copy_and_add(&s, TY_FP32, 1, 50, 2, 16); /* more replicas than a warp has threads */
    store_forget(&s);
}

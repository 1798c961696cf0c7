/* Messages between partners. */
#include "harness/transfers.h"
#include "rig/numbers.h"

#define CHUNK 32768U

static int32_t next_rank(const test *t)
{
    return (t->rank + 1) % t->ranks;
}

static int32_t previous_rank(const test *t)
{
    return (t->rank + t->ranks - 1) % t->ranks;
}

static void check_and_destroy(message_case *messages, int32_t count)
{
    for (message_case *p = messages; p < messages + count; p++) {
        EXPECT_NO_ERROR(p->t);
        message_case_check(p);
        message_case_destroy(p);
    }
}

static void swap(test *t, size_t out_bytes, size_t in_bytes, size_t skew, int32_t sms)
{
    uint64_t name = rig_random(&t->random);
    message_case messages[] = {
        message_case_prepare(t, true, next_rank(t), name, out_bytes, skew),
        message_case_prepare(t, false, previous_rank(t), name, in_bytes, skew)};
    messages[0].message.sms = messages[1].message.sms = sms;
    test_begin(t);
    test_jitter(t, 0.003);
    test_note(t,
              ty_send_receive(t->group, &messages[0].message, &messages[1].message, t->streams[0]));
    test_settle(t);
    check_and_destroy(messages, 2);
}

CASE(transfers_messages_round_a_ring, .ranks = {1, 2, 5}, .traits = CONCURRENT)
{
    static const size_t sizes[] = {
        0, 1, 16, 1000, CHUNK, CHUNK + 1, 3 * CHUNK - 16, 40 * CHUNK + 48};
    const int32_t partners[] = {next_rank(t), previous_rank(t)};
    OPEN(t, .message_bytes = 2 * CHUNK, .partners = partners, .num_partners = 2);
    for (int32_t i = 0; i < COUNT(sizes); i++) {
        swap(t, sizes[i], sizes[i], 0, i % 2);
        swap(t, sizes[i] % (5 * CHUNK), sizes[i] % (5 * CHUNK), (size_t)i % 5, 0);
    }
    /* The two directions of a call are of any sizes. */
    swap(t, (size_t)t->rank * 70000, (size_t)previous_rank(t) * 70000, 0, 0);
}

/* More of them than a proxy has bursts under way, and all sent before any is received. */
CASE(transfers_messages_wait_in_order)
{
    enum { AHEAD = 40, BYTES = 40000 };
    OPEN(t, .message_bytes = BYTES, .messages = AHEAD);
    for (int32_t lap = 0; lap < 3; lap++) {
        message_case out[AHEAD], in[AHEAD];
        for (int32_t i = 0; i < AHEAD; i++) {
            uint64_t name = rig_random(&t->random);
            size_t bytes = lap == 1 ? (size_t)rig_below(&t->random, BYTES) / 16 * 16 : BYTES;
            out[i] = message_case_prepare(t, true, (t->rank + 1 + lap) % t->ranks, name, bytes, 0);
            in[i] = message_case_prepare(t, false, (t->rank + 3 - lap) % t->ranks, name, bytes, 0);
        }
        for (int receives = 0; receives < 2; receives++) {
            test_begin(t);
            for (int32_t i = 0; i < AHEAD; i++)
                message_case_call(receives ? &in[i] : &out[i], t->streams[i % 2]);
            test_settle(t);
        }
        check_and_destroy(out, AHEAD);
        check_and_destroy(in, AHEAD);
    }
}

/* All ranks follow one list of random pairs, which therefore cannot deadlock. */
CASE(transfers_messages_between_any_ranks, .ranks = {3, 6}, .traits = CONCURRENT)
{
    enum { MESSAGES = 30 };
    OPEN(t, .message_bytes = 1, .messages = 3);
    for (int32_t round = 0; round < test_rounds(6, 1); round++) {
        message_case messages[MESSAGES];
        int32_t count = 0;
        for (int32_t i = 0; i < MESSAGES; i++) {
            int32_t from = rig_below(&t->random, t->ranks);
            int32_t to = (from + 1 + rig_below(&t->random, t->ranks - 1)) % t->ranks;
            size_t bytes = (size_t)rig_below(&t->random, 16 << rig_below(&t->random, 12)) * 16;
            uint64_t name = rig_random(&t->random);
            if (t->rank == from || t->rank == to)
                messages[count++] =
                    message_case_prepare(t, t->rank == from, from + to - t->rank, name, bytes, 0);
        }
        test_begin(t);
        for (int32_t i = 0; i < count; i++) {
            test_jitter(t, 0.002);
            message_case_call(&messages[i], t->streams[0]);
        }
        test_settle(t);
        check_and_destroy(messages, count);
    }
}

CASE(transfers_message_of_another_size, .ranks = {2}, .traits = CONCURRENT)
{
    static const size_t sizes[][2] = {{64, 32}, {32, 64}, {9 * CHUNK, 100}, {0, 9 * CHUNK}, {7, 0}};
    OPEN(t, .message_bytes = CHUNK);
    for (int32_t i = 0; i < COUNT(sizes); i++) {
        message_case p =
            message_case_prepare(t, t->rank == 0, 1 - t->rank, 1, sizes[i][t->rank], 0);
        test_begin(t);
        message_case_call(&p, t->streams[0]);
        test_settle(t);
        if (t->rank == 1) {
            EXPECT(t, TY_MISMATCH, 0, "%zu %zu dropped", sizes[i][0], sizes[i][1]);
            message_case_check_untouched(&p);
        }
        message_case_destroy(&p);
        swap(t, 3 * CHUNK, 3 * CHUNK, 0, 0);
    }
}

/* A pipeline's first stage may be gone long before the next has read what it sent. */
CASE(transfers_messages_outlive_their_sender, .ranks = {2})
{
    enum { AHEAD = 24 };
    OPEN(t, .message_bytes = 3 * CHUNK, .messages = AHEAD);
    message_case messages[AHEAD];
    for (int32_t i = 0; i < AHEAD; i++)
        messages[i] = message_case_prepare(t, t->rank == 0, 1 - t->rank, (uint64_t)i,
                                           3 * CHUNK - (size_t)i * 16, 0);
    test_begin(t);
    if (t->rank == 0) {
        for (int32_t i = 0; i < AHEAD; i++)
            message_case_call(&messages[i], t->streams[0]);
        test_wait(t);
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    test_settle(t);
    for (int32_t i = 0; t->rank == 1 && i < AHEAD; i++)
        message_case_call(&messages[i], t->streams[0]);
    test_settle(t);
    check_and_destroy(messages, AHEAD);
    test_begin(t);
    if (t->rank == 1) {
        test_note(t, ty_receive(t->group, &TY_INIT(ty_message, .partner = 0), t->streams[0]));
        test_wait(t);
        EXPECT(t, TY_PEER, 0, "receive rank 0 destroyed");
    }
}

CASE(transfers_memory_follows_the_partners, .ranks = {6})
{
    const int32_t partners[] = {next_rank(t), previous_rank(t), next_rank(t)};
    const uint64_t bytes = 2U << 20;
    OPEN(t, .message_bytes = bytes, .partners = partners, .num_partners = 3);
    uint64_t few = 0, all = 0, none = 0;
    ty_group_options options = t->options;
    OK(ty_window_size(&options, &few));
    if (!t->network.scatter && !test_run.hosts) /* which ty_window_size cannot know of */
        REQUIRE_EQUAL(few, test_info(t).window_bytes);

    options.island_ranks = options.ranks = TY_MAX_RANKS;
    OK(ty_window_size(&options, &few));
    options.partners = NULL;
    options.num_partners = 0;
    OK(ty_window_size(&options, &all));
    options.message_bytes = 0;
    OK(ty_window_size(&options, &none));
    REQUIRE(few - none >= 4 * bytes && few - none <= 5 * bytes);
    REQUIRE(all - none >= 2 * bytes * (TY_MAX_RANKS - 1));
}

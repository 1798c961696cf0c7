/* On a GPU, a small batch has row flags, and a small whole call is one kernel. Both must meet every
 * other kind of call in one round, and follow it in the next. */
#include <stdlib.h>
#include <string.h>

#include "group/group.h"
#include "harness/recording.h"

/* Batches on both sides of the limit, on grids with and without a block for the headers alone. */
CASE(small_batches_meet_large_ones, .ranks = {2})
{
    static const int32_t sms[] = {1, 7, 8, 0};
    OPEN(t, .hidden = 16, .top_k = 3, .max_tokens = TY_SMALL_BATCH + 1);
    for (int32_t i = 0; i < 2 * COUNT(sms); i++) {
        int32_t batches[] = {TY_SMALL_BATCH - i / 4, TY_SMALL_BATCH + i % 2};
        int32_t mode = (t->rank + i / 2) % 2 ? SPLIT : WHOLE;
        trip *p = TRIP(t, .batches = batches, .choices = ROUGH, .side = true, .side_back = true,
                       .sms = sms[i % COUNT(sms)], .dispatch_mode = mode, .combine_mode = mode);
        trip_make(p);
        RUN(t, .replays = p, .sms = sms[(i + 1) % COUNT(sms)]);
    }
}

/* Rows on both sides of what a warp holds at once, of what all of a block's warps do, and of the
 * most that go through registers at all. With few SMs, each block has several tokens. */
CASE(small_batches_of_wide_rows, .ranks = {2}, .traits = CUDA_ONLY)
{
    static const int32_t hiddens[] = {3584, 3600, 7168, 7184, 14336, 14352};
    OPEN(t, .hidden = 14352, .top_k = 8, .num_experts = 16, .max_tokens = 5);
    for (int32_t i = 0; i < COUNT(hiddens); i++) {
        int32_t mode = i % 3 ? WHOLE : SPLIT;
        RUN(t, .tokens = 5, .hidden = hiddens[i], .choices = ROUGH, .sms = i % 2 ? 3 : 0,
            .dispatch_mode = mode, .combine_mode = mode);
        RUN(t, .tokens = 2, .hidden = hiddens[i], .cast = TY_CAST_FP8_PER_128);
    }
}

static bool runs_as_one_kernel(trip *p, void (*call)(trip *p))
{
    test_begin(p->t);
    call(p);
    test_settle(p->t);
    return p->t->group->calls[0].job.round.fused;
}

/* With --gpus, a call that could fill its GPU must be able to send before it has all its SMs. */
CASE(small_batches_fuse_within_their_budget, .ranks = {2}, .traits = CONCURRENT | CUDA_ONLY)
{
    OPEN(t);
    for (int32_t sms = 0; sms <= 1000; sms += 1000) {
        trip *p = TRIP(t, .sms = sms);
        bool fuses = !t->route && !test_run.host_windows &&
                     (sms == 0 || test_info(t).ranks_on_device == t->ranks);
        REQUIRE_EQUAL(runs_as_one_kernel(p, trip_dispatch), fuses);
        REQUIRE_EQUAL(runs_as_one_kernel(p, trip_combine), fuses);
        trip_check(p);
    }
}

/* The header's block finds the first bad id, while other blocks are already sending rows. */
CASE(small_batches_name_the_first_bad_id, .ranks = {1, 2}, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 16, .max_tokens = 64);
    for (int32_t token = 0; token < 64; token += 21) {
        trip *p = TRIP(t, .tokens = 64, .sms = token % 2);
        for (int32_t i = 2 * token + 1; t->rank == 0 && i < 2 * 64; i += 5)
            ((int32_t *)p->arrays[IN_IDS].host)[i] = 1000 + i;
        test_array_upload(t, &p->arrays[IN_IDS]);
        test_begin(t);
        trip_dispatch(p);
        test_settle(t);
        EXPECT(t, TY_INVALID, 0, "token %d slot 1 %d", token, 1001 + 2 * token);
        trip_check_failed_dispatch(p);
        RUN(t, .tokens = 64);
    }
}

/* ---- The soak. All arrays lie in the arena, so one copy resets them and one fetches them ---- */

enum { PAIRS = 12, ROUNDS_PER_PASS = 4 * PAIRS, SOAK_RANKS = 4, SOAK_TOKENS = 12 };
enum { EAGER, ODD_GRAPH, OVERLAPPED, WAYS };

typedef struct soak {
    recording pairs[PAIRS];
    int32_t batches[PAIRS][2][SOAK_RANKS];
    uint8_t *inputs, *expected, *fetched; /* images of the arena; the first is on the device */
} soak;

static trip *draw_trip(test *t, int32_t batches[SOAK_RANKS], int32_t way, int32_t stream)
{
    bool chunked = way != OVERLAPPED && rig_below(&t->random, 3) == 0;
    for (int32_t r = 0; r < t->ranks; r++)
        batches[r] = rig_below(&t->random, 1 + (chunked ? 3 : 1) * SOAK_TOKENS);
    scenario s = {.batches = batches, .choices = ROUGH, .stream = stream};
    s.layout = rig_below(&t->random, 3) ? TY_LAYOUT_EXPERT : TY_LAYOUT_RANK;
    s.sum = rig_below(&t->random, 3) ? TY_SUM_EXACT : TY_SUM_PER_RANK;
    s.in_place = s.echo = way != OVERLAPPED && rig_below(&t->random, 4) == 0;
    s.cast = s.echo ? TY_CAST_NONE : rig_below(&t->random, 3);
    s.side = s.side_back = rig_below(&t->random, 2);
    s.sms = rig_below(&t->own_random, 2) * rig_below(&t->own_random, 12);
    int32_t *modes[] = {&s.dispatch_mode, &s.combine_mode};
    for (int32_t i = 0; i < COUNT(modes); i++)
        if (rig_below(&t->own_random, 3) == 0)
            *modes[i] = chunked ? LENT : SPLIT;
    return trip_create(t, s);
}

/* Makes the trip once against the reference, and keeps its outputs in `expected`. */
static void learn_outputs(test *t, trip *p, uint8_t *expected)
{
    trip_make(p);
    for (const test_array *a = &p->arrays[OUT_ROWS]; a <= &p->arrays[SUM_ROWS]; a++)
        if (a->in_arena)
            memcpy(expected + ((uint8_t *)a->at - t->arena.memory), a->host, a->bytes);
        else
            REQUIRE(!a->bytes || (a == &p->arrays[OUT_ROWS] && p->s.in_place));
    trip_reload(p);
}

static void check_outputs(const test *t, const trip *p, const soak *s, int32_t pass)
{
    for (int32_t i = OUT_ROWS; i <= SUM_ROWS; i++) {
        const test_array *a = &p->arrays[i];
        ptrdiff_t at = a->in_arena ? (uint8_t *)a->at - t->arena.memory : -1;
        if (at >= 0 && memcmp(s->fetched + at, s->expected + at, a->bytes) != 0)
            trip_fail(p, "array %d is wrong in pass %d", i, pass);
    }
}

static recording record_pair(test *t, trip *first, trip *second, int32_t way)
{
    if (way == OVERLAPPED)
        return recording_make(t, first, second);
    recording r = {.trips = {first, second}};
    if (way == ODD_GRAPH) {
        test_begin(t);
        t->device->capture_begin(t->streams[0]);
        trip_call(first);
        trip_dispatch(second);
        r.graph = t->device->capture_end(t->streams[0]);
    }
    return r;
}

static void play_pair(test *t, const recording *r, int32_t way)
{
    if (way == EAGER) {
        trip_call(r->trips[0]);
        trip_call(r->trips[1]);
        return;
    }
    recording_play(t, r);
    if (way == ODD_GRAPH)
        trip_combine(r->trips[1]);
}

/* The pairs in a new order, with no pause in between. */
static void run_pass(test *t, soak *s, int32_t pass)
{
    int32_t order[PAIRS] = {0};
    for (int32_t i = 1; i < PAIRS; i++) {
        int32_t other = rig_below(&t->random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    t->device->copy(t->arena.memory, s->inputs, t->arena.used, t->streams[0]);
    test_begin(t);
    for (int32_t i = 0; i < PAIRS; i++)
        play_pair(t, &s->pairs[order[i]], order[i] % WAYS);
    test_settle(t);
    EXPECT_NO_ERROR(t);
    t->device->copy(s->fetched, t->arena.memory, t->arena.used, t->streams[0]);
    t->device->synchronize(t->streams[0]);
    for (int32_t i = 0; i < 2 * PAIRS; i++)
        check_outputs(t, s->pairs[i / 2].trips[i % 2], s, pass);
}

/* Whole, split and chunked calls, eager and in graphs, while the round counter wraps. Every output
 * of every round is checked. `--rounds 1000000` makes it a long one. */
CASE(small_batches_soak, .ranks = {SOAK_RANKS}, .traits = CONCURRENT | CUDA_ONLY)
{
    soak s = {0};
    trip *trips[PAIRS][2];
    OPEN(t, .hidden = 128, .top_k = 3, .max_tokens = SOAK_TOKENS, .buffer_bytes = 1 << 20,
         .hooks.rounds_before = 0 - (uint64_t)(ROUNDS_PER_PASS * 3 / 2));
    for (int32_t i = 0; i < 2 * PAIRS; i++) {
        int32_t way = i / 2 % WAYS;
        trips[i / 2][i % 2] =
            draw_trip(t, s.batches[i / 2][i % 2], way, way == OVERLAPPED && i % 2);
    }
    s.inputs = t->device->allocate(t->arena.used);
    s.expected = rig_calloc(t->arena.used, 1);
    s.fetched = rig_calloc(t->arena.used, 1);
    for (int32_t i = 0; i < 2 * PAIRS; i++)
        learn_outputs(t, trips[i / 2][i % 2], s.expected);
    t->device->copy(s.inputs, t->arena.memory, t->arena.used, t->streams[0]);
    for (int32_t i = 0; i < PAIRS; i++)
        s.pairs[i] = record_pair(t, trips[i][0], trips[i][1], i % WAYS);

    for (int32_t pass = 0; pass * ROUNDS_PER_PASS < test_rounds(20000, 100); pass++)
        run_pass(t, &s, pass);

    test_begin(t);
    for (int32_t i = 0; i < PAIRS; i++)
        recording_discard(t, &s.pairs[i]);
    t->device->release(s.inputs);
    free(s.expected);
    free(s.fetched);
}

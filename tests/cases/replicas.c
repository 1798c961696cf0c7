/* Placements with redundant experts. */
#include "harness/members.h"
#include "harness/recording.h"

enum { MOST_SEATS = 128 };

static int32_t seats_in(const test *t)
{
    return t->options.num_experts + t->ranks * t->options.spare_experts;
}

/* Every expert somewhere, and the other seats empty or filled at random, even twice on a rank. */
static void shuffle_seats(test *t, int32_t *seats)
{
    int32_t experts = t->options.num_experts;
    for (int32_t i = 0; i < seats_in(t); i++) {
        int32_t other = rig_below(&t->random, i + 1);
        seats[i] = seats[other];
        seats[other] = i < experts ? i : rig_below(&t->random, experts / 4 + 2) - 1;
    }
}

static ty_placement *place(test *t, const int32_t *seats)
{
    ty_placement *placement = NULL;
    OK(ty_placement_create(t->group, seats, &placement));
    return placement;
}

#define RUN_PLACED(t, ...) RUN(t, .placement = placement, .seats = seats, __VA_ARGS__)

CASE(replicas_in_every_mode, .ranks = {1, 3, 4})
{
    int32_t seats[MOST_SEATS] = {0};
    OPEN(t, .spare_experts = 3, .top_k = 4, .buffer_bytes = 1 << 20);
    shuffle_seats(t, seats);
    ty_placement *placement = place(t, seats);
    RUN_PLACED(t, .side = true, .side_back = true, .choices = ROUGH);
    RUN_PLACED(t, .dispatch_mode = SPLIT, .combine_mode = SPLIT, .capacity = COUNTED,
               .sum = TY_SUM_PER_RANK, .choices = SKEWED);
    RUN_PLACED(t, .layout = TY_LAYOUT_RANK, .side = true, .id_type = TY_IDS_INT64);
    RUN_PLACED(t, .in_place = true, .expert_stride = FITTED);
    RUN(t, .capacity = COUNTED); /* the spare seats are no part of a call without a placement */
    if (!t->turns)
        RUN_PLACED(t, .tokens = 200, .cast = TY_CAST_FP8_PER_128, .alignment = 4,
                   .choices = SKEWED);

    trip *p = TRIP(t, .placement = placement, .seats = seats, .choices = SKEWED);
    trip_make(p);
    shuffle_seats(t, seats);
    OK(ty_placement_set(placement, seats, t->streams[0]));
    RUN(t, .replays = p);
}

/* Only every fourth token chooses the expert that all ranks hold. */
CASE(replicas_share_the_load_evenly, .traits = CONCURRENT)
{
    enum { TOKENS = 800 };
    const int32_t seats[] = {0, -1, 1, 0, 2, 0, 3, 0};
    int32_t ids[4 * TOKENS];
    for (int32_t i = 0; i < COUNT(ids); i++)
        ids[i] = i % 4 ? -1 : 0;
    OPEN(t, .num_experts = 4, .spare_experts = 1, .top_k = 1);
    trip *p = TRIP(t, .placement = place(t, seats), .seats = seats, .tokens = TOKENS, .ids = ids);
    trip_make(p);
    int32_t rows = trip_host_output(p).counts[t->rank != 0];
    REQUIRE(rows >= 194 && rows <= 206);
}

CASE(replicas_move_under_a_graph, .traits = CONCURRENT)
{
    int32_t seats[MOST_SEATS] = {0};
    OPEN(t, .spare_experts = 2);
    shuffle_seats(t, seats);
    ty_placement *placement = place(t, seats);
    trip *p = TRIP(t, .placement = placement, .seats = seats, .capacity = WORST_CASE);
    recording r = recording_make(t, p, NULL);
    for (int32_t i = 0; i < 4; i++) {
        test_begin(t);
        recording_play(t, &r);
        test_settle(t);
        shuffle_seats(t, seats);
        OK(ty_placement_set(placement, seats, t->streams[0]));
        recording_check(&r);
    }
    recording_discard(t, &r);
}

static int32_t count_lost(const trip *p)
{
    int32_t lost = 0;
    for (int32_t i = p->firsts[p->t->rank] * 2; i < p->firsts[p->t->rank + 1] * 2; i++)
        lost += p->given_ids[i] >= 0 && p->ids[i] < 0;
    return test_is_gone(p->t, p->t->rank) ? 0 : lost;
}

/* The trips' checks hold the library's `lost` to what count_lost counts. */
CASE(replicas_cover_for_a_lost_rank, .traits = CONCURRENT)
{
    int32_t seats[32];
    double loads[16] = {9, 1, 1, 3};
    OPEN(t, .spare_experts = 4);
    OK(ty_balance(&TY_INIT(ty_balance_input, .ranks = 4, .num_experts = 16, .spare_experts = 4,
                           .min_replicas = 2, .loads = loads),
                  &TY_INIT(ty_balance_output, .experts = seats)));
    trip *p =
        TRIP(t, .placement = place(t, seats), .seats = seats, .capacity = WORST_CASE, .tokens = 32);
    recording r = recording_make(t, p, NULL);
    for (int32_t stage = 0; stage < 4; stage++) {
        if (stage == 3)
            test_admit_all(t);
        else if (stage > 0)
            test_exclude(t, stage);
        trip_reseed(p);
        test_begin(t);
        recording_play(t, &r);
        test_settle(t);
        trip_check(p);
        REQUIRE(stage == 2 || count_lost(p) == 0);
    }
    recording_discard(t, &r);
}

CASE(replicas_that_differ_are_named)
{
    int32_t seats[MOST_SEATS] = {0};
    OPEN(t, .spare_experts = 1);
    shuffle_seats(t, seats);
    ty_placement *placement = place(t, seats);
    trip *p = TRIP(t, .placement = placement, .seats = seats, .capacity = WORST_CASE);
    shuffle_seats(t, seats);
    ty_placement *others[] = {place(t, seats), NULL};
    for (int32_t i = 0; i < COUNT(others); i++) {
        p->routing.placement = t->rank == 2 ? others[i] : placement;
        trip_reload(p);
        test_begin(t);
        trip_dispatch(p);
        test_settle(t);
        EXPECT(t, TY_MISMATCH, 2, "rank 2 placement");
    }
    placement = others[0];
    RUN_PLACED(t, .side = true);
}

CASE(replicas_bad_input, .ranks = {2})
{
    int32_t seats[] = {0, 1, -1, 2, 3, 4};
    ty_placement *placement = NULL;
    OPEN(t, .num_experts = 4, .spare_experts = 1);
    test_note(t, ty_placement_create(t->group, seats, &placement));
    EXPECT(t, TY_INVALID, ANY_RANK, "experts[5] 4");
    seats[5] = 0;
    placement = place(t, seats);
    test_note(t, ty_placement_set(placement, (int32_t[]){0, 1, 1, 3, 3, -1}, t->streams[0]));
    EXPECT(t, TY_INVALID, ANY_RANK, "expert 2 no seat");
    RUN_PLACED(t, .side = true);

    trip *masked = TRIP(t, .layout = TY_LAYOUT_RANK, .mask = true, .omitted = ~0);
    masked->routing.placement = placement;
    test_begin(t);
    trip_dispatch(masked);
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "mask placement");

    OPEN(t, .num_experts = 4, .spare_experts = 1);
    trip *foreign = TRIP(t, .placement = placement, .seats = seats);
    test_begin(t);
    trip_dispatch(foreign);
    test_settle(t);
    EXPECT(t, TY_INVALID, ANY_RANK, "placement another group");
    test_close(t);

    OPEN(t, .num_experts = 4, .placement = (int32_t[]){1, 1, 0, 1});
    test_note(t, ty_placement_create(t->group, seats, &placement));
    EXPECT(t, TY_INVALID, ANY_RANK, "options.placement fixed");
}

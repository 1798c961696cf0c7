#include "harness/members.h"

#include "harness/islands.h"

void test_require_members(const test *t)
{
    ty_group_info info = test_info(t);
    REQUIRE_EQUAL(info.num_excluded, __builtin_popcountll(t->gone));
    for (int32_t rank = 0; rank < t->ranks; rank++) {
        REQUIRE_EQUAL(info.excluded[rank], test_is_gone(t, rank));
        REQUIRE_EQUAL(info.island_of[rank] < 0, test_is_gone(t, rank));
    }
}

void test_recover(test *t, const ty_recovery *recovery, int32_t outcast)
{
    test_settle(t);
    t->error = (test_error){0};
    if (!test_is_gone(t, t->rank))
        test_note(t, ty_group_recover(t->group, recovery));
    if (t->rank == outcast)
        EXPECT(t, TY_PEER, outcast, "rank %d left out", outcast);
    EXPECT_NO_ERROR(t);
    t->gone |= outcast < 0 ? 0 : 1ULL << outcast;
    if (!test_is_gone(t, t->rank))
        test_require_members(t);
    test_settle(t);
}

/* One rank's word is enough. */
void test_exclude(test *t, int32_t outcast)
{
    int32_t accuser = outcast;
    do
        accuser = (accuser + 1) % t->ranks;
    while (test_is_gone(t, accuser));
    test_recover(t, &TY_INIT(ty_recovery, .num_excluded = t->rank == accuser, .excluded = &outcast),
                 outcast);
}

void test_admit_all(test *t)
{
    test_settle(t);
    OK(ty_group_admit(t->group, rig_all_gather, t->self));
    t->gone = 0;
    test_require_members(t);
    test_settle(t);
}

ty_status test_replace(test *t, int32_t rank, ty_group_options options)
{
    ty_hooks hooks = {.path = test_run.path};
    islands_add_hooks(t, &hooks);
    test_settle(t);
    if (t->rank == rank) {
        ty_group_destroy(t->group);
        t->group = NULL;
    }
    rig_barrier(t->self);
    return t->rank == rank ? ty_group_create_hooked(&options, &hooks, &t->group)
                           : ty_group_admit(t->group, rig_all_gather, t->self);
}

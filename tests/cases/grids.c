/* What a GPU's back end makes of a group's shape and memory. None of it changes a result. */
#ifdef TY_HAS_CUDA

#include "backend/cuda/host/gpu.h"
#include "group/group.h"
#include "harness/trip.h"

static const ty_gpu *gpu_of(const test *t)
{
    return (const ty_gpu *)t->group->device;
}

/* The tables of 1,024 experts leave 16 warps just too little for such a row. */
CASE(grids_stage_a_whole_row, .ranks = {2}, .traits = CUDA_ONLY)
{
    OPEN(t, .hidden = 7168, .num_experts = 1024, .max_tokens = 2);
    if (gpu_of(t)->shared_bytes == 227 << 10)
        REQUIRE(gpu_of(t)->launch.stage_bytes >= 2 * 7168);
    RUN(t, .tokens = 5);
}

CASE(grids_poll_the_host_through_the_gpu, .ranks = {2}, .traits = CUDA_ONLY | CONCURRENT)
{
    static ty_poll polls[2][TY_POLLS];
    t->network.islands = 0;
    OPEN(t, .window_memory = TY_MEMORY_HOST, .max_tokens = 8);
    REQUIRE(test_info(t).sms <= 4);
    trip *p = TRIP(t, .tokens = 100, .dispatch_mode = LENT);
    test_begin(t);
    trip_dispatch_send(p);
    rig_sleep(t->rank * 0.2); /* rank 0 waits for its chunks */
    trip_dispatch_receive(p);
    test_settle(t);
    trip_check_dispatch(p);

    OK(ty_group_copy(t->group, polls[t->rank], gpu_of(t)->polls, sizeof polls[0]));
    int32_t polled = 0;
    for (int32_t i = 0; i < TY_POLLS; i++)
        polled += polls[t->rank][i].period != 0;
    REQUIRE(t->rank == 1 || polled > 0);
}

#endif

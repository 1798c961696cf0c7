/* The planner of placements, which needs no group. */
#include <math.h>
#include <string.h>

#include "harness/test.h"

enum { MOST = 512 };

typedef struct layout {
    int32_t rank_of[MOST], seats;
} layout;

static layout layout_of(const ty_balance_input *in)
{
    layout l = {0};
    for (int32_t rank = 0; rank < in->ranks; rank++) {
        int32_t own = in->num_experts / in->ranks + (rank < in->num_experts % in->ranks);
        for (int32_t i = 0; i < own + in->spare_experts; i++)
            l.rank_of[l.seats++] = rank;
    }
    return l;
}

static int32_t copies(const layout *l, const int32_t *experts, int32_t id, int32_t rank)
{
    int32_t count = 0;
    for (int32_t seat = 0; seat < l->seats; seat++)
        count += experts[seat] == id && (rank == RIG_ANY_RANK || l->rank_of[seat] == rank);
    return count;
}

/* Plans, and holds the answer to everything that is promised of it. */
static ty_balance_output plan(const ty_balance_input *in, int32_t *experts)
{
    ty_balance_output out = TY_INIT(ty_balance_output, .experts = experts);
    OK(ty_balance(in, &out));
    layout l = layout_of(in);
    double loads[MOST] = {0}, total = 0, most = 0;
    int32_t moves = 0, live = 0;
    for (int32_t seat = 0; seat < l.seats; seat++) {
        int32_t id = experts[seat], rank = l.rank_of[seat];
        if (id == -1)
            continue;
        REQUIRE(id >= 0 && id < in->num_experts && !(in->excluded && in->excluded[rank]));
        REQUIRE_EQUAL(copies(&l, experts, id, rank), 1);
        loads[rank] += in->loads[id] / copies(&l, experts, id, RIG_ANY_RANK);
        bool stays = in->current && copies(&l, in->current, id, rank);
        REQUIRE(!stays || in->current[seat] == id);
        moves += !stays;
    }
    for (int32_t id = 0; id < in->num_experts; id++)
        REQUIRE(copies(&l, experts, id, RIG_ANY_RANK) >= (in->min_replicas ? in->min_replicas : 1));
    for (int32_t rank = 0; rank < in->ranks; rank++) {
        live += !(in->excluded && in->excluded[rank]);
        total += loads[rank];
        most = fmax(most, loads[rank]);
    }
    REQUIRE(fabs(out.imbalance - (total > 0 ? most * live / total : 1)) < 1e-4);
    REQUIRE(!in->current || out.moves == moves);
    return out;
}

/* A few experts are busy and many nearly idle, as in trained models. */
static void draw_loads(double *loads, int32_t count, uint64_t *state)
{
    for (int32_t id = 0; id < count; id++)
        loads[id] = floor(1000 * pow(-log((1 + rig_below(state, 10000)) / 10001.0), 1.3));
}

CASE(balance_evens_out_lopsided_layers, .traits = STANDALONE | PURE)
{
    uint64_t state = test_run.seed;
    double loads[128];
    int32_t first[160], second[160];
    ty_balance_input in = TY_INIT(ty_balance_input, .ranks = 32, .num_experts = 128,
                                  .spare_experts = 1, .loads = loads);
    for (int32_t layer = 0; layer < test_size(12, 3); layer++) {
        draw_loads(loads, 128, &state);
        in.current = NULL;
        ty_balance_output out = plan(&in, first);
        REQUIRE(out.imbalance_before > 1.5 && out.imbalance <= 1.06 && out.moves < 96);

        in.current = first;
        in.tolerance = 1.06;
        REQUIRE_EQUAL(plan(&in, second).moves, 0);
        REQUIRE(!memcmp(first, second, sizeof first));

        loads[rig_below(&state, 128)] += 2000;
        out = plan(&in, second);
        REQUIRE(out.imbalance <= 1.06 && out.moves <= 24);
        in.tolerance = 0;
    }
}

CASE(balance_of_any_shape, .traits = STANDALONE | PURE)
{
    uint64_t state = test_run.seed;
    for (int32_t trial = 0; trial < test_rounds(400, 60); trial++) {
        double loads[MOST] = {0};
        int32_t current[MOST], experts[MOST], again[MOST];
        uint8_t excluded[9] = {0};
        int32_t ranks = 1 + rig_below(&state, 9), count = 1 + rig_below(&state, 30);
        int32_t replicas = 1 + rig_below(&state, ranks < 3 ? 1 : 2), gone = trial % 2 && ranks > 1;
        excluded[rig_below(&state, ranks)] = (uint8_t)gone;
        int32_t each = (count * replicas + ranks - gone - 1) / (ranks - gone);
        ty_balance_input in = TY_INIT(ty_balance_input, .ranks = ranks, .num_experts = count,
                                      .spare_experts = each - count / ranks + rig_below(&state, 2),
                                      .min_replicas = replicas, .loads = loads, .current = current,
                                      .excluded = excluded);
        draw_loads(loads, trial % 10 ? count : 0, &state);
        for (int32_t seat = 0; seat < MOST; seat++)
            current[seat] = rig_below(&state, count + 1) - 1;
        plan(&in, experts);
        plan(&in, again);
        REQUIRE(!memcmp(experts, again, (size_t)layout_of(&in).seats * sizeof *again));

        in.current = experts;
        in.max_moves = 1 + rig_below(&state, 4);
        draw_loads(loads, count, &state);
        REQUIRE(plan(&in, again).moves <= in.max_moves);
    }
}

static void require_refusal(ty_balance_input in, const char *words)
{
    int32_t experts[8] = {7};
    REQUIRE_EQUAL(ty_balance(&in, &TY_INIT(ty_balance_output, .experts = experts)), TY_INVALID);
    REQUIRE(strstr(ty_error_message(), words) && experts[0] == 7);
}

CASE(balance_bad_input, .traits = STANDALONE | PURE)
{
#define INPUT(...) TY_INIT(ty_balance_input, .ranks = 2, .num_experts = 4, __VA_ARGS__)
    const double even[] = {1, 1, 1, 1};
    require_refusal(INPUT(.loads = NULL), "input.loads is NULL");
    require_refusal(INPUT(.loads = (double[]){1, 1, -3, 1}), "loads[2] is -3");
    require_refusal(INPUT(.loads = (double[]){1, NAN, 1, 1}), "loads[1] is nan");
    require_refusal(INPUT(.loads = even, .tolerance = 0.05), "tolerance is 0.05");
    require_refusal(INPUT(.loads = even, .spare_experts = 5000), "spare_experts is 5000");
    require_refusal(INPUT(.loads = even, .current = (int32_t[]){0, 1, 9, 3}), "current[2] is 9");
    require_refusal(INPUT(.loads = even, .min_replicas = 2, .spare_experts = 1), "too few seats");
    require_refusal(INPUT(.loads = even, .excluded = (uint8_t[]){1, 1}), "too few seats");
}

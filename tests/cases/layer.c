/* What ty_layer refuses on any device. Its results need a Hopper GPU: see test_layer.py. */
#include "harness/trip.h"

typedef struct mistake {
    ty_status status;
    const char *words;
    ty_experts experts;
    ty_layer_input input;
} mistake;

static const mistake mistakes[] = {
    {TY_INVALID, "most_tokens -4", {.inner = 128}, {.most_tokens = -4}},
    {TY_INVALID, "inner 0", {.inner = 0}, {.most_tokens = 70}},
    {TY_INVALID, "format 2", {.inner = 128, .format = 2}, {0}},
    {TY_INVALID, "activation 9", {.inner = 128, .activation = 9}, {0}},
    {TY_INVALID, "limit 3 clamped", {.inner = 128, .limit = 3}, {0}},
    {TY_INVALID,
     "TY_GATE_NONE",
     {.inner = 128, .gate = TY_GATE_NONE, .activation = TY_ACTIVATION_CLAMPED_SWIGLU},
     {0}},
    {TY_UNAVAILABLE, "inner 100 8", {.inner = 100}, {.most_tokens = 33}},
    {TY_UNAVAILABLE, "inner 64 128", {.inner = 64, .format = TY_WEIGHTS_FP8}, {0}},
    {TY_UNAVAILABLE, "transposed", {.inner = 128, .format = TY_WEIGHTS_FP8, .transposed = 1}, {0}},
};

CASE(layer_refuses_bad_input_and_the_next_call_works, .ranks = {2}, .traits = CONCURRENT)
{
    OPEN(t);
    for (int32_t i = 0; i < COUNT(mistakes); i++) {
        mistake m = mistakes[i];
        ty_layer_info info = {.size = sizeof info};
        m.experts.size = sizeof m.experts;
        m.input.size = sizeof m.input;
        REQUIRE_EQUAL(ty_layer_describe(t->group, &m.experts, &m.input, &info), m.status);
        test_begin(t);
        test_note(t, ty_layer(t->group, &m.experts, &m.input, NULL, t->streams[0]));
        test_settle(t);
        EXPECT(t, m.status, ANY_RANK, "%s", m.words);
    }
    RUN(t);
}

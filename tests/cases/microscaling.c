/* The casts to MXFP8 and NVFP4, and blocked scales. */
#include "protocol/microscaling.h"

#include "harness/trip.h"

static void compare_with_reference(uint32_t bits)
{
    float value = ty_float_from_bits(bits);
    uint8_t got = (uint8_t)ty_fp4_magnitude(value), want = rig_e2m1(value) & 7;
    if (got != want && !isnan(value))
        rig_fail("%a (0x%08X) becomes %d, not %d", value, bits, got, want);
}

/* Every code and every tie between two is a BF16 number. */
CASE(microscaling_fp4_around_each_bf16, .traits = STANDALONE | PURE)
{
    for (uint32_t upper = 0; upper <= UINT16_MAX; upper++) {
        compare_with_reference(upper << 16);
        compare_with_reference(upper << 16 | 1);
        compare_with_reference(upper << 16 | UINT16_MAX);
    }
}

CASE(microscaling_of_strange_rows)
{
    static const float global_scales[] = {0, 2688.0F / 3.3F, 0x1p20F, 0.37F, -1, INFINITY, NAN};
    OPEN(t, .hidden = 1184);
    RUN(t, .tokens = 32, .cast = TY_CAST_MXFP8, .exotic = true);
    for (int32_t i = 0; i < COUNT(global_scales); i++)
        RUN(t, .tokens = 24, .cast = TY_CAST_NVFP4, .exotic = true,
            .global_scale = global_scales[i]);
}

/* Rows that end within a word of scales, within a tile, and beyond what a warp holds. */
CASE(microscaling_of_every_length, .ranks = {2})
{
    static const int32_t lengths[] = {32, 96, 512, 544, 2080, 7168, 8224};
    OPEN(t, .hidden = 8224, .max_tokens = 8);
    for (int32_t cast = TY_CAST_MXFP8; cast <= TY_CAST_NVFP4; cast++) {
        for (int32_t i = 0; i < COUNT(lengths); i++) {
            bool is_fp4 = cast == TY_CAST_NVFP4;
            RUN(t, .tokens = 5, .cast = cast, .hidden = lengths[i] - 16 * (is_fp4 && i < 2),
                .global_scale = is_fp4 ? 777.7F : 0, .result_hidden = 16, .misaligned = i % 3 == 1,
                .scales_out = i % 2 ? BLOCKED : ROW_MAJOR, .dispatch_mode = i % 3, .sms = i == 6);
        }
    }
}

static void run_layouts(test *t, scenario s)
{
    s.result_hidden = 16;
    for (s.scales_out = ROW_MAJOR; s.scales_out <= BLOCKED; s.scales_out++)
        trip_run(t, s);
    s.scales_out = BLOCKED;
    s.layout = TY_LAYOUT_RANK;
    trip_run(t, s);
    s.layout = TY_LAYOUT_EXPERT;
    s.alignment = 128;
    trip_run(t, s);
    s.expert_stride = FITTED;
    trip_run(t, s);
}

CASE(microscaling_in_every_layout, .ranks = {3})
{
    OPEN(t, .hidden = 512, .top_k = 4, .num_experts = 6, .max_tokens = 64);
    run_layouts(t, (scenario){.tokens = 60, .cast = TY_CAST_NVFP4, .global_scale = 1000});
    run_layouts(t, (scenario){.tokens = 7, .cast = TY_CAST_MXFP8, .hidden = 288});
}

CASE(microscaling_in_chunks, .ranks = {3}, .traits = CONCURRENT)
{
    OPEN(t, .hidden = 512, .num_experts = 6);
    run_layouts(
        t, (scenario){.tokens = 140, .cast = TY_CAST_NVFP4, .hidden = 432, .global_scale = 90});
    RUN(t, .tokens = 300, .cast = TY_CAST_MXFP8, .scales_out = BLOCKED, .spare_rows = 200);
    RUN(t, .tokens = 100, .cast = TY_CAST_MXFP8, .capacity = COUNTED);
    RUN(t, .tokens = 100, .dtype = TY_BYTES, .num_scales = 4, .scales_out = BLOCKED);
}

/* A GPU publishes a batch that is too large for row flags with its general kernels. */
CASE(microscaling_of_a_large_batch, .ranks = {2})
{
    OPEN(t, .hidden = 1536, .max_tokens = 300);
    for (int32_t cast = TY_CAST_MXFP8; cast <= TY_CAST_NVFP4; cast++)
        RUN(t, .tokens = 270, .cast = cast, .dispatch_mode = SPLIT, .scales_out = BLOCKED,
            .result_hidden = 16);
}

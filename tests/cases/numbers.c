/* The arithmetic: FP8, sums, and the same bits everywhere. */
#include <math.h>
#include <string.h>

#include "harness/trip.h"

CASE(numbers_fp8_of_strange_rows)
{
    OPEN(t, .hidden = 1152);
    for (int32_t cast = TY_CAST_FP8_PER_128; cast <= TY_CAST_FP8_PER_TOKEN; cast++) {
        for (int32_t format = TY_SCALES_FLOAT; format <= TY_SCALES_UE8M0; format++) {
            RUN(t, .tokens = 32, .cast = cast, .scale_format = format, .exotic = true);
            RUN(t, .cast = cast, .scale_format = format, .exotic = true, .hidden = 651);
        }
    }
}

/* The documented encoding, in literal numbers that owe nothing to the reference. */
CASE(numbers_fp8_encoding, .ranks = {1})
{
    static const struct {
        uint16_t first, rest; /* BF16 */
        uint8_t first_code, rest_code;
        float scale;
    } rows[] = {
        {0x0000, 0x8000, 0x00, 0x80, 0x1p-22F}, /* zeros: 1e-4 / 448, rounded up */
        {0x43E0, 0x3F80, 0x7E, 0x38, 1},        /* 448 and 1 */
        {0xC3E0, 0x3F88, 0xFE, 0x38, 1},        /* 1.0625 is a tie, and goes down to even */
        {0x43E0, 0x3F98, 0x7E, 0x3A, 1},        /* 1.1875 is a tie, and goes up to even */
        {0x43E0, 0x3B00, 0x7E, 0x01, 1},        /* 2^-9, the least FP8 denormal */
        {0x43E1, 0x3F80, 0x76, 0x30, 2},        /* 450 */
        {0x007F, 0x8001, 0x00, 0x80, 0x1p-22F}, /* BF16 denormals */
        {0x7F7F, 0x3F80, 0x78, 0x00, 0x1p120F}, /* the largest BF16 */
        {0x7F80, 0x3F80, 0x7F, 0x7F, 1},        /* Inf */
        {0xFFC1, 0x3F80, 0x7F, 0x7F, 1},        /* NaN */
        {0x3F80, 0x3F00, 0x78, 0x70, 0x1p-8F},  /* 1 and 0.5, unharmed by their neighbours */
    };
    OPEN(t, .hidden = 128, .top_k = 1);
    trip *p = TRIP(t, .tokens = COUNT(rows), .choices = FIRST, .cast = TY_CAST_FP8_PER_128,
                   .scale_format = TY_SCALES_POWER_OF_TWO);
    uint16_t *input = p->arrays[IN_ROWS].host;
    for (int32_t i = 0; i < COUNT(rows) * 128; i++)
        input[i] = i % 128 == 0 ? rows[i / 128].first : rows[i / 128].rest;
    test_array_upload(t, &p->arrays[IN_ROWS]);
    test_begin(t);
    trip_dispatch(p);
    test_settle(t);
    trip_check_guards(p);

    const uint8_t *codes = p->arrays[OUT_ROWS].host;
    const float *scales = p->arrays[OUT_SCALES].host;
    for (int32_t i = 0; i < COUNT(rows) * 128; i++) {
        int32_t r = i / 128;
        if (codes[i] != (i % 128 == 0 ? rows[r].first_code : rows[r].rest_code) ||
            scales[r] != rows[r].scale)
            rig_fail("row %d, column %d is 0x%02X with scale %a", r, i % 128, codes[i], scales[r]);
    }
}

CASE(numbers_sums_of_strange_rows)
{
    OPEN(t, .hidden = 520, .dtype = TY_FP32, .top_k = 3);
    for (int32_t dtype = TY_BF16; dtype <= TY_FP32; dtype++) {
        RUN(t, .tokens = 32, .result_dtype = dtype, .exotic = true);
        RUN(t, .result_dtype = dtype, .exotic = true, .biases = 3, .result_hidden = 77);
        RUN(t, .result_dtype = dtype, .exotic = true, .sum = TY_SUM_PER_RANK, .choices = SKEWED);
        /* A lone unweighted row still goes through the sum, which turns -0 into 0 and tames NaN. */
        RUN(t, .tokens = 32, .result_dtype = dtype, .exotic = true, .unweighted = true, .top_k = 1);
    }
}

enum { ALL_TOKENS = 48, HIDDEN = 512 };

/* Each token's sum as the first run to get there found it. */
typedef struct witness {
    bool known;
    uint8_t bytes[HIDDEN * sizeof(float)];
} witness;

static void compare_with_witnesses(test *t, int32_t dtype)
{
    int32_t tokens = ALL_TOKENS / t->ranks;
    size_t bytes = HIDDEN * rig_dtype_bytes(dtype);
    trip *p = TRIP(t, .seed = test_run.seed, .tokens = tokens, .result_dtype = dtype, .biases = 1,
                   .choices = ROUGH, .exotic = dtype == TY_FP16);
    trip_make(p);
    for (int32_t i = 0; i < tokens; i++) {
        witness *first = (witness *)t->shared + dtype * ALL_TOKENS + t->rank * tokens + i;
        const uint8_t *row = (const uint8_t *)p->arrays[SUM_ROWS].host + (size_t)i * bytes;
        if (!first->known)
            memcpy(first->bytes, row, bytes);
        first->known = true;
        if (memcmp(first->bytes, row, bytes) != 0)
            trip_fail(p, "token %d has other bits than in an earlier group", i);
    }
}

/* One batch, divided among different numbers of ranks. A GPU's run includes the CPU's. */
CASE(numbers_same_bits_anywhere, .ranks = {1, 2, 3, 8})
{
    static_assert((TY_FP32 + 1) * ALL_TOKENS * sizeof(witness) <= TEST_SHARED_BYTES, "room");
    for (int32_t kind = test_run.device; kind >= TY_DEVICE_CPU; kind--) {
        test_switch_device(t, kind);
        OPEN(t, .hidden = HIDDEN, .dtype = TY_FP32, .top_k = 8, .num_experts = 24,
             .max_tokens = ALL_TOKENS);
        for (int32_t dtype = TY_BF16; dtype <= TY_FP32; dtype++)
            compare_with_witnesses(t, dtype);
        test_close(t);
    }
}

/* ---- The reference itself ------------------------------------------------------------------- */

static double e4m3_value(int32_t code)
{
    return code < 8 ? ldexp(code, -9) : ldexp(8 + code % 8, code / 8 - 10);
}

CASE(reference_rounds_to_nearest_even, .traits = STANDALONE | PURE)
{
    for (uint16_t bits = 0; bits < 0x7F80; bits++) {
        float value = 0;
        rig_widen(&value, &bits, TY_BF16, 1);
        int32_t code = 0;
        for (; code < 0x7E; code++) {
            double middle = (e4m3_value(code) + e4m3_value(code + 1)) / 2;
            if (value < middle || (value == middle && code % 2 == 0))
                break;
        }
        REQUIRE_EQUAL(rig_e4m3(value), code);
        REQUIRE_EQUAL(rig_e4m3(-value), code | 0x80);
    }
    for (int32_t dtype = TY_BF16; dtype <= TY_FP16; dtype++) {
        uint16_t largest = dtype == TY_BF16 ? 0x7F7F : 0x7BFF;
        for (uint16_t bits = 0; bits < largest; bits++) {
            uint16_t pair[] = {bits, bits + 1}, back[4];
            float ends[2];
            rig_widen(ends, pair, dtype, 2);
            float middle = ends[0] + (ends[1] - ends[0]) / 2;
            float probes[] = {ends[0], nextafterf(middle, 0), middle, nextafterf(middle, INFINITY)};
            rig_narrow(back, dtype, probes, COUNT(probes));
            REQUIRE(back[0] == bits && back[1] == bits && back[3] == bits + 1);
            REQUIRE_EQUAL(back[2], bits + bits % 2);
        }
    }
    uint16_t known[3];
    rig_narrow(known, TY_FP16, (const float[]){1, -65520, -NAN}, COUNT(known));
    REQUIRE(known[0] == 0x3C00 && known[1] == 0xFC00 && known[2] == 0x7FFF);
}

/* A check that cannot fail proves nothing: one flipped bit in any output must be found. */
CASE(reference_finds_a_flipped_bit, .ranks = {2})
{
    OPEN(t);
    trip *p = TRIP(t, .cast = TY_CAST_FP8_PER_128, .alignment = 8, .side = true, .side_back = true,
                   .drops = true, .room = 24);
    trip_make(p);
    ty_dispatch_output output = trip_host_output(p);
    ty_combine_output sums = {.rows = p->arrays[SUM_ROWS].host, .side = p->arrays[SUM_SIDE].host};
    for (int32_t i = OUT_ROWS; i <= SUM_ROWS; i++) {
        for (int32_t attempt = 0; attempt < 8 && i != SUM_LOST;
             attempt++) { /* not the reference's */
            uint8_t *byte = p->arrays[i].host;
            byte +=
                attempt ? rig_random(&t->own_random) % p->arrays[i].bytes : p->arrays[i].bytes - 1;
            rig_verdict verdict = {0};
            *byte ^= 1;
            rig_dispatch_check(&p->expected, &p->dispatch, &output, &verdict);
            rig_combine_check(&p->expected, &p->combine, &sums, &verdict);
            *byte ^= 1;
            REQUIRE_EQUAL(verdict.wrong, 1);
        }
    }
}

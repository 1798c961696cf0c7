/* The kernels of tokenyard.nn, which only a GPU has. The Python tests cover them too, but cannot
 * run on the emulator. */
#include <math.h>

#include "backend/cuda/nn.h"
#include "harness/array.h"
#include "rig/numbers.h"

enum { EXPERTS = 37, HELD = 24, ROWS = 29, POISON = 0xFF /* NaN in any dtype */ };

/* Every third expert is idle, and the others have a row each. */
static test_array upload_offsets(test *t)
{
    test_array array = test_array_create(t, (EXPERTS + 1) * sizeof(int32_t), 0, POISON, true);
    test_array_poison(&array);
    for (int32_t expert = 0; expert <= EXPERTS; expert++)
        ((int32_t *)array.host)[expert] = expert * 2 / 3;
    test_array_upload(t, &array);
    return array;
}

/* An input has random numbers in the rows that hold a token. All else is poison. */
static test_array upload_rows(test *t, int32_t dtype, int32_t width, size_t skew, bool input)
{
    size_t bytes = ty_dtype_bytes(dtype);
    test_array array = test_array_create(t, ROWS * bytes * (size_t)width, skew, POISON, input);
    test_array_poison(&array);
    for (int32_t i = 0; input && i < HELD * width; i++) {
        float value = (float)(rig_below(&t->random, 8001) - 4000) / 1000;
        rig_narrow((uint8_t *)array.host + (size_t)i * bytes, dtype, &value, 1);
    }
    test_array_upload(t, &array);
    return array;
}

static double element(const test_array *array, int32_t dtype, int32_t index)
{
    float value;
    rig_widen(&value, (uint8_t *)array->host + (size_t)index * ty_dtype_bytes(dtype), dtype, 1);
    return value;
}

static bool is_rounded(const test_array *array, int32_t dtype, int32_t index, double want)
{
    double half_unit = dtype == TY_BF16 ? 0x1p-8 : dtype == TY_FP16 ? 0x1p-11 : 0x1p-20;
    return fabs(element(array, dtype, index) - want) <= half_unit * fabs(want) + 2e-4;
}

enum { GATE_UP, WEIGHTS, GRAD_INNER, INNER, GRAD_GATE_UP, GRAD_WEIGHTS, ARRAYS };

static void check_row(const test_array *a, int32_t dtype, int32_t width, int32_t row)
{
    double weight = row < HELD ? element(&a[WEIGHTS], TY_FP32, row) : 0, grad_weight = 0;
    for (int32_t i = row * width; i < (row + 1) * width; i++) {
        int32_t at_gate = i + row * width, at_up = at_gate + width;
        double gate = row < HELD ? element(&a[GATE_UP], dtype, at_gate) : 0;
        double up = row < HELD ? element(&a[GATE_UP], dtype, at_up) : 0;
        double grad = row < HELD ? element(&a[GRAD_INNER], dtype, i) : 0;
        double e = exp(-gate), silu = gate / (1 + e), slope = (1 + e + gate * e) / pow(1 + e, 2);
        REQUIRE(is_rounded(&a[INNER], dtype, i, silu * up * weight));
        REQUIRE(is_rounded(&a[GRAD_GATE_UP], dtype, at_gate, grad * slope * up * weight));
        REQUIRE(is_rounded(&a[GRAD_GATE_UP], dtype, at_up, grad * silu * weight));
        grad_weight += grad * silu * up;
    }
    REQUIRE(is_rounded(&a[GRAD_WEIGHTS], TY_FP32, row, grad_weight));
}

static void run_swiglu(test *t, const int32_t *offsets, int32_t dtype, int32_t width, size_t skew)
{
    const int32_t widths[ARRAYS] = {2 * width, 1, width, width, 2 * width, 1};
    test_array a[ARRAYS];
    for (int32_t i = 0; i < ARRAYS; i++) {
        bool weights = i == WEIGHTS || i == GRAD_WEIGHTS;
        a[i] = upload_rows(t, weights ? TY_FP32 : dtype, widths[i], skew, i < INNER);
    }
    ty_swiglu s = {dtype,   EXPERTS,       ROWS,          width,
                   offsets, a[GATE_UP].at, a[WEIGHTS].at, .inner = a[INNER].at};
    OK(ty_gpu_swiglu(0, &s, t->streams[0]));
    s.inner = NULL;
    s.grad_inner = a[GRAD_INNER].at;
    s.grad_gate_up = a[GRAD_GATE_UP].at;
    s.grad_weights = a[GRAD_WEIGHTS].at;
    OK(ty_gpu_swiglu(0, &s, t->streams[0]));
    for (int32_t i = INNER; i < ARRAYS; i++) {
        test_array_download(t, &a[i]);
        REQUIRE(test_array_guards_hold(&a[i]));
    }
    for (int32_t row = 0; row < ROWS; row++)
        check_row(a, dtype, width, row);
    for (int32_t i = ARRAYS - 1; i >= 0; i--)
        test_array_destroy(t, &a[i]);
}

CASE(nn_swiglu, .ranks = {1}, .traits = CUDA_ONLY)
{
    test_array offsets = upload_offsets(t);
    for (int32_t dtype = TY_BF16; dtype <= TY_FP32; dtype++) {
        run_swiglu(t, offsets.at, dtype, 264, 0);
        run_swiglu(t, offsets.at, dtype, 37, 0);
        run_swiglu(t, offsets.at, dtype, 8, 4);
    }
    test_array_destroy(t, &offsets);
}

CASE(nn_clear, .ranks = {1}, .traits = CUDA_ONLY)
{
    enum { BYTES = 130 * 16 };
    test_array offsets = upload_offsets(t);
    for (int32_t per_expert = 0; per_expert < 2; per_expert++) {
        int32_t count = per_expert ? EXPERTS : ROWS;
        test_array array = test_array_create(t, (size_t)count * BYTES, 0, POISON, false);
        test_array_poison(&array);
        test_array_upload(t, &array);
        ty_clear clear = {per_expert, EXPERTS, offsets.at, array.at, count, BYTES};
        OK(ty_gpu_clear(0, &clear, t->streams[0]));
        test_array_download(t, &array);
        REQUIRE(test_array_guards_hold(&array));
        for (int32_t i = 0; i < count * BYTES; i++) {
            bool cleared = per_expert ? i / BYTES % 3 == 0 : i / BYTES >= HELD;
            REQUIRE_EQUAL(((uint8_t *)array.host)[i], cleared ? 0 : POISON);
        }
        test_array_destroy(t, &array);
    }
    test_array_destroy(t, &offsets);
}

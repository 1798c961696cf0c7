/* Checks the emulator on kernels of its own: a sound one must pass, and each flawed one must be
 * caught. Runs the kernel that its argument names. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ptx.h"

extern "C" {
#include "emulator.h"
}

enum { BLOCKS = 20, THREADS = 64, BYTES = THREADS * 4 };
static const uint32_t ALL = ~0U;

#define EXPECT(condition) ((condition) ? (void)0 : emu_fail("wrong: %s", #condition))
#define STAGE ((uint32_t *)shared_memory())
#define BARRIER ((uint64_t *)(shared_memory() + BYTES))

alignas(16) static uint32_t source[THREADS], target[BLOCKS][THREADS];

static void start_load(uint32_t expected, uint32_t bytes)
{
    if (threadIdx.x == 0) {
        barrier_init(BARRIER);
        barrier_expect(BARRIER, expected);
        bulk_load(STAGE, source, bytes, BARRIER, false);
    }
    __syncthreads();
}

static void sound(const void *)
{
    uint32_t t = threadIdx.x, lane = t % 32;
    EXPECT(__shfl_sync(ALL, (uint64_t)t << 32, 5) == (uint64_t)(t - lane + 5) << 32);
    EXPECT(__shfl_xor_sync(ALL, (float)t, 1) == (float)(t ^ 1));
    EXPECT(__shfl_up_sync(ALL, t, 2) == (lane < 2 ? t : t - 2));
    EXPECT(__ballot_sync(ALL, lane & 2) == 0xCCCCCCCC);
    EXPECT(__match_any_sync(ALL, lane / 8) == 0xFFU << (lane & 24));
    EXPECT(__reduce_add_sync(ALL, lane) == 496 && __reduce_min_sync(ALL, -(int)lane) == -31);
    EXPECT(__syncthreads_or(t == 40) && !__syncthreads_or(0) && !__syncthreads_or(0));
    EXPECT(__float_as_uint(__fmaf_rn(INFINITY, 0, 1)) == 0x7FFFFFFF);
    EXPECT(__bfloat16_as_ushort(__float2bfloat16_rn(-NAN)) == 0x7FFF);
    EXPECT(__half_as_ushort(__float2half_rn(-NAN)) == 0x7FFF);
    EXPECT(__nv_cvt_float2_to_fp8x2({-NAN, 1e9F}, __NV_SATFINITE, __NV_E4M3) == 0x7E7F);

    start_load(BYTES, BYTES);
    barrier_wait(BARRIER, 0);
    EXPECT(STAGE[t] == source[t]);
    __syncthreads();
    if (t == 0) {
        bulk_store(target[blockIdx.x], STAGE, BYTES, false);
        bulk_stores_read();
        STAGE[1] = 0;
        EXPECT(target[blockIdx.x][1] == 0);
        bulk_stores_written();
        EXPECT(target[blockIdx.x][1] == source[1]);
    }
}

static void missing_barrier(const void *)
{
    STAGE[threadIdx.x] = 1;
    EXPECT(STAGE[threadIdx.x ^ 1] == 1);
}

static void early_read(const void *)
{
    start_load(BYTES, BYTES);
    EXPECT(STAGE[1] == source[1]);
}

static void too_few_bytes(const void *)
{
    start_load(BYTES, 16);
    barrier_wait(BARRIER, 0);
}

static void odd_size(const void *)
{
    start_load(24, 24);
}

static void unread_store(const void *)
{
    bulk_store(target, STAGE, BYTES, false);
}

static void divergence(const void *)
{
    if (threadIdx.x != 3)
        __syncwarp();
    __syncthreads();
}

static void misalignment(const void *)
{
    *(uint4 *)(STAGE + threadIdx.x) = uint4{};
}

/* There are more blocks than SMs, so the last cannot start while the others wait for it. */
static void crowding(const void *)
{
    if (threadIdx.x == 0)
        atomicAdd(&target[0][0], 1);
    for (int polls = 0; load_relaxed_system(&target[0][0]) < BLOCKS; polls++) {
        EXPECT(polls < 100);
        pause_ns(100);
    }
}

#define CASE(name)                                                                                 \
    {                                                                                              \
#name, name, 0                                                                             \
    }
static const emu_kernel kernels[] = {CASE(sound),      CASE(missing_barrier),
                                     CASE(early_read), CASE(too_few_bytes),
                                     CASE(odd_size),   CASE(unread_store),
                                     CASE(divergence), CASE(misalignment),
                                     CASE(crowding),   {}};
const emu_kernel *const emu_kernel_tables[] = {kernels, nullptr};

int main(int argc, char **argv)
{
    /* CTest ignores what a program said if a signal ends it. */
    signal(SIGABRT, _exit);
    signal(SIGILL, _exit);
    for (uint32_t t = 0; t < THREADS; t++)
        source[t] = 1000 + t;
    emu_launch launch = {kernels, 0, BLOCKS, THREADS, BYTES + 8, {}};
    while (argc == 2 && launch.kernel->name && strcmp(launch.kernel->name, argv[1]) != 0)
        launch.kernel++;
    EXPECT(launch.kernel->name && emu_cuInit(0) == CUDA_SUCCESS);
    emu_run_grid(&launch);
    puts("passed");
}

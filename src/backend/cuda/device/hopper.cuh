/* The assembly that only the GEMMs use, each line under a name: wgmma, which sm_90a alone has,
 * tensor copies and clusters. The emulator does not run these kernels. */
#ifndef TY_BACKEND_CUDA_DEVICE_HOPPER_CUH
#define TY_BACKEND_CUDA_DEVICE_HOPPER_CUH

#include "backend/cuda/device/ptx.cuh"

/* ---- Clusters. A launch without any has clusters of one block. ---- */

DEVICE uint32_t cluster_blocks(void)
{
    uint32_t blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
}

DEVICE void sync_cluster(void)
{
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* At the same place in the shared memory of one of the cluster's blocks. */
DEVICE void store_relaxed_in(uint32_t block, uint32_t *shared, uint32_t value)
{
    asm volatile(
        "{ .reg .b32 theirs;"
        "  mapa.shared::cluster.u32 theirs, %0, %1;"
        "  st.relaxed.cluster.shared::cluster.u32 [theirs], %2; }" ::"r"(shared_address(shared)),
        "r"(block), "r"(value)
        : "memory");
}

DEVICE uint32_t load_relaxed_cluster(const uint32_t *shared)
{
    uint32_t value;
    asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];"
                 : "=r"(value)
                 : "r"(shared_address(shared))
                 : "memory");
    return value;
}

/* ---- Registers. A warpgroup's four warps call these together. ---- */

#define GIVE_REGISTERS_UP(keep) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(keep))
#define TAKE_REGISTERS(total) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(total))

/* True in one thread of a whole warp. The compiler knows that, and issues copies without a loop. */
DEVICE bool elected(void)
{
    uint32_t me;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(me));
    return me;
}

/* ---- Barriers that count arrivals and bytes. ---- */

DEVICE void barrier_init_for(uint64_t *barrier, uint32_t arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(arrivals)
                 : "memory");
}

/* Before sync_cluster, after which other blocks and TMA may use the barriers. */
DEVICE void fence_barrier_inits(void)
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* At the same place in the shared memory of one of the cluster's blocks. */
DEVICE void barrier_arrive_in(uint32_t block, uint64_t *barrier)
{
    asm volatile(
        "{ .reg .b32 theirs;"
        "  mapa.shared::cluster.u32 theirs, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(shared_address(barrier)),
        "r"(block)
        : "memory");
}

/* May wait a little. */
DEVICE bool barrier_has_ended(uint64_t *barrier, uint32_t parity)
{
    uint32_t ended;
    asm volatile("{ .reg .pred p;"
                 "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "  selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return ended;
}

/* The same, without waiting. */
DEVICE bool barrier_peek(uint64_t *barrier, uint32_t parity)
{
    uint32_t ended;
    asm volatile("{ .reg .pred p;"
                 "  mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "  selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(barrier)), "r"(parity)
                 : "memory");
    return ended;
}

/* ---- Counters in global memory, within one GPU. ---- */

DEVICE void count_releasing(uint32_t *counter, uint32_t amount)
{
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

DEVICE void count_relaxed(uint32_t *counter, uint32_t amount)
{
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

/* ---- One instruction each, where CUDA's own functions add several for denormals. ---- */

DEVICE float quick_exp2(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* To 11 bits. */
DEVICE float quick_tanh(float x)
{
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float quick_reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* ---- Copies to shared memory. ---- */

DEVICE void copy_float(float *shared, const float *global)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* Arrives once this thread's earlier calls of copy_float are done. */
DEVICE void barrier_arrive_after_copies(uint64_t *barrier)
{
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
        : "memory");
}

DEVICE void prefetch_tensor_map(const void *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

#define BOX_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

/* The box whose corner is `at`. Zeros stand for what lies outside the tensor. */
DEVICE void box_load(void *shared, const void *map, int3 at, uint64_t *barrier, uint64_t policy)
{
    asm volatile(
        BOX_LOAD
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
}

/* The same, to both blocks of a cluster. Each one's barrier counts the bytes. */
DEVICE void box_load_for_both(void *shared, const void *map, int3 at, uint64_t *barrier)
{
    asm volatile(
        BOX_LOAD
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier)), "h"((uint16_t)3)
        : "memory");
}

/* A warp stores 16 rows of 16 BF16 values, held as wgmma leaves them. Thread t gives the address of
 * half t / 16 of row t % 16. */
DEVICE void store_matrices(void *shared, uint4 pairs)
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(shared)),
                 "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                 : "memory");
}

/* ---- wgmma. A warpgroup multiplies 64 rows by 32 bytes of depth at a time. Warp w gets rows 16w
 * to 16w + 15. Of each 8 columns, its thread t has four sums: columns 2(t % 4) and the next in row
 * t / 4, then the same in the row 8 below. ---- */

/* An operand as TMA's 128-byte swizzle leaves it: lines of 128 bytes, eight to a group of 1,024. If
 * it is transposed, `across` is the distance between boxes of 64 columns. Adding n to a descriptor
 * moves it on by 16n bytes. */
DEVICE uint64_t describe_operand(const void *shared, uint32_t across)
{
    const uint64_t swizzled = 1ULL << 62, group = 1024;
    return swizzled | group / 16 << 32 | (across / 16 << 16 | shared_address(shared) / 16 % 0x4000);
}

/* Before the first wgmma on sums that other instructions have used. */
DEVICE void wgmma_begin(void)
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit(void)
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#define WGMMA_WAIT(pending)                                                                        \
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

/* Keeps the compiler from moving uses of the sums across a wait, which does not name them. */
DEVICE void pin_sums(float *sums, int count)
{
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(s, i) "+f"((s)[i]), "+f"((s)[(i) + 1]), "+f"((s)[(i) + 2]), "+f"((s)[(i) + 3])
#define SUMS_16(s, i) SUMS_4(s, i), SUMS_4(s, (i) + 4), SUMS_4(s, (i) + 8), SUMS_4(s, (i) + 12)
#define SUMS_64(s, i)                                                                              \
    SUMS_16(s, i), SUMS_16(s, (i) + 16), SUMS_16(s, (i) + 32), SUMS_16(s, (i) + 48)
#define FIRST_64                                                                                   \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"       \
    "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,"     \
    "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SECOND_64                                                                                  \
    "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,"     \
    "%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,"       \
    "%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,"        \
    "%123,%124,%125,%126,%127"

#define WGMMA_BF16(transposed)                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"                           \
                 "  {" FIRST_64 "," SECOND_64 "}, %128, %129, 1, 1, 1, 0, " #transposed ";"        \
                 : SUMS_64(sums, 0), SUMS_64(sums, 64)                                             \
                 : "l"(rows), "l"(weights))

/* 256 columns, so 128 sums. */
DEVICE void wgmma_bf16(float *sums, uint64_t rows, uint64_t weights, bool transposed)
{
    if (transposed)
        WGMMA_BF16(1);
    else
        WGMMA_BF16(0);
}

/* 128 columns, so 64 sums. Without `add` they are overwritten. */
DEVICE void wgmma_fp8(float *sums, uint64_t rows, uint64_t weights, bool add)
{
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %66, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
                 "  {" FIRST_64 "}, %64, %65, add, 1, 1; }"
                 : SUMS_64(sums, 0)
                 : "l"(rows), "l"(weights), "r"((uint32_t)add));
}

#endif

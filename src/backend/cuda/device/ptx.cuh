/* Every line of assembly in the kernels, each under a name, but for those of hopper.cuh. The
 * emulator in tests/ replaces this file and no other. */
#ifndef TY_BACKEND_CUDA_DEVICE_PTX_CUH
#define TY_BACKEND_CUDA_DEVICE_PTX_CUH

#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define COLD static __device__ __noinline__

/* One block to an SM, with 128 registers a thread: with twice the warps, they spill. */
#define KERNEL extern "C" __global__ __launch_bounds__(512, 1) void
#define ARGUMENT const __grid_constant__

#define HAS_FP8 (__CUDA_ARCH__ >= 890)
#define HAS_BULK (__CUDA_ARCH__ >= 900)
#define HAS_ASYNC_LOADS (!HAS_BULK) /* beside TMA's, their code would only fill the cache */

/* The block's dynamic shared memory. No kernel declares any other. */
DEVICE uint8_t *shared_memory(void)
{
    extern __shared__ __align__(128) uint8_t memory[];
    return memory;
}

/* The same, by a whole warp, in a register. The compiler otherwise works the address out again for
 * most uses, from a special register that is slow to read. */
DEVICE uint8_t *held_shared_memory(void)
{
    uint32_t address = (uint32_t)__cvta_generic_to_shared(shared_memory());
    return (uint8_t *)__cvta_shared_to_generic(__shfl_sync(~0U, address, 0));
}

DEVICE uint64_t clock_ns(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Every polling loop calls this, unless it ends by itself. */
DEVICE void pause_ns(uint32_t ns)
{
    __nanosleep(ns);
}

DEVICE void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* For an address that the compiler cannot tell to be global, such as one from a shuffle. */
template <typename word> DEVICE void store_global(word *to, word value)
{
    __stwb(to, value);
}

/* Leaves a line's bytes undefined, so that L2 need not write them back. For ordering it counts as
 * an ordinary store. */
DEVICE void discard_line(const void *line)
{
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/* ---- Ordering. "system" reaches other GPUs and the host, "device" only this GPU. ---- */

DEVICE uint64_t load_acquire_system(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE uint32_t load_acquire_device(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

DEVICE uint64_t load_relaxed_system(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE uint32_t load_relaxed_system(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

DEVICE void store_relaxed_system(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE void store_relaxed_system(uint32_t *word, uint32_t value)
{
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

DEVICE void fence_system(void)
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

DEVICE void fence_device(void)
{
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

/* Releases this thread's work to later adders, and acquires that of earlier ones. */
DEVICE uint32_t add_acq_rel_device(uint32_t *counter, uint32_t amount)
{
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(amount)
                 : "memory");
    return before;
}

/* ---- Barriers among some of a block's warps. `barrier` is 1 to 15, and `warps` counts those that
 * call either function on it. Both order earlier accesses, as __syncthreads does. ---- */

DEVICE void sync_warps(int32_t barrier, int32_t warps)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

/* Does not wait for the others. */
DEVICE void arrive_at(int32_t barrier, int32_t warps)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

/* ---- Programmatic dependent launch. ---- */

/* A kernel may start early, and must call this before it touches global memory. */
DEVICE void await_previous_kernel(void)
{
#if HAS_BULK
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void launch_dependents(void)
{
#if HAS_BULK
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* ---- Copies to shared memory that take no registers. Addresses are multiples of 16. ---- */

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* 16 bytes, past the L1 cache. For ordering it counts as an ordinary load and store. It takes no
 * cache policy, with which ptxas 13.0 can make an illegal instruction of it. */
DEVICE void async_load(void *shared, const void *global)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* This thread's have landed. */
DEVICE void async_loads_done(void)
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* ---- TMA (cp.async.bulk). Sizes are multiples of 16 too. ---- */

#if HAS_BULK
/* L2's policy for a copy: data that nobody needs again soon should be the first to go. */
DEVICE uint64_t cache_policy(bool evict_first)
{
    uint64_t policy;
    if (evict_first)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* A barrier whose phase ends with one barrier_expect and the bytes that it announced. */
DEVICE void barrier_init(uint64_t *barrier)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier))
                 : "memory");
}

DEVICE void barrier_expect(uint64_t *barrier, uint32_t bytes)
{
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

/* Waits only for this SM's own TMA unit, never for a peer, so it needs no deadline. */
DEVICE void barrier_wait(uint64_t *barrier, uint32_t parity)
{
    uint32_t ended;
    do {
        asm volatile("{ .reg .pred p;"
                     "  mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "  selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(barrier)), "r"(parity)
                     : "memory");
    } while (!ended);
}

/* On sm_120 a copy that may go to another block of a cluster is a call into the driver. Every
 * toolkit that knows a GPU after sm_90 has the narrower form, which came with PTX 8.6. */
#if __CUDA_ARCH__ > 900
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

DEVICE void bulk_load(void *shared, const void *global, uint32_t bytes, uint64_t *barrier,
                      bool evict_first)
{
    asm volatile("cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier)),
                 "l"(cache_policy(evict_first))
                 : "memory");
}

DEVICE void bulk_store(void *global, const void *shared, uint32_t bytes, bool evict_first)
{
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                 "cp.async.bulk.commit_group;" ::"l"(global),
                 "r"(shared_address(shared)), "r"(bytes), "l"(cache_policy(evict_first))
                 : "memory");
}

/* This thread's bulk stores have read their shared memory. */
DEVICE void bulk_stores_read(void)
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* This thread's bulk stores have been written. */
DEVICE void bulk_stores_written(void)
{
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/* These order TMA's accesses with ordinary ones. */
DEVICE void fence_proxy_global(void)
{
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

DEVICE void fence_proxy_shared(void)
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
#endif

#endif

/* Takes the place of src/backend/cuda/device/ptx.cuh, and so its include guard. */
#ifndef TY_BACKEND_CUDA_DEVICE_PTX_CUH
#define TY_BACKEND_CUDA_DEVICE_PTX_CUH

#include "builtins.h"

#define DEVICE static inline
#define COLD static __attribute__((noinline, unused))
#define KERNEL static void
#define ARGUMENT const
#define HAS_BULK 1
#define HAS_ASYNC_LOADS 1
#define HAS_FP8 (!TY_ONE_ISLAND) /* so that both casts run */

#define shared_memory() (emu_here->shared + 0)
#define held_shared_memory shared_memory
#define clock_ns emu_clock_ns
#define pause_ns(ns) ((void)(ns), emu_pause())
#define prefetch_l2(address) ((void)(address))
#define store_global(to, value) (*(to) = (value))
#define discard_line(line) memset((void *)(line), 0xFF, 128)

/* ---- Ordering. The host's is stronger than a GPU's, so a missing fence goes unnoticed. ---- */

DEVICE uint32_t load_acquire_device(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

DEVICE uint64_t load_acquire_system(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

template <typename T> DEVICE T load_relaxed_system(const T *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

template <typename T> DEVICE void store_relaxed_system(T *word, std::common_type_t<T> value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
    emu_signalled();
}

#define fence_system() __atomic_thread_fence(__ATOMIC_ACQ_REL)
#define fence_device fence_system
#define fence_proxy_global fence_system
#define fence_proxy_shared fence_system

#define add_acq_rel_device atomicAdd

#define sync_warps(barrier, warps) emu_meet_warps(barrier, warps, true)
#define arrive_at(barrier, warps) emu_meet_warps(barrier, warps, false)

/* No kernel starts early, but a thread cannot reach device memory until it has asked to wait. */
#define await_previous_kernel emu_await_previous_kernel
#define launch_dependents() ((void)0)

/* ---- Asynchronous copies. ---- */

#define async_load emu_async_load
#define async_loads_done emu_async_loads_done
#define barrier_init emu_barrier_init
#define barrier_expect emu_barrier_expect
#define barrier_wait emu_barrier_wait
#define bulk_load(shared, global, bytes, barrier, passing)                                         \
    ((void)(passing), emu_bulk_load(shared, global, bytes, barrier))
#define bulk_store(global, shared, bytes, passing)                                                 \
    ((void)(passing), emu_bulk_store(global, shared, bytes))
#define bulk_stores_read emu_bulk_stores_read
#define bulk_stores_written emu_bulk_stores_written

#endif

/* The library's own kernels, compiled for the host. one_island.cpp adds the other variant of
 * dispatch and combine. */
#include "kernels.h"

#include "backend/cuda/ep/kernels.cu"       /* NOLINT(bugprone-suspicious-include) */
#include "backend/cuda/nn/kernels.cu"       /* NOLINT(bugprone-suspicious-include) */
#include "backend/cuda/transfer/kernels.cu" /* NOLINT(bugprone-suspicious-include) */
#include "compat/kernels.cu"                /* NOLINT(bugprone-suspicious-include) */

KERNEL cli_hold(uint64_t nanoseconds)
{
    await_previous_kernel();
    for (uint64_t start = clock_ns(); clock_ns() - start < nanoseconds;)
        pause_ns(POLL_PAUSE_NS);
}

#define NET(name) EMU_KERNEL(name##_net, ty_task),
#define TYPED(name, type) EMU_KERNEL(name, type),
#define TRANSFER(name, step) EMU_KERNEL(name, ty_transfer_args),

/* The benchmark's other kernel only flushes a cache, which the emulator does not have. */
static const emu_kernel kernels[] = {{"cli_read_through", nullptr, 0},
                                     EMU_KERNEL(cli_hold, uint64_t),
                                     EMU_KERNEL(tokenyard_histogram, ty_routing_histogram),
                                     EMU_KERNEL(tokenyard_pack_routing, ty_routing_map),
                                     EMU_KERNEL(tokenyard_unpack_routing, ty_routing_map),
                                     EMU_KERNEL(tokenyard_blame, ty_blame),
                                     TY_KERNELS(NET) TY_NN_KERNELS(TYPED)
                                         TY_TRANSFER_KERNELS(TRANSFER){}};

const emu_kernel *const emu_kernel_tables[] = {kernels, emu_one_island_kernels, nullptr};

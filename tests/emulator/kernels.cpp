/* The library's own kernels, compiled for the host. */
#include "ptx.h"

#include "backend/cuda/ep/histogram.cu"     /* NOLINT(bugprone-suspicious-include) */
#include "backend/cuda/ep/kernels.cu"       /* NOLINT(bugprone-suspicious-include) */
#include "backend/cuda/nn/kernels.cu"       /* NOLINT(bugprone-suspicious-include) */
#include "backend/cuda/transfer/kernels.cu" /* NOLINT(bugprone-suspicious-include) */

#define EMU_KERNEL(name, type) {#name, call<type, name>, sizeof(type)},

template <typename Argument, void (*kernel)(Argument)> static void call(const void *argument)
{
    static_assert(sizeof(Argument) <= EMU_ARGUMENT_BYTES && alignof(Argument) <= 16);
    kernel(*static_cast<const Argument *>(argument));
}

KERNEL cli_hold(uint64_t nanoseconds)
{
    await_previous_kernel();
    for (uint64_t start = clock_ns(); clock_ns() - start < nanoseconds;)
        pause_ns(POLL_PAUSE_NS);
}

/* The benchmark's other kernel only flushes a cache, which the emulator does not have. */
const emu_kernel emu_kernels[] = {{"cli_read_through", nullptr, 0},
                                  EMU_KERNEL(cli_hold, uint64_t) TY_NN_KERNELS(EMU_KERNEL)
                                      EMU_KERNEL(tokenyard_histogram, ty_routing_histogram)
                                          TY_KERNELS(EMU_KERNEL) TY_TRANSFER_KERNELS(EMU_KERNEL){}};

/* One kernel for each step of a transfer. */
#include "backend/cuda/device/entry.cuh"
#include "backend/cuda/transfer/steps.cuh"

#define TRANSFER_KERNEL(kernel, step)                                                              \
    KERNEL kernel(ARGUMENT ty_transfer_args argument)                                              \
    {                                                                                              \
        step(enter_kernel(&argument.launch, &argument.job.round, &argument.job.transfer));         \
    }

TY_TRANSFER_KERNELS(TRANSFER_KERNEL)

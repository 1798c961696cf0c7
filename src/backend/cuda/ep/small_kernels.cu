/* The kernels for small batches, which exist only within one island. */
#include "backend/cuda/device/entry.cuh"
#include "backend/cuda/ep/small_combine.cuh"
#include "backend/cuda/ep/small_dispatch.cuh"

DEVICE block_task enter_small_kernel(const ty_task *argument)
{
    block_task task = enter_kernel(&argument->launch, &argument->round, NULL);
    task.block = (ty_block *)held_shared_memory();
    return task;
}

KERNEL tokenyard_small_dispatch(ARGUMENT ty_task argument)
{
    block_task task = enter_small_kernel(&argument);
    task.is_basic = true;
    small_dispatch(task);
}

KERNEL tokenyard_small_dispatch_extended(ARGUMENT ty_task argument)
{
    small_dispatch(enter_small_kernel(&argument));
}

KERNEL tokenyard_small_combine(ARGUMENT ty_task argument)
{
    small_combine(enter_small_kernel(&argument));
}

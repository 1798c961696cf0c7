/* One kernel for each step of a dispatch or combine. Small batches have small_kernels.cu. */
#include "backend/cuda/device/entry.cuh"
#include "backend/cuda/ep/acquire.cuh"
#include "backend/cuda/ep/combine.cuh"
#include "backend/cuda/ep/dispatch.cuh"

/* This file is compiled twice. The kernels that include the network get a suffix. */
#if TY_ONE_ISLAND
#define VARIANT(kernel) kernel
#else
#define VARIANT(kernel) kernel##_net
#endif

#define STEP_KERNEL(kernel, step, sends)                                                           \
    KERNEL VARIANT(kernel)(ARGUMENT ty_task argument)                                              \
    {                                                                                              \
        block_task task = enter_kernel(&argument.launch, &argument.round, NULL);                   \
        mover m = start_mover(task);                                                               \
        step(task, &m);                                                                            \
        if ((sends) && ends_as_gate(task))                                                         \
            end_as_gate(task);                                                                     \
    }

STEP_KERNEL(tokenyard_dispatch_send, dispatch_send, true)
STEP_KERNEL(tokenyard_dispatch_counts, dispatch_counts, false)
STEP_KERNEL(tokenyard_dispatch, dispatch_receive_basic, false)
STEP_KERNEL(tokenyard_combine_send, combine_send, true)
STEP_KERNEL(tokenyard_combine, combine_receive, false)
STEP_KERNEL(tokenyard_dispatch_extended, dispatch_receive, false)
STEP_KERNEL(tokenyard_combine_send_extended, combine_send_extended, true)
STEP_KERNEL(tokenyard_combine_cast, combine_receive_cast, false)

KERNEL VARIANT(tokenyard_transpose_scales)(ARGUMENT ty_task argument)
{
    transpose_scales(enter_kernel(&argument.launch, &argument.round, NULL));
}

/* Takes the argument of the kernel that follows it, and no shared memory. */
KERNEL VARIANT(tokenyard_gate)(ARGUMENT ty_task argument)
{
    block_task task = enter_kernel(&argument.launch, &argument.round, NULL);
    await_previous_kernel();
    hold_gate(task, task.launch->follows_gate ? TY_WAIT_DONE : TY_WAIT_HEADER);
}

KERNEL VARIANT(tokenyard_acquire)(ARGUMENT ty_task argument)
{
    acquire_buffer(enter_kernel(&argument.launch, &argument.round, NULL), argument.acquire.buffer);
}

/* Tells the peers that no more signals will come from this rank. */
KERNEL VARIANT(tokenyard_notify_close)(ARGUMENT ty_task argument)
{
    await_previous_kernel();
    if (threadIdx.x == 0 && !argument.ctx.state->failed)
        leave_notices(&argument.ctx, ty_notice_closed(argument.ctx.rank));
}

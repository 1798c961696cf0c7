/* The kernels of the deep_ep package. They run without a group, and wait for no other rank. */
#include "compat/blame.h"
#include "compat/histogram.cuh"
#include "compat/routing_map.cuh"

KERNEL tokenyard_histogram(ARGUMENT ty_routing_histogram histogram)
{
    count_batch(&histogram);
}

KERNEL tokenyard_pack_routing(ARGUMENT ty_routing_map r)
{
    await_previous_kernel();
    pack_routing(&r);
}

KERNEL tokenyard_unpack_routing(ARGUMENT ty_routing_map r)
{
    await_previous_kernel();
    unpack_routing(&r);
}

KERNEL tokenyard_blame(ARGUMENT ty_blame blame)
{
    await_previous_kernel();
    ty_blame_ranks(&blame, (int32_t)threadIdx.x, (int32_t)blockDim.x);
}

/* The warp is the kernels' unit of work. This says how warps share work out among themselves. */
#ifndef TY_BACKEND_CUDA_DEVICE_WARP_CUH
#define TY_BACKEND_CUDA_DEVICE_WARP_CUH

#include "backend/cuda/device/ptx.cuh"
#include "protocol/base.h"

#define WARP 32
#define ALL 0xFFFFFFFFU

/* Keeps the code of large calls out of a small call's way. */
#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* A thread's index in its warp. A plain "lane" is always one of the window's. */
DEVICE int32_t warp_lane(void)
{
    return (int32_t)(threadIdx.x % WARP);
}

DEVICE int32_t warp(void)
{
    return (int32_t)(threadIdx.x / WARP);
}

/* A value that all threads share. The compiler then knows that branches on it keep the warp
 * together, and can hold what follows from it in one register for all. */
DEVICE int32_t warp_uniform(int32_t value)
{
    return __shfl_sync(ALL, value, 0);
}

DEVICE int32_t warps(void)
{
    return (int32_t)(blockDim.x / WARP);
}

DEVICE uint32_t bits_below(int32_t bit)
{
    return (1U << bit) - 1;
}

DEVICE int32_t lowest_bit(uint32_t bits)
{
    return __ffs((int)bits) - 1;
}

DEVICE int32_t highest_bit(uint32_t bits)
{
    return 31 - __clz((int)bits);
}

DEVICE uint8_t *pointer_of(int32_t holder, const uint8_t *pointer)
{
    return (uint8_t *)__shfl_sync(ALL, (unsigned long long)pointer, holder);
}

/* The threads that hold the same value, which is below `bound`. For many different values this is
 * much quicker than the match instruction. */
DEVICE uint32_t threads_matching(uint32_t value, uint32_t bound)
{
    uint32_t same = ALL;
#pragma unroll 1
    for (uint32_t bit = 1; bit < bound; bit *= 2) {
        uint32_t set = __ballot_sync(ALL, value & bit);
        same &= value & bit ? set : ~set;
    }
    return same;
}

/* The sum over this thread and those below it. */
template <typename number> DEVICE number running_sum(number value)
{
    for (int32_t step = 1; step < WARP; step *= 2) {
        number below = __shfl_up_sync(ALL, value, step);
        if (warp_lane() >= step)
            value += below;
    }
    return value;
}

/* The first index in [low, high) of an ascending array whose value is at least `value`, or `high`.
 * Each iteration divides the range by 32. */
DEVICE int32_t lower_bound(const int32_t *array, int32_t low, int32_t high, int32_t value)
{
    while (low < high) {
        int32_t stride = (int32_t)ty_div_up((uint32_t)(high - low), WARP);
        int64_t probe = (int64_t)low + (int64_t)(warp_lane() + 1) * stride - 1;
        low += stride * __popc(__ballot_sync(ALL, probe < high && array[probe] < value));
        high = low + min(high - low, stride - 1);
    }
    return low;
}

/* Warps that stripe some work among themselves. */
typedef struct warp_set {
    int32_t member, size;
} warp_set;

/* One of the subsets into which a warp set splits to work on several things at once. */
typedef struct warp_subset {
    int32_t index, subsets;
    warp_set workers;
} warp_subset;

DEVICE warp_subset warp_subset_of(warp_set whole, int32_t wanted)
{
    int32_t subsets = max(1, min(wanted, whole.size)), member = ty_div_small(whole.member, subsets);
    int32_t index = whole.member - member * subsets;
    warp_subset result = {
        index, subsets, {member, ty_div_small(whole.size - index + subsets - 1, subsets)}};
    return result;
}

/* Counts this warp as finished, and tells whether it is the last of its set. That one has acquired
 * the work of all the others, so its next release covers theirs too. */
DEVICE bool last_to_finish(warp_set workers, uint32_t *counter)
{
    bool last = workers.size == 1;
    __syncwarp();
    if (!last && warp_lane() == 0) {
        last = add_acq_rel_device(counter, 1) == (uint32_t)workers.size - 1;
        if (last)
            *counter = 0;
    }
    __syncwarp();
    return __any_sync(ALL, last);
}

/* Bytes [begin, end) of a row. */
typedef struct span {
    uint32_t begin, end;
} span;

/* One warp's part of its set's rows. With fewer rows than warps, each gets a slice of one. */
typedef struct share {
    int32_t first, stride; /* this warp's rows */
    span part;             /* and its bytes of each */
} share;

/* Slices are multiples of `grain`, a power of two. */
DEVICE share share_of(warp_set workers, int32_t rows, uint32_t row_bytes, uint32_t grain)
{
    int32_t grains = (int32_t)ty_div_up(row_bytes, grain);
    int32_t wanted = max(1, ty_div_small(workers.size, max(1, rows)));
    int32_t each = ty_div_small(grains + wanted - 1, wanted);
    /* Slice by slice, so that the first slices, which also carry a row's scales and metadata, go to
     * all SMs. */
    int32_t slice = wanted > 1 ? ty_div_small(workers.member, max(1, rows)) : 0;
    uint32_t begin = (uint32_t)(slice * each) * grain;
    share result = {begin < row_bytes ? workers.member - slice * rows : rows,
                    workers.size,
                    {begin, min(begin + (uint32_t)each * grain, row_bytes)}};
    return result;
}

#endif

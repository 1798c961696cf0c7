/* The headers in this folder are the protocol. They are plain C, compiled for the host and for the
 * GPU alike, and hold no loads or stores that need ordering: those belong to the back ends. */
#ifndef TY_PROTOCOL_BASE_H
#define TY_PROTOCOL_BASE_H

#include <assert.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

#include "tokenyard.h"

/* Changes with anything that one rank writes and another reads. */
#define TY_WIRE_VERSION 4

/* Kernels are compiled twice, so that one island pays nothing for the network. */
#ifndef TY_ONE_ISLAND
#define TY_ONE_ISLAND 0
#endif

#ifdef __CUDACC__
#define TY_INLINE static __host__ __device__ __forceinline__
#else
#define TY_INLINE static inline
#endif

#define TY_LINE 128 /* a cache line, on the device that has the longest */

#define TY_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TY_MAX(a, b) ((a) > (b) ? (a) : (b))

TY_INLINE uint32_t ty_div_up(uint32_t value, uint32_t divisor)
{
    return (value + divisor - 1) / divisor;
}

/* For values below 2^20, where a GPU's reciprocal is exact enough and five times as quick. */
TY_INLINE int32_t ty_div_small(int32_t value, int32_t divisor)
{
#ifdef __CUDA_ARCH__
    return (int32_t)__fdividef((float)value + 0.5F, (float)divisor);
#else
    return value / divisor;
#endif
}

/* `power` is a power of two. */
TY_INLINE uint64_t ty_align(uint64_t value, uint64_t power)
{
    return (value + power - 1) & ~(power - 1);
}

/* In an array of TY_IDS_* `type`. */
TY_INLINE int64_t ty_load_id(const void *ids, int32_t type, int64_t index)
{
    return type == TY_IDS_INT64 ? ((const int64_t *)ids)[index] : ((const int32_t *)ids)[index];
}

TY_INLINE uint32_t ty_id_bytes(int32_t type)
{
    return type == TY_IDS_INT64 ? 8 : 4;
}

TY_INLINE uint32_t ty_dtype_bytes(int32_t dtype)
{
    return dtype == TY_FP32 ? 4 : dtype == TY_BYTES ? 1 : 2;
}

#endif

/* The kernels that tokenyard.nn runs between its grouped GEMMs. They need no group, wait for
 * nobody, and are no part of the public interface. All addresses are the GPU's.
 *
 * `offsets` is [experts + 1], from a dispatch. Rows from its last entry on hold no token. */
#ifndef TY_BACKEND_CUDA_NN_H
#define TY_BACKEND_CUDA_NN_H

#include "protocol/base.h"

/* inner = silu(gate) * up * weights, or with `grad_weights` its gradients. Arithmetic is in FP32.
 * Rows that hold no token are not read, and yield zeros. */
typedef struct ty_swiglu {
    int32_t dtype, experts;
    int64_t rows, width;
    const int32_t *offsets;
    const uint8_t *gate_up; /* [rows][2][width] */
    const float *weights;   /* [rows] */

    uint8_t *inner; /* [rows][width] */

    const uint8_t *grad_inner;
    uint8_t *grad_gate_up;
    float *grad_weights;
} ty_swiglu;

/* Zeros in those slices of an array that a grouped GEMM does not write. */
typedef struct ty_clear {
    int32_t per_expert; /* a slice for each expert, cleared if it is idle; otherwise for each row */
    int32_t experts;
    const int32_t *offsets;
    uint8_t *slices; /* aligned to 16, as is their size */
    int64_t count, slice_bytes;
} ty_clear;

#define TY_NN_KERNELS(X)                                                                           \
    X(tokenyard_swiglu, ty_swiglu)                                                                 \
    X(tokenyard_swiglu_backward, ty_swiglu)                                                        \
    X(tokenyard_clear, ty_clear)

/* What a thread moves at once: 16 bytes if everything is aligned to that, or else an element. */
TY_INLINE int32_t ty_swiglu_unit(const ty_swiglu *s)
{
    uint64_t element = ty_dtype_bytes(s->dtype);
    uint64_t all = (uint64_t)s->width * element | (uintptr_t)s->gate_up | (uintptr_t)s->inner |
                   (uintptr_t)s->grad_inner | (uintptr_t)s->grad_gate_up;
    return all % 16 ? (int32_t)element : 16;
}

/* Each queues one kernel in `stream`, on GPU `index`. */
ty_status ty_gpu_swiglu(int32_t index, const ty_swiglu *swiglu, void *stream);
ty_status ty_gpu_clear(int32_t index, const ty_clear *clear, void *stream);

#endif

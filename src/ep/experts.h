/* A rank's experts, as two grouped GEMMs. */
#ifndef TY_EP_EXPERTS_H
#define TY_EP_EXPERTS_H

#include "backend/cuda/gemm.h"
#include "group/group.h"

/* TY_OK if this group's device has the kernels, which are then loaded. */
ty_status ty_experts_load(ty_group *group);

/* Copies the caller's struct, fills in its defaults, and checks all but its arrays. */
ty_status ty_experts_read(ty_group *group, const ty_experts *given, ty_experts *experts);
ty_status ty_experts_check_arrays(const ty_experts *experts);

/* Rows that are grouped by expert, in BF16 or FP8 as the weights are. Aligned to 16. */
typedef struct ty_expert_rows {
    const int32_t *offsets;
    int32_t capacity, inner_capacity; /* they differ only for the fused kernel's rings */
    const void *rows;
    const float *scales;  /* [capacity][hidden / 128] */
    const float *weights; /* [capacity], optional: they multiply the activations */
    void *inner;          /* room for those, and for their scales */
    float *inner_scales;
    void *out; /* BF16 [capacity][hidden]. It may be `rows` */
    /* As in ty_training. In a backward pass, `rows` are the gradients of the tokens' sums, `inner`
     * gets those of the preactivations, and `out` those of the rows. */
    void *preactivations, *activations;
    float *dots;
} ty_expert_rows;

void ty_experts_as_gemms(const ty_experts *experts, const ty_expert_rows *rows, ty_gemm gemms[2]);

/* Queues both GEMMs. Rows that hold no token are left alone. */
ty_status ty_experts_run(ty_group *group, const ty_experts *experts, const ty_expert_rows *rows,
                         void *stream);

#endif

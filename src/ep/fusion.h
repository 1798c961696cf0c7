/* The fused kernel, between a dispatch and a combine that only signal: see layer.c. */
#ifndef TY_EP_FUSION_H
#define TY_EP_FUSION_H

#include "ep/experts.h"

/* What the dispatch has left for it. */
typedef struct ty_fused_rows {
    int32_t capacity, top_k; /* of the dispatch */
    const ty_origin *origins;
    void *memory; /* of ty_fusion_memory_size, aligned to TY_LINE */
} ty_fused_rows;

uint64_t ty_fusion_memory_size(int64_t capacity, int32_t experts);

/* A token on the wire. */
ty_row_format ty_fusion_token(const ty_experts *experts);

ty_fused_order ty_fusion_order(const ty_group *group, const ty_gemm gemms[2], int64_t capacity);

/* As ty_experts_run, but it fetches `rows` itself, and has no `out`. In training the arrays hold
 * all rows. Otherwise they are the rings of ty_fusion_order, and the first is laid out as an
 * outbox. */
ty_status ty_fusion_run(ty_group *group, const ty_experts *experts, const ty_expert_rows *rows,
                        const ty_fused_rows *fused, void *stream);

#endif

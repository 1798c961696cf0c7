/* The experts' kernels, for Hopper. One is a grouped GEMM: each expert's rows times its matrix,
 * then a bias, an activation and a cast. The other fuses two of those with the moving of their
 * rows. Neither waits for another rank. All addresses are the GPU's. */
#ifndef TY_BACKEND_CUDA_GEMM_H
#define TY_BACKEND_CUDA_GEMM_H

#include "protocol/format.h"
#include "protocol/fused.h"
#include "protocol/state.h"

#define TY_GEMM_THREADS 384
#define TY_GEMM_SHARED_BYTES (227 * 1024)

/* What one copy by TMA takes: 128 bytes from each of so many rows. */
#define TY_BOX_BYTES 128
#define TY_BOX_ROWS 64
#define TY_FEW_ROWS 16

/* A tile's weights are two halves, each with one FP8 scale at a time. */
#define TY_HALF (TY_TILE_WEIGHTS / 2)

#define TY_ACTIVATION_NONE (-1)

/* Each kernel is compiled for one kind. */
typedef enum ty_operands {
    TY_BF16_OPERANDS,
    TY_TRANSPOSED_OPERANDS,
    TY_FP8_OPERANDS,
    TY_OPERAND_KINDS
} ty_operands;

/* What the first GEMM of a training step has beside its rows, in BF16. With `dots` it is that of
 * the backward pass: its sums are the gradients of the activations, and its `out` gets those of the
 * `preactivations`. */
typedef struct ty_training {
    uint8_t *preactivations; /* the forward GEMM's outputs, in its matrix's order */
    int32_t gate;            /* of that GEMM */
    uint8_t *activations;    /* backward: computed again, and times the rows' weights */
    float *dots; /* backward: [rows][ty_gemm_halves], whose sum is the gradient of a row's weight */
} ty_training;

/* Rows and matrices are BF16, or E4M3 if they have scales. Both start at multiples of 16 bytes, as
 * does each of their rows and of the output's. In FP8, `depth` and `width` are multiples of 128. */
typedef struct ty_gemm {
    int32_t experts, capacity; /* the rows that the arrays hold */
    int32_t depth, width;      /* of a row going in, and coming out */
    int32_t transposed;        /* BF16 only: a matrix is [depth][outputs], not [outputs][depth] */
    int32_t gate, activation;  /* TY_GATE_*, and TY_ACTIVATION_* */
    float alpha, limit;
    const int32_t *offsets; /* [experts + 1]. Rows from the last on are left alone */

    const uint8_t *rows;
    int64_t row_pitch;       /* in bytes */
    const float *row_scales; /* one for 128 channels */
    int64_t scale_row_stride, scale_column_stride;

    const uint8_t *weights;
    const float *weight_scales; /* [experts][outputs / 128][depth / 128] */
    const uint16_t *bias;       /* BF16 [experts][outputs], optional */
    const float *row_weights;   /* optional: they multiply the activation */

    uint8_t *out;
    float *out_scales; /* column-major. With FP8 operands, an activation is cast to FP8 too */
    int64_t out_scale_stride;
    ty_training training;
} ty_gemm;

/* Those that have been drawn. */
typedef struct ty_tickets {
    alignas(TY_LINE) uint32_t tiles;
    alignas(TY_LINE) uint32_t rows;
} ty_tickets;

/* The GEMMs' rows are rings, in which each strip has a slot of TY_TILE_ROWS. The second has no
 * `out`. Offsets count from the start of a window. */
typedef struct ty_fusion {
    ty_fused_order order;
    ty_tickets *tickets;
    ty_strip_counters *counters; /* for each of `most_strips` */
    const ty_origin *origins;    /* for each row */
    uint8_t **returns;           /* and room for the address of its return slot */
    uint8_t *const *windows;
    uint64_t outbox, return_slots;
    uint32_t outbox_pitch, return_pitch;
    int32_t row_vectors; /* of 16 bytes, with the scales */
    int32_t most_strips, rank, top_k;
} ty_fusion;

/* A CUtensorMap. */
typedef struct ty_tensor_map {
    alignas(64) uint64_t opaque[16];
} ty_tensor_map;

typedef struct ty_mapped_gemm {
    ty_tensor_map rows, few_rows, weights;
    ty_gemm gemm;
} ty_mapped_gemm;

/* The kernels' argument. */
typedef struct ty_gemm_launch {
    ty_mapped_gemm gemms[2]; /* the second, and `fusion`, only if it is fused */
    ty_fusion fusion;
    ty_state *state;
    ty_report *report;
    bool has_gpu; /* no other rank runs beside this one */
} ty_gemm_launch;

/* Of a matrix. */
TY_INLINE int32_t ty_gemm_outputs(const ty_gemm *g)
{
    return g->gate == TY_GATE_NONE ? g->width : 2 * g->width;
}

/* Of tiles. */
TY_INLINE int32_t ty_gemm_columns(const ty_gemm *g)
{
    return (int32_t)ty_div_up((uint32_t)ty_gemm_outputs(g), TY_TILE_WEIGHTS);
}

/* Of tiles, across its width. */
TY_INLINE int32_t ty_gemm_halves(const ty_gemm *g)
{
    return (int32_t)ty_div_up((uint32_t)g->width, TY_HALF);
}

TY_INLINE int32_t ty_gemm_row_bytes(const ty_gemm *g)
{
    return g->weight_scales ? g->depth : 2 * g->depth;
}

/* The matrix's first output in a half of a tile. A gate shares its tile with its up projection. */
TY_INLINE int32_t ty_gemm_first_output(const ty_gemm *g, int32_t column, int32_t half)
{
    return g->gate == TY_GATE_FIRST_HALF ? column * TY_HALF + half * g->width
                                         : column * TY_TILE_WEIGHTS + half * TY_HALF;
}

/* For one GEMM, then fused. Each three are in the order of ty_operands. The last comes before a
 * fused one. */
#define TY_GEMM_KERNELS(X)                                                                         \
    X(tokenyard_gemm_bf16)                                                                         \
    X(tokenyard_gemm_transposed)                                                                   \
    X(tokenyard_gemm_fp8)                                                                          \
    X(tokenyard_layer_bf16)                                                                        \
    X(tokenyard_layer_transposed)                                                                  \
    X(tokenyard_layer_fp8)                                                                         \
    X(tokenyard_layer_start)

enum { TY_START_KERNEL = 2 * TY_OPERAND_KINDS, TY_GEMM_KERNEL_COUNT };

struct ty_device;
struct ty_rank_context;

/* Loads the kernels on first use, or fails with TY_UNAVAILABLE and the reason. */
ty_status ty_gpu_load_gemms(struct ty_device *device);

/* Queues one GEMM in `stream`, or with a `fusion` two, on the rank's share of the SMs.
 */
ty_status ty_gpu_run_gemms(const struct ty_device *device, const struct ty_rank_context *ctx,
                           const ty_gemm *gemms, const ty_fusion *fusion, void *stream);

#endif

/* How scales reach a dispatch's output.
 *
 * In column-major order each scale of a row lies in a line of its own, and a chunked call's
 * half-written lines would push its rings out of L2. So a chunked call fills each tile of 32 rows
 * in row-major order, and a kernel of its own transposes the tiles in place. Blocked scales
 * are as far apart, and get to their places in the same way, a block of rows at a time. */
#ifndef TY_BACKEND_CUDA_EP_SCALES_CUH
#define TY_BACKEND_CUDA_EP_SCALES_CUH

#include "backend/cuda/device/block.cuh"

/* A row's scales in the output. */
typedef struct scale_dest {
    uint8_t *at;
    int32_t lead; /* the scales before them in their tile, or -1 if they go to their final places */
} scale_dest;

DEVICE bool has_blocked_scales(block_task task)
{
    return !task.is_basic && task.dispatch->out.blocked_scales;
}

/* The rows after the last whole tile are not tiled. */
DEVICE int32_t tiles_filled(block_task task)
{
    return task.launch->tiles_scales ? (int32_t)(task.block->rows / WARP) : 0;
}

/* By one thread of a receive half: what the next kernel has to rearrange. */
DEVICE void note_scale_tiles(block_task task)
{
    int64_t blocks = (task.block->rows + TY_SCALE_BLOCK_ROWS - 1) / TY_SCALE_BLOCK_ROWS;
    int64_t tiles = task.launch->blocks_scales ? blocks : tiles_filled(task);
    task.launch->scratch->scale_tiles = round_ok(task) ? tiles : 0;
}

DEVICE scale_dest scale_dest_of(block_task task, int32_t expert, int32_t row)
{
    const ty_dispatch_job *job = task.dispatch;
    bool tiled = (uint32_t)row / WARP < (uint32_t)tiles_filled(task);
    int32_t within = tiled ? row & (WARP - 1) : 0;
    scale_dest s = {ty_output_scales(job, expert, row - within, has_blocked_scales(task)),
                    tiled ? within * job->round.row.num_scales : -1};
    return s;
}

DEVICE scale_dest scale_dest_from(int32_t holder, scale_dest s)
{
    scale_dest its = {pointer_of(holder, s.at), __shfl_sync(ALL, s.lead, holder)};
    return its;
}

/* Where a row's i-th scale goes, counting scales from the destination's `at`. */
DEVICE int64_t place_on(const ty_dispatch_job *job, scale_dest s, int32_t i)
{
    uint32_t place = (uint32_t)(s.lead + i);
    return s.lead < 0 ? i * job->out.scales.column_stride
                      : place / WARP * job->out.scales.column_stride + place % WARP;
}

DEVICE uint32_t load_scale(const ty_dispatch_job *job, const uint8_t *scales, int64_t index)
{
    return job->round.row.scale_bytes == 4 ? ((const uint32_t *)scales)[index] : scales[index];
}

DEVICE void store_scale(const ty_dispatch_job *job, uint8_t *scales, int64_t index, uint32_t scale)
{
    if (job->round.row.scale_bytes == 4)
        ((uint32_t *)scales)[index] = scale;
    else
        scales[index] = (uint8_t)scale;
}

/* By one warp. Its stage has an odd number of words for each row, to avoid bank conflicts. */
DEVICE void transpose_tile(const ty_dispatch_job *job, uint32_t *tile, uint32_t *stage)
{
    enum { DEPTH = 32 };
    int32_t scales = job->round.row.num_scales, pitch = scales | 1;
    int64_t stride = job->out.scales.column_stride;
    for (int32_t first = 0; first < scales; first += DEPTH) {
        uint32_t held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            held[i] = tile[min(first + i, scales - 1) * stride + warp_lane()];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int32_t place = min(first + i, scales - 1) * WARP + warp_lane();
            stage[place + ty_div_small(place, scales) * (pitch - scales)] = held[i];
        }
    }
    __syncwarp();
    for (int32_t column = 0; column < scales; column++)
        tile[column * stride + warp_lane()] = stage[warp_lane() * pitch + column];
    __syncwarp();
}

/* By the whole block: from row-major order to that of ty_output_scales, in which a vector has one
 * scale of each of four rows. */
DEVICE void block_scales(int32_t scales, uint4 *block, uint32_t *stage)
{
    enum { DEPTH = 8 };
    int32_t pitch = scales | 1, vectors = scales * WARP, threads = (int32_t)blockDim.x;
    for (int32_t first = (int32_t)threadIdx.x; first < vectors; first += DEPTH * threads) {
        uint4 held[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            held[i] = block[min(first + i * threads, vectors - 1)];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            uint32_t words[4] = {held[i].x, held[i].y, held[i].z, held[i].w};
#pragma unroll
            for (int w = 0; w < 4; w++) {
                int32_t place = 4 * (first + i * threads) + w;
                if (place < 4 * vectors)
                    stage[place + ty_div_small(place, scales) * (pitch - scales)] = words[w];
            }
        }
    }
    __syncthreads();
    for (int32_t column = warp(); column < scales; column += warps()) {
        const uint32_t *at = stage + warp_lane() * pitch + column;
        block[column * WARP + warp_lane()] =
            make_uint4(at[0], at[WARP * pitch], at[2 * WARP * pitch], at[3 * WARP * pitch]);
    }
    __syncthreads();
}

#endif

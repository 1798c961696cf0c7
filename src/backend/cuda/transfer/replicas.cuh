/* An owner's part in prefetching weights and in reducing gradients. */
#ifndef TY_BACKEND_CUDA_TRANSFER_REPLICAS_CUH
#define TY_BACKEND_CUDA_TRANSFER_REPLICAS_CUH

#include "backend/cuda/transfer/common.cuh"
#include "backend/cuda/transfer/tiles.cuh"

DEVICE int32_t all_spares(block_task task)
{
    return task.transfer->replicas.spares * all_ranks(task);
}

DEVICE int32_t original_in(block_task task, int32_t spare)
{
    return ty_original_in(task.transfer, task.ctx, spare);
}

/* By one warp, before the headers are written. */
DEVICE void check_map(block_task task)
{
    uint32_t checksum = 0;
    int32_t first_bad = INT32_MAX;
    for (int32_t spare = warp_lane(); spare < all_spares(task); spare += WARP) {
        checksum += ty_spare_checksum(spare, task.transfer->replicas.map[spare]);
        if (ty_check_spare(task.transfer, task.ctx, spare).code != TY_FAULT_NONE)
            first_bad = min(first_bad, spare);
    }
    checksum = __reduce_add_sync(ALL, checksum);
    first_bad = __reduce_min_sync(ALL, first_bad);
    if (warp_lane() == 0) {
        task.block->plan_name = checksum; /* which goes into TY_PARAM_MAP */
        if (first_bad != INT32_MAX)
            task.block->fault = ty_check_spare(task.transfer, task.ctx, first_bad);
    }
    __syncwarp();
}

/* The first spare from `from` on that holds the original `index`, or with -1, any of this rank's.
 * All of them together if there is none. */
DEVICE int32_t find_spare(block_task task, int32_t from, int32_t index)
{
    for (; from < all_spares(task); from += WARP) {
        int32_t held = original_in(task, from + warp_lane());
        uint32_t found = __ballot_sync(ALL, held >= 0 && (index < 0 || held == index));
        if (found)
            return from + lowest_bit(found);
    }
    return all_spares(task);
}

DEVICE uint64_t pieces_in(block_task task, int32_t tensor)
{
    return (task.transfer->replicas.replicas[tensor].bytes + task.launch->grain - 1) /
           task.launch->grain;
}

/* Takes the spares in [from, to). */
DEVICE void push_weights(block_task task, mover *m, round_robin *r, int32_t from, int32_t to)
{
    const ty_replicas_job *job = &task.transfer->replicas;
    for (int32_t spare = from; (spare = find_spare(task, spare, -1)) < to; spare++) {
        for (int32_t tensor = 0; tensor < job->count; tensor++) {
            const uint8_t *original = ty_original_at(job, tensor, original_in(task, spare));
            uint8_t *replica = ty_replica_at(task.transfer, tensor, spare);
            for (uint64_t piece, pieces = pieces_in(task, tensor); take_piece(r, pieces, &piece);)
                copy_bytes(m, replica + piece * task.launch->grain,
                           original + piece * task.launch->grain,
                           ty_piece_bytes(job->replicas[tensor].bytes, task.launch->grain, piece));
        }
    }
}

/* A piece of an original, then of the spares from its first replica on. */
typedef struct replica_terms {
    block_task task;
    const uint8_t *early; /* this thread's among the first 32, from the tensor's start */
    uint64_t at;
    int32_t tensor, index, first;
    int32_t count;
    uint32_t misaligned;
} replica_terms;

DEVICE const uint8_t *find_term(const replica_terms *terms, int32_t term)
{
    block_task task = terms->task;
    int32_t spare = terms->first + term - 1;
    if (term == 0)
        return ty_original_at(&task.transfer->replicas, terms->tensor, terms->index);
    return original_in(task, spare) == terms->index
               ? ty_replica_at(task.transfer, terms->tensor, spare)
               : NULL;
}

DEVICE const uint8_t *term_at(const replica_terms *terms, int32_t term)
{
    const uint8_t *start = term < WARP ? terms->early : find_term(terms, term);
    return start ? start + terms->at : NULL;
}

DEVICE void add_replicas(block_task task, round_robin *r, replica_terms terms)
{
    const ty_replicas_job *job = &task.transfer->replicas;
    for (terms.tensor = 0; terms.tensor < job->count; terms.tensor++) {
        ty_extent replicas = job->replicas[terms.tensor];
        uint8_t *original = ty_original_at(job, terms.tensor, terms.index);
        terms.early = find_term(&terms, warp_lane());
        terms.misaligned = (uint32_t)(replicas.offset | replicas.bytes);
        for (uint64_t piece, pieces = pieces_in(task, terms.tensor);
             take_piece(r, pieces, &piece);) {
            terms.at = piece * task.launch->grain;
            sum_terms(job->dtype, &terms, 1.0F, original + terms.at,
                      ty_piece_bytes(replicas.bytes, task.launch->grain, piece));
        }
    }
}

DEVICE void add_gradients(block_task task)
{
    round_robin r = round_robin_of(whole_grid(task));
    for (int32_t first = 0; (first = find_spare(task, first, -1)) < all_spares(task); first++) {
        int32_t index = original_in(task, first), last = first;
        if (find_spare(task, 0, index) != first)
            continue;
        for (int32_t next; (next = find_spare(task, last + 1, index)) < all_spares(task);)
            last = next;
        replica_terms terms = {task, NULL, 0, 0, index, first, last - first + 2, 0};
        add_replicas(task, &r, terms);
    }
}

#endif

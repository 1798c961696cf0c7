/* Gather: an expert's rank pulls each listed row once, straight to its places in the output. */
#ifndef TY_BACKEND_CUDA_EP_GATHER_CUH
#define TY_BACKEND_CUDA_EP_GATHER_CUH

#include "backend/cuda/device/row_flags.cuh"
#include "backend/cuda/ep/arrivals.cuh"
#include "backend/cuda/ep/schedule.cuh"

/* One listed token, as the thread of one of its top-k slots sees it. */
typedef struct arrival {
    bool exists;
    int32_t source, token, index;
    int32_t expert, row; /* -1 if the slot went to another rank; the row may be TY_ROW_DROPPED */
    float side;
    bool stores; /* this thread has a row of the output to fill */
} arrival;

/* What the source wrote, before anything is made of it. */
typedef struct received_entry {
    ty_entry entry;
    ty_entry_slot slot;
} received_entry;

DEVICE received_entry load_entry(block_task task, subwarp b, int32_t source, int32_t index,
                                 bool exists)
{
    received_entry l = {};
    if (exists) {
        uint8_t *lane = ty_lane_from(task.round, source);
        ty_entry *listed = ty_entry_at(map(task), lane, source, index);
        l.entry = *listed;
        l.slot = ty_entry_slots(listed)[min(b.slot, task.round->plan.top_k - 1)];
    }
    return l;
}

DEVICE arrival place_arrival(block_task task, subwarp b, int32_t source, received_entry l)
{
    arrival a = {l.entry.slots != 0,
                 source,
                 l.entry.token,
                 firsts(task)[source] + l.entry.position,
                 -1,
                 -1,
                 0.0F,
                 false};
    if (l.entry.slots >> b.slot & 1) {
        bool by_expert = task.round->plan.layout == TY_LAYOUT_EXPERT;
        a.expert = l.slot.expert;
        a.side = l.slot.side;
        a.row = by_expert ? offsets(task)[a.expert] + l.slot.ordinal +
                                bases(task)[source * map(task)->local_experts + a.expert]
                          : a.index;
        a.stores = by_expert || b.slot == highest_bit(l.entry.slots);
        if (drops(task) && a.row - offsets(task)[a.expert] >= counts(task)[a.expert]) {
            a.row = TY_ROW_DROPPED;
            a.stores = false;
        }
    }
    return a;
}

DEVICE void record_arrival(block_task task, subwarp b, const arrival *a)
{
    const ty_dispatch_job *job = task.dispatch;
    const ty_plan_view *plan = &job->round.plan;
    int64_t slot = (int64_t)a->index * plan->top_k + b.slot;
    if (!a->exists || b.slot >= plan->top_k)
        return;
    if (!job->round.reuses_plan) {
        plan->arrival_rows[slot] = a->row;
        if (b.slot == 0)
            plan->arrival_tokens[a->index] = a->token;
    }
    if (plan->layout == TY_LAYOUT_RANK || a->stores)
        ty_write_metadata(job, plan->layout == TY_LAYOUT_RANK ? slot : a->row, a->expert, a->side);
    if (job->out.origins && a->stores) {
        ty_origin origin = {a->source, a->token, b.slot};
        job->out.origins[a->row] = origin;
    }
}

/* A row's threads hold several of its scales each, which for FP8 is all of them in one trip. */
template <typename scale>
DEVICE void gather_scales(block_task task, subwarp b, const arrival *a, const scale *from)
{
    enum { DEPTH = 4 };
    const ty_dispatch_job *job = task.dispatch;
    uint32_t targets = ballot_in(b, a->stores) << holder_in(b);
    scale_dest mine = scale_dest_of(task, a->expert, a->row);
    int32_t all = job->round.row.num_scales / (sizeof(scale) == 16 ? 4 : 1);
    int32_t count = a->exists ? all : 0;
    for (int32_t base = 0; base < all; base += DEPTH * b.threads) {
        int32_t first = base + b.slot;
        scale held[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            if (first + i * b.threads < count)
                held[i] = from[first + i * b.threads];
        for (uint32_t left = targets; __any_sync(ALL, left); left &= left - 1) {
            scale_dest to = scale_dest_from(left ? lowest_bit(left) : 0, mine);
#pragma unroll
            for (int i = 0; i < DEPTH; i++)
                if (left && first + i * b.threads < count)
                    ((scale *)to.at)[place_on(job, to, first + i * b.threads)] = held[i];
        }
    }
}

/* The warp with a row's first slice also writes its scales and metadata, while the slice loads. */
DEVICE void gather_rows(block_task task, mover *m, subwarp b, int32_t source, received_entry l,
                        int32_t shift, span part)
{
    const ty_dispatch_job *job = task.dispatch;
    arrival a = place_arrival(task, b, source, l);
    if (!task.is_basic && job->round.only_signals) {
        if (part.begin == 0)
            record_arrival(task, b, &a);
        return;
    }
    const uint8_t *from = ty_token_address(task.round, peer_lanes(task), source, l.entry, shift);
    uint8_t *to = a.stores ? job->out.rows + (uint64_t)a.row * job->round.row.bytes : NULL;
    bool pulls = a.exists && b.slot == 0;
    reading r = start_copy(m, pulls ? from : NULL, to, part);
    if (part.begin == 0) {
        record_arrival(task, b, &a);
        if (ty_is_relayed(task.ctx, source) && !job->round.reuses_plan &&
            b.slot == highest_bit(l.entry.slots))
            job->round.plan.first_choices[a.index] = l.slot.first_choice;
        m->link_rows += (uint32_t)__popc(__ballot_sync(ALL, pulls && source != task.ctx->rank));
        if (!task.is_basic && task.launch->wide_scales)
            gather_scales(task, b, &a, (const uint4 *)(from + job->round.row.scales_offset));
        else if (job->round.row.scale_bytes == 4)
            gather_scales(task, b, &a, (const uint32_t *)(from + job->round.row.scales_offset));
        else
            gather_scales(task, b, &a, from + job->round.row.scales_offset);
    }
    finish_copy(m, &r, to, holder_in(b));
}

/* A warp's share of one source's entries. `next` is the entry that it has loaded ahead. */
typedef struct gathering {
    share mine;
    subwarp b;
    int32_t source, first, entries;

    received_entry next;
} gathering;

DEVICE received_entry load_own_entry(block_task task, const gathering *g, int32_t i)
{
    int32_t own = i + g->b.row * g->mine.stride;
    return load_entry(task, g->b, g->source, g->first + own, own < g->entries);
}

DEVICE gathering start_gathering(block_task task, warp_set workers, int32_t source, int32_t first,
                                 int32_t entries)
{
    gathering g = {share_of(workers, entries, task.round->row.bytes, VECTOR_BYTES),
                   subwarp_of(task, entries > workers.size),
                   source,
                   first,
                   entries,
                   {}};
    g.next = load_own_entry(task, &g, g.mine.first);
    return g;
}

/* Each entry is loaded while the rows of the one before it are on their way. */
DEVICE void finish_gathering(block_task task, mover *m, gathering g, int32_t shift)
{
    for (int32_t i = g.mine.first, stride = g.b.rows * g.mine.stride; i < g.entries; i += stride) {
        received_entry l = g.next;
        g.next = load_own_entry(task, &g, i + stride);
        gather_rows(task, m, g.b, g.source, l, shift, g.mine.part);
    }
}

/* Gathers from the sources that sent neither chunks nor row flags. Warps split up by source. */
DEVICE void gather_batches(block_task task, mover *m)
{
    int32_t ranks = map(task)->ranks;
    ty_chunk batch = ty_whole_batch(0, 0);
    warp_subset c = warp_subset_of(whole_grid(task), ranks);
    for (int32_t turn = c.index; turn < ranks; turn += c.subsets) {
        int32_t source = (task.ctx->rank + 1 + turn) % ranks;
        if (!(flags(task)[source] & (TY_HEADER_CHUNKED | TY_HEADER_ROW_FLAGS)))
            finish_gathering(task, m,
                             start_gathering(task, c.workers, source,
                                             ty_first_entry(task.ctx, source, &batch),
                                             arrivals(task)[source]),
                             0);
    }
}

/* Entry `index` of `source`. Entry 0 of every source is numbered first, then entry 1, and so on. */
typedef struct entry_id {
    int32_t source, index;
} entry_id;

DEVICE entry_id entry_id_of(block_task task, int32_t number)
{
    int32_t index = ty_div_small(number, map(task)->ranks);
    entry_id result = {number - index * map(task)->ranks, index};
    return result;
}

/* Gathers from the sources whose tokens have row flags. */
DEVICE void gather_flagged(block_task task, mover *m)
{
    warp_set workers = whole_grid(task);
    subwarp b = subwarp_of(task, false);
    span whole = {0, task.round->row.bytes};
    int32_t end = min(task.block->most_tokens, TY_SMALL_BATCH) * map(task)->ranks;
#pragma unroll 1
    for (int32_t number = workers.member; number < end; number += workers.size) {
        entry_id id = entry_id_of(task, number);
        if (!(flags(task)[id.source] & TY_HEADER_ROW_FLAGS) ||
            id.index >= arrivals(task)[id.source])
            continue;
        if (!__all_sync(ALL, await_row_flag(task, true, id.source, id.index)))
            return;
        fence_tma(task);
        gather_rows(task, m, b, id.source, load_entry(task, b, id.source, id.index, true), 0,
                    whole);
    }
}

/* A rank that writes no output still frees the chunk. */
DEVICE bool gather_chunk(block_task task, mover *m, warp_set workers, int32_t source, int32_t index,
                         bool writes_output)
{
    ty_ring ring = ring_of(task, TY_KIND_DISPATCH, source, token_counts(task)[source]);
    if (!(flags(task)[source] & TY_HEADER_CHUNKED) || index >= ring.chunks)
        return true;
    ty_chunk chunk = ty_chunk_of(&ring, task.block->round, index);
    if (!await_chunk(task, TY_WAIT_READY, only(source), &chunk))
        return false;
    int32_t entries =
        writes_output ? ty_ready_at(map(task), own_lane(task), source, chunk.slot)->entries : 0;
    finish_gathering(
        task, m,
        start_gathering(task, workers, source, ty_first_entry(task.ctx, source, &chunk), entries),
        chunk.shift);
    if (chunk.followed)
        signal_chunk(task, TY_WAIT_FREED, only(source), &chunk, workers,
                     peer_counter(task, source, &chunk));
    return true;
}

DEVICE bool gather_chunked(block_task task, mover *m, warp_set receivers, bool writes_output)
{
    uint32_t ranks = (uint32_t)map(task)->ranks, chunks = most_chunks(task, TY_KIND_DISPATCH);
    warp_subset c = warp_subset_of(receivers, task.launch->depth * (int32_t)ranks);
    m->evict_stores = true; /* the output is far larger than the cache */
    for (item i = first_item(task, c); i.chunk < chunks; i = next_item(task, c, i))
        if (!gather_chunk(task, m, c.workers, peer_of(task, i), (int32_t)i.chunk, writes_output))
            return false;
    return true;
}

#endif

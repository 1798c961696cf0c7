/* The rules of a round, stated once for the host and both back ends: what fits, what is chunked,
 * which input is bad, and whom a failed wait blames. None of these writes anything that is shared.
 */
#ifndef TY_PROTOCOL_RULES_H
#define TY_PROTOCOL_RULES_H

#include "protocol/job.h"

/* ---- What fits ---- */

/* The most tokens of a call whose rows must all be in the window at once. */
TY_INLINE int32_t ty_split_tokens(const ty_round *round)
{
    return TY_MIN(round->lane_tokens, round->ctx.map.split_tokens);
}

/* Lent rows can go in chunks, so any number fit. */
TY_INLINE bool ty_fits(const ty_round *round, int32_t tokens)
{
    return round->input_lent || tokens <= ty_split_tokens(round);
}

/* An expert's rows with their padding, which never reaches into the next expert's stride. */
TY_INLINE int64_t ty_padded_rows(const ty_plan_view *plan, int64_t count)
{
    int64_t padded;
    if (!(plan->alignment & (plan->alignment - 1))) /* a GPU divides slowly */
        padded = (int64_t)ty_align((uint64_t)count, (uint64_t)plan->alignment);
    else
        padded = (count + (plan->alignment - 1)) / plan->alignment * plan->alignment;
    return plan->expert_stride ? TY_MIN(padded, plan->expert_stride) : padded;
}

/* The output rows from the first of an expert with `count` tokens to the first of the next. */
TY_INLINE int64_t ty_expert_span(const ty_plan_view *plan, int64_t count)
{
    return plan->expert_stride ? plan->expert_stride : ty_padded_rows(plan, count);
}

TY_INLINE bool ty_outgrows_stride(const ty_plan_view *plan, int64_t count)
{
    return plan->expert_stride && count > plan->expert_stride;
}

/* For a plan that drops. Experts end on their alignment, so the rows left over stay unused. */
TY_INLINE int64_t ty_usable_rows(const ty_plan_view *plan, int64_t capacity)
{
    return plan->expert_stride ? capacity : ty_padded_rows(plan, capacity - plan->alignment + 1);
}

/* And how many it keeps of an expert's `count` rows, which would start at row `first`. */
TY_INLINE int64_t ty_kept_rows(const ty_plan_view *plan, int64_t first, int64_t count,
                               int64_t usable)
{
    return TY_MIN(count, plan->expert_stride ? plan->expert_stride : TY_MAX(usable - first, 0));
}

/* ---- What is chunked ---- */

TY_INLINE bool ty_is_chunked(const ty_round *round, int32_t tokens)
{
    const ty_chunking *chunking = &round->ctx.map.chunking;
    int32_t most = ty_route(&round->ctx) ? chunking->network_batch_tokens : chunking->batch_tokens;
    return round->input_lent && tokens > TY_MIN(round->lane_tokens, most);
}

/* A dispatch is chunked if this rank's own batch is large. */
TY_INLINE bool ty_dispatch_is_chunked(const ty_round *round)
{
    return ty_is_chunked(round, round->plan.tokens);
}

/* Whether this rank has anything to push in a combine, apart from its header. */
TY_INLINE bool ty_pushes(const ty_combine_job *job)
{
    return job->side || (!job->round.only_signals && (!job->buffer || ty_route(&job->round.ctx)));
}

/* A combine is chunked if it pushes anything and any home's batch is large. */
TY_INLINE uint32_t ty_combine_flags(const ty_combine_job *job, int32_t most_tokens)
{
    bool chunked = ty_pushes(job) && ty_is_chunked(&job->round, most_tokens);
    return (chunked ? TY_HEADER_CHUNKED : 0) | (job->side ? TY_HEADER_SIDE : 0);
}

/* Whether chunks of this rank's results come from `source`, whose header has these flags. A relay
 * sends its island's in chunks, however they came to it. */
TY_INLINE bool ty_returns_chunks(const ty_rank_context *ctx, int32_t source, uint32_t flags)
{
    return ty_is_relayed(ctx, source) ? ctx->peers[source].our_relay == source
                                      : (flags & TY_HEADER_CHUNKED) != 0;
}

/* Zero unless this rank is to choose the size of its chunks. For a call that is in order. */
TY_INLINE int32_t ty_own_longest_chunk(const ty_round *round)
{
    if (ty_route(&round->ctx) != TY_ROUTE_RELAYED)
        return 0;
    int32_t longest = ty_longest_chunk(&round->ctx.map, ty_kind(round), round->row.pitch,
                                       round->plan.top_k, round->plan.tokens);
    /* A plan from before a recovery numbers a link's choices with those of ranks that are gone,
     * which the home can no longer count. So its chunks have to fit whatever their routing. */
    bool is_old =
        longest && round->reuses_plan &&
        !ty_reached(round->plan.head->round, round->ctx.state->oldest_plan[TY_KIND_DISPATCH]);
    while (is_old && 2 * longest > round->lane_tokens)
        longest /= 2;
    return longest;
}

/* What each link holds of such a chunk: tokens in a dispatch, and choices in a combine. */
TY_INLINE int32_t ty_link_room(const ty_round *round, int32_t chunk_tokens)
{
    int32_t tokens =
        ty_chosen_ring(round->lane_tokens, round->plan.tokens, chunk_tokens).link_tokens;
    return ty_kind(round) == TY_KIND_DISPATCH ? tokens : tokens * round->plan.top_k;
}

/* ---- What a send half waits for ---- */

TY_INLINE bool ty_overlaps(const ty_rank_context *ctx)
{
    return ty_route(ctx) && ctx->map.remote.overlaps;
}

/* Where rounds overlap, a dispatch and a combine write to different memory on other islands. One
 * that follows the other therefore needs only the round before that to be over, and the last
 * round's headers have shown that it is. Remote ranks send `done` only if they are asked. */
TY_INLINE bool ty_needs_remote_done(const ty_round *round)
{
    const ty_rank_context *ctx = &round->ctx;
    return !ty_overlaps(ctx) || ty_kind(round) >= TY_KINDS ||
           ty_kind(round) == ctx->state->kinds[round->lane];
}

/* ---- What is small. Only a GPU makes use of these ---- */

/* The rows of a small batch have flags of their own, so its header need not wait for them. */
TY_INLINE bool ty_is_small(const ty_round *round, int32_t tokens)
{
    int32_t most = TY_MIN(round->ctx.map.chunking.batch_tokens, TY_SMALL_BATCH);
    return !ty_route(&round->ctx) && !round->only_signals &&
           tokens <= TY_MIN(round->lane_tokens, most);
}

/* Whether one kernel is to run both halves of a whole call. Its headers must not have to wait for
 * its rows, so a combine's other homes must be either small too, or chunked. */
TY_INLINE bool ty_can_fuse(const ty_round *round)
{
    return ty_is_small(round, round->plan.tokens) && !ty_casts_results(round) &&
           round->ctx.map.chunking.batch_tokens <= TY_SMALL_BATCH;
}

/* ---- Which input is bad ---- */

/* What a send half knows before it reads any token. */
typedef struct ty_precheck {
    ty_fault fault;      /* for its header */
    uint32_t plan_name;  /* of the plan that it reuses, or zero */
    int32_t most_tokens; /* the largest batch in that plan; zero after a fault */
} ty_precheck;

/* For an accepted call that reuses a plan, given that plan's head and the state's `oldest_plan`. */
TY_INLINE ty_precheck ty_precheck_plan(const ty_round *round, ty_plan_head head, uint64_t oldest)
{
    ty_precheck result = {round->refusal, 0, 0};
    bool is_ahead = !ty_reached(head.round + TY_AHEAD / 2, oldest);
    bool is_old = !ty_reached(head.round, is_ahead ? oldest - TY_AHEAD : oldest);
    result.plan_name = head.name;
    if (is_old || head.name == 0 || (is_ahead && head.name & TY_PLAN_UNTAGGED)) {
        int32_t code = !head.name ? TY_FAULT_FAILED_PLAN
                       : is_old   ? TY_FAULT_OLD_PLAN
                                  : TY_FAULT_AHEAD;
        result.fault = ty_fault_of(code, round->ctx.rank, 0, 0, 0);
    } else if (ty_fits(round, head.most_tokens) || ty_kind(round) != TY_KIND_COMBINE ||
               !ty_pushes((const ty_combine_job *)round)) {
        result.most_tokens = head.most_tokens;
    } else { /* a combine fills its homes' windows, so the home with the largest batch is blamed */
        int32_t home = 0;
        while (round->plan.token_counts[home] != head.most_tokens)
            home++;
        result.fault =
            ty_fault_of(TY_FAULT_TOKENS, home, head.most_tokens, ty_split_tokens(round), 0);
    }
    return result;
}

TY_INLINE ty_precheck ty_precheck_call(const ty_round *round)
{
    ty_precheck result = {round->refusal, 0, 0};
    if (round->refusal.code != TY_FAULT_NONE || !round->reuses_plan)
        return result;
    return ty_precheck_plan(round, *round->plan.head,
                            round->ctx.state->oldest_plan[ty_kind(round)]);
}

/* Counts the ranks that a token's mask marks. The one that takes top-k `slot` goes to `seat`. */
TY_INLINE int32_t ty_scan_mask(const ty_dispatch_job *job, int32_t token, int32_t slot,
                               ty_seat *seat)
{
    int32_t ranks = job->round.ctx.map.ranks, marked = 0;
    const uint8_t *marks = job->mask + (int64_t)token * ranks;
    for (int32_t rank = 0; rank < ranks; rank++)
        if (marks[rank] && marked++ == slot)
            seat->rank = (int16_t)rank;
    return marked;
}

/* The id in one top-k slot of a token. A routing by mask has none. */
TY_INLINE int64_t ty_id_of(const ty_dispatch_job *job, int32_t token, int32_t slot)
{
    const ty_plan_view *plan = &job->round.plan;
    return job->mask ? -1
                     : ty_load_id(job->ids, plan->id_type, (uint32_t)(token * plan->top_k + slot));
}

/* Sets `seat` to where that slot goes, or leaves it if the slot is empty. False if its `id` is out
 * of range, or the mask marks more than top-k ranks. */
TY_INLINE bool ty_choose_seat(const ty_dispatch_job *job, int32_t token, int32_t slot, int64_t id,
                              ty_seat *seat)
{
    const ty_rank_context *ctx = &job->round.ctx;
    const ty_plan_view *plan = &job->round.plan;
    if (job->mask)
        return ty_scan_mask(job, token, slot, seat) <= plan->top_k;
    if (id < 0 || id >= plan->num_experts)
        return id == -1;
    uint32_t turn = (uint32_t)token * (uint32_t)ctx->map.ranks + (uint32_t)ctx->rank;
    *seat = ctx->seat_table ? ty_seat_in(ctx->seat_table, (int32_t)id, turn)
                            : ty_contiguous_seat(plan->num_experts, ctx->map.ranks, (int32_t)id);
    return true;
}

/* Why ty_choose_seat failed. */
TY_INLINE ty_fault ty_routing_fault(const ty_dispatch_job *job, int32_t token, int32_t slot)
{
    int32_t rank = job->round.ctx.rank, top_k = job->round.plan.top_k;
    ty_seat unused;
    if (job->mask)
        return ty_fault_of(TY_FAULT_MASK, rank, token, ty_scan_mask(job, token, -1, &unused),
                           top_k);
    return ty_fault_of(TY_FAULT_ID, rank, token, slot, ty_id_of(job, token, slot));
}

/* The value of `param` that most ranks hold; among equals, the lowest rank's. */
TY_INLINE uint32_t ty_common_param(const ty_header *headers, int32_t ranks, int param)
{
    int32_t best = 0, most = 0;
    for (int32_t r = 0; most < ranks - r; r++) {
        int32_t votes = 0;
        for (int32_t other = r; other < ranks; other++)
            votes += ty_is_from_member(&headers[other]) &&
                     headers[other].params[param] == headers[r].params[param];
        if (votes > most) {
            most = votes;
            best = r;
        }
    }
    return headers[best].params[param];
}

/* The round's fault, if any. All ranks read the same headers, so all reach the same one. */
TY_INLINE ty_fault ty_compare_headers(const ty_header *headers, int32_t ranks)
{
    for (int32_t r = 0; r < ranks; r++)
        if (headers[r].fault.code != TY_FAULT_NONE)
            return headers[r].fault;
    for (int param = 0; param < TY_PARAMS; param++) {
        uint32_t common = ty_common_param(headers, ranks, param);
        for (int32_t r = 0; r < ranks; r++) {
            const uint32_t *its = headers[r].params;
            bool dispatches = its[TY_PARAM_KIND] == TY_KIND_DISPATCH;
            int32_t named = dispatches && param == TY_PARAM_TAG     ? TY_PARAM_TAG_IN_FAULT
                            : dispatches && param == TY_PARAM_LAYER ? TY_PARAM_LAYER_IN_FAULT
                                                                    : param;
            if (ty_is_from_member(&headers[r]) && its[param] != common)
                return ty_fault_of(TY_FAULT_MISMATCH, r, named, its[param], common);
        }
    }
    return ty_fault_of(TY_FAULT_NONE, -1, 0, 0, 0);
}

/* ---- Whom a failed wait blames ---- */

/* Whether a healthy rank can be withholding this signal only because it waits for a third. */
TY_INLINE bool ty_is_indirect(int kind, int32_t what)
{
    return what == TY_WAIT_DONE || (what == TY_WAIT_READY && kind == TY_KIND_DISPATCH) ||
           (what == TY_WAIT_FREED && kind != TY_KIND_DISPATCH);
}

TY_INLINE ty_awaited ty_awaited_of(int kind, int32_t what, int32_t peer, uint64_t round,
                                   const uint64_t *word, uint64_t value)
{
    ty_awaited signal = {word, value, round, what, peer, (uint8_t)kind, ty_is_indirect(kind, what),
                         false};
    return signal;
}

/* The relay that forwards a signal to this rank, or its writer if none does. A wait is hopeless
 * once either has left a notice. Headers, `done` and the signals about a remote rank's tokens go
 * through its relay. Signals about this rank's own tokens come straight to this rank's proxy. */
TY_INLINE int32_t ty_forwarder(const ty_rank_context *ctx, ty_awaited signal)
{
    int32_t writer = signal.peer;
    bool relayed = ty_is_remote(ctx, writer) && (signal.what == TY_WAIT_HEADER || signal.indirect);
    return relayed && ctx->peers[writer].relay != ctx->rank ? ctx->peers[writer].relay : writer;
}

#define TY_MAX_HOPS 3

/* How many healthy ranks may stand between a wait and the rank that causes it: the writer itself if
 * the signal is indirect, a relay that waits for its neighbours' results, and a forwarder. A rank
 * is never the cause of a wait for its own signal, so that counts as more than any other. Its
 * caller may well be. */
TY_INLINE uint32_t ty_hops(const ty_rank_context *ctx, ty_awaited signal)
{
    if (signal.peer == ctx->rank && signal.what != TY_WAIT_SEND_RING &&
        signal.what != TY_WAIT_COUNTER)
        return TY_MAX_HOPS + 1;
    bool behind_relay = signal.indirect
                            ? ty_route(ctx) == TY_ROUTE_RELAYED
                            : signal.what == TY_WAIT_READY && ty_is_relayed(ctx, signal.peer);
    return (uint32_t)signal.indirect + behind_relay + (ty_forwarder(ctx, signal) != signal.peer);
}

/* Of several missing signals, the one that orders lowest is blamed. Fits in 16 bits. */
TY_INLINE uint32_t ty_blame_order(int32_t peer, uint32_t hops)
{
    return hops * TY_MAX_RANKS + (uint32_t)peer;
}

/* `limit` is the report's. A wait lasts a little longer for each rank that may stand between it and
 * the culprit, so that the notice of a direct wait reaches it in time. */
TY_INLINE bool ty_has_timed_out(const ty_rank_context *ctx, uint64_t waited, uint64_t limit,
                                uint32_t hops)
{
    return limit &&
           (int64_t)waited >= (int64_t)(limit + hops * TY_MIN(ctx->timeout_ns / 8, 500000000U));
}

TY_INLINE ty_fault ty_timeout_fault(const ty_rank_context *ctx, ty_awaited signal)
{
    return ty_fault_of(TY_FAULT_TIMEOUT, signal.peer, signal.what, (int64_t)signal.round,
                       ctx->rank);
}

/* The fault of a rank that found `notice` from `peer`. */
TY_INLINE ty_fault ty_fault_from_notice(uint64_t notice, int32_t peer, int32_t what, uint64_t round)
{
    int32_t code = notice >> 32 < TY_FAULT_ABORTED ? (int32_t)(notice >> 32) : TY_FAULT_LEFT;
    return ty_fault_of(code, (int32_t)(uint32_t)notice, what, (int64_t)round, peer);
}

/* Whether a wait for a chunk is its writer's or its link's doing. On a later lap, an indirect
 * signal may be held up by any rank. */
TY_INLINE bool ty_is_charged(int kind, int32_t what, const ty_chunk *chunk)
{
    return !chunk->follows || !ty_is_indirect(kind, what);
}

#endif

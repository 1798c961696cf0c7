/* Where a call's tokens, results and signals lie, for both back ends. These only compute addresses.
 *
 * `lanes` is a table, by rank, of this round's lane in each neighbour's window. A token's `place`
 * is its position in its home's ring, and a return slot's `index` is place * top_k + slot. */
#ifndef TY_PROTOCOL_ADDRESS_H
#define TY_PROTOCOL_ADDRESS_H

#include <stddef.h>

#include "protocol/rules.h"

TY_INLINE uint8_t *ty_own_lane(const ty_round *round)
{
    return ty_lane_at(&round->ctx.map, round->ctx.window, round->lane);
}

/* The lane in which this rank finds what `writer` has sent it. */
TY_INLINE uint8_t *ty_lane_from(const ty_round *round, int32_t writer)
{
    const ty_rank_context *ctx = &round->ctx;
    return ty_is_remote(ctx, writer) ? ty_inbox_lane_at(&ctx->map, ctx->inbox, round->lane)
                                     : ty_own_lane(round);
}

/* A row of this rank's outbox in a dispatch, or one of its return slots in a combine. */
TY_INLINE uint8_t *ty_own_row(const ty_round *round, int32_t index)
{
    return ty_row_at(&round->ctx.map, ty_own_lane(round), round->row.pitch, index);
}

/* ---- Tokens ---- */

/* The link that takes a token to `reader`, as its ty_link_turn. Zero if none is needed. */
TY_INLINE int32_t ty_link_to(const ty_rank_context *ctx, int32_t reader)
{
    int32_t relay = reader < 0 ? -1 : ctx->peers[reader].our_relay;
    return relay < 0 ? 0 : ty_link_turn(&ctx->map, ctx->rank, relay);
}

/* Row number `row` of those that a chunk has for all its links: see ty_packed_tokens_offset. */
TY_INLINE uint8_t *ty_packed_token(const ty_round *round, const ty_chunk *chunk, int32_t row)
{
    const ty_rank_context *ctx = &round->ctx;
    int64_t first =
        (int64_t)(chunk->first - chunk->shift) * ty_spread(&ctx->map, round->plan.top_k);
    return ctx->nic_buffer + ty_packed_tokens_offset(&ctx->map.remote, round->lane) +
           (uint64_t)(first + row) * round->row.pitch;
}

/* The index for ty_entry_at of the first entry that `writer` has for a chunk. Behind a relay the
 * neighbours' lists are the longer ones, and follow all others. */
TY_INLINE int32_t ty_first_entry(const ty_rank_context *ctx, int32_t writer, const ty_chunk *chunk)
{
    const ty_window_map *map = &ctx->map;
    if (ty_route(ctx) != TY_ROUTE_RELAYED)
        return chunk->first - chunk->shift;
    if (ty_is_remote(ctx, writer))
        return chunk->link_first;
    return (map->ranks - writer) * map->listed_tokens +
           ctx->peers[writer].number * map->max_tokens + chunk->first - chunk->shift;
}

/* A row in the receive buffer of the remote rank `source`, which lies with its relay. */
TY_INLINE const uint8_t *ty_received_row(const ty_round *round, int32_t source, int32_t row)
{
    const ty_rank_context *ctx = &round->ctx;
    ty_peer peer = ctx->peers[source];
    return ctx->nic_buffers[peer.relay] + (uint64_t)row * round->row.pitch +
           ty_recv_buffer_offset(&ctx->map.remote, round->lane, peer.number);
}

/* Where to pull a token that `source` has listed for this rank. `shift` is its chunk's. */
TY_INLINE const uint8_t *ty_token_address(const ty_round *round, uint8_t *const *lanes,
                                          int32_t source, ty_entry entry, int32_t shift)
{
    return ty_is_remote(&round->ctx, source)
               ? ty_received_row(round, source, entry.row)
               : ty_row_at(&round->ctx.map, lanes[source], round->row.pitch, entry.token - shift);
}

/* The first scale of output row `row`, which belongs to local expert `expert`. In a block, the
 * scales of rows 32 apart lie side by side. */
TY_INLINE uint8_t *ty_output_scales(const ty_dispatch_job *job, int32_t expert, int64_t row,
                                    bool blocked)
{
    const ty_scales *scales = &job->out.scales;
    int64_t stride = job->round.plan.expert_stride, within = row - expert * stride;
    uint32_t in_block = blocked ? (uint32_t)within % TY_SCALE_BLOCK_ROWS : 0;
    int64_t index = (within - in_block) * scales->row_stride + (in_block % 32 * 4 + in_block / 32);
    return scales->at +
           (index + (stride ? expert * scales->expert_stride : 0)) * job->round.row.scale_bytes;
}

/* ---- Results, on the expert's rank ---- */

/* Whether `home` reads the rows of `source` where they lie. One of the two is this rank. */
TY_INLINE bool ty_reads_in_place(const ty_combine_job *job, int32_t source, int32_t home)
{
    const ty_rank_context *ctx = &job->round.ctx;
    if (source == home)
        return job->buffer || (job->round.input_lent && job->as_they_are);
    return job->buffer && !ty_is_remote(ctx, source) && !ty_is_remote(ctx, home);
}

/* Whether the home waits for a row flag from `source`, whose header has these flags. */
TY_INLINE bool ty_result_has_flag(const ty_combine_job *job, int32_t source, uint32_t flags)
{
    return flags & TY_HEADER_ROW_FLAGS &&
           (flags & TY_HEADER_SIDE || !ty_reads_in_place(job, source, job->round.ctx.rank));
}

/* The caller's counter for its row number `row`. */
TY_INLINE const uint32_t *ty_counter_of(const ty_combine_job *job, int32_t row)
{
    uint32_t stride = (uint32_t)job->round.plan.expert_stride, rows = (uint32_t)job->counters.rows;
    uint32_t expert = stride ? (uint32_t)row / stride : 0;
    return job->counters.at +
           (expert * ty_div_up(stride, rows) + ((uint32_t)row - expert * stride) / rows);
}

/* The trailer of the caller's row number `row`. */
TY_INLINE const float *ty_input_trailer(const ty_combine_job *job, int64_t row)
{
    return job->trailers + row * job->round.plan.top_k;
}

/* The side value for one top-k slot of an arrival, whose result is the caller's row `row`. */
TY_INLINE const float *ty_input_side(const ty_combine_job *job, int64_t arrival, int32_t slot,
                                     int64_t row)
{
    const ty_plan_view *plan = &job->round.plan;
    return job->side + (plan->layout == TY_LAYOUT_RANK ? arrival * plan->top_k + slot : row);
}

/* The relay slots for the remote rank `home`, in the window of its relay. */
TY_INLINE uint8_t *ty_relay_slots_for(const ty_round *round, uint8_t *const *lanes, int32_t home)
{
    ty_peer peer = round->ctx.peers[home];
    return ty_relay_slots_at(&round->ctx.map, lanes[peer.relay], round->lane, peer.number);
}

/* A return slot of the neighbour `home`. */
TY_INLINE uint8_t *ty_return_slot(const ty_round *round, uint8_t *const *lanes, int32_t home,
                                  int32_t index)
{
    return ty_row_at(&round->ctx.map, lanes[home], round->row.pitch, index);
}

/* Flags a result for the return slot `index` of a remote home, and returns where its row goes.
 * `choice` counts the link's earlier choices. No slot of the home's ring has more than its part of
 * the link's rows, so those in use at once never meet. */
TY_INLINE uint8_t *ty_relay_result(const ty_round *round, uint8_t *const *lanes, int32_t home,
                                   int32_t index, ty_slot_flag flag, int32_t choice, bool flags)
{
    const ty_window_map *map = &round->ctx.map;
    uint8_t *relay_slots = ty_relay_slots_for(round, lanes, home);
    uint32_t row = (uint32_t)choice % (uint32_t)(round->lane_tokens * round->plan.top_k);
    flag.has += row * TY_RELAY_ROW;
    if (flags)
        *ty_slot_flag_at(map, relay_slots, index) = flag;
    return ty_relay_row_at(map, relay_slots, round->row.pitch, (int32_t)row);
}

/* Where the row of a ty_result_command goes, which starts at `start` in the proxy's queue. */
TY_INLINE uint8_t *ty_outgoing_result(const ty_rank_context *ctx, const ty_command *command,
                                      uint64_t start)
{
    const ty_remote_map *remote = &ctx->map.remote;
    if (command->lines)
        return ctx->nic_buffer + ty_send_ring_offset(remote, start);
    return ctx->nic_buffer + (uint64_t)command->result.packed_first * TY_LINE +
           ty_results_out_offset(remote, command->lane, ctx->peers[command->peer].number);
}

/* ---- Results, at home. `first_rows` is [ranks][L]: what every rank wrote to ty_counts_at ---- */

/* How far a choice's row comes after this home's first for its expert, or in layout rank, its rank.
 */
TY_INLINE int32_t ty_row_after_first(const ty_combine_job *job, ty_choice choice)
{
    return job->one_per_rank ? choice.position : choice.ordinal;
}

/* Which of its own rows the expert's rank has for a choice. */
TY_INLINE int32_t ty_in_place_row(const ty_combine_job *job, const int32_t *first_rows,
                                  ty_choice choice)
{
    const int32_t *firsts = first_rows + choice.seat.rank * job->round.ctx.map.local_experts;
    return firsts[job->one_per_rank ? 0 : choice.seat.local] + ty_row_after_first(job, choice);
}

/* Where to read the result of a choice whose return slot is `index`. `rows` is where the expert's
 * rank has its rows, which matters only if they are read in place. */
TY_INLINE const uint8_t *ty_result_address(const ty_combine_job *job, const int32_t *first_rows,
                                           const uint8_t *rows, ty_choice choice, int32_t index)
{
    const ty_round *round = &job->round;
    if (ty_is_remote(&round->ctx, choice.seat.rank)) {
        uint8_t *inbox = ty_lane_from(round, choice.seat.rank);
        return round->ctx.nic_buffer +
               (uint64_t)ty_result_lines_at(&round->ctx.map, inbox)[index] * TY_LINE;
    }
    if (!ty_reads_in_place(job, choice.seat.rank, round->ctx.rank))
        return ty_own_row(round, index);
    return rows + (uint64_t)ty_in_place_row(job, first_rows, choice) * round->row.bytes;
}

/* The trailer of the `result` of a choice. A call with trailers has no buffer, so only this rank's
 * own rows can be read in place, and their trailers are still in the caller's array. */
TY_INLINE const float *ty_result_trailer(const ty_combine_job *job, const int32_t *first_rows,
                                         ty_choice choice, const uint8_t *result)
{
    return ty_reads_in_place(job, choice.seat.rank, job->round.ctx.rank)
               ? ty_input_trailer(job, ty_in_place_row(job, first_rows, choice))
               : ty_trailer_of(&job->round.row, result);
}

/* ---- Signals. For a chunk's, `what` is TY_WAIT_READY or TY_WAIT_FREED ---- */

/* Where the notices of `writer` come. */
TY_INLINE const ty_notices *ty_notices_from(const ty_rank_context *ctx, int32_t writer)
{
    return ty_notices_at(ty_is_remote(ctx, writer) ? ctx->inbox : ctx->window, writer);
}

TY_INLINE uint64_t *ty_chunk_word(const ty_window_map *map, uint8_t *lane, int32_t what,
                                  int32_t writer, int32_t slot)
{
    return what == TY_WAIT_READY ? &ty_ready_at(map, lane, writer, slot)->tag
                                 : ty_freed_at(map, lane, writer, slot);
}

/* What to wait for from `peer`, in round `number`, before reading or writing a chunk. */
TY_INLINE ty_awaited ty_chunk_signal_from(const ty_round *round, uint64_t number, int32_t what,
                                          int32_t peer, const ty_chunk *chunk)
{
    const uint64_t *word =
        ty_chunk_word(&round->ctx.map, ty_own_lane(round), what, peer, chunk->slot);
    ty_awaited signal = ty_awaited_of(ty_kind(round), what, peer, number, word,
                                      what == TY_WAIT_READY ? chunk->tag : chunk->previous);
    signal.charged = ty_is_charged(ty_kind(round), what, chunk);
    return signal;
}

/* Where to write a chunk's signal for `peer`, or NULL if that takes a command to the proxy. `freed`
 * for a remote rank goes to the control block of the proxy that delivered the chunk. */
TY_INLINE uint64_t *ty_chunk_signal_to(const ty_round *round, uint8_t *const *lanes, int32_t what,
                                       int32_t peer, int32_t slot)
{
    const ty_rank_context *ctx = &round->ctx;
    if (!ty_is_remote(ctx, peer))
        return ty_chunk_word(&ctx->map, lanes[peer], what, ctx->rank, slot);
    bool combines = ty_kind(round) == TY_KIND_COMBINE;
    if (what == TY_WAIT_FREED && combines)
        return ty_remote_freed_at(&ctx->map, ctx->control, round->lane, peer, slot);
    if (what == TY_WAIT_FREED)
        return ty_remote_freed_at(&ctx->map, ctx->control_blocks[ctx->peers[peer].relay],
                                  round->lane, peer, slot) +
               ctx->peers[ctx->rank].number;
    if (!combines || !ty_is_relayed(ctx, peer))
        return NULL;
    return ty_relay_ready_at(&ctx->map, ty_relay_slots_for(round, lanes, peer), slot,
                             ctx->peers[ctx->rank].number);
}

#endif

#include "backend/cpu/common/round.h"

#include <stddef.h>

#include "backend/cpu/common/wait_stats.h"
#include "backend/cpu/common/zero_copy.h"
#include "os/clock.h"

/* A ring grows with the group, so that each peer's share of a chunk stays worth its signals. */
#define RING_BYTES_PER_RANK (512U << 10)

typedef struct release {
    uint64_t round;
    bool neighbours_only;
} release;

static bool all_are_done(ty_cpu_poll *poll, void *context)
{
    const ty_cpu_lane *lane = poll->lane;
    const release *awaited = context;
    bool all = true;
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        if (!awaited->neighbours_only || !ty_is_remote(lane->ctx, rank))
            all &= ty_cpu_has(poll, TY_WAIT_DONE, rank, ty_done_at(lane->map, lane->own, rank),
                              awaited->round);
    return all;
}

/* A wait for every rank's `done` or header, which goes into the wait statistics. */
static bool await_all(const ty_cpu_lane *lane, int32_t what, ty_cpu_pass pass, void *context)
{
    if (!ty_cpu_has_failed(lane->ctx) && pass(&(ty_cpu_poll){.lane = lane}, context))
        return true;
    uint64_t since = ty_clock_now();
    if (!ty_cpu_wait(lane, pass, context))
        return false;
    ty_cpu_time_late_peers(lane, what, since);
    return true;
}

static void signal_timed(const ty_cpu_lane *lane, int32_t what, int32_t reader, uint64_t *word,
                         uint64_t value)
{
    *ty_raised_at(lane->map, lane->cpu->lanes[reader], what, lane->rank) = ty_clock_now();
    ty_cpu_signal(lane, reader, word, value);
}

bool ty_cpu_await_lane(const ty_cpu_lane *lane)
{
    bool awaits_remote = ty_needs_remote_done(lane->call);
    if (awaits_remote && ty_overlaps(lane->ctx))
        ty_cpu_command(lane, ty_command_of(TY_COMMAND_ASK, lane->index));
    return await_all(lane, TY_WAIT_DONE, all_are_done, &(release){lane->round - 1, !awaits_remote});
}

void ty_cpu_await_readers(const ty_cpu_lane *lane, uint64_t round)
{
    ty_cpu_wait(lane, all_are_done, &(release){round, true});
}

void ty_cpu_await_finishers(const ty_cpu_lane *lane)
{
    if (ty_overlaps(lane->ctx) && !ty_cpu_has_failed(lane->ctx))
        ty_cpu_command(lane, ty_command_of(TY_COMMAND_ASK, lane->index));
    ty_cpu_wait(lane, all_are_done, &(release){lane->round - 1, false});
}

ty_header ty_cpu_make_header(const ty_cpu_lane *lane)
{
    const ty_combine_job *combine = lane->kind == TY_KIND_COMBINE ? (const void *)lane->call : NULL;
    ty_precheck checked = ty_precheck_call(lane->call);
    ty_header header = {0};
    ty_fill_header(&header, lane->call, checked.plan_name,
                   combine ? ty_combine_flags(combine, checked.most_tokens) : 0,
                   combine ? combine->buffer_offset : 0, &checked.fault);
    return header;
}

void ty_cpu_send_header(const ty_cpu_lane *lane, int32_t reader, const ty_header *header)
{
    ty_header *to = ty_header_at(lane->cpu->lanes[reader], lane->rank);
    size_t body = offsetof(ty_header, buffer_offset);
    memcpy((uint8_t *)to + body, (const uint8_t *)header + body, sizeof *header - body);
    signal_timed(lane, TY_WAIT_HEADER, reader, &to->tag, ty_tag(lane->round, 0));
}

void ty_cpu_queue_header(const ty_cpu_lane *lane, const ty_header *header)
{
    if (!ty_route(lane->ctx))
        return;
    const ty_remote_map *remote = &lane->map->remote;
    *ty_remote_header_at(remote, lane->ctx->control, lane->index, lane->round) = *header;
    if (header->fault.code == TY_FAULT_NONE && lane->kind < TY_KINDS)
        memcpy(ty_remote_sent_at(remote, lane->ctx->control, lane->index, lane->round),
               lane->call->plan.sent, (size_t)ty_bins(lane->map) * sizeof(int32_t));
    ty_cpu_command(lane, ty_command_of(TY_COMMAND_HEADER, lane->index));
}

static bool all_headers_came(ty_cpu_poll *poll, void *unused)
{
    (void)unused;
    const ty_cpu_lane *lane = poll->lane;
    bool all = true;
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        all &= ty_cpu_has(poll, TY_WAIT_HEADER, rank, &ty_header_at(lane->own, rank)->tag,
                          ty_tag(lane->round, 0));
    return all;
}

ty_fault ty_cpu_await_headers(const ty_cpu_lane *lane)
{
    if (!await_all(lane, TY_WAIT_HEADER, all_headers_came, NULL))
        return lane->ctx->report->failure;
    return ty_compare_headers(ty_header_at(lane->own, 0), lane->ranks);
}

void ty_cpu_check_buffers(const ty_cpu_lane *lane)
{
    /* Pairs with the fence behind each notice: having read a refilled row, this finds the notice.
     */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    const ty_rank_context *ctx = lane->ctx;
    for (int32_t rank = 0; rank < lane->ranks && !ctx->state->failed; rank++) {
        uint64_t notice =
            __atomic_load_n(&ty_notices_at(ctx->window, rank)->failed, __ATOMIC_RELAXED);
        if (notice && !ty_is_remote(ctx, rank)) {
            ty_cpu_report_stall(ctx, ty_stall_of(0, rank, TY_WAIT_READY, lane->kind));
            ty_cpu_fail(ctx, ty_fault_from_notice(notice, rank, TY_WAIT_READY, lane->round));
        }
    }
}

void ty_cpu_log_fault(const ty_rank_context *ctx, ty_fault fault)
{
    ctx->report->log[ctx->state->faults++ % TY_REPORT_FAULTS] = fault;
    /* The host code acquires the count before it reads the log. */
    __atomic_store_n(&ctx->report->faults, ctx->state->faults, __ATOMIC_RELEASE);
}

bool ty_cpu_finish_round(const ty_cpu_lane *lane, const ty_round *round, ty_fault fault)
{
    lane->cpu->path->drain();
    ty_cpu_await_zero_copy(lane);
    if (ty_route(lane->ctx) && !lane->ctx->state->failed)
        ty_cpu_command(lane, ty_command_of(TY_COMMAND_DONE, lane->index));
    if (lane->ctx->state->failed)
        return false;
    for (int32_t turn = 0; turn < lane->ranks; turn++) {
        int32_t rank = ty_cpu_in_turn(lane, turn);
        if (!ty_is_remote(lane->ctx, rank))
            signal_timed(lane, TY_WAIT_DONE, rank,
                         ty_done_at(lane->map, lane->cpu->lanes[rank], lane->rank), lane->round);
    }
    lane->ctx->state->rounds[lane->index] = lane->round + 1;
    lane->ctx->state->kinds[lane->index] = (uint8_t)lane->kind;
    if (fault.code != TY_FAULT_NONE && !round->host_reports)
        ty_cpu_log_fault(lane->ctx, fault);
    return fault.code == TY_FAULT_NONE;
}

int32_t ty_cpu_cached_tokens(const ty_cpu_lane *lane, int32_t capacity, uint64_t token_bytes)
{
    if (ty_route(lane->ctx)) /* proxies work the ring out from the header alone */
        return capacity;
    uint64_t tokens = (uint64_t)lane->ranks * RING_BYTES_PER_RANK / token_bytes;
    return (int32_t)TY_MIN((uint64_t)capacity, TY_MAX(tokens, 4));
}

bool ty_cpu_signal_chunk(const ty_cpu_lane *lane, int32_t what, int32_t peer, const ty_chunk *chunk)
{
    if (what == TY_WAIT_FREED && !chunk->followed)
        return true;
    uint64_t *word = ty_chunk_signal_to(lane->call, lane->cpu->lanes, what, peer, chunk->slot);
    bool to_relay = what == TY_WAIT_READY && ty_is_remote(lane->ctx, peer);
    if (word)
        ty_cpu_signal(lane, to_relay ? lane->ctx->peers[peer].relay : peer, word, chunk->tag);
    return word != NULL;
}

bool ty_cpu_test_chunk(ty_cpu_poll *poll, int32_t what, int32_t peer, const ty_chunk *chunk)
{
    const ty_cpu_lane *lane = poll->lane;
    return (what == TY_WAIT_FREED && !chunk->follows) ||
           ty_cpu_test(poll, ty_chunk_signal_from(lane->call, lane->round, what, peer, chunk));
}

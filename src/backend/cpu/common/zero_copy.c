#include "backend/cpu/common/zero_copy.h"

#include "backend/cpu/common/progress.h"
#include "net/proxy/zero_copy.h"
#include "os/clock.h"

/* A batch is left out because its send half cannot wait for the proxy. Scales and trailers lie in
 * other arrays, so they would be separate pieces of a write. */
bool ty_cpu_can_zero_copy(const ty_cpu_lane *lane, const ty_chunk *chunk)
{
    const ty_row_format *row = &lane->call->row;
    return lane->cpu->device.zero_copy && chunk->slot != TY_BATCH_SLOT && !row->num_scales &&
           !row->trailer_bytes;
}

void ty_cpu_zero_copy(const ty_cpu_lane *lane, ty_command command, const uint8_t *rows)
{
    ty_zero_copy_source source = {rows, lane->call->row.bytes, lane->call->row.pitch};
    command.has |= TY_HAS_ZERO_COPY;
    command.lines = 1;
    uint8_t *line = ty_cpu_reserve(lane, &command);
    if (!line)
        return;
    memcpy(line, &source, sizeof source);
    ty_cpu_submit(lane, command);
    lane->cpu->zero_copy_end = lane->ctx->state->queued;
    lane->cpu->zero_copy_pending = true;
}

static bool all_are_sent(const ty_cpu_lane *lane)
{
    return ty_reached(ty_cpu_drained(lane->ctx), lane->cpu->zero_copy_end);
}

static bool poll_sent(ty_cpu_poll *poll, void *unused)
{
    (void)unused;
    return all_are_sent(poll->lane) || ty_cpu_miss_proxy(poll);
}

void ty_cpu_await_zero_copy(const ty_cpu_lane *lane)
{
    if (lane->cpu->zero_copy_pending && !ty_cpu_wait(lane, poll_sent, NULL)) {
        ty_cpu_stop_driving(lane->cpu);
        while (!all_are_sent(lane))
            ty_clock_sleep(TY_MILLISECOND);
    }
    lane->cpu->zero_copy_pending = false;
}

bool ty_cpu_returns_to_recv_buffer(const ty_cpu_lane *lane, const ty_combine_job *job)
{
    return job->one_per_rank && ty_route(lane->ctx) == TY_ROUTE_DIRECT &&
           (uint64_t)job->round.lane_tokens * job->round.row.pitch <= lane->map->remote.link_bytes;
}

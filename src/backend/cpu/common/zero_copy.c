#include "backend/cpu/common/zero_copy.h"

#include "backend/cpu/common/progress.h"
#include "net/proxy/zero_copy.h"
#include "os/clock.h"

bool ty_cpu_can_zero_copy(const ty_cpu_lane *lane)
{
    const ty_round *round = lane->call;
    bool is_as_sent = round->row.bytes == round->row.pitch && !ty_casts_results(round);
    return lane->cpu->device.zero_copy && round->input_lent && is_as_sent;
}

void ty_cpu_zero_copy(const ty_cpu_lane *lane, int32_t peer, const ty_chunk *chunk,
                      const uint8_t *rows)
{
    ty_cpu_command(lane, ty_zero_copy_command(lane->index, peer, chunk, rows));
    lane->cpu->zero_copy_pending = true;
}

static bool all_are_sent(const ty_cpu_lane *lane)
{
    return ty_cpu_drained(lane->ctx) == lane->ctx->state->queued;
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

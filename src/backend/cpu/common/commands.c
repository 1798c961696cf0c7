#include "backend/cpu/common/commands.h"

#include <stddef.h>

#include "net/proxy/zero_copy.h"

/* Results in the send ring wake the proxy only this often. */
#define LINES_PER_RING ((256U << 10) / TY_LINE)

/* With the proxy's release, after the NIC has read what is to be overwritten. */
uint64_t ty_cpu_drained(const ty_rank_context *ctx)
{
    return __atomic_load_n(&ctx->control->drained, __ATOMIC_ACQUIRE);
}

bool ty_cpu_miss_proxy(ty_cpu_poll *poll)
{
    const ty_rank_context *ctx = poll->lane->ctx;
    ty_cpu_wake_proxy(ctx);
    ty_cpu_miss(poll, TY_WAIT_SEND_RING,
                (int32_t)__atomic_load_n(&ctx->control->blocker, __ATOMIC_RELAXED));
    poll->last = TY_WAKE_FOR_SEND_RING;
    return false;
}

static bool has_room(ty_cpu_poll *poll, void *end)
{
    const ty_rank_context *ctx = poll->lane->ctx;
    return ty_queue_holds(&ctx->map.remote, ty_cpu_drained(ctx), *(const uint64_t *)end) ||
           ty_cpu_miss_proxy(poll);
}

bool ty_cpu_reserve(const ty_cpu_lane *lane, const ty_command *command)
{
    uint64_t end = lane->ctx->state->queued + ty_command_size(command->lines);
    return ty_cpu_wait(lane, has_room, &end);
}

void ty_cpu_submit(const ty_cpu_lane *lane, ty_command command)
{
    const ty_rank_context *ctx = lane->ctx;
    uint64_t start = ctx->state->queued, end = start + ty_command_size(command.lines);
    ty_command *to = ty_command_at(&lane->map->remote, ctx->control, start);
    size_t body = offsetof(ty_command, what);
    memcpy((uint8_t *)to + body, (const uint8_t *)&command + body, sizeof command - body);
    __atomic_store_n(&to->end, end, __ATOMIC_RELEASE); /* with the acquire in ty_next_command */
    ctx->state->queued = end;
    if ((command.what != TY_COMMAND_RESULT && command.what != TY_COMMAND_ZERO_COPY) ||
        (start >> 32) / LINES_PER_RING != (end >> 32) / LINES_PER_RING)
        ty_cpu_wake_proxy(ctx);
}

void ty_cpu_command(const ty_cpu_lane *lane, ty_command command)
{
    if (ty_cpu_reserve(lane, &command))
        ty_cpu_submit(lane, command);
}

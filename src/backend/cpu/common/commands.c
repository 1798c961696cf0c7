#include "backend/cpu/common/commands.h"

#include <stddef.h>

#include "backend/cpu/common/progress.h"
#include "os/clock.h"

/* Results wake the courier only this often, so that it can send them in large writes. */
#define LINES_PER_RING ((256U << 10) / TY_LINE)

/* With the courier's release, after the NIC has read what is to be overwritten. */
static uint64_t drained(const ty_site *site)
{
    return __atomic_load_n(&site->desk->drained, __ATOMIC_ACQUIRE);
}

static bool miss_the_courier(ty_cpu_poll *poll)
{
    const ty_site *site = poll->lane->site;
    ty_cpu_ring_courier(site);
    ty_cpu_miss(poll, TY_WAIT_TRAY,
                (int32_t)__atomic_load_n(&site->desk->blocker, __ATOMIC_RELAXED));
    poll->last = TY_WAKE_FOR_TRAY;
    return false;
}

static bool has_room(ty_cpu_poll *poll, void *end)
{
    const ty_site *site = poll->lane->site;
    return ty_queue_holds(&site->map.far, drained(site), *(const uint64_t *)end) ||
           miss_the_courier(poll);
}

uint8_t *ty_cpu_reserve(const ty_cpu_lane *lane, const ty_order *order)
{
    const ty_site *site = lane->site;
    uint64_t start = site->state->ordered, end = start + ty_order_size(order->lines);
    return ty_cpu_wait(lane, has_room, &end) ? site->dock + ty_dock_tray(&lane->map->far, start)
                                             : NULL;
}

void ty_cpu_hand_over(const ty_cpu_lane *lane, ty_order order)
{
    const ty_site *site = lane->site;
    uint64_t start = site->state->ordered, end = start + ty_order_size(order.lines);
    ty_order *to = ty_order_at(&lane->map->far, site->desk, start);
    size_t body = offsetof(ty_order, what);
    memcpy((uint8_t *)to + body, (const uint8_t *)&order + body, sizeof order - body);
    __atomic_store_n(&to->end, end, __ATOMIC_RELEASE); /* with the acquire in next_order */
    site->state->ordered = end;
    if (order.what != TY_ORDER_RESULT ||
        (start >> 32) / LINES_PER_RING != (end >> 32) / LINES_PER_RING)
        ty_cpu_ring_courier(site);
}

void ty_cpu_order(const ty_cpu_lane *lane, ty_order order)
{
    if (ty_cpu_reserve(lane, &order))
        ty_cpu_hand_over(lane, order);
}

void ty_cpu_lend(const ty_cpu_lane *lane, ty_order order, const ty_round *round,
                 const uint8_t *rows)
{
    order.has |= TY_HAS_LOAN;
    order.lines = 1;
    uint8_t *line = ty_cpu_reserve(lane, &order);
    if (!line)
        return;
    memcpy(line, &(ty_loan){rows, round->row_bytes, round->pitch}, sizeof(ty_loan));
    ty_cpu_hand_over(lane, order);
    lane->cpu->loan_end = lane->site->state->ordered;
    lane->cpu->has_lent = true;
}

static bool is_repaid(const ty_cpu_lane *lane)
{
    return ty_reached(drained(lane->site), lane->cpu->loan_end);
}

static bool await_repayment(ty_cpu_poll *poll, void *unused)
{
    (void)unused;
    return is_repaid(poll->lane) || miss_the_courier(poll);
}

void ty_cpu_reclaim(const ty_cpu_lane *lane)
{
    if (lane->cpu->has_lent && !ty_cpu_wait(lane, await_repayment, NULL)) {
        ty_cpu_stop_driving(lane->cpu);
        while (!is_repaid(lane))
            ty_clock_sleep(TY_MILLISECOND);
    }
    lane->cpu->has_lent = false;
}

/* Giving orders to the courier. A warp reserves places in the queue, one for each of its threads
 * that has an order, fills their rows in the tray, and hands them over. The courier takes them in
 * the order of their places, so a warp must wait for nothing else in between. */
#ifndef TY_BACKEND_CUDA_DEVICE_COMMANDS_CUH
#define TY_BACKEND_CUDA_DEVICE_COMMANDS_CUH

#include <string.h>

#include "backend/cuda/device/wait.cuh"

#define DRAIN_PERIOD_SHIFT 11 /* a full queue is looked at once every 2^11 ns */

DEVICE void refresh_drained(const ty_site *site, uint64_t now)
{
    if (!first_to_write(&site->state->asked, now >> DRAIN_PERIOD_SHIFT))
        return;
    uint64_t drained = load_acquire_system(&site->desk->drained); /* with ty_parcels_report */
    fence_device();                                               /* with the acquire in reserve */
    store_relaxed_system(&site->state->drained, drained);
}

/* Waits, for as long as the queue keeps moving, until it holds all up to `end`. */
COLD bool await_room(const ty_site *site, int kind, uint64_t end)
{
    uint64_t since = clock_ns(), checked = since, before = 0, drained;
    while (drained = load_relaxed_system(&site->state->drained),
           !ty_queue_holds(&site->map.far, drained, end)) {
        pause_ns(POLL_PAUSE_NS);
        uint64_t now = clock_ns();
        refresh_drained(site, now);
        since = drained == before ? since : now;
        before = drained;
        if (!((now - checked) >> CHECK_PERIOD_SHIFT))
            continue;
        checked = now;
        bool overdue = now - since > site->timeout_ns;
        int32_t blocker = overdue ? (int32_t)load_relaxed_system(&site->desk->blocker) : site->rank;
        awaited signal = {NULL,          0,     block()->round, TY_WAIT_TRAY, blocker,
                          (uint8_t)kind, false, false};
        if (!overdue && (now - since) >> CHECK_PERIOD_SHIFT)
            offer_stall(site, signal, since, 0);
        if (runs_out(site, signal, overdue ? since : clock_ns(), 0))
            return false;
    }
    fence_system(); /* acquires what refresh_drained released */
    return true;
}

/* A thread's place in the queue. */
typedef struct reservation {
    uint64_t start, end; /* equal if it has no order */
    bool granted;        /* false in all threads if the group has failed */
} reservation;

DEVICE reservation reserve(const ty_task *task, const ty_order *order, bool gives)
{
    const ty_site *site = &task->site;
    uint64_t size = gives ? ty_order_size(order->lines) : 0;
    uint64_t through = (uint64_t)running_sum((int64_t)size), base = 0;
    bool granted = true;
    if (thread() == WARP - 1) {
        base = atomicAdd((unsigned long long *)&site->state->ordered, (unsigned long long)through);
        uint64_t drained = load_acquire_system(&site->state->drained); /* with refresh_drained */
        granted = ty_queue_holds(&site->map.far, drained, base + through) ||
                  await_room(site, kind_of(task), base + through);
    }
    __syncwarp();
    fence_engine(task);
    base = __shfl_sync(ALL, (unsigned long long)base, WARP - 1);
    reservation place = {base + through - size, base + through, (bool)__all_sync(ALL, granted)};
    return place;
}

DEVICE uint8_t *tray_row(const ty_task *task, reservation place)
{
    return task->site.dock + ty_dock_tray(&map(task)->far, place.start);
}

/* All that the warp has written or acquired goes out with its orders. */
DEVICE void hand_over(const ty_task *task, const ty_order *order, reservation place)
{
    fence_engine(task);
    __syncwarp();
    if (place.start == place.end)
        return;
    uint64_t *to = &ty_order_at(&map(task)->far, task->site.desk, place.start)->end;
    uint64_t words[sizeof *order / sizeof *to];
    memcpy(words, order, sizeof words);
    for (size_t i = 1; i < sizeof words / sizeof *words; i++)
        to[i] = words[i];
    fence_system(); /* with the acquire in the courier's next_order */
    store_relaxed_system(to, place.end);
}

/* One order without a row, from a whole warp. False if the group has failed. */
DEVICE bool give_order(const ty_task *task, ty_order order)
{
    reservation place = reserve(task, &order, thread() == 0);
    if (place.granted)
        hand_over(task, &order, place);
    return place.granted;
}

#endif

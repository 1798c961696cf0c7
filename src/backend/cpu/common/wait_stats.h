/* Keeping the wait statistics of protocol/wait_stats.h. */
#ifndef TY_BACKEND_CPU_COMMON_WAIT_STATS_H
#define TY_BACKEND_CPU_COMMON_WAIT_STATS_H

#include "backend/cpu/common/cpu.h"

/* Around each step of a call. */
void ty_cpu_open_step(const ty_cpu_lane *lane, ty_step step);
void ty_cpu_close_step(const ty_cpu_lane *lane, ty_step step, const ty_round *round);

/* After a wait for every rank's `done` or header, which first missed one at `since`. */
void ty_cpu_time_late_peers(const ty_cpu_lane *lane, int32_t what, uint64_t since);

/* In a receive half that has moved the rows of this plan. */
void ty_cpu_record_dispatch(const ty_cpu_lane *lane, const ty_round *round, int64_t arrivals);
void ty_cpu_record_combine(const ty_cpu_lane *lane, const ty_combine_job *job);

#endif

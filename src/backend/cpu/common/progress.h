/* A rank that has one core for itself and its proxy runs the proxy's progress loop during its
 * steps. For any other rank, these do nothing. */
#ifndef TY_BACKEND_CPU_COMMON_PROGRESS_H
#define TY_BACKEND_CPU_COMMON_PROGRESS_H

#include "backend/cpu/common/cpu.h"

void ty_cpu_start_driving(const ty_cpu_lane *lane);

/* One iteration, during a wait. A network that stays quiet is left to the thread, until the rank
 * `moved`. */
void ty_cpu_drive(const ty_cpu_lane *lane, bool moved);

/* Before the rank sleeps. */
void ty_cpu_stop_driving(ty_cpu *cpu);

/* At the end of a step, with the `more` of the back end's `run`. */
void ty_cpu_park(ty_cpu *cpu, bool more);

#endif

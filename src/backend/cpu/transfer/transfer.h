/* Runs a step of a transfer. */
#ifndef TY_BACKEND_CPU_TRANSFER_TRANSFER_H
#define TY_BACKEND_CPU_TRANSFER_TRANSFER_H

#include "backend/cpu/common/round.h"
#include "protocol/transfer.h"

/* Any step but TY_STEP_EXPECT and TY_STEP_COPY. */
void ty_cpu_transfer(ty_cpu *cpu, ty_transfer_step step, const ty_transfer_job *job);

#endif

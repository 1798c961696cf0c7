/* The steps of transfers that move data. */
#ifndef TY_BACKEND_CPU_TRANSFER_STEPS_H
#define TY_BACKEND_CPU_TRANSFER_STEPS_H

#include "backend/cpu/common/round.h"
#include "protocol/transfer.h"

void ty_cpu_sum_shard(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_spread_shard(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_pull_shards(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_push_weights(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_add_gradients(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_pass_messages(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_look_up(const ty_cpu_lane *lane, const ty_transfer *transfer);

#endif

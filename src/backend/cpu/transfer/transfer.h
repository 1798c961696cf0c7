/* The steps of transfers. */
#ifndef TY_BACKEND_CPU_TRANSFER_TRANSFER_H
#define TY_BACKEND_CPU_TRANSFER_TRANSFER_H

#include "backend/cpu/common/round.h"
#include "protocol/transfer.h"

/* Any step but TY_STEP_EXPECT and TY_STEP_COPY. */
void ty_cpu_transfer(ty_cpu *cpu, ty_transfer_step step, const ty_transfer_job *job);

void ty_cpu_sum_shard(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_spread_shard(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_pull_shards(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_push_weights(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_add_gradients(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_pass_messages(const ty_cpu_lane *lane, const ty_transfer *transfer);
void ty_cpu_look_up(const ty_cpu_lane *lane, const ty_transfer *transfer);

/* ---- pipes.c. Each concerns a pipe's next chunk, and none waits ---- */

/* The slot to write, or NULL with the miss noted. */
uint8_t *ty_cpu_room_in(ty_cpu_poll *poll, int32_t reader, const ty_pipe *pipe);
void ty_cpu_label_chunk(ty_cpu_poll *poll, int32_t reader, ty_pipe *pipe, uint64_t bytes,
                        uint64_t total);
/* Both, with a copy in between. False if there is no room. */
bool ty_cpu_put_chunk(ty_cpu_poll *poll, int32_t reader, ty_pipe *pipe, const uint8_t *from,
                      uint64_t bytes, uint64_t total);

/* The slot to read, or NULL with the miss noted. `total` may be NULL. */
const uint8_t *ty_cpu_chunk_in(ty_cpu_poll *poll, int32_t writer, const ty_pipe *pipe,
                               uint64_t *total);
void ty_cpu_free_slot(ty_cpu_poll *poll, int32_t writer, ty_pipe *pipe);

#endif

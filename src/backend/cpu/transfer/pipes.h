/* Writing and reading a pipe's next chunk. None of these waits. */
#ifndef TY_BACKEND_CPU_TRANSFER_PIPES_H
#define TY_BACKEND_CPU_TRANSFER_PIPES_H

#include "backend/cpu/transfer/steps.h"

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

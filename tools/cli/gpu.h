/* The little that the command asks of the CUDA driver itself. Errors go to rig_fail. Nothing here
 * may be called unless the library has found a GPU. */
#ifndef TY_CLI_GPU_H
#define TY_CLI_GPU_H

#include "cli/machine.h"

/* Fills in the driver's version, the cache's size, peer access and MPS. */
void cli_gpu_survey(cli_machine *machine);

/* A kernel that reads memory and one that only takes time, in the calling thread's context. Loading
 * and unloading wait for every kernel in that context. */
typedef struct cli_gpu_reader {
    void *module, *function, *hold;
} cli_gpu_reader;

void cli_gpu_reader_load(cli_gpu_reader *reader);
void cli_gpu_reader_unload(cli_gpu_reader *reader);
void cli_gpu_read(const cli_gpu_reader *reader, void *memory, uint64_t bytes, void *stream);
void cli_gpu_hold(const cli_gpu_reader *reader, uint64_t nanoseconds, void *stream);

#endif

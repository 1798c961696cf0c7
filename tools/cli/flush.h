/* Empties a device's L2 cache by reading other memory. Writing would leave the cache full of dirty
 * lines, and the call being timed would pay for storing them. */
#ifndef TY_CLI_FLUSH_H
#define TY_CLI_FLUSH_H

#include "cli/gpu.h"
#include "rig/device.h"

typedef struct cli_flush {
    const rig_device *device;
    void *memory;
    uint64_t bytes;
    cli_gpu_reader reader;
} cli_flush;

/* How much to read. The machine matters only for a GPU. */
uint64_t cli_flush_bytes(int32_t device, const cli_machine *machine);

/* Both drain the device. */
void cli_flush_create(cli_flush *flush, const rig_device *device, uint64_t bytes, void *stream);
void cli_flush_destroy(cli_flush *flush);

void cli_flush_run(const cli_flush *flush, void *stream);

#endif

/* What this machine offers. */
#ifndef TY_CLI_MACHINE_H
#define TY_CLI_MACHINE_H

#include "cli/cli.h"
#include "tokenyard.h"

#define CLI_MAX_GPUS 64

typedef struct cli_machine {
    ty_device_info cpu;
    int32_t cores;         /* that this process may use */
    uint64_t memory_bytes; /* likewise */

    int32_t gpus;
    char no_gpu[512]; /* why there is none, and what to do */
    ty_device_info gpu[CLI_MAX_GPUS];
    uint64_t peers[CLI_MAX_GPUS]; /* bit j of word i: GPU i can map the memory of GPU j */
    int32_t l2_bytes;             /* of GPU 0 */
    int32_t driver_version;       /* as CUDA counts: 12040 is 12.4 */
    bool mps;                     /* processes can share a GPU without taking time slices */
} cli_machine;

#endif

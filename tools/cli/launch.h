/* The command never loads MPI. What needs it is a program of its own, which lies beside it. */
#ifndef TY_CLI_LAUNCH_H
#define TY_CLI_LAUNCH_H

#include <limits.h>

#include "cli/timing.h"
#include "rig/ranks.h"

#define CLI_INSTALL_MPI "install Open MPI (apt install libopenmpi-dev openmpi-bin)"

struct cli_workload;

/* What that program gives a benchmark whose ranks are a launcher's processes. */
typedef struct cli_launch {
    rig_launch world;
    int32_t local_rank, local_ranks; /* on this host */
    /* Collective: times the workload over MPI, and returns the elements that it got wrong. */
    uint64_t (*time_baseline)(const struct cli_workload *workload, cli_times times[2]);
    void (*end_all)(int status); /* does not return */
} cli_launch;

/* cli_bench, as one of those processes. */
int cli_bench_launched(int argc, char **argv, const cli_launch *launch);

/* How many processes mpirun or srun says that it has started. 1 if there is no sign of either. */
int32_t cli_launched_processes(void);

/* If the program was not built, says that `user` needs it, and what to install. */
bool cli_find_mpi_program(char path[PATH_MAX], const char *user);

/* Hands this process over to the program. Returns only if that fails, with a message. */
void cli_become_mpi_program(int argc, char **argv);

#endif

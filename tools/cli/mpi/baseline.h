/* One rank of `tokenyard bench --baseline mpi`, timed and checked as the library's ranks are. */
#ifndef TY_CLI_MPI_BASELINE_H
#define TY_CLI_MPI_BASELINE_H

#include "cli/timing.h"
#include "cli/workload.h"

/* Collective. Every rank gets the times, and the number of wrong elements on all ranks. */
uint64_t cli_time_baseline(const cli_workload *workload, cli_times times[2]);

#endif

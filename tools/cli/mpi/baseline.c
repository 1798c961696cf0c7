#include "cli/mpi/baseline.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "cli/flush.h"
#include "cli/mpi/exchange.h"
#include "rig/ranks.h"

typedef struct mpi_rank {
    const cli_workload *workload;
    rig_plan expected;
    rig_verdict verdict;
    cli_exchange *exchange;
    cli_flush flush;
    cli_progress progress;

    uint16_t *tokens, *results, *sums;
    uint8_t *received; /* all the arrays of `output` */
    size_t received_bytes, sums_bytes;
    ty_dispatch_output output;
} mpi_rank;

static void prepare(mpi_rank *self, int rank)
{
    const cli_workload *workload = self->workload;
    const rig_plan *plan = &self->expected;
    rig_plan_create(&self->expected, &workload->routing, rank);
    cli_flush_create(&self->flush, rig_device_open(TY_DEVICE_CPU, 0),
                     cli_flush_bytes(TY_DEVICE_CPU, NULL), NULL);
    self->exchange = cli_exchange_create(&workload->options, plan->expert_rank, plan->expert_local,
                                         plan->arrivals, plan->rows);

    size_t row_bytes = (size_t)workload->options.hidden * sizeof(uint16_t);
    self->sums_bytes = (size_t)plan->tokens * row_bytes;
    self->received_bytes = cli_received_bytes(workload, plan);
    self->tokens = cli_allocate(self->sums_bytes, 1);
    self->sums = cli_allocate(self->sums_bytes, 1);
    self->results = cli_allocate((size_t)plan->rows, row_bytes);
    self->received = cli_allocate(self->received_bytes, 1);
    self->output = cli_received_in(workload, plan, self->received);
    rig_dispatch_fill(plan, &workload->dispatch, &TY_INIT(ty_dispatch_input, .rows = self->tokens));
    rig_combine_fill(plan, &workload->combine, &TY_INIT(ty_combine_input, .rows = self->results),
                     &TY_INIT(ty_combine_output, .rows = NULL));
}

static void finish(mpi_rank *self)
{
    cli_exchange_destroy(self->exchange);
    cli_flush_destroy(&self->flush);
    rig_plan_destroy(&self->expected);
    free(self->tokens);
    free(self->sums);
    free(self->results);
    free(self->received);
}

static double run_once(mpi_rank *self, int kind)
{
    const cli_workload *workload = self->workload;
    size_t first = (size_t)workload->firsts[self->expected.rank] * (size_t)workload->options.top_k;
    cli_flush_run(&self->flush, NULL);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = rig_seconds();
    if (kind == TY_KIND_DISPATCH)
        cli_exchange_dispatch(self->exchange, workload->ids + first, workload->weights + first,
                              self->tokens, &self->output);
    else
        cli_exchange_combine(self->exchange, self->results, self->sums);
    double mine = rig_seconds() - start, slowest = 0;
    MPI_Allreduce(&mine, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return slowest;
}

static void poison(mpi_rank *self, int kind)
{
    if (kind == TY_KIND_DISPATCH)
        memset(self->received, CLI_POISON, self->received_bytes);
    else
        memset(self->sums, CLI_POISON, self->sums_bytes);
}

static void check(mpi_rank *self, int kind)
{
    if (kind == TY_KIND_DISPATCH)
        rig_dispatch_check(&self->expected, &self->workload->dispatch, &self->output,
                           &self->verdict);
    else
        rig_combine_check(&self->expected, &self->workload->combine,
                          &TY_INIT(ty_combine_output, .rows = self->sums), &self->verdict);
}

static cli_times time_call(mpi_rank *self, int kind)
{
    poison(self, kind);
    run_once(self, kind);
    check(self, kind);

    int32_t runs = cli_runs_for(self->workload->options.iterations, run_once(self, kind));
    double *seconds = cli_allocate((size_t)runs, sizeof *seconds);
    for (int32_t run = 0; run < runs; run++) {
        if (self->expected.rank == 0)
            cli_progress_show(&self->progress, "timing MPI's %s, run %d of %d",
                              kind == TY_KIND_DISPATCH ? "dispatch" : "combine", run + 1, runs);
        if (run == runs - 1)
            poison(self, kind);
        seconds[run] = run_once(self, kind);
    }
    check(self, kind);
    cli_times times = cli_times_of(seconds, runs);
    free(seconds);
    return times;
}

uint64_t cli_time_baseline(const cli_workload *workload, cli_times times[2])
{
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    mpi_rank self = {.workload = workload, .progress = cli_progress_start()};
    prepare(&self, rank);
    for (int kind = 0; kind < TY_KINDS; kind++)
        times[kind] = time_call(&self, kind);
    cli_progress_end(&self.progress);
    if (self.verdict.wrong)
        cli_error("MPI rank %d: %s", rank, self.verdict.first);
    uint64_t wrong = 0;
    MPI_Allreduce(&self.verdict.wrong, &wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    finish(&self);
    return wrong;
}

#include <inttypes.h>
#include <stdio.h>

#include "cli/baseline.h"
#include "cli/launch.h"
#include "cli/layer.h"
#include "cli/report.h"
#include "cli/survey.h"

static void print_notes(const cli_workload *workload, const cli_machine *machine,
                        const cli_result *result)
{
    const cli_options *options = &workload->options;
    if (options->json && options->device == TY_DEVICE_CUDA && options->processes &&
        cli_ranks_here(options) > workload->devices && !machine->mps)
        cli_error("note: processes share a GPU without MPS, so the times measure its time slices");
    if (result->group.islands == 1 && (options->route || options->hooks.open_transport))
        cli_error("note: the ranks are one island, so --route and --shuffle change nothing; "
                  "add --hosts 2");
}

static int run_once(const cli_workload *workload, const cli_machine *machine, bool is_first)
{
    const cli_options *options = &workload->options;
    char message[RIG_MESSAGE_BYTES];
    cli_result result;
    if (!cli_measure(workload, &result, message)) {
        cli_error("%s", message);
        if (options->launch)
            options->launch->end_all(CLI_FAILED);
        return CLI_FAILED;
    }
    if (options->baseline && !cli_baseline_run(workload, result.baseline))
        return CLI_FAILED;
    if (options->launch && options->launch->world.rank != 0)
        return CLI_OK;

    if (options->json)
        cli_report_json(workload, &result);
    else if (options->sweep)
        cli_report_budget(workload, machine, &result, is_first);
    else
        cli_report_table(workload, machine, &result);
    fflush(stdout);
    if (is_first)
        print_notes(workload, machine, &result);
    if (!result.verdict.wrong)
        return CLI_OK;
    cli_error("%" PRIu64 " elements are wrong. The first: %s", result.verdict.wrong,
              result.verdict.first);
    return CLI_FAILED;
}

static int worst_of(int status, const cli_launch *launch)
{
    int all[TY_MAX_RANKS];
    launch->world.all_gather(&status, all, sizeof status);
    for (int32_t rank = 0; rank < launch->world.ranks; rank++)
        status = TY_MAX(status, all[rank]);
    return status;
}

/* From a rank's whole share of its GPU down to one SM. */
static int sweep(cli_workload *workload, const cli_machine *machine)
{
    cli_options *options = &workload->options;
    int32_t sharers = cli_sharers(workload);
    int32_t most = TY_MAX(1, machine->gpu[0].sms / (options->hooks.take_turns ? 1 : sharers));
    most -= sharers > 1 && !options->hooks.take_turns && most > 2 ? most % 2 : 0; /* in pairs */
    most = options->launch ? worst_of(most, options->launch) : most; /* so all run as often */
    int status = CLI_OK;
    for (options->sms = most; options->sms && status == CLI_OK;) {
        status = run_once(workload, machine, options->sms == most);
        status = options->launch ? worst_of(status, options->launch) : status;
        options->sms = options->sms > 1 ? 1 << (31 - __builtin_clz((unsigned)options->sms - 1)) : 0;
    }
    return status;
}

static int run(cli_workload *workload, const cli_machine *machine)
{
    return workload->options.sweep ? sweep(workload, machine) : run_once(workload, machine, true);
}

#define READY (-1)

/* READY, or the exit status if there is nothing to run. */
static int prepare(int argc, char **argv, const cli_launch *launch, cli_machine *machine,
                   cli_workload *workload)
{
    cli_options options;
    if (!cli_options_parse(argc, argv, &options))
        return CLI_USAGE;
    if (options.help) {
        cli_options_help();
        return CLI_OK;
    }
    if (options.baseline && !launch && !cli_baseline_exists())
        return CLI_USAGE;

    options.launch = launch;
    cli_machine_survey(machine);
    bool forks = options.processes && !launch;
    if (options.device != TY_DEVICE_CPU && !cli_machine_survey_gpus(machine, forks))
        return CLI_FAILED;
    return cli_workload_create(workload, &options, machine) ? READY : CLI_USAGE;
}

int cli_bench(int argc, char **argv)
{
    if (cli_layer_is_wanted(argc, argv))
        return cli_layer(argc, argv);
    if (cli_launched_processes() > 1) {
        cli_become_mpi_program(argc, argv);
        return CLI_USAGE;
    }
    cli_machine machine;
    cli_workload workload = {0};
    int status = prepare(argc, argv, NULL, &machine, &workload);
    if (status == READY)
        status = run(&workload, &machine);
    cli_workload_destroy(&workload);
    return status;
}

/* Rank 0 prepares first, so that what is wrong everywhere is said once. */
int cli_bench_launched(int argc, char **argv, const cli_launch *launch)
{
    cli_machine machine = {0};
    cli_workload workload = {0};
    int status = READY;
    for (int turn = 0; turn < 2 && status == READY; turn++) {
        if ((launch->world.rank > 0) == turn)
            status = prepare(argc, argv, launch, &machine, &workload);
        status = worst_of(status, launch);
    }
    if (status == READY)
        status = run(&workload, &machine);
    cli_workload_destroy(&workload);
    return status;
}

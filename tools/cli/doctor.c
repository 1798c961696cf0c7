/* `tokenyard doctor`: what this machine offers, what the library will use, and proof that it works.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/doctor_deep_ep.h"
#include "cli/doctor_json.h"
#include "cli/doctor_lines.h"
#include "cli/doctor_network.h"
#include "cli/flags.h"
#include "cli/measure.h"
#include "cli/survey.h"

/* A rank holds a descriptor for each peer while a group forms; threads share one limit. */
#define AMPLE_DESCRIPTORS 1024

/* Windows are anonymous files, so the size of /dev/shm does not matter, but these limits do. */
static void describe_limits(const cli_machine *machine)
{
    rlim_t file = limit_of(RLIMIT_FSIZE), space = limit_of(RLIMIT_AS);
    uint64_t most = TY_MIN(TY_MIN(file, space), machine->memory_bytes);
    printf(LABEL "up to %s, whatever the size of /dev/shm\n", "shared memory",
           cli_size_of((double)most).text);
    if (file < AMPLE_WINDOW_BYTES)
        advise("The file size limit applies to windows. Raise it: ulimit -f unlimited");
    if (space != RLIM_INFINITY)
        advise("Every rank maps every window, and address space is limited: ulimit -v unlimited");

    rlim_t descriptors = limit_of(RLIMIT_NOFILE);
    printf(LABEL "%" PRIu64 " a process\n", "descriptors", (uint64_t)descriptors);
    if (descriptors < AMPLE_DESCRIPTORS)
        advise("Large groups need more while they form. Raise the limit: ulimit -n 4096");
}

static void describe_cpu(const cli_machine *machine)
{
    puts("\nCPU");
    printf(LABEL "%s\n", "model", machine->cpu.name);
    printf(LABEL "%s\n", "path", machine->cpu.path);
    printf(LABEL "%d\n", "cores", machine->cores);
    if (machine->cores < 2)
        advise("Ranks will wait for the one core. That works, but slowly.");
    describe_limits(machine);
}

static void describe_peers(const cli_machine *machine)
{
    bool complete = true;
    for (int32_t from = 0; from < machine->gpus; from++) {
        if (__builtin_popcountll(machine->peers[from]) == machine->gpus)
            continue;
        printf(LABEL "GPU %d cannot reach", complete ? "peer access" : "", from);
        for (int32_t to = 0; to < machine->gpus; to++)
            if (!(machine->peers[from] >> to & 1))
                printf(" %d", to);
        putchar('\n');
        complete = false;
    }
    if (complete)
        printf(LABEL "%s\n", "peer access",
               machine->gpus > 1 ? "between all GPUs" : "not needed with one GPU");
    else
        advise("A group across those GPUs uses pinned host memory, at the speed of PCIe. See "
               "nvidia-smi topo -p2p r, and choose GPUs with CUDA_VISIBLE_DEVICES.");
}

/* For a rank on each GPU of this host, or of a usual one if it has but one, and of two such hosts.
 */
static void describe_budgets(const cli_machine *machine)
{
    const ty_device_info *gpu = &machine->gpu[0];
    if (gpu->link_gbs > 0)
        printf(LABEL "%.0f GB/s each way\n", "NVLink", gpu->link_gbs);
    else
        printf(LABEL "%s\n", "NVLink", "unknown: no link is up, or there is no libnvidia-ml.so.1");
    for (int32_t hosts = 1; hosts <= 2; hosts++) {
        ty_traffic traffic = TY_INIT(ty_traffic, .sms = TY_MAX(1, gpu->sms / 3), .hosts = hosts,
                                     .ranks = hosts * (machine->gpus > 1 ? machine->gpus : 8),
                                     .num_experts = 256, .top_k = 8, .link_gbs = gpu->link_gbs);
        ty_budget budget = {.size = sizeof budget};
        rig_require(ty_sm_budget(&traffic, &budget), "working out an SM budget");
        printf(LABEL "%d of %d for %d GPUs on %s: %s\n", hosts == 1 ? "SM budget" : "", budget.sms,
               gpu->sms, traffic.ranks, hosts == 1 ? "one host" : "two hosts", budget.reason);
    }
    printf(LABEL "%s\n", "", "Small batches take half of the GPU, or of a rank's share of it.");
}

static void describe_cuda(const cli_machine *machine)
{
    puts("\nCUDA");
#ifdef TY_HAS_CUDA
    printf(LABEL "%s\n", "build", "has the CUDA back end");
#else
    printf(LABEL "%s\n", "build", "has no CUDA back end");
#endif
    if (!machine->gpus) {
        printf(LABEL "%s\n", "GPUs", "none that can be used");
        advise(machine->no_gpu);
        return;
    }
    printf(LABEL "for CUDA %d.%d\n", "driver", machine->driver_version / 1000,
           machine->driver_version % 1000 / 10);
    for (int32_t index = 0; index < machine->gpus; index++) {
        const ty_device_info *gpu = &machine->gpu[index];
        printf("  GPU %-11d%s, %d SMs, %s, path %s\n", index, gpu->name, gpu->sms,
               cli_size_of((double)gpu->memory_bytes).text, gpu->path);
    }
    describe_peers(machine);
    describe_budgets(machine);
    printf(LABEL "%s\n", "MPS", machine->mps ? "on" : "off");
    if (!machine->mps)
        advise("Only processes that share a GPU need it. For those: nvidia-cuda-mps-control -d");
}

/* Processes, because passing windows between them is what a container is likeliest to forbid. The
 * network gets threads: this process has opened the NICs, so its children could not use them. */
static bool try_exchange(const cli_machine *machine, int32_t device, int32_t hosts)
{
    cli_options options = cli_default_options;
    options.device = device;
    options.hosts = hosts;
    options.processes = hosts == 1;
    options.ranks = options.top_k = 2;
    options.tokens = options.experts = 16;
    options.hidden = 256;
    options.iterations = 1;

    cli_workload workload;
    if (!cli_workload_create(&workload, &options, machine))
        return false;
    char message[RIG_MESSAGE_BYTES];
    cli_result result;
    bool ran = cli_measure(&workload, &result, message);
    cli_workload_destroy(&workload);

    printf(LABEL, hosts > 1 ? "network" : cli_devices[device]);
    if (!ran)
        printf("FAILED: %s\n", message);
    else if (result.verdict.wrong)
        printf("WRONG: %s\n", result.verdict.first);
    else if (hosts > 1)
        printf("exact, over %s on %s\n", result.group.network_provider,
               result.group.network_interface);
    else
        printf("exact, by path %s with windows in %s memory\n", result.group.path,
               cli_memories[result.group.window_memory]);
    return ran && !result.verdict.wrong;
}

static bool try_network(const cli_machine *machine, const ty_fabric_choice *network)
{
    puts("\nThe same between two islands");
    fflush(stdout);
    setenv("TOKENYARD_PROVIDER", network->provider, 1); /* or one host would keep to TCP */
    return try_exchange(machine, TY_DEVICE_CPU, 2);
}

int cli_doctor(int argc, char **argv)
{
    bool json = false, help = false;
    const cli_flag flags[] = {{"json", .on = &json}, {"help", .on = &help}};
    const char *stray;
    if (!cli_flags_parse(argc, argv, flags, CLI_COUNT(flags), &stray))
        return CLI_USAGE;
    if (stray) {
        cli_error("doctor takes no arguments, but got '%s'", stray);
        return CLI_USAGE;
    }
    if (help) {
        puts("usage: tokenyard doctor [--json]\n\n"
             "Says what this machine offers, what the library will use and what to do about\n"
             "anything missing, then tries each device, each pair of GPUs and the network. Exits\n"
             "with 1 if a trial fails. --json prints all that as one object, for a report.");
        return CLI_OK;
    }
    cli_capture capture;
    if (json && !cli_capture_report(&capture))
        return CLI_FAILED;

    cli_machine machine;
    cli_machine_survey(&machine);
    bool ok = cli_machine_survey_gpus(&machine, true);
    printf("Tokenyard %s\n", ty_version());
    describe_cpu(&machine);
    describe_cuda(&machine);
    ty_fabric_choice network;
    bool has_network = cli_describe_network(&machine, &network);
    cli_describe_deep_ep();

    puts("\nA dispatch and a combine between two processes");
    fflush(stdout);
    ok &= try_exchange(&machine, TY_DEVICE_CPU, 1);
    fflush(stdout);
    if (machine.gpus)
        ok &= try_exchange(&machine, TY_DEVICE_CUDA, 1);
    cli_pairs pairs;
    ok &= cli_try_pairs(&machine, &pairs);
    if (has_network)
        ok &= try_network(&machine, &network);
    if (ok)
        printf("\nTokenyard works here, on %s.\n",
               machine.gpus ? "the GPU and the CPU" : "the CPU only");
    if (json)
        ok &= cli_print_report_json(&capture, &machine, &pairs, ok);
    free(pairs.at);
    return ok ? CLI_OK : CLI_FAILED;
}

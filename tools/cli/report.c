#include "cli/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "cli/quote.h"

#define MICROSECONDS 1e6

static const char *plural(int32_t count)
{
    return count == 1 ? "" : "s";
}

static double ratio(double value, double base)
{
    return base > 0 ? value / base : 0;
}

static double total(const cli_times *times)
{
    return times[CLI_DISPATCH].median + times[CLI_COMBINE].median;
}

/* One rank's, over links of either kind. */
static double gbs(const cli_result *result, int call, int32_t ranks)
{
    const cli_traffic *traffic = &result->traffic[call];
    double seconds = result->moving[call];
    return ratio((double)(traffic->island_bytes + traffic->network_bytes) / ranks, seconds) / 1e9;
}

/* Prints them between commas, and returns the first, or -1. */
static int32_t list_late_ranks(const cli_result *result, int32_t ranks, const char *opening)
{
    int32_t first = -1;
    for (int32_t rank = 0; rank < ranks; rank++)
        if (result->lateness[CLI_DISPATCH].is_late[rank] ||
            result->lateness[CLI_COMBINE].is_late[rank]) {
            printf("%s%d", first < 0 ? opening : ", ", rank);
            first = first < 0 ? rank : first;
        }
    return first;
}

static void print_setting(const cli_workload *workload, const cli_machine *machine,
                          const cli_result *result)
{
    const cli_options *options = &workload->options;
    const ty_group_info *group = &result->group;
    if (options->device == TY_DEVICE_CUDA)
        printf("Device    %d x %s, path %s, %d of %d SMs a rank\n", workload->devices,
               machine->gpu[0].name, group->path, group->sms, machine->gpu[0].sms);
    else
        printf("Device    %s, path %s, %d core%s\n", machine->cpu.name, group->path, machine->cores,
               plural(machine->cores));
    printf("Workload  %d rank%s as %s, %d token%s each, hidden %d, top-%d of %d experts, %s "
           "routing\n",
           options->ranks, plural(options->ranks), options->processes ? "processes" : "threads",
           options->tokens, plural(options->tokens), options->hidden, options->top_k,
           options->experts, workload->router == CLI_FILE ? "recorded" : options->routing);
    static const char *const outgoing[] = {[CLI_BF16] = "BF16",
                                           [CLI_FP8] = "BF16 cast to FP8",
                                           [CLI_MXFP8] = "BF16 cast to MXFP8",
                                           [CLI_NVFP4] = "BF16 cast to NVFP4"};
    printf("Calls     %s out, BF16 back, layout %s, sum %s%s\n", outgoing[options->dtype],
           cli_layouts[options->layout], cli_sums[options->sum],
           options->in_place ? ", in place" : "");
    printf("Window    %s a rank in %s memory: %d lanes of %d token%s\n",
           cli_size_of((double)group->window_bytes).text, cli_memories[group->window_memory],
           group->lanes, options->max_tokens, plural(options->max_tokens));
    if (*group->fallback)
        printf("Fallback  %s\n", group->fallback);
    if (group->islands > 1)
        printf("Network   %d islands, route %s, provider %s on %s, from %s memory%s\n",
               group->islands, cli_routes[group->route], group->network_provider,
               group->network_interface, cli_memories[group->network_memory],
               options->hooks.open_transport ? ", shuffled" : "");
    static const char *const timings[] = {
        [CLI_TURNS] = "in turns: all send halves, then all receive halves, divided by the ranks",
        [CLI_TOGETHER] = "together: whole calls side by side, until the last rank ends",
        [CLI_LAST] = "last: one rank's whole call, after the other ranks' send halves"};
    printf("Timing    %s\n", timings[options->timing]);
}

static void print_times(const char *name, const cli_times *times)
{
    printf("%-13s %11.1f %11.1f %11.1f %5d", name, times->median * MICROSECONDS,
           times->fastest * MICROSECONDS, times->slowest * MICROSECONDS, times->runs);
}

static void print_call(const char *name, int call, int copy, int32_t ranks,
                       const cli_result *result)
{
    double bytes = (double)result->traffic[call].bytes / ranks;
    double seconds = result->times[call].median, bare = result->times[copy].median;
    print_times(name, &result->times[call]);
    printf(" %9s %10.1f %7.2f\n", cli_size_of(bytes).text, bare * MICROSECONDS,
           ratio(seconds, bare));
}

static void print_link(uint64_t bytes, int32_t ranks, double seconds)
{
    double share = (double)bytes / ranks;
    printf(" %11s %8.2f", cli_size_of(share).text, ratio(share, seconds) / 1e9);
}

/* Rows that stay on their rank cross no link, so they get no bandwidth. */
static void print_links(const char *name, int call, int32_t ranks, const cli_result *result)
{
    const cli_traffic *traffic = &result->traffic[call];
    printf("%-13s %11s", name, cli_size_of((double)traffic->own_bytes / ranks).text);
    print_link(traffic->island_bytes, ranks, result->moving[call]);
    print_link(traffic->network_bytes, ranks, result->moving[call]);
    printf(" %10" PRIu64 " %13" PRIu64 "\n", traffic->link_rows, traffic->network_rows);
}

static double share_of_peak(const cli_result *result, const cli_link *link, int call)
{
    return ratio((double)link->bytes[call], result->moving[call] * link->peak);
}

static void print_peaks(const cli_result *result)
{
    printf("\n%-13s %11s %11s %11s\n", "link of rank", "peak GB/s", "dispatch", "combine");
    for (const cli_link *link = result->links; link < result->links + result->num_links; link++)
        printf("%-13d %11.1f %10.0f%% %10.0f%%\n", link->rank, link->peak / 1e9,
               100 * share_of_peak(result, link, CLI_DISPATCH),
               100 * share_of_peak(result, link, CLI_COMBINE));
}

static void print_split(const char *name, int call, const cli_options *options,
                        const cli_result *result)
{
    const cli_lateness *lateness = &result->lateness[call];
    printf("%-13s %11.1f %11.1f %13.1f", name, lateness->skew * MICROSECONDS,
           result->moving[call] * MICROSECONDS, lateness->longest_wait * MICROSECONDS);
    if (options->late.given)
        printf(" %15.1f", result->on_time[call].median * MICROSECONDS);
    putchar('\n');
}

static void print_lateness(const cli_options *options, const cli_result *result)
{
    printf("\n%-13s %11s %11s %13s%s\n", "", "late us", "moving us", "longest wait",
           options->late.given ? "  without --late" : "");
    print_split("dispatch", CLI_DISPATCH, options, result);
    print_split("combine", CLI_COMBINE, options, result);
    if (list_late_ranks(result, options->ranks, "Late ranks: ") >= 0)
        puts(". Bandwidths leave out the wait for them.");
    else if (options->late.given)
        puts("No rank was found late. That takes 3 ranks, 5 runs and a delay above the noise.");
}

static void print_network_caveats(const cli_options *options, const cli_result *result)
{
    if (result->group.islands == 1)
        return;
    if (cli_ranks_here(options) == options->ranks)
        puts("The islands share a host: their network is its loopback, driven by its own cores.");
    if (options->hooks.open_transport)
        puts("The shuffling transport delays writes on purpose, so the times mean nothing.");
    if (options->baseline && !options->launch && options->hosts < options->ranks)
        puts("MPI used TCP even within an island, where Tokenyard used shared memory.");
}

static void print_caveats(const cli_workload *workload, const cli_machine *machine)
{
    const cli_options *options = &workload->options;
    if (options->device == TY_DEVICE_CPU) {
        if (options->timing == CLI_TOGETHER && cli_ranks_here(options) > machine->cores)
            puts("Ranks outnumber cores, so the times include waiting for one.");
        return;
    }
    if (cli_ranks_here(options) <= workload->devices)
        return;
    puts("Ranks share a GPU: this measures memory traffic and signalling, not NVLink or PCIe.");
    if (options->processes && !machine->mps)
        puts("Without MPS, processes get the GPU in time slices, and these times measure the "
             "slices.\nStart it with nvidia-cuda-mps-control -d, or leave out --processes.");
}

void cli_report_table(const cli_workload *workload, const cli_machine *machine,
                      const cli_result *result)
{
    const cli_options *options = &workload->options;
    print_setting(workload, machine, result);
    printf("\n%-13s %11s %11s %11s %5s %9s %10s %7s\n", "", "median us", "fastest", "slowest",
           "runs", "bytes", "copy us", "x copy");
    print_call("dispatch", CLI_DISPATCH, CLI_DISPATCH_COPY, options->ranks, result);
    print_call("combine", CLI_COMBINE, CLI_COMBINE_COPY, options->ranks, result);
    if (options->baseline) {
        print_times("MPI dispatch", &result->baseline[CLI_DISPATCH]);
        putchar('\n');
        print_times("MPI combine", &result->baseline[CLI_COMBINE]);
        putchar('\n');
    }
    if (options->timing == CLI_TOGETHER)
        print_lateness(options, result);
    printf("\n%-13s %11s %11s %8s %11s %8s %10s %13s\n", "", "own rank", "island", "GB/s",
           "network", "GB/s", "link rows", "network rows");
    print_links("dispatch", CLI_DISPATCH, options->ranks, result);
    print_links("combine", CLI_COMBINE, options->ranks, result);
    if (result->num_links)
        print_peaks(result);
    if (options->baseline)
        printf("\nDispatch plus combine is %.2f times as fast as over MPI_Alltoallv.",
               ratio(total(result->baseline), total(result->times)));
    printf("\nWrong elements: %" PRIu64 ", checked before the timing and after it.\n",
           result->verdict.wrong);
    puts("Bytes and GB/s are one rank's, and rows are all ranks'. L2 is flushed before each run.");
    print_caveats(workload, machine);
    print_network_caveats(options, result);
}

void cli_report_budget(const cli_workload *workload, const cli_machine *machine,
                       const cli_result *result, bool is_first)
{
    int32_t ranks = workload->options.ranks;
    if (is_first) {
        print_setting(workload, machine, result);
        print_caveats(workload, machine);
        printf("\n%5s %12s %8s %12s %8s %6s\n", "SMs", "dispatch us", "GB/s", "combine us", "GB/s",
               "wrong");
    }
    printf("%5d %12.1f %8.2f %12.1f %8.2f %6" PRIu64 "\n", result->group.sms,
           result->times[CLI_DISPATCH].median * MICROSECONDS, gbs(result, CLI_DISPATCH, ranks),
           result->times[CLI_COMBINE].median * MICROSECONDS, gbs(result, CLI_COMBINE, ranks),
           result->verdict.wrong);
}

static void print_links_json(const cli_result *result)
{
    printf("\"links\": [");
    for (const cli_link *link = result->links; link < result->links + result->num_links; link++)
        printf("%s{\"rank\": %d, \"peak_gbs\": %.4g, \"dispatch_share\": %.4g, "
               "\"combine_share\": %.4g}",
               link == result->links ? "" : ", ", link->rank, link->peak / 1e9,
               share_of_peak(result, link, CLI_DISPATCH), share_of_peak(result, link, CLI_COMBINE));
    printf("], \"fallback\": ");
    cli_print_quoted(result->group.fallback, CLI_JSON);
    printf(", ");
}

static void print_traffic_json(const char *call, const cli_traffic *traffic)
{
    const struct {
        const char *name;
        uint64_t value;
    } keys[] = {
        {"link_rows", traffic->link_rows},           {"network_rows", traffic->network_rows},
        {"network_writes", traffic->network_writes}, {"bytes", traffic->bytes},
        {"own_bytes", traffic->own_bytes},           {"island_bytes", traffic->island_bytes},
        {"network_bytes", traffic->network_bytes}};
    for (size_t index = 0; index < CLI_COUNT(keys); index++)
        printf("\"%s_%s\": %" PRIu64 ", ", call, keys[index].name, keys[index].value);
}

static void print_split_json(const char *name, int call, const cli_options *options,
                             const cli_result *result)
{
    const cli_lateness *lateness = &result->lateness[call];
    printf("\"%s_late_us\": %.3f, \"%s_moving_us\": %.3f, \"%s_wait_us\": %.3f, ", name,
           lateness->skew * MICROSECONDS, name, result->moving[call] * MICROSECONDS, name,
           lateness->longest_wait * MICROSECONDS);
    printf("\"%s_gbs\": %.4g, ", name, gbs(result, call, options->ranks));
    if (options->late.given)
        printf("\"%s_on_time_us\": %.3f, ", name, result->on_time[call].median * MICROSECONDS);
}

void cli_report_json(const cli_workload *workload, const cli_result *result)
{
    const cli_options *options = &workload->options;
    const ty_group_info *group = &result->group;
    const cli_times *times = result->times;

    printf("{\"dispatch_us\": %.3f, \"combine_us\": %.3f, \"copy_us\": %.3f, "
           "\"combine_copy_us\": %.3f, ",
           times[CLI_DISPATCH].median * MICROSECONDS, times[CLI_COMBINE].median * MICROSECONDS,
           times[CLI_DISPATCH_COPY].median * MICROSECONDS,
           times[CLI_COMBINE_COPY].median * MICROSECONDS);
    if (options->baseline)
        printf("\"baseline_us\": %.3f, ", total(result->baseline) * MICROSECONDS);
    print_split_json("dispatch", CLI_DISPATCH, options, result);
    print_split_json("combine", CLI_COMBINE, options, result);
    printf("\"late_ranks\": [");
    int32_t late_rank = list_late_ranks(result, options->ranks, "");
    printf("], \"late_rank\": %d, ", late_rank);
    printf("\"wrong\": %" PRIu64 ", \"window_bytes\": %" PRIu64 ", ", result->verdict.wrong,
           group->window_bytes);
    print_traffic_json("dispatch", &result->traffic[CLI_DISPATCH]);
    print_traffic_json("combine", &result->traffic[CLI_COMBINE]);
    print_links_json(result);
    printf("\"hosts\": %d, \"route\": \"%s\", \"provider\": \"%s\", \"shuffled\": %s, ",
           group->islands, group->route ? cli_routes[group->route] : "", group->network_provider,
           group->route && options->hooks.open_transport ? "true" : "false");
    printf("\"device\": \"%s\", \"devices\": %d, \"path\": \"%s\", \"sms\": %d, "
           "\"window_memory\": \"%s\", \"timing\": \"%s\", \"processes\": %s, ",
           cli_devices[options->device], workload->devices, group->path, group->sms,
           cli_memories[group->window_memory], cli_timings[options->timing],
           options->processes ? "true" : "false");
    printf("\"ranks\": %d, \"tokens\": %d, \"max_tokens\": %d, \"hidden\": %d, \"experts\": %d, "
           "\"top_k\": %d, \"routing\": \"%s\", \"seed\": %d, ",
           options->ranks, options->tokens, options->max_tokens, options->hidden, options->experts,
           options->top_k, cli_routers[workload->router], options->seed);
    printf("\"dtype\": \"%s\", \"layout\": \"%s\", \"sum\": \"%s\", \"in_place\": %s}\n",
           cli_dtypes[options->dtype], cli_layouts[options->layout], cli_sums[options->sum],
           options->in_place ? "true" : "false");
}

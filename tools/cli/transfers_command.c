/* The flags of `tokenyard transfers`, and its report. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/flags.h"
#include "cli/options.h"
#include "cli/survey.h"
#include "cli/transfers.h"

#define MOST_MEGABYTES 4096
#define ARRAYS 6 /* of a rank, each of that size: its own and its storages */
#define LONGEST_BURST 8
#define BURST_BYTES (512U << 20) /* a larger transfer needs no burst, whose messages take room */

static void print_help(void)
{
    puts("usage: tokenyard transfers [flags]\n"
         "\n"
         "Starts ranks, and times each transfer against a bare copy that reads and writes as many\n"
         "bytes. Checks every result.\n"
         "\n"
         "  --ranks N          [8; on a CPU, one a core, from 2 to 8]\n"
         "  --megabytes N      of each rank's message, bucket, replicas or rows, in MiB [64]\n"
         "  --room N           MiB that a streamed message passes through [8]\n"
         "  --row-bytes N      of a table, a multiple of 16 [512]\n"
         "  --only NAME        one line of the table\n"
         "  --device cpu|cuda  [cuda, if there is a GPU]\n"
         "  --processes        ranks are processes, not threads\n"
         "  --sms N            SMs that a rank may use [what its links need]\n"
         "  --path NAME        bulk or vector; avx512, avx2 or portable [the best]\n"
         "  --hosts N          cut the ranks into N islands, joined over loopback [1]\n"
         "  --iterations N     timed runs of each [5 to 51, by their length]\n"
         "  --json             print one object instead of the table\n"
         "\n"
         "Exit status: 0 if nothing was wrong, 1 if something was or the run failed, 2 for bad "
         "input.");
}

static bool parse(int argc, char **argv, cli_transfer_options *o, bool *help)
{
    int32_t megabytes = 64, room = 8;
    *o = (cli_transfer_options){.device = CLI_UNSET, .hosts = 1, .row_bytes = 512};
    const cli_flag flags[] = {
        {"ranks", .number = &o->ranks, 2, TY_MAX_RANKS},
        {"megabytes", .number = &megabytes, 1, MOST_MEGABYTES},
        {"room", .number = &room, 1, MOST_MEGABYTES},
        {"row-bytes", .number = &o->row_bytes, 16, TY_MAX_ROW_BYTES - 16},
        {"only", .text = &o->only},
        {"device", .number = &o->device, .words = cli_devices},
        {"processes", .on = &o->processes},
        {"sms", .number = &o->sms, 1, INT32_MAX},
        {"path", .text = &o->hooks.path},
        {"hosts", .number = &o->hosts, 1, TY_MAX_RANKS},
        {"iterations", .number = &o->iterations, 1, 1000000},
        {"json", .on = &o->json},
        {"help", .on = help},
    };
    if (!cli_flags_parse(argc, argv, flags, CLI_COUNT(flags), NULL))
        return false;
    o->bytes = (uint64_t)megabytes << 20;
    o->room = (uint64_t)room << 20;
    bool known = !o->only;
    for (int which = 0; which < CLI_TRANSFERS && !known; which++)
        known = strcmp(o->only, cli_transfer_list[which].name) == 0;
    if (!known)
        return cli_error("--only takes a name from the table, such as all_gather, not '%s'",
                         o->only);
    if (o->row_bytes % 16)
        return cli_error("--row-bytes is %d, but must be a multiple of 16", o->row_bytes);
    return true;
}

static bool fit_machine(cli_transfer_options *o, const cli_machine *machine)
{
    if (o->device == TY_DEVICE_CUDA && !machine->gpus)
        return cli_error("%s", machine->no_gpu);
    if (o->device == CLI_UNSET)
        o->device = machine->gpus ? TY_DEVICE_CUDA : TY_DEVICE_CPU;
    bool on_gpu = o->device == TY_DEVICE_CUDA;
    if (!o->ranks)
        o->ranks = on_gpu ? 8 : TY_MAX(2, TY_MIN(machine->cores, 8));
    o->devices = on_gpu ? TY_MIN(machine->gpus, o->ranks) : 1;
    o->burst = on_gpu ? (int32_t)TY_MAX(1, TY_MIN(BURST_BYTES / o->bytes, LONGEST_BURST)) : 1;
    o->flush_bytes = cli_flush_bytes(o->device, machine);
    if (!cli_machine_has_path(machine, o->device, o->hooks.path))
        return false;
    bool any = false;
    for (int which = 0; which < CLI_TRANSFERS; which++)
        any |= cli_transfer_is_wanted(o, &cli_transfer_list[which]);
    if (!any)
        return cli_error("--only %s does not apply to this device and these hosts", o->only);
    if (o->hosts > o->ranks)
        return cli_error("--hosts is %d, but there are only %d ranks", o->hosts, o->ranks);
    if (o->bytes / (uint64_t)o->row_bytes * (uint64_t)o->ranks > INT32_MAX)
        return cli_error("--row-bytes %d makes a table of over 2^31 rows", o->row_bytes);
    uint64_t rings = 2 * ((uint64_t)o->burst * o->bytes + o->room);
    uint64_t needed = (ARRAYS * o->bytes + rings) * (uint64_t)o->ranks;
    uint64_t there =
        on_gpu ? machine->gpu[0].memory_bytes * (uint64_t)o->devices : machine->memory_bytes;
    return needed <= there ||
           cli_error("this needs about %s, and there are %s; lower --megabytes or --ranks",
                     cli_size_of((double)needed).text, cli_size_of((double)there).text);
}

/* ---- The report ----------------------------------------------------------------------------- */

static void print_json(const cli_transfer_options *o, const cli_transfer_result *result)
{
    printf(
        "{\"device\": \"%s\", \"path\": \"%s\", \"ranks\": %d, \"devices\": %d, \"islands\": %d, "
        "\"bytes\": %" PRIu64 ", \"barrier_us\": %.2f, \"transfers\": {",
        cli_devices[o->device], result->group.path, o->ranks, o->devices, result->group.islands,
        o->bytes, result->barrier.median * 1e6);
    const char *comma = "";
    for (int which = 0; which < CLI_TRANSFERS; which++) {
        cli_times times = result->times[which], copy = result->copies[which];
        if (!times.runs)
            continue;
        printf("%s\"%s\": {\"us\": %.2f, \"fastest_us\": %.2f, \"slowest_us\": %.2f, \"runs\": %d, "
               "\"copy_bytes\": %.0f, \"copy_us\": %.2f, \"of_copy\": %.4f, \"wrong\": %" PRIu64
               "}",
               comma, cli_transfer_list[which].name, times.median * 1e6, times.fastest * 1e6,
               times.slowest * 1e6, times.runs, cli_transfer_list[which].copied(o),
               copy.median * 1e6, copy.median / times.median, result->wrong[which]);
        comma = ", ";
    }
    puts("}}");
}

static void print_table(const cli_transfer_options *o, const cli_machine *machine,
                        const cli_transfer_result *result)
{
    const ty_device_info *device = o->device == TY_DEVICE_CUDA ? &machine->gpu[0] : &machine->cpu;
    printf("%d ranks on %d x %s, path %s, %d island%s, %" PRIu64 " MiB a rank\n\n", o->ranks,
           o->devices, device->name, result->group.path, result->group.islands,
           result->group.islands > 1 ? "s" : "", o->bytes >> 20);
    printf("%-16s%12s%12s%12s%12s%10s\n", "", "time, us", "copy of", "copy, us", "GB/s, all",
           "of copy");
    for (int which = 0; which < CLI_TRANSFERS; which++) {
        double seconds = result->times[which].median, bytes = cli_transfer_list[which].copied(o);
        if (result->times[which].runs)
            printf("%-16s%12.1f%12s%12.1f%12.1f%9.0f%%%s\n", cli_transfer_list[which].name,
                   seconds * 1e6, cli_size_of(bytes).text, result->copies[which].median * 1e6,
                   bytes * o->ranks / seconds / 1e9, 100 * result->copies[which].median / seconds,
                   result->wrong[which] ? "  WRONG" : "");
    }
    printf("%-16s%12.1f\n", "barrier", result->barrier.median * 1e6);
}

static int judge(const cli_transfer_result *result)
{
    bool right = true;
    for (int which = 0; which < CLI_TRANSFERS; which++)
        if (result->wrong[which])
            right = cli_error("%s got %" PRIu64 " elements wrong", cli_transfer_list[which].name,
                              result->wrong[which]);
    return right ? CLI_OK : CLI_FAILED;
}

int cli_transfers(int argc, char **argv)
{
    cli_transfer_options options;
    cli_machine machine;
    bool help = false;
    if (!parse(argc, argv, &options, &help))
        return CLI_USAGE;
    if (help) {
        print_help();
        return CLI_OK;
    }
    cli_machine_survey(&machine);
    if (options.device != TY_DEVICE_CPU && !cli_machine_survey_gpus(&machine, options.processes))
        return CLI_FAILED;
    if (!fit_machine(&options, &machine))
        return CLI_USAGE;

    char message[RIG_MESSAGE_BYTES];
    cli_transfer_result result;
    if (!cli_transfers_measure(&options, &result, message)) {
        cli_error("%s", message);
        return CLI_FAILED;
    }
    if (options.json)
        print_json(&options, &result);
    else
        print_table(&options, &machine, &result);
    return judge(&result);
}

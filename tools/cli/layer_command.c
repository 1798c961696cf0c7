/* The flags of `tokenyard bench --layer`, and its report. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/flags.h"
#include "cli/flush.h"
#include "cli/launch.h"
#include "cli/layer.h"
#include "cli/options.h"
#include "cli/survey.h"
#include "protocol/format.h"

#define WIDEST (1 << 16)

static const char *const formats[] = {[TY_WEIGHTS_BF16] = "bf16", [TY_WEIGHTS_FP8] = "fp8", NULL};
static const char *const ways[CLI_LAYER_WAYS] = {"gemms_alone", "unfused", "fused"};

/* The reference rounds where the kernels do, but a sum that differs a little may round otherwise.
 */
static const double tolerances[] = {[TY_WEIGHTS_BF16] = 0.005, [TY_WEIGHTS_FP8] = 0.023};

static void print_help(void)
{
    puts("usage: tokenyard bench --layer [flags]\n"
         "\n"
         "Times a whole layer of SwiGLU experts on Hopper GPUs, fused and unfused, beside its "
         "GEMMs\n"
         "alone. Checks its results. Tokens are BF16, and pick their experts uniformly.\n"
         "\n"
         "  --ranks N            [one for each GPU]\n"
         "  --tokens N           of each rank [4096]\n"
         "  --max-tokens N       of the group: more go in passes [the tokens]\n"
         "  --hidden N           [7168]\n"
         "  --inner N            an expert's width [2048]\n"
         "  --experts N          of all ranks together [32 for each GPU]\n"
         "  --top-k N            [8]\n"
         "  --weights fp8|bf16   [fp8]\n"
         "  --window-memory device|host\n"
         "  --processes          ranks are processes, not threads\n"
         "  --hosts N            cut the ranks into N islands, joined over loopback [1]\n"
         "  --iterations N       timed runs of each [5 to 51, by their length]\n"
         "  --json               print one object instead of the table\n"
         "\n"
         "Exit status: 0 if nothing was wrong, 1 if something was or the run failed, 2 for bad "
         "input.");
}

bool cli_layer_is_wanted(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--layer") == 0)
            return true;
    return false;
}

static bool parse(int argc, char **argv, cli_layer_options *o, bool *help)
{
    bool layer = false;
    *o = (cli_layer_options){.hosts = 1,
                             .tokens = 4096,
                             .hidden = 7168,
                             .inner = 2048,
                             .top_k = 8,
                             .format = TY_WEIGHTS_FP8};
    const cli_flag flags[] = {
        {"layer", .on = &layer},
        {"ranks", .number = &o->ranks, 1, TY_MAX_RANKS},
        {"tokens", .number = &o->tokens, 1, WIDEST},
        {"max-tokens", .number = &o->max_tokens, 1, WIDEST},
        {"hidden", .number = &o->hidden, 1, WIDEST},
        {"inner", .number = &o->inner, 1, WIDEST},
        {"experts", .number = &o->experts, 1, TY_MAX_EXPERTS},
        {"top-k", .number = &o->top_k, 1, TY_MAX_TOP_K},
        {"weights", .number = &o->format, .words = formats},
        {"window-memory", .number = &o->window_memory, .words = cli_memories},
        {"processes", .on = &o->processes},
        {"hosts", .number = &o->hosts, 1, TY_MAX_RANKS},
        {"iterations", .number = &o->iterations, 1, 1000000},
        {"json", .on = &o->json},
        {"help", .on = help},
    };
    argv[0] = "bench --layer"; /* in messages */
    if (!cli_flags_parse(argc, argv, flags, CLI_COUNT(flags), NULL))
        return false;
    int32_t unit = o->format == TY_WEIGHTS_FP8 ? TY_FP8_GROUP : 8;
    o->max_tokens = o->max_tokens ? o->max_tokens : o->tokens;
    if (o->hidden % unit || o->inner % unit)
        return cli_error("--hidden is %d and --inner is %d, but in %s both must be multiples of %d",
                         o->hidden, o->inner, formats[o->format], unit);
    if (cli_launched_processes() > 1)
        return cli_error("--layer starts its own ranks, on this host: run it without a launcher");
    return true;
}

static bool fit_machine(cli_layer_options *o, const cli_machine *machine)
{
    if (!machine->gpus)
        return cli_error("--layer needs a Hopper GPU: %s", machine->no_gpu);
    o->ranks = o->ranks ? o->ranks : machine->gpus;
    o->devices = TY_MIN(machine->gpus, o->ranks);
    o->experts = o->experts ? o->experts : (32 * o->devices + o->ranks - 1) / o->ranks * o->ranks;
    o->flush_bytes = cli_flush_bytes(TY_DEVICE_CUDA, machine);
    if (o->experts % o->ranks || o->top_k > o->experts)
        return cli_error(
            "--experts is %d, but must be a multiple of the %d ranks, and at least --top-k, %d",
            o->experts, o->ranks, o->top_k);
    if (o->hosts > o->ranks)
        return cli_error("--hosts is %d, but there are only %d ranks", o->hosts, o->ranks);
    /* Three lanes of return slots, and three arrays of rows. */
    double rows = 3.0 * o->ranks * (o->max_tokens + o->tokens) * o->top_k;
    double needed = 1.5 * o->experts * (double)cli_matrix_bytes(o, CLI_UP) + rows * 2 * o->hidden;
    double there = (double)machine->gpu[0].memory_bytes * o->devices;
    return needed <= there ||
           cli_error("this needs about %s, and there are %s; lower --tokens or --experts",
                     cli_size_of(needed).text, cli_size_of(there).text);
}

static void print_json(const cli_layer_options *o, const cli_layer_result *result)
{
    printf("{\"ranks\": %d, \"devices\": %d, \"tokens\": %d, \"hidden\": %d, \"inner\": %d, "
           "\"experts\": %d, "
           "\"top_k\": %d, \"weights\": \"%s\", \"error\": %.3g, \"unequal_tokens\": %" PRId64,
           o->ranks, o->devices, o->tokens, o->hidden, o->inner, o->experts, o->top_k,
           formats[o->format], TY_MIN(result->error, 1e9), result->unequal_tokens);
    for (int32_t way = 0; way < CLI_LAYER_WAYS; way++) {
        cli_times times = result->times[way];
        if (times.runs)
            printf(", \"%s\": {\"us\": %.2f, \"fastest_us\": %.2f, \"slowest_us\": %.2f, \"runs\": "
                   "%d, \"memory_bytes\": %" PRIu64 "}",
                   ways[way], times.median * 1e6, times.fastest * 1e6, times.slowest * 1e6,
                   times.runs, result->memory_bytes[way]);
    }
    puts("}");
}

static void print_table(const cli_layer_options *o, const cli_machine *machine,
                        const cli_layer_result *result)
{
    double operations = 6.0 * o->ranks * o->tokens * o->top_k * o->hidden * o->inner / o->devices;
    printf("%d rank%s on %d x %s, %d tokens each; %s, hidden %d, inner %d, top-%d of %d\n\n",
           o->ranks, o->ranks > 1 ? "s" : "", o->devices, machine->gpu[0].name, o->tokens,
           formats[o->format], o->hidden, o->inner, o->top_k, o->experts);
    printf("%-14s%12s%12s%16s%14s\n", "", "time, us", "of GEMMs", "TFLOP/s a GPU", "works in");
    for (int32_t way = 0; way < CLI_LAYER_WAYS; way++) {
        double seconds = result->times[way].median;
        if (result->times[way].runs)
            printf("%-14s%12.1f%12.2f%16.0f%14s\n", ways[way], seconds * 1e6,
                   seconds / result->times[CLI_GEMMS_ALONE].median, operations / seconds / 1e12,
                   way == CLI_GEMMS_ALONE ? ""
                                          : cli_size_of((double)result->memory_bytes[way]).text);
    }
    printf("\nrelative error %.4f\n", result->error);
}

static int judge(const cli_layer_options *o, const cli_layer_result *result)
{
    bool right = true;
    if (result->error > tolerances[o->format])
        right = cli_error("the relative error is %g, and over %g", result->error,
                          tolerances[o->format]);
    if (result->unequal_tokens)
        right = cli_error("%" PRId64 " tokens of a rank differ between fused and unfused",
                          result->unequal_tokens);
    return right ? CLI_OK : CLI_FAILED;
}

int cli_layer(int argc, char **argv)
{
    cli_layer_options options;
    cli_machine machine;
    bool help = false;
    if (!parse(argc, argv, &options, &help))
        return CLI_USAGE;
    if (help) {
        print_help();
        return CLI_OK;
    }
    cli_machine_survey(&machine);
    if (!cli_machine_survey_gpus(&machine, options.processes))
        return CLI_FAILED;
    if (!fit_machine(&options, &machine))
        return CLI_USAGE;

    char message[RIG_MESSAGE_BYTES];
    cli_layer_result result;
    if (!cli_layer_measure(&options, &result, message)) {
        cli_error("%s", message);
        return CLI_FAILED;
    }
    if (options.json)
        print_json(&options, &result);
    else
        print_table(&options, &machine, &result);
    return judge(&options, &result);
}

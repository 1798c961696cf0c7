#include "cli/options.h"

#include <stdio.h>
#include <stdlib.h>

#include "cli/flags.h"
#include "rig/shuffle.h"

#define MAX_ITERATIONS 1000000
#define MAX_LATE_MICROSECONDS 10000000

const char *const cli_devices[] = {[TY_DEVICE_CPU] = "cpu", [TY_DEVICE_CUDA] = "cuda", NULL};
const char *const cli_dtypes[] = {
    [CLI_BF16] = "bf16", [CLI_FP8] = "fp8", [CLI_MXFP8] = "mxfp8", [CLI_NVFP4] = "nvfp4", NULL};
const char *const cli_layouts[] = {[TY_LAYOUT_EXPERT] = "expert", [TY_LAYOUT_RANK] = "rank", NULL};
const char *const cli_sums[] = {[TY_SUM_EXACT] = "exact", [TY_SUM_PER_RANK] = "per_rank", NULL};
const char *const cli_timings[] = {
    [CLI_TURNS] = "turns", [CLI_TOGETHER] = "together", [CLI_LAST] = "last", NULL};
const char *const cli_memories[] = {
    "auto", [TY_MEMORY_DEVICE] = "device", [TY_MEMORY_HOST] = "host", NULL};
const char *const cli_routes[] = {
    "auto", [TY_ROUTE_DIRECT] = "direct", [TY_ROUTE_RELAYED] = "relayed", NULL};

void cli_options_help(void)
{
    puts("usage: tokenyard bench [flags]\n"
         "\n"
         "Starts ranks, times dispatch and combine, and checks every output against a reference.\n"
         "Under mpirun or srun, each process is one rank, on whatever host it was started.\n"
         "With --layer it times a whole layer instead; see --layer --help.\n"
         "\n"
         "The workload (defaults in brackets)\n"
         "  --ranks N                [8; on a CPU, one a core, from 2 to 8]\n"
         "  --tokens N               of each rank [128]\n"
         "  --hidden N               channels of a token [7168]\n"
         "  --experts N              [256, or what the routing file shows]\n"
         "  --top-k N                experts of a token [8, or what the routing file shows]\n"
         "  --routing uniform|grouped|zipf|FILE\n"
         "                           a FILE has one token's expert ids per line [uniform]\n"
         "  --seed N                 for the routing and the numbers [1]\n"
         "\n"
         "The calls\n"
         "  --dtype bf16|fp8|mxfp8|nvfp4\n"
         "                           what BF16 tokens are cast to on the way out [fp8]\n"
         "  --layout expert|rank     a row per token and expert, or per token and rank [expert]\n"
         "  --sum exact|per_rank     per_rank adds rows up before they travel home [exact]\n"
         "  --in-place               combine reads the experts' outputs where they lie\n"
         "  --max-tokens N           tokens that a window holds [all in turns, else up to 256]\n"
         "\n"
         "The machine\n"
         "  --device cpu|cuda        [cuda, if there is a GPU]\n"
         "  --processes              ranks are processes, not threads\n"
         "  --sms N                  SMs that a rank may use [what its links need]\n"
         "  --path NAME              bulk or vector; avx512, avx2 or portable [the best]\n"
         "  --window-memory auto|device|host\n"
         "\n"
         "The network\n"
         "  --hosts N                cut the ranks into N islands, joined over loopback [1]\n"
         "  --route auto|direct|relayed\n"
         "                           between islands [direct up to 256 tokens]\n"
         "  --shuffle SEED           delay and shuffle the network's writes, to test the library\n"
         "\n"
         "The measurement\n"
         "  --timing turns|together|last\n"
         "                           ranks use one device in turn, or run side by side, or the\n"
         "                           last rank to arrive is timed in a whole call\n"
         "                           [turns for threads on one GPU up to 256 tokens]\n"
         "  --iterations N           timed runs of each call [5 to 51, by their length]\n"
         "  --late RANK:MICROSECONDS delay that rank's calls, or those of a range such as 4-7\n"
         "  --baseline mpi           also time the same job over MPI_Alltoallv, on the CPU\n"
         "  --sweep                  repeat it with all SMs, then each power of two down to 1\n"
         "  --json                   print one object instead of the table\n"
         "\n"
         "Exit status: 0 if nothing was wrong, 1 if something was or the run failed, 2 for bad "
         "input.");
}

/* --pace is for tuning the library, so --help leaves it out and it may change. It takes the fields
 * of ty_chunking, in tokens: batch, dispatch chunk, combine chunk, dispatch ring, combine ring. A
 * zero keeps the back end's own value. */
static bool parse_chunking(const char *text, ty_chunking *chunking)
{
    int32_t *fields[] = {&chunking->batch_tokens, &chunking->chunk_tokens[TY_KIND_DISPATCH],
                         &chunking->chunk_tokens[TY_KIND_COMBINE],
                         &chunking->ring_tokens[TY_KIND_DISPATCH],
                         &chunking->ring_tokens[TY_KIND_COMBINE]};
    const char *at = text;
    for (size_t index = 0; index < CLI_COUNT(fields); index++) {
        char *end = NULL;
        long long value = strtoll(at, &end, 10);
        if (end == at || value < 0 || value > TY_MAX_TOKENS ||
            *end != (index + 1 < CLI_COUNT(fields) ? ',' : '\0'))
            return cli_error("--pace takes five token counts between commas, not '%s'", text);
        *fields[index] = (int32_t)value;
        at = end + 1;
    }
    return true;
}

/* Reads digits, and leaves `*text` after them. */
static bool take_number(const char **text, int32_t most, int32_t *number)
{
    char *end = NULL;
    long long value = **text >= '0' && **text <= '9' ? strtoll(*text, &end, 10) : -1;
    if (value < 0 || value > most)
        return false;
    *number = (int32_t)value;
    *text = end;
    return true;
}

static bool parse_late(const char *text, cli_late *late)
{
    const char *at = text;
    bool sound = take_number(&at, TY_MAX_RANKS - 1, &late->first);
    late->last = late->first;
    if (sound && *at == '-') {
        at++;
        sound = take_number(&at, TY_MAX_RANKS - 1, &late->last) && late->last >= late->first;
    }
    late->given = sound && *at++ == ':' &&
                  take_number(&at, MAX_LATE_MICROSECONDS, &late->microseconds) && !*at;
    return late->given ||
           cli_error("--late takes RANK:MICROSECONDS, such as 3:400 or 4-7:400, with up to %d "
                     "microseconds, not '%s'",
                     MAX_LATE_MICROSECONDS, text);
}

const cli_options cli_default_options = {
    .device = CLI_UNSET,
    .ranks = CLI_UNSET,
    .experts = CLI_UNSET,
    .top_k = CLI_UNSET,
    .max_tokens = CLI_UNSET,
    .timing = CLI_UNSET,
    .hosts = 1,
    .tokens = 128,
    .hidden = 7168,
    .dtype = CLI_FP8,
    .seed = 1,
    .routing = "uniform",
};

bool cli_options_parse(int argc, char **argv, cli_options *options)
{
    static const char *const baselines[] = {"mpi", NULL};
    int32_t baseline = CLI_UNSET, shuffle = CLI_UNSET;
    const char *chunking = NULL, *late = NULL, *stray = NULL;
    const cli_flag flags[] = {
        {"ranks", .number = &options->ranks, 1, TY_MAX_RANKS},
        {"tokens", .number = &options->tokens, 0, TY_MAX_TOKENS},
        {"hidden", .number = &options->hidden, 1, TY_MAX_HIDDEN},
        {"experts", .number = &options->experts, 1, TY_MAX_EXPERTS},
        {"top-k", .number = &options->top_k, 1, TY_MAX_TOP_K},
        {"routing", .text = &options->routing},
        {"seed", .number = &options->seed, 0, INT32_MAX},
        {"dtype", .number = &options->dtype, .words = cli_dtypes},
        {"layout", .number = &options->layout, .words = cli_layouts},
        {"sum", .number = &options->sum, .words = cli_sums},
        {"in-place", .on = &options->in_place},
        {"max-tokens", .number = &options->max_tokens, 1, TY_MAX_TOKENS},
        {"device", .number = &options->device, .words = cli_devices},
        {"processes", .on = &options->processes},
        {"sms", .number = &options->sms, 1, INT32_MAX},
        {"path", .text = &options->hooks.path},
        {"window-memory", .number = &options->window_memory, .words = cli_memories},
        {"hosts", .number = &options->hosts, 1, TY_MAX_RANKS},
        {"route", .number = &options->route, .words = cli_routes},
        {"shuffle", .number = &shuffle, 0, INT32_MAX},
        {"timing", .number = &options->timing, .words = cli_timings},
        {"iterations", .number = &options->iterations, 1, MAX_ITERATIONS},
        {"late", .text = &late},
        {"baseline", .number = &baseline, .words = baselines},
        {"sweep", .on = &options->sweep},
        {"json", .on = &options->json},
        {"help", .on = &options->help},
        {"pace", .text = &chunking},
    };
    *options = cli_default_options;
    if (!cli_flags_parse(argc, argv, flags, CLI_COUNT(flags), &stray))
        return false;
    if (stray)
        return cli_error("unexpected '%s'; a routing file goes after --routing", stray);
    options->baseline = baseline != CLI_UNSET;
    options->hooks.open_transport = shuffle == CLI_UNSET ? NULL : rig_open_shuffled;
    options->hooks.transport_seed = (uint64_t)shuffle + 1;
    return (!late || parse_late(late, &options->late)) &&
           (!chunking || parse_chunking(chunking, &options->hooks.chunking));
}

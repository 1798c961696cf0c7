/* The flags of `tokenyard bench`. */
#ifndef TY_CLI_OPTIONS_H
#define TY_CLI_OPTIONS_H

#include "backend/hooks.h"
#include "cli/launch.h"

#define CLI_UNSET (-1)

enum { CLI_TURNS, CLI_TOGETHER, CLI_LAST };
enum { CLI_BF16, CLI_FP8, CLI_MXFP8, CLI_NVFP4 };

/* The word for each value, in lists that end with NULL. */
extern const char *const cli_devices[], *const cli_dtypes[], *const cli_layouts[];
extern const char *const cli_sums[], *const cli_timings[], *const cli_memories[];
extern const char *const cli_routes[];

/* Ranks `first` to `last` make each call this much after the others. */
typedef struct cli_late {
    bool given;
    int32_t first, last, microseconds;
} cli_late;

typedef struct cli_options {
    /* CLI_UNSET until the machine and the routing are known, unless a flag gave them. */
    int32_t device, ranks, experts, top_k, max_tokens, timing;

    int32_t tokens, hidden, dtype, layout, sum, seed;
    int32_t hosts; /* islands to cut the ranks into */
    int32_t sms, window_memory, iterations,
        route; /* zero: the library, the clock or the batch decides */
    bool in_place, processes, baseline, sweep, json, help;
    const char *routing;
    cli_late late;
    ty_hooks hooks;
    const cli_launch *launch; /* or NULL if the command starts its own ranks */
} cli_options;

/* The ranks on this host. */
static inline int32_t cli_ranks_here(const cli_options *options)
{
    return options->launch ? options->launch->local_ranks : options->ranks;
}

/* Only one rank of a group can be the last, so timing `last` has a group for each call of its
 * graph. */
#define CLI_MAX_GROUPS 8

static inline int32_t cli_groups(const cli_options *options)
{
    return options->timing == CLI_LAST ? CLI_MAX_GROUPS : 1;
}

extern const cli_options cli_default_options;

/* Checks each flag by itself, and says what is wrong with it. */
bool cli_options_parse(int argc, char **argv, cli_options *options);
void cli_options_help(void);

#endif

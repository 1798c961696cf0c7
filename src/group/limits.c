#include "group/limits.h"

#include <string.h>

#include "group/pipes.h"
#include "net/proxy/proxy.h"
#include "os/clock.h"

#define DEFAULT_LANES 2
#define DEFAULT_TIMEOUT 30 /* seconds */
#define DEFAULT_PATIENCE 600
#define GRACE 10

ty_status ty_read_options(const ty_group_options *given, ty_group_options *options)
{
    return ty_read_grown_struct("options", given, options, sizeof *options,
                                offsetof(ty_group_options, log));
}

static ty_status check_options(const ty_group_options *o)
{
    TY_TRY(ty_check_range("options.ranks", o->ranks, 1, TY_MAX_RANKS));
    TY_TRY(ty_check_range("options.rank", o->rank, 0, o->ranks - 1));
    TY_TRY(ty_check_range("options.device", o->device, TY_DEVICE_CPU, TY_DEVICE_CUDA));
    TY_TRY(ty_check_range("options.device_index", o->device_index, 0, INT32_MAX));
    TY_TRY(ty_check_range("options.hidden", o->hidden, 1, TY_MAX_HIDDEN));
    TY_TRY(ty_check_range("options.dtype", o->dtype, 0, TY_BYTES));
    TY_TRY(ty_check_range("options.num_experts", o->num_experts, 1, TY_MAX_EXPERTS));
    TY_TRY(ty_check_range("options.top_k", o->top_k, 1, TY_MAX_TOP_K));
    TY_TRY(ty_check_range("options.max_tokens", o->max_tokens, 1, TY_MAX_TOKENS));
    TY_TRY(ty_check_range("options.lanes", o->lanes, 0, TY_MAX_LANES));
    TY_TRY(ty_check_range("options.sms", o->sms, 0, INT32_MAX));
    TY_TRY(ty_check_range("options.window_memory", o->window_memory, 0, TY_MEMORY_HOST));
    TY_TRY(ty_check_range("options.joins", o->joins, 0, 1));
    TY_TRY(ty_check_range("options.route", o->route, 0, TY_ROUTE_RELAYED));
    TY_TRY(ty_check_range("options.island_ranks", o->island_ranks, 0, INT32_MAX));
    TY_TRY(ty_check_range("options.spare_experts", o->spare_experts, 0,
                          (TY_MAX_EXPERTS - o->num_experts) / o->ranks));
    if (o->spare_experts && o->placement)
        return TY_REFUSE("options.spare_experts is %d, but options.placement fixes the experts; "
                         "give that table to ty_placement_create instead",
                         o->spare_experts);
    if (!(o->timeout >= 0))
        return TY_REFUSE("options.timeout is %g, but must be positive, or 0 for the default",
                         o->timeout);
    for (int32_t e = 0; o->placement && e < o->num_experts; e++)
        if (o->placement[e] < 0 || o->placement[e] >= o->ranks)
            return TY_REFUSE("options.placement puts expert %d on rank %d, but there are %d ranks",
                             e, o->placement[e], o->ranks);
    return TY_OK;
}

int32_t ty_expert_rank(const ty_group_options *options, int32_t expert)
{
    if (options->placement)
        return options->placement[expert];
    return ty_contiguous_seat(options->num_experts, options->ranks, expert).rank;
}

static int32_t most_local_experts(const ty_group_options *options)
{
    int32_t held[TY_MAX_RANKS] = {0}, most = 0;
    for (int32_t e = 0; e < options->num_experts; e++) {
        int32_t count = ++held[ty_expert_rank(options, e)];
        most = TY_MAX(most, count);
    }
    return most + options->spare_experts;
}

static const char *given_or_set(const char *given, const char *variable)
{
    const char *value = given && *given ? given : getenv(variable);
    return value && *value ? value : NULL;
}

ty_status ty_timeout_from_environment(double *seconds)
{
    const char *text = given_or_set(NULL, "TOKENYARD_TIMEOUT");
    char *end = NULL;
    *seconds = text ? strtod(text, &end) : 0;
    if (text && (*end || !(*seconds > 0)))
        return TY_REFUSE("TOKENYARD_TIMEOUT is \"%s\", but must be a positive number of seconds",
                         text);
    return TY_OK;
}

/* For an option whose values are 1 and 2, unless the caller has set it. */
static ty_status read_choice(const char *variable, const char *first, const char *second,
                             int32_t *option)
{
    const char *word = given_or_set(NULL, variable);
    if (!word || *option)
        return TY_OK;
    if (strcmp(word, first) != 0 && strcmp(word, second) != 0)
        return TY_REFUSE("%s is \"%s\", but must be %s or %s", variable, word, first, second);
    *option = strcmp(word, first) == 0 ? 1 : 2;
    return TY_OK;
}

/* Frameworks pass no options for these, so their users need another way. */
static ty_status read_environment(ty_group_options *options)
{
    const char *ranks = given_or_set(NULL, "TOKENYARD_ISLAND_RANKS");
    options->network_provider = given_or_set(options->network_provider, "TOKENYARD_PROVIDER");
    options->network_interface = given_or_set(options->network_interface, "TOKENYARD_INTERFACE");
    TY_TRY(read_choice("TOKENYARD_ROUTE", "direct", "relayed", &options->route));
    if (options->device == TY_DEVICE_CUDA) /* a job's CPU groups have no choice */
        TY_TRY(read_choice("TOKENYARD_WINDOW_MEMORY", "device", "host", &options->window_memory));
    if (ranks && !options->island_ranks) {
        char *end = NULL;
        long value = strtol(ranks, &end, 10);
        if (*end || value < 1 || value > TY_MAX_RANKS)
            return TY_REFUSE("TOKENYARD_ISLAND_RANKS is \"%s\", but must be from 1 to %d", ranks,
                             TY_MAX_RANKS);
        options->island_ranks = (int32_t)value;
    }
    return options->timeout > 0 ? TY_OK : ty_timeout_from_environment(&options->timeout);
}

ty_status ty_limits_resolve(ty_group_options *options)
{
    if (!options->hidden && !options->num_experts && !options->top_k && !options->max_tokens)
        options->hidden = options->num_experts = options->top_k = options->max_tokens = 1;
    TY_TRY(check_options(options));
    TY_TRY(ty_pipes_resolve(options));
    TY_TRY(read_environment(options));
    options->dtype = options->dtype ? options->dtype : TY_BF16;
    options->lanes = options->lanes ? options->lanes : DEFAULT_LANES;
    options->timeout = TY_MIN(options->timeout, TY_LONGEST_TIMEOUT);
    return TY_OK;
}

ty_timeouts ty_timeouts_of(const ty_group_options *options, const ty_hooks *hooks)
{
    double second = (hooks->time_scale > 0 ? hooks->time_scale : 1) * TY_SECOND;
    uint64_t given = (uint64_t)(options->timeout * TY_SECOND);
    bool is_given = options->timeout > 0;
    return (ty_timeouts){.timeout_ns = is_given ? given : (uint64_t)(DEFAULT_TIMEOUT * second),
                         .patience_ns = is_given ? given : (uint64_t)(DEFAULT_PATIENCE * second),
                         .warning_ns = (uint64_t)(DEFAULT_TIMEOUT * second),
                         .grace_ns = (uint64_t)(GRACE * second)};
}

uint64_t ty_limits_lay_out(const ty_group_options *options, const ty_net_shape *shape,
                           const ty_islands *islands, ty_window_map *map)
{
    *map = (ty_window_map){.ranks = options->ranks,
                           .max_tokens = options->max_tokens,
                           .top_k = options->top_k,
                           .local_experts = most_local_experts(options),
                           .chunking = map->chunking};
    ty_islands_lay_out(shape, ty_net_shape_of(islands).links, options,
                       !ty_backend_of(options->device)->wake, map);
    uint64_t messages = shape->route ? ty_proxy_bytes(map) : 0;
    return map->total_bytes + map->remote.nic_buffer_bytes + map->remote.control_bytes + messages;
}

ty_status ty_window_size(const ty_group_options *options, uint64_t *bytes)
{
    ty_group_options resolved;
    ty_window_map map = {0};
    TY_TRY(ty_check_given("bytes", bytes));
    TY_TRY(ty_read_options(options, &resolved));
    TY_TRY(ty_limits_resolve(&resolved));
    uint64_t labels[TY_MAX_RANKS];
    for (int32_t rank = 0; rank < resolved.ranks; rank++)
        labels[rank] = (uint64_t)(resolved.island_ranks ? rank / resolved.island_ranks : 0);
    ty_islands islands;
    ty_islands_build(&islands, &resolved, labels, NULL);
    ty_net_shape shape = ty_net_shape_of(&islands);
    *bytes =
        ty_limits_lay_out(&resolved, &shape, &islands, &map) + ty_pipes_bytes(&resolved, &islands);
    return TY_OK;
}

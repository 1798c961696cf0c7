#include "harness/islands.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rig/shuffle.h"

#define MOST_DIRECT_TOKENS 512
#define MOST_HOSTS 16

static void try_network(rig_rank *self)
{
    ty_group_options options =
        TY_INIT(ty_group_options, .rank = self->rank, .ranks = self->ranks, .hidden = 1,
                .num_experts = 1, .top_k = 1, .max_tokens = 1, .all_gather = rig_all_gather,
                .context = self, .island_ranks = 1, .network_provider = test_run.network.provider);
    ty_group *group = NULL;
    if (ty_group_create(&options, &group) ==
        TY_UNAVAILABLE) /* anything else is for a case to find */
        rig_fail("unavailable: %s", ty_error_message());
    rig_barrier(self);
    ty_group_destroy(group);
}

bool islands_available(const char **why)
{
    static char message[RIG_MESSAGE_BYTES];
    static bool asked;
    /* Loading libfabric takes a third of a second, which workers are spared if it happens in this
     * process. But it may start CUDA or open a NIC, which a worker could then not use. */
    if (!asked)
        rig_run(2, test_run.device == TY_DEVICE_CUDA || test_run.network.provider, try_network,
                NULL, message);
    asked = true;
    *why = strstr(message, "unavailable: ");
    return !*why;
}

void islands_enter_host(test *t)
{
    if (!test_run.hosts)
        return;
    const char *list = getenv("TEST_HOSTS");
    char *copy = strdup(list ? list : ""), *rest = copy, *paths[MOST_HOSTS];
    int32_t hosts = 0;
    while (copy && hosts < MOST_HOSTS && (paths[hosts] = strtok_r(rest, " ", &rest)))
        hosts++;
    if (!hosts)
        rig_fail("--hosts needs TEST_HOSTS: run the suite through tests/hosts/hosts");
    t->host = t->rank % hosts;
    int space = open(paths[t->host], O_RDONLY | O_CLOEXEC);
    if (space < 0 || setns(space, CLONE_NEWNET) != 0)
        rig_fail("cannot enter %s: %s", paths[t->host], strerror(errno));
    close(space);
    free(copy);
}

void islands_add_options(const test *t, ty_group_options *options)
{
    const test_network *network = &t->network;
    if (network->islands > 1 && t->ranks > 1 && !network->scatter)
        options->island_ranks = (t->ranks + network->islands - 1) / network->islands;
    /* A relay works for other ranks during their calls, so it cannot wait for its turn. */
    options->route = t->turns ? TY_ROUTE_DIRECT : network->route;
    options->network_provider = network->provider;
}

/* The first ranks found an island each. The others join one, and favour the first. */
static int32_t scattered_island(const test *t)
{
    uint64_t rng = rig_derive(rig_derive(test_run.seed, (uint64_t)t->ranks), (uint64_t)t->rank);
    int32_t islands = t->network.islands;
    if (t->rank <= islands)
        return t->rank % islands;
    return rig_below(&rng, 1 + rig_below(&rng, islands));
}

void islands_add_hooks(const test *t, ty_hooks *hooks)
{
    if (t->network.islands > 1 && t->network.scatter)
        hooks->island = scattered_island(t);
    hooks->drives = t->network.drives;
    bool as_gpu = t->network.as_gpu && t->kind == TY_DEVICE_CUDA;
    hooks->transport_seed = t->network.shuffle;
    if (t->network.shuffle)
        hooks->open_transport = as_gpu ? rig_open_shuffled_gpu : rig_open_shuffled;
}

static void find_islands(test *t, const ty_hooks *hooks)
{
    int32_t run = t->options.island_ranks ? t->rank / t->options.island_ranks : 0;
    int64_t mine = ((int64_t)hooks->island * TY_MAX_RANKS + run) * MOST_HOSTS + t->host;
    int64_t all[TY_MAX_RANKS];
    if (hooks->as_hosts && test_info(t).islands == 1) /* that is for the driver to say */
        mine = 0;
    REQUIRE(rig_all_gather(t->self, &mine, all, sizeof mine) == 0);
    t->islands = 0;
    for (int32_t rank = 0; rank < t->ranks; rank++) {
        int32_t first = 0;
        while (all[first] != all[rank])
            first++;
        t->island_of[rank] = first;
        t->islands += first == rank;
    }
}

void islands_expect(test *t, const ty_hooks *hooks)
{
    find_islands(t, hooks);
    int32_t usual =
        t->options.max_tokens <= MOST_DIRECT_TOKENS ? TY_ROUTE_DIRECT : TY_ROUTE_RELAYED;
    t->route = t->islands == 1 ? 0 : t->options.route ? t->options.route : usual;

    ty_group_info info = test_info(t);
    REQUIRE_EQUAL(info.route, t->route);
    REQUIRE_EQUAL(info.islands, t->islands);
    for (int32_t rank = 0; rank < t->ranks; rank++)
        REQUIRE_EQUAL(info.island_of[rank] == info.island_of[t->rank],
                      t->island_of[rank] == t->island_of[t->rank]);
}

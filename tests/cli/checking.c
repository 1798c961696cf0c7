/* The benchmark's "nothing wrong" means something: it notices unwritten and damaged outputs. */
#include "../expect.h"
#include "cli/rank.h"
#include "cli/survey.h"

enum { TOKENS = 5, HIDDEN = 200 };

static uint64_t count_wrong(cli_rank *rank, cli_output *output)
{
    rig_verdict verdict = {0};
    cli_rank_check(rank, output, &verdict);
    return verdict.wrong;
}

static void expect_damage_shows(cli_rank *rank, cli_output *output, void *byte, const char *about)
{
    EXPECT_IN(count_wrong(rank, output) == 0, about);
    *(uint8_t *)byte ^= 1;
    EXPECT_IN(count_wrong(rank, output) == 1, about);
    *(uint8_t *)byte ^= 1;
}

static void run_rank(rig_rank *self)
{
    cli_rank rank;
    cli_rank_create(&rank, self, self->argument);
    const cli_dispatch_call *call = &rank.dispatch;
    const ty_dispatch_output *output = &call->output;

    cli_rank_poison(&rank, &rank.received);
    EXPECT_IN(count_wrong(&rank, &rank.received) > (uint64_t)output->capacity * HIDDEN * 9 / 10,
              "a dispatch that wrote nothing");
    rig_require(ty_dispatch(call->plan, &call->routing, &call->input, output, NULL), "dispatch");
    uint8_t *last = (uint8_t *)output->rows + output->capacity * HIDDEN - 1;
    expect_damage_shows(&rank, &rank.received, last, "rows");
    expect_damage_shows(&rank, &rank.received, output->scales, "scales");
    expect_damage_shows(&rank, &rank.received, output->counts, "counts");
    expect_damage_shows(&rank, &rank.received, output->ids, "ids");
    expect_damage_shows(&rank, &rank.received, output->side, "side");

    rig_require(ty_combine(call->plan, &rank.combine_input, &rank.combine_output, NULL), "combine");
    expect_damage_shows(&rank, &rank.combined, rank.combined.memory + rank.combined.bytes - 1,
                        "sums");
    cli_rank_poison(&rank, &rank.combined);
    EXPECT_IN(count_wrong(&rank, &rank.combined) == (uint64_t)TOKENS * HIDDEN,
              "a later combine that wrote nothing");
    cli_rank_destroy(&rank);
}

int main(void)
{
    cli_options options = cli_default_options;
    options.ranks = 2;
    options.tokens = TOKENS;
    options.hidden = HIDDEN;
    options.layout = TY_LAYOUT_RANK;
    cli_machine machine;
    cli_machine_survey(&machine);
    cli_workload workload;
    EXPECT_IN(cli_workload_create(&workload, &options, &machine), "the workload");

    char message[RIG_MESSAGE_BYTES];
    EXPECT_IN(rig_run(options.ranks, false, run_rank, &workload, message), message);
    cli_workload_destroy(&workload);
    return 0;
}

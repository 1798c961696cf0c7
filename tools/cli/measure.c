#include "cli/measure.h"

#include <stdlib.h>
#include <string.h>

#include "cli/flush.h"
#include "cli/peak.h"

/* What one rank adds to the result. */
typedef struct contribution {
    cli_traffic traffic[2];
    rig_verdict verdict;
    int32_t rank;
    double peak;
} contribution;

/* Shared by the ranks and their parent, even as processes. */
typedef struct session {
    const cli_workload *workload;
    cli_rank ranks[CLI_MAX_GROUPS][TY_MAX_RANKS]; /* only threads can use each other's */
    cli_progress progress;                        /* rank 0 alone touches this and the result */
    cli_result result;
} session;

/* ---- The operations ------------------------------------------------------------------------- */

static void dispatch_whole(const cli_dispatch_call *call, void *stream)
{
    rig_require(ty_dispatch(call->plan, &call->routing, &call->input, &call->output, stream),
                "dispatch");
}

static void dispatch(cli_rank *rank, void *stream)
{
    dispatch_whole(&rank->dispatch, stream);
}

static void dispatch_send(cli_rank *rank, void *stream)
{
    const cli_dispatch_call *call = &rank->dispatch;
    rig_require(ty_dispatch_send(call->plan, &call->routing, &call->input, stream, &rank->call),
                "dispatch");
}

static void dispatch_receive(cli_rank *rank, void *stream)
{
    rig_require(ty_dispatch_receive(rank->call, &rank->dispatch.output, stream), "dispatch");
}

static void combine(cli_rank *rank, void *stream)
{
    rig_require(
        ty_combine(rank->dispatch.plan, &rank->combine_input, &rank->combine_output, stream),
        "combine");
}

static void combine_send(cli_rank *rank, void *stream)
{
    rig_require(ty_combine_send(rank->dispatch.plan, &rank->combine_input, stream, &rank->call),
                "combine");
}

static void combine_receive(cli_rank *rank, void *stream)
{
    rig_require(ty_combine_receive(rank->call, &rank->combine_output, stream), "combine");
}

static void copy(cli_rank *rank, uint64_t bytes, void *stream)
{
    rank->device->copy(rank->received.memory, rank->combine_input.rows, bytes, stream);
}

static void dispatch_copy(cli_rank *rank, void *stream)
{
    copy(rank, rank->dispatch_bytes, stream);
}

static void combine_copy(cli_rank *rank, void *stream)
{
    copy(rank, rank->combine_bytes, stream);
}

typedef void (*step)(cli_rank *rank, void *stream);

typedef struct operation {
    const char *name;
    step whole, halves[2];
} operation;

/* In this order: a combine needs the dispatch's plan, and the copies overwrite its output. */
static const operation operations[CLI_OPERATIONS] = {
    [CLI_DISPATCH] = {"dispatch", dispatch, {dispatch_send, dispatch_receive}},
    [CLI_COMBINE] = {"combine", combine, {combine_send, combine_receive}},
    [CLI_DISPATCH_COPY] = {"the dispatch's copy", dispatch_copy, {dispatch_copy}},
    [CLI_COMBINE_COPY] = {"the combine's copy", combine_copy, {combine_copy}},
};

/* ---- One run, timed in any way -------------------------------------------------------------- */

typedef struct trial {
    session *shared;
    cli_rank *rank; /* in the first group */
    const cli_flush *flush;
    const operation *operation;
    contribution *mine;
    rig_graph *graph; /* in turns on a GPU; rank 0's */
    bool warm;        /* the operation has run before */
    bool delays;      /* --late applies */
} trial;

/* Whether rank 0 makes every rank's calls, in its own stream. */
static bool in_turns(const trial *test)
{
    return test->shared->workload->options.timing != CLI_TOGETHER;
}

static bool times_last(const trial *test)
{
    return test->shared->workload->options.timing == CLI_LAST && test->operation->halves[1];
}

static int32_t groups(const trial *test)
{
    return cli_groups(&test->shared->workload->options);
}

static int32_t last_rank_of(const trial *test, int32_t group)
{
    return group * test->rank->self->ranks / groups(test);
}

/* With timing `last`: one half of the call, on every rank but each group's last. */
static void run_others(const trial *test, int half)
{
    for (int32_t group = 0; times_last(test) && group < groups(test); group++)
        for (int32_t index = 0; index < test->rank->self->ranks; index++)
            if (index != last_rank_of(test, group))
                test->operation->halves[half](&test->shared->ranks[group][index],
                                              test->rank->stream);
}

/* The calls that are timed: the whole call of each group's last rank, or else every rank's send
 * half and then every rank's receive half. */
static void take_turns(const trial *test)
{
    void *stream = test->rank->stream;
    if (times_last(test)) {
        for (int32_t group = 0; group < groups(test); group++)
            test->operation->whole(&test->shared->ranks[group][last_rank_of(test, group)], stream);
        return;
    }
    for (int half = 0; half < 2 && test->operation->halves[half]; half++)
        for (int32_t index = 0; index < test->rank->self->ranks; index++)
            test->operation->halves[half](&test->shared->ranks[0][index], stream);
}

static double stop_clock(const trial *test)
{
    cli_rank *rank = test->rank;
    rank->device->record(rank->end, rank->stream);
    rig_require(ty_group_synchronize(rank->group, rank->stream), test->operation->name);
    return rank->device->seconds_between(rank->start, rank->end);
}

/* Rank 0 acts for all. The others are waiting on the host, and leave their groups alone. */
static double time_in_turns(const trial *test)
{
    cli_rank *rank = test->rank;
    if (rank->self->rank != 0)
        return 0;
    run_others(test, 0);
    cli_flush_run(test->flush, rank->stream);
    rank->device->record(rank->start, rank->stream);
    if (test->graph)
        rank->device->graph_launch(test->graph, rank->stream);
    else
        take_turns(test);
    double seconds = stop_clock(test);
    run_others(test, 1);
    rank->device->synchronize(rank->stream);
    return seconds / (times_last(test) ? groups(test) : rank->self->ranks);
}

static void delay_if_late(const trial *test)
{
    cli_rank *rank = test->rank;
    const cli_late *late = &test->shared->workload->options.late;
    if (!test->delays || rank->self->rank < late->first || rank->self->rank > late->last)
        return;
    if (rank->device->kind == TY_DEVICE_CUDA)
        cli_gpu_hold(&test->flush->reader, (uint64_t)late->microseconds * 1000, rank->stream);
    else
        rig_sleep(late->microseconds * 1e-6);
}

/* The barrier ends on all ranks at once, so their clocks start together however far apart their
 * hosts are, and it works between processes and between GPUs. A first run goes without: the driver
 * may drain the GPU to load a copy's code, and no kernel may be waiting then. */
static double time_together(const trial *test)
{
    cli_rank *rank = test->rank;
    if (test->warm) {
        cli_flush_run(test->flush, rank->stream);
        dispatch_whole(&rank->barrier_call, rank->stream);
    }
    rank->device->record(rank->start, rank->stream);
    delay_if_late(test);
    test->operation->whole(rank, rank->stream);
    return stop_clock(test);
}

/* Collective, with every stream idle before and after. All ranks get the slowest one's time. */
static double run_once(trial *test)
{
    rig_rank *self = test->rank->self;
    rig_barrier(self);
    double seconds = in_turns(test) ? time_in_turns(test) : time_together(test);
    double all[TY_MAX_RANKS];
    if (rig_all_gather(self, &seconds, all, sizeof seconds) != 0)
        rig_fail("another rank failed");
    for (int32_t group = 0; group < groups(test); group++)
        rig_require(ty_group_check(test->shared->ranks[group][self->rank].group),
                    test->operation->name);
    for (int32_t index = 0; index < self->ranks; index++)
        seconds = TY_MAX(seconds, all[index]);
    test->warm = true;
    return seconds;
}

/* ---- An operation's runs and checks --------------------------------------------------------- */

static void show(const trial *test, const char *doing)
{
    if (test->rank->self->rank == 0)
        cli_progress_show(&test->shared->progress, "%s %s", doing, test->operation->name);
}

static cli_output *output_of(const trial *test, cli_rank *rank)
{
    return test->operation == &operations[CLI_DISPATCH] ? &rank->received : &rank->combined;
}

static void poison_outputs(const trial *test)
{
    for (int32_t group = 0; group < groups(test); group++) {
        cli_rank *rank = &test->shared->ranks[group][test->rank->self->rank];
        cli_rank_poison(rank, output_of(test, rank));
    }
}

static void check_outputs(const trial *test)
{
    for (int32_t group = 0; group < groups(test); group++) {
        cli_rank *rank = &test->shared->ranks[group][test->rank->self->rank];
        cli_rank_check(rank, output_of(test, rank), &test->mine->verdict);
    }
}

/* Outputs are poisoned before the last run, so that what is checked afterwards is its work. */
static cli_times time_runs(trial *test, bool poisons)
{
    int32_t runs = cli_runs_for(test->shared->workload->options.iterations, run_once(test));
    double *seconds = rig_calloc((size_t)runs, sizeof *seconds);
    for (int32_t run = 0; run < runs; run++) {
        if (test->rank->self->rank == 0)
            cli_progress_show(&test->shared->progress, "timing %s, run %d of %d",
                              test->operation->name, run + 1, runs);
        if (poisons && run == runs - 1)
            poison_outputs(test);
        seconds[run] = run_once(test);
    }
    cli_times times = cli_times_of(seconds, runs);
    free(seconds);
    return times;
}

/* After the group's first call of this kind, when its totals are that call's. */
static cli_traffic count_traffic(cli_rank *rank, int which)
{
    const cli_options *options = &rank->workload->options;
    bool out = which == CLI_DISPATCH;
    bool each_slot = !out && options->layout == TY_LAYOUT_EXPERT && options->sum == TY_SUM_EXACT;
    rig_traffic rows = rig_count_rows(&rank->expected, rank->self->rank, RIG_ANY_RANK, each_slot);
    uint64_t row_bytes = rank->row_bytes[out ? TY_KIND_DISPATCH : TY_KIND_COMBINE];

    ty_group_stats stats = TY_INIT(ty_group_stats, .reserved = 0);
    rig_require(ty_group_get_stats(rank->group, &stats), "reading the counters");
    uint64_t network_rows = out ? stats.dispatch_network_rows : stats.combine_network_rows;
    return (cli_traffic){.bytes = out ? rank->dispatch_bytes : rank->combine_bytes,
                         .link_rows = out ? stats.dispatch_link_rows : stats.combine_link_rows,
                         .network_rows = network_rows,
                         .network_writes =
                             out ? stats.dispatch_network_writes : stats.combine_network_writes,
                         .own_bytes = rows.own * row_bytes,
                         .island_bytes = rows.local * row_bytes,
                         .network_bytes = network_rows * row_bytes};
}

static cli_times time_with_lateness(trial *test, int which)
{
    rig_require(ty_group_reset_profile(test->rank->group), "resetting the profile");
    cli_times times = time_runs(test, true);
    if (!in_turns(test))
        cli_lateness_find(test->rank, which == CLI_DISPATCH ? TY_KIND_DISPATCH : TY_KIND_COMBINE,
                          &test->shared->result.lateness[which]);
    return times;
}

static cli_times time_call(trial *test, int which)
{
    cli_rank *rank = test->rank;

    show(test, "checking");
    poison_outputs(test);
    run_once(test);
    check_outputs(test);

    test->mine->traffic[which] = count_traffic(rank, which);

    /* Ranks that are on time make headway while one is late, so what is left of the call then would
     * flatter the links. */
    cli_result *result = &test->shared->result;
    cli_times times = time_with_lateness(test, which);
    if (rank->self->rank == 0) {
        result->on_time[which] = times;
        result->moving[which] = TY_MAX(0, times.median - result->lateness[which].skew);
    }
    test->delays = rank->workload->options.late.given;
    if (test->delays)
        times = time_with_lateness(test, which);
    show(test, "checking");
    check_outputs(test);
    return times;
}

static cli_times time_copy(trial *test)
{
    run_once(test);
    return time_runs(test, false);
}

static void time_operation(session *shared, cli_rank *rank, const cli_flush *flush,
                           contribution *mine, int which)
{
    const rig_device *device = rank->device;
    trial test = {.shared = shared,
                  .rank = rank,
                  .flush = flush,
                  .operation = &operations[which],
                  .mine = mine};
    bool leads = rank->self->rank == 0;

    rig_barrier(rank->self);
    if (leads && in_turns(&test) && device->capture_begin) {
        device->capture_begin(rank->stream);
        take_turns(&test);
        test.graph = device->capture_end(rank->stream);
    }
    rig_barrier(rank->self);

    cli_times times = which <= CLI_COMBINE ? time_call(&test, which) : time_copy(&test);
    if (leads)
        shared->result.times[which] = times;
    if (test.graph)
        device->graph_destroy(test.graph);
}

static void add_up(cli_result *result, const contribution *part)
{
    if (part->peak > 0)
        result->links[result->num_links++] = (cli_link){
            part->rank,
            part->peak,
            {part->traffic[CLI_DISPATCH].island_bytes, part->traffic[CLI_COMBINE].island_bytes}};
    for (int which = CLI_DISPATCH; which <= CLI_COMBINE; which++) {
        cli_traffic *total = &result->traffic[which];
        total->bytes += part->traffic[which].bytes;
        total->link_rows += part->traffic[which].link_rows;
        total->network_rows += part->traffic[which].network_rows;
        total->network_writes += part->traffic[which].network_writes;
        total->own_bytes += part->traffic[which].own_bytes;
        total->island_bytes += part->traffic[which].island_bytes;
        total->network_bytes += part->traffic[which].network_bytes;
    }
    if (!result->verdict.wrong)
        memcpy(result->verdict.first, part->verdict.first, sizeof part->verdict.first);
    result->verdict.wrong += part->verdict.wrong;
}

static void gather_results(session *shared, cli_rank *rank, const contribution *mine)
{
    rig_rank *self = rank->self;
    contribution *all = rig_calloc((size_t)self->ranks, sizeof *all);
    if (rig_all_gather(self, mine, all, sizeof *mine) != 0)
        rig_fail("another rank failed");
    if (self->rank == 0) {
        shared->result.group = rank->info;
        for (int32_t index = 0; index < self->ranks; index++)
            add_up(&shared->result, &all[index]);
    }
    free(all);
}

static void run_rank(rig_rank *self)
{
    session *shared = self->argument;
    cli_rank *rank = &shared->ranks[0][self->rank];
    int32_t count = cli_groups(&shared->workload->options);
    contribution mine = {.rank = self->rank};
    cli_flush flush;
    for (int32_t group = 0; group < count; group++)
        cli_rank_create(&shared->ranks[group][self->rank], self, shared->workload);
    cli_flush_create(&flush, rank->device, shared->workload->flush_bytes, rank->stream);
    for (int which = 0; which < CLI_OPERATIONS; which++)
        time_operation(shared, rank, &flush, &mine, which);
    if (cli_has_links(rank))
        mine.peak = cli_measure_peak(rank);
    gather_results(shared, rank, &mine);
    cli_flush_destroy(&flush);
    for (int32_t group = 0; group < count; group++)
        cli_rank_destroy(&shared->ranks[group][self->rank]);
}

bool cli_measure(const cli_workload *workload, cli_result *result, char message[RIG_MESSAGE_BYTES])
{
    const cli_options *options = &workload->options;
    session *shared = rig_share(sizeof *shared);
    shared->workload = workload;
    shared->progress = cli_progress_start();
    bool ok = options->launch
                  ? rig_join(&options->launch->world, run_rank, shared, message)
                  : rig_run(options->ranks, options->processes, run_rank, shared, message);
    cli_progress_end(&shared->progress);

    *result = shared->result;
    rig_unshare(shared, sizeof *shared);
    return ok;
}

/* Cases that fuzzing misses: a monitor among correct ranks, on an unreliable network. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/error.h"
#include "stage.h"

static ty_heartbeat heartbeats[MOST_RANKS];
static ty_member_set member_sets[MOST_RANKS];
static uint8_t mine[TY_PAYLOAD_BYTES], all[MOST_RANKS][TY_PAYLOAD_BYTES];

static void open_case(const char *hosts, void (*meanwhile)(void))
{
    stage_open(hosts, 0);
    the.meanwhile = meanwhile;
    for (int32_t rank = 0; rank < the.ranks; rank++)
        member_sets[rank] = the.monitor->members;
}

/* The gossip table of `sender` comes with the next pass. */
static void tell(int32_t sender, int32_t rank, ty_heartbeat *heartbeat)
{
    ty_gossip_table *table = stage_table_of(sender);
    EXPECT(table);
    ty_checksum_record(JOB, rank, heartbeat->header.version + 1, heartbeat, sizeof *heartbeat);
    ty_checksum_record(JOB, sender, 1, &member_sets[sender], sizeof *member_sets);
    *ty_heartbeat_in(table, rank) = *heartbeat;
    table->members = member_sets[sender];
    if (!the.pages[sender])
        stage_land(stage_imm_of(sender, true));
}

/* Bit r of `ranks` says that rank r is heard. */
static void hear(uint32_t ranks)
{
    for (int32_t rank = 1; rank < the.ranks; rank++)
        if (ranks >> rank & 1)
            tell(rank, rank, &heartbeats[rank]);
    stage_pass(50);
}

static void hear_all(void)
{
    hear(UINT32_MAX);
}

static void hear_nobody(void)
{
    hear(0);
}

/* While all is well, seconds pass between one gossip table and the next. */
static void one_refusal_is_no_death(void)
{
    open_case("01", hear_all);
    hear_all();
    the.refusals = 1;
    while (the.refusals)
        hear_nobody();
    for (int32_t i = 0; i < 20; i++)
        hear_nobody();
    hear_all();
    EXPECT(!the.report->exited[1] && ty_is_responsive(&the.monitor->evidence, 1));
}

static void lasting_refusal_is_a_death(void)
{
    open_case("01", hear_all);
    hear_all();
    the.refusals = INT32_MAX;
    for (int32_t i = 0; i < 100; i++)
        hear_nobody();
    EXPECT(the.report->exited[1]);
}

/* Its own connections are the likeliest to break, and it takes that for its peers' deaths. */
static void an_evicted_rank_is_not_believed(void)
{
    const int32_t evicted = 2;
    open_case("012", hear_all);
    ty_monitor_evict(the.monitor, &evicted, 1);
    hear_all();
    ty_heartbeat obituary = heartbeats[1];
    obituary.flags |= TY_HEARTBEAT_EXITED;
    obituary.header.version |= 1ULL << 63;
    tell(evicted, 1, &obituary);
    for (int32_t i = 0; i < 10; i++)
        hear(1U << 1);
    EXPECT(!the.report->exited[1] && ty_is_responsive(&the.monitor->evidence, 1));
}

/* The link comes back, with the verdict that the small host reached without it. */
static void another_host_is_the_one_cut_off(void)
{
    open_case("0001", hear_all);
    heartbeats[3].flags = TY_HEARTBEAT_FAILED;
    heartbeats[3].fault = TY_FAULT_TIMEOUT;
    heartbeats[3].verdict = (ty_verdict){.finding = TY_FOUND_CUT_OFF, .root = 3};
    EXPECT(stage_fail(3) == TY_PEER && ty_error_rank() == 3);
    ty_monitor_evict(the.monitor, NULL, 0);
    EXPECT(!the.monitor->evicted);
}

/* If it evicted the others instead, they would all leave as soon as they heard of it. */
static void a_rank_that_hears_nobody_leaves(void)
{
    open_case("0123", hear_nobody);
    hear_all();
    ty_monitor_ignore_device(the.monitor, true);
    ty_agreement agreement;
    ty_status status;
    do {
        agreement = stage_agreement(mine, all, true);
        status = stage_agree(&agreement);
    } while (status != TY_OK && !the.monitor->evicted && stage_members_shrank());
    EXPECT(status == TY_PEER && ty_error_rank() == the.rank);
}

static int always(void *context)
{
    (void)context;
    return 1;
}

/* Rank 1 is late. It will take the first payload, which is still published, for the first stage's.
 * So it must not find that stage's payload again where it looks for the second's. */
static void an_interrupted_rank_does_not_run_ahead(void)
{
    open_case("01", hear_all);
    ty_monitor_ignore_device(the.monitor, true);
    for (int32_t attempt = 0; attempt < 2; attempt++) {
        ty_agreement agreement = stage_agreement(mine, all, true);
        agreement.gives_up = always;
        EXPECT(stage_agree(&agreement) != TY_OK);
    }
    EXPECT(the.monitor->agreement <= 1);
}

/* Each in a process of its own, so that one failure does not hide the next. */
static bool passes(void (*run)(void))
{
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        alarm(30);
        run();
        stage_close();
        _exit(0);
    }
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        {"one_refusal_is_no_death", one_refusal_is_no_death},
        {"lasting_refusal_is_a_death", lasting_refusal_is_a_death},
        {"an_evicted_rank_is_not_believed", an_evicted_rank_is_not_believed},
        {"another_host_is_the_one_cut_off", another_host_is_the_one_cut_off},
        {"a_rank_that_hears_nobody_leaves", a_rank_that_hears_nobody_leaves},
        {"an_interrupted_rank_does_not_run_ahead", an_interrupted_rank_does_not_run_ahead},
    };
    int failures = 0;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count > 1 && strcmp(arguments[1], cases[i].name) != 0)
            continue;
        bool passed = passes(cases[i].run);
        (void)fprintf(stderr, "%s: %s\n", cases[i].name, passed ? "passed" : "FAILED");
        failures += !passed;
    }
    return failures > 0;
}

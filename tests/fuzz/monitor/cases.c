/* Cases that fuzzing misses: a monitor among correct ranks, on an unreliable network. */
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/error.h"
#include "stage.h"

static ty_heartbeat heartbeats[MOST_RANKS];
static ty_member_set member_sets[MOST_RANKS];
static bool are_tables_old; /* they were queued long ago, so lack the monitor's later heartbeats */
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
    if (!are_tables_old)
        *ty_heartbeat_in(table, the.rank) = *ty_heartbeat_in(the.monitor->table, the.rank);
    if (!the.pages[sender])
        stage_land(stage_imm_of(sender, true));
}

/* Bit r of `ranks` says that rank r is heard. */
static void hear(uint32_t ranks)
{
    for (int32_t rank = 1; rank < the.ranks; rank++)
        if (rank < 32 && ranks >> rank & 1)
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

/* Rank 1 may have gone on without rank 0, and closed its connections in an admission. */
static void expect_no_exit_after_old_tables(void)
{
    are_tables_old = true;
    hear_all();
    the.refusals = INT32_MAX;
    for (int32_t i = 0; i < 100; i++)
        hear_nobody();
    EXPECT(!the.report->exited[1]);
}

static void refusal_after_a_stop_is_no_death(void)
{
    open_case("01", hear_all);
    hear_all();
    the.now_ms += 2 * TIMEOUT_MS;
    expect_no_exit_after_old_tables();
}

static void refusal_after_a_long_silence_is_no_death(void)
{
    open_case("01", hear_all);
    hear_all();
    while (the.now_ms < 30000)
        hear_nobody();
    expect_no_exit_after_old_tables();
}

static void a_death_is_seen_before_any_echo(void)
{
    are_tables_old = true;
    lasting_refusal_is_a_death();
}

static void deaths_are_seen_again_after_a_stop(void)
{
    open_case("01", hear_all);
    the.now_ms += 60000;
    hear_all();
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

/* Its last member exits, beside a rank that was evicted and still runs. */
static void an_evicted_rank_hides_no_exit(void)
{
    const int32_t evicted = 2;
    open_case("011", hear_all);
    ty_monitor_evict(the.monitor, &evicted, 1);
    hear_all();
    the.refusals = INT32_MAX;
    for (int32_t i = 0; i < 100; i++)
        hear(1U << evicted);
    EXPECT(the.report->exited[1]);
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

/* The first agreement of a recovery, with its restarts. */
static ty_status regroup(bool is_patient)
{
    ty_monitor_ignore_device(the.monitor, true);
    ty_status status;
    do {
        ty_agreement agreement = stage_agreement(mine, all, true);
        agreement.is_patient = is_patient;
        status = stage_agree(&agreement);
    } while (status != TY_OK && !the.monitor->evicted && stage_members_shrank());
    return status;
}

/* If it evicted the others instead, they would all leave as soon as they heard of it. */
static void a_rank_that_hears_nobody_leaves(void)
{
    open_case("0123", hear_nobody);
    hear_all();
    EXPECT(regroup(false) == TY_PEER && ty_error_rank() == the.rank);
    EXPECT(strstr(ty_error_message(), "no majority") && the.monitor->members.bits[0] == 0xE);
}

static void a_minority_goes_on_if_allowed(void)
{
    open_case("0123", hear_nobody);
    hear_all();
    ty_monitor_allow_minority(the.monitor, true);
    EXPECT(regroup(false) == TY_OK && the.monitor->agreeing.bits[0] == 1);
}

/* Each hears of its eviction only from this rank, and no other could tell it. */
static void yield_when_told(void)
{
    for (int32_t rank = 1; rank < the.ranks; rank++)
        heartbeats[rank].flags = the.written >> rank & 1 ? TY_HEARTBEAT_EVICTED : 0;
    hear_all();
}

static ty_status evict_all_others(void (*meanwhile)(void))
{
    const int32_t others[] = {1, 2, 3, 4, 5};
    open_case("012345", meanwhile);
    hear_all();
    ty_monitor_evict(the.monitor, others, 5);
    return regroup(false);
}

static void ranks_that_yield_are_no_rivals(void)
{
    EXPECT(evict_all_others(yield_when_told) == TY_OK);
}

/* They have evicted this rank at the same moment. */
static void ranks_that_do_not_yield_are_rivals(void)
{
    EXPECT(evict_all_others(hear_all) == TY_PEER && ty_error_rank() == the.rank);
}

/* Ranks 1 and 2 went on without it. That rank 1 has exited since makes it no half of the group. */
static void a_rank_that_missed_a_recovery_leaves(void)
{
    open_case("012", hear_nobody);
    heartbeats[1] = (ty_heartbeat){.epoch = 1, .flags = TY_HEARTBEAT_EXITED};
    hear_all();
    EXPECT(regroup(false) == TY_PEER && ty_error_rank() == the.rank);
}

static void a_recovery_waits_for_a_live_rank(void)
{
    open_case("00", hear_all);
    EXPECT(regroup(true) == TY_OK && the.now_ms >= PATIENCE_MS);
}

static void a_recovery_has_no_patience_for_the_rank_at_fault(void)
{
    open_case("00", hear_all);
    heartbeats[1] = (ty_heartbeat){.flags = TY_HEARTBEAT_FAILED, .fault = TY_FAULT_ABORTED};
    EXPECT(stage_fail(1) == TY_PEER && ty_error_cause() == TY_CAUSE_EXITED);
    EXPECT(regroup(true) == TY_OK && the.now_ms < PATIENCE_MS);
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

/* ---- Partners. Among 6 hosts, rank 3 is none of rank 0's at first ---- */

static bool writes_to(int32_t rank, uint32_t heard, int32_t milliseconds)
{
    the.written = 0;
    for (int32_t passed = 0; passed < milliseconds; passed += 50)
        hear(heard);
    return the.written >> rank & 1;
}

static void a_rank_is_answered_while_it_asks(void)
{
    open_case("012345", hear_all);
    EXPECT(!writes_to(3, UINT32_MAX, 3000));
    stage_ask(3);
    EXPECT(writes_to(3, UINT32_MAX, 3000));
    (void)writes_to(3, UINT32_MAX, 3000);
    EXPECT(!writes_to(3, UINT32_MAX, 3000));
}

static void a_quiet_successor_is_sought(void)
{
    open_case("012345", hear_all);
    hear_all();
    ty_monitor_ignore_device(the.monitor, true);
    EXPECT(!writes_to(3, 1U << 2, 500));
    EXPECT(writes_to(3, 0, 500));
}

static void heartbeats_keep_to_their_rail(void)
{
    open_case("000011112222", hear_all);
    (void)writes_to(4, UINT32_MAX, 3000);
    EXPECT(the.written == (1U << 4 | 1U << 8));
}

/* Rank 4 is its only partner. No table comes from that, but its neighbours still hear of all. */
static void a_lone_rank_seeks_witnesses(void)
{
    open_case("00001111", hear_all);
    hear_all();
    ty_monitor_ignore_device(the.monitor, true);
    EXPECT(!writes_to(6, UINT32_MAX, 500));
    for (int32_t passed = 0; passed < 500; passed += 50) {
        for (int32_t rank = 4; rank < 8; rank++)
            tell(1, rank, &heartbeats[rank]);
        hear(0xF);
    }
    EXPECT(the.written >> 6 & 1);
    EXPECT(!ty_gossip_peer_of(the.monitor, 6)->is_partner); /* or creation would wait for it */
}

/* The evicted rank's table lands on a member's. It must not be believed in that member's name. */
static void senders_that_share_a_slot_are_told_apart(void)
{
    const int32_t evicted = 1 + TY_GOSSIP_SLOTS;
    char hosts[MOST_RANKS + 1] = "";
    for (int32_t rank = 0; rank < MOST_RANKS; rank++)
        hosts[rank] = (char)('A' + rank);
    open_case(hosts, hear_nobody);
    ty_monitor_evict(the.monitor, &evicted, 1);
    tell(1, 1, &heartbeats[1]);
    heartbeats[2].flags = TY_HEARTBEAT_EXITED;
    tell(evicted, 2, &heartbeats[2]);
    tell(evicted, evicted, &heartbeats[evicted]);
    stage_pass(50);
    const ty_heartbeat *kept = the.monitor->evidence.heartbeats;
    EXPECT(kept[evicted].header.version == 1 && kept[2].header.version == 0);
    tell(1, 1, &heartbeats[1]);
    stage_pass(50);
    EXPECT(kept[1].header.version == 2);
}

/* ---- Waits ---- */

static uint64_t wait_began_ms;
static int wait_kind = TY_KIND_DISPATCH;

/* The device, which runs even while the process is stopped, waits for rank 1. Returns how long the
 * monitor lets it go on, up to `most`. */
static uint64_t wait_for(uint32_t heard, uint64_t most)
{
    uint64_t from = the.now_ms;
    while (!the.report->wait_limit_ns && the.now_ms - from < most) {
        uint64_t waited = (the.now_ms + 50 - wait_began_ms) * TY_MILLISECOND;
        the.report->stall = ty_stall_of(waited, 1, TY_WAIT_HEADER, wait_kind).word;
        hear(heard);
        EXPECT(the.report->wait_limit_ns <= waited);
    }
    return the.now_ms - from;
}

static void begin_wait(const char *hosts)
{
    open_case(hosts, hear_all);
    hear_all();
    wait_began_ms = the.now_ms;
}

static bool is_near(uint64_t measured, uint64_t expected)
{
    return measured + 250 >= expected && measured <= expected + 250;
}

static void a_late_rank_gets_patience(void)
{
    begin_wait("001");
    EXPECT(wait_for(UINT32_MAX, 2 * PATIENCE_MS) == PATIENCE_MS);
}

/* Even if the device names the one that is only late. */
static void a_silent_rank_gets_none(void)
{
    begin_wait("001");
    EXPECT(is_near(wait_for(1U << 1, PATIENCE_MS), TIMEOUT_MS));
}

static void a_deadlock_gets_none(void)
{
    begin_wait("00");
    heartbeats[1] = (ty_heartbeat){.flags = TY_HEARTBEAT_WAITING, .waited_ms = TIMEOUT_MS};
    EXPECT(wait_for(UINT32_MAX, PATIENCE_MS) == TIMEOUT_MS);
}

/* Ranks 0 and 1 wait for each other, and rank 2 is busy elsewhere. */
static uint64_t wait_in_a_circle(int kind)
{
    begin_wait("000");
    wait_kind = kind;
    heartbeats[1] = (ty_heartbeat){
        .flags = TY_HEARTBEAT_WAITING, .waited_ms = TIMEOUT_MS, .kind = (uint8_t)kind};
    return wait_for(UINT32_MAX, 2 * PATIENCE_MS);
}

static void a_late_rank_explains_a_circle_of_dispatches(void)
{
    EXPECT(wait_in_a_circle(TY_KIND_DISPATCH) == PATIENCE_MS);
}

static void a_late_rank_explains_no_circle_of_messages(void)
{
    EXPECT(wait_in_a_circle(TY_KIND_RECEIVE) == TIMEOUT_MS);
}

static void a_late_rank_may_stand_still_briefly(void)
{
    begin_wait("00");
    (void)wait_for(UINT32_MAX, 2 * TIMEOUT_MS);
    (void)wait_for(0, the.monitor->evidence.stale_ms + 200);
    (void)wait_for(UINT32_MAX, 200);
    EXPECT(!the.report->wait_limit_ns);
    EXPECT(is_near(wait_for(0, PATIENCE_MS), TIMEOUT_MS));
}

static void a_stop_within_a_wait_does_not_count(void)
{
    begin_wait("00");
    (void)wait_for(UINT32_MAX, PATIENCE_MS / 2);
    the.now_ms += 10 * PATIENCE_MS;
    EXPECT(is_near(wait_for(UINT32_MAX, PATIENCE_MS), PATIENCE_MS / 2));
}

/* A GPU finishes one long wait, and begins the next while its host is stopped. */
static void a_stop_before_a_wait_does_not_count(void)
{
    begin_wait("00");
    (void)wait_for(UINT32_MAX, PATIENCE_MS / 2);
    wait_began_ms = the.now_ms + 10;
    the.now_ms += 10 * PATIENCE_MS;
    EXPECT(is_near(wait_for(UINT32_MAX, 2 * PATIENCE_MS), PATIENCE_MS));
}

static void a_limit_ends_with_its_wait(void)
{
    begin_wait("00");
    (void)wait_for(UINT32_MAX, 2 * PATIENCE_MS);
    the.report->stall = ty_stall_of(TY_MILLISECOND, 1, TY_WAIT_HEADER, TY_KIND_COMBINE).word;
    hear_all();
    EXPECT(!the.report->wait_limit_ns);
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

#define NAMED(run)                                                                                 \
    {                                                                                              \
#run, run                                                                                  \
    }

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        NAMED(one_refusal_is_no_death),
        NAMED(lasting_refusal_is_a_death),
        NAMED(refusal_after_a_stop_is_no_death),
        NAMED(refusal_after_a_long_silence_is_no_death),
        NAMED(a_death_is_seen_before_any_echo),
        NAMED(deaths_are_seen_again_after_a_stop),
        NAMED(an_evicted_rank_is_not_believed),
        NAMED(an_evicted_rank_hides_no_exit),
        NAMED(another_host_is_the_one_cut_off),
        NAMED(a_rank_that_hears_nobody_leaves),
        NAMED(a_minority_goes_on_if_allowed),
        NAMED(ranks_that_yield_are_no_rivals),
        NAMED(ranks_that_do_not_yield_are_rivals),
        NAMED(a_rank_that_missed_a_recovery_leaves),
        NAMED(a_recovery_waits_for_a_live_rank),
        NAMED(a_recovery_has_no_patience_for_the_rank_at_fault),
        NAMED(an_interrupted_rank_does_not_run_ahead),
        NAMED(a_rank_is_answered_while_it_asks),
        NAMED(a_quiet_successor_is_sought),
        NAMED(heartbeats_keep_to_their_rail),
        NAMED(a_lone_rank_seeks_witnesses),
        NAMED(senders_that_share_a_slot_are_told_apart),
        NAMED(a_late_rank_gets_patience),
        NAMED(a_silent_rank_gets_none),
        NAMED(a_deadlock_gets_none),
        NAMED(a_late_rank_explains_a_circle_of_dispatches),
        NAMED(a_late_rank_explains_no_circle_of_messages),
        NAMED(a_late_rank_may_stand_still_briefly),
        NAMED(a_stop_within_a_wait_does_not_count),
        NAMED(a_stop_before_a_wait_does_not_count),
        NAMED(a_limit_ends_with_its_wait),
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

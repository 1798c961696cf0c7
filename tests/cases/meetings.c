/* Meetings are as sound as calls: creating a group, admitting, and making a buffer or a storage.
 * A child process plays the victim, since the death of a rank of the rig would end all others. */
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "group/buffer.h"
#include "group/meeting.h"
#include "harness/islands.h"
#include "harness/members.h"
#include "harness/trip.h"

#define RANKS 4
#define ALL ((1U << RANKS) - 1)
#define TIMEOUT 60 /* no test waits it out */
#define PROMPTLY 10

typedef enum meeting { CREATION, BUFFER, STORAGE, GATHER, OLD_MEMBER, NEWCOMER, MEETINGS } meeting;

/* An all-gather in shared memory. Like one over sockets, it fails if a rank has died. */
typedef struct line {
    atomic_uint posted[RANKS];
    uint8_t slots[2][RANKS][TY_PAYLOAD_BYTES];
} line;

typedef struct trial {
    meeting meeting;
    int32_t victim, island_ranks;
    int32_t fatal_gather; /* the victim dies as it enters this all-gather of the meeting, or 0 */
    double delay;         /* or so long into the meeting. Otherwise it dies after that */
    bool fails_early;     /* the next rank's all-gather before the fatal one fails already */
    line lines[3];
    atomic_bool has_died;
    double duration; /* of a meeting that the victim lived through */
    ty_status outcomes[RANKS];
} trial;

typedef struct caller {
    trial *trial;
    line *line;
    int32_t rank;
    unsigned members;
    int32_t gathers_left; /* until it dies */
    bool minds_death;
    int32_t gathers_to_failure;
} caller;

static int all_gather(void *context, const void *mine, void *all, size_t bytes)
{
    caller *c = context;
    if (--c->gathers_left == 0)
        (void)raise(SIGKILL);
    unsigned number = atomic_load(&c->line->posted[c->rank]) + 1;
    memcpy(c->line->slots[number % 2][c->rank], mine, bytes);
    atomic_store(&c->line->posted[c->rank], number);
    if (--c->gathers_to_failure == 0)
        return 1;
    double end = rig_seconds() + TIMEOUT;
    for (int32_t rank = 0; rank < RANKS; rank++) {
        if (!(c->members >> rank & 1))
            continue;
        for (bool is_late = false; atomic_load(&c->line->posted[rank]) < number;
             rig_sleep(0.0002)) {
            if (is_late)
                return 1;
            is_late = (c->minds_death && atomic_load(&c->trial->has_died)) || rig_seconds() > end;
        }
        all = mempcpy(all, c->line->slots[number % 2][rank], bytes);
    }
    return 0;
}

static ty_status create(caller *c, bool joins, ty_group **group)
{
    return ty_group_create(&TY_INIT(ty_group_options, .rank = c->rank, .ranks = RANKS,
                                    .timeout = TIMEOUT, .all_gather = all_gather, .context = c,
                                    .joins = joins, .uses = TY_USE_COLLECTIVES,
                                    .island_ranks = c->trial->island_ranks),
                           group);
}

/* Ranks compare the storage's number in a sum, so this fails if they have counted differently. */
static void require_usable(ty_group *group, int32_t rank, unsigned members)
{
    ty_storage *storage = NULL;
    void *memory = NULL;
    OK(ty_storage_create(group, &TY_INIT(ty_storage_options, .bytes = 64), &storage, &memory));
    *(float *)memory = (float)(1 << rank);
    ty_bucket bucket = {memory, 64, NULL};
    OK(ty_all_reduce(
        storage, &TY_INIT(ty_collective, .dtype = TY_FP32, .num_buckets = 1, .buckets = &bucket),
        NULL));
    REQUIRE_EQUAL(*(float *)memory, members);
    ty_storage_destroy(storage);
}

/* Rank r sends 700 * r bytes, which takes several exchanges. */
static ty_status gather(ty_group *group, int32_t rank)
{
    uint8_t mine[700 * RANKS];
    for (size_t i = 0; i < sizeof mine; i++)
        mine[i] = (uint8_t)(i * 7 + (size_t)rank);
    ty_gathered all;
    ty_status status = ty_meeting_gather(group, TY_KIND_EXCHANGE, mine, 700 * (uint64_t)rank, &all);
    for (uint64_t from = 0; status == TY_OK && from < RANKS; from++) {
        REQUIRE_EQUAL(all.sizes[from], 700 * from);
        for (uint64_t i = 0; i < all.sizes[from]; i++)
            REQUIRE_EQUAL(all.bytes[from * all.stride + i], (uint8_t)(i * 7 + from));
    }
    free(all.bytes);
    return status;
}

static ty_status meet(meeting which, caller *c, ty_group **group)
{
    ty_buffer *buffer = NULL;
    ty_storage *storage = NULL;
    void *memory = NULL;
    if (!*group)
        return create(c, which == NEWCOMER, group);
    switch (which) {
    case BUFFER: return ty_buffer_create(*group, 1 << 20, &buffer);
    case STORAGE:
        return ty_storage_create(*group, &TY_INIT(ty_storage_options, .bytes = 1 << 20), &storage,
                                 &memory);
    case GATHER: return gather(*group, c->rank);
    default: return ty_group_admit(*group, all_gather, c);
    }
}

static void die(int signal)
{
    (void)signal;
    (void)raise(SIGKILL);
}

/* Up to the end of the meeting, for the victim and the others. */
static ty_status go_to_meeting(trial *tr, int32_t rank, ty_group **group)
{
    bool is_victim = rank == tr->victim, awaits_newcomer = tr->meeting == NEWCOMER;
    unsigned founders = awaits_newcomer ? ALL ^ 1U << tr->victim : ALL;
    caller first = {tr, &tr->lines[0], rank, founders, 0, false, 0};
    caller second = {tr, &tr->lines[1], rank, ALL, 0, true, 0};
    uint8_t all[RANKS];
    if (tr->meeting != CREATION && !(awaits_newcomer && is_victim))
        OK(create(&first, awaits_newcomer, group));
    REQUIRE(all_gather(&second, "", all, 1) == 0);
    second.gathers_left = is_victim ? tr->fatal_gather : 0;
    if (tr->fails_early && rank == (tr->victim + 1) % RANKS)
        second.gathers_to_failure = tr->fatal_gather - 1;
    if (is_victim && tr->delay > 0) {
        struct timeval delay = {(time_t)tr->delay, 1 + (long)(tr->delay * 1e6) % 999999};
        REQUIRE(signal(SIGALRM, die) != SIG_ERR);
        REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = delay}, NULL) == 0);
    }
    double began = rig_seconds();
    ty_status status = meet(tr->meeting, &second, group);
    if (is_victim)
        tr->duration = rig_seconds() - began;
    REQUIRE(rig_seconds() - began < PROMPTLY);
    return status;
}

static void be_the_victim(trial *tr)
{
    int status = 0;
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
        ty_group *group = NULL;
        OK(go_to_meeting(tr, tr->victim, &group));
        die(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    atomic_store(&tr->has_died, true);
}

/* Only the caller's all-gather can see a process die that has no monitor yet. */
static void require_blame(const trial *tr, ty_status status)
{
    bool is_unknown = tr->meeting == CREATION || tr->meeting == NEWCOMER;
    if (status == TY_OK || (status == TY_SYSTEM && is_unknown))
        return;
    if (status != TY_PEER || ty_error_rank() != tr->victim || ty_error_cause() != TY_CAUSE_EXITED)
        rig_fail("rank %d is blamed: %s", ty_error_rank(), ty_error_message());
}

static void outlive_a_rank(rig_rank *self)
{
    trial *tr = self->argument;
    ty_group *group = NULL;
    int32_t rank = self->rank, witness = (tr->victim + 1) % RANKS;
    if (rank == tr->victim)
        be_the_victim(tr);
    else
        require_blame(tr, tr->outcomes[rank] = go_to_meeting(tr, rank, &group));
    rig_barrier(self);
    bool has_worked = tr->outcomes[witness] == TY_OK;
    if (rank != tr->victim)
        REQUIRE_EQUAL(tr->outcomes[rank] == TY_OK, has_worked);
    if (tr->meeting == CREATION && !has_worked)
        return;

    if (group && (has_worked || tr->meeting != NEWCOMER))
        OK(ty_group_recover(group, NULL));
    if (group)
        require_usable(group, rank, ALL ^ 1U << tr->victim);
    caller third = {tr, &tr->lines[2], rank, ALL, 0, false, 0};
    OK(meet(NEWCOMER, &third, &group));
    if (rank == tr->victim && tr->meeting == STORAGE && has_worked)
        OK(meet(STORAGE, &third, &group)); /* it is given the one that the others have */
    require_usable(group, rank, ALL);
    rig_barrier(self);
    ty_group_destroy(group);
}

/* Returns how long the meeting took the victim, or 0 if it died there. */
static double run_trial(trial given)
{
    char message[RIG_MESSAGE_BYTES];
    trial *tr = rig_share(sizeof *tr);
    *tr = given;
    if (!rig_run(RANKS, true, outlive_a_rank, tr, message))
        rig_fail("meeting %d, victim %d, islands of %d, all-gather %d, delay %g: %s", tr->meeting,
                 tr->victim, tr->island_ranks, tr->fatal_gather, tr->delay, message);
    double duration = tr->duration;
    rig_unshare(tr, sizeof *tr);
    return duration;
}

static void kill_throughout(int32_t island_ranks, int32_t times)
{
    uint64_t random = test_run.seed;
    for (meeting which = CREATION; which < MEETINGS; which++) {
        trial tr = {.meeting = which, .island_ranks = island_ranks, .victim = 2};
        double duration = run_trial(tr);
        for (int32_t i = 0; i < times; i++) {
            tr.victim = rig_below(&random, RANKS);
            tr.delay = duration * (i + rig_below(&random, 1000) / 1000.0 + 0.001) / times;
            run_trial(tr);
        }
    }
}

CASE(meetings_outlive_a_rank, .traits = STANDALONE | CONCURRENT | CPU_ONLY | PURE | NATIVE)
{
    const char *why = NULL;
    kill_throughout(0, test_rounds(4, 2));
    if (islands_available(&why))
        kill_throughout(2, test_rounds(1, 1));
}

CASE(meetings_outlive_a_rank_in_any_all_gather,
     .traits = STANDALONE | CONCURRENT | CPU_ONLY | PURE | NATIVE)
{
    static const meeting meetings[] = {CREATION, OLD_MEMBER, NEWCOMER};
    for (int32_t i = 0; i < COUNT(meetings); i++) {
        trial tr = {.meeting = meetings[i], .victim = 2, .fatal_gather = 1};
        while (run_trial(tr) == 0)
            tr.fatal_gather++;
        REQUIRE(tr.fatal_gather > 3);
    }
}

/* The rank that hears of the death first stops listening, and so looks dead to the others. */
CASE(meetings_blame_no_rank_whose_all_gather_failed_first,
     .traits = STANDALONE | CONCURRENT | CPU_ONLY | PURE | NATIVE)
{
    trial tr = {.meeting = CREATION, .victim = 2, .fatal_gather = 2};
    for (; run_trial(tr) == 0; tr.fatal_gather++) {
        trial early = tr;
        early.fails_early = true;
        run_trial(early);
    }
    REQUIRE(tr.fatal_gather > 3);
}

/* ---- Ranks that are alive ---- */

static void make_buffer(test *t)
{
    ty_buffer *buffer = NULL;
    test_note(t, ty_buffer_create(t->group, 4096, &buffer));
}

static void make_storage(test *t)
{
    ty_storage *storage = NULL;
    void *memory = NULL;
    test_note(t, ty_storage_create(t->group, &TY_INIT(ty_storage_options, .bytes = 64), &storage,
                                   &memory));
}

CASE(meetings_of_two_kinds_fail_on_all)
{
    OPEN(t);
    (t->rank == 0 ? make_storage : make_buffer)(t);
    EXPECT(t, TY_MISMATCH, 0, "rank 0 kind storage buffer");
    make_buffer(t);
    EXPECT_NO_ERROR(t);
    RUN(t);
}

CASE(meetings_name_a_rank_whose_group_has_failed, .traits = CONCURRENT)
{
    OPEN(t);
    if (t->rank == 2)
        ty_group_abort(t->group);
    double began = rig_seconds();
    make_buffer(t);
    EXPECT(t, t->rank == 2 ? TY_ABORTED : TY_PEER, 2, "rank 2 aborted");
    REQUIRE(rig_seconds() - began < PROMPTLY);
    rig_barrier(t->self);
    OK(ty_group_recover(t->group, NULL));
    t->has_failed = false;
    make_storage(t);
    EXPECT_NO_ERROR(t);
    RUN(t);
}

CASE(meetings_await_a_late_rank, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = 1);
    if (t->rank == 1)
        rig_sleep(2);
    make_buffer(t);
    EXPECT_NO_ERROR(t);

    t->group->hooks.join_timeout = 0.5;
    if (t->rank != 1) {
        make_buffer(t);
        REQUIRE_EQUAL(t->error.cause, TY_CAUSE_ABSENT);
    }
    rig_barrier(t->self);
    if (t->rank == 1) /* the others' payloads are there, but it is too late */
        make_buffer(t);
    EXPECT(t, TY_PEER, 1, "buffer creation stalled rank 1 alive");
    rig_barrier(t->self);
}

static ty_status meet_and_dawdle(void *context, const void *mine, void *all)
{
    ty_status status = ty_monitor_meet(context, mine, all);
    rig_sleep(1.5);
    return status;
}

/* Mapping or pinning a large piece takes long, and may wait for the GPU's queue. */
CASE(meetings_await_a_rank_that_is_slow_to_share, .traits = CONCURRENT | TIMED | CPU_ONLY)
{
    OPEN(t, .timeout = 1);
    ty_buffer *buffer = NULL;
    ty_buffer_request request = {.bytes = 4096, .memory = t->group->memory};
    ty_meeting_begin(t->group, t->group->monitoring.monitor, TY_KIND_BUFFER);
    if (t->rank == 1)
        t->group->bootstrap.exchange = meet_and_dawdle;
    OK(ty_meeting_end(t->group, ty_buffer_share(t->group, TY_OK, &request, &buffer)));
    rig_barrier(t->self);
}

/* A failed meeting frees its memory before it ends, which waits for the queued calls. */
CASE(meetings_end_the_devices_waits_at_once, .traits = CONCURRENT)
{
    OPEN(t);
    if (t->rank == 2) {
        ty_group_abort(t->group);
    } else {
        uint32_t failed = 0;
        ty_meeting_begin(t->group, t->group->monitoring.monitor, TY_KIND_BUFFER);
        REQUIRE_EQUAL(ty_bootstrap_barrier(&t->group->bootstrap, TY_OK), TY_PEER);
        OK(ty_group_copy(t->group, &failed, &t->group->ctx.state->failed, sizeof failed));
        REQUIRE(failed);
        REQUIRE_EQUAL(ty_meeting_end(t->group, TY_PEER), TY_PEER);
    }
    rig_barrier(t->self);
    OK(ty_group_recover(t->group, NULL));
    RUN(t);
}

CASE(meetings_against_a_call, .traits = CONCURRENT | TIMED)
{
    OPEN(t, .timeout = 1);
    test_begin(t);
    if (t->rank == 3) /* unlike a buffer, this waits before it allocates, which may block */
        make_storage(t);
    else
        test_note(t, ty_barrier(t->group, t->streams[0]));
    test_settle(t);
    REQUIRE_EQUAL(t->error.cause, TY_CAUSE_MISMATCH);
    EXPECT(t, TY_PEER, 3, "rank 3 other calls");
    OK(ty_group_recover(t->group, NULL));
    t->has_failed = false;
    make_buffer(t);
    EXPECT_NO_ERROR(t);
}

CASE(meetings_go_back_after_a_newcomer_without_memory, .traits = CONCURRENT)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    test_exclude(t, 3);
    ty_group_options options = t->options;
    options.joins = 1;
    ty_hooks hooks = {.path = test_run.path, .fail_allocation = true};
    islands_add_hooks(t, &hooks);
    ty_group *other = NULL;
    test_note(t, t->rank == 3 ? ty_group_create_hooked(&options, &hooks, &other)
                              : ty_group_admit(t->group, rig_all_gather, t->self));
    EXPECT(t, TY_NO_MEMORY, 3, "rank 3 window");
    RUN(t, .in_place = true);
}

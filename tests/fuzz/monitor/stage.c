#include "stage.h"

#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>

#include "os/clock.h"

#define SECRET 0xA5A5A5A5A5A5A5A5
#define WITH_PAYLOADS TY_MAX_RANKS /* the bit of immediate data that follows the rank */
#define ASKS (2 * TY_MAX_RANKS)    /* and the next */
#define SLACK_MS 1000              /* for the steps in which time passes */

stage the;

/* ---- The clock. The linker sends the library's calls here ------------------------------------ */

int __real_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now);
int __real_nanosleep(const struct timespec *time, struct timespec *left);
int __wrap_nanosleep(const struct timespec *time, struct timespec *left);

static _Thread_local bool is_staged; /* libFuzzer's own threads keep to the real clock */

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    if (!is_staged)
        return __real_clock_gettime(clock, now);
    *now = (struct timespec){(time_t)(the.now_ms / 1000), (long)(the.now_ms % 1000) * 1000000};
    return 0;
}

int __wrap_nanosleep(const struct timespec *time, struct timespec *left)
{
    if (!is_staged)
        return __real_nanosleep(time, left);
    EXPECT(the.now_ms <= the.deadline_ms);
    the.meanwhile();
    return 0;
}

static void await_rest(void)
{
    while (the.runs && sem_wait(&the.rested) != 0)
        continue;
    the.runs = false;
}

void stage_pass(uint64_t milliseconds)
{
    await_rest();
    the.now_ms += milliseconds;
    the.runs = true;
    eventfd_write(the.monitor->doorbell, 1);
    sem_post(&the.woken);
    await_rest();
}

/* ---- The network ---------------------------------------------------------------------------- */

static void wait_for_work(ty_transport *transport, int fd, uint64_t max_ns)
{
    (void)transport, (void)fd;
    is_staged = true;
    EXPECT(max_ns <= TY_SECOND);
    if (the.leaves) {
        the.now_ms++;
        sched_yield();
        return;
    }
    sem_post(&the.rested);
    while (sem_wait(&the.woken) != 0)
        continue;
}

static ty_status register_region(ty_transport *transport, ty_region *region)
{
    (void)transport, (void)region;
    return TY_OK;
}

static ty_status add_peers(ty_transport *transport, const ty_address *addresses, int32_t ranks)
{
    (void)transport, (void)addresses, (void)ranks;
    return TY_OK;
}

static void add_event(ty_event event)
{
    EXPECT(the.waiting < (int32_t)(sizeof the.events / sizeof event));
    the.events[the.waiting++] = event;
}

static ty_posting post(ty_transport *transport, ty_write *write)
{
    (void)transport;
    const ty_piece *piece = write->pieces;
    bool with_payloads = write->imm & WITH_PAYLOADS;
    EXPECT(write->peer >= 0 && write->peer < the.monitor->num_peers);
    EXPECT((write->imm & ~(uint64_t)ASKS) == stage_imm_of(the.rank, with_payloads));
    EXPECT(piece->to_offset == the.rank % TY_GOSSIP_SLOTS * ty_gossip_table_bytes(the.ranks, true));
    EXPECT(piece->from_offset == 0 &&
           piece->bytes == ty_gossip_table_bytes(the.ranks, with_payloads));
    if (the.refusals > 0) {
        the.refusals--;
        return TY_POST_AGAIN;
    }
    the.written |= 1ULL << the.monitor->peers[write->peer].rank;
    add_event((ty_event){.kind = TY_EVENT_SENT, .write = write});
    return TY_POSTED;
}

static int32_t poll_events(ty_transport *transport, ty_event *events, int32_t most)
{
    (void)transport;
    int32_t count = TY_MIN(most, the.waiting);
    the.waiting -= count;
    memcpy(events, the.events + the.waiting, (size_t)count * sizeof *events);
    return count;
}

static void close_transport(ty_transport *transport)
{
    (void)transport;
}

uint64_t stage_imm_of(int32_t rank, bool with_payloads)
{
    return the.monitor->secret | (with_payloads ? WITH_PAYLOADS : 0) | (uint64_t)rank;
}

void stage_ask(int32_t rank)
{
    stage_land(stage_imm_of(rank, false) | ASKS);
}

void stage_land(uint64_t imm)
{
    add_event((ty_event){.kind = TY_EVENT_LANDED, .imm = imm});
}

ty_gossip_table *stage_table_of(int32_t rank)
{
    if (the.pages[rank])
        return rank == the.rank ? NULL : ty_gossip_table_on(the.pages[rank], the.ranks);
    if (the.hosts.of[rank] < 0)
        return NULL;
    return (ty_gossip_table *)(the.monitor->recv_buffer.at +
                               rank % TY_GOSSIP_SLOTS * ty_gossip_table_bytes(the.ranks, true));
}

/* ---- The caller ----------------------------------------------------------------------------- */

static int never(void *context)
{
    (void)context;
    return 0;
}

static void check_warning(void *context, ty_log_level level, const char *message)
{
    (void)context;
    EXPECT(level == TY_LOG_WARNING && strstr(message, "rank "));
}

/* In no time, as the number of these depends on how soon the thread starts. */
static void greet(void)
{
    await_rest();
    for (int32_t i = 0; i < the.monitor->num_peers; i++)
        stage_land(stage_imm_of(the.monitor->peers[i].rank, false));
    stage_pass(0);
}

/* Status pages are no larger than they have to be, so that a sanitizer sees any overrun. */
static void lay_out(const char *hosts)
{
    uint64_t labels[MOST_RANKS];
    uint8_t excluded[MOST_RANKS];
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        labels[rank] = (uint64_t)hosts[rank];
        excluded[rank] = hosts[rank] == '-';
        if (hosts[rank] == hosts[the.rank]) {
            the.pages[rank] = calloc(1, ty_status_page_bytes(the.ranks));
            EXPECT(the.pages[rank]);
        }
    }
    ty_islands_build(&the.hosts, &(ty_group_options){.ranks = the.ranks}, labels, excluded);
}

void stage_open(const char *hosts, int32_t rank)
{
    the = (stage){.transport = {.is_tcp = true,
                                .register_region = register_region,
                                .add_peers = add_peers,
                                .post = post,
                                .poll = poll_events,
                                .sleep = wait_for_work,
                                .close = close_transport},
                  .rank = rank,
                  .ranks = (int32_t)strlen(hosts),
                  .report = calloc(1, sizeof *the.report),
                  .now_ms = 1,
                  .deadline_ms = 1,
                  .meanwhile = greet,
                  .runs = true};
    EXPECT(the.report && the.ranks <= MOST_RANKS && rank < the.ranks && hosts[rank] != '-');
    sem_init(&the.woken, 0, 0);
    sem_init(&the.rested, 0, 0);
    lay_out(hosts);
    ty_logger_open(&the.logger, check_warning, NULL);
    is_staged = true;

    ty_monitor_setup setup = {.hosts = &the.hosts,
                              .rank = rank,
                              .timeouts = {TIMEOUT_MS * TY_MILLISECOND,
                                           PATIENCE_MS * TY_MILLISECOND,
                                           TIMEOUT_MS * TY_MILLISECOND},
                              .logger = &the.logger,
                              .report = the.report,
                              .pages = the.pages};
    ty_monitor_address contacts[MOST_RANKS];
    EXPECT(ty_monitor_create(&setup, &the.transport, contacts, &the.monitor) == TY_OK);
    for (int32_t other = 0; other < the.ranks; other++) {
        contacts[other] = (ty_monitor_address){.secret = SECRET, .job = JOB};
        memset(contacts[other].host, hosts[other], TY_HOST_NAME_BYTES); /* with no end */
    }
    EXPECT(ty_monitor_start(the.monitor, contacts, never, NULL) == TY_OK);
    ty_monitor_renew(the.monitor, 0);
    stage_pass(0);
}

void stage_close(void)
{
    the.leaves = true;
    sem_post(&the.woken);
    ty_monitor_destroy(the.monitor);
    ty_logger_close(&the.logger);
    is_staged = false;
    sem_destroy(&the.woken);
    sem_destroy(&the.rested);
    for (int32_t rank = 0; rank < the.ranks; rank++)
        free(the.pages[rank]);
    free(the.report);
}

ty_status stage_fail(int32_t culprit)
{
    uint64_t waited = TIMEOUT_MS * TY_MILLISECOND;
    the.report->stall = ty_stall_of(waited, culprit, TY_WAIT_HEADER, TY_KIND_DISPATCH).word;
    the.report->failure = ty_fault_of(TY_FAULT_TIMEOUT, culprit, TY_WAIT_HEADER, 1, the.rank);
    the.report->failed = 1;
    the.deadline_ms = the.now_ms + 4 * (uint64_t)the.monitor->evidence.stale_ms + SLACK_MS;
    return ty_monitor_explain(the.monitor);
}

ty_agreement stage_agreement(const void *mine, void *all, bool is_first)
{
    return (ty_agreement){.mine = mine,
                          .all = all,
                          .timeout_ns = TIMEOUT_MS * TY_MILLISECOND,
                          .gives_up = never,
                          .is_first = is_first};
}

ty_status stage_agree(ty_agreement *agreement)
{
    uint64_t limit = agreement->is_patient ? PATIENCE_MS : TIMEOUT_MS;
    the.deadline_ms = the.now_ms + 2 * (limit + the.monitor->evidence.stale_ms) + SLACK_MS;
    return ty_monitor_agree(the.monitor, agreement);
}

void stage_renew(void)
{
    memset(the.report, 0, sizeof *the.report);
    ty_monitor_renew(the.monitor, the.monitor->evidence.epoch + 1);
}

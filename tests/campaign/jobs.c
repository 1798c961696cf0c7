/* Drawing random jobs, and describing them. */
#include <inttypes.h>

#include "rig/numbers.h"
#include "trial.h"

#define PATIENT_TIMEOUT 60 /* where nothing may depend on a timeout */

const char *const fault_names[FAULT_KINDS] = {"kill",     "stop", "skip",      "wrong call",
                                              "disorder", "cut",  "kill host", "cut host"};

job plain_job(int ranks, int island_ranks, int route, double timeout)
{
    job j = {.ranks = ranks, .island_ranks = island_ranks, .calls = 6, .timeout = timeout};
    for (int rank = 0; island_ranks && rank < ranks; rank++)
        j.host_of[rank] = rank / island_ranks;
    j.hosts = j.host_of[ranks - 1] + 1;
    j.route = j.hosts > 1 ? route : 0;
    return j;
}

/* Survivors may finish the call of a fault and the next, and an admission skips some more. */
void add_fault(job *j, fault b)
{
    j->faults[j->num_faults++] = b;
    j->calls = (b.call | 1) + 7;
    j->split |= b.moment == BETWEEN;
}

static void scatter(job *j, uint64_t *random)
{
    for (int rank = j->ranks - 1; rank > 0; rank--) {
        int other = rig_below(random, rank + 1), host = j->host_of[rank];
        j->host_of[rank] = j->host_of[other];
        j->host_of[other] = host;
    }
}

/* Small groups are the more common, as they cost less and have more corners. */
static job draw_job(uint64_t *random, bool several_hosts, bool wired, double timeout)
{
    int ranks = 3 + rig_below(random, rig_below(random, 3) ? 6 : MOST_RANKS - 2);
    int hosts = 2 + rig_below(random, 4), route = TY_ROUTE_DIRECT + rig_below(random, 2);
    job j = plain_job(ranks, several_hosts ? (ranks + hosts - 1) / hosts : 0, route, timeout);
    j.streams = rig_below(random, 2);
    j.split = rig_below(random, 2);
    j.in_place = !rig_below(random, 4);
    j.wired = several_hosts && wired;
    j.island_ranks = j.wired ? 0 : j.island_ranks;
    if (j.wired && rig_below(random, 2))
        scatter(&j, random);
    return j;
}

static follow_up draw_follow_up(uint64_t *random, fault_kind what)
{
    static const follow_up of_death[] = {RECOVER, RECOVER, REPLACE, RECOVER_REPLACE, SECOND_DEATH};
    static const follow_up of_sleep[] = {RECOVER, WAKE, WAKE, WAKE_AND_ADMIT, SECOND_DEATH};
    int choice = rig_below(random, 5);
    return what == KILL                             ? of_death[choice]
           : what == STOP || what == SKIP           ? of_sleep[choice]
           : what == WRONG_CALL || what == DISORDER ? (choice % 2 ? EXPEL : RECOVER)
                                                    : RECOVER;
}

job draw_faulty_job(uint64_t seed, bool wired, double timeout)
{
    static const fault_kind harms[] = {KILL,       KILL,     KILL,      STOP, STOP, SKIP,    SKIP,
                                       WRONG_CALL, DISORDER, KILL_HOST, CUT,  CUT,  CUT_HOST};
    uint64_t random = rig_derive(seed, 0);
    fault_kind what =
        harms[rig_below(&random, (int)(sizeof harms / sizeof *harms) - (wired ? 0 : 3))];
    bool cuts = what == CUT || what == CUT_HOST;
    bool several_hosts = rig_below(&random, 2) || cuts || what == KILL_HOST;
    bool is_prompt = what == KILL || what == KILL_HOST || what == WRONG_CALL;
    job j = draw_job(&random, several_hosts, (rig_below(&random, 3) == 0 && wired) || cuts,
                     is_prompt ? PATIENT_TIMEOUT : timeout);
    j.seed = seed;
    fault b = {.kind = what, .victim = rig_below(&random, j.ranks)};
    b.call = rig_below(&random, 6);
    b.moment = (moment)rig_below(&random, MOMENTS);
    b.follow_up = draw_follow_up(&random, what);
    b.second = (b.victim + 1 + rig_below(&random, j.ranks - 1)) % j.ranks;
    b.delay = 0.0001 * (1 << rig_below(&random, 12));
    b.delay *= 1 + rig_below(&random, 100) / 100.0;

    int size = __builtin_popcount(host_set(&j, b.victim));
    if (cuts && (size == 1 || 2 * size > j.ranks))
        b.kind = size == 1 ? CUT_HOST : CUT;
    if (what == WRONG_CALL || what == DISORDER)
        b.moment = BEFORE;
    if (what == DISORDER || (what == WRONG_CALL && b.call == 0))
        b.call += 2 - b.call % 2;
    add_fault(&j, b);
    return j;
}

/* A rank that has other hosts to serve must destroy its group before it exits. */
job draw_healthy_job(uint64_t seed, bool wired)
{
    uint64_t random = rig_derive(seed, 1);
    bool several_hosts = rig_below(&random, 2);
    job j = draw_job(&random, several_hosts, rig_below(&random, 4) == 0 && wired, 10);
    j.seed = seed;
    j.calls = 1 + rig_below(&random, 12);
    j.lateness = rig_below(&random, 3) ? 0.01 : 1;
    j.exits = !several_hosts && rig_below(&random, 2);
    return j;
}

void describe_job(const job *j, FILE *to)
{
    static const char *const moments[] = {"before", "in the send half of", "in the middle of",
                                          "in the receive half of"};
    static const char *const follow_ups[] = {
        "recover", "wake",         "wake and admit", "replace", "recover and replace",
        "expel",   "second death", "wake in time"};
    (void)fprintf(to, "seed %" PRIu64 ": hosts ", j->seed);
    for (int rank = 0; rank < j->ranks; rank++)
        (void)fputc('a' + j->host_of[rank], to);
    (void)fprintf(to, "%s%s, %s %s%s", j->wired ? " on a wire" : "",
                  !j->route                     ? ""
                  : j->route == TY_ROUTE_DIRECT ? ", direct"
                                                : ", relayed",
                  j->split ? "split" : "whole", j->streams ? "streams" : "batches",
                  j->in_place ? " in place" : "");
    for (const fault *b = j->faults; b < j->faults + j->num_faults; b++) {
        (void)fprintf(to, "; %s: rank %d %s call %d, %s", fault_names[b->kind], b->victim,
                      moments[b->moment], b->call, follow_ups[b->follow_up]);
        if (b->follow_up == SECOND_DEATH)
            (void)fprintf(to, " of rank %d after %.1f ms", b->second, 1000 * b->delay);
    }
    (void)fputc('\n', to);
}

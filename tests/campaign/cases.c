/* The jobs that are fixed, not drawn at random. */
#include "trial.h"

#define MOST_CASES 64

typedef struct list {
    int count;
    double timeout;
    job jobs[MOST_CASES];
} list;

/* Without a route, 4 ranks on one host. Otherwise 2 hosts of `ranks` / 2. */
static job *add_case(list *l, int ranks, int route, fault b)
{
    bool is_prompt = kills(b.kind);
    job *j = &l->jobs[l->count];
    *j = plain_job(ranks, route ? ranks / 2 : 0, route, is_prompt ? 60 : l->timeout);
    j->seed = (uint64_t)l->count++;
    j->wired = b.kind == CUT || b.kind == CUT_HOST;
    j->island_ranks = j->wired ? 0 : j->island_ranks;
    add_fault(j, b);
    return j;
}

static void add_deaths(list *l)
{
    for (int call = 2; call < 4; call++) { /* publish, gather, return and reduce */
        add_case(l, 4, 0, (fault){KILL, 2, call, .moment = IN_SEND});
        add_case(l, 4, 0, (fault){KILL, 2, call, .moment = IN_RECEIVE});
    }
    add_case(l, 4, 0, (fault){STOP, 2, 3, IN_SEND, .follow_up = WAKE});
    add_case(l, 4, 0, (fault){STOP, 2, 3, IN_SEND, .follow_up = WAKE})->streams = true;
    add_case(l, 4, 0, (fault){STOP, 2, 3, IN_RECEIVE, .follow_up = WAKE})->in_place = true;
    add_case(l, 4, 0, (fault){SKIP, 3, 2, .follow_up = WAKE_AND_ADMIT});
    add_case(l, 6, 0, (fault){.kind = DISORDER, .victim = 3, .call = 2})->streams = true;
}

static void add_follow_ups(list *l, int route)
{
    add_case(l, 4, route, (fault){KILL, 1, 3, .follow_up = REPLACE})->in_place = true;
    add_case(l, 4, route, (fault){KILL, 0, 2, .follow_up = RECOVER_REPLACE})->in_place = true;
    add_case(l, 4, route, (fault){KILL, 2, 2, .follow_up = SECOND_DEATH, .second = 0});
    add_case(l, 4, route,
             (fault){KILL, 2, 3, .follow_up = SECOND_DEATH, .second = 1, .delay = 0.01});

    job *j = add_case(l, 6, route, (fault){.kind = KILL, .victim = 4, .call = 1});
    j->timeout = l->timeout;
    add_fault(j, (fault){STOP, 3, 6, .moment = IN_SEND});
    add_fault(j, (fault){KILL, 5, 11, .moment = IN_RECEIVE}); /* the last of its host */
    add_fault(j, (fault){.kind = SKIP, .victim = 0, .call = 16});
    add_fault(j, (fault){KILL, 2, 21, .moment = IN_SEND});
}

static job *add_plain(list *l, int ranks, int island_ranks)
{
    job *j = &l->jobs[l->count];
    *j = plain_job(ranks, island_ranks, TY_ROUTE_DIRECT, l->timeout);
    j->seed = (uint64_t)l->count++;
    return j;
}

/* At first no heartbeats pass between ranks 0 and 3. */
static void add_lost_partners(list *l)
{
    static const int victims[] = {1, 2, 4, 5};
    job *j = add_plain(l, 6, 1);
    for (int i = 0; i < 4; i++)
        add_fault(j, (fault){.kind = KILL, .victim = victims[i], .call = 1 + 5 * i});
    add_fault(add_plain(l, 6, 1), (fault){KILL_MANY, 1, 2, .victims = 0x36});
}

static void add_delays(list *l)
{
    job *j = add_plain(l, 4, 2);
    add_fault(j, (fault){LATE, 0, 2, .delay = 0.3 * l->timeout});
    j->pause = (pause_plan){true, 0, 0.1 * l->timeout};

    j = add_plain(l, 4, 2);
    j->is_patient = true;
    add_fault(
        j, (fault){STOP, 3, 2, .follow_up = LATE_SURVIVOR, .second = 0, .delay = 3 * l->timeout});
}

/* Most ranks are on other hosts, where they miss only the header of the culprit's neighbour. */
static void add_remote_majority(list *l)
{
    add_fault(add_plain(l, 6, 2), (fault){.kind = DISORDER, .victim = 1, .call = 4});
}

bool list_case(int index, bool wired, double timeout, job *j)
{
    static list l;
    l = (list){.timeout = timeout};
    add_deaths(&l);
    add_lost_partners(&l);
    add_delays(&l);
    add_remote_majority(&l);
    add_follow_ups(&l, 0);
    for (int route = TY_ROUTE_DIRECT; route <= TY_ROUTE_RELAYED; route++) {
        add_follow_ups(&l, route);
        add_case(&l, 8, route, (fault){.kind = KILL_HOST, .victim = 5, .call = 2});
    }
    for (int route = TY_ROUTE_DIRECT; wired && route <= TY_ROUTE_RELAYED; route++) {
        add_case(&l, 8, route, (fault){.kind = CUT, .victim = 5, .call = 2});
        add_case(&l, 8, route, (fault){CUT, 5, 3, .moment = IN_RECEIVE})->streams = true;
        add_case(&l, 8, route, (fault){.kind = CUT_HOST, .victim = 5, .call = 2});
    }
    if (wired)
        add_case(&l, 4, TY_ROUTE_DIRECT, (fault){.kind = CUT_HOST, .victim = 2, .call = 2})
            ->allows_minority = true;
    if (index < l.count)
        *j = l.jobs[index];
    return index < l.count;
}

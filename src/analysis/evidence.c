#include "analysis/evidence.h"

#include <math.h>
#include <stdlib.h>

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double ty_median(double *values, int32_t count)
{
    if (count == 0)
        return 0;
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[(count - 1) / 2];
}

static const ty_record *find_record(const ty_profile *profile, uint64_t number)
{
    uint64_t index = profile->num_records ? number - profile->records[0].number : 0;
    bool held = index < (uint64_t)profile->num_records && profile->records[index].number == number;
    return held ? &profile->records[index] : NULL;
}

const ty_record *ty_evidence_record(const ty_evidence *e, int32_t index, int32_t call)
{
    return find_record(&e->profiles[e->ranks[index]], e->numbers[call]);
}

double ty_evidence_arrival(const ty_evidence *e, int32_t index, int32_t call)
{
    return -(double)ty_evidence_record(e, index, call)->late_ns;
}

double ty_evidence_work(const ty_evidence *e, int32_t index, int32_t call)
{
    const ty_record *record = ty_evidence_record(e, index, call), *before = record - 1;
    return (double)(int64_t)(record->start_ns - before->start_ns - before->late_ns);
}

const ty_wait *ty_evidence_total(const ty_evidence *e, int32_t waiter, int32_t awaited)
{
    const ty_profile *profile = &e->profiles[e->ranks[waiter]];
    return (e->kind == TY_KIND_COMBINE ? profile->combine_waits : profile->dispatch_waits) +
           e->ranks[awaited];
}

bool ty_evidence_same_island(const ty_evidence *e, int32_t one, int32_t other)
{
    return !e->island_of || e->island_of[e->ranks[one]] == e->island_of[e->ranks[other]];
}

static bool all_recorded(const ty_evidence *e, uint64_t number)
{
    for (int32_t w = 0; w < e->active; w++) {
        const ty_profile *profile = &e->profiles[e->ranks[w]];
        const ty_record *record = find_record(profile, number);
        if (!record || record == profile->records ||
            (record->combines != 0) != (e->kind == TY_KIND_COMBINE))
            return false;
    }
    return true;
}

void ty_evidence_collect(ty_evidence *e, int kind)
{
    const ty_profile *first = &e->profiles[e->ranks[0]];
    double floors[TY_MAX_RECORDS], movings[TY_MAX_RECORDS], each[TY_MAX_RANKS];
    e->kind = kind;
    e->calls = 0;
    for (int32_t i = 0; i < first->num_records; i++) {
        if (!all_recorded(e, first->records[i].number))
            continue;
        int32_t call = e->calls++;
        e->numbers[call] = first->records[i].number;
        floors[call] = INFINITY;
        for (int32_t w = 0; w < e->active; w++) {
            const ty_record *record = ty_evidence_record(e, w, call);
            floors[call] = fmin(floors[call], (double)record->late_ns);
            each[w] = (double)record->moving_ns;
        }
        movings[call] = ty_median(each, e->active);
    }
    e->floor = ty_median(floors, e->calls);
    e->moving = ty_median(movings, e->calls);
}

/* The gathered profiles, arranged for ty_diagnose. Times are nanoseconds. */
#ifndef TY_ANALYSIS_EVIDENCE_H
#define TY_ANALYSIS_EVIDENCE_H

#include "protocol/signal.h"

/* For one kind of call. Only active ranks, which have made calls, count; they are numbered from
 * 0. */
typedef struct ty_evidence {
    const ty_profile *profiles;
    const int32_t *island_of;
    int32_t active;
    int32_t ranks[TY_MAX_RANKS]; /* the active ones */
    double noise;                /* delays below this mean nothing */
    int kind;
    /* Of this kind that all ranks have a record of, and of the one before. */
    int32_t calls;
    uint64_t numbers[TY_MAX_RECORDS]; /* of those calls */
    double moving;                    /* the median time that one spends on moving rows */
    double floor;                     /* and the median wait of the rank that waits least in it */
} ty_evidence;

/* Fills in the fields from `kind` on. */
void ty_evidence_collect(ty_evidence *e, int kind);

const ty_record *ty_evidence_record(const ty_evidence *e, int32_t index, int32_t call);

/* Two measures of how late a rank came to a call, each to be compared with other ranks'. All wait
 * for the last, so the less a rank waits, the later it came. The second is its time since the
 * previous call, not counting waits. Neither needs a common clock. */
double ty_evidence_arrival(const ty_evidence *e, int32_t index, int32_t call);
double ty_evidence_work(const ty_evidence *e, int32_t index, int32_t call);

const ty_wait *ty_evidence_total(const ty_evidence *e, int32_t waiter, int32_t awaited);
bool ty_evidence_same_island(const ty_evidence *e, int32_t one, int32_t other);

/* The lower one of an even count, so that half of the values may be outliers; 0 of none. Sorts. */
double ty_median(double *values, int32_t count);

#endif

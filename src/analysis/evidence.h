/* The gathered profiles, arranged for ty_diagnose. Times are nanoseconds. */
#ifndef TY_ANALYSIS_EVIDENCE_H
#define TY_ANALYSIS_EVIDENCE_H

#include "protocol/signal.h"

/* One kind of call. A witness is a rank that has made calls; they are numbered from 0. */
typedef struct ty_evidence {
    const ty_profile *profiles;
    const int32_t *island_of;
    int32_t active;
    int32_t ranks[TY_MAX_RANKS]; /* of the witnesses */
    double noise;                /* delays below this mean nothing */
    int kind;
    int32_t calls;                    /* of this kind, that all recall, with the call before */
    uint64_t numbers[TY_MAX_RECORDS]; /* theirs */
    double moving;                    /* the median time that one spends on moving rows */
    double floor;                     /* and the median wait of the rank that waits least in it */
} ty_evidence;

/* Fills in the fields from `kind` on. */
void ty_evidence_collect(ty_evidence *e, int kind);

const ty_record *ty_evidence_record(const ty_evidence *e, int32_t index, int32_t call);

/* Two views of how late a witness came to a call, each to be compared with other witnesses'. All
 * wait for the last, so the less a rank waits, the later it came. And since the call before, it has
 * been busy for a time, not counting waits. Neither needs a common clock. */
double ty_evidence_arrival(const ty_evidence *e, int32_t index, int32_t call);
double ty_evidence_work(const ty_evidence *e, int32_t index, int32_t call);

const ty_wait *ty_evidence_total(const ty_evidence *e, int32_t waiter, int32_t awaited);
bool ty_evidence_same_island(const ty_evidence *e, int32_t one, int32_t other);

/* The lower one of an even count, so that half of the values may be outliers; 0 of none. Sorts. */
double ty_median(double *values, int32_t count);

#endif

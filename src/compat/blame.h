/* The ranks at fault in a group's failure, as far as its own device knows. */
#ifndef TY_COMPAT_BLAME_H
#define TY_COMPAT_BLAME_H

#include "protocol/state.h"

/* Neither array is written unless the group has failed. */
typedef struct ty_blame {
    const volatile ty_report *report;
    int32_t ranks;
    int32_t *mask;  /* [ranks]: gets 1 for the rank that is blamed, and for any that has exited */
    int32_t *shown; /* [1], in host memory that the device can write: gets 1 */
} ty_blame;

/* It needs no fence, since it runs after the step that failed. A query from another stream may see
 * `failed` a moment before `failure`, and is right the next time. */
TY_INLINE void ty_blame_ranks(const ty_blame *blame, int32_t first, int32_t stride)
{
    const volatile ty_report *report = blame->report;
    if (!report->failed)
        return;
    for (int32_t rank = first; rank < blame->ranks; rank += stride)
        if (rank == report->failure.rank || report->exited[rank])
            blame->mask[rank] = 1;
    if (first == 0)
        *blame->shown = 1;
}

#endif

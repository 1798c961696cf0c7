/* The reference's arithmetic for combine. */
#ifndef RIG_SUMS_H
#define RIG_SUMS_H

#include "rig/calls.h"

#define RIG_SUM_SCRATCH_ROWS 4

/* The result for one of the plan's own tokens. `scratch` has that many rows of floats. */
void rig_sum_token(void *row, float *scratch, const rig_plan *plan, const rig_combine *combine,
                   int32_t token);

#endif

/* The reference's seeded inputs. `token` counts through the whole group's batch. */
#ifndef RIG_INPUTS_H
#define RIG_INPUTS_H

#include "rig/calls.h"

/* A token as its home holds it, and the scales that come with it if it is not cast. */
void rig_token_row(void *row, const rig_dispatch *dispatch, int32_t token);
void rig_token_scales(void *scales, const rig_dispatch *dispatch, int32_t token);

/* What the expert in a token's slot makes of it, and one of the token's two biases. */
void rig_result_row(void *row, const rig_combine *combine, int32_t token, int32_t slot);
void rig_bias_row(void *row, const rig_combine *combine, int32_t token, int32_t which);

/* One float for each slot of each token. */
float rig_side(uint64_t seed, int32_t token, int32_t slot);
float rig_weight(uint64_t seed, int32_t token, int32_t slot);

#endif

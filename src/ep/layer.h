/* A whole layer's call is a series of passes, each a dispatch and a combine. Python makes these
 * itself where ty_layer has no kernels, and in training. */
#ifndef TY_EP_LAYER_H
#define TY_EP_LAYER_H

#include "group/group.h"

/* Until ty_layer_end, dispatches tell the other ranks of `most_tokens`, and every second round
 * takes the second free lane if there is one. A fused kernel needs that, since a lane's outbox and
 * return slots share their memory; and a rank with bad input cannot tell whether the others are
 * fused. */
static inline void ty_layer_begin(ty_group *group, int32_t most_tokens, bool fused)
{
    group->layer = (ty_layer_rounds){.most_tokens = most_tokens, .fused = fused};
}

static inline void ty_layer_end(ty_group *group)
{
    group->layer = (ty_layer_rounds){0};
}

#endif

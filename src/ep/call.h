/* What dispatch and combine have in common. A call goes:
 *
 *     ty_call_begin, read the input into the job, ty_call_send,
 *     then read the output into the job, ty_call_receive.
 *
 * Both steps run even if the arguments are bad, so that no rank falls a round behind. A whole call
 * with good arguments may instead read both, and run as one step with ty_call_fused. */
#ifndef TY_EP_CALL_H
#define TY_EP_CALL_H

#include "group/health.h"

/* The lowest that is free. Every rank makes the same calls, so all find the same, or none. */
ty_status ty_call_find_lane(const ty_group *group, int32_t *lane);

/* The next free one after `lane`, or else that. */
int32_t ty_call_next_lane(const ty_group *group, int32_t lane);

/* Finds the lowest free lane and starts a job there, with the plan's view if the call
 * `reuses_plan`. Nothing is taken until ty_call_send succeeds. */
ty_status ty_call_begin(ty_plan *plan, int kind, bool reuses_plan, ty_call **call);

/* The fields that both kinds of input have. */
typedef struct ty_call_input {
    uint32_t flags;
    int32_t hidden, dtype, sms;
} ty_call_input;

/* Fills in the defaults of `hidden` and `dtype`, which may be at most `last_dtype`. */
ty_status ty_call_read_row(ty_call *call, ty_call_input *input, int32_t last_dtype);

/* Refuses the input for a reason that the other ranks can be told, numbers and all. */
ty_status ty_call_refuse(ty_call *call, int32_t code, int64_t a, int64_t b);

/* Reads the flags and the budget, and checks that there is a plan to follow. */
ty_status ty_call_read_options(ty_call *call, const ty_call_input *input);

/* Checks that rows of the call's format fit the window. If `must_fit`, so must all its tokens at
 * once, unless they are lent (TY_LEND). */
ty_status ty_call_fit(ty_call *call, bool must_fit);

/* `read_status` is how reading the input went. A `whole` call's receive half follows at once. */
ty_status ty_call_send(ty_call *call, ty_status read_status, bool whole, void *stream);

typedef struct ty_span {
    const char *name;
    const void *at; /* NULL for an array that was not given */
    uint64_t bytes;
} ty_span;

/* Refuses outputs that overlap an input. There are `count` of each. */
ty_status ty_call_check_apart(const ty_span *inputs, const ty_span *outputs, size_t count);

/* Fails unless the call is between its halves. */
ty_status ty_call_check_pending(const ty_call *call);

/* Makes the thread's last error the outcome of the call, unless it already has one. */
void ty_call_set_error(ty_call *call, ty_status status);

/* `read_status` is how reading the output went. Ends the call. */
ty_status ty_call_receive(ty_call *call, ty_status read_status, void *stream);

/* For a whole call whose input was good. */
bool ty_call_can_fuse(const ty_call *call);

/* Runs both halves as one step, once the output has proved good too. Ends the call. */
ty_status ty_call_fused(ty_call *call, void *stream);

/* ---- plan.c ---- */

/* Reads a fresh routing into the call's job. */
ty_status ty_plan_read_routing(ty_call *call, const ty_routing *given);

ty_status ty_plan_copy_output(const ty_dispatch_output *given, ty_dispatch_output *output);

/* Points the view's arrivals into output.memory. */
ty_status ty_plan_read_arrival_memory(const ty_group *group, const ty_dispatch_output *output,
                                      ty_plan_view *view);

#endif

/* What the host code's files on transfers ask of each other. */
#include "transfer/storage.h"
#ifndef TY_TRANSFER_TRANSFER_H
#define TY_TRANSFER_TRANSFER_H

/* A transfer that the host is issuing. */
typedef struct ty_transfer_call {
    ty_group *group;
    void *stream;
    ty_transfer_job job;
} ty_transfer_call;

/* Fails if the group has, and for a round if no lane is free. `storage` may be NULL. */
ty_status ty_transfer_begin(ty_transfer_call *call, ty_group *group, const ty_storage *storage,
                            int kind, void *stream);

/* Fails unless the group was created with `use`. */
ty_status ty_transfer_check_use(const ty_transfer_call *call, uint32_t use);
ty_status ty_transfer_check_flags(const char *name, uint32_t flags);
ty_status ty_transfer_set_budget(ty_transfer_call *call, const char *name, int32_t sms);

/* Runs a step that another follows. */
ty_status ty_transfer_run(ty_transfer_call *call, ty_transfer_step step);
/* Runs the last, and returns the outcome as far as it is known. */
ty_status ty_transfer_finish(ty_transfer_call *call, ty_transfer_step step);

/* A whole round. `verdict` is what the host has found of the input; only if that is TY_OK do the
 * `steps` run, between the round's opening and its closing. */
typedef ty_status (*ty_transfer_body)(ty_transfer_call *call, const ty_storage *storage);
ty_status ty_transfer_round(ty_transfer_call *call, ty_status verdict, ty_transfer_body steps,
                            const ty_storage *storage);

/* Puts a storage's extents in the round's parameters. */
void ty_transfer_name_extents(ty_transfer_call *call, const ty_extent *extents, int32_t count);

#endif

/* What the core's files on transfers ask of each other. */
#ifndef TY_TRANSFER_TRANSFER_H
#define TY_TRANSFER_TRANSFER_H

#include "group/group.h"

#define TY_MOST_BYTES                                                                              \
    (1ULL << 48) /* of anything, so that sums and products of sizes cannot wrap                    \
                  */

struct ty_storage {
    ty_buffer buffer;
};

/* ---- storage.c ---- */

/* Fails unless `bytes` at `data` lie in this rank's storage. */
ty_status ty_storage_locate(const ty_storage *storage, const char *name, const void *data,
                            uint64_t bytes, uint64_t *offset);

/* Whether it lies in a GPU's memory, and the NIC can read it there. */
bool ty_storage_is_enrolled(const ty_storage *storage);

/* ---- transfer.c ---- */

/* A transfer that the host is issuing. */
typedef struct ty_errand {
    ty_group *group;
    void *stream;
    ty_transfer_job job;
} ty_errand;

/* Fails if the group has, and for a round if no lane is free. `storage` may be NULL. */
ty_status ty_errand_begin(ty_errand *errand, ty_group *group, const ty_storage *storage, int kind,
                          void *stream);

/* Fails unless the group was created with `use`. */
ty_status ty_errand_check_use(const ty_errand *errand, uint32_t use);
ty_status ty_errand_check_flags(const char *name, uint32_t flags);
ty_status ty_errand_set_budget(ty_errand *errand, const char *name, int32_t sms);

/* Runs a step that another follows. */
ty_status ty_errand_step(ty_errand *errand, ty_transfer_step step);
/* Runs the last, and returns the outcome as far as it is known. */
ty_status ty_errand_finish(ty_errand *errand, ty_transfer_step step);

/* A whole round. `verdict` is what the host has found of the input; only if that is TY_OK do the
 * `steps` run, between the round's opening and its closing. */
typedef ty_status (*ty_errand_steps)(ty_errand *errand, const ty_storage *storage);
ty_status ty_errand_round(ty_errand *errand, ty_status verdict, ty_errand_steps steps,
                          const ty_storage *storage);

/* Puts a storage's extents in the round's terms. */
void ty_errand_name_extents(ty_errand *errand, const ty_extent *extents, int32_t count);

#endif

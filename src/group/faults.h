/* Error messages for a device's faults, and for ranks that disagree. */
#ifndef TY_GROUP_FAULTS_H
#define TY_GROUP_FAULTS_H

#include "protocol/job.h"

/* Something that ranks must agree on, by the name that users know. An enum has a word for each
 * value. */
typedef struct ty_field {
    const char *name;
    const char *words[TY_ALL_KINDS];
} ty_field;

#define TY_DTYPE_NAMES NULL, "bf16", "fp16", "fp32", "bytes"

/* Each records the error and returns its status. */
ty_status ty_fail_mismatch(int32_t rank, const ty_field *field, int64_t its, int64_t others);
ty_status ty_fail_fault(const ty_rank_context *ctx, const ty_fault *fault);

#endif

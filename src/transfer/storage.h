/* A storage is a buffer of the same size on every rank, in memory of the caller's choice. */
#ifndef TY_TRANSFER_STORAGE_H
#define TY_TRANSFER_STORAGE_H

#include "group/buffer.h"

#define TY_MAX_BYTES (1ULL << 48) /* of anything, so that sizes cannot overflow */

struct ty_storage {
    ty_buffer buffer;
};

/* Fails unless `bytes` at `data` lie in this rank's storage. */
ty_status ty_storage_locate(const ty_storage *storage, const char *name, const void *data,
                            uint64_t bytes, uint64_t *offset);

#endif

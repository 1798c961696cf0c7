/* Each rank allocates a piece of memory and maps its neighbours' pieces. Kernels find the pieces
 * only through the address table made here, so this decides whose memory a rank can touch. */
#ifndef TY_GROUP_SHARE_H
#define TY_GROUP_SHARE_H

#include "group/group.h"

typedef struct ty_share_request {
    const char *name;    /* for error messages */
    int32_t memory;      /* TY_MEMORY_*, the same on every rank */
    bool host_only;      /* ignore `memory`: use host memory that the device does not map */
    bool persistent;     /* this rank's piece and its descriptor survive recoveries */
    uint64_t bytes;      /* of this rank's piece */
    uint64_t reach;      /* address space to reserve for a later, larger piece; default `bytes` */
    size_t state_bytes;  /* of zeroed device memory in front of the address table */
    uint64_t sink_bytes; /* of a dummy piece that takes the writes to excluded ranks */
    ty_shared *same_as;  /* if set, reuse the piece that rank `same_rank` owns there */
    int32_t same_rank;
    ty_ranks with; /* whose pieces to map, this rank's included */
} ty_share_request;

/* Collective. If any rank passes a failed `status`, all fail with it. `shared` is zeroed, or was
 * shared before: then it keeps its state, and this rank's piece keeps its address. */
ty_status ty_share(ty_group *group, ty_status status, const ty_share_request *request,
                   ty_shared *shared);

/* Local. Harmless on a zeroed `shared`. */
void ty_unshare(ty_group *group, ty_shared *shared);

/* Local. Frees all that ty_share can make again, and keeps the addresses that graphs hold. Harmless
 * on a zeroed `shared`. */
ty_status ty_share_vacate(ty_group *group, ty_shared *shared);

/* Unmaps the pieces of excluded ranks, so that a dead rank's memory is freed. */
ty_status ty_share_drop_excluded(ty_group *group, ty_shared *shared, size_t state_bytes);

#endif

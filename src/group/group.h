/* The objects behind the public handles, and what the host code's files ask of each other. */
#ifndef TY_GROUP_GROUP_H
#define TY_GROUP_GROUP_H

#include <stdlib.h>

#include "backend/backend.h"
#include "group/bootstrap.h"
#include "monitor/agreement.h"
#include "net/layout.h"
#include "net/proxy/setup.h"
#include "os/error.h"
#include "protocol/transfer.h"

#define TY_NAME_BYTES 128
#define TY_LONGEST_TIMEOUT 1e9 /* as good as for ever, and its nanoseconds fit 63 bits */

/* Memory of which each rank owns a piece and maps all. */
typedef struct ty_shared {
    ty_mapping *pieces; /* [ranks] */
    void *state;        /* on the device: zeroed bytes for its user, then each piece's address */
    void *sink;         /* on the device: stands in for the pieces of excluded ranks */
    const ty_backend *backend; /* of the pieces */
    bool has_fd;
    int fd;        /* of this rank's piece, if that is lasting */
    int32_t *refs; /* of that piece, once another group's ty_shared has it too */
} ty_shared;

typedef struct ty_partners {
    uint64_t bits[TY_MAX_RANKS / 64];
} ty_partners;

typedef struct ty_pipes {
    ty_partners partners;
    int16_t own_index[TY_MAX_RANKS],
        peer_index[TY_MAX_RANKS]; /* a partner's place, and this rank's with it */
    ty_shared local_rings, data_rings, lookup_rings;
    ty_pipe_config *pipe_configs; /* [ranks][TY_PIPES], if there are remote pipes */
    void *link_table;             /* on the device */
} ty_pipes;

/* What a group carries through a recovery, and what a newcomer learns from the others. */
typedef struct ty_epoch_state {
    uint64_t round, calls; /* the last ones before this epoch */
    uint32_t epoch;        /* recoveries so far */
    ty_net_shape shape;
    int32_t colocated;                 /* all ranks, if they began on one device; else 1 */
    int32_t memory, nic_buffer_memory; /* TY_MEMORY_*; the first is zero for a rank with no past */
} ty_epoch_state;

typedef struct ty_monitoring {
    ty_shared pages;
    ty_status_page *page;
    ty_monitor *monitor;
} ty_monitoring;

/* What the host knows of a routing. */
typedef struct ty_plan_shape {
    bool shaped;  /* the view has a valid shape, so outputs can at least be marked as failed */
    bool masked;  /* it came as a mask of ranks */
    int64_t rows; /* no row of this rank lies beyond these */
} ty_plan_shape;

struct ty_plan {
    ty_group *group;
    /* A GPU may yet fail a plan that the host takes for resolved. Its head then says so. */
    enum { TY_PLAN_EMPTY, TY_PLAN_RESOLVED, TY_PLAN_FAILED } state;
    ty_plan_shape shape;
    ty_plan_view view;
};

struct ty_buffer {
    ty_group *group;
    ty_buffer *next;
    uint32_t number; /* the same on every rank */
    uint64_t bytes;  /* as asked for */
    int32_t memory;  /* TY_MEMORY_* */
    bool is_storage;
    ty_registry_entry entry; /* of a storage */
    bool lingers;            /* destroyed, but the NIC may still be reading it */
    bool unclaimed;          /* made for a newcomer, which has yet to ask for it */
    ty_shared shared;
};

struct ty_placement {
    ty_group *group;
    ty_placement *next;
    void *seat_table;  /* on the device */
    int32_t experts[]; /* [seats] */
};

/* A lane, as the host sees it. */
struct ty_call {
    ty_group *group;
    bool pending;      /* between its halves */
    bool resolves;     /* it is a dispatch with a fresh routing */
    int kind;          /* TY_KIND_* */
    ty_plan *plan;     /* NULL once destroyed */
    ty_buffer *buffer; /* where its rows lie, or NULL */
    ty_plan_shape shape;
    uint64_t listing;    /* its number on the status page */
    int32_t waiting_sms; /* the budget once the send half has run */
    union {
        ty_round round;
        ty_dispatch_job dispatch;
        ty_combine_job combine;
    } job;
    /* The last thing that went wrong. If `job.round.quiet`, it is the outcome of the call. */
    ty_error error;
};

struct ty_group {
    ty_group_options options; /* with defaults filled in; its arrays are NULL after creation */
    char provider[TY_NAME_BYTES], interface[TY_NAME_BYTES]; /* its strings */
    uint64_t placement;                                     /* a hash */
    ty_hooks hooks;
    ty_bootstrap bootstrap;
    const ty_backend *backend;
    ty_device *device; /* NULL once the group is destroyed */
    bool started;
    ty_rank_context ctx;
    ty_islands hosts, islands; /* they differ where NVLink joins hosts */
    ty_monitoring monitoring;

    uint8_t excluded[TY_MAX_RANKS];
    ty_epoch_state epoch_state;
    bool halted;            /* a recovery has begun, and none has succeeded since */
    bool is_current;        /* in one: this rank has been in the group all along */
    uint64_t own_calls;     /* that it had finished before */
    ty_agreement agreement; /* if the team meets through the monitor */

    int32_t ranks_on_host;
    int32_t local_rank; /* among them when it came, for its choice of a NIC */
    ty_shared windows;
    int32_t memory;             /* their TY_MEMORY_*, which buffers have too */
    struct ty_network *network; /* NULL for one island */
    int16_t held[TY_MAX_RANKS]; /* experts */
    void *seat_table;           /* the rank context's */
    ty_placement *placements;
    int32_t *local_experts;
    ty_group_info info;
    int32_t most_sms, waiting_sms; /* of any kernel, and by default of one that waits for peers */
    ty_pipes pipes;
    ty_storage_registry registry;
    ty_buffer *buffers; /* and storages */
    uint32_t buffers_made;
    uint64_t tickets;
    uint32_t faults_taken; /* from the report's log */
    ty_error failure;      /* the first fatal one, reported ever after */
    int64_t refs;          /* the caller and each plan: the last to go frees this struct */
    ty_call calls[TY_MAX_LANES];
};

/* The caller and each plan hold a reference. */
static inline void ty_group_unref(ty_group *group)
{
    if (--group->refs == 0)
        free(group);
}

/* Between the host and the group's device, either way. Waits for the copy. */
static inline ty_status ty_group_copy(const ty_group *group, void *to, const void *from,
                                      uint64_t bytes)
{
    return group->backend->copy(group->device, to, from, bytes);
}

#endif

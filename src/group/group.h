/* The objects behind the public handles. */
#ifndef TY_GROUP_GROUP_H
#define TY_GROUP_GROUP_H

#include <stdlib.h>

#include "backend/backend.h"
#include "group/arguments.h"
#include "group/bootstrap.h"
#include "monitor/agreement.h"
#include "monitor/meeting.h"
#include "net/layout.h"
#include "net/proxy/setup.h"
#include "os/log.h"

#define TY_NAME_BYTES 128
#define TY_LONGEST_TIMEOUT 1e9 /* seconds; in nanoseconds it fits 63 bits */

/* Memory of which each rank owns one piece and maps its neighbours'. See share.h. */
typedef struct ty_shared {
    ty_mapping *pieces; /* [ranks] */
    void *state;        /* on the device: zeroed bytes for its user, then each piece's address */
    void *sink;         /* on the device: takes the writes to excluded ranks */
    const ty_backend *backend; /* of the pieces */
    bool has_fd;
    int fd;        /* of this rank's piece, if that is persistent */
    int32_t *refs; /* to that piece, if another group's storage shares it */
} ty_shared;

typedef struct ty_partners {
    uint64_t bits[TY_MAX_RANKS / 64];
} ty_partners;

/* The offsets of each kind's arrays of rings and of signals. An array has a pair for each rank, or
 * for messages for each remote partner: the incoming end, then the outgoing one. */
typedef struct ty_pipe_layout {
    uint64_t rings[TY_PIPES], signals[TY_PIPES];
    uint64_t local_bytes, data_bytes, lookup_bytes, host_bytes, total_bytes;
} ty_pipe_layout;

typedef struct ty_pipes {
    ty_partners partners;
    ty_pipe_layout layout;
    /* Each partner's index among this rank's local or remote partners, and this rank's among
     * its. */
    int16_t own_index[TY_MAX_RANKS], peer_index[TY_MAX_RANKS];
    ty_shared local_rings, data_rings, lookup_rings;
    ty_proxy_pipes for_proxy;
    void *link_table; /* on the device */
} ty_pipes;

/* Zeroed for one island. */
typedef struct ty_network {
    ty_shared nic_buffers, control_blocks;
    void *peers;            /* on the device */
    ty_proxy *proxy;        /* NULL unless one is running */
    ty_proxy_totals totals; /* of the proxies of all epochs */
    /* Host addresses, for the proxy. */
    uint8_t *inboxes[TY_MAX_RANKS];
    ty_control_block *host_control_blocks[TY_MAX_RANKS];
} ty_network;

/* An epoch is the time between two recoveries. This is what one passes on to the next, and what a
 * joining rank learns from the others. */
typedef struct ty_epoch_state {
    uint64_t round, calls; /* the last ones before this epoch */
    uint64_t steps;        /* see ty_resume_add_steps */
    uint32_t epoch;        /* recoveries so far */
    ty_net_shape shape;
    int32_t colocated;                 /* all ranks, if they began on one device; else 1 */
    int32_t memory, nic_buffer_memory; /* TY_MEMORY_*; zero on a rank that is joining */
} ty_epoch_state;

typedef struct ty_monitoring {
    ty_shared pages;
    ty_status_page *page;
    ty_monitor *monitor;
    struct ty_sampler *sampler; /* NULL until the group has begun to use this page */
    ty_error no_network;        /* why the monitor hears only its own host, or TY_OK */
} ty_monitoring;

typedef enum ty_period { TY_SINCE_CREATION, TY_SINCE_RESET, TY_PERIODS } ty_period;

typedef struct ty_placed_experts {
    bool any;
    int16_t in[TY_MAX_EXPERTS]; /* each local seat */
} ty_placed_experts;

/* What the host adds to the device's statistics: see profile.h and seat_history.h. Any thread may
 * read it. */
typedef struct ty_counters {
    int32_t fewest_experts, most_experts; /* of the dispatches without a placement, or zero */
    bool has_masked;                      /* a dispatch by mask counts all its rows in seat 0 */
    pthread_mutex_t lock; /* of the rest, of resets of the device's totals, and of `monitoring` */
    ty_totals earlier;    /* up to the last reset or recovery */
    uint32_t recoveries;
    int32_t noise_ns;
    ty_placed_experts placed[TY_PERIODS];
} ty_counters;

/* What the host knows of a routing. */
typedef struct ty_plan_shape {
    bool shaped;      /* the view has a valid shape, so outputs can at least be marked as failed */
    bool masked;      /* it came as a mask of ranks */
    int64_t rows;     /* no row of this rank lies beyond these */
    int64_t capacity; /* of its dispatch, which decided what was dropped */
} ty_plan_shape;

struct ty_plan {
    ty_group *group;
    /* A GPU may still fail a plan that the host sees as resolved; its ty_plan_head records that. */
    enum { TY_PLAN_EMPTY, TY_PLAN_RESOLVED, TY_PLAN_FAILED } state;
    ty_plan_shape shape;
    ty_plan_view view;
};

struct ty_buffer {
    ty_group *group;
    LIST_ENTRY(ty_buffer) list;
    uint32_t number; /* the same on every rank */
    uint64_t bytes;  /* as asked for */
    int32_t memory;  /* TY_MEMORY_* */
    bool is_storage;
    ty_registry_entry entry;          /* of a storage */
    bool free_deferred;               /* destroyed, but kept because the NIC may still read it */
    bool unclaimed;                   /* made for a joining rank, which has not asked for it yet */
    ty_partners writers;              /* of a storage: see late_writes.h */
    LIST_ENTRY(ty_buffer) in_process; /* among the storages of all groups */
    ty_shared shared;
    /* The last combine in place since it was acquired: its plan or NULL, the bytes that it read,
     * and the group's `dispatches` then. */
    struct {
        const ty_plan_head *plan;
        uint64_t offset, bytes, dispatches;
    } read;
};

struct ty_placement {
    ty_group *group;
    LIST_ENTRY(ty_placement) list;
    void *seat_table;  /* on the device */
    int32_t experts[]; /* [seats] */
};

/* A lane, as the host sees it. */
struct ty_call {
    ty_group *group;
    bool pending;      /* between its halves */
    bool reuses_plan;  /* it is a combine or a replay, not a dispatch with a new routing */
    int kind;          /* TY_KIND_* */
    ty_plan *plan;     /* NULL once destroyed */
    ty_buffer *buffer; /* where its rows lie, or NULL */
    ty_plan_shape shape;
    uint64_t listing; /* its index among the status page's calls */
    union {
        ty_round round;
        ty_dispatch_job dispatch;
        ty_combine_job combine;
    } job;
    /* The last thing that went wrong. If `job.round.host_reports`, it is the call's outcome. */
    ty_error error;
};

/* The whole layer's call that the group's rounds are part of: see ep/layer.h. Otherwise zeros. */
typedef struct ty_layer_rounds {
    int32_t most_tokens;
    bool fused;
    bool combines;   /* the next round is a pass's second */
    uint32_t passes; /* that have begun */
} ty_layer_rounds;

struct ty_group {
    ty_group_options options; /* with defaults filled in; its arrays are NULL after creation */
    char provider[TY_NAME_BYTES], interface[TY_NAME_BYTES]; /* copies of the options' strings */
    uint64_t placement;                                     /* a hash of options.placement */
    ty_hooks hooks;
    ty_logger logger;
    ty_bootstrap bootstrap;
    const ty_backend *backend;
    ty_device *device; /* NULL once the group is destroyed */
    bool started;
    ty_rank_context ctx;
    ty_islands hosts, islands; /* they differ where NVLink joins hosts */
    ty_monitoring monitoring;
    ty_meeting meeting;

    uint8_t excluded[TY_MAX_RANKS];
    ty_epoch_state epoch_state;
    bool halted;            /* a recovery has begun, and none has succeeded since */
    bool is_current;        /* in a recovery: this rank was a member of the last epoch */
    bool storage_moved;     /* another group has moved a storage that this one shares */
    uint64_t oldest_plan;   /* that a combine may follow; the device's may have TY_AHEAD added */
    bool is_ahead;          /* see ty_resume_is_ahead */
    uint32_t halts;         /* each has dropped the calls between their halves */
    uint64_t own_calls;     /* that this rank had finished before the recovery */
    uint64_t last_combine;  /* the number of the last combine among those, from 1; or zero */
    ty_agreement agreement; /* in a recovery, where the monitors do the all-gather */

    int32_t ranks_on_host;
    int32_t local_rank; /* among those, at creation; it picks the NIC */
    ty_shared windows;
    int32_t memory; /* the TY_MEMORY_* of windows and buffers */
    ty_network network;
    int16_t held[TY_MAX_RANKS];      /* how many experts each rank holds */
    int16_t holders[TY_MAX_EXPERTS]; /* the rank of each expert */
    void *seat_table;                /* on the device; NULL without options.placement */
    LIST_HEAD(, ty_placement) placements;
    int32_t *local_experts;
    ty_group_info info;
    int32_t most_sms, small_sms; /* of any kernel, and by default of a small batch's */
    ty_pipes pipes;
    ty_storage_registry registry;
    LIST_HEAD(, ty_buffer) buffers; /* and storages */
    uint32_t buffers_made;
    uint64_t tickets, dispatches; /* that this rank's host has begun */
    uint32_t faults_taken;        /* from the report's log */
    ty_error failure;             /* the first fatal error, which every later call returns */
    int64_t refs;
    ty_call calls[TY_MAX_LANES];
    ty_layer_rounds layer;
    ty_counters counters;
};

/* `device` is a valid TY_DEVICE_*. */
static inline const ty_backend *ty_backend_of(int32_t device)
{
    return device == TY_DEVICE_CUDA ? &ty_cuda_backend : &ty_cpu_backend;
}

/* Until then, the ranks are free to choose layouts and kinds of memory. Afterwards graphs hold
 * them. */
static inline bool ty_is_founded(const ty_group *group)
{
    return group->epoch_state.epoch || group->started;
}

/* The caller and each plan hold a reference, so that a plan can be destroyed after its group. */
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

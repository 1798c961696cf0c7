/* The objects behind the public handles, and what the host code's files ask of each other. */
#ifndef TY_GROUP_GROUP_H
#define TY_GROUP_GROUP_H

#include "backend/backend.h"
#include "group/bootstrap.h"
#include "group/pipes.h"
#include "monitor/monitor.h"
#include "net/proxy/proxy.h"
#include "os/error.h"

#define TY_NAME_BYTES 128
#define TY_LONGEST_TIMEOUT 1e9 /* as good as for ever, and its nanoseconds fit 63 bits */

/* Memory of which each rank owns a piece and maps all. */
typedef struct ty_shared {
    ty_mapping *pieces; /* [ranks] */
    void *state;        /* on the device: zeroed bytes for its user, then each piece's address */
    void *sink;         /* on the device: stands in for the pieces of excluded ranks */
    const ty_backend *backend; /* of the pieces */
    bool has_fd;
    int fd;           /* of this rank's piece, if that is lasting */
    int32_t *holders; /* of that piece, once another group's ty_shared has it too */
} ty_shared;

typedef struct ty_pipes {
    ty_partners partners;
    int16_t here[TY_MAX_RANKS],
        there[TY_MAX_RANKS]; /* a partner's place, and this rank's with it */
    ty_shared near, data_rings, lookup_rings;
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
    int32_t turn; /* among them when it came, for its choice of a NIC */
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
    int64_t holders;       /* the caller and each plan: the last to go frees this struct */
    ty_call calls[TY_MAX_LANES];
};

/* ---- device.c ---- */

/* NULL if there is no such TY_DEVICE_*. */
const ty_backend *ty_backend_of(int32_t device);

/* ---- limits.c ---- */

/* Checks the options, and fills in their defaults. */
ty_status ty_limits_settle(ty_group_options *options);

/* Lays out a rank's memory, all but the chunking, and returns its bytes. */
uint64_t ty_limits_lay_out(const ty_group_options *options, const ty_net_shape *shape,
                           const ty_islands *islands, ty_window_map *map);

/* The rank that holds `expert`. */
int32_t ty_limits_holder(const ty_group_options *options, int32_t expert);

/* ---- placement.c ---- */

/* On all ranks together, spares included. */
int32_t ty_seats_of(const ty_group_options *options);

/* As much of a ty_seat_table as this group's can fill. */
static inline uint64_t ty_seat_table_bytes(const ty_group_options *options)
{
    return offsetof(ty_seat_table, seats) +
           (uint64_t)(options->num_experts + ty_seats_of(options)) * sizeof(ty_seat);
}

/* Fails unless each seat holds an expert or -1. */
ty_status ty_check_seats(const char *name, const int32_t *experts, int32_t seats,
                         int32_t num_experts);

/* Makes the placements avoid the ranks that are now excluded. The device is idle. */
ty_status ty_placements_renew(ty_group *group);

/* ---- agree.c ---- */

/* Collective: the first agreement, to which `status` is brought. Checks that all ranks want the
 * same group, and finds who is there, on which host, and with what past. */
ty_status ty_agree(ty_group *group, ty_status status);

/* ---- share.c ---- */

typedef struct ty_share_request {
    const char *name; /* for messages */
    int32_t memory;   /* TY_MEMORY_*, the same on every rank */
    bool plain;       /* instead: the host's memory, which the device does not map */
    bool lasting;     /* this rank's piece is made only once, and its descriptor stays open */
    uint64_t bytes;   /* of this rank's piece */
    uint64_t reach;   /* the most that a later one may have; default `bytes` */
    size_t state_bytes;
    uint64_t sink_bytes; /* of a piece, that steps may write to without knowing whose it is */
    ty_shared *same_as;  /* optional, if lasting: this rank's piece is the one that it has there */
    int32_t same_rank;   /* as this rank */
    ty_ranks with;       /* whose pieces to map, this rank's included */
} ty_share_request;

/* Collective. A rank that has already failed brings its `status`, and all fail with it. `shared` is
 * zeroed, or has been shared before: then its state stays, and so does the address of its piece. */
ty_status ty_share(ty_group *group, ty_status status, const ty_share_request *request,
                   ty_shared *shared);

/* Waits for no peer. Harmless on a zeroed `shared`. */
void ty_unshare(ty_group *group, ty_shared *shared);

/* Lets go of the pieces of excluded ranks, which may have died and left nothing else. */
ty_status ty_share_drop_excluded(ty_group *group, ty_shared *shared, size_t state_bytes);

/* ---- windows.c ---- */

/* Collective, after ty_agree: settles the islands, and shares fresh windows. */
ty_status ty_windows_share(ty_group *group);
/* Before any rank makes a call. */
ty_status ty_windows_fill(ty_group *group);

/* ---- lookout.c ---- */

/* Collective. Even if it fails, `monitoring` has to be dismissed. */
ty_status ty_monitoring_start(ty_group *group, ty_monitoring *monitoring);
void ty_monitoring_stop(ty_group *group, ty_monitoring *monitoring);

/* ---- connect.c ---- */

ty_transport_request ty_transport_request_of(const ty_group *group);

/* Collective, once the windows are shared: makes the NIC buffer and the control block, and starts
 * the proxy. */
ty_status ty_connect(ty_group *group);
/* After the device has stopped: the first ends the proxy, and the second also frees its memory.
 * Harmless without a network. */
void ty_disconnect(ty_group *group);
void ty_network_free(ty_group *group);
/* NULL unless one is running. */
ty_proxy *ty_proxy_of(const ty_group *group);
uint64_t ty_network_rows(const ty_group *group, int kind);

/* ---- group.c ---- */

/* Collective: all of a creation or a recovery that follows ty_agree. */
ty_status ty_group_assemble(ty_group *group, bool admits);

void ty_group_let_go(ty_group *group);

/* ---- recovery.c ---- */

/* As ty_health_interrupted, and also true in a recovery that has lost a rank and must start again.
 */
int ty_recovery_gives_up(void *context);

/* ---- buffer.c ---- */

typedef struct ty_buffer_request {
    uint64_t bytes;
    int32_t memory;
    bool is_storage;
    ty_buffer *same_as; /* or NULL */
} ty_buffer_request;

/* Collective. A rank that has already failed brings its `status`. */
ty_status ty_buffer_make(ty_group *group, ty_status status, const ty_buffer_request *request,
                         ty_buffer **buffer);

/* The oldest that a newcomer has yet to ask for, or NULL. */
ty_buffer *ty_buffer_unclaimed(const ty_group *group, bool is_storage);

void ty_buffer_free(ty_buffer *buffer);

/* Collective: carries the buffers over into a new epoch. */
ty_status ty_buffers_renew(ty_group *group);

/* ---- health.c ---- */

/* Fails unless the group exists and has not been destroyed. */
ty_status ty_health_check_open(const ty_group *group);

/* Also fails if the group has. */
ty_status ty_health_check(ty_group *group);

/* Fails the group with the thread's last error, unless it had failed already. */
ty_status ty_health_fail(ty_group *group, ty_status status);

/* The outcome of the step just run, as far as it is known without waiting. */
ty_status ty_health_after_step(ty_group *group);

bool ty_health_is_aborted(const ty_group *group);

/* Asks the caller's `interrupted`, then says whether the group is aborted. */
bool ty_health_gives_up(ty_group *group);
int ty_health_interrupted(void *group); /* the same, as a callback */

/* Fails if `stream` is being captured, in which case the host cannot do `what`. */
ty_status ty_health_check_eager(ty_group *group, void *stream, const char *what);

/* Waits until `*word` is `ticket`, or with NULL, until the stream is idle. */
ty_status ty_health_wait(ty_group *group, void *stream, const uint64_t *word, uint64_t ticket);

#endif

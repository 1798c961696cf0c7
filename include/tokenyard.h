/* Tokenyard: expert-parallel dispatch and combine for mixture-of-experts layers.
 *
 * Dispatch takes each token to the ranks that hold its experts; combine brings the results back to
 * the token's home and sums them. Both are collective: every rank of a group makes the same calls,
 * and the same halves of calls, in the same order.
 *
 * Conventions
 *  - A struct starts with its own size, and zero is every field's default. Build one with TY_INIT.
 *  - Arrays lie in the memory of the group's device unless marked "host". They are contiguous and
 *    need only their element's alignment. An empty array may be NULL.
 *  - `stream` is a CUstream or cudaStream_t. A CPU group ignores it, and works in the caller.
 *  - One thread at a time may use a group and its plans, calls and buffers. Different groups need
 *    no lock between them. They share memory only through ty_storage_options.same_as.
 *
 * SPDX-License-Identifier: MIT */
#ifndef TOKENYARD_H
#define TOKENYARD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TY_API __attribute__((visibility("default")))

#define TY_VERSION "0.1.0"

#define TY_MAX_RANKS 1024
#define TY_MAX_EXPERTS 8192
#define TY_MAX_TOP_K 32
#define TY_MAX_LANES 8
#define TY_MAX_TOKENS (1 << 24) /* of one rank in one call */
#define TY_MAX_HIDDEN (1 << 24)

/* TY_INIT(ty_routing, .ids = ids, .num_tokens = 16) is a struct with its size filled in. */
#define TY_INIT(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

typedef struct ty_group ty_group;         /* the ranks, their windows and their limits */
typedef struct ty_plan ty_plan;           /* one routing, resolved to rows */
typedef struct ty_call ty_call;           /* a call between its send half and its receive half */
typedef struct ty_buffer ty_buffer;       /* expert outputs that the whole group can read */
typedef struct ty_placement ty_placement; /* one layer's experts on the ranks, with replicas */

/* ---- Errors ------------------------------------------------------------------------------- */

typedef enum ty_status {
    TY_OK = 0,
    TY_INVALID = 1,     /* bad input, on this rank or another; the next call works */
    TY_MISMATCH = 2,    /* the ranks disagree; unless on a layer's passes, the next call works */
    TY_OVERFLOW = 3,    /* more arrived than this rank's output holds; the next call works */
    TY_BUSY = 4,        /* a lane, plan or buffer is still in use; nothing was started */
    TY_PEER = 5,        /* a rank did not answer in time, or left; the group has failed */
    TY_ABORTED = 6,     /* this rank stopped waiting on request; the group has failed */
    TY_NO_MEMORY = 7,   /* an allocation failed, on this rank or another */
    TY_UNAVAILABLE = 8, /* this machine or build lacks what was asked for */
    TY_SYSTEM = 9,      /* the operating system, the driver or the all-gather failed */
} ty_status;

/* What is wrong with the rank at fault. TY_PEER and TY_MISMATCH have a cause. */
typedef enum ty_cause {
    TY_CAUSE_NONE = 0,
    TY_CAUSE_EXITED = 1,   /* its process has ended, or it destroyed or aborted its group */
    TY_CAUSE_FROZEN = 2,   /* its process is there, but does not run */
    TY_CAUSE_ABSENT = 3,   /* it runs, but has not made the call */
    TY_CAUSE_LINK = 4,     /* the network does not reach it, which may also mean a dead host */
    TY_CAUSE_MISMATCH = 5, /* it has made another call than the rest */
} ty_cause;

/* The library's version, which may be newer than TY_VERSION. */
TY_API const char *ty_version(void);

/* One fixed word for a status, such as "busy". */
TY_API const char *ty_status_name(ty_status status);

/* What this thread's last failed function had to say, valid until its next one. */
TY_API const char *ty_error_message(void);

/* The rank at fault in that error, or -1 if it is nobody's. */
TY_API int32_t ty_error_rank(void);

/* And its cause. When a group fails, all ranks that can hear each other get the same answer. */
TY_API ty_cause ty_error_cause(void);

/* One fixed word for a cause, such as "frozen". */
TY_API const char *ty_cause_name(ty_cause cause);

/* ---- Devices ------------------------------------------------------------------------------ */

enum { TY_DEVICE_CPU = 0, TY_DEVICE_CUDA = 1 };

typedef struct ty_device_info {
    uint32_t size;
    int32_t sms; /* 0 for a CPU */
    uint64_t memory_bytes;
    char name[96];
    char path[32]; /* the code that moves rows: "bulk", "vector", "avx512", "avx2" or "portable" */
    double link_gbs; /* NVLink, each way; 0 if there is none, or no NVML to ask */
} ty_device_info;

/* Describes a device, or fails with TY_UNAVAILABLE and a message that says what to do. */
TY_API ty_status ty_device_query(int32_t device, int32_t index, ty_device_info *info);

typedef struct ty_traffic {
    uint32_t size;
    int32_t sms; /* that a rank could have */
    int32_t ranks;
    int32_t hosts; /* default 1 */
    int32_t num_experts;
    int32_t top_k;
    double link_gbs;    /* a rank's, each way, within its host; 0 if unknown */
    double network_gbs; /* likewise, between hosts */
} ty_traffic;

typedef struct ty_budget {
    uint32_t size;
    int32_t sms;
    char reason[120]; /* for a person to read */
} ty_budget;

/* The SMs that keep the slowest link busy with large batches, or all of them if no link's bandwidth
 * is known. A group's default budget comes from this. Needs no device and no peers. */
TY_API ty_status ty_sm_budget(const ty_traffic *traffic, ty_budget *budget);

/* ---- Groups ------------------------------------------------------------------------------- */

/* Element types. Zero stands for the group's type, and a group's own default is TY_BF16. */
enum {
    TY_BF16 = 1,
    TY_FP16 = 2,
    TY_FP32 = 3,
    TY_BYTES = 4, /* for dispatch only: FP8, FP4 or anything else; `hidden` counts bytes */
};

/* Where windows lie. By default in the device's memory, or in the host's where that cannot be
 * shared, as between GPUs without peer access. */
enum { TY_MEMORY_DEVICE = 1, TY_MEMORY_HOST = 2 };

/* How rows cross the network between islands, the sets of ranks that can map each other's memory.
 * By default, direct up to a max_tokens of 512, and relayed beyond. */
enum {
    TY_ROUTE_DIRECT = 1,  /* from rank to rank, in one hop */
    TY_ROUTE_RELAYED = 2, /* once for each island, which also adds up its `per_rank` results */
};

/* Transfers that a group prepares for. Between islands each takes memory, and connects every pair
 * of ranks. */
enum { TY_USE_COLLECTIVES = 1 << 0, TY_USE_LOOKUPS = 1 << 1 };

/* Copies each rank's `bytes` from `mine` into every rank's `all`, in rank order. Both are host
 * memory. Returns 0 on success. */
typedef int (*ty_all_gather_fn)(void *context, const void *mine, void *all, size_t bytes);

/* Asked about 20 times a second while the host waits. Nonzero acts as ty_group_abort. */
typedef int (*ty_interrupted_fn)(void *context);

typedef enum ty_log_level { TY_LOG_DEBUG = 1, TY_LOG_INFO = 2, TY_LOG_WARNING = 3 } ty_log_level;

/* Gets a group's messages in order, on a thread of the library's that does nothing else. Each is
 * one line with no newline. ty_group_destroy waits until the last call has returned. */
typedef void (*ty_log_fn)(void *context, ty_log_level level, const char *message);

typedef struct ty_group_options {
    uint32_t size;
    int32_t rank;
    int32_t ranks;
    int32_t device;       /* TY_DEVICE_* */
    int32_t device_index; /* the CUDA ordinal */
    int32_t hidden;       /* with dtype, the row that windows are sized for */
    int32_t dtype;
    int32_t num_experts;
    int32_t top_k;
    int32_t max_tokens;    /* tokens that a window holds at once */
    int32_t lanes;         /* calls that may be unfinished at once; default 2 */
    int32_t sms;           /* SMs a kernel may use, up to this rank's share; see ty_sm_budget */
    int32_t window_memory; /* TY_MEMORY_* */
    /* Nonzero: replaces a rank of a group, whose others call ty_group_admit. If all set it and some
     * ranks are missing from the all-gather, they create a group without those. */
    int32_t joins;
    /* Seconds that any one wait may last; time for which this process is stopped does not count.
     * Default: TOKENYARD_TIMEOUT, or else 600 for a rank that has a heartbeat and 30 for any other.
     */
    double timeout;
    /* Host [num_experts]: the rank of each expert. By default ranks hold consecutive experts, and
     * the first num_experts % ranks hold one more. A rank numbers its own in ascending order. */
    const int32_t *placement;
    ty_all_gather_fn all_gather; /* called to create the group; see ty_buffer_create too */
    ty_interrupted_fn interrupted;
    void *context; /* for all callbacks */
    void *stream;  /* the caller's current stream: creation refuses to run inside a capture */
    /* The network. Each of these defaults to the variable in its comment, if that is set. */
    int32_t route; /* TY_ROUTE_*; TOKENYARD_ROUTE is "direct" or "relayed" */
    /* Cuts the ranks into runs of this many, which share no memory even on one host. It also tells
     * ty_window_size the size of an island. TOKENYARD_ISLAND_RANKS */
    int32_t island_ranks;
    const char *network_provider;  /* libfabric's name; default: the best. TOKENYARD_PROVIDER */
    const char *network_interface; /* default: the nearest NIC. TOKENYARD_INTERFACE */
    int32_t spare_experts; /* seats that each rank has for replicas; see ty_placement_create */
    int32_t messages;      /* see message_bytes; default 2 */
    /* Transfers. A group that is only for these may leave hidden, num_experts, top_k and max_tokens
     * zero. */
    uint32_t uses; /* TY_USE_* */
    int32_t num_partners;
    /* Host: the ranks that this one exchanges messages with, each of which names it too. Default:
     * all others. */
    const int32_t *partners;
    /* Each partner can send `messages` of this size ahead of their receives. 0 for no messages. */
    uint64_t message_bytes;
    ty_log_fn log; /* without it the library says nothing */
} ty_group_options;

typedef struct ty_group_info {
    uint32_t size;
    int32_t window_memory;
    uint64_t window_bytes;   /* with all that the network needs */
    int32_t sms;             /* the default budget of a large batch; 0 on a CPU */
    int32_t ranks_on_device; /* ranks that share this rank's GPU, itself included */
    int32_t lanes;
    int32_t num_local_experts;
    const int32_t *local_experts; /* host: their global ids; lives as long as the group */
    char path[32];                /* as in ty_device_info */
    int32_t split_tokens;         /* that a split call holds: max_tokens, or fewer if relayed */
    int32_t islands;
    const int32_t *island_of; /* host [ranks]; lives as long as the group */
    /* These are zero or empty for one island. */
    int32_t route;
    int32_t network_memory; /* TY_MEMORY_*: where the NIC reads and writes rows */
    char network_provider[32], network_interface[48];
    /* Host [ranks]: nonzero for those left out. Lives as long as the group. */
    const uint8_t *excluded;
    int32_t num_excluded;
    /* The calls that this rank had finished before the last recovery, and some other had not. If a
     * combine is among them, dispatches without a tag fail until it has asked for this info. */
    int32_t calls_ahead;
    /* The calls that all ranks had finished by then, counted since creation. A host that runs ahead
     * of its GPU resumes from this number. */
    uint64_t calls_kept;
    /* Why rows take a slower way than the hardware should allow, or empty. It is logged too. */
    char fallback[256];
    int32_t asleep; /* see ty_group_sleep */
    int32_t reserved;
} ty_group_info;

/* Totals since creation, counted by the code that moves the rows. */
typedef struct ty_group_stats {
    uint32_t size;
    uint32_t reserved;
    uint64_t dispatch_link_rows; /* rows that this rank pulled from other ranks */
    uint64_t combine_link_rows;  /* rows that it pushed to other ranks, or read there in place */
    uint64_t dispatch_network_rows, combine_network_rows; /* rows that it sent to other islands */
    /* RDMA writes, signals included, as a NIC that takes one target in a write would see them. */
    uint64_t dispatch_network_writes, combine_network_writes;
} ty_group_stats;

/* The bytes that each rank's window would take. Needs no device and no peers. */
TY_API ty_status ty_window_size(const ty_group_options *options, uint64_t *bytes);

/* Collective. If one rank fails, all do, and all name it. */
TY_API ty_status ty_group_create(const ty_group_options *options, ty_group **group);

/* Waits for no peer's call: calls that are still waiting are abandoned. With several islands it
 * waits for the peers' network threads to acknowledge what was sent; see docs/cluster.md. Like
 * cudaFree, it also waits for the GPU's other work, so abort any other group that may be stuck
 * first. Destroys the group's buffers and placements too. Its plans can only be destroyed
 * afterwards. NULL is allowed, here and for those. */
TY_API void ty_group_destroy(ty_group *group);

TY_API ty_status ty_group_get_info(const ty_group *group, ty_group_info *info);

/* Covers the calls that have finished; waits for none. */
TY_API ty_status ty_group_get_stats(ty_group *group, ty_group_stats *stats);

/* A GPU finds some errors after the call has returned. This takes the oldest one not yet reported,
 * and waits for no call. Once a group has failed, it returns that failure every time. */
TY_API ty_status ty_group_check(ty_group *group);

/* Waits for the work in `stream`, then acts as ty_group_check. */
TY_API ty_status ty_group_synchronize(ty_group *group, void *stream);

/* Ends this rank's waits and fails the group. Safe from any thread and from a signal handler. */
TY_API void ty_group_abort(ty_group *group);

/* Collective. Waits for the group's calls and for `stream`, then gives the windows' memory back.
 * Calls are refused until ty_group_wake. Graphs, plans, buffers and storages stay valid. It is
 * TY_BUSY while a call is between its halves, or a message has not been received. */
TY_API ty_status ty_group_sleep(ty_group *group, void *stream);

/* Collective. If a rank lacks the memory, all stay asleep, and may try again. A rank that has
 * launched a graph of the group meanwhile wakes, but gets TY_INVALID. Neither function does
 * anything if the group is that way already. */
TY_API ty_status ty_group_wake(ty_group *group, void *stream);

/* ---- Recovery ----------------------------------------------------------------------------- */

typedef struct ty_recovery {
    uint32_t size;
    int32_t num_excluded;
    const int32_t *excluded; /* host: more ranks to leave out; one rank naming them is enough */
    double timeout; /* seconds to wait for a live rank; default: as long as a call, and 10 more */
    /* Nonzero: goes on even without a majority. The ranks out of reach may be going on too. */
    int32_t allow_minority;
    int32_t reserved;
} ty_recovery;

/* Collective among the survivors, who need no all-gather for it. They agree to leave out the rank
 * at fault, and any that is dead, frozen, out of reach or does not come in time; such a rank gets
 * TY_PEER with its own number. The rest go on without its experts. Unfinished calls are dropped.
 * Buffers and captured graphs stay valid. Earlier plans still combine, but cannot be replayed.
 * `recovery` may be NULL, and the group need not have failed. If the network has split, only a
 * majority goes on, or of equal halves the one with the lowest rank. */
TY_API ty_status ty_group_recover(ty_group *group, const ty_recovery *recovery);

/* Collective among the ranks that `all_gather` joins, in ascending order, who are the group from
 * now on: survivors, ranks that had been left out, and new processes that call ty_group_create with
 * `joins`. As ty_group_recover, but earlier plans are refused. A new process's first calls of
 * ty_buffer_create are not collective: they give it the group's buffers, oldest first. If this
 * fails, nobody is admitted, and the group is as usable as before. */
TY_API ty_status ty_group_admit(ty_group *group, ty_all_gather_fn all_gather, void *context);

/* ---- Redundant experts -------------------------------------------------------------------- */

/* A rank has a seat for each of its own experts, then spare_experts more. Seats are numbered rank
 * by rank. `experts` is host [num_experts + ranks * spare_experts]: who sits in each, or -1. Every
 * expert needs a seat, and one with several has its tokens spread over those on live ranks. In a
 * dispatch with a placement, a rank's "local experts" are its seats.
 *
 * Not collective, but each dispatch checks that the ranks' placements are equal. Not for a group
 * with options.placement. */
TY_API ty_status ty_placement_create(ty_group *group, const int32_t *experts,
                                     ty_placement **placement);

/* Waits for the work in `stream`, which must cover every dispatch with this placement, and changes
 * it. Captured graphs follow. Earlier plans keep their rows where they were. */
TY_API ty_status ty_placement_set(ty_placement *placement, const int32_t *experts, void *stream);

/* Call it once the dispatches with it have finished. */
TY_API void ty_placement_destroy(ty_placement *placement);

/* All arrays are the host's. */
typedef struct ty_balance_input {
    uint32_t size;
    int32_t ranks, num_experts, spare_experts; /* as in the group's options */
    int32_t min_replicas;   /* the ranks that every expert is to be on; default 1 */
    int32_t max_moves;      /* default: no limit. Those that min_replicas needs are always made */
    double tolerance;       /* the imbalance that is good enough; default 1.03 */
    const double *loads;    /* [num_experts]: each one's tokens, or any other measure of its work */
    const int32_t *current; /* [seats]; default: each rank's own experts, and empty spares */
    const uint8_t *excluded; /* [ranks], optional: nonzero for those that are to hold nothing */
} ty_balance_input;

typedef struct ty_balance_output {
    uint32_t size;
    int32_t moves;                      /* seats whose weights have to come from another rank */
    double imbalance_before, imbalance; /* the busiest rank's load over the live ranks' mean */
    int32_t *experts;                   /* the caller's [seats]; it may be `current` */
} ty_balance_output;

/* Plans a placement that evens the ranks' loads out with few moves. An expert that stays on a rank
 * keeps its seat. Equal inputs give equal answers. Needs no device and no peers. */
TY_API ty_status ty_balance(const ty_balance_input *input, ty_balance_output *output);

/* ---- Plans -------------------------------------------------------------------------------- */

/* How rows lie on the rank that receives them. Order is always source rank, then token. */
enum {
    TY_LAYOUT_EXPERT = 0, /* a row per (token, local expert), grouped by expert */
    TY_LAYOUT_RANK = 1,   /* a row per token that chose any local expert */
};

enum { TY_IDS_INT32 = 0, TY_IDS_INT64 = 1 };

typedef struct ty_routing {
    uint32_t size;
    int32_t num_tokens;
    int32_t top_k;       /* default and limit: the group's */
    int32_t num_experts; /* default and limit: the group's; fixed if it has a placement table */
    int32_t id_type;     /* TY_IDS_*, for the ids going in and coming out */
    int32_t layout;      /* TY_LAYOUT_* */
    /* Layout expert: each expert's rows are padded with zeros to a multiple of `alignment`. With
     * `expert_stride`, expert e starts at row e * expert_stride instead of after expert e - 1. */
    int32_t alignment;
    int32_t expert_stride;
    const void *ids; /* [num_tokens][top_k]: -1 is no expert; a repeated id counts twice */
    /* Layout rank, instead of ids: [num_tokens][ranks], nonzero where the token goes. A token's
     * ranks, at most top_k, become its slots in ascending order, each with local id 0. */
    const uint8_t *mask;
    void *memory; /* ty_routing_memory_size bytes, aligned to 16, lent for the plan's life */
    uint64_t memory_bytes;
    const ty_placement *placement; /* optional; needs ids, and the group's num_experts */
    /* Optional: says which dispatch this is, such as its layer. Ranks whose tags differ get
     * TY_MISMATCH. Combines and replays need none, since the ranks compare their plans. */
    uint32_t tag;
    /* Nonzero, in layout expert: choices that find no room in this rank's output, or in their
     * expert's stride, are dropped instead of being TY_OVERFLOW. Combines bring them home as zeros,
     * and replays need the same capacity. output.memory is then sized not for the capacity, but
     * for ranks * max(max_tokens, num_tokens, most_tokens); more tokens are still TY_OVERFLOW. */
    uint32_t drops;
    int32_t most_tokens; /* optional, with `drops`: the largest batch of any rank */
    uint32_t reserved;
} ty_routing;

/* A plan is a small host object. Its device memory is the caller's, in two pieces, because the size
 * of the second may only be known once the counts have arrived. */
TY_API ty_status ty_plan_create(ty_group *group, ty_plan **plan);
TY_API void ty_plan_destroy(ty_plan *plan);
TY_API uint64_t ty_routing_memory_size(const ty_group *group, int32_t num_tokens);
TY_API uint64_t ty_arrival_memory_size(const ty_group *group, int64_t capacity);

/* The capacity that no routing of this shape can exceed, if no rank has over max_tokens tokens. */
TY_API ty_status ty_worst_case_rows(const ty_group *group, const ty_routing *routing,
                                    int64_t *rows);

/* ---- Dispatch ----------------------------------------------------------------------------- */

/* What BF16 rows can become on the way. The last two take no scale_format: their scales are bytes,
 * four to a 32-bit word, and `hidden` is a multiple of the channels that share one. */
enum {
    TY_CAST_NONE = 0,
    TY_CAST_FP8_PER_128 = 1,   /* E4M3, with a scale for 128 channels */
    TY_CAST_FP8_PER_TOKEN = 2, /* or for the token */
    TY_CAST_MXFP8 = 3,         /* E4M3, with a UE8M0 scale for 32 */
    TY_CAST_NVFP4 = 4,         /* E2M1, two to a byte, with an E4M3 scale for 16 */
};

enum {
    TY_SCALES_FLOAT = 0,        /* float */
    TY_SCALES_POWER_OF_TWO = 1, /* float, rounded up to a power of two */
    TY_SCALES_UE8M0 = 2,        /* those powers' exponent bytes, four to a 32-bit word */
};

enum {
    /* The input stays untouched until the receive half has run. This lifts the max_tokens limit,
     * and makes the two halves one whole call, in which large batches move during the second. */
    TY_LEND = 1 << 0,
    /* The caller found its own input bad. The round fails on all ranks, which stay in step. */
    TY_ABANDON = 1 << 1,
};

typedef struct ty_dispatch_input {
    uint32_t size;
    uint32_t flags; /* TY_LEND, TY_ABANDON */
    int32_t hidden; /* default: the group's */
    int32_t dtype;
    int32_t cast;         /* TY_CAST_* */
    int32_t scale_format; /* TY_SCALES_*, for a cast */
    int32_t num_scales;   /* without a cast: scales that come with each row */
    int32_t scale_bytes;  /* their size: 4 (default) or 1 */
    int32_t sms;          /* the budget for this call; default: the group's */
    int32_t reserved;
    const void *rows;            /* [num_tokens][hidden] */
    const void *scales;          /* [num_tokens][num_scales] */
    int64_t scale_row_stride;    /* in scales; default num_scales */
    int64_t scale_column_stride; /* default 1 */
    const float *side;           /* [num_tokens][top_k], optional: router weights, usually */
    const float *global_scale;   /* [1], for TY_CAST_NVFP4: multiplies its scales; default 1 */
} ty_dispatch_input;

/* Where a received row came from. In layout rank, `slot` is the token's last one on this rank. */
typedef struct ty_origin {
    int32_t rank, token, slot;
} ty_origin;

/* Arrays from `side` on are optional. Rows that hold no token, up to the capacity, have id -1,
 * origin -1 and side 0. Alignment padding also has zero bytes and scales. */
typedef struct ty_dispatch_output {
    uint32_t size;
    /* Nonzero, instead of strides: 32-bit scales lie in blocks of 128 rows, as block-scaled GEMMs
     * read them. docs/api.md has the layout. */
    uint32_t blocked_scales;
    int64_t capacity;            /* rows that the arrays hold */
    void *rows;                  /* [capacity][hidden] */
    void *scales;                /* [capacity][scales per row], if there are any */
    int64_t scale_row_stride;    /* in scales; default: scales per row. 1 for column-major */
    int64_t scale_column_stride; /* default 1 */
    int64_t scale_expert_stride; /* with an expert_stride; default: that many row strides */
    void *memory; /* ty_arrival_memory_size bytes, aligned to 16, lent for the plan's life; a */
    uint64_t memory_bytes;  /* replay needs none */
    float *side;            /* expert: [capacity]. rank: [capacity][top_k], 0 for others' slots */
    void *ids;              /* local expert ids, shaped like `side`; -1 for others' slots */
    ty_origin *origins;     /* [capacity] */
    int32_t *counts;        /* [local experts]: (token, slot) pairs of each, without padding */
    int32_t *offsets;       /* [local experts + 1], layout expert: first rows, then the end */
    int32_t *source_counts; /* [ranks]: tokens that came from each */
    int64_t *waits;         /* [ranks]: the call adds its wait for each, in ns; see ty_wait */
    int32_t *dropped;       /* [1], with routing.drops: the choices that this rank has dropped */
} ty_dispatch_output;

typedef struct ty_counts {
    uint32_t size;
    int32_t num_local_experts;
    int64_t rows;                 /* the exact capacity needed */
    int64_t tokens;               /* tokens arriving, each counted once */
    const int32_t *expert_counts; /* host [num_local_experts], valid until the receive half */
} ty_counts;

/* A whole dispatch of any number of tokens. `routing` is resolved into `plan`, replacing what it
 * held. With NULL the plan is replayed: rows land where they did before. An output that overlaps
 * the input is refused. */
TY_API ty_status ty_dispatch(ty_plan *plan, const ty_routing *routing,
                             const ty_dispatch_input *input, const ty_dispatch_output *output,
                             void *stream);

/* The same in halves, with no SM held in between. A send half fails only if it started nothing.
 * Otherwise the receive half must follow, and it reports bad input, so ranks keep in step. */
TY_API ty_status ty_dispatch_send(ty_plan *plan, const ty_routing *routing,
                                  const ty_dispatch_input *input, void *stream, ty_call **call);

/* Optional, between the halves: the host waits for the counts, to size the output exactly. This
 * cannot be captured in a graph. If it fails, the receive half must still follow. */
TY_API ty_status ty_dispatch_counts(ty_call *call, ty_counts *counts, void *stream);

/* Ends the call, whatever it returns. */
TY_API ty_status ty_dispatch_receive(ty_call *call, const ty_dispatch_output *output, void *stream);

/* Makes `plan` the one that an earlier dispatch resolved, from that call's structs. Of their arrays
 * it uses only the two memories, which may have been copied since, and whether there was a mask or
 * a placement. So a framework can keep a plan as plain tensors. Not collective, and no work for the
 * device. */
TY_API ty_status ty_plan_restore(ty_plan *plan, const ty_routing *routing,
                                 const ty_dispatch_output *output);

/* ---- Combine ------------------------------------------------------------------------------ */

/* Sums run in float: biases first, then one fused multiply-add per row in top-k order. In layout
 * rank the caller has already summed each rank's experts, and the two are the same. */
enum {
    TY_SUM_EXACT = 0, /* every row travels home; one rounding; the same bits anywhere */
    TY_SUM_PER_RANK =
        1, /* a rank first sums its rows of a token, as that token's last slot there */
};

typedef struct ty_combine_input {
    uint32_t size;
    uint32_t flags; /* TY_LEND, TY_ABANDON */
    int32_t hidden; /* default: the group's */
    int32_t dtype;
    int32_t sum;              /* TY_SUM_* */
    int32_t sms;              /* the budget for this call; default: the group's */
    const void *rows;         /* laid out as the plan's dispatch left them */
    const float *row_weights; /* [rows], optional; layout expert with sum per_rank only */
    const float *side;        /* shaped as dispatch's output, optional */
    ty_buffer *buffer;        /* in place: `rows` lies in this buffer, and homes read it there */
    /* Optional, for ty_combine_send without TY_LEND, in layout expert with sum exact: another
     * stream is still writing `rows`, and each leaves once its counter has reached
     * `counter_target`. A counter covers `counter_rows`; with an expert_stride, each expert begins
     * a new one. `sms` then limits only the send half, and is 4 by default. */
    const uint32_t *counters;
    int32_t counter_rows;
    uint32_t counter_target;
    /* TY_CAST_MXFP8 halves the bytes that BF16 rows take on the way, and rounds them. The rows,
     * the output and its biases must then be aligned to 16. */
    int32_t cast;
    int32_t reserved;
} ty_combine_input;

typedef struct ty_combine_output {
    uint32_t size;
    uint32_t reserved;
    void *rows;           /* [num_tokens][hidden]; zeros if the call fails */
    const float *weights; /* [num_tokens][top_k], optional; layout expert with sum exact only */
    const void *bias[2];  /* each like `rows`, optional */
    float *side;          /* [num_tokens][top_k], optional: from each slot's expert, else 0 */
    uint32_t *lost; /* [num_tokens], optional: bit k if slot k's expert is on an excluded rank */
    int64_t *waits; /* [ranks], optional: as in ty_dispatch_output */
} ty_combine_output;

/* A whole combine, and its halves, on the same terms as dispatch. A plan serves any number. */
TY_API ty_status ty_combine(ty_plan *plan, const ty_combine_input *input,
                            const ty_combine_output *output, void *stream);
TY_API ty_status ty_combine_send(ty_plan *plan, const ty_combine_input *input, void *stream,
                                 ty_call **call);
TY_API ty_status ty_combine_receive(ty_call *call, const ty_combine_output *output, void *stream);

/* Collective; ranks may ask for different sizes. All survivors get the buffer, or none does. It
 * needs the group's all_gather only on hosts that NVLink joins and that lack libfabric. */
TY_API ty_status ty_buffer_create(ty_group *group, uint64_t bytes, ty_buffer **buffer);

/* Gives the buffer's address, always the same. Work queued in `stream` afterwards may write to it:
 * the stream waits until every rank has finished the last combine that read it. */
TY_API ty_status ty_buffer_acquire(ty_buffer *buffer, void *stream, void **memory);

/* Call it once this rank's own work on the buffer has finished. Peers may still be reading. */
TY_API void ty_buffer_destroy(ty_buffer *buffer);

/* ---- The whole layer ---------------------------------------------------------------------- */

/* With a gate, the function is applied to that, and the result multiplies the up projection. */
enum {
    TY_ACTIVATION_SILU = 0,
    TY_ACTIVATION_GELU = 1,
    TY_ACTIVATION_GELU_TANH = 2,
    TY_ACTIVATION_RELU_SQUARED = 3,
    /* GPT-OSS's: g * sigmoid(alpha * g) * (u + 1), where g <= limit and -limit <= u <= limit */
    TY_ACTIVATION_CLAMPED_SWIGLU = 4,
};

/* Which outputs of an expert's first matrix are gates. */
enum { TY_GATE_FIRST_HALF = 0, TY_GATE_INTERLEAVED = 1, TY_GATE_NONE = 2 };

/* FP8 is E4M3, with a float scale for each 128 x 128 weights. Tokens are then multiplied in FP8
 * too, with one for each 128 channels. */
enum { TY_WEIGHTS_BF16 = 0, TY_WEIGHTS_FP8 = 1 };

/* This rank's experts, as checkpoints lay them out. `outputs` is `inner`, or twice that with a
 * gate. `hidden` and `inner` must be multiples of 8, and in FP8 of 128. Matrices are aligned to 16.
 */
typedef struct ty_experts {
    uint32_t size;
    int32_t count;  /* the rank's local experts, or with a placement its seats */
    int32_t hidden; /* default: the group's */
    int32_t inner;
    int32_t format;           /* TY_WEIGHTS_* */
    int32_t transposed;       /* nonzero, in BF16: each matrix has its two dimensions swapped */
    int32_t gate, activation; /* TY_GATE_*, TY_ACTIVATION_* */
    float alpha, limit;       /* of TY_ACTIVATION_CLAMPED_SWIGLU; default 1.702 and 7 */
    const void *up, *down;    /* [count][outputs][hidden], and [count][hidden][inner] */
    const float *up_scales, *down_scales; /* in FP8: the same shapes, in blocks */
    const void *up_bias, *down_bias;      /* optional: BF16 [count][outputs], and [count][hidden] */
} ty_experts;

typedef struct ty_layer_input {
    uint32_t size;
    int32_t num_tokens;
    /* No rank has more tokens than this, and all give the same. They go in equal passes of at most
     * the group's max_tokens, which is the default. */
    int32_t most_tokens;
    int32_t top_k, id_type; /* these two, `tag`, `ids` and `placement` are as in ty_routing */
    uint32_t tag;
    int32_t dtype; /* TY_BF16, or for weights in FP8 also TY_BYTES: E4M3, with `scales` */
    int32_t reserved;
    int64_t capacity;    /* rows that this rank's experts take in a pass; default: the worst case */
    const void *rows;    /* [num_tokens][hidden] */
    const float *scales; /* [num_tokens][hidden / 128] */
    const void *ids;
    const float *weights; /* [num_tokens][top_k], optional: the router's */
    const ty_placement *placement;
} ty_layer_input;

typedef struct ty_layer_output {
    uint32_t size;
    uint32_t reserved;
    void *rows;     /* BF16 [num_tokens][hidden] */
    uint32_t *lost; /* as in ty_combine_output */
    void *memory;   /* to work in, until the call has ended in the stream; aligned to 128 */
    uint64_t memory_bytes;
} ty_layer_output;

typedef struct ty_layer_info {
    uint32_t size;
    int32_t fused; /* nonzero: one kernel multiplies rows while it moves them between the ranks */
    uint64_t memory_bytes; /* that the call needs */
} ty_layer_info;

/* Says how ty_layer would run now, whatever the arrays and num_tokens. It fails with TY_UNAVAILABLE
 * unless the GPU has compute capability 9.0, and the shapes are as above. Not collective. */
TY_API ty_status ty_layer_describe(ty_group *group, const ty_experts *experts,
                                   const ty_layer_input *input, ty_layer_info *info);

/* Collective: dispatch, the experts, and combine with sum exact. The host does not wait. A token's
 * result has the same bits in any batch, on any number of ranks and under any placement. */
TY_API ty_status ty_layer(ty_group *group, const ty_experts *experts, const ty_layer_input *input,
                          const ty_layer_output *output, void *stream);

/* ---- Messages ----------------------------------------------------------------------------- */

/* Between two partners of a group with options.message_bytes, and not collective. Messages arrive
 * in the order they were sent. A send that finds room waits for nobody; any other waits for its
 * receive, and holds up the group's later calls meanwhile, in every stream. */
typedef struct ty_message {
    uint32_t size;
    int32_t partner;
    int32_t sms; /* the budget for this call; default: the group's */
    int32_t reserved;
    void *data; /* a send only reads it */
    uint64_t bytes;
} ty_message;

TY_API ty_status ty_send(ty_group *group, const ty_message *message, void *stream);

/* A message of another size is dropped, with TY_MISMATCH, and `data` stays as it was. */
TY_API ty_status ty_receive(ty_group *group, const ty_message *message, void *stream);

/* Both at once, on the larger budget, so that ranks can swap messages of any size. */
TY_API ty_status ty_send_receive(ty_group *group, const ty_message *out, const ty_message *in,
                                 void *stream);

/* ---- Storage ------------------------------------------------------------------------------ */

/* Memory of the same size on every rank, for collectives, tables and replicas of experts. */
typedef struct ty_storage ty_storage;

typedef struct ty_storage_options {
    uint32_t size;
    int32_t memory; /* TY_MEMORY_*; default: where the windows lie */
    uint64_t bytes;
    /* Instead of those two: another group's storage on the same device, whose memory this one
     * shares, at the same address. The memory lasts until the last of them is destroyed. */
    ty_storage *same_as;
} ty_storage_options;

/* Collective. `memory` gets this rank's zeroed bytes, aligned to 4096. If they lie in the host's
 * memory, the host can use that address too. A recovery changes neither address nor contents. A
 * newcomer's first calls give it the group's storages, as with buffers, but none with `same_as`. */
TY_API ty_status ty_storage_create(ty_group *group, const ty_storage_options *options,
                                   ty_storage **storage, void **memory);

/* Call it once this rank's own work on the storage has finished. Its group's end also destroys it.
 * NULL is allowed. */
TY_API void ty_storage_destroy(ty_storage *storage);

/* ---- Collectives -------------------------------------------------------------------------- */

/* These and the two calls on replicas are rounds like a whole dispatch: each needs a free lane, all
 * ranks make them in the same order, and one rank's bad input fails the call on all. When one ends
 * in the stream, no other rank is using this rank's memory any more. */

#define TY_MAX_BUCKETS 64

typedef struct ty_bucket {
    void *data;     /* in the storage, at the same offset on every rank */
    uint64_t bytes; /* of all ranks' shards together */
    /* All-gather only, optional: this rank's shard, anywhere, if it is not yet in its place. */
    const void *shard;
} ty_bucket;

/* Sums run in float, from +0 and in rank order; they are then scaled, and rounded once. The bits
 * are the same on every rank, device and network. Excluded ranks add nothing. */
typedef struct ty_collective {
    uint32_t size;
    uint32_t flags; /* TY_ABANDON */
    int32_t dtype;  /* of sums */
    float scale;    /* of sums; default 1 */
    int32_t sms;    /* the budget for this call; default: the group's */
    int32_t num_buckets;
    const ty_bucket *buckets; /* host */
} ty_collective;

/* Later work in `stream` follows every rank's earlier work. Any group can make this call. */
TY_API ty_status ty_barrier(ty_group *group, void *stream);

/* The other three need TY_USE_COLLECTIVES. In the first two, a bucket is `ranks` equal shards. */

/* Every rank gets shard r from rank r. Within an island the GPU's copy engines move the bytes,
 * except in a captured graph. */
TY_API ty_status ty_all_gather(ty_storage *storage, const ty_collective *collective, void *stream);

/* Rank r gets the sum of shard r, in place. Its other shards stay as they were. */
TY_API ty_status ty_reduce_scatter(ty_storage *storage, const ty_collective *collective,
                                   void *stream);

/* Every rank gets the sum of the whole bucket, in place. */
TY_API ty_status ty_all_reduce(ty_storage *storage, const ty_collective *collective, void *stream);

/* ---- Replicas' weights and gradients ------------------------------------------------------ */

#define TY_MAX_TENSORS 16

/* One of an expert's tensors, for all of a rank's experts. */
typedef struct ty_expert_tensor {
    void *originals; /* [experts][bytes], anywhere */
    void *replicas;  /* [spares][bytes], in the storage, at the same offset on every rank */
    uint64_t bytes;
} ty_expert_tensor;

typedef struct ty_replicas {
    uint32_t size;
    uint32_t flags;          /* TY_ABANDON */
    int32_t experts, spares; /* on each rank */
    int32_t dtype;           /* of gradients */
    int32_t sms;             /* the budget for this call; default: the group's */
    int32_t num_tensors;
    int32_t reserved;
    const ty_expert_tensor *tensors; /* host */
    /* [ranks][spares], equal on all ranks: what each spare holds, as owner * experts + index, or
     * -1. The owner has to be on the same island. Entries for an excluded rank count as -1. */
    const int32_t *map;
} ty_replicas;

/* Copies each original into its replicas. Other spares stay as they were. */
TY_API ty_status ty_prefetch_weights(ty_storage *storage, const ty_replicas *replicas,
                                     void *stream);

/* Adds the replicas to their originals: in float, in the map's order, with one rounding. */
TY_API ty_status ty_reduce_gradients(ty_storage *storage, const ty_replicas *replicas,
                                     void *stream);

/* ---- Lookups ------------------------------------------------------------------------------ */

#define TY_MAX_ROW_BYTES 32768 /* of a table, with the scales */

/* Rows of a table of which every rank holds a part in its storage. Index i is row i % table_rows of
 * rank i / table_rows. A storage can hold any number of tables, such as one for each layer. */
typedef struct ty_lookup_input {
    uint32_t size;
    int32_t sms;        /* the budget for this call; default: the group's */
    int32_t id_type;    /* TY_IDS_* */
    int32_t row_bytes;  /* opaque */
    int32_t num_scales; /* 32-bit words that follow those bytes in each row of the table */
    int32_t row_stride; /* in bytes; default: a row and its scales */
    const void *table;  /* this rank's part, at the same offset in the storage on every rank */
    int64_t table_rows; /* on each rank */
    int64_t num_tokens;
    int64_t per_token;   /* indices; default 1 */
    const void *indices; /* [num_tokens][per_token] */
} ty_lookup_input;

typedef struct ty_lookup_output {
    uint32_t size;
    uint32_t reserved;
    void *rows;                  /* [num_tokens][per_token][row_bytes] */
    void *scales;                /* [num_tokens][per_token * num_scales], if there are any */
    int64_t scale_row_stride;    /* in scales; default: those of a token. 1 for column-major */
    int64_t scale_column_stride; /* default 1 */
} ty_lookup_output;

/* Needs TY_USE_LOOKUPS. The owners make no call, so put a barrier between writing a table and
 * looking it up, and another before changing or destroying it. An index that is out of range, or on
 * an excluded rank, yields zeros and TY_INVALID; the other rows are right. With several islands,
 * the storage has to lie in the host's memory or in info.network_memory. */
TY_API ty_status ty_lookup(ty_storage *storage, const ty_lookup_input *input,
                           const ty_lookup_output *output, void *stream);

/* ---- Slow ranks --------------------------------------------------------------------------- */

#define TY_MAX_RECORDS 256

/* One rank's waits for another. Within a call, warps that wait side by side count once. */
typedef struct ty_wait {
    uint64_t late_ns;    /* for it to make the call, over all calls */
    uint64_t longest_ns; /* the most of that in one call */
    uint64_t chunk_ns;   /* each call's longest wait for rows that follow a header, added up */
} ty_wait;

/* One finished call. Its times are those of this rank's device. */
typedef struct ty_record {
    uint64_t number; /* from 1, and the same on every rank */
    uint64_t start_ns, end_ns;
    uint64_t late_ns;   /* waiting for other ranks, and for their batches to cross the network */
    uint64_t moving_ns; /* the rest of the time that its halves ran */
    uint64_t bytes;     /* of the rows that came to this rank's experts, or went back from them */
    int32_t combines;   /* 0 for a dispatch */
    int32_t latest;     /* the rank that it waited for longest, or -1 */
} ty_record;

/* What a rank has measured since its creation or the last reset. The arrays are the caller's, on
 * the host, and each is optional. */
typedef struct ty_profile {
    uint32_t size;
    int32_t num_local_experts;
    int32_t num_records;
    int32_t noise_ns; /* delays below this mean nothing: nonzero where CPU ranks share cores */
    uint64_t dispatches, combines;
    ty_wait *dispatch_waits, *combine_waits; /* [ranks] */
    uint64_t *expert_rows;                   /* [local and spare experts]: (token, slot) pairs */
    ty_record *records;                      /* [TY_MAX_RECORDS]: the last calls, oldest first */
} ty_profile;

/* Neither is collective, and neither waits: a call that is still running may be counted in part. */
TY_API ty_status ty_group_get_profile(ty_group *group, ty_profile *profile);
TY_API ty_status ty_group_reset_profile(ty_group *group);

enum {
    TY_FINDING_LATE_RANK = 1,  /* `rank` makes its calls later than the rest */
    TY_FINDING_SLOW_LINK = 2,  /* what `rank` sends takes long to reach the rank `other` */
    TY_FINDING_BUSY_EXPERT = 3 /* `rank` is overloaded, most of all its local expert `other` */
};

typedef struct ty_finding {
    int32_t kind; /* TY_FINDING_* */
    int32_t rank;
    int32_t other;    /* -1 for a late rank */
    int32_t combines; /* it shows most in combines; 0 for dispatches */
    double delay_ns;  /* what it usually costs such a call */
    double load;      /* the rows of `rank` over the other ranks' median; 0 for a link */
} ty_finding;

/* Judges the profiles of all ranks, which the caller has gathered with all their arrays. One with
 * no calls, as for an excluded rank, is left out. `island_of` is ty_group_info's, or NULL for one
 * island. `findings` holds 2 * ranks, and gets the costliest first. Needs no device and no peers.
 */
TY_API ty_status ty_diagnose(const ty_profile *profiles, const int32_t *island_of, int32_t ranks,
                             ty_finding *findings, int32_t *num_findings);

#ifdef __cplusplus
}
#endif
#endif

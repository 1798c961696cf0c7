/* The records that monitors exchange, and the status page that holds them.
 *
 * A rank's status page is host memory that its neighbours map, and that `tokenyard status` reads.
 * It ends in a gossip table: the newest record that the rank has seen of every rank. Monitors copy
 * newer records from each other's tables. There are no locks, since a writer may stop or die at any
 * point. Instead each record has a checksum, and a reader discards a copy that fails it. */
#ifndef TY_MONITOR_HEARTBEAT_H
#define TY_MONITOR_HEARTBEAT_H

#include <pthread.h>
#include <string.h>

#include "net/transport/transport.h"
#include "protocol/signal.h"

#define TY_CHAIN 6           /* the most waiting ranks that a verdict lists */
#define TY_PAYLOAD_BYTES 512 /* of one rank in an agreement */
#define TY_LISTED_CALLS 4    /* on a status page */
#define TY_HOST_NAME_BYTES 48

typedef struct ty_record_header {
    uint64_t version; /* zero for no record */
    uint64_t sum;
} ty_record_header;

/* Finer than a ty_cause. */
enum {
    TY_FOUND_NOTHING,
    TY_FOUND_EXITED,
    TY_FOUND_LEFT, /* it destroyed or aborted its group */
    TY_FOUND_FROZEN,
    TY_FOUND_ABSENT,
    TY_FOUND_UNKNOWN,     /* nothing can be known of it */
    TY_FOUND_LINK_DOWN,   /* its link is silent, and its neighbours' are not */
    TY_FOUND_HOST_SILENT, /* its whole host is silent */
    TY_FOUND_CUT_OFF,     /* its host hears no other, and is in the minority */
    TY_FOUND_BROKEN,      /* its heartbeats arrive, but its rows do not */
    TY_FOUND_GARBLED,     /* it sent a malformed message */
    TY_FOUND_DEADLOCK,    /* it waits for ranks that wait for it */
    TY_FOUND_RECOVERING,  /* it has begun a recovery */
    TY_FINDINGS
};

/* Why a group has failed. One rank works it out, and all the others repeat it. */
typedef struct ty_verdict {
    uint64_t call; /* the first waiting rank's, counting from 1 */
    uint32_t epoch;
    uint32_t milliseconds; /* of the silence */
    int16_t root;
    int16_t other;           /* for a link: a rank at its other end */
    int16_t chain[TY_CHAIN]; /* each waits for the next, and the last for the root */
    uint8_t length;
    uint8_t finding; /* TY_FOUND_* */
    uint8_t kind;    /* of the call */
    uint8_t what;    /* the last rank's TY_WAIT_* */
    uint32_t unused;
} ty_verdict;

enum {
    TY_HEARTBEAT_WAITING = 1 << 0,
    TY_HEARTBEAT_FAILED = 1 << 1,
    TY_HEARTBEAT_RECOVERING = 1 << 2,
    TY_HEARTBEAT_AGREEING = 1 << 3,
    TY_HEARTBEAT_ISOLATED = 1 << 4, /* it hears no rank of another host */
    TY_HEARTBEAT_CLOSED = 1 << 5,
    TY_HEARTBEAT_EXITED = 1 << 6,  /* set by the rank that detected the exit */
    TY_HEARTBEAT_EVICTED = 1 << 7, /* it knows that it is no longer a member */
    TY_HEARTBEAT_ASLEEP = 1 << 8,
    TY_HEARTBEAT_HURRYING = 1 << 9, /* see ty_monitor_hurry */
};

/* A rank republishes this at every tick, so a version that stops rising means that it is silent. */
typedef struct ty_heartbeat {
    ty_record_header header;
    uint64_t calls; /* finished, when it began to wait */
    uint32_t epoch; /* recoveries so far */
    uint32_t waited_ms, silent_ms;
    int16_t awaited; /* if it is waiting or has failed */
    int16_t culprit; /* as its device saw it */
    uint32_t flags;  /* TY_HEARTBEAT_* */
    uint8_t fault;   /* TY_FAULT_* */
    uint8_t what, kind;
    uint8_t unused[5];
    uint32_t met;       /* the last agreement that it finished in a meeting of this epoch */
    ty_verdict verdict; /* the last one, of whichever epoch */
} ty_heartbeat;

static inline bool ty_has_verdict(const ty_heartbeat *heartbeat, uint32_t epoch)
{
    return heartbeat->verdict.finding && heartbeat->verdict.epoch == epoch;
}

/* The ranks that have not been evicted. The set only ever shrinks. */
typedef struct ty_member_set {
    ty_record_header header;
    uint64_t bits[TY_MAX_RANKS / 64];
} ty_member_set;

typedef struct ty_payload {
    ty_record_header header;
    /* A hash of the member set, and the number of the agreement among those members. */
    uint64_t members, agreement;
    uint8_t bytes[TY_PAYLOAD_BYTES];
} ty_payload;

/* Then ty_heartbeat [ranks] and ty_payload [ranks][2]. A rank is at most one agreement ahead. */
typedef struct ty_gossip_table {
    ty_member_set members;
} ty_gossip_table;

static inline ty_heartbeat *ty_heartbeat_in(const ty_gossip_table *table, int32_t rank)
{
    return (ty_heartbeat *)(table + 1) + rank;
}

static inline ty_payload *ty_payload_in(const ty_gossip_table *table, int32_t ranks, int32_t rank,
                                        uint64_t turn)
{
    return (ty_payload *)ty_heartbeat_in(table, ranks) + 2 * (int64_t)rank + turn % 2;
}

static inline uint64_t ty_gossip_table_bytes(int32_t ranks, bool with_payloads)
{
    return sizeof(ty_gossip_table) +
           (uint64_t)ranks * (sizeof(ty_heartbeat) + (with_payloads ? 2 * sizeof(ty_payload) : 0));
}

static inline bool ty_is_member(const ty_member_set *members, int32_t rank)
{
    return members->bits[rank / 64] >> rank % 64 & 1;
}

static inline bool ty_same_members(const ty_member_set *a, const ty_member_set *b)
{
    return memcmp(a->bits, b->bits, sizeof a->bits) == 0;
}

/* How to reach a monitor. It holds a memory key, so only the group may see it. */
typedef struct ty_monitor_address {
    ty_address address;
    ty_key recv_buffer;
    uint64_t secret, job;
    char host[TY_HOST_NAME_BYTES];
} ty_monitor_address;

/* A call, as the host made it. */
typedef struct ty_listed_call {
    uint64_t began_ns;
    int32_t kind, tokens;
    bool has_returned; /* its receive half; on a GPU that only says that it is queued */
} ty_listed_call;

/* What a status page's owner knows of a rank, besides its heartbeat. */
typedef struct ty_rank_info {
    char host[TY_HOST_NAME_BYTES];
    int32_t island;    /* -1 for a rank that has been left out */
    uint32_t quiet_ms; /* how long a new heartbeat has been overdue */
} ty_rank_info;

#define TY_STATUS_PAGE_MAGIC (0x3064726F42795400ULL + TY_WIRE_VERSION)

/* ty_rank_info [ranks] follows, then the gossip table. */
typedef struct ty_status_page {
    uint64_t magic; /* set last */
    uint64_t job;   /* identifies the group, and salts the checksums */
    int32_t rank, ranks;
    int64_t pid;
    uint64_t tick_ns;  /* when its monitor last ran */
    uint32_t stale_ms; /* a heartbeat this overdue means silence */
    uint32_t ended;    /* set by the neighbour that found `alive_lock` abandoned */
    /* A robust mutex that the monitor holds. The kernel marks it when the process dies. */
    pthread_mutex_t alive_lock;
    uint64_t listed; /* call n lies at n % TY_LISTED_CALLS */
    ty_listed_call calls[TY_LISTED_CALLS];
} ty_status_page;

static inline ty_rank_info *ty_rank_infos(const ty_status_page *page)
{
    return (ty_rank_info *)(page + 1);
}

static inline ty_gossip_table *ty_gossip_table_on(const ty_status_page *page, int32_t ranks)
{
    return (ty_gossip_table *)(ty_rank_infos(page) + ranks);
}

static inline uint64_t ty_status_page_bytes(int32_t ranks)
{
    return sizeof(ty_status_page) + (uint64_t)ranks * sizeof(ty_rank_info) +
           ty_gossip_table_bytes(ranks, true);
}

/* ---- Records: the structs that start with a ty_record_header ---- */

uint64_t ty_checksum(uint64_t salt, const void *words, size_t bytes);

/* Sets the version and checksum of a record that describes `rank`. */
void ty_checksum_record(uint64_t job, int32_t rank, uint64_t version, void *record, size_t bytes);

/* Copies a record that may be being written. False unless the copy's checksum is right. */
bool ty_copy_record(uint64_t job, int32_t rank, void *copy, const void *record, size_t bytes);

/* The same for a heartbeat. Also checks its ranges, so that its fields can be used as indices. */
bool ty_copy_heartbeat(uint64_t job, int32_t ranks, int32_t rank, ty_heartbeat *copy,
                       const ty_gossip_table *table);

#endif

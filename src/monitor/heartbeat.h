/* What ranks tell each other about their health, and where they keep it.
 *
 * A rank's status page is shared with its host's other ranks, and `tokenyard status` reads it from
 * outside. It ends in a gossip table: all that the rank has heard, of every rank. News spreads by
 * taking the newer records from others' gossip tables. Nothing is locked, since a writer may stop
 * or die at any point: a record is sealed with a checksum, and a reader drops a copy whose seal is
 * broken. */
#ifndef TY_MONITOR_HEARTBEAT_H
#define TY_MONITOR_HEARTBEAT_H

#include <pthread.h>
#include <string.h>

#include "net/transport/transport.h"
#include "protocol/signal.h"

#define TY_CHAIN 6           /* the most waiting ranks that a verdict lists */
#define TY_PAYLOAD_BYTES 512 /* that a rank brings to an agreement */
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
    TY_FOUND_CUT_OFF,     /* its host hears no other, and is the smaller part */
    TY_FOUND_BROKEN,      /* it is heard, but its rows are not */
    TY_FOUND_GARBLED,     /* or they make no sense */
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
    int16_t other;           /* for a link: a rank at its remote end */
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
    TY_HEARTBEAT_ISOLATED = 1 << 4, /* it hears none of its contacts on other hosts */
    TY_HEARTBEAT_CLOSED = 1 << 5,
    TY_HEARTBEAT_EXITED = 1 << 6, /* added by whoever found it so */
};

/* A rank renews its heartbeat at every tick, so the version is its heartbeat. */
typedef struct ty_heartbeat {
    ty_record_header header;
    uint64_t calls; /* finished, when it began to wait */
    uint32_t epoch; /* recoveries so far */
    uint32_t waited_ms, silent_ms;
    int16_t awaited; /* if it is waiting or has failed */
    int16_t culprit; /* as its device saw it */
    uint8_t flags;   /* TY_HEARTBEAT_* */
    uint8_t fault;   /* TY_FAULT_* */
    uint8_t what, kind;
    uint32_t unused;
    ty_verdict verdict; /* the last one, of whichever epoch */
} ty_heartbeat;

static inline bool ty_has_verdict(const ty_heartbeat *heartbeat, uint32_t epoch)
{
    return heartbeat->verdict.finding && heartbeat->verdict.epoch == epoch;
}

/* The ranks that are still wanted. It only ever shrinks. */
typedef struct ty_member_set {
    ty_record_header header;
    uint64_t bits[TY_MAX_RANKS / 64];
} ty_member_set;

typedef struct ty_payload {
    ty_record_header header;
    uint64_t members,
        agreement; /* a hash of the member set, and which of its agreements this is for */
    uint8_t bytes[TY_PAYLOAD_BYTES];
} ty_payload;

/* ty_heartbeat [ranks] follows, then ty_payload [ranks][2]. A rank is at most one agreement ahead.
 */
typedef struct ty_gossip_table {
    ty_member_set members;
} ty_gossip_table;

static inline ty_heartbeat *ty_heartbeat_in(const ty_gossip_table *table, int32_t rank)
{
    return (ty_heartbeat *)(table + 1) + rank;
}

static inline ty_payload *ty_payload_in(const ty_gossip_table *table, int32_t ranks, int32_t rank,
                                        uint64_t agreement)
{
    return (ty_payload *)ty_heartbeat_in(table, ranks) + 2 * (int64_t)rank + agreement % 2;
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

/* How to reach a monitor. It must travel by a way that only the group can read. */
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
    uint32_t quiet_ms; /* for which a new heartbeat is overdue */
} ty_rank_info;

#define TY_STATUS_PAGE_MAGIC (0x3064726F42795400ULL + TY_WIRE_VERSION)

/* ty_rank_info [ranks] follows, then the gossip table. */
typedef struct ty_status_page {
    uint64_t magic; /* set last */
    uint64_t job;   /* the same on all status pages of a group, and the salt of its seals */
    int32_t rank, ranks;
    int64_t pid;
    uint64_t tick_ns;  /* when its monitor last ran */
    uint32_t stale_ms; /* the quiet that counts as silence */
    uint32_t ended;    /* set by the neighbour that found `alive_lock` abandoned */
    pthread_mutex_t
        alive_lock;  /* robust, and held by the monitor: the kernel marks it if that dies */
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

/* ---- gazette.c. A record is any of the structs that start with a seal ---- */

uint64_t ty_checksum(uint64_t salt, const void *words, size_t bytes);

/* Seals `record` as the one of `rank`, with that version. */
void ty_checksum_record(uint64_t job, int32_t rank, uint64_t version, void *record, size_t bytes);

/* Copies a record that somebody may be writing. False unless the copy is whole. */
bool ty_copy_record(uint64_t job, int32_t rank, void *copy, const void *record, size_t bytes);

/* The same for a heartbeat, whose numbers can then be used as indices. */
bool ty_copy_heartbeat(uint64_t job, int32_t ranks, int32_t rank, ty_heartbeat *copy,
                       const ty_gossip_table *table);

#endif

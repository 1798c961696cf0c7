/* A proxy's state, and what its files ask of each other. */
#ifndef TY_NET_PROXY_STATE_H
#define TY_NET_PROXY_STATE_H

#include <pthread.h>
#include <stddef.h>

#include "net/proxy/control_message.h"
#include "net/transport/transport.h"
#include "os/clock.h"

typedef struct ty_write_request ty_write_request;

/* The traffic with one rank in one slot of one lane. The protocol's releases keep it to one batch
 * or chunk at a time, each way. */
typedef struct ty_slot_state {
    uint32_t written, landed;
    int32_t items;        /* of the control message being written */
    int32_t kind;         /* of the chunk last sent */
    uint64_t unfreed_tag; /* and its tag, until it is freed */
    ty_head head;         /* as it came */
    enum {
        TY_SLOT_EMPTY,
        TY_SLOT_COUNTING,
        TY_SLOT_FLUSHING,
        TY_SLOT_COMPLETE,
        TY_SLOT_READ
    } phase;
} ty_slot_state;

/* The chunks that are to come from one rank in one lane. */
typedef struct ty_chunk_sequence {
    int kind;
    uint64_t round;
    int32_t top_k;
    ty_ring ring;
    int32_t next; /* the chunk */
} ty_chunk_sequence;

typedef struct ty_lane_state {
    uint64_t header_round, done; /* the rounds of that rank's last header and last `done` */
    ty_chunk_sequence sequence;
    int32_t *expected, *seen; /* as a lane mailbox's counts */
    ty_slot_state slots[TY_BATCH_SLOT + 1];
} ty_lane_state;

/* How far the two pipes of a pipe config are. Its `next` are the first chunks not yet sent or
 * delivered.
 */
typedef struct ty_pipe_state {
    ty_pipe_config config;
    uint64_t credited, bursts_sent, acks;         /* out: chunks freed, and bursts */
    uint64_t reported, bursts_read, acknowledged; /* in: likewise */
    ty_slot_state slots[TY_BURSTS];
} ty_pipe_state;

/* A remote rank that is this one's relay, that this one relays for, or that it has pipes with. */
typedef struct ty_remote_rank {
    int32_t rank;
    bool is_our_relay, we_relay; /* it is this rank's relay; this rank is its relay */
    int32_t link;                /* this rank's number there */
    ty_key mailboxes, nic_buffer, recv_buffer, data_rings, lookup_rings;
    ty_pipe_state *pipe_states; /* [TY_PIPES], or NULL */
    ty_lane_state *lane_states; /* [lanes] */
    int32_t token;              /* the last one listed for it */

    ty_write_request *open;         /* still taking pieces */
    ty_write_request *first, *last; /* not yet posted */
    int32_t posted;
    bool listed; /* among the proxy's `busy` */

    uint64_t written, landed; /* as ty_close_message counts them */
    uint32_t closes;          /* bit n: that one has landed, and is waiting for its writes */
    uint32_t heard;           /* bit n: that one has ever landed */
    uint32_t acks;            /* bit n: it has this rank's */
    bool connected;
    bool has_notice, closed; /* its notice has come; it takes no more writes */
    bool lost;
    enum { TY_FINAL_UNSENT, TY_FINAL_QUEUED, TY_FINAL_SENT } final_write; /* this rank's, to it */
} ty_remote_rank;

typedef struct ty_slot_ref {
    ty_remote_rank *rank;
    int32_t lane, slot;
} ty_slot_ref;

typedef struct ty_slot_refs {
    ty_slot_ref *at;
    int32_t count;
} ty_slot_refs;

enum {
    TY_NIC_BUFFER,
    TY_RECV_BUFFER,
    TY_SEND_RING,
    TY_MAILBOXES_IN,
    TY_MAILBOXES_OUT,
    TY_PROBE,
    TY_DATA_RINGS,
    TY_LOOKUP_RINGS,
    TY_REGIONS
};

#define TY_GPU_TABLES 16
static_assert(TY_REGIONS + TY_GPU_TABLES <= TY_MOST_REGIONS, "a transport takes them all");

/* A storage in a GPU's memory that the NIC can read. */
typedef struct ty_table {
    uint32_t storage; /* its number */
    ty_region region;
} ty_table;

struct ty_proxy {
    ty_proxy_setup setup;
    const ty_window_map *map;
    ty_control_block *control;
    ty_ranks readers;
    ty_transport *transport;
    ty_region regions[TY_REGIONS];
    ty_table tables[TY_GPU_TABLES];
    int32_t num_tables;
    uint8_t *mailboxes; /* those that come in, then those that go out */
    uint64_t secret, secret_mask;

    ty_remote_rank *peers;
    int32_t num_peers;
    ty_remote_rank *by_rank[TY_MAX_RANKS];   /* or NULL */
    ty_remote_rank *relay_for[TY_MAX_RANKS]; /* of each remote reader */
    ty_lane_state *lane_states;
    ty_pipe_state *pipe_states;
    int32_t *counters;

    uint64_t taken; /* the position of the next command */
    uint64_t rounds[TY_MAX_LANES];
    /* Each lane's last header. A false `done` could let the device overwrite the control block's
     * too soon.
     */
    uint64_t header_round[TY_MAX_LANES];
    uint32_t params[TY_MAX_LANES][TY_PARAMS];
    uint64_t rows[TY_KINDS];
    uint64_t failed;   /* when it said so, or 0 */
    int close_message; /* the one whose acks it is waiting for */

    ty_remote_rank *busy[TY_MAX_RANKS]; /* those with write requests to post */
    int32_t num_busy, posted;
    ty_write_request *oldest, *newest; /* of those that read the send ring, or zero-copy rows */
    int32_t zero_copy_writes;          /* how many do the latter */
    ty_write_request *spare;
    struct ty_request_pool *pools;

    ty_slot_refs flushing; /* complete, but not yet known to be in the GPU's memory */
    int32_t in_flush;      /* how many of those the flush under way covers */
    ty_write flush;
    ty_slot_refs unfreed; /* delivered, and to be freed */

    pthread_t thread;
    pthread_mutex_t progress_lock; /* held by whoever takes the turns */
    pthread_cond_t handed_back;
    uint32_t wanted;  /* the rank has the progress lock, or is waiting for them */
    uint64_t resumes; /* until then the thread leaves them lying */
    bool started;
    int doorbell;
    uint32_t stops;  /* set by the host */
    int32_t awaited; /* for the host: a rank whose hello is missing, or -1 */
};

static inline uint64_t ty_mailbox_of(const ty_proxy *proxy, int32_t rank)
{
    return (uint64_t)rank * ty_lane_mailbox_at(proxy->map, proxy->setup.lanes);
}

/* `region` is one of the two with mailboxes. */
static inline uint8_t *ty_mailbox_with(const ty_proxy *proxy, int region,
                                       const ty_remote_rank *rank)
{
    return proxy->regions[region].at + ty_mailbox_of(proxy, rank->rank);
}

static inline bool ty_is_piped(ty_slot_ref ref)
{
    return ref.lane >= TY_FIRST_PIPE_LANE;
}

static inline ty_pipe_state *ty_pipe_state_at(ty_slot_ref ref)
{
    return &ref.rank->pipe_states[ref.lane - TY_FIRST_PIPE_LANE];
}

/* The offset in a mailbox. */
static inline uint64_t ty_head_at(const ty_proxy *proxy, ty_slot_ref ref)
{
    uint64_t first =
        ty_is_piped(ref)
            ? offsetof(ty_peer_mailbox, bursts) +
                  (uint64_t)(ref.lane - TY_FIRST_PIPE_LANE) * TY_BURSTS * sizeof(ty_head)
            : ty_lane_mailbox_at(proxy->map, ref.lane) + offsetof(ty_lane_mailbox, heads);
    return first + (uint64_t)ref.slot * sizeof(ty_head);
}

static inline ty_slot_state *ty_slot_state_at(ty_slot_ref ref)
{
    if (ty_is_piped(ref))
        return &ty_pipe_state_at(ref)->slots[ref.slot];
    return &ref.rank->lane_states[ref.lane].slots[ref.slot];
}

/* Who reads a chunk that lands here: tokens are for all behind this relay, results for it alone. */
static inline ty_ranks ty_readers_of(const ty_proxy *proxy, int kind)
{
    return kind == TY_KIND_DISPATCH ? proxy->readers : (ty_ranks){&proxy->setup.rank, 1};
}

/* NULL unless that storage lies in GPU memory and is registered with the NIC. */
static inline const ty_region *ty_storage_region(const ty_proxy *proxy, uint32_t storage)
{
    for (int32_t i = 0; i < proxy->num_tables; i++)
        if (proxy->tables[i].storage == storage)
            return &proxy->tables[i].region;
    return NULL;
}

/* Releases `value` into a word of the inbox of `reader`, and wakes that rank. */
// NOLINTBEGIN(readability-non-const-parameter): the store is a builtin
static inline void ty_deliver(const ty_proxy *proxy, int32_t reader, int32_t writer, uint64_t *word,
                              uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE); /* with the acquire in the device's wait */
    if (proxy->setup.wake)
        proxy->setup.wake(proxy->setup.inboxes[reader], writer);
}

// NOLINTEND(readability-non-const-parameter)

static inline uint8_t *ty_inbox_of(const ty_proxy *proxy, int32_t reader, int32_t lane)
{
    return ty_inbox_lane_at(proxy->map, proxy->setup.inboxes[reader], lane);
}

/* Before a header or a `done` is delivered. */
static inline void ty_record_raise_time(const ty_proxy *proxy, int32_t reader, ty_slot_ref from,
                                        int32_t what)
{
    *ty_raised_at(proxy->map, ty_inbox_of(proxy, reader, from.lane), what, from.rank->rank) =
        ty_clock_now();
}

#endif

/* The state of a proxy, shared by the files of this folder. */
#ifndef TY_NET_PROXY_STATE_H
#define TY_NET_PROXY_STATE_H

#include <stddef.h>

#include "net/proxy/control_message.h"
#include "os/clock.h"

typedef struct ty_write_request ty_write_request;

/* The traffic with one peer in one slot of one lane. Credits and headers allow only one batch or
 * chunk in it at a time, in each direction. */
typedef struct ty_slot_state {
    uint32_t written, landed;          /* RDMA writes sent and received for it so far */
    int32_t items;                     /* in the control message being built */
    uint32_t packed_first, packed_end; /* the lines of its packed results */
    const uint8_t *zero_copy;          /* where its rows are instead of the NIC buffer, or NULL */
    bool is_built;                     /* it is a chunk's, and waits only for the earlier chunks' */
    enum { TY_SLOT_EMPTY, TY_SLOT_COUNTING, TY_SLOT_FLUSHING, TY_SLOT_COMPLETE } phase;
    ty_commit commit; /* the incoming message's */
} ty_slot_state;

/* A call's chunks on one link, in one direction. */
typedef struct ty_chunk_sequence {
    int kind;
    uint64_t round;
    int32_t top_k;
    uint32_t pitch;
    ty_ring ring;
    int32_t next;     /* the index of the next to send or deliver */
    int32_t empties;  /* when sending: those just before it that have had no message */
    int32_t credited; /* all before this one */
} ty_chunk_sequence;

typedef struct ty_lane_state {
    uint64_t header_round, done; /* the rounds of that rank's last header and last `done` */
    ty_chunk_sequence in, out;
    bool is_idle;    /* this rank's call has no token for it, and so neither end sends a chunk */
    bool is_unfreed; /* it is in the proxy's list of those */
    int32_t *expected, *seen; /* token counts, laid out as in a round's mailbox */
    int32_t choices;          /* all that have been seen */
    ty_slot_state slots[TY_SLOTS];
} ty_lane_state;

/* The progress of the two pipes of one kind with one peer. In `config`, `out.next` is the first
 * chunk not yet sent, and `in.next` the first not yet delivered. */
typedef struct ty_pipe_state {
    ty_pipe_config config;
    uint64_t credited, bursts_sent, acks;         /* chunks credited; bursts sent and acked */
    uint64_t reported, bursts_read, acknowledged; /* the same for the incoming pipe */
    ty_slot_state slots[TY_BURSTS];
} ty_pipe_state;

/* A rank on another island that this proxy is connected to. Either it receives this rank's tokens,
 * or this rank receives its tokens, or they have pipes. On the direct route the first two always
 * hold, since every rank is its own relay. */
typedef struct ty_remote_rank {
    int32_t rank;
    bool is_our_relay, we_relay;          /* it receives our tokens; we receive its tokens */
    int32_t link, its_link;               /* as ty_link_of: ours with it, and its with us */
    int32_t return_link, its_return_link; /* likewise, as ty_return_link_of */
    uint64_t mailbox, its_mailbox;        /* the offsets of ours with it, and of its with us */
    ty_proxy_keys keys;
    ty_pipe_state *pipe_states; /* [TY_PIPES], or NULL */
    ty_lane_state *lane_states; /* [lanes] */
    int32_t *counters;          /* the memory of their `expected` and `seen` */
    /* While a chunk's choices are being listed for it: where the next goes, the last token, and how
     * many tokens there have been. */
    ty_wire_route *next_route;
    int32_t token, tokens;

    ty_write_request *open;         /* can still be extended */
    ty_write_request *first, *last; /* not yet posted */
    int32_t posted;                 /* and not yet completed */
    uint64_t allowance, unread;     /* as in its ty_proxy_address; writes that await a receipt */

    uint64_t written, landed; /* writes, as in ty_close_message */
    uint32_t closes;          /* bit n: TY_CLOSE_* n has come, but not all writes before it */
    uint32_t closes_seen;     /* bit n: TY_CLOSE_* n has ever come */
    uint32_t acks;            /* bit n: it has acknowledged our TY_CLOSE_* n */
    bool connected;
    bool has_notice, closed; /* it has failed or left; it accepts no more writes */
    bool lost;
    enum { TY_FINAL_UNSENT, TY_FINAL_QUEUED, TY_FINAL_SENT } final_write; /* ours to it */
} ty_remote_rank;

/* Names a ty_slot_state: `slot` is a chunk's ty_message_slot, or a ty_batch_slot. */
typedef struct ty_slot_ref {
    ty_remote_rank *rank;
    int32_t lane, slot;
} ty_slot_ref;

typedef struct ty_slot_refs {
    ty_slot_ref *at;
    int32_t count;
} ty_slot_refs;

/* A lane's headers that have come while a reader is still in the round before theirs. */
typedef struct ty_held_headers {
    bool any;
    uint64_t round; /* that one */
} ty_held_headers;

enum {
    TY_NIC_BUFFER,
    TY_LINK_BUFFERS,
    TY_SEND_RING,
    TY_MAILBOXES_IN,
    TY_MAILBOXES_OUT,
    TY_PROBE,
    TY_DATA_RINGS,
    TY_LOOKUP_RINGS,
    TY_REGIONS
};

#define TY_MAX_GPU_STORAGES 16
static_assert(TY_REGIONS + TY_MAX_GPU_STORAGES <= TY_MAX_REGIONS, "a transport takes them all");

struct ty_proxy {
    ty_proxy_setup setup;
    const ty_window_map *map;
    ty_control_block *control;
    ty_ranks readers;
    ty_transport *transport;
    ty_region regions[TY_REGIONS];
    int32_t gpu_storages; /* that are registered too */
    uint8_t *mailboxes;   /* the incoming ones, then the outgoing ones */
    uint64_t message_offsets[TY_MAX_LANES][TY_SLOTS + 1]; /* each ty_message_offset */
    uint64_t secret, secret_mask;
    uint64_t allowance; /* as in its ty_proxy_address */

    ty_remote_rank *peers;
    int32_t num_peers;
    ty_remote_rank *by_rank[TY_MAX_RANKS];   /* or NULL */
    ty_remote_rank *relay_for[TY_MAX_RANKS]; /* of each remote reader */

    uint64_t taken; /* the queue position of the next command */
    uint64_t rounds[TY_MAX_LANES];
    /* The round of the last header sent on each lane. A peer's `done` is checked against it, since
     * a false one would let the device overwrite the control block's header too soon. */
    uint64_t header_round[TY_MAX_LANES];
    uint32_t params[TY_MAX_LANES][TY_PARAMS]; /* of that header */
    uint32_t kinds[TY_MAX_LANES];             /* likewise, but a batch's results precede it */
    uint64_t told[TY_MAX_LANES]; /* the last round whose `done` its relays have been sent */
    ty_held_headers held[TY_MAX_LANES];
    bool repeats[TY_MAX_LANES]; /* that call was of the same kind as the one before it */
    uint64_t failed;            /* when this rank's failure was announced, or 0 */
    bool has_closes;            /* some peer has sent a close message */
    int close_message;          /* the TY_CLOSE_* whose acks are awaited */

    ty_remote_rank *busy[TY_MAX_RANKS]; /* peers with write requests to post */
    int32_t num_busy, posted;
    TAILQ_HEAD(, ty_write_request) holders; /* those that read the send ring or zero-copy rows */
    bool has_zero_copied;                   /* so the device may be waiting for all of them */
    int32_t zero_copy_writes;               /* among them */
    ty_write_request *spare, *allocated;    /* lists of those to reuse, and of all */

    ty_slot_refs flushing; /* complete, but not yet known to be in the GPU's memory */
    int32_t in_flush;      /* how many of those the posted flush covers */
    ty_write flush;
    ty_slot_refs unfreed; /* lanes whose next credit waits only for the readers */

    pthread_t thread;
    pthread_mutex_t progress_lock; /* held by whoever calls ty_proxy_progress */
    pthread_cond_t handed_back;
    uint32_t wanted;      /* the rank's thread holds the progress lock, or is waiting for it */
    uint64_t resume_time; /* the proxy thread stays paused until this time */
    bool started;
    int doorbell;
    uint32_t stopping; /* set by the rank's thread */
    uint32_t hurries;  /* see ty_proxy_hurry; it orders nothing */
    int32_t awaited;   /* a peer whose hello has not come yet, or -1 */
};

static inline void ty_add_to_total(uint64_t *total, uint64_t more)
{
    __atomic_store_n(total, *total + more, __ATOMIC_RELAXED);
}

/* Towards the kind of the lane's current call, or its last. A transfer's are not counted. */
static inline void ty_count_write(const ty_proxy *proxy, int32_t lane)
{
    if (lane < TY_FIRST_PIPE_LANE && proxy->kinds[lane] < TY_KINDS)
        ty_add_to_total(&proxy->setup.totals->writes[proxy->kinds[lane]], 1);
}

/* `region` is TY_MAILBOXES_IN or TY_MAILBOXES_OUT. */
static inline uint8_t *ty_mailbox_with(const ty_proxy *proxy, int region,
                                       const ty_remote_rank *rank)
{
    return proxy->regions[region].at + rank->its_mailbox;
}

static inline ty_lane_state *ty_lane_state_at(ty_slot_ref ref)
{
    return &ref.rank->lane_states[ref.lane];
}

static inline bool ty_is_piped(ty_slot_ref ref)
{
    return ref.lane >= TY_FIRST_PIPE_LANE;
}

static inline ty_pipe_state *ty_pipe_state_at(ty_slot_ref ref)
{
    return &ref.rank->pipe_states[ref.lane - TY_FIRST_PIPE_LANE];
}

/* The offset of a slot's commit record in a mailbox. */
static inline uint64_t ty_commit_offset(const ty_proxy *proxy, ty_slot_ref ref)
{
    if (!ty_is_piped(ref))
        return proxy->message_offsets[ref.lane][ref.slot];
    int32_t burst = (ref.lane - TY_FIRST_PIPE_LANE) * TY_BURSTS + ref.slot;
    return offsetof(ty_peer_mailbox, bursts) + (uint64_t)burst * sizeof(ty_commit);
}

static inline uint8_t *ty_message_with(const ty_proxy *proxy, int region, ty_slot_ref ref)
{
    return ty_mailbox_with(proxy, region, ref.rank) + ty_commit_offset(proxy, ref);
}

static inline uint8_t *ty_items_with(const ty_proxy *proxy, int region, ty_slot_ref ref)
{
    return ty_message_with(proxy, region, ref) + ty_items_offset(proxy->map, ref.slot);
}

static inline ty_slot_state *ty_slot_state_at(ty_slot_ref ref)
{
    if (ty_is_piped(ref))
        return &ty_pipe_state_at(ref)->slots[ref.slot];
    return &ty_lane_state_at(ref)->slots[ref.slot];
}

/* Who reads an incoming chunk: tokens are for all of this relay's readers, results for this
 * rank. */
static inline ty_ranks ty_readers_of(const ty_proxy *proxy, int kind)
{
    return kind == TY_KIND_DISPATCH ? proxy->readers : (ty_ranks){&proxy->setup.rank, 1};
}

/* Releases `value` into a word of the inbox of `reader`, and wakes that rank. */
static inline void ty_deliver(const ty_proxy *proxy, int32_t reader, int32_t writer, uint64_t *word,
                              uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE); /* with the acquire in the device's wait */
    if (proxy->setup.wake)
        proxy->setup.wake(proxy->setup.inboxes[reader], writer);
}

static inline uint8_t *ty_inbox_of(const ty_proxy *proxy, int32_t reader, int32_t lane)
{
    return ty_inbox_lane_at(proxy->map, proxy->setup.inboxes[reader], lane);
}

/* The time for ty_record_arrival_time. A GPU times its own waits, and needs none. */
static inline uint64_t ty_arrival_time(const ty_proxy *proxy)
{
    return proxy->setup.wake ? ty_clock_now() : 0;
}

/* Records in a reader's inbox when a header or a `done` arrived, for its wait statistics. Call it
 * before ty_deliver. */
static inline void ty_record_arrival_time(const ty_proxy *proxy, uint8_t *inbox, int32_t writer,
                                          int32_t what, uint64_t now)
{
    if (proxy->setup.wake)
        *ty_raised_at(proxy->map, inbox, what, writer) = now;
}

#endif

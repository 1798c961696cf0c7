/* The interface to a network: RDMA writes with immediate data, into registered memory. Neither the
 * writes nor their completion events need be in any order.
 *
 * One thread at a time uses a transport. Functions that return a status have called ty_fail if it
 * is not TY_OK. */
#ifndef TY_NET_TRANSPORT_TRANSPORT_H
#define TY_NET_TRANSPORT_TRANSPORT_H

#include "protocol/base.h"

#define TY_MAX_PIECES 4   /* in a write, on any transport */
#define TY_MAX_REGIONS 32 /* of a transport */
#define TY_MAX_STRIPES 4  /* NICs of a rank */
#define TY_FALLBACK_BYTES 192

typedef struct ty_address {
    uint8_t bytes[64];
} ty_address;

/* What a peer needs to write to a region: its remote key, and the address of its first byte. */
typedef struct ty_key {
    uint64_t key, base;
} ty_key;

enum {
    TY_REGION_SOURCE = 1 << 0, /* this rank writes from it */
    TY_REGION_TARGET = 1 << 1, /* peers write to it */
    TY_REGION_PROBE = 1 << 2,  /* `flush` reads it */
    TY_REGION_ON_GPU = 1 << 3,
};

typedef struct ty_region {
    uint8_t *at;
    uint64_t bytes;
    uint32_t uses; /* TY_REGION_* */
    /* Filled in by `register_region`. */
    ty_key key;
    void *local;
} ty_region;

/* One entry of a write's scatter-gather list. */
typedef struct ty_piece {
    const ty_region *from;
    const ty_key *to;
    uint64_t from_offset, to_offset, bytes; /* never empty */
} ty_piece;

/* Belongs to the transport from when it is accepted until its TY_EVENT_SENT or TY_EVENT_FAILED. */
typedef struct ty_write {
    void *context[8]; /* the provider's; it must come first */
    int32_t peer, count;
    uint64_t imm; /* for the target's event, which keeps only the low `imm_bits` */
    ty_piece pieces[TY_MAX_PIECES];
} ty_write;

typedef struct ty_event {
    enum {
        TY_EVENT_LANDED, /* an incoming write is complete; earlier ones may not be */
        TY_EVENT_SENT,   /* a write's source may be reused, or a flush is over */
        TY_EVENT_FAILED,
    } kind;
    uint64_t imm;    /* if landed. It comes from the network, and may be anything */
    ty_write *write; /* otherwise */
} ty_event;

typedef enum ty_posting { TY_POSTED, TY_POST_AGAIN, TY_POST_FAILED } ty_posting;

typedef struct ty_transport ty_transport;

struct ty_transport {
    ty_address address;
    char provider[32], nic[48];
    int32_t nics;       /* that this rank has: see stripes.h */
    int32_t imm_bits;   /* 32 or 64 */
    int32_t max_pieces; /* in a write */
    int32_t max_posted; /* writes and flushes that may be unfinished at once */
    uint64_t max_bytes; /* in a write */
    /* The most TY_EVENT_LANDED that may be waiting for `poll`, if that is fewer than were asked
     * for; or 0. The peers must keep to it. */
    int32_t max_incoming;
    int32_t buffer_bytes;             /* ranks that differ in this cannot connect */
    char fallback[TY_FALLBACK_BYTES]; /* as in ty_fabric_choice */
    bool reaches_gpu;                 /* TY_REGION_ON_GPU is worth trying */
    bool is_tcp; /* then a connected peer refuses writes only if its process has ended */
    /* A source that spans all host memory, so that offsets are addresses. Only TCP has one. */
    const ty_region *anywhere;

    /* The region must stay where it is until `close`. A failure leaves the transport usable. */
    ty_status (*register_region)(ty_transport *transport, ty_region *region);
    /* Call it once. `addresses` is [ranks], and ty_write.peer indexes it from then on. */
    ty_status (*add_peers)(ty_transport *transport, const ty_address *addresses, int32_t ranks);

    /* After TY_POST_AGAIN, poll and retry. For a dead peer that may go on for ever. */
    ty_posting (*post)(ty_transport *transport, ty_write *write);
    /* Reads a byte of this rank's own `probe` through the NIC. That makes completed incoming writes
     * visible in GPU memory (a GPUDirect flush). Of `write` only `context` is used. */
    ty_posting (*flush)(ty_transport *transport, const ty_region *probe, ty_write *write);
    /* Returns how many. Nothing moves, in either direction, unless this is called. */
    int32_t (*poll)(ty_transport *transport, ty_event *events, int32_t most);
    /* Returns when `poll` may have work, when `fd` can be read, or after `max_ns`. */
    void (*sleep)(ty_transport *transport, int fd, uint64_t max_ns);

    /* Waits for nobody. Unfinished writes get no event. */
    void (*close)(ty_transport *transport);
};

typedef struct ty_transport_request {
    const char *provider;  /* or NULL for the best */
    const char *interface; /* NICs or network interfaces, with commas; NULL for the nearest */
    bool loopback;         /* all ranks are on this host: by default, keep to TCP on 127.0.0.1 */
    int32_t rank, ranks;
    int32_t gpu;        /* the CUDA ordinal, or -1 */
    const char *bus;    /* the GPU's PCI address, or NULL */
    int32_t local_rank; /* spreads a host's ranks over equally near NICs */
    int32_t local_ranks;
    int32_t stripe;       /* which of this rank's NICs to open */
    int32_t max_incoming; /* the most TY_EVENT_LANDED that can be waiting for `poll` */
} ty_transport_request;

/* libfabric, which is loaded on first use. TY_UNAVAILABLE says what to install. */
ty_status ty_fabric_open(const ty_transport_request *request, ty_transport **transport);

typedef struct ty_fabric_choice {
    int32_t major, minor; /* libfabric's version: set even on failure, and 0 without the library */
    char provider[32], nic[48];
    int32_t nics, stripes; /* that the provider offers, and that this rank has */
    bool tcp, reaches_gpu;
    char fallback[TY_FALLBACK_BYTES]; /* why this is TCP although there is an RDMA NIC; or "" */
} ty_fabric_choice;

/* What ty_fabric_open would choose, found without opening a NIC or listening on anything. */
ty_status ty_fabric_probe(const ty_transport_request *request, ty_fabric_choice *choice);

#endif

/* A courier's state, and what its files ask of each other. */
#ifndef TY_NET_PROXY_STATE_H
#define TY_NET_PROXY_STATE_H

#include <pthread.h>
#include <stddef.h>

#include "net/proxy/control_message.h"
#include "net/proxy/proxy.h"
#include "os/clock.h"

typedef struct ty_parcel ty_parcel;

/* The traffic with one rank in one slot of one lane. The protocol's releases keep it to one batch
 * or chunk at a time, each way. */
typedef struct ty_cell {
    uint32_t written, landed;
    int32_t items; /* of the letter being written */
    int32_t kind;  /* of the chunk last sent */
    uint64_t owed; /* and its tag, until it is freed */
    ty_head head;  /* as it came */
    enum { TY_CELL_EMPTY, TY_CELL_COUNTING, TY_CELL_FLUSHING, TY_CELL_RIPE, TY_CELL_READ } state;
} ty_cell;

/* The chunks that are to come from one rank in one lane. */
typedef struct ty_stream {
    int kind;
    uint64_t round;
    int32_t top_k;
    ty_ring ring;
    int32_t next; /* the chunk */
} ty_stream;

typedef struct ty_track {
    uint64_t announced, done; /* the rounds of that rank's last header and last `done` */
    ty_stream stream;
    int32_t *promised, *seen; /* as a sheet's counts */
    ty_cell cells[TY_BATCH_SLOT + 1];
} ty_track;

/* How far the two pipes of a haul are. Its `next` are the first chunks not yet sent or delivered.
 */
typedef struct ty_conduit {
    ty_haul haul;
    uint64_t credited, runs_sent, receipts;     /* out: chunks freed, and runs */
    uint64_t reported, runs_read, acknowledged; /* in: likewise */
    ty_cell cells[TY_RUNS];
} ty_conduit;

/* A far rank that is this one's relay, that this one relays for, or that it has pipes with. */
typedef struct ty_far_rank {
    int32_t rank;
    bool serves, served; /* it is this rank's relay; this rank is its relay */
    int32_t link;        /* this rank's number there */
    ty_key folders, dock, landing, cargo, errands;
    ty_conduit *conduits; /* [TY_PIPES], or NULL */
    ty_track *tracks;     /* [lanes] */
    int32_t token;        /* the last one listed for it */

    ty_parcel *open;         /* still taking pieces */
    ty_parcel *first, *last; /* not yet posted */
    int32_t posted;
    bool listed; /* among the courier's `busy` */

    uint64_t written, landed; /* as ty_farewell counts them */
    uint32_t farewells;       /* bit n: that one has landed, and is waiting for its writes */
    uint32_t heard;           /* bit n: that one has ever landed */
    uint32_t receipts;        /* bit n: it has this rank's */
    bool greeted;
    bool parted, closed; /* its notice has come; it takes no more writes */
    bool lost;
    enum { TY_UNSAID, TY_SAYING, TY_SAID } last_word; /* this rank's, to it */
} ty_far_rank;

typedef struct ty_spot {
    ty_far_rank *rank;
    int32_t lane, slot;
} ty_spot;

typedef struct ty_spots {
    ty_spot *at;
    int32_t count;
} ty_spots;

enum {
    TY_DOCK,
    TY_LANDING,
    TY_TRAY,
    TY_FOLDERS_IN,
    TY_FOLDERS_OUT,
    TY_PROBE,
    TY_CARGO,
    TY_ERRANDS,
    TY_REGIONS
};

#define TY_GPU_TABLES 16
static_assert(TY_REGIONS + TY_GPU_TABLES <= TY_MOST_REGIONS, "a transport takes them all");

/* A storage in a GPU's memory that the NIC can read. */
typedef struct ty_table {
    uint32_t storage; /* its number */
    ty_region region;
} ty_table;

struct ty_courier {
    ty_courier_setup setup;
    const ty_window_map *map;
    ty_desk *desk;
    ty_ranks behind;
    ty_transport *transport;
    ty_region regions[TY_REGIONS];
    ty_table tables[TY_GPU_TABLES];
    int32_t num_tables;
    uint8_t *folders; /* those that come in, then those that go out */
    uint64_t secret, secret_mask;

    ty_far_rank *contacts;
    int32_t num_contacts;
    ty_far_rank *by_rank[TY_MAX_RANKS];   /* or NULL */
    ty_far_rank *relay_for[TY_MAX_RANKS]; /* of each far reader */
    ty_track *tracks;
    ty_conduit *conduits;
    int32_t *counters;

    uint64_t taken; /* the position of the next order */
    uint64_t rounds[TY_MAX_LANES];
    /* Each lane's last header. A false `done` could let the device overwrite the desk's too soon.
     */
    uint64_t announced[TY_MAX_LANES];
    uint32_t terms[TY_MAX_LANES][TY_TERMS];
    uint64_t rows[TY_KINDS];
    uint64_t failed; /* when it said so, or 0 */
    int farewell;    /* the one whose receipts it is waiting for */

    ty_far_rank *busy[TY_MAX_RANKS]; /* those with parcels to post */
    int32_t num_busy, posted;
    ty_parcel *oldest, *newest; /* of those that read the tray, or rows on loan */
    int32_t borrowing;          /* how many do the latter */
    ty_parcel *spare;
    struct ty_crate *crates;

    ty_spots flushing; /* complete, but not yet known to be in the GPU's memory */
    int32_t in_flush;  /* how many of those the flush under way covers */
    ty_write flush;
    ty_spots watched; /* delivered, and to be freed */

    pthread_t thread;
    pthread_mutex_t reins; /* held by whoever takes the turns */
    pthread_cond_t handed_back;
    uint32_t wanted;  /* the rank has the reins, or is waiting for them */
    uint64_t resumes; /* until then the thread leaves them lying */
    bool started;
    int bell;
    uint32_t stops;  /* set by the host */
    int32_t awaited; /* for the host: a rank whose hello is missing, or -1 */
};

static inline uint64_t ty_folder_of(const ty_courier *courier, int32_t rank)
{
    return (uint64_t)rank * ty_sheet_at(courier->map, courier->setup.lanes);
}

/* `region` is one of the two with folders. */
static inline uint8_t *ty_folder_with(const ty_courier *courier, int region,
                                      const ty_far_rank *rank)
{
    return courier->regions[region].at + ty_folder_of(courier, rank->rank);
}

static inline bool ty_is_piped(ty_spot spot)
{
    return spot.lane >= TY_FIRST_PIPE_LANE;
}

static inline ty_conduit *ty_conduit_at(ty_spot spot)
{
    return &spot.rank->conduits[spot.lane - TY_FIRST_PIPE_LANE];
}

/* The offset in a folder. */
static inline uint64_t ty_head_at(const ty_courier *courier, ty_spot spot)
{
    uint64_t first = ty_is_piped(spot)
                         ? offsetof(ty_folder, runs) + (uint64_t)(spot.lane - TY_FIRST_PIPE_LANE) *
                                                           TY_RUNS * sizeof(ty_head)
                         : ty_sheet_at(courier->map, spot.lane) + offsetof(ty_sheet, heads);
    return first + (uint64_t)spot.slot * sizeof(ty_head);
}

static inline ty_cell *ty_cell_at(ty_spot spot)
{
    if (ty_is_piped(spot))
        return &ty_conduit_at(spot)->cells[spot.slot];
    return &spot.rank->tracks[spot.lane].cells[spot.slot];
}

/* Who reads a chunk that lands here: tokens are for all behind this relay, results for it alone. */
static inline ty_ranks ty_readers_of(const ty_courier *courier, int kind)
{
    return kind == TY_KIND_DISPATCH ? courier->behind : (ty_ranks){&courier->setup.rank, 1};
}

/* ---- thread.c ---- */

void ty_courier_stop(ty_courier *courier);

/* ---- parcels.c: writes on their way out ---- */

bool ty_parcels_stock(ty_courier *courier);
void ty_parcels_free(ty_courier *courier);

/* Adds bytes to what goes to `to.rank`. They share a write with earlier ones where they can. */
void ty_send_piece(ty_courier *courier, ty_spot to, int what, ty_piece piece);
/* The same for bytes of that rank's folder. */
void ty_send_from_folder(ty_courier *courier, ty_spot to, int what, uint64_t offset,
                         uint64_t bytes);
/* A write that says no more than its stamp. */
void ty_send_signal(ty_courier *courier, ty_spot to, int what);
/* What follows takes a new write. */
void ty_seal(ty_far_rank *to);

/* Posts all it can. Returns whether there was anything. */
bool ty_parcels_post(ty_courier *courier);
void ty_parcel_finished(ty_courier *courier, ty_write *write, bool failed);
/* Tells the device how much of its queue is free again. */
void ty_parcels_report(ty_courier *courier);
/* Tells it that all is. The transport must never be polled again. */
void ty_parcels_forsake(ty_courier *courier);

/* ---- departure.c: from orders to letters ---- */

bool ty_take_orders(ty_courier *courier);
bool ty_has_orders(const ty_courier *courier);

/* ---- arrival.c: from stamps to signals ---- */

/* False if it was a stranger's, or a lost rank's. */
bool ty_stamp_landed(ty_courier *courier, uint64_t bits);
/* Starts a flush if one is due, frees the chunks that have been read, and tends the pipes. */
bool ty_tend_arrivals(ty_courier *courier);
void ty_flush_finished(ty_courier *courier, bool failed);
/* Ends all traffic with a rank. Whoever waits for it learns of that at once, with this TY_FAULT_*.
 */
void ty_lose(ty_courier *courier, ty_far_rank *rank, int32_t code);

/* ---- hauling.c and answering.c: pipes ---- */

/* Sends the chunks that are ready, and word of those that have come or been read. */
bool ty_tend_pipes(ty_courier *courier);
bool ty_answer_asks(ty_courier *courier, ty_far_rank *rank);
/* Whether all that the device has sent is with its readers, as far as those are left. */
bool ty_pipes_are_delivered(ty_courier *courier);

/* A run is opened, unless too many are without a receipt; then it takes the pipe's next chunks,
 * each with its first `bytes`; then it is closed, unless it is empty. */
bool ty_open_run(ty_far_rank *rank, int kind, ty_spot *to);
void ty_ship_chunk(ty_courier *courier, ty_spot to, uint64_t bytes);
void ty_close_run(ty_courier *courier, ty_spot to, ty_head head);

/* Each is false if what has come makes no sense. */
bool ty_read_runs(const ty_courier *courier, ty_spot from);
bool ty_take_freed(const ty_courier *courier, ty_spot from);
bool ty_take_receipts(ty_spot from);

/* ---- reading.c: from letters to the inbox ---- */

/* The chunks of the tokens of a sound header's sender, which are also those of their results. */
ty_stream ty_stream_after(const ty_window_map *map, const ty_header *header, uint64_t round);

/* False if the letter makes no sense. */
bool ty_read_header(ty_courier *courier, ty_spot from);
bool ty_read_chunk(ty_courier *courier, ty_spot from, const ty_chunk *chunk);

/* Releases `value` into a word of the inbox of `reader`, and wakes that rank. */
// NOLINTBEGIN(readability-non-const-parameter): the store is a builtin
static inline void ty_deliver(const ty_courier *courier, int32_t reader, int32_t writer,
                              uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE); /* with the acquire in the device's wait */
    if (courier->setup.wake)
        courier->setup.wake(courier->setup.inboxes[reader], writer);
}

// NOLINTEND(readability-non-const-parameter)

static inline uint8_t *ty_inbox_of(const ty_courier *courier, int32_t reader, int32_t lane)
{
    return ty_inbox_lane_at(courier->map, courier->setup.inboxes[reader], lane);
}

/* Before a header or a `done` is delivered. */
static inline void ty_note_raised(const ty_courier *courier, int32_t reader, ty_spot from,
                                  int32_t what)
{
    *ty_raised_at(courier->map, ty_inbox_of(courier, reader, from.lane), what, from.rank->rank) =
        ty_clock_now();
}

#endif

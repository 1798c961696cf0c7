/* Writes on their way out. Each rank has a queue of its own, so a dead one holds up no other. */
#include <stddef.h>
#include <stdlib.h>

#include "net/proxy/state.h"

#define CRATE_PARCELS 128
#define MOST_WRITE_BYTES (1U << 20) /* no network gains from more, and the tray drains sooner */

struct ty_parcel {
    ty_write write;
    uint64_t bytes;
    bool is_last_word;
    ty_parcel *next; /* in its rank's queue, or among the spare ones */
    /* If it reads the tray or a loan: its first order's position, and its place among such parcels.
     */
    bool holds_queue, borrows;
    uint64_t floor;
    ty_parcel *older, *newer;
};

typedef struct ty_crate {
    struct ty_crate *next;
    ty_parcel parcels[CRATE_PARCELS];
} ty_crate;

bool ty_parcels_stock(ty_courier *courier)
{
    ty_crate *crate = malloc(sizeof *crate);
    if (!crate)
        return false;
    crate->next = courier->crates;
    courier->crates = crate;
    for (int i = 0; i < CRATE_PARCELS; i++) {
        crate->parcels[i].next = courier->spare;
        courier->spare = &crate->parcels[i];
    }
    return true;
}

void ty_parcels_free(ty_courier *courier)
{
    for (ty_crate *crate; (crate = courier->crates); free(crate))
        courier->crates = crate->next;
}

static void hold_queue(ty_courier *courier, ty_parcel *parcel, bool borrows)
{
    parcel->holds_queue = true;
    parcel->borrows = borrows;
    courier->borrowing += borrows;
    parcel->floor = courier->taken;
    parcel->older = courier->newest;
    *(courier->newest ? &courier->newest->newer : &courier->oldest) = parcel;
    courier->newest = parcel;
}

static void recycle(ty_courier *courier, ty_parcel *parcel)
{
    if (parcel->holds_queue) {
        courier->borrowing -= parcel->borrows;
        *(parcel->older ? &parcel->older->newer : &courier->oldest) = parcel->newer;
        *(parcel->newer ? &parcel->newer->older : &courier->newest) = parcel->older;
    }
    parcel->next = courier->spare;
    courier->spare = parcel;
}

static ty_parcel *open_parcel(ty_courier *courier, ty_spot to, int what, uint64_t stamp)
{
    ty_far_rank *rank = to.rank;
    if (!courier->spare && !ty_parcels_stock(courier))
        return NULL;
    ty_parcel *parcel = courier->spare;
    courier->spare = parcel->next;
    *parcel = (ty_parcel){.write = {.peer = rank->rank, .stamp = stamp},
                          .is_last_word = ty_is_last_word(ty_stamp_unpack(stamp))};
    if (parcel->is_last_word)
        rank->last_word = TY_SAYING;
    *(rank->first ? &rank->last->next : &rank->first) = parcel;
    rank->last = rank->open = parcel;
    if (!rank->listed)
        courier->busy[courier->num_busy++] = rank;
    rank->listed = true;
    rank->written += what <= TY_STAMP_DONE;
    if (what <= TY_STAMP_HEAD)
        ty_cell_at(to)->written++;
    return parcel;
}

/* Gives the parcel as much of the piece as it can take, and returns how many bytes that was. */
static uint64_t pack(const ty_transport *transport, ty_parcel *parcel, const ty_piece *piece)
{
    uint64_t most = TY_MIN(transport->most_bytes, MOST_WRITE_BYTES);
    uint64_t bytes = TY_MIN(piece->bytes, most - parcel->bytes);
    ty_write *write = &parcel->write;
    ty_piece *last = &write->pieces[TY_MAX(write->count - 1, 0)];
    bool adjoins = last->from == piece->from && last->to == piece->to &&
                   last->from_offset + last->bytes == piece->from_offset &&
                   last->to_offset + last->bytes == piece->to_offset;
    if (bytes == 0 || (!adjoins && write->count == transport->most_pieces))
        return 0;
    if (!adjoins) {
        last = &write->pieces[write->count++];
        *last = *piece;
        last->bytes = 0;
    }
    last->bytes += bytes;
    parcel->bytes += bytes;
    return bytes;
}

void ty_send_piece(ty_courier *courier, ty_spot to, int what, ty_piece piece)
{
    ty_far_rank *rank = to.rank;
    uint64_t stamp =
        courier->secret | ty_stamp_pack((ty_stamp){courier->setup.rank, to.lane, to.slot, what});
    /* Not every provider can mix the host's memory with a GPU's in one write. */
    if (rank->open &&
        (rank->open->write.stamp != stamp || rank->open->write.pieces->from != piece.from))
        ty_seal(rank);
    while (piece.bytes && !rank->lost) {
        ty_parcel *parcel = rank->open ? rank->open : open_parcel(courier, to, what, stamp);
        if (!parcel) {
            ty_lose(courier, rank, TY_FAULT_UNREACHABLE);
            return;
        }
        bool borrows = piece.from == courier->transport->anywhere;
        if ((borrows || piece.from == &courier->regions[TY_TRAY]) && !parcel->holds_queue)
            hold_queue(courier, parcel, borrows);
        uint64_t packed = pack(courier->transport, parcel, &piece);
        piece.from_offset += packed;
        piece.to_offset += packed;
        piece.bytes -= packed;
        if (piece.bytes)
            ty_seal(rank);
    }
}

void ty_send_from_folder(ty_courier *courier, ty_spot to, int what, uint64_t offset, uint64_t bytes)
{
    ty_send_piece(courier, to, what,
                  (ty_piece){.from = &courier->regions[TY_FOLDERS_OUT],
                             .to = &to.rank->folders,
                             .from_offset = ty_folder_of(courier, to.rank->rank) + offset,
                             .to_offset = ty_folder_of(courier, courier->setup.rank) + offset,
                             .bytes = bytes});
}

void ty_send_signal(ty_courier *courier, ty_spot to, int what)
{
    ty_send_from_folder(courier, to, what, offsetof(ty_folder, blank), sizeof(uint64_t));
    ty_seal(to.rank);
}

void ty_seal(ty_far_rank *to)
{
    to->open = NULL;
}

/* A rank takes no more of the transport's room than it leaves, so that even several dead ones leave
 * some for the others. */
static bool post_one(ty_courier *courier, ty_far_rank *rank)
{
    ty_transport *transport = courier->transport;
    ty_parcel *parcel = rank->first;
    bool wanted = !rank->lost && (!rank->closed || parcel->is_last_word);
    ty_posting posting = TY_POSTED;
    if (wanted) {
        if (rank->posted >= transport->most_posted - 1 - courier->posted) /* 1 is the flush's */
            return false;
        posting = transport->post(transport, &parcel->write);
    }
    if (posting == TY_POST_AGAIN)
        return false;
    rank->first = parcel->next;
    if (rank->open == parcel)
        ty_seal(rank);
    rank->posted++;
    courier->posted++;
    if (!wanted || posting == TY_POST_FAILED)
        ty_parcel_finished(courier, &parcel->write, wanted);
    return true;
}

/* One write for each rank in turn, so that a long queue does not keep the other links idle. */
bool ty_parcels_post(ty_courier *courier)
{
    bool any = false;
    for (bool moved = true; moved; any |= moved) {
        int32_t kept = 0;
        moved = false;
        for (int32_t i = 0; i < courier->num_busy; i++) {
            ty_far_rank *rank = courier->busy[i];
            moved |= post_one(courier, rank);
            rank->listed = rank->first != NULL;
            if (rank->listed)
                courier->busy[kept++] = rank;
        }
        courier->num_busy = kept;
    }
    return any;
}

void ty_parcel_finished(ty_courier *courier, ty_write *write, bool failed)
{
    ty_far_rank *rank = courier->by_rank[write->peer];
    rank->posted--;
    courier->posted--;
    ty_parcel *parcel = (ty_parcel *)write;
    if (parcel->is_last_word)
        rank->last_word = TY_SAID;
    recycle(courier, parcel);
    if (failed)
        ty_lose(courier, rank, TY_FAULT_UNREACHABLE);
}

void ty_parcels_report(ty_courier *courier)
{
    const ty_parcel *oldest = courier->oldest;
    int32_t rank = courier->setup.rank;
    uint32_t blocker = (uint32_t)(oldest ? oldest->write.peer : rank);
    uint64_t drained = oldest ? oldest->floor : courier->taken;
    if (blocker != courier->desk->blocker)
        __atomic_store_n(&courier->desk->blocker, blocker, __ATOMIC_RELAXED);
    if (drained != courier->desk->drained)
        ty_deliver(courier, rank, TY_WAKE_FOR_TRAY, &courier->desk->drained, drained);
}

void ty_parcels_forsake(ty_courier *courier)
{
    courier->oldest = courier->newest = NULL;
    ty_parcels_report(courier);
}

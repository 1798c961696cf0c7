/* Counts the writes that land, and raises a signal once all that it covers are there. A stamp comes
 * from the network, so a rank whose stamps make no sense is cut off. */
#include <string.h>

#include "net/proxy/state.h"

/* For the ranks behind this one, if it is their relay for that rank; else that relay will. But a
 * relay may have left, and a rank that waits on a pipe does not need it otherwise. */
static void pass_notice(const ty_courier *courier, const ty_far_rank *from, uint64_t notice)
{
    ty_ranks readers =
        from->served ? courier->behind : (ty_ranks){&courier->setup.rank, from->conduits != NULL};
    for (int32_t i = 0; i < readers.count; i++) {
        int32_t reader = readers.at[i];
        ty_notices *notices = ty_notices_at(courier->setup.inboxes[reader], from->rank);
        ty_deliver(courier, reader, TY_WAKE_FOR_ANY, ty_notice_word(notices, notice), notice);
    }
}

void ty_lose(ty_courier *courier, ty_far_rank *rank, int32_t code)
{
    if (!rank->lost && !rank->parted)
        pass_notice(courier, rank, ty_notice_of(code, rank->rank));
    rank->lost = true;
}

/* ---- Letters -------------------------------------------------------------------------------- */

/* A header first, then chunks in their order. */
static bool read_ripe(ty_courier *courier, ty_far_rank *rank, int32_t lane)
{
    ty_track *track = &rank->tracks[lane];
    ty_stream *stream = &track->stream;
    if (track->cells[TY_BATCH_SLOT].state == TY_CELL_RIPE) {
        track->cells[TY_BATCH_SLOT].state = TY_CELL_EMPTY;
        if (!ty_read_header(courier, (ty_spot){rank, lane, TY_BATCH_SLOT}))
            return false;
    }
    for (; stream->next < stream->ring.chunks; stream->next++) {
        ty_chunk chunk = ty_chunk_of(&stream->ring, stream->round, stream->next);
        ty_spot spot = {rank, lane, chunk.slot};
        /* Another tag is that of a later stream, whose header it has overtaken. */
        if (ty_cell_at(spot)->state != TY_CELL_RIPE || ty_cell_at(spot)->head.tag != chunk.tag)
            break;
        if (!ty_read_chunk(courier, spot, &chunk))
            return false;
        ty_cell_at(spot)->state = chunk.followed ? TY_CELL_READ : TY_CELL_EMPTY;
        if (chunk.followed)
            courier->watched.at[courier->watched.count++] = spot;
    }
    return true;
}

static void ripen(ty_courier *courier, ty_spot spot)
{
    ty_cell_at(spot)->state = TY_CELL_RIPE;
    if (!spot.rank->lost && !(ty_is_piped(spot) ? ty_read_runs(courier, spot)
                                                : read_ripe(courier, spot.rank, spot.lane)))
        ty_lose(courier, spot.rank, TY_FAULT_GARBLED);
}

static bool is_complete(const ty_cell *cell)
{
#ifdef TY_TRUSTS_WRITE_ORDER /* a wrong build, to show that the tests would catch one */
    return cell->state == TY_CELL_COUNTING;
#else
    return cell->state == TY_CELL_COUNTING && cell->landed == cell->head.writes;
#endif
}

static bool count_write(ty_courier *courier, ty_spot spot, bool is_head)
{
    ty_cell *cell = ty_cell_at(spot);
    if (is_head) {
        if (cell->state != TY_CELL_EMPTY)
            return false;
        memcpy(&cell->head,
               ty_folder_with(courier, TY_FOLDERS_IN, spot.rank) + ty_head_at(courier, spot),
               sizeof cell->head);
        cell->state = TY_CELL_COUNTING;
    }
    cell->landed++;
    if (!is_complete(cell))
        return cell->state != TY_CELL_COUNTING || cell->landed < cell->head.writes;

    cell->landed = 0;
    if (courier->setup.dock_on_gpu && cell->head.writes > 1) {
        cell->state = TY_CELL_FLUSHING;
        courier->flushing.at[courier->flushing.count++] = spot;
    } else {
        ripen(courier, spot);
    }
    return true;
}

/* ---- Releases ------------------------------------------------------------------------------- */

/* One stamp stands for all the readers behind a relay, or reaches all the writers behind one. */
static bool pass_freed(const ty_courier *courier, ty_spot spot)
{
    ty_cell *cell = ty_cell_at(spot);
    bool dispatched = cell->kind == TY_KIND_DISPATCH;
    ty_ranks writers = ty_readers_of(courier, dispatched ? TY_KIND_COMBINE : TY_KIND_DISPATCH);
    ty_ranks readers = dispatched ? ty_behind(courier->setup.islands, spot.rank->rank)
                                  : (ty_ranks){&spot.rank->rank, 1};
    if (!cell->owed)
        return false;
    for (int32_t w = 0; w < writers.count; w++) {
        uint8_t *lane = ty_inbox_of(courier, writers.at[w], spot.lane);
        for (int32_t r = 0; r < readers.count; r++)
            ty_deliver(courier, writers.at[w], readers.at[r],
                       ty_freed_at(courier->map, lane, readers.at[r], spot.slot), cell->owed);
    }
    cell->owed = 0;
    return true;
}

/* No rank can finish a round without this one's header. */
static bool pass_done(const ty_courier *courier, ty_far_rank *from, int32_t lane)
{
    uint64_t round = ++from->tracks[lane].done;
    if (!from->served || !ty_reached(courier->announced[lane], round))
        return false;
    for (int32_t i = 0; i < courier->behind.count; i++) {
        int32_t reader = courier->behind.at[i];
        ty_note_raised(courier, reader, (ty_spot){from, lane, 0}, TY_WAIT_DONE);
        ty_deliver(courier, reader, from->rank,
                   ty_done_at(courier->map, ty_inbox_of(courier, reader, lane), from->rank), round);
    }
    return true;
}

static bool is_freed(const ty_courier *courier, ty_spot spot)
{
    const uint64_t *words =
        ty_far_freed_at(courier->map, courier->desk, spot.lane, spot.rank->rank, spot.slot);
    int32_t readers = ty_readers_of(courier, spot.rank->tracks[spot.lane].stream.kind).count;
    for (int32_t i = 0; i < readers; i++) /* with each reader's release, after its last read */
        if (__atomic_load_n(&words[i], __ATOMIC_ACQUIRE) != ty_cell_at(spot)->head.tag)
            return false;
    return true;
}

static bool free_chunks(ty_courier *courier)
{
    ty_spots *watched = &courier->watched;
    int32_t before = watched->count;
    for (int32_t i = before - 1; i >= 0; i--) {
        ty_spot spot = watched->at[i];
        if (!is_freed(courier, spot))
            continue;
        ty_cell_at(spot)->state = TY_CELL_EMPTY;
        ty_send_signal(courier, spot, TY_STAMP_FREED);
        watched->at[i] = watched->at[--watched->count];
    }
    return watched->count < before;
}

/* ---- Farewells ------------------------------------------------------------------------------ */

static bool is_notice(const ty_courier *courier, int which, uint64_t notice)
{
    uint64_t code = notice >> 32;
    bool fails = code >= TY_FAULT_TIMEOUT && code < TY_FAULT_CLOSED;
    return (uint32_t)notice < (uint32_t)courier->map->ranks &&
           (which == TY_FAREWELL_FAILED ? fails : code == TY_FAULT_CLOSED);
}

/* Each takes a receipt, and so memory, which a rank that repeated them could exhaust. */
static bool note_farewell(ty_far_rank *rank, int32_t which)
{
    if (rank->heard >> which & 1)
        return false;
    rank->heard |= 1U << which;
    rank->farewells |= 1U << which;
    return true;
}

/* A notice follows every signal that was sent before it. */
static void read_farewells(ty_courier *courier, ty_far_rank *rank)
{
    for (int which = 0; rank->farewells && !courier->flushing.count && which < TY_FAREWELLS;
         which++) {
        if (!(rank->farewells >> which & 1))
            continue;
        ty_farewell farewell;
        memcpy(&farewell,
               ty_folder_with(courier, TY_FOLDERS_IN, rank) + (size_t)which * sizeof farewell,
               sizeof farewell);
        if (!is_notice(courier, which, farewell.notice)) {
            ty_lose(courier, rank, TY_FAULT_GARBLED);
            return;
        }
        if (rank->landed < farewell.writes)
            continue;
        rank->farewells &= ~(1U << which);
        if (which != TY_FAREWELL_CLOSING) {
            pass_notice(courier, rank, farewell.notice);
            rank->parted = true;
        }
        rank->closed |= which == TY_FAREWELL_CLOSED;
        if (rank->last_word == TY_UNSAID)
            ty_send_signal(courier, (ty_spot){rank, 0, which}, TY_STAMP_RECEIPT);
    }
}

/* ---- Events --------------------------------------------------------------------------------- */

static bool take_pipe_stamp(ty_courier *courier, ty_spot spot, int32_t what)
{
    if (spot.lane >= TY_FIRST_PIPE_LANE + TY_PIPES || !spot.rank->conduits ||
        !ty_conduit_at(spot)->haul.in.slots)
        return false;
    spot.rank->landed++;
    if (what == TY_STAMP_FREED)
        return ty_take_freed(courier, spot);
    if (what == TY_STAMP_DONE)
        return ty_take_receipts(spot);
    return spot.slot < TY_RUNS && count_write(courier, spot, what == TY_STAMP_HEAD);
}

static bool take_stamp(ty_courier *courier, ty_spot spot, int32_t what)
{
    ty_far_rank *rank = spot.rank;
    if (ty_is_piped(spot))
        return take_pipe_stamp(courier, spot, what);
    if (spot.lane >= courier->setup.lanes ||
        spot.slot > (what >= TY_STAMP_FAREWELL ? TY_FAREWELLS - 1 : TY_BATCH_SLOT))
        return false;
    rank->landed += what <= TY_STAMP_DONE;
    switch (what) {
    case TY_STAMP_CARGO:
    case TY_STAMP_HEAD: return count_write(courier, spot, what == TY_STAMP_HEAD);
    case TY_STAMP_FREED: return pass_freed(courier, spot);
    case TY_STAMP_DONE: return pass_done(courier, rank, spot.lane);
    case TY_STAMP_HELLO: rank->greeted = true; return true;
    case TY_STAMP_FAREWELL: return note_farewell(rank, spot.slot);
    case TY_STAMP_RECEIPT: rank->receipts |= 1U << spot.slot; return true;
    default: return false;
    }
}

/* A stamp without the secret is a stranger's, and must not harm the rank that it names. */
bool ty_stamp_landed(ty_courier *courier, uint64_t bits)
{
    ty_stamp stamp = ty_stamp_unpack(bits);
    ty_far_rank *rank = courier->by_rank[stamp.rank];
    if ((bits & courier->secret_mask) != courier->secret || !rank || rank->lost)
        return false;
    if (take_stamp(courier, (ty_spot){rank, stamp.lane, stamp.slot}, stamp.what))
        read_farewells(courier, rank);
    else
        ty_lose(courier, rank, TY_FAULT_GARBLED);
    return true;
}

void ty_flush_finished(ty_courier *courier, bool failed)
{
    ty_spots *flushing = &courier->flushing;
    for (int32_t i = 0; i < courier->in_flush; i++) {
        if (failed)
            ty_lose(courier, flushing->at[i].rank, TY_FAULT_UNREACHABLE);
        ripen(courier, flushing->at[i]);
    }
    flushing->count -= courier->in_flush;
    memmove(flushing->at, flushing->at + courier->in_flush,
            (size_t)flushing->count * sizeof *flushing->at);
    courier->in_flush = 0;
    for (int32_t i = 0; i < courier->num_contacts; i++)
        read_farewells(courier, &courier->contacts[i]);
}

/* A NIC may report a write to a GPU's memory before the bytes have crossed PCIe. */
static bool start_flush(ty_courier *courier)
{
    ty_transport *transport = courier->transport;
    if (courier->in_flush || !courier->flushing.count)
        return false;
    ty_posting posting = transport->flush(transport, &courier->regions[TY_PROBE], &courier->flush);
    if (posting == TY_POST_AGAIN)
        return false;
    courier->in_flush = courier->flushing.count;
    if (posting == TY_POST_FAILED)
        ty_flush_finished(courier, true);
    return true;
}

bool ty_tend_arrivals(ty_courier *courier)
{
    bool flushes = start_flush(courier);
    bool hauls = ty_tend_pipes(courier);
    return free_chunks(courier) || flushes || hauls;
}

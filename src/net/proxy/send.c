/* Carries out the device's orders. These, and all that they refer to, are trusted. */
#include <stddef.h>
#include <string.h>

#include "net/proxy/state.h"
#include "net/proxy/zero_copy.h"

#define ORDERS_PER_TURN 256

static uint8_t *sheet_for(const ty_courier *courier, ty_spot to)
{
    return ty_folder_with(courier, TY_FOLDERS_OUT, to.rank) + ty_sheet_at(courier->map, to.lane);
}

/* These two are the previous round's until this one's header has been sent. */
static int kind_of(const ty_courier *courier, int32_t lane)
{
    return (int)courier->terms[lane][TY_TERM_KIND];
}

static int32_t top_k_of(const ty_courier *courier, int32_t lane)
{
    return (int32_t)courier->terms[lane][TY_TERM_TOP_K];
}

/* Where rows lie: row n starts at `first + n * stride`. */
typedef struct source {
    const ty_region *region;
    uint64_t first, stride, row_bytes, pitch;
} source;

/* Of the order being taken. */
static source loan_of(const ty_courier *courier)
{
    ty_loan loan;
    memcpy(&loan, courier->setup.dock + ty_dock_tray(&courier->map->far, courier->taken),
           sizeof loan);
    return (source){courier->transport->anywhere, (uintptr_t)loan.rows, loan.row_bytes,
                    loan.row_bytes, loan.pitch};
}

/* With the token as the row's number, so `first` may lie before the dock. */
static source outbox_of(const ty_courier *courier, int32_t lane, const ty_chunk *chunk)
{
    uint64_t pitch = courier->terms[lane][TY_TERM_PITCH];
    uint64_t first =
        ty_dock_row(&courier->map->far, lane, pitch, 0) - (uint64_t)chunk->shift * pitch;
    return (source){&courier->regions[TY_DOCK], first, pitch, pitch, pitch};
}

static source tray_of(const ty_courier *courier, const ty_order *order)
{
    const ty_far_map *far = &courier->map->far;
    uint64_t pitch = (uint64_t)order->lines * TY_LINE;
    return (source){&courier->regions[TY_TRAY], ty_dock_tray(far, courier->taken) - far->tray,
                    pitch, pitch, pitch};
}

/* The chunk that an order names. Results are cut up as their home's tokens are. */
static ty_chunk chunk_in(const ty_courier *courier, const ty_order *order)
{
    ty_header home = {.tokens = order->tokens};
    memcpy(home.terms, courier->terms[order->lane], sizeof home.terms);
    ty_stream stream = ty_stream_after(courier->map, &home, courier->rounds[order->lane]);
    return ty_chunk_of(&stream.ring, stream.round, order->index);
}

static void send_row(ty_courier *courier, ty_spot to, int kind, const source *rows, int32_t row,
                     uint64_t to_offset)
{
    bool lands = to_offset >= courier->map->far.landing;
    ty_send_piece(courier, to, TY_STAMP_CARGO,
                  (ty_piece){.from = rows->region,
                             .to = lands ? &to.rank->landing : &to.rank->dock,
                             .from_offset = rows->first + (uint64_t)row * rows->stride,
                             .to_offset = to_offset - (lands ? courier->map->far.landing : 0),
                             .bytes = rows->row_bytes});
    __atomic_store_n(&courier->rows[kind], courier->rows[kind] + 1, __ATOMIC_RELAXED);
}

/* Ends a batch or a chunk, whose items start at `items` in the sheet. */
static void send_letter(ty_courier *courier, ty_spot to, uint64_t items, uint64_t tag)
{
    ty_cell *cell = ty_cell_at(to);
    uint64_t sheet = ty_sheet_at(courier->map, to.lane);
    uint64_t head = offsetof(ty_sheet, heads) + (uint64_t)to.slot * sizeof(ty_head);
    uint64_t body = to.slot == TY_BATCH_SLOT ? offsetof(ty_sheet, header) : items;
    uint64_t end = items + (uint64_t)cell->items *
                               ty_item_bytes(kind_of(courier, to.lane), top_k_of(courier, to.lane));

    bool one_write = to.slot == TY_BATCH_SLOT && end - head <= TY_SMALL_WRITE_BYTES;
    if (!one_write)
        ty_send_from_folder(courier, to, TY_STAMP_CARGO, sheet + body, end - body);
    ty_head written = {tag, cell->written + 1, cell->items};
    memcpy(sheet_for(courier, to) + head, &written, sizeof written);
    ty_send_from_folder(courier, to, TY_STAMP_HEAD, sheet + head,
                        one_write ? end - head : sizeof written);
    ty_seal(to.rank);
    cell->written = 0;
    cell->items = 0;
}

static void send_chunk_letter(ty_courier *courier, ty_spot to, const ty_chunk *chunk)
{
    ty_cell *cell = ty_cell_at(to);
    cell->kind = kind_of(courier, to.lane);
    cell->owed = chunk->followed ? chunk->tag : 0;
    send_letter(courier, to, ty_chunk_items(courier->map, chunk->first - chunk->shift), chunk->tag);
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

/* The token's item in the letter to a relay. The first call for it also sends its row. */
static uint8_t *item_for(ty_courier *courier, ty_spot to, const ty_chunk *chunk, const source *rows,
                         int32_t token)
{
    const ty_far_map *far = &courier->map->far;
    uint64_t bytes = ty_item_bytes(TY_KIND_DISPATCH, top_k_of(courier, to.lane));
    int32_t first = chunk->first - chunk->shift, *items = &ty_cell_at(to)->items;
    bool fresh = *items == 0 || to.rank->token != token;
    *items += fresh;
    uint8_t *item = sheet_for(courier, to) + ty_chunk_items(courier->map, first) +
                    (uint64_t)(*items - 1) * bytes;
    if (fresh) {
        to.rank->token = token;
        memset(item, -1, bytes);
        memcpy(item, &token, sizeof token);
        send_row(courier, to, TY_KIND_DISPATCH, rows, token,
                 ty_dock_landing(far, to.lane, to.rank->link, rows->pitch, first + *items - 1));
    }
    return item;
}

/* The NIC gathers the rows, so none is copied for each of its relays. */
static void send_tokens(ty_courier *courier, int32_t lane, const ty_chunk *chunk, source rows)
{
    const ty_islands *islands = courier->setup.islands;
    int32_t top_k = top_k_of(courier, lane);
    const ty_stub *stub = ty_stubs_at(&courier->map->far, courier->desk, lane) +
                          (int64_t)(chunk->first - chunk->shift) * top_k;
    for (int32_t token = chunk->first; token < chunk->end; token++) {
        for (int32_t slot = 0; slot < top_k; slot++, stub++) {
            int32_t reader = stub->seat.rank;
            ty_far_rank *relay = reader < 0 ? NULL : courier->relay_for[reader];
            if (!relay)
                continue;
            int32_t number = islands->route == TY_ROUTE_RELAYED ? islands->position[reader] : 0;
            ty_wish wish = {(int16_t)number, stub->seat.local, stub->side};
            uint8_t *item =
                item_for(courier, (ty_spot){relay, lane, chunk->slot}, chunk, &rows, token);
            memcpy(item + sizeof token + (size_t)slot * sizeof wish, &wish, sizeof wish);
        }
    }
}

static void write_counts(const ty_courier *courier, ty_spot to)
{
    const ty_window_map *map = courier->map;
    const int32_t *sent = ty_far_sent_at(&map->far, courier->desk, to.lane);
    int32_t *counts = (int32_t *)(sheet_for(courier, to) + sizeof(ty_sheet));
    ty_ranks readers = ty_behind(courier->setup.islands, to.rank->rank);
    for (int32_t i = 0; i < readers.count; i++, counts += map->local_experts + 1) {
        memcpy(counts, sent + ty_expert_bin(map, (ty_seat){(int16_t)readers.at[i], 0}),
               (size_t)map->local_experts * sizeof *counts);
        counts[map->local_experts] = sent[ty_rank_bin(map, readers.at[i])];
    }
}

static void send_published(ty_courier *courier, const ty_order *order)
{
    ty_chunk chunk = chunk_in(courier, order);
    send_tokens(courier, order->lane, &chunk,
                order->has & TY_HAS_LOAN ? loan_of(courier)
                                         : outbox_of(courier, order->lane, &chunk));
    for (ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts; to++)
        if (to->serves)
            send_chunk_letter(courier, (ty_spot){to, order->lane, chunk.slot}, &chunk);
}

/* ---- Combine -------------------------------------------------------------------------------- */

static void send_result(ty_courier *courier, const ty_order *order)
{
    const ty_far_map *far = &courier->map->far;
    ty_spot to = {courier->by_rank[order->peer], order->lane, order->slot};
    source row = order->has & TY_HAS_LOAN ? loan_of(courier) : tray_of(courier, order);
    uint64_t offset =
        order->has & TY_HAS_LANDING
            ? ty_dock_landing(far, to.lane, to.rank->link, row.pitch, order->index / order->top_k)
            : ty_dock_row(far, to.lane, row.pitch, order->index);
    if (order->has & TY_HAS_ROW)
        send_row(courier, to, TY_KIND_COMBINE, &row, 0, offset);
    if (order->has & TY_HAS_SIDE) {
        ty_side_item item = {order->index, order->side};
        memcpy(sheet_for(courier, to) + ty_chunk_items(courier->map, order->first) +
                   (size_t)ty_cell_at(to)->items++ * sizeof item,
               &item, sizeof item);
    }
}

static void send_returned(ty_courier *courier, const ty_order *order)
{
    ty_chunk chunk = chunk_in(courier, order);
    send_chunk_letter(courier, (ty_spot){courier->by_rank[order->peer], order->lane, order->slot},
                      &chunk);
}

/* ---- Both ----------------------------------------------------------------------------------- */

static void send_header(ty_courier *courier, int32_t lane)
{
    const ty_header *header = ty_far_header_at(&courier->map->far, courier->desk, lane);
    uint64_t round = courier->announced[lane] = courier->rounds[lane];
    memcpy(courier->terms[lane], header->terms, sizeof header->terms);
    bool sound = header->fault.code == TY_FAULT_NONE;
    bool dispatches = sound && kind_of(courier, lane) == TY_KIND_DISPATCH;
    ty_chunk batch = ty_whole_batch(round, header->tokens);
    if (dispatches && !(header->flags & TY_HEADER_STREAMS))
        send_tokens(courier, lane, &batch, outbox_of(courier, lane, &batch));

    for (ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts;
         to++) {
        if (!to->serves)
            continue;
        ty_spot spot = {to, lane, TY_BATCH_SLOT};
        if (dispatches)
            write_counts(courier, spot);
        else if (sound && kind_of(courier, lane) ==
                              TY_KIND_COMBINE) /* its results will be cut up as this header says */
            to->tracks[lane].stream = ty_stream_after(courier->map, header, round);
        memcpy(sheet_for(courier, spot) + offsetof(ty_sheet, header), header, sizeof *header);
        send_letter(courier, spot, ty_chunk_items(courier->map, 0), batch.tag);
    }
}

static void send_done(ty_courier *courier, int32_t lane)
{
    /* With the acquire in has_room, by way of the far rank whose header that checks. */
    __atomic_store_n(&courier->desk->finished[lane], courier->rounds[lane]++, __ATOMIC_SEQ_CST);
    for (ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts; to++)
        if (to->serves)
            ty_send_signal(courier, (ty_spot){to, lane, 0}, TY_STAMP_DONE);
}

static const ty_order *next_order(const ty_courier *courier)
{
    const ty_order *order = ty_order_at(&courier->map->far, courier->desk, courier->taken);
    uint64_t end = __atomic_load_n(&order->end, __ATOMIC_ACQUIRE); /* with the device's release */
    return (uint32_t)end == (uint32_t)courier->taken + 1 ? order : NULL;
}

bool ty_has_orders(const ty_courier *courier)
{
    return next_order(courier) != NULL;
}

bool ty_take_orders(ty_courier *courier)
{
    int32_t taken = 0;
    for (const ty_order *order; taken < ORDERS_PER_TURN && (order = next_order(courier)); taken++) {
        switch (order->what) {
        case TY_ORDER_HEADER: send_header(courier, order->lane); break;
        case TY_ORDER_PUBLISHED: send_published(courier, order); break;
        case TY_ORDER_RESULT: send_result(courier, order); break;
        case TY_ORDER_RETURNED: send_returned(courier, order); break;
        default: send_done(courier, order->lane); break;
        }
        courier->taken = order->end;
    }
    return taken > 0;
}

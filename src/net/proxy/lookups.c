/* Serves far ranks' lookups: the courier is the reader of their asks, and the writer of the
 * answers. An asker can write to its ring at any time, so an ask is copied before it is checked. */
#include <string.h>

#include "net/proxy/state.h"

void ty_shelf_put(ty_shelf *shelf, ty_stock *stock)
{
    pthread_mutex_lock(&shelf->lock);
    stock->next = shelf->first;
    shelf->first = stock;
    pthread_mutex_unlock(&shelf->lock);
}

void ty_shelf_take(ty_shelf *shelf, const ty_stock *stock)
{
    pthread_mutex_lock(&shelf->lock);
    ty_stock **link = &shelf->first;
    while (*link && *link != stock)
        link = &(*link)->next;
    if (*link)
        *link = stock->next;
    pthread_mutex_unlock(&shelf->lock);
}

static const ty_region *region_of(const ty_courier *courier, uint32_t storage)
{
    for (int32_t i = 0; i < courier->num_tables; i++)
        if (courier->tables[i].storage == storage)
            return &courier->tables[i].region;
    return NULL;
}

bool ty_courier_holds(const ty_courier *courier, uint32_t storage)
{
    return region_of(courier, storage) != NULL;
}

void ty_courier_enrol(ty_courier *courier, const ty_stock *stock)
{
    if (courier->num_tables == TY_GPU_TABLES)
        return;
    ty_courier_take_over(courier);
    ty_table *table = &courier->tables[courier->num_tables];
    *table = (ty_table){
        stock->number,
        {.at = stock->at, .bytes = stock->bytes, .uses = TY_REGION_SOURCE | TY_REGION_ON_GPU}};
    if (courier->transport->enrol(courier->transport, &table->region) == TY_OK)
        courier->num_tables++;
    ty_courier_hand_back(courier, true);
}

/* Storages have the same size on every rank, so no honest one asks for more. */
static bool is_within(const ty_stock *stock, const ty_ask *ask)
{
    for (uint32_t row = 0; row < ask->rows; row++)
        if (ask->bytes > stock->bytes || ask->offsets[row] > stock->bytes - ask->bytes)
            return false;
    return true;
}

/* The host packs rows into one write. Those on a GPU the NIC has to gather. */
static void send_rows(ty_courier *courier, ty_spot to, const ty_stock *stock, const ty_ask *ask)
{
    const ty_haul *haul = &ty_conduit_at(to)->haul;
    uint8_t *slot = ty_slot_at(&haul->out, ty_slot_of(&haul->out, haul->out.next));
    uint64_t pitch = ty_answer_pitch(ask->bytes);
    if (!stock->on_gpu) {
        for (uint32_t row = 0; row < ask->rows; row++)
            __builtin_prefetch(stock->at + ask->offsets[row]);
        for (uint32_t row = 0; row < ask->rows; row++)
            memcpy(slot + row * pitch, stock->at + ask->offsets[row], ask->bytes);
        ty_ship_chunk(courier, to, ask->rows * pitch);
        return;
    }
    ty_piece piece = {region_of(courier, stock->number), &to.rank->errands, 0,
                      haul->there + (uint64_t)(slot - haul->out.ring), ask->bytes};
    for (uint32_t row = 0; row < ask->rows; row++, piece.to_offset += pitch) {
        piece.from_offset = ask->offsets[row];
        ty_send_piece(courier, to, TY_STAMP_CARGO, piece);
    }
    ty_ship_chunk(courier, to, 0);
}

/* False if the ask makes no sense. Clears `served` if the storage is gone, or out of reach. */
static bool answer(ty_courier *courier, ty_spot to, const ty_ask *ask, uint64_t *served)
{
    ty_shelf *shelf = courier->setup.shelf;
    if (ask->bytes < 1 || ask->bytes > TY_MAX_ROW_BYTES || ask->rows > ty_answer_rows(ask->bytes))
        return false;
    pthread_mutex_lock(&shelf->lock);
    const ty_stock *stock = shelf->first;
    while (stock && stock->number != ask->storage)
        stock = stock->next;
    bool sensible = !stock || is_within(stock, ask);
    if (sensible && stock && (!stock->on_gpu || region_of(courier, stock->number))) {
        send_rows(courier, to, stock, ask);
    } else {
        *served = 0;
        ty_ship_chunk(courier, to, 0);
    }
    pthread_mutex_unlock(&shelf->lock);
    return sensible;
}

/* A rank makes one lookup at a time, so the answers of a run may as well all fail together. */
bool ty_answer_asks(ty_courier *courier, ty_far_rank *rank)
{
    const ty_pipe *asks = &rank->conduits[TY_PIPE_ASKS].haul.in;
    const ty_conduit *conduit = &rank->conduits[TY_PIPE_ANSWERS];
    const ty_pipe *answers = &conduit->haul.out;
    ty_head head = {.tag = 1};
    ty_spot to;
    if (!ty_open_run(rank, TY_PIPE_ANSWERS, &to))
        return false;
    for (; answers->next < asks->next && answers->next - conduit->credited < answers->slots &&
           head.items < TY_RUN_CHUNKS;
         head.items++) {
        uint32_t slot = ty_slot_of(asks, answers->next);
        ty_ask ask;
        memcpy(&ask, ty_slot_at(asks, slot), sizeof ask);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the ring again */
        asks->freed[slot] = ty_pipe_tag(answers->next);
        if (!answer(courier, to, &ask, &head.tag)) {
            ty_lose(courier, rank, TY_FAULT_GARBLED);
            return true;
        }
    }
    if (head.items)
        ty_close_run(courier, to, head);
    return head.items != 0;
}

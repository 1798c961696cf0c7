/* Serves far ranks' lookups: the courier is the reader of their asks, and the writer of the
 * answers. An asker can write to its ring at any time, so an ask is copied before it is checked. */
#include <string.h>

#include "network/state.h"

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

/* Storages have the same size on every rank, so no honest one asks for more. */
static bool copy_rows(const ty_stock *stock, const ty_ask *ask, uint8_t *to)
{
    for (uint32_t row = 0; row < ask->rows; row++) {
        if (ask->bytes > stock->bytes || ask->offsets[row] > stock->bytes - ask->bytes)
            return false;
        __builtin_prefetch(stock->at + ask->offsets[row]);
    }
    for (uint32_t row = 0; row < ask->rows; row++, to += ty_answer_pitch(ask->bytes))
        memcpy(to, stock->at + ask->offsets[row], ask->bytes);
    return true;
}

/* False if the ask makes no sense. */
static bool answer(ty_shelf *shelf, const ty_ask *ask, uint8_t *to, ty_label *label)
{
    if (ask->bytes < 1 || ask->bytes > TY_MAX_ROW_BYTES || ask->rows > ty_answer_rows(ask->bytes))
        return false;
    pthread_mutex_lock(&shelf->lock);
    const ty_stock *stock = shelf->first;
    while (stock && stock->number != ask->storage)
        stock = stock->next;
    bool sensible = !stock || copy_rows(stock, ask, to);
    pthread_mutex_unlock(&shelf->lock);
    label->total = stock != NULL;
    label->bytes = stock ? (uint64_t)ask->rows * ty_answer_pitch(ask->bytes) : 0;
    return sensible;
}

bool ty_answer_asks(ty_courier *courier, ty_far_rank *rank)
{
    const ty_pipe *asks = &rank->conduits[TY_PIPE_ASKS].haul.in;
    const ty_conduit *conduit = &rank->conduits[TY_PIPE_ANSWERS];
    const ty_pipe *answers = &conduit->haul.out;
    uint64_t first = rank->answered;
    for (; rank->answered < asks->next && rank->answered - conduit->credited < answers->slots &&
           rank->answered - first < TY_RUN_CHUNKS;
         rank->answered++) {
        uint32_t from = ty_slot_of(asks, rank->answered), to = ty_slot_of(answers, rank->answered);
        ty_ask ask;
        memcpy(&ask, ty_slot_at(asks, from), sizeof ask);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the ring again */
        if (!answer(courier->setup.shelf, &ask, ty_slot_at(answers, to), &answers->labels[to])) {
            ty_lose(courier, rank, TY_FAULT_GARBLED);
            break;
        }
        answers->labels[to].tag = asks->freed[from] = ty_pipe_tag(rank->answered);
    }
    return rank->answered != first;
}

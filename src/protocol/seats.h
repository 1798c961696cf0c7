/* Where experts live. A seat is one rank's room for one expert, and an expert may fill several. */
#ifndef TY_PROTOCOL_SEATS_H
#define TY_PROTOCOL_SEATS_H

#include "protocol/base.h"

typedef struct ty_seat {
    alignas(4) int16_t rank; /* -1: no expert */
    int16_t local;
} ty_seat;

/* How seats are numbered, and so where experts are by default. */
TY_INLINE int32_t ty_contiguous_count(int32_t experts, int32_t ranks, int32_t rank)
{
    return experts / ranks + (rank < experts % ranks);
}

TY_INLINE ty_seat ty_contiguous_seat(int32_t experts, int32_t ranks, int32_t expert)
{
    int32_t share = ty_div_small(experts, ranks), larger = experts - share * ranks;
    int32_t rank = expert < larger * (share + 1) ? ty_div_small(expert, share + 1)
                                                 : ty_div_small(expert - larger, share);
    ty_seat seat = {(int16_t)rank, (int16_t)(expert - rank * share - TY_MIN(rank, larger))};
    return seat;
}

/* A table on the device. Entry `id` is that expert's seat, or refers to its replicas, which lie
 * later in the table: the rank is minus their number, and `local` is the index of the first. */
typedef struct ty_seat_table {
    uint32_t name; /* TY_PARAM_PLACEMENT */
    ty_seat seats[2 * TY_MAX_EXPERTS];
} ty_seat_table;

/* Where a choice goes. `turn` is token * ranks + rank. Multiples of the golden ratio spread any run
 * of turns evenly, and also every n-th, which a remainder would not. */
TY_INLINE ty_seat ty_seat_in(const ty_seat_table *seat_table, int32_t id, uint32_t turn)
{
    ty_seat seat = seat_table->seats[id];
    if (seat.rank >= 0)
        return seat;
    uint32_t fraction = turn * 0x9E3779B9U;
    return seat_table
        ->seats[seat.local + (int32_t)((uint64_t)fraction * (uint32_t)-seat.rank >> 32)];
}

#endif

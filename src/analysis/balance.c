/* From experts' loads to a placement. The search starts from the current one and takes, for an
 * overloaded rank, whichever change helps most for the weights that it moves. Loads are integers,
 * so a change can be undone exactly, and every rank comes to the same answer. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "group/arguments.h"
#include "group/group.h"

#define DEFAULT_TOLERANCE 1.03
#define WHOLE_LOAD 0x1p30 /* its square fits */
#define NOBODY (-1)
#define RANKS_TRIED 8 /* before a search gives up */

typedef struct hall {
    int32_t ranks, num_experts, seats, min_replicas, max_moves;
    bool trades_only; /* the numbers of replicas are to stay */
    const uint8_t *excluded;
    int64_t mean, limit; /* of a live rank's load */
    int64_t strain;      /* what the search lowers: see strain_of */
    int32_t moves;       /* seats whose rank did not hold their expert before */
    int64_t loads[TY_MAX_EXPERTS], rank_loads[TY_MAX_RANKS];
    int32_t first_seat[TY_MAX_RANKS + 1];
    int32_t rank_of[TY_MAX_EXPERTS], sitter[TY_MAX_EXPERTS], before[TY_MAX_EXPERTS]; /* by seat */
    int32_t replicas[TY_MAX_EXPERTS];
    /* Each expert's seats as a list, now and at the start. */
    struct chain {
        int32_t head[TY_MAX_EXPERTS], next[TY_MAX_EXPERTS];
    } now, then;
} hall;

/* ---- Bookkeeping ---------------------------------------------------------------------------- */

static bool is_live(const hall *h, int32_t rank)
{
    return !h->excluded || !h->excluded[rank];
}

static bool holds(const hall *h, const struct chain *chain, int32_t rank, int32_t expert)
{
    for (int32_t seat = chain->head[expert]; seat >= 0; seat = chain->next[seat])
        if (h->rank_of[seat] == rank)
            return true;
    return false;
}

/* Zero a little below the limit, so that a move is not spent on just reaching it. */
static int64_t strain_of(const hall *h, int64_t load)
{
    int64_t excess = TY_MAX(0, load - (h->mean + h->limit) / 2);
    return excess * excess;
}

static int64_t share_in(const hall *h, int32_t seat)
{
    int32_t expert = h->sitter[seat];
    return expert == NOBODY ? 0 : h->loads[expert] / h->replicas[expert];
}

/* Adds an expert's load to its replicas' ranks, or with a `sign` of -1 takes it away. */
static void weigh(hall *h, int32_t expert, int sign)
{
    for (int32_t seat = h->now.head[expert]; seat >= 0; seat = h->now.next[seat]) {
        int64_t *load = &h->rank_loads[h->rank_of[seat]];
        h->strain -= strain_of(h, *load);
        *load += sign * (h->loads[expert] / h->replicas[expert]);
        h->strain += strain_of(h, *load);
    }
}

static void vacate(hall *h, int32_t seat)
{
    int32_t expert = h->sitter[seat], *link = &h->now.head[expert];
    weigh(h, expert, -1);
    while (*link != seat)
        link = &h->now.next[*link];
    *link = h->now.next[seat];
    h->replicas[expert]--;
    h->moves -= !holds(h, &h->then, h->rank_of[seat], expert);
    weigh(h, expert, 1);
}

static void occupy(hall *h, int32_t seat, int32_t expert)
{
    weigh(h, expert, -1);
    h->now.next[seat] = h->now.head[expert];
    h->now.head[expert] = seat;
    h->replicas[expert]++;
    h->moves += !holds(h, &h->then, h->rank_of[seat], expert);
    weigh(h, expert, 1);
}

/* Returns who sat there. */
static int32_t put(hall *h, int32_t seat, int32_t expert)
{
    int32_t old = h->sitter[seat];
    if (old != NOBODY)
        vacate(h, seat);
    if (expert != NOBODY)
        occupy(h, seat, expert);
    h->sitter[seat] = expert;
    return old;
}

static int64_t busiest_load(const hall *h)
{
    int64_t most = 0;
    for (int32_t rank = 0; rank < h->ranks; rank++)
        most = TY_MAX(most, h->rank_loads[rank]);
    return most;
}

static double imbalance(const hall *h)
{
    return h->mean ? fmax(1, (double)busiest_load(h) / (double)h->mean) : 1;
}

/* ---- Changes -------------------------------------------------------------------------------- */

/* `expert` takes `seat`. Whoever sat there goes to the seat `refuge`, or with -1 loses a replica.
 */
typedef struct change {
    int32_t seat, expert, refuge;
    double worth;
} change;

static const change no_change = {.seat = -1, .worth = -INFINITY};

static bool welcomes(const hall *h, int32_t seat, int32_t expert)
{
    int32_t rank = h->rank_of[seat];
    return is_live(h, rank) && (expert == NOBODY || !holds(h, &h->now, rank, expert));
}

static bool is_spare(const hall *h, int32_t seat)
{
    return h->sitter[seat] == NOBODY || h->replicas[h->sitter[seat]] > h->min_replicas;
}

static void apply(hall *h, change c)
{
    int32_t ousted = put(h, c.seat, c.expert);
    if (c.refuge >= 0)
        put(h, c.refuge, ousted);
}

/* Tries a change out, and keeps it in `best` if it is worth more. */
static void consider(hall *h, change c, int32_t max_moves, change *best)
{
    int32_t ousted = h->sitter[c.seat], displaced = c.refuge < 0 ? NOBODY : h->sitter[c.refuge];
    if (!welcomes(h, c.seat, c.expert) || (c.refuge >= 0 && !welcomes(h, c.refuge, ousted)))
        return;
    int64_t strain = h->strain;
    int32_t moves = h->moves;
    apply(h, c);
    c.worth = (double)(strain - h->strain) / fmax(h->moves - moves, 0.5);
    if (c.worth > best->worth && h->moves <= TY_MAX(max_moves, moves))
        *best = c;
    if (c.refuge >= 0)
        put(h, c.refuge, displaced);
    put(h, c.seat, ousted);
}

/* The best seat for one more replica. The spare ones may all be on ranks that have one already. */
static change find_room(hall *h, int32_t expert)
{
    change best = no_change;
    for (int32_t seat = 0; seat < h->seats; seat++)
        if (is_spare(h, seat))
            consider(h, (change){seat, expert, -1, 0}, INT32_MAX, &best);
    for (int32_t refuge = 0; best.seat < 0 && refuge < h->seats; refuge++)
        for (int32_t seat = 0; is_spare(h, refuge) && seat < h->seats; seat++)
            consider(h, (change){seat, expert, refuge, 0}, INT32_MAX, &best);
    return best;
}

/* A rank gets lighter if one of its experts gains a replica, leaves, or trades places. */
static change find_relief(hall *h, int32_t rank)
{
    change best = {.seat = -1, .worth = 0};
    for (int32_t own = h->first_seat[rank]; own < h->first_seat[rank + 1]; own++) {
        int32_t expert = h->sitter[own];
        if (expert == NOBODY)
            continue;
        for (int32_t seat = 0; seat < h->seats; seat++) {
            int64_t shed = share_in(h, own) - share_in(h, seat);
            if (shed > 0 && h->rank_loads[h->rank_of[seat]] + shed < h->rank_loads[rank])
                consider(h, (change){seat, expert, own, 0}, h->max_moves, &best);
            if (!h->trades_only && is_spare(h, seat))
                consider(h, (change){seat, expert, -1, 0}, h->max_moves, &best);
        }
        bool may_go = !h->trades_only && is_spare(h, own);
        for (int32_t other = NOBODY; may_go && other < h->num_experts; other++)
            consider(h, (change){own, other, -1, 0}, h->max_moves, &best);
    }
    return best;
}

/* ---- The search ----------------------------------------------------------------------------- */

static ty_status seat_everyone(hall *h)
{
    for (int32_t seat = 0; seat < h->seats; seat++) { /* a rank's second copy is no replica */
        int32_t expert = put(h, seat, NOBODY);
        if (welcomes(h, seat, expert))
            put(h, seat, expert);
    }
    for (int32_t expert = 0; expert < h->num_experts; expert++)
        while (h->replicas[expert] < h->min_replicas) {
            change room = find_room(h, expert);
            if (room.seat < 0)
                return TY_REFUSE("the live ranks have too few seats to put each of %d experts on "
                                 "%d of them; add spare_experts",
                                 h->num_experts, h->min_replicas);
            apply(h, room);
        }
    return TY_OK;
}

/* Takes the busiest rank that can be helped. While one is over the limit, lightening any other may
 * make room for it. Each change lowers the strain, so this ends. */
static bool relieve_one(hall *h)
{
    bool tried[TY_MAX_RANKS] = {0};
    for (int32_t turn = 0; turn < TY_MIN(h->ranks, RANKS_TRIED); turn++) {
        int32_t busiest = -1;
        for (int32_t rank = 0; rank < h->ranks; rank++)
            if (!tried[rank] && (busiest < 0 || h->rank_loads[rank] > h->rank_loads[busiest]))
                busiest = rank;
        int64_t load = h->rank_loads[busiest];
        if (turn == 0 ? load <= h->limit : strain_of(h, load) == 0)
            return false;
        change relief = find_relief(h, busiest);
        if (relief.seat >= 0) {
            apply(h, relief);
            return true;
        }
        tried[busiest] = true;
    }
    return false;
}

/* Gives the expert with the largest share one more replica, in a seat that is empty or whose sitter
 * will still have a smaller share without it. */
static bool apportion_one(hall *h)
{
    int32_t needy = -1;
    for (int32_t seat = 0; seat < h->seats; seat++)
        if (needy < 0 || share_in(h, seat) > share_in(h, needy))
            needy = seat;
    int64_t cheapest = share_in(h, needy);
    change best = no_change;
    for (int32_t seat = 0; seat < h->seats; seat++) {
        int32_t loser = h->sitter[seat];
        if (!is_spare(h, seat) || !welcomes(h, seat, h->sitter[needy]))
            continue;
        int64_t share = loser == NOBODY ? 0 : h->loads[loser] / (h->replicas[loser] - 1);
        if (share < cheapest)
            best = no_change;
        cheapest = TY_MIN(cheapest, share);
        if (share == cheapest && share < share_in(h, needy))
            consider(h, (change){seat, h->sitter[needy], -1, 0}, h->max_moves, &best);
    }
    if (best.seat >= 0)
        apply(h, best);
    return best.seat >= 0;
}

static void descend(hall *h, bool trades_only)
{
    h->trades_only = trades_only;
    while (relieve_one(h))
        continue;
}

/* Thrift can spend the spare seats on the wrong experts. While it falls short, the search starts
 * again with more and more of them handed out by load. */
static void search(hall *start, hall *trial, hall *best)
{
    *best = *start;
    descend(best, false);
    for (int32_t batch = 1; busiest_load(best) > best->limit; batch *= 2) {
        int32_t given = 0;
        while (given < batch && apportion_one(start))
            given++;
        if (given == 0)
            return;
        *trial = *start;
        descend(trial, true);
        descend(trial, false);
        if (busiest_load(trial) < busiest_load(best))
            *best = *trial;
    }
}

/* An expert that ends on a rank where it began goes back to the same seat. */
static void restore_seats(hall *h)
{
    for (int32_t seat = 0; seat < h->seats; seat++) {
        int32_t expert = h->before[seat], rank = h->rank_of[seat];
        for (int32_t at = h->first_seat[rank]; expert != NOBODY && at < h->first_seat[rank + 1];
             at++)
            if (h->sitter[at] == expert && h->before[at] != expert)
                put(h, at, put(h, seat, put(h, at, NOBODY)));
    }
}

/* ---- Arguments ------------------------------------------------------------------------------ */

static ty_status check_wish(const ty_balance_input *in)
{
    TY_TRY(ty_check_range("input.ranks", in->ranks, 1, TY_MAX_RANKS));
    TY_TRY(ty_check_range("input.num_experts", in->num_experts, 1, TY_MAX_EXPERTS));
    TY_TRY(ty_check_range("input.spare_experts", in->spare_experts, 0,
                          (TY_MAX_EXPERTS - in->num_experts) / in->ranks));
    TY_TRY(ty_check_range("input.min_replicas", in->min_replicas, 0, in->ranks));
    TY_TRY(ty_check_range("input.max_moves", in->max_moves, 0, INT32_MAX));
    if (in->tolerance != 0 && !(in->tolerance >= 1))
        return TY_REFUSE("input.tolerance is %g, but must be 1 or more, or 0 for %g", in->tolerance,
                         DEFAULT_TOLERANCE);
    TY_TRY(ty_check_array("input.loads", in->loads, in->num_experts, sizeof(double)));
    for (int32_t id = 0; id < in->num_experts; id++)
        if (!(in->loads[id] >= 0 && in->loads[id] <= 1e300))
            return TY_REFUSE("input.loads[%d] is %g, but must be from 0 to 1e300", id,
                             in->loads[id]);
    return TY_OK;
}

static void scale_loads(hall *h, const ty_balance_input *in)
{
    double total = 0;
    int32_t live = 0;
    for (int32_t id = 0; id < h->num_experts; id++)
        total += in->loads[id];
    for (int32_t id = 0; total > 0 && id < h->num_experts; id++)
        h->loads[id] = (int64_t)(in->loads[id] / total * WHOLE_LOAD);
    for (int32_t rank = 0; rank < h->ranks; rank++)
        live += is_live(h, rank);
    double tolerance = fmin(in->tolerance != 0 ? in->tolerance : DEFAULT_TOLERANCE, h->ranks);
    h->mean = total > 0 ? (int64_t)ceil(WHOLE_LOAD / TY_MAX(live, 1)) : 0;
    h->limit = (int64_t)((double)h->mean * tolerance);
}

static ty_status open_hall(hall *h, const ty_balance_input *in)
{
    h->ranks = in->ranks;
    h->num_experts = in->num_experts;
    h->seats = in->num_experts + in->ranks * in->spare_experts;
    h->min_replicas = TY_MAX(in->min_replicas, 1);
    h->max_moves = in->max_moves ? in->max_moves : INT32_MAX;
    h->excluded = in->excluded;
    if (in->current)
        TY_TRY(ty_check_seats("input.current", in->current, h->seats, h->num_experts));
    scale_loads(h, in);

    memset(&h->now, -1, sizeof h->now);
    memset(&h->then, -1, sizeof h->then);
    for (int32_t seat = 0, next = 0; seat < h->seats; seat++) {
        ty_seat at = ty_contiguous_seat(h->seats, h->ranks, seat);
        bool is_own = at.local < ty_contiguous_count(h->num_experts, h->ranks, at.rank);
        h->rank_of[seat] = at.rank;
        h->before[seat] = in->current ? in->current[seat] : is_own ? next++ : NOBODY;
        h->sitter[seat] = NOBODY;
        put(h, seat, is_live(h, at.rank) ? h->before[seat] : NOBODY);
    }
    for (int32_t rank = 0; rank < h->ranks; rank++)
        h->first_seat[rank + 1] =
            h->first_seat[rank] + ty_contiguous_count(h->seats, h->ranks, rank);
    h->then = h->now;
    h->moves = 0;
    return TY_OK;
}

/* `h` is three halls. */
static ty_status plan(hall *h, const ty_balance_input *in, ty_balance_output *out)
{
    TY_TRY(open_hall(h, in));
    TY_TRY(ty_check_array("output.experts", out->experts, h->seats, sizeof(int32_t)));
    out->imbalance_before = imbalance(h);
    TY_TRY(seat_everyone(h));
    search(h, h + 1, h + 2);
    h += 2;
    restore_seats(h);
    out->imbalance = imbalance(h);
    out->moves = h->moves;
    memcpy(out->experts, h->sitter, (size_t)h->seats * sizeof *out->experts);
    return TY_OK;
}

ty_status ty_balance(const ty_balance_input *input, ty_balance_output *output)
{
    ty_balance_input in;
    ty_balance_output out;
    TY_TRY(ty_read_struct("input", input, &in, sizeof in));
    TY_TRY(ty_read_struct("output", output, &out, sizeof out));
    TY_TRY(check_wish(&in));
    hall *h = calloc(3, sizeof *h);
    if (!h)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory to plan a placement");
    ty_status status = plan(h, &in, &out);
    free(h);
    TY_TRY(status);
    return ty_write_struct("output", output, &out, sizeof out);
}

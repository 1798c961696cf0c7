/* From experts' loads to a placement. The search starts from the current one and takes, for an
 * overloaded rank, whichever change helps most for the weights that it moves. Loads are integers,
 * so a change can be undone exactly, and every rank comes to the same answer. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "group/arguments.h"
#include "protocol/seats.h"

#define DEFAULT_TOLERANCE 1.03
#define WHOLE_LOAD 0x1p30 /* loads are scaled to this total, whose square fits 64 bits */
#define EMPTY (-1)
#define RANKS_TRIED 8 /* before a search gives up */

typedef struct planner {
    int32_t ranks, num_experts, seats, min_replicas, max_moves;
    bool swaps_only; /* the numbers of replicas must not change */
    const uint8_t *excluded;
    int64_t mean, limit; /* of a live rank's load */
    int64_t cost;        /* what the search lowers: see cost_of */
    int32_t moves;       /* seats whose rank did not hold their expert before */
    int64_t loads[TY_MAX_EXPERTS], rank_loads[TY_MAX_RANKS];
    int32_t first_seat[TY_MAX_RANKS + 1];
    int32_t rank_of[TY_MAX_EXPERTS], expert_in[TY_MAX_EXPERTS],
        before[TY_MAX_EXPERTS]; /* by seat */
    int32_t replicas[TY_MAX_EXPERTS];
    /* Each expert's seats as a list, now and at the start. */
    struct chain {
        int32_t head[TY_MAX_EXPERTS], next[TY_MAX_EXPERTS];
    } now, then;
} planner;

/* ---- Bookkeeping ---------------------------------------------------------------------------- */

static bool is_live(const planner *p, int32_t rank)
{
    return !p->excluded || !p->excluded[rank];
}

static bool holds(const planner *p, const struct chain *chain, int32_t rank, int32_t expert)
{
    for (int32_t seat = chain->head[expert]; seat >= 0; seat = chain->next[seat])
        if (p->rank_of[seat] == rank)
            return true;
    return false;
}

/* Zero a little below the limit, so that a move is not spent on just reaching it. */
static int64_t cost_of(const planner *p, int64_t load)
{
    int64_t excess = TY_MAX(0, load - (p->mean + p->limit) / 2);
    return excess * excess;
}

static int64_t share_in(const planner *p, int32_t seat)
{
    int32_t expert = p->expert_in[seat];
    return expert == EMPTY ? 0 : p->loads[expert] / p->replicas[expert];
}

/* Adds an expert's load to its replicas' ranks, or with a `sign` of -1 takes it away. */
static void add_load(planner *p, int32_t expert, int sign)
{
    for (int32_t seat = p->now.head[expert]; seat >= 0; seat = p->now.next[seat]) {
        int64_t *load = &p->rank_loads[p->rank_of[seat]];
        p->cost -= cost_of(p, *load);
        *load += sign * (p->loads[expert] / p->replicas[expert]);
        p->cost += cost_of(p, *load);
    }
}

static void vacate(planner *p, int32_t seat)
{
    int32_t expert = p->expert_in[seat], *link = &p->now.head[expert];
    add_load(p, expert, -1);
    while (*link != seat)
        link = &p->now.next[*link];
    *link = p->now.next[seat];
    p->replicas[expert]--;
    p->moves -= !holds(p, &p->then, p->rank_of[seat], expert);
    add_load(p, expert, 1);
}

static void occupy(planner *p, int32_t seat, int32_t expert)
{
    add_load(p, expert, -1);
    p->now.next[seat] = p->now.head[expert];
    p->now.head[expert] = seat;
    p->replicas[expert]++;
    p->moves += !holds(p, &p->then, p->rank_of[seat], expert);
    add_load(p, expert, 1);
}

/* Returns the seat's previous expert. */
static int32_t put(planner *p, int32_t seat, int32_t expert)
{
    int32_t old = p->expert_in[seat];
    if (old != EMPTY)
        vacate(p, seat);
    if (expert != EMPTY)
        occupy(p, seat, expert);
    p->expert_in[seat] = expert;
    return old;
}

static int64_t busiest_load(const planner *p)
{
    int64_t most = 0;
    for (int32_t rank = 0; rank < p->ranks; rank++)
        most = TY_MAX(most, p->rank_loads[rank]);
    return most;
}

static double imbalance(const planner *p)
{
    return p->mean ? fmax(1, (double)busiest_load(p) / (double)p->mean) : 1;
}

/* ---- Changes -------------------------------------------------------------------------------- */

/* `expert` takes `seat`. The previous one moves to the seat `move_to`, or with -1 loses a
 * replica. */
typedef struct change {
    int32_t seat, expert, move_to;
    double gain;
} change;

static const change no_change = {.seat = -1, .gain = -INFINITY};

static bool can_host(const planner *p, int32_t seat, int32_t expert)
{
    int32_t rank = p->rank_of[seat];
    return is_live(p, rank) && (expert == EMPTY || !holds(p, &p->now, rank, expert));
}

static bool is_spare(const planner *p, int32_t seat)
{
    return p->expert_in[seat] == EMPTY || p->replicas[p->expert_in[seat]] > p->min_replicas;
}

static void apply(planner *p, change c)
{
    int32_t evicted = put(p, c.seat, c.expert);
    if (c.move_to >= 0)
        put(p, c.move_to, evicted);
}

/* Tries a change out, and keeps it in `best` if it is worth more. */
static void consider(planner *p, change c, int32_t max_moves, change *best)
{
    int32_t evicted = p->expert_in[c.seat],
            displaced = c.move_to < 0 ? EMPTY : p->expert_in[c.move_to];
    if (!can_host(p, c.seat, c.expert) || (c.move_to >= 0 && !can_host(p, c.move_to, evicted)))
        return;
    int64_t cost = p->cost;
    int32_t moves = p->moves;
    apply(p, c);
    c.gain = (double)(cost - p->cost) / fmax(p->moves - moves, 0.5);
    if (c.gain > best->gain && p->moves <= TY_MAX(max_moves, moves))
        *best = c;
    if (c.move_to >= 0)
        put(p, c.move_to, displaced);
    put(p, c.seat, evicted);
}

/* The best seat for one more replica. The spare ones may all be on ranks that have one already. */
static change find_room(planner *p, int32_t expert)
{
    change best = no_change;
    for (int32_t seat = 0; seat < p->seats; seat++)
        if (is_spare(p, seat))
            consider(p, (change){seat, expert, -1, 0}, INT32_MAX, &best);
    for (int32_t move_to = 0; best.seat < 0 && move_to < p->seats; move_to++)
        for (int32_t seat = 0; is_spare(p, move_to) && seat < p->seats; seat++)
            consider(p, (change){seat, expert, move_to, 0}, INT32_MAX, &best);
    return best;
}

/* A rank gets lighter if one of its experts gains a replica, leaves, or trades places. */
static change find_best_change(planner *p, int32_t rank)
{
    change best = {.seat = -1, .gain = 0};
    for (int32_t own = p->first_seat[rank]; own < p->first_seat[rank + 1]; own++) {
        int32_t expert = p->expert_in[own];
        if (expert == EMPTY)
            continue;
        for (int32_t seat = 0; seat < p->seats; seat++) {
            int64_t shed = share_in(p, own) - share_in(p, seat);
            if (shed > 0 && p->rank_loads[p->rank_of[seat]] + shed < p->rank_loads[rank])
                consider(p, (change){seat, expert, own, 0}, p->max_moves, &best);
            if (!p->swaps_only && is_spare(p, seat))
                consider(p, (change){seat, expert, -1, 0}, p->max_moves, &best);
        }
        bool may_go = !p->swaps_only && is_spare(p, own);
        for (int32_t other = EMPTY; may_go && other < p->num_experts; other++)
            consider(p, (change){own, other, -1, 0}, p->max_moves, &best);
    }
    return best;
}

/* ---- The search ----------------------------------------------------------------------------- */

static ty_status place_all_experts(planner *p)
{
    for (int32_t seat = 0; seat < p->seats; seat++) { /* a rank's second copy is no replica */
        int32_t expert = put(p, seat, EMPTY);
        if (can_host(p, seat, expert))
            put(p, seat, expert);
    }
    for (int32_t expert = 0; expert < p->num_experts; expert++)
        while (p->replicas[expert] < p->min_replicas) {
            change room = find_room(p, expert);
            if (room.seat < 0)
                return TY_REFUSE("the live ranks have too few seats to put each of %d experts on "
                                 "%d of them; add spare_experts",
                                 p->num_experts, p->min_replicas);
            apply(p, room);
        }
    return TY_OK;
}

/* Improves the busiest rank that can be improved. While one is over the limit, lightening any other
 * may make room for it. Each change lowers the cost, so the search ends. */
static bool improve_once(planner *p)
{
    bool tried[TY_MAX_RANKS] = {0};
    for (int32_t turn = 0; turn < TY_MIN(p->ranks, RANKS_TRIED); turn++) {
        int32_t busiest = -1;
        for (int32_t rank = 0; rank < p->ranks; rank++)
            if (!tried[rank] && (busiest < 0 || p->rank_loads[rank] > p->rank_loads[busiest]))
                busiest = rank;
        int64_t load = p->rank_loads[busiest];
        if (turn == 0 ? load <= p->limit : cost_of(p, load) == 0)
            return false;
        change best = find_best_change(p, busiest);
        if (best.seat >= 0) {
            apply(p, best);
            return true;
        }
        tried[busiest] = true;
    }
    return false;
}

/* Adds a replica of the expert with the highest load per replica, in a seat that is empty or whose
 * expert will still have a lower one without it. */
static bool add_replica(planner *p)
{
    int32_t hottest = -1;
    for (int32_t seat = 0; seat < p->seats; seat++)
        if (hottest < 0 || share_in(p, seat) > share_in(p, hottest))
            hottest = seat;
    int64_t cheapest = share_in(p, hottest);
    change best = no_change;
    for (int32_t seat = 0; seat < p->seats; seat++) {
        int32_t loser = p->expert_in[seat];
        if (!is_spare(p, seat) || !can_host(p, seat, p->expert_in[hottest]))
            continue;
        int64_t share = loser == EMPTY ? 0 : p->loads[loser] / (p->replicas[loser] - 1);
        if (share < cheapest)
            best = no_change;
        cheapest = TY_MIN(cheapest, share);
        if (share == cheapest && share < share_in(p, hottest))
            consider(p, (change){seat, p->expert_in[hottest], -1, 0}, p->max_moves, &best);
    }
    if (best.seat >= 0)
        apply(p, best);
    return best.seat >= 0;
}

static void descend(planner *p, bool swaps_only)
{
    p->swaps_only = swaps_only;
    while (improve_once(p))
        continue;
}

/* Minimising moves can give the spare seats to the wrong experts. While the result misses the
 * limit, the search restarts with more and more of them assigned by load. */
static void search(planner *start, planner *trial, planner *best)
{
    *best = *start;
    descend(best, false);
    for (int32_t batch = 1; busiest_load(best) > best->limit; batch *= 2) {
        int32_t given = 0;
        while (given < batch && add_replica(start))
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
static void restore_seats(planner *p)
{
    for (int32_t seat = 0; seat < p->seats; seat++) {
        int32_t expert = p->before[seat], rank = p->rank_of[seat];
        for (int32_t at = p->first_seat[rank]; expert != EMPTY && at < p->first_seat[rank + 1];
             at++)
            if (p->expert_in[at] == expert && p->before[at] != expert)
                put(p, at, put(p, seat, put(p, at, EMPTY)));
    }
}

/* ---- Arguments ------------------------------------------------------------------------------ */

static ty_status check_input(const ty_balance_input *in)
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

static void scale_loads(planner *p, const ty_balance_input *in)
{
    double total = 0;
    int32_t live = 0;
    for (int32_t id = 0; id < p->num_experts; id++)
        total += in->loads[id];
    for (int32_t id = 0; total > 0 && id < p->num_experts; id++)
        p->loads[id] = (int64_t)(in->loads[id] / total * WHOLE_LOAD);
    for (int32_t rank = 0; rank < p->ranks; rank++)
        live += is_live(p, rank);
    double tolerance = fmin(in->tolerance != 0 ? in->tolerance : DEFAULT_TOLERANCE, p->ranks);
    p->mean = total > 0 ? (int64_t)ceil(WHOLE_LOAD / TY_MAX(live, 1)) : 0;
    p->limit = (int64_t)((double)p->mean * tolerance);
}

static ty_status init_planner(planner *p, const ty_balance_input *in)
{
    p->ranks = in->ranks;
    p->num_experts = in->num_experts;
    p->seats = in->num_experts + in->ranks * in->spare_experts;
    p->min_replicas = TY_MAX(in->min_replicas, 1);
    p->max_moves = in->max_moves ? in->max_moves : INT32_MAX;
    p->excluded = in->excluded;
    if (in->current)
        TY_TRY(ty_check_seats("input.current", in->current, p->seats, p->num_experts));
    scale_loads(p, in);

    memset(&p->now, -1, sizeof p->now);
    memset(&p->then, -1, sizeof p->then);
    for (int32_t seat = 0, next = 0; seat < p->seats; seat++) {
        ty_seat at = ty_contiguous_seat(p->seats, p->ranks, seat);
        bool is_own = at.local < ty_contiguous_count(p->num_experts, p->ranks, at.rank);
        p->rank_of[seat] = at.rank;
        p->before[seat] = in->current ? in->current[seat] : is_own ? next++ : EMPTY;
        p->expert_in[seat] = EMPTY;
        put(p, seat, is_live(p, at.rank) ? p->before[seat] : EMPTY);
    }
    for (int32_t rank = 0; rank < p->ranks; rank++)
        p->first_seat[rank + 1] =
            p->first_seat[rank] + ty_contiguous_count(p->seats, p->ranks, rank);
    p->then = p->now;
    p->moves = 0;
    return TY_OK;
}

/* `p` is an array of three: the start, a trial and the best. */
static ty_status plan(planner *p, const ty_balance_input *in, ty_balance_output *out)
{
    TY_TRY(init_planner(p, in));
    TY_TRY(ty_check_array("output.experts", out->experts, p->seats, sizeof(int32_t)));
    out->imbalance_before = imbalance(p);
    TY_TRY(place_all_experts(p));
    search(p, p + 1, p + 2);
    p += 2;
    restore_seats(p);
    out->imbalance = imbalance(p);
    out->moves = p->moves;
    memcpy(out->experts, p->expert_in, (size_t)p->seats * sizeof *out->experts);
    return TY_OK;
}

ty_status ty_balance(const ty_balance_input *input, ty_balance_output *output)
{
    ty_balance_input in;
    ty_balance_output out;
    TY_TRY(ty_read_struct("input", input, &in, sizeof in));
    TY_TRY(ty_read_struct("output", output, &out, sizeof out));
    TY_TRY(check_input(&in));
    planner *p = calloc(3, sizeof *p);
    if (!p)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory to plan a placement");
    ty_status status = plan(p, &in, &out);
    free(p);
    TY_TRY(status);
    return ty_write_struct("output", output, &out, sizeof out);
}

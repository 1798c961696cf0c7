/* Joins this rank's end of each far pipe to the other. The courier reads the ring that goes out as
 * a neighbour would, but frees a slot only when the far reader has, so a chunk that is ready always
 * has room there. */
#include <stddef.h>
#include <string.h>

#include "net/proxy/state.h"

static ty_spot spot_of(ty_far_rank *rank, int kind, uint64_t slot)
{
    return (ty_spot){rank, TY_FIRST_PIPE_LANE + kind, (int32_t)slot};
}

/* ---- Out ------------------------------------------------------------------------------------ */

/* NULL unless the next chunk is ready. */
static const ty_label *next_label(const ty_pipe *out)
{
    const ty_label *label = &out->labels[ty_slot_of(out, out->next)];
    uint64_t tag = __atomic_load_n(&label->tag, __ATOMIC_ACQUIRE); /* with the writer's release */
    return tag == ty_pipe_tag(out->next) ? label : NULL;
}

bool ty_open_run(ty_far_rank *rank, int kind, ty_spot *to)
{
    const ty_conduit *conduit = &rank->conduits[kind];
    *to = spot_of(rank, kind, conduit->runs_sent % TY_RUNS);
    return conduit->runs_sent - conduit->receipts < TY_RUNS;
}

void ty_ship_chunk(ty_courier *courier, ty_spot to, uint64_t bytes)
{
    ty_haul *haul = &ty_conduit_at(to)->haul;
    bool is_cargo = ty_is_cargo(to.lane - TY_FIRST_PIPE_LANE);
    const ty_region *region = &courier->regions[is_cargo ? TY_CARGO : TY_ERRANDS];
    const uint8_t *slot = ty_slot_at(&haul->out, ty_slot_of(&haul->out, haul->out.next++));
    ty_send_piece(courier, to, TY_STAMP_CARGO,
                  (ty_piece){.from = region,
                             .to = is_cargo ? &to.rank->cargo : &to.rank->errands,
                             .from_offset = (uint64_t)(slot - region->at),
                             .to_offset = haul->there + (uint64_t)(slot - haul->out.ring),
                             .bytes = bytes});
}

void ty_close_run(ty_courier *courier, ty_spot to, ty_head head)
{
    head.writes = ty_cell_at(to)->written + 1;
    memcpy(ty_folder_with(courier, TY_FOLDERS_OUT, to.rank) + ty_head_at(courier, to), &head,
           sizeof head);
    ty_send_from_folder(courier, to, TY_STAMP_HEAD, ty_head_at(courier, to), sizeof head);
    ty_seal(to.rank);
    ty_cell_at(to)->written = 0;
    ty_conduit_at(to)->runs_sent++;
}

/* The chunks of a run have the same `total`, which is its head's tag. */
static bool ship_run(ty_courier *courier, ty_far_rank *rank, int kind)
{
    const ty_pipe *out = &rank->conduits[kind].haul.out;
    const ty_label *label = next_label(out);
    ty_spot to;
    if (!label || !ty_open_run(rank, kind, &to))
        return false;
    ty_head head = {.tag = label->total};
    for (; label && label->total == head.tag && head.items < TY_RUN_CHUNKS; head.items++) {
        ty_ship_chunk(courier, to, label->bytes);
        label = next_label(out);
    }
    ty_close_run(courier, to, head);
    return true;
}

bool ty_take_freed(const ty_courier *courier, ty_spot from)
{
    ty_conduit *conduit = ty_conduit_at(from);
    const ty_pipe *out = &conduit->haul.out;
    if ((uint64_t)from.slot >= out->next - conduit->credited)
        return false;
    for (int32_t i = 0; i <= from.slot; i++, conduit->credited++)
        ty_deliver(courier, courier->setup.rank, from.rank->rank,
                   &out->freed[ty_slot_of(out, conduit->credited)], ty_pipe_tag(conduit->credited));
    return true;
}

bool ty_take_receipts(ty_spot from)
{
    ty_conduit *conduit = ty_conduit_at(from);
    if ((uint64_t)from.slot >= conduit->runs_sent - conduit->receipts)
        return false;
    conduit->receipts += (uint64_t)from.slot + 1;
    return true;
}

/* ---- In ------------------------------------------------------------------------------------- */

/* A device only compares a label's `total`, or counts chunks by it, each under a deadline. */
bool ty_read_runs(const ty_courier *courier, ty_spot from)
{
    ty_conduit *conduit = ty_conduit_at(from);
    ty_pipe *in = &conduit->haul.in;
    for (ty_cell *cell;
         (cell = &conduit->cells[conduit->runs_read % TY_RUNS])->state == TY_CELL_RIPE;
         conduit->runs_read++) {
        int32_t chunks = cell->head.items;
        if (chunks < 1 || chunks > TY_RUN_CHUNKS ||
            in->next + (uint64_t)chunks - conduit->reported > in->slots ||
            conduit->runs_read - conduit->acknowledged == TY_RUNS)
            return false;
        for (; chunks--; in->next++) {
            ty_label *label = &in->labels[ty_slot_of(in, in->next)];
            label->total = cell->head.tag;
            ty_deliver(courier, courier->setup.rank, from.rank->rank, &label->tag,
                       ty_pipe_tag(in->next));
        }
        cell->state = TY_CELL_EMPTY;
    }
    return true;
}

/* These stamps carry only a count, less one, so their order does not matter. */
static bool send_count(ty_courier *courier, ty_far_rank *rank, int kind, int what, uint64_t count)
{
    if (count)
        ty_send_signal(courier, spot_of(rank, kind, count - 1), what);
    return count != 0;
}

static bool acknowledge(ty_courier *courier, ty_far_rank *rank, int kind)
{
    ty_conduit *conduit = &rank->conduits[kind];
    const ty_pipe *in = &conduit->haul.in;
    uint64_t runs = conduit->runs_read - conduit->acknowledged, first = conduit->reported;
    conduit->acknowledged = conduit->runs_read;
    /* With the reader's release, after its last read. */
    while (conduit->reported < in->next && conduit->reported - first < TY_RUN_CHUNKS &&
           __atomic_load_n(&in->freed[ty_slot_of(in, conduit->reported)], __ATOMIC_ACQUIRE) ==
               ty_pipe_tag(conduit->reported))
        conduit->reported++;
    bool receipts = send_count(courier, rank, kind, TY_STAMP_DONE, runs);
    return send_count(courier, rank, kind, TY_STAMP_FREED, conduit->reported - first) || receipts;
}

/* ---- Both ----------------------------------------------------------------------------------- */

static bool is_open(const ty_far_rank *rank)
{
    return rank->conduits && !rank->lost && !rank->closed;
}

/* Nothing is added while a rank's writes are backed up. So runs grow when the link is the limit,
 * and a rank that takes no writes cannot make this one queue them without end. */
static bool tend(ty_courier *courier, ty_far_rank *rank)
{
    bool moved = ty_answer_asks(courier, rank);
    for (int kind = 0; kind < TY_PIPES && !rank->lost; kind++) {
        if (!rank->conduits[kind].haul.out.slots)
            continue;
        moved |= acknowledge(courier, rank, kind);
        while (ship_run(courier, rank, kind))
            moved = true;
    }
    return moved;
}

/* A farewell counts the writes before it, so no more may follow. */
bool ty_tend_pipes(ty_courier *courier)
{
    bool moved = false;
    for (int32_t i = 0; courier->conduits && !courier->farewell && i < courier->num_contacts; i++)
        if (is_open(&courier->contacts[i]) && !courier->contacts[i].first)
            moved |= tend(courier, &courier->contacts[i]);
    return moved;
}

bool ty_pipes_are_delivered(ty_courier *courier)
{
    for (const ty_far_rank *to = courier->contacts; to < courier->contacts + courier->num_contacts;
         to++) {
        for (int kind = 0; is_open(to) && kind < TY_PIPES; kind++) {
            const ty_conduit *conduit = &to->conduits[kind];
            if (ty_is_cargo(kind) && conduit->haul.out.slots &&
                (conduit->receipts != conduit->runs_sent || next_label(&conduit->haul.out)))
                return false;
        }
    }
    return true;
}

/* Forward: a relay sends its island's results to a remote home, summed if `one_per_rank`. */
#include "backend/cpu/ep/results.h"

static void forward_token(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                          const ty_chunk *chunk, int32_t place)
{
    const ty_round *round = &job->round;
    uint8_t *relay_slots = ty_relay_slots_for(lane->call, lane->cpu->lanes, home);
    int32_t top_k = round->plan.top_k, first = place * top_k;
    const ty_slot_flag *slot_flags = ty_slot_flag_at(lane->map, relay_slots, first);
    int32_t last = top_k - 1;
    while (last >= 0 && slot_flags[last].tag != chunk->tag)
        last--;

    ty_cpu_addends addends;
    addends.are_forwarded = true;
    ty_cpu_clear_addends(&addends, job);
    for (int32_t slot = 0; slot <= last; slot++) {
        ty_slot_flag result = slot_flags[slot];
        if (result.tag != chunk->tag)
            continue;
        const uint8_t *row = ty_relay_row_at(lane->map, relay_slots, round->row.pitch,
                                             (int32_t)(result.has / TY_RELAY_ROW));
        result.has %= TY_RELAY_ROW;
        if (result.has & TY_HAS_ROW)
            ty_cpu_add_term(&addends.rows, row, 1.0F);
        if (result.has & TY_HAS_ROW && job->round.row.trailer_bytes)
            ty_cpu_add_trailer(&addends, ty_trailer_of(&job->round.row, row));
        if (job->one_per_rank && slot < last)
            result.has &= ~(uint32_t)TY_HAS_ROW;
        if (result.has)
            ty_cpu_send_result(lane, job, home, chunk, first + slot, result, &addends,
                               addends.rows.count > 1);
        if (!job->one_per_rank)
            ty_cpu_clear_addends(&addends, job);
    }
}

void ty_cpu_forward(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                    const ty_chunk *chunk)
{
    for (int32_t token = chunk->first; token < chunk->end; token++)
        forward_token(lane, job, home, chunk, token - chunk->shift);
    ty_cpu_end_results(lane, home, chunk);
}

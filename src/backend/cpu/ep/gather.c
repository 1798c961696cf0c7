/* Gather: an expert's rank pulls each listed token straight to its rows in the output. */
#include "backend/cpu/ep/tokens.h"

/* One listed token. */
typedef struct arrival {
    int32_t source, index;
    ty_entry *entry;
    const uint8_t *row, *scales;
    bool bypass;
} arrival;

static void write_row(const ty_cpu_lane *lane, const ty_dispatch_job *job, const arrival *token,
                      int32_t slot, int32_t expert, int64_t row)
{
    size_t bytes = job->round.row.bytes;
    lane->cpu->path->copy(job->out.rows + (size_t)row * bytes, token->row, bytes, token->bypass);
    if (job->round.row.num_scales)
        ty_cpu_copy_scales(job, ty_output_scales(job, expert, row, job->out.blocked_scales),
                           job->out.scales.column_stride, token->scales, 1);
    if (job->out.origins)
        job->out.origins[row] = (ty_origin){token->source, token->entry->token, slot};
}

/* In layout expert. The first source's base is the expert's first row. */
static int32_t row_of(const ty_cpu_lane *lane, int32_t source, const ty_entry_slot *choice)
{
    const int32_t *bases = lane->cpu->bases + choice->expert;
    int32_t row = bases[(int64_t)source * lane->map->local_experts] + choice->ordinal;
    return row - bases[0] < lane->cpu->totals[choice->expert] ? row : TY_ROW_DROPPED;
}

/* A token's rows are written one after the other, so only the first copy reaches into its home's
 * memory. The rest find the row in this core's cache. */
static void deliver(const ty_cpu_lane *lane, const ty_dispatch_job *job, const arrival *token)
{
    static const ty_entry_slot elsewhere = {.expert = -1};
    const ty_plan_view *plan = &job->round.plan;
    int64_t first_slot = (int64_t)token->index * plan->top_k;
    uint32_t slots = token->entry->slots;

    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        bool local = slots >> slot & 1;
        const ty_entry_slot *choice = local ? &ty_entry_slots(token->entry)[slot] : &elsewhere;
        int32_t row = local ? token->index : TY_ROW_ELSEWHERE;
        if (plan->layout == TY_LAYOUT_RANK) {
            ty_write_metadata(job, first_slot + slot, choice->expert, choice->side);
        } else if (local) {
            row = row_of(lane, token->source, choice);
        }
        if (plan->layout == TY_LAYOUT_EXPERT && row >= 0) {
            ty_write_metadata(job, row, choice->expert, choice->side);
            write_row(lane, job, token, slot, choice->expert, row);
        }
        if (!job->round.reuses_plan)
            plan->arrival_rows[first_slot + slot] = row;
    }
    if (plan->layout == TY_LAYOUT_RANK)
        write_row(lane, job, token, ty_cpu_last_slot(slots), 0, token->index);
    if (job->round.reuses_plan)
        return;
    plan->arrival_tokens[token->index] = token->entry->token;
    if (ty_is_relayed(lane->ctx, token->source))
        plan->first_choices[token->index] =
            ty_entry_slots(token->entry)[ty_cpu_last_slot(slots)].first_choice;
}

void ty_cpu_gather(const ty_cpu_lane *lane, const ty_dispatch_job *job, int32_t source,
                   const ty_chunk *chunk, int32_t entries, bool bypass)
{
    int32_t first_entry = ty_first_entry(lane->ctx, source, chunk);
    bool from_input = source == lane->rank && ty_cpu_skips_outbox(job);
    for (int32_t index = first_entry; index < first_entry + entries; index++) {
        ty_entry *entry = ty_entry_at(lane->map, lane->own, source, index);
        const uint8_t *posted =
            ty_token_address(lane->call, lane->cpu->lanes, source, *entry, chunk->shift);
        arrival token = {
            .source = source,
            .index = lane->cpu->peers[source].first_arrival + entry->position,
            .entry = entry,
            .row = from_input ? job->rows + (size_t)entry->token * job->round.row.bytes : posted,
            .scales = posted + job->round.row.scales_offset,
            .bypass = bypass,
        };
        deliver(lane, job, &token);
        lane->ctx->state->link_rows[TY_KIND_DISPATCH] += source != lane->rank;
    }
}

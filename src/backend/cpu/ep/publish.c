/* Publish: a home puts its tokens in its outbox, and tells each reader which ones to pull. */
#include "backend/cpu/ep/tokens.h"

static void write_entry(const ty_dispatch_job *job, ty_entry *entry, int32_t token,
                        const ty_choice *last)
{
    int64_t first = (int64_t)token * job->round.plan.top_k;
    *entry = (ty_entry){.token = token, .slots = last->slots, .position = last->position};
    for (uint32_t rest = last->slots; rest; rest &= rest - 1) {
        int32_t slot = __builtin_ctz(rest);
        const ty_choice *choice = &job->round.plan.choices[first + slot];
        ty_entry_slots(entry)[slot] = (ty_entry_slot){
            .expert = choice->seat.local,
            .ordinal = choice->ordinal,
            .side = job->side ? job->side[first + slot] : 0.0F,
        };
    }
}

/* Who will look for a token's row in an outbox. This rank may want only its scales. */
typedef struct token_readers {
    bool neighbour, own;
} token_readers;

static token_readers list_token(const ty_cpu_lane *lane, const ty_dispatch_job *job, int32_t token,
                                int32_t first_entry)
{
    const ty_plan_view *plan = &job->round.plan;
    token_readers readers = {0};
    for (int32_t slot = 0; slot < plan->top_k; slot++) {
        const ty_choice *choice = &plan->choices[(int64_t)token * plan->top_k + slot];
        int32_t reader = choice->seat.rank;
        if (reader < 0 || slot != ty_cpu_last_slot(choice->slots) ||
            ty_is_remote(lane->ctx, reader))
            continue;
        int32_t index = first_entry + lane->cpu->peers[reader].entries++;
        write_entry(job, ty_entry_at(lane->map, lane->cpu->lanes[reader], lane->rank, index), token,
                    choice);
        *(reader == lane->rank && ty_cpu_skips_outbox(job) ? &readers.own : &readers.neighbour) =
            true;
    }
    return readers;
}

static void write_route_entries(const ty_cpu_lane *lane, const ty_dispatch_job *job,
                                const ty_chunk *chunk)
{
    int64_t top_k = job->round.plan.top_k;
    ty_route_entry *route_entry =
        ty_route_entries_at(&lane->map->remote, lane->ctx->control, lane->index) +
        (chunk->first - chunk->shift) * top_k;
    for (int64_t i = chunk->first * top_k; i < chunk->end * top_k; i++)
        *route_entry++ =
            (ty_route_entry){job->round.plan.choices[i].seat, job->side ? job->side[i] : 0.0F};
}

static void write_scales(const ty_dispatch_job *job, int32_t token, uint8_t *to)
{
    const ty_scales *scales = &job->scales;
    if (job->round.row.num_scales)
        ty_cpu_copy_scales(job, to + job->round.row.scales_offset, 1,
                           scales->at + token * scales->row_stride * job->round.row.scale_bytes,
                           scales->column_stride);
}

static void write_row(const ty_cpu_path *path, const ty_dispatch_job *job, int32_t token,
                      uint8_t *to, bool bypass)
{
    const uint8_t *from = job->rows + (size_t)token * job->input_row_bytes;
    if (job->round.row.scale_group) {
        ty_cpu_cast_row(path, to, to + job->round.row.scales_offset, (const uint16_t *)from,
                        &job->round.row, job->global_scale ? *job->global_scale : 1.0F);
        return;
    }
    path->copy(to, from, job->round.row.bytes, bypass);
    write_scales(job, token, to);
}

/* Copies a token for each of its links. A row is cast only once: `cast` is that, or NULL. */
static void pack_token(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_chunk *chunk,
                       int32_t token, const uint8_t *cast, bool bypass)
{
    int32_t links[TY_MAX_TOP_K];
    for (int32_t i = ty_cpu_links_of(lane, token, links) - 1; i >= 0; i--) {
        if (lane->cpu->peers[links[i]].is_zero_copy)
            continue;
        uint8_t *to = ty_packed_token(lane->call, chunk, lane->cpu->peers[links[i]].packed++);
        if (cast)
            lane->cpu->path->copy(to, cast, job->round.row.pitch, bypass);
        else
            write_row(lane->cpu->path, job, token, to, bypass);
        if (!cast && job->round.row.scale_group)
            cast = to;
    }
}

void ty_cpu_publish(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_chunk *chunk)
{
    int32_t first_entry = ty_first_entry(lane->ctx, lane->rank, chunk);
    const ty_cpu_path *path = lane->cpu->path;
    bool bypass = ty_cpu_should_bypass(chunk->end - chunk->first, job->round.row.bytes);

    for (int32_t rank = 0; rank < lane->ranks; rank++)
        lane->cpu->peers[rank].entries = 0;
    if (ty_route(lane->ctx))
        ty_cpu_place_links(lane, job, chunk);
    for (int32_t token = chunk->first; token < chunk->end; token++) {
        int32_t place = token - chunk->shift;
        uint8_t *outbox = ty_own_row(lane->call, place);
        token_readers readers = list_token(lane, job, token, first_entry);
        if (readers.neighbour)
            write_row(path, job, token, outbox, bypass);
        else if (readers.own)
            write_scales(job, token, outbox);
        if (ty_route(lane->ctx))
            pack_token(lane, job, chunk, token,
                       readers.neighbour && job->round.row.scale_group ? outbox : NULL, bypass);
    }
    if (ty_route(lane->ctx))
        write_route_entries(lane, job, chunk);
    path->drain();
}

/* Neighbours' rows are read where they lie. Each remote owner is asked for its rows in the order of
 * their positions, so walking the indices again tells where the answers go. */
#include "backend/cpu/transfer/pipes.h"

#define AHEAD 8 /* rows that are asked into the cache before their turn */

typedef struct looking {
    const ty_lookup_job *job;
    ty_link *links;
    int32_t refuser;
} looking;

/* Zeros if `from` is NULL. */
static void deliver(const ty_lookup_job *job, uint32_t position, const uint8_t *from)
{
    uint8_t *row = job->rows + (uint64_t)position * job->row_bytes;
    if (from)
        memcpy(row, from, job->row_bytes);
    else
        memset(row, 0, job->row_bytes);
    uint32_t *scales = job->num_scales ? ty_scales_at(job, position) : NULL;
    for (uint32_t i = 0; i < job->num_scales; i++) {
        uint32_t word = 0;
        if (from)
            memcpy(&word, from + job->row_bytes + i * sizeof word, sizeof word);
        scales[i * job->scales.column_stride] = word;
    }
}

/* NULL unless a neighbour has it. */
static const uint8_t *find_row(const ty_transfer *transfer, int32_t ranks, uint32_t position,
                               int32_t *owner)
{
    int64_t index = ty_index_at(&transfer->lookup, position);
    *owner = ty_owner_of(&transfer->lookup, ranks, index);
    if (*owner < 0 || !transfer->storages[*owner])
        return NULL;
    return transfer->storages[*owner] + ty_row_offset(&transfer->lookup, *owner, index);
}

/* Returns the fault of the first index that nobody owns. */
static ty_fault read_island_rows(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    const ty_lookup_job *job = &transfer->lookup;
    ty_fault fault = TY_CPU_NO_FAULT;
    for (uint32_t position = 0; position < job->count; position++) {
        int32_t owner;
        if (position + AHEAD < job->count)
            __builtin_prefetch(find_row(transfer, lane->ranks, position + AHEAD, &owner));
        const uint8_t *row = find_row(transfer, lane->ranks, position, &owner);
        if (owner >= 0 && ty_is_remote_link(ty_links(transfer->link_table), lane->rank, owner))
            continue;
        deliver(job, position, row);
        if (!row && fault.code == TY_FAULT_NONE)
            fault = ty_index_fault(job, lane->ctx, position);
    }
    return fault;
}

/* Moves `position` on to the next index of `owner`. False if there is none. */
static bool seek(const ty_lookup_job *job, int32_t owner, uint64_t *position)
{
    while (*position < job->count && !ty_owns(job, owner, ty_index_at(job, (uint32_t)*position)))
        ++*position;
    return *position < job->count;
}

static bool ask_some(ty_cpu_poll *poll, const looking *l, int32_t owner)
{
    const ty_lookup_job *job = l->job;
    uint64_t *position = &poll->lane->cpu->peers[owner].sent;
    ty_pipe *pipe = &l->links[owner].out[TY_PIPE_ASKS];
    while (seek(job, owner, position)) {
        ty_ask *ask = (ty_ask *)ty_cpu_room_in(poll, owner, pipe);
        if (!ask)
            return false;
        uint32_t rows = 0, most = ty_answer_rows(ty_stored_bytes(job));
        for (; rows < most && seek(job, owner, position); ++*position)
            ask->offsets[rows++] = ty_row_offset(job, owner, ty_index_at(job, (uint32_t)*position));
        ty_cpu_label_chunk(poll, owner, pipe, ty_fill_ask(ask, job, rows), 0);
    }
    return true;
}

static bool take_answers(ty_cpu_poll *poll, looking *l, int32_t owner)
{
    const ty_lookup_job *job = l->job;
    uint64_t *position = &poll->lane->cpu->peers[owner].taken, served = 0;
    ty_pipe *pipe = &l->links[owner].in[TY_PIPE_ANSWERS];
    uint32_t bytes = ty_stored_bytes(job);
    while (seek(job, owner, position)) {
        const uint8_t *row = ty_cpu_chunk_in(poll, owner, pipe, &served);
        if (!row)
            return false;
        for (uint32_t i = 0; i < ty_answer_rows(bytes) && seek(job, owner, position); i++) {
            deliver(job, (uint32_t)(*position)++, served ? row : NULL);
            row += ty_answer_pitch(bytes);
        }
        l->refuser = served ? l->refuser : TY_MAX(l->refuser, owner);
        ty_cpu_free_slot(poll, owner, pipe);
    }
    return true;
}

static bool fetch_some(ty_cpu_poll *poll, void *context)
{
    const ty_cpu_lane *lane = poll->lane;
    looking *l = context;
    bool all = true;
    poll->wakes_for_any = true;
    for (int32_t turn = 1; turn < lane->ranks; turn++) {
        int32_t owner = ty_cpu_in_turn(lane, turn);
        if (!ty_is_remote_link(l->links, lane->rank, owner))
            continue;
        all &= ask_some(poll, l, owner);
        all &= take_answers(poll, l, owner);
    }
    return all;
}

void ty_cpu_look_up(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    looking l = {&transfer->lookup, ty_links(transfer->link_table), -1};
    for (int32_t rank = 0; rank < lane->ranks; rank++)
        lane->cpu->peers[rank].sent = lane->cpu->peers[rank].taken = 0;
    ty_fault fault = read_island_rows(lane, transfer);
    if (!ty_cpu_wait(lane, fetch_some, &l))
        return;
    if (fault.code == TY_FAULT_NONE && l.refuser >= 0)
        fault = ty_fault_of(TY_FAULT_NO_STORAGE, l.refuser, 0, 0, 0);
    if (fault.code != TY_FAULT_NONE)
        ty_cpu_log_fault(lane->ctx, fault);
}

#include "group/buffer.h"

#include "group/connect.h"
#include "group/health.h"
#include "group/late_writes.h"
#include "group/meeting.h"
#include "group/share.h"

/* Lets remote ranks look rows up. After a recovery, GPU memory is registered with the new proxy. */
static void register_for_lookups(ty_group *group, ty_buffer *storage)
{
    const ty_mapping *piece = &storage->shared.pieces[group->ctx.rank];
    if (!group->network.proxy || !(group->options.uses & TY_USE_LOOKUPS))
        return;
    if (!storage->entry.number) {
        storage->entry =
            (ty_registry_entry){.number = storage->number,
                                .on_gpu = !piece->host,
                                .region.at = piece->host ? piece->host : piece->address,
                                .region.bytes = storage->bytes};
        pthread_mutex_lock(&group->registry.lock);
        LIST_INSERT_HEAD(&group->registry.entries, &storage->entry, list);
        pthread_mutex_unlock(&group->registry.lock);
    }
    if (storage->memory == TY_MEMORY_REACHABLE)
        ty_network_register(group, &storage->entry);
}

ty_status ty_buffer_share(ty_group *group, ty_status status, const ty_buffer_request *request,
                          ty_buffer **buffer)
{
    ty_buffer *made = *buffer ? NULL : calloc(1, sizeof *made), *original = request->same_as;
    if (!*buffer && !made)
        status = ty_fail(TY_NO_MEMORY, -1, "no host memory for a buffer");
    ty_share_request share = {.name = request->is_storage ? "storage" : "buffer",
                              .memory = request->memory,
                              .persistent = true,
                              .bytes = request->bytes,
                              .state_bytes = sizeof(ty_buffer_state),
                              .same_as = original ? &original->shared : NULL,
                              .same_rank = original ? original->group->ctx.rank : 0,
                              .with = ty_neighbours(&group->islands, group->ctx.rank)};
    ty_shared shared = {0};
    status = ty_share(group, status, &share, *buffer ? &(*buffer)->shared : &shared);
    if (status != TY_OK) {
        free(made);
        return status;
    }
    if (made) {
        *made = (ty_buffer){.group = group,
                            .number = request->number ? request->number : ++group->buffers_made,
                            .bytes = request->bytes,
                            .memory = request->memory,
                            .is_storage = request->is_storage,
                            .shared = shared};
        LIST_INSERT_HEAD(&group->buffers, made, list);
        __atomic_store_n(&group->ctx.report->has_buffers, 1, __ATOMIC_RELAXED);
        if (made->is_storage)
            ty_late_writes_list(made);
        *buffer = made;
    }
    if (*buffer && request->is_storage)
        register_for_lookups(group, *buffer);
    return TY_OK;
}

/* The one with the lowest number above `after`, or NULL. */
static ty_buffer *next_buffer(const ty_group *group, uint32_t after)
{
    ty_buffer *next = NULL, *buffer;
    LIST_FOREACH(buffer, &group->buffers, list)
        if (buffer->number > after && (!next || buffer->number < next->number))
            next = buffer;
    return next;
}

ty_buffer *ty_buffer_unclaimed(const ty_group *group, bool is_storage)
{
    ty_buffer *old = next_buffer(group, 0);
    while (old && !(old->unclaimed && old->is_storage == is_storage))
        old = next_buffer(group, old->number);
    return old;
}

static ty_status claim(ty_buffer *unclaimed, uint64_t bytes, ty_buffer **buffer)
{
    TY_TRY(ty_check_given("buffer", buffer));
    if (bytes > unclaimed->bytes)
        return TY_REFUSE("bytes is %" PRIu64 ", but a rank that joins gets the group's buffers "
                         "first, and the next has at most %" PRIu64 " on any rank",
                         bytes, unclaimed->bytes);
    unclaimed->unclaimed = false;
    *buffer = unclaimed;
    return TY_OK;
}

ty_status ty_buffer_create(ty_group *group, uint64_t bytes, ty_buffer **buffer)
{
    ty_buffer *none = NULL;
    if (buffer)
        *buffer = NULL;
    TY_TRY(ty_health_check_awake(group));
    ty_buffer *old = ty_buffer_unclaimed(group, false);
    if (old)
        return claim(old, bytes, buffer);
    ty_buffer_request request = {.bytes = bytes, .memory = group->memory};
    ty_meeting_begin(group, group->monitoring.monitor, TY_KIND_BUFFER);
    return ty_meeting_end(group, ty_buffer_share(group, ty_check_given("buffer", buffer), &request,
                                                 buffer ? buffer : &none));
}

/* What a member of the last epoch tells the others about its next buffer. */
typedef struct buffer_info {
    uint64_t bytes;
    uint32_t number; /* UINT32_MAX for none */
    uint32_t made;
    int32_t memory, is_storage;
} buffer_info;

/* Collective. Skips buffers that any such member has destroyed, since no call can use those. */
static ty_status agree_on_next(ty_group *group, buffer_info *next)
{
    const ty_buffer *own = next_buffer(group, next->number);
    buffer_info mine = {0};
    if (group->is_current)
        mine = own ? (buffer_info){own->bytes, own->number, group->buffers_made, own->memory,
                                   own->is_storage}
                   : (buffer_info){.number = UINT32_MAX, .made = group->buffers_made};
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, TY_OK, mine));
    const buffer_info *all = group->bootstrap.payloads;
    uint32_t made = 0; /* ranks differ if one was aborted as the others made a buffer */
    *next = (buffer_info){0};
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++) {
        made = TY_MAX(made, all[rank].made);
        if (all[rank].number > next->number ||
            (all[rank].number == next->number && all[rank].bytes > next->bytes))
            *next = all[rank];
    }
    next->made = made;
    return TY_OK;
}

static ty_status share_again(ty_group *group)
{
    for (buffer_info next = {0};;) {
        TY_TRY(agree_on_next(group, &next));
        group->buffers_made = next.made;
        if (next.number == UINT32_MAX)
            return TY_OK;
        ty_buffer *buffer = next_buffer(group, next.number - 1);
        bool has_it = buffer && buffer->number == next.number;
        buffer = has_it ? buffer : NULL;
        ty_buffer_request request = {has_it ? buffer->bytes : next.bytes, next.memory,
                                     next.is_storage, NULL, next.number};
        TY_TRY(ty_buffer_share(group, TY_OK, &request, &buffer));
        if (!has_it && buffer)
            buffer->unclaimed = !group->is_current;
    }
}

static ty_status reset_buffer(ty_buffer *buffer)
{
    const ty_buffer_state unread = {0};
    TY_TRY(ty_share_drop_excluded(buffer->group, &buffer->shared, sizeof unread));
    return ty_group_copy(buffer->group, buffer->shared.state, &unread, sizeof unread);
}

/* Needed even if no rank joins: a failed admission may have left some pieces unmapped. */
ty_status ty_buffers_renew(ty_group *group, bool admits)
{
    ty_status status = TY_OK;
    for (ty_buffer *buffer = LIST_FIRST(&group->buffers), *next; buffer; buffer = next) {
        next = LIST_NEXT(buffer, list);
        if (buffer->free_deferred)
            ty_buffer_free(buffer);
        else if (status == TY_OK)
            status = reset_buffer(buffer);
    }
    TY_TRY(ty_late_writes_shut_out(group, status, admits));
    return share_again(group);
}

static bool is_in_use(const ty_buffer *buffer)
{
    const ty_group *group = buffer->group;
    for (int32_t lane = 0; lane < group->options.lanes; lane++)
        if (group->calls[lane].pending && group->calls[lane].buffer == buffer)
            return true;
    return false;
}

ty_status ty_buffer_acquire(ty_buffer *buffer, void *stream, void **memory)
{
    TY_TRY(ty_check_given("buffer", buffer));
    TY_TRY(ty_check_given("memory", memory));
    ty_group *group = buffer->group;
    TY_TRY(ty_health_check_awake(group));
    if (is_in_use(buffer))
        return ty_fail(TY_BUSY, -1,
                       "the buffer is busy: a combine from it awaits its receive half");
    ty_acquire_job job = {.round.ctx = group->ctx, .buffer = buffer->shared.state};
    TY_TRY(group->backend->run(group->device, TY_STEP_ACQUIRE, &job, stream, false));
    TY_TRY(ty_health_after_step(group));
    buffer->read.plan = NULL;
    *memory = buffer->shared.pieces[group->ctx.rank].address;
    return TY_OK;
}

void ty_buffer_unregister(ty_buffer *storage)
{
    pthread_mutex_lock(&storage->group->registry.lock);
    if (storage->entry.number)
        LIST_REMOVE(&storage->entry, list);
    storage->entry.number = 0;
    pthread_mutex_unlock(&storage->group->registry.lock);
}

void ty_buffer_free(ty_buffer *buffer)
{
    LIST_REMOVE(buffer, list);
    if (buffer->is_storage)
        ty_late_writes_unlist(buffer);
    ty_buffer_unregister(buffer);
    ty_unshare(buffer->group, &buffer->shared);
    free(buffer);
}

/* A pending receive half will read the buffer, and the host does not learn when that has finished.
 * Such a buffer is freed with its group. */
void ty_buffer_destroy(ty_buffer *buffer)
{
    if (buffer && !is_in_use(buffer))
        ty_buffer_free(buffer);
}

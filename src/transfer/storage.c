#include "transfer/storage.h"

#include "group/health.h"
#include "group/meeting.h"

ty_status ty_storage_locate(const ty_storage *storage, const char *name, const void *data,
                            uint64_t bytes, uint64_t *offset)
{
    const uint8_t *start = storage->buffer.shared.pieces[storage->buffer.group->ctx.rank].address;
    uint64_t size = storage->buffer.bytes;
    *offset = bytes ? (uintptr_t)data - (uintptr_t)start : 0;
    if (*offset <= size && bytes <= size - *offset)
        return TY_OK;
    return TY_REFUSE("%s has %" PRIu64
                     " bytes at %p, but must lie in the storage, which has %" PRIu64 " at %p",
                     name, bytes, data, size, (const void *)start);
}

static ty_status read_alias(const ty_group *group, const ty_storage_options *options,
                            ty_buffer_request *request)
{
    ty_buffer *other = &options->same_as->buffer;
    if (options->bytes || options->memory)
        return TY_REFUSE("options.same_as is set, so options.bytes and options.memory must be 0");
    if (other->group->backend != group->backend ||
        other->group->options.device_index != group->options.device_index)
        return TY_REFUSE("options.same_as lies on another device than this group's");
    *request = (ty_buffer_request){other->bytes, other->memory, true, other, 0};
    return TY_OK;
}

static ty_status choose_memory(const ty_group *group, int32_t wanted, int32_t *memory)
{
    const int32_t *memories = group->backend->memories;
    TY_TRY(ty_check_range("options.memory", wanted, 0, TY_MEMORY_HOST));
    if (wanted && wanted != memories[0] && wanted != memories[1])
        return ty_fail(TY_UNAVAILABLE, -1,
                       "options.memory is %d, which this device lacks; leave it 0", wanted);
    *memory = !wanted || wanted == group->info.window_memory ? group->memory : wanted;
    if (*memory == TY_MEMORY_DEVICE && group->options.uses & TY_USE_LOOKUPS &&
        group->info.network_memory == TY_MEMORY_DEVICE)
        *memory = TY_MEMORY_REACHABLE;
    return TY_OK;
}

static ty_status read_options(const ty_group *group, const ty_storage_options *given,
                              ty_buffer_request *request)
{
    ty_storage_options options;
    TY_TRY(ty_read_struct("options", given, &options, sizeof options));
    request->bytes = options.bytes;
    TY_TRY(options.same_as ? read_alias(group, &options, request)
                           : choose_memory(group, options.memory, &request->memory));
    if (request->bytes > TY_MAX_BYTES)
        return ty_fail(TY_NO_MEMORY, -1, "options.bytes is %" PRIu64 ", which is more than 2^48",
                       request->bytes);
    if (group->memory == TY_MEMORY_FABRIC && group->hosts.count > 1 &&
        request->memory != TY_MEMORY_FABRIC)
        return ty_fail(
            TY_UNAVAILABLE, -1,
            "NVLink joins this group's hosts, and reaches only storage that such a group "
            "has made in the GPUs' memory");
    return TY_OK;
}

/* Collective. */
static ty_status agree_on(ty_group *group, ty_status status, const ty_buffer_request *request)
{
    struct wanted {
        uint64_t bytes, memory;
    } mine = {request->bytes, (uint64_t)request->memory};
    TY_TRY(TY_ALL_GATHER(&group->bootstrap, status, mine));
    int32_t lowest = group->islands.members[0];
    const struct wanted *all = group->bootstrap.payloads, first = all[lowest];
    for (int32_t rank = lowest + 1; rank < group->bootstrap.ranks; rank++) {
        struct wanted its = all[rank];
        if (!group->excluded[rank] && (its.bytes != first.bytes || its.memory != first.memory))
            return ty_fail(TY_MISMATCH, rank,
                           "rank %d wants a storage of %" PRIu64 " bytes in %s memory, and rank %d "
                           "one of %" PRIu64 " in %s memory",
                           rank, its.bytes, its.memory == TY_MEMORY_HOST ? "host" : "device",
                           lowest, first.bytes, first.memory == TY_MEMORY_HOST ? "host" : "device");
    }
    return TY_OK;
}

/* Collective. */
static ty_status share(ty_group *group, ty_status status, const ty_buffer_request *request,
                       ty_buffer **made)
{
    TY_TRY(agree_on(group, status, request));
    TY_TRY(ty_buffer_share(group, TY_OK, request, made));
    /* No rank may look a row up before every proxy can serve it. */
    status = ty_bootstrap_barrier(&group->bootstrap, TY_OK);
    if (status != TY_OK)
        ty_storage_destroy((ty_storage *)*made);
    return status;
}

static ty_status claim(ty_buffer *unclaimed, const ty_buffer_request *request)
{
    if (request->same_as || request->bytes != unclaimed->bytes ||
        request->memory != unclaimed->memory)
        return TY_REFUSE("a rank that joins gets the group's storages first, and the next has "
                         "%" PRIu64 " bytes of its own in %s memory",
                         unclaimed->bytes, unclaimed->memory == TY_MEMORY_HOST ? "host" : "device");
    unclaimed->unclaimed = false;
    return TY_OK;
}

ty_status ty_storage_create(ty_group *group, const ty_storage_options *options,
                            ty_storage **storage, void **memory)
{
    ty_buffer_request request = {.is_storage = true};
    if (storage)
        *storage = NULL;
    TY_TRY(ty_health_check_awake(group));
    ty_status status = read_options(group, options, &request);
    if (status == TY_OK && (!storage || !memory))
        status = TY_REFUSE("%s is NULL", storage ? "memory" : "storage");
    ty_buffer *made = ty_buffer_unclaimed(group, true);
    if (made) {
        TY_TRY(status);
        TY_TRY(claim(made, &request));
    } else {
        ty_meeting_begin(group, group->monitoring.monitor, TY_KIND_STORAGE);
        TY_TRY(ty_meeting_end(group, share(group, status, &request, &made)));
    }
    if (storage && memory && made) {
        *storage = (ty_storage *)made;
        *memory = made->shared.pieces[group->ctx.rank].address;
    }
    return TY_OK;
}

/* A posted write cannot be cancelled, so registered memory is kept as long as the proxy. */
void ty_storage_destroy(ty_storage *storage)
{
    if (!storage)
        return;
    ty_buffer *buffer = &storage->buffer;
    ty_buffer_unregister(buffer);
    buffer->free_deferred = buffer->entry.nic_reads;
    if (!buffer->free_deferred)
        ty_buffer_free(buffer);
}

#include "group/share.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "group/health.h"
#include "group/host_memory.h"
#include "os/descriptors.h"

#define MAX_PIECE_BYTES (1ULL << 62)
#define PAGE 4096U

/* What a rank tells the others about its piece. */
typedef struct piece_info {
    uint64_t bytes;
    ty_contact contact;
    ty_memory_name name;
} piece_info;

typedef struct sharing {
    ty_group *group;
    const ty_share_request *request;
    ty_shared *shared;
    int listener;
} sharing;

static ty_status alias_piece(const sharing *s, ty_mapping *piece)
{
    ty_shared *shared = s->shared, *original = s->request->same_as;
    if (!original->refs && (original->refs = malloc(sizeof *original->refs)))
        *original->refs = 1;
    if (!original->refs)
        return ty_fail(TY_NO_MEMORY, -1, "out of memory");
    shared->fd = original->has_fd ? fcntl(original->fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (original->has_fd && shared->fd < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot duplicate a descriptor: %s", strerror(errno));
    shared->has_fd = original->has_fd;
    shared->refs = original->refs;
    __atomic_add_fetch(shared->refs, 1, __ATOMIC_RELAXED);
    *piece = original->pieces[s->request->same_rank];
    return TY_OK;
}

static uint64_t rounded(const sharing *s, uint64_t bytes)
{
    uint64_t granule =
        s->request->host_only ? PAGE : TY_MAX(s->group->device->granule, TY_WINDOW_GRANULE);
    return bytes > MAX_PIECE_BYTES ? bytes : ty_align(TY_MAX(bytes, 1), granule);
}

static ty_status create_piece(sharing *s, uint64_t bytes)
{
    ty_shared *shared = s->shared;
    ty_mapping *piece = &shared->pieces[s->group->bootstrap.rank];
    if (s->request->persistent && piece->address)
        return TY_OK;
    if (s->request->same_as)
        return alias_piece(s, piece);
    if ((s->group->hooks.fail_allocation && !s->request->host_only) || bytes > MAX_PIECE_BYTES)
        return ty_fail(TY_NO_MEMORY, -1, "out of memory");
    shared->fd = -1;
    TY_TRY(shared->backend->create(s->group->device, s->request->memory, bytes,
                                   rounded(s, TY_MAX(bytes, s->request->reach)), piece,
                                   &shared->fd));
    shared->has_fd = shared->fd >= 0;
    return TY_OK;
}

static void unmap_piece(ty_group *group, ty_shared *shared, int32_t rank)
{
    if (shared->pieces[rank].address)
        shared->backend->unmap(group->device, &shared->pieces[rank]);
}

static void unmap_peers(ty_group *group, ty_shared *shared)
{
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        if (rank != group->bootstrap.rank)
            unmap_piece(group, shared, rank);
}

static void release_sink(const ty_group *group, ty_shared *shared)
{
    if (shared->sink)
        group->backend->release(group->device, shared->sink);
    shared->sink = NULL;
}

static void close_descriptor(ty_shared *shared)
{
    if (shared->has_fd)
        close(shared->fd);
    shared->has_fd = false;
}

static ty_status prepare(sharing *s, piece_info *mine)
{
    ty_shared *shared = s->shared;
    int32_t ranks = s->group->bootstrap.ranks, me = s->group->bootstrap.rank;
    shared->backend = s->request->host_only ? &ty_cpu_backend : s->group->backend;
    if (!shared->pieces)
        shared->pieces = calloc((size_t)ranks, sizeof *shared->pieces);
    if (!shared->pieces)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a table of %d ranks", ranks);
    unmap_peers(s->group, shared);

    uint64_t bytes = s->request->bytes;
    mine->bytes = rounded(s, bytes);
    ty_status status = create_piece(s, mine->bytes);
    if (status != TY_OK)
        return ty_fail(status, -1, "cannot make a %s of %" PRIu64 " bytes: %s", s->request->name,
                       bytes, ty_error_message());
    mine->name = shared->pieces[me].name;
    bool passes_descriptors = s->request->with.count > 1 && s->request->memory != TY_MEMORY_FABRIC;
    return passes_descriptors ? ty_descriptors_listen(&mine->contact, &s->listener) : TY_OK;
}

static ty_status map_piece(void *context, int32_t index, int fd)
{
    sharing *s = context;
    int32_t peer = s->request->with.at[index];
    ty_group *group = s->group;
    const piece_info *theirs = (const piece_info *)group->bootstrap.payloads + peer;

    ty_mapping piece = {0};
    int32_t memory = s->request->memory;
    ty_status status;
    if (group->hooks.fail_peer_access && (memory == TY_MEMORY_DEVICE || memory == TY_MEMORY_FABRIC))
        status = ty_fail(TY_UNAVAILABLE, -1, "no peer access");
    else if (memory == TY_MEMORY_FABRIC)
        status = group->backend->map_named(group->device, theirs->bytes, &theirs->name, &piece);
    else
        status = s->shared->backend->map(group->device, memory, theirs->bytes, fd, &piece);
    if (status != TY_OK)
        return ty_fail(status, -1, "cannot map the %s of rank %d: %s", s->request->name, peer,
                       ty_error_message());
    s->shared->pieces[peer] = piece;
    return TY_OK;
}

static int gives_up(void *context)
{
    return ty_health_should_restart(((sharing *)context)->group);
}

static ty_status map_pieces(sharing *s)
{
    const ty_bootstrap *bootstrap = &s->group->bootstrap;
    ty_ranks with = s->request->with;
    bool by_name = s->request->memory == TY_MEMORY_FABRIC;
    ty_contact contacts[TY_MAX_RANKS];
    int32_t me = 0;
    for (int32_t i = 0; i < with.count; i++) {
        contacts[i] = ((const piece_info *)bootstrap->payloads)[with.at[i]].contact;
        me = with.at[i] == bootstrap->rank ? i : me;
        if (by_name && with.at[i] != bootstrap->rank)
            TY_TRY(map_piece(s, i, -1));
    }
    if (by_name)
        return TY_OK;
    /* A meeting's monitor names a rank that is dead or frozen, so any other is only slow. */
    const ty_meeting *meeting = &s->group->meeting;
    uint64_t timeout_ns = meeting->monitor ? meeting->patience_ns : s->group->ctx.timeout_ns;
    return ty_descriptors_exchange(&(ty_exchange){.rank = me,
                                                  .ranks = with.count,
                                                  .names = with.at,
                                                  .contacts = contacts,
                                                  .listener = s->listener,
                                                  .offer = s->shared->fd,
                                                  .timeout_ns = timeout_ns,
                                                  .take = map_piece,
                                                  .interrupted = gives_up,
                                                  .context = s});
}

static ty_status write_table(const ty_group *group, ty_shared *shared, size_t before)
{
    uint8_t *addresses[TY_MAX_RANKS];
    size_t table = (size_t)group->bootstrap.ranks * sizeof *addresses;
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        addresses[rank] = group->excluded[rank] ? shared->sink : shared->pieces[rank].address;
    if (!shared->state)
        TY_TRY(group->backend->allocate(group->device, before + table, &shared->state));
    return ty_group_copy(group, (uint8_t *)shared->state + before, addresses, table);
}

/* Kernels write to an excluded rank as to any other, to save a branch. The sink takes those
 * writes. */
static ty_status upload_addresses(const sharing *s)
{
    const ty_group *group = s->group;
    if (s->request->host_only)
        return TY_OK;
    release_sink(group, s->shared);
    if (s->request->sink_bytes && group->info.num_excluded)
        TY_TRY(group->backend->allocate(group->device, s->request->sink_bytes, &s->shared->sink));
    return write_table(group, s->shared, s->request->state_bytes);
}

ty_status ty_share(ty_group *group, ty_status status, const ty_share_request *request,
                   ty_shared *shared)
{
    sharing s = {.group = group, .request = request, .shared = shared, .listener = -1};
    piece_info mine = {0};
    bool is_new = !shared->pieces;
    if (request->memory == TY_MEMORY_HOST) {
        bool has_it = request->same_as || (request->persistent && !is_new);
        TY_TRY(ty_host_memory_check(&group->bootstrap, status, request->name,
                                    has_it ? 0 : TY_MAX(request->bytes, 1)));
    }
    if (status == TY_OK)
        status = prepare(&s, &mine);
    status = TY_ALL_GATHER(&group->bootstrap, status, mine);

    bool offered = status == TY_OK && shared->pieces;
    if (offered)
        status = map_pieces(&s);
    if (s.listener >= 0)
        close(s.listener);
    if (!request->persistent)
        close_descriptor(shared);
    if (offered)
        status = ty_bootstrap_barrier(&group->bootstrap,
                                      status == TY_OK ? upload_addresses(&s) : status);

    if (status != TY_OK && is_new)
        ty_unshare(group, shared);
    return status;
}

ty_status ty_share_drop_excluded(ty_group *group, ty_shared *shared, size_t state_bytes)
{
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        if (group->excluded[rank])
            unmap_piece(group, shared, rank);
    return write_table(group, shared, state_bytes);
}

ty_status ty_share_vacate(ty_group *group, ty_shared *shared)
{
    if (!shared->pieces)
        return TY_OK;
    unmap_peers(group, shared);
    release_sink(group, shared);
    return shared->backend->vacate(group->device, &shared->pieces[group->bootstrap.rank]);
}

void ty_unshare(ty_group *group, ty_shared *shared)
{
    /* Pairs with the other holders' decrements, which may be in other threads. */
    if (shared->pieces && shared->refs && __atomic_sub_fetch(shared->refs, 1, __ATOMIC_ACQ_REL) > 0)
        shared->pieces[group->bootstrap.rank] = (ty_mapping){0};
    else
        free(shared->refs);
    if (shared->state)
        group->backend->release(group->device, shared->state);
    release_sink(group, shared);
    for (int32_t rank = 0; shared->pieces && rank < group->bootstrap.ranks; rank++)
        unmap_piece(group, shared, rank);
    close_descriptor(shared);
    free(shared->pieces);
    *shared = (ty_shared){0};
}

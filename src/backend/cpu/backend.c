/* The CPU's entries in the back-end table. Its device memory is the host's. */
#include <fenv.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "backend/cpu/common/progress.h"
#include "backend/cpu/common/wait_stats.h"
#include "backend/cpu/transfer/transfer.h"
#include "os/error.h"
#include "os/shared_memory.h"

static ty_status describe(int32_t index, const ty_cpu_path *path, ty_device_info *info)
{
    if (index != 0)
        return ty_fail(TY_UNAVAILABLE, -1,
                       "there is no CPU device %" PRId32 ": all of a host's cores are device 0",
                       index);
    struct utsname host;
    uname(&host);
    *info = TY_INIT(ty_device_info, .memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) *
                                                    (uint64_t)sysconf(_SC_PAGESIZE));
    (void)snprintf(info->name, sizeof info->name, "%s CPU, %ld threads", host.machine,
                   sysconf(_SC_NPROCESSORS_ONLN));
    (void)snprintf(info->path, sizeof info->path, "%s", path->name);
    return TY_OK;
}

static ty_status query(int32_t index, ty_device_info *info)
{
    return describe(index, ty_cpu_find_path(NULL), info);
}

static ty_status allocate(ty_device *device, uint64_t bytes, void **memory)
{
    (void)device;
    *memory = calloc(1, bytes);
    if (!*memory)
        return ty_fail(TY_NO_MEMORY, -1, "cannot allocate %" PRIu64 " bytes of host memory", bytes);
    return TY_OK;
}

static void release(ty_device *device, void *memory)
{
    (void)device;
    free(memory);
}

static ty_status copy(ty_device *device, void *to, const void *from, uint64_t bytes)
{
    (void)device;
    memcpy(to, from, bytes);
    return TY_OK;
}

static ty_status open_device(const ty_group_options *options, const ty_hooks *hooks,
                             ty_device **device)
{
    const ty_cpu_path *path = ty_cpu_find_path(hooks->path);
    if (!path)
        return ty_fail(TY_UNAVAILABLE, -1, "this CPU has no path \"%s\"; its best is \"%s\"",
                       hooks->path, ty_cpu_find_path(NULL)->name);
    ty_device_info info;
    TY_TRY(describe(options->device_index, path, &info));

    void *memory = NULL;
    TY_TRY(allocate(NULL, sizeof(ty_cpu) + sizeof(ty_report), &memory));
    ty_cpu *cpu = memory;
    cpu->device.info = info;
    cpu->device.report = (ty_report *)(cpu + 1);
    cpu->path = path;
    cpu->interrupted = options->interrupted;
    cpu->context = options->context;
    *device = &cpu->device;
    return TY_OK;
}

static ty_status start(ty_device *device, const ty_rank_context *ctx, int32_t sharers,
                       int32_t colocated, int32_t *sms)
{
    (void)colocated;
    ty_cpu *cpu = (ty_cpu *)device;
    uint64_t ranks = (uint64_t)ctx->map.ranks, experts = (uint64_t)ctx->map.local_experts;
    void *scratch = NULL;
    TY_TRY(allocate(device,
                    ranks * (sizeof *cpu->peers + sizeof *cpu->lanes + sizeof *cpu->charges) +
                        experts * sizeof *cpu->totals + ranks * experts * sizeof *cpu->bases,
                    &scratch));
    cpu->peers = scratch;
    cpu->lanes = (uint8_t **)(cpu->peers + ranks);
    cpu->charges = (ty_cpu_charge *)(cpu->lanes + ranks);
    cpu->totals = (int64_t *)(cpu->charges + ranks);
    cpu->bases = (int32_t *)(cpu->totals + experts);
    cpu->spin_ns = ty_cpu_spin_ns(ty_route(ctx) ? 2 * sharers : sharers);
    *sms = 0;
    return TY_OK;
}

static void stop(ty_device *device, const ty_rank_context *ctx)
{
    (void)device;
    if (!ctx->state->failed)
        ty_cpu_leave_notice(ctx, ty_notice_closed(ctx->rank));
}

static ty_status restart(ty_device *device)
{
    ((ty_cpu *)device)->zero_copy_pending = false;
    return TY_OK;
}

static void close_device(ty_device *device)
{
    ty_cpu *cpu = (ty_cpu *)device;
    free(cpu->peers);
    free(cpu);
}

static ty_status map(ty_device *device, int32_t memory, uint64_t bytes, int fd, ty_mapping *mapping)
{
    (void)device, (void)memory;
    void *address = NULL;
    TY_TRY(ty_shared_memory_map_once(fd, bytes, &address));
    *mapping = (ty_mapping){.address = address, .host = address, .bytes = bytes};
    return TY_OK;
}

/* The owner has a mapping to itself, so that moving it leaves other threads with the old memory. */
static ty_status create(ty_device *device, int32_t memory, uint64_t bytes, uint64_t reach,
                        ty_mapping *mapping, int *fd)
{
    (void)device, (void)memory;
    (void)reach; /* nothing but the rank context holds the address */
    void *address = NULL;
    int file = -1;
    TY_TRY(ty_shared_memory_create(bytes, &file));
    ty_status status = ty_shared_memory_map(file, bytes, &address);
    if (status != TY_OK) {
        close(file);
        return status;
    }
    if (mapping->address)
        ty_shared_memory_unmap(mapping->address, mapping->bytes);
    *mapping = (ty_mapping){.address = address, .host = address, .bytes = bytes};
    *fd = file;
    return TY_OK;
}

static ty_status move(ty_device *device, int32_t memory, ty_mapping *mapping, int *fd)
{
    ty_mapping fresh = {0};
    uint64_t bytes = mapping->bytes;
    TY_TRY(create(device, memory, bytes, bytes, &fresh, fd));
    memcpy(fresh.host, mapping->host, bytes);
    ty_status status = ty_shared_memory_map_again(fresh.host, bytes, bytes, &mapping->host);
    ty_shared_memory_unmap(fresh.host, bytes);
    if (status != TY_OK)
        close(*fd);
    return status;
}

static ty_status vacate(ty_device *device, ty_mapping *mapping)
{
    (void)device;
    return ty_shared_memory_vacate(mapping->host, mapping->bytes);
}

static void unmap(ty_device *device, ty_mapping *mapping)
{
    (void)device;
    ty_shared_memory_unmap(mapping->address, mapping->bytes);
    *mapping = (ty_mapping){0};
}

static void acquire(ty_cpu *cpu, const ty_acquire_job *job)
{
    ty_round read = job->round;
    read.params[TY_PARAM_KIND] = TY_KIND_COMBINE;
    read.lane = job->buffer ? job->buffer->lane : read.lane;
    ty_cpu_lane lane = ty_cpu_lane_of(cpu, &read);
    if (!job->buffer) {
        ty_cpu_start_driving(&lane);
        ty_cpu_await_finishers(&lane);
    } else if (job->buffer->used) {
        ty_cpu_await_readers(&lane, job->buffer->round);
    }
}

/* Both kinds of job start with their ty_round. */
static void run_half(ty_cpu *cpu, ty_step step, const void *job)
{
    const ty_round *round = job;
    ty_cpu_lane lane = ty_cpu_lane_of(cpu, round);
    ty_cpu_open_step(&lane, step);
    ty_cpu_start_driving(&lane);
    switch (step) {
    case TY_STEP_DISPATCH_SEND: ty_cpu_dispatch_send(&lane, job); break;
    case TY_STEP_DISPATCH_COUNTS: ty_cpu_dispatch_counts(&lane, job); break;
    case TY_STEP_DISPATCH_RECEIVE: ty_cpu_dispatch_receive(&lane, job); break;
    case TY_STEP_COMBINE_SEND: ty_cpu_combine_send(&lane, job); break;
    default: ty_cpu_combine_receive(&lane, job); break;
    }
    ty_cpu_close_step(&lane, step, round);
}

/* The caller may flush denormals, round another way, or trap. None of that may reach a row. */
static void enter(fenv_t *callers)
{
    fegetenv(callers);
    fesetenv(FE_DFL_ENV);
}

static ty_status leave(ty_device *device, const fenv_t *callers, bool more)
{
    ty_cpu_park((ty_cpu *)device, more);
    fesetenv(callers);
    return TY_OK;
}

static ty_status run(ty_device *device, ty_step step, const void *job, void *stream, bool more)
{
    (void)stream;
    fenv_t callers;
    enter(&callers);
    if (step == TY_STEP_ACQUIRE)
        acquire((ty_cpu *)device, job);
    else
        run_half((ty_cpu *)device, step, job);
    return leave(device, &callers, more);
}

static ty_status transfer(ty_device *device, ty_transfer_step step, const ty_transfer_job *job,
                          void *stream, bool more)
{
    (void)stream;
    if (step == TY_STEP_COPY)
        return copy(device, job->transfer.copy.to, job->transfer.copy.from,
                    job->transfer.copy.bytes);
    fenv_t callers;
    enter(&callers);
    ty_cpu_transfer((ty_cpu *)device, step, job);
    return leave(device, &callers, more);
}

static ty_status is_capturing(ty_device *device, void *stream, bool *capturing)
{
    (void)device, (void)stream;
    *capturing = false;
    return TY_OK;
}

static ty_status is_idle(ty_device *device, void *stream, bool *idle)
{
    (void)device, (void)stream;
    *idle = true;
    return TY_OK;
}

const ty_backend ty_cpu_backend = {
    .synchronous = true,
    /* These suit narrow rows. ty_cpu_cached_tokens shortens the rings of wide ones. */
    .chunking = {.batch_tokens = 32, .chunk_tokens = {256, 256}, .ring_tokens = {1024, 1024}},
    .memories = {TY_MEMORY_HOST},
    .query = query,
    .open = open_device,
    .start = start,
    .stop = stop,
    .restart = restart,
    .close = close_device,
    .create = create,
    .move = move,
    .vacate = vacate,
    .map = map,
    .unmap = unmap,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .run = run,
    .transfer = transfer,
    .wake = ty_cpu_wake,
    .is_capturing = is_capturing,
    .is_idle = is_idle,
};

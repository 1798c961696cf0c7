/* All ranks make a burst of transfers at once, between two barriers. The longest time of any rank
 * then spans the first one's start and the last one's end, however the device schedules them. The
 * time of two barriers with nothing in between is taken off.
 *
 * That takes off too much where ranks end at different times, since the early ones enter the
 * barrier meanwhile. A single copy on a shared GPU would seem faster than its memory. A burst
 * shares out the error. */
#include <stdlib.h>
#include <string.h>

#include "cli/transfers.h"

#define MAP_BYTES (64U << 10) /* enough for any map of replicas */
#define QUEUEING_NS 4000000   /* a head start for the host, whose launches are not to be timed */

/* Shared by the ranks and their parent, even as processes. */
typedef struct session {
    const cli_transfer_options *options;
    cli_progress progress; /* rank 0 alone touches this and the result */
    cli_transfer_result result;
} session;

typedef struct runner {
    cli_transfer_rank buffers; /* first, so that a step can find the rest */
    cli_flush flush;
    rig_event *start, *end;
    const void *copy_from;
    uint64_t copy_bytes;
} runner;

static ty_group *create_group(cli_transfer_rank *p, uint32_t uses, uint64_t room, int32_t messages)
{
    const cli_transfer_options *o = p->options;
    int32_t rank = p->self->rank,
            partners[] = {(rank + 1) % o->ranks, (rank + o->ranks - 1) % o->ranks};
    bool shares_gpu = o->device == TY_DEVICE_CUDA && o->ranks > o->devices; /* as in the bench */
    ty_group_options options = TY_INIT(
        ty_group_options, .rank = rank, .ranks = o->ranks, .device = o->device,
        .device_index = rank % o->devices, .sms = shares_gpu && !o->sms ? INT32_MAX : o->sms,
        .island_ranks = o->hosts > 1 ? (o->ranks + o->hosts - 1) / o->hosts : 0,
        .all_gather = rig_all_gather, .interrupted = rig_interrupted, .context = p->self,
        .stream = p->stream, .uses = uses, .message_bytes = room, .messages = messages,
        .partners = partners, .num_partners = 2);
    ty_group *group = NULL;
    rig_require(ty_group_create_hooked(&options, &o->hooks, &group), "creating a group");
    return group;
}

static float *create_storage(cli_transfer_rank *p, int32_t memory, ty_storage **storage)
{
    void *at = NULL;
    rig_require(ty_storage_create(
                    p->group,
                    &TY_INIT(ty_storage_options, .memory = memory, .bytes = p->options->bytes),
                    storage, &at),
                "creating a storage");
    return at;
}

static void stop_kernels(rig_rank *self)
{
    cli_transfer_rank *p = self->user;
    ty_group_abort(p->group);
    ty_group_abort(p->narrow);
    p->device->drain();
}

static void set_up(runner *r, rig_rank *self, const cli_transfer_options *o)
{
    const rig_device *device = rig_device_open(o->device, self->rank % o->devices);
    cli_transfer_rank *p = &r->buffers;
    *p = (cli_transfer_rank){.self = self,
                             .options = o,
                             .device = device,
                             .stream = device->stream_create(),
                             .in = device->allocate(o->bytes),
                             .out = device->allocate(o->bytes),
                             .scales = device->allocate(o->bytes),
                             .indices = device->allocate(
                                 o->bytes / (uint64_t)o->row_bytes * sizeof(int32_t) + MAP_BYTES),
                             .scratch = rig_calloc(o->bytes, 1)};
    self->user = p;
    self->on_failure = stop_kernels;
    r->start = device->event_create();
    r->end = device->event_create();
    cli_flush_create(&r->flush, device, o->flush_bytes, p->stream);
    rig_barrier(self);
    p->group = create_group(p, TY_USE_COLLECTIVES | TY_USE_LOOKUPS, o->bytes, o->burst);
    p->narrow = create_group(p, 0, o->room, 1);
    p->stored = create_storage(p, 0, &p->storage);
    if (o->device == TY_DEVICE_CUDA)
        p->stored_on_host = create_storage(p, TY_MEMORY_HOST, &p->host_storage);
}

static void tear_down(runner *r)
{
    cli_transfer_rank *p = &r->buffers;
    rig_barrier(p->self);
    p->self->on_failure = NULL;
    ty_group_destroy(p->narrow);
    ty_group_destroy(p->group);
    cli_flush_destroy(&r->flush);
    p->device->event_destroy(r->end);
    p->device->event_destroy(r->start);
    void *const arrays[] = {p->in, p->out, p->scales, p->indices};
    for (size_t i = 0; i < CLI_COUNT(arrays); i++)
        p->device->release(arrays[i]);
    free(p->scratch);
    p->device->stream_destroy(p->stream);
}

/* ---- Runs ----------------------------------------------------------------------------------- */

/* A copy may be longer than the arrays. */
static void bare_copy(cli_transfer_rank *p)
{
    const runner *r = (const runner *)p;
    const void *sources[] = {r->copy_from, p->stored};
    void *targets[] = {p->out, p->scales};
    for (uint64_t done = 0, lap = 0; done < r->copy_bytes; done += p->options->bytes, lap++)
        p->device->copy(targets[lap % 2], sources[lap % 2],
                        TY_MIN(r->copy_bytes - done, p->options->bytes), p->stream);
}

static void take(cli_transfer_rank *p, cli_transfer_step step, int32_t times)
{
    for (int32_t i = 0; step && i < times; i++)
        step(p);
}

static void settle(cli_transfer_rank *p)
{
    rig_require(ty_group_synchronize(p->group, p->stream), "a transfer");
    rig_require(ty_group_check(p->narrow), "a transfer");
    rig_barrier(p->self);
}

/* Collective. All ranks get the longest time. */
static double run_burst(runner *r, const cli_transfer *transfer, int32_t burst)
{
    cli_transfer_rank *p = &r->buffers;
    take(p, transfer->before, burst);
    settle(p);
    if (p->device->kind == TY_DEVICE_CUDA)
        cli_gpu_hold(&r->flush.reader, QUEUEING_NS, p->stream);
    cli_flush_run(&r->flush, p->stream);
    rig_require(ty_barrier(p->group, p->stream), "barrier");
    p->device->record(r->start, p->stream);
    take(p, transfer->run, burst);
    rig_require(ty_barrier(p->group, p->stream), "barrier");
    p->device->record(r->end, p->stream);
    settle(p);
    take(p, transfer->after, burst);
    settle(p);

    double seconds = p->device->seconds_between(r->start, r->end), all[TY_MAX_RANKS];
    if (rig_all_gather(p->self, &seconds, all, sizeof seconds) != 0)
        rig_fail("another rank failed");
    for (int32_t rank = 0; rank < p->self->ranks; rank++)
        seconds = TY_MAX(seconds, all[rank]);
    return seconds;
}

static cli_times time_runs(runner *r, const cli_transfer *transfer, double overhead)
{
    int32_t burst = transfer->run ? r->buffers.options->burst : 1;
    int32_t runs = cli_runs_for(r->buffers.options->iterations, run_burst(r, transfer, burst));
    double *seconds = rig_calloc((size_t)runs, sizeof *seconds);
    for (int32_t run = 0; run < runs; run++) {
        double all = run_burst(r, transfer, burst);
        all -= all > 2 * overhead ? overhead : 0; /* else that is mostly noise */
        seconds[run] = all / burst;
    }
    cli_times times = cli_times_of(seconds, runs);
    free(seconds);
    return times;
}

static uint64_t count_wrong(runner *r, const cli_transfer *transfer)
{
    cli_transfer_rank *p = &r->buffers;
    cli_transfer_fill(p);
    take(p, transfer->prepare, 1);
    run_burst(r, transfer, 1);
    uint64_t wrong = transfer->count_wrong(p), all[TY_MAX_RANKS];
    if (rig_all_gather(p->self, &wrong, all, sizeof wrong) != 0)
        rig_fail("another rank failed");
    for (int32_t rank = 0; rank < p->self->ranks; rank++)
        wrong += rank == p->self->rank ? 0 : all[rank];
    return wrong;
}

/* Over loopback a table has to lie in the host's memory, which is all that a CPU has. */
bool cli_transfer_is_wanted(const cli_transfer_options *o, const cli_transfer *transfer)
{
    bool on_gpu = o->device == TY_DEVICE_CUDA;
    if (o->only && strcmp(o->only, transfer->name) != 0)
        return false;
    if (transfer->from_host)
        return on_gpu;
    return !on_gpu || o->hosts == 1 || strncmp(transfer->name, "lookup", 6) != 0;
}

/* The driver may drain the GPU to load a copy's code, so a first one runs while no kernel waits. */
static void measure(runner *r, int which, cli_transfer_result *result)
{
    const cli_transfer *transfer = &cli_transfer_list[which];
    cli_transfer_rank *p = &r->buffers;
    r->copy_from = transfer->from_host ? p->stored_on_host : p->in;
    r->copy_bytes = (uint64_t)transfer->copied(p->options) / TY_LINE * TY_LINE;
    bare_copy(p);
    settle(p);
    result->wrong[which] = count_wrong(r, transfer);
    result->times[which] = time_runs(r, transfer, result->barrier.median);
    result->copies[which] = time_runs(r, &(cli_transfer){.run = bare_copy}, result->barrier.median);
}

static void run_rank(rig_rank *self)
{
    session *shared = self->argument;
    cli_transfer_result result = {.group = {.size = sizeof result.group}};
    runner r = {0};
    set_up(&r, self, shared->options);
    rig_require(ty_group_get_info(r.buffers.group, &result.group), "describing the group");
    result.barrier = time_runs(&r, &(cli_transfer){0}, 0);
    for (int which = 0; which < CLI_TRANSFERS; which++) {
        if (!cli_transfer_is_wanted(shared->options, &cli_transfer_list[which]))
            continue;
        if (self->rank == 0)
            cli_progress_show(&shared->progress, "timing %s", cli_transfer_list[which].name);
        measure(&r, which, &result);
    }
    if (self->rank == 0)
        shared->result = result;
    tear_down(&r);
}

bool cli_transfers_measure(const cli_transfer_options *options, cli_transfer_result *result,
                           char message[RIG_MESSAGE_BYTES])
{
    session *shared = rig_share(sizeof *shared);
    shared->options = options;
    shared->progress = cli_progress_start();
    bool ok = rig_run(options->ranks, options->processes, run_rank, shared, message);
    cli_progress_end(&shared->progress);
    *result = shared->result;
    rig_unshare(shared, sizeof *shared);
    return ok;
}

#include "group/create.h"

#include <stdio.h>
#include <string.h>

#include "group/agree.h"
#include "group/announce.h"
#include "group/buffer.h"
#include "group/connect.h"
#include "group/health.h"
#include "group/limits.h"
#include "group/meeting.h"
#include "group/monitoring.h"
#include "group/pipes.h"
#include "group/placement.h"
#include "group/profile.h"
#include "group/resume.h"
#include "group/sampler.h"
#include "group/share.h"
#include "group/windows.h"

/* Gossip carries every rank's payload to every partner. In a larger group on several hosts that is
 * slower than the caller's all-gather, so its creation stays with that. */
#define MOST_FOUNDERS_BY_GOSSIP 64

static int32_t or_default(int32_t preferred, int32_t otherwise)
{
    return preferred ? preferred : otherwise;
}

static ty_chunking chunking_of(const ty_chunking *hooked, const ty_chunking *usual)
{
    ty_chunking chunking = {.batch_tokens = or_default(hooked->batch_tokens, usual->batch_tokens),
                            .network_batch_tokens =
                                or_default(hooked->batch_tokens, TY_MAX_DECODE_TOKENS),
                            .link_tokens = hooked->link_tokens};
    for (int kind = 0; kind < TY_KINDS; kind++) {
        chunking.chunk_tokens[kind] =
            or_default(hooked->chunk_tokens[kind], usual->chunk_tokens[kind]);
        chunking.ring_tokens[kind] =
            or_default(hooked->ring_tokens[kind], usual->ring_tokens[kind]);
    }
    return chunking;
}

static ty_status assign_experts(ty_group *group)
{
    const ty_group_options *options = &group->options;
    group->local_experts = calloc((size_t)options->num_experts, sizeof(int32_t));
    if (!group->local_experts)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a list of experts");
    ty_seat_table seat_table = {0};
    ty_seat *seats = seat_table.seats;
    int16_t *held = group->held;
    for (int32_t e = 0; e < options->num_experts; e++) {
        int32_t holder = ty_expert_rank(options, e);
        group->holders[e] = (int16_t)holder;
        seats[e] = (ty_seat){(int16_t)holder, held[holder]++};
        if (holder == options->rank)
            group->local_experts[seats[e].local] = e;
    }
    group->info.num_local_experts = held[options->rank];
    group->info.local_experts = group->local_experts;
    if (!options->placement)
        return TY_OK;

    TY_TRY(
        group->backend->allocate(group->device, ty_seat_table_bytes(options), &group->seat_table));
    group->ctx.seat_table = group->seat_table;
    return ty_group_copy(group, group->seat_table, &seat_table, ty_seat_table_bytes(options));
}

/* Copies the string, because a recovery needs it after the caller may have freed it. */
static ty_status keep_name(const char *option, const char **name, char copy[TY_NAME_BYTES])
{
    if (!*name)
        return TY_OK;
    if (snprintf(copy, TY_NAME_BYTES, "%s", *name) >= TY_NAME_BYTES)
        return TY_REFUSE("%s is \"%s...\", but may have at most %d bytes", option, copy,
                         TY_NAME_BYTES - 1);
    *name = copy;
    return TY_OK;
}

static ty_status open_device(ty_group *group)
{
    ty_group_options *options = &group->options;
    TY_TRY(ty_limits_resolve(options));
    const ty_backend *backend = group->backend = ty_backend_of(options->device);
    group->ctx.map.chunking = chunking_of(&group->hooks.chunking, &backend->chunking);
    group->ctx.rank = options->rank;
    group->pipes.partners = ty_partners_of(options);
    group->ctx.timeout_ns = ty_timeouts_of(options, &group->hooks).timeout_ns;

    ty_device *device = NULL;
    TY_TRY(backend->open(options, &group->hooks, &device));
    group->device = device;
    group->ctx.report = device->report;
    group->epoch_state.round = group->hooks.rounds_before;
    TY_TRY(ty_health_check_eager(group, options->stream, "create a group"));
    int32_t wanted = options->window_memory;
    if (wanted && wanted != backend->memories[0] && wanted != backend->memories[1])
        return ty_fail(TY_UNAVAILABLE, -1,
                       "options.window_memory is %d, which this device lacks; leave it 0", wanted);
    TY_TRY(keep_name("options.network_provider", &options->network_provider, group->provider));
    TY_TRY(keep_name("options.network_interface", &options->network_interface, group->interface));
    return assign_experts(group);
}

/* What has become of the ranks since the device last ran. */
typedef enum change { SAME_RANKS, FEWER_RANKS, OTHER_RANKS } change;

static void carry_over(ty_group *group, change ranks, const ty_state *old, ty_state *state)
{
    uint64_t round = group->epoch_state.round + 1;
    for (int32_t lane = 0; lane < TY_MAX_LANES; lane++)
        state->rounds[lane] = round;
    state->calls = state->stats.first_call = group->epoch_state.calls;
    state->faults = old->faults;
    memcpy(state->link_rows, old->link_rows, sizeof state->link_rows);
    /* Old plans cannot be replayed: they would wait for an excluded rank's rows. After an admission
     * they cannot be combined either, because a new rank does not have them. */
    state->oldest_plan[TY_KIND_DISPATCH] =
        ranks == SAME_RANKS ? old->oldest_plan[TY_KIND_DISPATCH] : round;
    group->oldest_plan = ranks == OTHER_RANKS ? round : group->oldest_plan;
    state->oldest_plan[TY_KIND_COMBINE] = group->oldest_plan + (group->is_ahead ? TY_AHEAD : 0);
}

/* The monitor must be ignoring it. */
static void reset_report(ty_group *group)
{
    ty_report *report = group->ctx.report;
    report->failed = report->exits_version = 0;
    report->stall = report->wait_limit_ns = 0;
    memset(report->exited, 0, sizeof report->exited);
    memset(report->silent, 0, sizeof report->silent);
    group->faults_taken = report->faults;
}

/* The device must be idle. */
static ty_status reset_state(ty_group *group, change ranks)
{
    ty_state *old = calloc(2, sizeof *old), *state = group->ctx.state;
    if (!old)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a group's state");
    ty_status status = ty_group_copy(group, old, state, offsetof(ty_state, stats));
    carry_over(group, ranks, old, old + 1);
    if (status == TY_OK)
        status = ty_metrics_replace_state(group, old + 1);
    free(old);
    return status;
}

#define PCIE_SMS 4 /* fill PCIe 5.0; more would only queue for the signals */

/* While rows move, each rank's grid needs all the others to be running. So a call gets half of the
 * SMs by default, and two groups' calls can start in any order. */
static int32_t most_by_default(const ty_group *group)
{
    bool alone = group->options.ranks == 1 || group->hooks.take_turns;
    int32_t sms = alone ? group->most_sms : TY_MAX(1, group->most_sms / 2);
    return group->device->has_host_windows ? TY_MIN(sms, PCIE_SMS) : sms;
}

/* The default budget follows NVLink's bandwidth only if the windows are in GPU memory and each rank
 * has its own GPU. */
static ty_status choose_budget(ty_group *group)
{
    const ty_group_options *options = &group->options;
    ty_group_info *info = &group->info;
    info->sms = group->small_sms =
        TY_MIN(or_default(options->sms, most_by_default(group)), group->most_sms);
    if (options->sms || info->sms == 0 || options->ranks == 1 || info->ranks_on_device > 1 ||
        group->device->has_host_windows)
        return TY_OK;

    ty_device_info device;
    ty_budget budget = {.size = sizeof budget};
    TY_TRY(group->backend->query(options->device_index, &device));
    TY_TRY(ty_sm_budget(&TY_INIT(ty_traffic, .sms = info->sms, .ranks = options->ranks,
                                 .hosts = group->islands.count, .num_experts = options->num_experts,
                                 .top_k = options->top_k, .link_gbs = device.link_gbs),
                        &budget));
    info->sms = TY_MIN(budget.sms, TY_MAX(1, group->most_sms / 3)); /* with room for NCCL too */
    return TY_OK;
}

static ty_status start_device(ty_group *group)
{
    ty_group_info *info = &group->info;
    if (!group->epoch_state.epoch)
        group->epoch_state.colocated =
            info->ranks_on_device == group->options.ranks ? group->options.ranks : 1;
    group->device->has_host_windows = info->window_memory == TY_MEMORY_HOST;
    TY_TRY(group->backend->start(group->device, &group->ctx, info->ranks_on_device,
                                 group->epoch_state.colocated, &group->most_sms));
    group->started = true;
    info->lanes = group->options.lanes;
    info->split_tokens = group->ctx.map.split_tokens;
    info->island_of = group->islands.of;
    info->excluded = group->excluded;
    memcpy(info->path, group->device->info.path, sizeof info->path);
    return choose_budget(group);
}

static ty_status ready_device(ty_group *group, change ranks)
{
    group->info.islands = group->islands.count;
    if (ranks != SAME_RANKS) {
        ty_resume_compare(group);
        reset_report(group);
    }
    TY_TRY(ty_windows_fill(group));
    TY_TRY(ty_pipes_upload(group));
    TY_TRY(ty_placements_renew(group));
    TY_TRY(reset_state(group, ranks));
    return group->started ? group->backend->restart(group->device) : start_device(group);
}

/* What ty_agree changes. A running group needs it as it was, until it has halted. */
typedef struct membership {
    uint8_t excluded[TY_MAX_RANKS];
    ty_islands hosts;
    ty_group_info info;
    ty_epoch_state epoch_state;
    int32_t ranks_on_host;
} membership;

ty_status ty_group_introduce(ty_group *group, ty_status status, ty_monitoring *fresh)
{
    membership before = {.hosts = group->hosts,
                         .info = group->info,
                         .epoch_state = group->epoch_state,
                         .ranks_on_host = group->ranks_on_host};
    memcpy(before.excluded, group->excluded, sizeof before.excluded);
    status = ty_agree(group, status);
    if (status == TY_OK && !group->started)
        group->local_rank = group->hosts.position[group->ctx.rank];
    if (status == TY_OK)
        status = ty_monitoring_start(group, fresh);
    if (group->bootstrap.regrouped) {
        memcpy(group->excluded, before.excluded, sizeof before.excluded);
        group->hosts = before.hosts;
        group->info = before.info;
        group->epoch_state = before.epoch_state;
        group->ranks_on_host = before.ranks_on_host;
    }
    TY_TRY(status);
    bool is_large = group->hosts.count > 1 && group->options.ranks > MOST_FOUNDERS_BY_GOSSIP;
    if (group->bootstrap.regrouped || !is_large)
        ty_meeting_begin(group, fresh->monitor, TY_KIND_JOIN);
    if (!group->bootstrap.regrouped)
        return TY_OK;
    int32_t standing = !group->started                  ? TY_STANDING_NONE
                       : group->failure.status == TY_OK ? TY_STANDING_HEALTHY
                                                        : TY_STANDING_FAILED;
    return TY_ALL_GATHER(&group->bootstrap, TY_OK, standing);
}

static ty_status share_and_connect(ty_group *group, const ty_monitoring *fresh)
{
    TY_TRY(ty_windows_share(group));
    if (fresh && fresh->no_network.status != TY_OK && group->memory != TY_MEMORY_FABRIC)
        return ty_error_raise(&fresh->no_network);
    TY_TRY(ty_pipes_share(group));
    if (group->islands.route)
        TY_TRY(ty_connect(group));
    return ty_is_founded(group) ? ty_buffers_renew(group, fresh != NULL) : TY_OK;
}

/* No device memory is freed after the last exchange: freeing waits for the kernels of other ranks
 * on the same GPU, which may by then be waiting for this one. Status pages are host memory. */
ty_status ty_group_assemble(ty_group *group, ty_monitoring *fresh)
{
    bool is_new = !group->started;
    ty_status status = share_and_connect(group, fresh);
    if (status == TY_OK)
        status = ty_bootstrap_barrier(&group->bootstrap,
                                      ready_device(group, fresh ? OTHER_RANKS : FEWER_RANKS));
    if (status != TY_OK) {
        int32_t culprit = ty_error_rank() < 0 ? group->ctx.rank : ty_error_rank();
        ty_network_fail(group, ty_notice_of(TY_FAULT_LEFT, culprit));
        return status;
    }
    ty_meeting_leave(group);
    if (fresh)
        ty_monitoring_swap(group, fresh);
    group->failure.status = TY_OK;
    group->halted = false;
    group->info.asleep = false;
    group->bootstrap.regrouped = true;
    ty_monitor_renew(group->monitoring.monitor, group->epoch_state.epoch);
    ty_announce(group, is_new);
    return TY_OK;
}

ty_status ty_group_assemble_again(ty_group *group)
{
    group->is_current = true;
    TY_TRY(share_and_connect(group, NULL));
    return ty_bootstrap_barrier(&group->bootstrap, ready_device(group, SAME_RANKS));
}

ty_status ty_group_end_joining(ty_group *group, ty_status status, ty_monitoring *unused)
{
    ty_error error;
    ty_error_keep(&error, status);
    ty_meeting_leave(group);
    ty_monitoring_stop(group, unused);
    return status == TY_OK ? TY_OK : ty_error_raise(&error);
}

/* `status` is what this rank has found wrong so far. */
static ty_status create(ty_group *group, ty_status status)
{
    ty_monitoring fresh = {0};
    TY_TRY(ty_bootstrap_open(&group->bootstrap, &group->options));
    status = ty_group_introduce(group, status == TY_OK ? open_device(group) : status, &fresh);
    if (status == TY_OK && group->bootstrap.regrouped) /* the others have halted meanwhile */
        status = ty_agree(group, TY_OK);
    if (status == TY_OK)
        status = ty_group_assemble(group, &fresh);
    return ty_group_end_joining(group, status, &fresh);
}

ty_status ty_group_create_hooked(const ty_group_options *options, const ty_hooks *hooks,
                                 ty_group **group)
{
    ty_group_options given;
    ty_status status = ty_read_options(options, &given);
    if (status == TY_OK)
        status = ty_check_given("group", group);
    if (group)
        *group = NULL;
    if (status != TY_OK && !given.all_gather)
        return status; /* the other ranks cannot be told */

    ty_group *made = calloc(1, sizeof *made);
    if (!made)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a group");
    made->options = given;
    made->hooks = hooks ? *hooks : (ty_hooks){0};
    made->refs = 1;
    ty_logger_open(&made->logger, given.log, given.context);
    pthread_mutex_init(&made->registry.lock, NULL);
    pthread_mutex_init(&made->counters.lock, NULL);
    status = create(made, status);
    made->options.placement = made->options.partners = NULL;
    if (status == TY_OK && group) {
        *group = made;
        return TY_OK;
    }
    ty_error error;
    ty_error_keep(&error, status);
    ty_group_destroy(made);
    return ty_error_raise(&error);
}

ty_status ty_group_create(const ty_group_options *options, ty_group **group)
{
    return ty_group_create_hooked(options, NULL, group);
}

/* Also takes apart a group that was only partly made. */
void ty_group_destroy(ty_group *group)
{
    if (!group)
        return;
    ty_sampler_stop(&group->monitoring);
    if (group->monitoring.monitor)
        ty_monitor_ignore_device(group->monitoring.monitor, false);
    if (group->started)
        group->backend->stop(group->device, &group->ctx);
    ty_network_free(group);
    ty_monitoring_stop(group, &group->monitoring);
    while (!LIST_EMPTY(&group->buffers))
        ty_buffer_free(LIST_FIRST(&group->buffers));
    while (!LIST_EMPTY(&group->placements))
        ty_placement_destroy(LIST_FIRST(&group->placements));
    if (group->seat_table)
        group->backend->release(group->device, group->seat_table);
    ty_pipes_free(group);
    pthread_mutex_destroy(&group->registry.lock);
    pthread_mutex_destroy(&group->counters.lock);
    ty_unshare(group, &group->windows);
    if (group->device)
        group->backend->close(group->device);
    group->device = NULL;
    free(group->local_experts);
    ty_bootstrap_close(&group->bootstrap);
    ty_logger_close(&group->logger);
    ty_group_unref(group);
}

ty_status ty_group_get_info(const ty_group *group, ty_group_info *info)
{
    TY_TRY(ty_health_check_open(group));
    TY_TRY(ty_write_struct("info", info, &group->info, sizeof group->info));
    return ty_resume_clear((ty_group *)group); /* the caller now knows how far to go back */
}

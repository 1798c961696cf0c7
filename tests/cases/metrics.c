/* What a rank tells a monitor: its metrics, and its log. */
#include <stdlib.h>
#include <string.h>

#include "group/profile.h"
#include "harness/members.h"
#include "harness/trip.h"

static void require_calls(test *t, uint64_t calls, int32_t records)
{
    ty_metrics *metrics = rig_calloc(1, sizeof *metrics);
    OK(ty_metrics_read(t->group, true, metrics));
    REQUIRE_EQUAL(metrics->totals.calls[TY_KIND_DISPATCH], calls);
    REQUIRE_EQUAL(metrics->totals.calls[TY_KIND_COMBINE], calls);
    REQUIRE_EQUAL(metrics->totals.expert_rows[0], t->rank ? 0 : calls * 16 * (uint64_t)t->ranks);
    REQUIRE_EQUAL(metrics->experts[1], t->rank * 8 + 1);
    REQUIRE_EQUAL(metrics->num_records, records);
    REQUIRE(!records || metrics->records[records - 1].number == 2 * calls);
    free(metrics);
}

CASE(metrics_only_rise, .ranks = {2})
{
    OPEN(t);
    RUN(t, .choices = FIRST);
    OK(ty_group_reset_profile(t->group));
    RUN(t, .choices = FIRST);
    require_calls(t, 2, 4);
    test_recover(t, NULL, -1);
    require_calls(t, 2, 0);
    RUN(t, .choices = FIRST);
    require_calls(t, 3, 2);
}

/* PyTorch's captures forbid to all threads what this one forbids to its own. */
CASE(metrics_spoil_no_capture, .ranks = {1}, .traits = CUDA_ONLY)
{
    OPEN(t);
    trip *p = TRIP(t, .capacity = WORST_CASE, .choices = FIRST);
    t->device->capture_begin(t->streams[0]);
    trip_dispatch(p);
    require_calls(t, 0, 0);
    trip_combine(p);
    rig_graph *graph = t->device->capture_end(t->streams[0]);
    test_begin(t);
    t->device->graph_launch(graph, t->streams[0]);
    test_settle(t);
    trip_check(p);
    require_calls(t, 1, 2);
    t->device->graph_destroy(graph);
}

static char *line_of(const test *t)
{
    return (char *)t->shared + (ptrdiff_t)t->rank * TY_MESSAGE_BYTES;
}

static void keep_warning(void *context, ty_log_level level, const char *message)
{
    if (level == TY_LOG_WARNING)
        strncpy(line_of(context), message, TY_MESSAGE_BYTES - 1);
}

/* The log is complete once the group is gone. */
static ty_group_info info_of_new_group(test *t, ty_hooks hooks)
{
    ty_group_options options = test_options(t, (test_group){0});
    options.window_memory = 0;
    options.log = keep_warning;
    *line_of(t) = '\0';
    test_create(t, &options, hooks);
    EXPECT_NO_ERROR(t);
    ty_group_info info = test_info(t);
    test_close(t);
    return info;
}

CASE(fallbacks_say_why, .ranks = {2}, .traits = CUDA_ONLY)
{
    t->network.islands = 0;
    REQUIRE(!*info_of_new_group(t, (ty_hooks){0}).fallback && !*line_of(t));
    ty_group_info info = info_of_new_group(t, (ty_hooks){.fail_peer_access = t->rank == 1});
    REQUIRE(strstr(info.fallback, "host memory") && strstr(info.fallback, "no peer access"));
    REQUIRE(strstr(line_of(t), "has joined") && strstr(line_of(t), info.fallback));
}

/* The transport's own findings are tested on verbs. */
static ty_status open_flawed(const ty_transport_request *request, uint64_t seed,
                             ty_transport **transport)
{
    (void)seed;
    TY_TRY(ty_fabric_open(request, transport));
    if (request->rank == 0)
        strcpy((*transport)->fallback, "an unused NIC");
    return TY_OK;
}

CASE(flaws_of_the_network_are_logged, .ranks = {2}, .traits = NETWORK | CONCURRENT | CPU_ONLY)
{
    t->network = (test_network){.islands = 2};
    ty_group_info info = info_of_new_group(t, (ty_hooks){.open_transport = open_flawed});
    REQUIRE_EQUAL(strstr(info.fallback, "an unused NIC") != NULL, t->rank == 0);
    REQUIRE(t->rank != 0 || strstr(line_of(t), "an unused NIC"));
}

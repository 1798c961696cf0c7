/* What a trip left behind, against what it should have. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "harness/trip.h"

#define ARRAY_NAME(name) #name,
static const char *const array_names[] = {TRIP_ARRAYS(ARRAY_NAME)};

static void describe_field(FILE *text, const char *name, int32_t value)
{
    if (value)
        (void)fprintf(text, " %s=%d", name, value);
}

static void describe(FILE *text, const trip *p)
{
    const ty_group_options *group = &p->t->options;
    const int32_t *firsts = p->expected.routing.firsts;
    (void)fprintf(text,
                  "\n        group: hidden=%d dtype=%d top_k=%d num_experts=%d max_tokens=%d%s",
                  group->hidden, group->dtype, group->top_k, group->num_experts, group->max_tokens,
                  group->placement ? " placement" : "");
    if (p->t->islands > 1) {
        (void)fprintf(
            text, "\n        %s, islands:", p->t->route == TY_ROUTE_RELAYED ? "relayed" : "direct");
        for (int32_t r = 0; r < group->ranks && r < 16; r++)
            (void)fprintf(text, " %d", p->t->island_of[r]);
    }
    (void)fprintf(text, "\n        tokens:");
    for (int32_t r = 0; r < group->ranks && r < 16; r++)
        (void)fprintf(text, " %d", firsts[r + 1] - firsts[r]);
    (void)fprintf(text, "\n        scenario:%s", p->s.replays ? " replay" : "");
#define DESCRIBE_FIELD(name) describe_field(text, #name, p->s.name);
    SCENARIO_FIELDS(DESCRIBE_FIELD)
    SCENARIO_RANK_FIELDS(DESCRIBE_FIELD)
}

_Noreturn void trip_fail(const trip *p, const char *format, ...)
{
    char message[RIG_MESSAGE_BYTES] = "";
    FILE *text = fmemopen(message, sizeof message - 1, "w");
    REQUIRE(text);
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(text, format, arguments);
    va_end(arguments);
    describe(text, p);
    (void)fclose(text);
    rig_fail("%s", message);
}

static void fetch(trip *p, int32_t first, int32_t last)
{
    for (int32_t i = first; i <= last; i++) {
        test_array_download(p->t, &p->arrays[i]);
        if (!test_array_guards_hold(&p->arrays[i]))
            trip_fail(p, "a write fell outside %s", array_names[i]);
    }
}

void trip_check_guards(trip *p)
{
    fetch(p, ROUTING_MEMORY, SUM_ROWS);
}

static void require_filled(const trip *p, int32_t index, uint8_t value, const char *why)
{
    int64_t at = test_array_differs(&p->arrays[index], value);
    if (at >= 0)
        trip_fail(p, "byte %" PRId64 " of %s is 0x%02X, not 0x%02X, %s", at, array_names[index],
                  ((const uint8_t *)p->arrays[index].host)[at], value, why);
}

static void require_no_error(const trip *p)
{
    const test_error *error = &p->t->error;
    if (error->count)
        trip_fail(p, "%s: %s", ty_status_name(error->status), error->message);
}

static void require_right(const trip *p, const rig_verdict *verdict)
{
    if (verdict->wrong)
        trip_fail(p, "%" PRIu64 " wrong elements; the first is %s", verdict->wrong, verdict->first);
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

ty_dispatch_output trip_host_output(const trip *p)
{
    ty_dispatch_output output = p->output;
    output.rows = p->arrays[OUT_ROWS].host;
    output.scales = p->arrays[OUT_SCALES].host;
    output.side = p->arrays[OUT_SIDE].host;
    output.ids = p->arrays[OUT_IDS].host;
    output.origins = p->arrays[OUT_ORIGINS].host;
    output.counts = p->arrays[OUT_COUNTS].host;
    output.offsets = p->arrays[OUT_OFFSETS].host;
    output.source_counts = p->arrays[OUT_SOURCE_COUNTS].host;
    output.dropped = p->arrays[OUT_DROPPED].host;
    return output;
}

/* Strided scales may be a view of a larger array. Wipes the scales to see what else has changed. */
static void check_gaps(trip *p)
{
    const test_array *array = &p->arrays[OUT_SCALES];
    size_t size = rig_scale_bytes(&p->dispatch);
    for (int64_t row = 0; row < p->output.capacity; row++) {
        for (int64_t s = 0; s < rig_row_scales(&p->dispatch); s++) {
            int64_t index = row * p->output.scale_row_stride + s * p->output.scale_column_stride;
            memset((uint8_t *)array->host + (size_t)index * size, array->poison, size);
        }
    }
    require_filled(p, OUT_SCALES, array->poison, "between the scales");
}

void trip_check_dispatch(trip *p)
{
    if (test_is_gone(p->t, p->t->rank))
        return;
    require_no_error(p);
    fetch(p, ROUTING_MEMORY, OUT_SOURCE_COUNTS);
    ty_dispatch_output output = trip_host_output(p);
    rig_verdict verdict = {0};
    rig_dispatch_check(&p->expected, &p->dispatch, &output, &verdict);
    require_right(p, &verdict);
    if (p->s.scales_out == WITH_GAPS)
        check_gaps(p);
}

void trip_check_failed_dispatch(trip *p)
{
    fetch(p, ROUTING_MEMORY, OUT_SOURCE_COUNTS);
    for (int32_t i = OUT_DROPPED; i <= OUT_SOURCE_COUNTS; i++)
        require_filled(p, i, i == OUT_IDS || i == OUT_ORIGINS ? 0xFF : 0, "after a failure");
}

/* ---- Combine -------------------------------------------------------------------------------- */

static void check_lost(const trip *p)
{
    const rig_routing *routing = &p->expected.routing;
    const uint32_t *lost = p->arrays[SUM_LOST].host;
    const int32_t *given_ids = p->s.replays ? p->s.replays->given_ids : p->given_ids;
    int32_t at = routing->firsts[p->t->rank] * routing->top_k;
    for (int32_t token = 0; lost && token < p->expected.tokens; token++) {
        uint32_t slots = 0;
        for (int32_t slot = 0; slot < routing->top_k; slot++, at++)
            slots |= (uint32_t)(given_ids[at] >= 0 && routing->ids[at] < 0) << slot;
        if (lost[token] != slots)
            trip_fail(p, "token %d has lost slots %#x, not %#x", token, lost[token], slots);
    }
}

void trip_check_combine(trip *p)
{
    if (test_is_gone(p->t, p->t->rank))
        return;
    require_no_error(p);
    fetch(p, SUM_SIDE, SUM_ROWS);
    ty_combine_output sums = {.rows = p->arrays[SUM_ROWS].host, .side = p->arrays[SUM_SIDE].host};
    rig_verdict verdict = {0};
    rig_combine_check(&p->expected, &p->combine, &sums, &verdict);
    require_right(p, &verdict);
    check_lost(p);
}

void trip_check_failed_combine(trip *p)
{
    fetch(p, SUM_SIDE, SUM_ROWS);
    require_filled(p, SUM_SIDE, 0, "after a failure");
    require_filled(p, SUM_LOST, 0, "after a failure");
    require_filled(p, SUM_ROWS, 0, "after a failure");
}

void trip_check(trip *p)
{
    trip_check_dispatch(p);
    trip_check_combine(p);
}

void trip_check_repeat(trip *p)
{
    if (!p->first_run[SUM_ROWS])
        trip_check(p);
    require_no_error(p);
    fetch(p, OUT_ROWS, SUM_ROWS);
    for (int32_t i = OUT_ROWS; i <= SUM_ROWS; i++) {
        const test_array *array = &p->arrays[i];
        if (!array->host)
            continue;
        if (!p->first_run[i])
            p->first_run[i] = memcpy(rig_calloc(1, array->bytes), array->host, array->bytes);
        if (memcmp(p->first_run[i], array->host, array->bytes) != 0) {
            trip_check(p); /* it has more to say, if it finds anything */
            trip_fail(p, "%s differs from the first run", array_names[i]);
        }
    }
    for (int32_t i = OUT_ROWS; i <= SUM_ROWS; i++)
        p->t->device->fill(p->arrays[i].at, p->arrays[i].poison, p->arrays[i].bytes,
                           p->t->streams[0]);
}

/* ---- Link rows (rule 1) --------------------------------------------------------------------- */

static ty_group_stats stats_of(const trip *p)
{
    ty_group_stats stats = {.size = sizeof stats};
    OK(ty_group_get_stats(p->group, &stats));
    return stats;
}

static void require_rows(const trip *p, const char *what, uint64_t got, uint64_t want)
{
    if (got != want)
        trip_fail(p, "%s grew by %" PRIu64 ", not %" PRIu64, what, got, want);
}

static bool returns_each_slot(const trip *p)
{
    return p->s.layout == TY_LAYOUT_EXPERT && p->s.sum == TY_SUM_EXACT;
}

static void check_link_rows(const trip *p, ty_group_stats before, ty_group_stats after)
{
    const rig_plan *plan = &p->expected;
    bool home_reads = p->s.in_place && !plan->routing.drops && !p->s.result_cast &&
                      (p->s.sum == TY_SUM_EXACT || p->s.layout == TY_LAYOUT_RANK);
    rig_traffic pulled = rig_count_rows(plan, RIG_ANY_RANK, plan->rank, false);
    rig_traffic pushed = rig_count_rows(plan, RIG_ANY_RANK, plan->rank, returns_each_slot(p));
    rig_traffic read = rig_count_rows(plan, plan->rank, RIG_ANY_RANK, returns_each_slot(p));
    require_rows(p, "dispatch_link_rows", after.dispatch_link_rows - before.dispatch_link_rows,
                 pulled.local + pulled.remote);
    require_rows(p, "combine_link_rows", after.combine_link_rows - before.combine_link_rows,
                 (home_reads ? read.local : pushed.local) + pushed.remote);
}

/* Which rank of an island relays a row is the library's affair, so there the island answers. */
static void check_network_rows(const trip *p, ty_group_stats before, ty_group_stats after)
{
    const test *t = p->t;
    require_rows(p, "dispatch_network_rows",
                 after.dispatch_network_rows - before.dispatch_network_rows,
                 rig_count_rows(&p->expected, t->rank, RIG_ANY_RANK, false).network);

    struct {
        uint64_t got, want;
    } all[TY_MAX_RANKS],
        rows = {after.combine_network_rows - before.combine_network_rows,
                rig_count_rows(&p->expected, RIG_ANY_RANK, t->rank, returns_each_slot(p)).network};
    if (t->route == TY_ROUTE_RELAYED) {
        REQUIRE(rig_all_gather(t->self, &rows, all, sizeof rows) == 0);
        for (int32_t peer = 0; peer < t->ranks; peer++) {
            if (peer != t->rank && t->island_of[peer] == t->island_of[t->rank]) {
                rows.got += all[peer].got;
                rows.want += all[peer].want;
            }
        }
    }
    require_rows(p, "combine_network_rows", rows.got, rows.want);
}

/* ---- All at once ---------------------------------------------------------------------------- */

void trip_make(trip *p)
{
    ty_group_stats before = stats_of(p);
    test_begin(p->t);
    trip_call(p);
    test_settle(p->t);
    trip_check(p);
    ty_group_stats after = stats_of(p);
    if (p->t->gone) /* not all ranks could add theirs up */
        return;
    check_link_rows(p, before, after);
    check_network_rows(p, before, after);
}

void trip_run(test *t, scenario s)
{
    trip *p = trip_create(t, s);
    trip_make(p);
    trip_destroy(p);
}

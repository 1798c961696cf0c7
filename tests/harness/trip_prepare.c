/* From a scenario to arrays and arguments. */
#include <stdlib.h>
#include <string.h>

#include "compat/drop_in.h"
#include "harness/trip.h"

#define NAN_BYTE 0xFF  /* makes a NaN in every float format, never the one that sums give */
#define JUNK_BYTE 0xA5 /* for integers, where 0xFF would read as -1 */

static int32_t first_given(int32_t a, int32_t b, int32_t c)
{
    return a ? a : b ? b : c;
}

/* ---- Routing -------------------------------------------------------------------------------- */

static bool holds(const int32_t *ids, int32_t count, int32_t id)
{
    for (int32_t i = 0; i < count; i++)
        if (ids[i] == id)
            return true;
    return false;
}

static void choose(int32_t *ids, int32_t top_k, int32_t experts, int32_t choices, uint64_t *state)
{
    bool nobody = choices == ROUGH && rig_below(state, 8) == 0;
    for (int32_t k = 0; k < top_k; k++) {
        int32_t id =
            rig_below(state, choices == SKEWED ? 1 + rig_below(state, experts) / 4 : experts);
        int32_t luck = rig_below(state, 6);
        if (choices == FIRST)
            id = k % experts;
        else if (choices == ROUGH && (nobody || luck == 0))
            id = -1;
        else if (choices == ROUGH && luck == 1 && k > 0)
            id = ids[rig_below(state, k)];
        while (choices == DISTINCT && k < experts && holds(ids, k, id))
            id = (id + 1) % experts;
        ids[k] = id;
    }
}

/* Rewrites a token's ids as a mask of the same ranks means them. */
static void reduce_to_ranks(int32_t *ids, const rig_plan *seats)
{
    int32_t top_k = seats->routing.top_k, ranks[TY_MAX_TOP_K], taken = 0;
    for (int32_t k = 0; k < top_k; k++) {
        ranks[k] = ids[k] < 0 ? -1 : seats->expert_rank[ids[k]];
        ids[k] = -1;
    }
    for (int32_t rank = 0; rank < seats->routing.ranks; rank++) {
        if (!holds(ranks, top_k, rank))
            continue;
        int32_t id = 0;
        while (seats->expert_rank[id] != rank)
            id++;
        ids[taken++] = id;
    }
}

static void replan(trip *p, const rig_routing *routing)
{
    rig_plan_destroy(&p->expected);
    rig_plan_create(&p->expected, routing, p->t->rank);
}

void trip_apply_exclusions(trip *p)
{
    rig_routing routing = p->expected.routing;
    for (int32_t home = 0; p->t->gone && home < routing.ranks; home++)
        for (int32_t i = p->firsts[home] * routing.top_k; i < p->firsts[home + 1] * routing.top_k;
             i++)
            if (p->ids[i] >= 0 && (test_is_gone(p->t, home) ||
                                   test_is_gone(p->t, p->expected.expert_rank[p->ids[i]])))
                p->ids[i] = -1;
    if (p->t->gone)
        replan(p, &routing);
}

/* Which seat takes a token's choice, by the rule in docs/balance.md. */
static int32_t pick_seat(const trip *p, int32_t id, int32_t home, int32_t token)
{
    int32_t live[TY_MAX_EXPERTS], count = 0, dead = -1;
    for (int32_t seat = 0; id >= 0 && seat < p->expected.routing.num_experts; seat++) {
        if (p->s.seats[seat] == id && test_is_gone(p->t, p->expected.expert_rank[seat]))
            dead = seat;
        else if (p->s.seats[seat] == id)
            live[count++] = seat;
    }
    uint64_t turn = (uint64_t)token * (uint64_t)p->t->ranks + (uint64_t)home;
    double fraction = (double)(turn * 2654435769 % (1ULL << 32)) / 0x1p32;
    return count ? live[(int32_t)(fraction * count)] : dead;
}

/* The reference knows no replicas: it takes every seat for an expert. */
static void seat_choices(trip *p, rig_routing *routing)
{
    routing->num_experts += routing->ranks * p->t->options.spare_experts;
    replan(p, routing);
    for (int32_t home = 0, i = 0; home < routing->ranks; home++)
        for (; i < p->firsts[home + 1] * routing->top_k; i++)
            p->ids[i] = pick_seat(p, p->ids[i], home, i / routing->top_k - p->firsts[home]);
    replan(p, routing);
}

static void route(trip *p)
{
    const scenario *s = &p->s;
    const ty_group_options *group = &p->t->options;
    rig_routing routing = {.ranks = group->ranks,
                           .top_k = first_given(s->top_k, group->top_k, 0),
                           .num_experts = first_given(s->num_experts, group->num_experts, 0),
                           .layout = s->layout,
                           .alignment = s->alignment,
                           .placement = group->placement,
                           .firsts = p->firsts,
                           .island_of = p->t->island_of,
                           .route = p->t->route,
                           .drops = s->drops,
                           .capacity = s->room};
    size_t top_k = (size_t)routing.top_k, tokens = (size_t)p->firsts[routing.ranks];
    free(p->ids);
    routing.ids = p->ids = rig_calloc(tokens * top_k, sizeof(int32_t));
    uint64_t state = s->seed;
    for (size_t token = 0; token < tokens; token++) {
        if (s->ids)
            memcpy(p->ids + token * top_k, s->ids + token * top_k, top_k * sizeof(int32_t));
        else
            choose(p->ids + token * top_k, routing.top_k, routing.num_experts, s->choices, &state);
    }
    replan(p, &routing);
    for (size_t token = 0; s->mask && token < tokens; token++)
        reduce_to_ranks(p->ids + token * top_k, &p->expected);
    size_t bytes = tokens * top_k * sizeof(int32_t);
    free(p->given_ids);
    p->given_ids = memcpy(rig_calloc(1, bytes), p->ids, bytes);
    if (s->placement)
        seat_choices(p, &routing);
    trip_apply_exclusions(p);
    if (!s->mask && !s->expert_stride)
        return;

    routing.expert_stride = abs(s->expert_stride);
    for (int32_t e = 0; s->expert_stride == FITTED && e < p->expected.local_experts; e++)
        if (p->expected.counts[e] > routing.expert_stride)
            routing.expert_stride = p->expected.counts[e];
    replan(p, &routing);
}

/* ---- Arrays --------------------------------------------------------------------------------- */

static void *add(trip *p, int32_t index, int64_t elements, size_t element_bytes, uint8_t poison)
{
    bool optional = index >= OUT_SIDE && index <= SUM_SIDE;
    if (optional && p->s.omitted >> (index - OUT_SIDE) & 1)
        return NULL;
    p->arrays[index] =
        test_array_create(p->t, (size_t)elements * element_bytes,
                          p->s.misaligned ? element_bytes : 0, poison, index < ROUTING_MEMORY);
    return p->arrays[index].at;
}

static void *add_plan_memory(trip *p, int32_t index, uint64_t bytes)
{
    p->arrays[index] = test_array_create(p->t, bytes, p->s.misaligned ? 16 : 0, JUNK_BYTE, false);
    return p->arrays[index].at;
}

/* Chooses the strides of `rows` by `columns` scales, and returns how many they span. */
static int64_t lay_out_scales(int32_t order, int64_t rows, int64_t columns, int64_t *row_stride,
                              int64_t *column_stride)
{
    if (order == ROW_MAJOR || rows * columns == 0)
        return rows * columns;
    *row_stride = order == COLUMN_MAJOR ? 1 : 2 * columns + 1;
    *column_stride = order == COLUMN_MAJOR ? (rows + 3) / 4 * 4 : 2;
    return (rows - 1) * *row_stride + (columns - 1) * *column_stride + 1;
}

static size_t id_bytes(const trip *p)
{
    return p->s.id_type == TY_IDS_INT64 ? 8 : 4;
}

static void build_routing(trip *p)
{
    const scenario *s = &p->s;
    int64_t tokens = p->expected.tokens;
    p->routing =
        TY_INIT(ty_routing, .num_tokens = p->expected.tokens, .top_k = s->top_k,
                .num_experts = s->num_experts, .id_type = s->id_type, .layout = s->layout,
                .alignment = s->alignment, .expert_stride = p->expected.routing.expert_stride,
                .placement = s->placement, .drops = (uint32_t)s->drops,
                .memory_bytes = ty_routing_memory_size(p->group, p->expected.tokens));
    p->routing.memory = add_plan_memory(p, ROUTING_MEMORY, p->routing.memory_bytes);
    if (s->mask)
        p->routing.mask = add(p, IN_IDS, tokens * p->t->ranks, 1, JUNK_BYTE);
    else
        p->routing.ids = add(p, IN_IDS, tokens * p->expected.routing.top_k, id_bytes(p), JUNK_BYTE);
}

static void build_input(trip *p)
{
    const scenario *s = &p->s;
    const rig_dispatch *d = &p->dispatch;
    int64_t tokens = p->expected.tokens;
    ty_dispatch_input *in = &p->input;
    *in = TY_INIT(ty_dispatch_input, .hidden = s->hidden, .dtype = s->dtype, .cast = s->cast,
                  .scale_format = s->scale_format, .num_scales = s->num_scales,
                  .scale_bytes = s->scale_bytes, .sms = s->sms);
    in->rows = add(p, IN_ROWS, tokens * d->hidden, rig_dtype_bytes(d->dtype), NAN_BYTE);
    int64_t scales = lay_out_scales(s->scales_in, tokens, s->num_scales, &in->scale_row_stride,
                                    &in->scale_column_stride);
    in->scales = add(p, IN_SCALES, scales, (size_t)d->scale_bytes, NAN_BYTE);
    if (s->global_scale != 0)
        in->global_scale = add(p, IN_GLOBAL_SCALE, 1, 4, NAN_BYTE);
    if (s->side)
        in->side = add(p, IN_SIDE, tokens * p->expected.routing.top_k, 4, NAN_BYTE);
}

/* A combine's input is as long as the output of the dispatch that made the plan. */
static int64_t result_rows(const trip *p, int64_t capacity)
{
    int64_t least = p->s.replays ? p->s.replays->output.capacity : p->expected.rows;
    return capacity > least ? capacity : least;
}

static int64_t capacity_of(trip *p)
{
    int64_t rows = p->expected.rows;
    if (p->expected.routing.drops && !p->expected.routing.expert_stride)
        return p->expected.routing.capacity;
    if (p->s.capacity == WORST_CASE) {
        OK(ty_worst_case_rows(p->group, p->s.replays ? &p->s.replays->routing : &p->routing,
                              &rows));
        if (rows < p->expected.rows)
            trip_fail(p, "%lld rows arrive, but the worst case is %lld",
                      (long long)p->expected.rows, (long long)rows);
    }
    rows += p->s.spare_rows;
    return p->s.echo ? result_rows(p, rows) : rows;
}

/* With an expert stride, each expert has its own block of scales. */
static int64_t lay_out_output_scales(trip *p)
{
    ty_dispatch_output *out = &p->output;
    int64_t stride = p->expected.routing.expert_stride, columns = rig_row_scales(&p->dispatch);
    if (p->s.scales_out == BLOCKED) {
        out->blocked_scales = true;
        int64_t rows = ((stride ? stride : out->capacity) + 127) / 128 * 128;
        return rows * columns * (stride ? p->expected.local_experts : 1);
    }
    bool blocks = stride && p->s.scales_out == COLUMN_MAJOR;
    int64_t span = lay_out_scales(p->s.scales_out, blocks ? stride : out->capacity, columns,
                                  &out->scale_row_stride, &out->scale_column_stride);
    if (!blocks)
        return span;
    out->scale_expert_stride = span;
    return span * ((out->capacity + stride - 1) / stride);
}

static int64_t side_columns(const trip *p)
{
    return p->s.layout == TY_LAYOUT_RANK ? p->expected.routing.top_k : 1;
}

/* Where this rank's rows lie in the group's buffer. */
static void *place_in_buffer(const trip *p, uint64_t bytes)
{
    uint64_t offset = (uint64_t)(p->t->rank % 5) * 256;
    offset += p->s.misaligned ? rig_dtype_bytes(p->combine.dtype) : 0;
    REQUIRE(p->t->buffer && offset + bytes <= p->t->buffer_bytes);
    return p->t->buffer_memory + offset;
}

static void build_output(trip *p)
{
    const rig_dispatch *d = &p->dispatch;
    int64_t capacity = capacity_of(p), experts = p->expected.local_experts;
    size_t element = d->cast ? 1 : rig_dtype_bytes(d->dtype);
    ty_dispatch_output *out = &p->output;
    *out = TY_INIT(ty_dispatch_output, .capacity = capacity);
    if (!p->s.replays) {
        int64_t batch = p->expected.tokens, window = p->t->options.max_tokens;
        int64_t arrivals = p->s.drops ? p->t->ranks * (batch > window ? batch : window) : capacity;
        out->memory_bytes = ty_arrival_memory_size(p->group, arrivals);
        out->memory = add_plan_memory(p, ARRIVAL_MEMORY, out->memory_bytes);
    }
    if (p->s.echo && p->s.in_place)
        out->rows = place_in_buffer(p, (uint64_t)capacity * rig_row_bytes(d));
    else
        out->rows =
            add(p, OUT_ROWS, capacity * (int64_t)(rig_row_bytes(d) / element), element, NAN_BYTE);
    if (p->expected.routing.drops)
        out->dropped = add(p, OUT_DROPPED, 1, 4, JUNK_BYTE);
    size_t scale_bytes = (size_t)lay_out_output_scales(p) * rig_scale_bytes(d);
    size_t unit = out->blocked_scales ? 16 : rig_scale_bytes(d);
    out->scales = add(p, OUT_SCALES, (int64_t)(scale_bytes / unit), unit, NAN_BYTE);
    out->side = add(p, OUT_SIDE, capacity * side_columns(p), 4, NAN_BYTE);
    out->ids = add(p, OUT_IDS, capacity * side_columns(p), id_bytes(p), JUNK_BYTE);
    out->origins = add(p, OUT_ORIGINS, capacity * 3, 4, JUNK_BYTE);
    out->counts = add(p, OUT_COUNTS, experts, 4, JUNK_BYTE);
    if (p->s.layout == TY_LAYOUT_EXPERT)
        out->offsets = add(p, OUT_OFFSETS, experts + 1, 4, JUNK_BYTE);
    out->source_counts = add(p, OUT_SOURCE_COUNTS, p->t->ranks, 4, JUNK_BYTE);
}

static void build_combine(trip *p)
{
    const scenario *s = &p->s;
    const rig_combine *c = &p->combine;
    size_t size = rig_dtype_bytes(c->dtype);
    int64_t rows = result_rows(p, p->output.capacity);
    int64_t tokens = p->expected.tokens, slots = tokens * p->expected.routing.top_k;

    ty_combine_input *in = &p->results;
    *in = TY_INIT(ty_combine_input, .hidden = s->result_hidden, .dtype = s->result_dtype,
                  .sum = s->sum, .cast = s->result_cast, .sms = s->sms,
                  .buffer = s->in_place ? p->t->buffer : NULL);
    in->flags = s->adds_side ? TY_ADD_SIDE : 0;
    in->rows = s->echo ? p->output.rows : add(p, RESULT_ROWS, rows * c->hidden, size, NAN_BYTE);
    if (s->in_place)
        in->rows = place_in_buffer(p, (uint64_t)(rows * c->hidden) * size);
    if (c->row_weights)
        in->row_weights = add(p, RESULT_WEIGHTS, rows, 4, NAN_BYTE);
    if (c->side)
        in->side = add(p, RESULT_SIDE, rows * side_columns(p), 4, NAN_BYTE);

    ty_combine_output *out = &p->sums;
    *out = TY_INIT(ty_combine_output, .rows = add(p, SUM_ROWS, tokens * c->hidden, size, NAN_BYTE));
    out->side = add(p, SUM_SIDE, slots, 4, NAN_BYTE);
    if (out->side) /* the two are left out together */
        out->lost = add(p, SUM_LOST, tokens, 4, JUNK_BYTE);
    if (c->weights)
        out->weights = add(p, SUM_WEIGHTS, slots, 4, NAN_BYTE);
    for (int32_t b = 0; b < 2; b++)
        if (c->bias[b])
            out->bias[b] = add(p, SUM_BIAS_0 + b, tokens * c->hidden, size, NAN_BYTE);
}

/* ---- Numbers -------------------------------------------------------------------------------- */

static void describe_numbers(trip *p)
{
    const scenario *s = &p->s;
    const ty_group_options *group = &p->t->options;
    bool weighted = !s->unweighted && s->layout == TY_LAYOUT_EXPERT;
    p->dispatch = (rig_dispatch){.seed = s->seed,
                                 .hidden = first_given(s->hidden, group->hidden, 0),
                                 .dtype = first_given(s->dtype, group->dtype, TY_BF16),
                                 .cast = s->cast,
                                 .scale_format = s->scale_format,
                                 .num_scales = s->num_scales,
                                 .scale_bytes = first_given(s->scale_bytes, 4, 0),
                                 .id_type = s->id_type,
                                 .global_scale = s->global_scale != 0 ? s->global_scale : 1,
                                 .side = s->side,
                                 .exotic = s->exotic};
    p->combine = (rig_combine){.seed = s->seed,
                               .hidden = first_given(s->result_hidden, group->hidden, 0),
                               .dtype = first_given(s->result_dtype, group->dtype, TY_BF16),
                               .sum = s->sum,
                               .cast = s->result_cast,
                               .weights = weighted && s->sum == TY_SUM_EXACT,
                               .row_weights = weighted && s->sum == TY_SUM_PER_RANK,
                               .bias = {(s->biases & 1) != 0, (s->biases & 2) != 0},
                               .side = s->side_back,
                               .adds_side = s->adds_side,
                               .exotic = s->exotic,
                               .echo = s->echo};
}

static void write_ids(trip *p)
{
    const rig_plan *plan = &p->expected;
    const test_array *array = &p->arrays[IN_IDS];
    int64_t top_k = plan->routing.top_k;
    const int32_t *ids = p->given_ids;
    if (!array->host)
        return;
    ids += plan->routing.firsts[plan->rank] * top_k;
    if (p->s.mask)
        memset(array->host, 0, array->bytes);
    for (int64_t i = 0; i < plan->tokens * top_k; i++) {
        if (p->s.mask && ids[i] >= 0) /* any nonzero byte marks a rank */
            ((uint8_t *)array->host)[i / top_k * p->t->ranks + plan->expert_rank[ids[i]]] =
                (uint8_t)(1 << i % 8);
        else if (!p->s.mask && p->s.id_type == TY_IDS_INT64)
            ((int64_t *)array->host)[i] = ids[i];
        else if (!p->s.mask)
            ((int32_t *)array->host)[i] = ids[i];
    }
}

void trip_reload(trip *p)
{
    const test_array *a = p->arrays;
    for (int32_t i = 0; i < TRIP_ARRAY_COUNT; i++)
        test_array_poison(&a[i]);

    write_ids(p);
    ty_dispatch_input input = p->input;
    input.rows = a[IN_ROWS].host;
    input.scales = a[IN_SCALES].host;
    input.side = a[IN_SIDE].host;
    rig_dispatch_fill(&p->expected, &p->dispatch, &input);
    if (a[IN_GLOBAL_SCALE].host)
        memcpy(a[IN_GLOBAL_SCALE].host, &p->s.global_scale, sizeof(float));

    ty_combine_input results = {.rows = a[RESULT_ROWS].host,
                                .row_weights = a[RESULT_WEIGHTS].host,
                                .side = a[RESULT_SIDE].host};
    ty_combine_output sums = {.weights = a[SUM_WEIGHTS].host,
                              .bias = {a[SUM_BIAS_0].host, a[SUM_BIAS_1].host}};
    rig_combine_fill(&p->expected, &p->combine, &results, &sums);

    for (int32_t i = 0; i < TRIP_ARRAY_COUNT; i++)
        test_array_upload(p->t, &a[i]);
    p->t->device->synchronize(p->t->streams[0]);
}

void trip_reseed(trip *p)
{
    p->dispatch.seed = p->combine.seed = p->s.seed = rig_random(&p->t->random);
    if (p->s.replays)
        replan(p, &p->s.replays->expected.routing);
    else
        route(p);
    REQUIRE(p->expected.rows <= p->output.capacity);
    trip_reload(p);
}

/* ---- Trips ---------------------------------------------------------------------------------- */

static void begin_plan(trip *p)
{
    int32_t ranks = p->t->ranks;
    p->firsts = rig_calloc((size_t)ranks + 1, sizeof(int32_t));
    for (int32_t r = 0; r < ranks; r++)
        p->firsts[r + 1] =
            p->firsts[r] + (p->s.batches ? p->s.batches[r] : first_given(p->s.tokens, 16, 0));
    route(p);
    OK(ty_plan_create(p->group, &p->plan));
    build_routing(p);
}

static void borrow_plan(trip *p, const trip *owner)
{
    p->group = owner->group;
    p->plan = owner->plan;
    p->s.layout = owner->s.layout;
    p->s.id_type = owner->s.id_type;
    replan(p, &owner->expected.routing);
}

trip *trip_create(test *t, scenario s)
{
    trip *p = rig_calloc(1, sizeof *p);
    uint64_t seed = rig_random(&t->random);
    *p = (trip){.t = t, .s = s, .next = t->trips, .group = t->group};
    t->trips = p;
    p->s.seed = s.seed ? s.seed : seed;
    if (s.echo) {
        p->s.result_hidden = s.hidden;
        p->s.result_dtype = s.dtype;
    }
    if (s.replays)
        borrow_plan(p, s.replays);
    else
        begin_plan(p);
    describe_numbers(p);
    build_input(p);
    build_output(p);
    build_combine(p);
    trip_reload(p);
    return p;
}

void trip_destroy(trip *p)
{
    trip **link = &p->t->trips;
    while (*link != p)
        link = &(*link)->next;
    *link = p->next;

    if (!p->s.replays)
        ty_plan_destroy(p->plan);
    for (int32_t i = 0; i < TRIP_ARRAY_COUNT; i++) {
        test_array_destroy(p->t, &p->arrays[i]);
        free(p->first_run[i]);
    }
    rig_plan_destroy(&p->expected);
    free(p->firsts);
    free(p->ids);
    free(p->given_ids);
    free(p);
}

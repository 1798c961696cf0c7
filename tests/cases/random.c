/* Seeded groups, shapes and routings over every option. A failure prints its scenario, and the same
 * --seed and --rounds bring it back. */
#include "harness/trip.h"

#define BUFFER_BYTES (4 << 20)
#define MOST_RANKS 8
#define MOST_EXPERTS 300
#define TRIPS_PER_GROUP 12

/* `rng` is t->random for what ranks must agree on, and t->own_random for the rest. */
#define ONE_OF(rng, ...)                                                                           \
    (((const int32_t[]){__VA_ARGS__})[rig_below(                                                   \
        rng, (int32_t)(sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t)))])

static bool one_in(uint64_t *rng, int32_t odds)
{
    return rig_below(rng, odds) == 0;
}

static int32_t up_to(uint64_t *rng, int32_t most)
{
    return 1 + rig_below(rng, most);
}

static void open_group(test *t, int32_t placement[MOST_EXPERTS])
{
    uint64_t *rng = &t->random;
    test_group group = {.buffer_bytes = BUFFER_BYTES};
    group.hidden = ONE_OF(rng, 24, 128, 200, 256, 512, 1031, test_size(2048, 384));
    group.dtype = ONE_OF(rng, 0, TY_BF16, TY_BF16, TY_FP16, TY_FP32);
    group.top_k = ONE_OF(rng, 1, 2, 3, 4, 6, 8, 8, 13, TY_MAX_TOP_K);
    group.num_experts = up_to(rng, ONE_OF(rng, 8, 40, 40, MOST_EXPERTS));
    group.max_tokens = ONE_OF(rng, 1, 2, 5, 16, 33, 64, test_size(300, 70));
    group.lanes = ONE_OF(rng, 0, 1, 3);
    group.sms = ONE_OF(&t->own_random, 0, 0, 0, 1, 2, 5);
    group.hooks.rounds_before = one_in(rng, 4) ? 0 - (uint64_t)up_to(rng, 20) : 0;
    group.hooks.chunking.batch_tokens = ONE_OF(rng, 0, 1, 8);
    for (int32_t kind = 0; kind < TY_KINDS; kind++) {
        group.hooks.chunking.chunk_tokens[kind] = ONE_OF(rng, 0, 0, 1, 3, 8, 40);
        group.hooks.chunking.ring_tokens[kind] = ONE_OF(rng, 0, 0, 1, 6, 32);
    }
    for (int32_t e = 0; e < group.num_experts; e++)
        placement[e] = rig_below(rng, t->ranks);
    group.placement = one_in(rng, 3) ? placement : NULL;
    test_open(t, group);
}

/* Returns the largest batch. Wide rows get fewer tokens, which keeps the case quick. */
static int32_t choose_batches(test *t, int32_t batches[MOST_RANKS])
{
    uint64_t *rng = &t->random;
    const ty_group_options *group = &t->options;
    int32_t limit = group->max_tokens, largest = 0;
    int32_t affordable =
        test_size(1 << 21, 1 << 18) / (group->hidden * group->top_k * t->ranks) + 2;
    if (!t->turns && one_in(rng, 2))
        limit = ONE_OF(rng, limit + 1, 3 * limit, test_size(400, 90));
    limit = limit < affordable ? limit : affordable;
    for (int32_t r = 0; r < t->ranks; r++) {
        int32_t some = up_to(rng, limit);
        batches[r] = ONE_OF(rng, 0, 1, limit, limit, some, some, some, some);
        largest = batches[r] > largest ? batches[r] : largest;
    }
    return largest;
}

static void choose_routing(test *t, scenario *s)
{
    uint64_t *rng = &t->random, *own = &t->own_random;
    s->choices = ONE_OF(rng, DISTINCT, DISTINCT, ROUGH, ROUGH, SKEWED, FIRST);
    if (one_in(rng, 3))
        s->top_k = up_to(rng, t->options.top_k);
    if (one_in(rng, 4) && !t->options.placement)
        s->num_experts = up_to(rng, t->options.num_experts);
    s->layout = one_in(rng, 3) ? TY_LAYOUT_RANK : TY_LAYOUT_EXPERT;
    s->mask = s->layout == TY_LAYOUT_RANK && one_in(rng, 3);
    s->id_type = rig_below(own, 2);
    if (s->layout == TY_LAYOUT_EXPERT) {
        s->alignment = ONE_OF(own, 0, 0, 1, 3, 4, 16);
        bool affordable = t->options.num_experts <= 12 * t->ranks;
        s->expert_stride = affordable && one_in(own, 3) ? FITTED : 0;
    }
}

/* A length that the group's rows have room for, half of the time a multiple of 16 bytes. */
static int32_t choose_hidden(test *t, int32_t dtype, int32_t reserved_bytes)
{
    int32_t size = (int32_t)rig_dtype_bytes(dtype);
    int32_t room = t->options.hidden * (int32_t)rig_dtype_bytes(t->options.dtype) - reserved_bytes;
    int32_t hidden = up_to(&t->random, room / size);
    if (one_in(&t->random, 2))
        hidden = (room / size + hidden) / 2 / (16 / size) * (16 / size);
    return hidden ? hidden : 1;
}

static void choose_dispatch(test *t, scenario *s)
{
    uint64_t *rng = &t->random, *own = &t->own_random;
    switch (rig_below(rng, 6)) {
    case 0: break; /* the group's rows */
    case 1:
        s->dtype = up_to(rng, TY_BYTES);
        s->hidden = choose_hidden(t, s->dtype, 0);
        break;
    case 2:
        s->dtype = ONE_OF(rng, TY_BYTES, TY_BYTES, TY_BF16);
        s->scale_bytes = ONE_OF(rng, 0, 1, 4);
        s->num_scales = up_to(rng, s->scale_bytes == 1 ? 24 : 6);
        s->hidden = choose_hidden(t, s->dtype, 40);
        break;
    default:
        s->dtype = TY_BF16;
        s->cast = ONE_OF(rng, TY_CAST_FP8_PER_128, TY_CAST_FP8_PER_128, TY_CAST_FP8_PER_TOKEN);
        s->scale_format = rig_below(rng, 3);
        s->hidden = one_in(rng, 2) ? 0 : choose_hidden(t, TY_BF16, 0);
    }
    s->side = one_in(rng, 2);
    s->exotic = one_in(rng, 4);
    s->scales_in = rig_below(own, 3);
    s->scales_out = rig_below(own, 3);
    s->spare_rows = ONE_OF(own, 0, 0, 1, 37);
}

static void choose_combine(test *t, scenario *s)
{
    uint64_t *rng = &t->random;
    if (one_in(rng, 2)) {
        s->result_dtype = up_to(rng, TY_FP32);
        s->result_hidden = choose_hidden(t, s->result_dtype, 0);
    }
    s->sum = one_in(rng, 3) ? TY_SUM_PER_RANK : TY_SUM_EXACT;
    s->side_back = one_in(rng, 2);
    s->unweighted = one_in(rng, 4);
    s->biases = ONE_OF(&t->own_random, 0, 0, 1, 2, 3);
    s->echo = !s->cast && s->dtype != TY_BYTES && one_in(rng, 3);
}

/* No rank's output has more rows than this, whatever it chose for itself. */
static int64_t most_rows(const test *t, int32_t largest)
{
    int64_t pairs = (int64_t)largest * t->ranks * t->options.top_k;
    return pairs + 16 * (int64_t)t->options.num_experts + 40;
}

static void choose_mode(test *t, scenario *s, int32_t largest)
{
    uint64_t *own = &t->own_random;
    int32_t room = t->options.max_tokens;
    bool split = one_in(&t->random, 4);
    s->dispatch_mode = split ? SPLIT : rig_below(own, 3);
    s->combine_mode = split ? SPLIT : rig_below(own, 3);
    if (s->dispatch_mode == SPLIT && s->batches[t->rank] > room)
        s->dispatch_mode = WHOLE;
    if (s->combine_mode == SPLIT && largest > room)
        s->combine_mode = WHOLE;
    s->sms = ONE_OF(own, 0, 0, 0, 1, 2, 1000);
    s->misaligned = one_in(own, 4);
    s->omitted = one_in(own, 3) ? rig_below(own, 128) : 0;
    s->capacity = one_in(own, 4) ? COUNTED : EXACT;

    int64_t row_bytes = t->options.hidden * (int64_t)rig_dtype_bytes(t->options.dtype);
    if (one_in(own, 3) && largest <= room && most_rows(t, room) * row_bytes < BUFFER_BYTES / 2)
        s->capacity = WORST_CASE;
    s->in_place = one_in(&t->random, 3) && most_rows(t, largest) * row_bytes < BUFFER_BYTES;
    /* Rows with an expert stride are not so easily bounded. */
    if (s->replays)
        s->in_place &= s->replays->s.in_place;
    else if (s->in_place)
        s->expert_stride = 0;
}

/* Longer rows need a window with room to spare, and may have to stream. */
static bool can_add_side(const test *t, const scenario *s)
{
    int32_t layout = s->replays ? s->replays->s.layout : s->layout;
    return layout == TY_LAYOUT_RANK && s->side_back && !s->in_place && !t->turns &&
           t->options.max_tokens >= 5;
}

/* Plans stay alive until the group closes, and later trips replay them. */
static void make_trips(test *t)
{
    int32_t batches[TRIPS_PER_GROUP][MOST_RANKS], largest[TRIPS_PER_GROUP];
    trip *trips[TRIPS_PER_GROUP];
    for (int32_t i = 0, planned = 0; i < TRIPS_PER_GROUP; i++) {
        scenario s = {0};
        int32_t plan = planned;
        if (planned > 0 && one_in(&t->random, 4)) {
            plan = rig_below(&t->random, planned);
            s.replays = trips[plan];
        } else {
            largest[plan] = choose_batches(t, batches[plan]);
            choose_routing(t, &s);
        }
        s.batches = batches[plan];
        choose_dispatch(t, &s);
        choose_combine(t, &s);
        choose_mode(t, &s, largest[plan]);
        if (s.replays ? s.replays->s.mask : s.mask)
            s.side = s.side_back = false;
        s.adds_side = can_add_side(t, &s) && i % 2;
        if (s.adds_side && s.combine_mode == SPLIT)
            s.combine_mode = WHOLE;

        trip *p = trip_create(t, s);
        trip_make(p);
        if (s.replays)
            trip_destroy(p);
        else
            trips[planned++] = p;
    }
}

CASE(random_everything, .ranks = {1, 2, 3, 5, MOST_RANKS})
{
    int32_t groups = test_rounds(t->ranks <= 3 ? 96 : 48, 24) / TRIPS_PER_GROUP;
    for (int32_t g = 0; g == 0 || g < groups; g++) {
        int32_t placement[MOST_EXPERTS];
        open_group(t, placement);
        make_trips(t);
        test_close(t);
    }
}

/* Rule 9: bad input gets a message with the value in it, and the next call works. */
#include <math.h>
#include <string.h>

#include "harness/trip.h"

#define CULPRIT 1

/* A spoiler makes its n-th mistake and returns the words to expect, or NULL if it has no more. */
#define MISTAKE(words, ...)                                                                        \
    if (n-- == 0) {                                                                                \
        __VA_ARGS__;                                                                               \
        return words;                                                                              \
    }

static void *off_by(const void *address, size_t bytes)
{
    return (uint8_t *)address + bytes;
}

static const char *spoil_routing(trip *p, int32_t n)
{
    ty_routing *r = &p->routing;
    MISTAKE("routing.size 0", r->size = 0)
    MISTAKE("num_tokens -1", r->num_tokens = -1)
    MISTAKE("num_tokens 16777217", r->num_tokens = TY_MAX_TOKENS + 1)
    MISTAKE("top_k 3", r->top_k = 3)
    MISTAKE("top_k -1", r->top_k = -1)
    MISTAKE("num_experts 17", r->num_experts = 17)
    MISTAKE("id_type 7", r->id_type = 7)
    MISTAKE("layout 5", r->layout = 5)
    MISTAKE("alignment -8", r->alignment = -8)
    MISTAKE("expert_stride -5", r->expert_stride = -5)
    MISTAKE("expert_stride 2147483647", r->expert_stride = INT32_MAX)
    MISTAKE("alignment 128 rank", r->layout = TY_LAYOUT_RANK, r->alignment = 128,
            p->output.offsets = NULL, p->output.side = NULL, p->output.ids = NULL)
    MISTAKE("ids NULL", r->ids = NULL)
    MISTAKE("ids aligned 4", r->ids = off_by(r->ids, 2))
    MISTAKE("ids mask", r->mask = r->ids)
    MISTAKE("mask layout", r->mask = r->ids, r->ids = NULL)
    MISTAKE("memory NULL", r->memory = NULL)
    MISTAKE("memory aligned 16", r->memory = off_by(r->memory, 8))
    MISTAKE("memory_bytes 100", r->memory_bytes = 100)
    return NULL;
}

static const char *spoil_dispatch_input(trip *p, int32_t n)
{
    ty_dispatch_input *in = &p->input;
    MISTAKE("input.size 12", in->size = 12)
    MISTAKE("abandon", in->flags = TY_ABANDON)
    MISTAKE("flags 0x40|0x41", in->flags = 0x40)
    MISTAKE("hidden -3", in->hidden = -3)
    MISTAKE("hidden 1000000 window", in->hidden = 1000000)
    MISTAKE("dtype 9", in->dtype = 9)
    MISTAKE("cast 5", in->cast = 5)
    MISTAKE("hidden 48 MXFP8 32", in->cast = TY_CAST_MXFP8, in->hidden = 48)
    MISTAKE("scale_format 1 own", in->cast = TY_CAST_NVFP4, in->scale_format = 1)
    MISTAKE("global_scale cast 3", in->cast = TY_CAST_MXFP8, in->global_scale = in->rows)
    MISTAKE("global_scale aligned", in->cast = TY_CAST_NVFP4,
            in->global_scale = off_by(in->rows, 2))
    MISTAKE("cast bf16", in->cast = TY_CAST_FP8_PER_128, in->dtype = TY_FP16)
    MISTAKE("cast scales", in->cast = TY_CAST_FP8_PER_128, in->num_scales = 2)
    MISTAKE("scale_format 3", in->cast = TY_CAST_FP8_PER_128, in->scale_format = 3)
    MISTAKE("scale_format 2 cast", in->scale_format = TY_SCALES_UE8M0)
    MISTAKE("num_scales -2", in->num_scales = -2)
    MISTAKE("scales NULL", in->num_scales = 2)
    MISTAKE("num_scales 0", in->scales = in->rows)
    MISTAKE("scale_bytes 2", in->scale_bytes = 2)
    MISTAKE("stride -4", in->num_scales = 2, in->scales = in->rows, in->scale_row_stride = -4)
    MISTAKE("sms -1", in->sms = -1)
    MISTAKE("reserved 6", in->reserved = 6)
    MISTAKE("rows NULL", in->rows = NULL)
    MISTAKE("rows aligned 2", in->rows = off_by(in->rows, 1))
    MISTAKE("side aligned 4", in->side = off_by(in->rows, 2))
    return NULL;
}

static const char *spoil_dispatch_output(trip *p, int32_t n)
{
    ty_dispatch_output *out = &p->output;
    MISTAKE("output.size 4000000", out->size = 4000000)
    MISTAKE("blocked_scales 6", out->blocked_scales = 6)
    MISTAKE("blocked_scales strides", out->blocked_scales = 1, out->scale_column_stride = 1)
    MISTAKE("dropped drops", out->dropped = out->counts)
    MISTAKE("capacity -1", out->capacity = -1)
    MISTAKE("capacity 4294967296", out->capacity = 1LL << 32)
    MISTAKE("rows NULL", out->rows = NULL)
    MISTAKE("scales NULL", out->scales = NULL)
    MISTAKE("scales aligned 4", out->scales = off_by(out->scales, 1))
    MISTAKE("scales overlap", out->scale_row_stride = 1)
    MISTAKE("stride -2", out->scale_column_stride = -2)
    MISTAKE("scale_expert_stride 64", out->scale_expert_stride = 64)
    MISTAKE("memory NULL", out->memory = NULL)
    MISTAKE("memory_bytes 16", out->memory_bytes = 16)
    MISTAKE("ids aligned 4", out->ids = off_by(out->ids, 1))
    MISTAKE("counts aligned 4", out->counts = off_by(out->counts, 2))
    return NULL;
}

static const char *spoil_combine_input(trip *p, int32_t n)
{
    ty_combine_input *in = &p->results;
    MISTAKE("input.size 0", in->size = 0)
    MISTAKE("abandon", in->flags = TY_ABANDON)
    MISTAKE("flags 0x8|0x9", in->flags = 8)
    MISTAKE("hidden -1", in->hidden = -1)
    MISTAKE("dtype 4", in->dtype = TY_BYTES)
    MISTAKE("sum 2", in->sum = 2)
    MISTAKE("reserved 6", in->reserved = 6)
    MISTAKE("cast 1 MXFP8", in->cast = TY_CAST_FP8_PER_128)
    MISTAKE("cast bf16", in->cast = TY_CAST_MXFP8, in->dtype = TY_FP16)
    MISTAKE("rows aligned 16", in->cast = TY_CAST_MXFP8, in->rows = off_by(in->rows, 2))
    MISTAKE("counters NULL", in->counter_rows = 64)
    MISTAKE("counters|counter_rows", in->counters = in->rows)
    MISTAKE("sms -7", in->sms = -7)
    MISTAKE("rows NULL", in->rows = NULL)
    MISTAKE("rows aligned 2", in->rows = off_by(in->rows, 1))
    MISTAKE("row_weights per_rank", in->row_weights = in->rows)
    MISTAKE("side aligned 4", in->side = off_by(in->rows, 1))
    MISTAKE("rows buffer", in->buffer = p->t->buffer)
    MISTAKE("rows buffer", in->buffer = p->t->buffer,
            in->rows = p->t->buffer_memory + p->t->buffer_bytes - 512)
    return NULL;
}

static const char *spoil_combine_output(trip *p, int32_t n)
{
    ty_combine_output *out = &p->sums;
    MISTAKE("output.size 8", out->size = 8)
    MISTAKE("reserved 6", out->reserved = 6)
    MISTAKE("rows NULL", out->rows = NULL)
    MISTAKE("rows aligned 2", out->rows = off_by(out->rows, 1))
    MISTAKE("weights exact", out->weights = out->side)
    MISTAKE("bias aligned 2", out->bias[1] = off_by(out->rows, 1))
    MISTAKE("side aligned 4", out->side = off_by(out->side, 2))
    return NULL;
}

typedef struct trial {
    const char *(*spoil)(trip *p, int32_t n);
    bool combine; /* the mistakes are in the combine */
    bool late;    /* they are found when the others no longer need this rank's consent */
    scenario s;
} trial;

static void check_bystander(trip *p, const trial *what)
{
    if (what->late) {
        (what->combine ? trip_check_combine : trip_check_dispatch)(p);
    } else {
        EXPECT(p->t, TY_INVALID, CULPRIT, "rank %d", CULPRIT);
        (what->combine ? trip_check_failed_combine : trip_check_failed_dispatch)(p);
    }
}

static void try_mistakes(test *t, trial what)
{
    OPEN(t, .buffer_bytes = 1 << 20);
    for (int32_t n = 0;; n++) {
        what.s.dispatch_mode = what.s.combine_mode = n % 2 ? LENT : WHOLE;
        trip *p = trip_create(t, what.s), right = *p, spare = *p;
        const char *words = what.spoil(t->rank == CULPRIT ? p : &spare, n);
        if (!words)
            return;
        test_begin(t);
        (what.combine ? trip_call : trip_dispatch)(p);
        test_settle(t);
        if (t->rank == CULPRIT)
            EXPECT(t, TY_INVALID, CULPRIT, "%s", words);
        else
            check_bystander(p, &what);
        trip_check_guards(p);

        /* A bad combine has not harmed the plan, and a plan whose dispatch failed can be reused. */
        *p = right;
        if (what.combine) {
            test_begin(t);
            trip_combine(p);
            test_settle(t);
            trip_check_combine(p);
        } else {
            trip_make(p);
        }
        trip_destroy(p);
    }
}

CASE(arguments_routing, .ranks = {3})
{
    try_mistakes(t, (trial){.spoil = spoil_routing});
}

CASE(arguments_dispatch_input, .ranks = {3})
{
    try_mistakes(t, (trial){.spoil = spoil_dispatch_input});
}

CASE(arguments_dispatch_output, .ranks = {3})
{
    try_mistakes(
        t,
        (trial){.spoil = spoil_dispatch_output, .late = true, .s = {.cast = TY_CAST_FP8_PER_128}});
}

CASE(arguments_combine_input, .ranks = {3})
{
    try_mistakes(t, (trial){.spoil = spoil_combine_input, .combine = true});
}

CASE(arguments_combine_output, .ranks = {3})
{
    try_mistakes(t, (trial){.spoil = spoil_combine_output,
                            .combine = true,
                            .late = true,
                            .s = {.layout = TY_LAYOUT_RANK}});
}

/* A rank with no usable output still has chunks to publish, return and free. */
CASE(arguments_output_of_a_stream, .traits = CONCURRENT)
{
    OPEN(t);
    for (int32_t combine = 0; combine < 2; combine++) {
        trip *p = TRIP(t, .tokens = 150);
        if (t->rank == CULPRIT)
            *(combine ? &p->sums.rows : &p->output.rows) = NULL;
        test_begin(t);
        (combine ? trip_call : trip_dispatch)(p);
        test_settle(t);
        if (t->rank == CULPRIT)
            EXPECT(t, TY_INVALID, CULPRIT, "rows NULL");
        else
            check_bystander(p, &(trial){.combine = combine, .late = true});
    }
    RUN(t);
}

/* The counts bring the news first, and the receive half that must follow repeats it. */
CASE(arguments_counts_of_a_failed_round, .traits = CONCURRENT)
{
    OPEN(t);
    trip *p = TRIP(t);
    ty_counts counts = {.size = sizeof counts};
    p->input.flags = t->rank == CULPRIT ? TY_ABANDON : 0;
    test_begin(t);
    trip_dispatch_send(p);
    EXPECT_NO_ERROR(t);
    test_note(t, ty_dispatch_counts(p->call, &counts, t->streams[0]));
    EXPECT(t, TY_INVALID, CULPRIT, " ");
    trip_dispatch_receive(p);
    test_settle(t);
    EXPECT(t, TY_INVALID, CULPRIT, " ");
    RUN(t);
}

#define EXPECT_REFUSAL(t, call, words) (test_note(t, call), EXPECT(t, TY_INVALID, ANY_RANK, words))

CASE(arguments_handles, .ranks = {1})
{
    OPEN(t);
    trip *p = TRIP(t);
    void *stream = t->streams[0], *memory = NULL;
    ty_call *call = NULL;
    int64_t rows = 0;
    test_begin(t);
    EXPECT_REFUSAL(t, ty_dispatch(NULL, &p->routing, &p->input, &p->output, stream), "plan NULL");
    EXPECT_REFUSAL(t, ty_dispatch(p->plan, NULL, &p->input, &p->output, stream), "plan empty");
    EXPECT_REFUSAL(t, ty_combine(p->plan, &p->results, &p->sums, stream), "plan empty");
    EXPECT_REFUSAL(t, ty_dispatch(p->plan, &p->routing, NULL, &p->output, stream), "input NULL");
    EXPECT_REFUSAL(t, ty_dispatch(p->plan, &p->routing, &p->input, NULL, stream), "output NULL");
    EXPECT_REFUSAL(t, ty_dispatch_send(p->plan, &p->routing, &p->input, stream, NULL), "call NULL");
    EXPECT_REFUSAL(t, ty_dispatch_receive(NULL, &p->output, stream), "call NULL");
    EXPECT_REFUSAL(t, ty_combine_receive(NULL, &p->sums, stream), "call NULL");
    OK(ty_dispatch_send(p->plan, &p->routing, &p->input, stream, &call));
    EXPECT_REFUSAL(t, ty_combine_receive(call, &p->sums, stream), "dispatch");
    EXPECT_REFUSAL(t, ty_dispatch_receive(call, &p->output, stream), "ended");
    EXPECT_REFUSAL(t, ty_plan_create(t->group, NULL), "plan NULL");
    EXPECT_REFUSAL(t, ty_group_check(NULL), "group NULL");
    EXPECT_REFUSAL(t, ty_group_get_info(t->group, NULL), "info NULL");
    EXPECT_REFUSAL(t, ty_worst_case_rows(t->group, NULL, &rows), "routing NULL");
    EXPECT_REFUSAL(t, ty_buffer_acquire(NULL, stream, &memory), "buffer NULL");
    EXPECT_REFUSAL(t, ty_device_query(7, 0, &(ty_device_info){0}), "device 7");
    ty_group_destroy(NULL);
    ty_plan_destroy(NULL);
    ty_buffer_destroy(NULL);
    test_settle(t);
    EXPECT_NO_ERROR(t);
    trip_make(p);
}

static const char *spoil_options(ty_group_options *o, int32_t n)
{
    static const int32_t placement[] = {0, 1, 9};
    MISTAKE("options.size 20", o->size = 20)
    MISTAKE("ranks 0", o->ranks = 0)
    MISTAKE("ranks 1025", o->ranks = TY_MAX_RANKS + 1)
    MISTAKE("rank 4", o->rank = 4)
    MISTAKE("device 2", o->device = 2)
    MISTAKE("device_index -1", o->device_index = -1)
    MISTAKE("hidden 0", o->hidden = 0)
    MISTAKE("hidden 16777217", o->hidden = TY_MAX_HIDDEN + 1)
    MISTAKE("dtype 5", o->dtype = 5)
    MISTAKE("num_experts 8193", o->num_experts = TY_MAX_EXPERTS + 1)
    MISTAKE("top_k 33", o->top_k = TY_MAX_TOP_K + 1)
    MISTAKE("max_tokens -32", o->max_tokens = -32)
    MISTAKE("lanes 9", o->lanes = TY_MAX_LANES + 1)
    MISTAKE("sms -2", o->sms = -2)
    MISTAKE("window_memory 3", o->window_memory = 3)
    MISTAKE("joins 6", o->joins = 6)
    MISTAKE("timeout -1.5", o->timeout = -1.5)
    MISTAKE("timeout nan", o->timeout = NAN)
    MISTAKE("placement expert 2 9", o->num_experts = 3, o->placement = placement)
    return NULL;
}

CASE(arguments_options)
{
    for (int32_t n = 0;; n++) {
        ty_group_options options = test_options(t, (test_group){0});
        const char *words = spoil_options(&options, n);
        if (!words)
            break;
        uint64_t bytes = 0;
        test_note(t, ty_window_size(&options, &bytes));
        EXPECT(t, TY_INVALID, ANY_RANK, "%s", words);
    }
    /* One rank's mistake becomes everybody's error. */
    ty_group_options options = test_options(t, (test_group){.top_k = t->rank == CULPRIT ? 33 : 2});
    test_create(t, &options, (ty_hooks){0});
    EXPECT(t, TY_INVALID, CULPRIT, "top_k 33");
    REQUIRE(!t->group);
    OPEN(t);
    RUN(t);
}

/* A program built against a later header works, until it sets a field that this library lacks. */
CASE(arguments_struct_sizes, .ranks = {1})
{
    OPEN(t);
    trip *p = TRIP(t);
    struct {
        ty_dispatch_input today;
        uint64_t tomorrow;
    } input = {p->input, 1};
    input.today.size = sizeof input;
    test_begin(t);
    EXPECT_REFUSAL(t, ty_dispatch(p->plan, &p->routing, &input.today, &p->output, t->streams[0]),
                   "input field");
    input.tomorrow = 0;
    OK(ty_dispatch(p->plan, &p->routing, &input.today, &p->output, t->streams[0]));
    test_settle(t);
    trip_check_dispatch(p);

    /* An answer stops at the caller's size, and leaves the size alone. */
    ty_group_info info;
    memset(&info, 0x5A, sizeof info);
    info.size = offsetof(ty_group_info, sms);
    OK(ty_group_get_info(t->group, &info));
    REQUIRE_EQUAL(info.size, offsetof(ty_group_info, sms));
    REQUIRE(info.window_bytes < 1 << 30);
    REQUIRE_EQUAL(info.sms, 0x5A5A5A5A);
    info.size = 0;
    EXPECT_REFUSAL(t, ty_group_get_info(t->group, &info), "info.size 0");
}

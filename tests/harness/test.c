#include "harness/test.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "harness/islands.h"
#include "harness/trip.h"

test_settings test_run;

void test_require_equal(int64_t got, int64_t want, const char *file, int line, const char *what)
{
    if (got != want)
        rig_fail("%s:%d: %s is %" PRId64 ", not %" PRId64, file, line, what, got, want);
}

int32_t test_size(int32_t full, int32_t quick)
{
    return test_run.quick ? quick : full;
}

int32_t test_rounds(int32_t full, int32_t quick)
{
    return test_run.rounds ? test_run.rounds : test_size(full, quick);
}

void test_jitter(test *t, double seconds)
{
    if (rig_below(&t->own_random, 2))
        rig_sleep(seconds * rig_below(&t->own_random, 1000) / 1000);
}

/* ---- Errors --------------------------------------------------------------------------------- */

static bool is_fatal(ty_status status)
{
    return status == TY_PEER || status == TY_ABORTED;
}

void test_note(test *t, ty_status status)
{
    if (status == TY_OK || t->error.count++ > 0)
        return;
    t->error.status = status;
    t->error.rank = ty_error_rank();
    t->error.cause = ty_error_cause();
    (void)snprintf(t->error.message, sizeof t->error.message, "%s", ty_error_message());
}

/* A number counts only as a whole, so that 32 is not found in 132 or in -32. */
static bool mentions(const char *message, const char *word)
{
    size_t length = strlen(word);
    for (const char *at = message; (at = strcasestr(at, word)); at++) {
        bool extends_left = at > message && (isdigit(at[-1]) || at[-1] == '-');
        if (!isdigit(word[length - 1]) || !(extends_left || isdigit(at[length])))
            return true;
    }
    return false;
}

static bool mentions_all(const char *message, const char *words)
{
    char copy[256], *rest = copy;
    (void)snprintf(copy, sizeof copy, "%s", words);
    for (char *choices; (choices = strtok_r(rest, " ", &rest));) {
        bool found = false;
        for (char *word; (word = strtok_r(choices, "|", &choices));)
            found |= mentions(message, word);
        if (!found)
            return false;
    }
    return true;
}

void test_expect(test *t, const char *file, int line, ty_status status, int32_t rank,
                 const char *format, ...)
{
    char words[256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(words, sizeof words, format, arguments);
    va_end(arguments);

    test_error got = t->error;
    t->error = (test_error){0};
    if (got.status != status || (rank != ANY_RANK && got.rank != rank) ||
        !mentions_all(got.message, words))
        rig_fail("%s:%d: expected %s from rank %d with the words [%s], but got %s from rank %d: %s",
                 file, line, ty_status_name(status), rank, words, ty_status_name(got.status),
                 got.rank, got.message);
    t->has_failed |= is_fatal(status);
    if (got.count > 1 && !is_fatal(status))
        rig_fail("%s:%d: %d errors instead of one, the first being: %s", file, line, got.count,
                 got.message);
}

/* ---- Phases --------------------------------------------------------------------------------- */

void test_begin(test *t)
{
    t->device->synchronize(t->streams[0]);
    rig_barrier(t->self);
}

static void wait_for_group(test *t, ty_group *group)
{
    for (int32_t s = 0; s < COUNT(t->streams); s++) {
        test_note(t, ty_group_synchronize(group, t->streams[s]));
        t->device->synchronize(t->streams[s]);
    }
    for (ty_status status = TY_OK; !is_fatal(status) && t->error.count < 100;) {
        status = ty_group_check(group);
        if (status == TY_OK)
            break;
        test_note(t, status);
    }
}

void test_wait(test *t)
{
    if (t->group && !test_is_gone(t, t->rank))
        wait_for_group(t, t->group);
    if (t->older_group)
        wait_for_group(t, t->older_group);
}

void test_settle(test *t)
{
    test_wait(t);
    rig_barrier(t->self);
}

/* ---- Groups --------------------------------------------------------------------------------- */

static int all_gather(void *context, const void *mine, void *all, size_t bytes)
{
    return rig_all_gather(((test *)context)->self, mine, all, bytes);
}

static int interrupted(void *context)
{
    test *t = context;
    return atomic_load(&t->interrupt) || rig_interrupted(t->self);
}

static int32_t given_or(int32_t value, int32_t fallback)
{
    return value ? value : fallback;
}

static int32_t device_index(const test *t)
{
    return t->kind == TY_DEVICE_CUDA ? t->rank % test_run.gpus : 0;
}

ty_group_options test_options(test *t, test_group group)
{
    ty_group_options options = TY_INIT(
        ty_group_options, .rank = t->rank, .ranks = t->ranks, .device = t->kind,
        .device_index = device_index(t), .hidden = given_or(group.hidden, 256),
        .dtype = group.dtype, .num_experts = given_or(group.num_experts, 16),
        .spare_experts = group.spare_experts, .top_k = given_or(group.top_k, 2),
        .max_tokens = given_or(group.max_tokens, 32), .lanes = group.lanes, .sms = group.sms,
        .window_memory = given_or(group.window_memory, test_run.host_windows ? TY_MEMORY_HOST : 0),
        .timeout = group.timeout ? group.timeout : test_run.timeout, .placement = group.placement,
        .uses = group.uses, .messages = group.messages, .num_partners = group.num_partners,
        .partners = group.partners, .message_bytes = group.message_bytes, .all_gather = all_gather,
        .interrupted = interrupted, .context = t, .stream = t->streams[0]);
    islands_add_options(t, &options);
    return options;
}

void test_create(test *t, const ty_group_options *options, ty_hooks hooks)
{
    REQUIRE(!t->older_group);
    if (t->kind == test_run.device)
        hooks.path = test_run.path;
    if (t->turns) {
        hooks.take_turns = true;
        hooks.chunking.batch_tokens =
            TY_MAX_TOKENS; /* a chunked call needs both of its ends running */
    }
    islands_add_hooks(t, &hooks);
    t->older_group = t->group;
    t->group = NULL;
    t->options = *options;
    rig_barrier(t->self);
    test_note(t, ty_group_create_hooked(options, &hooks, &t->group));
    rig_barrier(t->self);
    if (t->group)
        islands_expect(t, &hooks);
}

ty_group_info test_info(const test *t)
{
    ty_group_info info = {.size = sizeof info};
    OK(ty_group_get_info(t->group, &info));
    return info;
}

void test_open(test *t, test_group group)
{
    ty_group_options options = test_options(t, group);
    test_create(t, &options, group.hooks);
    EXPECT_NO_ERROR(t);
    if (!group.buffer_bytes)
        return;
    void *memory = NULL;
    t->buffer_bytes = group.buffer_bytes + 4096 + (uint64_t)(t->rank % 3) * 1500000;
    OK(ty_buffer_create(t->group, t->buffer_bytes, &t->buffer));
    OK(ty_buffer_acquire(t->buffer, t->streams[0], &memory));
    t->buffer_memory = memory;
    test_settle(t);
}

void test_close(test *t)
{
    test_settle(t);
    if (t->has_failed)
        t->error = (test_error){0};
    t->has_failed = false;
    EXPECT_NO_ERROR(t);
    while (t->trips)
        trip_destroy(t->trips);
    ty_group_destroy(t->group);
    ty_group_destroy(t->older_group);
    t->group = t->older_group = NULL;
    t->buffer = NULL;
    t->gone = 0;
    rig_barrier(t->self);
}

/* ---- Cases ---------------------------------------------------------------------------------- */

static void take_device(test *t, int32_t kind)
{
    t->kind = kind;
    t->device = rig_device_open(kind, device_index(t));
    for (int32_t s = 0; s < COUNT(t->streams); s++)
        t->streams[s] = t->device->stream_create();
    test_arena_create(t);
    test_begin(t);
}

static void leave_device(test *t)
{
    test_arena_destroy(t);
    for (int32_t s = 0; s < COUNT(t->streams); s++)
        t->device->stream_destroy(t->streams[s]);
    rig_barrier(t->self);
}

void test_switch_device(test *t, int32_t kind)
{
    leave_device(t);
    take_device(t, kind);
}

static void stop_kernels(rig_rank *self)
{
    test *t = self->user;
    if (t->group)
        ty_group_abort(t->group);
    if (t->older_group)
        ty_group_abort(t->older_group);
    if (t->device)
        t->device->drain();
}

void test_perform(rig_rank *self, const test_case *definition, void *shared)
{
    /* A case's numbers must not depend on which cases ran before it. */
    uint64_t seed = rig_derive(test_run.seed, (uint64_t)self->ranks);
    for (const char *c = definition->name; *c; c++)
        seed = rig_derive(seed, (uint64_t)*c);

    test t = {.self = self,
              .rank = self->rank,
              .ranks = self->ranks,
              .random = seed,
              .own_random = rig_derive(seed, (uint64_t)self->rank),
              .shared = shared,
              .network = test_run.network,
              .turns = test_run.turns && self->ranks > 1};
    self->user = &t;
    self->on_failure = stop_kernels;
    islands_enter_host(&t);
    take_device(&t, test_run.device);
    definition->body(&t);
    test_close(&t);
    leave_device(&t);
    self->on_failure = NULL;
    self->user = NULL;
}

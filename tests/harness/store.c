#include "harness/store.h"

#include <stdlib.h>
#include <string.h>

#include "rig/numbers.h"

static uint64_t word_of(uint64_t seed, int32_t dtype, uint64_t index)
{
    /* The exponent's high bits are fixed, in each element of the word. */
    static const uint64_t kept[] = {[TY_BF16] = 0x83FF83FF83FF83FF,
                                    [TY_FP16] = 0x9FFF9FFF9FFF9FFF,
                                    [TY_FP32] = 0x83FFFFFF83FFFFFF};
    static const uint64_t set[] = {[TY_BF16] = 0x3C003C003C003C00,
                                   [TY_FP16] = 0x2000200020002000,
                                   [TY_FP32] = 0x3C0000003C000000};
    uint64_t state = seed + index * 0x9E3779B97F4A7C15, bits = rig_random(&state);
    return dtype == TY_BYTES || bits % 61 == 0 ? bits : (bits & kept[dtype]) | set[dtype];
}

void test_sequence(uint64_t seed, int32_t dtype, size_t offset, size_t bytes, void *to)
{
    for (size_t done = 0, part; done < bytes; done += part) {
        uint64_t word = word_of(seed, dtype, (offset + done) / 8);
        size_t skipped = (offset + done) % 8;
        part = TY_MIN(8 - skipped, bytes - done);
        memcpy((uint8_t *)to + done, (uint8_t *)&word + skipped, part);
    }
}

void test_add_term(float *total, const void *term, int32_t dtype, size_t count)
{
    float *values = rig_calloc(count + 1, sizeof *values);
    rig_widen(values, term, dtype, (int32_t)count);
    for (size_t i = 0; i < count; i++)
        total[i] += values[i];
    free(values);
}

void test_require_bytes(const void *got, const void *expected, size_t bytes, const char *what)
{
    const uint8_t *a = got, *b = expected;
    if (!bytes || memcmp(a, b, bytes) == 0)
        return;
    size_t at = 0;
    while (a[at] == b[at])
        at++;
    rig_fail("%s: byte %zu of %zu is %#x, not %#x", what, at, bytes, a[at], b[at]);
}

store store_create(test *t, size_t bytes, int32_t memory)
{
    store s = {.t = t, .bytes = bytes, .dtype = TY_BYTES, .expected = rig_calloc(bytes, 1)};
    void *at = NULL;
    OK(ty_storage_create(t->group, &TY_INIT(ty_storage_options, .bytes = bytes, .memory = memory),
                         &s.storage, &at));
    s.at = at;
    REQUIRE((uintptr_t)at % 4096 == 0);
    store_check(&s, "a new storage");
    return s;
}

void store_forget(store *s)
{
    free(s->expected);
    s->expected = NULL;
}

void store_contents(const store *s, int32_t rank, size_t offset, size_t bytes, void *to)
{
    test_sequence(rig_derive(s->seed, (uint64_t)rank), s->dtype, offset, bytes, to);
}

void store_fill(store *s, int32_t dtype)
{
    test *t = s->t;
    s->dtype = dtype;
    s->seed = rig_random(&t->random);
    store_contents(s, t->rank, 0, s->bytes, s->expected);
    t->device->copy(s->at, s->expected, s->bytes, t->streams[0]);
    t->device->synchronize(t->streams[0]);
}

void store_check(const store *s, const char *what)
{
    test *t = s->t;
    uint8_t *got = rig_calloc(s->bytes, 1);
    t->device->copy(got, s->at, s->bytes, t->streams[0]);
    t->device->synchronize(t->streams[0]);
    test_require_bytes(got, s->expected, s->bytes, what);
    free(got);
}

/* Combines that send rows while another stream is still writing them. */
#include <pthread.h>

#include "harness/trip.h"

#define TARGET 0x01010101U /* so that a fill can raise a counter */

/* Stands for a GEMM. Its rows are NaN until it has written them. */
typedef struct writer {
    trip *p;
    test_array rows, counters;
    int64_t parts, part_rows; /* an expert each, or without a stride all rows as one */
    int64_t blocks;           /* counters of a part */
} writer;

static writer writer_for(trip *p, int32_t counter_rows)
{
    const rig_plan *plan = &p->expected;
    int32_t stride = plan->routing.expert_stride;
    writer w = {.p = p,
                .parts = stride ? plan->local_experts : 1,
                .part_rows = stride ? stride : plan->rows};
    w.blocks = (w.part_rows + counter_rows - 1) / counter_rows;
    w.rows = test_array_create(p->t, p->arrays[RESULT_ROWS].bytes, 0, 0xFF, true);
    w.counters = test_array_create(p->t, 4 * (size_t)(w.parts * w.blocks) + 4, 0, 0, true);
    for (const test_array *array = &w.rows; array; array = array == &w.rows ? &w.counters : NULL) {
        test_array_poison(array);
        test_array_upload(p->t, array);
    }
    p->t->device->synchronize(p->t->streams[0]);
    p->results.rows = w.rows.at;
    p->results.counters = w.counters.at;
    p->results.counter_rows = counter_rows;
    p->results.counter_target = TARGET;
    return w;
}

/* Writes rows [first, end) and raises their counter, unless they hold no token. */
static void write_block(const writer *w, int64_t first, int64_t end, uint32_t *counter)
{
    const trip *p = w->p;
    const rig_device *device = p->t->device;
    size_t bytes = (size_t)p->combine.hidden * rig_dtype_bytes(p->combine.dtype);
    bool has_token = false;
    for (int64_t row = first; row < end; row++)
        has_token |= p->expected.origins[row].rank >= 0;
    if (!has_token)
        return;
    device->fill(counter, 1, 3, p->t->streams[1]); /* nearly there */
    device->copy((uint8_t *)w->rows.at + (size_t)first * bytes,
                 (uint8_t *)p->arrays[RESULT_ROWS].at + (size_t)first * bytes,
                 (size_t)(end - first) * bytes, p->t->streams[1]);
    if (p->t->kind == TY_DEVICE_CPU)
        __atomic_store_n(counter, TARGET, __ATOMIC_RELEASE);
    else
        device->fill(counter, 1, 4, p->t->streams[1]);
}

/* From the last counter to the first. */
static void *write_rows(void *argument)
{
    const writer *w = argument;
    int64_t each = w->p->results.counter_rows;
    uint32_t *counters = w->counters.at;
    rig_sleep(0.005);
    for (int64_t part = w->parts - 1; part >= 0; part--)
        for (int64_t block = w->blocks - 1; block >= 0; block--) {
            int64_t first = part * w->part_rows + block * each, end = (part + 1) * w->part_rows;
            write_block(w, first, first + each < end ? first + each : end,
                        counters + part * w->blocks + block);
        }
    return NULL;
}

static void run_counted(test *t, int32_t counter_rows, scenario s)
{
    trip *p = trip_create(t, s);
    writer w = writer_for(p, counter_rows);
    test_begin(t);
    trip_dispatch(p);
    test_settle(t);
    pthread_t thread = {0};
    bool sends_at_once = t->kind == TY_DEVICE_CPU;
    test_begin(t);
    REQUIRE(!sends_at_once || pthread_create(&thread, NULL, write_rows, &w) == 0);
    OK(ty_combine_send(p->plan, &p->results, t->streams[0], &p->call));
    if (sends_at_once)
        pthread_join(thread, NULL);
    else
        write_rows(&w);
    t->device->synchronize(t->streams[1]);
    trip_combine_receive(p);
    test_settle(t);
    trip_check(p);
    test_array_destroy(t, &w.rows);
    test_array_destroy(t, &w.counters);
    trip_destroy(p);
}

CASE(counters_let_rows_go, .ranks = {1, 4}, .traits = CONCURRENT)
{
    OPEN(t, .top_k = 5, .num_experts = 12, .max_tokens = 64);
    run_counted(t, 8,
                (scenario){.expert_stride = 100, .choices = ROUGH, .side_back = true, .sms = 2});
    run_counted(t, 300, (scenario){.tokens = 64, .expert_stride = 300, .sms = 1});
    run_counted(t, 16,
                (scenario){.tokens = 30, .alignment = 16, .result_cast = TY_CAST_MXFP8, .sms = 3});
    run_counted(t, 7, (scenario){.drops = true, .room = 30, .sms = 2});
}

CASE(counters_that_never_rise, .ranks = {1}, .traits = TIMED)
{
    OPEN(t, .timeout = 0.5);
    trip *p = TRIP(t);
    writer w = writer_for(p, 8);
    test_begin(t);
    trip_dispatch(p);
    test_note(t, ty_combine_send(p->plan, &p->results, t->streams[0], &p->call));
    trip_combine_receive(p);
    test_settle(t);
    EXPECT(t, TY_PEER, 0, "counters timeout");
    trip_check_failed_combine(p);
    test_array_destroy(t, &w.rows);
    test_array_destroy(t, &w.counters);
}

/* The scenario runner. A trip is a batch's way out and back: a dispatch and a combine, with seeded
 * inputs, poisoned outputs and the reference's idea of the result. */
#ifndef TEST_TRIP_H
#define TEST_TRIP_H

#include "harness/array.h"

enum { WHOLE, SPLIT, LENT };             /* how a call is made */
enum { DISTINCT, ROUGH, SKEWED, FIRST }; /* ROUGH has -1 and repeats; FIRST is 0, 1, ... */
enum { EXACT, COUNTED, WORST_CASE };     /* capacity; COUNTED asks between the halves */
enum { ROW_MAJOR, COLUMN_MAJOR, WITH_GAPS, BLOCKED }; /* scales; the last only going out */
#define FITTED (-1) /* an expert stride with just enough room for the fullest expert */

/* Fields that are passed on as they are mean what tokenyard.h says. Those in the second list may
 * differ between ranks. */
/* clang-format off */
#define SCENARIO_FIELDS(X)                                                                         \
    X(tokens)  /* of each rank; default 16 */                                                      \
    X(choices) /* DISTINCT ... */                                                                  \
    X(drops)   /* with `room` for a capacity; all ranks then space their experts alike */          \
    X(room)                                                                                        \
    X(top_k) X(num_experts) X(layout) X(mask)                                                      \
    X(hidden) X(dtype) X(cast) X(scale_format) X(num_scales) X(scale_bytes) X(side)                \
    X(result_hidden) X(result_dtype) X(result_cast) X(sum) X(side_back) X(in_place)                \
    X(adds_side)  /* TY_ADD_SIDE, with side_back */                                                \
    X(unweighted) /* otherwise the combine has whichever weights it can have */                    \
    X(biases)     /* bit b: bias[b] */                                                             \
    X(echo)       /* dispatch's output is combine's input */                                       \
    X(exotic)     /* zeros, denormals, Inf and NaN among the numbers */

#define SCENARIO_RANK_FIELDS(X)                                                                    \
    X(dispatch_mode) X(combine_mode) /* WHOLE ... */                                               \
    X(id_type) X(alignment) X(expert_stride) X(sms)                                                \
    X(capacity)               /* EXACT ... */                                                      \
    X(spare_rows)             /* added to the capacity */                                          \
    X(scales_in) X(scales_out) /* ROW_MAJOR ... */                                                 \
    X(omitted)                /* bit i: leave out the i-th optional output */                      \
    X(misaligned)             /* arrays have only their element's alignment */                     \
    X(stream)                 /* 0 or 1 */
/* clang-format on */

typedef struct trip trip;

typedef struct scenario {
    bool given; /* lets TRIP have no other argument */
#define SCENARIO_FIELD(name) int32_t name;
    SCENARIO_FIELDS(SCENARIO_FIELD)
    SCENARIO_RANK_FIELDS(SCENARIO_FIELD)
    const int32_t *batches; /* [ranks], instead of `tokens` */
    const int32_t *ids;     /* every rank's, instead of `choices` */
    const ty_placement *placement;
    const int32_t *seats; /* what that placement holds now */
    float global_scale;   /* 0 for none */
    uint64_t seed;        /* default: a new one */
    const trip *replays;  /* use this trip's plan, and so its routing */
} scenario;

/* Inputs first. The optional outputs are those from OUT_SIDE to OUT_SOURCE_COUNTS, and SUM_SIDE. */
/* clang-format off */
#define TRIP_ARRAYS(X)                                                                             \
    X(IN_IDS) X(IN_ROWS) X(IN_SCALES) X(IN_GLOBAL_SCALE) X(IN_SIDE)                                \
    X(RESULT_ROWS) X(RESULT_WEIGHTS) X(RESULT_SIDE) X(SUM_WEIGHTS) X(SUM_BIAS_0) X(SUM_BIAS_1)     \
    X(ROUTING_MEMORY) X(ARRIVAL_MEMORY) X(OUT_ROWS) X(OUT_SCALES) X(OUT_DROPPED)                   \
    X(OUT_SIDE) X(OUT_IDS) X(OUT_ORIGINS) X(OUT_COUNTS) X(OUT_OFFSETS) X(OUT_SOURCE_COUNTS)        \
    X(SUM_SIDE) X(SUM_LOST) X(SUM_ROWS)
/* clang-format on */

#define TRIP_ARRAY_INDEX(name) name,
enum { TRIP_ARRAYS(TRIP_ARRAY_INDEX) TRIP_ARRAY_COUNT };

struct trip {
    test *t;
    scenario s;
    trip *next;

    /* The reference's side. */
    int32_t *firsts, *ids;
    int32_t *given_ids; /* as the library gets them: experts, not seats, and none left out */
    rig_plan expected;
    rig_dispatch dispatch;
    rig_combine combine;
    test_array arrays[TRIP_ARRAY_COUNT];
    void *first_run[TRIP_ARRAY_COUNT]; /* copies, for trip_check_repeat */

    /* The library's side, which a case may spoil before the call. */
    ty_group *group;
    ty_plan *plan;
    ty_call *call;
    ty_routing routing;
    ty_dispatch_input input;
    ty_dispatch_output output;
    ty_combine_input results;
    ty_combine_output sums;
};

/* ---- Preparing ------------------------------------------------------------------------------ */

/* A trip through the newest group. It lives until test_close at most. */
#define TRIP(t, ...) trip_create(t, (scenario){.given = true, __VA_ARGS__})
trip *trip_create(test *t, scenario s);
void trip_destroy(trip *p);

/* Writes the inputs and poisons the outputs again. */
void trip_reload(trip *p);
/* The same with new numbers and a new routing, at the same addresses. */
void trip_reseed(trip *p);

/* From now on the reference leaves out the ranks that are gone. New routings do so anyway. */
void trip_apply_exclusions(trip *p);

/* ---- Calling. Errors are left for EXPECT ----------------------------------------------------- */

void trip_dispatch(trip *p);
void trip_combine(trip *p);
void trip_call(trip *p); /* both */

/* A send half that does not lend its input is followed by overwriting that input. */
void trip_dispatch_send(trip *p);
void trip_dispatch_receive(trip *p);
void trip_combine_send(trip *p);
void trip_combine_receive(trip *p);

/* ---- Checking, after test_settle ------------------------------------------------------------ */

/* No error is waiting, every output equals the reference, and nothing else was written. */
void trip_check_dispatch(trip *p);
void trip_check_combine(trip *p);
void trip_check(trip *p); /* both */

/* For a trip that is made many times. The first time this is trip_check. After that it is much
 * quicker, and stricter: every byte must be as it was then. It poisons the outputs again. */
void trip_check_repeat(trip *p);

/* The outputs are those of a failed call. */
void trip_check_failed_dispatch(trip *p);
void trip_check_failed_combine(trip *p);
void trip_check_guards(trip *p);

/* The host's copy of dispatch's output, as last checked. */
ty_dispatch_output trip_host_output(const trip *p);

/* Fails the case, and describes the scenario. */
__attribute__((format(printf, 2, 3))) _Noreturn void trip_fail(const trip *p, const char *format,
                                                               ...);

/* ---- All at once ---------------------------------------------------------------------------- */

/* Calls and checks, the counts of link rows and network rows included. */
void trip_make(trip *p);

/* Prepares a trip, makes it and destroys it. */
#define RUN(t, ...) trip_run(t, (scenario){.given = true, __VA_ARGS__})
void trip_run(test *t, scenario s);

#endif

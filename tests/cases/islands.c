/* What only a group of several islands can get wrong. `suite --islands N` covers the rest. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness/members.h"
#include "harness/trip.h"
#include "net/layout.h"
#include "net/proxy/control_message.h"
#include "os/error.h"
#include "protocol/format.h"
#include "protocol/links.h"

#define ISLANDS (NETWORK | CONCURRENT)
#define TOKENS 16

/* Four ranks become the islands {0, 1} and {2, 3}. Rank 2 relays for rank 0. */
enum { HOME = 0, RELAY = 2, FAR = 3 };

static void cut_in_two(test *t)
{
    t->network.islands = 2;
    t->network.scatter = false;
}

static void on_both_routes(test *t, void (*body)(test *t))
{
    for (int32_t route = TY_ROUTE_DIRECT; route <= TY_ROUTE_RELAYED; route++) {
        t->network.route = route;
        body(t);
        test_close(t);
    }
}

/* Every token chooses these two of the 16 experts. */
static const int32_t *always(int32_t ids[][2], int32_t tokens, int32_t first, int32_t second)
{
    for (int32_t token = 0; token < tokens; token++) {
        ids[token][0] = first;
        ids[token][1] = second;
    }
    return *ids;
}

/* ---- Results -------------------------------------------------------------------------------- */

static void tour(test *t)
{
    OPEN(t, .top_k = 6, .num_experts = 24, .buffer_bytes = 1 << 20);
    RUN(t, .choices = ROUGH, .cast = TY_CAST_FP8_PER_128, .side = true, .side_back = true);
    RUN(t, .sum = TY_SUM_PER_RANK, .dispatch_mode = SPLIT, .combine_mode = SPLIT, .exotic = true);
    RUN(t, .tokens = 100, .layout = TY_LAYOUT_RANK, .in_place = true, .biases = 3);
}

CASE(islands_of_any_shape, .ranks = {5}, .traits = ISLANDS)
{
    static const int32_t counts[] = {2, 3, 5};
    for (int32_t i = 0; i < COUNT(counts); i++) {
        t->network.islands = counts[i];
        t->network.scatter = i == 0;
        on_both_routes(t, tour);
    }
}

/* Every trip checks the counters; here the numbers are plain to see. */
static void count_crossings(test *t)
{
    int32_t ids[4 * TOKENS][2];
    OPEN(t);
    RUN(t, .ids = always(ids, COUNT(ids), 8, 12), .layout = TY_LAYOUT_RANK); /* ranks 2 and 3 */
    ty_group_stats stats = {.size = sizeof stats};
    OK(ty_group_get_stats(t->group, &stats));
    int32_t rows = t->route == TY_ROUTE_DIRECT ? 2 * TOKENS : TOKENS;
    REQUIRE_EQUAL(stats.dispatch_network_rows, t->rank < 2 ? rows : 0);
    REQUIRE_EQUAL(stats.combine_network_rows, t->rank < 2 ? 0 : rows);
}

CASE(islands_network_rows, .traits = ISLANDS)
{
    cut_in_two(t);
    on_both_routes(t, count_crossings);
}

static atomic_ullong posted_pieces[4]; /* by each rank, but for hellos and close messages */
static ty_posting (*_Atomic post_for_real)(ty_transport *transport, ty_write *write);

static ty_posting post_and_count(ty_transport *transport, ty_write *write)
{
    ty_imm_data imm = ty_imm_unpack(write->imm);
    ty_posting posting = post_for_real(transport, write);
    if (posting == TY_POSTED && (imm.what <= TY_IMM_DONE || ty_is_receipt(imm)))
        posted_pieces[imm.rank] += (uint64_t)write->count;
    return posting;
}

static ty_status open_counting(const ty_transport_request *request, uint64_t seed,
                               ty_transport **transport)
{
    (void)seed;
    TY_TRY(ty_fabric_open(request, transport));
    post_for_real = (*transport)->post;
    (*transport)->post = post_and_count;
    return TY_OK;
}

/* A proxy may post a call's last write after that call has returned. */
static ty_group_stats require_all_writes_counted(test *t)
{
    ty_group_stats stats = {.size = sizeof stats};
    test_settle(t);
    OK(ty_group_get_stats(t->group, &stats));
    uint64_t counted = stats.dispatch_network_writes + stats.combine_network_writes;
    for (double end = rig_seconds() + test_run.timeout;
         posted_pieces[t->rank] < counted && rig_seconds() < end;)
        rig_sleep(0.001);
    rig_sleep(0.02);
    REQUIRE_EQUAL(counted, posted_pieces[t->rank]);
    return stats;
}

static void count_writes(test *t)
{
    posted_pieces[t->rank] = 0;
    OPEN(t, .top_k = 3, .hooks = {.open_transport = open_counting});
    ty_group_stats before = {0};
    for (int32_t tokens = 5; tokens <= 200; tokens *= 40) {
        trip *p = TRIP(t, .tokens = tokens, .side_back = true);
        test_begin(t);
        trip_dispatch(p);
        ty_group_stats between = require_all_writes_counted(t);
        REQUIRE_EQUAL(between.combine_network_writes, before.combine_network_writes);
        test_begin(t);
        trip_combine(p);
        before = require_all_writes_counted(t);
        REQUIRE_EQUAL(before.dispatch_network_writes, between.dispatch_network_writes);
    }
}

CASE(islands_network_writes, .traits = ISLANDS)
{
    cut_in_two(t);
    t->network.shuffle = 0;
    on_both_routes(t, count_writes);
}

/* Trips follow each other with no wait on the host. They are an odd number, and all differ, so a
 * row that is read before it has landed holds another trip's numbers. */
static void make_many_trips(test *t)
{
    enum { BURST = 5 };
    OPEN(t, .hidden = 2048, .top_k = 3, .max_tokens = 16);
    trip *trips[BURST];
    for (int32_t i = 0; i < BURST; i++)
        trips[i] = TRIP(t, .tokens = i == 2 ? 24 : 3 + 3 * i, .cast = i == 1, .sum = i == 3,
                        .layout = i == 2, .dispatch_mode = i == 0, .combine_mode = i == 3);
    for (int32_t round = 0; round < test_rounds(100, 20); round += 2 * BURST) {
        test_begin(t);
        for (int32_t i = 0; i < BURST; i++)
            trip_call(trips[i]);
        test_settle(t);
        for (int32_t i = 0; i < BURST; i++)
            trip_check_repeat(trips[i]);
        trip_reload(trips[0]); /* split calls overwrite their input */
        trip_reload(trips[3]);
    }
}

/* Rule 11. A round is one call. */
CASE(islands_writes_in_any_order, .traits = ISLANDS)
{
    cut_in_two(t);
    t->network.shuffle = t->network.shuffle ? t->network.shuffle : test_run.seed;
    if (t->network.route)
        make_many_trips(t);
    else
        on_both_routes(t, make_many_trips);
}

/* Each rank goes at a moment of its own, while rows and heartbeats are on their way to it. */
static void start_sending(test *t)
{
    trip *p = TRIP(t, .tokens = 32, .dispatch_mode = SPLIT);
    test_begin(t);
    test_jitter(t, 0.005);
    trip_dispatch_send(p);
    test_jitter(t, 0.005);
}

static void recover_and_close(test *t)
{
    OPEN(t, .top_k = 4, .hooks = {.island = t->rank / 2});
    start_sending(t);
    OK(ty_group_recover(t->group, NULL));
    test_settle(t);
    RUN(t);
    start_sending(t);
    ty_group_destroy(t->group);
    t->group = NULL;
    t->has_failed = true; /* it may have heard of another's going first */
}

/* A round is one recovery or one close, on every rank. */
CASE(islands_close_and_recover_under_load, .traits = ISLANDS | CPU_ONLY)
{
    t->network.islands = 0;
    for (int32_t round = 0; round < test_rounds(20, 4); round += 4)
        on_both_routes(t, recover_and_close);
}

static void fill_hosts_of_8(test *t)
{
    t->network.islands = t->ranks / 8;
    t->network.route = t->network.route ? t->network.route : TY_ROUTE_RELAYED;
    OPEN(t, .hidden = 128, .top_k = 8, .num_experts = t->ranks, .max_tokens = 4, .timeout = 240);
    REQUIRE_EQUAL(t->islands, t->ranks / 8);
    RUN(t, .tokens = 4, .cast = TY_CAST_FP8_PER_128, .side = true, .side_back = true);
    RUN(t, .tokens = 4, .layout = TY_LAYOUT_RANK);
}

/* On the direct route they would need 63,488 sockets, so there they have to be processes. */
CASE(islands_256_ranks, .ranks = {256}, .traits = ISLANDS | SLOW | CPU_ONLY)
{
    fill_hosts_of_8(t);
}

/* For a machine of its own, with --processes. No target runs it. */
CASE(islands_1024_ranks, .ranks = {1024}, .traits = ISLANDS | SLOW | CPU_ONLY)
{
    fill_hosts_of_8(t);
}

/* ---- Options -------------------------------------------------------------------------------- */

static uint64_t window_of(const test *t, int32_t ranks, int32_t max_tokens, int32_t route)
{
    ty_group_options options =
        TY_INIT(ty_group_options, .ranks = ranks, .device = t->kind, .island_ranks = 8,
                .max_tokens = max_tokens, .hidden = 7168, .top_k = 8,
                .num_experts = TY_MAX(ranks, 256), .route = route);
    uint64_t bytes = 0;
    OK(ty_window_size(&options, &bytes));
    return bytes;
}

CASE(islands_windows_of_large_groups, .ranks = {1})
{
    for (int32_t ranks = 256; ranks <= 1024; ranks *= 4) {
        REQUIRE(window_of(t, ranks, 4096, 0) < 1000000000);
        REQUIRE(window_of(t, ranks, 4096, 0) > 4096 * 7168 * 2); /* a rank's own batch, at least */
        REQUIRE(window_of(t, ranks, 128, TY_ROUTE_RELAYED) < 1000000000);
    }
}

static ty_window_map decode_map(int32_t ranks, int32_t route)
{
    ty_islands islands;
    ty_group_options options = {
        .ranks = ranks, .hidden = 7168, .dtype = TY_BF16, .top_k = 8, .lanes = 2, .route = route};
    ty_window_map map = {.ranks = ranks, .max_tokens = 128, .top_k = 8, .local_experts = 1};
    uint64_t labels[TY_MAX_RANKS];
    for (int32_t rank = 0; rank < ranks; rank++)
        labels[rank] = (uint64_t)(rank / 8);
    ty_islands_build(&islands, &options, labels, NULL);
    ty_net_shape shape = ty_net_shape_of(&islands);
    ty_islands_lay_out(&shape, shape.links, &options, true, &map);
    return map;
}

CASE(islands_keep_split_calls_whole_by_default, .ranks = {1}, .traits = PURE)
{
    uint64_t pitch = ty_plain_format(7168, TY_BF16).pitch;
    uint64_t cast = ty_cast_format(7168, TY_CAST_FP8_PER_128, TY_SCALES_FLOAT).pitch;
    for (int32_t ranks = 16; ranks <= TY_MAX_RANKS; ranks += 8) {
        ty_window_map usual = decode_map(ranks, 0);
        REQUIRE_EQUAL(usual.remote.route, TY_ROUTE_DIRECT);
        REQUIRE_EQUAL(usual.split_tokens, 128);
        for (int kind = 0; kind < TY_KINDS; kind++)
            REQUIRE_EQUAL(ty_lane_tokens(&usual, kind, pitch, 8), 128);
        ty_window_map shortened = decode_map(ranks, TY_ROUTE_RELAYED);
        REQUIRE(shortened.remote.overlaps);
        REQUIRE_EQUAL(ty_lane_tokens(&shortened, TY_KIND_DISPATCH, cast, 8), 128);
    }
}

/* Opening a group checks its route. */
CASE(islands_default_route, .ranks = {2}, .traits = ISLANDS)
{
    cut_in_two(t);
    t->network.route = 0;
    for (int32_t tokens = 512; tokens <= 513; tokens++) {
        OPEN(t, .max_tokens = tokens);
        ty_group_info info = test_info(t);
        REQUIRE_EQUAL(info.route, tokens == 512 ? TY_ROUTE_DIRECT : TY_ROUTE_RELAYED);
        REQUIRE_EQUAL(info.split_tokens, tokens);
        REQUIRE(info.network_provider[0] && info.network_interface[0]);
        RUN(t, .tokens = tokens, .dispatch_mode = SPLIT, .combine_mode = SPLIT);
        test_close(t);
    }
}

CASE(islands_refuse_options, .traits = ISLANDS)
{
    static const struct {
        int32_t route, island_ranks;
        const char *provider, *interface;
        ty_status status;
        const char *words;
    } odd[] = {
        {TY_ROUTE_RELAYED, 2, .status = TY_MISMATCH, "route relayed direct"},
        {TY_ROUTE_DIRECT, 3, .status = TY_MISMATCH, "island_ranks 3 2"},
        {7, 2, .status = TY_INVALID, "route 7"},
        {TY_ROUTE_DIRECT, -5, .status = TY_INVALID, "island_ranks -5"},
        {TY_ROUTE_DIRECT, 2, .provider = "pigeon", .status = TY_UNAVAILABLE, "pigeon"},
        {TY_ROUTE_DIRECT, 2, .interface = "loft0", .status = TY_UNAVAILABLE, "loft0"},
    };
    cut_in_two(t);
    t->network.route = TY_ROUTE_DIRECT;
    for (int32_t i = 0; i < COUNT(odd); i++) {
        ty_group_options options = test_options(t, (test_group){0});
        if (t->rank == FAR) {
            options.route = odd[i].route;
            options.island_ranks = odd[i].island_ranks;
            options.network_provider = odd[i].provider ? odd[i].provider : options.network_provider;
            options.network_interface = odd[i].interface;
        }
        test_create(t, &options, (ty_hooks){0});
        EXPECT(t, odd[i].status, FAR, "%s", odd[i].words);
        REQUIRE(!t->group);
    }
    OPEN(t);
    RUN(t);
}

static ty_status open_with_odd_buffers(const ty_transport_request *request, uint64_t seed,
                                       ty_transport **transport)
{
    (void)seed;
    TY_TRY(ty_fabric_open(request, transport));
    (*transport)->buffer_bytes += request->rank == FAR;
    return TY_OK;
}

/* They would only time out. */
CASE(islands_refuse_unequal_buffers, .traits = ISLANDS)
{
    cut_in_two(t);
    t->network.shuffle = 0;
    ty_group_options options = test_options(t, (test_group){0});
    test_create(t, &options, (ty_hooks){.open_transport = open_with_odd_buffers});
    EXPECT(t, TY_MISMATCH, FAR, "rank %d FI_OFI_RXM_BUFFER_SIZE", FAR);
}

static void create_by_variables(rig_rank *self)
{
    ty_group_options options = TY_INIT(ty_group_options, .rank = self->rank, .ranks = self->ranks,
                                       .hidden = 8, .num_experts = 3, .top_k = 1, .max_tokens = 1,
                                       .all_gather = rig_all_gather, .context = self);
    test alone = {0};
    test_note(&alone, ty_group_create(&options, &alone.group));
    if (self->argument) {
        EXPECT(&alone, TY_INVALID, ANY_RANK, "%s", (const char *)self->argument);
        return;
    }
    EXPECT_NO_ERROR(&alone);
    REQUIRE_EQUAL(test_info(&alone).islands, 2);
    REQUIRE_EQUAL(test_info(&alone).route, TY_ROUTE_RELAYED);
    ty_group_destroy(alone.group);
}

CASE(islands_from_the_environment, .traits = NETWORK | STANDALONE)
{
    static char *const settings[][3] = {{"2", "relayed", NULL},
                                        {"2", "scenic", "TOKENYARD_ROUTE scenic"},
                                        {"two", "direct", "TOKENYARD_ISLAND_RANKS two"}};
    for (int32_t i = 0; i < COUNT(settings); i++) {
        char message[RIG_MESSAGE_BYTES];
        REQUIRE(setenv("TOKENYARD_ISLAND_RANKS", settings[i][0], 1) == 0);
        REQUIRE(setenv("TOKENYARD_ROUTE", settings[i][1], 1) == 0);
        if (!rig_run(3, false, create_by_variables, settings[i][2], message))
            rig_fail("%s", message);
    }
}

/* ---- Ranks that sleep or leave -------------------------------------------------------------- */

static void leave(test *t)
{
    ty_group_destroy(t->group);
    t->group = NULL;
}

static double timeout_for(bool for_a_leaver)
{
    return for_a_leaver ? 2 * test_run.timeout : test_size(1, 2);
}

/* A sleeper is named after the timeout, and a leaver long before. */
static void expect_named(test *t, int32_t culprit, bool has_left, double start)
{
    EXPECT(t, TY_PEER, culprit, "rank %d %s", culprit, has_left ? "destroyed" : "timeout");
    REQUIRE(!has_left || rig_seconds() - start < t->options.timeout);
}

/* After a trip that went well, one rank makes no more calls. */
static void lose_a_far_rank(test *t, bool leaves)
{
    OPEN(t, .timeout = timeout_for(leaves));
    trip *p = TRIP(t, .tokens = 100);
    trip_make(p);
    if (t->rank == FAR && leaves)
        leave(t);
    test_begin(t);
    double start = rig_seconds();
    if (t->rank != FAR)
        trip_dispatch(p);
    test_settle(t);
    if (t->rank != FAR) {
        expect_named(t, FAR, leaves, start);
        trip_check_failed_dispatch(p);
    }
}

static void far_rank_sleeps(test *t)
{
    lose_a_far_rank(t, false);
}

static void far_rank_leaves(test *t)
{
    lose_a_far_rank(t, true);
}

CASE(islands_far_rank_sleeps, .traits = ISLANDS | TIMED)
{
    cut_in_two(t);
    on_both_routes(t, far_rank_sleeps);
}

CASE(islands_far_rank_leaves, .traits = ISLANDS)
{
    cut_in_two(t);
    on_both_routes(t, far_rank_leaves);
}

/* The relay has no token and holds no row. It starts the combine, and never adds up what it was to
 * pass on. The home must blame it, and not the rank whose rows are missing. */
static void lose_the_relay(test *t, bool leaves)
{
    static const int32_t batches[] = {[HOME] = TOKENS, [FAR] = 0};
    int32_t ids[TOKENS][2];
    cut_in_two(t);
    t->network.route = TY_ROUTE_RELAYED;
    OPEN(t, .timeout = timeout_for(leaves));
    trip *p = TRIP(t, .batches = batches, .ids = always(ids, TOKENS, 12, 13),
                   .sum = TY_SUM_PER_RANK, .combine_mode = SPLIT);
    trip_make(p);
    test_begin(t);
    trip_combine_send(p);
    test_settle(t);
    if (t->rank == RELAY && leaves)
        leave(t);
    test_begin(t);
    double start = rig_seconds();
    if (t->rank != RELAY)
        trip_combine_receive(p);
    test_settle(t);
    if (t->rank == HOME) {
        expect_named(t, RELAY, leaves, start);
        trip_check_failed_combine(p);
    } else if (t->rank != RELAY && t->error.count) { /* it needed nothing, but may have heard */
        EXPECT(t, TY_PEER, RELAY, "rank %d", RELAY);
    }
    t->has_failed = true;
}

CASE(islands_relay_sleeps, .traits = ISLANDS | TIMED)
{
    lose_the_relay(t, false);
}

CASE(islands_relay_leaves, .traits = ISLANDS)
{
    lose_the_relay(t, true);
}

/* Over TCP a CPU sends results from where they lie. The home's process is stopped, with more on
 * their way to it than sockets hold. Once the call has failed, its input is the caller's again. */
static void freeze_the_home(test *t)
{
    enum { MANY = 256 };
    static const int32_t batches[] = {MANY, 0};
    int32_t ids[MANY][2];
    pid_t pids[2], mine = getpid();
    REQUIRE(rig_all_gather(t->self, &mine, pids, sizeof mine) == 0);
    cut_in_two(t);
    t->network.shuffle = 0;
    OPEN(t, .hidden = 1 << 17, .max_tokens = MANY, .timeout = timeout_for(false));
    trip *p = TRIP(t, .batches = batches, .ids = always(ids, MANY, 8, 9), .hidden = 8,
                   .layout = TY_LAYOUT_RANK, .result_hidden = 1 << 17,
                   .combine_mode = t->rank == HOME ? LENT : WHOLE);
    test_begin(t);
    trip_dispatch(p);
    if (t->rank == HOME)
        trip_combine_send(p);
    test_settle(t);
    if (t->rank != HOME) {
        rig_sleep(0.1); /* for the home's header */
        REQUIRE(kill(pids[HOME], SIGSTOP) == 0);
        trip_combine(p);
        t->device->fill(p->arrays[RESULT_ROWS].at, 0, p->arrays[RESULT_ROWS].bytes, NULL);
        REQUIRE(kill(pids[HOME], SIGCONT) == 0);
        EXPECT(t, TY_PEER, HOME, "rank 0 silent frozen");
    }
    rig_barrier(t->self);
    if (t->rank == HOME) {
        trip_combine_receive(p);
        (t->error.count ? trip_check_failed_combine : trip_check_combine)(p);
    }
    t->has_failed = true;
}

static void perform_freeze(rig_rank *self)
{
    test_perform(self, &(test_case){.name = "frozen", .body = freeze_the_home}, NULL);
}

CASE(islands_failed_call_gives_its_input_back, .traits = ISLANDS | STANDALONE | CPU_ONLY | TIMED)
{
    char message[RIG_MESSAGE_BYTES];
    if (!rig_run(2, true, perform_freeze, NULL, message))
        rig_fail("%s", message);
}

/* Each rank destroys its group the moment its own last call is over. Only the home has tokens, so
 * the others are done while their rows are still on the way to it. */
static void leave_at_once(test *t)
{
    static const int32_t batches[] = {[HOME] = 32, [FAR] = 0};
    for (int32_t life = 0; life < test_rounds(4, 2); life++) {
        OPEN(t, .hidden = 16384, .top_k = 8);
        trip *p = TRIP(t, .batches = batches, .sum = life % 2, .combine_mode = life / 2 % 2);
        test_begin(t);
        trip_call(p);
        leave(t);
        test_settle(t);
        trip_check(p);
        test_close(t);
    }
}

/* Destroying a group drains a GPU, so there it has to wait for the ranks that share that. */
CASE(islands_leave_after_the_last_call, .traits = ISLANDS | CPU_ONLY)
{
    cut_in_two(t);
    on_both_routes(t, leave_at_once);
    t->network.shuffle = test_run.seed;
    on_both_routes(t, leave_at_once);
}

/* The SM budget that follows from the links. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "harness/trip.h"

#define TRAFFIC(...) TY_INIT(ty_traffic, .sms = 132, .num_experts = 256, .top_k = 8, __VA_ARGS__)

static int32_t budget_of(ty_traffic traffic, const char *reason)
{
    ty_budget budget = {.size = sizeof budget};
    feclearexcept(FE_ALL_EXCEPT);
    OK(ty_sm_budget(&traffic, &budget));
    REQUIRE(!fetestexcept(FE_DIVBYZERO | FE_INVALID));
    REQUIRE(strstr(budget.reason, reason));
    return budget.sms;
}

CASE(budget_unknown_bandwidths, .traits = STANDALONE | PURE)
{
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 16, .hosts = 2), "and the network are unknown"), 132);
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 8), "NVLink's bandwidth is unknown"), 132);
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 1, .link_gbs = 450), "no link"), 132);
    /* A link that no row crosses says nothing. */
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 8, .network_gbs = 50), "unknown"), 132);
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 2, .hosts = 2, .link_gbs = 450), "unknown"), 132);
}

CASE(budget_follows_the_slowest_link, .traits = STANDALONE | PURE)
{
    /* 7 rows in 8 cross, so 514 GB/s arrive: 20.6 SMs, and 25.7 with the headroom. */
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 8, .link_gbs = 450), "NVLink, at 450"), 26);
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 2, .link_gbs = 450), "900 GB/s"), 46);
    /* A token reaches 6.5 ranks and crosses the network once, so 326 GB/s arrive. */
    ty_traffic two_hosts = TRAFFIC(.ranks = 16, .hosts = 2, .link_gbs = 450, .network_gbs = 50);
    REQUIRE_EQUAL(budget_of(two_hosts, "the network, at 50"), 18);
    two_hosts.network_gbs = 0;
    REQUIRE_EQUAL(budget_of(two_hosts, "NVLink, at 450"), 26);

    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 8, .link_gbs = 1e-300), "NVLink"), 4);
    REQUIRE_EQUAL(budget_of(TRAFFIC(.ranks = 2, .link_gbs = 1.7e308), "NVLink"), 132);
}

CASE(budget_stays_within_the_device, .traits = STANDALONE | PURE)
{
    for (int32_t ranks = 1; ranks <= TY_MAX_RANKS; ranks += ranks / 2 + 1) {
        for (int32_t experts = 1; experts <= TY_MAX_EXPERTS; experts *= 7) {
            ty_traffic traffic =
                TY_INIT(ty_traffic, .sms = 1 + ranks % 140, .ranks = ranks,
                        .hosts = (ranks + 2) / 3, .num_experts = experts, .top_k = 1 + ranks % 32,
                        .link_gbs = ranks % 2 * 300, .network_gbs = experts % 3 * 25);
            int32_t sms = budget_of(traffic, " ");
            REQUIRE(sms >= 1 && sms <= traffic.sms);
        }
    }
}

CASE(budget_refuses_nonsense, .traits = STANDALONE | PURE)
{
    const struct {
        ty_traffic traffic;
        const char *says;
    } mistakes[] = {
        {TRAFFIC(.ranks = 0), "traffic.ranks is 0"},
        {TRAFFIC(.ranks = 2, .hosts = 3), "traffic.hosts is 3"},
        {TRAFFIC(.ranks = 2, .link_gbs = -1), "traffic.link_gbs is -1"},
        {TRAFFIC(.ranks = 2, .network_gbs = NAN), "traffic.network_gbs is nan"},
    };
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++) {
        ty_budget budget = {.size = sizeof budget};
        REQUIRE_EQUAL(ty_sm_budget(&mistakes[i].traffic, &budget), TY_INVALID);
        REQUIRE(strstr(ty_error_message(), mistakes[i].says));
    }
}

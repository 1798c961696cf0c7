/* How many SMs it takes to keep the links busy. Any more would only be taken from the experts. */
#include <math.h>
#include <stdio.h>

#include "group/arguments.h"

/* What one SM of an H100 delivers at hidden 7168: 25 GB/s in a dispatch, and 26 in a combine
 * through return slots. A combine in place, at 60, never sets the budget. */
#define SM_GBS 25.0
/* Layout expert writes a row more than once, and filling a link takes more than its own rate. */
#define HEADROOM 1.25
#define FEWEST_SMS 4

typedef struct link {
    const char *name;
    double gbs;
    double load; /* the rows that cross it for each row delivered */
} link;

/* How many of `parts` equal parts of the experts a token reaches, if it chooses uniformly. */
static double parts_reached(const ty_traffic *traffic, int32_t parts)
{
    double experts = traffic->num_experts, elsewhere = experts - experts / parts, missed = 1;
    for (int32_t chosen = 0; chosen < TY_MIN(traffic->top_k, traffic->num_experts); chosen++)
        missed *= fmax(elsewhere - chosen, 0) / (experts - chosen);
    return parts * (1 - missed);
}

static ty_status check_bandwidth(const char *name, double gbs)
{
    if (gbs >= 0 && isfinite(gbs))
        return TY_OK;
    return TY_REFUSE("%s is %g, but must be positive, or 0 if it is unknown", name, gbs);
}

static ty_status read_traffic(const ty_traffic *given, ty_traffic *traffic)
{
    TY_TRY(ty_read_struct("traffic", given, traffic, sizeof *traffic));
    traffic->hosts = traffic->hosts ? traffic->hosts : 1;
    TY_TRY(ty_check_range("traffic.sms", traffic->sms, 1, INT32_MAX));
    TY_TRY(ty_check_range("traffic.ranks", traffic->ranks, 1, TY_MAX_RANKS));
    TY_TRY(ty_check_range("traffic.hosts", traffic->hosts, 1, traffic->ranks));
    TY_TRY(ty_check_range("traffic.num_experts", traffic->num_experts, 1, TY_MAX_EXPERTS));
    TY_TRY(ty_check_range("traffic.top_k", traffic->top_k, 1, TY_MAX_TOP_K));
    TY_TRY(check_bandwidth("traffic.link_gbs", traffic->link_gbs));
    return check_bandwidth("traffic.network_gbs", traffic->network_gbs);
}

/* A token crosses the network once for each other host, and NVLink for each other rank there. */
static void decide(const ty_traffic *traffic, ty_budget *budget)
{
    double ranks = traffic->ranks, hosts = traffic->hosts;
    double remote_hosts = parts_reached(traffic, traffic->hosts) * (1 - 1 / hosts);
    const link links[] = {
        {"NVLink", traffic->link_gbs, 1 - hosts / ranks},
        {"the network", traffic->network_gbs,
         remote_hosts / parts_reached(traffic, traffic->ranks)},
    };
    const link *slowest = NULL;
    double rate = INFINITY;
    for (const link *l = links; l < links + 2; l++) {
        if (l->load > 0 && l->gbs > 0 && (!slowest || l->gbs / l->load < rate)) {
            slowest = l;
            rate = l->gbs / l->load;
        }
    }

    double wanted = fmax(FEWEST_SMS, 2 * ceil(rate * HEADROOM / SM_GBS / 2));
    budget->sms = (int32_t)fmin(wanted, traffic->sms);
    if (slowest)
        (void)snprintf(budget->reason, sizeof budget->reason,
                       "%s, at %.4g GB/s, limits rows to %.4g GB/s, and one SM delivers %g",
                       slowest->name, slowest->gbs, rate, SM_GBS);
    else
        (void)snprintf(budget->reason, sizeof budget->reason, "%s, so nothing limits the rate",
                       ranks == 1       ? "one rank uses no link"
                       : hosts == 1     ? "NVLink's bandwidth is unknown"
                       : hosts == ranks ? "the network's bandwidth is unknown"
                                        : "the bandwidths of NVLink and the network are unknown");
}

ty_status ty_sm_budget(const ty_traffic *traffic, ty_budget *budget)
{
    ty_traffic resolved;
    ty_budget answer = {.size = sizeof answer};
    TY_TRY(read_traffic(traffic, &resolved));
    decide(&resolved, &answer);
    return ty_write_struct("budget", budget, &answer, sizeof answer);
}

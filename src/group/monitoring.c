#include "group/monitoring.h"

#include <stdlib.h>

#include "group/connect.h"
#include "group/health.h"
#include "group/share.h"

static_assert(sizeof(ty_monitor_address) <= TY_PAYLOAD_WORDS * sizeof(int32_t),
              "it must fit a bootstrap payload");

#define MAX_INCOMING 4096 /* unpolled gossip writes: a few from each peer */

static ty_status create_monitor(ty_group *group, ty_monitoring *monitoring, ty_transport *transport,
                                ty_monitor_address *contact)
{
    ty_status_page *pages[TY_MAX_RANKS];
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        pages[rank] = monitoring->pages.pieces[rank].host;
    monitoring->page = pages[group->ctx.rank];
    ty_monitor_setup setup = {.hosts = &group->hosts,
                              .rank = group->ctx.rank,
                              .epoch = group->epoch_state.epoch,
                              .timeout_ns = group->ctx.timeout_ns,
                              .report = group->ctx.report,
                              .pages = pages};
    return ty_monitor_create(&setup, transport, contact, &monitoring->monitor);
}

/* Follows the exchange of the monitors' addresses. */
static ty_status start_monitor(ty_group *group, ty_monitor *monitor)
{
    ty_monitor_address *contacts = calloc((size_t)group->bootstrap.ranks, sizeof *contacts);
    if (!contacts)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the ranks' addresses");
    for (int32_t rank = 0; rank < group->bootstrap.ranks; rank++)
        ty_bootstrap_read(&group->bootstrap, rank, &contacts[rank], sizeof *contacts);
    ty_status status = ty_monitor_start(monitor, contacts, ty_health_interrupted, group);
    free(contacts);
    return status;
}

/* Collective. Hosts that NVLink joins may have no network; each then monitors only its own
 * ranks. */
static ty_status find_transport(ty_group *group, ty_transport **transport)
{
    if (group->hosts.count == 1)
        return TY_OK;
    ty_transport_request request = ty_transport_request_of(group);
    request.max_incoming = MAX_INCOMING;
    ty_status status =
        ty_bootstrap_exchange(&group->bootstrap, ty_fabric_open(&request, transport), NULL, 0);
    if (status == TY_OK)
        return TY_OK;
    if (*transport)
        (*transport)->close(*transport);
    *transport = NULL;
    return group->memory == TY_MEMORY_FABRIC && !group->bootstrap.broken ? TY_OK : status;
}

ty_status ty_monitoring_start(ty_group *group, ty_monitoring *monitoring)
{
    ty_share_request request = {.name = "status page",
                                .host_only = true,
                                .persistent = true,
                                .bytes = ty_status_page_bytes(group->bootstrap.ranks),
                                .with = ty_neighbours(&group->hosts, group->ctx.rank)};
    ty_transport *transport = NULL;
    ty_monitor_address contact = {0};
    TY_TRY(ty_share(group, TY_OK, &request, &monitoring->pages));
    TY_TRY(find_transport(group, &transport));
    ty_status status = create_monitor(group, monitoring, transport, &contact);
    TY_TRY(ty_bootstrap_exchange(&group->bootstrap, status, &contact, sizeof contact));
    return ty_bootstrap_exchange(&group->bootstrap, start_monitor(group, monitoring->monitor), NULL,
                                 0);
}

void ty_monitoring_stop(ty_group *group, ty_monitoring *monitoring)
{
    ty_monitor_destroy(monitoring->monitor);
    ty_unshare(group, &monitoring->pages);
    *monitoring = (ty_monitoring){0};
}

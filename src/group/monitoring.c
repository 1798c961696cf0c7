/* Gives a rank its watch: a board that its neighbours map, and an endpoint for other hosts. */
#include <stdlib.h>

#include "group/group.h"

static_assert(sizeof(ty_watch_greeting) <= TY_NOTE_WORDS * sizeof(int32_t), "it travels as a note");

#define LANDINGS 4096 /* gazettes that a watch may find waiting: a few from each correspondent */

static ty_status create_watch(ty_group *group, ty_lookout *lookout, ty_transport *transport,
                              ty_watch_greeting *greeting)
{
    ty_board *boards[TY_MAX_RANKS];
    for (int32_t rank = 0; rank < group->team.ranks; rank++)
        boards[rank] = lookout->boards.pieces[rank].host;
    lookout->board = boards[group->site.rank];
    ty_watch_setup setup = {.hosts = &group->hosts,
                            .rank = group->site.rank,
                            .epoch = group->past.epoch,
                            .timeout_ns = group->site.timeout_ns,
                            .report = group->site.report,
                            .boards = boards};
    return ty_watch_create(&setup, transport, greeting, &lookout->watch);
}

/* After the meeting to which all brought their greetings. */
static ty_status start_watch(ty_group *group, ty_watch *watch)
{
    ty_watch_greeting *greetings = calloc((size_t)group->team.ranks, sizeof *greetings);
    if (!greetings)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for the ranks' addresses");
    for (int32_t rank = 0; rank < group->team.ranks; rank++)
        ty_team_read_note(&group->team, rank, &greetings[rank], sizeof *greetings);
    ty_status status = ty_watch_start(watch, greetings, ty_health_interrupted, group);
    free(greetings);
    return status;
}

/* Collective. Hosts that NVLink joins may have no network, and then watch only their own ranks. */
static ty_status find_transport(ty_group *group, ty_transport **transport)
{
    if (group->hosts.count == 1)
        return TY_OK;
    ty_transport_request request = ty_transport_request_of(group);
    request.landings = LANDINGS;
    ty_status status = ty_team_meet(&group->team, ty_fabric_open(&request, transport), NULL, 0);
    if (status == TY_OK)
        return TY_OK;
    if (*transport)
        (*transport)->close(*transport);
    *transport = NULL;
    return group->memory == TY_MEMORY_FABRIC && !group->team.broken ? TY_OK : status;
}

ty_status ty_lookout_post(ty_group *group, ty_lookout *lookout)
{
    ty_share_request request = {.name = "board",
                                .plain = true,
                                .lasting = true,
                                .bytes = ty_board_bytes(group->team.ranks),
                                .with = ty_neighbours(&group->hosts, group->site.rank)};
    ty_transport *transport = NULL;
    ty_watch_greeting greeting = {0};
    TY_TRY(ty_share(group, TY_OK, &request, &lookout->boards));
    TY_TRY(find_transport(group, &transport));
    ty_status status = create_watch(group, lookout, transport, &greeting);
    TY_TRY(ty_team_meet(&group->team, status, &greeting, sizeof greeting));
    return ty_team_meet(&group->team, start_watch(group, lookout->watch), NULL, 0);
}

void ty_lookout_dismiss(ty_group *group, ty_lookout *lookout)
{
    ty_watch_destroy(lookout->watch);
    ty_unshare(group, &lookout->boards);
    *lookout = (ty_lookout){0};
}

#include "hosts.h"
#include "rig/shuffle.h"

void open_host(host *self, int32_t rank, setup how)
{
    ty_transport_request request = {.provider = how.provider,
                                    .loopback = true,
                                    .rank = rank,
                                    .gpu = -1,
                                    .max_incoming =
                                        how.max_incoming ? how.max_incoming : MAX_INCOMING};
    uint32_t place = how.as_gpu ? TY_REGION_ON_GPU : 0;
    *self = (host){
        .source = {.at = malloc(REGION_BYTES),
                   .bytes = REGION_BYTES,
                   .uses = TY_REGION_SOURCE | place},
        .target = {.at = calloc(1, REGION_BYTES),
                   .bytes = REGION_BYTES,
                   .uses = TY_REGION_TARGET | TY_REGION_PROBE | place},
    };
    EXPECT(self->source.at && self->target.at);
    for (uint32_t at = 0; at < REGION_BYTES; at++)
        self->source.at[at] = (uint8_t)((at + (uint32_t)rank) * 2654435761U >> 24 | 1);
    EXPECT((!how.seed    ? ty_fabric_open(&request, &self->net)
            : how.as_gpu ? rig_open_shuffled_gpu(&request, how.seed, &self->net)
                         : rig_open_shuffled(&request, how.seed, &self->net)) == TY_OK);
    EXPECT(self->net->register_region(self->net, &self->source) == TY_OK);
    EXPECT(self->net->register_region(self->net, &self->target) == TY_OK);
}

void open_hosts(host *hosts, int32_t count, setup how)
{
    ty_address addresses[4];
    EXPECT(count <= 4);
    for (int32_t rank = 0; rank < count; rank++) {
        open_host(&hosts[rank], rank, how);
        addresses[rank] = hosts[rank].net->address;
    }
    for (int32_t rank = 0; rank < count; rank++)
        EXPECT(hosts[rank].net->add_peers(hosts[rank].net, addresses, count) == TY_OK);
}

void close_hosts(host *hosts, int32_t count)
{
    for (host *each = hosts; each < hosts + count; each++) {
        if (!each->net)
            continue;
        each->net->close(each->net);
        each->net = NULL;
        free(each->source.at);
        free(each->target.at);
    }
}

int32_t poll_all(host *hosts, int32_t count)
{
    int32_t total = 0;
    for (host *each = hosts; each < hosts + count; each++) {
        ty_event events[8];
        int32_t got = each->net ? each->net->poll(each->net, events, 8) : 0;
        for (const ty_event *event = events; event < events + got; event++) {
            EXPECT(event->kind == TY_EVENT_LANDED ? each->landed < MAX_INCOMING : !!event->write);
            each->sent += event->kind == TY_EVENT_SENT;
            each->failed += event->kind == TY_EVENT_FAILED;
            if (event->kind == TY_EVENT_LANDED)
                each->imms[each->landed++] = event->imm;
        }
        total += got;
    }
    return total;
}

ty_write write_of(const host *from, int32_t peer, const ty_key *to, uint64_t offset, uint64_t bytes)
{
    return (ty_write){
        .peer = peer, .count = 1, .pieces = {{&from->source, to, offset, offset, bytes}}};
}

static ty_posting attempt(host *self, ty_write *write)
{
    return write->count ? self->net->post(self->net, write)
                        : self->net->flush(self->net, &self->target, write);
}

ty_posting post_until_accepted(host *hosts, int32_t count, ty_write *write)
{
    uint64_t deadline = ty_clock_now() + PATIENCE;
    ty_posting posting;
    while ((posting = attempt(hosts, write)) == TY_POST_AGAIN) {
        EXPECT(ty_clock_now() < deadline);
        poll_all(hosts, count);
    }
    return posting;
}

bool is_zero(const uint8_t *at, uint64_t bytes)
{
    return at[0] == 0 && memcmp(at, at + 1, bytes - 1) == 0;
}

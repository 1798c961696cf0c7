#include <string.h>

#include "fuzz.h"
#include "net/layout.h"
#include "net/proxy/state.h"

#define SECRET 0xA5A5A5A5A5A5A5A5

static ty_status register_region(ty_transport *transport, ty_region *region)
{
    if (region->uses == TY_REGION_TARGET)
        ((host *)transport)->mailboxes = region->at;
    return TY_OK;
}

static ty_status add_peers(ty_transport *transport, const ty_address *addresses, int32_t ranks)
{
    (void)transport, (void)addresses, (void)ranks;
    return TY_OK;
}

static ty_posting finish(host *h, ty_write *write)
{
    h->events[h->waiting++] = (ty_event){.kind = TY_EVENT_SENT, .write = write};
    return TY_POSTED;
}

static ty_posting post(ty_transport *transport, ty_write *write)
{
    const ty_piece *piece = write->pieces;
    EXPECT(write->peer >= FIRST_REMOTE && write->peer < RANKS);
    ((host *)transport)->credits[write->peer] += ty_imm_unpack(write->imm).what == TY_IMM_FREED;
    ((host *)transport)->dones += ty_imm_unpack(write->imm).what == TY_IMM_DONE;
    EXPECT(piece->from_offset + piece->bytes <= piece->from->bytes);
    return finish((host *)transport, write);
}

static ty_posting flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    (void)probe;
    return finish((host *)transport, write);
}

static int32_t poll_events(ty_transport *transport, ty_event *events, int32_t most)
{
    host *h = (host *)transport;
    int32_t count = TY_MIN(most, h->waiting);
    h->waiting -= count;
    memcpy(events, h->events + h->waiting, (size_t)count * sizeof *events);
    return count;
}

static void close_transport(ty_transport *transport)
{
    (void)transport;
}

/* No larger than it has to be, so that a sanitizer sees any overrun. */
static void *zeros(uint64_t bytes)
{
    void *memory = aligned_alloc(TY_LINE, bytes);
    EXPECT(memory);
    return memset(memory, 0, bytes);
}

static void lay_out(host *h, int32_t route)
{
    static const uint64_t labels[RANKS] = {0, 0, 1, 1, 1};
    ty_group_options options = {
        .ranks = RANKS, .hidden = 64, .lanes = LANES, .route = TY_MIN(route, TY_ROUTE_RELAYED)};
    ty_islands_build(&h->islands, &options, labels, NULL);
    h->map = (ty_window_map){RANKS, route == LONG_CHUNKS ? LONG_ROOM : ROOM, TOP_K, MOST_LOCAL,
                             .chunking = {4, 4, {2, 2}, {ROOM, ROOM}, ROOM}};
    ty_net_shape shape = ty_net_shape_of(&h->islands);
    ty_islands_lay_out(&shape, shape.links, &options, true, &h->map);
    h->map.remote.overlaps = route != LONG_CHUNKS;
    h->map.remote.returns_at_once = route == TY_ROUTE_RELAYED;
    h->readers = ty_relay_readers(&h->islands, 0);
    for (int32_t rank = 0; rank < h->readers.count; rank++) {
        h->control_blocks[rank] = zeros(h->map.remote.inbox);
        h->inboxes[rank] = zeros(h->map.first_lane + LANES * h->map.remote.inbox_lane_bytes);
    }
}

void host_open_with(host *h, int32_t route, bool on_gpu, uint64_t rounds_before,
                    ty_proxy_pipes pipes)
{
    static uint8_t nic_buffer[TY_WINDOW_GRANULE]; /* only a NIC would touch it */
    static ty_proxy_totals totals;
    *h = (host){.transport = {.max_pieces = 1,
                              .max_posted = 32,
                              .max_bytes = TY_SMALL_WRITE_BYTES,
                              .register_region = register_region,
                              .add_peers = add_peers,
                              .post = post,
                              .flush = flush,
                              .poll = poll_events,
                              .close = close_transport},
                .secret = (uint32_t)SECRET >> TY_IMM_BITS << TY_IMM_BITS};
    lay_out(h, route);
    ty_proxy_setup setup = {.map = h->map,
                            .islands = &h->islands,
                            .lanes = LANES,
                            .rounds_before = rounds_before,
                            .nic_buffer = nic_buffer,
                            .nic_buffer_on_gpu = on_gpu,
                            .inboxes = h->inboxes,
                            .control_blocks = h->control_blocks,
                            .totals = &totals,
                            .pipes = pipes};
    ty_proxy_address contacts[RANKS] = {0};
    EXPECT(ty_proxy_create(&setup, &h->transport, contacts, &h->proxy) == TY_OK);
    contacts->secret = SECRET;
    EXPECT(ty_proxy_connect(h->proxy, contacts, 32) == TY_OK);
}

void host_open(host *h, int32_t route, bool on_gpu, uint64_t rounds_before)
{
    host_open_with(h, route, on_gpu, rounds_before, (ty_proxy_pipes){0});
}

void host_close(host *h)
{
    ty_proxy_destroy(h->proxy);
    for (int32_t rank = 0; rank < h->readers.count; rank++) {
        free(h->control_blocks[rank]);
        free(h->inboxes[rank]);
    }
}

bool host_settle(host *h)
{
    int32_t turns = 0;
    while (ty_proxy_progress(h->proxy))
        EXPECT(++turns < 100);
    return turns > 0;
}

void host_land(host *h, uint64_t imm)
{
    h->events[h->waiting++] = (ty_event){.kind = TY_EVENT_LANDED, .imm = imm};
    host_settle(h);
}

void host_command(host *h, ty_command command)
{
    command.end = h->queued + ty_command_size(0);
    *ty_command_at(&h->map.remote, h->control_blocks[0], h->queued) = command;
    h->queued = command.end;
    host_settle(h);
}

uint8_t *host_mailbox(const host *h, int32_t rank)
{
    return ty_mailbox_with(h->proxy, TY_MAILBOXES_IN, h->proxy->by_rank[rank]);
}

uint8_t *host_message(const host *h, int32_t rank, int32_t lane, int32_t slot)
{
    return host_mailbox(h, rank) + ty_message_offset(&h->map, lane, slot);
}

const size_t fuzz_inputs = 20000, fuzz_input_bytes = 256;
fuzz_totals fuzz_so_far;

void fuzz_check_coverage(void)
{
    fuzz_totals got = fuzz_so_far;
    printf("%" PRIu64 " valid rounds, %" PRIu64 " tokens read, %" PRIu64 " ranks dropped\n",
           got.valid_rounds, got.tokens, got.cut_off);
    EXPECT(got.valid_rounds > fuzz_inputs && got.tokens > fuzz_inputs &&
           got.cut_off > fuzz_inputs / 10);
}

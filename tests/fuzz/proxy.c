/* What random letters do not show: a courier with peers that are stuck, hasty or talkative. */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/proxy/state.h"
#include "os/clock.h"

#include "fuzz.h"

#define HEALTHY (RANKS - 1)

static host h;

static uint64_t stamp_from(int32_t rank, int32_t slot, int32_t what)
{
    return h.secret | ty_stamp_pack((ty_stamp){rank, 0, slot, what});
}

static bool is_cut_off(int32_t rank)
{
    return ty_notices_at(h.inboxes[0], rank)->failed == ty_notice_of(TY_FAULT_GARBLED, rank);
}

static ty_header *start_dispatch(int32_t tokens)
{
    ty_header *own = ty_far_header_at(&h.map.far, h.desks[0], 0);
    *own = (ty_header){.terms = {[TY_TERM_TOP_K] = TOP_K, [TY_TERM_PITCH] = TY_LINE},
                       .tokens = tokens,
                       .flags = TY_HEADER_STREAMS};
    host_order(&h, ty_order_of(TY_ORDER_HEADER, 0));
    return own;
}

/* ---- Peers that are stuck ------------------------------------------------------------------- */

static int32_t writes_to_healthy;

static ty_posting post_for_ever(ty_transport *transport, ty_write *write)
{
    (void)transport;
    writes_to_healthy += write->peer == HEALTHY;
    return TY_POSTED;
}

/* Else it would never learn who is to blame. */
static void stuck_ranks_leave_room_for_a_healthy_one(void)
{
    h.transport.post = post_for_ever;
    for (int32_t rank = FIRST_FAR; rank < HEALTHY; rank++) {
        for (int32_t i = 0; i < h.transport.most_posted; i++)
            ty_send_signal(h.courier, (ty_spot){h.courier->by_rank[rank], 0, 0}, TY_STAMP_DONE);
        host_settle(&h);
    }
    h.desks[0]->notice = ty_notice_of(TY_FAULT_TIMEOUT, FIRST_FAR);
    host_settle(&h);
    REQUIRE(writes_to_healthy == 1);
}

static ty_posting refuse_flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    (void)transport, (void)probe, (void)write;
    return TY_POST_AGAIN;
}

static void a_refused_flush_is_no_progress(void)
{
    h.transport.flush = refuse_flush;
    uint8_t *folder = h.folders + ty_folder_of(h.courier, FIRST_FAR);
    ((ty_sheet *)(folder + ty_sheet_at(&h.map, 0)))->heads[0].writes = 2;
    host_land(&h, stamp_from(FIRST_FAR, 0, TY_STAMP_CARGO));
    host_land(&h, stamp_from(FIRST_FAR, 0, TY_STAMP_HEAD));
    REQUIRE(h.courier->flushing.count == 1 && !ty_courier_turn(h.courier));
}

/* ---- Peers that are hasty ------------------------------------------------------------------- */

static void nobody_is_done_before_the_header(void)
{
    start_dispatch(0);
    host_land(&h, stamp_from(FIRST_FAR, 0, TY_STAMP_DONE));
    REQUIRE(!is_cut_off(FIRST_FAR));
    host_land(&h, stamp_from(FIRST_FAR, 0, TY_STAMP_DONE));
    REQUIRE(is_cut_off(FIRST_FAR));
    REQUIRE(*ty_done_at(&h.map, ty_inbox_of(h.courier, 0, 0), FIRST_FAR) == 1);
}

/* A false `done` lets the device start on its next header, here that of a refused call. */
static void orders_outlive_their_header(void)
{
    ty_header *own = start_dispatch(ROOM);
    ty_ring ring = ty_ring_of(&h.map, TY_KIND_DISPATCH, ROOM, ROOM);
    ty_chunk chunk = ty_chunk_of(&ring, 1, 1);
    *own = (ty_header){.fault.code = TY_FAULT_ARGUMENT};
    host_order(&h, ty_chunk_order(TY_ORDER_PUBLISHED, 0, -1, &chunk));
    const uint8_t *folder = ty_folder_with(h.courier, TY_FOLDERS_OUT, h.courier->by_rank[HEALTHY]);
    REQUIRE(((const ty_sheet *)(folder + ty_sheet_at(&h.map, 0)))->heads[1].tag == chunk.tag);
}

/* ---- Peers that are talkative --------------------------------------------------------------- */

/* Each would take memory for a receipt. */
static void a_farewell_is_said_once(void)
{
    ty_folder *folder = (ty_folder *)(h.folders + ty_folder_of(h.courier, FIRST_FAR));
    folder->farewells[TY_FAREWELL_CLOSING].notice = ty_notice_closed(FIRST_FAR);
    for (int32_t times = 1; times <= 2; times++) {
        host_land(&h, stamp_from(FIRST_FAR, TY_FAREWELL_CLOSING, TY_STAMP_FAREWELL));
        REQUIRE(is_cut_off(FIRST_FAR) == (times == 2));
    }
}

static uint64_t chatter;

static int32_t poll_chatter(ty_transport *transport, ty_event *events, int32_t most)
{
    (void)transport, (void)most;
    ty_clock_sleep(TY_MILLISECOND);
    *events = (ty_event){.kind = TY_EVENT_LANDED, .stamp = chatter};
    return 1;
}

static void stay_awake(ty_transport *transport, int fd, uint64_t most_ns)
{
    (void)transport, (void)fd, (void)most_ns;
}

static int never(void *context)
{
    (void)context;
    return 0;
}

/* No receipt ever comes, and that stamp never stops coming. The alarm ends a wait for ever. */
static void leave_amid(uint64_t stamp, uint64_t timeout_ns)
{
    for (int32_t rank = FIRST_FAR; rank < RANKS; rank++)
        host_land(&h, stamp_from(rank, 0, TY_STAMP_HELLO));
    chatter = stamp;
    h.transport.post = post_for_ever;
    h.transport.poll = poll_chatter;
    h.transport.sleep = stay_awake;
    h.courier->setup.timeout_ns = timeout_ns;
    REQUIRE(ty_courier_start(h.courier, never, NULL) == TY_OK);
}

static void a_stranger_does_not_delay_leaving(void)
{
    leave_amid(stamp_from(FIRST_FAR, 0, TY_STAMP_HELLO) ^ 1U << TY_STAMP_BITS, 1000 * TY_SECOND);
}

static void a_member_does_not_prevent_leaving(void)
{
    leave_amid(stamp_from(FIRST_FAR, 0, TY_STAMP_HELLO), TY_SECOND);
}

/* ---- The program's own children ------------------------------------------------------------- */

static void a_child_has_no_folders(void)
{
    int status = 0;
    pid_t child = fork();
    if (child == 0)
        _exit(msync(h.folders, 1, MS_ASYNC) == 0);
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char **arguments)
{
#define NAMED(function)                                                                            \
    {                                                                                              \
#function, function                                                                        \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        NAMED(a_child_has_no_folders),
        NAMED(stuck_ranks_leave_room_for_a_healthy_one),
        NAMED(a_refused_flush_is_no_progress),
        NAMED(nobody_is_done_before_the_header),
        NAMED(orders_outlive_their_header),
        NAMED(a_farewell_is_said_once),
        NAMED(a_stranger_does_not_delay_leaving),
        NAMED(a_member_does_not_prevent_leaving),
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count > 1 && strcmp(arguments[1], cases[i].name) != 0)
            continue;
        (void)fprintf(stderr, "%s\n", cases[i].name);
        alarm(30);
        host_open(&h, TY_ROUTE_DIRECT, true, 0);
        host_settle(&h);
        cases[i].run();
        host_close(&h);
    }
    return 0;
}

/* Cases that fuzzing misses: a proxy whose peers are stuck, signal too early or never stop. */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/clock.h"

#include "fuzz.h"
#include "net/proxy/writes.h"

#define HEALTHY (RANKS - 1)

static host h;

static uint64_t imm_from(int32_t rank, int32_t slot, int32_t what)
{
    return h.secret | ty_imm_pack((ty_imm_data){rank, 0, slot, what});
}

static bool is_cut_off(int32_t rank)
{
    return ty_notices_at(h.inboxes[0], rank)->failed == ty_notice_of(TY_FAULT_GARBLED, rank);
}

static ty_header *start_dispatch(int32_t tokens)
{
    ty_header *own = ty_remote_header_at(&h.map.remote, h.control_blocks[0], 0, 1);
    ty_remote_sent_at(&h.map.remote, h.control_blocks[0], 0, 1)[ty_rank_bin(&h.map, HEALTHY)] = 1;
    *own = (ty_header){.params = {[TY_PARAM_TOP_K] = TOP_K, [TY_PARAM_PITCH] = TY_LINE},
                       .tokens = tokens,
                       .flags = TY_HEADER_CHUNKED};
    host_command(&h, ty_command_of(TY_COMMAND_HEADER, 0));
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

/* Otherwise the healthy rank would never get the failure notice. */
static void stuck_ranks_leave_room_for_a_healthy_one(void)
{
    h.transport.post = post_for_ever;
    for (int32_t rank = FIRST_REMOTE; rank < HEALTHY; rank++) {
        for (int32_t i = 0; i < h.transport.max_posted; i++)
            ty_send_signal(h.proxy, (ty_slot_ref){h.proxy->by_rank[rank], 0, 0}, TY_IMM_DONE);
        host_settle(&h);
    }
    h.control_blocks[0]->notice = ty_notice_of(TY_FAULT_TIMEOUT, FIRST_REMOTE);
    host_settle(&h);
    EXPECT(writes_to_healthy == 1);
}

static ty_posting refuse_flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    (void)transport, (void)probe, (void)write;
    return TY_POST_AGAIN;
}

static void a_refused_flush_is_no_progress(void)
{
    h.transport.flush = refuse_flush;
    ((ty_commit *)host_message(&h, FIRST_REMOTE, 0, 0))->writes = 2;
    host_land(&h, imm_from(FIRST_REMOTE, 0, TY_IMM_PAYLOAD));
    host_land(&h, imm_from(FIRST_REMOTE, 0, TY_IMM_COMMIT));
    EXPECT(h.proxy->flushing.count == 1 && !ty_proxy_progress(h.proxy));
}

/* ---- Flow control --------------------------------------------------------------------------- */

enum { ALLOWANCE = 4 };

static int32_t receipts_to_healthy;

static ty_posting post_and_count(ty_transport *transport, ty_write *write)
{
    bool is_receipt = ty_is_receipt(ty_imm_unpack(write->imm));
    receipts_to_healthy += is_receipt;
    return is_receipt ? TY_POSTED : post_for_ever(transport, write);
}

static void writes_wait_for_receipts_and_receipts_for_nothing(void)
{
    ty_remote_rank *peer = h.proxy->by_rank[HEALTHY];
    h.proxy->allowance = peer->allowance = ALLOWANCE;
    h.transport.post = post_and_count;
    writes_to_healthy = 0;
    for (int32_t i = 0; i < 2 * ALLOWANCE; i++)
        ty_send_signal(h.proxy, (ty_slot_ref){peer, 0, 0}, TY_IMM_DONE);
    for (int32_t i = 0; i < ALLOWANCE; i++)
        host_land(&h, imm_from(HEALTHY, 0, TY_IMM_PAYLOAD));
    EXPECT(writes_to_healthy == ALLOWANCE && receipts_to_healthy == 2);
    host_land(&h, imm_from(HEALTHY, TY_RECEIPT_SLOT, TY_IMM_HELLO));
    EXPECT(writes_to_healthy == ALLOWANCE * 3 / 2 && !is_cut_off(HEALTHY));
}

static ty_posting refuse_writes(ty_transport *transport, ty_write *write)
{
    (void)transport, (void)write;
    return TY_POST_AGAIN;
}

/* Or its receipts would pile up without bound. */
static void a_peer_keeps_to_its_allowance(void)
{
    h.proxy->allowance = h.proxy->by_rank[HEALTHY]->allowance = ALLOWANCE;
    h.transport.post = refuse_writes;
    for (int32_t landed = 1; landed <= ALLOWANCE * 3 / 2; landed++) {
        host_land(&h, imm_from(FIRST_REMOTE, 0, TY_IMM_PAYLOAD));
        EXPECT(is_cut_off(FIRST_REMOTE) == (landed == ALLOWANCE * 3 / 2));
    }
    host_land(&h, imm_from(HEALTHY, TY_RECEIPT_SLOT, TY_IMM_HELLO));
    EXPECT(is_cut_off(HEALTHY));
}

/* ---- Peers that are hasty ------------------------------------------------------------------- */

static uint64_t done_from(int32_t rank)
{
    return *ty_done_at(&h.map, ty_inbox_of(h.proxy, 0, 0), rank);
}

static void nobody_is_done_before_the_header(void)
{
    start_dispatch(0);
    for (uint64_t round = 1; round <= 3; round++) {
        host_land(&h, imm_from(FIRST_REMOTE, ty_batch_slot(round + 1), TY_IMM_DONE));
        EXPECT(done_from(FIRST_REMOTE) == 1);
    }
}

static void land_header(uint64_t round)
{
    int32_t slot = ty_batch_slot(round);
    ty_round_mailbox *message = (ty_round_mailbox *)host_message(&h, FIRST_REMOTE, 0, slot);
    memcpy(message->header, &(ty_header){.fault.code = TY_FAULT_ARGUMENT}, sizeof(ty_header));
    message->commit = (ty_commit){.tag = ty_tag(round, 0), .writes = 1};
    host_land(&h, imm_from(FIRST_REMOTE, slot, TY_IMM_COMMIT));
}

/* The device is still reading the last one. */
static void an_early_header_waits(void)
{
    const ty_header *header = ty_header_at(ty_inbox_of(h.proxy, 0, 0), FIRST_REMOTE);
    start_dispatch(0);
    land_header(1);
    land_header(2);
    EXPECT(header->tag == ty_tag(1, 0) && done_from(FIRST_REMOTE) == 0);
    host_command(&h, ty_command_of(TY_COMMAND_DONE, 0));
    EXPECT(header->tag == ty_tag(2, 0) && done_from(FIRST_REMOTE) == 1 &&
           !is_cut_off(FIRST_REMOTE));
}

/* Rank 0 is then the relay of FIRST_REMOTE for itself and rank 1, and has that one as its own. */
static void finish_a_relayed_round(int32_t route)
{
    host_close(&h);
    host_open(&h, route, true, 0);
    start_dispatch(0);
    land_header(1);
    host_command(&h, ty_command_of(TY_COMMAND_DONE, 0));
}

static bool all_have_header(uint64_t round)
{
    uint64_t own = ty_header_at(ty_inbox_of(h.proxy, 0, 0), FIRST_REMOTE)->tag;
    EXPECT(own == ty_header_at(ty_inbox_of(h.proxy, 1, 0), FIRST_REMOTE)->tag);
    return own == ty_tag(round, 0) && !is_cut_off(FIRST_REMOTE);
}

static void an_early_header_waits_for_a_neighbour(void)
{
    finish_a_relayed_round(TY_ROUTE_RELAYED);
    land_header(2);
    EXPECT(all_have_header(1));
    h.control_blocks[1]->finished[0] = 1;
    host_settle(&h);
    EXPECT(all_have_header(2) && h.dones == 0);
}

/* The neighbour's device has finished, or this one's could not have gone on. */
static void an_early_header_needs_no_neighbours_proxy(void)
{
    finish_a_relayed_round(TY_ROUTE_RELAYED);
    land_header(2);
    host_command(&h, ty_command_of(TY_COMMAND_HEADER, 0));
    EXPECT(all_have_header(2));
}

static void no_header_is_early_in_a_prefill(void)
{
    finish_a_relayed_round(LONG_CHUNKS);
    land_header(2);
    EXPECT(is_cut_off(FIRST_REMOTE) && h.dones == 1);
}

static void a_relay_passes_an_ask_on(void)
{
    finish_a_relayed_round(TY_ROUTE_RELAYED);
    host_land(&h, imm_from(FIRST_REMOTE, ty_batch_slot(2), TY_IMM_DONE));
    EXPECT(h.control_blocks[0]->asked[0] == 1 && h.dones == 1);
}

static void a_neighbours_ask_is_answered_once(void)
{
    finish_a_relayed_round(TY_ROUTE_RELAYED);
    for (uint64_t round = 0; round <= 2; round++) {
        h.control_blocks[1]->asked[0] = round;
        host_settle(&h);
        EXPECT(h.dones == (round > 0));
    }
}

static void publish(int32_t tokens, int32_t index)
{
    ty_ring ring = ty_ring_of(&h.map, TY_KIND_DISPATCH, ROOM, tokens);
    ty_chunk chunk = ty_chunk_of(&ring, 1, index);
    host_command(&h, ty_chunk_command(TY_COMMAND_PUBLISHED, 0, 0, &chunk, TY_HEADER_CHUNKED));
}

/* It would let the device overwrite rows that the NIC is reading. */
static void no_credit_comes_before_its_chunks(void)
{
    start_dispatch(3 * ROOM);
    publish(3 * ROOM, 0);
    publish(3 * ROOM, 1);
    publish(3 * ROOM, 2);
    for (int32_t credits = 1; credits <= 2; credits++) {
        host_land(&h, imm_from(HEALTHY, 0, TY_IMM_FREED));
        EXPECT(is_cut_off(HEALTHY) == (credits == 2));
    }
}

/* A false `done` lets the device start on its next header, here that of a refused call. */
static void commands_outlive_their_header(void)
{
    ty_header *own = start_dispatch(1);
    *own = (ty_header){.fault.code = TY_FAULT_ARGUMENT};
    publish(1, 0);
    ty_slot_ref to = {h.proxy->by_rank[HEALTHY], 0, 0};
    EXPECT(((const ty_commit *)ty_message_with(h.proxy, TY_MAILBOXES_OUT, to))->tag ==
           ty_tag(1, 0));
}

/* Its home has chosen longer chunks than its routing allows. */
static void too_many_results_stay_in_the_mailbox(void)
{
    ty_chunk batch = ty_whole_batch(1, ROOM);
    ty_command result = ty_result_command(&h.map.remote, LANES - 1, HEALTHY, &batch, 0,
                                          (ty_slot_flag){.has = TY_HAS_SIDE}, TY_LINE, 0);
    for (int32_t results = 0; results < ROOM * TOP_K; results++)
        host_command(&h, result);
    EXPECT(!is_cut_off(HEALTHY));
    host_command(&h, result);
    EXPECT(is_cut_off(HEALTHY));
}

/* ---- Peers that are talkative --------------------------------------------------------------- */

/* Each would take memory for an ack. */
static void a_close_message_is_said_once(void)
{
    ty_peer_mailbox *mailbox = (ty_peer_mailbox *)host_mailbox(&h, FIRST_REMOTE);
    mailbox->closes[TY_CLOSE_BEGUN].notice = ty_notice_closed(FIRST_REMOTE);
    for (int32_t times = 1; times <= 2; times++) {
        host_land(&h, imm_from(FIRST_REMOTE, TY_CLOSE_BEGUN, TY_IMM_CLOSE));
        EXPECT(is_cut_off(FIRST_REMOTE) == (times == 2));
    }
}

static uint64_t chatter;

static int32_t poll_chatter(ty_transport *transport, ty_event *events, int32_t most)
{
    (void)transport, (void)most;
    ty_clock_sleep(TY_MILLISECOND);
    *events = (ty_event){.kind = TY_EVENT_LANDED, .imm = chatter};
    return 1;
}

static void stay_awake(ty_transport *transport, int fd, uint64_t max_ns)
{
    (void)transport, (void)fd, (void)max_ns;
}

static int never(void *context)
{
    (void)context;
    return 0;
}

/* No ack ever comes, and writes with `imm` never stop. The alarm ends a hang. */
static void leave_amid(uint64_t imm, uint64_t timeout_ns)
{
    for (int32_t rank = FIRST_REMOTE; rank < RANKS; rank++)
        host_land(&h, imm_from(rank, 0, TY_IMM_HELLO));
    chatter = imm;
    h.transport.post = post_for_ever;
    h.transport.poll = poll_chatter;
    h.transport.sleep = stay_awake;
    h.proxy->setup.timeout_ns = timeout_ns;
    EXPECT(ty_proxy_start(h.proxy, never, NULL) == TY_OK);
}

static void an_outsider_does_not_delay_leaving(void)
{
    leave_amid(imm_from(FIRST_REMOTE, 0, TY_IMM_HELLO) ^ 1U << TY_IMM_BITS, 1000 * TY_SECOND);
}

static void a_member_does_not_prevent_leaving(void)
{
    leave_amid(imm_from(FIRST_REMOTE, 0, TY_IMM_HELLO), TY_SECOND);
}

/* ---- The program's own children ------------------------------------------------------------- */

static void a_child_has_no_mailboxes(void)
{
    int status = 0;
    pid_t child = fork();
    if (child == 0)
        _exit(msync(h.mailboxes, 1, MS_ASYNC) == 0);
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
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
        NAMED(a_child_has_no_mailboxes),
        NAMED(stuck_ranks_leave_room_for_a_healthy_one),
        NAMED(a_refused_flush_is_no_progress),
        NAMED(nobody_is_done_before_the_header),
        NAMED(an_early_header_waits),
        NAMED(an_early_header_waits_for_a_neighbour),
        NAMED(an_early_header_needs_no_neighbours_proxy),
        NAMED(no_header_is_early_in_a_prefill),
        NAMED(a_relay_passes_an_ask_on),
        NAMED(a_neighbours_ask_is_answered_once),
        NAMED(no_credit_comes_before_its_chunks),
        NAMED(too_many_results_stay_in_the_mailbox),
        NAMED(commands_outlive_their_header),
        NAMED(a_close_message_is_said_once),
        NAMED(an_outsider_does_not_delay_leaving),
        NAMED(a_member_does_not_prevent_leaving),
        NAMED(writes_wait_for_receipts_and_receipts_for_nothing),
        NAMED(a_peer_keeps_to_its_allowance),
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

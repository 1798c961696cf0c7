/* Fuzzes what a proxy reads of pipes: immediate data, commit records and lookup requests. Remote
 * ranks use their pipes correctly, and one of them also lies. Whatever it does, no signal may let
 * the device overrun a ring, no answer may hold a byte from outside the table, and the others must
 * be served. */
#include <string.h>

#include "fuzz.h"
#include "net/proxy/control_message.h"

enum {
    SLOTS = 4,
    TABLE_BYTES = 3000,
    MARGIN = 2 * TY_MAX_ROW_BYTES,
    STORAGE = 7,
    SECRET_BYTE = 0xEE
};

/* One rank's pipes of one kind, as the remote rank and the device count. */
typedef struct counts {
    uint64_t sent, bursts, taken;       /* towards the proxy; the last by the device */
    uint64_t written, shipped, commits; /* from it; the first by the device */
    uint64_t freed, acks;               /* that the remote rank has given */
} counts;

typedef struct signals {
    ty_label labels[SLOTS];
    uint64_t freed[SLOTS];
} signals;

typedef struct game {
    host host; /* first, so that the transport leads here */
    const uint8_t *input, *end;
    int32_t liar;
    uint64_t served; /* the last answer's status */
    ty_posting (*post)(ty_transport *transport, ty_write *write);
    ty_pipe_config pipe_configs[RANKS][TY_PIPES];
    signals signals[RANKS][TY_PIPES][2];
    counts counts[RANKS][TY_PIPES];
} game;

static uint8_t data_rings[RANKS][2][2][SLOTS][TY_CHUNK_BYTES];
static struct {
    ty_ask asks[RANKS][2][SLOTS];
    uint8_t answers[RANKS][2][SLOTS][TY_CHUNK_BYTES];
} lookup_rings;
static uint8_t memory[MARGIN + TABLE_BYTES + MARGIN], *const table = memory + MARGIN;

static int32_t choose(game *g, int32_t choices)
{
    return g->input < g->end ? *g->input++ % choices : 0;
}

static ty_posting watch_write(ty_transport *transport, ty_write *write)
{
    game *g = (game *)transport;
    ty_imm_data imm = ty_imm_unpack(write->imm);
    const ty_piece *piece = write->pieces;
    const uint8_t *from = piece->from->at + piece->from_offset;
    int kind = imm.lane - TY_FIRST_PIPE_LANE;
    /* Act as the NIC: gather into the ring where host rows would have been packed. */
    if (piece->from->at == table) {
        uint64_t at =
            piece->to_offset - g->pipe_configs[write->peer][TY_PIPE_ANSWERS].remote_offset;
        EXPECT(kind == TY_PIPE_ANSWERS && at + piece->bytes <= sizeof **lookup_rings.answers);
        EXPECT(!memchr(from, SECRET_BYTE, piece->bytes));
        memcpy((uint8_t *)lookup_rings.answers[write->peer][1] + at, from, piece->bytes);
    } else if (kind >= 0 && imm.what == TY_IMM_PAYLOAD) {
        const ty_pipe_config *config = &g->pipe_configs[write->peer][kind];
        uint64_t at = (uint64_t)(from - config->out.ring);
        EXPECT(at + piece->bytes <= (uint64_t)SLOTS * config->out.chunk_bytes);
        EXPECT(piece->to_offset == config->remote_offset + at);
        EXPECT(kind != TY_PIPE_ANSWERS || !memchr(from, SECRET_BYTE, piece->bytes));
    }
    if (kind >= 0 && imm.what == TY_IMM_COMMIT) {
        g->counts[write->peer][kind].shipped += (uint64_t)((const ty_commit *)from)->items;
        g->counts[write->peer][kind].commits++;
        if (kind == TY_PIPE_ANSWERS)
            g->served = ((const ty_commit *)from)->tag;
    }
    return g->post(transport, write);
}

static void land(game *g, int32_t rank, int kind, uint64_t slot, int32_t what)
{
    ty_imm_data imm = {rank, TY_FIRST_PIPE_LANE + kind, (int32_t)slot, what};
    host_land(&g->host, g->host.secret | ty_imm_pack(imm));
}

static ty_commit *commit_of(const game *g, int32_t rank, int kind, uint64_t burst)
{
    ty_peer_mailbox *mailbox = (ty_peer_mailbox *)host_mailbox(&g->host, rank);
    return &mailbox->bursts[kind][burst % TY_BURSTS];
}

/* ---- What sound ranks do -------------------------------------------------------------------- */

static void send_burst(game *g, int32_t rank, int kind, int32_t chunks, uint64_t total)
{
    counts *c = &g->counts[rank][kind];
    int32_t writes = 1 + choose(g, 3), commit = choose(g, writes);
    *commit_of(g, rank, kind, c->bursts) =
        (ty_commit){.tag = total, .writes = (uint32_t)writes, .items = chunks};
    for (int32_t write = 0; write < writes; write++) {
        EXPECT(rank == g->liar ||
               g->pipe_configs[rank][kind].in.labels[c->sent % SLOTS].tag != ty_pipe_tag(c->sent));
        land(g, rank, kind, c->bursts % TY_BURSTS,
             write == commit ? TY_IMM_COMMIT : TY_IMM_PAYLOAD);
    }
    c->bursts++;
    for (; chunks--; c->sent++) {
        const ty_label *label = &g->pipe_configs[rank][kind].in.labels[c->sent % SLOTS];
        EXPECT(rank == g->liar || (label->tag == ty_pipe_tag(c->sent) && label->total == total));
        fuzz_so_far.tokens++;
    }
}

static void send_chunks(game *g, int32_t rank)
{
    const counts *c = &g->counts[rank][TY_PIPE_MESSAGES];
    int32_t room = SLOTS - (int32_t)(c->sent - c->taken);
    if (room > 0)
        send_burst(g, rank, TY_PIPE_MESSAGES, 1 + choose(g, room), (uint64_t)choose(g, 256) << 40);
}

static void acknowledge(game *g, int32_t rank, int kind)
{
    counts *c = &g->counts[rank][kind];
    uint64_t chunks = c->shipped - c->freed, bursts = c->commits - c->acks;
    c->freed = c->shipped;
    c->acks = c->commits;
    if (chunks)
        land(g, rank, kind, chunks - 1, TY_IMM_FREED);
    if (bursts)
        land(g, rank, kind, bursts - 1, TY_IMM_DONE);
}

static void spoil_ask(game *g, ty_ask *ask)
{
    static const uint64_t odd[] = {
        0,          TABLE_BYTES, TABLE_BYTES + 1, TY_ASK_ROWS + 1, TY_MAX_ROW_BYTES + 1,
        UINT32_MAX, UINT64_MAX,  -(uint64_t)40};
    uint64_t value = odd[choose(g, sizeof odd / sizeof *odd)];
    switch (choose(g, 5)) {
    case 0: ask->bytes = (uint32_t)value; break;
    case 1: ask->rows = (uint32_t)value; break;
    case 2: ask->offsets[choose(g, 4)] = value; break;
    case 3: ask->offsets[0] = TABLE_BYTES - ask->bytes + 1; break;
    default: ((uint8_t *)ask)[choose(g, 48)] = (uint8_t)choose(g, 256);
    }
}

static void ask_for_rows(game *g, int32_t rank)
{
    uint64_t number = g->counts[rank][TY_PIPE_ASKS].sent;
    ty_ask *ask = &lookup_rings.asks[rank][0][number % SLOTS];
    bool exists = choose(g, 8) != 0;
    *ask = (ty_ask){
        STORAGE + !exists, 1 + (uint32_t)choose(g, 200), 1 + (uint32_t)choose(g, 4), 0, {0}};
    for (uint32_t row = 0; row < ask->rows; row++)
        ask->offsets[row] = choose(g, 4) ? (uint64_t)choose(g, 256) * 10 : TABLE_BYTES - ask->bytes;
    if (rank == g->liar && choose(g, 2))
        spoil_ask(g, ask);
    if (rank != g->liar || choose(g, 2))
        acknowledge(g, rank, TY_PIPE_ANSWERS);
    send_burst(g, rank, TY_PIPE_ASKS, 1, 0);
    if (rank == g->liar)
        return;
    EXPECT(g->counts[rank][TY_PIPE_ANSWERS].shipped == number + 1);
    EXPECT(g->served == exists);
    const uint8_t *answer = lookup_rings.answers[rank][1][number % SLOTS];
    for (uint32_t row = 0; exists && row < ask->rows; row++, answer += ty_answer_pitch(ask->bytes))
        EXPECT(memcmp(answer, table + ask->offsets[row], ask->bytes) == 0);
    fuzz_so_far.valid_rounds++;
}

/* ---- The device, and the liar --------------------------------------------------------------- */

static void take_and_write(game *g, int32_t rank)
{
    const ty_pipe_config *config = &g->pipe_configs[rank][TY_PIPE_MESSAGES];
    counts *c = &g->counts[rank][TY_PIPE_MESSAGES];
    if (config->in.labels[c->taken % SLOTS].tag == ty_pipe_tag(c->taken)) {
        config->in.freed[c->taken % SLOTS] = ty_pipe_tag(c->taken);
        c->taken++;
    }
    for (int32_t more = choose(g, 4);
         more && config->out.freed[c->written % SLOTS] == ty_room_tag(&config->out, c->written);
         more--) {
        config->out.labels[c->written % SLOTS] =
            (ty_label){ty_pipe_tag(c->written), (uint64_t)choose(g, 2),
                       (uint64_t)choose(g, 3) * TY_CHUNK_BYTES / 2};
        c->written++;
    }
    host_settle(&g->host);
    EXPECT(rank == g->liar || c->shipped == c->written);
}

static void lie(game *g)
{
    static const int32_t odd[] = {-1, 0, 1, 2, SLOTS, SLOTS + 1, TY_BURST_CHUNKS + 1, INT32_MAX};
    int kind = choose(g, 4) ? choose(g, TY_PIPES) : choose(g, 8);
    uint64_t burst = g->counts[g->liar][kind % TY_PIPES].bursts;
    uint64_t slot =
        choose(g, 2) ? (burst + (uint64_t)choose(g, 2)) % TY_BURSTS : (uint64_t)choose(g, 32);
    *commit_of(g, g->liar, kind % TY_PIPES, slot) = (ty_commit){
        .tag = UINT64_MAX, .writes = (uint32_t)choose(g, 3), .items = odd[choose(g, 8)]};
    land(g, g->liar, kind, slot, choose(g, 4));
}

/* A label never replaces one that the device has yet to free, and no slot is freed unsent. */
static void require_safety(const game *g, int32_t rank)
{
    const ty_pipe_config *config = &g->pipe_configs[rank][TY_PIPE_MESSAGES];
    const counts *c = &g->counts[rank][TY_PIPE_MESSAGES];
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        EXPECT(config->in.labels[slot].tag < ty_pipe_tag(c->taken + SLOTS));
        EXPECT(config->out.freed[slot] < ty_pipe_tag(c->shipped));
    }
    EXPECT(rank == g->liar || !ty_notices_at(g->host.inboxes[0], rank)->failed);
}

/* ---- A game --------------------------------------------------------------------------------- */

static ty_pipe end_of(game *g, int32_t rank, int kind, int out)
{
    uint8_t *ring = kind == TY_PIPE_ASKS      ? (uint8_t *)lookup_rings.asks[rank][out]
                    : kind == TY_PIPE_ANSWERS ? lookup_rings.answers[rank][out][0]
                                              : data_rings[rank][kind == TY_PIPE_MESSAGES][out][0];
    signals *its = &g->signals[rank][kind][out];
    return (ty_pipe){ring, its->labels, its->freed,
                     0,    SLOTS,       kind == TY_PIPE_ASKS ? sizeof(ty_ask) : TY_CHUNK_BYTES};
}

static void start(game *g, ty_storage_registry *registry)
{
    for (int32_t rank = FIRST_REMOTE; rank < RANKS; rank++)
        for (int kind = rank == FIRST_REMOTE; kind < TY_PIPES; kind++) /* one has no shards */
            g->pipe_configs[rank][kind] = (ty_pipe_config){
                end_of(g, rank, kind, 1), end_of(g, rank, kind, 0), 4096U * (uint64_t)kind};
    ty_proxy_pipes pipes = {.configs = g->pipe_configs[0],
                            .data_rings = (uint8_t *)data_rings,
                            .data_rings_bytes = sizeof data_rings,
                            .lookup_rings = (uint8_t *)&lookup_rings,
                            .lookup_rings_bytes = sizeof lookup_rings,
                            .registry = registry};
    int32_t route = TY_ROUTE_DIRECT + choose(g, 2);
    LIST_FIRST(&registry->entries)->on_gpu = choose(g, 2);
    host_open_with(&g->host, route, LIST_FIRST(&registry->entries)->on_gpu, 0, pipes);
    if (LIST_FIRST(&registry->entries)->on_gpu)
        ty_proxy_register(g->host.proxy, LIST_FIRST(&registry->entries));
    g->post = g->host.transport.post;
    g->host.transport.post = watch_write;
    host_settle(&g->host);
    g->liar = FIRST_REMOTE + choose(g, RANKS - FIRST_REMOTE);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static game g;
    static ty_registry_entry entry = {.number = STORAGE,
                                      .region = {.at = memory + MARGIN, .bytes = TABLE_BYTES}};
    static ty_storage_registry registry = {PTHREAD_MUTEX_INITIALIZER, {&entry}};
    if (!memory[0]) {
        memset(memory, SECRET_BYTE, sizeof memory);
        for (int32_t i = 0; i < TABLE_BYTES; i++)
            table[i] = (uint8_t)(i % 211);
    }
    g = (game){.input = data, .end = data + size};
    start(&g, &registry);
    while (g.input < g.end) {
        int32_t rank = FIRST_REMOTE + choose(&g, RANKS - FIRST_REMOTE);
        switch (choose(&g, rank == g.liar ? 5 : 4)) {
        case 0: send_chunks(&g, rank); break;
        case 1: take_and_write(&g, rank); break;
        case 2: acknowledge(&g, rank, TY_PIPE_MESSAGES); break;
        case 3: ask_for_rows(&g, rank); break;
        default: lie(&g);
        }
        for (rank = FIRST_REMOTE; rank < RANKS; rank++)
            require_safety(&g, rank);
    }
    fuzz_so_far.cut_off +=
        ty_notices_at(g.host.inboxes[0], g.liar)->failed == ty_notice_of(TY_FAULT_GARBLED, g.liar);
    host_close(&g.host);
    return 0;
}

/* The remote ranks. Each byte of the input makes one of their choices. */
#include <stddef.h>
#include <string.h>

#include "fuzz.h"
#include "net/proxy/control_message.h"

#define MOST_TOKENS (5 * ROOM)

typedef struct game {
    /* The round being played, and the rank whose turn it is. */
    ty_header own;
    reader_view readers[RANKS][FIRST_REMOTE];
    int32_t lane, writer;
    bool is_idle; /* this rank has sent no token to any remote rank */
    ty_wire_route routes[MOST_TOKENS][TOP_K];
    int32_t counts[FIRST_REMOTE][MOST_LOCAL + 1];

    int32_t empties;                  /* chunks since its last message */
    uint32_t told_done[RANKS][LANES]; /* writes that count towards a rank's next header */

    int32_t liar; /* or -1 */
    const uint8_t *input, *end;
    uint64_t rounds[LANES];
    host host;
} game;

static int32_t choose(game *g, int32_t choices)
{
    return g->input < g->end ? *g->input++ % choices : 0;
}

static uint8_t *message_of(const game *g, int32_t rank, int32_t slot)
{
    return host_message(&g->host, rank, g->lane, slot);
}

static int32_t batch_slot(const game *g)
{
    return ty_batch_slot(g->rounds[g->lane]);
}

static uint64_t imm_of(const game *g, ty_imm_data imm)
{
    return g->host.secret | ty_imm_pack(imm);
}

static void land(game *g, uint64_t imm)
{
    host_land(&g->host, imm);
    do { /* chunks that are freed may let others in */
        for (int32_t writer = FIRST_REMOTE; writer < RANKS; writer++)
            for (int32_t rank = 0; rank < g->host.readers.count; rank++)
                reader_look(&g->readers[writer][rank], &g->host, &g->own);
    } while (host_settle(&g->host));
}

/* ---- Mischief ------------------------------------------------------------------------------- */

static int32_t any_slot(game *g)
{
    return choose(g, 2)   ? TY_BATCH_SLOT + choose(g, 2)
           : choose(g, 2) ? 16 * choose(g, 4)
                          : choose(g, 128);
}

/* Half a word or a whole one, somewhere in those bytes. */
static void spoil(game *g, uint8_t *at, uint64_t bytes)
{
    static const uint32_t edges[] = {0, 1, INT16_MAX, TY_MAX_TOKENS, INT32_MAX, 1U << 31, -1U};
    size_t width = choose(g, 2) ? 2 : 4;
    uint32_t value = 0;
    at += (size_t)choose(g, (int32_t)(bytes / width)) * width;
    memcpy(&value, at, width);
    switch (choose(g, 4)) {
    case 0: value++; break;
    case 1: value--; break;
    case 2: value = (uint32_t)choose(g, 32); break;
    default: value = edges[choose(g, sizeof edges / sizeof *edges)]; break;
    }
    memcpy(at, &value, width);
}

static void announce_close(game *g)
{
    int32_t which = choose(g, TY_CLOSE_KINDS), code = choose(g, TY_FAULT_CLOSED + 2);
    ty_close_message close_message = {ty_notice_of(code, choose(g, RANKS + 1)), 0};
    close_message.writes = (uint64_t)choose(g, 32);
    memcpy(host_mailbox(&g->host, g->liar) + (size_t)which * sizeof close_message, &close_message,
           sizeof close_message);
    land(g, imm_of(g, (ty_imm_data){g->liar, 0, which, TY_IMM_CLOSE}));
}

/* A header that announces a fault, for this round or too early for the next. */
static void announce_fault(game *g)
{
    uint64_t round = g->rounds[g->lane] + (uint64_t)choose(g, 2);
    int32_t slot = ty_batch_slot(round);
    ty_round_mailbox *message = (ty_round_mailbox *)message_of(g, g->liar, slot);
    ty_header header = {.fault.code = choose(g, TY_FAULT_CLOSED)};
    header.fault.rank = choose(g, RANKS + 2) - 1;
    memcpy(message->header, &header, sizeof header);
    message->commit = (ty_commit){.tag = ty_tag(round, 0), .writes = 1 + (uint32_t)choose(g, 2)};
    land(g, imm_of(g, (ty_imm_data){g->liar, g->lane, slot, TY_IMM_COMMIT}));
}

/* An outsider may name any rank, but lacks the secret. */
static void make_up_imm(game *g, bool is_outsider)
{
    ty_imm_data imm = {.rank = is_outsider ? choose(g, 2 * RANKS) : g->liar};
    imm.lane = choose(g, 4) ? g->lane : choose(g, TY_MAX_LANES);
    imm.slot = any_slot(g);
    imm.what = choose(g, 8);
    land(g, imm_of(g, imm) ^ (is_outsider ? 1ULL << (TY_IMM_BITS + choose(g, 9)) : 0));
}

/* Between any two writes of the message in `slot`. */
static void maybe_misbehave(game *g, int32_t slot)
{
    const ty_window_map *map = &g->host.map;
    uint8_t *message = message_of(g, g->writer, slot),
            *round = message_of(g, g->writer, batch_slot(g));
    for (int32_t deed; (deed = choose(g, 64)) > 0 && deed < 12;) {
        if (deed == 1)
            make_up_imm(g, true);
        else if (g->writer != g->liar)
            return;
        else if (deed == 2)
            (choose(g, 2) ? announce_close : announce_fault)(g);
        else if (deed <= 4)
            make_up_imm(g, false);
        else if (deed == 5)
            spoil(g, message, sizeof(ty_commit));
        else if (deed <= 7)
            spoil(g, round + offsetof(ty_round_mailbox, header), sizeof(ty_header));
        else if (deed == 8)
            spoil(g, round + sizeof(ty_round_mailbox),
                  ty_items_offset(map, TY_BATCH_SLOT) - sizeof(ty_round_mailbox));
        else
            spoil(g, message + ty_items_offset(map, slot), TY_ITEM_BYTES * 2 * TOP_K);
    }
}

/* ---- Sound control messages ------------------------------------------------------------------ */

/* One token in `period` takes the link. Returns how many each reader gets, together. */
static int32_t route_tokens(game *g, int32_t tokens, int32_t period)
{
    uint32_t dice = (uint32_t)choose(g, 256);
    int32_t arrivals = 0;
    memset(g->counts, 0, sizeof g->counts);
    for (int32_t token = 0; token < tokens; token++) {
        uint32_t readers = 0;
        for (uint32_t slot = 0; slot < g->own.params[TY_PARAM_TOP_K]; slot++) {
            dice = dice * 1664525 + 1013904223;
            int16_t number = (int16_t)((dice >> 16) % 3);
            int16_t expert = (int16_t)((dice >> 24) % ty_contiguous_count(EXPERTS, RANKS, number));
            uint32_t choice = (uint32_t)token * TY_MAX_TOP_K + slot;
            g->routes[token][slot] = (ty_wire_route){choice, -1, -1, 0};
            if (number >= g->host.readers.count || token % period != period - 1)
                continue;
            g->routes[token][slot] = (ty_wire_route){choice, number, expert, 0};
            g->counts[number][expert]++;
            g->counts[number][MOST_LOCAL] += !(readers >> number & 1);
            readers |= 1U << number;
        }
        arrivals += __builtin_popcount(readers);
    }
    memcpy(message_of(g, g->writer, batch_slot(g)) + sizeof(ty_round_mailbox), g->counts,
           (size_t)g->host.readers.count * sizeof *g->counts);
    return arrivals;
}

/* Returns how many. Every other result is packed. */
static int32_t write_items(const game *g, uint8_t *to, const ty_chunk *chunk)
{
    int32_t top_k = (int32_t)g->own.params[TY_PARAM_TOP_K], items = 0;
    int kind = (int)g->own.params[TY_PARAM_KIND];
    for (int32_t token = chunk->first; token < chunk->end; token++) {
        ty_wire_result result = {(token - chunk->shift) * top_k + token % top_k,
                                 items % 2 ? TY_NOT_PACKED : (uint32_t)items, 1};
        for (int32_t slot = 0; slot < top_k; slot++) {
            const void *route = &g->routes[token][slot];
            if (g->routes[token][slot].reader < 0)
                continue;
            memcpy(to + (size_t)items++ * TY_ITEM_BYTES, kind == TY_KIND_COMBINE ? &result : route,
                   TY_ITEM_BYTES);
            if (kind == TY_KIND_COMBINE)
                break;
        }
    }
    return items;
}

/* Its commit record arrives at any place among its writes. An empty chunk has none unless it
 * `is_due`.
 */
static void send_message(game *g, const ty_chunk *chunk, bool is_due)
{
    bool is_batch = chunk->slot == TY_BATCH_SLOT;
    int32_t slot = is_batch ? batch_slot(g) : ty_message_slot(chunk);
    uint8_t *message = message_of(g, g->writer, slot);
    int32_t items = write_items(g, message + ty_items_offset(&g->host.map, slot), chunk);
    if (!items && !is_due) {
        g->empties++;
        return;
    }
    int32_t writes = 1 + choose(g, 3), commit_at = choose(g, writes);
    uint32_t earlier = is_batch ? g->told_done[g->writer][g->lane] : 0;
    ty_commit commit = {chunk->tag, earlier + (uint32_t)writes, items, g->empties, 0};
    memcpy(message, &commit, sizeof commit);
    g->empties = 0;
    for (int32_t write = 0; write < writes; write++) {
        int32_t what = write == commit_at ? TY_IMM_COMMIT : TY_IMM_PAYLOAD;
        maybe_misbehave(g, slot);
        land(g, imm_of(g, (ty_imm_data){g->writer, g->lane, slot, what}));
    }
}

/* Any size that the home may choose, as flags. */
static uint32_t choose_chunks(game *g, int kind, int32_t tokens)
{
    int32_t top_k = (int32_t)g->own.params[TY_PARAM_TOP_K];
    int32_t longest = ty_longest_chunk(&g->host.map, kind, TY_LINE, top_k, tokens);
    return longest ? (uint32_t)longest >> choose(g, 5) << TY_HEADER_CHUNK_SHIFT : 0;
}

/* Returns the number of chunks. */
static int32_t send_call(game *g)
{
    const ty_islands *islands = &g->host.islands;
    int kind = (int)g->own.params[TY_PARAM_KIND];
    uint64_t round = g->rounds[g->lane];
    ty_header header = g->own;
    header.tokens = choose(g, MOST_TOKENS + 1);
    const ty_header *home = kind == TY_KIND_DISPATCH ? &header : &g->own;
    bool relays = kind == TY_KIND_COMBINE && islands->route == TY_ROUTE_RELAYED;
    bool chunked = relays || home->tokens > ROOM || choose(g, 2);
    header.flags = (chunked ? TY_HEADER_CHUNKED : 0) | choose_chunks(g, kind, header.tokens);
    ty_ring ring = ty_home_ring(&g->host.map, kind, ROOM, home->tokens, home->flags);
    int32_t period = (int32_t)ty_div_up((uint32_t)ring.chunk_tokens, (uint32_t)ring.link_tokens);
    bool crowds = g->writer == g->liar && choose(g, 8) == 1; /* more tokens than the link holds */
    header.arrivals = route_tokens(g, home->tokens, crowds ? 1 : period << choose(g, 4));
    memcpy(message_of(g, g->writer, batch_slot(g)) + offsetof(ty_round_mailbox, header), &header,
           sizeof header);

    ty_chunk batch = ty_whole_batch(round, chunked ? 0 : home->tokens);
    g->host.credits[g->writer] = 0;
    send_message(g, &batch, true);
    if (relays && ty_relay_of(islands, 0, g->writer) != g->writer)
        return 0;
    if (kind == TY_KIND_DISPATCH ? header.arrivals == 0 : g->is_idle)
        return 0;
    int32_t half = ty_credit_chunks(&ring);
    for (int32_t index = 0; chunked && index < ring.chunks; index++) {
        ty_chunk chunk = ty_chunk_of(&ring, round, index);
        EXPECT(g->writer == g->liar || index < g->host.credits[g->writer] * half + ring.slots);
        send_message(g, &chunk, (index + 1) % half == 0 || index + 1 == ring.chunks);
    }
    return chunked ? ring.chunks : 0;
}

/* ---- Rounds --------------------------------------------------------------------------------- */

static void require_delivered(const game *g, int32_t chunks)
{
    bool dispatched = g->own.params[TY_PARAM_KIND] == TY_KIND_DISPATCH;
    for (int32_t rank = 0; rank < g->host.readers.count; rank++) {
        const reader_view *r = &g->readers[g->writer][rank];
        EXPECT(r->has_header && r->chunks == (dispatched || rank == 0 ? chunks : 0));
        EXPECT(!dispatched || !memcmp(r->rows, g->counts[rank], sizeof r->rows));
        EXPECT(!ty_notices_at(g->host.inboxes[rank], g->writer)->failed);
    }
    fuzz_so_far.valid_rounds++;
}

/* In a dispatch, this rank publishes its first half ring, so that a credit may be due. */
static void start_round(game *g)
{
    host *h = &g->host;
    g->lane = choose(g, LANES);
    uint64_t round = g->rounds[g->lane];
    for (int32_t rank = 1; rank < h->readers.count; rank++)
        h->control_blocks[rank]->finished[g->lane] = round - 1;
    for (int32_t writer = FIRST_REMOTE; writer < RANKS; writer++)
        for (int32_t rank = 0; rank < h->readers.count; rank++)
            g->readers[writer][rank] = (reader_view){.round = round, rank, writer, g->lane};

    g->own = (ty_header){.params = {[TY_PARAM_EXPERTS] = EXPERTS, [TY_PARAM_PITCH] = TY_LINE},
                         .flags = TY_HEADER_CHUNKED};
    g->own.params[TY_PARAM_KIND] = (uint32_t)choose(g, TY_KINDS);
    g->own.params[TY_PARAM_TOP_K] = (uint32_t)(TOP_K - choose(g, TOP_K));
    g->own.tokens = choose(g, MOST_TOKENS + 1);
    int kind = (int)g->own.params[TY_PARAM_KIND];
    g->own.flags |= choose_chunks(g, kind, g->own.tokens);
    g->is_idle = choose(g, 4) == 1;
    *ty_remote_header_at(&h->map.remote, h->control_blocks[0], g->lane, round) = g->own;
    int32_t *sent = ty_remote_sent_at(&h->map.remote, h->control_blocks[0], g->lane, round);
    for (int32_t rank = FIRST_REMOTE; rank < RANKS; rank++)
        sent[ty_rank_bin(&h->map, rank)] = !g->is_idle;
    host_command(h, ty_command_of(TY_COMMAND_HEADER, g->lane));
    ty_ring ring = ty_home_ring(&h->map, kind, ROOM, g->own.tokens, g->own.flags);
    for (int32_t index = TY_MIN(ty_credit_chunks(&ring), ring.chunks) - 1;
         kind == TY_KIND_DISPATCH && index >= 0; index--) {
        ty_chunk chunk = ty_chunk_of(&ring, round, index);
        host_command(h, ty_chunk_command(TY_COMMAND_PUBLISHED, g->lane, 0, &chunk, g->own.flags));
    }
}

static void play_round(game *g)
{
    start_round(g);
    for (g->writer = FIRST_REMOTE; g->writer < RANKS; g->writer++) {
        if (ty_relay_of(&g->host.islands, g->writer, 0) != 0)
            continue;
        int32_t chunks = send_call(g);
        int32_t next = ty_batch_slot(g->rounds[g->lane] + 1);
        bool tells = !g->host.map.remote.overlaps || choose(g, 2);
        g->told_done[g->writer][g->lane] = tells;
        if (tells)
            land(g, imm_of(g, (ty_imm_data){g->writer, g->lane, next, TY_IMM_DONE}));
        if (g->writer != g->liar)
            require_delivered(g, chunks);
    }
    host_command(&g->host, ty_command_of(TY_COMMAND_DONE, g->lane));
    g->rounds[g->lane]++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static game g;
    memset(g.told_done, 0, sizeof g.told_done);
    g.input = data;
    g.end = data + size;
    int32_t route = TY_ROUTE_DIRECT + choose(&g, 3);
    uint64_t before = choose(&g, 2) ? UINT64_MAX - 1 : 0;
    g.liar = choose(&g, 8) ? FIRST_REMOTE + choose(&g, RANKS - FIRST_REMOTE) : -1;
    host_open(&g.host, route, choose(&g, 2), before);
    for (int32_t lane = 0; lane < LANES; lane++)
        g.rounds[lane] = before + 1;
    while (g.input < g.end)
        play_round(&g);
    if (g.liar >= 0)
        fuzz_so_far.cut_off += ty_notices_at(g.host.inboxes[0], g.liar)->failed ==
                               ty_notice_of(TY_FAULT_GARBLED, g.liar);
    host_close(&g.host);
    return 0;
}

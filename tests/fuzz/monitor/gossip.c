/* Fuzzes all that a monitor reads from the network and from its neighbours: immediate data, member
 * sets, heartbeats and payloads. Each byte of the input makes one of the other ranks' choices.
 *
 * Some records have a valid checksum over invalid contents, and any may be torn, corrupted or
 * misplaced on the way. The monitor must keep only what its writer published, lose nothing that
 * came intact, and end every wait in time with an answer that names real ranks. */
#include <stddef.h>
#include <string.h>

#include "monitor/verdict_text.h"
#include "os/clock.h"
#include "os/error.h"
#include "stage.h"

#define VERSIONS 128 /* of a rank's heartbeats, and of its payloads */
#define FLAGS 8      /* TY_HEARTBEAT_* */

static struct {
    uint64_t heartbeats, explained, agreements, evictions;
    uint64_t findings[TY_FINDINGS];
} totals;

/* All that a rank has ever published, by version. */
typedef struct author {
    ty_heartbeat heartbeats[VERSIONS];
    ty_payload payloads[VERSIONS];
    bool is_invalid[VERSIONS]; /* of a heartbeat: the monitor is free to drop it */
} author;

/* How far a rank has got, and the bounds on the version of its heartbeat that the monitor holds. */
typedef struct standing {
    uint64_t heartbeats, payloads;
    uint64_t slots[2]; /* the versions of its last two payloads */
    uint64_t least, most;
    ty_member_set members;
} standing;

static const uint8_t *input, *input_end;
static author authors[MOST_RANKS];
static standing standings[MOST_RANKS];

static int32_t choose(int32_t choices)
{
    return input < input_end ? *input++ % choices : 0;
}

static bool now_and_then(int32_t odds)
{
    return choose(odds) == odds - 1;
}

static bool is_rank(int32_t rank)
{
    return rank >= 0 && rank < the.ranks;
}

/* A byte, half a word or a whole one, somewhere in those bytes. */
static void spoil(void *start, uint64_t bytes)
{
    const uint32_t edges[] = {0, the.ranks, TY_CHAIN + 1, TY_FINDINGS, TY_KINDS, INT16_MAX, -1U};
    size_t width = 1U << choose(3);
    uint32_t value = 0;
    uint8_t *at = (uint8_t *)start + (choose(256) * 256 + choose(256)) % (bytes / width) * width;
    memcpy(&value, at, width);
    value = choose(2) ? edges[choose(sizeof edges / sizeof *edges)] : value ^ 1U << choose(8);
    memcpy(at, &value, width);
}

/* ---- What the others have to say ------------------------------------------------------------ */

static ty_verdict any_verdict(uint32_t epoch)
{
    ty_verdict verdict = {.epoch = epoch};
    verdict.finding = (uint8_t)choose(TY_FINDINGS);
    verdict.root = (int16_t)choose(the.ranks);
    verdict.other = (int16_t)choose(the.ranks);
    verdict.length = (uint8_t)choose(TY_CHAIN + 1);
    for (int i = 0; i < verdict.length; i++)
        verdict.chain[i] = (int16_t)choose(the.ranks);
    return verdict;
}

static void change_state(ty_heartbeat *heartbeat)
{
    heartbeat->flags = choose(2) ? TY_HEARTBEAT_FAILED : 1U << choose(FLAGS);
    heartbeat->flags |= now_and_then(4) ? 1U << choose(FLAGS) : 0;
    heartbeat->epoch = the.monitor->evidence.epoch + now_and_then(16);
    heartbeat->awaited = (int16_t)choose(the.ranks);
    heartbeat->culprit = (int16_t)(choose(2) ? heartbeat->awaited : choose(the.ranks));
    heartbeat->fault = (uint8_t)(TY_FAULT_TIMEOUT + choose(TY_FAULT_CLOSED - TY_FAULT_TIMEOUT));
    heartbeat->what = (uint8_t)choose(TY_WAIT_COUNTER + 1);
    heartbeat->waited_ms = choose(4) * TIMEOUT_MS / 2;
    if (now_and_then(16))
        heartbeat->verdict = any_verdict(heartbeat->epoch);
}

static void beat(int32_t rank, bool changes)
{
    author *its = &authors[rank];
    uint64_t before = standings[rank].heartbeats, version = before + 1;
    if (version == VERSIONS)
        return;
    ty_heartbeat *heartbeat = &its->heartbeats[version];
    *heartbeat = its->is_invalid[before] ? (ty_heartbeat){0} : its->heartbeats[before];
    if (changes)
        change_state(heartbeat);
    its->is_invalid[version] = changes && now_and_then(3);
    if (its->is_invalid[version])
        spoil(&heartbeat->header + 1, sizeof *heartbeat - sizeof heartbeat->header);
    ty_checksum_record(JOB, rank, version, heartbeat, sizeof *heartbeat);
    standings[rank].heartbeats = version;
}

static const ty_payload *own_payload(void)
{
    return ty_payload_in(the.monitor->table, the.ranks, the.rank, the.monitor->payloads);
}

/* To the agreement that the monitor is at, or else to some other. */
static void publish_payload(int32_t rank, bool strays)
{
    standing *now = &standings[rank];
    if (now->payloads + 1 == VERSIONS)
        return;
    ty_payload *payload = &authors[rank].payloads[++now->payloads];
    *payload = *own_payload();
    memset(payload->bytes, rank, sizeof payload->bytes);
    memcpy(payload->bytes + 1, &now->payloads, sizeof now->payloads);
    if (strays)
        *(choose(2) ? &payload->members : &payload->agreement) += 1 + choose(2);
    ty_checksum_record(JOB, rank, now->payloads, payload, sizeof *payload);
    now->slots[payload->agreement % 2] = now->payloads;
}

static void act(void)
{
    int32_t rank = choose(the.ranks), deed = choose(16), struck = choose(the.ranks);
    if (deed < 7)
        beat(rank, true);
    else if (deed == 7)
        publish_payload(rank, true);
    else if (deed == 8 && now_and_then(4))
        standings[rank].members.bits[0] &= ~(1ULL << struck);
    for (int32_t other = 0; deed > 8 && other < the.ranks; other++) {
        if (other != rank || deed > 11)
            beat(other, false);
        if (the.monitor->own.flags & TY_HEARTBEAT_AGREEING)
            publish_payload(other, false);
    }
}

/* ---- On the way ----------------------------------------------------------------------------- */

/* With records of every rank, the monitor's own too, and some of them old. */
static void write_table(ty_gossip_table *table, int32_t sender)
{
    int32_t age = now_and_then(4) ? choose(8) : 0;
    table->members = standings[sender].members;
    ty_checksum_record(JOB, sender, 1, &table->members, sizeof table->members);
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        const standing *now = &standings[rank];
        *ty_heartbeat_in(table, rank) =
            authors[rank].heartbeats[now->heartbeats - TY_MIN(now->heartbeats, (uint64_t)age)];
        for (uint64_t slot = 0; slot < 2; slot++)
            *ty_payload_in(table, the.ranks, rank, slot) = authors[rank].payloads[now->slots[slot]];
    }
}

static void misbehave(ty_gossip_table *table, int32_t sender)
{
    int32_t rank = choose(the.ranks), other = choose(the.ranks);
    ty_heartbeat *heartbeat = ty_heartbeat_in(table, rank);
    ty_payload *payload = ty_payload_in(table, the.ranks, rank, the.monitor->agreement);
    switch (choose(9)) {
    case 0: spoil(heartbeat, sizeof *heartbeat); break;
    case 1: spoil(payload, sizeof *payload); break;
    case 2: spoil(&table->members, offsetof(ty_member_set, bits[1])); break;
    case 3: /* half written */
        memcpy(heartbeat, &authors[rank].heartbeats[standings[rank].heartbeats / 2],
               choose(sizeof *heartbeat));
        break;
    case 4: *heartbeat = *ty_heartbeat_in(table, other); break;
    case 5: *payload = *ty_payload_in(table, the.ranks, other, the.monitor->agreement); break;
    case 6: ty_checksum_record(JOB + 1, rank, UINT64_MAX, heartbeat, sizeof *heartbeat); break;
    case 7: heartbeat->header.version = payload->header.version = UINT64_MAX; break;
    default:
        table->members.bits[0] = 0;
        ty_checksum_record(JOB, sender + 1, 1, &table->members, sizeof table->members);
    }
}

/* One without the secret, or one that names a rank that is on no other host. */
static uint64_t strange_imm(int32_t sender)
{
    int32_t rank = choose(2) ? choose(the.ranks) : choose(256) * 4 + 3;
    if (choose(2) && (!is_rank(rank) || the.pages[rank] || !stage_table_of(rank)))
        return stage_imm_of(rank, true);
    return stage_imm_of(sender, true) ^ 1U << (31 - choose(20));
}

/* ---- What must hold ------------------------------------------------------------------------- */

static bool is_heartbeat_of(int32_t rank, const ty_heartbeat *heartbeat)
{
    uint64_t version = heartbeat->header.version;
    return version <= standings[rank].heartbeats &&
           memcmp(heartbeat, &authors[rank].heartbeats[version], sizeof *heartbeat) == 0;
}

static bool is_payload_of(int32_t rank, const ty_payload *payload)
{
    uint64_t version = payload->header.version;
    return version <= standings[rank].payloads &&
           memcmp(payload, &authors[rank].payloads[version], sizeof *payload) == 0;
}

static void check_verdict(const ty_verdict *verdict)
{
    EXPECT(verdict->finding < TY_FINDINGS && verdict->length <= TY_CHAIN);
    EXPECT(is_rank(verdict->root) && is_rank(verdict->other));
    for (int i = 0; i < verdict->length; i++)
        EXPECT(is_rank(verdict->chain[i]));
    if (!verdict->finding)
        return;
    size_t bytes = 1 + (size_t)choose(256);
    char words[TY_MESSAGE_BYTES], *few = malloc(bytes);
    EXPECT(few && ty_cause_of(verdict) != TY_CAUSE_NONE);
    ty_format_verdict(verdict, the.monitor->evidence.known, words, sizeof words);
    ty_format_verdict(verdict, the.monitor->evidence.known, few, bytes);
    EXPECT(strlen(few) == TY_MIN(strlen(words), bytes - 1) && !strncmp(few, words, bytes - 1));
    free(few);
}

/* As `tokenyard status` does at any moment, or a rank whose verdict is overdue. */
static void demand_verdict(void)
{
    ty_observations evidence = the.monitor->evidence;
    evidence.overdue = true;
    evidence.no_network = now_and_then(8);
    evidence.stale_ms >>= choose(6);
    bool has_failed = false;
    for (int32_t rank = 0; rank < the.ranks; rank++)
        has_failed |= ty_has_flags(&evidence, rank, TY_HEARTBEAT_FAILED) &&
                      evidence.heartbeats[rank].fault != TY_FAULT_ABORTED;
    ty_verdict verdict = ty_find_verdict(&evidence);
    EXPECT((verdict.finding != TY_FOUND_NOTHING) == has_failed);
    check_verdict(&verdict);
    ty_verdict forecast = ty_forecast_verdict(&evidence);
    check_verdict(&forecast);
    totals.findings[verdict.finding]++;
}

static void check_records_of(int32_t rank)
{
    standing *now = &standings[rank];
    const ty_heartbeat *kept = ty_heartbeat_in(the.monitor->table, rank);
    EXPECT(is_heartbeat_of(rank, kept));
    EXPECT(now->least <= kept->header.version && kept->header.version <= now->most);
    EXPECT(is_rank(kept->awaited) && is_rank(kept->culprit) && kept->kind < TY_ALL_KINDS);
    if (kept->verdict.finding)
        check_verdict(&kept->verdict);
    now->least = kept->header.version;
    for (uint64_t slot = 0; slot < 2; slot++)
        EXPECT(is_payload_of(rank, ty_payload_in(the.monitor->table, the.ranks, rank, slot)));
}

/* Whatever it has taken over from the others, they must be able to take from it. */
static void check_own_records(void)
{
    const ty_monitor *monitor = the.monitor;
    ty_heartbeat own;
    EXPECT(ty_copy_heartbeat(JOB, the.ranks, the.rank, &own, monitor->table));
    EXPECT(own.header.version == monitor->own.header.version);
    EXPECT(!(own.flags & (TY_HEARTBEAT_EXITED | TY_HEARTBEAT_CLOSED)) &&
           !the.report->exited[the.rank]);
    EXPECT(monitor->evicted == !ty_is_member(&monitor->members, the.rank));
    EXPECT(own_payload()->header.version == monitor->payloads);
    EXPECT(monitor->evicted == ((own.flags & TY_HEARTBEAT_EVICTED) != 0));
    EXPECT(!the.report->wait_limit_ns || the.report->wait_limit_ns >= TIMEOUT_MS * TY_MILLISECOND);
}

/* A neighbour's records count only from its own table. Only a member is sure to be heard. */
static void expect_heartbeats(const ty_gossip_table *table, int32_t sender)
{
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        const ty_heartbeat *heartbeat = ty_heartbeat_in(table, rank);
        standing *now = &standings[rank];
        if ((the.pages[rank] && rank != sender) || !is_heartbeat_of(rank, heartbeat))
            continue;
        now->most = TY_MAX(now->most, heartbeat->header.version);
        if (authors[rank].is_invalid[heartbeat->header.version] ||
            !ty_is_member(&the.monitor->members, sender))
            continue;
        totals.heartbeats += heartbeat->header.version > now->least;
        now->least = TY_MAX(now->least, heartbeat->header.version);
    }
}

/* `theirs` is NULL unless a whole member set has come. */
static void check_members(uint64_t before, int32_t sender, const ty_member_set *theirs)
{
    uint64_t after = the.monitor->members.bits[0], both = 1ULL << sender | 1ULL << the.rank;
    bool is_trusted = theirs && (before & both) == both;
    uint64_t common = is_trusted ? before & theirs->bits[0] : before;
    EXPECT((after & ~before) == 0 && (common & ~after) == 0);
    EXPECT(after == common || (common & both) != both);
    for (int32_t word = 1; word < TY_MAX_RANKS / 64; word++)
        EXPECT(the.monitor->members.bits[word] == 0);
}

/* ---- The game ------------------------------------------------------------------------------- */

static int32_t any_sender(void)
{
    int32_t rank = choose(the.ranks);
    while (!stage_table_of(rank))
        rank = (rank + 1) % the.ranks;
    return rank;
}

/* One gossip table comes. With the input used up, all the others fall silent. */
static void move(void)
{
    if (input == input_end) {
        stage_pass(100);
        return;
    }
    act();
    uint64_t waited = (uint64_t)choose(3) * the.now_ms * TY_MILLISECOND;
    if (waited && !the.report->failed)
        the.report->stall = ty_stall_of(waited, choose(the.ranks), TY_WAIT_HEADER, 0).word;
    int32_t sender = any_sender();
    ty_gossip_table *table = stage_table_of(sender);
    write_table(table, sender);
    ty_member_set members = table->members;
    if (now_and_then(3))
        misbehave(table, sender);
    bool is_heard = the.pages[sender] || !now_and_then(8);
    if (!the.pages[sender]) /* a transport may have only 32 bits for immediate data */
        stage_land((is_heard ? stage_imm_of(sender, !now_and_then(4)) : strange_imm(sender)) |
                   (uint64_t)choose(256) << 32);

    uint64_t before = the.monitor->members.bits[0];
    stage_pass(1U << choose(8));
    if (is_heard)
        expect_heartbeats(table, sender);
    bool is_whole = is_heard && memcmp(&members, &table->members, sizeof members) == 0;
    check_members(before, sender, is_whole ? &members : NULL);
    for (int32_t rank = 0; rank < the.ranks; rank++)
        if (rank != the.rank)
            check_records_of(rank);
    check_own_records();
    demand_verdict();
}

static void check_failure(ty_status status)
{
    EXPECT(status == TY_PEER && is_rank(ty_error_rank()) && ty_error_cause() != TY_CAUSE_NONE);
    EXPECT(!the.monitor->evicted || ty_error_rank() == the.rank);
}

/* Each member must have published exactly those bytes, for this agreement. */
static void check_agreement(const uint8_t *all, const uint8_t *mine)
{
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        if (!ty_is_member(&the.monitor->agreeing, rank))
            continue;
        uint64_t version;
        memcpy(&version, all + 1, sizeof version);
        EXPECT(rank == the.rank || (version > 0 && version <= standings[rank].payloads));
        const ty_payload *payload =
            rank == the.rank ? own_payload() : &authors[rank].payloads[version];
        EXPECT(memcmp(all, rank == the.rank ? mine : payload->bytes, TY_PAYLOAD_BYTES) == 0);
        EXPECT(payload->members == own_payload()->members &&
               payload->agreement == the.monitor->agreement);
        all += TY_PAYLOAD_BYTES;
    }
}

/* As a recovery of two stages. False if this rank is left out. */
static bool recover(void)
{
    uint8_t mine[TY_PAYLOAD_BYTES], *all = calloc((size_t)the.ranks, TY_PAYLOAD_BYTES);
    EXPECT(all);
    memset(mine, 0xEE, sizeof mine);
    ty_monitor_allow_minority(the.monitor, now_and_then(2));
    ty_monitor_evict(the.monitor, NULL, 0);
    ty_monitor_ignore_device(the.monitor, true);
    int32_t held = 0;
    for (int32_t restarts = 0; held < 2 && !the.monitor->evicted;) {
        ty_agreement agreement = stage_agreement(mine, all, held == 0);
        agreement.is_patient = now_and_then(8);
        ty_status status = stage_agree(&agreement);
        if (status == TY_OK) {
            check_agreement(all, mine);
            totals.agreements += __builtin_popcountll(the.monitor->agreeing.bits[0]) > 1;
            held++;
        } else {
            check_failure(status);
            EXPECT((stage_members_shrank() || the.monitor->evicted) && ++restarts <= the.ranks);
            held = 0;
        }
    }
    free(all);
    if (held == 2)
        stage_renew();
    return held == 2;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const layouts[] = {"01",    "0011",   "00111",    "0123",
                                          "01012", "00-112", "01234567", "000111222"};
    input = data;
    input_end = data + size;
    const char *hosts = layouts[choose(sizeof layouts / sizeof *layouts)];
    int32_t rank = choose((int32_t)strlen(hosts));
    stage_open(hosts, hosts[rank] == '-' ? 0 : rank);
    the.meanwhile = move;
    for (int32_t other = 0; other < the.ranks; other++) {
        standings[other] = (standing){0};
        memset(standings[other].members.bits, 0xFF, sizeof standings[other].members.bits);
    }

    for (bool is_member = true; is_member && input < input_end;) {
        for (int32_t moves = choose(16); moves > 0; moves--)
            move();
        if (choose(2)) {
            check_failure(stage_fail(choose(the.ranks)));
            totals.explained++;
        }
        is_member = recover();
        totals.evictions += !is_member;
    }
    stage_close();
    return 0;
}

const size_t fuzz_inputs = 1000, fuzz_input_bytes = 1024;

void fuzz_check_coverage(void)
{
    printf("%" PRIu64 " heartbeats taken, %" PRIu64 " failures explained, %" PRIu64
           " agreements held, %" PRIu64 " ranks evicted\n",
           totals.heartbeats, totals.explained, totals.agreements, totals.evictions);
    EXPECT(totals.heartbeats > 10 * fuzz_inputs && totals.explained > fuzz_inputs / 4);
    EXPECT(totals.agreements > fuzz_inputs / 4 && totals.evictions > fuzz_inputs / 10);
    for (int finding = 0; finding < TY_FINDINGS; finding++)
        EXPECT(totals.findings[finding] > 0);
}

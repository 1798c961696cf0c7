/* Fuzzes all that a watch reads from the network and from its neighbours: stamps, rolls, pulses and
 * notes. Each byte of the input makes one of the other ranks' choices.
 *
 * Some records are sealed with nonsense in them, and any may be torn, spoilt or misplaced on the
 * way. The watch must keep only what its writer sealed, lose nothing that came whole, and end every
 * wait in time with an answer that names real ranks. */
#include <stddef.h>
#include <string.h>

#include "os/error.h"
#include "stage.h"

#define VERSIONS 128 /* of a rank's pulses, and of its notes */
#define FLAGS 7      /* TY_PULSE_* */

fuzz_totals fuzz_so_far;

/* All that a rank has ever sealed, by version. */
typedef struct author {
    ty_pulse pulses[VERSIONS];
    ty_note notes[VERSIONS];
    bool is_wild[VERSIONS]; /* of a pulse: the watch is free to drop it */
} author;

/* How far a rank has got, and the bounds on the version of its pulse that the watch holds. */
typedef struct standing {
    uint64_t pulses, notes;
    uint64_t slots[2]; /* the versions of its last two notes */
    uint64_t least, most;
    ty_roll roll;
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

static void change_state(ty_pulse *pulse)
{
    pulse->flags = choose(2) ? TY_PULSE_FAILED : 1U << choose(FLAGS);
    pulse->flags |= now_and_then(4) ? 1U << choose(FLAGS) : 0;
    pulse->epoch = the.watch->evidence.epoch + now_and_then(16);
    pulse->awaited = (int16_t)choose(the.ranks);
    pulse->culprit = (int16_t)(choose(2) ? pulse->awaited : choose(the.ranks));
    pulse->fault = (uint8_t)(TY_FAULT_TIMEOUT + choose(TY_FAULT_CLOSED - TY_FAULT_TIMEOUT));
    pulse->what = (uint8_t)choose(TY_WAIT_TAKEN + 1);
    pulse->waited_ms = choose(4) * TIMEOUT_MS / 2;
    if (now_and_then(16))
        pulse->verdict = any_verdict(pulse->epoch);
}

static void beat(int32_t rank, bool changes)
{
    author *its = &authors[rank];
    uint64_t before = standings[rank].pulses, version = before + 1;
    if (version == VERSIONS)
        return;
    ty_pulse *pulse = &its->pulses[version];
    *pulse = its->is_wild[before] ? (ty_pulse){0} : its->pulses[before];
    if (changes)
        change_state(pulse);
    its->is_wild[version] = changes && now_and_then(3);
    if (its->is_wild[version])
        spoil(&pulse->seal + 1, sizeof *pulse - sizeof pulse->seal);
    ty_seal_record(JOB, rank, version, pulse, sizeof *pulse);
    standings[rank].pulses = version;
}

static const ty_note *own_note(void)
{
    return ty_note_in(the.watch->gazette, the.ranks, the.rank, the.watch->meeting);
}

/* To the meeting that the watch is at, or else to some other. */
static void bring_note(int32_t rank, bool strays)
{
    standing *now = &standings[rank];
    if (now->notes + 1 == VERSIONS)
        return;
    ty_note *note = &authors[rank].notes[++now->notes];
    *note = *own_note();
    memset(note->bytes, rank, sizeof note->bytes);
    memcpy(note->bytes + 1, &now->notes, sizeof now->notes);
    if (strays)
        *(choose(2) ? &note->roll : &note->meeting) += 1 + choose(2);
    ty_seal_record(JOB, rank, now->notes, note, sizeof *note);
    now->slots[note->meeting % 2] = now->notes;
}

static void act(void)
{
    int32_t rank = choose(the.ranks), deed = choose(16), struck = choose(the.ranks);
    if (deed < 7)
        beat(rank, true);
    else if (deed == 7)
        bring_note(rank, true);
    else if (deed == 8 && now_and_then(4))
        standings[rank].roll.bits[0] &= ~(1ULL << struck);
    for (int32_t other = 0; deed > 8 && other < the.ranks; other++) {
        if (other != rank || deed > 11)
            beat(other, false);
        if (the.watch->own.flags & TY_PULSE_MEETING)
            bring_note(other, false);
    }
}

/* ---- On the way ----------------------------------------------------------------------------- */

/* With records of every rank, the watch's own too, and some of them old. */
static void write_gazette(ty_gazette *gazette, int32_t sender)
{
    int32_t age = now_and_then(4) ? choose(8) : 0;
    gazette->roll = standings[sender].roll;
    ty_seal_record(JOB, sender, 1, &gazette->roll, sizeof gazette->roll);
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        const standing *now = &standings[rank];
        *ty_pulse_in(gazette, rank) =
            authors[rank].pulses[now->pulses - TY_MIN(now->pulses, (uint64_t)age)];
        for (uint64_t slot = 0; slot < 2; slot++)
            *ty_note_in(gazette, the.ranks, rank, slot) = authors[rank].notes[now->slots[slot]];
    }
}

static void make_mischief(ty_gazette *gazette, int32_t sender)
{
    int32_t rank = choose(the.ranks), other = choose(the.ranks);
    ty_pulse *pulse = ty_pulse_in(gazette, rank);
    ty_note *note = ty_note_in(gazette, the.ranks, rank, the.watch->meeting);
    switch (choose(9)) {
    case 0: spoil(pulse, sizeof *pulse); break;
    case 1: spoil(note, sizeof *note); break;
    case 2: spoil(&gazette->roll, offsetof(ty_roll, bits[1])); break;
    case 3: /* half written */
        memcpy(pulse, &authors[rank].pulses[standings[rank].pulses / 2], choose(sizeof *pulse));
        break;
    case 4: *pulse = *ty_pulse_in(gazette, other); break;
    case 5: *note = *ty_note_in(gazette, the.ranks, other, the.watch->meeting); break;
    case 6: ty_seal_record(JOB + 1, rank, UINT64_MAX, pulse, sizeof *pulse); break;
    case 7: pulse->seal.version = note->seal.version = UINT64_MAX; break;
    default:
        gazette->roll.bits[0] = 0;
        ty_seal_record(JOB, sender + 1, 1, &gazette->roll, sizeof gazette->roll);
    }
}

/* One without the secret, or one that names a rank with which the watch does not correspond. */
static uint64_t strange_stamp(int32_t sender)
{
    int32_t rank = choose(2) ? choose(the.ranks) : choose(256) * 4 + 3;
    if (choose(2) && (!is_rank(rank) || the.boards[rank] || !stage_gazette_of(rank)))
        return stage_stamp_of(rank, true);
    return stage_stamp_of(sender, true) ^ 1U << (31 - choose(21));
}

/* ---- What must hold ------------------------------------------------------------------------- */

static bool is_pulse_of(int32_t rank, const ty_pulse *pulse)
{
    uint64_t version = pulse->seal.version;
    return version <= standings[rank].pulses &&
           memcmp(pulse, &authors[rank].pulses[version], sizeof *pulse) == 0;
}

static bool is_note_of(int32_t rank, const ty_note *note)
{
    uint64_t version = note->seal.version;
    return version <= standings[rank].notes &&
           memcmp(note, &authors[rank].notes[version], sizeof *note) == 0;
}

static void check_verdict(const ty_verdict *verdict)
{
    REQUIRE(verdict->finding < TY_FINDINGS && verdict->length <= TY_CHAIN);
    REQUIRE(is_rank(verdict->root) && is_rank(verdict->other));
    for (int i = 0; i < verdict->length; i++)
        REQUIRE(is_rank(verdict->chain[i]));
    if (!verdict->finding)
        return;
    size_t bytes = 1 + (size_t)choose(256);
    char words[TY_MESSAGE_BYTES], *few = malloc(bytes);
    REQUIRE(few && ty_cause_of(verdict) != TY_CAUSE_NONE);
    ty_word_verdict(verdict, the.watch->evidence.known, words, sizeof words);
    ty_word_verdict(verdict, the.watch->evidence.known, few, bytes);
    REQUIRE(strlen(few) == TY_MIN(strlen(words), bytes - 1) && !strncmp(few, words, bytes - 1));
    free(few);
}

/* As `tokenyard status` does at any moment, or a rank that has lost its patience. */
static void demand_verdict(void)
{
    ty_testimony evidence = the.watch->evidence;
    evidence.overdue = true;
    evidence.blind = now_and_then(8);
    evidence.stale_ms >>= choose(6);
    bool has_failed = false;
    for (int32_t rank = 0; rank < the.ranks; rank++)
        has_failed |= ty_shows(&evidence, rank, TY_PULSE_FAILED) &&
                      evidence.pulses[rank].fault != TY_FAULT_ABORTED;
    ty_verdict verdict = ty_find_verdict(&evidence);
    REQUIRE((verdict.finding != TY_FOUND_NOTHING) == has_failed);
    check_verdict(&verdict);
    fuzz_so_far.findings[verdict.finding]++;
}

static void check_records_of(int32_t rank)
{
    standing *now = &standings[rank];
    const ty_pulse *kept = ty_pulse_in(the.watch->gazette, rank);
    REQUIRE(is_pulse_of(rank, kept));
    REQUIRE(now->least <= kept->seal.version && kept->seal.version <= now->most);
    REQUIRE(is_rank(kept->awaited) && is_rank(kept->culprit) && kept->kind < TY_ALL_KINDS);
    if (kept->verdict.finding)
        check_verdict(&kept->verdict);
    now->least = kept->seal.version;
    for (uint64_t slot = 0; slot < 2; slot++)
        REQUIRE(is_note_of(rank, ty_note_in(the.watch->gazette, the.ranks, rank, slot)));
}

/* Whatever it has taken over from the others, they must be able to take from it. */
static void check_own_records(void)
{
    const ty_watch *watch = the.watch;
    ty_pulse own;
    REQUIRE(ty_copy_pulse(JOB, the.ranks, the.rank, &own, watch->gazette));
    REQUIRE(own.seal.version == watch->own.seal.version);
    REQUIRE(!(own.flags & (TY_PULSE_EXITED | TY_PULSE_CLOSED)) && !the.report->exited[the.rank]);
    REQUIRE(watch->outcast == !ty_on_roll(&watch->roll, the.rank));
    REQUIRE(own_note()->seal.version == watch->notes);
}

/* Neighbours speak for themselves. Only a rank on the roll can count on being heard. */
static void expect_pulses(const ty_gazette *gazette, int32_t sender)
{
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        const ty_pulse *pulse = ty_pulse_in(gazette, rank);
        standing *now = &standings[rank];
        if ((the.boards[rank] && rank != sender) || !is_pulse_of(rank, pulse))
            continue;
        now->most = TY_MAX(now->most, pulse->seal.version);
        if (authors[rank].is_wild[pulse->seal.version] || !ty_on_roll(&the.watch->roll, sender))
            continue;
        fuzz_so_far.pulses += pulse->seal.version > now->least;
        now->least = TY_MAX(now->least, pulse->seal.version);
    }
}

/* `theirs` is NULL unless a whole roll has come. */
static void check_roll(uint64_t before, int32_t sender, const ty_roll *theirs)
{
    uint64_t after = the.watch->roll.bits[0], both = 1ULL << sender | 1ULL << the.rank;
    bool has_say = theirs && (before & both) == both;
    uint64_t common = has_say ? before & theirs->bits[0] : before;
    REQUIRE((after & ~before) == 0 && (common & ~after) == 0);
    REQUIRE(after == common || (common & both) != both);
    for (int32_t word = 1; word < TY_MAX_RANKS / 64; word++)
        REQUIRE(the.watch->roll.bits[word] == 0);
}

/* ---- The game ------------------------------------------------------------------------------- */

static int32_t any_sender(void)
{
    int32_t rank = choose(the.ranks);
    while (!stage_gazette_of(rank))
        rank = (rank + 1) % the.ranks;
    return rank;
}

/* One gazette comes. With the input used up, all the others fall silent. */
static void move(void)
{
    if (input == input_end) {
        stage_pass(100);
        return;
    }
    act();
    int32_t sender = any_sender();
    ty_gazette *gazette = stage_gazette_of(sender);
    write_gazette(gazette, sender);
    ty_roll roll = gazette->roll;
    if (now_and_then(3))
        make_mischief(gazette, sender);
    bool is_heard = the.boards[sender] || !now_and_then(8);
    if (!the.boards[sender]) /* a transport may have only 32 bits for a stamp */
        stage_land((is_heard ? stage_stamp_of(sender, !now_and_then(4)) : strange_stamp(sender)) |
                   (uint64_t)choose(256) << 32);

    uint64_t before = the.watch->roll.bits[0];
    stage_pass(1U << choose(8));
    if (is_heard)
        expect_pulses(gazette, sender);
    bool is_whole = is_heard && memcmp(&roll, &gazette->roll, sizeof roll) == 0;
    check_roll(before, sender, is_whole ? &roll : NULL);
    for (int32_t rank = 0; rank < the.ranks; rank++)
        if (rank != the.rank)
            check_records_of(rank);
    check_own_records();
    demand_verdict();
}

static void check_failure(ty_status status)
{
    REQUIRE(status == TY_PEER && is_rank(ty_error_rank()) && ty_error_cause() != TY_CAUSE_NONE);
    REQUIRE(!the.watch->outcast || ty_error_rank() == the.rank);
}

/* Each of those who sat has brought those very bytes, to this very meeting. */
static void check_minutes(const uint8_t *all, const uint8_t *mine)
{
    for (int32_t rank = 0; rank < the.ranks; rank++) {
        if (!ty_on_roll(&the.watch->sitting, rank))
            continue;
        uint64_t version;
        memcpy(&version, all + 1, sizeof version);
        REQUIRE(rank == the.rank || (version > 0 && version <= standings[rank].notes));
        const ty_note *note = rank == the.rank ? own_note() : &authors[rank].notes[version];
        REQUIRE(memcmp(all, rank == the.rank ? mine : note->bytes, TY_NOTE_BYTES) == 0);
        REQUIRE(note->roll == own_note()->roll && note->meeting == the.watch->meeting);
        all += TY_NOTE_BYTES;
    }
}

/* As a recovery of two stages. False if this rank is left out. */
static bool recover(void)
{
    uint8_t mine[TY_NOTE_BYTES], *all = calloc((size_t)the.ranks, TY_NOTE_BYTES);
    REQUIRE(all);
    memset(mine, 0xEE, sizeof mine);
    ty_watch_strike(the.watch, NULL, 0);
    ty_watch_look_away(the.watch, true);
    int32_t held = 0;
    for (int32_t restarts = 0; held < 2 && !the.watch->outcast;) {
        ty_meeting meeting = stage_meeting(mine, all, held == 0);
        ty_status status = stage_meet(&meeting);
        if (status == TY_OK) {
            check_minutes(all, mine);
            fuzz_so_far.meetings += __builtin_popcountll(the.watch->sitting.bits[0]) > 1;
            held++;
        } else {
            check_failure(status);
            REQUIRE((stage_roll_shrank() || the.watch->outcast) && ++restarts <= the.ranks);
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
        memset(standings[other].roll.bits, 0xFF, sizeof standings[other].roll.bits);
    }

    for (bool is_member = true; is_member && input < input_end;) {
        for (int32_t moves = choose(16); moves > 0; moves--)
            move();
        if (choose(2)) {
            check_failure(stage_fail(choose(the.ranks)));
            fuzz_so_far.explained++;
        }
        is_member = recover();
        fuzz_so_far.outcasts += !is_member;
    }
    stage_close();
    return 0;
}

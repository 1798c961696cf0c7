/* Rounds of one lane that overlap, where `done` goes only if it is asked for or likely to be needed
 * (ty_needs_remote_done, and src/net/proxy/credits.c).
 *
 * Rank 0 is an island, and writes to rank 1. With 2 RANKS that is the direct route. With 3, rank 1
 * is its relay for rank 2, and both write to rank 0.
 *
 * Each makes CALLS calls, of either kind; a round in which they differ fails, and nobody reads its
 * rows. Writes land in any order, and the NIC reads their source as late as it can. With PAUSES, the
 * others do not begin their last call until rank 0's send half has ended. */

#define NONE 0
#define NEVER_WAITS 1
#define KINDS_SHARE_MEMORY 2
#define ONE_MAILBOX 3
#define HEADER_IS_NOT_HELD 4
#define ASKING_IS_IGNORED 5
#define HEADER_WAITS_ONLY_FOR_RELAY 6
#define ONLY_RELAY_ANSWERS 7
#define OVERTAKING_HEADER_IS_MISSED 8

/* All but the first are at the far end of that rank's link. */
#define KIND_AT(kind) (FLAW == KINDS_SHARE_MEMORY -> 0 : (kind))
#define OUTGOING(from, kind) ((from) * 7 + KIND_AT(kind))
#define INCOMING(from, kind) ((from) * 7 + 2 + KIND_AT(kind))
#define MAILBOX(from, round) ((from) * 7 + 4 + (FLAW == ONE_MAILBOX -> 0 : (round) % 2))
#define INBOX(from) ((from) * 7 + 6)
#define REGIONS (7 * RANKS)
#include "memory.pml"

#define HAS(set, round) ((set) >> (round) & 1)
#define KIND(rank, round) HAS(kinds[rank], round)
#define LAST (RANKS - 1)
#define ISLAND(rank) ((rank) > 0)

/* The ranks that are remote from that one, and its neighbour. Either may be named twice. */
#define FAR_A(rank) (ISLAND(rank) -> 0 : 1)
#define FAR_B(rank) (ISLAND(rank) -> 0 : LAST)
#define NEAR(rank) (ISLAND(rank) -> RANKS - (rank) : 0)

/* By rank. Sets have a bit for each round, and the others are rounds, which count from 1. */
byte kinds[RANKS];
byte sent[RANKS], finished[RANKS], told[RANKS];                      /* its own progress */
byte flying_rows[RANKS], flying_headers[RANKS], flying_dones[RANKS]; /* from it */
byte noticed[RANKS];             /* its last header that its relay has found to be complete */
byte header[RANKS], done[RANKS]; /* its own, in its readers' inboxes */
byte asked[2];                   /* by island */

inline tell_done(rank)
{
    if
    :: told[rank] < finished[rank] ->
        told[rank] = finished[rank];
        flying_dones[rank] = flying_dones[rank] | 1 << finished[rank]
    :: else
    fi
}

#define REPEATS (KIND(_pid, round) == KIND(_pid, round - 1))
#define AGREE (KIND(0, round) == KIND(1, round) && KIND(0, round) == KIND(LAST, round))

inline receive(from)
{
    read(INBOX(from), round);
    if
    :: AGREE -> read(INCOMING(from, KIND(from, round)), round)
    :: else
    fi
}

active [RANKS] proctype Rank()
{
    byte round = 1;
    do
    :: round > CALLS -> break
    :: atomic {
            round <= CALLS && (!PAUSES || _pid == 0 || round < CALLS || sent[0] == CALLS);
            if
            :: kinds[_pid] = kinds[_pid] | 1 << round
            :: skip
            fi;
            if
            :: REPEATS -> tell_done(_pid)
            :: else
            fi
        };
        d_step {
            finished[NEAR(_pid)] >= round - 1 &&
                (FLAW == NEVER_WAITS || !REPEATS ||
                 (done[FAR_A(_pid)] >= round - 1 && done[FAR_B(_pid)] >= round - 1));
            write(OUTGOING(_pid, KIND(_pid, round)), round);
            release_unless(false);
            flying_rows[_pid] = flying_rows[_pid] | 1 << round;
            flying_headers[_pid] = flying_headers[_pid] | 1 << round;
            told[_pid] = round - 1;
            sent[_pid] = round
        };
        d_step {
            header[FAR_A(_pid)] >= round && header[FAR_B(_pid)] >= round &&
                sent[NEAR(_pid)] >= round;
            receive(FAR_A(_pid));
            receive(FAR_B(_pid))
        };
        d_step {
            release_unless(false);
            finished[_pid] = round;
            if
            :: round > 1 && REPEATS -> tell_done(_pid)
            :: else
            fi;
            round++
        }
    od
}

/* A `done` counts among the writes of the next header. */
#define IS_COMPLETE(from, round)                                                                   \
    (sent[from] >= (round) &&                                                                      \
     !HAS(flying_rows[from] | flying_headers[from] | flying_dones[from] << 1, round))

/* A proxy looks only at the next header, and only when something has happened on that link. */
inline look(from)
{
    noticed[from] = header[from] + IS_COMPLETE(from, header[from] + 1)
}

inline land_rows(from, round)
{
    read(OUTGOING(from, KIND(from, round)), round);
    write(INCOMING(from, KIND(from, round)), round);
    release_unless(false);
    flying_rows[from] = flying_rows[from] & ~(1 << round);
    look(from)
}

inline land_header(from, round)
{
    write(MAILBOX(from, round), round);
    release_unless(false);
    flying_headers[from] = flying_headers[from] & ~(1 << round);
    look(from)
}

#define RAISE(word, round) word = (word < (round) -> (round) : word)

inline land_done(from, round)
{
    flying_dones[from] = flying_dones[from] & ~(1 << round);
    /* So one bit can name it. */
    assert(round + 1 >= sent[FAR_A(from)] && round <= sent[FAR_A(from)]);
    RAISE(done[from], round);
    RAISE(asked[1 - ISLAND(from)], round);
    look(from)
}

inline deliver(from)
{
    RAISE(done[from], header[from]);
    header[from]++;
    read(MAILBOX(from, header[from]), header[from]);
    write(INBOX(from), header[from]);
    release_unless(false);
    if
    :: FLAW != OVERTAKING_HEADER_IS_MISSED -> look(from)
    :: else
    fi
}

#define READERS_ARE_DONE(from)                                                                     \
    (FLAW == HEADER_IS_NOT_HELD ||                                                                 \
     (finished[FAR_A(from)] == header[from] &&                                                     \
      (FLAW == HEADER_WAITS_ONLY_FOR_RELAY || finished[FAR_B(from)] == header[from])))
#define OWES_ANSWER(rank)                                                                          \
    (FLAW != ASKING_IS_IGNORED && (FLAW != ONLY_RELAY_ANSWERS || rank < 2) &&                      \
     asked[ISLAND(rank)] == finished[rank] && told[rank] < finished[rank])

#define WRITES(from, round)                                                                        \
    :: d_step { HAS(flying_rows[from], round) -> land_rows(from, round) }                          \
    :: d_step { HAS(flying_headers[from], round) -> land_header(from, round) }                     \
    :: d_step { HAS(flying_dones[from], round) -> land_done(from, round) }
#define LINK(from)                                                                                 \
    WRITES(from, 1) WRITES(from, 2) WRITES(from, 3) WRITES(from, 4)                                \
    :: d_step { noticed[from] > header[from] && READERS_ARE_DONE(from) -> deliver(from) }          \
    :: d_step { OWES_ANSWER(from) -> tell_done(from) }

/* Each step is one of a proxy's, or a write landing, and any may come next. CALLS is at most 4. */
active proctype Network()
{
end:
    do
    LINK(0)
    LINK(1)
#if RANKS > 2
    LINK(2)
#endif
    od
}

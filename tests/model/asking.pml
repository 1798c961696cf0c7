/* Rounds of one lane on the direct route, where `done` goes only if it is asked for or likely to be
 * needed (ty_needs_remote_done, and src/net/proxy/credits.c).
 *
 * Two ranks make CALLS calls, each of either kind; a round in which they differ fails, and nobody
 * reads its rows. Writes land in any order, and the NIC reads their source as late as it can. With
 * PAUSES, rank 1 does not begin its last call until rank 0's send half has ended. */

#define NONE 0
#define NEVER_WAITS 1
#define KINDS_SHARE_MEMORY 2
#define ONE_MAILBOX 3
#define HEADER_IS_NOT_HELD 4
#define ASKING_IS_IGNORED 5
#define LATE_ASKING_IS_IGNORED 6

#define KIND_AT(kind) (FLAW == KINDS_SHARE_MEMORY -> 0 : (kind))
#define OUTGOING(rank, kind) ((rank) * 7 + KIND_AT(kind))
#define INCOMING(rank, kind) ((rank) * 7 + 2 + KIND_AT(kind))
#define MAILBOX(rank, round) ((rank) * 7 + 4 + (FLAW == ONE_MAILBOX -> 0 : (round) % 2))
#define INBOX(rank) ((rank) * 7 + 6)
#define REGIONS 14
#include "memory.pml"

#define HAS(set, round) ((set) >> (round) & 1)
#define KIND(rank, round) HAS(kinds[rank], round)

/* By rank. Sets have a bit for each round, and the others are rounds, which count from 1. */
byte kinds[2];
byte sent[2], finished[2], told[2];                      /* its own progress */
byte header[2], done[2];                                 /* in its inbox */
byte flying_rows[2], flying_headers[2], flying_dones[2]; /* from it */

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

active [2] proctype Rank()
{
    byte round = 1;
    do
    :: round > CALLS -> break
    :: round <= CALLS ->
        !PAUSES || _pid == 0 || round < CALLS || sent[0] == CALLS;
        atomic {
            if
            :: kinds[_pid] = kinds[_pid] | 1 << round
            :: skip
            fi;
            if
            :: REPEATS && done[_pid] < round - 1 -> tell_done(_pid)
            :: else
            fi
        };
        FLAW == NEVER_WAITS || !REPEATS || done[_pid] >= round - 1;
        d_step {
            write(OUTGOING(_pid, KIND(_pid, round)), round);
            release_unless(false);
            flying_rows[_pid] = flying_rows[_pid] | 1 << round;
            flying_headers[_pid] = flying_headers[_pid] | 1 << round;
            told[_pid] = round - 1;
            sent[_pid] = round
        };
        header[_pid] >= round;
        d_step {
            read(INBOX(_pid), round);
            if
            :: KIND(0, round) == KIND(1, round) -> read(INCOMING(_pid, KIND(_pid, round)), round)
            :: else
            fi
        };
        d_step {
            release_unless(false);
            finished[_pid] = round;
            if
            :: (round > 1 && REPEATS) || (done[_pid] == round && FLAW != ASKING_IS_IGNORED) ->
                tell_done(_pid)
            :: else
            fi;
            round++
        }
    od
}

inline land_rows(from, round)
{
    read(OUTGOING(from, KIND(from, round)), round);
    write(INCOMING(1 - from, KIND(from, round)), round);
    release_unless(false);
    flying_rows[from] = flying_rows[from] & ~(1 << round)
}

inline land_header(from, round)
{
    write(MAILBOX(1 - from, round), round);
    release_unless(false);
    flying_headers[from] = flying_headers[from] & ~(1 << round)
}

inline land_done(from, round)
{
    flying_dones[from] = flying_dones[from] & ~(1 << round);
    assert(round + 1 >= sent[1 - from] && round <= sent[1 - from]); /* so one bit can name it */
    done[1 - from] = (done[1 - from] < round -> round : done[1 - from]);
    if
    :: finished[1 - from] == round && FLAW != LATE_ASKING_IS_IGNORED -> tell_done(1 - from)
    :: else
    fi
}

inline deliver(to, round)
{
    read(MAILBOX(to, round), round);
    write(INBOX(to), round);
    release_unless(false);
    done[to] = (done[to] < round - 1 -> round - 1 : done[to]);
    header[to] = round
}

/* A `done` counts among the writes of the next header. */
#define IS_COMPLETE(from, round)                                                                   \
    (sent[from] >= round &&                                                                        \
     !HAS(flying_rows[from] | flying_headers[from] | flying_dones[from] << 1, round))
#define IS_DUE(to, round)                                                                          \
    (header[to] == round - 1 && (FLAW == HEADER_IS_NOT_HELD || finished[to] == round - 1))

#define WRITES(from, round)                                                                        \
    :: d_step { HAS(flying_rows[from], round) -> land_rows(from, round) }                          \
    :: d_step { HAS(flying_headers[from], round) -> land_header(from, round) }                     \
    :: d_step { HAS(flying_dones[from], round) -> land_done(from, round) }                         \
    :: d_step { IS_COMPLETE(from, round) && IS_DUE(1 - from, round) -> deliver(1 - from, round) }
#define LINK(from) WRITES(from, 1) WRITES(from, 2) WRITES(from, 3) WRITES(from, 4)

/* Each step is one of a proxy's, or a write landing, and any may come next. CALLS is at most 4. */
active proctype Network()
{
end:
    do
    LINK(0)
    LINK(1)
    od
}

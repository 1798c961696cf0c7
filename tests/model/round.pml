/* Lanes, rounds, chunks and releases, with the steps numbered as in docs/design.md.
 *
 * Ranks issue the same halves in the same order, and every such order is tried. Each call is a
 * dispatch, a combine or a combine in place. Each home's batch is empty, fills the ring, or wraps
 * it. Each rank sends a batch or a chunked call, and rank 0 may announce a fault instead. Spin checks the
 * assertions in memory.pml, and that all ranks reach the end.
 *
 * Set RANKS (2 or 3), LANES (1 or 2), CALLS, SLOTS (of a ring), CHUNKS (of a batch that wraps it),
 * and FLAW to break the protocol on purpose. ONLY_IN_PLACE leaves out the other calls. ROW_FLAGS adds
 * small batches, whose rows follow their header; small_batch.pml has those in more detail. */

#define NONE 0
#define NO_DONE_WAIT 1
#define NO_HEADER_WAIT 2
#define NO_DISPATCH_READY_WAIT 3
#define NO_DISPATCH_FREED_WAIT 4
#define NO_COMBINE_READY_WAIT 5
#define NO_COMBINE_FREED_WAIT 6
#define NO_BUFFER_WAIT 7
#define RELAXED_DONE 8
#define RELAXED_HEADER 9
#define RELAXED_READY 10
#define RELAXED_FREED 11
#define TAG_WITHOUT_ROUND 12
#define FAULT_SKIPS_DONE 13
#define BUFFER_NOTED_AT_SEND 14

mtype = { DISPATCH, COMBINE, IN_PLACE, BATCH, SMALL, CHUNKED, FAULT, REFILL, SEND, RECEIVE };

/* A header stands for all that comes with it, such as counts. A cell of the rows also stands for
 * its entries and side values. An outbox fills all cells of a slot. In a combine each rank fills
 * one, and not always the same. */
#define PAIR(lane, owner, writer) (((lane) * RANKS + (owner)) * RANKS + (writer))
#define PAIRS (LANES * RANKS * RANKS)
#define SLOT(lane, owner, writer, chunk) (PAIR(lane, owner, writer) * SLOTS + (chunk) % SLOTS)
#define HEADER(owner, writer) PAIR(lane, owner, writer)
#define CELL(home, cell, chunk) (PAIRS + SLOT(lane, home, cell, chunk))
#define RETURN_SLOT(home, writer, chunk) CELL(home, ((writer) + (chunk) / SLOTS) % RANKS, chunk)
#define BUFFER(owner) (PAIRS + PAIRS * SLOTS + (owner))
#define REGIONS BUFFER(RANKS)

#include "memory.pml"

/* Signals. One step stores a signal for all its readers: a reader that would have got it later is
 * the same as one that looks later. */
byte done[LANES * RANKS], header[LANES * RANKS], row_flag[LANES * RANKS];
byte ready[PAIRS * SLOTS], freed[PAIRS * SLOTS];
mtype announced[LANES * RANKS];

#define ROUND (finished[lane] + 1)
#define VERSION(chunk) (ROUND * CHUNKS + (chunk))
#define TAG(chunk) ((FLAW == TAG_WITHOUT_ROUND -> 1 : ROUND) * CHUNKS + (chunk) / SLOTS)
#define OF(rank) (lane * RANKS + (rank))
#define ALL(test) (test(0) && test(1) && test(RANKS - 1))

/* The program that all ranks run. The first to reach a half makes it up, and the last erases it. */
typedef Half {
    byte takers;
    bit on_lane;
    mtype call
};
Half program[2 * CALLS];

/* Each home's chunks in a lane's latest round, made up by the first rank to start it. */
byte batch[LANES * RANKS], batch_round[LANES];

#define KIND kind[lane]
#define SIZE(home) chunks[OF(home)]
#define FITS(home) (SIZE(home) <= SLOTS)
#define IS_CHUNKED(rank) (announced[OF(rank)] == CHUNKED)
#define SOUND(rank) (announced[OF(rank)] != FAULT)
#define REFILLS (KIND == IN_PLACE && (LANES == 1 || kind[(lane + 1) % LANES] != IN_PLACE))

#define IS_DONE(rank) (FLAW == NO_DONE_WAIT || done[OF(rank)] >= finished[lane])
#define HAS_FINISHED(rank) (done[OF(rank)] == ROUND)
#define HAS_HEADER(rank) (FLAW == NO_HEADER_WAIT || header[OF(rank)] == ROUND)
#define LEFT_BUFFER(rank) (FLAW == NO_BUFFER_WAIT || done[used_lane * RANKS + rank] >= used_round)
#define HAS_ROWS(rank) (announced[OF(rank)] != SMALL || row_flag[OF(rank)] == ROUND)
#define READY(writer, chunk) (ready[SLOT(lane, _pid, writer, chunk)] == TAG(chunk))
#define FREED(reader, chunk) \
    (chunk < SLOTS || freed[SLOT(lane, _pid, reader, chunk)] == TAG(chunk - SLOTS))

/* A dispatch has one chunk counter for itself and one for each source, a combine the same for each
 * home. */
#define OUTBOX_FREED(reader) (FLAW == NO_DISPATCH_FREED_WAIT || FREED(reader, own))
#define RETURNED(writer) (FLAW == NO_COMBINE_READY_WAIT || !IS_CHUNKED(writer) || READY(writer, own))
#define MAY_PUBLISH (KIND == DISPATCH && IS_CHUNKED(_pid) && own < SIZE(_pid) && ALL(OUTBOX_FREED))
#define MAY_GATHER(source) (KIND == DISPATCH && next[source] < SIZE(source) && HAS_ROWS(source) && \
    (FLAW == NO_DISPATCH_READY_WAIT || !IS_CHUNKED(source) || READY(source, next[source])))
#define MAY_RETURN(home) (KIND == COMBINE && IS_CHUNKED(_pid) && next[home] < SIZE(home) && \
    (FLAW == NO_COMBINE_FREED_WAIT || FREED(home, next[home])))
#define MAY_REDUCE (KIND == COMBINE && own < SIZE(_pid) && ALL(RETURNED) && ALL(HAS_ROWS))
#define CAUGHT_UP(rank) (next[rank] == SIZE(rank))
#define DISPATCHED (KIND == DISPATCH && ALL(CAUGHT_UP) && (!IS_CHUNKED(_pid) || own == SIZE(_pid)))
#define COMBINED (KIND == COMBINE && own == SIZE(_pid) && (!IS_CHUNKED(_pid) || ALL(CAUGHT_UP)))

hidden byte r, c;

inline fill_outbox(chunk)
{
    for (r : 0 .. RANKS - 1) { write(CELL(_pid, r, chunk), VERSION(chunk)) }
}

inline publish()
{
    d_step {
        MAY_PUBLISH;
        fill_outbox(own);
        release_unless(FLAW == RELAXED_READY);
        for (r : 0 .. RANKS - 1) { ready[SLOT(lane, r, _pid, own)] = TAG(own) };
        own++
    }
}

inline free_chunk(writer, chunk, home)
{
    if
    :: IS_CHUNKED(writer) && chunk + SLOTS < SIZE(home) ->
        release_unless(FLAW == RELAXED_FREED);
        freed[SLOT(lane, writer, _pid, chunk)] = TAG(chunk)
    :: else
    fi
}

inline gather(source)
{
    d_step {
        MAY_GATHER(source);
        for (r : 0 .. RANKS - 1) { read(CELL(source, r, next[source]), VERSION(next[source])) };
        free_chunk(source, next[source], source);
        next[source]++
    }
}

inline return_to(home)
{
    d_step {
        MAY_RETURN(home);
        write(RETURN_SLOT(home, _pid, next[home]), VERSION(next[home]));
        release_unless(FLAW == RELAXED_READY);
        ready[SLOT(lane, home, _pid, next[home])] = TAG(next[home]);
        next[home]++
    }
}

inline reduce()
{
    d_step {
        MAY_REDUCE;
        for (r : 0 .. RANKS - 1) { read(RETURN_SLOT(_pid, r, own), VERSION(own)) };
        for (r : 0 .. RANKS - 1) { free_chunk(r, own, _pid) };
        own++
    }
}

inline note_buffer_if(now)
{
    if
    :: now && KIND == IN_PLACE -> used_lane = lane; used_round = ROUND
    :: else
    fi
}

/* A caller refills its buffer whenever none of its unfinished calls is using it. */
inline refill_buffer()
{
    d_step {
        due == REFILL && ALL(LEFT_BUFFER);
        due = SEND;
        fills++;
        write(BUFFER(_pid), fills)
    }
}

inline learn_batch(home)
{
    if
    :: batch_round[lane] == ROUND
    :: batch_round[lane] != ROUND -> batch[OF(home)] = 0
    :: batch_round[lane] != ROUND && KIND != IN_PLACE -> batch[OF(home)] = SLOTS
    :: batch_round[lane] != ROUND && KIND != IN_PLACE -> batch[OF(home)] = CHUNKS
    fi;
    SIZE(home) = batch[OF(home)]
}

inline write_batch_if(now)
{
    if
    :: now && KIND == DISPATCH ->
        for (c : 0 .. SIZE(_pid) - 1) { fill_outbox(c) }
    :: now && KIND == COMBINE ->
        for (r : 0 .. RANKS - 1) {
            for (c : 0 .. SIZE(r) - 1) { write(RETURN_SLOT(r, _pid, c), VERSION(c)) }
        }
    :: else
    fi
}

inline write_ahead_of_header()
{
    write_batch_if(mode == BATCH);
    for (r : 0 .. RANKS - 1) { write(HEADER(r, _pid), ROUND) };
    announced[OF(_pid)] = mode;
    mode = 0
}

inline send_half()
{
    atomic {
        due == SEND && ALL(IS_DONE); /* 1 */
        learn_batch(0);
        learn_batch(1);
#if RANKS > 2
        learn_batch(2);
#endif
        batch_round[lane] = ROUND;
        if
        :: KIND == IN_PLACE || (KIND == DISPATCH -> FITS(_pid) : ALL(FITS)) -> mode = BATCH
#ifdef ROW_FLAGS
        :: KIND != IN_PLACE && (KIND == DISPATCH -> FITS(_pid) : ALL(FITS)) -> mode = SMALL
#endif
        :: KIND != IN_PLACE -> mode = CHUNKED
        :: _pid == 0 -> mode = FAULT
        fi;
        d_step {
            write_ahead_of_header();                /* 2 */
            release_unless(FLAW == RELAXED_HEADER); /* 3 */
            header[OF(_pid)] = ROUND;
            note_buffer_if(FLAW == BUFFER_NOTED_AT_SEND)
        }
    }
#ifdef ROW_FLAGS
    d_step {
        write_batch_if(announced[OF(_pid)] == SMALL);
        release_unless(announced[OF(_pid)] != SMALL);
        row_flag[OF(_pid)] = ROUND
    }
#endif
}

/* Only to keep the search small. Versions and tags name their round, so once all ranks have finished
 * it they are as good as zeros. */
inline forget_finished_round()
{
    if
    :: FLAW == NONE && ALL(HAS_FINISHED) ->
        for (c : lane * RANKS * RANKS * SLOTS .. (lane + 1) * RANKS * RANKS * SLOTS - 1) {
            region[PAIRS + c].version = 0;
            ready[c] = 0;
            freed[c] = 0
        };
        for (r : 0 .. RANKS - 1) { announced[OF(r)] = 0; batch[OF(r)] = 0 }
    :: else
    fi
}

inline finish()
{
    release_unless(FLAW == RELAXED_DONE);
    done[OF(_pid)] = (FLAW == FAULT_SKIPS_DONE && !ALL(SOUND) -> done[OF(_pid)] : ROUND);
    forget_finished_round();
    finished[lane]++;
    KIND = 0;
    for (r : 0 .. RANKS - 1) { next[r] = 0; SIZE(r) = 0 };
    own = 0
}

inline read_in_place()
{
    for (r : 0 .. RANKS - 1) { read(BUFFER(r), fills) };
    note_buffer_if(FLAW != BUFFER_NOTED_AT_SEND)
}

/* Chunks move in any order that the signals allow. That covers a thread that alternates between
 * sending and receiving, and a kernel whose blocks do both at once. */
inline receive_half()
{
    d_step { /* 4 */
        due == RECEIVE && ALL(HAS_HEADER);
        for (r : 0 .. RANKS - 1) { read(HEADER(_pid, r), ROUND) };
        KIND = (ALL(SOUND) -> KIND : FAULT)
    };
    do /* 5 */
    :: publish()
    :: reduce()
    :: gather(0)
    :: gather(1)
    :: return_to(0)
    :: return_to(1)
#if RANKS > 2
    :: gather(2)
    :: return_to(2)
#endif
    :: atomic { /* 6 */
           d_step {
               KIND == FAULT || KIND == IN_PLACE || DISPATCHED || COMBINED;
               if
               :: KIND == IN_PLACE -> read_in_place()
               :: else
               fi;
               finish()
           };
           break
       }
    od
}

#define THIS program[half]
#define UNFINISHED ((kind[0] != 0) + (LANES > 1 && kind[LANES - 1] != 0))

inline make_up_half()
{
    if
    :: kind[0] != 0 -> THIS.on_lane = 0
    :: LANES > 1 && kind[LANES - 1] != 0 -> THIS.on_lane = 1
    :: UNFINISHED < LANES && half + UNFINISHED < 2 * CALLS ->
        THIS.on_lane = (kind[0] != 0); /* the lowest free one */
        if
        :: THIS.call = IN_PLACE
#ifndef ONLY_IN_PLACE
        :: THIS.call = DISPATCH
        :: THIS.call = COMBINE
#endif
        fi
    fi
}

inline take_half()
{
    lane = THIS.on_lane;
    if
    :: KIND == 0 -> KIND = THIS.call; due = (REFILLS -> REFILL : SEND)
    :: else -> due = RECEIVE
    fi;
    THIS.takers++;
    if
    :: THIS.takers == RANKS -> THIS.on_lane = 0; THIS.call = 0
    :: else
    fi;
    half++
}

active [RANKS] proctype Rank()
{
    byte half;
    bit lane;
    mtype due;
    byte finished[LANES]; /* rounds */
    mtype kind[LANES];    /* of the unfinished call, if any */
    mtype mode;
    byte chunks[LANES * RANKS];
    byte own, next[RANKS];
    byte fills, used_lane, used_round; /* of the buffer */

    do
    :: atomic {
           half < 2 * CALLS;
           if
           :: THIS.takers == 0 -> make_up_half()
           :: else
           fi;
           d_step { take_half() }
       };
       if
       :: refill_buffer(); send_half()
       :: send_half()
       :: receive_half()
       fi
    :: half == 2 * CALLS -> break
    od
}

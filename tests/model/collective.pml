/* All-reduces in place, one after another, with each rank refilling its storage in between
 * (src/transfer/collectives.c). The other collectives are parts of this. */

#define NONE 0
#define NO_OPENING_WAIT 1
#define NO_SYNC_WAIT 2
#define NO_CLOSING_WAIT 3
#define RELAXED_SYNC 4

#define REGIONS (RANKS * RANKS)
#include "memory.pml"

#define SHARD(owner, shard) ((owner) * RANKS + (shard))
#define FILLED (2 * round)
#define SUMMED (2 * round + 1)

/* A rank writes these to all neighbours, so one word stands for all of its copies. */
#define HEADER 0
#define MET RANKS
#define DONE (2 * RANKS)
byte signals[3 * RANKS];

inline await_all(which, skips)
{
    for (peer : 0 .. RANKS - 1) {
        skips || signals[which + peer] >= round
    }
}

active [RANKS] proctype Rank()
{
    byte round, peer;
    for (round : 1 .. CALLS) {
        for (peer : 0 .. RANKS - 1) {
            atomic { write(SHARD(_pid, peer), FILLED) }
        };
        atomic { release_unless(false); signals[HEADER + _pid] = round };
        await_all(HEADER, FLAW == NO_OPENING_WAIT);

        for (peer : 0 .. RANKS - 1) {
            atomic { read(SHARD(peer, _pid), FILLED) }
        };
        atomic { write(SHARD(_pid, _pid), SUMMED) };
        atomic { release_unless(FLAW == RELAXED_SYNC); signals[MET + _pid] = round };
        await_all(MET, FLAW == NO_SYNC_WAIT);

        for (peer : 0 .. RANKS - 1) {
            if
            :: peer != _pid ->
                atomic { read(SHARD(peer, peer), SUMMED); write(SHARD(_pid, peer), SUMMED) }
            :: else
            fi
        };
        atomic { release_unless(false); signals[DONE + _pid] = round };
        await_all(DONE, FLAW == NO_CLOSING_WAIT)
    }
}

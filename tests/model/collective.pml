/* All-reduces in place, one after another, with each rank refilling its storage in between
 * (src/core/collectives.c). The other collectives are parts of this. */

#define NONE 0
#define NO_OPENING_WAIT 1
#define NO_MEETING_WAIT 2
#define NO_CLOSING_WAIT 3
#define RELAXED_MEETING 4

#define REGIONS (RANKS * RANKS)
#include "memory.pml"

#define SHARD(owner, shard) ((owner) * RANKS + (shard))
#define FILLED (2 * round)
#define SUMMED (2 * round + 1)

/* A rank writes these to all neighbours, so one word stands for all of its copies. */
byte header[RANKS], met[RANKS], done[RANKS];

inline await_all(words, skips)
{
    for (peer : 0 .. RANKS - 1) {
        skips || words[peer] >= round
    }
}

active [RANKS] proctype Rank()
{
    byte round, peer;
    for (round : 1 .. CALLS) {
        for (peer : 0 .. RANKS - 1) {
            d_step { write(SHARD(_pid, peer), FILLED) }
        };
        d_step { release_unless(false); header[_pid] = round };
        await_all(header, FLAW == NO_OPENING_WAIT);

        for (peer : 0 .. RANKS - 1) {
            d_step { read(SHARD(peer, _pid), FILLED) }
        };
        d_step { write(SHARD(_pid, _pid), SUMMED) };
        d_step { release_unless(FLAW == RELAXED_MEETING); met[_pid] = round };
        await_all(met, FLAW == NO_MEETING_WAIT);

        for (peer : 0 .. RANKS - 1) {
            if
            :: peer != _pid ->
                d_step { read(SHARD(peer, peer), SUMMED); write(SHARD(_pid, peer), SUMMED) }
            :: else
            fi
        };
        d_step { release_unless(false); done[_pid] = round };
        await_all(done, FLAW == NO_CLOSING_WAIT)
    }
}

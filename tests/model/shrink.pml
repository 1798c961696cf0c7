/* A grid that waits for a late rank shrinks as a whole or not at all
 * (src/backend/cuda/device/shrink.cuh), and leaves its counter clean for the next kernel.
 *
 * The signal comes at any time. A block that has missed it may vote at any time, even if it has come
 * since, and may take its vote back at any time. */

#define NONE 0
#define VOTE_IS_KEPT 1
#define PLAIN_WITHDRAWAL 2
#define NO_WAIT_FOR_LEAVERS 3

#define BLOCKS 3

bool signal;
byte count;
byte passed, left; /* blocks that have gone on with the whole grid, and that have sent all and gone */
byte ended;

active [BLOCKS] proctype Block()
{
    byte votes;
    bool shrunk;
    do
    :: signal -> break
    :: !signal ->
        d_step { count++; votes = count };
        do
        :: votes >= BLOCKS -> shrunk = true; break
        :: votes < BLOCKS -> votes = count
        :: votes < BLOCKS ->
            atomic {
                if
                :: FLAW == VOTE_IS_KEPT -> votes = 0; break
                :: FLAW == PLAIN_WITHDRAWAL || (FLAW != VOTE_IS_KEPT && count == votes) -> count--; break
                :: else
                fi
            }
        od;
        if
        :: shrunk -> break
        :: !shrunk && FLAW == VOTE_IS_KEPT -> signal; break
        :: else
        fi
    od;

    if
    :: !shrunk -> passed++
    :: shrunk && _pid != 0 -> left++; count++
    :: shrunk && _pid == 0 ->
        signal;
        FLAW == NO_WAIT_FOR_LEAVERS || count == 2 * BLOCKS - 1;
        count = 0;
        assert(left == BLOCKS - 1)
    fi;
    assert(passed == 0 || left == 0);
    d_step { ended++; assert(ended < BLOCKS || count == 0) }
}

active proctype LateRank()
{
    signal = true
}

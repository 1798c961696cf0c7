/* The chunks of a combine on the relayed route, with their credits (src/net/proxy/credits.c).
 *
 * Two homes get results from one relay, which has one neighbour. Each rank's warps take the homes'
 * chunks in one order and wait for each in turn, as on a GPU. Any chunk may be empty, and then has a
 * message only if it ends half a ring or the call. Writes land in any order, and the NIC reads their
 * source as late as it can. A dispatch is the same with the relay's and the home's parts exchanged.
 *
 * Set HOMES (1 or 2), SLOTS, CHUNKS (at most 7) and FLAW. */

#define NONE 0
#define NO_CREDIT_WAIT 1
#define NO_NEIGHBOUR_WAIT 2
#define COMMIT_IS_ENOUGH 3
#define CREDIT_WHEN_DELIVERED 4
#define CREDIT_FOR_FIRST_CHUNK 5
#define EMPTIES_WAIT_FOR_ROWS 6
#define CREDIT_BEYOND_THE_RING 7

#define HALF (FLAW == CREDIT_BEYOND_THE_RING -> SLOTS + 1 : SLOTS / 2)
#define AT(home, chunk) ((home) * SLOTS + (chunk) % SLOTS)
#define RELAY_SLOT(home, chunk) AT(home, chunk)
#define PACKED(home, chunk) (HOMES * SLOTS + AT(home, chunk))
#define LANDED(home, chunk) (2 * HOMES * SLOTS + AT(home, chunk))
#define REGIONS (3 * HOMES * SLOTS)
#include "memory.pml"

#define HAS(set, chunk) ((set) >> (chunk) & 1)

/* By home. Sets have a bit for each chunk, and the others count chunks. */
byte has_rows[HOMES];
byte returned[HOMES], freed[HOMES], ready[HOMES], reduced[HOMES]; /* signals */
byte credited[HOMES];                                             /* the home's proxy */
byte announced[HOMES]; /* the relay's: the set that has messages */
byte flying_rows[HOMES], flying_commits[HOMES], commits[HOMES], flying_credits[HOMES];

active proctype Neighbour()
{
    byte item;
    do
    :: item == HOMES * CHUNKS -> break
    :: else ->
#define HOME (item % HOMES)
#define CHUNK (item / HOMES)
        FLAW == NO_CREDIT_WAIT || CHUNK < freed[HOME] + SLOTS;
        atomic {
            if
            :: write(RELAY_SLOT(HOME, CHUNK), CHUNK + 1); has_rows[HOME] = has_rows[HOME] | 1 << CHUNK
            :: skip
            fi;
            release_unless(false);
            returned[HOME]++;
            item++
        }
    od
}

#define ENDS_HALF ((CHUNK + 1) % (SLOTS / 2) == 0 && FLAW != EMPTIES_WAIT_FOR_ROWS)

/* Its device and its proxy's sending. */
active proctype Relay()
{
    byte item;
    do
    :: item == HOMES * CHUNKS -> break
    :: else ->
        FLAW == NO_NEIGHBOUR_WAIT || CHUNK < returned[HOME];
        d_step {
            if
            :: HAS(has_rows[HOME], CHUNK) || CHUNK >= returned[HOME] ->
                read(RELAY_SLOT(HOME, CHUNK), CHUNK + 1);
                write(PACKED(HOME, CHUNK), CHUNK + 1);
                release_unless(false);
                flying_rows[HOME] = flying_rows[HOME] | 1 << CHUNK
            :: else
            fi;
            if
            :: HAS(has_rows[HOME], CHUNK) || ENDS_HALF || CHUNK == CHUNKS - 1 ->
                flying_commits[HOME] = flying_commits[HOME] | 1 << CHUNK;
                announced[HOME] = announced[HOME] | 1 << CHUNK
            :: else
            fi;
            item++
        }
    od
}

active [HOMES] proctype Home()
{
    byte home = _pid - 2;
    do
    :: reduced[home] == CHUNKS -> break
    :: d_step {
        reduced[home] < ready[home];
        if
        :: HAS(has_rows[home], reduced[home]) -> read(LANDED(home, reduced[home]), reduced[home] + 1)
        :: else
        fi;
        release_unless(false);
        reduced[home]++
    }
    od
}

inline land_rows(home, chunk)
{
    read(PACKED(home, chunk), chunk + 1);
    write(LANDED(home, chunk), chunk + 1);
    release_unless(false);
    flying_rows[home] = flying_rows[home] & ~(1 << chunk)
}

inline land_commit(home, chunk)
{
    flying_commits[home] = flying_commits[home] & ~(1 << chunk);
    commits[home] = commits[home] | 1 << chunk
}

/* A message stands for the empty chunks since the one before it. */
#define IS_NEXT(home, chunk)                                                                       \
    (chunk >= ready[home] && (announced[home] & (1 << chunk) - 1) >> ready[home] == 0)
#define IS_COMPLETE(home, chunk)                                                                   \
    (HAS(commits[home], chunk) && (FLAW == COMMIT_IS_ENOUGH || !HAS(flying_rows[home], chunk)))
#define READ(home) (FLAW == CREDIT_WHEN_DELIVERED -> ready[home] : reduced[home])
#define IS_DUE(home)                                                                               \
    (READ(home) >= credited[home] + (FLAW == CREDIT_FOR_FIRST_CHUNK -> 1 : HALF) &&                \
     credited[home] + SLOTS < CHUNKS)

#define WRITES(home, chunk)                                                                        \
    :: d_step { HAS(flying_rows[home], chunk) -> land_rows(home, chunk) }                          \
    :: d_step { HAS(flying_commits[home], chunk) -> land_commit(home, chunk) }                     \
    :: d_step { IS_NEXT(home, chunk) && IS_COMPLETE(home, chunk) -> ready[home] = chunk + 1 }
#define LINK(home)                                                                                 \
    WRITES(home, 0) WRITES(home, 1) WRITES(home, 2) WRITES(home, 3) WRITES(home, 4)                \
    WRITES(home, 5) WRITES(home, 6)                                                                \
    :: d_step { IS_DUE(home) -> credited[home] = credited[home] + HALF; flying_credits[home]++ }   \
    :: d_step { flying_credits[home] -> flying_credits[home]--; freed[home] = freed[home] + HALF }

/* Each step is one of a proxy's, or a write landing, and any may come next. */
active proctype Network()
{
end:
    do
    LINK(0)
#if HOMES > 1
    LINK(1)
#endif
    od
}

/* A pipe (src/protocol/pipe.h) delivers every chunk whole, and never sticks.
 *
 * Two warps write alternate chunks, and two read them. With FAR, each end has its own ring and
 * signals, and the proxies of src/net/proxy/pipes.c join them: a burst is two writes, which land in
 * any order, as do the counts that come back. */

#define NONE 0
#define NO_ROOM_WAIT 1
#define NO_LABEL_WAIT 2
#define RELAXED_LABEL 3
#define RELAXED_SLOT 4
#define HEAD_IS_ENOUGH 5
#define NO_ACK_WAIT 6
#define FREED_WHEN_SHIPPED 7

#define BURSTS 2
#define REGIONS (2 * SLOTS)
#include "memory.pml"

/* Where the reader's ring and signals start. */
#define THERE (FAR * SLOTS)

byte labels[2 * SLOTS], freed[2 * SLOTS]; /* a chunk's number, plus one */

active [2] proctype Writer()
{
    byte chunk = _pid;
    do
    :: chunk >= CHUNKS -> break
    :: chunk < CHUNKS ->
        FLAW == NO_ROOM_WAIT || chunk < SLOTS || freed[chunk % SLOTS] == chunk + 1 - SLOTS;
        d_step { write(chunk % SLOTS, chunk + 1) };
        d_step { release_unless(FLAW == RELAXED_LABEL); labels[chunk % SLOTS] = chunk + 1 };
        chunk = chunk + 2
    od
}

active [2] proctype Reader()
{
    byte chunk = _pid - 2;
    do
    :: chunk >= CHUNKS -> break
    :: chunk < CHUNKS ->
        FLAW == NO_LABEL_WAIT || labels[THERE + chunk % SLOTS] == chunk + 1;
        d_step { read(THERE + chunk % SLOTS, chunk + 1) };
        d_step { release_unless(FLAW == RELAXED_SLOT); freed[THERE + chunk % SLOTS] = chunk + 1 };
        chunk = chunk + 2
    od
}

#if FAR
byte shipped, credited, acks; /* the writer's proxy */
byte delivered, reported;         /* the reader's */
byte landed[BURSTS];                /* writes of each burst */
bool has_head[BURSTS];
/* On the wire. */
bool payload[CHUNKS], head[CHUNKS];
byte flying_receipts, flying_credits;

inline ship()
{
    payload[shipped] = true;
    head[shipped] = true;
    if
    :: FLAW == FREED_WHEN_SHIPPED -> freed[shipped % SLOTS] = shipped + 1
    :: else
    fi;
    shipped++
}

/* The NIC reads a write's source as late as it can. */
inline land_payload(chunk)
{
    read(chunk % SLOTS, chunk + 1);
    write(THERE + chunk % SLOTS, chunk + 1);
    release_unless(false);
    payload[chunk] = false;
    landed[chunk % BURSTS]++
}

inline land_head(chunk)
{
    head[chunk] = false;
    has_head[chunk % BURSTS] = true;
    landed[chunk % BURSTS]++
}

inline deliver()
{
    labels[THERE + delivered % SLOTS] = delivered + 1;
    landed[delivered % BURSTS] = 0;
    has_head[delivered % BURSTS] = false;
    delivered++;
    flying_receipts++
}

inline take_credit()
{
    if
    :: FLAW != FREED_WHEN_SHIPPED -> freed[credited % SLOTS] = credited + 1
    :: else
    fi;
    credited++;
    flying_credits--
}

#define MAY_SHIP (FLAW == NO_ACK_WAIT || shipped - acks < BURSTS)
#define IS_COMPLETE(burst) (has_head[burst] && (FLAW == HEAD_IS_ENOUGH || landed[burst] == 2))
#define LANDINGS(chunk)                                                                            \
    :: d_step { payload[chunk] -> land_payload(chunk) }                                                \
    :: d_step { head[chunk] -> land_head(chunk) }

/* Each step is one of a proxy's, or a write landing, and any may come next. CHUNKS is 6. */
active proctype Network()
{
end:
    do
    :: d_step { labels[shipped % SLOTS] == shipped + 1 && MAY_SHIP -> ship() }
    LANDINGS(0) LANDINGS(1) LANDINGS(2) LANDINGS(3) LANDINGS(4) LANDINGS(5)
    :: d_step { IS_COMPLETE(delivered % BURSTS) -> deliver() }
    :: d_step { freed[THERE + reported % SLOTS] == reported + 1 -> reported++; flying_credits++ }
    :: d_step { flying_receipts > 0 -> flying_receipts--; acks++ }
    :: d_step { flying_credits > 0 -> take_credit() }
    od
}
#endif

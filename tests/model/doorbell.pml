/* The CPU back end's doorbell (src/backend/cpu/common/wait.c) loses no wake-up.
 *
 * One rank waits for a signal from each of two others. Its sleep has no time limit here, so a lost
 * wake-up is a deadlock. A store stays in its rank's store buffer until a fence, or until it drains
 * by itself. */

#define NONE 0
#define NO_SLEEPER_FENCE 1
#define NO_RINGER_FENCE 2
#define NO_SECOND_LOOK 3

#define AWAKE 0
#define ANYONE 3

byte doorbell, buffered_doorbell;
bool signal[2], buffered_signal[2];
bool asleep;

active [2] proctype Ringer()
{
    byte awaited;
    buffered_signal[_pid] = true;
    FLAW == NO_RINGER_FENCE || !buffered_signal[_pid];
    awaited = doorbell;
    if
    :: awaited == _pid + 1 || awaited == ANYONE ->
        d_step { awaited = doorbell; doorbell = AWAKE };
        if
        :: awaited != AWAKE -> asleep = false
        :: else
        fi
    :: else
    fi
}

inline arm()
{
    armed = awaited;
    buffered_doorbell = awaited;
    FLAW == NO_SLEEPER_FENCE || !buffered_doorbell
}

active proctype Sleeper()
{
    byte armed, awaited;
    do
    :: awaited = (signal[0] -> AWAKE : 1);
       awaited = (signal[1] -> awaited : 2);
       if
       :: awaited == AWAKE -> break
       :: awaited != AWAKE -> awaited = ANYONE
       :: awaited != AWAKE
       fi;
       if
       :: FLAW == NO_SECOND_LOOK -> arm()
       :: else
       fi;
       if
       :: armed == awaited ->
           d_step { !buffered_doorbell -> asleep = doorbell == awaited };
           !asleep
       :: else
       fi;
       arm()
    od
}

active proctype StoreBuffers()
{
end:
    do
    :: d_step { buffered_doorbell -> doorbell = buffered_doorbell; buffered_doorbell = 0 }
    :: d_step { buffered_signal[0] -> signal[0] = true; buffered_signal[0] = false }
    :: d_step { buffered_signal[1] -> signal[1] = true; buffered_signal[1] = false }
    od
}

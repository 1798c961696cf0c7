/* One real watch, whose network, neighbours and clock are the test's.
 *
 * Its thread runs only within stage_pass, and time moves only there, so a run repeats exactly.
 * Where the library would sleep in the caller's thread, the test's `meanwhile` runs instead. */
#ifndef FUZZ_WATCH_STAGE_H
#define FUZZ_WATCH_STAGE_H

#include <semaphore.h>

#include "monitor/state.h"

#include "../require.h"

enum { MOST_RANKS = 9, TIMEOUT_MS = 1000 };

#define JOB 0x0123456789ABCDEF

typedef struct stage {
    ty_transport transport;
    int32_t rank, ranks;
    ty_islands hosts;
    ty_board *boards[MOST_RANKS];
    ty_report *report;
    ty_watch *watch;

    void (*meanwhile)(void); /* has to call stage_pass */
    uint64_t now_ms;
    uint64_t deadline_ms; /* for the library's sleeps */
    int32_t refusals;     /* the network puts off this many more writes */

    ty_event events[4 * MOST_RANKS];
    int32_t waiting;
    sem_t woken, rested;
    bool runs, leaves;
} stage;

extern stage the;

/* `hosts` has a digit for each rank, or '-' for one that is excluded. */
void stage_open(const char *hosts, int32_t rank);
void stage_close(void);

/* The watch then takes a turn. */
void stage_pass(uint64_t milliseconds);

/* Where the watch reads the gazette of a neighbour or a correspondent. NULL for any other rank. */
ty_gazette *stage_gazette_of(int32_t rank);

uint64_t stage_stamp_of(int32_t rank, bool with_notes);
void stage_land(uint64_t stamp);

/* The device's wait for `culprit` runs out. Returns what the caller is told. */
ty_status stage_fail(int32_t culprit);

/* `all` takes a note from each rank. */
ty_meeting stage_meeting(const void *mine, void *all, bool is_first);
ty_status stage_meet(ty_meeting *meeting);

/* Since the last meeting began. */
static inline bool stage_roll_shrank(void)
{
    return !ty_same_roll(&the.watch->roll, &the.watch->sitting);
}

/* As the last step of a recovery. */
void stage_renew(void);

/* ---- gazettes.c ---- */

/* So that a run can tell that it got somewhere. */
typedef struct fuzz_totals {
    uint64_t pulses, explained, meetings, outcasts;
    uint64_t findings[TY_FINDINGS];
} fuzz_totals;

extern fuzz_totals fuzz_so_far;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif

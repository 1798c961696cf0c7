/* A running launch, shared by the scheduler in grid.c and the copy engine in bulk.c. */
#ifndef EMU_GRID_H
#define EMU_GRID_H

#include <stdatomic.h>

#include "machine.h"

#define EMU_BARRIERS 64

/* A bulk copy that has not been carried out yet. */
typedef struct emu_copy {
    struct emu_copy *next;
    void *to;
    const void *from; /* or `held`, once the source has been read */
    uint32_t bytes;
    uint8_t held[];
} emu_copy;

typedef struct emu_barrier {
    const uint64_t *word;
    uint32_t parity; /* of the current phase */
    bool announced;
    uint32_t expected, loading;
    emu_copy *loads;
} emu_barrier;

typedef struct emu_thread {
    emu_place place; /* first, so that emu_here leads to the rest */
    void *stack_pointer;
    struct emu_warp *warp;
    struct emu_block *block;
    uint32_t bit;
    bool early; /* it has not called await_previous_kernel yet */
    const char *waits_in;
    const emu_barrier *barrier; /* if it waits for one */
    emu_copy *loads, *unread, *unwritten;
} emu_thread;

typedef struct emu_warp {
    emu_thread *lanes;
    uint32_t ready, pausing, meeting, loading, exited; /* sets of lanes */
    const char *call;
    unsigned meetings;
    uint64_t values[2][32]; /* a lane can be one meeting ahead of another, never two */
} emu_warp;

/* A barrier among some of a block's warps. */
typedef struct emu_meeting {
    int expected, come;
    uint32_t waiting; /* a set of warps */
} emu_meeting;

#define EMU_MEETINGS 16

typedef struct emu_block {
    struct emu_block *next;
    struct emu_sm *sm;
    uint32_t living, meeting;
    const char *call;
    unsigned meetings;
    bool votes[2];
    emu_meeting numbered[EMU_MEETINGS];
    emu_warp warps[EMU_MAX_WARPS];
    uint32_t num_barriers;
    emu_barrier barriers[EMU_BARRIERS];
    emu_thread threads[];
} emu_block;

typedef struct emu_grid {
    const emu_launch *launch;
    emu_block *resident;
    uint32_t started;
    void *stack_pointer; /* the scheduler's */
    uint64_t random;
    int turn;   /* switches left before another warp runs */
    int naps;   /* since the last sign of progress */
    bool cede;  /* let other ranks run before going on */
    bool early; /* device memory is out of reach */
    emu_copy *unwritten;
} emu_grid;

extern _Thread_local emu_grid *emu_running;

static inline emu_thread *emu_self(void)
{
    return (emu_thread *)emu_here;
}

static inline uint32_t emu_random(void)
{
    emu_running->random = emu_running->random * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(emu_running->random >> 32);
}

/* Runs others until this thread is in its warp's `ready` again. */
void emu_suspend(const char *waits_in);

__attribute__((noreturn)) void emu_fail_deadlocked(const emu_block *block);

/* Carries out and frees a list of copies. */
void emu_complete(emu_copy **copies);
/* As the current thread exits. */
void emu_retire_copies(void);

#endif

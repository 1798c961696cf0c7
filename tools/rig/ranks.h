/* A set of ranks: threads or forked processes on this host, or a launcher's processes.
 *
 * The first failure ends all of them, so nothing in the rig returns an error to a rank. */
#ifndef RIG_RANKS_H
#define RIG_RANKS_H

#include <stdbool.h>

#include "tokenyard.h"

#define RIG_MESSAGE_BYTES 1024

typedef struct rig_rank {
    int32_t rank, ranks;
    void *argument; /* rig_run's */
    /* Optional, set by the rank: runs in it if it is ended early. It should abort the rank's groups
     * and wait for their kernels, since a process under MPS must not exit while one runs. */
    void (*on_failure)(struct rig_rank *self);
    void *user; /* for on_failure */
    struct rig_world *world;
} rig_rank;

/* Runs `body` on every rank and waits for all. If one fails or dies, returns false with the first
 * message. Processes die with their parent, which must not have touched CUDA. */
bool rig_run(int32_t ranks, bool processes, void (*body)(rig_rank *self), void *argument,
             char message[RIG_MESSAGE_BYTES]);

/* This process's place among ranks that something else has started, on any hosts. */
typedef struct rig_launch {
    int32_t rank, ranks;
    void (*all_gather)(const void *mine, void *all, size_t bytes);
} rig_launch;

/* As rig_run, for this process's rank alone. If that fails, the caller must end the others. */
bool rig_join(const rig_launch *launch, void (*body)(rig_rank *self), void *argument,
              char message[RIG_MESSAGE_BYTES]);

/* Fails the run and ends the calling rank. Outside a rank, prints the message and exits with 1. */
__attribute__((format(printf, 1, 2))) _Noreturn void rig_fail(const char *format, ...);

/* Fails with the library's message unless `status` is TY_OK. */
void rig_require(ty_status status, const char *doing);

/* Waits for every rank. Ends this one if the run has failed, or another has returned. */
void rig_barrier(rig_rank *self);

/* The two callbacks of ty_group_options, with `self` as their context. Both return nonzero once the
 * run has failed. */
int rig_all_gather(void *self, const void *mine, void *all, size_t bytes);
int rig_interrupted(void *self);

/* Zeroed memory that ranks started afterwards share with the caller, even as processes. */
void *rig_share(size_t bytes);
void rig_unshare(void *memory, size_t bytes);

/* calloc that fails the rank rather than return NULL. */
void *rig_calloc(size_t count, size_t size);

double rig_seconds(void); /* a monotonic clock that all ranks share */
void rig_sleep(double seconds);

#endif

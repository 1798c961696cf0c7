/* Reading faults from the device's ty_report, aborting, and waiting for the device. */
#ifndef TY_GROUP_HEALTH_H
#define TY_GROUP_HEALTH_H

#include "group/group.h"

/* Fails unless the group exists and has not been destroyed. */
ty_status ty_health_check_open(const ty_group *group);
/* The same, but also fails if the group has failed. */
ty_status ty_health_check(ty_group *group);
/* Or if it is asleep. */
ty_status ty_health_check_awake(ty_group *group);

/* Fails with a round's fault, and fails the group if that leaves the ranks out of step. */
ty_status ty_health_fail_round(ty_group *group, const ty_fault *fault);
/* Fails if `stream` is being captured, in which case the host cannot do `what`. */
ty_status ty_health_check_eager(ty_group *group, void *stream, const char *what);
/* The outcome of the step just run, as far as it is known without waiting. */
ty_status ty_health_after_step(ty_group *group);

/* Fails the group with the thread's last error, unless it had failed already. */
ty_status ty_health_fail(ty_group *group, ty_status status);
bool ty_health_is_aborted(const ty_group *group);
/* From any thread: aborts the group, with an error that says to recover it. */
void ty_health_abort_for_storage(ty_group *group);

/* Callbacks for waits, with the group as `context`. The first aborts the group if the caller's
 * `interrupted` says so. The second is also true in a meeting or recovery that has lost a rank. */
int ty_health_interrupted(void *context);
int ty_health_should_restart(void *context);

/* From now on, kernels and graphs fail at once, and touch no window. */
ty_status ty_health_disable_device(ty_group *group);
/* Leaves a notice of failure in every other window that this rank has mapped. */
ty_status ty_health_notify_neighbours(ty_group *group, uint64_t notice);

/* Waits until `*word` is `ticket`, or with NULL, until the stream is idle. */
ty_status ty_health_wait(ty_group *group, void *stream, const uint64_t *word, uint64_t ticket);

#endif

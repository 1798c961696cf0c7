/* The life of a rank's process: calls, and a recovery after each one that fails. */
#ifndef CAMPAIGN_RANK_H
#define CAMPAIGN_RANK_H

#include "job.h"

/* A `newcomer` waits for the job's admission, and replaces the rank. */
_Noreturn void rank_main(const job *j, trial_state *shared, int rank, bool newcomer);

#endif

/* How many runs to time, what to make of them, and what to show meanwhile. */
#ifndef TY_CLI_TIMING_H
#define TY_CLI_TIMING_H

#include "cli/cli.h"

typedef struct cli_times {
    int32_t runs;
    double median, fastest, slowest; /* seconds */
} cli_times;

/* The number asked for, or if that is 0, a number that suits runs of this length. */
int32_t cli_runs_for(int32_t asked, double seconds);

/* Sorts `seconds`. */
cli_times cli_times_of(double *seconds, int32_t runs);

/* A line on standard error, which appears only once the work has proved to be long. */
typedef struct cli_progress {
    double started, due;
    bool shown;
} cli_progress;

cli_progress cli_progress_start(void);
__attribute__((format(printf, 2, 3))) void cli_progress_show(cli_progress *progress,
                                                             const char *format, ...);
void cli_progress_end(const cli_progress *progress);

#endif

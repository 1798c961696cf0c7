#include "cli/timing.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rig/ranks.h"

#define BUDGET_SECONDS 0.5
#define FEWEST_RUNS 5
#define MOST_RUNS 51

#define QUIET_SECONDS 1.0
#define TERMINAL_SECONDS 0.1 /* between updates of a line that is rewritten */
#define LOG_SECONDS 3.0      /* between lines that stay */
#define CLEAR_LINE "\r\033[K"

int32_t cli_runs_for(int32_t asked, double seconds)
{
    return asked ? asked
                 : (int32_t)fmax(FEWEST_RUNS,
                                 BUDGET_SECONDS / fmax(seconds, BUDGET_SECONDS / MOST_RUNS) + 0.5);
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

cli_times cli_times_of(double *seconds, int32_t runs)
{
    qsort(seconds, (size_t)runs, sizeof *seconds, ascending);
    return (cli_times){runs, (seconds[(runs - 1) / 2] + seconds[runs / 2]) / 2, seconds[0],
                       seconds[runs - 1]};
}

cli_progress cli_progress_start(void)
{
    double now = rig_seconds();
    return (cli_progress){.started = now, .due = now + QUIET_SECONDS};
}

void cli_progress_show(cli_progress *progress, const char *format, ...)
{
    double now = rig_seconds();
    if (now < progress->due)
        return;
    char doing[96];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(doing, sizeof doing, format, arguments);
    va_end(arguments);

    bool terminal = isatty(STDERR_FILENO);
    fprintf(stderr, terminal ? CLEAR_LINE "[%.0f s] %s" : "[%.0f s] %s\n", now - progress->started,
            doing);
    progress->due = now + (terminal ? TERMINAL_SECONDS : LOG_SECONDS);
    progress->shown = terminal;
}

void cli_progress_end(const cli_progress *progress)
{
    if (progress->shown)
        fputs(CLEAR_LINE, stderr);
}

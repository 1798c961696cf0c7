/* Recorded router decisions: a text file with one token per line. docs/command.md has the format.
 */
#ifndef TY_CLI_TRACE_H
#define TY_CLI_TRACE_H

#include "cli/cli.h"

typedef struct cli_trace {
    int32_t tokens, top_k;
    int32_t experts;      /* one more than the highest id */
    int32_t highest_line; /* where that id first occurs */
    int32_t *ids;         /* [tokens][top_k] */
    float *weights;       /* the same shape, or NULL if the file has none */
} cli_trace;

/* Says what is wrong with the file, and where, if it cannot be read. */
bool cli_trace_read(const char *path, cli_trace *trace);
void cli_trace_free(cli_trace *trace);

#endif

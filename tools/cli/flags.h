/* Reading a subcommand's flags from a table of them. */
#ifndef TY_CLI_FLAGS_H
#define TY_CLI_FLAGS_H

#include "cli/cli.h"

#define CLI_MAX_FLAGS 31 /* so that getopt's index is never a printable character */

/* A flag sets a switch, or a text, or a number. The number may be spelled as one of `words`. */
typedef struct cli_flag {
    const char *name;
    bool *on;
    const char **text;
    int32_t *number;
    int32_t least, most;
    const char *const *words;
} cli_flag;

/* Says what is wrong with a flag. `stray` gets the first argument that is none, or NULL;
 * without `stray`, such an argument is wrong too. */
bool cli_flags_parse(int argc, char **argv, const cli_flag *flags, size_t count,
                     const char **stray);

#endif

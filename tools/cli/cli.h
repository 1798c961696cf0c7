/* What every part of the command shares: its subcommands, exit statuses and error messages. */
#ifndef TY_CLI_CLI_H
#define TY_CLI_CLI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CLI_OK = 0,
    CLI_FAILED = 1, /* the run failed, or something came out wrong */
    CLI_USAGE = 2,  /* bad flags or a bad routing file; nothing was run */
};

#define CLI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* argv[0] is the subcommand's name. They return the exit status. */
int cli_bench(int argc, char **argv);
int cli_transfers(int argc, char **argv);
int cli_doctor(int argc, char **argv);
int cli_status(int argc, char **argv);

/* `status`, once standard output has been written out; otherwise CLI_FAILED and a message. */
int cli_flushed(int status);

/* Writes one line to standard error, and returns false so that callers can pass it on. */
__attribute__((format(printf, 1, 2))) bool cli_error(const char *format, ...);

/* Zeroed memory. Large sizes are checked beforehand, so running out just ends the process. */
__attribute__((returns_nonnull)) void *cli_allocate(size_t count, size_t size);

/* A size for people, such as "29.4 MB". */
typedef struct cli_size {
    char text[24];
} cli_size;

cli_size cli_size_of(double bytes);

#endif

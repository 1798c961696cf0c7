#include "cli/cli.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool cli_error(const char *format, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    /* Messages quote files and flags, so control characters are kept from the terminal. */
    for (char *at = message; *at; at++)
        if (iscntrl((unsigned char)*at))
            *at = '?';
    fprintf(stderr, "tokenyard: %s\n", message);
    return false;
}

int cli_flushed(int status)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    cli_error("cannot write to standard output");
    return CLI_FAILED;
}

void *cli_allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory) {
        cli_error("cannot allocate %s", cli_size_of((double)count * (double)size).text);
        _Exit(CLI_FAILED);
    }
    return memory;
}

cli_size cli_size_of(double bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    size_t unit = 0;
    while (bytes >= 999.5 && unit + 1 < CLI_COUNT(units)) {
        bytes /= 1000;
        unit++;
    }
    cli_size size;
    snprintf(size.text, sizeof size.text, "%.3g %s", bytes, units[unit]);
    return size;
}

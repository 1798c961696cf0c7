#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "rig/device.h"

static int print_help(int argc, char **argv)
{
    (void)argc, (void)argv;
    puts("Tokenyard takes tokens to their experts and brings the results back.\n"
         "\n"
         "usage: tokenyard bench [flags]   time dispatch and combine, and check their outputs\n"
         "       tokenyard bench --layer   the same for a whole layer, with its experts\n"
         "       tokenyard transfers       time messages, collectives and lookups against a copy\n"
         "       tokenyard doctor          say what this machine offers, and try it\n"
         "       tokenyard status [PID]    show what the ranks of running jobs are doing\n"
         "       tokenyard --version\n"
         "\n"
         "--help after a command lists the flags.");
    return CLI_OK;
}

static int print_version(int argc, char **argv)
{
    (void)argc, (void)argv;
    printf("tokenyard %s\n", ty_version());
    return CLI_OK;
}

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"bench", cli_bench},   {"transfers", cli_transfers}, {"doctor", cli_doctor},
    {"status", cli_status}, {"help", print_help},         {"--help", print_help},
    {"-h", print_help},     {"--version", print_version},
};

int main(int argc, char **argv)
{
    rig_device_prepare();
    if (argc < 2) {
        print_help(argc, argv);
        return CLI_USAGE;
    }
    for (size_t index = 0; index < CLI_COUNT(commands); index++)
        if (strcmp(argv[1], commands[index].name) == 0)
            return cli_flushed(commands[index].run(argc - 1, argv + 1));
    cli_error("'%s' is not a command; there are bench, transfers, doctor and status", argv[1]);
    return CLI_USAGE;
}

#include "cli/launch.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PROGRAM "tokenyard-mpi"

int32_t cli_launched_processes(void)
{
    /* Open MPI, then MPICH and its derivatives, then Slurm, under which the others may run. */
    static const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (size_t index = 0; index < CLI_COUNT(names); index++) {
        const char *text = getenv(names[index]);
        long count = text ? strtol(text, NULL, 10) : 0;
        if (count > 0 && count <= INT32_MAX)
            return (int32_t)count;
    }
    return 1;
}

/* It lies beside the command, both in the build folder and once installed. */
bool cli_find_mpi_program(char path[PATH_MAX], const char *user)
{
    char command[PATH_MAX - sizeof PROGRAM] = "";
    if (readlink("/proc/self/exe", command, sizeof command - 1) < 0)
        return cli_error("cannot find the command's own folder: %s", strerror(errno));
    snprintf(path, PATH_MAX, "%s/" PROGRAM, dirname(command));
    return access(path, X_OK) == 0 ||
           cli_error("%s needs %s, which is built only where MPI is found: " CLI_INSTALL_MPI
                     " and build again",
                     user, path);
}

void cli_become_mpi_program(int argc, char **argv)
{
    char program[PATH_MAX];
    if (!cli_find_mpi_program(program, "bench under mpirun or srun"))
        return;
    char **arguments = cli_allocate((size_t)argc + 2, sizeof *arguments);
    arguments[0] = program;
    memcpy(arguments + 1, argv, (size_t)argc * sizeof *argv);
    execv(program, arguments);
    cli_error("cannot start %s: %s", program, strerror(errno));
    free(arguments);
}

#include "cli/baseline.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/launch.h"
#include "os/shared_memory.h"

/* Other MPIs ignore these, and need none of them. */
static const char *const open_mpi_settings[][2] = {
    /* Nothing leaves this host. */
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl_tcp_if_include", "lo"},
    {"OMPI_MCA_oob_tcp_if_include", "lo"},
    /* Like our own ranks: not pinned, and allowed to outnumber cores. For versions 4 and 5. */
    {"OMPI_MCA_hwloc_base_binding_policy", "none"},
    {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
    /* Containers often have no other user. */
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
};

bool cli_baseline_exists(void)
{
    char program[PATH_MAX];
    return cli_find_mpi_program(program, "--baseline mpi");
}

static bool launch(const cli_options *options, int job_fd)
{
    char program[PATH_MAX], count[16], job[64];
    if (!cli_find_mpi_program(program, "--baseline mpi"))
        return false;
    snprintf(count, sizeof count, "%d", options->ranks);
    snprintf(job, sizeof job, "/proc/%d/fd/%d", getpid(), job_fd);
    char *arguments[] = {CLI_MPIEXEC, "-n", count, program, "baseline", job, NULL};
    for (size_t index = 0; index < CLI_COUNT(open_mpi_settings); index++)
        setenv(open_mpi_settings[index][0], open_mpi_settings[index][1], 1);
    setenv("OMPI_MCA_btl", options->hosts > 1 ? "self,tcp" : "self,vader", 1);

    /* Whatever MPI prints must stay out of the report. */
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    pid_t launcher = 0;
    int error = posix_spawnp(&launcher, arguments[0], &files, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    if (error)
        return cli_error("cannot start %s: %s; " CLI_INSTALL_MPI, arguments[0], strerror(error));

    int status = 0;
    return (waitpid(launcher, &status, 0) == launcher && status == 0) ||
           cli_error("the MPI baseline failed; %s gave its reason above", arguments[0]);
}

static bool is_right(uint64_t wrong)
{
    return !wrong || cli_error("the MPI baseline got %" PRIu64 " elements wrong", wrong);
}

static bool run_job(const cli_workload *workload, cli_baseline_job *job, int fd, cli_times times[2])
{
    size_t slots = cli_baseline_slots(&workload->options);
    job->options = workload->options;
    memcpy(job->routing, workload->ids, slots * sizeof *workload->ids);
    memcpy(job->routing + slots, workload->weights, slots * sizeof *workload->weights);
    if (!launch(&workload->options, fd))
        return false;
    memcpy(times, job->times, sizeof job->times);
    return is_right(job->wrong);
}

bool cli_baseline_run(const cli_workload *workload, cli_times times[2])
{
    if (workload->options.launch)
        return is_right(workload->options.launch->time_baseline(workload, times));

    uint64_t bytes = sizeof(cli_baseline_job) +
                     cli_baseline_slots(&workload->options) * (sizeof(int32_t) + sizeof(float));
    int fd = -1;
    if (ty_shared_memory_create(bytes, &fd) != TY_OK)
        return cli_error("%s", ty_error_message());
    void *job = NULL;
    bool ok = ty_shared_memory_map(fd, bytes, &job) == TY_OK;
    if (ok) {
        ok = run_job(workload, job, fd, times);
        ty_shared_memory_unmap(job, bytes);
    } else {
        cli_error("%s", ty_error_message());
    }
    close(fd);
    return ok;
}

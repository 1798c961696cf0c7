/* The parts of the command that need MPI:
 *
 *   tokenyard-mpi bench FLAGS    what each process of `mpirun tokenyard bench FLAGS` turns into
 *   tokenyard-mpi baseline JOB   what `tokenyard bench --baseline mpi` starts */
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/baseline.h"
#include "cli/launch.h"
#include "cli/mpi/baseline.h"

#define NAP_SECONDS 50e-6

static void require_ranks(int32_t ranks, int32_t wanted)
{
    if (ranks != wanted)
        rig_fail("MPI started %d ranks, not %d: its launcher and its library do not match", ranks,
                 wanted);
}

static cli_baseline_job *map_job(const char *path)
{
    struct stat status;
    int fd = open(path, O_RDWR);
    if (fd < 0 || fstat(fd, &status) != 0)
        rig_fail("cannot open %s: %s", path, strerror(errno));
    void *job = mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (job == MAP_FAILED)
        rig_fail("cannot map %s: %s", path, strerror(errno));
    close(fd);
    return job;
}

static int run_baseline(const char *path, const cli_launch *launch)
{
    cli_baseline_job *job = map_job(path);
    require_ranks(launch->world.ranks, job->options.ranks);
    cli_workload workload = {.options = job->options,
                             .ids = job->routing,
                             .weights =
                                 (float *)(job->routing + cli_baseline_slots(&job->options))};
    cli_workload_describe(&workload);
    cli_times times[2];
    uint64_t wrong = cli_time_baseline(&workload, times);
    if (launch->world.rank == 0) {
        memcpy(job->times, times, sizeof times);
        job->wrong = wrong;
    }
    return CLI_OK;
}

/* MPI's own wait would spin, on a core that a slower rank or a network thread may need. */
static void all_gather(const void *mine, void *all, size_t bytes)
{
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD, &request);
    for (int done = 0; !done; rig_sleep(NAP_SECONDS))
        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void end_all(int status)
{
    MPI_Abort(MPI_COMM_WORLD, status);
}

static cli_launch join(void)
{
    cli_launch launch = {
        .world.all_gather = all_gather, .time_baseline = cli_time_baseline, .end_all = end_all};
    int threads = 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threads); /* a rank is a thread */
    if (threads < MPI_THREAD_SERIALIZED)
        rig_fail("this MPI was built without MPI_THREAD_SERIALIZED");
    MPI_Comm_rank(MPI_COMM_WORLD, &launch.world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &launch.world.ranks);

    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &launch.local_rank);
    MPI_Comm_size(host, &launch.local_ranks);
    MPI_Comm_free(&host);
    return launch;
}

static int run_bench(int argc, char **argv, const cli_launch *launch)
{
    require_ranks(launch->world.ranks, cli_launched_processes());
    if (launch->world.ranks > TY_MAX_RANKS)
        rig_fail("MPI started %d ranks, and a group has at most %d", launch->world.ranks,
                 TY_MAX_RANKS);
    return cli_flushed(cli_bench_launched(argc, argv, launch));
}

int main(int argc, char **argv)
{
    bool baseline = argc == 3 && strcmp(argv[1], "baseline") == 0;
    if (!baseline && (argc < 2 || strcmp(argv[1], "bench") != 0)) {
        cli_error("this program is started by tokenyard bench");
        return CLI_USAGE;
    }
    if (!baseline) /* MPI may start libfabric, and a group refuses verbs with its cache on */
        setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);
    cli_launch launch = join();
    int status = baseline ? run_baseline(argv[2], &launch) : run_bench(argc - 1, argv + 1, &launch);
    MPI_Finalize();
    return status;
}

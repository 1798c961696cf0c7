/* A page needs nothing from its rank, so a frozen one is seen too. Only the metrics are asked for.
 */
#include "cli/status_pages.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "group/sampler.h"
#include "os/clock.h"

#define ANSWER_TIME TY_SECOND /* for all ranks together */
#define ATTEMPTS 100

static bool is_whole(const ty_status_page *page, int32_t rank)
{
    ty_heartbeat copy;
    return ty_copy_heartbeat(page->job, page->ranks, rank, &copy,
                             ty_gossip_table_on(page, page->ranks));
}

static bool is_torn(const ty_status_page *page)
{
    const ty_gossip_table *table = ty_gossip_table_on(page, page->ranks);
    for (int32_t rank = 0; rank < page->ranks; rank++)
        if (ty_heartbeat_in(table, rank)->header.version && !is_whole(page, rank))
            return true;
    return false;
}

/* A monitor that lost its core in the middle of a heartbeat gets time to finish it. */
static ty_status_page *read_page(int file)
{
    ty_status_page head;
    if (pread(file, &head, sizeof head, 0) != sizeof head || head.magic != TY_STATUS_PAGE_MAGIC ||
        head.ranks > TY_MAX_RANKS || head.rank < 0 || head.rank >= head.ranks)
        return NULL;
    size_t bytes = ty_status_page_bytes(head.ranks);
    ty_status_page *page = cli_allocate(1, bytes);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        bool is_read = pread(file, page, bytes, 0) == (ssize_t)bytes;
        page->rank = head.rank;
        page->ranks = head.ranks;
        if (!is_read || !is_torn(page))
            break;
        ty_clock_sleep(TY_MILLISECOND);
    }
    if (is_whole(page, head.rank))
        return page;
    free(page);
    return NULL;
}

static void request_metrics(int file, cli_snapshot *seen)
{
    int32_t ranks = seen->page->ranks;
    struct stat status;
    if (fstat(file, &status) != 0 || (uint64_t)status.st_size < ty_status_file_bytes(ranks))
        return;
    void *page =
        mmap(NULL, ty_status_file_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (page == MAP_FAILED)
        return;
    seen->sample = ty_sample_on(page, ranks);
    ty_sample_request(seen->sample);
}

static long pid_in(const char *path)
{
    return strtol(path + strlen("/proc/"), NULL, 10);
}

static bool take_snapshot(const char *descriptor, cli_snapshot *seen)
{
    char target[64] = "";
    if (readlink(descriptor, target, sizeof target - 1) < 0 ||
        strcmp(target, "/memfd:tokenyard (deleted)") != 0)
        return false;
    int file = open(descriptor, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return false;
    *seen = (cli_snapshot){.page = read_page(file), .pid = pid_in(descriptor)};
    seen->when = ty_clock_now();
    if (seen->page)
        request_metrics(file, seen);
    close(file);
    return seen->page != NULL;
}

static bool has_answered(const cli_snapshot *seen, ty_metrics *m)
{
    const ty_status_page *page = seen->page;
    return ty_copy_record(page->job, page->rank, m, &seen->sample->metrics, sizeof *m) &&
           m->header.version >= seen->when && m->seats >= 0 && m->seats <= TY_MAX_EXPERTS &&
           m->num_records >= 0 && m->num_records <= TY_MAX_RECORDS;
}

/* A rank whose monitor has been still for that long is not waited for. */
static void await_metrics(cli_snapshot *seen, uint64_t deadline)
{
    int32_t ranks = seen->page->ranks;
    bool runs = seen->page->tick_ns + ANSWER_TIME > seen->when;
    seen->metrics = cli_allocate(1, sizeof *seen->metrics);
    while (!has_answered(seen, seen->metrics)) {
        if (!runs || ty_clock_now() > deadline) {
            free(seen->metrics);
            seen->metrics = NULL;
            break;
        }
        ty_clock_sleep(TY_MILLISECOND);
    }
    munmap((uint8_t *)seen->sample - ty_status_page_bytes(ranks), ty_status_file_bytes(ranks));
    seen->sample = NULL;
}

static uint32_t epoch_of(const ty_status_page *page)
{
    return ty_heartbeat_in(ty_gossip_table_on(page, page->ranks), page->rank)->epoch;
}

/* A rank that has been left out may live on, and knows only the epoch before. */
static int compare_snapshots(const void *left, const void *right)
{
    const cli_snapshot *a = left, *b = right;
    if (a->page->job != b->page->job)
        return a->page->job < b->page->job ? -1 : 1;
    if (epoch_of(a->page) != epoch_of(b->page))
        return epoch_of(a->page) > epoch_of(b->page) ? -1 : 1;
    return (a->page->tick_ns < b->page->tick_ns) - (a->page->tick_ns > b->page->tick_ns);
}

bool cli_is_visible(const char *pid)
{
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%s/fd", pid);
    return access(folder, R_OK) == 0;
}

/* 0 for none. It follows the name, which may hold anything, and a letter. */
static long parent_of(long pid)
{
    char path[48], line[256] = "";
    snprintf(path, sizeof path, "/proc/%ld/stat", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    const char *name_end = read(file, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
    close(file);
    return name_end ? strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

/* A launcher stands for the ranks that it has started. */
static bool is_wanted(long pid, char *const *pids, int count)
{
    for (; count && pid > 0; pid = parent_of(pid))
        for (int i = 0; i < count; i++)
            if (strtol(pids[i], NULL, 10) == pid)
                return true;
    return !count;
}

static void find_descriptors(char *const *pids, int count, glob_t *found)
{
    glob_t processes = {0};
    glob("/proc/[0-9]*", 0, NULL, &processes);
    for (size_t i = 0; i < processes.gl_pathc; i++) {
        char pattern[64];
        snprintf(pattern, sizeof pattern, "%s/fd/*", processes.gl_pathv[i]);
        if (is_wanted(pid_in(pattern), pids, count))
            glob(pattern, found->gl_pathc ? GLOB_APPEND : 0, NULL, found);
    }
    globfree(&processes);
}

cli_snapshots cli_snapshots_take(char *const *pids, int count)
{
    glob_t found = {0};
    find_descriptors(pids, count, &found);
    cli_snapshot *at = cli_allocate(found.gl_pathc + 1, sizeof *at), *end = at;
    for (size_t i = 0; i < found.gl_pathc; i++)
        end += take_snapshot(found.gl_pathv[i], end);
    globfree(&found);

    uint64_t deadline = ty_clock_now() + ANSWER_TIME;
    for (cli_snapshot *seen = at; seen < end; seen++)
        if (seen->sample)
            await_metrics(seen, deadline);
    qsort(at, (size_t)(end - at), sizeof *at, compare_snapshots);
    return (cli_snapshots){at, end};
}

void cli_snapshots_free(cli_snapshots *snapshots)
{
    for (cli_snapshot *seen = snapshots->at; seen < snapshots->end; seen++) {
        free(seen->page);
        free(seen->metrics);
    }
    free(snapshots->at);
    *snapshots = (cli_snapshots){0};
}

#include "rig/ranks.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PIECE_BYTES 4096 /* what an all-gather moves at a time */

/* In shared memory. It holds no lock, which a dying rank could take with it. */
typedef struct rig_world {
    void (*body)(rig_rank *self);
    bool processes;
    const rig_launch *launch;        /* if set, only this process's rank uses this struct */
    atomic_uint arrived, generation; /* the barrier */
    atomic_int returned;             /* ranks whose body has returned */
    atomic_bool failed;
    char message[RIG_MESSAGE_BYTES];
    uint8_t pieces[][PIECE_BYTES];
} rig_world;

typedef struct member {
    rig_rank self;
    pthread_t thread;
    pid_t process;
} member;

static _Thread_local rig_rank *current;

/* Keeps only the first failure: later ones are its effects. */
static void record_failure(rig_world *world, int32_t rank, const char *message)
{
    if (!atomic_exchange(&world->failed, true))
        (void)snprintf(world->message, sizeof world->message, "rank %d: %.1000s", rank, message);
}

_Noreturn void rig_fail(const char *format, ...)
{
    char message[RIG_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    rig_rank *self = current;
    if (!self) {
        (void)fprintf(stderr, "%s\n", message);
        exit(1);
    }
    record_failure(self->world, self->rank, message);
    void (*on_failure)(rig_rank *) = self->on_failure;
    self->on_failure = NULL; /* it may fail too */
    if (on_failure)
        on_failure(self);
    if (self->world->processes)
        _exit(1);
    pthread_exit(NULL);
}

void rig_require(ty_status status, const char *doing)
{
    if (status != TY_OK)
        rig_fail("%s: %s (%s)", doing, ty_error_message(), ty_status_name(status));
}

/* False if the others will never come. */
static bool await_all(rig_rank *self)
{
    rig_world *world = self->world;
    if (world->launch) {
        uint8_t all[TY_MAX_RANKS];
        world->launch->all_gather(&(uint8_t){0}, all, 1);
        return true;
    }
    unsigned generation = atomic_load(&world->generation);
    if (atomic_load(&world->failed))
        return false;
    if (atomic_fetch_add(&world->arrived, 1) + 1 == (unsigned)self->ranks) {
        atomic_store(&world->arrived, 0);
        atomic_fetch_add(&world->generation, 1);
        syscall(SYS_futex, &world->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        return true;
    }
    for (;;) {
        /* Read first: a rank may pass this very barrier and then return. */
        bool doomed = atomic_load(&world->failed) || atomic_load(&world->returned) > 0;
        if (atomic_load(&world->generation) != generation)
            return true;
        if (doomed)
            return false;
        const struct timespec nap = {.tv_nsec = 20000000};
        syscall(SYS_futex, &world->generation, FUTEX_WAIT, generation, &nap, NULL, 0);
    }
}

void rig_barrier(rig_rank *self)
{
    if (!await_all(self))
        rig_fail("another rank returned while this one waited at a barrier");
}

int rig_all_gather(void *self, const void *mine, void *all, size_t bytes)
{
    rig_rank *rank = self;
    if (rank->world->launch) {
        rank->world->launch->all_gather(mine, all, bytes);
        return 0;
    }
    for (size_t at = 0; at < bytes; at += PIECE_BYTES) {
        size_t length = bytes - at < PIECE_BYTES ? bytes - at : PIECE_BYTES;
        memcpy(rank->world->pieces[rank->rank], (const uint8_t *)mine + at, length);
        if (!await_all(rank))
            return 1;
        for (size_t r = 0; r < (size_t)rank->ranks; r++)
            memcpy((uint8_t *)all + r * bytes + at, rank->world->pieces[r], length);
        if (!await_all(rank))
            return 1;
    }
    return 0;
}

int rig_interrupted(void *self)
{
    return atomic_load(&((rig_rank *)self)->world->failed);
}

static void *live(void *self)
{
    current = self;
    current->world->body(current);
    atomic_fetch_add(&current->world->returned, 1);
    return NULL;
}

/* Returns 0 or an error number. */
static int start(member *rank)
{
    if (!rank->self.world->processes)
        return pthread_create(&rank->thread, NULL, live, &rank->self);

    pid_t parent = getpid();
    (void)fflush(NULL);
    rank->process = fork();
    if (rank->process != 0)
        return rank->process < 0 ? errno : 0;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(1);
    /* One rank needs few of a GPU's queues, and under MPS all processes draw on one supply. */
    unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
    live(&rank->self);
    (void)fflush(NULL);
    _exit(0); /* the exit handlers are the parent's */
}

static bool try_to_start(member *rank)
{
    int error = start(rank);
    if (error) {
        char reason[128];
        (void)snprintf(reason, sizeof reason, "cannot start: %s", strerror(error));
        record_failure(rank->self.world, rank->self.rank, reason);
    }
    return !error;
}

/* Whether the process has ended. */
static bool reap(member *rank)
{
    int status = 0;
    if (waitpid(rank->process, &status, WNOHANG) == 0)
        return false;
    char message[96];
    if (WIFSIGNALED(status))
        (void)snprintf(message, sizeof message, "died of signal %d (%s)", WTERMSIG(status),
                       strsignal(WTERMSIG(status)));
    else
        (void)snprintf(message, sizeof message, "exited with status %d", WEXITSTATUS(status));
    if (status != 0)
        record_failure(rank->self.world, rank->self.rank, message);
    return true;
}

/* Polls, since any rank may die first, and waiting for any child would take the caller's others. */
static void reap_all(member *ranks, int32_t count)
{
    for (int32_t left = count; left > 0; rig_sleep(0.002)) {
        for (int32_t r = 0; r < count; r++) {
            if (ranks[r].process && reap(&ranks[r])) {
                ranks[r].process = 0;
                left--;
            }
        }
    }
}

bool rig_run(int32_t ranks, bool processes, void (*body)(rig_rank *self), void *argument,
             char message[RIG_MESSAGE_BYTES])
{
    size_t bytes = sizeof(rig_world) + (size_t)ranks * PIECE_BYTES;
    rig_world *world = rig_share(bytes);
    world->body = body;
    world->processes = processes;

    member *members = rig_calloc((size_t)ranks, sizeof(member));
    int32_t started = 0;
    for (; started < ranks; started++) {
        members[started].self =
            (rig_rank){.rank = started, .ranks = ranks, .argument = argument, .world = world};
        if (!try_to_start(&members[started]))
            break;
    }
    if (processes)
        reap_all(members, started);
    else
        for (int32_t r = 0; r < started; r++)
            pthread_join(members[r].thread, NULL);

    bool succeeded = !atomic_load(&world->failed);
    memcpy(message, world->message, RIG_MESSAGE_BYTES);
    free(members);
    rig_unshare(world, bytes);
    return succeeded;
}

bool rig_join(const rig_launch *launch, void (*body)(rig_rank *self), void *argument,
              char message[RIG_MESSAGE_BYTES])
{
    rig_world world = {.body = body, .launch = launch};
    member me = {
        .self = {
            .rank = launch->rank, .ranks = launch->ranks, .argument = argument, .world = &world}};
    if (try_to_start(&me))
        pthread_join(me.thread, NULL);
    memcpy(message, world.message, RIG_MESSAGE_BYTES);
    return !atomic_load(&world.failed);
}

void *rig_share(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        rig_fail("cannot map %zu bytes of shared memory: %s", bytes, strerror(errno));
    return memory;
}

void rig_unshare(void *memory, size_t bytes)
{
    munmap(memory, bytes);
}

void *rig_calloc(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory)
        rig_fail("cannot allocate %zu x %zu bytes of host memory", count, size);
    return memory;
}

double rig_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void rig_sleep(double seconds)
{
    struct timespec left = {.tv_sec = (time_t)seconds};
    left.tv_nsec = (long)((seconds - (double)left.tv_sec) * 1e9);
    (void)TEMP_FAILURE_RETRY(nanosleep(&left, &left));
}

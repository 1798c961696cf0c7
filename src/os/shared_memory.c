#include "os/shared_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "os/error.h"

/* A mapping that threads share. */
typedef struct view {
    LIST_ENTRY(view) list;
    ino_t inode;
    void *address;
    uint64_t bytes;
    int users;
} view;

static LIST_HEAD(, view) views;
static pthread_mutex_t views_lock = PTHREAD_MUTEX_INITIALIZER;

static ty_status failed(const char *verb, uint64_t bytes, int error)
{
    return ty_fail(error == ENOMEM || error == ENOSPC ? TY_NO_MEMORY : TY_SYSTEM, -1,
                   "cannot %s %" PRIu64 " bytes of shared host memory: %s", verb, bytes,
                   strerror(error));
}

ty_status ty_shared_memory_create(uint64_t bytes, int *fd)
{
    /* The kernel does not limit a memfd's size: an oversized one would trigger the OOM killer. */
    struct sysinfo host;
    if (sysinfo(&host) == 0 && bytes / host.mem_unit >= host.totalram)
        return failed("allocate", bytes, ENOMEM);

    int file = memfd_create("tokenyard", MFD_CLOEXEC);
    if (file < 0)
        return failed("allocate", bytes, errno);

    /* A signal undoes the fallocate that it interrupts, so one large call might never finish. */
    const uint64_t step = 2U << 20;
    for (uint64_t at = 0; at < bytes; at += step) {
        off_t length = (off_t)(bytes - at < step ? bytes - at : step);
        if (TEMP_FAILURE_RETRY(fallocate(file, 0, (off_t)at, length)) != 0) {
            int error = errno;
            close(file);
            return failed("allocate", bytes, error);
        }
    }
    *fd = file;
    return TY_OK;
}

ty_status ty_shared_memory_map(int fd, uint64_t bytes, void **address)
{
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return failed("map", bytes, errno);
    *address = mapped;
    return TY_OK;
}

static void *reserve(void *address, uint64_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap(address, bytes, PROT_NONE, flags, -1, 0);
}

ty_status ty_shared_memory_map_within(int fd, uint64_t bytes, uint64_t reach, void **address)
{
    void *range = reserve(NULL, reach);
    if (range == MAP_FAILED)
        return failed("reserve", reach, errno);
    *address = range;
    if (mmap(range, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return failed("map", bytes, errno);
    return TY_OK;
}

/* With an old size of zero, mremap leaves the original mapping in place. */
ty_status ty_shared_memory_map_again(void *from, uint64_t bytes, uint64_t reach, void **address)
{
    void *mapped = mremap(from, 0, bytes, MREMAP_MAYMOVE | (*address ? MREMAP_FIXED : 0), *address);
    if (mapped == MAP_FAILED)
        return failed("map", bytes, errno);
    *address = mapped;
    if (reach > bytes && reserve((uint8_t *)mapped + bytes, reach - bytes) == MAP_FAILED)
        return failed("reserve", reach, errno);
    return TY_OK;
}

ty_status ty_shared_memory_vacate(void *address, uint64_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    bool mapped = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
    return mapped ? TY_OK : failed("unmap", bytes, errno);
}

static ty_status use_view(int fd, ino_t inode, uint64_t bytes, void **address)
{
    for (view *known = LIST_FIRST(&views); known; known = LIST_NEXT(known, list)) {
        if (known->inode == inode && known->bytes == bytes) {
            known->users++;
            *address = known->address;
            return TY_OK;
        }
    }
    view *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return failed("map", bytes, ENOMEM);
    ty_status status = ty_shared_memory_map(fd, bytes, address);
    if (status != TY_OK) {
        free(fresh);
        return status;
    }
    *fresh = (view){.inode = inode, .address = *address, .bytes = bytes, .users = 1};
    LIST_INSERT_HEAD(&views, fresh, list);
    return TY_OK;
}

ty_status ty_shared_memory_map_once(int fd, uint64_t bytes, void **address)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return failed("map", bytes, errno);
    pthread_mutex_lock(&views_lock);
    ty_status status = use_view(fd, file.st_ino, bytes, address);
    pthread_mutex_unlock(&views_lock);
    return status;
}

void ty_shared_memory_unmap(void *address, uint64_t bytes)
{
    pthread_mutex_lock(&views_lock);
    view *found = LIST_FIRST(&views);
    while (found && found->address != address)
        found = LIST_NEXT(found, list);
    bool last = !found || --found->users == 0;
    if (found && last) {
        LIST_REMOVE(found, list);
        free(found);
    }
    pthread_mutex_unlock(&views_lock);
    if (last)
        munmap(address, bytes);
}

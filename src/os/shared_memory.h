/* Host memory that other processes can map. It has no name, so it ends with its last user. */
#ifndef TY_OS_SHARED_MEMORY_H
#define TY_OS_SHARED_MEMORY_H

#include "tokenyard.h"

/* Zeroed and already backed by pages, so that running out is an error here, not a SIGBUS later. */
ty_status ty_shared_memory_create(uint64_t bytes, int *fd);
ty_status ty_shared_memory_map(int fd, uint64_t bytes, void **address);

/* The same, at the start of `reach` bytes of addresses, which are what has to be unmapped. */
ty_status ty_shared_memory_map_within(int fd, uint64_t bytes, uint64_t reach, void **address);

/* Maps the memory at `from` a second time. If `*address` is NULL, `reach` must equal `bytes`.
 * Otherwise it is a range of `reach` bytes, whose memory this replaces in one step. */
ty_status ty_shared_memory_map_again(void *from, uint64_t bytes, uint64_t reach, void **address);

/* As ty_shared_memory_map, but threads that map one file share one mapping, which lasts until all
 * have unmapped it. With a mapping each, 256 ranks in one process would pass the kernel's limit of
 * 65,530. */
ty_status ty_shared_memory_map_once(int fd, uint64_t bytes, void **address);

/* Replaces a mapping with zeros, which take no memory unless they are written. */
ty_status ty_shared_memory_vacate(void *address, uint64_t bytes);

/* For all kinds of mapping. */
void ty_shared_memory_unmap(void *address, uint64_t bytes);

#endif

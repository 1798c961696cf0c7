/* Memory for a GPU: its own, shared through the virtual-memory API, or the host's, pinned. */
#include <unistd.h>

#include "backend/cuda/host/gpu.h"
#include "os/shared_memory.h"

#define SHARED_AS CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
/* A fabric handle. Older toolkits lack the name. */
#define NAMED_AS ((CUmemAllocationHandleType)8)

static CUmemLocation location_of(const ty_gpu *gpu)
{
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->handle};
}

/* A mapping's addresses outlast its memory: with `bytes` zero, they are only reserved. */
static void empty_out(ty_gpu *gpu, ty_mapping *mapping)
{
    if (mapping->bytes && mapping->host)
        gpu->cu->cuMemHostUnregister(mapping->host);
    else if (mapping->bytes)
        gpu->cu->cuMemUnmap((CUdeviceptr)mapping->address, mapping->bytes);
    if (mapping->kept)
        gpu->cu->cuMemRelease(mapping->kept);
    mapping->bytes = mapping->kept = 0;
}

static void give_back(ty_gpu *gpu, ty_mapping *mapping)
{
    empty_out(gpu, mapping);
    if (mapping->host)
        ty_shared_memory_unmap(mapping->host, mapping->reach);
    else if (mapping->address)
        gpu->cu->cuMemAddressFree((CUdeviceptr)mapping->address, mapping->reach);
    *mapping = (ty_mapping){0};
}

static ty_status back_with(ty_gpu *gpu, CUmemGenericAllocationHandle handle, uint64_t bytes,
                           ty_mapping *mapping)
{
    CUmemAccessDesc access = {location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr address = (CUdeviceptr)mapping->address;
    empty_out(gpu, mapping);
    if (!address)
        TY_TRY(TY_CU(gpu, cuMemAddressReserve(&address, mapping->reach, TY_WINDOW_GRANULE, 0, 0),
                     "reserving addresses"));
    mapping->address = (uint8_t *)address;
    TY_TRY(TY_CU(gpu, cuMemMap(address, bytes, 0, handle, 0), "mapping shared memory"));
    mapping->bytes = bytes;
    return TY_CU(gpu, cuMemSetAccess(address, bytes, &access, 1), "asking for peer access");
}

/* Takes over the handle. The mapping alone keeps the memory alive, but a name for it is good only
 * while its maker `keeps` the handle. */
static ty_status map_handle(ty_gpu *gpu, CUmemGenericAllocationHandle handle, uint64_t bytes,
                            bool keeps, ty_mapping *mapping)
{
    ty_status status = back_with(gpu, handle, bytes, mapping);
    if (status == TY_OK && keeps)
        mapping->kept = handle;
    else
        gpu->cu->cuMemRelease(handle);
    return status;
}

static ty_status zero(ty_gpu *gpu, CUdeviceptr address, uint64_t bytes)
{
    TY_TRY(TY_CU(gpu, cuMemsetD8Async(address, 0, bytes, gpu->stream), "clearing memory"));
    return TY_CU(gpu, cuStreamSynchronize(gpu->stream), "clearing memory");
}

static ty_status create_on_device(ty_gpu *gpu, int32_t memory, uint64_t bytes, ty_mapping *mapping,
                                  int *fd)
{
    bool named = memory == TY_MEMORY_FABRIC;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = named ? NAMED_AS : SHARED_AS,
                                      .location = location_of(gpu),
                                      .allocFlags.gpuDirectRDMACapable =
                                          memory == TY_MEMORY_REACHABLE};
    CUmemGenericAllocationHandle handle = 0;
    ty_memory_name name = {0};
    TY_TRY(TY_CU(gpu, cuMemCreate(&handle, bytes, &properties, 0), "allocating shared memory"));
    ty_status status = TY_CU(gpu,
                             cuMemExportToShareableHandle(named ? (void *)&name : fd, handle,
                                                          properties.requestedHandleTypes, 0),
                             "exporting memory");
    if (status != TY_OK) {
        gpu->cu->cuMemRelease(handle);
        return status;
    }
    status = map_handle(gpu, handle, bytes, named, mapping);
    if (status == TY_OK) {
        mapping->name = name;
        status = zero(gpu, (CUdeviceptr)mapping->address, bytes);
    }
    if (status != TY_OK && !named)
        close(*fd);
    return status;
}

static ty_status map_from_device(ty_gpu *gpu, uint64_t bytes, void *shareable,
                                 CUmemAllocationHandleType type, ty_mapping *mapping)
{
    CUmemGenericAllocationHandle handle = 0;
    TY_TRY(TY_CU(gpu, cuMemImportFromShareableHandle(&handle, shareable, type),
                 "importing a peer's memory"));
    return map_handle(gpu, handle, bytes, false, mapping);
}

static ty_status map_from_host(ty_gpu *gpu, uint64_t bytes, int fd, ty_mapping *mapping)
{
    CUdeviceptr address = 0;
    empty_out(gpu, mapping);
    TY_TRY(ty_shared_memory_map_within(fd, bytes, mapping->reach, &mapping->host));
    TY_TRY(TY_CU(gpu, cuMemHostRegister(mapping->host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP),
                 "pinning host memory"));
    mapping->bytes = bytes;
    TY_TRY(
        TY_CU(gpu, cuMemHostGetDevicePointer(&address, mapping->host, 0), "mapping host memory"));
    if (mapping->address && mapping->address != (uint8_t *)address)
        return ty_fail(TY_UNAVAILABLE, -1,
                       "this GPU cannot find host memory at the same address twice");
    mapping->address = (uint8_t *)address;
    return TY_OK;
}

static ty_status create_on_host(ty_gpu *gpu, uint64_t bytes, ty_mapping *mapping, int *fd)
{
    TY_TRY(ty_shared_memory_create(bytes, fd));
    ty_status status = map_from_host(gpu, bytes, *fd, mapping);
    if (status != TY_OK)
        close(*fd);
    return status;
}

/* Ends an entry point that has tried to fill a mapping. One that `was_there` keeps its addresses.
 */
static ty_status leave_with(ty_gpu *gpu, CUcontext theirs, ty_status status, bool was_there,
                            ty_mapping *mapping)
{
    if (status != TY_OK && !was_there)
        give_back(gpu, mapping);
    return ty_gpu_leave(gpu, theirs, status);
}

ty_status ty_gpu_create(ty_device *device, int32_t memory, uint64_t bytes, uint64_t reach,
                        ty_mapping *mapping, int *fd)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    bool replaces = mapping->address != NULL;
    int made = -1;
    mapping->reach = replaces ? mapping->reach : reach;
    ty_status status = memory == TY_MEMORY_HOST
                           ? create_on_host(gpu, bytes, mapping, &made)
                           : create_on_device(gpu, memory, bytes, mapping, &made);
    if (status == TY_OK)
        *fd = made;
    return leave_with(gpu, theirs, status, replaces, mapping);
}

ty_status ty_gpu_map(ty_device *device, int32_t memory, uint64_t bytes, int fd, ty_mapping *mapping)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    *mapping = (ty_mapping){.reach = bytes};
    ty_status status = memory == TY_MEMORY_HOST
                           ? map_from_host(gpu, bytes, fd, mapping)
                           : map_from_device(gpu, bytes, (void *)(intptr_t)fd, SHARED_AS, mapping);
    return leave_with(gpu, theirs, status, false, mapping);
}

ty_status ty_gpu_map_named(ty_device *device, uint64_t bytes, const ty_memory_name *name,
                           ty_mapping *mapping)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    *mapping = (ty_mapping){.reach = bytes};
    return leave_with(gpu, theirs, map_from_device(gpu, bytes, (void *)name, NAMED_AS, mapping),
                      false, mapping);
}

void ty_gpu_unmap(ty_device *device, ty_mapping *mapping)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    give_back(gpu, mapping);
    ty_gpu_leave(gpu, theirs, TY_OK);
}

ty_status ty_gpu_restart(ty_device *device)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs,
                        zero(gpu, (CUdeviceptr)gpu->launch.scratch, gpu->scratch_bytes));
}

ty_status ty_gpu_allocate(ty_device *device, uint64_t bytes, void **memory)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    CUdeviceptr address = 0;
    ty_status status = TY_CU(gpu, cuMemAlloc(&address, bytes), "allocating memory");
    if (status == TY_OK)
        status = zero(gpu, address, bytes);
    if (status == TY_OK)
        *memory = (void *)address;
    else if (address)
        gpu->cu->cuMemFree(address);
    return ty_gpu_leave(gpu, theirs, status);
}

void ty_gpu_release(ty_device *device, void *memory)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    gpu->cu->cuMemFree((CUdeviceptr)memory);
    ty_gpu_leave(gpu, theirs, TY_OK);
}

ty_status ty_gpu_copy(ty_device *device, void *to, const void *from, uint64_t bytes)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    ty_status status = TY_CU(
        gpu, cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu->stream), "copying");
    if (status == TY_OK)
        status = TY_CU(gpu, cuStreamSynchronize(gpu->stream), "copying");
    return ty_gpu_leave(gpu, theirs, status);
}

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

/* A GPU that cannot say has no such memory, as its first use will. */
uint64_t ty_gpu_granule(const ty_gpu *gpu)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = SHARED_AS,
                                      .location = location_of(gpu)};
    size_t granule = 0;
    gpu->cu->cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return TY_MAX(granule, TY_WINDOW_GRANULE);
}

/* A mapping's addresses outlast its memory: with `bytes` zero, they are only reserved. */
static void empty_out(ty_gpu *gpu, ty_mapping *mapping)
{
    if (mapping->bytes && mapping->host)
        gpu->cu->cuMemHostUnregister(mapping->host);
    uint64_t step = mapping->is_vacant ? gpu->device.granule : mapping->bytes;
    for (uint64_t at = 0; !mapping->host && at < mapping->bytes; at += step)
        gpu->cu->cuMemUnmap((CUdeviceptr)mapping->address + at, step);
    mapping->bytes = 0;
}

static void give_back(ty_gpu *gpu, ty_mapping *mapping)
{
    empty_out(gpu, mapping);
    if (mapping->kept)
        gpu->cu->cuMemRelease(mapping->kept);
    if (mapping->host)
        ty_shared_memory_unmap(mapping->host, mapping->reach);
    else if (mapping->address)
        gpu->cu->cuMemAddressFree((CUdeviceptr)mapping->address, mapping->reach);
    *mapping = (ty_mapping){0};
}

/* A vacant mapping has one granule of memory, over and over. */
static ty_status back_with(ty_gpu *gpu, CUmemGenericAllocationHandle handle, uint64_t bytes,
                           ty_mapping *mapping)
{
    CUmemAccessDesc access = {location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr address = (CUdeviceptr)mapping->address;
    if (!address)
        TY_TRY(TY_CU(gpu, cuMemAddressReserve(&address, mapping->reach, gpu->device.granule, 0, 0),
                     "reserving addresses"));
    mapping->address = (uint8_t *)address;
    uint64_t step = mapping->is_vacant ? gpu->device.granule : bytes;
    for (uint64_t at = 0; at < bytes; at += step) {
        TY_TRY(TY_CU(gpu, cuMemMap(address + at, step, 0, handle, 0), "mapping shared memory"));
        mapping->bytes = at + step;
        TY_TRY(
            TY_CU(gpu, cuMemSetAccess(address + at, step, &access, 1), "asking for peer access"));
    }
    return TY_OK;
}

static ty_status pin(ty_gpu *gpu, uint64_t bytes, ty_mapping *mapping)
{
    CUdeviceptr address = 0;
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

static ty_status zero(ty_gpu *gpu, CUdeviceptr address, uint64_t bytes)
{
    TY_TRY(TY_CU(gpu, cuMemsetD8Async(address, 0, bytes, gpu->stream), "clearing memory"));
    return TY_CU(gpu, cuStreamSynchronize(gpu->stream), "clearing memory");
}

/* The owner keeps the handle: a name is good only that long, and it can map the memory again. */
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
    TY_TRY(TY_CU(gpu, cuMemCreate(&handle, bytes, &properties, 0), "allocating shared memory"));
    mapping->kept = handle;
    TY_TRY(TY_CU(gpu,
                 cuMemExportToShareableHandle(named ? (void *)&mapping->name : fd, handle,
                                              properties.requestedHandleTypes, 0),
                 "exporting memory"));
    gpu->device.has_made_name |= named;
    TY_TRY(back_with(gpu, handle, bytes, mapping));
    return zero(gpu, (CUdeviceptr)mapping->address, bytes);
}

/* The mapping alone keeps the memory alive. */
static ty_status map_from_device(ty_gpu *gpu, uint64_t bytes, void *shareable,
                                 CUmemAllocationHandleType type, ty_mapping *mapping)
{
    CUmemGenericAllocationHandle handle = 0;
    TY_TRY(TY_CU(gpu, cuMemImportFromShareableHandle(&handle, shareable, type),
                 "importing a peer's memory"));
    ty_status status = back_with(gpu, handle, bytes, mapping);
    gpu->cu->cuMemRelease(handle);
    return status;
}

static ty_status map_from_host(ty_gpu *gpu, uint64_t bytes, int fd, ty_mapping *mapping)
{
    TY_TRY(ty_shared_memory_map_within(fd, bytes, mapping->reach, &mapping->host));
    return pin(gpu, bytes, mapping);
}

static ty_status create_piece(ty_gpu *gpu, int32_t memory, uint64_t bytes, ty_mapping *mapping,
                              int *fd)
{
    if (memory != TY_MEMORY_HOST)
        return create_on_device(gpu, memory, bytes, mapping, fd);
    TY_TRY(ty_shared_memory_create(bytes, fd));
    return map_from_host(gpu, bytes, *fd, mapping);
}

/* ---- New memory at an old address ---- */

/* Puts `source`'s memory, which the GPU has not mapped, at the addresses of `mapping`. */
static ty_status put(ty_gpu *gpu, const ty_mapping *source, ty_mapping *mapping)
{
    empty_out(gpu, mapping);
    mapping->is_vacant = source->is_vacant;
    if (!mapping->host)
        return back_with(gpu, source->kept, source->bytes, mapping);
    TY_TRY(ty_shared_memory_map_again(source->host, source->bytes, mapping->reach, &mapping->host));
    return pin(gpu, source->bytes, mapping);
}

/* Kernels load from their own window before they know that the group has failed, and graphs may be
 * replayed at any time. So the addresses get their old memory back if the new cannot go there.
 * `next` says how to map the memory of `fresh`, which is left with the old. */
static ty_status swap_in(ty_gpu *gpu, ty_mapping next, ty_mapping *fresh, ty_mapping *mapping)
{
    ty_mapping old = {
        .bytes = mapping->bytes, .kept = mapping->kept, .is_vacant = mapping->is_vacant};
    if (mapping->host && old.bytes)
        TY_TRY(ty_shared_memory_map_again(mapping->host, old.bytes, old.bytes, &old.host));
    empty_out(gpu, fresh);
    ty_error error;
    ty_error_keep(&error, put(gpu, &next, mapping));
    bool is_backed = error.status == TY_OK || (old.bytes && put(gpu, &old, mapping) == TY_OK);
    if (old.host)
        ty_shared_memory_unmap(old.host, old.bytes);
    if (!is_backed)
        return ty_fail(error.status, -1,
                       "%s; nor can the old memory be mapped again, so the group's graphs would "
                       "fault until a recovery succeeds",
                       error.message);
    if (error.status != TY_OK)
        return ty_error_raise(&error);
    fresh->kept = old.kept;
    mapping->kept = next.kept;
    mapping->name = next.name;
    return TY_OK;
}

static ty_status copy(ty_gpu *gpu, void *to, const void *from, uint64_t bytes)
{
    TY_TRY(TY_CU(gpu, cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu->stream),
                 "copying"));
    return TY_CU(gpu, cuStreamSynchronize(gpu->stream), "copying");
}

/* The new memory is first mapped elsewhere, so a lack of memory leaves the old untouched. */
static ty_status replace(ty_gpu *gpu, int32_t memory, uint64_t bytes, bool keeps_contents,
                         ty_mapping *mapping, int *fd)
{
    ty_mapping fresh = {.reach = bytes};
    ty_status status = create_piece(gpu, memory, bytes, &fresh, fd);
    if (status == TY_OK && keeps_contents)
        status = copy(gpu, fresh.address, mapping->address, bytes);
    if (status == TY_OK)
        status = swap_in(gpu, fresh, &fresh, mapping);
    give_back(gpu, &fresh);
    return status;
}

/* ---- The back end's entries ---- */

/* Ends one that has tried to fill a new mapping. */
static ty_status leave_with(ty_gpu *gpu, CUcontext theirs, ty_status status, ty_mapping *mapping)
{
    if (status != TY_OK)
        give_back(gpu, mapping);
    return ty_gpu_leave(gpu, theirs, status);
}

static ty_status hand_over(ty_status status, int made, int *fd)
{
    if (status == TY_OK)
        *fd = made;
    else if (made >= 0)
        close(made);
    return status;
}

ty_status ty_gpu_create(ty_device *device, int32_t memory, uint64_t bytes, uint64_t reach,
                        ty_mapping *mapping, int *fd)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    int made = -1;
    ty_status status;
    if (mapping->address) {
        status = ty_gpu_leave(gpu, theirs, replace(gpu, memory, bytes, false, mapping, &made));
    } else {
        mapping->reach = reach;
        status = leave_with(gpu, theirs, create_piece(gpu, memory, bytes, mapping, &made), mapping);
    }
    return hand_over(status, made, fd);
}

ty_status ty_gpu_move(ty_device *device, int32_t memory, ty_mapping *mapping, int *fd)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    int made = -1;
    ty_status status = mapping->bytes ? replace(gpu, memory, mapping->bytes, true, mapping, &made)
                                      : ty_fail(TY_SYSTEM, -1, "its memory has been lost");
    return hand_over(ty_gpu_leave(gpu, theirs, status), made, fd);
}

/* Where nothing is mapped, a graph that is launched by mistake would ruin the whole context. */
ty_status ty_gpu_vacate(ty_device *device, ty_mapping *mapping)
{
    if (mapping->host || mapping->is_vacant)
        return TY_OK;
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    ty_mapping zeros = {.reach = device->granule};
    int unused = -1;
    ty_status status = create_on_device(gpu, TY_MEMORY_DEVICE, device->granule, &zeros, &unused);
    if (unused >= 0)
        close(unused);
    ty_mapping next = {.bytes = mapping->bytes, .kept = zeros.kept, .is_vacant = true};
    if (status == TY_OK)
        status = swap_in(gpu, next, &zeros, mapping);
    give_back(gpu, &zeros);
    return ty_gpu_leave(gpu, theirs, status);
}

ty_status ty_gpu_map(ty_device *device, int32_t memory, uint64_t bytes, int fd, ty_mapping *mapping)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    *mapping = (ty_mapping){.reach = bytes};
    ty_status status = memory == TY_MEMORY_HOST
                           ? map_from_host(gpu, bytes, fd, mapping)
                           : map_from_device(gpu, bytes, (void *)(intptr_t)fd, SHARED_AS, mapping);
    return leave_with(gpu, theirs, status, mapping);
}

ty_status ty_gpu_map_named(ty_device *device, uint64_t bytes, const ty_memory_name *name,
                           ty_mapping *mapping)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    *mapping = (ty_mapping){.reach = bytes};
    return leave_with(gpu, theirs, map_from_device(gpu, bytes, (void *)name, NAMED_AS, mapping),
                      mapping);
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

/* Another thread may be capturing a graph, which a wait for any stream would otherwise spoil. */
ty_status ty_gpu_copy(ty_device *device, void *to, const void *from, uint64_t bytes)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    gpu->cu->cuThreadExchangeStreamCaptureMode(&mode);
    ty_status status = copy(gpu, to, from, bytes);
    gpu->cu->cuThreadExchangeStreamCaptureMode(&mode);
    return ty_gpu_leave(gpu, theirs, status);
}

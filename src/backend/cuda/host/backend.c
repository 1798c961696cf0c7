/* The CUDA back end: opening a GPU, keeping a rank's kernels in order, and closing it again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/host/gpu.h"
#include "backend/cuda/host/nvlink.h"
#include "backend/cuda/transfer_launch.h"

#define NAME_OF(kernel) #kernel,
#define NET_NAME_OF(kernel) #kernel "_net",
#define TRANSFER_NAME_OF(kernel, step) #kernel,
static const char *const kernel_names[TY_KERNEL_COUNT] = {TY_KERNELS(NAME_OF)};
static const char *const net_names[TY_KERNEL_COUNT] = {TY_KERNELS(NET_NAME_OF)};
static const char *const small_names[TY_SMALL_KERNEL_COUNT] = {TY_SMALL_KERNELS(NAME_OF)};
static const char *const transfer_names[TY_STEP_COPY] = {TY_TRANSFER_KERNELS(TRANSFER_NAME_OF)};

static int32_t attribute(const ty_gpu *gpu, CUdevice_attribute which)
{
    int value = 0;
    gpu->cu->cuDeviceGetAttribute(&value, which, gpu->handle);
    return value;
}

static void set_path(ty_gpu *gpu, bool bulk)
{
    gpu->launch.bulk = bulk;
    (void)snprintf(gpu->device.info.path, sizeof gpu->device.info.path, bulk ? "bulk" : "vector");
}

ty_status ty_gpu_describe(ty_gpu *gpu, int32_t index)
{
    ty_device_info *info = &gpu->device.info;
    int count = 0;
    size_t memory = 0;
    CUuuid uuid;
    TY_TRY(ty_driver_open(&gpu->cu));
    TY_TRY(TY_CU(gpu, cuDeviceGetCount(&count), "counting GPUs"));
    if (index < 0 || index >= count)
        return ty_fail(TY_UNAVAILABLE, -1,
                       "there is no GPU %d: this process sees %d (check CUDA_VISIBLE_DEVICES)",
                       index, count);
    TY_TRY(TY_CU(gpu, cuDeviceGet(&gpu->handle, index), "finding the GPU"));
    TY_TRY(
        TY_CU(gpu, cuDeviceGetName(info->name, sizeof info->name, gpu->handle), "naming the GPU"));
    TY_TRY(TY_CU(gpu, cuDeviceGetUuid(&uuid, gpu->handle), "identifying the GPU"));
    TY_TRY(TY_CU(gpu, cuDeviceTotalMem(&memory, gpu->handle), "sizing the GPU"));
    int32_t major = attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    if (major < 8)
        return ty_fail(
            TY_UNAVAILABLE, -1,
            "GPU %d (%s) has compute capability %d.%d, and 8.0 is the least: use a newer "
            "GPU, or the CPU",
            index, info->name, major, attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    memcpy(gpu->device.identity, uuid.bytes, sizeof gpu->device.identity);
    (void)snprintf(gpu->device.bus, sizeof gpu->device.bus, "%04x:%02x:%02x.0",
                   (uint16_t)attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                   (uint8_t)attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                   (uint8_t)attribute(gpu, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID));
    info->size = sizeof *info;
    info->sms = attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info->memory_bytes = memory;
    set_path(gpu, major >= 9);
    return TY_OK;
}

static ty_status query(int32_t index, ty_device_info *info)
{
    ty_gpu gpu = {0};
    TY_TRY(ty_gpu_describe(&gpu, index));
    *info = gpu.device.info;
    info->link_gbs = ty_nvlink_gbs(gpu.device.identity);
    return TY_OK;
}

/* Touching each kernel loads it now. Loading one later could wait for another that is waiting. */
static ty_status load_kernel(ty_gpu *gpu, CUmodule module, const char *name, CUfunction *kernel)
{
    const char *doing = "loading the kernels";
    int threads = 0;
    TY_TRY(TY_CU(gpu, cuModuleGetFunction(kernel, module, name), doing));
    TY_TRY(TY_CU(gpu,
                 cuFuncSetAttribute(*kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    gpu->shared_bytes),
                 doing));
    TY_TRY(TY_CU(gpu,
                 cuFuncGetAttribute(&threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, *kernel),
                 doing));
    gpu->warps = TY_MIN(gpu->warps, threads / 32);
    return TY_OK;
}

static ty_status load_kernels(ty_gpu *gpu)
{
    const char *doing = "loading the kernels";
    int architecture = 0;
    gpu->warps = TY_MAX_WARPS;
    gpu->shared_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    TY_TRY(ty_gpu_hold_modules(gpu));
    for (int i = 0; i < TY_KERNEL_COUNT; i++)
        TY_TRY(load_kernel(gpu, gpu->module, (gpu->one_island ? kernel_names : net_names)[i],
                           &gpu->kernels[i]));
    for (int i = 0; gpu->one_island && i < TY_SMALL_KERNEL_COUNT; i++)
        TY_TRY(load_kernel(gpu, gpu->small_module, small_names[i], &gpu->small_kernels[i]));
    for (int i = 0; i < TY_STEP_COPY; i++)
        TY_TRY(
            load_kernel(gpu, gpu->transfer_module, transfer_names[i], &gpu->transfer_kernels[i]));
    TY_TRY(TY_CU(gpu,
                 cuFuncGetAttribute(&architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, gpu->kernels[0]),
                 doing));
    gpu->starts_early = architecture >= 90;
    set_path(gpu, architecture >= 90 && !(gpu->path && strcmp(gpu->path, "vector") == 0));
    if (gpu->path && strcmp(gpu->path, gpu->device.info.path) != 0)
        return ty_fail(TY_UNAVAILABLE, -1, "%s has no path \"%s\"", gpu->device.info.name,
                       gpu->path);
    return TY_OK;
}

static ty_status capture_of(ty_gpu *gpu, CUstream stream, bool *capturing, cuuint64_t *capture)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    TY_TRY(TY_CU(gpu, cuStreamGetCaptureInfo(stream, &state, capture, NULL, NULL, NULL),
                 "using this stream"));
    *capturing = state != CU_STREAM_CAPTURE_STATUS_NONE;
    return TY_OK;
}

static ty_status set_up(ty_gpu *gpu, const ty_group_options *options, const ty_hooks *hooks)
{
    const char *doing = "creating a group";
    bool capturing = false;
    cuuint64_t capture = 0;
    void *report = NULL;
    TY_TRY(capture_of(gpu, options->stream, &capturing, &capture));
    if (capturing)
        return ty_driver_check(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, doing);
    TY_TRY(
        TY_CU(gpu, cuMemHostAlloc(&report, sizeof(ty_report), CU_MEMHOSTALLOC_DEVICEMAP), doing));
    gpu->device.report = memset(report, 0, sizeof(ty_report));
    TY_TRY(TY_CU(gpu, cuStreamCreate(&gpu->stream, CU_STREAM_NON_BLOCKING), doing));
    TY_TRY(TY_CU(gpu, cuEventCreate(&gpu->eager.event, CU_EVENT_DISABLE_TIMING), doing));
    TY_TRY(TY_CU(gpu, cuEventCreate(&gpu->captured.event, CU_EVENT_DISABLE_TIMING), doing));
    gpu->device.granule = ty_gpu_granule(gpu);
    gpu->take_turns = hooks->take_turns;
    gpu->path = hooks->path;
    return TY_OK;
}

static void close_gpu(ty_device *device)
{
    ty_gpu *gpu = (ty_gpu *)device;
    if (gpu->context) {
        CUcontext theirs = ty_gpu_enter(gpu);
        if (gpu->launch.scratch)
            ty_gpu_release(device, gpu->launch.scratch);
        ty_gpu_drop_modules(gpu);
        if (gpu->captured.event)
            gpu->cu->cuEventDestroy(gpu->captured.event);
        if (gpu->eager.event)
            gpu->cu->cuEventDestroy(gpu->eager.event);
        if (gpu->stream)
            gpu->cu->cuStreamDestroy(gpu->stream);
        if (device->report)
            gpu->cu->cuMemFreeHost(device->report);
        ty_gpu_leave(gpu, theirs, TY_OK);
        gpu->cu->cuDevicePrimaryCtxRelease(gpu->handle);
    }
    free(gpu);
}

static ty_status open_gpu(const ty_group_options *options, const ty_hooks *hooks,
                          ty_device **device)
{
    ty_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a group");
    ty_status status = ty_gpu_describe(gpu, options->device_index);
    if (status == TY_OK)
        status =
            TY_CU(gpu, cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle), "opening the GPU");
    if (status == TY_OK) {
        CUcontext theirs = ty_gpu_enter(gpu);
        status = ty_gpu_leave(gpu, theirs, set_up(gpu, options, hooks));
    }
    if (status == TY_OK)
        *device = &gpu->device;
    else
        close_gpu(&gpu->device);
    return status;
}

static ty_status start(ty_device *device, const ty_rank_context *ctx, int32_t sharers,
                       int32_t colocated, int32_t *sms)
{
    ty_gpu *gpu = (ty_gpu *)device;
    gpu->share = gpu->take_turns ? device->info.sms : device->info.sms / sharers;
    if (gpu->share > 2 &&
        gpu->share < device->info.sms) /* SMs come in pairs, which MPS does not split */
        gpu->share -= gpu->share % 2;
    if (gpu->share == 0)
        return ty_fail(TY_INVALID, -1,
                       "%d ranks share a GPU with %d SMs, and each needs one: use more GPUs",
                       sharers, device->info.sms);
    *sms = gpu->share;
    gpu->colocated = colocated;
    gpu->one_island = !ty_route(ctx);
    gpu->crosses_link = colocated < ctx->map.ranks || device->has_host_windows;
    CUcontext theirs = ty_gpu_enter(gpu);
    TY_TRY(ty_gpu_leave(gpu, theirs, load_kernels(gpu)));
    return ty_gpu_prepare_launches(gpu, &ctx->map);
}

/* A step on another stream than the last waits for it. Events cannot cross the edge of a capture,
 * so eager and captured steps form separate chains. */
static ty_status follow_last_launch(ty_gpu *gpu, CUstream stream, ty_last_launch **found,
                                    cuuint64_t *capture)
{
    bool capturing = false;
    TY_TRY(capture_of(gpu, stream, &capturing, capture));
    ty_last_launch *last = *found = capturing ? &gpu->captured : &gpu->eager;
    /* The per-thread stream's handle means another stream in each thread. */
    bool elsewhere = last->stream != stream || stream == CU_STREAM_PER_THREAD;
    if (last->recorded && elsewhere && (!capturing || last->capture == *capture))
        TY_TRY(TY_CU(gpu, cuStreamWaitEvent(stream, last->event, 0), "ordering calls"));
    return TY_OK;
}

static ty_status record_last_launch(ty_gpu *gpu, CUstream stream, ty_last_launch *last,
                                    cuuint64_t capture, bool more)
{
    *last = (ty_last_launch){last->event, stream, capture, !more};
    return more ? TY_OK : TY_CU(gpu, cuEventRecord(last->event, stream), "ordering calls");
}

static ty_status run_in_order(ty_gpu *gpu, int step, const void *job, CUstream stream, bool more)
{
    ty_last_launch *last = NULL;
    cuuint64_t capture = 0;
    TY_TRY(follow_last_launch(gpu, stream, &last, &capture));
    TY_TRY(ty_gpu_launch(gpu, step, job, stream, more));
    return record_last_launch(gpu, stream, last, capture, more);
}

static ty_status transfer_in_order(ty_gpu *gpu, ty_transfer_step step, const ty_transfer_job *job,
                                   CUstream stream, bool more)
{
    ty_last_launch *last = NULL;
    cuuint64_t capture = 0;
    TY_TRY(follow_last_launch(gpu, stream, &last, &capture));
    TY_TRY(ty_gpu_launch_transfer(gpu, step, job, stream));
    return record_last_launch(gpu, stream, last, capture, more);
}

static ty_status run(ty_device *device, ty_step step, const void *job, void *stream, bool more)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs, run_in_order(gpu, (int)step, job, stream, more));
}

static ty_status transfer(ty_device *device, ty_transfer_step step, const ty_transfer_job *job,
                          void *stream, bool more)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs, transfer_in_order(gpu, step, job, stream, more));
}

/* The close message frees any peer on this GPU that waits for this rank, so synchronising, which
 * also covers graphs that the caller launched, waits for nobody. */
static void stop(ty_device *device, const ty_rank_context *ctx)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    __atomic_store_n(&device->report->abort, 1, __ATOMIC_RELAXED);
    run_in_order(gpu, TY_STEP_NOTIFY_CLOSE, ctx, gpu->stream, true);
    gpu->cu->cuCtxSynchronize();
    ty_gpu_leave(gpu, theirs, TY_OK);
}

static ty_status is_capturing(ty_device *device, void *stream, bool *capturing)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    cuuint64_t capture = 0;
    return ty_gpu_leave(gpu, theirs, capture_of(gpu, stream, capturing, &capture));
}

static ty_status is_idle(ty_device *device, void *stream, bool *idle)
{
    ty_gpu *gpu = (ty_gpu *)device;
    CUcontext theirs = ty_gpu_enter(gpu);
    CUresult result = gpu->cu->cuStreamQuery(stream);
    *idle = result == CUDA_SUCCESS;
    if (result == CUDA_ERROR_NOT_READY)
        result = CUDA_SUCCESS;
    return ty_gpu_leave(gpu, theirs, ty_driver_check(result, "waiting for a stream"));
}

static void *enter(ty_device *device)
{
    return ty_gpu_enter((ty_gpu *)device);
}

static void leave(ty_device *device, void *previous)
{
    (void)ty_gpu_leave((ty_gpu *)device, previous, TY_OK);
}

const ty_backend ty_cuda_backend = {
    .chunking = {.batch_tokens = TY_SMALL_BATCH,
                 .chunk_tokens = {128, 128},
                 .ring_tokens = {2048, 2048}},
    .memories = {TY_MEMORY_DEVICE, TY_MEMORY_HOST},
    .query = query,
    .open = open_gpu,
    .start = start,
    .stop = stop,
    .restart = ty_gpu_restart,
    .close = close_gpu,
    .create = ty_gpu_create,
    .move = ty_gpu_move,
    .vacate = ty_gpu_vacate,
    .map = ty_gpu_map,
    .map_named = ty_gpu_map_named,
    .unmap = ty_gpu_unmap,
    .allocate = ty_gpu_allocate,
    .release = ty_gpu_release,
    .copy = ty_gpu_copy,
    .run = run,
    .transfer = transfer,
    .enter = enter,
    .leave = leave,
    .is_capturing = is_capturing,
    .is_idle = is_idle,
};

/* The GPU's table. It has no kernels, so it runs on anything that implements the driver API. */
#include "rig/device_cuda.h"

#include <inttypes.h>
#include <pthread.h>

#include "backend/cuda/host/driver.h"
#include "rig/ranks.h"

/* What the library itself has no use for. */
#define EXTRA_FUNCTIONS(X)                                                                         \
    X(cuEventSynchronize, 2000)                                                                    \
    X(cuEventElapsedTime, 2000)                                                                    \
    X(cuLaunchHostFunc, 10000)                                                                     \
    X(cuStreamBeginCapture, 10010)                                                                 \
    X(cuStreamEndCapture, 10000)                                                                   \
    X(cuGraphInstantiateWithFlags, 11040)                                                          \
    X(cuGraphUpload, 11010)                                                                        \
    X(cuGraphLaunch, 10000)                                                                        \
    X(cuGraphDestroy, 10000)                                                                       \
    X(cuGraphExecDestroy, 10000)

static const ty_driver *driver;
static struct {
    EXTRA_FUNCTIONS(TY_DRIVER_FIELD)
} extra;
static const char *missing;

#define CALL(table, name, ...)                                                                     \
    rig_require(ty_driver_check((table)->name(__VA_ARGS__), #name), "CUDA")

static void *allocate(uint64_t bytes)
{
    CUdeviceptr memory = 0;
    if (ty_driver_check(driver->cuMemAlloc(&memory, bytes ? bytes : 1), "cuMemAlloc") != TY_OK)
        rig_fail("cannot allocate %" PRIu64 " bytes on the GPU: %s", bytes, ty_error_message());
    return (void *)(uintptr_t)memory;
}

static void release(void *memory)
{
    if (memory)
        CALL(driver, cuMemFree, (uintptr_t)memory);
}

static void *allocate_pinned(uint64_t bytes)
{
    void *memory = NULL;
    CALL(driver, cuMemHostAlloc, &memory, bytes ? bytes : 1,
         CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    return memory;
}

static void release_pinned(void *memory)
{
    if (memory)
        CALL(driver, cuMemFreeHost, memory);
}

static void *stream_create(void)
{
    CUstream stream = NULL;
    CALL(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
}

static void stream_destroy(void *stream)
{
    CALL(driver, cuStreamDestroy, stream);
}

static void synchronize(void *stream)
{
    CALL(driver, cuStreamSynchronize, stream);
}

static void drain(void)
{
    (void)driver->cuCtxSynchronize();
}

static void copy(void *to, const void *from, uint64_t bytes, void *stream)
{
    if (bytes)
        CALL(driver, cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, bytes, stream);
}

static void fill(void *to, uint8_t byte, uint64_t bytes, void *stream)
{
    if (bytes)
        CALL(driver, cuMemsetD8Async, (uintptr_t)to, byte, bytes, stream);
}

static void CUDA_CB nap(void *nanoseconds)
{
    rig_sleep((double)(uintptr_t)nanoseconds * 1e-9);
}

static void delay(double seconds, void *stream)
{
    CALL(&extra, cuLaunchHostFunc, stream, nap, (void *)(uintptr_t)(seconds * 1e9));
}

static rig_event *event_create(void)
{
    CUevent event = NULL;
    CALL(driver, cuEventCreate, &event, CU_EVENT_DEFAULT);
    return (rig_event *)event;
}

static void event_destroy(rig_event *event)
{
    CALL(driver, cuEventDestroy, (CUevent)event);
}

static void record(rig_event *event, void *stream)
{
    CALL(driver, cuEventRecord, (CUevent)event, stream);
}

static void wait_for(rig_event *event, void *stream)
{
    CALL(driver, cuStreamWaitEvent, stream, (CUevent)event, 0);
}

static double seconds_between(rig_event *start, rig_event *end)
{
    float milliseconds = 0;
    CALL(&extra, cuEventSynchronize, (CUevent)start);
    CALL(&extra, cuEventSynchronize, (CUevent)end);
    CALL(&extra, cuEventElapsedTime, &milliseconds, (CUevent)start, (CUevent)end);
    return milliseconds * 1e-3;
}

static void capture_begin(void *stream)
{
    CALL(&extra, cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static rig_graph *capture_end(void *stream)
{
    CUgraph graph = NULL;
    CUgraphExec ready = NULL;
    CALL(&extra, cuStreamEndCapture, stream, &graph);
    CALL(&extra, cuGraphInstantiateWithFlags, &ready, graph, 0);
    CALL(&extra, cuGraphDestroy, graph);
    /* Otherwise the first launch would allocate, while other ranks' kernels wait for it. */
    CALL(&extra, cuGraphUpload, ready, stream);
    synchronize(stream);
    return (rig_graph *)ready;
}

static void graph_launch(rig_graph *graph, void *stream)
{
    CALL(&extra, cuGraphLaunch, (CUgraphExec)graph, stream);
}

static void graph_destroy(rig_graph *graph)
{
    CALL(&extra, cuGraphExecDestroy, (CUgraphExec)graph);
}

static const rig_device cuda = {
    .kind = TY_DEVICE_CUDA,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .synchronize = synchronize,
    .drain = drain,
    .copy = copy,
    .fill = fill,
    .delay = delay,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .record = record,
    .wait = wait_for,
    .seconds_between = seconds_between,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};

static void *find(const char *name, int version)
{
    void *function = ty_driver_function(name, version);
    if (!function)
        missing = name;
    return function;
}

static void load(void)
{
    (void)ty_driver_open(&driver); /* it is open already */
#define FIND(name, version) extra.name = (PFN_##name##_v##version)find(#name, version);
    EXTRA_FUNCTIONS(FIND)
}

const rig_device *rig_cuda_open(int32_t index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const ty_driver *opened = NULL;
    rig_require(ty_driver_open(&opened), "opening the CUDA driver");
    pthread_once(&once, load);
    if (missing)
        rig_fail("the CUDA driver has no %s", missing);

    CUdevice device = 0;
    CUcontext context = NULL;
    CALL(driver, cuDeviceGet, &device, index);
    CALL(driver, cuDevicePrimaryCtxRetain, &context, device);
    CALL(driver, cuCtxSetCurrent, context);
    return &cuda;
}

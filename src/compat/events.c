#include "compat/events.h"

#ifdef TY_HAS_CUDA
#include <pthread.h>

#include "backend/cuda/host/gpu.h"

#define DOING "ordering streams"
#define MOST_SPARES 32

/* Making an event and destroying it take longer than recording it. One can be recorded again at
 * once, since a stream waits for the point that the event had when it was told to. */
static struct {
    pthread_mutex_t lock;
    int32_t count;
    ty_gpu_event events[MOST_SPARES];
} spares = {.lock = PTHREAD_MUTEX_INITIALIZER};

static CUevent take_spare(int32_t index)
{
    CUevent found = NULL;
    pthread_mutex_lock(&spares.lock);
    for (int32_t i = spares.count - 1; i >= 0 && !found; i--) {
        if (spares.events[i].index != index)
            continue;
        found = spares.events[i].handle;
        spares.events[i] = spares.events[--spares.count];
    }
    pthread_mutex_unlock(&spares.lock);
    return found;
}

static bool keep_spare(const ty_gpu_event *event)
{
    pthread_mutex_lock(&spares.lock);
    bool keeps = !event->captured && spares.count < MOST_SPARES;
    if (keeps)
        spares.events[spares.count++] = *event;
    pthread_mutex_unlock(&spares.lock);
    return keeps;
}

static ty_status record(const ty_standalone *opened, ty_gpu_event *event, CUstream stream)
{
    const ty_gpu *gpu = &opened->gpu;
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    TY_TRY(TY_CU(gpu, cuStreamGetCaptureInfo(stream, &state, &capture, NULL, NULL, NULL), DOING));
    CUevent made = take_spare(opened->index);
    if (!made)
        TY_TRY(TY_CU(gpu, cuEventCreate(&made, CU_EVENT_DISABLE_TIMING), DOING));
    *event = (ty_gpu_event){made, opened->index, state != CU_STREAM_CAPTURE_STATUS_NONE};
    return TY_CU(gpu, cuEventRecord(made, stream), DOING);
}

ty_status ty_gpu_event_record(ty_gpu_event *event, int32_t index, void *stream)
{
    const ty_standalone *opened = NULL;
    *event = (ty_gpu_event){0};
    TY_TRY(ty_gpu_find_context(index, &opened));
    CUcontext theirs = ty_gpu_enter(&opened->gpu);
    return ty_gpu_leave(&opened->gpu, theirs, record(opened, event, stream));
}

ty_status ty_gpu_event_wait(const ty_gpu_event *event, int32_t index, void *stream)
{
    const ty_standalone *opened = NULL;
    TY_TRY(ty_gpu_find_context(index, &opened));
    const ty_gpu *gpu = &opened->gpu;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs,
                        TY_CU(gpu, cuStreamWaitEvent(stream, event->handle, 0), DOING));
}

void ty_gpu_event_destroy(ty_gpu_event *event)
{
    const ty_driver *cu = NULL;
    if (event->handle && !keep_spare(event) && ty_driver_open(&cu) == TY_OK)
        cu->cuEventDestroy(event->handle);
    *event = (ty_gpu_event){0};
}

#else

ty_status ty_gpu_event_record(ty_gpu_event *event, int32_t index, void *stream)
{
    (void)index, (void)stream;
    *event = (ty_gpu_event){0};
    return TY_OK;
}

ty_status ty_gpu_event_wait(const ty_gpu_event *event, int32_t index, void *stream)
{
    (void)event, (void)index, (void)stream;
    return TY_OK;
}

void ty_gpu_event_destroy(ty_gpu_event *event)
{
    (void)event;
}

#endif

ty_status ty_gpu_stream_follow(int32_t index, void *follower, void *leader)
{
    ty_gpu_event event;
    ty_status status = ty_gpu_event_record(&event, index, leader);
    if (status == TY_OK)
        status = ty_gpu_event_wait(&event, index, follower);
    ty_gpu_event_destroy(&event);
    return status;
}

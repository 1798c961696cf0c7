/* Streams, each an OS thread with a queue, and the events between them. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "emulator.h"

struct CUevent_st {
    CUevent next;
    CUcontext context;
    bool timed;
    emu_mark mark;
    emu_captured_mark captured;
    uint64_t ns;
};

/* Destroyed ones stay here, because queued work and graphs may still point at them. */
static CUstream streams;
static CUevent events;

uint64_t emu_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

emu_mark emu_end_of(CUstream stream)
{
    return (emu_mark){stream, stream->queued};
}

static bool has_passed(emu_mark mark)
{
    return !mark.stream || mark.stream->finished >= mark.position;
}

void emu_await(emu_mark mark)
{
    while (!has_passed(mark))
        pthread_cond_wait(&mark.stream->has_finished, &emu_lock);
}

void emu_await_everything(void)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        emu_await(emu_end_of(stream));
}

static void *serve(void *argument)
{
    CUstream stream = argument;
    prctl(PR_SET_NAME, "emulated stream");
    emu_reach_device_memory(true);
    LOCK_UNTIL_RETURN();
    while (stream->first || !stream->destroyed) {
        emu_work *work = stream->first;
        if (!work) {
            pthread_cond_wait(&stream->has_work, &emu_lock);
            continue;
        }
        emu_await(work->mark);
        if (work->run) {
            pthread_mutex_unlock(&emu_lock);
            work->run(work->payload);
            pthread_mutex_lock(&emu_lock);
        }
        stream->first = work->next;
        free(work);
        stream->finished++;
        pthread_cond_broadcast(&stream->has_finished);
    }
    return NULL;
}

CUstream emu_start_stream(CUcontext context, bool blocking)
{
    CUstream stream = emu_allocate(sizeof *stream);
    *stream = (struct CUstream_st){.next = streams,
                                   .context = context,
                                   .blocking = blocking,
                                   .has_work = PTHREAD_COND_INITIALIZER,
                                   .has_finished = PTHREAD_COND_INITIALIZER};
    streams = stream;
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        emu_fail("cannot start a thread for a stream");
    pthread_detach(thread);
    return stream;
}

void emu_end_stream(CUstream stream)
{
    stream->destroyed = true;
    pthread_cond_signal(&stream->has_work);
}

CUresult emu_find_stream(CUstream *stream)
{
    if (!*stream || *stream == CU_STREAM_LEGACY) {
        if (!emu_context->null_stream)
            emu_context->null_stream = emu_start_stream(emu_context, false);
        *stream = emu_context->null_stream;
    }
    REQUIRE(*stream != CU_STREAM_PER_THREAD, NOT_SUPPORTED);
    return (*stream)->destroyed ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

emu_work *emu_new_work(void (*run)(const void *), const void *payload, size_t bytes)
{
    emu_work *work = emu_allocate(sizeof *work + bytes);
    work->run = run;
    work->bytes = bytes;
    if (bytes)
        memcpy(work->payload, payload, bytes);
    return work;
}

void emu_enqueue(CUstream stream, emu_work *work)
{
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    pthread_cond_signal(&stream->has_work);
}

void emu_enqueue_wait(CUstream stream, emu_mark mark)
{
    emu_work *work = emu_new_work(NULL, NULL, 0);
    work->mark = mark;
    emu_enqueue(stream, work);
}

/* The null stream and the blocking streams of its context wait for each other. */
CUresult emu_order_with_null_stream(CUstream stream)
{
    CUstream null = stream->context->null_stream;
    if (stream->blocking && null && null->first)
        emu_enqueue_wait(stream, emu_end_of(null));
    for (CUstream other = streams; stream == null && other; other = other->next) {
        if (other->context != stream->context || !other->blocking)
            continue;
        if (other->capture)
            return emu_spoil_capture(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        if (other->first)
            emu_enqueue_wait(stream, emu_end_of(other));
    }
    return CUDA_SUCCESS;
}

CUresult emu_submit(CUstream stream, void (*run)(const void *), const void *payload, size_t bytes)
{
    TRY(emu_find_stream(&stream));
    if (stream->capture)
        return emu_capture(stream, emu_new_work(run, payload, bytes));
    TRY(emu_order_with_null_stream(stream));
    emu_enqueue(stream, emu_new_work(run, payload, bytes));
    return CUDA_SUCCESS;
}

CUresult emu_cuStreamCreate(CUstream *stream, unsigned flags)
{
    ENTER();
    *stream = emu_start_stream(emu_context, !(flags & CU_STREAM_NON_BLOCKING));
    return CUDA_SUCCESS;
}

CUresult emu_cuStreamDestroy(CUstream stream)
{
    ENTER();
    TRY(emu_find_stream(&stream));
    REQUIRE(stream != stream->context->null_stream, INVALID_HANDLE);
    emu_end_stream(stream);
    return CUDA_SUCCESS;
}

static CUresult find_stream_to_watch(CUstream *stream)
{
    TRY(emu_find_stream(stream));
    if ((*stream)->capture)
        return emu_spoil_capture((*stream)->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return emu_check_unsafe_call();
}

CUresult emu_cuStreamQuery(CUstream stream)
{
    ENTER();
    TRY(find_stream_to_watch(&stream));
    return stream->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult emu_cuStreamSynchronize(CUstream stream)
{
    ENTER();
    TRY(find_stream_to_watch(&stream));
    TRY(emu_order_with_null_stream(stream));
    emu_await(emu_end_of(stream));
    return CUDA_SUCCESS;
}

CUresult emu_cuCtxSynchronize(void)
{
    ENTER();
    TRY(emu_check_no_capture(emu_context));
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == emu_context)
            emu_await(emu_end_of(stream));
    return CUDA_SUCCESS;
}

typedef struct host_call {
    CUhostFn function;
    void *argument;
} host_call;

/* A stream's thread has no context, so the function cannot call the driver. Nor may a real one. */
static void call_host(const void *payload)
{
    const host_call *call = payload;
    emu_reach_device_memory(false);
    call->function(call->argument);
    emu_reach_device_memory(true);
}

CUresult emu_cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    ENTER();
    host_call call = {function, argument};
    return emu_submit(stream, call_host, &call, sizeof call);
}

/* ---- Events. ---- */

CUresult emu_cuEventCreate(CUevent *event, unsigned flags)
{
    ENTER();
    *event = emu_allocate(sizeof **event);
    **event = (struct CUevent_st){
        .next = events, .context = emu_context, .timed = !(flags & CU_EVENT_DISABLE_TIMING)};
    events = *event;
    return CUDA_SUCCESS;
}

CUresult emu_cuEventDestroy(CUevent event)
{
    ENTER();
    REQUIRE(event && event->context, INVALID_HANDLE);
    event->context = NULL;
    return CUDA_SUCCESS;
}

static void record_time(const void *payload)
{
    (*(const CUevent *)payload)->ns = emu_clock_ns();
}

CUresult emu_cuEventRecord(CUevent event, CUstream stream)
{
    ENTER();
    TRY(emu_find_stream(&stream));
    REQUIRE(event && event->context == stream->context, INVALID_HANDLE);
    event->captured = emu_capture_mark(stream);
    if (stream->capture)
        return CUDA_SUCCESS;
    TRY(emu_order_with_null_stream(stream));
    if (event->timed)
        emu_enqueue(stream, emu_new_work(record_time, &event, sizeof(CUevent)));
    event->mark = emu_end_of(stream);
    return CUDA_SUCCESS;
}

CUresult emu_cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    ENTER();
    TRY(emu_find_stream(&stream));
    REQUIRE(event && event->context, INVALID_HANDLE);
    REQUIRE(flags == 0, NOT_SUPPORTED);
    if (event->captured.id)
        return emu_capture_wait(stream, event->captured);
    if (stream->capture && event->mark.stream)
        return emu_spoil_capture(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    if (!has_passed(event->mark))
        emu_enqueue_wait(stream, event->mark);
    return CUDA_SUCCESS;
}

CUresult emu_cuEventSynchronize(CUevent event)
{
    ENTER();
    REQUIRE(event && event->context, INVALID_HANDLE);
    REQUIRE(!event->captured.id, CAPTURED_EVENT);
    TRY(emu_check_unsafe_call());
    emu_await(event->mark);
    return CUDA_SUCCESS;
}

CUresult emu_cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    ENTER();
    REQUIRE(!start->captured.id && !end->captured.id, CAPTURED_EVENT);
    REQUIRE(start->context && start->context == end->context, INVALID_HANDLE);
    REQUIRE(start->timed && end->timed && start->mark.stream && end->mark.stream, INVALID_HANDLE);
    REQUIRE(has_passed(start->mark) && has_passed(end->mark), NOT_READY);
    *milliseconds = (float)(int64_t)(end->ns - start->ns) / 1e6F;
    return CUDA_SUCCESS;
}

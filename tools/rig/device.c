/* Choosing a device, and the CPU's table. */
#include "rig/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rig/device_cuda.h"
#include "rig/ranks.h"

struct rig_event {
    double seconds;
};

static void *allocate(uint64_t bytes)
{
    void *memory = NULL;
    if (posix_memalign(&memory, 256, bytes ? bytes : 1) != 0) /* as a GPU aligns it */
        rig_fail("cannot allocate %" PRIu64 " bytes of host memory", bytes);
    return memory;
}

static void *stream_create(void)
{
    return NULL;
}

static void ignore_stream(void *stream)
{
    (void)stream;
}

static void drain(void)
{
}

static void copy(void *to, const void *from, uint64_t bytes, void *stream)
{
    (void)stream;
    if (bytes)
        memcpy(to, from, bytes);
}

static void fill(void *to, uint8_t byte, uint64_t bytes, void *stream)
{
    (void)stream;
    if (bytes)
        memset(to, byte, bytes);
}

static void delay(double seconds, void *stream)
{
    (void)stream;
    rig_sleep(seconds);
}

static rig_event *event_create(void)
{
    return rig_calloc(1, sizeof(rig_event));
}

static void event_destroy(rig_event *event)
{
    free(event);
}

static void record(rig_event *event, void *stream)
{
    (void)stream;
    event->seconds = rig_seconds();
}

static void wait_for(rig_event *event, void *stream)
{
    (void)event, (void)stream;
}

static double seconds_between(rig_event *start, rig_event *end)
{
    return end->seconds - start->seconds;
}

static const rig_device cpu = {
    .kind = TY_DEVICE_CPU,
    .allocate = allocate,
    .release = free,
    .allocate_pinned = allocate,
    .release_pinned = free,
    .stream_create = stream_create,
    .stream_destroy = ignore_stream,
    .synchronize = ignore_stream,
    .drain = drain,
    .copy = copy,
    .fill = fill,
    .delay = delay,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .record = record,
    .wait = wait_for,
    .seconds_between = seconds_between,
};

void rig_device_prepare(void)
{
    /* Streams that share a hardware queue wait for each other. There are 8 unless told, of 32. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
}

const rig_device *rig_device_open(int32_t kind, int32_t index)
{
    if (kind == TY_DEVICE_CPU)
        return &cpu;
#ifdef TY_HAS_CUDA
    return rig_cuda_open(index);
#else
    rig_fail("cannot open CUDA device %d: this build has no CUDA back end", index);
#endif
}

typedef struct probe {
    int32_t kind, index;
    ty_status status;
    ty_device_info info;
    char message[RIG_MESSAGE_BYTES];
} probe;

static void query(rig_rank *self)
{
    probe *p = self->argument;
    p->status = ty_device_query(p->kind, p->index, &p->info);
    if (p->status != TY_OK)
        (void)snprintf(p->message, sizeof p->message, "%s", ty_error_message());
}

ty_status rig_device_probe(int32_t kind, int32_t index, ty_device_info *info, char *message,
                           size_t message_bytes)
{
    probe *p = rig_share(sizeof *p);
    *p = (probe){.kind = kind, .index = index, .info = {.size = sizeof *info}};
    char failure[RIG_MESSAGE_BYTES];
    bool answered = rig_run(1, true, query, p, failure);
    ty_status status = answered ? p->status : TY_SYSTEM;
    (void)snprintf(message, message_bytes, "%s", answered ? p->message : failure);
    *info = p->info;
    rig_unshare(p, sizeof *p);
    return status;
}

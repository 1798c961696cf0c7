/* CUDA events for the deep_ep package, which uses two in each asynchronous call. PyTorch's take the
 * host several times as long. A stream is named with the index of its GPU. */
#ifndef TY_COMPAT_EVENTS_H
#define TY_COMPAT_EVENTS_H

#include <stdbool.h>

#include "tokenyard.h"

/* All zeros for none. A build without CUDA queues nothing on a GPU, so its events are all none. */
typedef struct ty_gpu_event {
    void *handle;
    int32_t index; /* of its GPU */
    bool captured; /* it belongs to the capture of a graph */
} ty_gpu_event;

/* Makes an event at the point that the stream has reached. Destroy it even if this fails. */
ty_status ty_gpu_event_record(ty_gpu_event *event, int32_t index, void *stream);

/* Makes the stream, but not the host, wait for that point. */
ty_status ty_gpu_event_wait(const ty_gpu_event *event, int32_t index, void *stream);

/* Both in one: `follower` waits for the point that `leader` has reached. */
ty_status ty_gpu_stream_follow(int32_t index, void *follower, void *leader);

/* Waits for nothing, and streams that wait for the event go on doing so. */
void ty_gpu_event_destroy(ty_gpu_event *event);

#endif

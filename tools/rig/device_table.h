/* Memory, streams, events and graphs, the same on a CPU and a GPU. Errors go to rig_fail.
 *
 * A CPU does everything at once, in the calling thread, and has no graphs.
 *
 * Ranks that are threads share one CUDA context. Functions marked "drains" may wait for every
 * kernel in it, so they deadlock if one of those waits for the caller: put a barrier, reached with
 * idle streams, on both sides. */
#ifndef RIG_DEVICE_TABLE_H
#define RIG_DEVICE_TABLE_H

#include "tokenyard.h"

typedef struct rig_event rig_event;
typedef struct rig_graph rig_graph;

typedef struct rig_device {
    int32_t kind; /* TY_DEVICE_* */

    /* All four drain. `pinned` is host memory whose copies are asynchronous. Neither is zeroed. */
    void *(*allocate)(uint64_t bytes);
    void (*release)(void *memory);
    void *(*allocate_pinned)(uint64_t bytes);
    void (*release_pinned)(void *memory);

    /* Streams never synchronise with the default one. They are what the library takes. */
    void *(*stream_create)(void);
    void (*stream_destroy)(void *stream);
    void (*synchronize)(void *stream);
    void (*drain)(void); /* waits for all streams; ignores errors, for use in on_failure */

    /* Any direction. Host memory that is not pinned may be copied only in an idle stream. */
    void (*copy)(void *to, const void *from, uint64_t bytes, void *stream);
    void (*fill)(void *to, uint8_t byte, uint64_t bytes, void *stream);
    /* Holds the stream up. A process runs all its delays in one thread, one after another. */
    void (*delay)(double seconds, void *stream);

    rig_event *(*event_create)(void);
    void (*event_destroy)(rig_event *event);
    void (*record)(rig_event *event, void *stream);
    /* Later work in `stream` waits for the event's latest record. In a capture, this is how other
     * streams fork from the capturing one and join it again. */
    void (*wait)(rig_event *event, void *stream);
    /* Waits for `end`. Both must have been recorded outside a capture. */
    double (*seconds_between)(rig_event *start, rig_event *end);

    /* NULL on a CPU. A capture binds only the calling thread. Ending and destroying drain. */
    void (*capture_begin)(void *stream);
    rig_graph *(*capture_end)(void *stream);
    void (*graph_launch)(rig_graph *graph, void *stream);
    void (*graph_destroy)(rig_graph *graph);
} rig_device;

#endif

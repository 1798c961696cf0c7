/* The interface between the host code, which checks arguments and builds jobs, and the back ends,
 * which run them. The rules that both back ends follow are in protocol/rules.h. Functions that
 * return a status have called ty_fail if it is not TY_OK. */
#ifndef TY_BACKEND_BACKEND_H
#define TY_BACKEND_BACKEND_H

#include "backend/hooks.h"
#include "protocol/transfer.h"

/* With this, GPUs on other hosts of an NVLink domain can map a piece of TY_MEMORY_FABRIC. */
typedef struct ty_memory_name {
    uint8_t bytes[64];
} ty_memory_name;

/* One rank's shareable memory, mapped into this process. */
typedef struct ty_mapping {
    uint8_t *address; /* for the device */
    void *host;       /* for the host; NULL if it lies on a GPU */
    uint64_t bytes;
    uint64_t kept, reach; /* the back end's */
    bool is_vacant;       /* likewise */
    ty_memory_name name;
} ty_mapping;

/* What opening a device yields. Each back end's own state starts with it. */
typedef struct ty_device {
    ty_device_info info;
    uint8_t identity[16];  /* equal for ranks that share a GPU; zero for a CPU */
    char bus[16];          /* a GPU's PCI address */
    uint64_t granule;      /* a GPU shares memory in multiples of this power of two; else zero */
    ty_report *report;     /* zeroed; the same address serves the host and the device */
    bool fuses;            /* once started: its receive steps accept a round that is `fused` */
    bool has_host_windows; /* set by the group before a start */
    bool has_made_name;    /* it could create a piece of TY_MEMORY_FABRIC */
    bool zero_copy; /* set by the group: the proxy accepts net/proxy/zero_copy.h's commands */
    /* Set by the group if the proxy has no core of its own. A CPU rank then polls it during calls.
     */
    struct ty_proxy *proxy;
} ty_device;

/* More kinds of TY_MEMORY_DEVICE. */
enum {
    TY_MEMORY_REACHABLE = TY_MEMORY_HOST + 1, /* for the NIC buffer: a NIC can reach it */
    TY_MEMORY_FABRIC,                         /* it is shared by name, and has no descriptor */
};

typedef enum ty_step {
    TY_STEP_DISPATCH_SEND,   /* these three take a ty_dispatch_job */
    TY_STEP_DISPATCH_COUNTS, /* answers in report->counts_results, even if the group has failed */
    TY_STEP_DISPATCH_RECEIVE,
    TY_STEP_COMBINE_SEND, /* these two take a ty_combine_job */
    TY_STEP_COMBINE_RECEIVE,
    TY_STEP_ACQUIRE, /* takes a ty_acquire_job */
    TY_STEPS
} ty_step;

typedef enum ty_transfer_step {
    TY_STEP_OPEN,   /* exchanges headers. The next six do nothing if those fail the round */
    TY_STEP_SUM,    /* all ranks' terms of this one's shard */
    TY_STEP_SPREAD, /* shards to their holders on other islands */
    TY_STEP_SYNC,   /* until the neighbours have come as far */
    TY_STEP_PULL,   /* shards from the neighbours that hold them */
    TY_STEP_PUSH,   /* originals to their replicas */
    TY_STEP_ADD,    /* replicas to their originals */
    TY_STEP_CLOSE,
    TY_STEP_EXPECT, /* until a message begins to come; only for a device that is not synchronous */
    TY_STEP_PASS,   /* a message each way, or one of them */
    TY_STEP_LOOKUP,
    TY_STEP_COPY, /* by the copy engine; reads only the job's `copy` */
} ty_transfer_step;

typedef struct ty_backend {
    bool synchronous; /* a step has finished when `run` returns */
    ty_chunking chunking;
    int32_t memories[2]; /* the TY_MEMORY_* to try, best first; zero for none */

    ty_status (*query)(int32_t index, ty_device_info *info);
    /* Keeps what it needs of the options. */
    ty_status (*open)(const ty_group_options *options, const ty_hooks *hooks, ty_device **device);
    /* Readies the steps, once the map is known and the windows exist. `sharers` counts the ranks on
     * this device; `colocated`, which is the same on all ranks, may set the chunking. Gives the
     * most SMs that one of this rank's kernels may use. */
    ty_status (*start)(ty_device *device, const ty_rank_context *ctx, int32_t sharers,
                       int32_t colocated, int32_t *sms);
    /* After a start, before anything is unmapped: ends this rank's waits, lets its steps finish,
     * and leaves ty_notice_closed with its peers unless the group had failed. */
    void (*stop)(ty_device *device, const ty_rank_context *ctx);
    /* After a stop: forgets whatever an abandoned step has left half done. */
    ty_status (*restart)(ty_device *device);
    void (*close)(ty_device *device);

    /* Zeroed memory, and a descriptor, which the caller closes, for other ranks to `map`. If
     * `mapping` is an earlier such piece, the new one replaces it: on a device with graphs, at the
     * same address, where the old memory stays if this fails. `reach` is the most bytes that any
     * will have. */
    ty_status (*create)(ty_device *device, int32_t memory, uint64_t bytes, uint64_t reach,
                        ty_mapping *mapping, int *fd);
    /* Replaces a piece with new memory that has its address and contents. Whoever has mapped the
     * old memory no longer reaches this rank. */
    ty_status (*move)(ty_device *device, int32_t memory, ty_mapping *mapping, int *fd);
    /* Frees a piece's memory until `create` replaces it. Its addresses can still be read. A GPU
     * leaves the host's memory as it is. */
    ty_status (*vacate)(ty_device *device, ty_mapping *mapping);
    ty_status (*map)(ty_device *device, int32_t memory, uint64_t bytes, int fd,
                     ty_mapping *mapping);
    /* NULL for a back end without TY_MEMORY_FABRIC. */
    ty_status (*map_named)(ty_device *device, uint64_t bytes, const ty_memory_name *name,
                           ty_mapping *mapping);
    void (*unmap)(ty_device *device, ty_mapping *mapping);

    /* Zeroed memory on the device, for this rank alone. */
    ty_status (*allocate)(ty_device *device, uint64_t bytes, void **memory);
    void (*release)(ty_device *device, void *memory);
    /* Between the host and any of the above, either way. Waits only for the copy. */
    ty_status (*copy)(ty_device *device, void *to, const void *from, uint64_t bytes);

    /* Runs a step, or queues it behind `stream` and this rank's earlier steps. Faults go into the
     * report; the status is only about the step itself. `more` promises that the next step follows
     * at once in the same stream. */
    ty_status (*run)(ty_device *device, ty_step step, const void *job, void *stream, bool more);
    /* Likewise, and in the same order. */
    ty_status (*transfer)(ty_device *device, ty_transfer_step step, const ty_transfer_job *job,
                          void *stream, bool more);
    /* For a device that sleeps in its waits, and whose window the host can write: any thread may
     * call this after a signal from `writer`. Otherwise NULL. */
    void (*wake)(uint8_t *window, int32_t writer);
    /* Around calls to other libraries that need the device's context to be current. `leave` takes
     * what `enter` gave. Both are NULL for a device without contexts. */
    void *(*enter)(ty_device *device);
    void (*leave)(ty_device *device, void *previous);
    /* Neither waits. A stream that is being captured cannot be asked whether it is idle. */
    ty_status (*is_capturing)(ty_device *device, void *stream, bool *capturing);
    ty_status (*is_idle)(ty_device *device, void *stream, bool *idle);
} ty_backend;

extern const ty_backend ty_cpu_backend;
extern const ty_backend ty_cuda_backend; /* without CUDA in the build, only up to `open` */

#endif

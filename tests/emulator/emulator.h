/* What the parts of the emulated driver share. CMakeLists.txt says what it is for. */
#ifndef EMU_EMULATOR_H
#define EMU_EMULATOR_H

#include <pthread.h>
#include <stdbool.h>

#include "backend/cuda/host/driver.h"
#include "machine.h"

/* What the rig and the command call, and the library where a driver has it. */
#define EMU_FUNCTIONS(X)                                                                           \
    TY_DRIVER_FUNCTIONS(X)                                                                         \
    X(cuDeviceCanAccessPeer, 4000)                                                                 \
    X(cuStreamBeginCapture, 10010)                                                                 \
    X(cuStreamEndCapture, 10000)                                                                   \
    X(cuGraphInstantiateWithFlags, 11040)                                                          \
    X(cuGraphUpload, 11010)                                                                        \
    X(cuGraphLaunch, 10000)                                                                        \
    X(cuGraphDestroy, 10000)                                                                       \
    X(cuGraphExecDestroy, 10000)                                                                   \
    X(cuLaunchHostFunc, 10000)                                                                     \
    X(cuStreamGetGreenCtx, 12040)                                                                  \
    X(cuGreenCtxGetDevResource, 12040)                                                             \
    X(cuEventSynchronize, 2000)                                                                    \
    X(cuEventElapsedTime, 2000)

#define EMU_DECLARE(name, version) extern __typeof__(*(PFN_##name##_v##version)0) emu_##name;
EMU_FUNCTIONS(EMU_DECLARE)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS)                                                                 \
            return tried;                                                                          \
    } while (0)

#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_##error)

/* Guards streams, events, captures and the list of memory. Kernels and copies run without it. */
extern pthread_mutex_t emu_lock;

static inline void emu_unlock(const int *held)
{
    (void)held;
    pthread_mutex_unlock(&emu_lock);
}

#define LOCK_UNTIL_RETURN()                                                                        \
    __attribute__((cleanup(emu_unlock), unused)) const int held = pthread_mutex_lock(&emu_lock)

/* Starts every function that needs a current context. */
#define ENTER()                                                                                    \
    LOCK_UNTIL_RETURN();                                                                           \
    TRY(emu_check_context())

/* ---- device.c ---- */

#define EMU_MAX_DEVICES 64
#define EMU_MAX_SMS 256
#define EMU_DEVICE_BYTES ((size_t)16 << 30)

#define EMU_LOSSY_PEERS 2

typedef struct emu_settings {
    int devices, sms, green_sms, warps, shared_bytes, peer_access, granule, fabric, remote_domain,
        seed;
} emu_settings;

struct CUctx_st {
    int device, references;
    CUstream null_stream;
};

extern emu_settings emu_machine;
extern __thread CUcontext emu_context;

CUresult emu_check_device(int device);
CUresult emu_check_context(void);

/* ---- stream.c ---- */

/* A point in a stream: after its first `position` pieces of work. */
typedef struct emu_mark {
    CUstream stream;
    uint64_t position;
} emu_mark;

/* One piece of a stream's work. Queues and graphs hold copies of it, payload included. */
typedef struct emu_work {
    struct emu_work *next;
    void (*run)(const void *payload); /* NULL to wait for `mark` */
    emu_mark mark;
    size_t bytes;
    __attribute__((aligned(16))) uint8_t payload[];
} emu_work;

struct CUstream_st {
    CUstream next;
    CUcontext context;
    bool blocking, destroyed;
    emu_work *first, *last;
    uint64_t queued, finished;
    pthread_cond_t has_work, has_finished;
    CUgraph capture;
};

/* All of these are called with the lock held. */
CUresult emu_find_stream(CUstream *stream);
CUstream emu_start_stream(CUcontext context, bool blocking);
void emu_end_stream(CUstream stream);
emu_work *emu_new_work(void (*run)(const void *), const void *payload, size_t bytes);
void emu_enqueue(CUstream stream, emu_work *work);
void emu_enqueue_wait(CUstream stream, emu_mark mark);
CUresult emu_order_with_null_stream(CUstream stream);
/* Queues the work, or captures it. */
CUresult emu_submit(CUstream stream, void (*run)(const void *), const void *payload, size_t bytes);
emu_mark emu_end_of(CUstream stream);
void emu_await(emu_mark mark);
void emu_await_everything(void);

/* ---- graph.c ---- */

/* A point in a capture, which may have ended since. */
typedef struct emu_captured_mark {
    uint64_t id; /* zero for none */
    int branch;
    uint64_t position;
} emu_captured_mark;

CUresult emu_capture(CUstream stream, emu_work *work);
emu_captured_mark emu_capture_mark(CUstream stream);
CUresult emu_capture_wait(CUstream stream, emu_captured_mark mark);
CUresult emu_spoil_capture(CUgraph capture, CUresult error);
/* For calls that a graph could not replay. Spoils the captures that forbid them. */
CUresult emu_check_unsafe_call(void);
CUresult emu_check_no_capture(CUcontext context);

/* ---- memory.c ---- */

void emu_protect_device_memory(void);
/* Whether this thread may touch device memory. Only streams may. */
void emu_reach_device_memory(bool reach);

#endif

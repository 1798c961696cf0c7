/* tokenyard._native: all the work of one call, from Python's arguments to the library's structs.
 *
 * A function that returns bool has set a Python exception if it returns false. */
#ifndef EXT_EXTENSION_H
#define EXT_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"
#include "tokenyard.h"

#define EXT_TRY(succeeded)                                                                         \
    do {                                                                                           \
        if (!(succeeded))                                                                          \
            return 0;                                                                              \
    } while (0)

/* Every use of the library may wait: for a peer, or for room in the driver's queue. */
#define EXT_WITHOUT_GIL(statement)                                                                 \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

#define EXT_METHOD(name, function, flags)                                                          \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, NULL                                 \
    }

#define EXT_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* ---- module.c ---- */

/* clang-format off */
#define EXT_NAMES(X)                                                                               \
    X(_for_combine) X(_handle) X(_home_weights) X(_is_profiler_enabled) X(_labels) X(_link) X(_state)         \
    X(contiguous) X(dtype) X(float) X(long) X(record_stream) X(requires_grad) X(weights) X(zero_)
/* clang-format on */

/* Set at import, and constant from then on. */
extern struct ext_constants {
    const dl_exchange *exchange;
    PyObject *tensor_type, *call_type, *event_type, *errors, *cuda, *accelerator;
#define EXT_DECLARE(name) PyObject *name##_name;
    EXT_NAMES(EXT_DECLARE)
} ext;

/* ---- arguments.c ---- */

/* Raises the class of that name in tokenyard._errors. A negative rank is nobody. */
bool ext_raise(const char *kind, int32_t rank, const char *format, ...);

/* Turns a status into an exception, unless a callback has left one, such as KeyboardInterrupt. */
bool ext_check(ty_status status);

/* An exception, saved while this rank completes the round in which it was raised. */
typedef struct ext_exception {
    PyObject *type, *value, *traceback;
} ext_exception;

ext_exception ext_save_exception(void);

/* Raises it again, unless another has come since. Returns NULL. */
PyObject *ext_restore_exception(ext_exception *exception);

/* A converter for PyArg_ParseTuple's format O&, from an integer to a pointer. */
int ext_read_address(PyObject *number, void *pointer);

/* Borrows the items of a tuple that must have `count` of them. */
bool ext_unpack(PyObject *tuple, size_t count, PyObject **items);
PyObject *ext_tuple_of(const int32_t *numbers, int32_t count);

/* ---- group.c ---- */

/* Empty tensors on the group's device, one for each dtype that the extension allocates. */
enum {
    EXT_LIKE_INT32,
    EXT_LIKE_INT64,
    EXT_LIKE_FLOAT,
    EXT_LIKE_FP8,
    EXT_LIKE_UINT8,
    EXT_LIKE_UE8M0,
    EXT_LIKES
};

/* A plan's memory takes at most base + each * count 32-bit words. Unlike the library's exact sizes,
 * that can be worked out for a count that a compiler knows only as a symbol. */
typedef struct ext_words {
    int64_t base, each;
} ext_words;

typedef struct ext_group {
    PyObject ob_base;
    ty_group *group; /* NULL once destroyed */
    ty_group_options options;
    ty_group_info info;
    dl_device device;
    int32_t handle; /* the number by which operators refer to it */
    ext_words routing_words, arrival_words;
    PyObject *all_gather, *likes[EXT_LIKES];
    struct {
        PyObject *empty_strided, *current_device, *is_deterministic;
    } allocator; /* Inductor's; see tensor.c */
    PyThread_type_lock lock;
    unsigned long holder; /* the thread that has the lock, or 0 */
    PyObject *range;      /* the holder's in torch.profiler, or NULL */
    _Atomic int readers;  /* threads that are reading the metrics, which takes no lock */
    uint32_t recoveries;  /* and admissions; each drops the calls between their halves */
    struct {
        bool asked;         /* the user has read how far to go back, since the last recovery */
        const void *x[2];   /* the inputs of the last two dispatches, only to be compared */
        PyObject *failed_x; /* that of the last one, if a peer failed it */
        bool was_reused;    /* and whether the one before had the same object */
    } resume;               /* see recovery.c */
    bool closed;
    bool in_layer;         /* among the rounds of a whole layer */
    bool failure_reported; /* the user has seen the error that failed the group */
    void *last_stream;     /* of the latest call, which follows all earlier ones */
    void *wrapped_stream;  /* these two cache torch.cuda.current_stream() */
    PyObject *stream_object;
} ext_group;

extern PyType_Spec ext_group_spec;

/* Reads a Python Limits. The caller frees `options->placement`; `partners` is borrowed. */
bool ext_read_limits(PyObject *limits, ty_group_options *options);

/* ---- access.c ---- */

bool ext_lock(ext_group *self);
bool ext_find_stream(const ext_group *self, void **stream);

/* Takes the lock of a group that is open, and finds the current stream. */
bool ext_enter(ext_group *self, void **stream);
void ext_leave(ext_group *self);

/* Ends a method that has no result: unlocks, and returns None or raises. */
PyObject *ext_leave_with(ext_group *self, ty_status status);

/* Tells PyTorch's allocator that the current stream, which is `stream`, uses a tensor. */
bool ext_record_stream(ext_group *self, PyObject *tensor, void *stream);

/* Around a call that takes bare addresses. The first is ext_enter, and tells the allocator that the
 * stream uses `tensors`. The second raises the call's error, or an earlier one of the GPU's. */
bool ext_begin_call(ext_group *self, const char *name, PyObject *tensors, void **stream);
PyObject *ext_end_call(ext_group *self, ty_status status);

/* ext_check, which also records whether the group's failure has now been reported. */
bool ext_check_group(ext_group *self, ty_status status);

/* The default stream is NULL, as is a CPU's, and cannot be captured. */
bool ext_is_capturing(void *stream, bool *capturing);

/* Waits for `stream` and for the group's latest call, with the lock held. */
ty_status ext_drain(ext_group *self, void *stream);

/* ---- meeting.c ---- */

PyObject *ext_all_gather(ext_group *self, PyObject *arguments);
PyObject *ext_survey(ext_group *self, PyObject *unused);

/* ---- recovery.c ---- */

/* Call before each untagged, fresh dispatch; before each combine; and after such a dispatch that a
 * peer has failed. */
void ext_note_dispatch(ext_group *self, PyObject *x);
void ext_note_combine(ext_group *self);
void ext_note_failure(ext_group *self, PyObject *x);

/* ---- handles.c ---- */

typedef enum ext_kind { EXT_BUFFER, EXT_PLACEMENT, EXT_STORAGE } ext_kind;

/* Python holds these objects as capsules, and passes None for one that it has closed. */
PyObject *ext_wrap_handle(ext_group *self, void *object, ext_kind kind);
void *ext_unwrap_handle(ext_group *self, PyObject *handle, ext_kind kind);

/* ---- profiler.c ---- */

bool ext_find_profiler(void);

/* With the lock held: opens a range named "tokenyard.", `call` and `half`, which ext_leave ends. */
void ext_begin_range(ext_group *self, const char *call, const char *half);
void ext_end_range(ext_group *self);

/* ---- log.c ---- */

void ext_log(void *context, ty_log_level level, const char *message);

/* ---- Methods of the group, and functions of the module ---- */

typedef PyObject *ext_fast_method(ext_group *self, PyObject *const *arguments, Py_ssize_t count);
typedef PyObject *ext_method(ext_group *self, PyObject *arguments);
typedef PyObject *ext_function(PyObject *module, PyObject *arguments);

ext_fast_method ext_dispatch, ext_dispatch_send, ext_combine, ext_combine_send;
ext_method ext_abandon, ext_recover, ext_admit, ext_resume, ext_add_steps, ext_profile, ext_metrics;
ext_method ext_sleep, ext_wake, ext_is_asleep;
ext_method ext_buffer_create, ext_buffer_acquire, ext_storage_create, ext_destroy_handle;
ext_method ext_has_gemms, ext_describe_layer, ext_layer, ext_layer_rounds, ext_run_experts;
ext_method ext_placement_create, ext_placement_set;
ext_method ext_pass_messages, ext_barrier, ext_collective, ext_replicas, ext_lookup;
ext_function ext_balance, ext_diagnose, ext_swiglu, ext_clear, ext_log_to, ext_fusion_bytes;

/* trace.c, for `python -m tokenyard`. */
ext_function ext_parse_trace;

/* drop_in.c and event.c, for the deep_ep package alone. */
ext_fast_method ext_combine_ranks, ext_experts_if_plain;
ext_method ext_await_peers, ext_show_failure, ext_hurry, ext_probe_excluded;
ext_function ext_count_routing, ext_convert_routing, ext_record_event;
PyObject *ext_event_at(int32_t gpu, void *stream);
extern PyType_Spec ext_event_spec;

#endif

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

#define EXT_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* ---- module.c ---- */

/* clang-format off */
#define EXT_NAMES(X)                                                                               \
    X(_handle) X(_home_weights) X(_labels) X(_link) X(_state) X(_version) X(_weights_version)      \
    X(clone) X(contiguous) X(dtype) X(float) X(is_inference) X(long) X(record_stream)              \
    X(requires_grad) X(weights) X(zero_)
/* clang-format on */

/* Set at import, and constant from then on. */
extern struct ext_constants {
    const dl_exchange *exchange;
    PyObject *tensor_type, *call_type, *errors, *cuda;
#define EXT_DECLARE(name) PyObject *name##_name;
    EXT_NAMES(EXT_DECLARE)
} ext;

/* ---- arguments.c ---- */

/* Raises the class of that name in tokenyard._errors. A negative rank is nobody. */
bool ext_raise(const char *kind, int32_t rank, const char *format, ...);

/* Turns a status into an exception, unless a callback has left one, such as KeyboardInterrupt. */
bool ext_check(ty_status status);

/* An exception, set aside while the round that it spoiled is played out. */
typedef struct ext_exception {
    PyObject *type, *value, *traceback;
} ext_exception;

ext_exception ext_set_aside(void);

/* Raises it again, unless another has come since. Returns NULL. */
PyObject *ext_raise_again(ext_exception *exception);

/* Borrows the items of a tuple that must have `count` of them. */
bool ext_unpack(PyObject *tuple, size_t count, PyObject **items);
PyObject *ext_tuple_of(const int32_t *numbers, int32_t count);

/* ---- group.c ---- */

/* Empty tensors on the group's device, which stand for the dtypes of those to be allocated. */
enum { EXT_LIKE_INT32, EXT_LIKE_INT64, EXT_LIKE_FLOAT, EXT_LIKE_FP8, EXT_LIKES };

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
    int32_t handle; /* its name among this process's groups */
    ext_words routing_words, arrival_words;
    PyObject *all_gather, *likes[EXT_LIKES];
    struct {
        PyObject *empty_strided, *current_device, *is_deterministic;
    } shortcut; /* see tensor.c */
    PyThread_type_lock lock;
    unsigned long holder; /* the thread that has the lock, or 0 */
    uint32_t recoveries;  /* and admissions; each drops the calls between their halves */
    bool closed;
    bool failure_told;    /* the user has seen the error that failed the group */
    void *last_stream;    /* of the latest call, which follows all earlier ones */
    void *wrapped_stream; /* these two cache torch.cuda.current_stream() */
    PyObject *stream_object;
} ext_group;

extern PyType_Spec ext_group_spec;

/* Reads a _machine.Limits. The caller frees `options->placement`; `partners` is borrowed. */
bool ext_read_limits(PyObject *limits, ty_group_options *options);

/* ---- access.c ---- */

bool ext_lock(ext_group *self);
bool ext_find_stream(const ext_group *self, void **stream);

/* Takes the lock of a group that is open, and finds the current stream. */
bool ext_enter(ext_group *self, void **stream);
void ext_leave(ext_group *self);

/* Tells PyTorch's allocator that the current stream, which is `stream`, uses a tensor. */
bool ext_record_stream(ext_group *self, PyObject *tensor, void *stream);

/* ext_check, for a status that may be the group's failure. */
bool ext_check_group(ext_group *self, ty_status status);

/* The default stream is NULL, as is a CPU's, and cannot be captured. */
bool ext_is_capturing(void *stream, bool *capturing);

/* Waits for `stream` and for the group's latest call, with the lock held. */
ty_status ext_drain(ext_group *self, void *stream);

/* Python holds the group's buffers and the like as capsules, which it closes by dropping them.
 * `kind` is a constant, and their name in a refusal. */
PyObject *ext_wrap_handle(ext_group *self, void *object, const char *kind);
void *ext_unwrap_handle(ext_group *self, PyObject *handle, const char *kind);

/* ---- Methods of the group in other files ---- */

typedef PyObject *ext_method(ext_group *self, PyObject *const *arguments, Py_ssize_t count);

ext_method ext_dispatch, ext_dispatch_send, ext_dispatch_counts, ext_dispatch_receive;
ext_method ext_combine, ext_combine_adding_side, ext_combine_send, ext_combine_receive;
PyObject *ext_abandon(ext_group *self, PyObject *unused);
PyObject *ext_buffer_create(ext_group *self, PyObject *arguments);
PyObject *ext_buffer_acquire(ext_group *self, PyObject *handle);
PyObject *ext_buffer_destroy(ext_group *self, PyObject *handle);

PyObject *ext_placement_create(ext_group *self, PyObject *arguments);
PyObject *ext_placement_set(ext_group *self, PyObject *arguments);
PyObject *ext_placement_destroy(ext_group *self, PyObject *handle);

PyObject *ext_storage_create(ext_group *self, PyObject *arguments);
PyObject *ext_storage_destroy(ext_group *self, PyObject *handle);

typedef PyObject *ext_transfer(ext_group *self, PyObject *arguments);

ext_transfer ext_pass_messages, ext_barrier, ext_all_gather, ext_reduce_scatter, ext_all_reduce;
ext_transfer ext_prefetch_weights, ext_reduce_gradients, ext_lookup;

PyObject *ext_recover(ext_group *self, PyObject *arguments);
PyObject *ext_admit(ext_group *self, PyObject *gather);

PyObject *ext_profile(ext_group *self, PyObject *reset);
PyObject *ext_members(ext_group *self, PyObject *unused); /* the ranks that are not excluded */

/* Functions of the module. */
PyObject *ext_balance(PyObject *module, PyObject *arguments);
PyObject *ext_diagnose(PyObject *module, PyObject *arguments);
PyObject *ext_swiglu(PyObject *module, PyObject *arguments);
PyObject *ext_clear(PyObject *module, PyObject *arguments);

/* These read the `_handle` of the Python object. */
bool ext_read_placement(ext_group *self, PyObject *handle, ty_placement **placement);
bool ext_read_buffer(ext_group *self, PyObject *handle, ty_buffer **buffer);
bool ext_read_storage(ext_group *self, PyObject *handle, ty_storage **storage);

/* A tensor of bytes that keeps `owner` alive. */
PyObject *ext_wrap_memory(const ext_group *self, void *memory, int64_t bytes, PyObject *owner);

#endif

/* One dispatch or combine: its arguments, its tensors and its plan. */
#ifndef EXT_CALL_H
#define EXT_CALL_H

#include "extension.h"

/* All that the host knows of a plan. Python holds it as a tuple, in the order of its Shape. */
typedef struct ext_shape {
    int32_t group, tokens, top_k, num_experts, local_experts, id_bytes, by_rank, alignment;
    int32_t expert_stride, masked, capacity, dense, on_default_stream, placement, tag,
        most_arrivals;
} ext_shape;

enum {
    EXT_BF16 = 1 << 0,
    EXT_FP16 = 1 << 1,
    EXT_FP32 = 1 << 2,
    EXT_FP64 = 1 << 3,
    EXT_INT32 = 1 << 4,
    EXT_INT64 = 1 << 5,
    EXT_BOOL = 1 << 6,
    EXT_BYTE = 1 << 7, /* any other type of one byte */
    EXT_UINT32 = 1 << 8,
    EXT_SUMMABLE = EXT_BF16 | EXT_FP16 | EXT_FP32,
    EXT_FLOATS = EXT_SUMMABLE | EXT_FP64,
};

typedef struct ext_tensor {
    PyObject *object; /* kept by the call; NULL, like `data`, for an absent argument */
    void *data;
    int32_t type, dimensions;
    int64_t sizes[3], strides[3];
} ext_tensor;

enum { EXT_MOST_KEPT = 32 };

typedef struct ext_call {
    ext_group *group;
    void *stream;
    void *aside;           /* a stream that the call is to move to, as it launches */
    ty_call *pending;      /* between the halves */
    ext_exception refusal; /* what the send half found wrong, for the receive half to raise */
    bool grad;             /* autograd is on */
    bool wants_grad;       /* and an input requires it */
    bool in_layer;         /* a dispatch that every rank follows with a combine */
    bool ended;            /* the library has finished the round, or refused to start it */
    ext_shape shape;
    ty_routing routing;
    bool allocates_fast;   /* tensor.c has found, in this half, that Inductor's allocator serves */
    bool returns_side;     /* a combine was given a side payload */
    const char *side_name; /* what errors call that payload, if not "side" */
    ext_tensor rows, weights, scales, global_scale, routing_memory, arrival_memory;
    PyObject *state, *labels; /* of the plan that the call follows, if any */
    union {
        ty_dispatch_input dispatch;
        ty_combine_input combine;
    } input;
    ty_counts counts; /* of size 0 unless the host has waited for them */
    PyObject *host_counts;
    /* References that last to the call's end. Two masks say which are tensors, and which of those
     * may have been allocated for another stream. */
    PyObject *kept[EXT_MOST_KEPT];
    int32_t kept_count;
    uint32_t tensors, foreign;
} ext_call;

/* ---- run.c ---- */

extern PyType_Spec ext_call_spec;

/* Raise ArgumentError and ArgumentTypeError, blaming this rank. */
#define EXT_REFUSE(call, ...) ext_raise("ArgumentError", (call)->group->options.rank, __VA_ARGS__)
#define EXT_REFUSE_TYPE(call, ...)                                                                 \
    ext_raise("ArgumentTypeError", (call)->group->options.rank, __VA_ARGS__)

/* The steps in which a dispatch and a combine differ. Each runs with the group locked. */
typedef struct ext_steps {
    const char *name;
    bool (*read_source)(ext_call *call, PyObject *source);
    PyObject *(*whole)(ext_call *call, PyObject *target);
    bool (*send)(ext_call *call, uint32_t flags);
    PyObject *(*receive)(ext_call *call, PyObject *target);
    PyObject *(*counts)(ext_call *call, PyObject *unused); /* NULL for a combine */
    /* Halves that take part in the round, but move no rows. */
    ty_status (*send_nothing)(ty_plan *plan, void *stream, ty_call **pending);
    ty_status (*receive_nothing)(ty_call *pending, void *stream);
} ext_steps;

extern const ext_steps ext_combine_steps;

/* The bodies of the methods that take (source, target), (source, lend) and nothing. */
PyObject *ext_run_whole(const ext_steps *steps, ext_group *self, PyObject *const *arguments,
                        Py_ssize_t count);
PyObject *ext_run_send(const ext_steps *steps, ext_group *self, PyObject *const *arguments,
                       Py_ssize_t count);
PyObject *ext_run_abandon(const ext_steps *steps, ext_group *self);

/* Call just before the library. Tells PyTorch's allocator which memory this stream will use. */
bool ext_launching(ext_call *call);

/* Call after a send half. */
static inline bool ext_sent(ext_call *call, ty_status status)
{
    call->ended = status != TY_OK;
    return ext_check_group(call->group, status);
}

/* Call after a receive half. Raises its error, or else an earlier one that the GPU has found. A
 * layer's dispatch leaves earlier errors to its combine, so that this rank still makes that call.
 */
bool ext_finished(ext_call *call, ty_status status);

/* Notes whether a tensor argument, or None, requires grad while autograd is on. */
bool ext_note_grad(ext_call *call, PyObject *tensor);

/* What a method returns: its result, and whether autograd must be told of it. */
static inline PyObject *ext_pair_with_grad(const ext_call *call, PyObject *result)
{
    return PyTuple_Pack(2, result, call->wants_grad ? Py_True : Py_False);
}

/* These leave their result alone for None. `words` ends with NULL. */
bool ext_read_number(ext_call *call, const char *name, PyObject *object, int32_t least,
                     int32_t most, int32_t *number);
bool ext_read_word(ext_call *call, const char *name, PyObject *object, const char *const *words,
                   int32_t *index);

/* The optional tensor to which a call adds its waits. */
bool ext_read_waits(ext_call *call, PyObject *object, int64_t **waits);

/* ---- tensor.c ---- */

/* Takes over a new reference, which may be NULL after an error, and returns it. */
PyObject *ext_keep(ext_call *call, PyObject *object);

enum { EXT_ANY = -1 };

typedef enum ext_use {
    EXT_INPUT,       /* copied if it is not contiguous */
    EXT_FLOAT_INPUT, /* also converted to float32 */
    EXT_ID_INPUT,    /* of any integer type, also converted to int64 unless it is int32 */
    EXT_OUTPUT,      /* must be contiguous */
    EXT_STRIDED,     /* taken as it is */
} ext_use;

typedef struct ext_expected {
    const char *name;
    ext_use use;
    int32_t types, dimensions;
    int64_t sizes[3];
    const char *meaning; /* of the sizes */
} ext_expected;

bool ext_read(ext_call *call, PyObject *object, const ext_expected *expected, ext_tensor *tensor);
bool ext_read_optional(ext_call *call, PyObject *object, const ext_expected *expected,
                       ext_tensor *tensor);

/* A new tensor with the dtype and device of `like`, in one or two dimensions. */
bool ext_allocate(ext_call *call, PyObject *like, int32_t dimensions, const int64_t *sizes,
                  ext_tensor *tensor);

/* Replaces a tensor with the result of one of its methods. */
bool ext_convert(ext_call *call, PyObject *method, ext_tensor *tensor);

/* Takes over a reference to a tensor that has just been allocated, or NULL after an error. */
bool ext_adopt(ext_call *call, PyObject *object, ext_tensor *tensor);

/* Zeroes an output if its rows that hold no token may reach a sum over all rows, such as a weight's
 * gradient. */
bool ext_clear_if_needed(const ext_call *call, const ext_tensor *tensor);

/* The second size of a tensor of rows, within the library's limits. */
bool ext_read_width(ext_call *call, const char *name, const ext_tensor *tensor, int32_t *width);

/* Describes a dense tensor of that many dimensions, or EXT_ANY. For anything else it is false, and
 * raises nothing. */
bool ext_peek(PyObject *object, int32_t dimensions, dl_tensor *view);
int32_t ext_type_of(const dl_tensor *view); /* EXT_BF16 and so on, or 0 */
bool ext_is_contiguous(const dl_tensor *view);
bool ext_is_broadcast(const ext_tensor *tensor);

/* The TY_* for rows of this type. */
int32_t ext_row_dtype(int32_t type);

static inline void *ext_data_of(const dl_tensor *view)
{
    return view->data ? (char *)view->data + view->byte_offset : NULL;
}

static inline int64_t ext_round_up(int64_t number, int64_t step)
{
    return (number + step - 1) / step * step;
}

static inline PyObject *ext_or_none(PyObject *object)
{
    return object ? object : Py_None;
}

/* ---- plan.c ---- */

static inline int64_t ext_words_for(const ext_words *words, int64_t count)
{
    return (words->base + words->each * count + 3) / 4 * 4;
}

/* Of the arrivals' memory, without whatever shares its tensor. */
static inline int64_t ext_arrival_words(const ext_call *call)
{
    const ext_shape *shape = &call->shape;
    return ext_words_for(&call->group->arrival_words,
                         shape->most_arrivals ? shape->most_arrivals : shape->capacity);
}

/* Fills in `routing` from the call's shape, all but its arrays. */
void ext_describe_routing(ext_call *call);

/* Points `routing` at its memory: a tensor of its own, or what follows the arrivals in theirs. */
void ext_place_routing(ext_call *call);

/* Makes the call follow a Python Plan. */
bool ext_read_plan(ext_call *call, const char *name, PyObject *plan);

/* The weights that the plan's dispatch has left in the routing's memory. */
float *ext_kept_weights(const ext_call *call);

/* The `_state` of the plan that the call has resolved, as a new reference. */
PyObject *ext_write_state(const ext_call *call);

/* ext_launching, and a ty_plan for one step: the one that the call follows, or an empty one. */
bool ext_open_plan(ext_call *call, ty_plan **plan);

/* ---- arrivals.c ---- */

/* The labels of a dispatch: its small output arrays, which describe the rows. */
enum {
    EXT_WEIGHTS,
    EXT_IDS,
    EXT_ORIGINS,
    EXT_COUNTS,
    EXT_OFFSETS,
    EXT_SOURCE_COUNTS,
    EXT_DROPPED,
    EXT_LABELS
};

/* Which labels get a tensor of their own. The rest lie in the plan's memory. */
enum { EXT_SEPARATE_NONE, EXT_SEPARATE_SLOTS /* weights and ids */, EXT_SEPARATE_ALL };

/* How scales lie. A caller who asks for both of the last two gets their sum. */
enum { EXT_ROW_MAJOR, EXT_COLUMN_MAJOR, EXT_BLOCKED };

/* The outputs of a dispatch. */
typedef struct ext_arrivals {
    bool waits; /* for the counts */
    int32_t scale_layout;
    int32_t separate; /* EXT_SEPARATE_* */
    int32_t capacity; /* EXT_ANY until the counts have come */
    struct {
        PyObject *rows, *scales, *labels[EXT_LABELS];
    } given;
    ext_tensor rows, scales, labels[EXT_LABELS];
    PyObject *block_sizes;      /* of blocked scales, whatever the shape of the caller's; or NULL */
    int64_t places[EXT_LABELS]; /* of labels that lie in the arrival memory; else 0 */
    ty_dispatch_output output;
} ext_arrivals;

bool ext_read_arrivals(ext_call *call, PyObject *target, ext_arrivals *arrivals);

bool ext_allocate_routing(ext_call *call);

/* Allocates what was not given, the routing's memory included, and fills in `output`. */
bool ext_prepare_arrivals(ext_call *call, ext_arrivals *arrivals);

/* The `_labels` of a Routed, as a new reference. */
PyObject *ext_write_labels(const ext_call *call, const ext_arrivals *arrivals);

/* ---- scales.c ---- */

/* Allocates or reads the output's scales, if the call has any. */
bool ext_prepare_scales(ext_call *call, ext_arrivals *arrivals);

#endif

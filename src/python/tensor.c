/* Reading, checking and allocating tensors. */
#include "call.h"

PyObject *ext_keep(ext_call *call, PyObject *object)
{
    if (object && call->kept_count == EXT_MOST_KEPT) {
        Py_DECREF(object);
        return PyErr_NoMemory();
    }
    if (object)
        call->kept[call->kept_count++] = object;
    return object;
}

int32_t ext_type_of(const dl_tensor *view)
{
    int32_t bits = view->bits * view->lanes;
    if (bits == 8)
        return view->code == DL_BOOL ? EXT_BOOL : EXT_BYTE;
    switch (view->code) {
    case DL_BFLOAT: return EXT_BF16;
    case DL_FLOAT: return bits == 16 ? EXT_FP16 : bits == 32 ? EXT_FP32 : EXT_FP64;
    case DL_INT: return bits == 32 ? EXT_INT32 : bits == 64 ? EXT_INT64 : 0;
    case DL_UINT: return bits == 32 ? EXT_UINT32 : 0;
    default: return 0;
    }
}

int32_t ext_row_dtype(int32_t type)
{
    switch (type) {
    case EXT_BF16: return TY_BF16;
    case EXT_FP16: return TY_FP16;
    case EXT_FP32: return TY_FP32;
    default: return TY_BYTES;
    }
}

static bool is_empty(const dl_tensor *view)
{
    for (int32_t axis = 0; axis < view->dimensions; axis++)
        if (view->sizes[axis] == 0)
            return true;
    return false;
}

bool ext_is_contiguous(const dl_tensor *view)
{
    int64_t stride = 1;
    for (int32_t axis = view->dimensions - 1; axis >= 0; stride *= view->sizes[axis--])
        if (view->sizes[axis] != 1 && view->strides[axis] != stride)
            return is_empty(view);
    return true;
}

/* Takes over a reference to the tensor that `view` describes. */
static bool hold(ext_call *call, PyObject *object, const dl_tensor *view, ext_tensor *tensor)
{
    EXT_TRY(ext_keep(call, object));
    call->tensors |= 1U << (call->kept_count - 1);
    *tensor =
        (ext_tensor){.object = object, .type = ext_type_of(view), .dimensions = view->dimensions};
    tensor->data = ext_data_of(view);
    for (int32_t axis = 0; axis < view->dimensions && axis < 3; axis++) {
        tensor->sizes[axis] = view->sizes[axis];
        tensor->strides[axis] = view->strides[axis];
    }
    return true;
}

bool ext_adopt(ext_call *call, PyObject *object, ext_tensor *tensor)
{
    dl_tensor view;
    EXT_TRY(object);
    if (ext.exchange->borrow(object, &view) == 0)
        return hold(call, object, &view, tensor);
    Py_DECREF(object);
    return false;
}

/* The answer of a function that takes nothing and returns a small number, or -1 after an error. */
static long call_for_number(PyObject *function)
{
    PyObject *answer = PyObject_CallNoArgs(function);
    long number = answer ? PyLong_AsLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* Inductor's allocator bypasses PyTorch's dispatcher, and takes half the time. It serves only the
 * current GPU, and does not fill memory as deterministic mode requires. */
static bool may_allocate_fast(ext_call *call)
{
    const ext_group *group = call->group;
    call->allocates_fast =
        call->allocates_fast ||
        (call_for_number(group->allocator.current_device) == group->device.index &&
         call_for_number(group->allocator.is_deterministic) == 0);
    return call->allocates_fast;
}

/* Py_BuildValue would take longer to parse its format. */
static PyObject *tuple_of_sizes(const int64_t *sizes, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(sizes[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *new_empty(ext_call *call, PyObject *like, int32_t dimensions, const int64_t *sizes)
{
    long long rows = sizes[0], columns = sizes[dimensions - 1];
    if (!may_allocate_fast(call)) {
        EXT_TRY(!PyErr_Occurred());
        return PyObject_CallMethod(like, "new_empty", dimensions > 1 ? "LL" : "L", rows, columns);
    }
    const int64_t strides[] = {columns, 1};
    bool flat = dimensions == 1;
    PyObject *size = tuple_of_sizes(sizes, flat ? 1 : 2);
    PyObject *stride = size ? tuple_of_sizes(flat ? strides + 1 : strides, flat ? 1 : 2) : NULL;
    PyObject *dtype = stride ? PyObject_GetAttr(like, ext.dtype_name) : NULL;
    PyObject *empty = call->group->allocator.empty_strided;
    PyObject *made = dtype ? PyObject_CallFunctionObjArgs(empty, size, stride, dtype, NULL) : NULL;
    Py_XDECREF(size);
    Py_XDECREF(stride);
    Py_XDECREF(dtype);
    return made;
}

bool ext_allocate(ext_call *call, PyObject *like, int32_t dimensions, const int64_t *sizes,
                  ext_tensor *tensor)
{
    return ext_adopt(call, new_empty(call, like, dimensions, sizes), tensor);
}

bool ext_clear_if_needed(const ext_call *call, const ext_tensor *tensor)
{
    if (!call->grad || call->shape.dense)
        return true;
    PyObject *same = PyObject_CallMethodObjArgs(tensor->object, ext.zero__name, NULL);
    Py_XDECREF(same);
    return same != NULL;
}

/* ---- Refusals ---- */

static PyObject *attribute(ext_call *call, PyObject *object, const char *name)
{
    return ext_keep(call, PyObject_GetAttrString(object, name));
}

static bool refuse_device(ext_call *call, PyObject *object, const ext_expected *expected)
{
    PyObject *its = attribute(call, object, "device");
    PyObject *ours = its ? attribute(call, call->group->likes[0], "device") : NULL;
    EXT_TRY(ours);
    if (PyObject_RichCompareBool(its, ours, Py_EQ) != 1)
        return EXT_REFUSE(call, "%s is on %S, but the group is on %S", expected->name, its, ours);
    PyObject *layout = attribute(call, object, "layout");
    return layout && EXT_REFUSE_TYPE(call,
                                     "%s must be a dense tensor with memory of its own, but "
                                     "is a %R with layout %S",
                                     expected->name, Py_TYPE(object), layout);
}

static bool refuse_type(ext_call *call, PyObject *object, const ext_expected *expected)
{
    static const char *const names[] = {"bfloat16", "float16", "float32", "float64",
                                        "int32",    "int64",   "bool",    "a one-byte dtype",
                                        "uint32"};
    char list[128] = "";
    for (int32_t i = 0, at = 0; i < (int32_t)EXT_COUNT(names); i++) {
        const char *joint = at == 0 ? "" : expected->types >> (i + 1) ? ", " : " or ";
        if (expected->types >> i & 1)
            at += snprintf(list + at, sizeof list - (size_t)at, "%s%s", joint, names[i]);
    }
    PyObject *dtype = attribute(call, object, "dtype");
    return dtype && EXT_REFUSE_TYPE(call, "%s has dtype %S, but must be %s", expected->name, dtype,
                                    expected->use == EXT_ID_INPUT ? "an integer dtype" : list);
}

static bool refuse_shape(ext_call *call, PyObject *object, const ext_expected *expected)
{
    char sizes[96] = "";
    for (int32_t axis = 0, at = 0; axis < expected->dimensions; axis++)
        at += snprintf(sizes + at, sizeof sizes - (size_t)at,
                       expected->sizes[axis] == EXT_ANY ? "%sany" : "%s%lld", axis ? ", " : "",
                       (long long)expected->sizes[axis]);
    PyObject *shape = attribute(call, object, "shape");
    PyObject *list = shape ? ext_keep(call, PySequence_List(shape)) : NULL;
    return list && EXT_REFUSE(call, "%s has shape %R, but must be [%s], here [%s]", expected->name,
                              list, expected->meaning, sizes);
}

/* ---- Arguments ---- */

static bool has_shape(const dl_tensor *view, const ext_expected *expected)
{
    if (view->dimensions != expected->dimensions)
        return false;
    for (int32_t axis = 0; axis < view->dimensions; axis++)
        if (expected->sizes[axis] != EXT_ANY && expected->sizes[axis] != view->sizes[axis])
            return false;
    return true;
}

bool ext_convert(ext_call *call, PyObject *method, ext_tensor *tensor)
{
    return ext_adopt(call, PyObject_CallMethodObjArgs(tensor->object, method, NULL), tensor);
}

/* A uint64 of 2^63 or more turns negative, where it could pass for -1, so it saturates instead. */
static bool widen_ids(ext_call *call, bool is_uint64, ext_tensor *ids)
{
    EXT_TRY(ext_convert(call, ext.long_name, ids));
    if (!is_uint64)
        return true;
    PyObject *wrapped = ext_keep(call, PyObject_CallMethod(ids->object, "lt", "i", 0));
    return wrapped && ext_keep(call, PyObject_CallMethod(ids->object, "masked_fill_", "OL", wrapped,
                                                         (long long)INT64_MAX));
}

bool ext_read(ext_call *call, PyObject *object, const ext_expected *expected, ext_tensor *tensor)
{
    const dl_device *device = &call->group->device;
    dl_tensor view;
    if (!PyObject_TypeCheck(object, (PyTypeObject *)ext.tensor_type))
        return EXT_REFUSE_TYPE(call, "%s must be a tensor, but is a %R", expected->name,
                               Py_TYPE(object));
    if (ext.exchange->borrow(object, &view) < 0) {
        PyErr_Clear();
        return refuse_device(call, object, expected);
    }
    bool elsewhere = view.device.type != device->type ||
                     (device->type == DL_CUDA && view.device.index != device->index);
    if (elsewhere || (!view.data && !is_empty(&view)))
        return refuse_device(call, object, expected);
    bool is_id = expected->use == EXT_ID_INPUT && (view.code == DL_INT || view.code == DL_UINT);
    if (!is_id && !(ext_type_of(&view) & expected->types))
        return refuse_type(call, object, expected);
    if (!has_shape(&view, expected))
        return refuse_shape(call, object, expected);
    bool strided = expected->use != EXT_STRIDED && !ext_is_contiguous(&view);
    if (strided && expected->use == EXT_OUTPUT)
        return EXT_REFUSE(call, "%s must be contiguous", expected->name);

    EXT_TRY(hold(call, Py_NewRef(object), &view, tensor));
    call->foreign |= 1U << (call->kept_count - 1);
    EXT_TRY(!strided || ext_convert(call, ext.contiguous_name, tensor));
    if (is_id && !(tensor->type & expected->types))
        return widen_ids(call, view.bits == 64, tensor);
    bool widens = expected->use == EXT_FLOAT_INPUT && tensor->type != EXT_FP32;
    return !widens || ext_convert(call, ext.float_name, tensor);
}

bool ext_read_optional(ext_call *call, PyObject *object, const ext_expected *expected,
                       ext_tensor *tensor)
{
    *tensor = (ext_tensor){0};
    return object == Py_None || ext_read(call, object, expected, tensor);
}

bool ext_read_width(ext_call *call, const char *name, const ext_tensor *tensor, int32_t *width)
{
    if (tensor->sizes[1] < 1 || tensor->sizes[1] > TY_MAX_HIDDEN)
        return EXT_REFUSE(call, "%s has %lld columns, but must have 1 to %d", name,
                          (long long)tensor->sizes[1], TY_MAX_HIDDEN);
    *width = (int32_t)tensor->sizes[1];
    return true;
}

bool ext_peek(PyObject *object, int32_t dimensions, dl_tensor *view)
{
    if (!PyObject_TypeCheck(object, (PyTypeObject *)ext.tensor_type))
        return false;
    if (ext.exchange->borrow(object, view) == 0)
        return (dimensions == EXT_ANY || view->dimensions == dimensions) &&
               (view->data || is_empty(view)) &&
               (view->device.type == DL_CPU || view->device.type == DL_CUDA);
    PyErr_Clear();
    return false;
}

bool ext_is_broadcast(const ext_tensor *tensor)
{
    for (int32_t axis = 0; axis < tensor->dimensions; axis++)
        if (tensor->sizes[axis] > 1 && tensor->strides[axis] == 0)
            return tensor->data != NULL;
    return false;
}

/* Exceptions, addresses and tuples. */
#include "extension.h"

/* Takes over a reference to an exception, or NULL after another. */
static bool throw_error(PyObject *error)
{
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return false;
}

bool ext_raise(const char *kind, int32_t rank, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *message = PyUnicode_FromFormatV(format, values);
    va_end(values);
    EXT_TRY(message);
    PyObject *error = rank < 0 ? PyObject_CallMethod(ext.errors, kind, "O", message)
                               : PyObject_CallMethod(ext.errors, kind, "Oi", message, rank);
    Py_DECREF(message);
    return throw_error(error);
}

static const char *class_of(ty_status status)
{
    switch (status) {
    case TY_INVALID: return "ArgumentError";
    case TY_MISMATCH: return "MismatchError";
    case TY_OVERFLOW: return "CapacityError";
    case TY_BUSY: return "BusyError";
    case TY_ABORTED: return "AbortedError";
    case TY_UNAVAILABLE: return "UnavailableError";
    default: return "Error";
    }
}

bool ext_check(ty_status status)
{
    EXT_TRY(!PyErr_Occurred());
    if (status == TY_PEER)
        return throw_error(PyObject_CallMethod(ext.errors, "PeerError", "Nis",
                                               PyUnicode_FromFormat("%s", ty_error_message()),
                                               ty_error_rank(), ty_cause_name(ty_error_cause())));
    return status == TY_OK ||
           ext_raise(class_of(status), ty_error_rank(), "%s", ty_error_message());
}

ext_exception ext_save_exception(void)
{
    ext_exception exception;
    PyErr_Fetch(&exception.type, &exception.value, &exception.traceback);
    return exception;
}

PyObject *ext_restore_exception(ext_exception *exception)
{
    ext_exception newer = ext_save_exception();
    PyErr_Restore(exception->type, exception->value, exception->traceback);
    if (newer.type)
        PyErr_Restore(newer.type, newer.value, newer.traceback);
    *exception = (ext_exception){0};
    return NULL;
}

int ext_read_address(PyObject *number, void *pointer)
{
    void *address = PyLong_AsVoidPtr(number);
    memcpy(pointer, &address, sizeof address);
    return address || !PyErr_Occurred();
}

bool ext_unpack(PyObject *tuple, size_t count, PyObject **items)
{
    if (!PyTuple_Check(tuple) || (size_t)PyTuple_Size(tuple) != count) {
        ext_raise("ArgumentTypeError", -1, "expected a tuple of %zu, but got %R", count,
                  Py_TYPE(tuple));
        return false;
    }
    for (size_t i = 0; i < count; i++)
        items[i] = PyTuple_GetItem(tuple, (Py_ssize_t)i);
    return true;
}

PyObject *ext_tuple_of(const int32_t *numbers, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

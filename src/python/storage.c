/* Storage, the memory that collectives, replicas and tables lie in. */
#include "extension.h"

static const char kind[] = "storage";

bool ext_read_storage(ext_group *self, PyObject *handle, ty_storage **storage)
{
    return (*storage = ext_unwrap_handle(self, handle, kind)) != NULL;
}

/* A negative size fails the creation on all ranks. `other` is the handle of `same_as`, or None. */
PyObject *ext_storage_create(ext_group *self, PyObject *arguments)
{
    ty_storage_options options = {.size = sizeof options};
    long long bytes;
    PyObject *other, *owner;
    void *stream, *memory = NULL;
    ty_storage *storage = NULL;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "LiOO", &bytes, &options.memory, &other, &owner));
    EXT_TRY(other == Py_None || (options.same_as = PyCapsule_GetPointer(other, kind)));
    options.bytes = options.same_as || bytes < 0 ? 0 : (uint64_t)bytes;
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(
        status = ty_storage_create(self->group, &options, bytes < 0 ? NULL : &storage, &memory));
    ext_leave(self);
    int32_t culprit = ty_error_rank();
    EXT_TRY(status != TY_INVALID || culprit < 0 || culprit == self->options.rank ||
            ext_raise("ArgumentError", culprit, "rank %d had a bad argument", culprit));
    EXT_TRY(ext_check_group(self, status));
    PyObject *handle = ext_wrap_handle(self, storage, kind);
    EXT_TRY(handle);
    return Py_BuildValue("NN", handle, ext_wrap_memory(self, memory, bytes, owner));
}

PyObject *ext_storage_destroy(ext_group *self, PyObject *handle)
{
    void *stream;
    ty_storage *storage;
    EXT_TRY(ext_enter(self, &stream));
    bool known = ext_read_storage(self, handle, &storage);
    if (known) {
        PyCapsule_SetContext(handle, NULL);
        EXT_WITHOUT_GIL(ty_storage_destroy(storage));
    }
    ext_leave(self);
    return known ? Py_NewRef(Py_None) : NULL;
}

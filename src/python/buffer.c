/* Buffers for in-place combines, and tensors over their memory. */
#include <stdlib.h>

#include "extension.h"

static const char kind[] = "buffer";

typedef struct exported {
    dl_managed managed;
    int64_t size, stride;
} exported;

/* PyTorch may free a tensor on any thread, with or without the GIL. */
static void release(dl_managed *managed)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE gil = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->context);
        PyGILState_Release(gil);
    }
    free(managed);
}

PyObject *ext_wrap_memory(const ext_group *self, void *memory, int64_t bytes, PyObject *owner)
{
    exported *e = malloc(sizeof *e);
    EXT_TRY(e || PyErr_NoMemory());
    dl_tensor view = {memory, self->device, 1, DL_UINT, 8, 1, &e->size, &e->stride, 0};
    *e = (exported){{DL_MAJOR, 0, Py_NewRef(owner), release, 0, view}, bytes, 1};
    void *tensor = NULL;
    return ext.exchange->import_managed(&e->managed, &tensor) == 0 ? tensor : NULL;
}

bool ext_read_buffer(ext_group *self, PyObject *handle, ty_buffer **buffer)
{
    return (*buffer = ext_unwrap_handle(self, handle, kind)) != NULL;
}

/* A negative size fails the creation on all ranks. */
PyObject *ext_buffer_create(ext_group *self, PyObject *arguments)
{
    long long bytes;
    PyObject *owner;
    void *stream, *memory = NULL;
    ty_buffer *buffer = NULL;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "LO", &bytes, &owner) && ext_enter(self, &stream));
    ty_buffer **wanted = bytes < 0 ? NULL : &buffer;
    EXT_WITHOUT_GIL(status = ty_buffer_create(self->group, wanted ? (uint64_t)bytes : 0, wanted));
    if (status == TY_OK)
        EXT_WITHOUT_GIL(status = ty_buffer_acquire(buffer, stream, &memory));
    self->last_stream = stream;
    ext_leave(self);
    int32_t culprit = ty_error_rank();
    EXT_TRY(status != TY_INVALID || culprit < 0 ||
            ext_raise("ArgumentError", culprit, "rank %d had a bad nbytes", culprit));
    EXT_TRY(ext_check_group(self, status));

    PyObject *handle = ext_wrap_handle(self, buffer, kind);
    EXT_TRY(handle);
    return Py_BuildValue("NN", handle, ext_wrap_memory(self, memory, bytes, owner));
}

PyObject *ext_buffer_acquire(ext_group *self, PyObject *handle)
{
    void *stream, *memory;
    ty_buffer *buffer;
    ty_status status = TY_OK;
    EXT_TRY(ext_enter(self, &stream));
    self->last_stream = stream;
    if (ext_read_buffer(self, handle, &buffer))
        EXT_WITHOUT_GIL(status = ty_buffer_acquire(buffer, stream, &memory));
    ext_leave(self);
    return ext_check_group(self, status) ? Py_NewRef(Py_None) : NULL;
}

PyObject *ext_buffer_destroy(ext_group *self, PyObject *handle)
{
    void *stream;
    ty_buffer *buffer;
    EXT_TRY(ext_enter(self, &stream));
    bool known = ext_read_buffer(self, handle, &buffer);
    if (known) {
        PyCapsule_SetContext(handle, NULL);
        EXT_WITHOUT_GIL(ty_buffer_destroy(buffer));
    }
    ext_leave(self);
    return known ? Py_NewRef(Py_None) : NULL;
}

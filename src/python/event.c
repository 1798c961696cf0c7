/* The Event type, for the deep_ep package. Its methods take a GPU, and use its current stream. */
#include "compat/events.h"
#include "extension.h"

typedef struct event_object {
    PyObject ob_base;
    ty_gpu_event event;
} event_object;

static bool find_stream(PyObject *gpu, int32_t *index, void **stream)
{
    return PyArg_Parse(gpu, "i", index) &&
           ext.exchange->current_stream(DL_CUDA, *index, stream) == 0;
}

PyObject *ext_event_at(int32_t gpu, void *stream)
{
    ty_status status;
    PyObject *self = PyType_GenericAlloc((PyTypeObject *)ext.event_type, 0);
    EXT_TRY(self);
    EXT_WITHOUT_GIL(status = ty_gpu_event_record(&((event_object *)self)->event, gpu, stream));
    if (!ext_check(status))
        Py_CLEAR(self);
    return self;
}

PyObject *ext_record_event(PyObject *module, PyObject *gpu)
{
    (void)module;
    int32_t index;
    void *stream;
    return find_stream(gpu, &index, &stream) ? ext_event_at(index, stream) : NULL;
}

static PyObject *event_wait(event_object *self, PyObject *gpu)
{
    int32_t index;
    void *stream;
    ty_status status;
    EXT_TRY(find_stream(gpu, &index, &stream));
    EXT_WITHOUT_GIL(status = ty_gpu_event_wait(&self->event, index, stream));
    return ext_check(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *event_is_captured(event_object *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(self->event.captured);
}

static void event_dealloc(event_object *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    ty_gpu_event_destroy(&self->event);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {EXT_METHOD("wait", event_wait, METH_O),
                                EXT_METHOD("is_captured", event_is_captured, METH_NOARGS),
                                {0}};
static PyType_Slot slots[] = {{Py_tp_dealloc, event_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec ext_event_spec = {"tokenyard._native.Event", sizeof(event_object), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

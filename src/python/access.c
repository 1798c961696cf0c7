/* What every method needs of its group: the lock and the current stream. */
#include "extension.h"

#define LOCK_TICK_MICROSECONDS 50000

bool ext_lock(ext_group *self)
{
    unsigned long thread_id = PyThread_get_thread_ident();
    if (self->holder == thread_id)
        return ext_raise("BusyError", -1, "this thread is already inside a call of this group");
    bool taken = PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
    while (!taken) {
        EXT_WITHOUT_GIL(taken = PyThread_acquire_lock_timed(self->lock, LOCK_TICK_MICROSECONDS,
                                                            0) == PY_LOCK_ACQUIRED);
        EXT_TRY(taken || PyErr_CheckSignals() == 0);
    }
    self->holder = thread_id;
    return true;
}

void ext_leave(ext_group *self)
{
    if (self->range)
        ext_end_range(self);
    self->holder = 0;
    PyThread_release_lock(self->lock);
}

bool ext_find_stream(const ext_group *self, void **stream)
{
    *stream = NULL;
    return self->device.type == DL_CPU ||
           ext.exchange->current_stream(self->device.type, self->device.index, stream) == 0;
}

bool ext_enter(ext_group *self, void **stream)
{
    EXT_TRY(ext_find_stream(self, stream) && ext_lock(self));
    if (!self->closed)
        return true;
    ext_leave(self);
    return ext_raise("AbortedError", -1, "the group is closed");
}

static bool wrap_stream(ext_group *group, void *stream)
{
    if (group->stream_object && group->wrapped_stream == stream)
        return true;
    Py_XDECREF(group->stream_object);
    group->stream_object =
        PyObject_CallMethod(ext.accelerator, "current_stream", "i", group->device.index);
    group->wrapped_stream = stream;
    return group->stream_object != NULL;
}

bool ext_record_stream(ext_group *self, PyObject *tensor, void *stream)
{
    EXT_TRY(wrap_stream(self, stream));
    PyObject *none =
        PyObject_CallMethodObjArgs(tensor, ext.record_stream_name, self->stream_object, NULL);
    Py_XDECREF(none);
    return none != NULL;
}

bool ext_check_group(ext_group *self, ty_status status)
{
    self->failure_reported |= status == TY_PEER || status == TY_ABORTED || status == TY_SYSTEM;
    return ext_check(status);
}

PyObject *ext_leave_with(ext_group *self, ty_status status)
{
    ext_leave(self);
    return ext_check_group(self, status) ? Py_NewRef(Py_None) : NULL;
}

bool ext_is_capturing(void *stream, bool *capturing)
{
    *capturing = false;
    if (!stream)
        return true;
    PyObject *answer = PyObject_CallMethod(ext.cuda, "is_current_stream_capturing", NULL);
    EXT_TRY(answer);
    *capturing = answer == Py_True;
    Py_DECREF(answer);
    return true;
}

/* The current stream may hold the launch of a graph, which the library does not see. If there are
 * two errors, the second is the one whose message is left. */
ty_status ext_drain(ext_group *self, void *stream)
{
    PyThreadState *thread = PyEval_SaveThread();
    ty_status status = ty_group_synchronize(self->group, stream);
    if (self->last_stream != stream) {
        ty_status other = ty_group_synchronize(self->group, self->last_stream);
        status = other == TY_OK ? status : other;
    }
    PyEval_RestoreThread(thread);
    return status;
}

bool ext_begin_call(ext_group *self, const char *name, PyObject *tensors, void **stream)
{
    EXT_TRY(ext_enter(self, stream));
    ext_begin_range(self, name, "");
    self->last_stream = *stream;
    for (Py_ssize_t i = 0; *stream && i < PyTuple_Size(tensors); i++) {
        if (!ext_record_stream(self, PyTuple_GetItem(tensors, i), *stream)) {
            ext_leave(self);
            return false;
        }
    }
    return true;
}

PyObject *ext_end_call(ext_group *self, ty_status status)
{
    if (status == TY_OK && !PyErr_Occurred())
        status = ty_group_check(self->group);
    return ext_leave_with(self, status);
}

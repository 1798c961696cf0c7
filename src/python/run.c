/* Runs a call, whole or in halves. If it fails on this rank, the rank still completes the round, so
 * that no peer is left waiting. */
#include "call.h"
#include "compat/events.h"

/* A call between its halves. */
typedef struct split_call {
    PyObject ob_base;
    const ext_steps *steps;
    uint32_t recoveries; /* the group's, when it was sent */
    ext_call call;
} split_call;

static void drop_references(ext_call *call)
{
    while (call->kept_count > 0) {
        call->kept_count--;
        Py_DECREF(call->kept[call->kept_count]);
    }
}

/* The call's tensors stay in the pool of the caller's stream, and the caller holds them. Telling
 * PyTorch's allocator would take the host longer than the launch. */
static bool step_aside(ext_call *call)
{
    ty_status status;
    int32_t gpu = call->group->device.index;
    EXT_WITHOUT_GIL(status = ty_gpu_stream_follow(gpu, call->aside, call->stream));
    EXT_TRY(ext_check(status));
    call->stream = call->aside;
    call->aside = NULL;
    call->foreign = 0;
    return true;
}

/* PyTorch's allocator reuses freed memory at once, for the stream that allocated it. As long as all
 * has happened on the default stream, that is safe without being told. */
bool ext_launching(ext_call *call)
{
    ext_group *group = call->group;
    EXT_TRY(!call->aside || step_aside(call));
    group->last_stream = call->stream;
    call->shape.on_default_stream &= !call->stream;
    if (call->shape.on_default_stream || group->device.type == DL_CPU)
        return true;
    for (int32_t i = 0; i < call->kept_count; i++)
        if (call->foreign >> i & 1)
            EXT_TRY(ext_record_stream(group, call->kept[i], call->stream));
    call->foreign = 0;
    return true;
}

/* An earlier round's error waits for the layer's end. Ranks would see it at different rounds, and
 * one that stopped there would leave the others alone. */
bool ext_finished(ext_call *call, ty_status status)
{
    call->pending = NULL;
    call->ended = true;
    if (status == TY_OK && !call->in_layer && !call->group->in_layer)
        status = ty_group_check(call->group->group);
    return ext_check_group(call->group, status);
}

bool ext_note_grad(ext_call *call, PyObject *tensor)
{
    if (!call->grad || tensor == Py_None)
        return true;
    PyObject *answer = PyObject_GetAttr(tensor, ext.requires_grad_name);
    EXT_TRY(answer);
    call->wants_grad |= answer == Py_True;
    Py_DECREF(answer);
    return true;
}

bool ext_read_number(ext_call *call, const char *name, PyObject *object, int32_t least,
                     int32_t most, int32_t *number)
{
    if (object == Py_None)
        return true;
    if (!PyIndex_Check(object))
        return EXT_REFUSE_TYPE(call, "%s must be an integer, but is %R", name, object);
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(object, &overflow);
    EXT_TRY(value != -1 || !PyErr_Occurred());
    if (overflow || value < least || value > most)
        return EXT_REFUSE(call, "%s is %R, but must be from %d to %d", name, object, least, most);
    *number = (int32_t)value;
    return true;
}

bool ext_read_word(ext_call *call, const char *name, PyObject *object, const char *const *words,
                   int32_t *index)
{
    if (object == Py_None)
        return true;
    for (int32_t i = 0; words[i] && PyUnicode_Check(object); i++) {
        if (PyUnicode_CompareWithASCIIString(object, words[i]) == 0) {
            *index = i;
            return true;
        }
    }
    char list[128] = "";
    for (int32_t i = 0, at = 0; words[i]; i++)
        at += snprintf(list + at, sizeof list - (size_t)at, "%s'%s'", i ? " or " : "", words[i]);
    return EXT_REFUSE(call, "%s is %R, but must be %s", name, object, list);
}

bool ext_read_waits(ext_call *call, PyObject *object, int64_t **waits)
{
    ext_expected expected = {"waits", EXT_OUTPUT, EXT_INT64, 1, {call->group->options.ranks},
                             "ranks"};
    ext_tensor tensor;
    EXT_TRY(ext_read_optional(call, object, &expected, &tensor));
    *waits = tensor.data;
    return true;
}

static bool send_nothing(const ext_steps *steps, ext_call *call)
{
    ty_plan *plan;
    EXT_TRY(ext_check(ty_plan_create(call->group->group, &plan)));
    ty_status status;
    call->group->last_stream = call->stream;
    EXT_WITHOUT_GIL(status = steps->send_nothing(plan, call->stream, &call->pending));
    ty_plan_destroy(plan);
    return ext_check_group(call->group, status);
}

/* The status is dropped: the call has already raised, and a later call reports a failed group. */
static void receive_nothing(const ext_steps *steps, ext_call *call)
{
    call->group->last_stream = call->stream;
    EXT_WITHOUT_GIL(steps->receive_nothing(call->pending, call->stream));
    call->pending = NULL;
    call->ended = true;
}

static bool raised(const char *kind, const ext_exception *exception)
{
    PyObject *type = PyObject_GetAttrString(ext.errors, kind);
    bool matches = type && PyErr_GivenExceptionMatches(exception->type, type);
    Py_XDECREF(type);
    return matches;
}

static void abandon_round(const ext_steps *steps, ext_call *call)
{
    if (call->pending || send_nothing(steps, call))
        receive_nothing(steps, call);
    else if (PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
}

/* Completes the round of a call that has raised. A layer's dispatch may have failed on this rank
 * alone, so it also abandons the combine that the peers go on to. */
static void abandon_after_error(const ext_steps *steps, ext_call *call)
{
    ext_exception cause = ext_save_exception();
    if (!call->ended)
        abandon_round(steps, call);
    if (!PyErr_Occurred() && raised("PeerError", &cause)) {
        bool is_untagged = steps->counts && call->rows.object && !call->state && !call->shape.tag;
        if (is_untagged && !raised("MismatchError", &cause))
            ext_note_failure(call->group, call->rows.object);
    } else if (call->in_layer && !PyErr_Occurred() && !raised("BusyError", &cause)) {
        abandon_round(steps, call);
    }
    ext_restore_exception(&cause);
}

static bool takes_two(Py_ssize_t count)
{
    return count == 2 || ext_raise("ArgumentTypeError", -1, "expected 2 arguments, got %zd", count);
}

PyObject *ext_run_whole(const ext_steps *steps, ext_group *self, PyObject *const *arguments,
                        Py_ssize_t count)
{
    ext_call call = {.group = self};
    EXT_TRY(takes_two(count) && ext_enter(self, &call.stream));
    ext_begin_range(self, steps->name, "");
    PyObject *result = NULL;
    if (steps->read_source(&call, arguments[0]))
        result = steps->whole(&call, arguments[1]);
    if (!result)
        abandon_after_error(steps, &call);
    ext_leave(self);
    drop_references(&call);
    return result;
}

PyObject *ext_run_abandon(const ext_steps *steps, ext_group *self)
{
    ext_call call = {.group = self};
    EXT_TRY(ext_enter(self, &call.stream));
    if (send_nothing(steps, &call))
        receive_nothing(steps, &call);
    ext_leave(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Bad input still takes a lane, as it does on the peers, and is raised by the receive half. */
static bool send(const ext_steps *steps, ext_call *call, PyObject *source, PyObject *lend)
{
    int lends = PyObject_IsTrue(lend);
    if (lends >= 0 && steps->read_source(call, source) && steps->send(call, lends ? TY_LEND : 0))
        return true;
    EXT_TRY(!call->ended);
    call->refusal = ext_save_exception();
    return send_nothing(steps, call);
}

PyObject *ext_run_send(const ext_steps *steps, ext_group *self, PyObject *const *arguments,
                       Py_ssize_t count)
{
    EXT_TRY(takes_two(count));
    PyObject *object = PyType_GenericAlloc((PyTypeObject *)ext.call_type, 0);
    EXT_TRY(object);
    split_call *split = (split_call *)object;
    split->steps = steps;
    split->call.group = (ext_group *)Py_NewRef((PyObject *)self);
    bool sent = ext_enter(self, &split->call.stream);
    if (sent) {
        ext_begin_range(self, steps->name, "_send");
        split->recoveries = self->recoveries;
        sent = send(steps, &split->call, arguments[0], arguments[1]);
        ext_leave(self);
    }
    if (!sent)
        Py_CLEAR(object);
    return object;
}

/* A recovery drops pending calls, so this one's lane may hold another by now. */
static bool was_dropped(const split_call *split)
{
    return split->recoveries != split->call.group->recoveries;
}

static PyObject *resume(split_call *split, PyObject *(*step)(ext_call *, PyObject *),
                        PyObject *target, void *stream)
{
    ext_call *call = &split->call;
    if (!call->pending) {
        EXT_REFUSE(call, "this call has already ended");
        return NULL;
    }
    if (was_dropped(split)) {
        call->pending = NULL;
        call->ended = true;
        EXT_REFUSE(call, "a recovery has dropped this call; send it again");
        return NULL;
    }
    if (stream != call->stream)
        call->foreign = call->tensors;
    call->stream = stream;
    call->allocates_fast = false;
    PyObject *result =
        call->refusal.type ? ext_restore_exception(&call->refusal) : step(call, target);
    if (!result)
        abandon_after_error(split->steps, call);
    return result;
}

static PyObject *run_step(split_call *split, PyObject *(*step)(ext_call *, PyObject *),
                          PyObject *target)
{
    ext_group *self = split->call.group;
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    ext_begin_range(self, split->steps->name,
                    step == split->steps->receive ? "_receive" : "_counts");
    PyObject *result = resume(split, step, target, stream);
    ext_leave(self);
    if (split->call.ended)
        drop_references(&split->call);
    return result;
}

static PyObject *split_receive(split_call *split, PyObject *target)
{
    return run_step(split, split->steps->receive, target);
}

static PyObject *split_counts(split_call *split, PyObject *unused)
{
    return split->steps->counts ? run_step(split, split->steps->counts, unused)
                                : PyErr_Format(PyExc_TypeError, "a combine has no counts");
}

/* This cannot run the receive half, since ranks collect their garbage at different times. */
static void split_dealloc(split_call *split)
{
    PyTypeObject *type = Py_TYPE((PyObject *)split);
    ext_call *call = &split->call;
    ext_exception current = ext_save_exception();
    if (call->pending && !was_dropped(split) && !call->group->closed &&
        !call->group->failure_reported &&
        PyErr_WarnEx(PyExc_RuntimeWarning,
                     "a tokenyard call was sent and never received, so its lane stays busy", 1) < 0)
        PyErr_WriteUnraisable(NULL);
    ext_restore_exception(&call->refusal);
    PyErr_Clear();
    drop_references(call);
    Py_DECREF((PyObject *)call->group);
    PyObject_Free(split);
    Py_DECREF(type);
    ext_restore_exception(&current);
}

static PyMethodDef methods[] = {EXT_METHOD("receive", split_receive, METH_O),
                                EXT_METHOD("counts", split_counts, METH_NOARGS),
                                {0}};
static PyType_Slot slots[] = {{Py_tp_dealloc, split_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec ext_call_spec = {"tokenyard._native.Call", sizeof(split_call), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

/* The group's type: its creation, its health, its destruction and its table of methods. */
#include "extension.h"

/* The library calls these two without the GIL. An exception stays set until it has returned. */
static int all_gather(void *context, const void *mine, void *all, size_t bytes)
{
    ext_group *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *gathered = NULL;
    if (!PyErr_Occurred())
        gathered = PyObject_CallFunction(self->all_gather, "y#", mine, (Py_ssize_t)bytes);
    size_t total = gathered ? (size_t)PyBytes_Size(gathered) : 0; /* some ranks may be left out */
    bool whole = total && total % bytes == 0 && total / bytes <= (size_t)self->options.ranks;
    if (whole)
        memcpy(all, PyBytes_AsString(gathered), total);
    Py_XDECREF(gathered);
    PyGILState_Release(gil);
    return !whole;
}

static int interrupted(void *context)
{
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(gil);
    return raised;
}

bool ext_read_limits(PyObject *limits, ty_group_options *options)
{
    PyObject *placement;
    unsigned long long message_bytes;
    Py_ssize_t partner_bytes;
    EXT_TRY(PyArg_ParseTuple(limits, "iiiiiiiiiO(IKiz#)", &options->hidden, &options->dtype,
                             &options->num_experts, &options->top_k, &options->max_tokens,
                             &options->lanes, &options->route, &options->island_ranks,
                             &options->spare_experts, &placement, &options->uses, &message_bytes,
                             &options->messages, &options->partners, &partner_bytes));
    options->message_bytes = message_bytes;
    options->num_partners = (int32_t)((size_t)partner_bytes / sizeof *options->partners);
    if (placement == Py_None)
        return true;
    int32_t *table = PyMem_Calloc((size_t)options->num_experts, sizeof *table);
    EXT_TRY((options->placement = table) || PyErr_NoMemory());
    for (int32_t expert = 0; expert < options->num_experts; expert++) {
        PyObject *rank = PyTuple_GetItem(placement, expert);
        EXT_TRY(rank && PyArg_Parse(rank, "i", &table[expert]));
    }
    return true;
}

/* The library's sizes rise in steps, whose pattern repeats well within this count. */
enum { PERIOD = 1024 };

static ext_words bound(const uint64_t bytes[PERIOD + 1])
{
    ext_words words = {.each = (int64_t)(bytes[PERIOD] - bytes[0] + 4 * PERIOD - 1) / (4 * PERIOD)};
    for (int64_t count = 0; count < PERIOD; count++) {
        int64_t base = (int64_t)(bytes[count] + 3) / 4 - words.each * count;
        words.base = base > words.base ? base : words.base;
    }
    return words;
}

static void measure_plans(ext_group *self)
{
    uint64_t routing[PERIOD + 1], arrival[PERIOD + 1];
    for (int32_t count = 0; count <= PERIOD; count++) {
        routing[count] = ty_routing_memory_size(self->group, count);
        arrival[count] = ty_arrival_memory_size(self->group, count);
    }
    self->routing_words = bound(routing);
    self->arrival_words = bound(arrival);
}

static bool create(ext_group *self, PyObject *arguments)
{
    ty_group_options *options = &self->options;
    PyObject *gather, *limits, *likes, *items[EXT_LIKES], *shortcut[3];
    EXT_TRY(PyArg_ParseTuple(
        arguments, "i(iipO)O(pidiizz)O(OOO)", &self->handle, &options->rank, &options->ranks,
        &options->joins, &gather, &limits, &options->device, &options->device_index,
        &options->timeout, &options->sms, &options->window_memory, &options->network_provider,
        &options->network_interface, &likes, &shortcut[0], &shortcut[1], &shortcut[2]));
    EXT_TRY(ext_unpack(likes, EXT_LIKES, items) && ext_read_limits(limits, options));
    for (int like = 0; like < EXT_LIKES; like++)
        self->likes[like] = Py_NewRef(items[like]);
    self->shortcut.empty_strided = Py_NewRef(shortcut[0]);
    self->shortcut.current_device = Py_NewRef(shortcut[1]);
    self->shortcut.is_deterministic = Py_NewRef(shortcut[2]);
    self->all_gather = Py_NewRef(gather);
    self->device = (dl_device){options->device ? DL_CUDA : DL_CPU, options->device_index};
    EXT_TRY((self->lock = PyThread_allocate_lock()) || PyErr_NoMemory());
    EXT_TRY(ext_find_stream(self, &options->stream));

    options->size = sizeof *options;
    options->all_gather = all_gather;
    options->interrupted = interrupted;
    options->context = self;
    ty_status status;
    EXT_WITHOUT_GIL(status = ty_group_create(options, &self->group));
    self->info.size = sizeof self->info;
    if (!ext_check(status) || !ext_check(ty_group_get_info(self->group, &self->info))) {
        ty_group_destroy(self->group);
        return false;
    }
    measure_plans(self);
    return true;
}

static PyObject *group_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)keywords;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !create((ext_group *)self, arguments))
        Py_CLEAR(self);
    return self;
}

/* Only Python knows when it is safe to destroy the library's group. One that it left, as a forked
 * child does, stays. */
static void group_dealloc(ext_group *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    for (int like = 0; like < EXT_LIKES; like++)
        Py_XDECREF(self->likes[like]);
    Py_XDECREF(self->shortcut.empty_strided);
    Py_XDECREF(self->shortcut.current_device);
    Py_XDECREF(self->shortcut.is_deterministic);
    Py_XDECREF(self->all_gather);
    Py_XDECREF(self->stream_object);
    PyMem_Free((void *)self->options.placement);
    if (self->lock)
        PyThread_free_lock(self->lock);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *info(ext_group *self, PyObject *unused)
{
    (void)unused;
    const ty_group_info *i = &self->info;
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    PyObject *experts = ext_tuple_of(i->local_experts, i->num_local_experts);
    PyObject *island_of = experts ? ext_tuple_of(i->island_of, self->options.ranks) : NULL;
    ext_leave(self);
    const ext_words *routing = &self->routing_words, *arrival = &self->arrival_words;
#define FIELD(name) #name, i->name
    return Py_BuildValue(
        "{sN sN si si si si si si si si ss ss ss sK sK s(LLLL) sK}", "local_experts", experts,
        "island_of", island_of, FIELD(sms), FIELD(calls_ahead), FIELD(ranks_on_device),
        FIELD(window_memory), FIELD(split_tokens), FIELD(islands), FIELD(route),
        FIELD(network_memory), FIELD(path), FIELD(network_provider), FIELD(network_interface),
        "window_bytes", (unsigned long long)i->window_bytes, "calls_kept",
        (unsigned long long)i->calls_kept, "plan_words", (long long)routing->base,
        (long long)routing->each, (long long)arrival->base, (long long)arrival->each, "choices_at",
        (unsigned long long)ty_routing_memory_size(self->group, 0) / sizeof(int32_t));
}

static PyObject *stats(ext_group *self, PyObject *unused)
{
    (void)unused;
    ty_group_stats totals = {.size = sizeof totals};
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = ty_group_get_stats(self->group, &totals));
    ext_leave(self);
    EXT_TRY(ext_check(status));
    return Py_BuildValue("KKKK", (unsigned long long)totals.dispatch_link_rows,
                         (unsigned long long)totals.combine_link_rows,
                         (unsigned long long)totals.dispatch_network_rows,
                         (unsigned long long)totals.combine_network_rows);
}

static PyObject *check(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    ty_status status = ty_group_check(self->group);
    ext_leave(self);
    return ext_check_group(self, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *synchronize(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    ty_status status = ext_drain(self, stream);
    ext_leave(self);
    return ext_check_group(self, status) ? Py_NewRef(Py_None) : NULL;
}

/* Takes no lock: the GIL keeps `destroy` from coming in between. */
static PyObject *abort_group(ext_group *self, PyObject *unused)
{
    (void)unused;
    ty_group_abort(self->group);
    Py_RETURN_NONE;
}

/* Refuses all later calls, and ends one that is under way. */
static PyObject *shut(ext_group *self, PyObject *unused)
{
    (void)unused;
    self->closed = true;
    if (self->holder)
        ty_group_abort(self->group);
    return PyBool_FromLong(self->holder == PyThread_get_thread_ident());
}

/* Destroying a group abandons the calls that are still queued, so they get to finish first. */
static PyObject *finish(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    EXT_TRY(ext_find_stream(self, &stream) && ext_lock(self));
    ty_status status = self->group ? ext_drain(self, stream) : TY_OK;
    ext_leave(self);
    bool news = !self->failure_told && status != TY_ABORTED;
    return ext_check_group(self, news ? status : TY_OK) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *destroy(ext_group *self, PyObject *unused)
{
    (void)unused;
    EXT_TRY(ext_lock(self));
    ty_group *group = self->group;
    self->group = NULL;
    self->closed = true;
    EXT_WITHOUT_GIL(ty_group_destroy(group));
    ext_leave(self);
    Py_RETURN_NONE;
}

/* In a forked child, which has none of the library's threads, nor one that held the lock. */
static PyObject *disown(ext_group *self, PyObject *unused)
{
    (void)unused;
    self->group = NULL;
    self->closed = true;
    if (self->holder != PyThread_get_thread_ident()) {
        (void)PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
        ext_leave(self);
    }
    Py_RETURN_NONE;
}

#define METHOD(name, function, flags)                                                              \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, NULL                                 \
    }

static PyMethodDef methods[] = {
    METHOD("dispatch", ext_dispatch, METH_FASTCALL),
    METHOD("dispatch_send", ext_dispatch_send, METH_FASTCALL),
    METHOD("dispatch_counts", ext_dispatch_counts, METH_FASTCALL),
    METHOD("dispatch_receive", ext_dispatch_receive, METH_FASTCALL),
    METHOD("combine", ext_combine, METH_FASTCALL),
    METHOD("combine_adding_side", ext_combine_adding_side, METH_FASTCALL),
    METHOD("combine_send", ext_combine_send, METH_FASTCALL),
    METHOD("combine_receive", ext_combine_receive, METH_FASTCALL),
    METHOD("abandon", ext_abandon, METH_NOARGS),
    METHOD("buffer_create", ext_buffer_create, METH_VARARGS),
    METHOD("buffer_acquire", ext_buffer_acquire, METH_O),
    METHOD("buffer_destroy", ext_buffer_destroy, METH_O),
    METHOD("placement_create", ext_placement_create, METH_VARARGS),
    METHOD("placement_set", ext_placement_set, METH_VARARGS),
    METHOD("placement_destroy", ext_placement_destroy, METH_O),
    METHOD("storage_create", ext_storage_create, METH_VARARGS),
    METHOD("storage_destroy", ext_storage_destroy, METH_O),
    METHOD("pass_messages", ext_pass_messages, METH_VARARGS),
    METHOD("barrier", ext_barrier, METH_NOARGS),
    METHOD("all_gather", ext_all_gather, METH_VARARGS),
    METHOD("reduce_scatter", ext_reduce_scatter, METH_VARARGS),
    METHOD("all_reduce", ext_all_reduce, METH_VARARGS),
    METHOD("prefetch_weights", ext_prefetch_weights, METH_VARARGS),
    METHOD("reduce_gradients", ext_reduce_gradients, METH_VARARGS),
    METHOD("lookup", ext_lookup, METH_VARARGS),
    METHOD("info", info, METH_NOARGS),
    METHOD("stats", stats, METH_NOARGS),
    METHOD("profile", ext_profile, METH_O),
    METHOD("members", ext_members, METH_NOARGS),
    METHOD("recover", ext_recover, METH_VARARGS),
    METHOD("admit", ext_admit, METH_O),
    METHOD("check", check, METH_NOARGS),
    METHOD("synchronize", synchronize, METH_NOARGS),
    METHOD("abort", abort_group, METH_NOARGS),
    METHOD("shut", shut, METH_NOARGS),
    METHOD("finish", finish, METH_NOARGS),
    METHOD("destroy", destroy, METH_NOARGS),
    METHOD("disown", disown, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, group_new},
    {Py_tp_dealloc, group_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec ext_group_spec = {"tokenyard._native.Group", sizeof(ext_group), 0, Py_TPFLAGS_DEFAULT,
                              slots};

/* The Group type: creation, queries, teardown and the table of methods. */
#include "extension.h"

#include "backend/hooks.h"
#include "os/clock.h"
#include "protocol/plan.h"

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
    EXT_TRY(PyArg_ParseTuple(limits, "iiiiiiiiiOIKiz#", &options->hidden, &options->dtype,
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

/* The least linear bound on sizes that were sampled for the counts 0 to PERIOD. */
static ext_words linear_bound(const uint64_t bytes[PERIOD + 1])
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
    self->routing_words = linear_bound(routing);
    self->arrival_words = linear_bound(arrival);
}

static bool create(ext_group *self, PyObject *arguments)
{
    ty_group_options *options = &self->options;
    ty_hooks hooks = {0};
    PyObject *gather, *limits, *likes, *items[EXT_LIKES], *allocator[3];
    EXT_TRY(PyArg_ParseTuple(arguments, "i(iipOd)O(piddiizz)O(OOO)", &self->handle, &options->rank,
                             &options->ranks, &options->joins, &gather, &hooks.join_timeout,
                             &limits, &options->device, &options->device_index, &options->timeout,
                             &hooks.time_scale, &options->sms, &options->window_memory,
                             &options->network_provider, &options->network_interface, &likes,
                             &allocator[0], &allocator[1], &allocator[2]));
    EXT_TRY(ext_unpack(likes, EXT_LIKES, items) && ext_read_limits(limits, options));
    for (int like = 0; like < EXT_LIKES; like++)
        self->likes[like] = Py_NewRef(items[like]);
    self->allocator.empty_strided = Py_NewRef(allocator[0]);
    self->allocator.current_device = Py_NewRef(allocator[1]);
    self->allocator.is_deterministic = Py_NewRef(allocator[2]);
    self->all_gather = Py_NewRef(gather);
    self->device = (dl_device){options->device ? DL_CUDA : DL_CPU, options->device_index};
    EXT_TRY((self->lock = PyThread_allocate_lock()) || PyErr_NoMemory());
    EXT_TRY(ext_find_stream(self, &options->stream));

    options->size = sizeof *options;
    options->all_gather = all_gather;
    options->interrupted = interrupted;
    options->log = ext_log;
    options->context = self;
    ty_status status;
    EXT_WITHOUT_GIL(status = ty_group_create_hooked(options, &hooks, &self->group));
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

/* This does not destroy the library's group: only Python knows when that is safe, and in a forked
 * child it never is. */
static void group_dealloc(ext_group *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    for (int like = 0; like < EXT_LIKES; like++)
        Py_XDECREF(self->likes[like]);
    Py_XDECREF(self->allocator.empty_strided);
    Py_XDECREF(self->allocator.current_device);
    Py_XDECREF(self->allocator.is_deterministic);
    Py_XDECREF(self->all_gather);
    Py_XDECREF(self->stream_object);
    Py_XDECREF(self->resume.failed_x);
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
    int32_t members[TY_MAX_RANKS], count = 0;
    for (int32_t rank = 0; rank < self->options.ranks; rank++)
        if (!i->excluded || !i->excluded[rank])
            members[count++] = rank;
    ext_leave(self);
    const ext_words *routing = &self->routing_words, *arrival = &self->arrival_words;
#define FIELD(name) #name, i->name
    return Py_BuildValue(
        "{sN sN sN si si si si si si si si ss ss ss sN sK sK s(LLLL) s(ii)}", "local_experts",
        experts, "island_of", island_of, "members", island_of ? ext_tuple_of(members, count) : NULL,
        FIELD(sms), FIELD(calls_ahead), FIELD(ranks_on_device), FIELD(window_memory),
        FIELD(split_tokens), FIELD(islands), FIELD(route), FIELD(network_memory), FIELD(path),
        FIELD(network_provider), FIELD(network_interface), "fallback",
        PyUnicode_FromFormat("%s", i->fallback), "window_bytes",
        (unsigned long long)i->window_bytes, "calls_kept", (unsigned long long)i->calls_kept,
        "plan_words", (long long)routing->base, (long long)routing->each, (long long)arrival->base,
        (long long)arrival->each, "choice_words",
        (int)(ty_routing_memory_size(self->group, 0) / sizeof(int32_t)),
        (int)(sizeof(ty_choice) / sizeof(int32_t)));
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
    return ext_leave_with(self, ty_group_check(self->group));
}

static PyObject *synchronize(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    return ext_leave_with(self, ext_drain(self, stream));
}

/* Takes no lock: the GIL keeps `destroy` from coming in between. */
static PyObject *abort_group(ext_group *self, PyObject *unused)
{
    (void)unused;
    ty_group_abort(self->group);
    Py_RETURN_NONE;
}

/* Refuses all later calls, and aborts one that is under way. Returns whether that one is this
 * thread's own, as it may be in a signal handler. */
static PyObject *refuse_calls(ext_group *self, PyObject *unused)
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
    return ext_leave_with(self, self->failure_reported || status == TY_ABORTED ? TY_OK : status);
}

static PyObject *destroy(ext_group *self, PyObject *unused)
{
    (void)unused;
    EXT_TRY(ext_lock(self));
    ty_group *group = self->group;
    self->group = NULL;
    self->closed = true;
    while (self->readers)
        EXT_WITHOUT_GIL(ty_clock_sleep(TY_MILLISECOND));
    EXT_WITHOUT_GIL(ty_group_destroy(group));
    ext_leave(self);
    Py_RETURN_NONE;
}

/* For a forked child, in which neither the library's threads nor the lock's holder exist. */
static PyObject *disown(ext_group *self, PyObject *unused)
{
    (void)unused;
    self->group = NULL;
    self->closed = true;
    self->readers = 0;
    if (self->holder != PyThread_get_thread_ident()) {
        (void)PyThread_acquire_lock(self->lock, NOWAIT_LOCK);
        ext_leave(self);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    EXT_METHOD("dispatch", ext_dispatch, METH_FASTCALL),
    EXT_METHOD("dispatch_send", ext_dispatch_send, METH_FASTCALL),
    EXT_METHOD("combine", ext_combine, METH_FASTCALL),
    EXT_METHOD("combine_ranks", ext_combine_ranks, METH_FASTCALL),
    EXT_METHOD("combine_send", ext_combine_send, METH_FASTCALL),
    EXT_METHOD("experts_if_plain", ext_experts_if_plain, METH_FASTCALL),
    EXT_METHOD("await_peers", ext_await_peers, METH_NOARGS),
    EXT_METHOD("show_failure", ext_show_failure, METH_VARARGS),
    EXT_METHOD("hurry", ext_hurry, METH_O),
    EXT_METHOD("probe_excluded", ext_probe_excluded, METH_O),
    EXT_METHOD("abandon", ext_abandon, METH_NOARGS),
    EXT_METHOD("has_gemms", ext_has_gemms, METH_NOARGS),
    EXT_METHOD("describe_layer", ext_describe_layer, METH_VARARGS),
    EXT_METHOD("layer", ext_layer, METH_VARARGS),
    EXT_METHOD("layer_rounds", ext_layer_rounds, METH_VARARGS),
    EXT_METHOD("run_experts", ext_run_experts, METH_VARARGS),
    EXT_METHOD("buffer_create", ext_buffer_create, METH_VARARGS),
    EXT_METHOD("buffer_acquire", ext_buffer_acquire, METH_O),
    EXT_METHOD("placement_create", ext_placement_create, METH_VARARGS),
    EXT_METHOD("placement_set", ext_placement_set, METH_VARARGS),
    EXT_METHOD("storage_create", ext_storage_create, METH_VARARGS),
    EXT_METHOD("destroy_handle", ext_destroy_handle, METH_O),
    EXT_METHOD("pass_messages", ext_pass_messages, METH_VARARGS),
    EXT_METHOD("barrier", ext_barrier, METH_VARARGS),
    EXT_METHOD("collective", ext_collective, METH_VARARGS),
    EXT_METHOD("replicas", ext_replicas, METH_VARARGS),
    EXT_METHOD("lookup", ext_lookup, METH_VARARGS),
    EXT_METHOD("info", info, METH_NOARGS),
    EXT_METHOD("stats", stats, METH_NOARGS),
    EXT_METHOD("profile", ext_profile, METH_O),
    EXT_METHOD("metrics", ext_metrics, METH_NOARGS),
    EXT_METHOD("all_gather", ext_all_gather, METH_VARARGS),
    EXT_METHOD("survey", ext_survey, METH_NOARGS),
    EXT_METHOD("sleep", ext_sleep, METH_NOARGS),
    EXT_METHOD("wake", ext_wake, METH_NOARGS),
    EXT_METHOD("is_asleep", ext_is_asleep, METH_NOARGS),
    EXT_METHOD("recover", ext_recover, METH_VARARGS),
    EXT_METHOD("admit", ext_admit, METH_O),
    EXT_METHOD("resume", ext_resume, METH_O),
    EXT_METHOD("add_steps", ext_add_steps, METH_VARARGS),
    EXT_METHOD("check", check, METH_NOARGS),
    EXT_METHOD("synchronize", synchronize, METH_NOARGS),
    EXT_METHOD("abort", abort_group, METH_NOARGS),
    EXT_METHOD("refuse_calls", refuse_calls, METH_NOARGS),
    EXT_METHOD("finish", finish, METH_NOARGS),
    EXT_METHOD("destroy", destroy, METH_NOARGS),
    EXT_METHOD("disown", disown, METH_NOARGS),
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

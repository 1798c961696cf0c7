/* Placements, and their planner. Python passes every array as the bytes of its C type. */
#include "extension.h"

static bool fills_seats(const ty_group_options *options, Py_ssize_t bytes)
{
    Py_ssize_t seats = options->num_experts + (Py_ssize_t)options->ranks * options->spare_experts;
    return bytes == seats * (Py_ssize_t)sizeof(int32_t) ||
           ext_raise("ArgumentError", -1, "%zd bytes do not list %zd seats", bytes, seats);
}

PyObject *ext_placement_create(ext_group *self, PyObject *arguments)
{
    const int32_t *experts;
    Py_ssize_t bytes;
    void *stream;
    ty_placement *placement;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "y#", &experts, &bytes));
    EXT_TRY(fills_seats(&self->options, bytes) && ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = ty_placement_create(self->group, experts, &placement));
    ext_leave(self);
    return ext_check_group(self, status) ? ext_wrap_handle(self, placement, EXT_PLACEMENT) : NULL;
}

PyObject *ext_placement_set(ext_group *self, PyObject *arguments)
{
    PyObject *handle;
    const int32_t *experts;
    Py_ssize_t bytes;
    void *stream;
    ty_status status = TY_OK;
    EXT_TRY(PyArg_ParseTuple(arguments, "Oy#", &handle, &experts, &bytes));
    EXT_TRY(fills_seats(&self->options, bytes) && ext_enter(self, &stream));
    ty_placement *placement = ext_unwrap_handle(self, handle, EXT_PLACEMENT);
    if (placement && (status = ext_drain(self, stream)) == TY_OK)
        EXT_WITHOUT_GIL(status = ty_placement_set(placement, experts, stream));
    return ext_leave_with(self, status);
}

PyObject *ext_balance(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_balance_input in = {.size = sizeof in};
    ty_balance_output out = {.size = sizeof out};
    Py_ssize_t load_bytes, seat_bytes, ranks;
    EXT_TRY(PyArg_ParseTuple(arguments, "y#y#y#iiid", &in.loads, &load_bytes, &in.current,
                             &seat_bytes, &in.excluded, &ranks, &in.spare_experts, &in.min_replicas,
                             &in.max_moves, &in.tolerance));
    in.ranks = (int32_t)ranks;
    in.num_experts = (int32_t)((size_t)load_bytes / sizeof *in.loads);
    ty_group_options shape = {
        .ranks = in.ranks, .num_experts = in.num_experts, .spare_experts = in.spare_experts};
    EXT_TRY(fills_seats(&shape, seat_bytes));
    PyObject *experts = PyBytes_FromStringAndSize(NULL, seat_bytes);
    EXT_TRY(experts);
    out.experts = (int32_t *)(void *)PyBytes_AsString(experts);
    ty_status status;
    EXT_WITHOUT_GIL(status = ty_balance(&in, &out));
    if (ext_check(status))
        return Py_BuildValue("Nidd", experts, out.moves, out.imbalance_before, out.imbalance);
    Py_DECREF(experts);
    return NULL;
}

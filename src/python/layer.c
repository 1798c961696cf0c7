/* The whole layer, and the experts alone. These take bare addresses: Python has checked the
 * tensors. */
#include "ep/layer.h"
#include "ep/fusion.h"
#include "extension.h"

#define ADDRESS(pointer) ext_read_address, &(pointer)

/* Converters for PyArg_ParseTuple's format O&, from tuples in the order of the structs' fields. */
static int read_experts(PyObject *given, void *result)
{
    ty_experts *e = result;
    e->size = sizeof *e;
    return PyArg_ParseTuple(given, "iiiiiiiffO&O&O&O&O&O&", &e->count, &e->hidden, &e->inner,
                            &e->format, &e->transposed, &e->gate, &e->activation, &e->alpha,
                            &e->limit, ADDRESS(e->up), ADDRESS(e->down), ADDRESS(e->up_scales),
                            ADDRESS(e->down_scales), ADDRESS(e->up_bias), ADDRESS(e->down_bias));
}

static bool read_input(ext_group *self, PyObject *given, ty_layer_input *in)
{
    PyObject *placement = NULL;
    in->size = sizeof *in;
    EXT_TRY(PyArg_ParseTuple(given, "iiiiIilO&O&O&O&|O", &in->num_tokens, &in->most_tokens,
                             &in->top_k, &in->id_type, &in->tag, &in->dtype, &in->capacity,
                             ADDRESS(in->rows), ADDRESS(in->scales), ADDRESS(in->ids),
                             ADDRESS(in->weights), &placement));
    return !placement || (in->placement = ext_unwrap_handle(self, placement, EXT_PLACEMENT));
}

PyObject *ext_has_gemms(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = ty_experts_load(self->group));
    ext_leave(self);
    return status == TY_UNAVAILABLE || ext_check(status) ? PyBool_FromLong(status == TY_OK) : NULL;
}

/* Returns (fused, memory_bytes). */
PyObject *ext_describe_layer(ext_group *self, PyObject *arguments)
{
    ty_experts experts = {0};
    ty_layer_input input = {0};
    ty_layer_info info = TY_INIT(ty_layer_info, .fused = 0);
    PyObject *given;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "O&O", read_experts, &experts, &given) &&
            read_input(self, given, &input) && ext_enter(self, &stream));
    EXT_WITHOUT_GIL(status = ty_layer_describe(self->group, &experts, &input, &info));
    ext_leave(self);
    EXT_TRY(ext_check(status));
    return Py_BuildValue("(NK)", PyBool_FromLong(info.fused),
                         (unsigned long long)info.memory_bytes);
}

PyObject *ext_layer(ext_group *self, PyObject *arguments)
{
    ty_experts experts = {0};
    ty_layer_input input = {0};
    ty_layer_output output = TY_INIT(ty_layer_output, .rows = NULL);
    PyObject *given, *tensors;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "O&O(O&O&O&k)O!", read_experts, &experts, &given,
                             ADDRESS(output.rows), ADDRESS(output.lost), ADDRESS(output.memory),
                             &output.memory_bytes, &PyTuple_Type, &tensors) &&
            read_input(self, given, &input) && ext_begin_call(self, "layer", tensors, &stream));
    EXT_WITHOUT_GIL(status = ty_layer(self->group, &experts, &input, &output, stream));
    return ext_end_call(self, status);
}

/* Takes (most_tokens, fused), or no tokens to end them: see ep/layer.h. */
PyObject *ext_layer_rounds(ext_group *self, PyObject *arguments)
{
    int most_tokens, fused;
    EXT_TRY(PyArg_ParseTuple(arguments, "ip", &most_tokens, &fused) && ext_lock(self));
    self->in_layer = most_tokens > 0;
    if (self->group)
        ty_layer_begin(self->group, most_tokens, fused);
    return ext_leave_with(self, TY_OK);
}

static int read_rows(PyObject *given, void *result)
{
    ty_expert_rows *r = result;
    EXT_TRY(PyArg_ParseTuple(
        given, "iO&O&O&O&O&O&O&|O&O&O&", &r->capacity, ADDRESS(r->offsets), ADDRESS(r->rows),
        ADDRESS(r->scales), ADDRESS(r->weights), ADDRESS(r->inner), ADDRESS(r->inner_scales),
        ADDRESS(r->out), ADDRESS(r->preactivations), ADDRESS(r->activations), ADDRESS(r->dots)));
    r->inner_capacity = r->capacity;
    return true;
}

/* Takes (experts, rows), and for the fused kernel (top_k, origins, memory) too. */
PyObject *ext_run_experts(ext_group *self, PyObject *arguments)
{
    ty_experts given = {0}, experts;
    ty_expert_rows rows = {0};
    ty_fused_rows fused = {0};
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "O&O&|iO&O&", read_experts, &given, read_rows, &rows,
                             &fused.top_k, ADDRESS(fused.origins), ADDRESS(fused.memory)) &&
            ext_enter(self, &stream));
    fused.capacity = rows.capacity;
    EXT_WITHOUT_GIL(status = ty_experts_read(self->group, &given, &experts));
    if (status == TY_OK && fused.memory)
        EXT_WITHOUT_GIL(status = ty_fusion_run(self->group, &experts, &rows, &fused, stream));
    else if (status == TY_OK)
        EXT_WITHOUT_GIL(status = ty_experts_run(self->group, &experts, &rows, stream));
    return ext_leave_with(self, status);
}

/* Takes (capacity, experts). */
PyObject *ext_fusion_bytes(PyObject *module, PyObject *arguments)
{
    (void)module;
    int capacity, experts;
    EXT_TRY(PyArg_ParseTuple(arguments, "ii", &capacity, &experts));
    return PyLong_FromUnsignedLongLong(ty_fusion_memory_size(capacity, experts));
}

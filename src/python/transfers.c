/* Messages, collectives, replicas and lookups. Python has checked the tensors, and passes their
 * addresses, an array of structs as its bytes, and last the tensors that the call uses. */
#include "extension.h"
#include "transfer/transfer.h"

/* Reads (partner, address, bytes). None leaves the size 0. */
static int read_message(PyObject *given, void *result)
{
    ty_message *message = result;
    unsigned long long bytes;
    if (given == Py_None)
        return true;
    EXT_TRY(PyArg_ParseTuple(given, "iO&K", &message->partner, ext_read_address, &message->data,
                             &bytes));
    message->size = sizeof *message;
    message->bytes = bytes;
    return true;
}

PyObject *ext_pass_messages(ext_group *self, PyObject *arguments)
{
    ty_message out = {0}, in = {0};
    PyObject *tensors;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "O&O&iO!", read_message, &out, read_message, &in, &out.sms,
                             &PyTuple_Type, &tensors));
    in.sms = out.sms;
    EXT_TRY(ext_begin_call(self,
                           !in.size    ? "send"
                           : !out.size ? "receive"
                                       : "send_receive",
                           tensors, &stream));
    EXT_WITHOUT_GIL(status = !in.size    ? ty_send(self->group, &out, stream)
                             : !out.size ? ty_receive(self->group, &in, stream)
                                         : ty_send_receive(self->group, &out, &in, stream));
    return ext_end_call(self, status);
}

PyObject *ext_barrier(ext_group *self, PyObject *arguments)
{
    unsigned step = 0;
    void *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "|I", &step) && ext_enter(self, &stream));
    ext_begin_range(self, "barrier", "");
    self->last_stream = stream;
    EXT_WITHOUT_GIL(status = ty_barrier_of_step(self->group, step, stream));
    return ext_end_call(self, status);
}

/* The first argument is an index into `calls`. */
PyObject *ext_collective(ext_group *self, PyObject *arguments)
{
    static ty_status (*const calls[])(ty_storage *, const ty_collective *,
                                      void *) = {ty_all_gather, ty_reduce_scatter, ty_all_reduce};
    static const char *const names[] = {"all_gather", "reduce_scatter", "all_reduce"};
    unsigned which;
    ty_collective c = {.size = sizeof c};
    PyObject *handle, *tensors;
    Py_ssize_t bytes;
    void *stream;
    ty_status status = TY_OK;
    EXT_TRY(PyArg_ParseTuple(arguments, "IOy#ifiO!", &which, &handle, &c.buckets, &bytes, &c.dtype,
                             &c.scale, &c.sms, &PyTuple_Type, &tensors));
    c.num_buckets = (int32_t)((size_t)bytes / sizeof *c.buckets);
    EXT_TRY(ext_begin_call(self, names[which % EXT_COUNT(names)], tensors, &stream));
    ty_storage *storage = ext_unwrap_handle(self, handle, EXT_STORAGE);
    if (storage)
        EXT_WITHOUT_GIL(status = calls[which % EXT_COUNT(calls)](storage, &c, stream));
    return ext_end_call(self, status);
}

PyObject *ext_replicas(ext_group *self, PyObject *arguments)
{
    int reduces;
    ty_replicas r = {.size = sizeof r};
    PyObject *handle, *tensors;
    Py_ssize_t bytes;
    void *stream;
    ty_status status = TY_OK;
    EXT_TRY(PyArg_ParseTuple(arguments, "pOy#iiO&iiO!", &reduces, &handle, &r.tensors, &bytes,
                             &r.experts, &r.spares, ext_read_address, &r.map, &r.dtype, &r.sms,
                             &PyTuple_Type, &tensors));
    r.num_tensors = (int32_t)((size_t)bytes / sizeof *r.tensors);
    EXT_TRY(
        ext_begin_call(self, reduces ? "reduce_gradients" : "prefetch_weights", tensors, &stream));
    ty_storage *storage = ext_unwrap_handle(self, handle, EXT_STORAGE);
    if (storage)
        EXT_WITHOUT_GIL(
            status = (reduces ? ty_reduce_gradients : ty_prefetch_weights)(storage, &r, stream));
    return ext_end_call(self, status);
}

PyObject *ext_lookup(ext_group *self, PyObject *arguments)
{
    ty_lookup_input in = {.size = sizeof in};
    ty_lookup_output out = {.size = sizeof out};
    long long rows, tokens, per_token, strides[2];
    PyObject *handle, *tensors;
    void *stream;
    ty_status status = TY_OK;
    EXT_TRY(PyArg_ParseTuple(arguments, "O(O&Liii)(O&LLp)O&(O&LL)iO!", &handle, ext_read_address,
                             &in.table, &rows, &in.row_bytes, &in.num_scales, &in.row_stride,
                             ext_read_address, &in.indices, &tokens, &per_token, &in.id_type,
                             ext_read_address, &out.rows, ext_read_address, &out.scales,
                             &strides[0], &strides[1], &in.sms, &PyTuple_Type, &tensors));
    in.table_rows = rows;
    in.num_tokens = tokens;
    in.per_token = per_token;
    out.scale_row_stride = strides[0];
    out.scale_column_stride = strides[1];
    EXT_TRY(ext_begin_call(self, "lookup", tensors, &stream));
    ty_storage *storage = ext_unwrap_handle(self, handle, EXT_STORAGE);
    if (storage)
        EXT_WITHOUT_GIL(status = ty_lookup(storage, &in, &out, stream));
    return ext_end_call(self, status);
}

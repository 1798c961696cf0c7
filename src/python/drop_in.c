/* What only the deep_ep package uses, by way of tokenyard._drop_in. */
#include "compat/drop_in.h"
#include "call.h"

/* Takes bare addresses: Python has checked the tensors. */
PyObject *ext_count_routing(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_routing_histogram c = {0};
    int index;
    void *stream;
    const char *island_of;
    Py_ssize_t bytes;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "iO&O&iipiiy#O&O&", &index, ext_read_address, &stream,
                             ext_read_address, &c.ids, &c.tokens, &c.top_k, &c.id_type,
                             &c.num_experts, &c.islands, &island_of, &bytes, ext_read_address,
                             &c.counts, ext_read_address, &c.in_rank));
    c.ranks = (int32_t)(TY_MIN((size_t)bytes, sizeof c.island_of) / sizeof *c.island_of);
    memcpy(c.island_of, island_of, (size_t)c.ranks * sizeof *c.island_of);
    EXT_WITHOUT_GIL(status = ty_count_routing(index >= 0, TY_MAX(index, 0), &c, stream));
    return ext_check(status) ? Py_NewRef(Py_None) : NULL;
}

static bool read_source_adding_side(ext_call *call, PyObject *source)
{
    call->input.combine.flags = TY_ADD_SIDE;
    call->side_name = "topk_weights";
    return ext_combine_steps.read_source(call, source);
}

PyObject *ext_combine_adding_side(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    ext_steps adding = ext_combine_steps;
    adding.read_source = read_source_adding_side;
    return ext_run_whole(&adding, self, arguments, count);
}

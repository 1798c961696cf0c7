/* What only the deep_ep package uses, by way of tokenyard._drop_in. */
#include "compat/drop_in.h"
#include "call.h"

/* Takes (topk_idx, island_of, islands, counts, in_rank), of which Python has allocated the last
 * two. Returns False, and does nothing, unless topk_idx is contiguous and of int32 or int64. */
PyObject *ext_count_routing(PyObject *module, PyObject *arguments)
{
    (void)module;
    ty_routing_histogram c = {0};
    PyObject *given[3];
    dl_tensor ids, counts, in_rank;
    const char *island_of;
    Py_ssize_t bytes;
    void *stream = NULL;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "Oy#iOO", &given[0], &island_of, &bytes, &c.islands,
                             &given[1], &given[2]));
    if (!ext_peek(given[0], 2, &ids) || ids.code != DL_INT || ids.bits < 32 ||
        !ext_is_contiguous(&ids) || !ext_peek(given[1], 1, &counts) ||
        !ext_peek(given[2], 2, &in_rank))
        Py_RETURN_FALSE;
    bool on_gpu = ids.device.type == DL_CUDA;
    EXT_TRY(!on_gpu || ext.exchange->current_stream(DL_CUDA, ids.device.index, &stream) == 0);
    c.ranks = (int32_t)(TY_MIN((size_t)bytes, sizeof c.island_of) / sizeof *c.island_of);
    memcpy(c.island_of, island_of, (size_t)c.ranks * sizeof *c.island_of);
    c.tokens = (int32_t)TY_MIN(ids.sizes[0], INT32_MAX);
    c.top_k = (int32_t)TY_MIN(ids.sizes[1], INT32_MAX);
    c.id_type = ids.bits == 64 ? TY_IDS_INT64 : TY_IDS_INT32;
    c.num_experts = (int32_t)counts.sizes[0] - c.ranks - c.islands;
    c.ids = ext_data_of(&ids);
    c.counts = ext_data_of(&counts);
    c.in_rank = ext_data_of(&in_rank);
    EXT_WITHOUT_GIL(status = ty_count_routing(on_gpu, ids.device.index, &c, stream));
    return ext_check(status) ? Py_NewRef(Py_True) : NULL;
}

static bool holds_rows(const ext_group *self, const dl_tensor *rows)
{
    int32_t type = ext_type_of(rows);
    return memcmp(&rows->device, &self->device, sizeof self->device) == 0 &&
           (type & (EXT_SUMMABLE | EXT_BYTE)) &&
           rows->sizes[1] * (type == EXT_FP32 ? 2 : 1) <= self->options.hidden;
}

/* Takes V1's (rows, scales, topk_idx, is_token_in_rank, num_tokens_per_expert). Returns the number
 * of experts if this group can dispatch them as they are, outside a capture, and otherwise 0. */
PyObject *ext_experts_if_plain(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    dl_tensor rows, scales, ids, in_rank, per_expert;
    void *stream;
    bool capturing;
    EXT_TRY(ext_find_stream(self, &stream) && ext_is_capturing(stream, &capturing));
    bool plain =
        count == 5 && !capturing && ext_peek(arguments[0], 2, &rows) && holds_rows(self, &rows) &&
        (arguments[1] == Py_None || (ext_peek(arguments[1], 2, &scales) && ext_type_of(&scales))) &&
        ext_peek(arguments[2], 2, &ids) && ids.sizes[1] <= self->options.top_k &&
        ext_peek(arguments[3], 2, &in_rank) && ext_peek(arguments[4], 1, &per_expert) &&
        per_expert.sizes[0] <= self->options.num_experts;
    return PyLong_FromLongLong(plain ? per_expert.sizes[0] : 0);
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

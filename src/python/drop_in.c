/* What only the deep_ep package uses, by way of tokenyard._drop_in. */
#include "compat/drop_in.h"
#include "call.h"
#include "compat/events.h"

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

/* Takes (packs, experts, given_ids, map, probs, ids, weights), as in ty_routing_map. Python has
 * checked the tensors, and passes None for those that are absent. */
PyObject *ext_convert_routing(PyObject *module, PyObject *arguments)
{
    (void)module;
    enum { GIVEN_IDS, MAP, PROBS, IDS, WEIGHTS, ARRAYS };
    ty_routing_map r = {0};
    PyObject *given[ARRAYS];
    dl_tensor views[ARRAYS] = {0}, *ids = &views[IDS];
    void *stream = NULL;
    int packs;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "piOOOOO", &packs, &r.experts, &given[GIVEN_IDS],
                             &given[MAP], &given[PROBS], &given[IDS], &given[WEIGHTS]));
    for (int i = 0; i < ARRAYS; i++)
        EXT_TRY((given[i] == Py_None && i != IDS) || ext_peek(given[i], 2, &views[i]) ||
                ext_raise("ArgumentTypeError", -1, "a routing must be on a CPU or a GPU"));
    bool on_gpu = ids->device.type == DL_CUDA;
    EXT_TRY(!on_gpu || ext.exchange->current_stream(DL_CUDA, ids->device.index, &stream) == 0);
    r.tokens = (int32_t)TY_MIN(ids->sizes[0], INT32_MAX);
    r.top_k = (int32_t)TY_MIN(ids->sizes[1], INT32_MAX);
    r.id_bytes = views[GIVEN_IDS].bits / 8;
    r.given_ids = ext_data_of(&views[GIVEN_IDS]);
    r.map = ext_data_of(&views[MAP]);
    r.probs = ext_data_of(&views[PROBS]);
    r.ids = ext_data_of(ids);
    r.weights = ext_data_of(&views[WEIGHTS]);
    EXT_WITHOUT_GIL(status = ty_convert_routing(on_gpu, ids->device.index, &r, packs, stream));
    return ext_check(status) ? Py_NewRef(Py_None) : NULL;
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

/* Takes (source, adds_side, aside). The last is a stream's handle, or 0 for the current stream. */
static bool read_source_of_ranks(ext_call *call, PyObject *source)
{
    PyObject *items[3];
    EXT_TRY(ext_unpack(source, EXT_COUNT(items), items) &&
            ext_read_address(items[2], &call->aside));
    if (items[1] == Py_True) {
        call->input.combine.flags = TY_ADD_SIDE;
        call->side_name = "topk_weights";
    }
    return ext_combine_steps.read_source(call, items[0]);
}

static PyObject *list_tensors(const ext_call *call)
{
    PyObject *tensors = PyTuple_New(__builtin_popcount(call->tensors));
    for (int32_t i = 0, count = 0; tensors && i < call->kept_count; i++)
        if (call->tensors >> i & 1)
            PyTuple_SetItem(tensors, count++, Py_NewRef(call->kept[i]));
    return tensors;
}

/* Given a stream, the result is followed by an Event at the call's end, and by the tensors that
 * must live until the caller's stream has waited for it. After an error, that stream waits now. */
static PyObject *combine_ranks(ext_call *call, PyObject *target)
{
    int32_t gpu = call->group->device.index;
    void *callers = call->stream;
    bool stays = !call->aside;
    PyObject *pair = ext_keep(call, ext_combine_steps.whole(call, target));
    if (stays)
        return Py_XNewRef(pair);
    PyObject *end = pair ? ext_keep(call, ext_event_at(gpu, call->stream)) : NULL;
    PyObject *tensors = end ? ext_keep(call, list_tensors(call)) : NULL;
    PyObject *result = tensors ? PyTuple_Pack(3, PyTuple_GetItem(pair, 0), end, tensors) : NULL;
    if (!result)
        EXT_WITHOUT_GIL((void)ty_gpu_stream_follow(gpu, callers, call->stream));
    return result;
}

PyObject *ext_combine_ranks(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    ext_steps steps = ext_combine_steps;
    steps.read_source = read_source_of_ranks;
    steps.whole = combine_ranks;
    return ext_run_whole(&steps, self, arguments, count);
}

PyObject *ext_await_peers(ext_group *self, PyObject *unused)
{
    (void)unused;
    void *stream;
    ty_status status;
    EXT_TRY(ext_enter(self, &stream));
    self->last_stream = stream;
    EXT_WITHOUT_GIL(status = ty_await_peers(self->group, stream));
    return ext_leave_with(self, status);
}

/* Takes the addresses of `mask` and `shown`. It takes no lock, which a waiting call may hold. */
PyObject *ext_show_failure(ext_group *self, PyObject *arguments)
{
    void *mask, *shown, *stream;
    ty_status status;
    EXT_TRY(PyArg_ParseTuple(arguments, "O&O&", ext_read_address, &mask, ext_read_address, &shown));
    EXT_TRY(ext_find_stream(self, &stream));
    EXT_TRY(!self->closed || ext_raise("AbortedError", -1, "the group is closed"));
    const ty_group *group = self->group;
    self->readers++;
    EXT_WITHOUT_GIL(status = ty_show_failure(group, mask, shown, stream); self->readers--);
    return ext_check(status) ? Py_NewRef(Py_None) : NULL;
}

PyObject *ext_hurry(ext_group *self, PyObject *hurries)
{
    void *stream;
    EXT_TRY(ext_enter(self, &stream));
    ty_hurry(self->group, hurries == Py_True);
    return ext_leave_with(self, TY_OK);
}

/* Takes a bytearray with an entry for each rank, and overwrites that. */
PyObject *ext_probe_excluded(ext_group *self, PyObject *ranks)
{
    void *stream;
    EXT_TRY(
        (PyByteArray_Check(ranks) && PyByteArray_Size(ranks) == self->options.ranks) ||
        ext_raise("ArgumentTypeError", -1, "a probe takes a byte for each rank, not %R", ranks));
    uint8_t *entries = (uint8_t *)PyByteArray_AsString(ranks);
    EXT_TRY(ext_enter(self, &stream));
    EXT_WITHOUT_GIL(ty_probe_excluded(self->group, entries));
    return ext_leave_with(self, TY_OK);
}

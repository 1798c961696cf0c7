/* Dispatch: reads its inputs, and calls the library. arrivals.c prepares its outputs. */
#include "call.h"

/* The items of Python's Tokens. */
enum {
    X,
    TOPK_IDX,
    TOPK_WEIGHTS,
    MASK,
    REPLAY,
    LAYOUT,
    ALIGNMENT,
    EXPERT_STRIDE,
    NUM_EXPERTS,
    CAST,
    SCALE_FORMAT,
    SCALES,
    SMS,
    PLACEMENT,
    TAG,
    ON_OVERFLOW,
    GLOBAL_SCALE,
    IN_LAYER,
    MOST_TOKENS,
    GRAD,
    ITEMS
};

static bool read_placement(ext_call *call, PyObject *const *items, ext_shape *shape)
{
    PyObject *given = items[PLACEMENT];
    if (items[TOPK_IDX] == Py_None)
        return EXT_REFUSE(call, "a placement needs topk_idx: a mask names no experts, and a replay "
                                "follows its plan");
    if (shape->num_experts != call->group->options.num_experts)
        return EXT_REFUSE(call, "num_experts is %d, but a placement seats all %d",
                          shape->num_experts, call->group->options.num_experts);
    PyObject *handle = ext_keep(call, PyObject_GetAttr(given, ext._handle_name));
    if (!handle) {
        PyErr_Clear();
        return EXT_REFUSE_TYPE(call, "placement must be a Placement, but is a %R", Py_TYPE(given));
    }
    EXT_TRY(call->routing.placement = ext_unwrap_handle(call->group, handle, EXT_PLACEMENT));
    shape->placement = true;
    shape->local_experts += call->group->options.spare_experts;
    return true;
}

static bool read_layout(ext_call *call, PyObject *const *items, ext_shape *shape)
{
    static const char *const layouts[] = {"expert", "rank", NULL};
    const ty_group_options *options = &call->group->options;
    *shape = (ext_shape){.group = call->group->handle,
                         .num_experts = options->num_experts,
                         .local_experts = call->group->info.num_local_experts,
                         .alignment = 1,
                         .on_default_stream = true};
    EXT_TRY(ext_read_word(call, "layout", items[LAYOUT], layouts, &shape->by_rank));
    EXT_TRY(ext_read_number(call, "num_experts", items[NUM_EXPERTS],
                            options->placement ? options->num_experts : 1, options->num_experts,
                            &shape->num_experts));
    if (!options->placement)
        shape->local_experts =
            (shape->num_experts + options->ranks - 1 - options->rank) / options->ranks;
    EXT_TRY(ext_read_number(call, "tag", items[TAG], 0, INT32_MAX, &shape->tag));
    EXT_TRY(items[PLACEMENT] == Py_None || read_placement(call, items, shape));
    int32_t widest = INT32_MAX / (shape->local_experts ? shape->local_experts : 1);
    EXT_TRY(ext_read_number(call, "alignment", items[ALIGNMENT], 1, widest, &shape->alignment));
    EXT_TRY(ext_read_number(call, "expert_stride", items[EXPERT_STRIDE], 1, widest,
                            &shape->expert_stride));
    if (shape->by_rank && (shape->alignment > 1 || shape->expert_stride))
        return EXT_REFUSE(call, "alignment and expert_stride need layout 'expert'");
    return true;
}

static bool read_overflow(ext_call *call, PyObject *const *items, int32_t *drops)
{
    static const char *const words[] = {"raise", "drop", NULL};
    return ext_read_word(call, "overflow", items[ON_OVERFLOW], words, drops);
}

/* See ty_routing.drops. The library refuses a number that is too large. */
static bool read_dropping(ext_call *call, PyObject *const *items)
{
    const ty_group_options *options = &call->group->options;
    ext_shape *shape = &call->shape;
    int32_t drops = false, batch = 0;
    EXT_TRY(read_overflow(call, items, &drops));
    EXT_TRY(ext_read_number(call, "most_tokens", items[MOST_TOKENS], 0, TY_MAX_TOKENS, &batch));
    if (drops && shape->by_rank)
        return EXT_REFUSE(call, "overflow 'drop' needs layout 'expert'");
    int64_t most =
        (int64_t)options->ranks * Py_MAX(Py_MAX(shape->tokens, batch), options->max_tokens);
    shape->most_arrivals = !drops ? 0 : most < INT32_MAX ? (int32_t)most : INT32_MAX;
    return true;
}

static bool read_replay(ext_call *call, PyObject *const *items)
{
    ext_shape asked;
    EXT_TRY(read_layout(call, items, &asked));
    int32_t drops = false;
    EXT_TRY(read_overflow(call, items, &drops));
    if (asked.by_rank || asked.alignment > 1 || asked.expert_stride || asked.tag || drops ||
        items[NUM_EXPERTS] != Py_None)
        return EXT_REFUSE(call, "a replay has its plan's layout, alignment, expert_stride, "
                                "num_experts, overflow and tag, so leave them out");
    EXT_TRY(ext_read_plan(call, "replay", items[REPLAY]));
    call->labels = ext_keep(call, PyObject_GetAttr(items[REPLAY], ext._labels_name));
    return call->labels != NULL;
}

static bool read_choices(ext_call *call, PyObject *const *items)
{
    const ty_group_options *options = &call->group->options;
    ext_shape *shape = &call->shape;
    ext_tensor choices;
    shape->masked = items[MASK] != Py_None;
    if (shape->masked) {
        ext_expected mask = {
            "mask", EXT_INPUT, EXT_BOOL, 2, {shape->tokens, options->ranks}, "tokens, ranks"};
        if (!shape->by_rank || items[TOPK_WEIGHTS] != Py_None)
            return EXT_REFUSE(call, "a mask needs layout 'rank', and takes no topk_weights");
        EXT_TRY(ext_read(call, items[MASK], &mask, &choices));
        shape->top_k = options->top_k;
        /* Without tokens there is no address, and the library must still see a mask. */
        call->routing.mask = choices.data ? choices.data : (const void *)"";
    } else {
        ext_expected ids = {
            "topk_idx",     EXT_ID_INPUT, EXT_INT32 | EXT_INT64, 2, {shape->tokens, EXT_ANY},
            "tokens, top_k"};
        EXT_TRY(ext_read(call, items[TOPK_IDX], &ids, &choices));
        if (choices.sizes[1] < 1 || choices.sizes[1] > options->top_k)
            return EXT_REFUSE(call,
                              "topk_idx has %lld columns, but the group's top_k allows 1 to %d",
                              (long long)choices.sizes[1], options->top_k);
        shape->top_k = (int32_t)choices.sizes[1];
        call->routing.ids = choices.data;
    }
    shape->id_bytes = choices.type == EXT_INT64 ? 8 : 4;
    EXT_TRY(read_dropping(call, items));
    ext_describe_routing(call);
    if (!shape->tag)
        ext_note_dispatch(call->group, items[X]);
    return true;
}

static bool read_scales(ext_call *call, PyObject *given)
{
    ty_dispatch_input *input = &call->input.dispatch;
    ext_tensor *scales = &call->scales;
    ext_expected expected = {"scales",
                             EXT_STRIDED,
                             EXT_FP32 | EXT_INT32 | EXT_BYTE,
                             2,
                             {call->shape.tokens, EXT_ANY},
                             "tokens, scales"};
    EXT_TRY(ext_read(call, given, &expected, scales));
    if (ext_is_broadcast(scales)) { /* a stride of 0 would mean the default to the library */
        expected.use = EXT_INPUT;
        EXT_TRY(ext_read(call, given, &expected, scales));
    }
    EXT_TRY(ext_read_width(call, "scales", scales, &input->num_scales));
    input->scales = scales->data;
    input->scale_bytes = scales->type == EXT_BYTE ? 1 : 4;
    input->scale_row_stride = scales->strides[0];
    input->scale_column_stride = scales->strides[1];
    return true;
}

/* A scalar, or any other shape of one element. */
static bool read_global_scale(ext_call *call, PyObject *given)
{
    dl_tensor view;
    int32_t dimensions =
        ext_peek(given, EXT_ANY, &view) && view.dimensions <= 3 ? view.dimensions : 1;
    ext_expected expected = {"global_scale", EXT_INPUT, EXT_FP32, dimensions, {1, 1, 1}, "1"};
    if (call->input.dispatch.cast != TY_CAST_NVFP4)
        return EXT_REFUSE(call, "global_scale needs cast 'nvfp4'");
    EXT_TRY(ext_read(call, given, &expected, &call->global_scale));
    call->input.dispatch.global_scale = call->global_scale.data;
    return true;
}

static bool read_encoding(ext_call *call, PyObject *const *items)
{
    static const char *const casts[] = {"fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4", NULL};
    static const char *const formats[] = {"float", "power_of_two", "ue8m0", NULL};
    ty_dispatch_input *input = &call->input.dispatch;
    int32_t cast = -1;
    EXT_TRY(ext_read_word(call, "cast", items[CAST], casts, &cast));
    EXT_TRY(
        ext_read_word(call, "scale_format", items[SCALE_FORMAT], formats, &input->scale_format));
    input->cast = TY_CAST_FP8_PER_128 + cast;
    if (!input->cast && input->scale_format)
        return EXT_REFUSE(call, "scale_format is %R, but there is no cast", items[SCALE_FORMAT]);
    if (input->cast >= TY_CAST_MXFP8 && input->scale_format)
        return EXT_REFUSE(call, "scale_format is %R, but cast %R has its own", items[SCALE_FORMAT],
                          items[CAST]);
    EXT_TRY(items[GLOBAL_SCALE] == Py_None || read_global_scale(call, items[GLOBAL_SCALE]));
    if (input->cast && items[SCALES] != Py_None)
        return EXT_REFUSE(call, "a cast makes its own scales, so leave scales out");
    if (input->cast && call->rows.type != EXT_BF16)
        return EXT_REFUSE_TYPE(call, "a cast needs x of dtype bfloat16");
    if (call->wants_grad && call->rows.type == EXT_BYTE)
        return EXT_REFUSE(call, "x requires grad, but rows of one-byte elements have no gradient; "
                                "detach x, or use torch.no_grad()");
    return items[SCALES] == Py_None || read_scales(call, items[SCALES]);
}

static bool read_source(ext_call *call, PyObject *source)
{
    PyObject *items[ITEMS];
    EXT_TRY(ext_unpack(source, ITEMS, items));
    call->grad = items[GRAD] == Py_True;
    call->in_layer = items[IN_LAYER] == Py_True;
    bool replays = items[REPLAY] != Py_None;
    if ((items[TOPK_IDX] != Py_None) + (items[MASK] != Py_None) + replays != 1)
        return EXT_REFUSE_TYPE(call, "a dispatch needs exactly one of topk_idx, mask and replay");
    EXT_TRY(replays ? read_replay(call, items) : read_layout(call, items, &call->shape));

    ext_shape *shape = &call->shape;
    ty_dispatch_input *input = &call->input.dispatch;
    ext_expected x = {"x",
                      EXT_INPUT,
                      EXT_SUMMABLE | EXT_BYTE,
                      2,
                      {replays ? shape->tokens : EXT_ANY, EXT_ANY},
                      "tokens, hidden"};
    EXT_TRY(ext_read(call, items[X], &x, &call->rows) && ext_note_grad(call, items[X]));
    EXT_TRY(ext_read_width(call, "x", &call->rows, &input->hidden));
    if (call->rows.sizes[0] > TY_MAX_TOKENS)
        return EXT_REFUSE(call, "x has %lld tokens, but a call takes at most %d",
                          (long long)call->rows.sizes[0], TY_MAX_TOKENS);
    shape->tokens = (int32_t)call->rows.sizes[0];
    EXT_TRY((replays || read_choices(call, items)) && read_encoding(call, items));

    ext_expected weights = {
        "topk_weights", EXT_FLOAT_INPUT, EXT_FLOATS, 2, {shape->tokens, shape->top_k},
        "tokens, top_k"};
    EXT_TRY(ext_read_optional(call, items[TOPK_WEIGHTS], &weights, &call->weights));
    EXT_TRY(ext_note_grad(call, items[TOPK_WEIGHTS]));
    input->size = sizeof *input;
    input->dtype = ext_row_dtype(call->rows.type);
    input->rows = call->rows.data;
    input->side = call->weights.data;
    return ext_read_number(call, "sms", items[SMS], 1, INT32_MAX, &input->sms);
}

static const ty_routing *fresh_routing(const ext_call *call)
{
    return call->state ? NULL : &call->routing;
}

static bool send(ext_call *call, uint32_t flags)
{
    ty_plan *plan;
    ty_status status;
    EXT_TRY((call->state || ext_allocate_routing(call)) && ext_open_plan(call, &plan));
    call->input.dispatch.flags = flags;
    EXT_WITHOUT_GIL(status = ty_dispatch_send(plan, fresh_routing(call), &call->input.dispatch,
                                              call->stream, &call->pending));
    ty_plan_destroy(plan);
    return ext_sent(call, status);
}

static bool wait_for_counts(ext_call *call)
{
    ty_counts counts = {.size = sizeof counts};
    ty_status status;
    if (call->counts.size)
        return true;
    EXT_TRY(ext_launching(call));
    EXT_WITHOUT_GIL(status = ty_dispatch_counts(call->pending, &counts, call->stream));
    EXT_TRY(ext_check_group(call->group, status));
    call->counts = counts;
    call->host_counts =
        ext_keep(call, ext_tuple_of(counts.expert_counts, counts.num_local_experts));
    return call->host_counts != NULL;
}

static PyObject *return_counts(ext_call *call, PyObject *unused)
{
    (void)unused;
    EXT_TRY(wait_for_counts(call));
    return Py_BuildValue("LLO", (long long)call->counts.rows, (long long)call->counts.tokens,
                         call->host_counts);
}

/* A Plan's `_home_weights`. */
static PyObject *home_weights(const ext_call *call)
{
    if (!call->weights.object || call->shape.by_rank)
        return Py_False;
    return call->state ? call->weights.object : Py_True;
}

/* The arguments of a Routed. */
static PyObject *write_result(ext_call *call, const ext_arrivals *arrivals)
{
    PyObject *state = ext_keep(call, ext_write_state(call));
    PyObject *labels = state ? ext_keep(call, ext_write_labels(call, arrivals)) : NULL;
    EXT_TRY(labels);
    bool were_kept = call->counts.rows <= arrivals->capacity;
    PyObject *fields =
        Py_BuildValue("OOOOOOOLiOO", state, labels, home_weights(call),
                      ext_or_none(were_kept ? call->host_counts : NULL), Py_None,
                      arrivals->rows.object, ext_or_none(arrivals->scales.object),
                      (long long)call->counts.tokens, call->input.dispatch.cast,
                      ext_or_none(call->global_scale.object), ext_or_none(arrivals->block_sizes));
    return ext_keep(call, fields) ? ext_pair_with_grad(call, fields) : NULL;
}

static PyObject *receive_rows(ext_call *call, ext_arrivals *arrivals)
{
    ty_status status;
    EXT_TRY(!arrivals->waits || wait_for_counts(call));
    if (arrivals->capacity == EXT_ANY)
        arrivals->capacity = (int32_t)call->counts.rows;
    EXT_TRY(ext_prepare_arrivals(call, arrivals) && ext_launching(call));
    EXT_WITHOUT_GIL(status = ty_dispatch_receive(call->pending, &arrivals->output, call->stream));
    return ext_finished(call, status) ? write_result(call, arrivals) : NULL;
}

static PyObject *receive(ext_call *call, PyObject *target)
{
    ext_arrivals arrivals;
    return ext_read_arrivals(call, target, &arrivals) ? receive_rows(call, &arrivals) : NULL;
}

static PyObject *whole(ext_call *call, PyObject *target)
{
    ext_arrivals arrivals;
    EXT_TRY(ext_read_arrivals(call, target, &arrivals));
    if (arrivals.waits)
        return send(call, TY_LEND) ? receive_rows(call, &arrivals) : NULL;

    ty_plan *plan;
    ty_status status;
    EXT_TRY(ext_prepare_arrivals(call, &arrivals) && ext_open_plan(call, &plan));
    EXT_WITHOUT_GIL(status = ty_dispatch(plan, fresh_routing(call), &call->input.dispatch,
                                         &arrivals.output, call->stream));
    ty_plan_destroy(plan);
    return ext_finished(call, status) ? write_result(call, &arrivals) : NULL;
}

static ty_status send_nothing(ty_plan *plan, void *stream, ty_call **pending)
{
    return ty_dispatch_send(plan, NULL, &TY_INIT(ty_dispatch_input, .flags = TY_ABANDON), stream,
                            pending);
}

static ty_status receive_nothing(ty_call *pending, void *stream)
{
    return ty_dispatch_receive(pending, NULL, stream);
}

static const ext_steps steps = {"dispatch", read_source,   whole,        send,
                                receive,    return_counts, send_nothing, receive_nothing};

PyObject *ext_dispatch(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    return ext_run_whole(&steps, self, arguments, count);
}

PyObject *ext_dispatch_send(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    return ext_run_send(&steps, self, arguments, count);
}

/* This can stand in for a call of any kind: peers report bad input before they compare kinds. */
PyObject *ext_abandon(ext_group *self, PyObject *unused)
{
    (void)unused;
    return ext_run_abandon(&steps, self);
}

/* Combine: reads its inputs, prepares its outputs, and calls the library. */
#include "call.h"

/* The items of Python's Results. */
enum { EXPERT_OUTPUTS, PLAN, SUM, WEIGHTS, SIDE, BUFFER, SMS, CAST, READY, GRAD, ITEMS };

/* Sum exact applies weights at home, and per_rank beside the experts. */
static bool read_weights(ext_call *call, PyObject *plan, PyObject *given)
{
    const ext_shape *shape = &call->shape;
    bool at_home = call->input.combine.sum == TY_SUM_EXACT;
    if (given == Py_False || given == Py_None || (given == Py_True && shape->by_rank))
        return true;
    if (shape->by_rank)
        return EXT_REFUSE(call, "in layout 'rank' a row is already a sum over experts, so weights "
                                "must be applied before the combine");
    if (given == Py_True) {
        PyObject *name = at_home ? ext._home_weights_name : ext.weights_name;
        EXT_TRY(given = ext_keep(call, PyObject_GetAttr(plan, name)));
    }
    if (PyBool_Check(given)) {
        call->weights.data = given == Py_True ? ext_kept_weights(call) : NULL;
        return true;
    }
    ext_expected expected = {"weights", EXT_FLOAT_INPUT, EXT_FLOATS, 1, {shape->capacity}, "rows"};
    if (at_home)
        expected = (ext_expected){
            "weights",      EXT_FLOAT_INPUT, EXT_FLOATS, 2, {shape->tokens, shape->top_k},
            "tokens, top_k"};
    EXT_TRY(ext_read_optional(call, given, &expected, &call->weights));
    call->input.combine.row_weights = at_home ? NULL : call->weights.data;
    return ext_note_grad(call, given);
}

static bool read_side(ext_call *call, PyObject *given)
{
    const ext_shape *shape = &call->shape;
    ext_expected expected = {call->side_name ? call->side_name : "side",
                             EXT_FLOAT_INPUT,
                             EXT_FLOATS,
                             1 + shape->by_rank,
                             {shape->capacity, shape->top_k},
                             shape->by_rank ? "rows, top_k" : "rows"};
    ext_tensor side;
    EXT_TRY(ext_read_optional(call, given, &expected, &side) && ext_note_grad(call, given));
    call->input.combine.side = side.data;
    call->returns_side = side.object != NULL;
    return true;
}

static bool read_buffer(ext_call *call, PyObject *buffer)
{
    if (buffer == Py_None)
        return true;
    PyObject *handle =
        ext_keep(call, PyObject_CallMethodObjArgs(buffer, ext._for_combine_name, NULL));
    if (!handle) {
        EXT_TRY(PyErr_ExceptionMatches(PyExc_AttributeError));
        PyErr_Clear();
        return EXT_REFUSE_TYPE(call, "buffer must be a Buffer, but is a %R", Py_TYPE(buffer));
    }
    return (call->input.combine.buffer = ext_unwrap_handle(call->group, handle, EXT_BUFFER)) !=
           NULL;
}

static bool read_cast(ext_call *call, PyObject *given)
{
    static const char *const casts[] = {"mxfp8", NULL};
    int32_t index = -1;
    EXT_TRY(ext_read_word(call, "cast", given, casts, &index));
    call->input.combine.cast = index < 0 ? TY_CAST_NONE : TY_CAST_MXFP8;
    return index < 0 || call->rows.type == EXT_BF16 ||
           EXT_REFUSE_TYPE(call, "a cast needs expert_outputs of dtype bfloat16");
}

static bool read_ready(ext_call *call, PyObject *given)
{
    static const ext_expected expected = {"ready[0]", EXT_OUTPUT, EXT_INT32 | EXT_UINT32,
                                          1,          {EXT_ANY},  "counters"};
    static const uint32_t none;
    const ext_shape *shape = &call->shape;
    ty_combine_input *input = &call->input.combine;
    PyObject *items[3];
    ext_tensor counters;
    int32_t target = -1;
    if (!PyTuple_Check(given) || PyTuple_Size(given) != EXT_COUNT(items))
        return EXT_REFUSE_TYPE(call, "ready must be (counters, rows of each, value), but is %R",
                               given);
    EXT_TRY(ext_unpack(given, EXT_COUNT(items), items) &&
            ext_read(call, items[0], &expected, &counters));
    EXT_TRY(ext_read_number(call, "ready[1]", items[1], 1, INT32_MAX, &input->counter_rows));
    EXT_TRY(ext_read_number(call, "ready[2]", items[2], 0, INT32_MAX, &target));
    if (!input->counter_rows || target < 0)
        return EXT_REFUSE_TYPE(call, "ready[1] and ready[2] must be integers, not None");
    int64_t rows = input->counter_rows, stride = shape->expert_stride;
    int64_t needed = stride ? shape->local_experts * (ext_round_up(stride, rows) / rows)
                            : ext_round_up(shape->capacity, rows) / rows;
    if (counters.sizes[0] < needed)
        return EXT_REFUSE(call, "ready[0] has %lld counters, but the rows need %lld",
                          (long long)counters.sizes[0], (long long)needed);
    input->counters = counters.data ? counters.data : &none; /* there is then no row to wait for */
    input->counter_target = (uint32_t)target;
    return true;
}

static bool read_source(ext_call *call, PyObject *source)
{
    static const char *const sums[] = {"exact", "per_rank", NULL};
    ty_combine_input *input = &call->input.combine;
    PyObject *items[ITEMS];
    EXT_TRY(ext_unpack(source, ITEMS, items) && ext_read_plan(call, "routed", items[PLAN]));
    call->grad = items[GRAD] == Py_True;
    if (call->grad) {
        PyObject *link = ext_keep(call, PyObject_GetAttr(items[PLAN], ext._link_name));
        EXT_TRY(link && ext_note_grad(call, link));
    }
    EXT_TRY(read_buffer(call, items[BUFFER]));
    ext_note_combine(call->group);

    ext_expected rows = {"expert_outputs",
                         input->buffer || items[READY] != Py_None ? EXT_OUTPUT : EXT_INPUT,
                         EXT_SUMMABLE,
                         2,
                         {call->shape.capacity, EXT_ANY},
                         "rows, hidden"};
    EXT_TRY(ext_read(call, items[EXPERT_OUTPUTS], &rows, &call->rows));
    EXT_TRY(ext_read_width(call, "expert_outputs", &call->rows, &input->hidden));
    EXT_TRY(ext_note_grad(call, items[EXPERT_OUTPUTS]));
    input->size = sizeof *input;
    input->dtype = ext_row_dtype(call->rows.type);
    input->rows = call->rows.data;
    EXT_TRY(ext_read_word(call, "sum", items[SUM], sums, &input->sum));
    EXT_TRY(read_weights(call, items[PLAN], items[WEIGHTS]) && read_side(call, items[SIDE]));
    EXT_TRY(read_cast(call, items[CAST]) &&
            (items[READY] == Py_None || read_ready(call, items[READY])));
    return ext_read_number(call, "sms", items[SMS], 1, INT32_MAX, &input->sms);
}

/* One tensor or a pair of them. */
static void split_pair(PyObject *given, PyObject *pair[2])
{
    pair[0] = given;
    pair[1] = Py_None;
    if (PyTuple_Check(given) && PyTuple_Size(given) == 2)
        ext_unpack(given, 2, pair);
}

static bool read_or_allocate(ext_call *call, PyObject *given, const ext_expected *expected,
                             PyObject *like, ext_tensor *tensor)
{
    return given == Py_None ? ext_allocate(call, like, 2, expected->sizes, tensor)
                            : ext_read(call, given, expected, tensor);
}

static bool read_lost(ext_call *call, PyObject *given, ty_combine_output *output)
{
    ext_expected expected = {"lost", EXT_OUTPUT, EXT_INT32, 1, {call->shape.tokens}, "tokens"};
    ext_tensor lost;
    EXT_TRY(ext_read_optional(call, given, &expected, &lost));
    output->lost = lost.data;
    return true;
}

/* Returns the call's result, borrowed, before anything has been written to it. */
static PyObject *prepare_output(ext_call *call, PyObject *target, ty_combine_output *output)
{
    enum { BIAS, OUT, WAITS, LOST, TARGET_ITEMS };
    PyObject *items[TARGET_ITEMS], *biases[2], *outs[2];
    EXT_TRY(ext_unpack(target, TARGET_ITEMS, items));
    split_pair(items[BIAS], biases);
    split_pair(items[OUT], outs);
    *output =
        TY_INIT(ty_combine_output,
                .weights = call->input.combine.sum == TY_SUM_EXACT ? call->weights.data : NULL);
    EXT_TRY(ext_read_waits(call, items[WAITS], &output->waits) &&
            read_lost(call, items[LOST], output));

    ext_expected expected = {
        "bias",          EXT_INPUT, call->rows.type, 2, {call->shape.tokens, call->rows.sizes[1]},
        "tokens, hidden"};
    for (int i = 0; i < 2; i++) {
        ext_tensor bias;
        EXT_TRY(ext_read_optional(call, biases[i], &expected, &bias));
        EXT_TRY(ext_note_grad(call, biases[i]));
        output->bias[i] = bias.data;
    }
    EXT_TRY(items[OUT] == Py_None || !call->wants_grad ||
            EXT_REFUSE(call, "out= has no gradient, but an input requires grad"));
    EXT_TRY(outs[1] == Py_None || call->returns_side ||
            EXT_REFUSE(call, "out is a pair, but there is no side"));

    ext_tensor sums, side;
    expected.name = "out";
    expected.use = EXT_OUTPUT;
    EXT_TRY(read_or_allocate(call, outs[0], &expected, call->rows.object, &sums));
    output->rows = sums.data;
    if (!call->returns_side)
        return sums.object;
    expected = (ext_expected){
        "out[1]",       EXT_OUTPUT, EXT_FP32, 2, {call->shape.tokens, call->shape.top_k},
        "tokens, top_k"};
    EXT_TRY(read_or_allocate(call, outs[1], &expected, call->group->likes[EXT_LIKE_FLOAT], &side));
    output->side = side.data;
    return ext_keep(call, PyTuple_Pack(2, sums.object, side.object));
}

static PyObject *whole(ext_call *call, PyObject *target)
{
    ty_combine_output output;
    ty_plan *plan;
    ty_status status;
    PyObject *result = prepare_output(call, target, &output);
    EXT_TRY(result && ext_open_plan(call, &plan));
    EXT_WITHOUT_GIL(status = ty_combine(plan, &call->input.combine, &output, call->stream));
    ty_plan_destroy(plan);
    return ext_finished(call, status) ? ext_pair_with_grad(call, result) : NULL;
}

static bool send(ext_call *call, uint32_t flags)
{
    ty_plan *plan;
    ty_status status;
    EXT_TRY(ext_open_plan(call, &plan));
    call->input.combine.flags = flags;
    EXT_WITHOUT_GIL(status =
                        ty_combine_send(plan, &call->input.combine, call->stream, &call->pending));
    ty_plan_destroy(plan);
    return ext_sent(call, status);
}

static PyObject *receive(ext_call *call, PyObject *target)
{
    ty_combine_output output;
    ty_status status;
    PyObject *result = prepare_output(call, target, &output);
    EXT_TRY(result && ext_launching(call));
    EXT_WITHOUT_GIL(status = ty_combine_receive(call->pending, &output, call->stream));
    return ext_finished(call, status) ? ext_pair_with_grad(call, result) : NULL;
}

static ty_status send_nothing(ty_plan *plan, void *stream, ty_call **pending)
{
    return ty_combine_send(plan, &TY_INIT(ty_combine_input, .flags = TY_ABANDON), stream, pending);
}

static ty_status receive_nothing(ty_call *pending, void *stream)
{
    return ty_combine_receive(pending, NULL, stream);
}

const ext_steps ext_combine_steps = {"combine", read_source, whole,        send,
                                     receive,   NULL,        send_nothing, receive_nothing};

PyObject *ext_combine(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    return ext_run_whole(&ext_combine_steps, self, arguments, count);
}

PyObject *ext_combine_send(ext_group *self, PyObject *const *arguments, Py_ssize_t count)
{
    return ext_run_send(&ext_combine_steps, self, arguments, count);
}

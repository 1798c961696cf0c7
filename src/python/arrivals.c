/* The output of a dispatch. Each allocation costs microseconds, so all that is small shares one:
 * the arrivals' memory, then the routing's unless it had to be made earlier, then the labels. */
#include "call.h"

static int32_t row_type(const ext_call *call)
{
    return call->input.dispatch.cast ? EXT_BYTE : call->rows.type;
}

static int64_t row_width(const ext_call *call)
{
    return call->rows.sizes[1] / (call->input.dispatch.cast == TY_CAST_NVFP4 ? 2 : 1);
}

static bool read_out(ext_call *call, PyObject *out, ext_arrivals *arrivals)
{
    PyObject *items[2 + EXT_LABELS];
    for (size_t i = 0; i < EXT_COUNT(items); i++)
        items[i] = i == 0 ? out : Py_None;
    if (PyTuple_Check(out) && PyTuple_Size(out) == EXT_COUNT(items))
        EXT_TRY(ext_unpack(out, EXT_COUNT(items), items));
    memcpy(&arrivals->given, items, sizeof items);
    if (out != Py_None && call->wants_grad)
        return EXT_REFUSE(call, "out= has no gradient, but an input requires grad");
    ext_expected rows = {"out",
                         EXT_OUTPUT,
                         row_type(call),
                         2,
                         {call->state ? call->shape.capacity : EXT_ANY, row_width(call)},
                         "rows, hidden"};
    return ext_read_optional(call, arrivals->given.rows, &rows, &arrivals->rows);
}

/* Large batches take several windows, and each could be the worst. */
static bool worst_case(ext_call *call, int32_t *capacity)
{
    int64_t rows, window = call->group->options.max_tokens;
    EXT_TRY(ext_check(ty_worst_case_rows(call->group->group, &call->routing, &rows)));
    if (call->shape.tokens > window)
        rows *= ext_round_up(call->shape.tokens, window) / window;
    if (rows > INT32_MAX)
        return EXT_REFUSE(call, "the worst case is %lld rows, but an output holds at most %d",
                          (long long)rows, INT32_MAX);
    *capacity = (int32_t)rows;
    return true;
}

static bool read_capacity(ext_call *call, PyObject *asked, ext_arrivals *arrivals)
{
    static const char *const words[] = {"exact", "worst_case", NULL};
    enum { EXACT, WORST_CASE, UNSAID };
    int32_t word = UNSAID, *capacity = &arrivals->capacity;
    if (PyUnicode_Check(asked))
        EXT_TRY(ext_read_word(call, "capacity", asked, words, &word));
    else
        EXT_TRY(ext_read_number(call, "capacity", asked, 0, INT32_MAX, capacity));

    int64_t given = arrivals->rows.object ? arrivals->rows.sizes[0] : *capacity;
    if (given > INT32_MAX || (*capacity != EXT_ANY && *capacity != given))
        return EXT_REFUSE(call, "capacity is %R, but out has %lld rows", asked, (long long)given);
    *capacity = (int32_t)given;
    if (*capacity == EXT_ANY && call->shape.expert_stride)
        *capacity = call->shape.local_experts * call->shape.expert_stride;

    bool capturing = false;
    if (word == EXACT || (word == UNSAID && *capacity == EXT_ANY)) {
        EXT_TRY(ext_is_capturing(call->stream, &capturing));
        if (capturing && word == EXACT)
            return EXT_REFUSE(call, "capacity 'exact' makes the host wait, which a CUDA graph "
                                    "cannot capture; use 'worst_case' or a number");
        arrivals->waits = !capturing;
    }
    return arrivals->waits || *capacity != EXT_ANY || worst_case(call, capacity);
}

bool ext_read_arrivals(ext_call *call, PyObject *target, ext_arrivals *arrivals)
{
    enum { CAPACITY, SCALE_LAYOUT, OUT, SEPARATE, WAITS, ITEMS };
    PyObject *items[ITEMS];
    *arrivals = (ext_arrivals){.capacity = EXT_ANY};
    EXT_TRY(ext_unpack(target, ITEMS, items) && read_out(call, items[OUT], arrivals));
    EXT_TRY(ext_read_waits(call, items[WAITS], &arrivals->output.waits));
    int32_t *layout = &arrivals->scale_layout;
    EXT_TRY(ext_read_number(call, "scale_layout", items[SCALE_LAYOUT], 0, INT32_MAX, layout));
    if (*layout > EXT_BLOCKED)
        return EXT_REFUSE(call, "column_major_scales and blocked_scales are both set; choose one");
    EXT_TRY(ext_read_number(call, "separate", items[SEPARATE], 0, INT32_MAX, &arrivals->separate));
    bool has_scales = call->input.dispatch.cast || call->scales.object;
    if (!has_scales && (*layout || arrivals->given.scales != Py_None))
        return EXT_REFUSE(
            call, "column_major_scales, blocked_scales and out.scales need a cast, or scales");
    if (*layout == EXT_COLUMN_MAJOR && arrivals->given.scales != Py_None)
        return EXT_REFUSE(call, "out.scales has its own strides, so leave column_major_scales out");
    if (!call->state)
        return read_capacity(call, items[CAPACITY], arrivals);
    arrivals->capacity = call->shape.capacity;
    return items[CAPACITY] == Py_None || EXT_REFUSE(call, "a replay has its plan's capacity");
}

static bool prepare_rows(ext_call *call, ext_arrivals *arrivals)
{
    if (arrivals->rows.object)
        return true;
    int32_t cast = call->input.dispatch.cast;
    PyObject *like = cast
                         ? call->group->likes[cast == TY_CAST_NVFP4 ? EXT_LIKE_UINT8 : EXT_LIKE_FP8]
                         : call->rows.object;
    int64_t sizes[] = {arrivals->capacity, row_width(call)};
    return ext_allocate(call, like, 2, sizes, &arrivals->rows) &&
           ext_clear_if_needed(call, &arrivals->rows);
}

static ext_expected describe_label(const ext_call *call, int label)
{
    const ext_shape *shape = &call->shape;
    ext_expected per_slot = {"out.weights",
                             EXT_OUTPUT,
                             EXT_FP32,
                             1 + shape->by_rank,
                             {shape->capacity, shape->top_k},
                             shape->by_rank ? "rows, top_k" : "rows"};
    switch (label) {
    case EXT_WEIGHTS: return per_slot;
    case EXT_IDS:
        per_slot.name = "out.ids";
        per_slot.types = shape->id_bytes == 8 ? EXT_INT64 : EXT_INT32;
        return per_slot;
    case EXT_ORIGINS:
        return (ext_expected){"out.origins",        EXT_OUTPUT, EXT_INT32, 2,
                              {shape->capacity, 3}, "rows, 3"};
    case EXT_COUNTS:
        return (ext_expected){"out.counts",           EXT_OUTPUT,     EXT_INT32, 1,
                              {shape->local_experts}, "local experts"};
    case EXT_OFFSETS:
        return (ext_expected){
            "out.offsets",      EXT_OUTPUT, EXT_INT32, 1, {shape->local_experts + 1},
            "local experts + 1"};
    case EXT_DROPPED: return (ext_expected){"out.dropped", EXT_OUTPUT, EXT_INT32, 1, {1}, "1"};
    default:
        return (ext_expected){"out.source_counts",          EXT_OUTPUT, EXT_INT32, 1,
                              {call->group->options.ranks}, "ranks"};
    }
}

/* Puts a label in the caller's tensor, in a new one, or at the `end` of the shared allocation. A
 * replay reuses those of its plan that it is not asked for, except for the weights. */
static bool prepare_label(ext_call *call, ext_arrivals *arrivals, int label, int64_t *end)
{
    ext_expected expected = describe_label(call, label);
    PyObject *given = arrivals->given.labels[label];
    if (label == EXT_WEIGHTS && !call->weights.object)
        return given == Py_None || EXT_REFUSE(call, "out.weights needs topk_weights");
    if (label == EXT_OFFSETS && call->shape.by_rank)
        return given == Py_None || EXT_REFUSE(call, "out.offsets needs layout 'expert'");
    if (label == EXT_DROPPED && !call->shape.most_arrivals)
        return given == Py_None || EXT_REFUSE(call, "out.dropped needs overflow 'drop'");
    if (given != Py_None)
        return ext_read(call, given, &expected, &arrivals->labels[label]);
    /* Callers pass these on to autograd, and a call that waits anyway can afford to allocate. */
    bool per_slot = (arrivals->waits || arrivals->separate == EXT_SEPARATE_SLOTS) &&
                    label <= (call->shape.by_rank ? EXT_IDS : EXT_WEIGHTS);
    if (call->state && label != EXT_WEIGHTS && !per_slot)
        return true;
    /* A caller may keep the count of dropped rows for long, and should not keep the plan with it.
     */
    if (call->state || per_slot || label == EXT_DROPPED || arrivals->separate == EXT_SEPARATE_ALL) {
        int like = expected.types == EXT_FP32    ? EXT_LIKE_FLOAT
                   : expected.types == EXT_INT64 ? EXT_LIKE_INT64
                                                 : EXT_LIKE_INT32;
        return ext_allocate(call, call->group->likes[like], expected.dimensions, expected.sizes,
                            &arrivals->labels[label]);
    }
    int64_t cells = expected.sizes[0] * (expected.dimensions > 1 ? expected.sizes[1] : 1);
    arrivals->places[label] = ext_round_up(*end, 4);
    *end = arrivals->places[label] + cells * (expected.types == EXT_INT64 ? 2 : 1);
    return true;
}

static void *address_of(const ext_call *call, const ext_arrivals *arrivals, int label)
{
    int64_t place = arrivals->places[label];
    return place ? (int32_t *)call->arrival_memory.data + place : arrivals->labels[label].data;
}

bool ext_allocate_routing(ext_call *call)
{
    int64_t words = ext_words_for(&call->group->routing_words, call->shape.tokens);
    EXT_TRY(
        ext_allocate(call, call->group->likes[EXT_LIKE_INT32], 1, &words, &call->routing_memory));
    ext_place_routing(call);
    return true;
}

bool ext_prepare_arrivals(ext_call *call, ext_arrivals *arrivals)
{
    const ext_group *group = call->group;
    ty_dispatch_output *output = &arrivals->output;
    if (!call->state) {
        call->shape.capacity = arrivals->capacity;
        call->shape.dense = call->counts.size && call->counts.rows == arrivals->capacity &&
                            !call->shape.expert_stride;
        EXT_TRY(arrivals->separate != EXT_SEPARATE_ALL || call->routing_memory.object ||
                ext_allocate_routing(call));
    }
    int64_t words = ext_arrival_words(call);
    output->memory_bytes = (uint64_t)words * sizeof(int32_t);
    if (!call->routing_memory.object)
        words += ext_words_for(&group->routing_words, call->shape.tokens);
    for (int label = 0; label < EXT_LABELS; label++)
        EXT_TRY(prepare_label(call, arrivals, label, &words));
    if (!call->state) {
        EXT_TRY(ext_allocate(call, group->likes[EXT_LIKE_INT32], 1, &words, &call->arrival_memory));
        ext_place_routing(call);
    }
    EXT_TRY(prepare_rows(call, arrivals) && ext_prepare_scales(call, arrivals));

    output->size = sizeof *output;
    output->capacity = arrivals->capacity;
    output->rows = arrivals->rows.data;
    output->memory = call->arrival_memory.data;
    output->side = address_of(call, arrivals, EXT_WEIGHTS);
    output->ids = address_of(call, arrivals, EXT_IDS);
    output->origins = address_of(call, arrivals, EXT_ORIGINS);
    output->counts = address_of(call, arrivals, EXT_COUNTS);
    output->offsets = address_of(call, arrivals, EXT_OFFSETS);
    output->source_counts = address_of(call, arrivals, EXT_SOURCE_COUNTS);
    output->dropped = address_of(call, arrivals, EXT_DROPPED);
    return true;
}

static PyObject *write_label(const ext_call *call, const ext_arrivals *arrivals, int label)
{
    if (arrivals->places[label])
        return PyLong_FromLongLong(arrivals->places[label]);
    if (arrivals->labels[label].object || !call->labels || label == EXT_WEIGHTS)
        return Py_NewRef(ext_or_none(arrivals->labels[label].object));
    return PySequence_GetItem(call->labels, label);
}

PyObject *ext_write_labels(const ext_call *call, const ext_arrivals *arrivals)
{
    PyObject *labels = PyTuple_New(EXT_LABELS);
    for (int label = 0; labels && label < EXT_LABELS; label++) {
        PyObject *item = write_label(call, arrivals, label);
        if (!item || PyTuple_SetItem(labels, label, item) < 0)
            Py_CLEAR(labels);
    }
    return labels;
}

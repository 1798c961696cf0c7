/* Plans. Python holds only a plan's shape and its memory, as a tuple and tensors, which autograd
 * can save and a compiler can trace. The library's host object is rebuilt for each step. */
#include "protocol/plan.h"
#include "call.h"

enum { FIELDS = sizeof(ext_shape) / sizeof(int32_t) };

void ext_describe_routing(ext_call *call)
{
    const ext_shape *shape = &call->shape;
    ty_routing *routing = &call->routing;
    routing->size = sizeof *routing;
    routing->num_tokens = shape->tokens;
    routing->top_k = shape->top_k;
    routing->num_experts = shape->num_experts;
    routing->id_type = shape->id_bytes == 8 ? TY_IDS_INT64 : TY_IDS_INT32;
    routing->layout = shape->by_rank ? TY_LAYOUT_RANK : TY_LAYOUT_EXPERT;
    routing->alignment = shape->alignment;
    routing->expert_stride = shape->expert_stride;
    routing->tag = (uint32_t)shape->tag;
    routing->drops = shape->most_arrivals != 0;
    routing->most_tokens = shape->most_arrivals / call->group->options.ranks;
}

static bool read_shape(PyObject *tuple, ext_shape *shape)
{
    PyObject *items[FIELDS];
    int32_t numbers[FIELDS];
    EXT_TRY(ext_unpack(tuple, FIELDS, items));
    for (int field = 0; field < FIELDS; field++)
        numbers[field] = (int32_t)PyLong_AsLong(items[field]);
    memcpy(shape, numbers, sizeof *shape);
    return !PyErr_Occurred();
}

void ext_place_routing(ext_call *call)
{
    const ext_tensor *memory = &call->routing_memory;
    int64_t first = 0;
    if (!memory->object) {
        memory = &call->arrival_memory;
        first = ext_arrival_words(call);
    }
    call->routing.memory = (int32_t *)memory->data + first;
    call->routing.memory_bytes =
        memory->sizes[0] > first ? (uint64_t)(memory->sizes[0] - first) * sizeof(int32_t) : 0;
}

bool ext_read_plan(ext_call *call, const char *name, PyObject *plan)
{
    static const ext_expected memory = {"a plan's memory", EXT_INPUT, EXT_INT32, 1,
                                        {EXT_ANY},         "words"};
    call->state = ext_keep(call, PyObject_GetAttr(plan, ext._state_name));
    if (!call->state) {
        PyErr_Clear();
        return EXT_REFUSE_TYPE(call, "%s must be the result of a dispatch, but is a %R", name,
                               Py_TYPE(plan));
    }
    PyObject *items[3];
    EXT_TRY(ext_unpack(call->state, EXT_COUNT(items), items) && read_shape(items[0], &call->shape));
    if (call->shape.group != call->group->handle)
        return EXT_REFUSE(call, "%s came from another group", name);
    EXT_TRY(ext_read_optional(call, items[1], &memory, &call->routing_memory));
    EXT_TRY(ext_read(call, items[2], &memory, &call->arrival_memory));
    ext_describe_routing(call);
    ext_place_routing(call);
    /* A restored plan only tests these two for NULL. */
    call->routing.mask = call->shape.masked ? call->routing.memory : NULL;
    call->routing.placement = call->shape.placement ? call->routing.memory : NULL;
    return true;
}

float *ext_kept_weights(const ext_call *call)
{
    uint64_t first_choice = ty_routing_memory_size(call->group->group, 0);
    return ty_kept_sides(&(ty_plan_view){
        .tokens = call->shape.tokens,
        .top_k = call->shape.top_k,
        .choices = (ty_choice *)((uint8_t *)call->routing.memory + first_choice),
    });
}

PyObject *ext_write_state(const ext_call *call)
{
    if (call->state)
        return Py_NewRef(call->state);
    int32_t numbers[FIELDS];
    memcpy(numbers, &call->shape, sizeof numbers);
    PyObject *shape = ext_tuple_of(numbers, FIELDS);
    EXT_TRY(shape);
    PyObject *state = PyTuple_Pack(3, shape, ext_or_none(call->routing_memory.object),
                                   call->arrival_memory.object);
    Py_DECREF(shape);
    return state;
}

bool ext_open_plan(ext_call *call, ty_plan **plan)
{
    EXT_TRY(ext_launching(call) && ext_check(ty_plan_create(call->group->group, plan)));
    if (!call->state)
        return true;
    ty_dispatch_output output = {
        .size = sizeof output,
        .capacity = call->shape.capacity,
        .memory = call->arrival_memory.data,
        .memory_bytes = (uint64_t)call->arrival_memory.sizes[0] * sizeof(int32_t),
    };
    if (ext_check(ty_plan_restore(*plan, &call->routing, &output)))
        return true;
    ty_plan_destroy(*plan);
    return false;
}

/* The scales of a dispatch's output. The library counts those of MXFP8 and NVFP4 in words of four.
 * Tensors have them one by one, except in column-major order, which keeps the four together. */
#include "call.h"
#include "protocol/job.h"

/* Column-major scales start each column on 16 bytes, as the copy engine wants them. */
#define COLUMN_ALIGNMENT 4

/* A row's scales, as a tensor holds them. */
typedef struct scale_row {
    PyObject *like; /* NULL if there are none */
    int32_t type;
    int64_t items;   /* as the library counts them */
    int32_t packing; /* the tensor's elements in each of those */
} scale_row;

static bool has_bytes(PyObject *tensor)
{
    dl_tensor view;
    return ext_peek(tensor, EXT_ANY, &view) && ext_type_of(&view) == EXT_BYTE;
}

static scale_row describe_scales(const ext_call *call, const ext_arrivals *arrivals)
{
    const ty_dispatch_input *input = &call->input.dispatch;
    PyObject *const *likes = call->group->likes, *given = arrivals->given.scales;
    if (!input->cast)
        return (scale_row){call->scales.object, call->scales.type, input->num_scales, 1};
    ty_row_format format = ty_cast_format(input->hidden, input->cast, input->scale_format);
    if (format.scale_type < TY_SCALES_UE8M0)
        return (scale_row){likes[EXT_LIKE_FLOAT], EXT_FP32, format.num_scales, 1};
    bool in_words =
        arrivals->scale_layout == EXT_COLUMN_MAJOR ||
        (arrivals->scale_layout == EXT_ROW_MAJOR && given != Py_None && !has_bytes(given));
    if (in_words || !ty_is_microscaled(&format))
        return (scale_row){likes[EXT_LIKE_INT32], EXT_INT32, format.num_scales, 1};
    return (scale_row){likes[input->cast == TY_CAST_MXFP8 ? EXT_LIKE_UE8M0 : EXT_LIKE_FP8],
                       EXT_BYTE, format.num_scales, 4};
}

static bool allocate_column_major(ext_call *call, PyObject *like, long long columns,
                                  ext_tensor *scales)
{
    const ext_shape *shape = &call->shape;
    long long rows = shape->expert_stride ? shape->expert_stride : shape->capacity;
    long long pitch = ext_round_up(rows ? rows : 1, COLUMN_ALIGNMENT);
    PyObject *made =
        shape->expert_stride
            ? PyObject_CallMethod(like, "new_empty_strided", "(iLL)(LiL)", shape->local_experts,
                                  rows, columns, columns * pitch, 1, pitch)
            : PyObject_CallMethod(like, "new_empty_strided", "(LL)(iL)", rows, columns, 1, pitch);
    return ext_adopt(call, made, scales);
}

/* A stride of 0 would mean the default to the library. */
static bool read_scales(ext_call *call, PyObject *given, int32_t type, int64_t columns,
                        ext_tensor *scales)
{
    const ext_shape *shape = &call->shape;
    ext_expected expected = {"out.scales",  EXT_STRIDED, type, 2, {shape->capacity, columns},
                             "rows, scales"};
    if (shape->expert_stride && ext_peek(given, 3, &(dl_tensor){0}))
        expected = (ext_expected){"out.scales",
                                  EXT_STRIDED,
                                  type,
                                  3,
                                  {shape->local_experts, shape->expert_stride, columns},
                                  "local experts, expert_stride, scales"};
    EXT_TRY(ext_read(call, given, &expected, scales));
    return !ext_is_broadcast(scales) || EXT_REFUSE(call, "out.scales has a stride of 0");
}

static bool prepare_strided(ext_call *call, ext_arrivals *arrivals, scale_row row)
{
    ext_tensor *scales = &arrivals->scales;
    int64_t sizes[] = {arrivals->capacity, row.items * row.packing};
    if (arrivals->given.scales != Py_None)
        EXT_TRY(read_scales(call, arrivals->given.scales, row.type, sizes[1], scales));
    else
        EXT_TRY((arrivals->scale_layout == EXT_COLUMN_MAJOR
                     ? allocate_column_major(call, row.like, sizes[1], scales)
                     : ext_allocate(call, row.like, 2, sizes, scales)) &&
                ext_clear_if_needed(call, scales));
    int32_t last = scales->dimensions - 1;
    int64_t row_stride = scales->strides[last - 1],
            expert_stride = last == 2 ? scales->strides[0] : 0;
    if (row.packing > 1 &&
        (scales->strides[last] != 1 || (row_stride | expert_stride) % row.packing))
        return EXT_REFUSE(call, "out.scales has elements of one byte, so its last stride must be 1 "
                                "and the others multiples of 4; for other layouts pass int32");
    arrivals->output.scale_column_stride = scales->strides[last];
    arrivals->output.scale_row_stride = row_stride / row.packing;
    arrivals->output.scale_expert_stride = expert_stride / row.packing;
    return true;
}

/* Kernels' wrappers view blocks in many shapes, so the caller's tensor may have any. */
static bool read_blocked(ext_call *call, PyObject *given, scale_row row, int64_t blocks,
                         ext_tensor *scales)
{
    dl_tensor view;
    if (!ext_peek(given, EXT_ANY, &view) || !ext_is_contiguous(&view))
        return EXT_REFUSE(call, "with blocked_scales, out.scales must be a contiguous tensor");
    int64_t elements = blocks * TY_SCALE_BLOCK_ROWS * row.items * row.packing;
    ext_expected expected = {"out.scales, flattened,", EXT_OUTPUT, row.type, 1, {elements},
                             "blocks * 128 * scales"};
    PyObject *flat = ext_keep(call, PyObject_CallMethod(given, "view", "i", -1));
    EXT_TRY(flat && ext_read(call, flat, &expected, scales));
    return (scales->object = ext_keep(call, Py_NewRef(given))) != NULL;
}

static bool prepare_blocked(ext_call *call, ext_arrivals *arrivals, scale_row row)
{
    const ext_shape *shape = &call->shape;
    int32_t stride = shape->expert_stride;
    long long blocks = ext_round_up(stride ? stride : shape->capacity, TY_SCALE_BLOCK_ROWS) /
                       TY_SCALE_BLOCK_ROWS,
              items = row.items;
    if (row.type == EXT_BYTE && row.packing == 1)
        return EXT_REFUSE_TYPE(call, "blocked_scales moves scales of one byte four at a time, so "
                                     "pass scales.view(torch.int32)");
    arrivals->output.blocked_scales = true;
    arrivals->block_sizes =
        ext_keep(call, stride ? Py_BuildValue("iLLiii", shape->local_experts, blocks, items, 32, 4,
                                              row.packing)
                              : Py_BuildValue("LLiii", blocks, items, 32, 4, row.packing));
    EXT_TRY(arrivals->block_sizes);
    if (arrivals->given.scales != Py_None)
        return read_blocked(call, arrivals->given.scales, row,
                            stride ? shape->local_experts * blocks : blocks, &arrivals->scales);
    PyObject *made = PyObject_CallMethod(row.like, "new_empty", "(O)", arrivals->block_sizes);
    return ext_adopt(call, made, &arrivals->scales) && ext_clear_if_needed(call, &arrivals->scales);
}

bool ext_prepare_scales(ext_call *call, ext_arrivals *arrivals)
{
    scale_row row = describe_scales(call, arrivals);
    if (!row.like)
        return true;
    EXT_TRY(arrivals->scale_layout == EXT_BLOCKED ? prepare_blocked(call, arrivals, row)
                                                  : prepare_strided(call, arrivals, row));
    arrivals->output.scales = arrivals->scales.data;
    return true;
}

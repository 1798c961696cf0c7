/* The format of a row, from which every size and offset follows. On the wire, that is in a window
 * or a NIC buffer, a row is laid out as
 *
 *     | elements | pad to 16 | scales | pad to TY_LINE | trailer | pad to TY_LINE |
 *
 * In a caller's arrays the elements are dense, and scales and trailers have arrays of their own. */
#ifndef TY_PROTOCOL_FORMAT_H
#define TY_PROTOCOL_FORMAT_H

#include "protocol/base.h"

#define TY_FP8_GROUP 128
#define TY_MXFP8_GROUP 32
#define TY_NVFP4_GROUP 16

/* Scale types beside the public TY_SCALES_*: the caller's own scales, which are only copied, and
 * those of microscaling.h. */
enum {
    TY_SCALES_OPAQUE_8 = TY_SCALES_UE8M0 + 1,
    TY_SCALES_OPAQUE_32,
    TY_SCALES_MXFP8,
    TY_SCALES_NVFP4
};

typedef struct ty_row_format {
    int32_t elements, element_bits;
    int32_t scale_group; /* elements that share a scale; zero unless the library casts the row */
    int32_t scale_type;  /* TY_SCALES_* */
    int32_t groups;      /* scales in a row, before any packing */
    uint32_t trailer_bytes;
    /* Derived by ty_format_derive, so that kernels need not compute them. */
    int32_t num_scales, scale_bytes; /* a row's items in an array of scales, and their size */
    uint32_t bytes;                  /* of the elements */
    uint32_t scales_offset, trailer_offset, pitch; /* on the wire */
} ty_row_format;

TY_INLINE bool ty_is_microscaled(const ty_row_format *format)
{
    return format->scale_type >= TY_SCALES_MXFP8;
}

/* A cast's scales of one byte are packed four to a word. The spare bytes of the last word are zero.
 */
TY_INLINE ty_row_format ty_format_derive(ty_row_format format)
{
    bool packed = format.scale_type == TY_SCALES_UE8M0 || ty_is_microscaled(&format);
    format.num_scales = packed ? (int32_t)ty_div_up((uint32_t)format.groups, 4) : format.groups;
    format.scale_bytes = format.scale_type == TY_SCALES_OPAQUE_8 ? 1 : 4;
    format.bytes = ty_div_up((uint32_t)format.elements * (uint32_t)format.element_bits, 8);
    format.scales_offset = (uint32_t)ty_align(format.bytes, 16);
    uint32_t scales_end = format.scales_offset + (uint32_t)(format.num_scales * format.scale_bytes);
    format.trailer_offset = (uint32_t)ty_align(scales_end, TY_LINE);
    format.pitch = format.trailer_offset + (uint32_t)ty_align(format.trailer_bytes, TY_LINE);
    return format;
}

TY_INLINE ty_row_format ty_plain_format(int32_t hidden, int32_t dtype)
{
    ty_row_format format = {hidden, 8 * (int32_t)ty_dtype_bytes(dtype), 0, 0, 0, 0, 0, 0, 0, 0, 0,
                            0};
    return ty_format_derive(format);
}

/* What a TY_CAST_* other than TY_CAST_NONE produces. `scale_format` is a public TY_SCALES_*. */
TY_INLINE ty_row_format ty_cast_format(int32_t hidden, int32_t cast, int32_t scale_format)
{
    ty_row_format format = ty_plain_format(hidden, TY_BYTES);
    format.scale_group = cast == TY_CAST_FP8_PER_128 ? TY_FP8_GROUP : TY_MAX(hidden, 1);
    format.scale_type = scale_format;
    if (cast == TY_CAST_MXFP8) {
        format.scale_group = TY_MXFP8_GROUP;
        format.scale_type = TY_SCALES_MXFP8;
    } else if (cast == TY_CAST_NVFP4) {
        format.element_bits = 4;
        format.scale_group = TY_NVFP4_GROUP;
        format.scale_type = TY_SCALES_NVFP4;
    }
    format.groups = (int32_t)ty_div_up((uint32_t)hidden, (uint32_t)format.scale_group);
    return ty_format_derive(format);
}

/* Of a combine that casts. Its arrays stay BF16, and `bytes` is theirs. */
TY_INLINE ty_row_format ty_cast_results_format(int32_t hidden)
{
    ty_row_format format = ty_cast_format(hidden, TY_CAST_MXFP8, 0);
    format.bytes = ty_plain_format(hidden, TY_BF16).bytes;
    return format;
}

/* Adds `count` of the caller's own scales, of 1 or 4 `bytes` each. */
TY_INLINE ty_row_format ty_with_scales(ty_row_format format, int32_t count, int32_t bytes)
{
    format.scale_type = bytes == 1 ? TY_SCALES_OPAQUE_8 : TY_SCALES_OPAQUE_32;
    format.groups = count;
    return ty_format_derive(format);
}

/* A trailer is FP32 values that share their row's slot and signals, and are summed wherever the row
 * is. It starts a cache line of its own, so discarding the row from L2 does not touch it. */
TY_INLINE ty_row_format ty_with_trailer(ty_row_format format, int32_t floats)
{
    format.trailer_bytes = (uint32_t)floats * (uint32_t)sizeof(float);
    return ty_format_derive(format);
}

TY_INLINE float *ty_trailer_of(const ty_row_format *format, const uint8_t *wire_row)
{
    return (float *)(wire_row + format->trailer_offset);
}

#endif

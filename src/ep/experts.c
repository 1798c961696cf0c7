#include "ep/experts.h"

#include <math.h>

#include "group/arguments.h"
#include "group/health.h"

ty_status ty_experts_load(ty_group *group)
{
    TY_TRY(ty_health_check_open(group));
    if (group->options.device != TY_DEVICE_CUDA)
        return ty_fail(TY_UNAVAILABLE, -1,
                       "the experts' kernels need a Hopper GPU, and this group is on the CPU");
    return ty_gpu_load_gemms(group->device);
}

static ty_status read_activation(ty_experts *e)
{
    TY_TRY(ty_check_range("experts.gate", e->gate, TY_GATE_FIRST_HALF, TY_GATE_NONE));
    TY_TRY(ty_check_range("experts.activation", e->activation, TY_ACTIVATION_SILU,
                          TY_ACTIVATION_CLAMPED_SWIGLU));
    if (e->activation != TY_ACTIVATION_CLAMPED_SWIGLU)
        return e->alpha != 0 || e->limit != 0
                   ? TY_REFUSE("experts.alpha is %g and experts.limit is %g, but only the clamped "
                               "SwiGLU takes those",
                               e->alpha, e->limit)
                   : TY_OK;
    if (e->gate == TY_GATE_NONE)
        return TY_REFUSE("experts.gate is TY_GATE_NONE, but the clamped SwiGLU needs one");
    if (!isfinite(e->alpha) || !(e->limit >= 0))
        return TY_REFUSE(
            "experts.alpha is %g and experts.limit is %g, but must be finite, and positive",
            e->alpha, e->limit);
    e->alpha = e->alpha != 0 ? e->alpha : 1.702F;
    e->limit = e->limit != 0 ? e->limit : 7.0F;
    return TY_OK;
}

ty_status ty_experts_read(ty_group *group, const ty_experts *given, ty_experts *e)
{
    TY_TRY(ty_read_struct("experts", given, e, sizeof *e));
    e->hidden = e->hidden ? e->hidden : group->options.hidden;
    TY_TRY(ty_check_range("experts.count", e->count, 0, TY_MAX_EXPERTS));
    TY_TRY(ty_check_range("experts.hidden", e->hidden, 1, TY_MAX_HIDDEN));
    TY_TRY(ty_check_range("experts.inner", e->inner, 1, TY_MAX_HIDDEN));
    TY_TRY(ty_check_range("experts.format", e->format, TY_WEIGHTS_BF16, TY_WEIGHTS_FP8));
    TY_TRY(read_activation(e));
    bool fp8 = e->format == TY_WEIGHTS_FP8;
    int32_t unit = fp8 ? TY_FP8_GROUP : 8;
    if (e->hidden % unit || e->inner % unit)
        return ty_fail(
            TY_UNAVAILABLE, -1,
            "experts.hidden is %d and experts.inner is %d, but the kernels need multiples of %d",
            e->hidden, e->inner, unit);
    if (fp8 && e->transposed)
        return ty_fail(TY_UNAVAILABLE, -1, "the kernels cannot read transposed weights in FP8");
    return ty_experts_load(group);
}

ty_status ty_experts_check_arrays(const ty_experts *e)
{
    int32_t scaled = e->format == TY_WEIGHTS_FP8 ? e->count : 0;
    if (e->format != TY_WEIGHTS_FP8 && (e->up_scales || e->down_scales))
        return TY_REFUSE("experts.up_scales or experts.down_scales is given, but experts.format is "
                         "not TY_WEIGHTS_FP8");
    TY_TRY(ty_check_array("experts.up", e->up, e->count, 16));
    TY_TRY(ty_check_array("experts.down", e->down, e->count, 16));
    TY_TRY(ty_check_array("experts.up_scales", e->up_scales, scaled, sizeof(float)));
    TY_TRY(ty_check_array("experts.down_scales", e->down_scales, scaled, sizeof(float)));
    TY_TRY(ty_check_aligned("experts.up_bias", e->up_bias, 4));
    return ty_check_aligned("experts.down_bias", e->down_bias, 4);
}

/* A backward pass reads the same matrices the other way round, and in the other order. */
static void reverse(const ty_experts *e, ty_gemm gemms[2])
{
    gemms[1].depth = ty_gemm_outputs(&gemms[0]);
    gemms[1].row_pitch = 2 * (int64_t)gemms[1].depth;
    gemms[0].gate = TY_GATE_NONE;
    for (int i = 0; i < 2; i++) {
        gemms[i].weights = i ? e->up : e->down;
        gemms[i].transposed = !e->transposed;
        gemms[i].bias = NULL;
    }
}

void ty_experts_as_gemms(const ty_experts *e, const ty_expert_rows *r, ty_gemm gemms[2])
{
    float *inner_scales = e->format == TY_WEIGHTS_FP8 ? r->inner_scales : NULL;
    int64_t element = e->format == TY_WEIGHTS_FP8 ? 1 : 2;
    gemms[0] = (ty_gemm){.experts = e->count,
                         .capacity = r->capacity,
                         .depth = e->hidden,
                         .width = e->inner,
                         .transposed = e->transposed,
                         .gate = e->gate,
                         .activation = e->activation,
                         .alpha = e->alpha,
                         .limit = e->limit,
                         .offsets = r->offsets,
                         .rows = r->rows,
                         .row_pitch = e->hidden * element,
                         .row_scales = r->scales,
                         .scale_row_stride = e->hidden / TY_FP8_GROUP,
                         .scale_column_stride = 1,
                         .weights = e->up,
                         .weight_scales = e->up_scales,
                         .bias = e->up_bias,
                         .row_weights = r->weights,
                         .out = r->inner,
                         .out_scales = inner_scales,
                         .out_scale_stride = r->inner_capacity,
                         .training = {r->preactivations, e->gate, r->activations, r->dots}};
    gemms[1] = (ty_gemm){.experts = e->count,
                         .capacity = r->inner_capacity,
                         .depth = e->inner,
                         .width = e->hidden,
                         .transposed = e->transposed,
                         .gate = TY_GATE_NONE,
                         .activation = TY_ACTIVATION_NONE,
                         .offsets = r->offsets,
                         .rows = r->inner,
                         .row_pitch = e->inner * element,
                         .row_scales = inner_scales,
                         .scale_row_stride = 1,
                         .scale_column_stride = r->inner_capacity,
                         .weights = e->down,
                         .weight_scales = e->down_scales,
                         .bias = e->down_bias,
                         .out = r->out};
    if (r->dots)
        reverse(e, gemms);
}

ty_status ty_experts_run(ty_group *group, const ty_experts *experts, const ty_expert_rows *rows,
                         void *stream)
{
    ty_gemm gemms[2];
    ty_experts_as_gemms(experts, rows, gemms);
    TY_TRY(ty_gpu_run_gemms(group->device, &group->ctx, &gemms[0], NULL, stream));
    return ty_gpu_run_gemms(group->device, &group->ctx, &gemms[1], NULL, stream);
}

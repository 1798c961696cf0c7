/* Loads and launches the experts' kernels. */
#include "backend/cuda/gemm.h"
#include "backend/cuda/host/gpu.h"
#include "backend/cuda/host/green.h"

#define LOADING "loading the experts' kernels"
#define NAME(kernel) #kernel,

static const char *const names[] = {TY_GEMM_KERNELS(NAME)};

static const CUlaunchAttribute pairs = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                        .value.clusterDim = {2, 1, 1}};

static CUlaunchConfig grid_of(int32_t blocks, CUlaunchAttribute *attributes, unsigned count)
{
    return (CUlaunchConfig){.gridDimX = (unsigned)blocks,
                            .gridDimY = 1,
                            .gridDimZ = 1,
                            .blockDimX = TY_GEMM_THREADS,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .sharedMemBytes = TY_GEMM_SHARED_BYTES,
                            .attrs = attributes,
                            .numAttrs = count};
}

/* Not on a GPU that ranks share, where the SMs that are free need not be neighbours. */
static bool can_pair(const ty_gpu *gpu)
{
    PFN_cuOccupancyMaxActiveClusters_v11070 count =
        (PFN_cuOccupancyMaxActiveClusters_v11070)ty_driver_function("cuOccupancyMaxActiveClusters",
                                                                    11070);
    CUlaunchAttribute attribute = pairs;
    CUlaunchConfig config = grid_of(2, &attribute, 1);
    int clusters = 0;
    return gpu->launch.has_gpu && count &&
           count(&clusters, gpu->gemms.functions[0], &config) == CUDA_SUCCESS &&
           2 * clusters == gpu->share;
}

static ty_status load(ty_gpu *gpu)
{
    ty_gemm_kernels *k = &gpu->gemms;
    int major = 0;
    TY_TRY(TY_CU(
        gpu,
        cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->handle),
        LOADING));
    void *encode = ty_driver_function("cuTensorMapEncodeTiled", 12000);
    if (major != 9 || !encode)
        return ty_fail(TY_UNAVAILABLE, -1, "the experts' kernels need a Hopper GPU, and this is %s",
                       gpu->device.info.name);
    TY_TRY(ty_gpu_hold_gemm_module(gpu));
    for (int i = 0; i < TY_GEMM_KERNEL_COUNT; i++) {
        TY_TRY(TY_CU(gpu, cuModuleGetFunction(&k->functions[i], k->module, names[i]), LOADING));
        TY_TRY(TY_CU(gpu,
                     cuFuncSetAttribute(k->functions[i],
                                        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        TY_GEMM_SHARED_BYTES),
                     LOADING));
    }
    k->in_pairs = can_pair(gpu);
    k->encode = (PFN_cuTensorMapEncodeTiled_v12000)encode;
    return TY_OK;
}

ty_status ty_gpu_load_gemms(ty_device *device)
{
    ty_gpu *gpu = (ty_gpu *)device;
    if (gpu->gemms.encode)
        return TY_OK;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs, load(gpu));
}

/* An array of matrices of bytes, which TMA reads in boxes of `box_rows`. */
static ty_status map_tensor(const ty_gpu *gpu, ty_tensor_map *map, const void *bytes,
                            const cuuint64_t sizes[3], cuuint64_t pitch, cuuint32_t box_rows)
{
    const cuuint64_t strides[] = {pitch, pitch * sizes[1]};
    const cuuint32_t box[] = {TY_BOX_BYTES, box_rows, 1}, steps[] = {1, 1, 1};
    CUresult result = gpu->gemms.encode(
        (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, (void *)bytes, sizes, strides, box,
        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return ty_driver_check(result, "describing a matrix");
}

static ty_status map_gemm(const ty_gpu *gpu, const ty_gemm *g, ty_mapped_gemm *mapped)
{
    cuuint64_t bytes = (cuuint64_t)ty_gemm_row_bytes(g), outputs = (cuuint64_t)ty_gemm_outputs(g);
    const cuuint64_t rows[] = {bytes, (cuuint64_t)g->capacity, 1};
    const cuuint64_t plain[] = {bytes, outputs, (cuuint64_t)g->experts};
    const cuuint64_t transposed[] = {2 * outputs, (cuuint64_t)g->depth, (cuuint64_t)g->experts};
    mapped->gemm = *g;
    TY_TRY(map_tensor(gpu, &mapped->rows, g->rows, rows, (cuuint64_t)g->row_pitch, TY_BOX_ROWS));
    TY_TRY(
        map_tensor(gpu, &mapped->few_rows, g->rows, rows, (cuuint64_t)g->row_pitch, TY_FEW_ROWS));
    return g->transposed ? map_tensor(gpu, &mapped->weights, g->weights, transposed, transposed[0],
                                      TY_BOX_ROWS)
                         : map_tensor(gpu, &mapped->weights, g->weights, plain, bytes, TY_HALF);
}

static ty_status start(const ty_gpu *gpu, int kernel, const CUlaunchConfig *config,
                       const ty_gemm_launch *l)
{
    void *arguments[] = {(void *)l};
    return TY_CU(gpu, cuLaunchKernelEx(config, gpu->gemms.functions[kernel], arguments, NULL),
                 "launching a kernel");
}

static ty_status launch(const ty_gpu *gpu, const ty_gemm_launch *l, bool fused, CUstream stream)
{
    const ty_gemm *g = &l->gemms[0].gemm;
    ty_operands kind = g->weight_scales ? TY_FP8_OPERANDS
                       : g->transposed  ? TY_TRANSPOSED_OPERANDS
                                        : TY_BF16_OPERANDS;
    int32_t green = ty_green_sms(stream);
    int32_t blocks = green ? TY_MAX(1, green * gpu->share / gpu->device.info.sms) : gpu->share;
    CUlaunchAttribute attributes[] = {TY_EARLY_START, pairs};
    CUlaunchConfig config = grid_of(blocks, attributes, gpu->gemms.in_pairs && !green ? 2 : 1);
    config.hStream = stream;
    CUlaunchConfig plain = config;
    plain.numAttrs = 1;
    plain.sharedMemBytes = 0;
    TY_TRY(fused ? start(gpu, TY_START_KERNEL, &plain, l) : TY_OK);
    return start(gpu, (fused ? TY_OPERAND_KINDS : 0) + (int)kind, &config, l);
}

static ty_status run(const ty_gpu *gpu, const ty_rank_context *ctx, const ty_gemm *gemms,
                     const ty_fusion *fusion, CUstream stream)
{
    ty_gemm_launch l = {.state = ctx->state, .report = ctx->report, .has_gpu = gpu->launch.has_gpu};
    TY_TRY(map_gemm(gpu, &gemms[0], &l.gemms[0]));
    if (fusion) {
        l.fusion = *fusion;
        TY_TRY(map_gemm(gpu, &gemms[1], &l.gemms[1]));
    }
    return launch(gpu, &l, fusion != NULL, stream);
}

ty_status ty_gpu_run_gemms(const ty_device *device, const ty_rank_context *ctx,
                           const ty_gemm *gemms, const ty_fusion *fusion, void *stream)
{
    const ty_gpu *gpu = (const ty_gpu *)device;
    if (gemms->experts == 0 || gemms->capacity == 0)
        return TY_OK;
    CUcontext theirs = ty_gpu_enter(gpu);
    return ty_gpu_leave(gpu, theirs, run(gpu, ctx, gemms, fusion, stream));
}

/* The compiled kernels. The groups of a process share one copy on each GPU, so that one group's
 * calls keep the code in cache for another's. */
#include <pthread.h>
#include <stdlib.h>

#include "backend/cuda/host/gpu.h"

#define EMBED(name, path)                                                                          \
    __asm__(".pushsection .rodata\n.balign 64\n" #name ": .incbin \"" path "\"\n.popsection\n");   \
    extern const uint8_t name[] __attribute__((visibility("hidden"))) /* NOLINT(*-parentheses) */

/* The build compiles those of dispatch and combine with each value of TY_ONE_ISLAND. */
EMBED(ty_cuda_image_for_many, TY_FATBIN_0);
EMBED(ty_cuda_image_for_one, TY_FATBIN_1);
EMBED(ty_cuda_image_for_small, TY_FATBIN_SMALL);
EMBED(ty_cuda_image_for_transfers, TY_FATBIN_TRANSFERS);
EMBED(ty_cuda_image_for_compat, TY_FATBIN_COMPAT);
EMBED(ty_cuda_image_for_nn, TY_FATBIN_NN);
#ifdef TY_FATBIN_GEMM
EMBED(ty_cuda_image_for_gemm, TY_FATBIN_GEMM);
#endif

typedef struct loaded {
    struct loaded *next;
    CUcontext context;
    const uint8_t *image;
    CUmodule module;
    int32_t holders;
} loaded;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static loaded *modules;

static ty_status load(const ty_gpu *gpu, const uint8_t *image, loaded **link)
{
    loaded *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return ty_fail(TY_NO_MEMORY, -1, "no host memory for a group");
    fresh->context = gpu->context;
    fresh->image = image;
    ty_status status = TY_CU(gpu, cuModuleLoadData(&fresh->module, image), "loading the kernels");
    if (status == TY_OK)
        *link = fresh;
    else
        free(fresh);
    return status;
}

static ty_status hold(const ty_gpu *gpu, const uint8_t *image, CUmodule *module)
{
    pthread_mutex_lock(&lock);
    loaded **link = &modules;
    while (*link && ((*link)->context != gpu->context || (*link)->image != image))
        link = &(*link)->next;
    ty_status status = *link ? TY_OK : load(gpu, image, link);
    if (*link) {
        (*link)->holders++;
        *module = (*link)->module;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static void drop(const ty_gpu *gpu, CUmodule module)
{
    pthread_mutex_lock(&lock);
    loaded **link = &modules;
    while (*link && (*link)->module != module)
        link = &(*link)->next;
    loaded *held = *link;
    bool last = held && --held->holders == 0;
    if (last)
        *link = held->next;
    pthread_mutex_unlock(&lock);
    if (last) {
        gpu->cu->cuModuleUnload(held->module);
        free(held);
    }
}

ty_status ty_gpu_hold_modules(ty_gpu *gpu)
{
    TY_TRY(
        hold(gpu, gpu->one_island ? ty_cuda_image_for_one : ty_cuda_image_for_many, &gpu->module));
    if (gpu->one_island)
        TY_TRY(hold(gpu, ty_cuda_image_for_small, &gpu->small_module));
    return hold(gpu, ty_cuda_image_for_transfers, &gpu->transfer_module);
}

ty_status ty_gpu_hold_standalone_module(ty_gpu *gpu, ty_standalone_image image)
{
    return hold(gpu, image == TY_IMAGE_NN ? ty_cuda_image_for_nn : ty_cuda_image_for_compat,
                &gpu->module);
}

ty_status ty_gpu_hold_gemm_module(ty_gpu *gpu)
{
#ifdef TY_FATBIN_GEMM
    return gpu->gemms.module ? TY_OK : hold(gpu, ty_cuda_image_for_gemm, &gpu->gemms.module);
#else
    return ty_fail(TY_UNAVAILABLE, -1,
                   "this build has no experts' kernels for %s: add sm_90 to TY_CUDA_ARCHS",
                   gpu->device.info.name);
#endif
}

void ty_gpu_drop_modules(ty_gpu *gpu)
{
    drop(gpu, gpu->gemms.module);
    drop(gpu, gpu->module);
    drop(gpu, gpu->small_module);
    drop(gpu, gpu->transfer_module);
}

/* The driver's one export, and its devices, contexts, modules and launches. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

#define DEFAULT_SHARED_BYTES (48 << 10)
#define MAX_KERNELS 64

struct CUfunc_st {
    const emu_kernel *kernel;
    CUcontext context;
    unsigned shared_limit;
};

struct CUmod_st {
    struct CUfunc_st functions[MAX_KERNELS];
};

pthread_mutex_t emu_lock = PTHREAD_MUTEX_INITIALIZER;
emu_settings emu_machine;
_Thread_local CUcontext emu_context;

static enum { FRESH, STARTED, FORKED } state;
static struct CUctx_st contexts[EMU_MAX_DEVICES];

#define EMU_ENTRY(name, version) {#name, version, (void *)emu_##name},

__attribute__((visibility("default"))) CUresult
cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                    CUdriverProcAddressQueryResult *symbolStatus)
{
    static const struct {
        const char *name;
        int version;
        void *function;
    } entries[] = {EMU_FUNCTIONS(EMU_ENTRY)};
    REQUIRE(flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, NOT_SUPPORTED);
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        if (entries[i].version != cudaVersion || strcmp(entries[i].name, symbol) != 0)
            continue;
        *pfn = entries[i].function;
        if (symbolStatus)
            *symbolStatus = CU_GET_PROC_ADDRESS_SUCCESS;
        return CUDA_SUCCESS;
    }
    emu_fail("%s, version %d, is not emulated", symbol, cudaVersion);
}

static int setting(const char *name, int usual, int least, int most)
{
    const char *text = getenv(name);
    if (!text)
        return usual;
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        emu_fail("%s is \"%s\", not a number from %d to %d", name, text, least, most);
    return (int)value;
}

/* As with the real driver, the child of a process that has used it cannot. */
static void after_fork(void)
{
    state = FORKED;
    pthread_mutex_init(&emu_lock, NULL);
}

CUresult emu_cuInit(unsigned flags)
{
    LOCK_UNTIL_RETURN();
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(state != FORKED, NOT_INITIALIZED);
    if (state == FRESH) {
        emu_machine.devices = setting("TY_EMULATOR_DEVICES", 1, 0, EMU_MAX_DEVICES);
        emu_machine.sms = setting("TY_EMULATOR_SMS", 16, 1, EMU_MAX_SMS);
        emu_machine.green_sms = setting("TY_EMULATOR_GREEN_SMS", 0, 0, emu_machine.sms);
        emu_machine.warps = setting("TY_EMULATOR_WARPS", 4, 1, EMU_MAX_WARPS);
        emu_machine.shared_bytes = setting("TY_EMULATOR_SHARED_KB", 227, 1, 227) << 10;
        emu_machine.peer_access = setting("TY_EMULATOR_PEER_ACCESS", 1, 0, EMU_LOSSY_PEERS);
        emu_machine.granule = setting("TY_EMULATOR_GRANULE_MB", 2, 1, 512) << 20;
        emu_machine.fabric = setting("TY_EMULATOR_FABRIC", 0, 0, 1);
        emu_machine.remote_domain = setting("TY_EMULATOR_REMOTE_DOMAIN", 0, 0, 1);
        emu_machine.seed = setting("TY_EMULATOR_SEED", 0, 0, INT32_MAX);
        emu_explain_crashes();
        emu_protect_device_memory();
        pthread_atfork(NULL, NULL, after_fork);
        state = STARTED;
    }
    return emu_machine.devices ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult emu_cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult emu_cuGetErrorString(CUresult error, const char **text)
{
    static _Thread_local char buffer[48];
    snprintf(buffer, sizeof buffer, "CUresult %d from the emulator", (int)error);
    *text = buffer;
    return CUDA_SUCCESS;
}

/* ---- Devices. ---- */

CUresult emu_check_device(int device)
{
    REQUIRE(state == STARTED, NOT_INITIALIZED);
    return device >= 0 && device < emu_machine.devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult emu_cuDeviceGetCount(int *count)
{
    *count = emu_machine.devices;
    return emu_check_device(0);
}

CUresult emu_cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return emu_check_device(ordinal);
}

CUresult emu_cuDeviceGetName(char *name, int bytes, CUdevice device)
{
    snprintf(name, (size_t)bytes, "Emulated GPU");
    return emu_check_device(device);
}

CUresult emu_cuDeviceGetUuid(CUuuid *uuid, CUdevice device)
{
    *uuid = (CUuuid){"emulated"};
    uuid->bytes[15] = (char)device;
    return emu_check_device(device);
}

CUresult emu_cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    *bytes = EMU_DEVICE_BYTES;
    return emu_check_device(device);
}

CUresult emu_cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    TRY(emu_check_device(peer));
    *can = device != peer && emu_machine.peer_access;
    return emu_check_device(device);
}

static int attribute_of(CUdevice_attribute attribute)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return emu_machine.sms;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return emu_machine.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return 0;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: emu_fail("device attribute %d is not emulated", (int)attribute);
    }
}

CUresult emu_cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    *value = attribute_of(attribute);
    return emu_check_device(device);
}

/* ---- Contexts. ---- */

CUresult emu_check_context(void)
{
    REQUIRE(state == STARTED, NOT_INITIALIZED);
    REQUIRE(emu_context, INVALID_CONTEXT);
    return emu_context->references ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult emu_cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    LOCK_UNTIL_RETURN();
    TRY(emu_check_device(device));
    *context = &contexts[device];
    contexts[device].device = device;
    contexts[device].references++;
    return CUDA_SUCCESS;
}

CUresult emu_cuDevicePrimaryCtxRelease(CUdevice device)
{
    LOCK_UNTIL_RETURN();
    TRY(emu_check_device(device));
    REQUIRE(contexts[device].references, INVALID_CONTEXT);
    contexts[device].references--;
    return CUDA_SUCCESS;
}

CUresult emu_cuCtxGetCurrent(CUcontext *context)
{
    *context = emu_context;
    return emu_check_device(0);
}

CUresult emu_cuCtxSetCurrent(CUcontext context)
{
    emu_context = context;
    return emu_check_device(0);
}

/* ---- Kernels. The image is ignored: they are linked into this library. ---- */

CUresult emu_cuModuleLoadData(CUmodule *module, const void *image)
{
    ENTER();
    REQUIRE(image, INVALID_VALUE);
    *module = emu_allocate(sizeof **module);
    int count = 0;
    for (const emu_kernel *const *table = emu_kernel_tables; *table; table++)
        for (const emu_kernel *kernel = *table; kernel->name && count < MAX_KERNELS; kernel++)
            (*module)->functions[count++] =
                (struct CUfunc_st){kernel, emu_context, DEFAULT_SHARED_BYTES};
    return CUDA_SUCCESS;
}

CUresult emu_cuModuleUnload(CUmodule module)
{
    ENTER();
    REQUIRE(module, INVALID_HANDLE);
    emu_await_everything();
    free(module);
    return CUDA_SUCCESS;
}

CUresult emu_cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    ENTER();
    for (int k = 0; k < MAX_KERNELS && module->functions[k].kernel; k++) {
        if (strcmp(module->functions[k].kernel->name, name) == 0) {
            *function = &module->functions[k];
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult emu_cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
{
    ENTER();
    REQUIRE(function, INVALID_HANDLE);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        *value = 32 * emu_machine.warps;
    else if (attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION)
        *value = 90;
    else
        emu_fail("reading function attribute %d is not emulated", (int)attribute);
    return CUDA_SUCCESS;
}

CUresult emu_cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    ENTER();
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
        return CUDA_SUCCESS; /* a hint, even to a GPU */
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
    REQUIRE(value >= 0 && value <= emu_machine.shared_bytes, INVALID_VALUE);
    function->shared_limit = (unsigned)value;
    return CUDA_SUCCESS;
}

/* All streams of a GPU are in one green context, or none is. */
CUresult emu_cuStreamGetGreenCtx(CUstream stream, CUgreenCtx *green)
{
    ENTER();
    TRY(emu_find_stream(&stream));
    *green = emu_machine.green_sms ? (CUgreenCtx)stream->context : NULL;
    return CUDA_SUCCESS;
}

CUresult emu_cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource *resource,
                                      CUdevResourceType type)
{
    REQUIRE(green && type == CU_DEV_RESOURCE_TYPE_SM, INVALID_VALUE);
    *resource = (CUdevResource){.type = type, .sm.smCount = (unsigned)emu_machine.green_sms};
    return CUDA_SUCCESS;
}

static bool is_in_remote_domain(const CUlaunchConfig *config)
{
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN)
            return config->attrs[i].value.memSyncDomain == CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
    return false;
}

/* Attributes have no effect: a kernel that is allowed to start early does not have to. */
CUresult emu_cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                              void **extra)
{
    ENTER();
    CUstream stream = config->hStream;
    TRY(emu_find_stream(&stream));
    REQUIRE(function && function->context == stream->context, INVALID_HANDLE);
    if (!function->kernel->call)
        return CUDA_SUCCESS;
    if (emu_machine.remote_domain && !is_in_remote_domain(config))
        emu_fail("%s is not in the remote domain", function->kernel->name);
    REQUIRE(arguments && !extra && config->sharedMemBytes <= function->shared_limit, INVALID_VALUE);
    REQUIRE(config->gridDimX > 0 && config->gridDimX <= INT32_MAX, INVALID_VALUE);
    REQUIRE(config->blockDimX > 0 && config->blockDimX <= 32U * emu_machine.warps, INVALID_VALUE);
    if (config->blockDimX % 32 ||
        config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1)
        emu_fail("only launches in one dimension, of whole warps, are emulated");
    emu_launch launch = {.kernel = function->kernel,
                         .device = stream->context->device,
                         .blocks = config->gridDimX,
                         .threads = config->blockDimX,
                         .shared_bytes = config->sharedMemBytes};
    memcpy(launch.argument, arguments[0], function->kernel->argument_bytes);
    return emu_submit(stream, emu_run_grid, &launch, sizeof launch);
}

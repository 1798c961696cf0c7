#include "cli/gpu.h"

#include "backend/cuda/host/driver.h"
#include "rig/ranks.h"

#define READER_BLOCKS 1024
#define READER_THREADS 256

__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "cli_reader_image: .incbin \"" CLI_READER_FATBIN "\"\n"
        ".popsection");
extern const uint8_t cli_reader_image[] __attribute__((visibility("hidden")));

static const ty_driver *driver(void)
{
    const ty_driver *opened = NULL;
    rig_require(ty_driver_open(&opened), "opening the CUDA driver");
    return opened;
}

static void require(CUresult result, const char *doing)
{
    rig_require(ty_driver_check(result, doing), "CUDA");
}

static CUdevice device_at(int32_t index)
{
    CUdevice device = 0;
    require(driver()->cuDeviceGet(&device, index), "finding a GPU");
    return device;
}

void cli_gpu_survey(cli_machine *machine)
{
    require(driver()->cuDriverGetVersion(&machine->driver_version), "asking the driver's version");
    require(driver()->cuDeviceGetAttribute(&machine->l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
                                           device_at(0)),
            "asking the size of L2");

    /* CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which headers and drivers before CUDA 12.3 lack. */
    const CUdevice_attribute mps_enabled = (CUdevice_attribute)133;
    int mps = 0;
    machine->mps =
        driver()->cuDeviceGetAttribute(&mps, mps_enabled, device_at(0)) == CUDA_SUCCESS && mps;

    PFN_cuDeviceCanAccessPeer_v4000 can_access = ty_driver_function("cuDeviceCanAccessPeer", 4000);
    for (int32_t from = 0; from < machine->gpus; from++)
        for (int32_t to = 0; to < machine->gpus; to++) {
            int can = from == to;
            if (!can && can_access)
                require(can_access(&can, device_at(from), device_at(to)), "asking about peers");
            machine->peers[from] |= (uint64_t)(can != 0) << to;
        }
}

void cli_gpu_reader_load(cli_gpu_reader *reader)
{
    CUmodule module = NULL;
    CUfunction function = NULL, hold = NULL;
    require(driver()->cuModuleLoadData(&module, cli_reader_image), "loading the cache flush");
    require(driver()->cuModuleGetFunction(&function, module, "cli_read_through"),
            "finding the cache flush");
    require(driver()->cuModuleGetFunction(&hold, module, "cli_hold"), "finding the delay");
    *reader = (cli_gpu_reader){module, function, hold};
}

void cli_gpu_reader_unload(cli_gpu_reader *reader)
{
    require(driver()->cuModuleUnload(reader->module), "unloading the cache flush");
}

void cli_gpu_read(const cli_gpu_reader *reader, void *memory, uint64_t bytes, void *stream)
{
    CUlaunchConfig launch = {READER_BLOCKS, 1, 1, READER_THREADS, 1, 1, .hStream = stream};
    void *arguments[] = {&memory, &bytes};
    require(driver()->cuLaunchKernelEx(&launch, reader->function, arguments, NULL),
            "flushing the cache");
}

void cli_gpu_hold(const cli_gpu_reader *reader, uint64_t nanoseconds, void *stream)
{
    CUlaunchConfig launch = {1, 1, 1, 32, 1, 1, .hStream = stream};
    void *arguments[] = {&nanoseconds};
    require(driver()->cuLaunchKernelEx(&launch, reader->hold, arguments, NULL), "delaying a rank");
}

#include "cli/flush.h"

#define CPU_LINE 64

/* Several times L2, which no processor replaces in strict order. On a GPU, reading this much also
 * takes long enough for the host to queue the timed work behind it. */
uint64_t cli_flush_bytes(int32_t device, const cli_machine *machine)
{
    return device == TY_DEVICE_CUDA ? 8 * (uint64_t)machine->l2_bytes : 16U << 20;
}

void cli_flush_create(cli_flush *flush, const rig_device *device, uint64_t bytes, void *stream)
{
    *flush = (cli_flush){.device = device, .memory = device->allocate(bytes), .bytes = bytes};
    device->fill(flush->memory, 0, bytes, stream);
    /* A kernel's first launch may drain the device too, so get it over with. */
    if (device->kind == TY_DEVICE_CUDA) {
        cli_gpu_reader_load(&flush->reader);
        cli_gpu_hold(&flush->reader, 0, stream);
    }
    cli_flush_run(flush, stream);
    device->synchronize(stream);
}

void cli_flush_destroy(cli_flush *flush)
{
    if (flush->device->kind == TY_DEVICE_CUDA)
        cli_gpu_reader_unload(&flush->reader);
    flush->device->release(flush->memory);
}

void cli_flush_run(const cli_flush *flush, void *stream)
{
    if (flush->device->kind == TY_DEVICE_CUDA) {
        cli_gpu_read(&flush->reader, flush->memory, flush->bytes, stream);
        return;
    }
    const volatile uint8_t *memory = flush->memory;
    for (uint64_t at = 0; at < flush->bytes; at += CPU_LINE)
        (void)memory[at];
}

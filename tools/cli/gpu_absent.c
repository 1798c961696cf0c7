/* Takes the place of gpu.c in a build without CUDA, where the library never finds a GPU. */
#include "cli/gpu.h"

#include <stdlib.h>

void cli_gpu_survey(cli_machine *machine)
{
    (void)machine;
    abort();
}

void cli_gpu_reader_load(cli_gpu_reader *reader)
{
    (void)reader;
    abort();
}

void cli_gpu_reader_unload(cli_gpu_reader *reader)
{
    (void)reader;
    abort();
}

void cli_gpu_read(const cli_gpu_reader *reader, void *memory, uint64_t bytes, void *stream)
{
    (void)reader, (void)memory, (void)bytes, (void)stream;
    abort();
}

void cli_gpu_hold(const cli_gpu_reader *reader, uint64_t nanoseconds, void *stream)
{
    (void)reader, (void)nanoseconds, (void)stream;
    abort();
}

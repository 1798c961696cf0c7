#include <stdint.h>

/* Pulls zeroed memory through L2. The store never happens, but keeps the loads from being dropped.
 */
extern "C" __global__ void cli_read_through(uint4 *memory, uint64_t bytes)
{
    uint64_t step = (uint64_t)gridDim.x * blockDim.x;
    uint32_t seen = 0;
    for (uint64_t at = blockIdx.x * blockDim.x + threadIdx.x; at < bytes / sizeof *memory;
         at += step) {
        uint4 words = __ldcg(memory + at);
        seen |= words.x | words.y | words.z | words.w;
    }
    if (seen)
        memory->x = 0;
}

/* Holds a stream up. A host function would be far less exact, and one rank's would delay the next.
 */
extern "C" __global__ void cli_hold(uint64_t nanoseconds)
{
    uint64_t start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}

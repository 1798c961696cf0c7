/* Feeds a fuzzer seeded random inputs, for builds without libFuzzer. */
#include "seeded.h"

#include "rig/numbers.h"

int main(void)
{
    uint64_t random = 1;
    uint8_t *input = malloc(fuzz_input_bytes);
    EXPECT(input);
    for (size_t run = 0; run < fuzz_inputs; run++) {
        for (size_t i = 0; i < fuzz_input_bytes; i++)
            input[i] = (uint8_t)rig_below(&random, 256);
        LLVMFuzzerTestOneInput(input, fuzz_input_bytes);
    }
    free(input);
    fuzz_check_coverage();
    return 0;
}

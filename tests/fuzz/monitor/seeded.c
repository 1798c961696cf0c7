/* Feeds the fuzzer seeded random inputs, for builds without libFuzzer. */
#include <inttypes.h>

#include "rig/numbers.h"
#include "stage.h"

#define INPUTS 1000

int main(void)
{
    uint64_t random = 1;
    for (int32_t run = 0; run < INPUTS; run++) {
        uint8_t input[1024];
        for (size_t i = 0; i < sizeof input; i++)
            input[i] = (uint8_t)rig_below(&random, 256);
        LLVMFuzzerTestOneInput(input, sizeof input);
    }
    fuzz_totals got = fuzz_so_far;
    printf("%" PRIu64 " heartbeats taken, %" PRIu64 " failures explained, %" PRIu64
           " agreements held, %" PRIu64 " ranks left out\n",
           got.heartbeats, got.explained, got.agreements, got.outcasts);
    REQUIRE(got.heartbeats > 10 * INPUTS && got.explained > INPUTS / 4);
    REQUIRE(got.agreements > INPUTS / 4 && got.outcasts > INPUTS / 10);
    for (int finding = 0; finding < TY_FINDINGS; finding++)
        REQUIRE(got.findings[finding] > 0);
    return 0;
}

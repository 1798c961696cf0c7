/* What each fuzzer defines, for libFuzzer or else for seeded.c. */
#ifndef FUZZ_SEEDED_H
#define FUZZ_SEEDED_H

#include <inttypes.h>

#include "../expect.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The number of inputs in a seeded run, and the size of each. */
extern const size_t fuzz_inputs, fuzz_input_bytes;

/* After a seeded run: fails unless its inputs reached the code that they are meant to test. */
void fuzz_check_coverage(void);

#endif

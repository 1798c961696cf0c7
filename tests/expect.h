/* Assertions for the test programs that do not use the harness. */
#ifndef TESTS_EXPECT_H
#define TESTS_EXPECT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenyard.h"

/* Aborts, because that is what makes libFuzzer keep the input. */
static inline _Noreturn void fail_expectation(const char *file, int line, const char *about,
                                              const char *condition)
{
    (void)fprintf(stderr, "%s:%d: %s: expected %s\nlast error: %s\n", file, line, about, condition,
                  ty_error_message());
    abort();
}

/* `about` names the case. */
#define EXPECT_IN(condition, about)                                                                \
    ((condition) ? (void)0 : fail_expectation(__FILE__, __LINE__, about, #condition))
#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : fail_expectation(__FILE__, __LINE__, __func__, #condition))
#define EXPECT_MESSAGE(part) EXPECT(strstr(ty_error_message(), part))

#endif

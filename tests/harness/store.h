/* A storage, with what it held and what it should hold. Its contents follow from a seed and the
 * rank, so every rank can work out every other's. */
#ifndef TEST_STORE_H
#define TEST_STORE_H

#include "harness/array.h"

typedef struct store {
    test *t;
    ty_storage *storage;
    uint8_t *at; /* on the device */
    size_t bytes;
    int32_t dtype;
    uint64_t seed;
    uint8_t *expected; /* starts as the contents, for a case to work on */
} store;

/* Collective. It lasts as long as the newest group. */
store store_create(test *t, size_t bytes, int32_t memory);
/* Not collective, like the rest. Leaves the storage to its group. */
void store_forget(store *s);

/* New contents of that type. All ranks must call it equally often. */
void store_fill(store *s, int32_t dtype);

/* What `rank` has at `offset` after the last fill. */
void store_contents(const store *s, int32_t rank, size_t offset, size_t bytes, void *to);

/* Every byte of the storage is as expected. */
void store_check(const store *s, const char *what);

/* Bytes [offset, offset + bytes) of an endless sequence. Numbers are of mixed signs and sizes, so
 * that their sum depends on its order, and a few are not finite. */
void test_sequence(uint64_t seed, int32_t dtype, size_t offset, size_t bytes, void *to);

/* The reference for sums: `total` starts as zeros, and takes the terms one after another. */
void test_add_term(float *total, const void *term, int32_t dtype, size_t count);

void test_require_bytes(const void *got, const void *expected, size_t bytes, const char *what);

#endif

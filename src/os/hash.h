/* FNV-1a, for telling whether two ranks hold the same thing. */
#ifndef TY_OS_HASH_H
#define TY_OS_HASH_H

#include <stddef.h>
#include <stdint.h>

#define TY_EMPTY_HASH 0xCBF29CE484222325

static inline uint64_t ty_hash(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
    return hash;
}

#endif

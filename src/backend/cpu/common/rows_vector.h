/* The row loops of the x86 paths, written once for vectors of VECTOR bytes. The file that includes
 * this supplies WIDE, for intrinsics that differ only in their prefix, and these:
 *
 *   store_past_cache  a non-temporal store, aligned
 *   half_of, joined   from a vector to its halves and back
 *   folded_by_max     to 128 bits, keeping the greatest of each 16
 *   narrowed          32-bit words to 16 bits
 *   with_nan          every NaN replaced by the given bits */
#ifndef TY_BACKEND_CPU_COMMON_ROWS_VECTOR_H
#define TY_BACKEND_CPU_COMMON_ROWS_VECTOR_H

#define INLINE TARGET static inline __attribute__((always_inline))
#define CACHE_LINE 64
#define STEP 128
#define PER_LINE (CACHE_LINE / VECTOR)
#define PER_STEP (STEP / VECTOR)
#define AHEAD 1024 /* bytes; the processor's own prefetcher starts afresh on every page */

typedef uint32_t words __attribute__((vector_size(VECTOR)));
typedef words aliased_words __attribute__((may_alias));
typedef float floats __attribute__((vector_size(VECTOR)));

/* One vector of a row, as floats. FP32 fills only the first. */
typedef struct widened {
    floats first, second;
} widened;

INLINE words load(const void *from)
{
    words value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* `to` starts a line. An ordinary store has to fetch its line first, so ask for those early too. */
INLINE void store_line(uint8_t *to, const words line[PER_LINE], bool bypass)
{
    if (!bypass)
        __builtin_prefetch(to + AHEAD, 1);
    for (size_t i = 0; i < PER_LINE; i++) {
        if (bypass)
            store_past_cache(to + i * VECTOR, (integers)line[i]);
        else
            *(aliased_words *)(to + i * VECTOR) = line[i];
    }
}

/* The bytes from `to` up to the next cache line. Stores past the cache should fill whole lines. */
INLINE size_t before_line(const uint8_t *to)
{
    return -(uintptr_t)to % CACHE_LINE;
}

TARGET static void copy(uint8_t *to, const uint8_t *from, size_t bytes, bool bypass)
{
    if (bytes < 4 * (size_t)CACHE_LINE) {
        memcpy(to, from, bytes);
        return;
    }
    size_t at = before_line(to);
    memcpy(to, from, at);
    for (; at + CACHE_LINE <= bytes; at += CACHE_LINE) {
        __builtin_prefetch(from + at + AHEAD);
        words line[PER_LINE];
        for (size_t i = 0; i < PER_LINE; i++)
            line[i] = load(from + at + i * VECTOR);
        store_line(to + at, line, bypass);
    }
    memcpy(to + at, from + at, bytes - at);
}

TARGET static void drain(void)
{
    _mm_sfence();
}

/* BF16 parts into even and odd elements, which takes no shuffle either way. */
INLINE widened widen(words row, int32_t dtype)
{
    if (dtype == TY_BF16)
        return (widened){(floats)(row << 16), (floats)(row & 0xFFFF0000)};
    if (dtype == TY_FP16)
        return (widened){WIDE(cvtph_ps)(half_of((integers)row, false)),
                         WIDE(cvtph_ps)(half_of((integers)row, true))};
    return (widened){.first = (floats)row};
}

/* In the upper half of each word. */
INLINE words rounded_to_bf16(floats value)
{
    words bits = (words)with_nan(value, TY_CPU_NAN_16 << 16);
    return bits + 0x7FFF + (bits >> 16 & 1);
}

INLINE half_integers rounded_to_fp16(floats value)
{
    return WIDE(cvtps_ph)(with_nan(value, TY_CPU_NAN_32), _MM_FROUND_TO_NEAREST_INT);
}

INLINE words narrow(widened sums, int32_t dtype)
{
    if (dtype == TY_BF16)
        return rounded_to_bf16(sums.first) >> 16 | (rounded_to_bf16(sums.second) & 0xFFFF0000);
    if (dtype == TY_FP16)
        return (words)joined(rounded_to_fp16(sums.first), rounded_to_fp16(sums.second));
    return (words)with_nan(sums.first, TY_CPU_NAN_32);
}

/* Sums STEP bytes. Several vectors at a time share the loop and hide the adder's latency. */
INLINE void sum_step(words *results, const ty_cpu_terms *terms, size_t at, int32_t dtype)
{
    widened sums[PER_STEP];
    for (size_t i = 0; i < PER_STEP; i++)
        sums[i] = (widened){{0}, {0}};
    for (int32_t term = 0; term < terms->count; term++) {
        const uint8_t *row = terms->rows[term] + at;
        floats weight = WIDE(set1_ps)(terms->weights[term]);
        for (size_t line = 0; line < STEP; line += CACHE_LINE)
            __builtin_prefetch(row + line + AHEAD);
        for (size_t i = 0; i < PER_STEP; i++) {
            widened values = widen(load(row + i * VECTOR), dtype);
            sums[i].first = WIDE(fmadd_ps)(weight, values.first, sums[i].first);
            sums[i].second = WIDE(fmadd_ps)(weight, values.second, sums[i].second);
        }
    }
    for (size_t i = 0; i < PER_STEP; i++)
        results[i] = narrow(sums[i], dtype);
}

/* A ragged end of a row: sums a whole step that lies inside the row, and stores what is new. */
INLINE void sum_edge(uint8_t *to, const ty_cpu_terms *terms, size_t at, size_t end, size_t bytes,
                     int32_t dtype)
{
    if (at == end)
        return;
    size_t start = TY_MIN(at, bytes - STEP);
    words results[PER_STEP];
    sum_step(results, terms, start, dtype);
    memcpy(to + at, (const uint8_t *)results + (at - start), end - at);
}

INLINE void sum_as(uint8_t *to, const ty_cpu_terms *terms, size_t bytes, bool bypass, int32_t dtype)
{
    size_t at = before_line(to);
    sum_edge(to, terms, 0, at, bytes, dtype);
    for (; at + STEP <= bytes; at += STEP) {
        words results[PER_STEP];
        sum_step(results, terms, at, dtype);
        for (size_t i = 0; i < PER_STEP; i += PER_LINE)
            store_line(to + at + i * VECTOR, results + i, bypass);
    }
    sum_edge(to, terms, at, bytes, bytes, dtype);
}

TARGET static void sum(uint8_t *to, const ty_cpu_terms *terms, size_t bytes, bool bypass)
{
    if (bytes < STEP)
        ty_cpu_portable.sum(to, terms, bytes, false);
    else if (terms->dtype == TY_BF16)
        sum_as(to, terms, bytes, bypass, TY_BF16);
    else if (terms->dtype == TY_FP16)
        sum_as(to, terms, bytes, bypass, TY_FP16);
    else
        sum_as(to, terms, bytes, bypass, TY_FP32);
}

TARGET static uint32_t largest(const uint16_t *values, size_t count)
{
    integers most = {0};
    size_t at = 0;
    for (; at + VECTOR / 2 <= count; at += VECTOR / 2)
        most = WIDE(max_epu16)(most, (integers)(load(values + at) & 0x7FFF7FFF));
    /* Only the minimum has an instruction that looks across a vector. */
    uint32_t result = ~(uint32_t)_mm_cvtsi128_si32(_mm_minpos_epu16(~folded_by_max(most))) & 0xFFFF;
    uint32_t rest = at < count ? ty_cpu_portable.largest(values + at, count - at) : 0;
    return TY_MAX(result, rest);
}

/* The seven low bits of FP8. Adding 2^20 times the value's own power of two leaves the adder's
 * rounding of its four leading bits at the bottom of the sum. Denormals share the lowest power. */
INLINE words fp8_magnitude(floats product)
{
    floats magnitude = WIDE(min_ps)(product, WIDE(set1_ps)(TY_FP8_LARGEST));
    words power = (words)WIDE(max_ps)(magnitude, WIDE(set1_ps)(0x1p-6F)) & 0x7F800000;
    words leading = (words)(magnitude + (floats)(power + (20U << 23)));
    return (leading + (power >> 20) - ((127U - 6) << 3)) & 0x7F;
}

TARGET static void cast(uint8_t *to, const uint16_t *values, size_t count, float multiplier)
{
    size_t at = 0;
    for (; at + VECTOR / 2 <= count; at += VECTOR / 2) {
        __builtin_prefetch((const uint8_t *)(values + at) + AHEAD);
        words row = load(values + at);
        widened magnitudes = widen(row & 0x7FFF7FFF, TY_BF16);
        words even = fp8_magnitude(magnitudes.first * multiplier) | (row >> 8 & 0x80);
        words odd = fp8_magnitude(magnitudes.second * multiplier) << 8 | (row >> 16 & 0x8000);
        half_integers pairs = narrowed((integers)(even | odd));
        memcpy(to + at, &pairs, sizeof pairs);
    }
    if (at < count)
        ty_cpu_portable.cast(to + at, values + at, count - at, multiplier);
}

#endif

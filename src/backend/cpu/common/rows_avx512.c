/* What rows_vector.h needs from AVX-512. */
#include "backend/cpu/common/rows.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR 64
#define TARGET __attribute__((target("avx512f,avx512bw,prfchw")))
#define WIDE(operation) _mm512_##operation
typedef __m512i integers;
typedef __m256i half_integers;

TARGET static inline void store_past_cache(uint8_t *to, integers value)
{
    _mm512_stream_si512((integers *)to, value);
}

TARGET static inline half_integers half_of(integers value, bool upper)
{
    return upper ? _mm512_extracti64x4_epi64(value, 1) : _mm512_castsi512_si256(value);
}

TARGET static inline integers joined(half_integers lower, half_integers upper)
{
    return _mm512_inserti64x4(_mm512_castsi256_si512(lower), upper, 1);
}

TARGET static inline __m128i folded_by_max(integers value)
{
    half_integers half = _mm256_max_epu16(half_of(value, false), half_of(value, true));
    return _mm_max_epu16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
}

TARGET static inline half_integers narrowed(integers value)
{
    return _mm512_cvtepi32_epi16(value);
}

TARGET static inline __m512 with_nan(__m512 value, uint32_t nan)
{
    return _mm512_mask_mov_ps(value, _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q),
                              (__m512)_mm512_set1_epi32((int)nan));
}

#include "backend/cpu/common/rows_vector.h"

static bool usable(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}

const ty_cpu_path ty_cpu_avx512 = {"avx512", usable, copy, sum, drain, largest, cast};
#endif

/* What rows_vector.h needs from AVX2. */
#include "backend/cpu/common/rows.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define VECTOR 32
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define WIDE(operation) _mm256_##operation
typedef __m256i integers;
typedef __m128i half_integers;

TARGET static inline void store_past_cache(uint8_t *to, integers value)
{
    _mm256_stream_si256((integers *)to, value);
}

TARGET static inline half_integers half_of(integers value, bool upper)
{
    return upper ? _mm256_extracti128_si256(value, 1) : _mm256_castsi256_si128(value);
}

TARGET static inline integers joined(half_integers lower, half_integers upper)
{
    return _mm256_set_m128i(upper, lower);
}

TARGET static inline __m128i folded_by_max(integers value)
{
    return _mm_max_epu16(half_of(value, false), half_of(value, true));
}

TARGET static inline half_integers narrowed(integers value)
{
    return _mm_packus_epi32(half_of(value, false), half_of(value, true));
}

TARGET static inline __m256 with_nan(__m256 value, uint32_t nan)
{
    return _mm256_blendv_ps(value, (__m256)_mm256_set1_epi32((int)nan),
                            _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}

#include "backend/cpu/common/rows_vector.h"

static bool usable(void)
{
    unsigned a = 0, b = 0, features = 0, d = 0; /* not every compiler knows F16C by name */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &features, &d) && (features & bit_F16C);
}

const ty_cpu_path ty_cpu_avx2 = {"avx2", usable, copy, sum, drain, largest, cast};
#endif

#ifndef TY_BACKEND_CPU_EP_CAST_RESULTS_H
#define TY_BACKEND_CPU_EP_CAST_RESULTS_H

#include "backend/cpu/common/rows.h"

/* Sums rows of a combine with a cast: the first `plain_terms` in BF16, and the rest as they lie on
 * the wire, but for those with a bit `in_place`, which are BF16 and still have to be rounded. The
 * sum is BF16, or if this `casts`, a row for the wire. */
void ty_cpu_sum_cast_rows(const ty_cpu_path *path, const ty_row_format *format, uint8_t *to,
                          bool casts, const ty_cpu_terms *terms, int32_t plain_terms,
                          uint64_t in_place);

#endif

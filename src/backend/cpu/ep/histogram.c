#include <string.h>

#include "backend/cpu/common/cpu.h"

ty_status ty_cpu_count_routing(int32_t index, const ty_routing_histogram *histogram, void *stream)
{
    (void)index, (void)stream;
    memset(histogram->counts, 0, (size_t)ty_histogram_counters(histogram) * sizeof(int32_t));
    for (int32_t token = 0; token < histogram->tokens; token++) {
        memset(histogram->in_rank + (size_t)token * (size_t)histogram->ranks, 0,
               (size_t)histogram->ranks);
        for (int32_t slot = 0; slot < histogram->top_k; slot++) {
            ty_histogram_bins vote = ty_histogram_bins_of(histogram, token, slot);
            for (int i = 0; i < 3; i++)
                if (vote.counters[i] >= 0)
                    histogram->counts[vote.counters[i]]++;
        }
    }
    return TY_OK;
}

#include "compat/histogram.h"

#include <string.h>

#include "compat/launch.h"
#include "group/arguments.h"

#define MOST_THREADS 16384

static ty_status count_on_cpu(const ty_routing_histogram *histogram)
{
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

ty_status ty_count_routing(int32_t device, int32_t index, const ty_routing_histogram *histogram,
                           void *stream)
{
    TY_TRY(ty_check_range("the number of tokens", histogram->tokens, 0, TY_MAX_TOKENS));
    TY_TRY(ty_check_range("top_k", histogram->top_k, 0, TY_MAX_TOP_K));
    TY_TRY(ty_check_range("num_experts", histogram->num_experts, 1, TY_MAX_EXPERTS));
    if (device != TY_DEVICE_CUDA)
        return count_on_cpu(histogram);
    ty_compat_launch launch = {
        .kernel = "tokenyard_histogram",
        .threads = (uint32_t)TY_MIN(histogram->tokens * histogram->top_k, MOST_THREADS),
        .shared_bytes = (uint32_t)((size_t)ty_histogram_counters(histogram) * sizeof(int32_t)),
        .zeroed = histogram->counts,
        .argument = histogram};
    return ty_compat_run(index, &launch, stream);
}

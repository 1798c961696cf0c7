#include "compat/histogram.h"

#include <string.h>

#include "compat/launch.h"
#include "group/arguments.h"

#define MOST_THREADS 16384
#define THREAD_CHOICES 4 /* so that a decode batch is one block, which needs no clearing first */

static ty_status count_on_cpu(const ty_routing_histogram *h)
{
    int32_t *of_ranks = h->counts + h->num_experts, *of_islands = of_ranks + h->ranks;
    int32_t last_token_of[TY_MAX_RANKS]; /* on each island */
    memset(last_token_of, -1, sizeof last_token_of);
    memset(h->counts, 0, (size_t)ty_histogram_counters(h) * sizeof(int32_t));
    for (int32_t token = 0; token < h->tokens; token++) {
        uint8_t *in_rank =
            memset(h->in_rank + (size_t)token * (size_t)h->ranks, 0, (size_t)h->ranks);
        for (int32_t slot = 0; slot < h->top_k; slot++) {
            int32_t expert = ty_histogram_expert(h, token, slot);
            if (expert < 0)
                continue;
            int32_t rank = ty_histogram_rank(h, expert), island = h->island_of[rank];
            h->counts[expert]++;
            of_ranks[rank] += !in_rank[rank];
            of_islands[island] += last_token_of[island] != token;
            in_rank[rank] = 1;
            last_token_of[island] = token;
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
        .threads =
            (uint32_t)TY_MIN(histogram->tokens * histogram->top_k / THREAD_CHOICES, MOST_THREADS),
        .shared_bytes = (uint32_t)((size_t)ty_histogram_counters(histogram) * sizeof(int32_t)),
        .zeroed = histogram->counts,
        .argument = histogram};
    return ty_compat_run(index, &launch, stream);
}

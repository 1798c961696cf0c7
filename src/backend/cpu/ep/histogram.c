#include <string.h>

#include "backend/cpu/common/cpu.h"

ty_status ty_cpu_take_census(int32_t index, const ty_census *census, void *stream)
{
    (void)index, (void)stream;
    memset(census->counts, 0, (size_t)ty_census_counters(census) * sizeof(int32_t));
    for (int32_t token = 0; token < census->tokens; token++) {
        memset(census->in_rank + (size_t)token * (size_t)census->ranks, 0, (size_t)census->ranks);
        for (int32_t slot = 0; slot < census->top_k; slot++) {
            ty_vote vote = ty_census_vote(census, token, slot);
            for (int i = 0; i < 3; i++)
                if (vote.counters[i] >= 0)
                    census->counts[vote.counters[i]]++;
        }
    }
    return TY_OK;
}

#include "rig/sums.h"

#include <math.h>
#include <string.h>

#include "rig/slots.h"

/* A token's sum as it grows. */
typedef struct sum {
    const rig_combine *combine;
    void *row;                              /* the next term, in the call's type */
    float *term, *partial, *island, *total; /* that term, a rank's share, an island's, the whole */
} sum;

static inline void add_terms(float *to, const float *terms, float weight, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        to[i] = fmaf(weight, terms[i], to[i]);
}

#ifdef __x86_64__
/* The same loop with the instruction, without which each fmaf is a call into the C library. */
__attribute__((target("fma"))) static void add_terms_quickly(float *to, const float *terms,
                                                             float weight, int32_t count)
{
    add_terms(to, terms, weight, count);
}
#endif

/* Adds s->row. */
static void add_row(const sum *s, float *to, float weight)
{
    rig_widen(s->term, s->row, s->combine->dtype, s->combine->hidden);
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) {
        add_terms_quickly(to, s->term, weight, s->combine->hidden);
        return;
    }
#endif
    add_terms(to, s->term, weight, s->combine->hidden);
}

/* What becomes of s->row as it leaves for its home. */
static void cast_row(const sum *s)
{
    if (s->combine->cast)
        rig_round_to_mxfp8(s->row, s->combine->hidden);
}

/* Leaves in s->row what `rank` makes of its rows of the token. */
static void sum_on_rank(const sum *s, const rig_plan *plan, int32_t token, int32_t rank)
{
    const rig_combine *combine = s->combine;
    memset(s->partial, 0, (size_t)combine->hidden * sizeof(float));
    for (int32_t slot = 0; slot < plan->routing.top_k; slot++) {
        if (rank_at(plan, token, slot) != rank || is_dropped(plan, token, slot))
            continue;
        rig_result_row(s->row, combine, token, slot);
        add_row(s, s->partial,
                combine->row_weights ? weight_at(plan, combine->seed, token, slot) : 1);
    }
    rig_narrow(s->row, combine->dtype, s->partial, combine->hidden);
}

/* Leaves in s->row the one row that a rank returns for the token, whose last slot there this is. */
static void row_of_rank(const sum *s, const rig_plan *plan, int32_t token, int32_t slot)
{
    if (plan->routing.layout == TY_LAYOUT_EXPERT)
        sum_on_rank(s, plan, token, rank_at(plan, token, slot));
    else
        rig_result_row(s->row, s->combine, token, slot);
    cast_row(s);
}

/* Leaves in s->row what a relay makes of its island's rows of the token. */
static void sum_on_island(const sum *s, const rig_plan *plan, int32_t token, int32_t island)
{
    int32_t rows = 0;
    memset(s->island, 0, (size_t)s->combine->hidden * sizeof(float));
    for (int32_t slot = 0; slot < plan->routing.top_k; slot++) {
        int32_t rank = rank_at(plan, token, slot);
        if (rank < 0 || island_of(plan, rank) != island || slot != last_slot_on(plan, token, rank))
            continue;
        row_of_rank(s, plan, token, slot);
        add_row(s, s->island, 1);
        rows++;
    }
    rig_narrow(s->row, s->combine->dtype, s->island, s->combine->hidden);
    if (rows > 1)
        cast_row(s);
}

/* Leaves in s->row what comes home to this rank in a slot. False if nothing does. */
static bool row_in_slot(const sum *s, const rig_plan *plan, int32_t token, int32_t slot)
{
    int32_t rank = rank_at(plan, token, slot);
    if (rank < 0)
        return false;
    if (returns_every_slot(plan, s->combine->sum)) {
        rig_result_row(s->row, s->combine, token, slot);
        if (is_dropped(plan, token, slot))
            memset(s->row, 0, (size_t)s->combine->hidden * rig_dtype_bytes(s->combine->dtype));
        cast_row(s);
        return true;
    }
    int32_t island = island_of(plan, rank);
    bool relayed = plan->routing.route == TY_ROUTE_RELAYED && island != island_of(plan, plan->rank);
    if (slot != (relayed ? last_slot_in(plan, token, island) : last_slot_on(plan, token, rank)))
        return false;
    if (relayed)
        sum_on_island(s, plan, token, island);
    else
        row_of_rank(s, plan, token, slot);
    return true;
}

void rig_sum_token(void *row, float *scratch, const rig_plan *plan, const rig_combine *combine,
                   int32_t token)
{
    size_t hidden = (size_t)combine->hidden;
    const sum s = {
        combine, row, scratch, scratch + hidden, scratch + 2 * hidden, scratch + 3 * hidden};
    memset(s.total, 0, hidden * sizeof(float));
    for (int32_t b = 0; b < 2; b++) {
        if (combine->bias[b]) {
            rig_bias_row(row, combine, token, b);
            add_row(&s, s.total, 1);
        }
    }
    for (int32_t slot = 0; slot < plan->routing.top_k; slot++)
        if (row_in_slot(&s, plan, token, slot))
            add_row(&s, s.total,
                    combine->weights ? weight_at(plan, combine->seed, token, slot) : 1);
    rig_narrow(row, combine->dtype, s.total, combine->hidden);
}

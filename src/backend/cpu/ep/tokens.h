/* The parts of a dispatch, which dispatch.c puts in order. */
#ifndef TY_BACKEND_CPU_EP_TOKENS_H
#define TY_BACKEND_CPU_EP_TOKENS_H

#include "backend/cpu/ep/links.h"

/* ---- The home: route.c and publish.c ---- */

/* Resolves the ids or the mask into the plan's `choices` and `sent`, or finds the first bad one. */
ty_fault ty_cpu_route(const ty_cpu_lane *lane, const ty_dispatch_job *job);

/* Puts a chunk's rows in the outbox, and lists them for their readers.
 * Leaves the length of each list in the peers' `entries`. */
void ty_cpu_publish(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_chunk *chunk);

/* Whether this rank takes its own tokens' rows from the input, and not from its outbox. */
static inline bool ty_cpu_skips_outbox(const ty_dispatch_job *job)
{
    return job->round.input_lent && !job->round.row.scale_group;
}

/* ---- The expert's rank: place.c and gather.c ---- */

/* What the headers and counts of a round add up to. */
typedef struct ty_cpu_totals {
    int64_t rows, tokens, dropped;
    ty_fault fault; /* an output of that capacity is too small */
} ty_cpu_totals;

/* Also leaves each local expert's count, less what is dropped, in the scratch `totals`. */
ty_cpu_totals ty_cpu_add_up(const ty_cpu_lane *lane, const ty_plan_view *plan, int64_t capacity);

/* Given those totals and an output that holds them: gives every source its rows, in the scratch and
 * in a fresh plan, and writes all of the output but the rows that hold tokens. */
void ty_cpu_place(const ty_cpu_lane *lane, const ty_dispatch_job *job, const ty_cpu_totals *demand);

/* Leaves the output as that of a failed call. */
void ty_cpu_clear_output(const ty_cpu_lane *lane, const ty_dispatch_job *job);

/* Copies the tokens of a chunk's `entries` entries from `source` to their rows. */
void ty_cpu_gather(const ty_cpu_lane *lane, const ty_dispatch_job *job, int32_t source,
                   const ty_chunk *chunk, int32_t entries, bool bypass);

/* ---- Both ---- */

/* Copies a row's scales. The strides count scales. */
static inline void ty_cpu_copy_scales(const ty_dispatch_job *job, uint8_t *to, int64_t to_stride,
                                      const uint8_t *from, int64_t from_stride)
{
    if (to_stride == 1 && from_stride == 1)
        memcpy(to, from, (size_t)job->round.row.num_scales * (size_t)job->round.row.scale_bytes);
    else if (job->round.row.scale_bytes == 1)
        for (int64_t i = 0; i < job->round.row.num_scales; i++)
            to[i * to_stride] = from[i * from_stride];
    else
        for (int64_t i = 0; i < job->round.row.num_scales; i++)
            memcpy(to + 4 * i * to_stride, from + 4 * i * from_stride, 4);
}

#endif

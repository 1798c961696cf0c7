/* The parts of a combine, which combine.c puts in order. */
#ifndef TY_BACKEND_CPU_EP_RESULTS_H
#define TY_BACKEND_CPU_EP_RESULTS_H

#include "backend/cpu/ep/cast_results.h"
#include "backend/cpu/ep/links.h"

/* Results to add up, and their trailers if the call has any. */
typedef struct ty_cpu_addends {
    ty_cpu_terms rows, trailers;
    bool are_forwarded; /* so they lie as on the wire, and not in the caller's array */
} ty_cpu_addends;

static inline void ty_cpu_clear_addends(ty_cpu_addends *addends, const ty_combine_job *job)
{
    addends->rows.dtype = job->dtype;
    addends->trailers.dtype = TY_FP32;
    addends->rows.count = addends->trailers.count = 0;
}

static inline void ty_cpu_add_trailer(ty_cpu_addends *addends, const float *trailer)
{
    ty_cpu_add_term(&addends->trailers, (const uint8_t *)trailer, 1.0F);
}

static inline void ty_cpu_sum_trailers(const ty_cpu_lane *lane, const ty_combine_job *job,
                                       float *to, const ty_cpu_addends *addends)
{
    lane->cpu->path->sum((uint8_t *)to, &addends->trailers, job->round.row.trailer_bytes, false);
}

/* Pushes this rank's rows and side values for a chunk of `home`'s tokens. Chunks come in order: the
 * peer's `arrival` says where the last one ended. */
void ty_cpu_return(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                   const ty_chunk *chunk, bool bypass);

/* Gives the proxy a result for the slot `index` of a remote home. Its row is as ty_cpu_make_row's.
 */
void ty_cpu_send_result(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                        const ty_chunk *chunk, int32_t index, ty_slot_flag flag,
                        const ty_cpu_addends *addends, bool adds);

/* Follows the last of those for a chunk. */
void ty_cpu_end_results(const ty_cpu_lane *lane, int32_t home, const ty_chunk *chunk);

/* Sums a chunk of this rank's tokens into the output. The peers' `in_place` must be set. */
void ty_cpu_reduce(const ty_cpu_lane *lane, const ty_combine_job *job, const ty_chunk *chunk);

/* Sends on the results that this relay's island has for a chunk of the remote rank `home`. */
void ty_cpu_forward(const ty_cpu_lane *lane, const ty_combine_job *job, int32_t home,
                    const ty_chunk *chunk);

static inline void ty_cpu_make_cast_row(const ty_cpu_lane *lane, uint8_t *to,
                                        const ty_cpu_addends *addends, bool adds)
{
    const ty_cpu_terms *rows = &addends->rows;
    const ty_row_format *format = &lane->call->row;
    if (adds)
        ty_cpu_sum_cast_rows(lane->cpu->path, format, to, true, rows,
                             addends->are_forwarded ? 0 : rows->count, 0);
    else if (addends->are_forwarded)
        lane->cpu->path->copy(to, rows->rows[0], format->pitch, false);
    else
        ty_cpu_cast_row(lane->cpu->path, to, to + format->scales_offset,
                        (const uint16_t *)rows->rows[0], format, 1.0F);
}

/* Writes the sum of the rows if it `adds`, and otherwise the only one, as it is. Then the trailer.
 */
static inline void ty_cpu_make_row(const ty_cpu_lane *lane, const ty_combine_job *job, uint8_t *to,
                                   const ty_cpu_addends *addends, bool adds, bool bypass)
{
    if (ty_casts_results(&job->round))
        ty_cpu_make_cast_row(lane, to, addends, adds);
    else if (adds)
        lane->cpu->path->sum(to, &addends->rows, job->round.row.bytes, bypass);
    else
        lane->cpu->path->copy(to, addends->rows.rows[0], job->round.row.bytes, bypass);
    if (job->round.row.trailer_bytes)
        ty_cpu_sum_trailers(lane, job, ty_trailer_of(&job->round.row, to), addends);
}

#endif

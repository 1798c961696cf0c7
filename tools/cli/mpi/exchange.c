#include "cli/mpi/exchange.h"

#include <math.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/common/rows.h"

#define SUM_BLOCK 512 /* channels whose running sums stay in L1 */

/* One top-k choice, as the rank that a token is sent to sees it. */
typedef struct choice {
    int32_t expert; /* local; -1 if it lies elsewhere */
    float weight;
} choice;

/* The counts and displacements of one side of an MPI_Alltoallv. */
typedef struct shares {
    int counts[TY_MAX_RANKS], firsts[TY_MAX_RANKS];
    int total;
} shares;

struct cli_exchange {
    int32_t ranks, tokens, hidden, top_k, local_experts, scales;
    bool by_expert, every_slot; /* the second: a row comes home for each choice, not each rank */
    const int32_t *expert_rank, *expert_local;
    const ty_cpu_path *path; /* the library's own cast, so that it is no part of the comparison */
    ty_row_format fp8;

    /* A token is sent as a row and a label, which holds its choices and then its scales. */
    size_t row_bytes, label_bytes;
    MPI_Datatype row_type, label_type, result_type;
    uint8_t *rows_out, *rows_in, *labels_out, *labels_in;
    uint16_t *results_out, *results_in;

    /* The plan. */
    const int32_t *ids;
    const float *weights;
    shares sent, arrived, returned, came_home;
    int32_t *rows_of; /* [arrivals][top_k]: each choice's output row, in layout expert */
};

static MPI_Datatype type_of(size_t bytes)
{
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_contiguous((int)bytes, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

cli_exchange *cli_exchange_create(const cli_options *options, const int32_t *expert_rank,
                                  const int32_t *expert_local, int64_t arrivals, int64_t rows)
{
    cli_exchange *x = cli_allocate(1, sizeof *x);
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int32_t id = 0; id < options->experts; id++)
        x->local_experts += expert_rank[id] == rank;
    x->ranks = options->ranks;
    x->tokens = options->tokens;
    x->hidden = options->hidden;
    x->top_k = options->top_k;
    x->by_expert = options->layout == TY_LAYOUT_EXPERT;
    x->every_slot = x->by_expert && options->sum == TY_SUM_EXACT;
    x->expert_rank = expert_rank;
    x->expert_local = expert_local;
    x->path = ty_cpu_find_path(NULL);
    x->fp8 = ty_cast_format(x->hidden, TY_CAST_FP8_PER_128, TY_SCALES_FLOAT);
    x->scales = options->dtype == CLI_FP8 ? x->fp8.num_scales : 0;

    size_t result_bytes = (size_t)x->hidden * sizeof(uint16_t);
    x->row_bytes = x->scales ? (size_t)x->hidden : result_bytes;
    x->label_bytes = (size_t)x->top_k * sizeof(choice) + (size_t)x->scales * sizeof(float);
    x->row_type = type_of(x->row_bytes);
    x->label_type = type_of(x->label_bytes);
    x->result_type = type_of(result_bytes);

    size_t slots = (size_t)x->tokens * (size_t)x->top_k;
    size_t most_sent = (size_t)x->tokens * (size_t)TY_MIN(x->top_k, x->ranks);
    x->rows_out = cli_allocate(most_sent, x->row_bytes);
    x->labels_out = cli_allocate(most_sent, x->label_bytes);
    x->labels_in = cli_allocate((size_t)arrivals, x->label_bytes);
    x->results_in = cli_allocate(x->every_slot ? slots : most_sent, result_bytes);
    if (x->by_expert) {
        x->rows_in = cli_allocate((size_t)arrivals, x->row_bytes);
        x->results_out = cli_allocate((size_t)rows, result_bytes);
        x->rows_of = cli_allocate((size_t)arrivals * (size_t)x->top_k, sizeof *x->rows_of);
    }
    return x;
}

void cli_exchange_destroy(cli_exchange *x)
{
    MPI_Type_free(&x->row_type);
    MPI_Type_free(&x->label_type);
    MPI_Type_free(&x->result_type);
    free(x->rows_out);
    free(x->rows_in);
    free(x->labels_out);
    free(x->labels_in);
    free(x->results_out);
    free(x->results_in);
    free(x->rows_of);
    free(x);
}

static void add_up(shares *side, int32_t ranks)
{
    side->total = 0;
    for (int32_t rank = 0; rank < ranks; rank++) {
        side->firsts[rank] = side->total;
        side->total += side->counts[rank];
    }
}

static void all_to_all(const void *from, const shares *out, void *to, const shares *in,
                       MPI_Datatype type)
{
    MPI_Alltoallv(from, out->counts, out->firsts, type, to, in->counts, in->firsts, type,
                  MPI_COMM_WORLD);
}

/* The rank of each of a token's choices, or -1. Returns a bit for the last choice on each rank. */
static uint32_t find_ranks(const cli_exchange *x, int32_t token, int32_t *ranks)
{
    const int32_t *ids = x->ids + (size_t)token * (size_t)x->top_k;
    uint32_t lasts = 0;
    for (int32_t slot = x->top_k - 1; slot >= 0; slot--) {
        ranks[slot] = ids[slot] < 0 ? -1 : x->expert_rank[ids[slot]];
        int32_t later = slot + 1;
        while (later < x->top_k && ranks[later] != ranks[slot])
            later++;
        lasts |= (uint32_t)(ranks[slot] >= 0 && later == x->top_k) << slot;
    }
    return lasts;
}

static choice *label_at(const cli_exchange *x, uint8_t *labels, int index)
{
    return (choice *)(labels + (size_t)index * x->label_bytes);
}

/* ---- Dispatch ------------------------------------------------------------------------------- */

static void count(cli_exchange *x)
{
    int32_t ranks[TY_MAX_TOP_K];
    for (int32_t rank = 0; rank < x->ranks; rank++)
        x->sent.counts[rank] = x->came_home.counts[rank] = 0;
    for (int32_t token = 0; token < x->tokens; token++) {
        uint32_t lasts = find_ranks(x, token, ranks);
        for (int32_t slot = 0; slot < x->top_k; slot++) {
            if (ranks[slot] < 0)
                continue;
            bool last = lasts >> slot & 1;
            x->sent.counts[ranks[slot]] += last;
            x->came_home.counts[ranks[slot]] += last || x->every_slot;
        }
    }
    MPI_Alltoall(x->sent.counts, 1, MPI_INT, x->arrived.counts, 1, MPI_INT, MPI_COMM_WORLD);
    add_up(&x->sent, x->ranks);
    add_up(&x->arrived, x->ranks);
    add_up(&x->came_home, x->ranks);
}

static void pack_token(cli_exchange *x, int32_t token, const uint16_t *values, int *next)
{
    int32_t ranks[TY_MAX_TOP_K];
    uint32_t lasts = find_ranks(x, token, ranks);
    size_t first_slot = (size_t)token * (size_t)x->top_k;
    const void *payload = values, *scales = NULL;
    for (int32_t slot = 0; slot < x->top_k; slot++) {
        if (!(lasts >> slot & 1))
            continue;
        int index = next[ranks[slot]]++;
        uint8_t *row = x->rows_out + (size_t)index * x->row_bytes;
        choice *label = label_at(x, x->labels_out, index);
        for (int32_t other = 0; other < x->top_k; other++)
            label[other] = ranks[other] != ranks[slot]
                               ? (choice){-1, 0}
                               : (choice){x->expert_local[x->ids[first_slot + (size_t)other]],
                                          x->weights[first_slot + (size_t)other]};
        if (x->scales && !scales) {
            ty_cpu_cast_row(x->path, row, (uint8_t *)(label + x->top_k), values, &x->fp8, 1.0F);
            payload = row;
            scales = label + x->top_k;
            continue;
        }
        memcpy(row, payload, x->row_bytes);
        if (scales)
            memcpy(label + x->top_k, scales, (size_t)x->scales * sizeof(float));
    }
}

static void count_experts(cli_exchange *x, int32_t *counts)
{
    memset(counts, 0, (size_t)x->local_experts * sizeof *counts);
    for (int32_t source = 0, index = 0; source < x->ranks; source++) {
        int choices = 0;
        for (int left = x->arrived.counts[source]; left > 0; left--) {
            const choice *label = label_at(x, x->labels_in, index++);
            for (int32_t slot = 0; slot < x->top_k; slot++) {
                if (label[slot].expert >= 0) {
                    counts[label[slot].expert]++;
                    choices++;
                }
            }
        }
        x->returned.counts[source] = x->every_slot ? choices : x->arrived.counts[source];
    }
    add_up(&x->returned, x->ranks);
}

static void put_scales(const cli_exchange *x, const choice *label, int32_t row,
                       const ty_dispatch_output *output)
{
    const float *scales = (const float *)(label + x->top_k);
    for (int32_t column = 0; column < x->scales; column++)
        ((float *)output->scales)[row + column * output->scale_column_stride] = scales[column];
}

static void unpack_by_rank(const cli_exchange *x, const ty_dispatch_output *output)
{
    float *side = output->side;
    int32_t *ids = output->ids;
    for (int32_t row = 0; row < x->arrived.total; row++) {
        const choice *label = label_at(x, x->labels_in, row);
        put_scales(x, label, row, output);
        for (int32_t slot = 0; slot < x->top_k; slot++) {
            *ids++ = label[slot].expert;
            *side++ = label[slot].weight;
        }
    }
}

static void unpack_by_expert(cli_exchange *x, const ty_dispatch_output *output)
{
    int32_t next[TY_MAX_EXPERTS], *rows_of = x->rows_of;
    for (int32_t expert = 0, row = 0; expert < x->local_experts; row += output->counts[expert++])
        next[expert] = row;
    for (int index = 0; index < x->arrived.total; index++, rows_of += x->top_k) {
        const choice *label = label_at(x, x->labels_in, index);
        for (int32_t slot = 0; slot < x->top_k; slot++) {
            if (label[slot].expert < 0)
                continue;
            int32_t row = rows_of[slot] = next[label[slot].expert]++;
            memcpy((uint8_t *)output->rows + (size_t)row * x->row_bytes,
                   x->rows_in + (size_t)index * x->row_bytes, x->row_bytes);
            put_scales(x, label, row, output);
            if (output->side)
                output->side[row] = label[slot].weight;
        }
    }
}

void cli_exchange_dispatch(cli_exchange *x, const int32_t *ids, const float *weights,
                           const uint16_t *tokens, const ty_dispatch_output *output)
{
    x->ids = ids;
    x->weights = weights;
    count(x);
    int next[TY_MAX_RANKS];
    memcpy(next, x->sent.firsts, (size_t)x->ranks * sizeof *next);
    for (int32_t token = 0; token < x->tokens; token++)
        pack_token(x, token, tokens + (size_t)token * (size_t)x->hidden, next);

    all_to_all(x->labels_out, &x->sent, x->labels_in, &x->arrived, x->label_type);
    all_to_all(x->rows_out, &x->sent, x->by_expert ? x->rows_in : output->rows, &x->arrived,
               x->row_type);
    count_experts(x, output->counts);
    if (x->by_expert)
        unpack_by_expert(x, output);
    else
        unpack_by_rank(x, output);
}

/* ---- Combine -------------------------------------------------------------------------------- */

typedef struct terms {
    int count;
    const uint16_t *rows[TY_MAX_TOP_K];
    float weights[TY_MAX_TOP_K];
} terms;

static void add_term(terms *sum, const uint16_t *row, float weight)
{
    sum->rows[sum->count] = row;
    sum->weights[sum->count++] = weight;
}

/* The compiler vectorises both inner loops. */
__attribute__((always_inline)) static inline void sum_terms(uint16_t *restrict to, const terms *sum,
                                                            int32_t hidden)
{
    for (int32_t first = 0; first < hidden; first += SUM_BLOCK) {
        int32_t width = TY_MIN(SUM_BLOCK, hidden - first);
        float totals[SUM_BLOCK] = {0};
        for (int term = 0; term < sum->count; term++) {
            const uint16_t *row = sum->rows[term] + first;
            float weight = sum->weights[term];
            for (int32_t at = 0; at < width; at++)
                totals[at] = fmaf(weight, ty_float_from_bits((uint32_t)row[at] << 16), totals[at]);
        }
        for (int32_t at = 0; at < width; at++) {
            uint32_t bits = ty_float_bits(totals[at]); /* to nearest even */
            to[first + at] = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
        }
    }
}

/* These stand in for -march=native. GCC's target_clones cannot ask for AVX2 together with FMA, but
 * by naming a model, which no other processor then matches. */
#ifdef __x86_64__
__attribute__((target("avx512f"))) static void sum_terms_avx512(uint16_t *restrict to,
                                                                const terms *sum, int32_t hidden)
{
    sum_terms(to, sum, hidden);
}

__attribute__((target("avx2,fma"))) static void sum_terms_avx2(uint16_t *restrict to,
                                                               const terms *sum, int32_t hidden)
{
    sum_terms(to, sum, hidden);
}
#endif

static void write_sum(uint16_t *restrict to, const terms *sum, int32_t hidden)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        sum_terms_avx512(to, sum, hidden);
    else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        sum_terms_avx2(to, sum, hidden);
    else
#endif
        sum_terms(to, sum, hidden);
}

/* From the experts' order back into the homes'. */
static void pack_results(cli_exchange *x, const uint16_t *results)
{
    size_t hidden = (size_t)x->hidden;
    uint16_t *to = x->results_out;
    const int32_t *rows_of = x->rows_of;
    for (int index = 0; index < x->arrived.total; index++, rows_of += x->top_k) {
        const choice *label = label_at(x, x->labels_in, index);
        terms sum = {0};
        for (int32_t slot = 0; slot < x->top_k; slot++)
            if (label[slot].expert >= 0)
                add_term(&sum, results + (size_t)rows_of[slot] * hidden, label[slot].weight);
        if (x->every_slot) {
            for (int term = 0; term < sum.count; term++, to += hidden)
                memcpy(to, sum.rows[term], hidden * sizeof *to);
        } else {
            write_sum(to, &sum, x->hidden);
            to += hidden;
        }
    }
}

void cli_exchange_combine(cli_exchange *x, const uint16_t *results, uint16_t *sums)
{
    if (x->by_expert)
        pack_results(x, results);
    all_to_all(x->by_expert ? x->results_out : results, &x->returned, x->results_in, &x->came_home,
               x->result_type);

    size_t hidden = (size_t)x->hidden;
    int next[TY_MAX_RANKS];
    memcpy(next, x->came_home.firsts, (size_t)x->ranks * sizeof *next);
    for (int32_t token = 0; token < x->tokens; token++, sums += hidden) {
        const float *weights = x->weights + (size_t)token * (size_t)x->top_k;
        int32_t ranks[TY_MAX_TOP_K];
        uint32_t lasts = find_ranks(x, token, ranks);
        terms sum = {0};
        for (int32_t slot = 0; slot < x->top_k; slot++)
            if (x->every_slot ? ranks[slot] >= 0 : lasts >> slot & 1)
                add_term(&sum, x->results_in + (size_t)next[ranks[slot]]++ * hidden,
                         x->every_slot ? weights[slot] : 1);
        write_sum(sums, &sum, x->hidden);
    }
}

/* Dispatch and combine as a careful user would write them over MPI_Alltoallv.
 *
 * Buffers are allocated once. A token is cast once and sent once to each of its ranks. Where MPI's
 * order is already the wanted one, rows go straight to or from the caller's arrays. The results are
 * the library's, bit for bit. */
#ifndef TY_CLI_MPI_EXCHANGE_H
#define TY_CLI_MPI_EXCHANGE_H

#include "cli/options.h"

typedef struct cli_exchange cli_exchange;

/* `arrivals` and `rows` are the most tokens that will reach this rank, and the rows they make. */
cli_exchange *cli_exchange_create(const cli_options *options, const int32_t *expert_rank,
                                  const int32_t *expert_local, int64_t arrivals, int64_t rows);
void cli_exchange_destroy(cli_exchange *x);

/* Plans afresh. `ids` and `weights` must outlive the combines that follow. Fills `rows`, `counts`
 * and those of `scales` (column-major), `side` and `ids` that are not NULL. */
void cli_exchange_dispatch(cli_exchange *x, const int32_t *ids, const float *weights,
                           const uint16_t *tokens, const ty_dispatch_output *output);

void cli_exchange_combine(cli_exchange *x, const uint16_t *results, uint16_t *sums);

#endif

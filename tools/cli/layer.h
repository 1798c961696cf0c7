/* `tokenyard bench --layer`: what its files share. */
#ifndef TY_CLI_LAYER_H
#define TY_CLI_LAYER_H

#include "cli/timing.h"
#include "rig/ranks.h"

typedef struct cli_layer_options {
    int32_t ranks, hosts, tokens, max_tokens, hidden, inner, experts, top_k, iterations;
    int32_t format, window_memory; /* TY_WEIGHTS_* and TY_MEMORY_* */
    int32_t devices;               /* that the ranks are spread over */
    uint64_t flush_bytes;
    bool processes, json;
} cli_layer_options;

/* ---- layer_command.c ---- */

bool cli_layer_is_wanted(int argc, char **argv);
int cli_layer(int argc, char **argv);

/* ---- layer_model.c: seeded SwiGLU experts and their tokens, and a reference in float ---- */

/* Random weights, of which each matrix is a different stretch. */
typedef struct cli_layer_model {
    const cli_layer_options *options;
    uint8_t *pool;
    uint64_t pool_bytes;
} cli_layer_model;

enum { CLI_UP, CLI_DOWN, CLI_MATRICES };

cli_layer_model cli_layer_model_create(const cli_layer_options *options);
void cli_layer_model_destroy(const cli_layer_model *model);

uint64_t cli_matrix_elements(const cli_layer_options *options, int32_t matrix);
uint64_t cli_matrix_bytes(const cli_layer_options *options, int32_t matrix);
const uint8_t *cli_matrix(const cli_layer_model *model, int32_t expert, int32_t matrix);
float cli_block_scale(const cli_layer_options *options, int32_t expert, int32_t matrix,
                      uint64_t block);

/* Fills in a rank's token: its row, and top_k different experts with their weights. */
void cli_layer_token(const cli_layer_options *options, int32_t rank, int32_t token, uint16_t *row,
                     int32_t *ids, float *weights); /* `row` may be NULL */

/* The distance of that token's `result` from the reference, over the reference's length. */
double cli_layer_error(const cli_layer_model *model, int32_t rank, int32_t token,
                       const uint16_t *result);

/* ---- layer_measure.c ---- */

enum { CLI_GEMMS_ALONE, CLI_UNFUSED, CLI_FUSED, CLI_LAYER_WAYS };

/* Each is the worst of any rank. */
typedef struct cli_layer_result {
    cli_times times[CLI_LAYER_WAYS]; /* with no runs if it does not apply */
    uint64_t memory_bytes[CLI_LAYER_WAYS];
    double error;
    int64_t unequal_tokens; /* whose bits differ between fused and unfused */
} cli_layer_result;

bool cli_layer_measure(const cli_layer_options *options, cli_layer_result *result,
                       char message[RIG_MESSAGE_BYTES]);

#endif

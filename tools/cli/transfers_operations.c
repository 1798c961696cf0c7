/* Each transfer of the benchmark, and its check. All data are floats that follow from their array,
 * their rank and their index, so a rank can work out what it should have got. */
#include "cli/transfers.h"

#define SPARES 4
#define SCALES 2 /* of an FP8 row */

enum { IN, STORED, STORED_ON_HOST };

static float value_of(int array, int32_t rank, uint64_t index)
{
    uint64_t mixed = (index << 12 | (uint64_t)rank << 2 | (uint64_t)array) * 0x9E3779B97F4A7C15;
    return (float)((mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 >> 44);
}

static uint64_t floats(const cli_transfer_rank *p)
{
    return p->options->bytes / sizeof(float);
}

static void upload(cli_transfer_rank *p, void *to, uint64_t bytes)
{
    p->device->copy(to, p->scratch, bytes, p->stream);
    p->device->synchronize(p->stream);
}

static const float *download(cli_transfer_rank *p, const float *from)
{
    p->device->copy(p->scratch, from, p->options->bytes, p->stream);
    p->device->synchronize(p->stream);
    return p->scratch;
}

void cli_transfer_fill(cli_transfer_rank *p)
{
    float *const arrays[] = {
        [IN] = p->in, [STORED] = p->stored, [STORED_ON_HOST] = p->stored_on_host};
    p->device->fill(p->out, 0xFF, p->options->bytes, p->stream);
    p->device->synchronize(p->stream);
    for (int array = IN; array <= STORED_ON_HOST; array++) {
        for (uint64_t i = 0; arrays[array] && i < floats(p); i++)
            p->scratch[i] = value_of(array, p->self->rank, i);
        if (arrays[array])
            upload(p, arrays[array], p->options->bytes);
    }
}

static int32_t neighbour(const cli_transfer_rank *p, int32_t step)
{
    return (p->self->rank + p->self->ranks + step) % p->self->ranks;
}

static double once(const cli_transfer_options *options)
{
    return (double)options->bytes;
}

/* ---- Messages, round a ring ----------------------------------------------------------------- */

static ty_message message_of(const cli_transfer_rank *p, bool out)
{
    return TY_INIT(ty_message, .partner = neighbour(p, out ? 1 : -1), .data = out ? p->in : p->out,
                   .bytes = p->options->bytes);
}

static void send_message(cli_transfer_rank *p)
{
    ty_message out = message_of(p, true);
    rig_require(ty_send(p->group, &out, p->stream), "send");
}

static void receive_message(cli_transfer_rank *p)
{
    ty_message in = message_of(p, false);
    rig_require(ty_receive(p->group, &in, p->stream), "receive");
}

static void stream_message(cli_transfer_rank *p)
{
    ty_message out = message_of(p, true), in = message_of(p, false);
    rig_require(ty_send_receive(p->narrow, &out, &in, p->stream), "send and receive");
}

/* Into the ring, and out of it. */
static double twice(const cli_transfer_options *options)
{
    return 2 * once(options);
}

static uint64_t check_message(cli_transfer_rank *p)
{
    const float *got = download(p, p->out);
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < floats(p); i++)
        wrong += got[i] != value_of(IN, neighbour(p, -1), i);
    return wrong;
}

/* ---- Collectives, of one bucket ------------------------------------------------------------- */

static uint64_t shard_floats(const cli_transfer_rank *p)
{
    return floats(p) / (uint64_t)p->self->ranks / 32 * 32;
}

static void collect(cli_transfer_rank *p,
                    ty_status (*call)(ty_storage *, const ty_collective *, void *))
{
    ty_bucket bucket = {p->stored, shard_floats(p) * (uint64_t)p->self->ranks * sizeof(float),
                        NULL};
    rig_require(
        call(p->storage,
             &TY_INIT(ty_collective, .dtype = TY_FP32, .num_buckets = 1, .buckets = &bucket),
             p->stream),
        "a collective");
}

static void all_gather(cli_transfer_rank *p)
{
    collect(p, ty_all_gather);
}

static void reduce_scatter(cli_transfer_rank *p)
{
    collect(p, ty_reduce_scatter);
}

static void all_reduce(cli_transfer_rank *p)
{
    collect(p, ty_all_reduce);
}

static double others_shards(const cli_transfer_options *options)
{
    return once(options) - once(options) / options->ranks;
}

/* It reads every rank's copy of one shard, and writes one. */
static double summed_shard(const cli_transfer_options *options)
{
    return (once(options) + once(options) / options->ranks) / 2;
}

static double summed_and_gathered(const cli_transfer_options *options)
{
    return summed_shard(options) + others_shards(options);
}

static uint64_t check_gather(cli_transfer_rank *p)
{
    const float *got = download(p, p->stored);
    uint64_t wrong = 0, i = 0;
    for (int32_t rank = 0; rank < p->self->ranks; rank++)
        for (uint64_t end = i + shard_floats(p); i < end; i++)
            wrong += got[i] != value_of(STORED, rank, i);
    return wrong;
}

static uint64_t check_sums(cli_transfer_rank *p, int32_t first, int32_t end)
{
    const float *got = download(p, p->stored);
    uint64_t wrong = 0, stop = (uint64_t)end * shard_floats(p);
    for (uint64_t i = (uint64_t)first * shard_floats(p); i < stop; i++) {
        float sum = 0;
        for (int32_t rank = 0; rank < p->self->ranks; rank++)
            sum += value_of(STORED, rank, i);
        wrong += got[i] != sum;
    }
    return wrong;
}

static uint64_t check_scatter(cli_transfer_rank *p)
{
    return check_sums(p, p->self->rank, p->self->rank + 1);
}

static uint64_t check_reduce(cli_transfer_rank *p)
{
    return check_sums(p, 0, p->self->ranks);
}

/* ---- Replicas. Spare s holds expert s of the rank s + 1 places on, within the island --------- */

static int32_t island_neighbour(const cli_transfer_rank *p, int32_t rank, int32_t step)
{
    int32_t size = (p->self->ranks + p->options->hosts - 1) / p->options->hosts;
    int32_t first = rank / size * size, count = TY_MIN(size, p->self->ranks - first);
    return first + (rank - first + SPARES * count + step) % count;
}

static void draw_map(cli_transfer_rank *p)
{
    int32_t map[TY_MAX_RANKS * SPARES], count = p->self->ranks * SPARES;
    for (int32_t i = 0; i < count; i++)
        map[i] = island_neighbour(p, i / SPARES, i % SPARES + 1) * SPARES + i % SPARES;
    p->device->copy(p->indices, map, (uint64_t)count * sizeof *map, p->stream);
    p->device->synchronize(p->stream);
}

static void serve(cli_transfer_rank *p,
                  ty_status (*call)(ty_storage *, const ty_replicas *, void *))
{
    ty_expert_tensor tensor = {p->in, p->stored, p->options->bytes / SPARES};
    ty_replicas replicas =
        TY_INIT(ty_replicas, .experts = SPARES, .spares = SPARES, .dtype = TY_FP32,
                .num_tensors = 1, .tensors = &tensor, .map = p->indices);
    rig_require(call(p->storage, &replicas, p->stream), "serving replicas");
}

static void prefetch(cli_transfer_rank *p)
{
    serve(p, ty_prefetch_weights);
}

static void reduce_gradients(cli_transfer_rank *p)
{
    serve(p, ty_reduce_gradients);
}

/* It reads the replica and the original, and writes the original. */
static double added(const cli_transfer_options *options)
{
    return 1.5 * once(options);
}

static uint64_t check_replicas(cli_transfer_rank *p, bool adds)
{
    const float *got = download(p, adds ? p->in : p->stored);
    uint64_t wrong = 0, i = 0;
    int32_t me = p->self->rank;
    for (int32_t spare = 0; spare < SPARES; spare++) {
        int32_t other = island_neighbour(p, me, adds ? -spare - 1 : spare + 1);
        for (uint64_t end = i + floats(p) / SPARES; i < end; i++)
            wrong += got[i] != (adds ? value_of(IN, me, i) + value_of(STORED, other, i)
                                     : value_of(IN, other, i));
    }
    return wrong;
}

static uint64_t check_weights(cli_transfer_rank *p)
{
    return check_replicas(p, false);
}

static uint64_t check_gradients(cli_transfer_rank *p)
{
    return check_replicas(p, true);
}

/* ---- Lookups. All ranks together ask for each row once, in a scattered order ---- */

typedef struct table {
    int array;
    int32_t scales;
} table;

static ty_lookup_input input_of(const cli_transfer_rank *p, table which)
{
    int32_t stride = p->options->row_bytes + (which.scales ? 16 : 0);
    int64_t rows = (int64_t)p->options->bytes / stride;
    return TY_INIT(ty_lookup_input, .row_bytes = p->options->row_bytes, .num_scales = which.scales,
                   .row_stride = stride,
                   .table = which.array == STORED ? p->stored : p->stored_on_host,
                   .table_rows = rows, .num_tokens = rows, .indices = p->indices);
}

static int64_t index_at(const cli_transfer_rank *p, int64_t rows, int64_t position)
{
    const uint64_t prime = 2654435761; /* above any number of rows */
    return (int64_t)((uint64_t)(p->self->rank * rows + position) * prime %
                     (uint64_t)(rows * p->self->ranks));
}

static void draw_indices(cli_transfer_rank *p, table which)
{
    int64_t rows = input_of(p, which).table_rows;
    int32_t *indices = (int32_t *)p->scratch;
    for (int64_t i = 0; i < rows; i++)
        indices[i] = (int32_t)index_at(p, rows, i);
    upload(p, p->indices, (uint64_t)rows * sizeof *indices);
}

static void look_up(cli_transfer_rank *p, table which)
{
    ty_lookup_input input = input_of(p, which);
    rig_require(ty_lookup(which.array == STORED ? p->storage : p->host_storage, &input,
                          &TY_INIT(ty_lookup_output, .rows = p->out, .scales = p->scales),
                          p->stream),
                "lookup");
}

/* Of each row's floats from `first` on. */
static uint64_t check_part(cli_transfer_rank *p, table which, const float *got, int64_t first,
                           int64_t count)
{
    ty_lookup_input input = input_of(p, which);
    uint64_t wrong = 0;
    for (int64_t i = 0; i < input.table_rows; i++) {
        int64_t index = index_at(p, input.table_rows, i);
        int64_t start = index % input.table_rows * (input.row_stride / 4) + first;
        for (int64_t j = 0; j < count; j++)
            wrong += *got++ != value_of(which.array, (int32_t)(index / input.table_rows),
                                        (uint64_t)(start + j));
    }
    return wrong;
}

static uint64_t check_rows(cli_transfer_rank *p, table which)
{
    int64_t words = p->options->row_bytes / 4;
    uint64_t wrong = check_part(p, which, download(p, p->out), 0, words);
    return wrong +
           (which.scales ? check_part(p, which, download(p, p->scales), words, which.scales) : 0);
}

static double rows_and_scales(const cli_transfer_options *options)
{
    return once(options) / (options->row_bytes + 16) * (options->row_bytes + SCALES * 4);
}

#define LOOKUP(name, array, scales)                                                                \
    static void draw_##name(cli_transfer_rank *p)                                                  \
    {                                                                                              \
        draw_indices(p, (table){array, scales});                                                   \
    }                                                                                              \
    static void look_up_##name(cli_transfer_rank *p)                                               \
    {                                                                                              \
        look_up(p, (table){array, scales});                                                        \
    }                                                                                              \
    static uint64_t check_##name(cli_transfer_rank *p)                                             \
    {                                                                                              \
        return check_rows(p, (table){array, scales});                                              \
    }

LOOKUP(plain, STORED, 0)
LOOKUP(scaled, STORED, SCALES)
LOOKUP(hosted, STORED_ON_HOST, 0)

const cli_transfer cli_transfer_list[CLI_TRANSFERS] = {
    {"send", NULL, NULL, receive_message, send_message, check_message, once, false},
    {"receive", NULL, send_message, NULL, receive_message, check_message, once, false},
    {"stream", NULL, NULL, NULL, stream_message, check_message, twice, false},
    {"all_gather", NULL, NULL, NULL, all_gather, check_gather, others_shards, false},
    {"reduce_scatter", NULL, NULL, NULL, reduce_scatter, check_scatter, summed_shard, false},
    {"all_reduce", NULL, NULL, NULL, all_reduce, check_reduce, summed_and_gathered, false},
    {"weights", draw_map, NULL, NULL, prefetch, check_weights, once, false},
    {"gradients", draw_map, NULL, NULL, reduce_gradients, check_gradients, added, false},
    {"lookup", draw_plain, NULL, NULL, look_up_plain, check_plain, once, false},
    {"lookup_scaled", draw_scaled, NULL, NULL, look_up_scaled, check_scaled, rows_and_scales,
     false},
    {"lookup_host", draw_hosted, NULL, NULL, look_up_hosted, check_hosted, once, true},
};

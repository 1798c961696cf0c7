#include "harness/transfers.h"

#include <stdlib.h>
#include <string.h>

#include "rig/numbers.h"

#define POISON 0xA5

static test_array poisoned(test *t, size_t bytes, size_t skew)
{
    test_array array = test_array_create(t, bytes, skew, POISON, false);
    test_array_poison(&array);
    return array;
}

static void require_array(test *t, const test_array *array, const void *expected, const char *what)
{
    test_array_download(t, array);
    test_require_bytes(array->host, expected, array->bytes, what);
    REQUIRE(test_array_guards_hold(array));
}

/* ---- Messages ------------------------------------------------------------------------------- */

message_case message_case_prepare(test *t, bool sends, int32_t partner, uint64_t name, size_t bytes,
                                  size_t skew)
{
    int32_t from = sends ? t->rank : partner, to = sends ? partner : t->rank;
    message_case p = {t,
                      sends,
                      rig_derive(name, (uint64_t)from << 32 | (uint64_t)to),
                      poisoned(t, bytes, skew),
                      {0}};
    p.message = TY_INIT(ty_message, .partner = partner, .data = p.array.at, .bytes = bytes);
    if (sends)
        test_sequence(p.seed, TY_BYTES, 0, bytes, p.array.host);
    test_array_upload(t, &p.array);
    return p;
}

void message_case_call(const message_case *p, void *stream)
{
    test_note(p->t, (p->sends ? ty_send : ty_receive)(p->t->group, &p->message, stream));
}

void message_case_check(const message_case *p)
{
    uint8_t *expected = rig_calloc(p->array.bytes + 1, 1);
    test_sequence(p->seed, TY_BYTES, 0, p->array.bytes, expected);
    require_array(p->t, &p->array, expected, "a message");
    free(expected);
}

void message_case_check_untouched(const message_case *p)
{
    test_array_download(p->t, &p->array);
    REQUIRE(test_array_differs(&p->array, POISON) < 0 && test_array_guards_hold(&p->array));
}

void message_case_destroy(message_case *p)
{
    test_array_destroy(p->t, &p->array);
}

/* ---- Collectives ---------------------------------------------------------------------------- */

void collective_case_prepare(collective_case *m, store *s, int kind, int32_t buckets, size_t grain)
{
    test *t = s->t;
    size_t step = grain * rig_dtype_bytes(s->dtype), room = s->bytes / (size_t)buckets / step;
    size_t shards = kind == ALL_REDUCE ? 1 : (size_t)t->ranks;
    *m = (collective_case){.store = s, .kind = kind};
    for (int32_t i = 0; i < buckets; i++) {
        size_t gap = (size_t)rig_below(&t->random, 4), most = (room - gap) / shards;
        size_t width = i % 5 == 4 ? 0 : most - (size_t)rig_below(&t->random, (int32_t)most / 2 + 1);
        size_t place = (size_t)(buckets - 1 - i); /* they need not ascend */
        m->buckets[i] =
            (ty_bucket){s->at + (place * room + gap) * step, width * shards * step, NULL};
    }
    m->collective =
        TY_INIT(ty_collective, .dtype = s->dtype, .num_buckets = buckets, .buckets = m->buckets);
}

void collective_case_call(const collective_case *m, void *stream)
{
    static ty_status (*const calls[COLLECTIVES])(ty_storage *, const ty_collective *, void *) = {
        ty_all_gather, ty_reduce_scatter, ty_all_reduce};
    test_note(m->store->t, calls[m->kind](m->store->storage, &m->collective, stream));
}

static void expect_sum(const collective_case *m, size_t offset, size_t bytes)
{
    const store *s = m->store;
    size_t count = bytes / rig_dtype_bytes(s->dtype);
    float *total = rig_calloc(count + 1, sizeof *total);
    uint8_t *term = rig_calloc(bytes + 1, 1);
    for (int32_t rank = 0; rank < s->t->ranks; rank++) {
        if (test_is_gone(s->t, rank))
            continue;
        store_contents(s, rank, offset, bytes, term);
        test_add_term(total, term, s->dtype, count);
    }
    for (size_t i = 0; m->collective.scale != 0 && i < count; i++)
        total[i] *= m->collective.scale;
    rig_narrow(s->expected + offset, s->dtype, total, (int32_t)count);
    free(term);
    free(total);
}

void collective_case_check(const collective_case *m)
{
    static const char *const names[COLLECTIVES] = {"all-gather", "reduce-scatter", "all-reduce"};
    const store *s = m->store;
    const test *t = s->t;
    for (const ty_bucket *b = m->buckets; b < m->buckets + m->collective.num_buckets; b++) {
        size_t offset = (size_t)((uint8_t *)b->data - s->at), width = b->bytes / (size_t)t->ranks;
        if (m->kind == ALL_REDUCE)
            expect_sum(m, offset, b->bytes);
        if (m->kind == REDUCE_SCATTER)
            expect_sum(m, offset + (size_t)t->rank * width, width);
        for (int32_t rank = 0; m->kind == ALL_GATHER && rank < t->ranks; rank++, offset += width)
            if (!test_is_gone(t, rank))
                store_contents(s, rank, offset, width, s->expected + offset);
    }
    store_check(s, names[m->kind]);
}

/* ---- Replicas ------------------------------------------------------------------------------- */

/* Experts are numbered as in the map. */
static void original_contents(const replica_case *c, int32_t tensor, int32_t expert, void *to)
{
    uint64_t seed = rig_derive(~c->store->seed, (uint64_t)expert << 8 | (uint64_t)tensor);
    test_sequence(seed, c->store->dtype, 0, c->tensors[tensor].bytes, to);
}

static void draw_map(replica_case *c)
{
    test *t = c->store->t;
    int32_t *map = c->map.host, experts = c->replicas.experts, spares = c->replicas.spares;
    for (int32_t i = 0; i < t->ranks * spares; i++) {
        int32_t owner = rig_below(&t->random, t->ranks);
        while (t->island_of[owner] != t->island_of[i / spares])
            owner = (owner + 1) % t->ranks;
        map[i] = rig_below(&t->random, 4) ? owner * experts + rig_below(&t->random, experts) : -1;
    }
    test_array_upload(t, &c->map);
}

void replica_case_prepare(replica_case *c, store *s, int32_t experts, int32_t spares,
                          int32_t tensors, size_t grain)
{
    test *t = s->t;
    size_t step = grain * rig_dtype_bytes(s->dtype), room = s->bytes / (size_t)tensors / step;
    *c = (replica_case){.store = s,
                        .map = poisoned(t, (size_t)(t->ranks * spares) * sizeof(int32_t), 0)};
    for (int32_t i = 0; i < tensors; i++) {
        size_t most = (room - 1) / (size_t)spares;
        size_t bytes = (most - (size_t)rig_below(&t->random, (int32_t)most / 2 + 1)) * step;
        c->originals[i] = poisoned(t, bytes * (size_t)experts, step % 256);
        c->tensors[i] =
            (ty_expert_tensor){c->originals[i].at, s->at + ((size_t)i * room + 1) * step, bytes};
        for (int32_t e = 0; e < experts; e++)
            original_contents(c, i, t->rank * experts + e,
                              (uint8_t *)c->originals[i].host + (size_t)e * bytes);
        test_array_upload(t, &c->originals[i]);
    }
    c->replicas = TY_INIT(ty_replicas, .experts = experts, .spares = spares, .dtype = s->dtype,
                          .num_tensors = tensors, .tensors = c->tensors, .map = c->map.at);
    draw_map(c);
}

static size_t replica_offset(const replica_case *c, int32_t tensor, int32_t spare)
{
    const ty_expert_tensor *its = &c->tensors[tensor];
    return (size_t)((uint8_t *)its->replicas - c->store->at) + (size_t)spare * its->bytes;
}

/* An original without replicas keeps its very bits. */
static void expect_original(const replica_case *c, int32_t tensor, int32_t expert, bool adds,
                            uint8_t *to)
{
    const store *s = c->store;
    size_t bytes = c->tensors[tensor].bytes, count = bytes / rig_dtype_bytes(s->dtype);
    float *total = rig_calloc(count + 1, sizeof *total);
    int32_t spares = c->replicas.spares, terms = 0;
    original_contents(c, tensor, expert, to);
    for (int32_t i = 0; adds && i < s->t->ranks * spares; i++) {
        if (((const int32_t *)c->map.host)[i] != expert || test_is_gone(s->t, i / spares))
            continue;
        if (terms++ == 0)
            test_add_term(total, to, s->dtype, count);
        store_contents(s, i / spares, replica_offset(c, tensor, i % spares), bytes, to);
        test_add_term(total, to, s->dtype, count);
    }
    if (terms)
        rig_narrow(to, s->dtype, total, (int32_t)count);
    free(total);
}

static void check_originals(const replica_case *c, bool adds)
{
    test *t = c->store->t;
    for (int32_t i = 0; i < c->replicas.num_tensors; i++) {
        uint8_t *expected = rig_calloc(c->originals[i].bytes + 1, 1);
        for (int32_t e = 0; e < c->replicas.experts; e++)
            expect_original(c, i, t->rank * c->replicas.experts + e, adds,
                            expected + (size_t)e * c->tensors[i].bytes);
        require_array(t, &c->originals[i], expected, "the originals");
        free(expected);
    }
}

void replica_case_check_weights(replica_case *c)
{
    const test *t = c->store->t;
    for (int32_t spare = 0; spare < c->replicas.spares; spare++) {
        int32_t expert = ((const int32_t *)c->map.host)[t->rank * c->replicas.spares + spare];
        if (expert < 0 || test_is_gone(t, expert / c->replicas.experts))
            continue;
        for (int32_t i = 0; i < c->replicas.num_tensors; i++)
            original_contents(c, i, expert, c->store->expected + replica_offset(c, i, spare));
    }
    store_check(c->store, "the replicas' weights");
    check_originals(c, false);
}

void replica_case_check_gradients(replica_case *c)
{
    store_check(c->store, "the replicas' gradients");
    check_originals(c, true);
}

void replica_case_destroy(replica_case *c)
{
    for (int32_t i = 0; i < TY_MAX_TENSORS; i++)
        test_array_destroy(c->store->t, &c->originals[i]);
    test_array_destroy(c->store->t, &c->map);
}

/* ---- Lookups -------------------------------------------------------------------------------- */

static size_t stride_of(const ty_lookup_input *input)
{
    return (size_t)(input->row_stride ? input->row_stride
                                      : input->row_bytes + 4 * input->num_scales);
}

static int64_t per_token(const ty_lookup_input *input)
{
    return input->per_token ? input->per_token : 1;
}

static void write_index(lookup_case *q, int64_t position, int64_t index)
{
    if (q->input.id_type == TY_IDS_INT64)
        ((int64_t *)q->indices.host)[position] = index;
    else
        ((int32_t *)q->indices.host)[position] = (int32_t)index;
}

void lookup_case_set(lookup_case *q, int64_t position, int64_t index)
{
    write_index(q, position, index);
    test_array_upload(q->store->t, &q->indices);
}

void lookup_case_prepare(lookup_case *q, store *s, ty_lookup_input shape, size_t offset,
                         bool column_major)
{
    test *t = s->t;
    size_t count = (size_t)(shape.num_tokens * per_token(&shape));
    *q = (lookup_case){.store = s,
                       .indices = poisoned(t, count * (shape.id_type == TY_IDS_INT64 ? 8 : 4), 0),
                       .rows = poisoned(t, count * (size_t)shape.row_bytes, offset % 16),
                       .scales = poisoned(t, count * (size_t)shape.num_scales * 4, 4),
                       .input = shape};
    q->input.size = sizeof q->input;
    q->input.table = s->at + offset;
    q->input.table_rows = (int64_t)((s->bytes - offset) / stride_of(&shape));
    q->input.indices = q->indices.at;
    q->output = TY_INIT(ty_lookup_output, .rows = q->rows.at, .scales = q->scales.at,
                        .scale_row_stride = column_major,
                        .scale_column_stride = column_major ? shape.num_tokens : 0);
    int32_t rows = (int32_t)q->input.table_rows * t->ranks;
    for (size_t i = 0; i < count; i++) /* with both ends */
        write_index(q, (int64_t)i,
                    i < 2 ? (int64_t)i * (rows - 1) : rig_below(&t->own_random, rows));
    test_array_upload(t, &q->indices);
    test_array_upload(t, &q->rows);
    test_array_upload(t, &q->scales);
}

void lookup_case_call(const lookup_case *q, void *stream)
{
    test_note(q->store->t, ty_lookup(q->store->storage, &q->input, &q->output, stream));
}

void lookup_case_check(const lookup_case *q, uint64_t absent)
{
    const ty_lookup_input *in = &q->input;
    const store *s = q->store;
    uint8_t *rows = rig_calloc(q->rows.bytes + 1, 1);
    uint32_t *scales = rig_calloc(q->scales.bytes + 1, 1);
    int64_t columns = per_token(in) * in->num_scales;
    for (int64_t i = 0; i < in->num_tokens * per_token(in); i++) {
        int64_t index = in->id_type == TY_IDS_INT64 ? ((const int64_t *)q->indices.host)[i]
                                                    : ((const int32_t *)q->indices.host)[i];
        int64_t owner = index / in->table_rows, token = i / per_token(in);
        if (index < 0 || owner >= s->t->ranks || (owner < 64 && absent >> owner & 1))
            continue;
        size_t at = (size_t)((const uint8_t *)in->table - s->at) +
                    (size_t)(index % in->table_rows) * stride_of(in);
        store_contents(s, (int32_t)owner, at, (size_t)in->row_bytes, rows + i * in->row_bytes);
        for (int64_t j = 0; j < in->num_scales; j++) {
            int64_t column = i % per_token(in) * in->num_scales + j;
            store_contents(s, (int32_t)owner, at + (size_t)(in->row_bytes + 4 * j), 4,
                           &scales[q->output.scale_row_stride ? column * in->num_tokens + token
                                                              : token * columns + column]);
        }
    }
    require_array(s->t, &q->rows, rows, "the rows looked up");
    require_array(s->t, &q->scales, scales, "their scales");
    free(scales);
    free(rows);
}

void lookup_case_destroy(lookup_case *q)
{
    test_array_destroy(q->store->t, &q->scales);
    test_array_destroy(q->store->t, &q->rows);
    test_array_destroy(q->store->t, &q->indices);
}

/* One transfer of each kind: its arrays, its call, and its check against a plain reference. None of
 * these functions is collective but the calls, and all ranks draw alike from t->random. */
#ifndef TEST_TRANSFERS_H
#define TEST_TRANSFERS_H

#include "harness/store.h"

/* ---- Messages ---- */

/* The sender's array, or the receiver's. Both work its contents out from `name` and their ranks. */
typedef struct post {
    test *t;
    bool sends;
    uint64_t seed;
    test_array array;
    ty_message message;
} post;

post post_prepare(test *t, bool sends, int32_t partner, uint64_t name, size_t bytes, size_t skew);
void post_call(const post *p, void *stream);
/* The first requires the message, and the second that nothing was written. */
void post_check(const post *p);
void post_check_untouched(const post *p);
void post_destroy(post *p);

/* ---- Collectives ---- */

enum { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, COLLECTIVES };

typedef struct muster {
    store *store;
    int kind;
    ty_bucket buckets[TY_MAX_BUCKETS];
    ty_collective collective;
} muster;

/* Cuts a freshly filled store into random buckets, which start and end on multiples of `grain`
 * elements. */
void muster_prepare(muster *m, store *s, int kind, int32_t buckets, size_t grain);
void muster_call(const muster *m, void *stream);
/* Works the result out from the store's last fill. */
void muster_check(const muster *m);

/* ---- Replicas ---- */

typedef struct copies {
    store *store;
    ty_expert_tensor tensors[TY_MAX_TENSORS];
    test_array originals[TY_MAX_TENSORS], map;
    ty_replicas replicas;
} copies;

/* Random tensors that fill a freshly filled store, and a random map within the islands. */
void copies_prepare(copies *c, store *s, int32_t experts, int32_t spares, int32_t tensors,
                    size_t grain);
void copies_check_weights(copies *c);
void copies_check_gradients(copies *c);
void copies_destroy(copies *c);

/* ---- Lookups ---- */

typedef struct query {
    store *store;
    test_array indices, rows, scales;
    ty_lookup_input input;
    ty_lookup_output output;
} query;

/* `shape` has all but the arrays and `table_rows`. The table fills the store from `offset` on. */
void query_prepare(query *q, store *s, ty_lookup_input shape, size_t offset, bool column_major);
void query_set(query *q, int64_t position, int64_t index);
void query_call(const query *q, void *stream);
/* Rows that no rank has, or that lie on one of the `absent` ranks, must be zeros. */
void query_check(const query *q, uint64_t absent);
void query_destroy(query *q);

#endif

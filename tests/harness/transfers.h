/* One transfer of each kind: its arrays, its call, and its check against a plain reference. None of
 * these functions is collective but the calls, and all ranks draw alike from t->random. */
#ifndef TEST_TRANSFERS_H
#define TEST_TRANSFERS_H

#include "harness/store.h"

/* ---- Messages ---- */

/* The sender's array, or the receiver's. Both work its contents out from `name` and their ranks. */
typedef struct message_case {
    test *t;
    bool sends;
    uint64_t seed;
    test_array array;
    ty_message message;
} message_case;

message_case message_case_prepare(test *t, bool sends, int32_t partner, uint64_t name, size_t bytes,
                                  size_t skew);
void message_case_call(const message_case *p, void *stream);
/* The first requires the message, and the second that nothing was written. */
void message_case_check(const message_case *p);
void message_case_check_untouched(const message_case *p);
void message_case_destroy(message_case *p);

/* ---- Collectives ---- */

enum { ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, COLLECTIVES };

typedef struct collective_case {
    store *store;
    int kind;
    ty_bucket buckets[TY_MAX_BUCKETS];
    ty_collective collective;
} collective_case;

/* Cuts a freshly filled store into random buckets, which start and end on multiples of `grain`
 * elements. */
void collective_case_prepare(collective_case *m, store *s, int kind, int32_t buckets, size_t grain);
void collective_case_call(const collective_case *m, void *stream);
/* Works the result out from the store's last fill. */
void collective_case_check(const collective_case *m);

/* ---- Replicas ---- */

typedef struct replica_case {
    store *store;
    ty_expert_tensor tensors[TY_MAX_TENSORS];
    test_array originals[TY_MAX_TENSORS], map;
    ty_replicas replicas;
} replica_case;

/* Random tensors that fill a freshly filled store, and a random map within the islands. */
void replica_case_prepare(replica_case *c, store *s, int32_t experts, int32_t spares,
                          int32_t tensors, size_t grain);
void replica_case_check_weights(replica_case *c);
void replica_case_check_gradients(replica_case *c);
void replica_case_destroy(replica_case *c);

/* ---- Lookups ---- */

typedef struct lookup_case {
    store *store;
    test_array indices, rows, scales;
    ty_lookup_input input;
    ty_lookup_output output;
} lookup_case;

/* `shape` has all but the arrays and `table_rows`. The table fills the store from `offset` on. */
void lookup_case_prepare(lookup_case *q, store *s, ty_lookup_input shape, size_t offset,
                         bool column_major);
void lookup_case_set(lookup_case *q, int64_t position, int64_t index);
void lookup_case_call(const lookup_case *q, void *stream);
/* Rows that no rank has, or that lie on one of the `absent` ranks, must be zeros. */
void lookup_case_check(const lookup_case *q, uint64_t absent);
void lookup_case_destroy(lookup_case *q);

#endif

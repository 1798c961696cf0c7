/* A transport for tests. It opens libfabric, delays and shuffles the writes and the events, and
 * enforces the rules of the strictest hardware: a write that breaks one fails. Either function can
 * be a ty_hooks.open_transport. */
#ifndef RIG_SHUFFLE_H
#define RIG_SHUFFLE_H

#include "net/transport/transport.h"

ty_status rig_open_shuffled(const ty_transport_request *request, uint64_t seed,
                            ty_transport **transport);

/* Also takes regions on an emulated GPU, where incoming writes show only after a flush. */
ty_status rig_open_shuffled_gpu(const ty_transport_request *request, uint64_t seed,
                                ty_transport **transport);

#endif

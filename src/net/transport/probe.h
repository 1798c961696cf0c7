/* What `ty_fabric_open` would choose, found without opening a NIC or listening on anything. */
#ifndef TY_NET_TRANSPORT_PROBE_H
#define TY_NET_TRANSPORT_PROBE_H

#include "net/transport/transport.h"

typedef struct ty_fabric_survey {
    int32_t major, minor; /* libfabric's version: set even on failure, and 0 without the library */
    char provider[32], nic[48];
    int32_t nics; /* that the provider offers */
    bool tcp, reaches_gpu;
} ty_fabric_survey;

ty_status ty_fabric_look(const ty_transport_request *request, ty_fabric_survey *survey);

#endif

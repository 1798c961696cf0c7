/* Stands in for the rest of this folder in a build without libfabric's headers. */
#include "net/transport/transport.h"
#include "os/error.h"

ty_status ty_fabric_probe(const ty_transport_request *request, ty_fabric_choice *choice)
{
    (void)request;
    *choice = (ty_fabric_choice){0};
    return ty_fail(TY_UNAVAILABLE, -1,
                   "this build cannot use a network: install the headers of libfabric 1.17 or "
                   "later (Debian's libfabric-dev) and build again");
}

ty_status ty_fabric_open(const ty_transport_request *request, ty_transport **transport)
{
    (void)transport;
    return ty_fabric_probe(request, &(ty_fabric_choice){0});
}

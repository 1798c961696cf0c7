/* Picks a provider, and one of its NICs. */
#ifndef TY_NET_TRANSPORT_OFI_PROVIDER_H
#define TY_NET_TRANSPORT_OFI_PROVIDER_H

#include "net/transport/ofi/library.h"
#include "net/transport/transport.h"

/* Opens the library first. The caller frees `*info`. */
ty_status ty_ofi_choose(const ty_transport_request *request, ty_fabric_choice *choice,
                        struct fi_info **info);

#endif

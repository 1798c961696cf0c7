/* libfabric, opened at run time. All but these few of its functions are inline in its headers. */
#ifndef TY_NET_TRANSPORT_OFI_LIBRARY_H
#define TY_NET_TRANSPORT_OFI_LIBRARY_H

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include "tokenyard.h"

#define TY_OFI_FUNCTIONS(X) X(version) X(getinfo) X(dupinfo) X(freeinfo) X(fabric) X(strerror)

typedef struct ty_ofi_functions {
#define DECLARE(name) __typeof__(fi_##name) *(name);
    TY_OFI_FUNCTIONS(DECLARE)
#undef DECLARE
} ty_ofi_functions;

extern ty_ofi_functions ty_ofi; /* usable once ty_ofi_open has succeeded */
ty_status ty_ofi_open(void);

#endif

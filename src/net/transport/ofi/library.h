/* libfabric, opened at run time. All but these few of its functions are methods of its objects. */
#ifndef TY_NET_TRANSPORT_OFI_LIBRARY_H
#define TY_NET_TRANSPORT_OFI_LIBRARY_H

#include "net/transport/ofi/abi.h"
#include "tokenyard.h"

#define TY_OFI_FUNCTIONS(X) X(version) X(getinfo) X(dupinfo) X(freeinfo) X(fabric) X(strerror)

typedef struct ty_ofi_functions {
    uint32_t (*version)(void);
    int (*getinfo)(uint32_t version, const char *node, const char *service, uint64_t flags,
                   const struct fi_info *hints, struct fi_info **list);
    struct fi_info *(*dupinfo)(const struct fi_info *info);
    void (*freeinfo)(struct fi_info *list);
    int (*fabric)(struct fi_fabric_attr *which, struct fid_fabric **fabric, void *context);
    const char *(*strerror)(int error);
} ty_ofi_functions;

extern ty_ofi_functions ty_ofi; /* usable once ty_ofi_open has succeeded */
ty_status ty_ofi_open(void);

#endif

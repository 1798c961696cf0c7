/* Ranks on one host pass each other a file descriptor, over Unix sockets in the abstract namespace,
 * which leave no file behind. Anybody can connect to such a socket, so a descriptor goes only to a
 * process of the same user that also knows a secret. */
#ifndef TY_OS_DESCRIPTORS_H
#define TY_OS_DESCRIPTORS_H

#include "tokenyard.h"

/* How to reach a rank. It holds the secret, so only the group may see it. */
typedef struct ty_contact {
    uint64_t name[2];
    uint64_t secret[2];
} ty_contact;

typedef struct ty_exchange {
    int32_t rank, ranks;
    const int32_t *names;       /* [ranks]: what messages call them */
    const ty_contact *contacts; /* [ranks] */
    int listener;               /* from ty_descriptors_listen */
    int offer;                  /* what every peer gets */
    uint64_t timeout_ns;        /* the longest time without progress */
    /* Gets each peer's descriptor, which is closed when it returns. */
    ty_status (*take)(void *context, int32_t peer, int fd);
    ty_interrupted_fn interrupted;
    void *context;
} ty_exchange;

/* A hash that tells hosts, and network namespaces on one host, apart. 0 if /proc does not say. */
uint64_t ty_host_hash(void);

/* Opens a socket with a fresh name and secret. One that it leaves after a failure is to be closed.
 */
ty_status ty_descriptors_listen(ty_contact *contact, int *listener);

/* Every rank calls this, and closes its listener straight afterwards: that is how the others learn
 * that it has failed, upon which they return TY_PEER. Few descriptors are ever open at once. */
ty_status ty_descriptors_exchange(const ty_exchange *exchange);

#endif

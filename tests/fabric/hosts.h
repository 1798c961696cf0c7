/* Transports on loopback, which one thread drives in turn. */
#ifndef TY_TESTS_FABRIC_HOSTS_H
#define TY_TESTS_FABRIC_HOSTS_H

#include "../expect.h"
#include "net/transport/transport.h"
#include "os/clock.h"

#define REGION_BYTES (8 << 20)
#define MAX_INCOMING 4096
#define PATIENCE (60 * TY_SECOND)

typedef struct setup {
    const char *provider;
    uint64_t seed; /* of the shuffler, or 0 for none */
    bool as_gpu;
    int32_t max_incoming; /* or 0 for MAX_INCOMING */
} setup;

typedef struct host {
    ty_transport *net; /* NULL once closed */
    ty_region source;  /* holds no zero */
    ty_region target;  /* starts as zeros, and is the probe too */
    int32_t sent, failed, landed;
    uint64_t imms[MAX_INCOMING]; /* in the order of their events */
} host;

void open_host(host *self, int32_t rank, setup how);
void open_hosts(host *hosts, int32_t count, setup how); /* and connects them */
void close_hosts(host *hosts, int32_t count);

/* Polls each host that is open once, and returns the number of events. */
int32_t poll_all(host *hosts, int32_t count);

/* A write from `offset` of the source to the same offset of the target. */
ty_write write_of(const host *from, int32_t peer, const ty_key *to, uint64_t offset,
                  uint64_t bytes);

/* Posts from the first host, polling all for as long as the answer is TY_POST_AGAIN. With no
 * pieces, it is a flush. */
ty_posting post_until_accepted(host *hosts, int32_t count, ty_write *write);

bool is_zero(const uint8_t *at, uint64_t bytes);

#define POLL_UNTIL(hosts, count, condition)                                                        \
    for (uint64_t deadline = ty_clock_now() + PATIENCE; !(condition); poll_all(hosts, count))      \
    EXPECT((condition) || ty_clock_now() < deadline)

#define POLL_FOR(hosts, count, duration)                                                           \
    for (uint64_t end = ty_clock_now() + (duration); ty_clock_now() < end;)                        \
    poll_all(hosts, count)

#endif

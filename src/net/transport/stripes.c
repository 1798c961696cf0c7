#include "net/transport/stripes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/clock.h"
#include "os/error.h"

#define MAX_POSTED 256
#define NAP_NS (TY_MILLISECOND / 20) /* only one NIC can be waited on */

typedef struct slot {
    ty_write inner; /* first, so that its event leads here */
    ty_write *user;
} slot;

/* The key that peers get for a region is its index among the targets. */
typedef struct stripes {
    ty_transport transport;
    ty_transport *nics[TY_MAX_STRIPES];
    ty_stripe_address own[TY_MAX_STRIPES], *peers[TY_MAX_STRIPES];
    int32_t ranks, registered, targets;
    ty_region regions[TY_MAX_REGIONS][TY_MAX_STRIPES];
    int32_t next_to_post, next_to_poll;
    slot slots[MAX_POSTED], *vacant[MAX_POSTED];
    int32_t num_vacant;

    /* A flush reads through every NIC. Bit n of a mask stands for NIC n. */
    struct {
        ty_write *user; /* or NULL */
        const ty_region *probes;
        ty_write reads[TY_MAX_STRIPES];
        uint32_t unposted, unfinished;
        bool failed;
    } flush;
} stripes;

static ty_status register_region(ty_transport *transport, ty_region *region)
{
    stripes *self = (stripes *)transport;
    bool is_target = region->uses & TY_REGION_TARGET;
    if (self->registered == TY_MAX_REGIONS || (is_target && self->targets == TY_MAX_TARGETS))
        return ty_fail(TY_INVALID, -1, "several NICs take at most %d regions, and %d targets",
                       TY_MAX_REGIONS, TY_MAX_TARGETS);
    ty_region *copies = self->regions[self->registered];
    for (int32_t nic = 0; nic < transport->nics; nic++) {
        copies[nic] = *region;
        TY_TRY(self->nics[nic]->register_region(self->nics[nic], &copies[nic]));
        if (is_target)
            self->own[nic].keys[self->targets] = copies[nic].key;
    }
    region->key = (ty_key){.key = is_target ? (uint64_t)self->targets++ : TY_MAX_TARGETS};
    region->local = copies;
    self->registered++;
    return TY_OK;
}

ty_stripe_address ty_stripe_address_of(const ty_transport *transport, int32_t nic)
{
    return ((const stripes *)transport)->own[nic];
}

ty_status ty_stripe_connect(ty_transport *transport, int32_t nic, const ty_stripe_address *all,
                            int32_t ranks)
{
    stripes *self = (stripes *)transport;
    ty_address addresses[TY_MAX_RANKS];
    self->peers[nic] = calloc((size_t)ranks, sizeof *all);
    if (!self->peers[nic])
        return ty_fail(TY_NO_MEMORY, -1, "no memory for %d network addresses", ranks);
    memcpy(self->peers[nic], all, (size_t)ranks * sizeof *all);
    for (int32_t rank = 0; rank < ranks; rank++)
        addresses[rank] = all[rank].address;
    self->ranks = ranks;
    return self->nics[nic]->add_peers(self->nics[nic], addresses, ranks);
}

static ty_status add_peers(ty_transport *transport, const ty_address *addresses, int32_t ranks)
{
    (void)addresses;
    return ((stripes *)transport)->ranks == ranks
               ? TY_OK
               : ty_fail(TY_INVALID, -1, "several NICs are introduced to their peers one by one");
}

static bool is_valid(const stripes *self, const ty_write *write)
{
    bool valid = self->num_vacant && write->peer >= 0 && write->peer < self->ranks;
    for (int32_t index = 0; index < write->count; index++)
        valid &= write->pieces[index].to->key < TY_MAX_TARGETS;
    return valid;
}

static ty_posting post_on(stripes *self, int32_t nic, ty_write *write)
{
    slot *taken = self->vacant[self->num_vacant - 1];
    *taken = (slot){*write, write};
    for (ty_piece *piece = taken->inner.pieces; piece < taken->inner.pieces + write->count;
         piece++) {
        piece->from = (const ty_region *)piece->from->local + nic;
        piece->to = &self->peers[nic][write->peer].keys[piece->to->key];
    }
    ty_posting posting = self->nics[nic]->post(self->nics[nic], &taken->inner);
    self->num_vacant -= posting == TY_POSTED;
    return posting;
}

/* A NIC that is busy, or still connecting, misses its turn. */
static ty_posting post(ty_transport *transport, ty_write *write)
{
    stripes *self = (stripes *)transport;
    if (!is_valid(self, write)) {
        ty_fail(TY_INVALID, -1, "a write to peer %d has no slot, or no target", write->peer);
        return TY_POST_FAILED;
    }
    ty_posting posting = TY_POST_AGAIN;
    for (int32_t tried = 0; tried < transport->nics && posting == TY_POST_AGAIN; tried++) {
        self->next_to_post = (self->next_to_post + 1) % transport->nics;
        posting = post_on(self, self->next_to_post, write);
    }
    return posting;
}

static void post_flushes(stripes *self)
{
    for (int32_t nic = 0; self->flush.unposted >> nic; nic++) {
        if (!(self->flush.unposted >> nic & 1))
            continue;
        ty_posting posting = self->nics[nic]->flush(self->nics[nic], &self->flush.probes[nic],
                                                    &self->flush.reads[nic]);
        if (posting != TY_POST_AGAIN)
            self->flush.unposted &= ~(1U << nic);
        if (posting == TY_POST_FAILED) {
            self->flush.unfinished &= ~(1U << nic);
            self->flush.failed = true;
        }
    }
}

static ty_posting flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    stripes *self = (stripes *)transport;
    if (self->flush.user)
        return TY_POST_AGAIN;
    self->flush.user = write;
    self->flush.probes = probe->local;
    self->flush.unposted = self->flush.unfinished = (1U << transport->nics) - 1;
    self->flush.failed = false;
    post_flushes(self);
    return TY_POSTED;
}

/* Turns one NIC's event into the user's. False if there is none for it. */
static bool translate(stripes *self, int32_t nic, ty_event *event)
{
    if (event->kind == TY_EVENT_LANDED)
        return true;
    if (event->write == &self->flush.reads[nic]) {
        self->flush.unfinished &= ~(1U << nic);
        self->flush.failed |= event->kind == TY_EVENT_FAILED;
        return false;
    }
    slot *finished = self->vacant[self->num_vacant++] = (slot *)event->write;
    event->write = finished->user;
    return true;
}

static int32_t poll_events(ty_transport *transport, ty_event *events, int32_t most)
{
    stripes *self = (stripes *)transport;
    int32_t count = 0;
    post_flushes(self);
    for (int32_t step = 0; step < transport->nics && count < most; step++) {
        int32_t nic = self->next_to_poll = (self->next_to_poll + 1) % transport->nics;
        ty_event *first = events + count;
        int32_t got = self->nics[nic]->poll(self->nics[nic], first, most - count);
        for (ty_event *event = first; event < first + got; event++)
            if (translate(self, nic, event))
                events[count++] = *event;
    }
    if (self->flush.user && !self->flush.unfinished && count < most) {
        events[count++] = (ty_event){.kind = self->flush.failed ? TY_EVENT_FAILED : TY_EVENT_SENT,
                                     .write = self->flush.user};
        self->flush.user = NULL;
    }
    return count;
}

static void sleep_until_work(ty_transport *transport, int fd, uint64_t max_ns)
{
    ty_transport *first = ((stripes *)transport)->nics[0];
    first->sleep(first, fd, TY_MIN(max_ns, NAP_NS));
}

static void close_from(stripes *self, int32_t first)
{
    for (int32_t nic = first; nic < self->transport.nics; nic++) {
        self->nics[nic]->close(self->nics[nic]);
        free(self->peers[nic]);
    }
    self->transport.nics = first;
}

static void close_stripes(ty_transport *transport)
{
    close_from((stripes *)transport, 0);
    free(transport);
}

static void list_names(stripes *self)
{
    char *names = self->transport.nic;
    *names = '\0';
    for (int32_t nic = 0; nic < self->transport.nics; nic++) {
        size_t used = strlen(names);
        (void)snprintf(names + used, sizeof self->transport.nic - used, nic ? ",%s" : "%s",
                       self->nics[nic]->nic);
    }
}

static void add_nic(stripes *self, ty_transport *nic)
{
    self->own[self->transport.nics].address = nic->address;
    self->nics[self->transport.nics++] = nic;
    self->transport.reaches_gpu &= nic->reaches_gpu;
    list_names(self);
}

/* All writes may go to any one NIC, so the limits are those of one. */
static stripes *wrap(ty_transport *first)
{
    stripes *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    ty_transport *transport = &self->transport;
    *transport = *first;
    transport->nics = 0;
    transport->max_posted = TY_MIN(first->max_posted, MAX_POSTED);
    transport->anywhere = NULL;
    transport->register_region = register_region;
    transport->add_peers = add_peers;
    transport->post = post;
    transport->flush = flush;
    transport->poll = poll_events;
    transport->sleep = sleep_until_work;
    transport->close = close_stripes;
    for (; self->num_vacant < MAX_POSTED; self->num_vacant++)
        self->vacant[self->num_vacant] = &self->slots[self->num_vacant];
    add_nic(self, first);
    return self;
}

ty_status ty_stripes_open(const ty_transport_request *request, ty_open_fn open, uint64_t seed,
                          ty_transport **transport)
{
    ty_transport *first = NULL;
    TY_TRY(open(request, seed, &first));
    if (first->nics <= 1) {
        *transport = first;
        return TY_OK;
    }
    stripes *self = wrap(first);
    if (!self) {
        first->close(first);
        return ty_fail(TY_NO_MEMORY, -1, "no memory for a transport");
    }
    ty_transport_request next = *request;
    next.provider = first->provider;
    for (next.stripe = 1; next.stripe < first->nics; next.stripe++) {
        ty_transport *nic = NULL;
        ty_status status = open(&next, seed + (uint64_t)next.stripe, &nic);
        if (status != TY_OK) {
            close_stripes(&self->transport);
            return status;
        }
        add_nic(self, nic);
    }
    *transport = &self->transport;
    return TY_OK;
}

ty_transport *ty_stripes_keep(ty_transport *transport, int32_t nics)
{
    if (transport->nics <= nics)
        return transport;
    stripes *self = (stripes *)transport;
    close_from(self, nics);
    list_names(self);
    if (nics > 1)
        return transport;
    ty_transport *only = self->nics[0];
    only->nics = 1;
    free(self);
    return only;
}

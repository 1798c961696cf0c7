/* The transport over libfabric: one reliable endpoint, and one queue for all of its events.
 *
 * TCP has run this, and verbs on software RoCE. What serves only EFA, Slingshot or GPU memory
 * follows libfabric's manuals and source. GPU memory is registered by its address; exporting a
 * dmabuf, where a provider needs that, is left to libfabric, and needs the GPU's context. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "net/transport/ofi/provider.h"
#include "net/transport/ofi/settings.h"
#include "os/clock.h"
#include "os/error.h"

#define MAX_POSTED 256
#define GROWING_QUEUE 1024            /* the first size of one that cannot overrun */
#define BATCH 64                      /* events in one read */
#define RETRY_NS TY_MILLISECOND       /* no event says that a connection is ready */
#define NAP_NS (TY_MILLISECOND / 20)  /* for a queue that cannot be waited on, such as EFA's */
#define QUIET_NS (2 * TY_MILLISECOND) /* for rxm's answers to this rank's last writes */
#define QUIET_READS 512 /* each takes some of rxm's own completions, which are not reported */
#define OPT_CUDA_API_PERMITTED 10 /* from libfabric 1.18 */

static_assert(sizeof((ty_write *)0)->context >= sizeof(struct fi_context2), "FI_CONTEXT2");

typedef struct registration {
    struct fid_mr *mr;
    void *descriptor;
    ty_key key;
} registration;

/* The byte that a flush reads has a key of its own, which no peer learns. The read goes to `sink`.
 */
typedef struct region_entry {
    registration whole, probe, sink;
} region_entry;

typedef struct endpoint {
    ty_transport transport;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_wait *wait_set; /* see `open_queue` */
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_ep *ep;
    int wait_fd;  /* or -1 */
    bool refused; /* a post has returned TY_POST_AGAIN since the last sleep */

    int32_t rank, ranks, gpu;
    uint64_t *peers;
    int32_t registered;
    region_entry regions[TY_MAX_REGIONS];
    uint64_t sink; /* where a flush puts its byte */
} endpoint;

static region_entry unregistered;
static const ty_region anywhere = {
    .bytes = UINT64_MAX, .uses = TY_REGION_SOURCE, .local = &unregistered};

static bool uses(const endpoint *self, const char *provider)
{
    return strstr(self->transport.provider, provider) != NULL;
}

static ty_status check(const endpoint *self, long result, const char *doing)
{
    if (result >= 0)
        return TY_OK;
    return ty_fail(result == -ENOMEM ? TY_NO_MEMORY : TY_SYSTEM, -1,
                   "libfabric's '%s' on %s failed while %s: %s%s", self->transport.provider,
                   self->transport.nic, doing, ty_ofi.strerror((int)-result),
                   result == -EMFILE ? " (TCP takes a descriptor a peer: raise ulimit -n)" : "");
}

#define CLOSE(object) ((object) ? (void)(object)->fid.ops->close(&(object)->fid) : (void)0)

static void release(region_entry *entry)
{
    CLOSE(entry->whole.mr);
    CLOSE(entry->probe.mr);
    CLOSE(entry->sink.mr);
    *entry = (region_entry){0};
}

/* If the provider lets us choose the key, it is random, so that outsiders cannot guess it. */
static ty_status register_memory(endpoint *self, struct iovec span, uint64_t access, bool on_gpu,
                                 registration *memory)
{
    const struct fi_domain_attr *rules = self->info->domain_attr;
    uint64_t key = 0;
    if (getrandom(&key, TY_MIN(rules->mr_key_size, sizeof key), 0) < 0)
        return ty_fail(TY_SYSTEM, -1, "cannot draw a random key: %s", strerror(errno));

    struct fi_mr_attr attributes = {
        .mr_iov = &span, .iov_count = 1, .access = access, .requested_key = key};
    if (on_gpu) {
        attributes.iface = FI_HMEM_CUDA;
        attributes.device.cuda = self->gpu;
    }
    struct fid_mr *mr = NULL;
    int result = TY_OFI_CALL_FID(self->domain, mr, regattr, &attributes, 0, &mr);
    if (result == 0 && rules->mr_mode & FI_MR_ENDPOINT) {
        result = TY_OFI_CALL(&mr->fid, ops, bind, &self->ep->fid, 0);
        if (result == 0)
            result = TY_OFI_CALL(&mr->fid, ops, control, FI_ENABLE, NULL);
        if (result != 0)
            CLOSE(mr);
    }
    if (result != 0)
        return ty_fail(result == -ENOMEM ? TY_NO_MEMORY : TY_SYSTEM, -1,
                       "libfabric's '%s' on %s cannot register %zu bytes of %s memory: %s (see %s)",
                       self->transport.provider, self->transport.nic, span.iov_len,
                       on_gpu ? "GPU" : "host", ty_ofi.strerror(-result),
                       on_gpu ? "whether nvidia-peermem is loaded" : "ulimit -l");
    uint64_t base = rules->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)span.iov_base : 0;
    *memory = (registration){mr, mr->mem_desc, {mr->key, base}};
    return TY_OK;
}

static ty_status register_region(ty_transport *transport, ty_region *region)
{
    endpoint *self = (endpoint *)transport;
    bool on_gpu = region->uses & TY_REGION_ON_GPU;
    if (self->registered == TY_MAX_REGIONS)
        return ty_fail(TY_INVALID, -1, "a transport takes at most %d regions", TY_MAX_REGIONS);
    if (on_gpu && !transport->reaches_gpu)
        return ty_fail(TY_UNAVAILABLE, -1, "libfabric's '%s' on %s cannot reach GPU memory",
                       transport->provider, transport->nic);

    region_entry *entry = &self->regions[self->registered];
    uint64_t access = (region->uses & TY_REGION_SOURCE ? FI_WRITE : 0) |
                      (region->uses & TY_REGION_TARGET ? FI_REMOTE_WRITE : 0);
    ty_status status = TY_OK;
    if (access)
        status = register_memory(self, (struct iovec){region->at, region->bytes}, access, on_gpu,
                                 &entry->whole);
    if (status == TY_OK && region->uses & TY_REGION_PROBE)
        status = register_memory(self, (struct iovec){region->at, 1}, FI_REMOTE_READ, on_gpu,
                                 &entry->probe);
    if (status == TY_OK && region->uses & TY_REGION_PROBE)
        status = register_memory(self, (struct iovec){&self->sink, sizeof self->sink}, FI_READ,
                                 false, &entry->sink);
    if (status != TY_OK) {
        release(entry);
        return status;
    }
    region->key = entry->whole.key;
    region->local = entry;
    self->registered++;
    return TY_OK;
}

/* Nothing is sent: a provider that needs a connection makes it at the first write. */
static ty_status add_peers(ty_transport *transport, const ty_address *addresses, int32_t ranks)
{
    endpoint *self = (endpoint *)transport;
    self->peers = calloc((size_t)ranks, sizeof *self->peers);
    if (!self->peers)
        return ty_fail(TY_NO_MEMORY, -1, "no memory for %d network addresses", ranks);
    for (int32_t peer = 0; peer < ranks; peer++) {
        alignas(8) ty_address address = addresses[peer];
        if (TY_OFI_CALL(self->av, ops, insert, &address, 1, &self->peers[peer], 0, NULL) != 1)
            return ty_fail(TY_MISMATCH, peer,
                           "libfabric's '%s' on %s cannot use the address of rank %d: all ranks "
                           "need the same provider and the same kind of address",
                           transport->provider, transport->nic, peer);
    }
    self->ranks = ranks;
    return TY_OK;
}

static ty_posting outcome(endpoint *self, ssize_t result, const char *doing)
{
    if (result == -EAGAIN) {
        self->refused = true;
        return TY_POST_AGAIN;
    }
    return check(self, result, doing) == TY_OK ? TY_POSTED : TY_POST_FAILED;
}

static ty_posting post(ty_transport *transport, ty_write *write)
{
    endpoint *self = (endpoint *)transport;
    if (write->peer < 0 || write->peer >= self->ranks || write->count < 1 ||
        write->count > transport->max_pieces)
        return outcome(self, -EINVAL, "checking a write");

    struct iovec from[TY_MAX_PIECES];
    struct fi_rma_iov to[TY_MAX_PIECES];
    void *descriptors[TY_MAX_PIECES];
    for (int32_t index = 0; index < write->count; index++) {
        const ty_piece *piece = &write->pieces[index];
        from[index] =
            (struct iovec){(void *)((uintptr_t)piece->from->at + piece->from_offset), piece->bytes};
        to[index] =
            (struct fi_rma_iov){piece->to->base + piece->to_offset, piece->bytes, piece->to->key};
        descriptors[index] = ((const region_entry *)piece->from->local)->whole.descriptor;
    }
    uint64_t peer = self->peers[write->peer];
    uint64_t imm = write->imm & UINT64_MAX >> (64 - transport->imm_bits);
    if (transport->max_pieces == 1) /* Slingshot takes immediate data in no other call */
        return outcome(self,
                       TY_OFI_CALL(self->ep, rma, writedata, from->iov_base, from->iov_len,
                                   *descriptors, imm, peer, to->addr, to->key, write),
                       "posting a write");
    struct fi_msg_rma message = {
        .msg_iov = from,
        .desc = descriptors,
        .iov_count = (size_t)write->count,
        .addr = peer,
        .rma_iov = to,
        .rma_iov_count = (size_t)write->count,
        .context = write,
        .data = imm,
    };
    /* The weakest completion, because any other costs TCP an acknowledgement. */
    uint64_t flags = FI_REMOTE_CQ_DATA | FI_COMPLETION | FI_INJECT_COMPLETE;
    return outcome(self, TY_OFI_CALL(self->ep, rma, writemsg, &message, flags), "posting a write");
}

static ty_posting flush(ty_transport *transport, const ty_region *probe, ty_write *write)
{
    endpoint *self = (endpoint *)transport;
    const region_entry *entry = probe->local;
    if (!entry->probe.mr || self->rank >= self->ranks)
        return outcome(self, -EINVAL, "checking a flush");
    ssize_t result =
        TY_OFI_CALL(self->ep, rma, read, &self->sink, 1, entry->sink.descriptor,
                    self->peers[self->rank], entry->probe.key.base, entry->probe.key.key, write);
    return outcome(self, result, "posting a flush");
}

/* Other failed completions come from outside the group, or from a peer that died in mid-write. */
static bool is_own(const void *context, uint64_t flags)
{
    return context && !(flags & (FI_RECV | FI_REMOTE_WRITE | FI_REMOTE_READ));
}

/* Zeroed if there is none. */
static struct fi_cq_err_entry read_failure(endpoint *self)
{
    struct fi_cq_err_entry failure = {0};
    (void)TY_OFI_CALL(self->cq, ops, readerr, &failure, 0);
    return failure;
}

static int32_t take_failure(endpoint *self, ty_event *event)
{
    struct fi_cq_err_entry failure = read_failure(self);
    if (!is_own(failure.op_context, failure.flags))
        return 0;
    (void)check(self, -labs(failure.err), "writing");
    *event = (ty_event){.kind = TY_EVENT_FAILED, .write = failure.op_context};
    return 1;
}

static int32_t poll_events(ty_transport *transport, ty_event *events, int32_t most)
{
    endpoint *self = (endpoint *)transport;
    struct fi_cq_data_entry entries[BATCH];
    ssize_t got = TY_OFI_CALL(self->cq, ops, read, entries, (size_t)TY_MIN(most, BATCH));
    if (got == -FI_EAVAIL && most > 0)
        return take_failure(self, events);
    int32_t count = 0;
    for (const struct fi_cq_data_entry *entry = entries; entry - entries < got; entry++) {
        if (is_own(entry->op_context, entry->flags))
            events[count++] = (ty_event){.kind = TY_EVENT_SENT, .write = entry->op_context};
        else if (entry->flags & FI_REMOTE_CQ_DATA)
            events[count++] = (ty_event){.kind = TY_EVENT_LANDED, .imm = entry->data};
    }
    return count;
}

/* Clears the descriptor's readiness, and says whether the queue is empty. */
static bool may_block(endpoint *self)
{
    if (self->wait_set)
        return TY_OFI_CALL(self->wait_set, ops, wait, 0) == -ETIMEDOUT;
    struct fid *queue = &self->cq->fid;
    return TY_OFI_CALL(self->fabric, ops, trywait, &queue, 1) == 0;
}

static void sleep_until_work(ty_transport *transport, int fd, uint64_t max_ns)
{
    endpoint *self = (endpoint *)transport;
    if (self->wait_fd < 0)
        max_ns = TY_MIN(max_ns, NAP_NS);
    else if (!may_block(self))
        return;
    if (self->refused)
        max_ns = TY_MIN(max_ns, RETRY_NS);
    self->refused = false;
    struct pollfd fds[] = {{.fd = self->wait_fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    struct timespec time = {(time_t)(max_ns / TY_SECOND), (long)(max_ns % TY_SECOND)};
    ppoll(fds, 2, &time, NULL);
}

static void release_regions(endpoint *self)
{
    while (self->registered)
        release(&self->regions[--self->registered]);
}

/* If verbs has an unread completion when rxm closes its connection, rxm posts that receive buffer
 * again, to the connection that it has just freed. So stop writes from landing, and read all. */
static void quiesce(endpoint *self)
{
    release_regions(self);
    uint64_t start = ty_clock_now(), last = start;
    for (int32_t empty = 0; empty < QUIET_READS || ty_clock_now() - last < QUIET_NS; empty++) {
        struct fi_cq_data_entry entries[BATCH];
        ssize_t got = TY_OFI_CALL(self->cq, ops, read, entries, BATCH);
        if (got == -FI_EAVAIL)
            (void)read_failure(self);
        if (got != -EAGAIN) {
            empty = 0;
            last = ty_clock_now();
        }
        if (last - start > TY_SECOND)
            return;
    }
}

/* Regions outlive the endpoint, whose unfinished writes use them, unless they are bound to it. */
static void close_endpoint(ty_transport *transport)
{
    endpoint *self = (endpoint *)transport;
    if (uses(self, "verbs") && self->peers)
        quiesce(self);
    if (self->info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        release_regions(self);
    CLOSE(self->ep);
    release_regions(self);
    CLOSE(self->av);
    CLOSE(self->cq);
    CLOSE(self->wait_set);
    CLOSE(self->domain);
    CLOSE(self->fabric);
    ty_ofi.freeinfo(self->info);
    free(self->peers);
    free(self);
}

/* The queues of TCP and rxm grow when they must, and beneath rxm a sender waits for a receive
 * buffer. Any other queue overruns. */
static int32_t size_queue(endpoint *self, const ty_fabric_choice *choice, int32_t max_incoming)
{
    ty_transport *transport = &self->transport;
    if (choice->tcp || uses(self, "ofi_rxm"))
        return GROWING_QUEUE;
    int32_t longest = uses(self, "cxi") ? ty_ofi_cxi_queue() : TY_OFI_LONGEST_QUEUE;
    transport->max_posted = TY_MIN(transport->max_posted, TY_MAX(longest / 4, 2));
    if (max_incoming <= longest - transport->max_posted)
        return transport->max_posted + max_incoming;
    transport->max_incoming = TY_MAX(longest - transport->max_posted, 1);
    return longest;
}

/* In the first releases of libfabric's own TCP, fi_trywait does nothing, and the descriptor stays
 * readable for ever after the first event. A wait set does clear it, but later ones drop those. */
static ty_status open_queue(endpoint *self, const ty_fabric_choice *choice, int32_t max_incoming)
{
    int32_t room = size_queue(self, choice, max_incoming);
    struct fi_cq_attr attributes = {
        .size = (size_t)room, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
    if (choice->tcp && !strchr(choice->provider, ';') && ty_ofi.version() < FI_VERSION(1, 20)) {
        struct fi_wait_attr set = {.wait_obj = FI_WAIT_FD};
        TY_TRY(check(self, TY_OFI_CALL(self->fabric, ops, wait_open, &set, &self->wait_set),
                     "opening a wait set"));
        attributes.wait_obj = FI_WAIT_SET;
        attributes.wait_set = self->wait_set;
    }
    if (TY_OFI_CALL(self->domain, ops, cq_open, &attributes, &self->cq, NULL) == 0) {
        if (TY_OFI_CALL(&self->cq->fid, ops, control, FI_GETWAIT, &self->wait_fd) != 0)
            self->wait_fd = -1;
        return TY_OK;
    }
    attributes.wait_obj = FI_WAIT_NONE;
    attributes.wait_set = NULL;
    return check(self, TY_OFI_CALL(self->domain, ops, cq_open, &attributes, &self->cq, NULL),
                 "opening a completion queue");
}

/* A CUDA call on the network's thread could wait for the very kernel that waits for the network.
 * A provider that knows the option and refuses it would make such calls. */
static bool forbid_cuda_calls(endpoint *self)
{
    bool permitted = false;
    int result = TY_OFI_CALL_FID(self->ep, ops, setopt, FI_OPT_ENDPOINT, OPT_CUDA_API_PERMITTED,
                                 &permitted, sizeof permitted);
    return result == 0 || result == -ENOPROTOOPT;
}

/* Nothing else tells whether Slingshot has the call. If it has, it refuses this length. */
static ty_status require_writedata(endpoint *self)
{
    if (TY_OFI_CALL(self->ep, rma, writedata, NULL, SIZE_MAX, NULL, 0, FI_ADDR_NOTAVAIL, 0, 0,
                    NULL) != -ENOSYS)
        return TY_OK;
    return ty_fail(TY_UNAVAILABLE, -1,
                   "libfabric's 'cxi' on %s cannot write with immediate data: that takes libfabric "
                   "2.5 or later, and FI_CXI_ENABLE_WRITEDATA=1 before any library starts it",
                   self->transport.nic);
}

/* verbs then reports a write with immediate data as a message, and rxm drops it. */
static ty_status refuse_shared_receives(void)
{
    const char *value = getenv("FI_OFI_RXM_USE_SRX");
    if (!value || !*value || strchr("0fFnN", *value) || strcasecmp(value, "off") == 0)
        return TY_OK;
    return ty_fail(TY_UNAVAILABLE, -1,
                   "libfabric's verbs loses writes with FI_OFI_RXM_USE_SRX=%s: unset it", value);
}

/* Its cache registers every region for peers to read, and keeps it so after the region is closed.
 * No flag avoids it. Only a cache gives one key for two kinds of access. */
static ty_status refuse_cache(endpoint *self)
{
    struct iovec span = {&self->sink, sizeof self->sink};
    region_entry trial = {0};
    ty_status status = register_memory(self, span, FI_REMOTE_WRITE, false, &trial.whole);
    if (status == TY_OK)
        status = register_memory(self, span, FI_REMOTE_READ, false, &trial.probe);
    bool is_cached = trial.whole.key.key == trial.probe.key.key;
    release(&trial);
    if (status != TY_OK || !is_cached)
        return status;
    return ty_fail(
        TY_UNAVAILABLE, -1,
        "libfabric's registration cache is on, so 'verbs' on %s would let peers read "
        "this rank's rows: set FI_MR_CACHE_MAX_COUNT=0 for the whole job, since a library "
        "that starts libfabric first, such as MPI, decides that for all",
        self->transport.nic);
}

/* rxm turns down a peer whose buffers have another size, which is this option's first value. */
static ty_status find_buffer_size(endpoint *self)
{
    size_t value = 0, bytes = sizeof value;
    int result = TY_OFI_CALL_FID(self->ep, ops, getopt, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV,
                                 &value, &bytes);
    self->transport.buffer_bytes = (int32_t)value;
    return check(self, result, "reading the size of its buffers");
}

static ty_status start(endpoint *self, const ty_fabric_choice *choice, int32_t max_incoming)
{
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    TY_TRY(check(self, ty_ofi.fabric(self->info->fabric_attr, &self->fabric, NULL),
                 "opening the fabric"));
    TY_TRY(check(self, TY_OFI_CALL(self->fabric, ops, domain, self->info, &self->domain, NULL),
                 "opening the NIC"));
    TY_TRY(open_queue(self, choice, max_incoming));
    TY_TRY(check(self, TY_OFI_CALL(self->domain, ops, av_open, &table, &self->av, NULL),
                 "opening an address table"));
    TY_TRY(check(self, TY_OFI_CALL(self->domain, ops, endpoint, self->info, &self->ep, NULL),
                 "opening an endpoint"));
    self->transport.reaches_gpu = choice->reaches_gpu && forbid_cuda_calls(self);
    TY_TRY(check(self, TY_OFI_CALL(&self->ep->fid, ops, bind, &self->av->fid, 0),
                 "binding the address table"));
    TY_TRY(check(self,
                 TY_OFI_CALL(&self->ep->fid, ops, bind, &self->cq->fid, FI_TRANSMIT | FI_RECV),
                 "binding the completion queue"));
    TY_TRY(check(self, TY_OFI_CALL(&self->ep->fid, ops, control, FI_ENABLE, NULL),
                 "enabling the endpoint"));
    if (uses(self, "cxi"))
        TY_TRY(require_writedata(self));
    if (uses(self, "verbs")) {
        TY_TRY(refuse_shared_receives());
        TY_TRY(refuse_cache(self));
    }
    if (uses(self, "ofi_rxm"))
        TY_TRY(find_buffer_size(self));
    size_t bytes = sizeof self->transport.address;
    return check(self, TY_OFI_CALL_FID(self->ep, cm, getname, &self->transport.address, &bytes),
                 "reading its address");
}

ty_status ty_fabric_open(const ty_transport_request *request, ty_transport **transport)
{
    ty_fabric_choice choice;
    struct fi_info *info;
    TY_TRY(ty_ofi_choose(request, &choice, &info));
    endpoint *self = malloc(sizeof *self);
    if (!self) {
        ty_ofi.freeinfo(info);
        return ty_fail(TY_NO_MEMORY, -1, "no memory for a transport");
    }
    size_t pieces = TY_MIN(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit);
    *self = (endpoint){
        .transport = {.nics = choice.stripes,
                      .imm_bits = info->domain_attr->cq_data_size >= 8 ? 64 : 32,
                      .max_pieces = (int32_t)TY_MIN(pieces, TY_MAX_PIECES),
                      .max_posted = (int32_t)TY_MIN(info->tx_attr->size, MAX_POSTED),
                      .max_bytes = TY_MIN(info->ep_attr->max_msg_size, 1U << 30),
                      .is_tcp = choice.tcp,
                      .anywhere = choice.tcp && !(info->domain_attr->mr_mode & FI_MR_LOCAL)
                                      ? &anywhere
                                      : NULL,
                      .register_region = register_region,
                      .add_peers = add_peers,
                      .post = post,
                      .flush = flush,
                      .poll = poll_events,
                      .sleep = sleep_until_work,
                      .close = close_endpoint},
        .info = info,
        .wait_fd = -1,
        .rank = request->rank,
        .gpu = request->gpu,
    };
    memcpy(self->transport.provider, choice.provider, sizeof choice.provider);
    memcpy(self->transport.nic, choice.nic, sizeof choice.nic);
    memcpy(self->transport.fallback, choice.fallback, sizeof choice.fallback);
    ty_status status = start(self, &choice, request->max_incoming);
    if (status == TY_OK)
        *transport = &self->transport;
    else
        close_endpoint(&self->transport);
    return status;
}

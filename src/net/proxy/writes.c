#include "net/proxy/writes.h"

#include <stdlib.h>
#include <string.h>

#include "net/proxy/inbox.h"

/* Several NICs take writes in turn, and larger ones than this would leave some of them idle. */
#define STRIPE_BYTES (1U << 20)

struct ty_write_request {
    ty_write write;
    uint64_t bytes;
    bool is_final;               /* see ty_is_final_write */
    bool is_counted, is_receipt; /* see TY_RECEIPT_SLOT */
    ty_write_request *next;      /* in its rank's queue, or among the spare ones */
    ty_write_request *next_allocated;
    /* Set if it reads the send ring or zero-copy rows. The command queue cannot drain past
     * `position`, that of its first command, until it completes. */
    bool holds_queue, zero_copy;
    uint64_t position;
    TAILQ_ENTRY(ty_write_request) among_holders;
};

void ty_requests_free(ty_proxy *proxy)
{
    for (ty_write_request *request; (request = proxy->allocated); free(request))
        proxy->allocated = request->next_allocated;
}

static void hold_queue(ty_proxy *proxy, ty_write_request *request, bool zero_copy)
{
    request->holds_queue = true;
    request->zero_copy = zero_copy;
    proxy->zero_copy_writes += zero_copy;
    request->position = proxy->taken;
    TAILQ_INSERT_TAIL(&proxy->holders, request, among_holders);
}

/* A receipt goes first, or two ranks whose queues wait for one would wait for ever. */
static void enqueue(ty_proxy *proxy, ty_remote_rank *rank, ty_write_request *request)
{
    if (!rank->first) {
        proxy->busy[proxy->num_busy++] = rank;
        rank->first = rank->last = request;
    } else if (request->is_receipt) {
        request->next = rank->first;
        rank->first = request;
    } else {
        rank->last->next = request;
        rank->last = request;
    }
}

static ty_write_request *open_request(ty_proxy *proxy, ty_slot_ref to, int what, uint64_t imm)
{
    ty_remote_rank *rank = to.rank;
    if (!proxy->spare && (proxy->spare = calloc(1, sizeof *proxy->spare))) {
        proxy->spare->next_allocated = proxy->allocated;
        proxy->allocated = proxy->spare;
    }
    ty_write_request *request = proxy->spare;
    if (!request)
        return NULL;
    proxy->spare = request->next;
    /* Field by field: clearing the pieces too shows in the proxy's profile. */
    memset(request->write.context, 0, sizeof request->write.context);
    request->write.peer = rank->rank;
    request->write.count = 0;
    request->write.imm = imm;
    request->bytes = 0;
    request->next = NULL;
    request->is_final = ty_is_final_write(ty_imm_unpack(imm));
    request->is_counted = what <= TY_IMM_DONE;
    request->is_receipt = ty_is_receipt(ty_imm_unpack(imm));
    request->holds_queue = request->zero_copy = false;
    if (request->is_final)
        rank->final_write = TY_FINAL_QUEUED;
    enqueue(proxy, rank, request);
    rank->open = request;
    rank->written += request->is_counted;
    if (what <= TY_IMM_COMMIT || (what == TY_IMM_DONE && !ty_is_piped(to)))
        ty_slot_state_at(to)->written++;
    return request;
}

/* Adds as much of the piece as fits to the request, from byte `first` on. Returns how much. */
static uint64_t pack(const ty_proxy *proxy, ty_write_request *request, const ty_piece *piece,
                     uint64_t first)
{
    const ty_transport *transport = proxy->transport;
    uint64_t most = TY_MIN(transport->max_bytes, transport->nics > 1 ? STRIPE_BYTES : UINT64_MAX);
    uint64_t bytes = TY_MIN(piece->bytes - first, most - request->bytes);
    uint64_t from = piece->from_offset + first, to = piece->to_offset + first;
    ty_write *write = &request->write;
    ty_piece *last = &write->pieces[TY_MAX(write->count - 1, 0)];
    bool adjoins = write->count && last->from == piece->from && last->to == piece->to &&
                   last->from_offset + last->bytes == from && last->to_offset + last->bytes == to;
    if (bytes == 0 || (!adjoins && write->count == transport->max_pieces))
        return 0;
    if (adjoins) {
        last->bytes += bytes;
    } else {
        write->pieces[write->count++] = (ty_piece){piece->from, piece->to, from, to, bytes};
        ty_imm_data imm = ty_imm_unpack(write->imm);
        if (imm.what < TY_IMM_DONE || ty_is_receipt(imm))
            ty_count_write(proxy, imm.lane);
    }
    request->bytes += bytes;
    return bytes;
}

void ty_send_piece(ty_proxy *proxy, ty_slot_ref to, int what, const ty_piece *piece)
{
    ty_remote_rank *rank = to.rank;
    uint64_t imm =
        proxy->secret | ty_imm_pack((ty_imm_data){proxy->setup.rank, to.lane, to.slot, what});
    /* Not every provider can mix the host's memory with a GPU's in one write. */
    if (rank->open &&
        (rank->open->write.imm != imm || rank->open->write.pieces->from != piece->from))
        rank->open = NULL;
    for (uint64_t packed = 0; packed < piece->bytes && !rank->lost;) {
        ty_write_request *request = rank->open ? rank->open : open_request(proxy, to, what, imm);
        if (!request) {
            ty_drop_peer(proxy, rank, TY_FAULT_UNREACHABLE);
            return;
        }
        bool zero_copy = piece->from == proxy->transport->anywhere;
        if ((zero_copy || piece->from == &proxy->regions[TY_SEND_RING]) && !request->holds_queue)
            hold_queue(proxy, request, zero_copy);
        packed += pack(proxy, request, piece, packed);
        if (packed < piece->bytes)
            rank->open = NULL;
    }
}

void ty_send_from_mailbox(ty_proxy *proxy, ty_slot_ref to, int what, uint64_t offset,
                          uint64_t bytes)
{
    ty_send_piece(proxy, to, what,
                  &(ty_piece){.from = &proxy->regions[TY_MAILBOXES_OUT],
                              .to = &to.rank->keys.mailboxes,
                              .from_offset = to.rank->its_mailbox + offset,
                              .to_offset = to.rank->mailbox + offset,
                              .bytes = bytes});
    to.rank->open = NULL;
}

void ty_send_signal(ty_proxy *proxy, ty_slot_ref to, int what)
{
    ty_send_from_mailbox(proxy, to, what, offsetof(ty_peer_mailbox, blank), sizeof(uint64_t));
}

bool ty_send_receipt(ty_proxy *proxy, ty_remote_rank *to)
{
    const ty_write_request *second = to->first ? to->first->next : NULL;
    if (second && second->is_receipt)
        return false;
    if (to->final_write != TY_FINAL_SENT)
        ty_send_signal(proxy, (ty_slot_ref){to, 0, TY_RECEIPT_SLOT}, TY_IMM_HELLO);
    return true;
}

bool ty_take_receipt(ty_remote_rank *from)
{
    if (!from->allowance || from->unread < from->allowance / 2)
        return false;
    from->unread -= from->allowance / 2;
    return true;
}

void ty_send_commit(ty_proxy *proxy, ty_slot_ref to, ty_commit commit, uint64_t body_bytes)
{
    uint64_t offset = ty_commit_offset(proxy, to);
    commit.writes = ty_slot_state_at(to)->written + 1;
    memcpy(ty_mailbox_with(proxy, TY_MAILBOXES_OUT, to.rank) + offset, &commit, sizeof commit);
    ty_send_from_mailbox(proxy, to, TY_IMM_COMMIT, offset, sizeof commit + body_bytes);
    ty_slot_state_at(to)->written = 0;
}

/* A peer may use at most as many send-queue entries as remain free, so that even several dead peers
 * cannot fill the queue. */
static bool post_one(ty_proxy *proxy, ty_remote_rank *rank)
{
    ty_transport *transport = proxy->transport;
    ty_write_request *request = rank->first;
    bool wanted = !rank->lost && (!rank->closed || request->is_final);
    ty_posting posting = TY_POSTED;
    if (wanted) {
        if (rank->posted >= transport->max_posted - 1 - proxy->posted) /* 1 is for the flush */
            return false;
        if (request->is_counted && rank->allowance && rank->unread == rank->allowance)
            return false;
        posting = transport->post(transport, &request->write);
    }
    if (posting == TY_POST_AGAIN)
        return false;
    rank->first = request->next;
    if (rank->open == request)
        rank->open = NULL;
    rank->unread += request->is_counted;
    rank->posted++;
    proxy->posted++;
    if (!wanted || posting == TY_POST_FAILED)
        ty_request_finished(proxy, &request->write, wanted);
    return true;
}

/* One write for each rank in turn, so that a long queue does not keep the other links idle. */
bool ty_requests_post(ty_proxy *proxy)
{
    bool any = false;
    for (bool moved = true; moved; any |= moved) {
        int32_t kept = 0;
        moved = false;
        for (int32_t i = 0; i < proxy->num_busy; i++) {
            ty_remote_rank *rank = proxy->busy[i];
            moved |= post_one(proxy, rank);
            if (rank->first)
                proxy->busy[kept++] = rank;
        }
        proxy->num_busy = kept;
    }
    return any;
}

void ty_request_finished(ty_proxy *proxy, ty_write *write, bool failed)
{
    ty_remote_rank *rank = proxy->by_rank[write->peer];
    rank->posted--;
    proxy->posted--;
    ty_write_request *request = (ty_write_request *)write;
    if (request->is_final)
        rank->final_write = TY_FINAL_SENT;
    if (request->holds_queue)
        TAILQ_REMOVE(&proxy->holders, request, among_holders);
    proxy->zero_copy_writes -= request->zero_copy;
    request->next = proxy->spare;
    proxy->spare = request;
    if (failed)
        ty_drop_peer(proxy, rank, TY_FAULT_UNREACHABLE);
}

void ty_requests_report(ty_proxy *proxy)
{
    const ty_write_request *oldest = TAILQ_FIRST(&proxy->holders);
    int32_t rank = proxy->setup.rank;
    uint32_t blocker = (uint32_t)(oldest ? oldest->write.peer : rank);
    uint64_t drained = oldest ? oldest->position : proxy->taken;
    if (blocker != proxy->control->blocker)
        __atomic_store_n(&proxy->control->blocker, blocker, __ATOMIC_RELAXED);
    if (drained != proxy->control->drained)
        ty_deliver(proxy, rank, TY_WAKE_FOR_SEND_RING, &proxy->control->drained, drained);
}

/* A pipe's two ends, and messages, which need no more. */
#include "backend/cpu/transfer/pipes.h"

static void signal_peer(ty_cpu_poll *poll, int32_t peer, uint64_t *word, uint64_t tag)
{
    poll->moved = true;
    ty_cpu_signal(poll->lane, peer, word, tag);
}

uint8_t *ty_cpu_room_in(ty_cpu_poll *poll, int32_t reader, const ty_pipe *pipe)
{
    uint32_t slot = ty_slot_of(pipe, pipe->next);
    return ty_cpu_has(poll, TY_WAIT_TAKEN, reader, &pipe->freed[slot],
                      ty_room_tag(pipe, pipe->next))
               ? ty_slot_at(pipe, slot)
               : NULL;
}

void ty_cpu_label_chunk(ty_cpu_poll *poll, int32_t reader, ty_pipe *pipe, uint64_t bytes,
                        uint64_t total)
{
    ty_label *label = &pipe->labels[ty_slot_of(pipe, pipe->next)];
    label->bytes = bytes;
    label->total = total;
    signal_peer(poll, reader, &label->tag, ty_pipe_tag(pipe->next++));
}

bool ty_cpu_put_chunk(ty_cpu_poll *poll, int32_t reader, ty_pipe *pipe, const uint8_t *from,
                      uint64_t bytes, uint64_t total)
{
    uint8_t *slot = ty_cpu_room_in(poll, reader, pipe);
    if (!slot)
        return false;
    const ty_cpu_path *path = poll->lane->cpu->path;
    bool bypass = ty_cpu_should_bypass(pipe->slots, pipe->chunk_bytes) &&
                  ty_cpu_should_bypass((int64_t)ty_message_chunks(total), pipe->chunk_bytes);
    if (bytes)
        path->copy(slot, from, bytes, bypass);
    path->drain();
    ty_cpu_label_chunk(poll, reader, pipe, bytes, total);
    return true;
}

const uint8_t *ty_cpu_chunk_in(ty_cpu_poll *poll, int32_t writer, const ty_pipe *pipe,
                               uint64_t *total)
{
    uint32_t slot = ty_slot_of(pipe, pipe->next);
    if (!ty_cpu_has(poll, TY_WAIT_SENT, writer, &pipe->labels[slot].tag, ty_pipe_tag(pipe->next)))
        return NULL;
    if (total)
        *total = pipe->labels[slot].total;
    return ty_slot_at(pipe, slot);
}

void ty_cpu_free_slot(ty_cpu_poll *poll, int32_t writer, ty_pipe *pipe)
{
    uint64_t *freed = &pipe->freed[ty_slot_of(pipe, pipe->next)];
    signal_peer(poll, writer, freed, ty_pipe_tag(pipe->next++));
}

/* ---- Messages ---- */

#define TURN_CHUNKS 8 /* that one direction moves before the other has its turn */

typedef struct passing {
    const ty_transfer *transfer;
    uint64_t sent, taken; /* chunks */
    uint64_t incoming;    /* the bytes of the message that comes, once it has begun to */
} passing;

static bool send_some(ty_cpu_poll *poll, passing *p)
{
    const ty_message_job *out = &p->transfer->messages.out;
    if (out->partner < 0)
        return true;
    ty_pipe *pipe = &ty_links(p->transfer->link_table)[out->partner].out[TY_PIPE_MESSAGES];
    for (int i = 0; p->sent < ty_message_chunks(out->bytes); i++, p->sent++) {
        uint32_t bytes = ty_piece_bytes(out->bytes, TY_CHUNK_BYTES, p->sent);
        const uint8_t *from = bytes ? out->data + p->sent * TY_CHUNK_BYTES : NULL;
        if (i == TURN_CHUNKS ||
            !ty_cpu_put_chunk(poll, out->partner, pipe, from, bytes, out->bytes))
            return false;
    }
    return true;
}

static bool take_some(ty_cpu_poll *poll, passing *p)
{
    const ty_message_job *in = &p->transfer->messages.in;
    if (in->partner < 0)
        return true;
    ty_pipe *pipe = &ty_links(p->transfer->link_table)[in->partner].in[TY_PIPE_MESSAGES];
    bool bypass = ty_cpu_should_bypass((int64_t)ty_message_chunks(in->bytes), TY_CHUNK_BYTES);
    for (int i = 0; p->taken < ty_message_chunks(p->incoming); i++, p->taken++) {
        const uint8_t *slot = i < TURN_CHUNKS ? ty_cpu_chunk_in(poll, in->partner, pipe,
                                                                p->taken ? NULL : &p->incoming)
                                              : NULL;
        if (!slot)
            return false;
        if (p->incoming == in->bytes && in->bytes)
            poll->lane->cpu->path->copy(in->data + p->taken * TY_CHUNK_BYTES, slot,
                                        ty_piece_bytes(in->bytes, TY_CHUNK_BYTES, p->taken),
                                        bypass);
        ty_cpu_free_slot(poll, in->partner, pipe);
    }
    return true;
}

static bool pass_some(ty_cpu_poll *poll, void *context)
{
    poll->wakes_for_any = true;
    bool has_sent = send_some(poll, context);
    return take_some(poll, context) && has_sent;
}

void ty_cpu_pass_messages(const ty_cpu_lane *lane, const ty_transfer *transfer)
{
    const ty_message_job *in = &transfer->messages.in;
    passing p = {.transfer = transfer};
    if (ty_cpu_wait(lane, pass_some, &p) && p.incoming != in->bytes)
        ty_cpu_log_fault(lane->ctx, ty_fault_of(TY_FAULT_SIZE, in->partner, (int64_t)p.incoming,
                                                (int64_t)in->bytes, 0));
}

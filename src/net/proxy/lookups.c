#include "net/proxy/lookups.h"

#include <string.h>

#include "net/proxy/inbox.h"
#include "net/proxy/pipes.h"
#include "net/proxy/writes.h"

/* Storages have the same size on every rank, so a request beyond this one's is malformed. */
static bool is_within(const ty_registry_entry *entry, const ty_ask *ask)
{
    for (uint32_t row = 0; row < ask->rows; row++)
        if (ask->bytes > entry->bytes || ask->offsets[row] > entry->bytes - ask->bytes)
            return false;
    return true;
}

/* Rows in host memory are packed into one write. The NIC gathers those in GPU memory. */
static void send_rows(ty_proxy *proxy, ty_slot_ref to, const ty_registry_entry *entry,
                      const ty_ask *ask)
{
    const ty_pipe_config *config = &ty_pipe_state_at(to)->config;
    uint8_t *slot = ty_slot_at(&config->out, ty_slot_of(&config->out, config->out.next));
    uint64_t pitch = ty_answer_pitch(ask->bytes);
    if (!entry->on_gpu) {
        for (uint32_t row = 0; row < ask->rows; row++)
            __builtin_prefetch(entry->at + ask->offsets[row]);
        for (uint32_t row = 0; row < ask->rows; row++)
            memcpy(slot + row * pitch, entry->at + ask->offsets[row], ask->bytes);
        ty_send_chunk(proxy, to, ask->rows * pitch);
        return;
    }
    ty_piece piece = {ty_storage_region(proxy, entry->number), &to.rank->lookup_rings, 0,
                      config->remote_offset + (uint64_t)(slot - config->out.ring), ask->bytes};
    for (uint32_t row = 0; row < ask->rows; row++, piece.to_offset += pitch) {
        piece.from_offset = ask->offsets[row];
        ty_send_piece(proxy, to, TY_IMM_PAYLOAD, piece);
    }
    ty_send_chunk(proxy, to, 0);
}

/* False if the request is malformed. Clears `served` if the storage is gone or not registered. */
static bool answer(ty_proxy *proxy, ty_slot_ref to, const ty_ask *ask, uint64_t *served)
{
    ty_storage_registry *registry = proxy->setup.registry;
    if (ask->bytes < 1 || ask->bytes > TY_MAX_ROW_BYTES || ask->rows > ty_answer_rows(ask->bytes))
        return false;
    pthread_mutex_lock(&registry->lock);
    const ty_registry_entry *entry = registry->first;
    while (entry && entry->number != ask->storage)
        entry = entry->next;
    bool valid = !entry || is_within(entry, ask);
    if (valid && entry && (!entry->on_gpu || ty_storage_region(proxy, entry->number))) {
        send_rows(proxy, to, entry, ask);
    } else {
        *served = 0;
        ty_send_chunk(proxy, to, 0);
    }
    pthread_mutex_unlock(&registry->lock);
    return valid;
}

/* A rank makes one lookup at a time, so a burst has one status for all its answers: its tag. */
bool ty_serve_lookups(ty_proxy *proxy, ty_remote_rank *rank)
{
    const ty_pipe *asks = &rank->pipe_states[TY_PIPE_ASKS].config.in;
    const ty_pipe_state *pipe = &rank->pipe_states[TY_PIPE_ANSWERS];
    const ty_pipe *answers = &pipe->config.out;
    ty_commit commit = {.tag = 1};
    ty_slot_ref to;
    if (!ty_open_burst(rank, TY_PIPE_ANSWERS, &to))
        return false;
    for (; answers->next < asks->next && answers->next - pipe->credited < answers->slots &&
           commit.items < TY_BURST_CHUNKS;
         commit.items++) {
        uint32_t slot = ty_slot_of(asks, answers->next);
        ty_ask ask;
        memcpy(&ask, ty_slot_at(asks, slot), sizeof ask);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the ring again */
        asks->freed[slot] = ty_pipe_tag(answers->next);
        if (!answer(proxy, to, &ask, &commit.tag)) {
            ty_drop_peer(proxy, rank, TY_FAULT_GARBLED);
            return true;
        }
    }
    if (commit.items)
        ty_close_burst(proxy, to, commit);
    return commit.items != 0;
}

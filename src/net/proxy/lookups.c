/* Serves remote ranks' lookups: the proxy is the reader of their asks, and the writer of the
 * answers. An asker can write to its ring at any time, so an ask is copied before it is checked. */
#include <string.h>

#include "net/proxy/state.h"

void ty_registry_add(ty_storage_registry *registry, ty_registry_entry *entry)
{
    pthread_mutex_lock(&registry->lock);
    entry->next = registry->first;
    registry->first = entry;
    pthread_mutex_unlock(&registry->lock);
}

void ty_registry_remove(ty_storage_registry *registry, const ty_registry_entry *entry)
{
    pthread_mutex_lock(&registry->lock);
    ty_registry_entry **link = &registry->first;
    while (*link && *link != entry)
        link = &(*link)->next;
    if (*link)
        *link = entry->next;
    pthread_mutex_unlock(&registry->lock);
}

static const ty_region *region_of(const ty_proxy *proxy, uint32_t storage)
{
    for (int32_t i = 0; i < proxy->num_tables; i++)
        if (proxy->tables[i].storage == storage)
            return &proxy->tables[i].region;
    return NULL;
}

bool ty_proxy_holds(const ty_proxy *proxy, uint32_t storage)
{
    return region_of(proxy, storage) != NULL;
}

void ty_proxy_register(ty_proxy *proxy, const ty_registry_entry *entry)
{
    if (proxy->num_tables == TY_GPU_TABLES)
        return;
    ty_proxy_take_over(proxy);
    ty_table *table = &proxy->tables[proxy->num_tables];
    *table = (ty_table){
        entry->number,
        {.at = entry->at, .bytes = entry->bytes, .uses = TY_REGION_SOURCE | TY_REGION_ON_GPU}};
    if (proxy->transport->register_region(proxy->transport, &table->region) == TY_OK)
        proxy->num_tables++;
    ty_proxy_hand_back(proxy, true);
}

/* Storages have the same size on every rank, so no honest one asks for more. */
static bool is_within(const ty_registry_entry *entry, const ty_ask *ask)
{
    for (uint32_t row = 0; row < ask->rows; row++)
        if (ask->bytes > entry->bytes || ask->offsets[row] > entry->bytes - ask->bytes)
            return false;
    return true;
}

/* The host packs rows into one write. Those on a GPU the NIC has to gather. */
static void send_rows(ty_proxy *proxy, ty_slot_ref to, const ty_registry_entry *entry,
                      const ty_ask *ask)
{
    const ty_pipe_config *pipe_config = &ty_pipe_state_at(to)->pipe_config;
    uint8_t *slot =
        ty_slot_at(&pipe_config->out, ty_slot_of(&pipe_config->out, pipe_config->out.next));
    uint64_t pitch = ty_answer_pitch(ask->bytes);
    if (!entry->on_gpu) {
        for (uint32_t row = 0; row < ask->rows; row++)
            __builtin_prefetch(entry->at + ask->offsets[row]);
        for (uint32_t row = 0; row < ask->rows; row++)
            memcpy(slot + row * pitch, entry->at + ask->offsets[row], ask->bytes);
        ty_ship_chunk(proxy, to, ask->rows * pitch);
        return;
    }
    ty_piece piece = {region_of(proxy, entry->number), &to.rank->lookup_rings, 0,
                      pipe_config->there + (uint64_t)(slot - pipe_config->out.ring), ask->bytes};
    for (uint32_t row = 0; row < ask->rows; row++, piece.to_offset += pitch) {
        piece.from_offset = ask->offsets[row];
        ty_send_piece(proxy, to, TY_IMM_PAYLOAD, piece);
    }
    ty_ship_chunk(proxy, to, 0);
}

/* False if the ask makes no sense. Clears `served` if the storage is gone, or out of reach. */
static bool answer(ty_proxy *proxy, ty_slot_ref to, const ty_ask *ask, uint64_t *served)
{
    ty_storage_registry *registry = proxy->setup.registry;
    if (ask->bytes < 1 || ask->bytes > TY_MAX_ROW_BYTES || ask->rows > ty_answer_rows(ask->bytes))
        return false;
    pthread_mutex_lock(&registry->lock);
    const ty_registry_entry *entry = registry->first;
    while (entry && entry->number != ask->storage)
        entry = entry->next;
    bool sensible = !entry || is_within(entry, ask);
    if (sensible && entry && (!entry->on_gpu || region_of(proxy, entry->number))) {
        send_rows(proxy, to, entry, ask);
    } else {
        *served = 0;
        ty_ship_chunk(proxy, to, 0);
    }
    pthread_mutex_unlock(&registry->lock);
    return sensible;
}

/* A rank makes one lookup at a time, so the answers of a burst may as well all fail together. */
bool ty_answer_asks(ty_proxy *proxy, ty_remote_rank *rank)
{
    const ty_pipe *asks = &rank->pipe_states[TY_PIPE_ASKS].pipe_config.in;
    const ty_pipe_state *pipe_state = &rank->pipe_states[TY_PIPE_ANSWERS];
    const ty_pipe *answers = &pipe_state->pipe_config.out;
    ty_head head = {.tag = 1};
    ty_slot_ref to;
    if (!ty_open_burst(rank, TY_PIPE_ANSWERS, &to))
        return false;
    for (; answers->next < asks->next && answers->next - pipe_state->credited < answers->slots &&
           head.items < TY_BURST_CHUNKS;
         head.items++) {
        uint32_t slot = ty_slot_of(asks, answers->next);
        ty_ask ask;
        memcpy(&ask, ty_slot_at(asks, slot), sizeof ask);
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read the ring again */
        asks->freed[slot] = ty_pipe_tag(answers->next);
        if (!answer(proxy, to, &ask, &head.tag)) {
            ty_lose(proxy, rank, TY_FAULT_GARBLED);
            return true;
        }
    }
    if (head.items)
        ty_close_burst(proxy, to, head);
    return head.items != 0;
}

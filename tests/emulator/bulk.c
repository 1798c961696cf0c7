/* The bulk copy engine, as unhelpful as it is allowed to be: no copy lands before it is awaited. */
#include <stdlib.h>
#include <string.h>

#include "grid.h"

/* An initialised barrier's word holds this plus its index, so that overwriting it is noticed. */
#define BARRIER_STAMP 0xBA221E2000000000U
#define MOST_EXPECTED ((1U << 20) - 1)

static bool is_shared(const void *address, size_t bytes)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)emu_here->shared;
    uint32_t size = emu_running->launch->shared_bytes;
    return offset <= size && bytes <= size - offset;
}

static void check_copy(const char *call, const void *shared, const void *global, uint32_t bytes)
{
    if (((uintptr_t)shared | (uintptr_t)global | bytes) % 16 || bytes == 0)
        emu_fail("%s of %u bytes, shared %p, global %p: all must be positive multiples of 16", call,
                 bytes, shared, global);
    if (!is_shared(shared, bytes))
        emu_fail("%s of %u bytes at offset %td falls outside %u bytes of shared memory", call,
                 bytes, (const uint8_t *)shared - emu_here->shared,
                 emu_running->launch->shared_bytes);
    if (is_shared(global, 1))
        emu_fail("%s has shared memory at both ends", call);
}

static emu_copy *add_copy(emu_copy **list, void *to, const void *from, uint32_t bytes)
{
    emu_copy *copy = malloc(sizeof *copy + bytes);
    if (!copy)
        emu_fail("cannot hold a copy of %u bytes", bytes);
    *copy = (emu_copy){.next = *list, .to = to, .from = from, .bytes = bytes};
    *list = copy;
    return copy;
}

static void read_source(emu_copy *copy)
{
    copy->from = memcpy(copy->held, copy->from, copy->bytes);
}

static void move_copies(emu_copy **to, emu_copy **from)
{
    for (emu_copy *copy; (copy = *from);) {
        *from = copy->next;
        copy->next = *to;
        *to = copy;
    }
}

void emu_complete(emu_copy **copies)
{
    for (emu_copy *copy; (copy = *copies); free(copy)) {
        *copies = copy->next;
        memcpy(copy->to, copy->from, copy->bytes);
    }
}

/* ---- Loads. ---- */

void emu_barrier_init(uint64_t *word)
{
    emu_block *block = emu_self()->block;
    if (!is_shared(word, sizeof *word) || (uintptr_t)word % 8)
        emu_fail("barrier %p is not an aligned word of shared memory", (void *)word);
    uint32_t index = 0;
    while (index < block->num_barriers && block->barriers[index].word != word)
        index++;
    if (index == EMU_BARRIERS)
        emu_fail("more than %d barriers in a block are not emulated", EMU_BARRIERS);
    if (block->barriers[index].loads)
        emu_fail("initialises a barrier with loads in flight");
    block->num_barriers += index == block->num_barriers;
    block->barriers[index] = (emu_barrier){.word = word};
    *word = BARRIER_STAMP + index;
}

static emu_barrier *barrier_at(const uint64_t *word)
{
    emu_block *block = emu_self()->block;
    uint64_t index = *word - BARRIER_STAMP;
    if (index >= block->num_barriers || block->barriers[index].word != word)
        emu_fail("the barrier at offset %td is not initialised, or was overwritten",
                 (const uint8_t *)word - emu_here->shared);
    return &block->barriers[index];
}

static bool is_due(const emu_barrier *barrier)
{
    return barrier->announced && barrier->loading == barrier->expected;
}

static void end_phase(emu_barrier *barrier)
{
    emu_complete(&barrier->loads);
    *barrier = (emu_barrier){.word = barrier->word, .parity = barrier->parity ^ 1};
    emu_running->naps = 0;
}

static void barrier_changed(emu_barrier *barrier)
{
    if (barrier->announced && barrier->loading > barrier->expected)
        emu_fail("%u bytes are loaded on a barrier that expects %u", barrier->loading,
                 barrier->expected);
    if (!is_due(barrier))
        return;
    if (barrier->expected == 0)
        end_phase(barrier);
    emu_warp *warps = emu_self()->block->warps;
    for (uint32_t w = 0; w < emu_here->threads.x / 32; w++) {
        warps[w].ready |= warps[w].loading;
        warps[w].loading = 0;
    }
}

void emu_barrier_expect(uint64_t *word, uint32_t bytes)
{
    emu_barrier *barrier = barrier_at(word);
    if (barrier->announced)
        emu_fail("barrier_expect comes twice with no barrier_wait between");
    if (bytes > MOST_EXPECTED)
        emu_fail("a barrier cannot expect %u bytes", bytes);
    barrier->announced = true;
    barrier->expected = bytes;
    barrier_changed(barrier);
}

void emu_bulk_load(void *shared, const void *global, uint32_t bytes, uint64_t *word)
{
    check_copy("bulk_load", shared, global, bytes);
    emu_barrier *barrier = barrier_at(word);
    memset(shared, EMU_JUNK, bytes);
    emu_copy *copy = add_copy(&barrier->loads, shared, global, bytes);
    /* Reading late would always forgive a load that is issued before its source is ready. */
    if (emu_random() % 4 == 0)
        read_source(copy);
    barrier->loading += bytes;
    barrier_changed(barrier);
}

void emu_barrier_wait(uint64_t *word, uint32_t parity)
{
    emu_thread *self = emu_self();
    emu_barrier *barrier = barrier_at(word);
    if (parity > 1)
        emu_fail("barrier_wait has parity %u", parity);
    while (barrier->parity == parity) {
        if (is_due(barrier)) {
            end_phase(barrier);
        } else {
            self->warp->loading |= self->bit;
            self->barrier = barrier;
            emu_suspend("barrier_wait");
            self->barrier = NULL;
        }
    }
}

/* A thread's own copy of one vector, with no barrier. */
void emu_async_load(void *shared, const void *global)
{
    check_copy("async_load", shared, global, 16);
    memset(shared, EMU_JUNK, 16);
    emu_copy *copy = add_copy(&emu_self()->loads, shared, global, 16);
    if (emu_random() % 4 == 0)
        read_source(copy);
}

void emu_async_loads_done(void)
{
    emu_complete(&emu_self()->loads);
}

/* ---- Stores. ---- */

void emu_bulk_store(void *global, const void *shared, uint32_t bytes)
{
    check_copy("bulk_store", shared, global, bytes);
    emu_copy *copy = add_copy(&emu_self()->unread, global, shared, bytes);
    if (emu_random() % 4 == 0)
        read_source(copy);
}

void emu_bulk_stores_read(void)
{
    emu_thread *self = emu_self();
    for (emu_copy *copy = self->unread; copy; copy = copy->next)
        if (copy->from != copy->held)
            read_source(copy);
    move_copies(&self->unwritten, &self->unread);
}

void emu_bulk_stores_written(void)
{
    emu_complete(&emu_self()->unread);
    emu_complete(&emu_self()->unwritten);
}

void emu_retire_copies(void)
{
    emu_thread *self = emu_self();
    if (self->loads)
        emu_fail("exits with an async_load in flight");
    if (self->unread)
        emu_fail("exits before its bulk stores have read their shared memory");
    move_copies(&emu_running->unwritten, &self->unwritten);
    for (uint32_t b = 0; !self->block->living && b < self->block->num_barriers; b++)
        if (self->block->barriers[b].loads)
            emu_fail("its block exits with bulk loads in flight");
}

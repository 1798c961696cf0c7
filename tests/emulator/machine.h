/* The emulated GPU, as kernels and the driver see it. */
#ifndef EMU_MACHINE_H
#define EMU_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EMU_MAX_WARPS 32
#define EMU_ARGUMENT_BYTES 4096
#define EMU_JUNK 0xCD /* negative as an integer, large as a float, unmapped as a pointer */

typedef struct emu_kernel {
    const char *name;
    void (*call)(const void *argument); /* NULL for a kernel that is skipped */
    size_t argument_bytes;
} emu_kernel;

/* Ends with NULL, and each table with a kernel that has no name. */
extern const emu_kernel *const emu_kernel_tables[];

typedef struct emu_launch {
    const emu_kernel *kernel;
    int device;
    uint32_t blocks, threads, shared_bytes;
    __attribute__((aligned(16))) uint8_t argument[EMU_ARGUMENT_BYTES];
} emu_launch;

/* Runs an emu_launch to its end on the calling thread. */
void emu_run_grid(const void *payload);
/* Makes a crash inside a kernel say which thread it was. */
void emu_explain_crashes(void);

/* Says what went wrong, and in which thread of which kernel if any, and aborts. */
__attribute__((noreturn, format(printf, 1, 2))) void emu_fail(const char *format, ...);
/* Zeroed. */
void *emu_allocate(size_t bytes);
uint64_t emu_clock_ns(void);

/* ---- For kernels. ---- */

typedef struct emu_index {
    unsigned x;
} emu_index;

typedef struct emu_place {
    emu_index thread, block, threads, blocks;
    uint8_t *shared;
} emu_place;

extern __thread emu_place *emu_here;

/* Waits for the whole warp to make the same `call`, and gives every lane's value. */
const uint64_t *emu_meet_warp(const char *call, uint32_t mask, uint64_t value);
/* Waits for the block's living threads likewise, and gives whether any voted yes. */
bool emu_meet_block(const char *call, bool vote);
/* Counts this thread's warp as one of `warps` at a numbered barrier, and if it `waits`, waits for
 * all. */
void emu_meet_warps(int barrier, int warps, bool waits);
void emu_await_previous_kernel(void);
void emu_pause(void);
/* After a write that others may be polling for. Sometimes lets them run at once. */
void emu_signalled(void);

void emu_barrier_init(uint64_t *word);
void emu_barrier_expect(uint64_t *word, uint32_t bytes);
void emu_barrier_wait(uint64_t *word, uint32_t parity);
void emu_async_load(void *shared, const void *global);
void emu_async_loads_done(void);
void emu_bulk_load(void *shared, const void *global, uint32_t bytes, uint64_t *word);
void emu_bulk_store(void *global, const void *shared, uint32_t bytes);
void emu_bulk_stores_read(void);
void emu_bulk_stores_written(void);

#ifdef __cplusplus
}
#endif

#endif

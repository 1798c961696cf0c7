/* Makes a kernel an entry in the emulator's tables. */
#ifndef EMU_KERNELS_H
#define EMU_KERNELS_H

#include "ptx.h"

#define EMU_KERNEL(name, type)                                                                     \
    emu_kernel                                                                                     \
    {                                                                                              \
#name, call < type, name>, sizeof(type)                                                    \
    }

template <typename Argument, void (*kernel)(Argument)> static void call(const void *argument)
{
    static_assert(sizeof(Argument) <= EMU_ARGUMENT_BYTES && alignof(Argument) <= 16);
    kernel(*static_cast<const Argument *>(argument));
}

extern const emu_kernel emu_one_island_kernels[];

#endif

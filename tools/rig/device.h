/* Opening a CPU or a GPU. */
#ifndef RIG_DEVICE_H
#define RIG_DEVICE_H

#include "rig/device_table.h"

/* Sets the environment that lets many ranks' streams run side by side. Call it first in main. It
 * does not start CUDA. */
void rig_device_prepare(void);

/* Makes the device the calling thread's, until the process ends. Every rank calls it. */
const rig_device *rig_device_open(int32_t kind, int32_t index);

/* ty_device_query in a child process, so that the caller can still fork ranks afterwards. */
ty_status rig_device_probe(int32_t kind, int32_t index, ty_device_info *info, char *message,
                           size_t message_bytes);

#endif

#ifndef RIG_DEVICE_CUDA_H
#define RIG_DEVICE_CUDA_H

#include "rig/device_table.h"

/* rig_device_open for a GPU. Defined only in a build with CUDA. */
const rig_device *rig_cuda_open(int32_t index);

#endif

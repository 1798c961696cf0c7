/* NVLink's bandwidth, from NVML. That library is optional, and its header comes with few toolkits,
 * so the little that is needed of it is declared here. */
#ifndef TY_BACKEND_CUDA_HOST_NVLINK_H
#define TY_BACKEND_CUDA_HOST_NVLINK_H

#include <stdint.h>

/* GB/s each way, over the links that are up, of the GPU with this UUID. 0 if there is no telling.
 */
double ty_nvlink_gbs(const uint8_t uuid[16]);

/* nvmlFieldValue_t */
typedef struct ty_nvml_field {
    uint32_t id, scope;
    int64_t timestamp, latency;
    int32_t type, status;
    uint64_t value; /* a narrower type lies in its low bytes */
} ty_nvml_field;

/* NVML_FI_DEV_NVLINK_*, in MB/s. Drivers have the first for older GPUs, and the second for newer.
 */
enum { TY_NVML_COMMON_SPEED = 90, TY_NVML_LINK_SPEED = 164 };

#endif

/* A libnvidia-ml.so.1 in which every GPU has TY_EMULATOR_NVLINKS links of 25 GB/s, and one more
 * that is down. Half of the links give their speed only in the older field. */
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/host/nvlink.h"

enum { SUCCESS = 0, REFUSED = 2 };

#pragma GCC visibility push(default)

int nvmlInit_v2(void)
{
    return SUCCESS;
}

int nvmlShutdown(void)
{
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *name, void **gpu)
{
    *gpu = NULL;
    const char *pattern = "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    for (size_t i = 0; i <= strlen(pattern); i++)
        if (pattern[i] == 'x' ? !name[i] || !strchr("0123456789abcdef", name[i])
                              : name[i] != pattern[i])
            return REFUSED;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(void *gpu, unsigned link, int *up)
{
    (void)gpu;
    const char *setting = getenv("TY_EMULATOR_NVLINKS");
    unsigned long links = setting ? strtoul(setting, NULL, 10) : 0;
    *up = link != 0;
    return link <= links ? SUCCESS : REFUSED;
}

int nvmlDeviceGetFieldValues(void *gpu, int count, ty_nvml_field *fields)
{
    (void)gpu;
    for (ty_nvml_field *field = fields; field < fields + count; field++) {
        int known = field->id == TY_NVML_COMMON_SPEED ||
                    (field->id == TY_NVML_LINK_SPEED && field->scope % 2 == 0);
        field->status = known ? SUCCESS : REFUSED;
        field->value = known ? 25000 : 1;
    }
    return SUCCESS;
}

#pragma GCC visibility pop

#include "backend/cuda/host/nvlink.h"

#include <dlfcn.h>
#include <stdio.h>

#define MOST_LINKS 64 /* NVML refuses the numbers that a GPU lacks */

/* Each returns 0 on success. */
typedef struct nvml {
    int (*start)(void);
    int (*stop)(void);
    int (*find)(const char *name, void **gpu);
    int (*link_state)(void *gpu, unsigned link, int *up);
    int (*read_fields)(void *gpu, int count, ty_nvml_field *fields);
} nvml;

static uint32_t read_field(const nvml *api, void *gpu, uint32_t id, uint32_t scope)
{
    ty_nvml_field field = {.id = id, .scope = scope};
    return api->read_fields(gpu, 1, &field) == 0 && field.status == 0 ? (uint32_t)field.value : 0;
}

static double add_up_links(const nvml *api, const uint8_t uuid[16])
{
    char name[48] = "GPU";
    for (int i = 0, at = 3; i < 16; i++) {
        const char *dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "";
        at += snprintf(name + at, sizeof name - (size_t)at, "%s%02x", dash, uuid[i]);
    }
    void *gpu = NULL;
    if (api->find(name, &gpu) != 0)
        return 0;

    double megabytes = 0;
    for (unsigned link = 0; link < MOST_LINKS; link++) {
        int up = 0;
        if (api->link_state(gpu, link, &up) != 0 || !up)
            continue;
        uint32_t speed = read_field(api, gpu, TY_NVML_LINK_SPEED, link);
        megabytes += speed ? speed : read_field(api, gpu, TY_NVML_COMMON_SPEED, 0);
    }
    return megabytes / 1000;
}

double ty_nvlink_gbs(const uint8_t uuid[16])
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return 0;
    nvml api;
#define FIND(member, name) (api.member = (__typeof__(api.member))dlsym(library, name))
    double gbs = 0;
    if (FIND(start, "nvmlInit_v2") && FIND(stop, "nvmlShutdown") &&
        FIND(find, "nvmlDeviceGetHandleByUUID") && FIND(link_state, "nvmlDeviceGetNvLinkState") &&
        FIND(read_fields, "nvmlDeviceGetFieldValues") && api.start() == 0) {
        gbs = add_up_links(&api, uuid);
        api.stop();
    }
#undef FIND
    dlclose(library);
    return gbs;
}

#include "backend/cpu/common/progress.h"

#include "net/proxy/proxy.h"
#include "os/clock.h"

#define QUIET TY_MILLISECOND

void ty_cpu_start_driving(const ty_cpu_lane *lane)
{
    ty_cpu *cpu = lane->cpu;
    if (!cpu->device.proxy || lane->ctx->state->failed)
        return;
    if (!cpu->drives)
        ty_proxy_take_over(cpu->device.proxy);
    cpu->drives = true;
    cpu->driven_ns = ty_clock_now();
}

void ty_cpu_drive(const ty_cpu_lane *lane, bool moved)
{
    ty_cpu *cpu = lane->cpu;
    if (moved)
        ty_cpu_start_driving(lane);
    if (!cpu->drives)
        return;
    if (ty_proxy_progress(cpu->device.proxy))
        cpu->driven_ns = ty_clock_now();
    else if (ty_clock_now() - cpu->driven_ns > QUIET)
        ty_cpu_stop_driving(cpu);
}

void ty_cpu_stop_driving(ty_cpu *cpu)
{
    if (cpu->drives)
        ty_proxy_hand_back(cpu->device.proxy, true);
    cpu->drives = false;
}

void ty_cpu_park(ty_cpu *cpu, bool more)
{
    if (!cpu->drives)
        return;
    ty_proxy_progress(cpu->device.proxy);
    ty_proxy_hand_back(cpu->device.proxy, !more && ty_proxy_is_needed(cpu->device.proxy));
    cpu->drives = false;
}

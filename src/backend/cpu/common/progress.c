#include "backend/cpu/common/progress.h"

#include "net/proxy/proxy.h"
#include "os/clock.h"

#define QUIET TY_MILLISECOND

void ty_cpu_start_driving(const ty_cpu_lane *lane)
{
    ty_cpu *cpu = lane->cpu;
    if (!cpu->device.courier || lane->site->state->failed)
        return;
    if (!cpu->drives)
        ty_courier_take_over(cpu->device.courier);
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
    if (ty_courier_turn(cpu->device.courier))
        cpu->driven_ns = ty_clock_now();
    else if (ty_clock_now() - cpu->driven_ns > QUIET)
        ty_cpu_stop_driving(cpu);
}

void ty_cpu_stop_driving(ty_cpu *cpu)
{
    if (cpu->drives)
        ty_courier_hand_back(cpu->device.courier, true);
    cpu->drives = false;
}

void ty_cpu_park(ty_cpu *cpu, bool more)
{
    if (!cpu->drives)
        return;
    ty_courier_turn(cpu->device.courier);
    ty_courier_hand_back(cpu->device.courier, !more && ty_courier_is_needed(cpu->device.courier));
    cpu->drives = false;
}

# A toolchain file: builds for 64-bit Arm with Debian's cross compiler, and runs tests under QEMU.
# CUDA's driver is opened at run time, so this machine's headers serve. Its MPI does not.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)

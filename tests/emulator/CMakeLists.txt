# A libcuda.so.1 that runs the library's own kernels on the CPU, for machines without a GPU:
#
#   LD_LIBRARY_PATH=build/tests/emulator build/tokenyard bench --device cuda
#
# It shows mistakes in logic, indexing, barriers, bulk copies and the use of the driver. It cannot
# show a missing fence (the host orders memory more strongly), kernels of one stream that overlap,
# what nvcc makes of the source, or anything about speed.
#
#   TY_EMULATOR_DEVICES      GPUs (1)
#   TY_EMULATOR_SMS          SMs on each, which hold one block at a time (16)
#   TY_EMULATOR_GREEN_SMS    if not 0, streams are in a green context with this many of those (0)
#   TY_EMULATOR_WARPS        the most in a block (4, for speed; a GPU has 32)
#   TY_EMULATOR_SHARED_KB    a block's shared memory (227)
#   TY_EMULATOR_PEER_ACCESS  0 if they cannot map each other's memory, 2 if they only seem to (1)
#   TY_EMULATOR_GRANULE_MB   the unit of shareable memory, a power of two (2)
#   TY_EMULATOR_FABRIC       1 if the driver grants fabric handles (0)
#   TY_EMULATOR_REMOTE_DOMAIN  1 if every kernel has to be in that memory-sync domain (0)
#   TY_EMULATOR_NVLINKS      links of 25 GB/s that the libnvidia-ml.so.1 beside it reports (0)
#   TY_EMULATOR_SEED         varies the order in which warps and lanes run (0)

# The switch between fibers is written for x86-64, and ThreadSanitizer cannot follow it.
if(NOT TY_HAS_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR TY_SANITIZE MATCHES thread)
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(emulator_objects OBJECT bulk.c device.c failure.c graph.c grid.c memory.c stream.c)
target_include_directories(emulator_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulator_objects SYSTEM PUBLIC ${TY_CUDA_INCLUDE})
target_link_libraries(emulator_objects PUBLIC Threads::Threads)
# A GPU faults on a misaligned access, so the kernels must here too.
set(kernel_options -O2 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-shadow
                   -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_compile_options(emulator_objects PUBLIC -g -ftls-model=initial-exec -fcf-protection=none
                       "$<$<COMPILE_LANGUAGE:CXX>:${kernel_options}>")

add_library(emulator SHARED kernels.cpp one_island.cpp)
target_link_libraries(emulator PRIVATE emulator_objects)
target_link_options(emulator PRIVATE LINKER:-z,nodelete) # streams outlive dlclose
set_target_properties(emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(emulator_nvml SHARED nvml.c)
target_include_directories(emulator_nvml PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(emulator_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
add_dependencies(emulator emulator_nvml)

add_library(emulator_nvtx MODULE nvtx.c)
target_include_directories(emulator_nvtx SYSTEM PRIVATE ${TY_CUDA_INCLUDE})

add_executable(emulator_selftest selftest.cpp)
target_link_libraries(emulator_selftest PRIVATE emulator_objects)

function(add_selftest kernel says)
  add_test(NAME emulator.self.${kernel} COMMAND emulator_selftest ${kernel})
  set_tests_properties(emulator.self.${kernel} PROPERTIES PASS_REGULAR_EXPRESSION ${says} TIMEOUT 60)
endfunction()
add_selftest(sound "^passed")
add_selftest(missing_barrier "wrong: STAGE")
add_selftest(early_read "wrong: STAGE")
add_selftest(too_few_bytes "256 bytes expected and 16 loaded")
add_selftest(odd_size "multiples of 16")
add_selftest(unread_store "exits before its bulk stores")
add_selftest(divergence "threads 3 to 3: __syncthreads")
add_selftest(misalignment "misaligned access")
add_selftest(crowding "wrong: polls")

function(emulator_environment settings)
  list(TRANSFORM settings PREPEND TY_EMULATOR_)
  set(environment LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR} ${settings} PARENT_SCOPE)
endfunction()

# Further arguments are those of add_suite.
function(add_emulated name settings)
  emulator_environment("${settings}")
  add_suite(emulator.${name} --device cuda --quick ${ARGN} ENVIRONMENT ${environment})
endfunction()

add_emulated(bulk "" --path bulk)
add_emulated(vector "SEED=1" --path vector --seed 2 "basics_*" "random_*" shapes_row_tails
             "transfers_*" LABELS full)
add_emulated(vector_short "SEED=1" --path vector --seed 2 "basics_*" shapes_row_tails
             transfers_collectives UNSPLIT LABELS short)
add_emulated(host_windows "SEED=2" --host-windows --processes "basics_*" "overlap_*" "transfers_*"
             LABELS full)
add_emulated(full_blocks "WARPS=32;SMS=8" --seed 3 basics_whole basics_streams "ids_*"
             small_batches_meet_large_ones
             UNSPLIT LABELS full)
add_emulated(several_gpus "DEVICES=3;SMS=6" --gpus 3 "basics_*" "graphs_*" "teardown_*"
             "small_*" "starving_*" "transfers_*" LABELS full)
add_emulated(several_gpus_short "DEVICES=3;SMS=6" --gpus 3 basics_whole
             small_batches_fuse_within_their_budget overlap_two_groups_in_opposite_orders
             transfers_lookups_between_gpus UNSPLIT LABELS short)
add_emulated(remote_domain "DEVICES=2;REMOTE_DOMAIN=1" --gpus 2 small_batches_meet_large_ones UNSPLIT)
add_emulated(sixteen_warps "WARPS=16;SMS=2" grids_stage_a_whole_row UNSPLIT)
add_emulated(large_granule "GRANULE_MB=16" basics_whole metrics_only_rise UNSPLIT)
add_emulated(green_context "SMS=48;GREEN_SMS=16" basics_whole basics_halves graphs_replay
             small_batches_meet_large_ones starving_neither_of_two_groups UNSPLIT)
# Four warps have stages so large that they would hold almost any row whole.
add_emulated(small_stages "SHARED_KB=12" --seed 4 "random_*" shapes_long_rows shapes_top_k
             "transfers_*" LABELS full)

set(core "basics_*" "drop_in_*" "overlap_*" "graphs_*" "random_*" "transfers_*")
set(short basics_whole basics_halves basics_streams transfers_collectives UNSPLIT LABELS short)
set(direct --islands 2 --route direct --shuffle 5)
set(relayed --islands 3 --scatter --route relayed --shuffle 6)
add_emulated(direct "SEED=5" ${direct} ${core} LABELS full)
add_emulated(direct_short "SEED=5" ${direct} ${short})
add_emulated(relayed "SEED=6" ${relayed} ${core} "waiting_in_*" survival_of_graphs LABELS full)
add_emulated(relayed_short "SEED=6" ${relayed} ${short})
# Here the NIC buffer lies in the GPU's memory, which writes reach only with a flush.
add_emulated(nic_buffer_on_gpu "SEED=7" --shuffle 7 --as-gpu "islands_*" LABELS full)
add_emulated(pipes_on_gpu "SEED=8;WARPS=16" --islands 2 --shuffle 8 --as-gpu "transfers_*"
             LABELS full)
add_emulated(two_nics_on_gpu "SEED=9" --islands 2 --shuffle 9 --as-gpu "basics_*" transfers_lookups
             UNSPLIT LABELS full)
set_property(TEST emulator.two_nics_on_gpu APPEND PROPERTY ENVIRONMENT TOKENYARD_INTERFACE=lo,lo)
add_emulated(fabric_handles "FABRIC=1" --processes --slow "fabric_handles_*" UNSPLIT)

# The benchmark spreads its ranks over all GPUs, and fails if any element is wrong.
function(add_emulated_bench name settings tokens)
  emulator_environment("${settings}")
  add_test(NAME emulator.${name}
           COMMAND tokenyard_command bench --device cuda --ranks 3 --hidden 1152 --experts 16
                   --iterations 1 --tokens ${tokens} ${ARGN})
  set_tests_properties(emulator.${name} PROPERTIES TIMEOUT 900 ENVIRONMENT "${environment}"
                       LABELS full)
endfunction()
add_emulated_bench(no_peer_access "DEVICES=2;PEER_ACCESS=0" 300)
add_emulated_bench(many_sms "SMS=132;WARPS=16" 24)
add_emulated_bench(timing_last "" 5 --timing last)

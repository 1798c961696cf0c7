# Labels decide when a test runs:
#
#   full    only in `make test-full`
#   slow    only there, and never under the sanitizers
#   short   only in `make test`, because it is part of a test that is `full` or `slow`
#   timed   it mostly sleeps, and needs a core when it wakes, so it runs only beside others like it

file(GLOB sources CONFIGURE_DEPENDS harness/*.c cases/*.c)
add_library(suite_objects OBJECT ${sources})
target_include_directories(suite_objects PRIVATE .)
target_link_libraries(suite_objects PUBLIC tokenyard_rig)
add_executable(suite)
target_link_libraries(suite PRIVATE suite_objects)

# add_suite(NAME [FLAG|CASE]... [UNSPLIT] [LABELS ...] [ENVIRONMENT ...] [PROPERTIES ...])
# The timed cases become a second test, NAME.timed. UNSPLIT is for a selection that has none.
function(add_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 run UNSPLIT "" "LABELS;ENVIRONMENT;PROPERTIES")
  set(command suite ${run_UNPARSED_ARGUMENTS})
  if(run_UNSPLIT)
    add_test(NAME ${name} COMMAND ${command})
  else()
    add_test(NAME ${name} COMMAND ${command} --without timed --without pure)
    add_test(NAME ${name}.timed COMMAND ${command} --with timed)
    set(timed ${name}.timed)
  endif()
  set_tests_properties(${name} ${timed} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900
                       LABELS "${run_LABELS}" ENVIRONMENT "${run_ENVIRONMENT}" ${run_PROPERTIES})
  set_property(TEST ${timed} APPEND PROPERTY LABELS timed)
endfunction()

add_suite(pure --with pure UNSPLIT)
add_suite(pure_slow --slow fp8_of_every_float UNSPLIT LABELS slow)

# The first four take the best path that the machine has.
add_suite(cpu_threads LABELS full)
add_suite(cpu_threads_short --quick LABELS short)
add_suite(cpu_processes --processes --quick --seed 2 LABELS full)
add_suite(cpu_turns --turns --quick "random_*" UNSPLIT)
foreach(path avx512 avx2 portable)
  add_suite(cpu_${path} --path ${path} --quick "random_*" "shapes_*" "numbers_*" "transfers_*"
            LABELS full)
  add_suite(cpu_${path}_short --path ${path} --quick shapes_row_tails "numbers_*" "random_*"
            UNSPLIT LABELS short)
endforeach()
add_suite(cpu_slow --slow capacity_past_32_bits UNSPLIT LABELS slow PROPERTIES RUN_SERIAL ON)

# What `make check-aarch64` runs. There is no libfabric for the emulated machine.
if(CMAKE_CROSSCOMPILING_EMULATOR)
  set(emulable --quick --without native --without network)
  add_suite(qemu_pure ${emulable} --with pure UNSPLIT)
  add_suite(qemu_threads ${emulable})
  add_suite(qemu_processes ${emulable} --processes --seed 2 "basics_*" "transfers_*")
endif()

# Islands joined over loopback. Scattered ones are unequal, and not consecutive. The sanitizers leave
# out the slow ones, and still see both routes, both transports and both ways to drive the network.
set(scattered --islands 3 --scatter --quick)
add_suite(tcp_direct --islands 2 --route direct LABELS slow)
add_suite(tcp_relayed --islands 2 --route relayed LABELS slow)
add_suite(shuffled_direct ${scattered} --route direct --shuffle 1 LABELS slow)
add_suite(shuffled_relayed ${scattered} --route relayed --shuffle 1 LABELS full)
add_suite(driven_direct ${scattered} --route direct --drive LABELS full)
add_suite(driven_relayed ${scattered} --route relayed --drive LABELS slow)
set(short "basics_*" "overlap_*" survival_of_a_replacement transfers_messages_round_a_ring
          transfers_collectives transfers_lookups "waiting_in_*")
add_suite(direct_short ${scattered} --route direct --drive ${short} LABELS short)
add_suite(relayed_short ${scattered} --route relayed --shuffle 1 ${short} LABELS short)
add_suite(tcp_processes ${scattered} --route relayed --processes --seed 2
          "basics_*" "overlap_*" "random_*" "teardown_*" "transfers_*" LABELS full)
add_suite(three_nics ${scattered} --route relayed --shuffle 3 ${short} "teardown_*"
          ENVIRONMENT TOKENYARD_INTERFACE=lo,lo,lo LABELS full)
# The layer that InfiniBand has above it too.
add_suite(tcp_rxm --islands 2 --provider "tcp$<SEMICOLON>ofi_rxm" --quick "basics_*" "islands_*"
          "transfers_*" LABELS full)
add_suite(tcp_many_links --slow links_lengthen_a_dispatch_when_many UNSPLIT LABELS slow)
add_suite(tcp_256_ranks --slow islands_256_ranks UNSPLIT LABELS slow PROPERTIES RUN_SERIAL ON)

# A build that takes a batch for complete when its first write lands. The case that shuffles writes
# must find wrong rows in it: a crash or a timeout proves nothing.
add_executable(suite_trusting ${PROJECT_SOURCE_DIR}/src/net/proxy/receive.c)
target_compile_definitions(suite_trusting PRIVATE TY_TRUSTS_WRITE_ORDER)
target_link_libraries(suite_trusting PRIVATE suite_objects)
foreach(route direct relayed)
  set(any_order --route ${route} --rounds 10000 islands_writes_in_any_order)
  add_suite(any_order_${route} ${any_order} UNSPLIT LABELS slow)
  add_test(NAME wrong_build_${route} COMMAND suite_trusting ${any_order})
  set_tests_properties(wrong_build_${route} PROPERTIES TIMEOUT 900
                       PASS_REGULAR_EXPRESSION "wrong elements; the first is [a-z]+'s rows, row"
                       SKIP_REGULAR_EXPRESSION "skip islands_writes_in_any_order")
endforeach()

# A run in which every case is skipped must not pass for a test of anything.
add_test(NAME suite_fails_if_all_skip COMMAND sh -c "\"$0\" capacity_past_32_bits; test $? = 1"
                                              $<TARGET_FILE:suite>)

if(TY_HAS_CUDA)
  # Each run counts on having all of the GPU's SMs.
  function(add_gpu_suite name)
    add_suite(cuda_${name} --device cuda ${ARGN} PROPERTIES RESOURCE_LOCK gpu)
  endfunction()
  add_gpu_suite(bulk --path bulk)
  add_gpu_suite(vector --path vector)
  add_gpu_suite(host_windows --host-windows --quick LABELS full)
  add_gpu_suite(processes --processes --quick LABELS full)
  add_gpu_suite(direct --islands 2 --route direct --quick LABELS full)
  add_gpu_suite(relayed --islands 2 --route relayed --quick LABELS full)
  add_gpu_suite(two_gpus --gpus 2 LABELS full)
  add_gpu_suite(slow --slow capacity_past_32_bits transfers_past_32_bits UNSPLIT LABELS slow)
endif()

# For tests that start mpirun themselves. It leaks, and it must run on few cores and as any user.
set(open_mpi_environment ASAN_OPTIONS=detect_leaks=0 OMPI_MCA_pml=ob1
                         OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none
                         OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)

add_subdirectory(fuzz)
add_subdirectory(hosts)
add_subdirectory(campaign)
add_subdirectory(os)
add_subdirectory(cli)

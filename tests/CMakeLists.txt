file(GLOB sources CONFIGURE_DEPENDS harness/*.c cases/*.c)
add_library(suite_objects OBJECT ${sources})
target_include_directories(suite_objects PRIVATE .)
target_link_libraries(suite_objects PUBLIC tokenyard_rig)
add_executable(suite)
target_link_libraries(suite PRIVATE suite_objects)

function(add_suite name)
  add_test(NAME ${name} COMMAND suite ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

# The first two take the best path that the machine has.
add_suite(cpu_threads)
add_suite(cpu_processes --processes --quick --seed 2)
add_suite(cpu_turns --turns --quick "random_*")
foreach(path avx512 avx2 portable)
  add_suite(cpu_${path} --path ${path} --quick "random_*" "shapes_*" "numbers_*" "transfers_*")
endforeach()
add_suite(cpu_slow --slow capacity_past_32_bits)
set_tests_properties(cpu_slow PROPERTIES LABELS slow RUN_SERIAL ON)

# Islands joined over loopback. Scattered ones are unequal, and not consecutive.
set(any_order --rounds 10000 islands_writes_in_any_order)
foreach(route direct relayed)
  add_suite(tcp_${route} --islands 2 --route ${route})
  add_suite(shuffled_${route} --islands 3 --scatter --route ${route} --shuffle 1 --quick)
  add_suite(driven_${route} --islands 3 --scatter --route ${route} --drive --quick)
  add_suite(any_order_${route} --route ${route} ${any_order})
endforeach()
add_suite(tcp_processes --islands 3 --scatter --route relayed --processes --quick --seed 2
          "basics_*" "overlap_*" "random_*" "teardown_*" "transfers_*")
# The layer that InfiniBand has above it too.
add_suite(tcp_rxm --islands 2 --provider "tcp$<SEMICOLON>ofi_rxm" --quick "basics_*" "islands_*"
          "transfers_*")
add_suite(tcp_256_ranks --slow islands_256_ranks)
# The sanitizers leave these out, and still see both routes, both transports and both ways to drive.
set_tests_properties(tcp_direct tcp_relayed shuffled_direct driven_relayed tcp_256_ranks
                     PROPERTIES LABELS slow)

# A build that believes a letter's head the moment it lands, which the same test has to catch.
add_executable(suite_trusting ${PROJECT_SOURCE_DIR}/src/net/proxy/receive.c)
target_compile_definitions(suite_trusting PRIVATE TY_TRUSTS_WRITE_ORDER)
target_link_libraries(suite_trusting PRIVATE suite_objects)
foreach(route direct relayed)
  add_test(NAME wrong_build_${route} COMMAND suite_trusting --route ${route} --timeout 5 ${any_order})
  set_tests_properties(wrong_build_${route} PROPERTIES TIMEOUT 900
                       PASS_REGULAR_EXPRESSION "FAIL islands_writes_in_any_order"
                       SKIP_REGULAR_EXPRESSION "skip islands_writes_in_any_order")
endforeach()

if(TY_HAS_CUDA)
  add_suite(cuda_bulk --device cuda --path bulk)
  add_suite(cuda_vector --device cuda --path vector)
  add_suite(cuda_host_windows --device cuda --host-windows --quick)
  add_suite(cuda_processes --device cuda --processes --quick)
  add_suite(cuda_direct --device cuda --islands 2 --route direct --quick)
  add_suite(cuda_relayed --device cuda --islands 2 --route relayed --quick)
  add_suite(cuda_two_gpus --device cuda --gpus 2)
  add_suite(cuda_slow --device cuda --slow capacity_past_32_bits transfers_past_32_bits)
  set_tests_properties(cuda_slow PROPERTIES LABELS slow)
  # Each run counts on having all of the GPU's SMs.
  set_tests_properties(cuda_bulk cuda_vector cuda_host_windows cuda_processes cuda_direct
                       cuda_relayed cuda_two_gpus cuda_slow PROPERTIES RESOURCE_LOCK gpu)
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

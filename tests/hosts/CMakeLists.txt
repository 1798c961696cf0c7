add_library(test_hosts STATIC spaces.c wire.c)
target_link_libraries(test_hosts PUBLIC tokenyard_rig)
add_executable(hosts hosts.c)
target_link_libraries(hosts PRIVATE test_hosts)

# Three hosts, with a delay of 1 ms each way and 1% of all packets lost.
foreach(route direct relayed)
  add_test(NAME hosts.${route}
           COMMAND hosts 3 1 1 $<TARGET_FILE:suite> --hosts --processes --quick --route ${route}
                   "basics_*" overlap_two_batches graphs_replay shapes_60_experts)
  set_tests_properties(hosts.${route} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endforeach()
set_tests_properties(hosts.direct PROPERTIES LABELS full)

# The benchmark on two hosts that nobody has told it about. The flags are Open MPI's.
if(TARGET tokenyard_mpi AND TY_HAS_FABRIC)
  add_test(NAME hosts.mpirun
           COMMAND hosts 2 0 0 ${MPIEXEC_EXECUTABLE} -n 4 -H 192.0.2.1:2,192.0.2.2:2
                   --mca plm_rsh_agent ${CMAKE_CURRENT_SOURCE_DIR}/enter.sh --mca btl self,tcp
                   $<TARGET_FILE:tokenyard_command> bench --device cpu --hidden 256 --tokens 16
                   --iterations 1 --json)
  set_tests_properties(hosts.mpirun PROPERTIES TIMEOUT 180 ENVIRONMENT "${open_mpi_environment}"
                       PASS_REGULAR_EXPRESSION "\"wrong\": 0,.*\"dispatch_network_rows\": [1-9]"
                       SKIP_REGULAR_EXPRESSION "does not let a test")
endif()

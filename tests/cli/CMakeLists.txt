foreach(name checking routing trace)
  add_executable(cli_${name}_test ${name}.c)
  target_link_libraries(cli_${name}_test PRIVATE tokenyard_cli)
  add_test(NAME cli.${name} COMMAND cli_${name}_test)
  set_tests_properties(cli.${name} PROPERTIES TIMEOUT 120)
endforeach()

# Further arguments are NAME=value, for the test's environment.
function(add_command_test prefix device case)
  add_test(NAME ${prefix}.${case}
           COMMAND ${CMAKE_COMMAND} -DTOKENYARD=$<TARGET_FILE:tokenyard_command> -DDEVICE=${device}
                   -DMPIEXEC=${MPIEXEC_EXECUTABLE} -DCASE=${case}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/command.cmake)
  set_tests_properties(${prefix}.${case} PROPERTIES TIMEOUT 600 ENVIRONMENT "${ARGN}")
endfunction()

foreach(case calls doctor figures hosts late refusals transfers)
  add_command_test(cli cpu ${case})
endforeach()
if(TARGET tokenyard_mpi)
  add_command_test(cli cpu baseline ASAN_OPTIONS=detect_leaks=0) # Open MPI leaks
  add_command_test(cli cpu mpirun ${open_mpi_environment} OMPI_MCA_btl=self,vader
                   OMPI_MCA_oob_tcp_if_include=lo)
endif()
if(TY_HAS_CUDA)
  foreach(case calls doctor figures hosts late two_gpus budget transfers)
    add_command_test(cli.emulated cuda ${case} LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/emulator)
    set_tests_properties(cli.emulated.${case} PROPERTIES DISABLED $<NOT:$<TARGET_EXISTS:emulator>>)
  endforeach()
endif()

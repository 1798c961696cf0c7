function(add_fabric_program name)
  add_executable(test_fabric_${name} ${name}.c ${ARGN})
  target_link_libraries(test_fabric_${name} PRIVATE tokenyard_rig)
endfunction()

function(add_fabric_test name program)
  add_test(NAME fabric.${name} COMMAND test_fabric_${program} ${ARGN})
  set_tests_properties(fabric.${name} PROPERTIES TIMEOUT 180)
endfunction()

add_fabric_program(nearest)
add_fabric_test(nearest nearest)

add_fabric_program(loading)
if(NOT TY_HAS_FABRIC)
  add_fabric_test(no_headers loading "libfabric-dev")
  return()
endif()
add_fabric_test(loading loading)

# The loader finds these before the real library.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/missing/libfabric.so.1 "")
add_library(fabric_old SHARED old.c)
set_target_properties(fabric_old PROPERTIES OUTPUT_NAME fabric SOVERSION 1
                                            LIBRARY_OUTPUT_DIRECTORY old)
add_fabric_test(missing loading "there is no libfabric" "install libfabric 1.17")
add_fabric_test(old loading "libfabric 1.11 is too old" "install libfabric 1.17")
foreach(kind missing old)
  set_tests_properties(fabric.${kind} PROPERTIES
                       ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/${kind})
endforeach()

add_fabric_program(contract hosts.c)
add_fabric_test(tcp contract tcp)
add_fabric_test(rxm contract "tcp$<SEMICOLON>ofi_rxm")
add_fabric_test(tcp.shuffled contract tcp 1)
add_fabric_test(rxm.shuffled contract "tcp$<SEMICOLON>ofi_rxm" 2)

add_fabric_program(shuffle hosts.c)
add_fabric_test(shuffle shuffle)

# add_doctor_test(NAME PATTERN VARIABLE=VALUE...)
function(add_doctor_test name pattern)
  add_test(NAME fabric.doctor.${name} COMMAND tokenyard_command doctor)
  set_tests_properties(fabric.doctor.${name} PROPERTIES TIMEOUT 180 ENVIRONMENT "${ARGN}"
                       PASS_REGULAR_EXPRESSION "Network.*${pattern}.*Tokenyard works here")
endfunction()

add_doctor_test(tcp "libfabric +[12].*which is TCP.*interface +lo.*pinned host memory"
                TOKENYARD_PROVIDER=tcp TOKENYARD_INTERFACE=lo)
add_doctor_test(unknown "no usable provider 'pigeon'" TOKENYARD_PROVIDER=pigeon)
add_doctor_test(missing "install libfabric 1.17"
                LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/missing)

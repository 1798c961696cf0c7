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

if(NOT TY_HAS_FABRIC)
  return()
endif()

add_fabric_program(abi)
add_executable(test_fabric_real_abi abi.c)
target_include_directories(test_fabric_real_abi SYSTEM PRIVATE ${TY_FABRIC_HEADERS})
target_compile_definitions(test_fabric_real_abi PRIVATE REAL_HEADERS)
add_test(NAME fabric.abi COMMAND sh -c "\"$0\" >abi.txt && \"$1\" | diff abi.txt -"
                                 $<TARGET_FILE:test_fabric_real_abi> $<TARGET_FILE:test_fabric_abi>)

add_fabric_program(loading)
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

add_fabric_program(providers hosts.c)
add_fabric_test(rxm.memory providers "tcp$<SEMICOLON>ofi_rxm")

# add_doctor_test(NAME PATTERN VARIABLE=VALUE...)
function(add_doctor_test name pattern)
  add_test(NAME fabric.doctor.${name} COMMAND tokenyard_command doctor)
  set_tests_properties(fabric.doctor.${name} PROPERTIES TIMEOUT 180 ENVIRONMENT "${ARGN}"
                       PASS_REGULAR_EXPRESSION "Network.*${pattern}.*Tokenyard works here")
endfunction()

add_doctor_test(tcp "libfabric +[12].*which is TCP.*interface +lo.*pinned host memory.*network +exact"
                TOKENYARD_PROVIDER=tcp TOKENYARD_INTERFACE=lo)
add_doctor_test(unknown "no usable provider 'pigeon'" TOKENYARD_PROVIDER=pigeon)
add_doctor_test(missing "install libfabric 1.17"
                LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/missing)

set(TY_NEWEST_FABRIC "" CACHE PATH "Where libfabric 2 is installed, for the tests to run on too")
if(TY_NEWEST_FABRIC)
  set(newest LD_LIBRARY_PATH=${TY_NEWEST_FABRIC}/lib)
  add_fabric_test(newest.tcp contract tcp)
  add_fabric_test(newest.rxm contract "tcp$<SEMICOLON>ofi_rxm")
  add_doctor_test(newest "libfabric +2.*network +exact" TOKENYARD_PROVIDER=tcp)
  set_tests_properties(fabric.newest.tcp fabric.newest.rxm fabric.doctor.newest PROPERTIES
                       LABELS slow)
  set_property(TEST fabric.newest.tcp fabric.newest.rxm fabric.doctor.newest APPEND
               PROPERTY ENVIRONMENT ${newest})
  add_suite(newest_fabric --islands 2 --quick "basics_*" "islands_*" "teardown_*" "transfers_*"
            survival_of_a_replacement ENVIRONMENT ${newest} LABELS slow)
endif()

find_library(TY_FABRIC_LIBRARY libfabric.so.1 HINTS ${TY_FABRIC_HEADERS}/../lib)
if(NOT TY_FABRIC_LIBRARY)
  return()
endif()
add_library(fabric_mock SHARED mock.c)
target_include_directories(fabric_mock SYSTEM PRIVATE ${TY_FABRIC_HEADERS})
target_compile_definitions(fabric_mock PRIVATE REAL_LIBRARY="${TY_FABRIC_LIBRARY}")
target_link_libraries(fabric_mock PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(fabric_mock PROPERTIES OUTPUT_NAME fabric SOVERSION 1
                                             LIBRARY_OUTPUT_DIRECTORY mock)
set(mocked LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/mock)
foreach(provider efa cxi)
  set(environment ${mocked} MOCK_PROVIDER=${provider} TOKENYARD_PROVIDER=${provider})
  add_fabric_test(${provider} providers ${provider})
  set_tests_properties(fabric.${provider} PROPERTIES ENVIRONMENT "${environment}")
  add_suite(mock_${provider} --islands 2 --quick "basics_*" "islands_of_*" "transfers_*"
            survival_of_a_replacement ENVIRONMENT ${environment} LABELS full)
endforeach()
add_doctor_test(cxi "cxi, which is RDMA.*network +exact, over cxi" ${mocked} MOCK_PROVIDER=cxi)
# A rank that fails abandons its memory.
add_doctor_test(old_cxi "" ${mocked} MOCK_PROVIDER=old_cxi ASAN_OPTIONS=detect_leaks=0)
set_tests_properties(fabric.doctor.old_cxi PROPERTIES PASS_REGULAR_EXPRESSION
                     "network +FAILED: [^\n]*libfabric 2.5 or later[^\n]*\n$")

# Every build runs seeded inputs. For a search that coverage guides:
#
#   CC=clang cmake -B build/fuzz -DTY_CUDA=OFF -DTY_SANITIZE=fuzzer-no-link,address,undefined
#   cmake --build build/fuzz --target fuzz_control_messages
#   build/fuzz/tests/fuzz/fuzz_control_messages -max_len=1024 -max_total_time=600
function(add_fuzzer name)
  add_executable(fuzz_${name} host.c ${name}.c ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE tokenyard_rig)
  if(TY_SANITIZE MATCHES fuzzer)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_sources(fuzz_${name} PRIVATE seeded.c)
    add_test(NAME fuzz.${name} COMMAND fuzz_${name})
    set_tests_properties(fuzz.${name} PROPERTIES TIMEOUT 300)
  endif()
endfunction()
add_fuzzer(control_messages reader.c)
add_fuzzer(pipes)

add_executable(test_proxy host.c proxy.c)
target_link_libraries(test_proxy PRIVATE tokenyard_rig)
add_test(NAME proxy COMMAND test_proxy)
set_tests_properties(proxy PROPERTIES TIMEOUT 120)

add_subdirectory(monitor)

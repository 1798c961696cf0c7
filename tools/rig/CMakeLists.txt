add_library(tokenyard_rig STATIC device.c inputs.c numbers.c ranks.c reference.c shuffle.c
            sums.c traffic.c)
target_include_directories(tokenyard_rig PUBLIC ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(tokenyard_rig PUBLIC tokenyard_static)
# Changes no result, and lets the compiler vectorise loops that compare floats.
target_compile_options(tokenyard_rig PRIVATE -fno-trapping-math)
if(TY_HAS_CUDA)
  target_sources(tokenyard_rig PRIVATE device_cuda.c)
endif()

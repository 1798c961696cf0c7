# The CUDA back end. Kernels become fatbins inside the library, and the host code opens the driver
# at run time, so nothing links against CUDA. Sets TY_HAS_CUDA.
set(TY_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
set(TY_CUDA_ARCHS "" CACHE STRING
    "Machine code (sm_NN) and PTX for newer GPUs (compute_NN) to embed; empty for every GPU")

if(TY_CUDA)
  find_program(TY_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT TY_NVCC AND NOT TY_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "TY_CUDA is ${TY_CUDA}, but there is no nvcc on PATH or in CUDA_HOME")
  endif()
endif()
if(NOT TY_CUDA OR NOT TY_NVCC)
  message(STATUS "Tokenyard: building without CUDA")
  set(TY_HAS_CUDA OFF)
  target_sources(tokenyard_objects PRIVATE src/backend/cuda/host/absent.c)
  return()
endif()

set(TY_HAS_CUDA ON)
file(REAL_PATH ${TY_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH toolkit_bin)
find_path(TY_CUDA_INCLUDE cudaTypedefs.h REQUIRED
          HINTS ${toolkit_bin}/../include ${toolkit_bin}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)

# sm_80 also runs on sm_86, and so on. Blackwell came with CUDA 12.8. The PTX is for any later GPU
# that has no machine code here, of which sm_110 is the first.
if(NOT TY_CUDA_ARCHS)
  execute_process(COMMAND ${TY_NVCC} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  if(known MATCHES sm_120)
    set(TY_CUDA_ARCHS sm_80 sm_89 sm_90 sm_100 sm_120 compute_100)
  else()
    set(TY_CUDA_ARCHS sm_80 sm_89 sm_90 compute_90)
  endif()
endif()
message(STATUS "Tokenyard: building CUDA kernels for ${TY_CUDA_ARCHS} with ${TY_NVCC}")

set(targets "")
foreach(code IN LISTS TY_CUDA_ARCHS)
  string(REPLACE "sm_" "compute_" arch ${code})
  list(APPEND targets -gencode=arch=${arch},code=${code})
endforeach()

function(embed_kernels name source one_island)
  set(source ${PROJECT_SOURCE_DIR}/src/${source})
  set(fatbin ${PROJECT_BINARY_DIR}/kernels${name}.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${TY_NVCC} -fatbin -O3 -lineinfo --threads 0 ${targets} -Xfatbin=-compress-all
            -MD -MF ${fatbin}.d
            -DTY_ONE_ISLAND=${one_island} "$<$<BOOL:${TY_WERROR}>:--Werror=all-warnings>"
            -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -o ${fatbin} ${source}
    DEPENDS ${source}
    DEPFILE ${fatbin}.d
    COMMAND_EXPAND_LISTS
    COMMENT "Compiling ${source} with TY_ONE_ISLAND=${one_island}")
  set_property(SOURCE src/backend/cuda/host/image.c APPEND PROPERTY OBJECT_DEPENDS ${fatbin})
  set_property(SOURCE src/backend/cuda/host/image.c APPEND PROPERTY COMPILE_DEFINITIONS
               TY_FATBIN_${name}="${fatbin}")
endfunction()

# Dispatch and combine are compiled twice, so that one island pays nothing for the network.
embed_kernels(0 backend/cuda/ep/kernels.cu 0)
embed_kernels(1 backend/cuda/ep/kernels.cu 1)
embed_kernels(SMALL backend/cuda/ep/small_kernels.cu 1)
embed_kernels(TRANSFERS backend/cuda/transfer/kernels.cu 0)
embed_kernels(COMPAT compat/kernels.cu 0)
embed_kernels(NN backend/cuda/nn/kernels.cu 0)

# No other architecture has wgmma, earlier or later.
function(embed_hopper_kernels)
  set(targets -gencode=arch=compute_90a,code=sm_90a)
  embed_kernels(GEMM backend/cuda/gemm/kernels.cu 0)
endfunction()
if(TY_CUDA_ARCHS MATCHES sm_90)
  embed_hopper_kernels()
endif()

file(GLOB host_sources CONFIGURE_DEPENDS src/backend/cuda/host/*.c)
list(FILTER host_sources EXCLUDE REGEX "/absent.c$")
target_sources(tokenyard_objects PRIVATE ${host_sources})
target_include_directories(tokenyard_objects SYSTEM PUBLIC ${TY_CUDA_INCLUDE})
target_compile_definitions(tokenyard_objects PUBLIC TY_HAS_CUDA)

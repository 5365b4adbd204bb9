# Finds nvcc and chooses the GPU targets. Sets WARPFUSE_HAS_CUDA, and with it CUDA::cudart_static.

include(Wheels)

set(WARPFUSE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO where nvcc works")
set(WARPFUSE_HAS_CUDA OFF)
set(oldest_nvcc 12.0)  # the first with C++20 and sm_90a

# The caller's choice comes first, then an nvcc that pip fetched, then the system's.
function(warpfuse_find_nvcc result)
  warpfuse_find_in_wheel(fetched nvidia-cuda-nvcc bin/nvcc)
  if(CMAKE_CUDA_COMPILER)
    set(names ${CMAKE_CUDA_COMPILER})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(names $ENV{CUDACXX})
  else()
    set(names ${fetched} nvcc)
  endif()
  find_program(found NAMES ${names} NO_CACHE PATH_SUFFIXES bin
    HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Sets RESULT to the reason why NVCC cannot build warpfuse, or to nothing.
function(warpfuse_check_nvcc result nvcc)
  set(${result} "" PARENT_SCOPE)
  if(NOT nvcc)
    set(${result} "nvcc was not found." PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest_nvcc)
    set(${result} "${nvcc} is from CUDA ${CMAKE_MATCH_1}, and ${oldest_nvcc} or later is needed."
        PARENT_SCOPE)
    return()
  endif()
  # Preprocessing is enough for nvcc to object to the host compiler.
  execute_process(COMMAND ${nvcc} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -E -x cu /dev/null
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(failed)
    set(${result} "${nvcc} does not work with ${CMAKE_CUDA_HOST_COMPILER}:\n${complaint}"
        PARENT_SCOPE)
  endif()
endfunction()

# The GPUs of this machine, or every supported GPU if it has none.
function(warpfuse_choose_architectures result nvcc)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    RESULT_VARIABLE failed OUTPUT_VARIABLE listing ERROR_QUIET)
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
  endif()
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  set(chosen "")
  # Older toolkits declare BF16's conversions only from sm_80 on.
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner)
  set(oldest_gpu 75)
  if(banner MATCHES "release 12\\.[01],")
    set(oldest_gpu 80)
  endif()
  foreach(capability ${capabilities})
    string(REPLACE "." "" number ${capability})
    if(number EQUAL 90)
      list(APPEND chosen 90a-real)  # wgmma needs the "a" target
    elseif(number GREATER_EQUAL oldest_gpu AND known MATCHES "sm_${number}\n")
      list(APPEND chosen ${number}-real)
    elseif(number GREATER_EQUAL 80)
      list(APPEND chosen 80-virtual)  # newer than this nvcc: the driver compiles the PTX
    endif()
  endforeach()
  if(NOT chosen)
    set(chosen ${oldest_gpu}-real 80-real 90a-real 80-virtual)
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

if(NOT WARPFUSE_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER $ENV{CUDAHOSTCXX} ${CMAKE_CXX_COMPILER})
  list(GET CMAKE_CUDA_HOST_COMPILER 0 CMAKE_CUDA_HOST_COMPILER)
endif()
warpfuse_find_nvcc(nvcc)
warpfuse_check_nvcc(problem "${nvcc}")
if(problem)
  string(CONCAT cure "Set CUDACXX to a working nvcc, or install with "
                     "`WARPFUSE_CUDA=ON pip install .`, which fetches one.")
  string(TOUPPER ${WARPFUSE_CUDA} request)
  if(NOT request STREQUAL "AUTO")
    message(FATAL_ERROR "CUDA was asked for, but ${problem}\n${cure}")
  elseif(nvcc)
    message(WARNING "Building for the CPU only: ${problem}\n${cure}")
  else()
    message(STATUS "Building for the CPU only: ${problem} ${cure}")
  endif()
  return()
endif()

# NVIDIA's wheels have lib/ where nvcc looks in lib64/, and lack the unversioned libcudart.so by
# which CMake recognises a toolkit.
warpfuse_find_in_wheel(fetched_cudart nvidia-cuda-runtime "lib/libcudart.so.*")
warpfuse_find_in_wheel(fetched_nvcc nvidia-cuda-nvcc bin/nvcc)
if(nvcc STREQUAL fetched_nvcc)
  cmake_path(GET fetched_cudart PARENT_PATH fetched_libraries)
  set(ENV{LIBRARIES} "-L\"${fetched_libraries}\"")
  set(CUDA_CUDART ${fetched_cudart})
  list(APPEND CMAKE_LIBRARY_PATH ${fetched_libraries})
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  warpfuse_choose_architectures(CMAKE_CUDA_ARCHITECTURES ${nvcc})
endif()
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The nvcc of this build folder" FORCE)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that importing needs no CUDA library at all
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # It does not know nvcc's flag for C++20: it fails if that is required, and else drops it.
  set(CMAKE_CUDA_STANDARD_REQUIRED OFF)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
endif()
message(STATUS "Building CUDA for ${CMAKE_CUDA_ARCHITECTURES} with ${nvcc}")
set(WARPFUSE_HAS_CUDA ON)

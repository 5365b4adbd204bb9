# Tests cmake/Cuda.cmake against shell scripts that stand in for nvcc and nvidia-smi.
cmake_minimum_required(VERSION 3.25)

set(tools ${CMAKE_CURRENT_BINARY_DIR}/fake_tools)
set(ENV{PATH} "${tools}:$ENV{PATH}")
set(CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR}/../../cmake)
set(CMAKE_CUDA_HOST_COMPILER c++)
set(WARPFUSE_CUDA OFF)  # defines the functions, and runs none
include(Cuda)

function(fake name script)
  file(WRITE ${tools}/${name} "#!/bin/sh\n${script}\n")
  file(CHMOD ${tools}/${name} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endfunction()

function(expect_targets nvidia_smi expected)
  fake(nvcc [[printf 'sm_75\nsm_80\nsm_89\nsm_90\n']])
  fake(nvidia-smi "${nvidia_smi}")
  warpfuse_choose_architectures(chosen ${tools}/nvcc)
  if(NOT chosen STREQUAL expected)
    message(SEND_ERROR "`${nvidia_smi}` gave ${chosen}, not ${expected}")
  endif()
endfunction()

function(expect_problem nvcc pattern)
  fake(nvcc "${nvcc}")
  warpfuse_check_nvcc(problem ${tools}/nvcc)
  if(NOT problem MATCHES "${pattern}")
    message(SEND_ERROR "`${nvcc}` gave \"${problem}\", not \"${pattern}\"")
  endif()
endfunction()

set(portable 80-real 90a-real 80-virtual)
expect_targets("echo 9.0" 90a-real)
expect_targets("echo 8.9; echo 9.0; echo 8.9" "89-real;90a-real")
expect_targets("echo 12.0" 80-virtual)
expect_targets("echo 7.5" "${portable}")
expect_targets("echo NVML library version: 580.9; exit 18" "${portable}")

expect_problem("echo release 13.0, V13.0.88" "^$")
expect_problem("echo release 11.8, V11.8.89" "is from CUDA 11.8, and 12.0 or later is needed")
expect_problem("echo release 12.0; echo unsupported GNU version >&2; exit 1" "unsupported GNU")

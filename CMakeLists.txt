cmake_minimum_required(VERSION 3.25)
project(warpfuse VERSION 0.1.0 LANGUAGES CXX)

option(WARPFUSE_PYTHON "Build the Python package, in <build>/python" OFF)
option(WARPFUSE_TESTS "Build the C++ tests" OFF)
option(WARPFUSE_FUZZ "Build the fuzzer, with Clang and under sanitizers" OFF)
set(WARPFUSE_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Layers)
include(Cuda)
include(Dependencies)

foreach(layer core text quant model checkpoint cpu calibration ops runtime cli)
  add_subdirectory(engine/${layer})
endforeach()
add_subdirectory(cuda)
include(Package)

if(WARPFUSE_PYTHON)
  add_subdirectory(bindings)
endif()

if(WARPFUSE_FUZZ)
  add_subdirectory(tests/fuzz)
elseif(WARPFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

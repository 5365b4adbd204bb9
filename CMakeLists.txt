cmake_minimum_required(VERSION 3.25)
project(warpfuse VERSION 0.1.0 LANGUAGES CXX)

option(WARPFUSE_TESTS "Build the C++ tests" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Layers)
include(Cuda)
include(Dependencies)

foreach(layer core text model checkpoint cpu runtime cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/engine/${layer}/CMakeLists.txt)
    add_subdirectory(engine/${layer})
  endif()
endforeach()
add_subdirectory(cuda)

if(WARPFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

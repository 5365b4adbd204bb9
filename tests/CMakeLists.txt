find_package(GTest REQUIRED)
include(GoogleTest)

# Most tests take longer to compile than to run, and under a sanitizer far longer.
if(WARPFUSE_SANITIZE)
  set(test_optimization -O0)
else()
  set(test_optimization -O1)
endif()

# All suites share one precompiled copy of GoogleTest's headers. It must have their flags, so it
# belongs to a program too.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_executable(test_headers ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(test_headers PRIVATE GTest::gmock GTest::gtest_main)
target_compile_options(test_headers PRIVATE ${test_optimization})
target_precompile_headers(test_headers PRIVATE <gmock/gmock.h> <filesystem> <random> <ranges>)

# warpfuse_test(NAME SOURCES ... USES layer ... [UNLISTED]) defines the executable test_NAME, and
# unless it is UNLISTED gives ctest each of its tests.
function(warpfuse_test name)
  cmake_parse_arguments(ARG UNLISTED "" "SOURCES;USES" ${ARGN})
  list(TRANSFORM ARG_USES PREPEND warpfuse_)
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  target_compile_options(test_${name} PRIVATE ${test_optimization})
  target_precompile_headers(test_${name} REUSE_FROM test_headers)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  if(NOT ARG_UNLISTED)
    gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST)
  endif()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

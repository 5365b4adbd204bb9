set(targets
  config_target.cpp gguf_target.cpp layouts_target.cpp safetensors_target.cpp scratch_folder.cpp
  text_target.cpp tokenizer_target.cpp)

if(NOT WARPFUSE_FUZZ)
  # Once is enough to show that the targets work. The fuzzer runs them under sanitizers.
  if(WARPFUSE_SANITIZE)
    return()
  endif()
  add_executable(test_fuzz run_seeds.cpp ${targets})
  target_link_libraries(test_fuzz PRIVATE warpfuse_checkpoint warpfuse_text)
  target_compile_options(test_fuzz PRIVATE -O0)
  set_target_properties(test_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME FuzzTargets.AcceptTheirSeeds COMMAND test_fuzz)
  return()
endif()

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "WARPFUSE_FUZZ needs Clang 16 or later, but the compiler is "
                      "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Use scripts/fuzz.sh.")
endif()

# Instrumented, it would take longer than the parsers do.
add_library(fuzz_mutator STATIC mutator.cpp)
target_include_directories(fuzz_mutator PRIVATE ${PROJECT_SOURCE_DIR}/engine)
target_compile_options(fuzz_mutator PRIVATE -fno-sanitize=undefined,fuzzer-no-link)

add_executable(fuzzer fuzzer.cpp ${targets})
target_link_libraries(fuzzer PRIVATE fuzz_mutator warpfuse_checkpoint warpfuse_text)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
set_target_properties(fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Built with the tests, whose tools they use. ctest does not run them.
if(NOT WARPFUSE_HAS_CUDA)
  return()
endif()

add_executable(time_prefill time_prefill.cpp)
target_link_libraries(time_prefill PRIVATE warpfuse_checkpoint warpfuse_cuda warpfuse_test_support)
target_compile_options(time_prefill PRIVATE -O1)
set_target_properties(time_prefill PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

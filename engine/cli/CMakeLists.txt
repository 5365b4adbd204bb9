add_executable(warpfuse-cli
  arguments.cpp
  bench.cpp
  bench_run.cpp
  console.cpp
  generate.cpp
  info.cpp
  main.cpp
  perplexity.cpp)
target_link_libraries(warpfuse-cli PRIVATE warpfuse_runtime)
set_target_properties(warpfuse-cli PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

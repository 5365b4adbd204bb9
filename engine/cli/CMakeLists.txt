warpfuse_layer(cli
  SOURCES
    arguments.cpp
    bench.cpp
    bench_run.cpp
    check.cpp
    commands.cpp
    console.cpp
    generate.cpp
    info.cpp
    perplexity.cpp
  USES runtime)
target_compile_options(warpfuse_cli PRIVATE -O1)  # flags and reports, which compile in half the time

add_executable(warpfuse-cli main.cpp)
target_link_libraries(warpfuse-cli PRIVATE warpfuse_cli)
set_target_properties(warpfuse-cli PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

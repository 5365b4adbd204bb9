# A suite says `USES test_support` and includes "support/...".
add_library(warpfuse_test_support STATIC
  allocation_counter.cpp driver.cpp float64_model.cpp random_codes.cpp random_model.cpp)
target_include_directories(warpfuse_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(warpfuse_test_support PUBLIC warpfuse_model GTest::gtest)
target_compile_options(warpfuse_test_support PRIVATE -O1)

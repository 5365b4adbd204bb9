warpfuse_test(core
  SOURCES dtype_test.cpp host_limits_test.cpp memory_test.cpp threads_test.cpp
  USES core test_support)

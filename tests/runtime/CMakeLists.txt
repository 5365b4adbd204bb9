warpfuse_test(runtime
  SOURCES
    fake_device.cpp
    loop_test.cpp
    options_test.cpp
    scheduler_test.cpp
    text_test.cpp
  USES runtime)

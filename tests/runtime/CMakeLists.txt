warpfuse_test(runtime
  SOURCES
    device_test.cpp
    fake_device.cpp
    loop_test.cpp
    options_test.cpp
    scheduler_test.cpp
    text_test.cpp
  USES runtime test_support)

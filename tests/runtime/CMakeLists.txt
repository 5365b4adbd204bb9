warpfuse_test(runtime
  SOURCES
    ${PROJECT_SOURCE_DIR}/engine/cli/bench_run.cpp
    bench_run_test.cpp
    device_test.cpp
    drafter_test.cpp
    fake_device.cpp
    invariance_test.cpp
    loop_test.cpp
    mask_test.cpp
    options_test.cpp
    page_pool_test.cpp
    prefix_cache_test.cpp
    reports_test.cpp
    scheduler_test.cpp
    speculation_test.cpp
    text_test.cpp
  USES runtime test_support)

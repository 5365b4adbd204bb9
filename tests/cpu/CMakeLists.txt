warpfuse_test(cpu
  SOURCES attention_test.cpp delta_rule_test.cpp device_test.cpp product_test.cpp sampling_test.cpp
  USES cpu test_support)

warpfuse_test(text
  SOURCES limits_test.cpp streaming_test.cpp tokenizer_test.cpp
  USES text test_support)

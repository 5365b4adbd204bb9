warpfuse_test(text SOURCES streaming_test.cpp tokenizer_test.cpp USES text test_support)

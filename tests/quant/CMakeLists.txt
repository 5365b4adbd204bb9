warpfuse_test(quant SOURCES encoding_test.cpp format_test.cpp USES quant test_support)

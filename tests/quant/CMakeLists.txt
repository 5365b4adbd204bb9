warpfuse_test(quant
  SOURCES encoding_test.cpp format_test.cpp whole_rows_test.cpp
  USES quant test_support)

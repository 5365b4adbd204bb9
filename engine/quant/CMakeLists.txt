warpfuse_layer(quant SOURCES coded_rows.cpp encoding.cpp matrix.cpp whole_rows.cpp USES core)

# The quantiser must round as it does on the GPU. Without traps its loops can be vectorised.
target_compile_options(warpfuse_quant PRIVATE -ffp-contract=off -fno-trapping-math)

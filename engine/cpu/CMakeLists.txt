warpfuse_layer(cpu
  SOURCES
    avx2_kernels.cpp
    avx2_product.cpp
    cpu_backend.cpp
    cpu_device.cpp
    cutoff.cpp
    decoder.cpp
    packed_matrix.cpp
    reference_kernels.cpp
    resident_plan.cpp
    sampler.cpp
  USES model)

# Left to fuse multiplies and adds, the compiler could round a row differently in each tile shape.
target_compile_options(warpfuse_cpu PRIVATE -ffp-contract=off)

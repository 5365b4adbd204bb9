warpfuse_layer(cpu
  SOURCES
    attention.cpp
    cpu_backend.cpp
    cpu_device.cpp
    cutoff.cpp
    executor.cpp
    experts.cpp
    kernel_choice.cpp
    packed_codes.cpp
    packed_matrix.cpp
    page_pool.cpp
    plan_runner.cpp
    recurrence.cpp
    reference_kernels.cpp
    resident_plan.cpp
    sampler.cpp
    simd/avx2.cpp
    simd/avx512.cpp
    simd/neon.cpp
    simd/portable.cpp
  USES model)

# Left to fuse multiplies and adds, the compiler could round a row differently in each tile shape.
target_compile_options(warpfuse_cpu PRIVATE -ffp-contract=off)

# Each defines the same names for its own instructions.
set_source_files_properties(simd/avx2.cpp simd/avx512.cpp simd/neon.cpp simd/portable.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

warpfuse_test(backend UNLISTED
  SOURCES
    fixture.cpp models.cpp sampling_oracle.cpp fp8_cache_test.cpp load_test.cpp
    quantized_prompts_test.cpp sampler_test.cpp stages_test.cpp states_test.cpp steps_test.cpp
  USES cpu cuda test_support)

# On the CPU, quantised weights do nothing new in a long context, in BF16 or beside a state, and nor
# do many heads. The tests of states have a long context of their own.
set(cpu_tests "*/cpu_*")
string(JOIN : skipped
  "Quantized/*LongContext*" "*/cpu_bf16_*int?*" "*/cpu_bf16_*fp8*" "*/cpu_bf16_*ed_*"
  "State*/*int?*" "State*/*fp8*_*" "State*/*ordered*" "*manyheads"
  "*LongContext*qwen35" "*LongContext*delta*" "*LongContext*gemma4*" "*LongPrompt*qwen35"
  "Fp8CacheModels.*/cpu_fp32_*" "Fp8CacheModels.*/cpu_bf16_*")
# The reference is many times slower under a sanitizer, so there only the oddest shapes run.
if(WARPFUSE_SANITIZE)
  string(JOIN : cpu_tests
    "*Pages.*/cpu_fp16" "Steps.*/cpu_fp16" "Load.*/cpu_fp16" "Sampler.*/cpu_*"
    "*/cpu_bf16_oddwidths" "*/cpu_fp32_head80"
    "States.*/cpu_fp16_deltaodd" "*.FirstGeneratedRows/cpu_fp32_largeheads"
    "*/Stages.ManySequences/cpu_fp16_*_oddwidths" "*/Stages.ManySequences/cpu_fp16_mixed_*"
    "*/Stages.FirstGeneratedRows/cpu_fp16_*" "QuantizedPrompts.Leave*/cpu_fp16_*_oddwidths")
  string(APPEND skipped ":*ChiSquareOnALarge*")
endif()

# One process for each device, so that the precisions share the reference's results.
add_test(NAME backend.cpu
  COMMAND test_backend --gtest_brief=1 --gtest_filter=${cpu_tests}-${skipped})
add_test(NAME backend.cuda COMMAND test_backend --gtest_filter=*cuda*)
set_tests_properties(backend.cuda PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")

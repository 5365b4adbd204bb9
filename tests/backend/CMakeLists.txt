warpfuse_test(backend UNLISTED
  SOURCES
    fixture.cpp models.cpp sampling_oracle.cpp experts_test.cpp fp8_cache_test.cpp load_test.cpp
    quantized_prompts_test.cpp sampler_test.cpp stages_test.cpp states_test.cpp steps_test.cpp
  USES cpu cuda test_support)

# On the CPU, a long context does nothing new with quantised weights, wide matrices or these models'
# features, a state or a page's edge nothing new with quantised weights, and experts nothing new in
# BF16. Rows that have the same bits in any batch need the reference only singly and as prompts.
set(cpu_tests "*/cpu_*:ExpertModels.*")
string(JOIN : skipped
  "Quantized/*LongContext*" "*LongContext*_hidden*" "*LongContext*_mlp*" "*LongContext*_delta*"
  "*LongContext*_gemma4*" "*LongContext*_postnorms" "*LongContext*_gatedheads"
  "Quantized/*CrossAPageEdge/*" "Quantized/*RowsOfOneSequence/*" "Experts.GeneratedRows/*"
  "State*_int?*" "State*_stored*" "State*_mixed*"
  "Fp8CacheModels.*/cpu_fp32_*" "Expert*/cpu_bf16*")
# The reference is many times slower under a sanitizer, so there only the oddest shapes run.
if(WARPFUSE_SANITIZE)
  string(JOIN : cpu_tests
    "*Pages.*/cpu_fp16" "Steps.*/cpu_fp16" "Load.*/cpu_fp16" "Sampler.*/cpu_*"
    "*/cpu_bf16_oddwidths" "*/cpu_fp32_head80"
    "States.*/cpu_fp16_deltaodd" "*.FirstGeneratedRows/cpu_fp32_largeheads"
    "*/Stages.ManySequences/cpu_fp16_*_oddwidths" "*/Stages.ManySequences/cpu_fp16_mixed_*"
    "Experts.Prompt*/cpu_fp16_oddmoe" "Experts.OneRow/cpu_fp16_*oddmoe" "ExpertChoices.*Nan*/cpu_fp16"
    "*/Stages.FirstGeneratedRows/cpu_fp16_*" "QuantizedPrompts.Leave*/cpu_fp16_*_oddwidths")
  string(APPEND skipped ":*ChiSquareOnALarge*")
endif()

# One process for each device, so that the precisions share the reference's results.
add_test(NAME backend.cpu
  COMMAND test_backend --gtest_brief=1 --gtest_filter=${cpu_tests}-${skipped})
add_test(NAME backend.cuda COMMAND test_backend --gtest_filter=*cuda*)
set_tests_properties(backend.cuda PROPERTIES SKIP_REGULAR_EXPRESSION "needs an NVIDIA GPU")
